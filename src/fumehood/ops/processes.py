"""Operations on a sandbox's commands and cells.

A caller names a process by an id of its own choosing, so that it can still abandon one whose start
it has cancelled. The process table records each run, since `setup` and `services` use it too.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, NamedTuple

from fumehood.backends.base import WORKSPACE
from fumehood.errors import ConfigError
from fumehood.ops import Name, Notice, Operation, Within, seconds
from fumehood.options import parse_option
from fumehood.result import Result

Side = Annotated[int, Within(1, 65535)]
"""Of a terminal."""


@dataclass(frozen=True, kw_only=True)
class Launch:
    """What to start. `program` has one key: "shell", "argv" or "script"."""

    program: dict[str, Any]
    code: bytes = b""
    cwd: str = WORKSPACE
    """Empty where the user named none."""
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    stdin: bytes | None = b""
    """All of the input, or None to leave it open."""
    timeout: float | None = None
    tty: tuple[int, int] | None = None
    last: bool = False
    """Whether the sandbox ends with it, and has room for one more process until then."""
    control: bool = False
    """Whether a script keeps descriptor 3, to tell its starter what is no output. See `Listen`."""
    user: str | None = None
    """`USER[:GROUP]`, as the sandbox's own tables now have them. Only root can be another user."""
    bare: bool = False
    """Whether it starts with none of the guest's own variables."""

    def size(self) -> int:
        """Roughly, in bytes."""
        return len(self.code) + len(self.stdin or b"") + len(repr((self.program, self.env)))

    def as_typed(self) -> str:
        if "argv" in self.program:
            import shlex  # A first run does without it.

            return shlex.join(self.program["argv"])
        return str(self.program.get("shell") or self.code.decode(errors="replace"))

    def words(self) -> str:
        """The command as the caller wrote it."""
        if "argv" in self.program:
            return str(self.program["argv"][0])
        if "shell" in self.program:
            return str(self.program["shell"])
        is_node = self.program["script"]["language"] == "javascript"
        return "node" if is_node else self.code.decode(errors="replace")


class ProcessInfo(NamedTuple):
    """A process, as a listing shows it."""

    id: str
    """The caller's name for it."""
    key: str
    """The same for every caller."""
    pid: int
    launch: Launch
    """Without its variables and its input, which are for its starter alone to know."""
    running: bool
    takes_input: bool
    written: tuple[int, int]
    """The bytes of standard output and error so far."""


def _checked(launch: Launch, name: str) -> Launch:
    """Its program is passed to the guest as arguments, so it may hold nothing else."""
    words: list[object]
    match list(launch.program.items()):
        case [("shell", command)]:
            words = [command]
        case [("argv", [_, *_] as argv)]:
            words = list(argv)
        case [
            ("script", {"language": "python" | "javascript" | "bash", "args": [*args], **rest})
        ] if rest.keys() == {"name"}:
            words = [rest["name"], *args]
        case _:
            words = [None]
    if not all(isinstance(word, str) for word in words):
        raise ConfigError("a program is of no known kind; give a command, a list or a Script")
    if launch.control and "script" not in launch.program:
        raise ConfigError("only a script can keep its control socket; give a Script")
    for size in launch.tty or ():
        Within(1, 65535)(size, "a terminal's size")
    timeout, env = seconds(launch.timeout), launch.env and parse_option("env", launch.env)
    is_plain = (timeout, env) == (launch.timeout, launch.env)
    return launch if is_plain else replace(launch, timeout=timeout, env=env)


def _script(launch: Launch, name: str) -> Launch:
    if "script" not in launch.program:
        raise ConfigError("a cell is code, and not a command; give a Script")
    return _checked(launch, name)


class Execute(Operation[Result]):
    """Run a command to its end. If the caller gives up, all that it started is killed."""

    op = "processes.execute"
    launch: Annotated[Launch, _checked]


class Spawn(Operation[tuple[int, str]]):
    """Start a command, which any caller can list, and hold it. Gives its pid and its key."""

    op = "processes.spawn"
    id: Name
    launch: Annotated[Launch, _checked]
    keep: bool = True
    """Whether its result waits for a later `List`, if it ends while no caller holds it."""


class StartCell(Operation[None]):
    """Start a cell once it is its turn in `context`, and hold it."""

    op = "interpreters.start"
    id: Name
    context: Name
    launch: Annotated[Launch, _script]
    followable: bool


class ResetContext(Operation[None]):
    """End a context's interpreters, or that of one language."""

    op = "interpreters.reset"
    context: Name
    language: Literal["python", "javascript", "bash"] | None


class List(Operation[list[ProcessInfo]]):
    """List and hold all that has been spawned and still runs, oldest first."""

    op = "processes.list"
    ended: bool = False
    """Whether to claim, too, those that ended while no caller held them."""


class Write(Operation[None]):
    """Send to a process's input, and with `last` close that."""

    op = "processes.write"
    id: Name
    data: bytes
    last: bool = False


class Read(Operation[list[tuple[int, bytes, int]]]):
    """Wait for output that is new to `reader`: (stream, data, bytes skipped). Empty at the end."""

    op, follows_up = "processes.read", True
    id: Name
    reader: Name


class Listen(Operation[bytes]):
    """Wait for more of what a script writes to its control socket. Empty at the end."""

    op, follows_up = "processes.listen", True
    id: Name


class Wait(Operation[Result]):
    """Wait for a process to end."""

    op, follows_up = "processes.wait", True
    id: Name


class Kill(Operation[None]):
    """Signal a process and all that it started."""

    op, follows_up = "processes.kill", True
    id: Name
    signal: Annotated[int, Within(1, 64)]


class Resize(Operation[None]):
    """Set the size of a process's terminal."""

    op = "processes.resize"
    id: Name
    rows: Side
    columns: Side


class Abandon(Operation[None]):
    """Kill and forget a process, if there is one: its caller has given up on it."""

    op, follows_up = "processes.abandon", True
    id: Name


class Forget(Notice):
    """Let go of a process. It runs on."""

    op = "processes.forget"
    id: str


class DropReader(Notice):
    """Stop holding a process's output back for `reader`."""

    op = "processes.unread"
    id: str
    reader: str
