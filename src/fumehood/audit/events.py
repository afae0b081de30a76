"""What can happen to a sandbox. Names and fields are also the log's format: only add to them."""

import time
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, Literal

CONTENT = ("code", "stdout", "stderr", "value", "error")
"""The fields that are None unless `audit_include` asks for them."""


@dataclass(frozen=True, kw_only=True)
class Event:
    """All of its text has been scrubbed of secrets. Some came from the sandbox: escape it."""

    type: ClassVar[str]
    time: float
    """Seconds since the epoch."""
    sandbox: str | None = None
    """The same in all of one sandbox's events."""
    tenant: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """As in the log: with `type`, the time in ISO 8601, and no field that is None."""
        fields: dict[str, Any] = {"type": self.type}
        for name, value in self.__dict__.items():
            if value is not None:
                fields[name] = value
        seconds, micro = divmod(int(self.time * 1e6), 1_000_000)
        fields["time"] = f"{_stamp(seconds)}.{micro:06}Z"
        return fields


@dataclass(frozen=True, kw_only=True)
class SandboxStarted(Event):
    """A sandbox is ready for its user. In a pool, that is when it is handed out."""

    type = "sandbox.started"
    backend: str
    isolation: str
    image: str | None = None
    policy: str
    """A digest of all that confines it."""
    labels: tuple[str, ...] = ()
    """Each is NAME=VALUE."""


@dataclass(frozen=True, kw_only=True)
class SandboxEnded(Event):
    """A sandbox has gone, or a named one has stopped."""

    type = "sandbox.ended"
    reason: str
    limit: str | None = None
    duration: float


@dataclass(frozen=True, kw_only=True)
class SandboxPaused(Event):
    """All that runs in a sandbox has been frozen."""

    type = "sandbox.paused"


@dataclass(frozen=True, kw_only=True)
class SandboxResumed(Event):
    """A paused sandbox goes on."""

    type = "sandbox.resumed"


@dataclass(frozen=True, kw_only=True)
class SnapshotTaken(Event):
    """A copy of a sandbox's files has been stored. A fork and a diff each take one too."""

    type = "snapshot.taken"
    snapshot: str
    """Its id."""
    name: str | None = None
    size: int


@dataclass(frozen=True, kw_only=True)
class _PortEvent(Event):
    port: int
    """In the sandbox."""
    host: str | None = None
    host_port: int | None = None


@dataclass(frozen=True, kw_only=True)
class PortOpened(_PortEvent):
    """A port has been exposed. With no `host`, a preview or a remote client has first used it."""

    type = "port.opened"


@dataclass(frozen=True, kw_only=True)
class PortClosed(_PortEvent):
    """A port has been closed before the sandbox's end."""

    type = "port.closed"


@dataclass(frozen=True, kw_only=True)
class FunctionCalled(Event):
    """A host function is about to run for the code. Its arguments are not recorded."""

    type = "function.called"
    name: str


@dataclass(frozen=True, kw_only=True)
class PolicyChanged(Event):
    """`network.update` has changed the rules."""

    type = "policy.changed"
    policy: str
    allow: tuple[str, ...]
    deny: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class _RunEvent(Event):
    run: int
    """Counts from 1 in each sandbox."""
    kind: Literal["exec", "spawn", "cell"]
    language: str
    """python, javascript or bash; or shell or argv, for a command."""
    code_sha256: str
    policy: str


@dataclass(frozen=True, kw_only=True)
class RunStarted(_RunEvent):
    """Code is about to start. It does not, unless this is in the log."""

    type = "run.started"
    code: str | None = None


@dataclass(frozen=True, kw_only=True)
class RunFinished(_RunEvent):
    """The fields are those of `Result`. If there was none, `status` is "failed"."""

    type = "run.finished"
    status: str
    exit_code: int | None = None
    limit: str | None = None
    duration: float
    cpu_time: float | None = None
    peak_memory: int | None = None
    ok: bool
    failure: str | None = None
    """Why there was no result, or "interrupted" for a cell that its caller stopped."""
    stdout: str | None = None
    stderr: str | None = None
    value: str | None = None
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class FileChanged(Event):
    """A file call has changed the sandbox's files, or `apply` or `undo` one of the host's."""

    type = "file.changed"
    action: str
    """The call, such as write, move or apply."""
    path: str
    size: int | None = None
    sha256: str | None = None
    destination: str | None = None
    change: str | None = None
    """On the host: added, modified or deleted. In the sandbox: what the call set, if anything."""
    failure: str | None = None
    """Set if the call failed, when it may have done only part of its work, or none."""


@dataclass(frozen=True, kw_only=True)
class Connection(Event):
    """The firewall has let a connection, or a request on one, go ahead."""

    type = "connection"
    host: str
    port: int
    reason: str
    method: str | None = None
    path: str | None = None


@dataclass(frozen=True, kw_only=True)
class Denied(Event):
    """Something was refused."""

    type = "denied"
    kind: str
    """network, file, apply, rate or tool."""
    target: str | None = None
    reason: str
    retry_after: float | None = None
    rule: str | None = None
    """What to add to `allow` to permit it, where that would."""


def network_target(host: str, port: int, method: str | None, path: str | None) -> str:
    """A lookup has no port, and a tunnel no method."""
    place = f"{host}:{port}" if port else host
    return f"{method} {place}{path or ''}" if method else place


@dataclass(frozen=True, kw_only=True)
class EventsDropped(Event):
    """Stands for events that were left out."""

    type = "events.dropped"
    count: int
    reason: str


BY_TYPE: dict[str, type[Event]] = {
    kind.type: kind
    for base in (Event, _RunEvent, _PortEvent)
    for kind in base.__subclasses__()
    if hasattr(kind, "type")
}


@lru_cache(maxsize=1)
def _stamp(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))
