"""What a client is told of sandboxes."""

from dataclasses import dataclass, fields
from typing import Any, Self

from fumehood.backends.base import Ending
from fumehood.protections import Protection
from fumehood.store.records import Record, State

OWN = frozenset(("credentials", "env", "tokens", "hooks", "functions"))
"""The options that each client brings, since they are not stored whole."""
MISSING = "there is no sandbox named"


@dataclass(frozen=True)
class Status:
    """Sent as a notice at each change, so that a handle's properties need no call."""

    state: State
    run: int
    """Goes up at each start and restore."""
    ending: Ending | None
    ports: list[tuple[str, int]]
    policy: int
    """Goes up whenever the `Description` changes."""


@dataclass(frozen=True)
class Description:
    id: str | None
    options: dict[str, Any]
    """In the stored form, which has no secrets."""
    protections: dict[str, Protection] | None
    """None while it is stopped."""
    backend: str
    isolation: str
    fingerprint: str
    pause_keeps_memory: bool
    withheld: list[tuple[str, str]]
    warnings: list[str]
    recorded_as: str | None = None
    """The `sandbox` of its events."""


@dataclass(frozen=True, kw_only=True)
class SandboxInfo:
    """A named sandbox, in a listing. Times are seconds since the epoch."""

    name: str
    id: str
    state: State
    reason: str | None
    """Why it stopped."""
    created: float
    started: float | None
    backend: str
    labels: dict[str, str]

    @classmethod
    def _of(cls, record: Record) -> Self:
        return cls(**{name: getattr(record, name) for name in _LISTED})


_LISTED = [field.name for field in fields(SandboxInfo)]
