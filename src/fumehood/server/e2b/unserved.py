"""The parts of E2B's API that we do not serve. Each answers 501, and says what to use instead."""

from aiohttp import web
from aiohttp.typedefs import Handler

from fumehood.server.e2b.access import not_served

_TEMPLATES = "building or listing templates", "add [templates.NAME] to the server's config file"
_VOLUMES = "volumes", "keep files in a snapshot, or in a paused sandbox"
_SECRETS = "secrets", "pass a header in network.rules, or a variable in envs"
_OTHER = "this call", "docs/reference/e2b-api.md lists what works"


def _refusing(what: str, remedy: str) -> Handler:
    async def refuse(request: web.Request) -> web.Response:
        raise not_served(what, remedy)

    return refuse


def _routes(reason: tuple[str, str], *paths: str) -> list[web.RouteDef]:
    """Each path, and all below it."""
    refuse = _refusing(*reason)
    return [web.route("*", it, refuse) for path in paths for it in (path, f"{path}/{{id:.+}}")]


routes = [
    *_routes(_TEMPLATES, "/templates", "/v2/templates", "/v3/templates"),
    web.delete("/templates/tags", _refusing(*_TEMPLATES)),  # Or it would name a snapshot.
    *_routes(_VOLUMES, "/volumes", "/volumecontent"),
    *_routes(_SECRETS, "/secrets"),
    *(
        web.route("*", path, _refusing(*_OTHER))
        for path in ("/sandboxes/{id}/{name:.+}", "/v2/sandboxes/{id}/{name:.+}")
    ),
]
calls = [
    web.post(f"/{service}/{{name}}", _refusing(*_OTHER))
    for service in ("process.Process", "filesystem.Filesystem")
]
