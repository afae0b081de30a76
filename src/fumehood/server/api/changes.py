"""The route that says what has changed in a sandbox's workspace, since a snapshot."""

import asyncio
from typing import Any
from weakref import WeakKeyDictionary

from aiohttp import web

from fumehood.errors import ConfigError, RateLimited
from fumehood.manager import ManagedSandbox
from fumehood.server import answers
from fumehood.server.api import differences, shapes
from fumehood.server.api.routes import BOX, body_of, route
from fumehood.server.api.schemas import answer, array, given, of, ref
from fumehood.server.gateway import TENANT
from fumehood.server.tenant import Tenant

_MOST_PATTERNS = 32
_LONGEST_PATTERN = 256
_under_way: WeakKeyDictionary[Tenant, asyncio.Task[Any]] = WeakKeyDictionary()


@route(
    "POST",
    BOX + "/diff",
    "diffWorkspace",
    body=given(
        snapshot=str,
        exclude=array(
            of(str, maxLength=_LONGEST_PATTERN),
            "Patterns as in .gitignore.",
            maxItems=_MOST_PATTERNS,
        ),
    ),
    reply=answer(changes=array(ref("Change"), "The first 1,000."), total=int),
)
async def diff(request: web.Request) -> web.StreamResponse:
    """Compare its workspace with a snapshot's, or with an empty one."""
    tenant, managed = request[TENANT], shapes.managed_of(request)
    body = await body_of(request)
    exclude = body.get("exclude", [])
    if len(exclude) > _MOST_PATTERNS or not all(
        isinstance(it, str) and len(it) <= _LONGEST_PATTERN for it in exclude
    ):
        raise ConfigError(
            f"exclude must be up to {_MOST_PATTERNS} patterns, as in .gitignore, of up to"
            f" {_LONGEST_PATTERN} characters"
        )
    before = (await tenant.find_snapshot(body["snapshot"])).id if "snapshot" in body else None
    # One at a time, since its snapshot is outside the quota.
    if tenant in _under_way:
        raise RateLimited("this key has a diff under way; wait for it")

    def ended(task: asyncio.Task[Any]) -> None:
        del _under_way[tenant]
        if not task.cancelled():
            task.exception()

    _under_way[tenant] = task = asyncio.create_task(_compare(tenant, managed, before, exclude))
    task.add_done_callback(ended)
    # It goes on if the client leaves, or nothing would delete that snapshot.
    return await answers.send(request, await asyncio.shield(task))


async def _compare(
    tenant: Tenant, managed: ManagedSandbox, before: str | None, exclude: list[str]
) -> Any:
    await tenant.snapshots.delete(tenant.scratch_snapshot)
    now = await managed.snapshot(tenant.scratch_snapshot)
    try:
        async with tenant.snapshots.session() as session:
            return await session.run(differences.between, session.database, before, now.id, exclude)
    finally:
        await tenant.snapshots.delete(now.id)
