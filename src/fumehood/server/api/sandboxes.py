"""Routes for the life of a sandbox, its snapshots, its previews and its network."""

import asyncio
import time
from contextlib import suppress
from typing import Any

from aiohttp import web

from fumehood.client.network import port_number
from fumehood.errors import ConfigError, FumehoodError
from fumehood.manager import ManagedSandbox
from fumehood.options import Options, network, parse_option, values
from fumehood.options.changes import check_names
from fumehood.server import bodies, previews
from fumehood.server.api import schemas
from fumehood.server.api.routes import BOX, route, with_credentials
from fumehood.server.api.schemas import answer, array, count, given, of, one_of, picked, ref
from fumehood.server.bodies import Refused
from fumehood.server.gateway import SERVICE, TENANT
from fumehood.server.policy import LIMITS
from fumehood.server.tenant import Tenant
from fumehood.store import Record, check_name

IDLE_SECONDS = 3600.0
"""So that a sandbox which its client forgot is stopped."""


_SANDBOX = ref("Sandbox")
_USAGE = answer(cpu_time=float | None, memory=int | None, processes=int | None)
_LOG_LINE = answer(time=float, source=str, text=str)
_USAGE_SECONDS = 5.0

_SHOWN = answer(host=str, port=int, allowed=bool, reason=str, method=str | None, path=str | None)


@route(
    "POST",
    "/v1/sandboxes",
    "createSandbox",
    body=given(name=of(schemas.NAME, "Random, if left out."), options=ref("Options")),
    reply=_SANDBOX,
    status=201,
)
async def create(request: web.Request, tenant: Tenant, body: dict[str, Any]) -> object:
    """Make a stored sandbox, and start it."""
    name = _free_name(request, body)
    preset = {"idle_timeout": request.app[SERVICE].defaults.idle_timeout or IDLE_SECONDS}
    options = tenant.policy.vet(with_credentials(body.get("options", {})), preset)
    return _described(await tenant.create(name, options))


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
async def list_all(
    tenant: Tenant, state: str | None, label: list[str], after: str | None, limit: int
) -> object:
    """List the key's sandboxes, by name."""
    records = tenant.records(parse_option("labels", label), state)
    # By name, so that a page's end is a place that no deletion can move.
    found = sorted((it for it in records if it.name > (after or "")), key=lambda it: it.name)
    following = found[limit - 1].name if len(found) > limit else None
    return {"sandboxes": list(map(_summary, found[:limit])), "next": following}


@route("GET", BOX, "getSandbox", reply=_SANDBOX)
async def describe(managed: ManagedSandbox) -> object:
    """Describe a sandbox."""
    return _described(managed)


@route(
    "PATCH",
    BOX,
    "updateSandbox",
    body=schemas.CHANGES,
    reply=answer(now=array(str), next_start=array(str)),
)
async def update(request: web.Request, tenant: Tenant, managed: ManagedSandbox) -> object:
    """Replace each option given, and say when it applies."""
    return vars(await tenant.update(managed, with_credentials(await bodies.read_json(request))))


@route("DELETE", BOX, "destroySandbox")
async def destroy(managed: ManagedSandbox) -> None:
    """Remove a sandbox and its files."""
    await managed.destroy()


async def change_state(request: web.Request, managed: ManagedSandbox) -> object:
    await getattr(managed, request.path.rpartition("/")[2])()
    return _described(managed)


for _step, _text in {
    "start": "Start a sandbox, or resume it.",
    "stop": "End its processes, and keep its files.",
    "pause": "Freeze it, and keep its memory.",
    "resume": "Let a paused sandbox go on.",
}.items():
    route("POST", f"{BOX}/{_step}", f"{_step}Sandbox", summary=_text, reply=_SANDBOX)(change_state)


@route(
    "POST", BOX + "/fork", "forkSandbox", body=given(name=schemas.NAME), reply=_SANDBOX, status=201
)
async def fork(
    request: web.Request, tenant: Tenant, managed: ManagedSandbox, body: dict[str, Any]
) -> object:
    """Make a running copy."""
    (copy,) = await tenant.fork(managed, [_free_name(request, body)])
    return _described(copy)


@route(
    "POST", BOX + "/restore", "restoreSandbox", body=given("snapshot", snapshot=str), reply=_SANDBOX
)
async def restore(tenant: Tenant, managed: ManagedSandbox, body: dict[str, Any]) -> object:
    """Put its files back as in a snapshot."""
    await managed.restore(await tenant.find_snapshot(body["snapshot"]))
    return _described(managed)


@route(
    "POST",
    BOX + "/snapshots",
    "takeSnapshot",
    body=given(name=schemas.NAME),
    reply=ref("Snapshot"),
    status=201,
)
async def take_snapshot(tenant: Tenant, managed: ManagedSandbox, body: dict[str, Any]) -> object:
    """Take a snapshot."""
    return picked(await tenant.snapshot(managed, body.get("name")), schemas.NAMED["Snapshot"])


@route("GET", "/v1/snapshots", "listSnapshots", reply=answer(snapshots=array(ref("Snapshot"))))
async def list_snapshots(tenant: Tenant) -> object:
    """List the key's snapshots."""
    return {
        "snapshots": [picked(it, schemas.NAMED["Snapshot"]) for it in await tenant.list_snapshots()]
    }


@route("DELETE", "/v1/snapshots/{snapshot}", "deleteSnapshot")
async def delete_snapshot(request: web.Request, tenant: Tenant) -> None:
    """Remove a snapshot."""
    await tenant.snapshots.delete(await tenant.find_snapshot(request.match_info["snapshot"]))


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
async def all_stats(tenant: Tenant) -> object:
    """What each running or paused sandbox uses now, by name.

    Without `disk`, so that no sandbox is asked anything and none can hold up the rest.
    """
    found = {}

    async def measure(managed: ManagedSandbox) -> None:
        if supervisor := managed.supervisor:
            with suppress(FumehoodError, OSError):
                async with asyncio.timeout(_USAGE_SECONDS):
                    usage = await supervisor.guest.boundary.usage()
                shown = picked(usage, _USAGE)
                found[managed.record.name] = shown | {"time": time.time()}

    live = [tenant.get(it.name) for it in tenant.records() if it.state != "stopped"]
    await asyncio.gather(*map(measure, live))
    return {"stats": found}


@route("GET", BOX + "/logs", "getLogs", reply=answer(logs=array(_LOG_LINE)))
async def logs(managed: ManagedSandbox) -> object:
    """Its events, and the output of its set-up and services."""
    return {"logs": [picked(it, _LOG_LINE) for it in managed.logs()]}


def _free_name(request: web.Request, body: dict[str, Any]) -> str | None:
    if "name" not in body:
        return None
    name = check_name(body["name"])
    if request.app[SERVICE].manager.get(request[TENANT].owner, name):
        raise Refused(409, "exists", f"there is a sandbox named {name!r}; choose another name")
    return name


def _summary(record: Record) -> dict[str, Any]:
    """With no options: the server's are among them, and may name its paths."""
    return picked(record, schemas.NAMED["Summary"]) | {"labels": dict(record.labels)}


def _described(managed: ManagedSandbox) -> object:
    return _summary(managed.record) | {
        "limits": {name: getattr(managed.in_force, name) for name in LIMITS},
        "isolation": managed.supervisor and managed.supervisor.protections.isolation,
        "warnings": list(managed.warnings),
    }


@route("GET", BOX + "/ports", "listPorts", reply=answer(ports=list[int]))
async def list_ports(managed: ManagedSandbox) -> object:
    """List its published ports."""
    return {"ports": previews.ports(managed)}


@route(
    "POST",
    BOX + "/ports",
    "publishPort",
    body=given(
        "port",
        port=of(int | str, minimum=1, maximum=65535),
        expires_in=of(float | str, "An hour by default, and at most 7 days."),
    ),
    reply=ref("Link"),
    status=201,
)
async def publish(request: web.Request, managed: ManagedSandbox, body: dict[str, Any]) -> object:
    """Publish a port, and get a signed link to it."""
    try:
        seconds = values.duration(body.get("expires_in", previews.DEFAULT_SECONDS))
    except ValueError:
        seconds = None
    if seconds is None or seconds > previews.MOST_SECONDS:
        raise ConfigError("expires_in must be a time of up to 7 days, such as 600 or '8h'")
    return await previews.publish(request, managed, port_number(body["port"], "port"), seconds)


@route("DELETE", BOX + "/ports/{port}", "unpublishPort")
async def unpublish(request: web.Request, managed: ManagedSandbox) -> None:
    """Withdraw every link to a port."""
    await previews.unpublish(managed, port_number(request.match_info["port"], "port"))


@route("GET", BOX + "/network", "getNetwork", reply=ref("Network"))
async def show_rules(managed: ManagedSandbox) -> object:
    """Its network rules."""
    return _rules(managed.in_force)


@route(
    "PATCH", BOX + "/network", "updateNetwork", body=schemas.NETWORK_CHANGES, reply=ref("Network")
)
async def change_rules(request: web.Request, tenant: Tenant, managed: ManagedSandbox) -> object:
    """Replace each setting given."""
    changes = with_credentials(await bodies.read_json(request))
    check_names(changes, network.NAMES, "the network")
    tenant.supervisor(managed)  # Its reply shows the rules in force.
    await tenant.update(managed, changes)
    return _rules(managed.in_force)


@route(
    "GET",
    BOX + "/connections",
    "listConnections",
    query={"limit": count(1, 10_000, 100)},
    reply=answer(connections=array(_SHOWN)),
)
async def connections(managed: ManagedSandbox, limit: int) -> object:
    """The latest connections tried since its start."""
    entries = managed.supervisor.network.log.entries()[-limit:] if managed.supervisor else []
    return {"connections": [picked(entry, _SHOWN) for entry in entries]}


def _rules(options: Options) -> object:
    shown = {name: getattr(options, name) for name in ("allow", "deny", "max_connections")}
    credentials = [{"host": it.host, "header": it.header} for it in options.credentials]
    return shown | {"max_upload": options.max_upload, "credentials": credentials}
