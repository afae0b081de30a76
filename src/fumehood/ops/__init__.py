"""What can be asked of a sandbox. Each operation is declared once, here, and does no I/O.

A declaration gives the operation's fields and their bounds, the type of its reply, its audit event
and its route in the JSON API. `supervisor/entrance.py` performs it, and `rpc` carries it without
knowing it. Fields are checked as an operation is made, so one that exists is within its bounds, on
either side of a connection.
"""

import inspect
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Mapping
from functools import lru_cache, partial
from typing import (
    Annotated,
    Any,
    ClassVar,
    Generic,
    Literal,
    NamedTuple,
    Protocol,
    TypeVar,
    dataclass_transform,
    get_args,
)

from fumehood.errors import ConfigError, SandboxGone
from fumehood.options import parse_option

Reply = TypeVar("Reply")
Facts = dict[str, Any]
Check = Callable[[Any, str], Any]
"""Takes a field's value and name. Returns the value to keep, which it would take again."""

OPERATIONS: "dict[str, type[Operation[Any]]]" = {}
"""Those that have been declared, by name."""

_LONGEST_NAME = 200


class Route(NamedTuple):
    """An operation's place in the JSON API, below /v1/sandboxes/{name}/."""

    method: str
    path: str
    id: str
    query: Mapping[str, str]
    """Each parameter, and the field that it fills."""


@dataclass_transform(frozen_default=True)
class Operation(Generic[Reply]):
    """A frozen request. It is no dataclass, since making dozens of those would slow every start."""

    op: ClassVar[str]
    fields: ClassVar[dict[str, Any]] = {}
    """The type of each."""
    checks: ClassVar[dict[str, Check]] = {}
    defaults: ClassVar[dict[str, Any]] = {}
    reply: ClassVar[Any] = None
    event: ClassVar[str | None] = None
    """The type of its audit event."""
    route: ClassVar[Route | None] = None
    slot: ClassVar[Literal["reads", "processes"] | None] = None
    """What it holds one of until its reply has been sent, so that a slow reader costs little."""
    in_process: ClassVar[bool] = False
    """Whether only the process that runs the sandbox may ask it."""
    finishes: ClassVar[bool] = False
    """Whether it is seen through, and recorded, even if its caller gives up."""
    follows_up: ClassVar[bool] = False
    """Whether it only follows or ends earlier work, so that no rate or drain holds it up."""
    endless: ClassVar[bool] = False
    """Whether it lasts as long as its caller likes, so that a drain does not wait for it."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.fields, cls.checks, cls.defaults = {**cls.fields}, {**cls.checks}, {**cls.defaults}
        own = vars(cls)
        for name, kind in inspect.get_annotations(cls).items():
            if hasattr(kind, "__metadata__"):
                kind, cls.checks[name] = get_args(kind)
            cls.fields[name] = kind
            if name in own:
                cls.defaults[name] = own[name]
        if "__orig_bases__" in own:
            (cls.reply,) = get_args(own["__orig_bases__"][0])
        if "op" in own:
            OPERATIONS[cls.op] = cls

    def __init__(self, *given: Any, **named: Any) -> None:
        values = self.__dict__
        values |= self.defaults
        values.update(zip(self.fields, given, strict=False), **named)
        if values.keys() != self.fields.keys():
            raise TypeError(f"{self.op} takes {', '.join(self.fields) or 'nothing'}")
        for name, check in self.checks.items():
            values[name] = check(values[name], name)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("an operation cannot be changed")

    def subjects(self) -> list[Facts]:
        """The fields of each of its events, as far as they are known beforehand."""
        return [{}]

    def outcome(self, reply: Reply) -> Facts | None:
        """The fields that its reply adds, or None if nothing happened."""
        return {}


class Stream(Operation[Reply]):
    """An operation with any number of replies. Its reader sets the pace."""


class Upload(Operation[Reply]):
    """An operation that takes bytes as they come."""

    pieces: AsyncIterable[bytes]


class Notice(Operation[None]):
    """An operation that is acted on at once, and has no reply."""


class Way(Protocol):
    """What leads into one sandbox: its entrance, or a connection to the process that has it."""

    async def perform(self, op: Operation[Reply]) -> Reply: ...
    def stream(self, op: Stream[Reply]) -> AsyncGenerator[Reply, None]: ...
    def tell(self, op: Notice) -> None: ...
    def is_running(self, id: str) -> bool: ...
    def is_exposed(self, host: str, port: int) -> bool: ...

    def broken(self, how: object) -> SandboxGone:
        """End a sandbox whose answer was nonsense, and return the error to raise."""


def handlers_in(owner: type) -> dict[type[Operation[Any]], Callable[..., Any]]:
    """The methods that answer an operation: each has a parameter `op` of that operation's type."""
    found: dict[type[Operation[Any]], Callable[..., Any]] = {}
    for method in filter(inspect.isfunction, vars(owner).values()):
        kind = method.__annotations__.get("op")
        if isinstance(kind, type) and issubclass(kind, Operation) and kind is not Notice:
            found[kind] = method
    return found


class Within(NamedTuple):
    """The check of a whole number."""

    least: int
    most: int
    or_none: bool = False

    def __call__(self, value: object, name: str) -> object:
        if value is None and self.or_none:
            return None
        if type(value) is not int or not self.least <= value <= self.most:
            raise ConfigError(
                f"{name} must be a whole number from {self.least} to {self.most}, not {value!r:.40}"
            )
        return value


def _short(value: object, name: str) -> object:
    if not isinstance(value, str) or not 0 < len(value) <= _LONGEST_NAME:
        raise ConfigError(f"{name} must be a name of 1 to {_LONGEST_NAME} characters")
    return value


def seconds(value: object, name: str = "timeout") -> Any:
    if type(value) is float:  # Each call brings one, and nearly always the same.
        return _parsed_seconds(value)
    return None if value is None else parse_option("timeout", value)


_parsed_seconds = lru_cache(maxsize=16)(partial(parse_option, "timeout"))


Name = Annotated[str, _short]
Seconds = Annotated[float | None, seconds]
