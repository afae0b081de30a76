"""Reads one key's records from the end of an audit log."""

import os
from collections import deque
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from fumehood.audit import chain
from fumehood.server.tenant import NAME_LABEL

WINDOW = 16 << 20
"""How much of the log's end is searched."""


class Subject(NamedTuple):
    """The sandboxes that started under `name`, no earlier than `since`."""

    name: str
    since: float = 0.0
    running_as: str | None = None
    """The audit's id for one whose start may be too far back to be found."""


def latest(
    path: Path, owner: str, subject: Subject | None, before: int, limit: int
) -> list[dict[str, Any]]:
    """The last `limit` records with a `seq` under `before`, oldest first. It blocks."""
    found: deque[dict[str, Any]] = deque(maxlen=limit)
    name, since, running_as = subject or Subject("")
    label, starts = f"{NAME_LABEL}={name}", {running_as} - {None}
    try:
        with open(path, "rb") as file:
            file.seek(max(os.fstat(file.fileno()).st_size - WINDOW, 0))
            lines = file.read(WINDOW).splitlines()
    except FileNotFoundError:
        return []
    for line in lines:
        record = chain.parse(line, path.name) if owner.encode() in line else None
        if not record or record.get("tenant") != owner:
            continue
        if label in record.get("labels", ()) and _time_of(record) >= since:
            starts.add(record.get("sandbox"))
        if record["seq"] < before and (subject is None or record.get("sandbox") in starts):
            found.append(record)
    return list(found)


def _time_of(record: dict[str, Any]) -> float:
    return datetime.fromisoformat(record["time"]).timestamp()
