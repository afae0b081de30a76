"""Routes for the life of a sandbox, and its snapshots."""

import asyncio
import time
from contextlib import suppress
from typing import Any

from aiohttp import web

from fumehood.errors import FumehoodError
from fumehood.manager import ManagedSandbox
from fumehood.options import parse_option
from fumehood.server.api import schemas, shapes
from fumehood.server.api.routes import BOX, body_of, query_of, route
from fumehood.server.api.schemas import answer, array, count, given, of, one_of, ref
from fumehood.server.gateway import SERVICE, TENANT
from fumehood.server.policy import LIMITS
from fumehood.server.refusals import Refused
from fumehood.snapshots import Snapshot
from fumehood.store import check_name

IDLE_SECONDS = 3600.0
"""So that a sandbox which its client forgot is stopped."""


_SANDBOX = ref("Sandbox")
_USAGE = answer(cpu_time=float | None, memory=int | None, processes=int | None)
_LOG_LINE = answer(time=float, source=str, text=str)
_USAGE_SECONDS = 5.0


@route(
    "POST",
    "/v1/sandboxes",
    "createSandbox",
    body=given(name=of(schemas.NAME, "Random, if left out."), options=ref("Options")),
    reply=_SANDBOX,
    status=201,
)
async def create(request: web.Request) -> web.Response:
    """Make a stored sandbox, and start it."""
    tenant = request[TENANT]
    body = await body_of(request)
    name = _free_name(request, body)
    preset = {"idle_timeout": request.app[SERVICE].defaults.idle_timeout or IDLE_SECONDS}
    options = tenant.policy.vet(shapes.with_credentials(body.get("options", {})), preset)
    return _described(await tenant.create(name, options), 201)


@route(
    "GET",
    "/v1/sandboxes",
    "listSandboxes",
    query={
        "state": one_of("running", "paused", "stopped"),
        "label": array(str, "NAME=VALUE; all must match."),
        "after": of(str),
        "limit": count(1, 1000, 100),
    },
    reply=answer(sandboxes=array(ref("Summary")), next=of(str | None, "The next page's `after`.")),
)
async def list_all(request: web.Request) -> web.Response:
    """List the key's sandboxes, by name."""
    query, state = request.query, query_of(request, "state")
    limit = query_of(request, "limit")
    labels = parse_option("labels", query.getall("label", []))
    records = request[TENANT].records(labels, state)
    # By name, so that a page's end is a place that no deletion can move.
    after = query.get("after", "")
    found = sorted((it for it in records if it.name > after), key=lambda it: it.name)
    page = list(map(shapes.record_json, found[:limit]))
    following = page[-1]["name"] if len(found) > limit else None
    return web.json_response({"sandboxes": page, "next": following})


@route("GET", BOX, "getSandbox", reply=_SANDBOX)
async def describe(request: web.Request) -> web.Response:
    """Describe a sandbox."""
    return _described(shapes.managed_of(request))


@route("DELETE", BOX, "destroySandbox")
async def destroy(request: web.Request) -> web.Response:
    """Remove a sandbox and its files."""
    await shapes.managed_of(request).destroy()
    return shapes.nothing()


async def change_state(request: web.Request) -> web.Response:
    managed = shapes.managed_of(request)
    await getattr(managed, request.path.rpartition("/")[2])()
    return _described(managed)


for _step, _summary in {
    "start": "Start a sandbox, or resume it.",
    "stop": "End its processes, and keep its files.",
    "pause": "Freeze it, and keep its memory.",
    "resume": "Let a paused sandbox go on.",
}.items():
    route("POST", f"{BOX}/{_step}", f"{_step}Sandbox", summary=_summary, reply=_SANDBOX)(
        change_state
    )


@route(
    "POST", BOX + "/fork", "forkSandbox", body=given(name=schemas.NAME), reply=_SANDBOX, status=201
)
async def fork(request: web.Request) -> web.Response:
    """Make a running copy."""
    managed = shapes.managed_of(request)
    name = _free_name(request, await body_of(request))
    (copy,) = await request[TENANT].fork(managed, [name])
    return _described(copy, 201)


@route(
    "POST", BOX + "/restore", "restoreSandbox", body=given("snapshot", snapshot=str), reply=_SANDBOX
)
async def restore(request: web.Request) -> web.Response:
    """Put its files back as in a snapshot."""
    managed = shapes.managed_of(request)
    body = await body_of(request)
    await managed.restore(await request[TENANT].find_snapshot(body["snapshot"]))
    return _described(managed)


@route(
    "POST",
    BOX + "/snapshots",
    "takeSnapshot",
    body=given(name=schemas.NAME),
    reply=ref("Snapshot"),
    status=201,
)
async def take_snapshot(request: web.Request) -> web.Response:
    """Take a snapshot."""
    managed = shapes.managed_of(request)
    body = await body_of(request)
    snapshot = await request[TENANT].snapshot(managed, body.get("name"))
    return web.json_response(_snapshot_json(snapshot), status=201)


@route("GET", "/v1/snapshots", "listSnapshots", reply=answer(snapshots=array(ref("Snapshot"))))
async def list_snapshots(request: web.Request) -> web.Response:
    """List the key's snapshots."""
    found = await request[TENANT].list_snapshots()
    return web.json_response({"snapshots": list(map(_snapshot_json, found))})


@route("DELETE", "/v1/snapshots/{snapshot}", "deleteSnapshot")
async def delete_snapshot(request: web.Request) -> web.Response:
    """Remove a snapshot."""
    tenant = request[TENANT]
    await tenant.snapshots.delete(await tenant.find_snapshot(request.match_info["snapshot"]))
    return shapes.nothing()


@route(
    "GET",
    "/v1/stats",
    "listStats",
    reply=answer(
        stats=of(
            {"type": "object"},
            "One that cannot be measured in 5 s is left out.",
            additionalProperties=answer(
                time=of(float, "When it was measured."), **_USAGE["properties"]
            ),
        )
    ),
)
async def all_stats(request: web.Request) -> web.Response:
    """What each running or paused sandbox uses now, by name.

    Without `disk`, so that no sandbox is asked anything and none can hold up the rest.
    """
    tenant, found = request[TENANT], {}

    async def measure(managed: ManagedSandbox) -> None:
        if supervisor := managed.supervisor:
            with suppress(FumehoodError, OSError):
                async with asyncio.timeout(_USAGE_SECONDS):
                    usage = await supervisor.guest.boundary.usage()
                shown = shapes.picked(usage, _USAGE)
                found[managed.record.name] = shown | {"time": time.time()}

    live = [tenant.get(it.name) for it in tenant.records() if it.state != "stopped"]
    await asyncio.gather(*map(measure, live))
    return web.json_response({"stats": found})


@route("GET", BOX + "/logs", "getLogs", reply=answer(logs=array(_LOG_LINE)))
async def logs(request: web.Request) -> web.Response:
    """Its events, and the output of its set-up and services."""
    entries = shapes.managed_of(request).logs()
    lines = [shapes.picked(it, _LOG_LINE) for it in entries]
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
    return shapes.picked(snapshot, schemas.NAMED["Snapshot"])
