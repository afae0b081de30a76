"""The route about the key itself."""

from aiohttp import web

from fumehood.server.api import schemas
from fumehood.server.api.routes import route
from fumehood.server.api.schemas import answer, array
from fumehood.server.gateway import SERVICE
from fumehood.server.tenant import Tenant

_QUOTAS = ("max_running", "max_sandboxes", "max_snapshots", "max_snapshot_space", "rate", "burst")


@route(
    "GET",
    "/v1/key",
    "getKey",
    reply=answer(
        name=str,
        **dict.fromkeys(("allow", "deny", "grants"), list[str]),
        audit_include=array(str, "Which of code and output its audit records hold."),
        limits=schemas.LIMITS,
        quotas=dict[str, float],
        usage=dict[str, int],
    ),
)
async def describe(request: web.Request, tenant: Tenant) -> object:
    """What this key may do, and what it uses."""
    key, policy = tenant.key, tenant.policy
    return {
        "name": key.name,
        "allow": policy.ceiling,
        "deny": key.deny,
        "grants": key.grants,
        "audit_include": request.app[SERVICE].defaults.audit_include,
        "limits": policy.limits,
        "quotas": {name: getattr(key, name) for name in _QUOTAS},
        "usage": await tenant.usage(),
    }
