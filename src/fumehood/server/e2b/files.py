"""envd's filesystem service, but for watching."""

import errno
from contextlib import suppress

from aiohttp import web

from fumehood.errors import ConfigError
from fumehood.server.e2b import access, rpc
from fumehood.server.e2b.entries import files_of
from fumehood.server.e2b.rpc import Message, field

routes = rpc.Calls("filesystem.Filesystem")

_DEEPEST = 100


@routes.unary("Stat")
async def describe(request: web.Request, message: Message) -> Message:
    try:
        return {"entry": await (await files_of(request)).describe(path_in(message))}
    except NotADirectoryError as error:  # Or `exists` would raise.
        raise FileNotFoundError(errno.ENOENT, error.strerror, error.filename) from None


@routes.unary("ListDir", lists=True)
async def list_folder(request: web.Request, message: Message) -> Message:
    if (depth := field(message, "depth", int)) < 0:
        raise ConfigError("depth must be 1 or more")
    files = await files_of(request)
    return {"entries": await files.list_folder(path_in(message), min(depth, _DEEPEST))}


@routes.unary("MakeDir")
async def make_folder(request: web.Request, message: Message) -> Message:
    files, path = await files_of(request), path_in(message)
    try:
        await files.change("mkdir", path, parents=True, exist_ok=False)
    except FileExistsError:
        if (await files.stat(path, follow=True))[1] != "folder":
            raise ConfigError(f"{path!r} is there, and is no folder; remove it first") from None
        raise
    return {"entry": await files.describe(path)}


@routes.unary("Move")
async def move(request: web.Request, message: Message) -> Message:
    files, destination = await files_of(request), path_in(message, "destination", required=True)
    await files.change("move", path_in(message, "source", required=True), destination=destination)
    return {"entry": await files.describe(destination)}


@routes.unary("Remove")
async def remove(request: web.Request, message: Message) -> Message:
    files = await files_of(request)
    with suppress(FileNotFoundError):
        await files.change("remove", path_in(message, required=True), recursive=True)
    return {}


def path_in(message: Message, name: str = "path", *, required: bool = False) -> str:
    """An empty one means the home folder, which must not be moved or removed by a slip."""
    if not (path := field(message, name, str)) and required:
        raise ConfigError(f"the {name} is empty; name a file or a folder")
    return access.full_path(path, name)
