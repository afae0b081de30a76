"""Routes about the key itself: what it may do, and what it has done."""

import asyncio

from aiohttp import web

from fumehood.server import records
from fumehood.server.api import shapes
from fumehood.server.gateway import TENANT
from fumehood.server.tenant import BY_ID

routes = web.RouteTableDef()

_QUOTAS = ("max_running", "max_sandboxes", "max_snapshots", "max_snapshot_space", "rate", "burst")


@routes.get("/v1/key")
async def describe(request: web.Request) -> web.Response:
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


@routes.get("/v1/audit")
async def audit(request: web.Request) -> web.Response:
    tenant, query = request[TENANT], request.query
    limit = shapes.count_in(query, "limit", 100, 1, 1000)
    before = shapes.count_in(query, "before", 1 << 53, 1, 1 << 53)
    name = query.get("sandbox")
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
