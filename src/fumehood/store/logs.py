"""A sandbox's log: JSON lines in two files, of which the older is dropped when the newer fills."""

import json
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

FILE_SIZE = 512 << 10
_LONGEST_TEXT = 32 << 10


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
