"""E2B's snapshots, which are the key's own. A sandbox is made from one as from a template."""

from typing import Any

from aiohttp import web

from fumehood.errors import ConfigError
from fumehood.options import snapshots as naming
from fumehood.server.e2b import paging, templates
from fumehood.server.e2b.access import not_served
from fumehood.server.e2b.boxes import box_in_path
from fumehood.server.e2b.control import fields_of
from fumehood.server.gateway import SERVICE, TENANT
from fumehood.server.refusals import Refused
from fumehood.snapshots import Snapshot

routes = web.RouteTableDef()

_TAG = ":default"


@routes.post("/sandboxes/{id}/snapshots")
async def take(request: web.Request) -> web.Response:
    box, tenant = box_in_path(request), request[TENANT]
    body = await fields_of(request, name=str, memory=bool)
    name = _name(request, body["name"]) if body.get("name") else None
    older = [it for it in await tenant.snapshots.list() if name and it.name == name]
    # A name moves to the new snapshot, but only once there is one that will do.
    snapshot = await tenant.snapshot(box.managed, None if older else name)
    if body.get("memory") and snapshot.beyond_files != "memory":
        await tenant.snapshots.delete(snapshot.id)
        raise not_served("a snapshot with memory on this back end", "use mode='filesystem'")
    if older:
        await tenant.snapshots.delete(older[0].id)
        spare, snapshot = snapshot, await tenant.snapshot(box.managed, name)
        await tenant.snapshots.delete(spare.id)
    return web.json_response(_shown(snapshot), status=201)


@routes.get("/snapshots")
async def list_snapshots(request: web.Request) -> web.Response:
    tenant, query = request[TENANT], request.query
    found = await tenant.list_snapshots()
    if "sandboxID" in query:
        names = {it.name for it in tenant.records() if it.id == query["sandboxID"]}
        found = [it for it in found if it.source in names]
    if name := query.get("name", "").removesuffix(_TAG):
        found = [it for it in found if name in (it.name, it.id)]
    return paging.answer(request, found, lambda it: (it.created, it.id), _shown)


@routes.delete("/templates/{snapshot}")
async def delete(request: web.Request) -> web.Response:
    tenant, reference = request[TENANT], request.match_info["snapshot"].removesuffix(_TAG)
    if reference.lower() in templates.read(request.app[SERVICE].config):
        raise not_served("deleting a template", "its operator can edit the server's [templates]")
    await tenant.snapshots.delete((await tenant.find_snapshot(reference)).id)
    return web.Response(status=204)


def _name(request: web.Request, asked: str) -> str:
    try:
        name = naming.name(asked.removesuffix(_TAG))
    except ValueError as error:
        raise ConfigError(f"a snapshot's name {error}") from None
    if name.lower() in templates.read(request.app[SERVICE].config):
        raise Refused(409, "conflict", f"{name!r} is a template of the server's; use another name")
    return name


def _shown(snapshot: Snapshot) -> dict[str, Any]:
    return {"snapshotID": snapshot.id, "names": [snapshot.name] if snapshot.name else []}
