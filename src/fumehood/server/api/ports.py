"""Routes for what goes in and out of a sandbox: previews, rules and connections."""

from aiohttp import web

from fumehood.client.network import port_number
from fumehood.errors import ConfigError
from fumehood.options import Options, values
from fumehood.server import bodies, previews
from fumehood.server.api import schemas, shapes
from fumehood.server.api.routes import BOX, body_of, query_of, route
from fumehood.server.api.schemas import answer, array, count, given, of, ref
from fumehood.server.gateway import TENANT

_SHOWN = answer(host=str, port=int, allowed=bool, reason=str, method=str | None, path=str | None)


@route("GET", BOX + "/ports", "listPorts", reply=answer(ports=list[int]))
async def list_ports(request: web.Request) -> web.Response:
    """List its published ports."""
    return web.json_response({"ports": previews.ports(shapes.managed_of(request))})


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
async def publish(request: web.Request) -> web.Response:
    """Publish a port, and get a signed link to it."""
    managed = shapes.managed_of(request)
    body = await body_of(request)
    try:
        seconds = values.duration(body.get("expires_in", previews.DEFAULT_SECONDS))
    except ValueError:
        seconds = None
    if seconds is None or seconds > previews.MOST_SECONDS:
        raise ConfigError("expires_in must be a time of up to 7 days, such as 600 or '8h'")
    link = await previews.publish(request, managed, port_number(body["port"], "port"), seconds)
    return web.json_response(link, status=201)


@route("DELETE", BOX + "/ports/{port}", "unpublishPort")
async def unpublish(request: web.Request) -> web.Response:
    """Withdraw every link to a port."""
    managed = shapes.managed_of(request)
    await previews.unpublish(managed, port_number(request.match_info["port"], "port"))
    return shapes.nothing()


@route("GET", BOX + "/network", "getNetwork", reply=ref("Network"))
async def show_rules(request: web.Request) -> web.Response:
    """Its network rules."""
    managed = shapes.managed_of(request)
    return _rules(managed.supervisor.network.options if managed.supervisor else managed.options)


@route(
    "PATCH", BOX + "/network", "updateNetwork", body=schemas.NETWORK_CHANGES, reply=ref("Network")
)
async def change_rules(request: web.Request) -> web.Response:
    """Replace each setting given."""
    tenant, managed = request[TENANT], shapes.managed_of(request)
    given = shapes.with_credentials(await bodies.read_json(request))
    supervisor = tenant.supervisor(managed)
    await tenant.update_network(supervisor, given)
    return _rules(supervisor.network.options)


@route(
    "GET",
    BOX + "/connections",
    "listConnections",
    query={"limit": count(1, 10_000, 100)},
    reply=answer(connections=array(_SHOWN)),
)
async def connections(request: web.Request) -> web.Response:
    """The latest connections tried since its start."""
    supervisor = shapes.managed_of(request).supervisor
    limit = query_of(request, "limit")
    entries = supervisor.network.log.entries()[-limit:] if supervisor else []
    found = [shapes.picked(entry, _SHOWN) for entry in entries]
    return web.json_response({"connections": found})


def _rules(options: Options) -> web.Response:
    shown = {name: getattr(options, name) for name in ("allow", "deny", "max_connections")}
    credentials = [{"host": it.host, "header": it.header} for it in options.credentials]
    return web.json_response(shown | {"max_upload": options.max_upload, "credentials": credentials})
