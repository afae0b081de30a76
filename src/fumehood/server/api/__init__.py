"""The JSON API, under /v1, and its OpenAPI document."""

from functools import partial
from typing import Any

from aiohttp import web

from fumehood.server.api import (
    account,
    archives,
    changes,
    history,
    routes,
    running,
    sandboxes,
    schemas,
)
from fumehood.server.api.routes import Declared
from fumehood.server.gateway import Surface, public
from fumehood.supervisor.entrance import offered

__all__ = [
    "SURFACES",
    "account",
    "archives",
    "changes",
    "document",
    "history",
    "running",
    "sandboxes",
]

_public = partial(Declared, "GET", security=[{}])
_PUBLIC = (
    _public("/v1/openapi.json", "getOpenApi", "This document.", reply={"type": "object"}),
    _public(
        "/healthz", "getHealth", "Whether it takes requests.", reply=schemas.answer(status=str)
    ),
    _public(
        "/metrics",
        "getMetrics",
        "Prometheus metrics. With a key, that key's too.",
        reply=schemas.of(str),
        media="text/plain",
        security=[{}, {"key": []}],
    ),
)


def document() -> dict[str, Any]:
    return routes.document([*routes.DECLARED, *_PUBLIC])


async def _describe(request: web.Request) -> web.Response:
    return web.json_response(document())


for _kind in offered():
    if _kind.route:
        routes.add_operation(_kind)

SURFACES = (
    Surface("api", routes.ROUTES),
    Surface("api", [web.get("/v1/openapi.json", _describe)], public),
)
