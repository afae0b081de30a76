"""`Service`, and the parsers of `setup` and `services`."""

import re
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any
from urllib.parse import urlsplit

from fumehood.errors import ConfigError
from fumehood.options import values

_MOST_COMMANDS = 256
_MOST_SERVICES = 32
_LONGEST_COMMAND = 100_000  # The kernel takes 128 KiB in one argument.
_LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")
_OTHER_SOURCES = ("fumehood", "setup")  # A service's output must not pass for theirs.
_FIELDS_FIRST = re.compile(r"\s*(name|port|url|check|timeout|command)=")


@dataclass(frozen=True)
class Service:
    """A shell command that runs from every start of the sandbox, and again if it fails.

    The start waits, for up to `timeout`, until something listens on `port`, `url` answers with a
    status under 400, and the command `check` succeeds. Give any of those, or none.
    """

    command: str
    _: KW_ONLY
    name: str | None = None
    port: int | None = None
    url: str | None = None
    check: str | None = None
    timeout: float | str | None = 60.0

    def __post_init__(self) -> None:
        parsers: dict[str, Callable[[object], Any]] = {
            "command": _command,
            "name": values.word(r"\w[\w.-]{0,62}", "a short name such as web"),
            "port": values.count(1, 65535),
            "url": _url,
            "check": _command,
            "timeout": values.duration,
        }
        for field, parse in parsers.items():
            if (value := getattr(self, field)) is not None or field == "command":
                with values.called(f"a service's {field}"):
                    object.__setattr__(self, field, parse(value))
        if self.name in _OTHER_SOURCES:
            raise ConfigError(f"the log has its own use for the name {self.name!r}; choose another")


def setup(value: object) -> tuple[str, ...]:
    """One piece of text is one command, whatever is in it."""
    found = [value] if isinstance(value, str) else values.items(value)
    if len(found) > _MOST_COMMANDS:
        raise ValueError(f"must have at most {_MOST_COMMANDS} commands; put them in a script")
    return tuple(map(_command, found))


def services(value: object) -> tuple[Service, ...]:
    found = [value] if isinstance(value, str | Service | Mapping) else values.items(value)
    if len(found) > _MOST_SERVICES:
        raise ValueError(f"must have at most {_MOST_SERVICES} entries")
    parsed = tuple(map(_service, found))
    names = [service.name for service in parsed if service.name]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise ValueError(f"has the name {twice!r} twice; rename one")
    return parsed


def _service(entry: object) -> Service:
    if isinstance(entry, Service):
        return entry
    if isinstance(entry, str):
        entry = _from_text(entry)
    known = [field.name for field in fields(Service)]
    if isinstance(entry, Mapping):
        given = {str(key).strip().lower(): value for key, value in entry.items()}
        if "command" in given and set(given) <= set(known):
            try:
                return Service(**given)
            except ConfigError as error:
                raise ValueError(f"is wrong: {error}") from None
        entry = list(given)
    raise ValueError(
        f"must list commands, or entries with a command and any of {', '.join(known[1:])}, not"
        f" {values.quoted(entry)}"
    )


def _from_text(text: str) -> dict[str, str]:
    """A command, or `port=8000,command=...`. The command comes last, so it may have commas."""
    parts = re.split(r"(?:^|,)\s*command=", text, maxsplit=1)
    if len(parts) == 1 or not _FIELDS_FIRST.match(text):
        return {"command": text}
    return {**values.pairs(parts[0]), "command": parts[1]}


def _command(value: object) -> str:
    if not isinstance(value, str) or not value.strip() or re.search("[\0\ud800-\udfff]", value):
        raise ValueError(f"must be text for the shell, not {values.quoted(value)}")
    if len(value.encode()) > _LONGEST_COMMAND:
        raise ValueError(f"must be under {_LONGEST_COMMAND} bytes; put it in a script")
    return value.replace("\r\n", "\n").strip()


def _url(value: object) -> str:
    expected = "a URL inside the sandbox, such as http://localhost:8000/health"
    url = values.word(r"[!-~]+", expected)(value)
    try:
        parts = urlsplit(url)
        if parts.scheme == "http" and parts.hostname in _LOOPBACK and parts.port != 0:
            return url
    except ValueError:
        pass
    raise ValueError(f"must be {expected}, not {values.quoted(value)}")
