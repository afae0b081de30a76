"""Sends answers whose size a sandbox decides, in bounded memory and in turn with other keys."""

from collections.abc import Iterable

from aiohttp import web

from fumehood import long_json
from fumehood.server.gateway import LARGE, TENANT, hold


async def send(request: web.Request, document: object) -> web.StreamResponse:
    """`document` has a `long_json.Long` for all that may be large."""
    parts = long_json.parts(document)
    hold(request, sum(len(it) if isinstance(it, bytes) else it.size for it in parts))
    pieces, start = long_json.pieces(parts), b""
    for piece in pieces:
        if len(start := start + piece) > LARGE:
            break
    else:
        return web.Response(body=start, content_type="application/json", charset="utf-8")
    response = web.StreamResponse(headers={"Content-Type": "application/json; charset=utf-8"})
    await response.prepare(request)
    await response.write(start)
    await write(request, response, pieces)
    return response


async def write(
    request: web.Request, response: web.StreamResponse, pieces: Iterable[bytes]
) -> None:
    """A write waits only for a slow reader, so a fast one would keep the loop to itself."""
    for piece in pieces:
        await response.write(piece)
        await request[TENANT].turns.take(len(piece))
