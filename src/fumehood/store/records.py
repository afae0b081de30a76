"""One named sandbox, as it is stored: its record and its log."""

import builtins
import json
import os
import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from fumehood.errors import ConfigError
from fumehood.options.values import quoted

State = Literal["running", "paused", "stopped", "gone"]

FILE_SIZE = 512 << 10
_LONGEST_TEXT = 32 << 10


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


class RecordStore(Protocol):
    """What a manager needs of wherever its records are kept. `Store` is the usual one."""

    folder: Path
    """For the logs."""

    async def open(self) -> None: ...
    async def close(self) -> None: ...
    async def refill_reserve(self) -> None: ...

    def new_id(self, owner: str) -> str: ...
    def find(self, owner: str, name: str) -> Record | None: ...
    def by_id(self, id: str) -> Record | None: ...
    def list(self, owner: str | None) -> builtins.list[Record]: ...
    def leftovers(self) -> builtins.list[Leftover]: ...

    async def fence(self, record: Record) -> None:
        """Before each start: end whatever an earlier writer of the store left running of it."""

    async def commit(
        self,
        *,
        add: Iterable[Record] = (),
        change: Mapping[str, Mapping[str, object]] | None = None,
        delete: Iterable[Record] = (),
        leave: Iterable[Leftover] = (),
        settle: Iterable[Leftover] = (),
        durable: bool = True,
        frees_room: bool = False,
    ) -> None:
        """If it raises, nothing has changed."""


@dataclass(frozen=True)
class LogEntry:
    """One entry of a named sandbox's log."""

    time: float
    source: str
    """`fumehood`, `setup`, or the name of a service."""
    text: str
    """Whole lines or a part of one. Unless the source is `fumehood`, it came from the sandbox."""


def append(folder: Path, id: str, source: str, text: str) -> None:
    """An entry that there is no room for is dropped: no step may fail for the sake of its log."""
    for start in range(0, len(text), _LONGEST_TEXT):
        _append(folder, id, source, text[start : start + _LONGEST_TEXT])


def _append(folder: Path, id: str, source: str, text: str) -> None:
    older, newer = _files(folder, id)
    # The newline comes first, so that an entry which was cut short does not spoil the next.
    line = "\n" + json.dumps({"time": time.time(), "source": source, "text": text})
    with suppress(OSError):
        with open(newer, "ab") as file:
            file.write(line.encode())
            is_full = file.tell() >= FILE_SIZE
        if is_full:
            os.replace(newer, older)


def read_log(folder: str | os.PathLike[str], id: str) -> list[LogEntry]:
    entries = []
    for path in _files(Path(folder), id):
        with suppress(FileNotFoundError):
            for line in path.read_bytes().splitlines():
                with suppress(ValueError, TypeError):
                    entries.append(LogEntry(**json.loads(line)))
    return entries


def remove(folder: Path, id: str) -> None:
    for path in _files(folder, id):
        with suppress(OSError):
            path.unlink()


def _files(folder: Path, id: str) -> tuple[Path, Path]:
    return folder / "logs" / f"{id}.old.jsonl", folder / "logs" / f"{id}.jsonl"
