"""Operations on a live sandbox as a whole: pauses, snapshots, its use, its rules and its ports."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from fumehood.attempts import Entry
from fumehood.errors import ConfigError
from fumehood.ops import Facts, Notice, Operation, Route, Seconds, Stream, Within
from fumehood.wire.channels import Channel

Port = Annotated[int, Within(1, 65535)]


@dataclass(frozen=True, kw_only=True)
class Stats:
    """What the host cannot see is on the sandbox's own word, or None, as `disk` is in a pause."""

    cpu_time: float | None = None
    """Seconds, since the start."""
    memory: int | None = None
    """Bytes."""
    processes: int | None = None
    disk: int | None = None
    """Bytes."""


@dataclass(frozen=True)
class Listening:
    """On the sandbox's own word."""

    ports: list[int]


def _address(host: str, name: str) -> str:
    import ipaddress  # A first run does without it.

    try:
        ipaddress.ip_address(host)
    except ValueError:
        raise ConfigError(f"{name} is not an address; give one such as 127.0.0.1") from None
    return host


class _Switch(Operation[bool]):
    """Its reply says whether anything changed."""

    def outcome(self, reply: bool) -> Facts | None:
        return {} if reply else None


class Pause(_Switch):
    """Freeze all that runs, and keep its memory."""

    op, event, finishes = "pause", "sandbox.paused", True


class Resume(_Switch):
    """Let a paused sandbox go on."""

    op, event, finishes = "resume", "sandbox.resumed", True


class Halt(Operation[None]):
    """Stop the code for good, and leave the guest serving, so that its work can be brought out."""

    op = "halt"


class Ping(Operation[None]):
    """Wait for the guest to answer."""

    op, in_process = "ping", True


class Broken(Notice):
    """End a sandbox whose answer, which only the caller could check, was nonsense."""

    op = "broken"
    how: str


class Measure(Operation[Stats]):
    """What it uses now."""

    op = "stats"
    route = Route("GET", "stats", "getStats", {})


class TakeSnapshot(Operation[dict[str, Any]]):
    """Take a snapshot. Gives the fields of its record."""

    op, event = "snapshot", "snapshot.taken"
    name: str | None = None

    def outcome(self, reply: dict[str, Any]) -> Facts:
        return {"snapshot": reply["id"], "name": reply["name"], "size": reply["size"]}


@dataclass(frozen=True)
class Updated:
    """The names of the options that an update was given, by when they apply."""

    now: list[str]
    next_start: list[str]


class Update(Operation[Updated]):
    """Replace some options, which have been parsed and vetted.

    The network records the change, as it does those that a restart or a restore makes.
    """

    op, in_process = "options.update", True
    changes: Mapping[str, Any]
    adds: bool = False
    """Whether lists only grow, so that a secret which is missing just now is not forgotten."""


class WatchNetwork(Stream[list[Entry]]):
    """Give what the code tries to reach, after an empty list that says that it is ready."""

    op, endless = "network.watch", True
    asks: bool = False
    """Whether what no rule decides waits for an `Answer`, for as long as this lasts."""


class Answer(Notice):
    """Allow or refuse what waits for `rule`."""

    op = "network.answer"
    rule: str
    allows: bool


class Expose(Operation[tuple[str, int]]):
    """Lead `port` of the address `host`, or a free one for 0, to the port `inside`.

    A port that another caller exposed is shared: that is the way to find it again.
    """

    op, event = "ports.listen", "port.opened"
    inside: Port
    host: Annotated[str, _address]
    port: Annotated[int, Within(0, 65535)]

    def outcome(self, reply: tuple[str, int]) -> Facts:
        return {"port": self.inside, "host": reply[0], "host_port": reply[1]}


class Unexpose(Operation[int | None]):
    """Close a port that this caller exposed. Gives the port inside, unless it was closed."""

    op, event = "ports.close", "port.closed"
    host: str
    port: int

    def outcome(self, reply: int | None) -> Facts | None:
        return {"port": reply, "host": self.host, "host_port": self.port} if reply else None


class AwaitPort(Operation[None]):
    """Wait until a server inside takes a connection."""

    op = "ports.wait"
    inside: Port
    timeout: Seconds


class FindPorts(Operation[Listening]):
    """List the ports on which a published one would find a server."""

    op = "ports.listening"
    route = Route("GET", "listening", "listListening", {})


class Connect(Operation[Channel]):
    """Open a connection to a port inside, for a caller that listens by itself."""

    op, in_process = "ports.open", True
    inside: Port
