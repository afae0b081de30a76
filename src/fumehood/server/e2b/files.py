"""envd's filesystem service but for watching, and its plain routes: health, and contents."""

import asyncio
import errno
import posixpath
import re
import stat
from collections.abc import AsyncIterator, Awaitable
from contextlib import aclosing, suppress
from typing import Any, TypeVar
from urllib.parse import quote

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from fumehood.errors import ConfigError
from fumehood.long_json import Items
from fumehood.ops import envd, files
from fumehood.server import bodies
from fumehood.server.bodies import Refused
from fumehood.server.e2b import access, rpc
from fumehood.server.e2b.control import as_time
from fumehood.server.e2b.rpc import Message, field
from fumehood.server.gateway import HELD, TENANT
from fumehood.supervisor.entrance import Entrance

routes = rpc.Calls("filesystem.Filesystem")

MOST_ENTRIES = 50_000
_DEEPEST = 100
_TYPES = {stat.S_IFREG: "FILE", stat.S_IFDIR: "DIRECTORY", stat.S_IFLNK: "SYMLINK"}
_LATEST = 253_402_300_799  # The end of the year 9999.

plain_routes = web.RouteTableDef()

_METADATA = "x-metadata-"
_MOST_METADATA = 3 << 10  # ext4 keeps all of a file's attributes in one block.
_MOST_FILES = 10_000
_PIECE = 256 << 10
_READ_AHEAD = 2 << 20  # What a download holds while its client reads nothing.
_ESCAPES = {"%22": '"', "%0A": "\n", "%0D": "\r", "\\\\": "\\"}
_T = TypeVar("_T")


@routes.unary("Stat")
async def describe(request: web.Request, message: Message) -> Message:
    try:
        return await _described(await access.entrance_of(request), path_in(request, message))
    except NotADirectoryError as error:  # Or `exists` would raise.
        raise FileNotFoundError(errno.ENOENT, error.strerror, error.filename) from None


@routes.unary("ListDir")
async def list_folder(request: web.Request, message: Message) -> Message:
    if (depth := field(message, "depth", int)) < 0:
        raise ConfigError("depth must be 1 or more")
    entrance, path = await access.entrance_of(request), path_in(request, message)
    listing = envd.List(path, min(depth, _DEEPEST), MOST_ENTRIES)
    rows, more = await entrance.perform(listing, request[HELD])
    if more:
        problem = f"{path!r} has too many entries for one answer; list it with less depth"
        raise Refused(413, "too_large", problem)
    return {"entries": Items(map(entry_json, rows))}


@routes.unary("MakeDir")
async def make_folder(request: web.Request, message: Message) -> Message:
    entrance, path = await access.entrance_of(request), path_in(request, message)
    try:
        await entrance.perform(envd.MakeFolder(path, request[access.CALLER].owner))
    except FileExistsError:
        if not (await entrance.perform(files.Stat(path))).is_dir:
            raise ConfigError(f"{path!r} is there, and is no folder; remove it first") from None
        raise
    return await _described(entrance, path)


@routes.unary("Move")
async def move(request: web.Request, message: Message) -> Message:
    entrance = await access.entrance_of(request)
    destination = path_in(request, message, "destination", required=True)
    await entrance.perform(
        files.Move(path_in(request, message, "source", required=True), destination)
    )
    return await _described(entrance, destination)


@routes.unary("Remove")
async def remove(request: web.Request, message: Message) -> Message:
    entrance = await access.entrance_of(request)
    with suppress(FileNotFoundError):
        await entrance.perform(
            files.Remove(path_in(request, message, required=True), recursive=True)
        )
    return {}


def path_in(
    request: web.Request, message: Message, name: str = "path", *, required: bool = False
) -> str:
    """An empty one means the home folder, which must not be moved or removed by a slip."""
    if not (path := field(message, name, str)) and required:
        raise ConfigError(f"the {name} is empty; name a file or a folder")
    return access.full_path(request, path, name)


def entry_json(row: files.Row) -> Message:
    """A row like `envd.ENTRY`, put E2B's way."""
    path, mode, size, time, owner, group, target, behind, metadata = row
    mode, behind = mode & 0xFFFF, behind & 0xFFFF
    kind = _TYPES.get(stat.S_IFMT(behind or mode), "UNSPECIFIED")
    entry = {
        "name": _text(posixpath.basename(path) or "/"),
        "type": f"FILE_TYPE_{kind}",
        "path": _text(path),
        "size": str(min(max(size, 0), 1 << 62)),
        "mode": (behind or mode) & 0o777,
        "permissions": stat.filemode(mode),
        "owner": _text(owner),
        "group": _text(group),
        "modifiedTime": as_time(time if 0 <= time <= _LATEST else 0),
        "metadata": {_text(key): _text(str(value)) for key, value in metadata.items()},
    }
    if stat.S_ISLNK(mode):
        entry |= {"isSymlink": True, "symlinkTarget": _text(target)}
    return entry


async def _described(entrance: Entrance, path: str) -> Message:
    return {"entry": entry_json(await entrance.perform(envd.Describe(path)))}


def _text(name: str) -> str:
    """A name need not be UTF-8, and the SDKs refuse a whole answer for one that is not."""
    return name.encode(errors="replace").decode()


@plain_routes.get("/health")
async def health(request: web.Request) -> web.Response:
    await _entrance(request)
    return web.Response(status=204)


@plain_routes.get("/files", allow_head=False)
async def download(request: web.Request) -> web.StreamResponse:
    entrance, path = await _entrance(request), _path(request, request.query.get("path"))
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


@plain_routes.post("/files")
async def upload(request: web.Request) -> web.Response:
    entrance, metadata = await _entrance(request), _metadata(request)
    named = request.query.get("path")
    if request.content_type != "multipart/form-data":
        body = bodies.pieces(request, request[access.BOX].managed.options.max_file)
        return web.json_response(
            [await _write(request, entrance, _path(request, named), body, metadata)]
        )
    if request.headers.get("Content-Encoding", "identity") != "identity":
        raise ConfigError("a form cannot be compressed; send the file as application/octet-stream")
    written: list[dict[str, Any]] = []
    form = await _in_time(request.multipart())
    while part := await _in_time(form.next()):
        if not isinstance(part, BodyPartReader) or part.name != "file":
            raise ConfigError("each part of the form must be a file, and be named 'file'")
        if len(written) == (1 if named else _MOST_FILES):
            raise ConfigError(f"send one file with `path`, or up to {_MOST_FILES} without it")
        path = _path(request, named or _file_name(part))
        written.append(await _write(request, entrance, path, _pieces(part), metadata))
    if not written:
        raise ConfigError("the form has no file; add a part named 'file'")
    return web.json_response(written)


async def _entrance(request: web.Request) -> Entrance:
    request[TENANT].charge(is_visitor=access.is_signed(request))
    return await access.entrance_of(request)


async def _write(
    request: web.Request,
    entrance: Entrance,
    path: str,
    pieces: AsyncIterator[bytes],
    metadata: dict[str, str],
) -> dict[str, Any]:
    await entrance.perform(envd.Store(pieces, path, request[access.CALLER].owner))
    try:
        if metadata:
            await entrance.perform(envd.Label(path, metadata))
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        raise access.not_served("metadata on this file system", "the file has none") from None
    answer = {"name": posixpath.basename(path), "type": "file", "path": path}
    return {**answer, "metadata": metadata} if metadata else answer


def _path(request: web.Request, given: str | None) -> str:
    if not given:
        raise ConfigError("the file has no path; give one, as in ?path=notes.txt")
    return access.full_path(request, given)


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
