"""Routes about the key itself: what it may do, and what it has done."""

import asyncio
import os
from collections import deque
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from fumehood.audit import chain
from fumehood.server.api import schemas
from fumehood.server.api.routes import route
from fumehood.server.api.schemas import answer, array, count, of
from fumehood.server.tenant import BY_ID, NAME_LABEL, Tenant

_QUOTAS = ("max_running", "max_sandboxes", "max_snapshots", "max_snapshot_space", "rate", "burst")
WINDOW = 16 << 20
"""How much of the log's end is searched."""


@route(
    "GET",
    "/v1/key",
    "getKey",
    reply=answer(
        name=str,
        **dict.fromkeys(("allow", "deny", "grants"), list[str]),
        limits=schemas.LIMITS,
        quotas=dict[str, float],
        usage=dict[str, int],
    ),
)
async def describe(tenant: Tenant) -> object:
    """What this key may do, and what it uses."""
    key, policy = tenant.key, tenant.policy
    return {
        "name": key.name,
        "allow": policy.ceiling,
        "deny": key.deny,
        "grants": key.grants,
        "limits": policy.limits,
        "quotas": {name: getattr(key, name) for name in _QUOTAS},
        "usage": await tenant.usage(),
    }


@route(
    "GET",
    "/v1/audit",
    "listAuditRecords",
    query={
        "sandbox": of(str, "A sandbox's name, or id:ID."),
        "before": count(1, 1 << 53, 1 << 53, "Only records with a lower seq."),
        "limit": count(1, 1000, 100),
    },
    reply=answer(records=array(answer(seq=int, type=str, time=str))),
)
async def audit(tenant: Tenant, sandbox: str | None, before: int, limit: int) -> object:
    """The key's latest audit records, oldest first."""
    subject = None if sandbox is None else Subject(sandbox)
    if sandbox and sandbox.startswith(BY_ID):  # All who had its name had gone when it was made.
        managed = tenant.get(sandbox)
        recording = managed.supervisor and managed.supervisor.guest.recording
        running_as = recording.recorder.sandbox if recording else None
        subject = Subject(managed.record.name, managed.record.created, running_as)
    async with tenant.reading_audit:
        found = await asyncio.to_thread(
            latest, tenant.audit_path, tenant.owner, subject, before, limit
        )
    return {"records": found}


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
