"""E2B's control plane: making, finding, timing and ending sandboxes, and their snapshots."""

import asyncio
import hashlib
import math
import re
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, TypeVar
from urllib.parse import parse_qsl, unquote, urlsplit

from aiohttp import web

from fumehood.backends.providers import machine
from fumehood.errors import ConfigError
from fumehood.ops.sandbox import Ping
from fumehood.options import values
from fumehood.options.model import MIB
from fumehood.server import bodies
from fumehood.server.bodies import Refused
from fumehood.server.e2b import network, templates
from fumehood.server.e2b.access import not_served
from fumehood.server.e2b.boxes import (
    BOXES,
    KEY,
    Box,
    History,
    Terms,
    box_in_path,
    new_secret,
    seconds_to_live,
    token,
)
from fumehood.server.gateway import SERVICE, TENANT
from fumehood.server.tenant import new_name

routes = web.RouteTableDef()

ENVD_VERSION = "0.6.4"
"""The SDKs choose features by it. This is the first that opens them all."""

_LARGEST_BODY = 1 << 20
_MOST_METADATA = 64 << 10
_MOST_FORKS = 20
_LONGEST_RETENTION = 100 * 366 * 86400
_NEW: dict[str, type | tuple[type, ...]] = {
    "templateID": str,
    **dict.fromkeys(("timeout", "cpuCount", "memoryMB", "pausedRetentionSeconds"), int),
    **dict.fromkeys(("autoPause", "autoPauseMemory", "allow_internet_access", "secure"), bool),
    **dict.fromkeys(("autoResume", "network", "metadata", "envVars", "mcp", "iam"), dict),
    "volumeMounts": list,
}
_UNSERVED = {
    "mcp": "start the MCP server with a command",
    "iam": "pass credentials in network.rules",
    "volumeMounts": "keep files in a snapshot",
}

_MOST = 100
_T = TypeVar("_T")


@routes.post("/sandboxes")
@routes.post("/v2/sandboxes")
async def create(request: web.Request) -> web.Response:
    tenant, boxes = request[TENANT], request.app[BOXES]
    body = await fields_of(request, **_NEW)
    for name, remedy in _UNSERVED.items():
        if body.get(name) or (name == "mcp" and name in body):
            raise not_served(f"E2B's {name}", f"leave it out, and {remedy}")
    asked = dict(body.get("network", {}))
    if "allow_internet_access" in body:
        asked["allow_internet_access"] = body["allow_internet_access"]
    # Our own `e2b` back end bars sudo with no-new-privileges, which ours does not heed.
    root = False if machine.ID in _metadata(body) else None
    named = body.get("templateID", "base")
    template = await templates.find(request.app[SERVICE], tenant, named, root=root)
    given = {**network.translate(asked, tenant.policy.ceiling), "env": _texts(body, "envVars")}
    seconds = seconds_to_live(tenant, body.get("timeout"))
    resuming = bodies.check_fields(body.get("autoResume", {}), enabled=bool)
    agreed = Terms(
        **template.terms,
        ends=time.time() + seconds,
        metadata=_metadata(body),
        network=network.to_keep(asked),
        auto_pause=body.get("autoPause", False),
        auto_pause_memory=body.get("autoPauseMemory", True),
        auto_resume=resuming.get("enabled", False),
        retention=_retention(body),
    )
    name = new_name()
    if key := request.headers.get("Idempotency-Key"):
        name = hashlib.sha256(key.encode(errors="replace")).hexdigest()[:20]
    box = await template.start(boxes, tenant, name, given | sizes_in(body), agreed)
    if box.terms.paused_at or box.terms.ends < time.time() + seconds - 1:
        await box.connect(seconds)  # Its time counts from now, if the start was slow.
    return web.json_response(_handle(request, box), status=201)


@routes.post("/sandboxes/{id}/connect")
@routes.post("/v2/sandboxes/{id}/connect")
@routes.post("/sandboxes/{id}/resume")
async def connect(request: web.Request) -> web.Response:
    box = box_in_path(request)
    body = await fields_of(
        request, timeout=int, memory=bool, memoryMB=int, cpuCount=int, autoPause=bool
    )
    if any(body.get(name, it) != it for name, it in _sizes(box).items()):
        raise not_served(
            "resizing", "take a snapshot, and create a sandbox of the new size from it"
        )
    seconds = seconds_to_live(request[TENANT], body.get("timeout"))
    was_paused = await box.connect(seconds, reboot=body.get("memory") is False)
    if "autoPause" in body:
        await box.change(auto_pause=body["autoPause"])
    return web.json_response(_handle(request, box), status=201 if was_paused else 200)


@routes.get("/sandboxes/{id}")
async def describe(request: web.Request) -> web.Response:
    box = box_in_path(request)
    agreed, asked = box.terms, dict(box.terms.network)
    has_internet = asked.pop("allow_internet_access", True) and bool(request[TENANT].policy.ceiling)
    ending = "pause" if agreed.auto_pause else "kill"
    more = {
        "allowInternetAccess": has_internet,
        "network": {**asked, "allowPublicTraffic": False},
        "lifecycle": {"onTimeout": ending, "autoResume": agreed.auto_resume},
    }
    if box.paused:
        is_saved = box.managed.options.hibernate and agreed.has_memory
        more["pauseMode"] = "full" if box.managed.state == "paused" or is_saved else "filesystem"
    return web.json_response({**_handle(request, box), **_listed(box), **more})


@routes.get("/sandboxes")
@routes.get("/v2/sandboxes")
async def list_sandboxes(request: web.Request) -> web.Response:
    tenant, query = request[TENANT], request.query
    states = {it for text in query.getall("state", ()) for it in text.lower().split(",") if it}
    if states - {"running", "paused"}:
        raise ConfigError("state must be running, paused, or both with a comma")
    if request.path == "/sandboxes":
        states = {"running"}
    # The SDKs escape each key and value once more than a query needs.
    wanted = {unquote(k): unquote(v) for k, v in parse_qsl(query.get("metadata", ""), True)}
    after = _time_in(query.get("startedAfter"))
    ours = (record for record in tenant.records() if KEY in record.extra)
    found = [
        box
        for box in filter(None, (request.app[BOXES].known.get(record.id) for record in ours))
        if wanted.items() <= box.terms.metadata.items()
        and (not states or _state(box) in states)
        and query.get("template", box.terms.template).lower() == box.terms.template.lower()
        and _started(box) >= after
    ]
    return answer(request, found, lambda box: (box.managed.record.created, box.id), _listed)


@routes.delete("/sandboxes/{id}")
async def kill(request: web.Request) -> web.Response:
    await box_in_path(request).kill()
    return web.Response(status=204)


@routes.post("/sandboxes/{id}/timeout")
async def set_timeout(request: web.Request) -> web.Response:
    box = box_in_path(request)
    body = await fields_of(request, "timeout", timeout=int)
    await box.set_timeout(seconds_to_live(request[TENANT], body["timeout"]))
    return web.Response(status=204)


@routes.post("/sandboxes/{id}/pause")
async def pause(request: web.Request) -> web.Response:
    box = box_in_path(request)
    body = await fields_of(request, memory=bool, requireHealthyGuest=bool)
    if body.get("requireHealthyGuest") and not box.paused:
        await (await box.awake(request[TENANT])).perform(Ping())
    try:
        was_running = await box.pause(keep_memory=body.get("memory", True))
    except ConfigError as error:
        remedy = f"pause with mode='filesystem', or mend this: {error}"
        raise not_served("a pause with memory here", remedy) from None
    if not was_running:
        raise Refused(409, "paused", "the sandbox is paused already")
    return web.Response(status=204)


@routes.put("/sandboxes/{id}/paused-retention")
async def set_retention(request: web.Request) -> web.Response:
    box = box_in_path(request)
    await box.change(retention=_retention(await fields_of(request, pausedRetentionSeconds=int)))
    return web.Response(status=204)


@routes.put("/sandboxes/{id}/network")
async def set_network(request: web.Request) -> web.Response:
    box, tenant = box_in_path(request), request[TENANT]
    asked = await bodies.read_json(request, _LARGEST_BODY)
    changes = network.translate(asked, tenant.policy.ceiling)
    box.require_running()
    await box.awake(tenant)
    await tenant.update(box.managed, changes)
    await box.change(network=network.to_keep(asked))
    return web.Response(status=204)


@routes.get("/sandboxes/{id}/metrics")
async def get_metrics(request: web.Request) -> web.Response:
    box, bounds = box_in_path(request), []
    for name, default in (("start", "0"), ("end", "9" * 12)):
        if not re.fullmatch("[0-9]{1,12}", text := request.query.get(name, default)):
            raise ConfigError(f"{name} must be a whole number of seconds since 1970")
        bounds.append(int(text))
    supervisor = box.managed.supervisor if box.paused else await box.awake(request[TENANT])
    samples = await box.part(supervisor, History).read() if supervisor else []
    return web.json_response(
        [
            {**sample, "timestamp": as_time(sample["timestampUnix"])}
            for sample in samples
            if bounds[0] <= sample["timestampUnix"] <= bounds[1]
        ]
    )


@routes.post("/sandboxes/{id}/fork")
async def fork(request: web.Request) -> web.Response:
    box, tenant, boxes = box_in_path(request), request[TENANT], request.app[BOXES]
    body = await fields_of(request, timeout=int, count=int)
    if not 1 <= (count := body.get("count", 1)) <= _MOST_FORKS:
        raise ConfigError(f"count must be from 1 to {_MOST_FORKS}; fork again for more")
    seconds = seconds_to_live(tenant, body.get("timeout"))
    ends = time.time() + seconds
    agreed = replace(box.terms, secret=new_secret(), ends=ends, paused_at=None, is_for_build=False)
    names = [f"{templates.base_of(box.managed.record.name)}.{new_name()}" for _ in range(count)]
    with boxes.making(tenant, *names):
        sandboxes = await tenant.fork(box.managed, list(names), extra=agreed.as_extra())
        forks = [boxes.of(managed) for managed in sandboxes]
        await asyncio.gather(*(it.connect(seconds) for it in forks))  # Copying took some of it.
    return web.json_response([{"sandbox": _handle(request, it)} for it in forks], status=201)


async def fields_of(
    request: web.Request, required: str = "", /, **types: type | tuple[type, ...]
) -> dict[str, Any]:
    return bodies.check_fields(await bodies.read_json(request, _LARGEST_BODY), required, **types)


def sizes_in(body: dict[str, Any]) -> dict[str, int]:
    units = {"cpus": ("cpuCount", 1), "memory": ("memoryMB", MIB)}
    return {name: body[field] * unit for name, (field, unit) in units.items() if field in body}


def as_time(seconds: float) -> str:
    moment = datetime.fromtimestamp(seconds, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _texts(body: dict[str, Any], name: str) -> dict[str, str]:
    found: dict[str, Any] = body.get(name, {})
    if not all(isinstance(value, str) for value in found.values()):
        raise ConfigError(f"each value in {name} must be text; put it in quotes")
    return found


def _metadata(body: dict[str, Any]) -> dict[str, str]:
    metadata = _texts(body, "metadata")
    if sum(len(key) + len(value) + 8 for key, value in metadata.items()) > _MOST_METADATA:
        raise ConfigError("metadata must be under 64k in all; keep larger data in a file")
    return metadata


def _retention(body: dict[str, Any]) -> int | None:
    seconds: int | None = body.get("pausedRetentionSeconds")
    if seconds is not None and not 1 <= seconds <= _LONGEST_RETENTION:
        raise ConfigError("pausedRetentionSeconds must be from 1 second to 100 years, or null")
    return seconds


def _time_in(text: str | None) -> float:
    try:
        moment = datetime.fromisoformat(text or "1970-01-01")
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        raise ConfigError("startedAfter must be a time such as 2026-01-31T12:00:00Z") from None


def _state(box: Box) -> str:
    return "paused" if box.paused else "running"


def _started(box: Box) -> float:
    """As it is shown, so that a client can filter by what it was told."""
    return _time_in(as_time(box.managed.record.created))


def _sizes(box: Box) -> dict[str, int]:
    options = box.managed.options
    return {"cpuCount": math.ceil(options.cpus), "memoryMB": options.memory // MIB}


def _identity(box: Box) -> dict[str, Any]:
    return {
        "sandboxID": box.id,
        "templateID": box.terms.template,
        "alias": box.terms.template,
        "clientID": "fumehood",
        "envdVersion": ENVD_VERSION,
    }


def _handle(request: web.Request, box: Box) -> dict[str, Any]:
    """What a client needs to call into the sandbox."""
    preview = request.app[SERVICE].site.preview_origin(request, box.id, 1)
    return {
        **_identity(box),
        "envdAccessToken": box.envd_token,
        "trafficAccessToken": token(box.managed.record, "traffic"),
        "domain": urlsplit(preview).netloc.partition(".")[2],
    }


def _listed(box: Box) -> dict[str, Any]:
    return {
        **_identity(box),
        **_sizes(box),
        "diskSizeMB": box.managed.options.disk // MIB,
        "startedAt": as_time(box.managed.record.created),
        "endAt": as_time(box.terms.ends),
        "state": _state(box),
        "metadata": box.terms.metadata,
        "pausedRetentionSeconds": box.terms.retention,
        "expiresAt": box.expires and as_time(box.expires),
    }


def answer(
    request: web.Request,
    items: Iterable[_T],
    place: Callable[[_T], tuple[float, str]],
    shown: Callable[[_T], object],
) -> web.Response:
    """`place` gives an item's time and its id. The newest come first, unless `order` is asc."""
    with values.called("limit"):
        limit = values.count(1, 10 * _MOST)(request.query.get("limit", _MOST))
    if (order := request.query.get("order", "desc").lower()) not in ("asc", "desc"):
        raise ConfigError("order must be asc or desc")
    ordered = sorted(items, key=place, reverse=order == "desc")
    if token := request.query.get("nextToken"):
        if not (found := re.fullmatch(r"([0-9]{1,12}\.[0-9]{1,20})_([\w-]{1,64})", token)):
            raise ConfigError("nextToken is not one that this server gave; list from the start")
        last = float(found[1]), found[2]
        ordered = [
            it for it in ordered if (place(it) < last if order == "desc" else place(it) > last)
        ]
    response = web.json_response([shown(it) for it in ordered[:limit]])
    if len(ordered) > limit:
        when, id = place(ordered[limit - 1])
        response.headers["X-Next-Token"] = f"{float(when)!r}_{id}"
    return response
