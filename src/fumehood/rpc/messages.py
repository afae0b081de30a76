"""The operations of a session itself, in both directions, and what they tell of sandboxes."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from fumehood.backends.base import Ending
from fumehood.errors import SandboxGone
from fumehood.ops import Notice, Operation, Stream, Upload
from fumehood.ops.sandbox import Port, Updated
from fumehood.options.table import select
from fumehood.protections import Protection
from fumehood.store import LogEntry
from fumehood.store.records import Record, State

OWN = frozenset(select(lambda it: it.secret and it.sent_to != "nobody"))
"""The options that each client brings, since they are not stored whole."""
Labels = Mapping[str, str | None] | None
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
    """A sandbox, as its client needs to know it."""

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


def info_of(record: Record) -> SandboxInfo:
    return SandboxInfo(**{it.name: getattr(record, it.name) for it in fields(SandboxInfo)})


def is_missing(error: BaseException) -> bool:
    return isinstance(error, SandboxGone) and str(error).startswith(MISSING)


class Open(Operation[Description]):
    """Give the session its sandbox. Without `start`, only attach; to `id`, if that is given."""

    op = "open"
    options: dict[str, Any]
    name: str | None = None
    id: str | None = None
    create: bool = True
    start: bool = True
    exclusive: bool = False
    populate: bool = False


class Describe(Operation[Description]):
    """Describe the session's sandbox again."""

    op, follows_up = "describe", True


class Close(Operation[None]):
    """End an unnamed sandbox, or detach from a named one."""

    op, follows_up = "close", True


class Start(Operation[Description]):
    """Have a named sandbox running."""

    op = "start"


class Stop(Operation[None]):
    """End a named sandbox's processes, and keep its files."""

    op = "stop"


class Destroy(Operation[None]):
    """Remove a named sandbox and its files."""

    op = "destroy"


class Logs(Operation[list[LogEntry]]):
    """Read a named sandbox's log."""

    op = "logs"


class Restore(Operation[list[str]]):
    """Put a named sandbox's files back. Gives a line for each part that was left out."""

    op = "restore"
    snapshot: str


class Fork(Operation[str]):
    """Copy a named sandbox. Gives the copy's id."""

    op = "fork"
    name: str


class Update(Operation[tuple[Description, Updated]]):
    """Change options, given as `codec.changes_to_wire` has them."""

    op = "update"
    changes: dict[str, Any]
    adds: bool = False
    """Whether to add to lists and mappings, and not to replace them."""


class Tunnel(Operation[None]):
    """Join this call's channel to a port inside."""

    op, endless = "ports.connect", True
    port: Port


class ListSandboxes(Operation[list[SandboxInfo]]):
    """List the owner's named sandboxes."""

    op = "list"
    labels: Labels
    state: str | None


class Sweep(Operation[int]):
    """Answer the calls of host functions that wait now. Gives how many there were."""

    op = "sweep"
    functions: dict[str, str]
    labels: Labels


class ListSnapshots(Operation[list[dict[str, Any]]]):
    """List the owner's snapshots."""

    op = "snapshots.list"


class DeleteSnapshot(Operation[bool]):
    """Delete a snapshot. Gives whether there was one."""

    op = "snapshots.delete"
    reference: str


class ExportSnapshot(Stream[bytes]):
    """Give a snapshot as an archive."""

    op = "snapshots.export"
    reference: str


class ImportSnapshot(Upload[dict[str, Any]]):
    """Add a snapshot from an archive."""

    op = "snapshots.import"
    name: str | None


# What the serving side asks of its client.


class StatusChanged(Notice):
    """The sandbox has a new `Status`."""

    op = "status"
    status: Status


class ProcessChanged(Notice):
    """A command that the client holds has begun to run, or no longer does."""

    op = "processes.changed"
    id: str
    running: bool


class Populate(Operation[None]):
    """Copy the reviewed workspace in."""

    op = "populate"
    described: Description


class Rescue(Operation[None]):
    """Keep the work of a sandbox that is ending."""

    op = "rescue"


class CallFunction(Operation[bytes]):
    """Run a host function. The arguments are the code's own, so they go apart from our JSON."""

    op = "function"
    reference: str
    name: str
    arguments: bytes


class FetchSecret(Operation[str]):
    """Run a credential's function."""

    op = "credential"
    reference: str


class EventPart(Notice):
    """Some of an event's JSON, for the client's hooks."""

    op = "event"
    part: str
    last: bool
