"""Routes for a sandbox's files. The path is in the query, where no proxy rewrites it."""

import dataclasses
import errno

from aiohttp import web

from fumehood.client.asynchronous import AsyncSandbox
from fumehood.client.files import file_path
from fumehood.errors import ConfigError
from fumehood.long_json import Items
from fumehood.ops import files
from fumehood.options.values import format_size
from fumehood.server import answers, bodies
from fumehood.server.api import shapes
from fumehood.server.gateway import HELD, TENANT

routes = web.RouteTableDef()

_PIECE = 1 << 20
_LARGEST = 1 << 53


@routes.get("/v1/sandboxes/{name}/files")
async def read(request: web.Request) -> web.StreamResponse:
    """A piece at a time, so that a slow reader holds one piece."""
    box, path = _sandbox(request), _path(request)
    offset = shapes.count_in(request.query, "offset", 0, 0, _LARGEST)
    wanted = shapes.count_in(request.query, "size", _LARGEST, 0, _LARGEST)
    size = min(wanted, max((await box.files.stat(path)).size - offset, 0))
    if size > box.options.max_file:
        most = format_size(box.options.max_file)
        raise OSError(errno.EFBIG, f"File is larger than {most}; read it in parts", path)
    request[bodies.SHARE].take(2 * min(size, _PIECE))  # The piece, and the socket's copy of it.
    data = await box.files.read(path, offset=offset, size=min(size, _PIECE))
    response = web.StreamResponse(headers={"Content-Disposition": "attachment"})
    response.content_type = "application/octet-stream"
    await response.prepare(request)
    while data and request.method != "HEAD":
        await response.write(data)
        offset, size = offset + len(data), size - len(data)
        data = await box.files.read(path, offset=offset, size=min(size, _PIECE)) if size else b""
    return response


@routes.put("/v1/sandboxes/{name}/files")
async def write(request: web.Request) -> web.Response:
    supervisor, path = request[TENANT].supervisor(shapes.managed_of(request)), _path(request)
    most = min(supervisor.options.max_file, bodies.MAX_HELD // 2)
    replace = shapes.flag_in(request.query, "replace", default=True)
    data = await bodies.read_bytes(request, most)
    await supervisor.perform(files.Write({file_path(path): data}, replace))
    return shapes.nothing()


@routes.delete("/v1/sandboxes/{name}/files")
async def remove(request: web.Request) -> web.Response:
    box = _sandbox(request)
    await box.files.remove(_path(request), recursive=shapes.flag_in(request.query, "recursive"))
    return shapes.nothing()


@routes.get("/v1/sandboxes/{name}/files/list")
async def list_folder(request: web.Request) -> web.StreamResponse:
    tenant = request[TENANT]
    entrance = tenant.entrance(tenant.supervisor(shapes.managed_of(request)))
    limit = shapes.count_in(request.query, "limit", 1000, 1, 10_000)
    listing = files.List(request.query.get("path", "."), limit)
    rows, more = await entrance.perform(listing, request[HELD])
    entries = Items(vars(files.entry_of(row)) for row in sorted(rows))
    return await answers.send(request, {"entries": entries, "truncated": more})


@routes.get("/v1/sandboxes/{name}/files/stat")
async def stat(request: web.Request) -> web.Response:
    return web.json_response(dataclasses.asdict(await _sandbox(request).files.stat(_path(request))))


@routes.post("/v1/sandboxes/{name}/files/mkdir")
async def make_folder(request: web.Request) -> web.Response:
    await _sandbox(request).files.mkdir(_path(request))
    return shapes.nothing()


@routes.post("/v1/sandboxes/{name}/files/move")
async def move(request: web.Request) -> web.Response:
    await _sandbox(request).files.move(_path(request), _path(request, "to"))
    return shapes.nothing()


def _sandbox(request: web.Request) -> AsyncSandbox:
    return request[TENANT].sandbox(shapes.managed_of(request))


def _path(request: web.Request, name: str = "path") -> str:
    if name not in request.query:
        raise ConfigError(f"the query has no {name!r}; add one, as in ?{name}=notes.txt")
    return request.query[name]
