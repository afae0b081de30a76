"""envd's plain routes: its health, and files' contents. Both ways are streamed."""

import asyncio
import errno
import posixpath
import re
from collections.abc import AsyncIterator, Awaitable
from contextlib import aclosing
from typing import Any, TypeVar
from urllib.parse import quote

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from fumehood.errors import ConfigError
from fumehood.ops import envd
from fumehood.server import bodies
from fumehood.server.e2b import access
from fumehood.server.gateway import TENANT
from fumehood.supervisor.entrance import Entrance

routes = web.RouteTableDef()

_METADATA = "x-metadata-"
_MOST_METADATA = 3 << 10  # ext4 keeps all of a file's attributes in one block.
_MOST_FILES = 10_000
_PIECE = 256 << 10
_READ_AHEAD = 2 << 20  # What a download holds while its client reads nothing.
_ESCAPES = {"%22": '"', "%0A": "\n", "%0D": "\r", "\\\\": "\\"}
_T = TypeVar("_T")


@routes.get("/health")
async def health(request: web.Request) -> web.Response:
    await _entrance(request)
    return web.Response(status=204)


@routes.get("/files", allow_head=False)
async def download(request: web.Request) -> web.StreamResponse:
    entrance, path = await _entrance(request), _path(request.query.get("path"))
    name = quote(posixpath.basename(path), errors="replace")
    headers = {
        "Content-Type": "application/octet-stream",
        "Content-Disposition": f"attachment; filename*=UTF-8''{name}",
    }
    async with aclosing(entrance.stream(envd.Fetch(path))) as pieces:
        first, second = await anext(pieces, b""), await anext(pieces, b"")
        if not second:
            return web.Response(body=first, headers=headers)
        request[bodies.SHARE].take(_READ_AHEAD)
        response = web.StreamResponse(headers=headers)
        await response.prepare(request)
        await response.write(first + second)
        async for piece in pieces:
            await response.write(piece)
    return response


@routes.post("/files")
async def upload(request: web.Request) -> web.Response:
    entrance, metadata = await _entrance(request), _metadata(request)
    named = request.query.get("path")
    if request.content_type != "multipart/form-data":
        body = bodies.pieces(request, request[access.BOX].managed.options.max_file)
        return web.json_response([await _write(entrance, _path(named), body, metadata)])
    if request.headers.get("Content-Encoding", "identity") != "identity":
        raise ConfigError("a form cannot be compressed; send the file as application/octet-stream")
    written: list[dict[str, Any]] = []
    form = await _in_time(request.multipart())
    while part := await _in_time(form.next()):
        if not isinstance(part, BodyPartReader) or part.name != "file":
            raise ConfigError("each part of the form must be a file, and be named 'file'")
        if len(written) == (1 if named else _MOST_FILES):
            raise ConfigError(f"send one file with `path`, or up to {_MOST_FILES} without it")
        path = _path(named or _file_name(part))
        written.append(await _write(entrance, path, _pieces(part), metadata))
    if not written:
        raise ConfigError("the form has no file; add a part named 'file'")
    return web.json_response(written)


async def _entrance(request: web.Request) -> Entrance:
    request[TENANT].charge(is_visitor=access.is_signed(request))
    return await access.entrance_of(request)


async def _write(
    entrance: Entrance, path: str, pieces: AsyncIterator[bytes], metadata: dict[str, str]
) -> dict[str, Any]:
    await entrance.perform(envd.Store(pieces, path))
    try:
        if metadata:
            await entrance.perform(envd.Label(path, metadata))
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        raise access.not_served("metadata on this file system", "the file has none") from None
    answer = {"name": posixpath.basename(path), "type": "file", "path": path}
    return {**answer, "metadata": metadata} if metadata else answer


def _path(given: str | None) -> str:
    if not given:
        raise ConfigError("the file has no path; give one, as in ?path=notes.txt")
    return access.full_path(given)


def _metadata(request: web.Request) -> dict[str, str]:
    headers = ((name.lower(), value) for name, value in request.headers.items())
    found = {name[len(_METADATA) :]: it for name, it in headers if name.startswith(_METADATA)}
    size = sum(len(key) + len(value) + 32 for key, value in found.items())
    if size > _MOST_METADATA or not all(0 < len(key) <= 246 for key in found):
        raise ConfigError("a file's metadata must be under 3k, with keys of 1 to 246 characters")
    return found


def _file_name(part: BodyPartReader) -> str | None:
    """Not aiohttp's, which drops a leading slash."""
    found = re.search(r'filename="([^"]*)"', part.headers.get("Content-Disposition", ""))
    name = found[1] if found else part.filename
    for escaped, plain in _ESCAPES.items():
        name = name and name.replace(escaped, plain)
    return name


async def _pieces(part: BodyPartReader) -> AsyncIterator[bytes]:
    while not part.at_eof():
        if piece := await _in_time(part.read_chunk(_PIECE)):
            yield piece


async def _in_time(reading: Awaitable[_T]) -> _T:
    try:
        async with asyncio.timeout(bodies.SILENCE_SECONDS):
            return await reading
    except TimeoutError:
        raise TimeoutError("no more of the form came in time; send it again") from None
    except (ValueError, AssertionError, RuntimeError, HttpProcessingError, web.RequestPayloadError):
        raise ConfigError("the form is cut short or damaged; send it again") from None
