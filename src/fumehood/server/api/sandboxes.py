"""Routes for the life of a sandbox, and its snapshots."""

import asyncio
import dataclasses
import time
from contextlib import suppress
from typing import Any

from aiohttp import web

from fumehood.errors import ConfigError, FumehoodError
from fumehood.manager import ManagedSandbox
from fumehood.ops.sandbox import Measure
from fumehood.options import parse_option
from fumehood.server.api import shapes
from fumehood.server.gateway import SERVICE, TENANT
from fumehood.server.policy import LIMITS
from fumehood.server.refusals import Refused
from fumehood.snapshots import Snapshot
from fumehood.store import check_name

IDLE_SECONDS = 3600.0
"""So that a sandbox which its client forgot is stopped."""

routes = web.RouteTableDef()

_STATES = ("running", "paused", "stopped")
_USAGE_SECONDS = 5.0


@routes.post("/v1/sandboxes")
async def create(request: web.Request) -> web.Response:
    tenant = request[TENANT]
    body = await shapes.body_of(request, name=str, options=dict)
    name = _free_name(request, body)
    preset = {"idle_timeout": request.app[SERVICE].defaults.idle_timeout or IDLE_SECONDS}
    options = tenant.policy.vet(shapes.with_credentials(body.get("options", {})), preset)
    return _described(await tenant.create(name, options), 201)


@routes.get("/v1/sandboxes")
async def list_all(request: web.Request) -> web.Response:
    query = request.query
    if (state := query.get("state")) not in (None, *_STATES):
        raise ConfigError(f"state must be one of {', '.join(_STATES)}")
    limit = shapes.count_in(query, "limit", 100, 1, 1000)
    labels = parse_option("labels", query.getall("label", []))
    records = request[TENANT].records(labels, state)
    # By name, so that a page's end is a place that no deletion can move.
    after = query.get("after", "")
    found = sorted((it for it in records if it.name > after), key=lambda it: it.name)
    page = list(map(shapes.record_json, found[:limit]))
    following = page[-1]["name"] if len(found) > limit else None
    return web.json_response({"sandboxes": page, "next": following})


@routes.get("/v1/sandboxes/{name}")
async def describe(request: web.Request) -> web.Response:
    return _described(shapes.managed_of(request))


@routes.delete("/v1/sandboxes/{name}")
async def destroy(request: web.Request) -> web.Response:
    await shapes.managed_of(request).destroy()
    return shapes.nothing()


async def change_state(request: web.Request) -> web.Response:
    managed = shapes.managed_of(request)
    await getattr(managed, request.path.rpartition("/")[2])()
    return _described(managed)


for _step in ("start", "stop", "pause", "resume"):
    routes.post(f"/v1/sandboxes/{{name}}/{_step}")(change_state)


@routes.post("/v1/sandboxes/{name}/fork")
async def fork(request: web.Request) -> web.Response:
    managed = shapes.managed_of(request)
    name = _free_name(request, await shapes.body_of(request, name=str))
    (copy,) = await request[TENANT].fork(managed, [name])
    return _described(copy, 201)


@routes.post("/v1/sandboxes/{name}/restore")
async def restore(request: web.Request) -> web.Response:
    managed = shapes.managed_of(request)
    body = await shapes.body_of(request, "snapshot", snapshot=str)
    await managed.restore(await request[TENANT].find_snapshot(body["snapshot"]))
    return _described(managed)


@routes.post("/v1/sandboxes/{name}/snapshots")
async def take_snapshot(request: web.Request) -> web.Response:
    managed = shapes.managed_of(request)
    body = await shapes.body_of(request, name=str)
    snapshot = await request[TENANT].snapshot(managed, body.get("name"))
    return web.json_response(_snapshot_json(snapshot), status=201)


@routes.get("/v1/snapshots")
async def list_snapshots(request: web.Request) -> web.Response:
    found = await request[TENANT].list_snapshots()
    return web.json_response({"snapshots": list(map(_snapshot_json, found))})


@routes.delete("/v1/snapshots/{snapshot}")
async def delete_snapshot(request: web.Request) -> web.Response:
    tenant = request[TENANT]
    await tenant.snapshots.delete(await tenant.find_snapshot(request.match_info["snapshot"]))
    return shapes.nothing()


@routes.get("/v1/sandboxes/{name}/stats")
async def stats(request: web.Request) -> web.Response:
    managed = shapes.managed_of(request)
    supervisor = managed.supervisor or request[TENANT].supervisor(managed)
    return web.json_response(dataclasses.asdict(await supervisor.perform(Measure())))


@routes.get("/v1/stats")
async def all_stats(request: web.Request) -> web.Response:
    """Without `disk`, so that no sandbox is asked anything and none can hold up the rest."""
    tenant, found = request[TENANT], {}

    async def measure(managed: ManagedSandbox) -> None:
        if supervisor := managed.supervisor:
            with suppress(FumehoodError, OSError):
                async with asyncio.timeout(_USAGE_SECONDS):
                    usage = await supervisor.link.boundary.usage()
                shown = {name: getattr(usage, name) for name in ("cpu_time", "memory", "processes")}
                found[managed.record.name] = shown | {"time": time.time()}

    live = [tenant.get(it.name) for it in tenant.records() if it.state != "stopped"]
    await asyncio.gather(*map(measure, live))
    return web.json_response({"stats": found})


@routes.get("/v1/sandboxes/{name}/logs")
async def logs(request: web.Request) -> web.Response:
    entries = shapes.managed_of(request).logs()
    lines = [{"time": it.time, "source": it.source, "text": it.text} for it in entries]
    return web.json_response({"logs": lines})


def _free_name(request: web.Request, body: dict[str, Any]) -> str | None:
    if "name" not in body:
        return None
    name = check_name(body["name"])
    if request.app[SERVICE].manager.get(request[TENANT].owner, name):
        raise Refused(409, "exists", f"there is a sandbox named {name!r}; choose another name")
    return name


def _described(managed: ManagedSandbox, status: int = 200) -> web.Response:
    supervisor = managed.supervisor
    options = supervisor.network.options if supervisor else managed.options
    document = shapes.record_json(managed.record) | {
        "limits": {name: getattr(options, name) for name in LIMITS},
        "isolation": supervisor and supervisor.protections.isolation,
        "warnings": list(managed.warnings),
    }
    return web.json_response(document, status=status)


def _snapshot_json(snapshot: Snapshot) -> dict[str, Any]:
    shown = ("id", "name", "source", "created", "expires", "size")
    return {name: getattr(snapshot, name) for name in shown}
