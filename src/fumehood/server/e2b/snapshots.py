"""E2B's snapshots. A built template is one too."""

from typing import Any

from aiohttp import web

from fumehood.options import parsers, values
from fumehood.server.bodies import Refused
from fumehood.server.e2b import templates
from fumehood.server.e2b.access import not_served
from fumehood.server.e2b.boxes import box_in_path
from fumehood.server.e2b.control import answer, fields_of
from fumehood.server.e2b.templates import TAG
from fumehood.server.gateway import SERVICE, TENANT
from fumehood.snapshots import Snapshot

routes = web.RouteTableDef()


@routes.post("/sandboxes/{id}/snapshots")
async def take(request: web.Request) -> web.Response:
    box, tenant = box_in_path(request), request[TENANT]
    body = await fields_of(request, name=str, memory=bool)
    name = new_name(request, body["name"]) if body.get("name") else None
    is_cold = box.managed.state == "stopped" and box.paused and not box.terms.has_memory
    snapshot = await tenant.snapshot(box.managed)
    if body.get("memory") and snapshot.beyond_files != "memory":
        await tenant.snapshots.delete(snapshot.id)
        raise not_served("a snapshot with memory on this back end", "use mode='filesystem'")
    if body.get("memory") is False and snapshot.beyond_files == "memory" and not is_cold:
        await tenant.snapshots.delete(snapshot.id)
        remedy = "leave `mode` out, or pause with mode='filesystem' first"
        raise not_served("a snapshot that leaves a sandbox's memory out on this back end", remedy)
    snapshot = await tenant.snapshots.publish(snapshot.id, name, box.terms.for_snapshot())
    return web.json_response(_shown(snapshot), status=201)


@routes.get("/snapshots")
async def list_snapshots(request: web.Request) -> web.Response:
    tenant, query = request[TENANT], request.query
    found = await tenant.list_snapshots()
    if "sandboxID" in query:
        names = {it.name for it in tenant.records() if it.id == query["sandboxID"]}
        found = [it for it in found if it.source in names]
    if name := query.get("name", "").removesuffix(TAG):
        found = [it for it in found if name in (it.name, it.id)]
    return answer(request, found, lambda it: (it.created, it.id), _shown)


@routes.get("/templates/aliases/{name}")
async def look_up(request: web.Request) -> web.Response:
    name = request.match_info["name"].removesuffix(TAG)
    if name.lower() not in templates.read(request.app[SERVICE].config):
        await request[TENANT].find_snapshot(name)
    return web.json_response({"templateID": name, "public": False})


@routes.delete("/templates/{snapshot}")
async def delete(request: web.Request) -> web.Response:
    tenant, reference = request[TENANT], request.match_info["snapshot"].removesuffix(TAG)
    if reference.lower() in templates.read(request.app[SERVICE].config):
        raise not_served("deleting a template", "its operator can edit the server's [templates]")
    await tenant.snapshots.delete((await tenant.find_snapshot(reference)).id)
    return web.Response(status=204)


def new_name(request: web.Request, asked: str) -> str:
    with values.called("the name"):
        name = parsers.snapshot_name(asked.removesuffix(TAG))
    if name.lower() in templates.read(request.app[SERVICE].config):
        raise Refused(409, "conflict", f"{name!r} is a template of the server's; use another name")
    return name


def _shown(snapshot: Snapshot) -> dict[str, Any]:
    return {"snapshotID": snapshot.id, "names": [snapshot.name] if snapshot.name else []}
