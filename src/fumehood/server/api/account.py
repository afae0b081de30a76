"""Routes about the key itself: what it may do, and what it has done."""

import asyncio

from aiohttp import web

from fumehood.server import records
from fumehood.server.api import schemas
from fumehood.server.api.routes import query_of, route
from fumehood.server.api.schemas import answer, array, count, of
from fumehood.server.gateway import TENANT
from fumehood.server.tenant import BY_ID

_QUOTAS = ("max_running", "max_sandboxes", "max_snapshots", "max_snapshot_space", "rate", "burst")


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
async def describe(request: web.Request) -> web.Response:
    """What this key may do, and what it uses."""
    tenant = request[TENANT]
    key, policy = tenant.key, tenant.policy
    return web.json_response(
        {
            "name": key.name,
            "allow": policy.ceiling,
            "deny": key.deny,
            "grants": key.grants,
            "limits": policy.limits,
            "quotas": {name: getattr(key, name) for name in _QUOTAS},
            "usage": await tenant.usage(),
        }
    )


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
async def audit(request: web.Request) -> web.Response:
    """The key's latest audit records, oldest first."""
    tenant = request[TENANT]
    limit = query_of(request, "limit")
    before = query_of(request, "before")
    name = query_of(request, "sandbox")
    subject = None if name is None else records.Subject(name)
    if name and name.startswith(BY_ID):  # All who had its name before had gone when it was made.
        managed = tenant.get(name)
        recording = managed.supervisor and managed.supervisor.link.recording
        running_as = recording.recorder.sandbox if recording else None
        subject = records.Subject(managed.record.name, managed.record.created, running_as)
    async with tenant.reading_audit:
        found = await asyncio.to_thread(
            records.latest, tenant.audit_path, tenant.owner, subject, before, limit
        )
    return web.json_response({"records": found})
