"""Routes for what goes in and out of a sandbox: previews, rules and connections."""

from aiohttp import web

from fumehood.client.ports import port_number
from fumehood.errors import ConfigError
from fumehood.options import Options, values
from fumehood.server import bodies, previews
from fumehood.server.api import shapes
from fumehood.server.gateway import TENANT

routes = web.RouteTableDef()

_SHOWN = ("host", "port", "allowed", "reason", "method", "path")


@routes.get("/v1/sandboxes/{name}/ports")
async def list_ports(request: web.Request) -> web.Response:
    return web.json_response({"ports": previews.ports(shapes.managed_of(request))})


@routes.post("/v1/sandboxes/{name}/ports")
async def publish(request: web.Request) -> web.Response:
    managed = shapes.managed_of(request)
    body = await shapes.body_of(request, "port", port=(int, str), expires_in=shapes.NUMBER_OR_TEXT)
    try:
        seconds = values.duration(body.get("expires_in", previews.DEFAULT_SECONDS))
    except ValueError:
        seconds = None
    if seconds is None or seconds > previews.MOST_SECONDS:
        raise ConfigError("expires_in must be a time of up to 7 days, such as 600 or '8h'")
    link = await previews.publish(request, managed, port_number(body["port"], "port"), seconds)
    return web.json_response(link, status=201)


@routes.delete("/v1/sandboxes/{name}/ports/{port}")
async def unpublish(request: web.Request) -> web.Response:
    managed = shapes.managed_of(request)
    await previews.unpublish(managed, port_number(request.match_info["port"], "port"))
    return shapes.nothing()


@routes.get("/v1/sandboxes/{name}/network")
async def show_rules(request: web.Request) -> web.Response:
    managed = shapes.managed_of(request)
    return _rules(managed.supervisor.network.options if managed.supervisor else managed.options)


@routes.patch("/v1/sandboxes/{name}/network")
async def change_rules(request: web.Request) -> web.Response:
    tenant, managed = request[TENANT], shapes.managed_of(request)
    given = shapes.with_credentials(await bodies.read_json(request))
    supervisor = tenant.supervisor(managed)
    await tenant.update_network(supervisor, given)
    return _rules(supervisor.network.options)


@routes.get("/v1/sandboxes/{name}/connections")
async def connections(request: web.Request) -> web.Response:
    supervisor = shapes.managed_of(request).supervisor
    limit = shapes.count_in(request.query, "limit", 100, 1, 10_000)
    entries = supervisor.network.log.entries()[-limit:] if supervisor else []
    found = [{name: getattr(entry, name) for name in _SHOWN} for entry in entries]
    return web.json_response({"connections": found})


def _rules(options: Options) -> web.Response:
    shown = {name: getattr(options, name) for name in ("allow", "deny", "max_connections")}
    credentials = [{"host": it.host, "header": it.header} for it in options.credentials]
    return web.json_response(shown | {"max_upload": options.max_upload, "credentials": credentials})
