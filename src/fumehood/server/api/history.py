"""Routes about what a key has done, found in its audit log."""

import asyncio
import os
from collections import deque
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, Self

from fumehood.audit import chain, events
from fumehood.manager import ManagedSandbox
from fumehood.server.api.routes import BOX, route
from fumehood.server.api.schemas import answer, array, count, of, ref
from fumehood.server.policy import fits
from fumehood.server.tenant import BY_ID, NAME_LABEL, Tenant

WINDOW = 16 << 20
"""How much of the log's end is searched."""
_MOST_COUNTED = 10_000
_NO_END = 1 << 53


@route(
    "GET",
    "/v1/audit",
    "listAuditRecords",
    query={
        "sandbox": of(str, "A sandbox's name, or id:ID."),
        "before": count(1, _NO_END, _NO_END, "Only records with a lower seq."),
        "limit": count(1, 1000, 100),
    },
    reply=answer(records=array(answer(seq=int, type=str, time=str))),
)
async def audit(tenant: Tenant, sandbox: str | None, before: int, limit: int) -> object:
    """The key's latest audit records, oldest first."""
    subject = None if sandbox is None else Subject(sandbox)
    if sandbox and sandbox.startswith(BY_ID):
        subject = Subject.of(tenant.get(sandbox))
    async with tenant.reading_audit:
        found = await asyncio.to_thread(
            latest, tenant.audit_path, tenant.owner, subject, before, limit
        )
    return {"records": found}


@route(
    "GET",
    BOX + "/attempts",
    "listAttempts",
    query={"limit": count(1, 1000, 100)},
    reply=answer(attempts=array(ref("Attempts"))),
)
async def attempts(tenant: Tenant, managed: ManagedSandbox, limit: int) -> object:
    """What it has tried to reach in all its starts, counted from the audit, latest last."""
    where = (tenant.audit_path, tenant.owner, Subject.of(managed))
    async with tenant.reading_audit:
        records = await asyncio.to_thread(latest, *where, _NO_END, _MOST_COUNTED, _is_attempt)
    found: dict[tuple[str, str], dict[str, Any]] = {}
    for record in records:
        target, reason = key = record.get("target") or _target(record), record["reason"]
        before = found.pop(key, {"count": 0, "first": _time_of(record)})
        found[key] = {
            "target": target,
            "allowed": record["type"] == "connection",
            "reason": reason,
            "count": before["count"] + 1,
            "first": before["first"],
            "last": _time_of(record),
            "rule": record.get("rule"),
        }
    shown = list(found.values())[-limit:]
    for it in shown:
        it["within_ceiling"] = _fits(it["rule"], tenant.policy.ceiling)
    return {"attempts": shown}


def _is_attempt(record: dict[str, Any]) -> bool:
    return record["type"] == "connection" or record.get("kind") == "network"


def _target(connection: dict[str, Any]) -> str:
    """As a denial has it."""
    host, port = connection["host"], connection["port"]
    return events.network_target(host, port, connection.get("method"), connection.get("path"))


def _fits(rule: str | None, ceiling: tuple[str, ...]) -> bool:
    try:
        return rule is not None and fits(rule, ceiling)
    except ValueError:  # The code chose the name, and the log may have scrubbed it.
        return False


class Subject(NamedTuple):
    """The sandboxes that started under `name`, no earlier than `since`."""

    name: str
    since: float = 0.0
    running_as: str | None = None
    """The audit's id for one whose start may be too far back to be found."""

    @classmethod
    def of(cls, managed: ManagedSandbox) -> Self:
        """All who had its name had gone when it was made."""
        recording = managed.supervisor and managed.supervisor.guest.recording
        running_as = recording.recorder.sandbox if recording else None
        return cls(managed.record.name, managed.record.created, running_as)


def latest(
    path: Path,
    owner: str,
    subject: Subject | None,
    before: int,
    limit: int,
    is_wanted: Callable[[dict[str, Any]], bool] = bool,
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
        is_its = subject is None or record.get("sandbox") in starts
        if is_its and record["seq"] < before and is_wanted(record):
            found.append(record)
    return list(found)


def _time_of(record: dict[str, Any]) -> float:
    return datetime.fromisoformat(record["time"]).timestamp()
