"""Routes for files that say more than one operation does. No proxy rewrites a path in a query."""

import errno

from aiohttp import web

from fumehood.client.files import file_path
from fumehood.long_json import Items
from fumehood.ops import files
from fumehood.options.values import format_size
from fumehood.server import answers, bodies
from fumehood.server.api import schemas, shapes
from fumehood.server.api.routes import BOX, query_of, route
from fumehood.server.api.schemas import answer, array, count, of, ref
from fumehood.server.gateway import HELD, TENANT

_PIECE = 1 << 20
_LARGEST = 1 << 53


@route(
    "GET",
    BOX + "/files",
    "readFile",
    query={
        "path": schemas.PATH,
        "offset": count(0, _LARGEST, 0),
        "size": count(0, _LARGEST, _LARGEST),
    },
    required=("path",),
    reply=schemas.BYTES,
)
async def read(request: web.Request) -> web.StreamResponse:
    """Read a file.

    A piece at a time, so that a slow reader holds one piece.
    """
    box, path = request[TENANT].sandbox(shapes.managed_of(request)), query_of(request, "path")
    offset = query_of(request, "offset")
    wanted = query_of(request, "size")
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


@route(
    "PUT",
    BOX + "/files",
    "writeFile",
    query={
        "path": schemas.PATH,
        "replace": of(bool, "If false, a name that is taken gets EEXIST.", default=True),
    },
    required=("path",),
    body=schemas.BYTES,
)
async def write(request: web.Request) -> web.Response:
    """Make or replace a file, all at once."""
    supervisor, path = (
        request[TENANT].supervisor(shapes.managed_of(request)),
        query_of(request, "path"),
    )
    most = min(supervisor.options.max_file, bodies.MAX_HELD // 2)
    replace = query_of(request, "replace")
    data = await bodies.read_bytes(request, most)
    await supervisor.perform(files.Write({file_path(path): data}, replace))
    return shapes.nothing()


@route(
    "GET",
    BOX + "/files/list",
    "listFolder",
    query={"path": of(str, default="."), "limit": count(1, 10_000, 1000)},
    reply=answer(entries=array(ref("Entry")), truncated=bool),
)
async def list_folder(request: web.Request) -> web.StreamResponse:
    """List a folder."""
    tenant = request[TENANT]
    entrance = tenant.entrance(tenant.supervisor(shapes.managed_of(request)))
    limit = query_of(request, "limit")
    listing = files.List(query_of(request, "path"), limit)
    rows, more = await entrance.perform(listing, request[HELD])
    entries = Items(vars(files.entry_of(row)) for row in sorted(rows))
    return await answers.send(request, {"entries": entries, "truncated": more})
