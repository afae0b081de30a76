"""One named sandbox, as it is stored."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from fumehood.errors import ConfigError
from fumehood.options.values import quoted

State = Literal["running", "paused", "stopped", "gone"]


def check_name(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}", name):
        raise ConfigError(
            f"a sandbox cannot have the name {quoted(name)}; use up to 63 letters, digits, '-', '_'"
            " and '.', and start with a letter or a digit"
        )
    return name


@dataclass(frozen=True, kw_only=True)
class Record:
    """Times are seconds since the epoch."""

    id: str
    owner: str
    name: str
    state: State
    reason: str | None
    """Why it stopped."""
    created: float
    started: float | None
    backend: str
    storage: str = field(repr=False)
    labels: Mapping[str, str]
    extra: Mapping[str, Any] = field(repr=False)
    """For a front end's own use."""
    options_json: str = field(repr=False)
    """Left as text, since a listing does not need it."""

    @property
    def options(self) -> dict[str, Any]:
        """The stored form of `fumehood.manager.codec`."""
        return dict(json.loads(self.options_json))

    def as_json(self) -> dict[str, Any]:
        """What a user is shown."""
        shown = ("id", "name", "state", "reason", "created", "started", "backend", "labels")
        return {name: getattr(self, name) for name in shown} | {"options": self.options["options"]}


@dataclass(frozen=True)
class Leftover:
    """Something to be removed, unless the step that is making it finishes."""

    kind: str
    """`storage` or `snapshot`."""
    name: str
    owner: str
    sandbox: str
    options_json: str
