"""Mounts E2B's routes, each group under its own way to authenticate."""

from aiohttp import web
from aiohttp.typedefs import Handler

from fumehood.server.e2b import (
    access,
    building,
    control,
    files,
    interpreter,
    processes,
    rpc,
    snapshots,
    watching,
)
from fumehood.server.e2b.access import not_served
from fumehood.server.e2b.boxes import BOXES, Boxes
from fumehood.server.gateway import SERVICE, Gateway, Surface

_TEMPLATES = "tags, or lists of templates", "give each build a name, and list the snapshots"
_VOLUMES = "volumes", "keep files in a snapshot, or in a paused sandbox"
_SECRETS = "secrets", "pass a header in network.rules, or a variable in envs"
_OTHER = "this call", "docs/reference/e2b-api.md lists what works"


def mount(gateway: Gateway) -> None:
    boxes = gateway.app[BOXES] = Boxes(gateway.app[SERVICE])
    gateway.app.cleanup_ctx.append(boxes.lifespan)
    builds = gateway.app[building.BUILDS] = building.Builds()
    gateway.lasting.append(builds)
    calls = [*processes.routes, *files.routes, *watching.routes, *_UNSERVED_CALLS]
    for surface in (
        Surface("e2b", [*control.routes, *snapshots.routes, *building.routes, *_UNSERVED]),
        Surface("e2b-uploads", building.uploads, building.by_link, is_visitor=True),
        Surface("e2b-envd", calls, access.by_envd_token, rpc.render),
        Surface(
            "e2b-files",
            files.plain_routes,
            access.by_token_or_signature,
            access.render,
            is_visitor=True,
        ),
        Surface("e2b-code", interpreter.routes, access.by_either_token, access.render),
    ):
        gateway.mount(surface)


def _refusing(what: str, remedy: str) -> Handler:
    async def refuse(request: web.Request) -> web.Response:
        raise not_served(what, remedy)

    return refuse


def _routes(reason: tuple[str, str], *paths: str) -> list[web.RouteDef]:
    """Each path, and all below it."""
    refuse = _refusing(*reason)
    return [web.route("*", it, refuse) for path in paths for it in (path, f"{path}/{{id:.+}}")]


# What we do not serve answers 501, and says what to use instead.
_UNSERVED = [
    *_routes(_TEMPLATES, "/templates", "/v2/templates", "/v3/templates"),
    web.delete("/templates/tags", _refusing(*_TEMPLATES)),  # Or it would name a snapshot.
    *_routes(_VOLUMES, "/volumes", "/volumecontent"),
    *_routes(_SECRETS, "/secrets"),
    *(
        web.route("*", path, _refusing(*_OTHER))
        for path in ("/sandboxes/{id}/{name:.+}", "/v2/sandboxes/{id}/{name:.+}")
    ),
]
_UNSERVED_CALLS = [
    web.post(f"/{service}/{{name}}", _refusing(*_OTHER))
    for service in ("process.Process", "filesystem.Filesystem")
]
