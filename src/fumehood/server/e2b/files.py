"""envd's filesystem service, but for watching."""

import errno
import posixpath
import stat
from contextlib import suppress

from aiohttp import web

from fumehood.errors import ConfigError
from fumehood.long_json import Items
from fumehood.ops import envd, files
from fumehood.server.bodies import Refused
from fumehood.server.e2b import access, rpc
from fumehood.server.e2b.control import as_time
from fumehood.server.e2b.rpc import Message, field
from fumehood.server.gateway import HELD
from fumehood.supervisor.entrance import Entrance

routes = rpc.Calls("filesystem.Filesystem")

MOST_ENTRIES = 50_000
_DEEPEST = 100
_TYPES = {stat.S_IFREG: "FILE", stat.S_IFDIR: "DIRECTORY", stat.S_IFLNK: "SYMLINK"}
_LATEST = 253_402_300_799  # The end of the year 9999.


@routes.unary("Stat")
async def describe(request: web.Request, message: Message) -> Message:
    try:
        return await _described(await access.entrance_of(request), path_in(message))
    except NotADirectoryError as error:  # Or `exists` would raise.
        raise FileNotFoundError(errno.ENOENT, error.strerror, error.filename) from None


@routes.unary("ListDir")
async def list_folder(request: web.Request, message: Message) -> Message:
    if (depth := field(message, "depth", int)) < 0:
        raise ConfigError("depth must be 1 or more")
    entrance, path = await access.entrance_of(request), path_in(message)
    listing = envd.List(path, min(depth, _DEEPEST), MOST_ENTRIES)
    rows, more = await entrance.perform(listing, request[HELD])
    if more:
        problem = f"{path!r} has too many entries for one answer; list it with less depth"
        raise Refused(413, "too_large", problem)
    return {"entries": Items(map(entry_json, rows))}


@routes.unary("MakeDir")
async def make_folder(request: web.Request, message: Message) -> Message:
    entrance, path = await access.entrance_of(request), path_in(message)
    try:
        await entrance.perform(files.Mkdir(path, exist_ok=False))
    except FileExistsError:
        if not (await entrance.perform(files.Stat(path))).is_dir:
            raise ConfigError(f"{path!r} is there, and is no folder; remove it first") from None
        raise
    return await _described(entrance, path)


@routes.unary("Move")
async def move(request: web.Request, message: Message) -> Message:
    entrance = await access.entrance_of(request)
    destination = path_in(message, "destination", required=True)
    await entrance.perform(files.Move(path_in(message, "source", required=True), destination))
    return await _described(entrance, destination)


@routes.unary("Remove")
async def remove(request: web.Request, message: Message) -> Message:
    entrance = await access.entrance_of(request)
    with suppress(FileNotFoundError):
        await entrance.perform(files.Remove(path_in(message, required=True), recursive=True))
    return {}


def path_in(message: Message, name: str = "path", *, required: bool = False) -> str:
    """An empty one means the home folder, which must not be moved or removed by a slip."""
    if not (path := field(message, name, str)) and required:
        raise ConfigError(f"the {name} is empty; name a file or a folder")
    return access.full_path(path, name)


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
