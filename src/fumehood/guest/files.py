"""File calls. Each makes a `ResolvedPath`, and then acts on one name in an open folder."""

from __future__ import annotations

import errno
import os
import stat

from ..shared import linux
from ..shared.new_file import Closing, NewFile
from ..wire import frames
from . import loop, usage
from .paths import ResolvedPath, failure, opened
from .state import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..wire.channels import Channel

_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}
_ROWS_AT_ONCE = 256


async def write(channel: Channel, request: dict[str, Any]) -> None:
    room, roots, owner = usage.Room(request), request.get("roots", ()), request.get("owner")
    with ResolvedPath(request["path"], roots, make_folders=True, owner=owner) as place:
        mode = _mode_to_keep(place)
        file = NewFile(place.folder, place.name, 0o666 if mode is None else mode)
        try:
            if owner:
                os.fchown(file.fd, *owner)
            if mode is not None:
                os.fchmod(file.fd, mode)
            while (piece := await channel.receive()) and piece[1]:
                room.take(len(piece[1]))
                file.write(piece[1])
            file.commit(request.get("replace", True))
        except BaseException:
            file.abandon()
            raise


async def read(channel: Channel, request: dict[str, Any]) -> None:
    with opened(request) as fd:
        info = os.fstat(fd)
        if stat.S_ISDIR(info.st_mode):
            raise failure(errno.EISDIR)
        offset, size, most = request["offset"], request["size"], request["most"]
        if size != most and info.st_size - offset > most:
            raise failure(errno.EFBIG)
        # One byte more shows the host that the file has grown past the limit.
        left = most if size == most else most + 1
        while left and (data := os.pread(fd, min(left, frames.MAX_PAYLOAD), offset)):
            offset += len(data)
            left -= len(data)
            await channel.send(data)


async def describe(channel: Channel, request: dict[str, Any]) -> dict[str, Any]:
    with ResolvedPath(request["path"], request["roots"], follow=request["follow"]) as place:
        return {"entry": _entry(place.folder, place.name, place.path)}


async def entries(channel: Channel, request: dict[str, Any]) -> None:
    with ResolvedPath(request["path"], request["roots"]) as place:
        fd = place.open()
        prefix = place.path.rstrip("/") + "/"
    with Closing(fd):
        rows = []
        with os.scandir(fd) as found:
            for entry in found:
                try:
                    rows.append(as_line(_entry(fd, entry.name, prefix + entry.name)))
                except FileNotFoundError:
                    continue
                if len(rows) == _ROWS_AT_ONCE:
                    await channel.send(b"".join(rows))
                    await loop.sleep(0)
                    rows.clear()
        await channel.send(b"".join(rows))


async def mkdir(channel: Channel, request: dict[str, Any]) -> None:
    parents, owner = request["parents"], request.get("owner")
    with ResolvedPath(
        request["path"], request["roots"], make_folders=parents, owner=owner
    ) as place:
        try:
            place.mkdir(place.name)
        except FileExistsError:
            if not (request["exist_ok"] and stat.S_ISDIR(place.stat().st_mode)):
                raise


async def remove(channel: Channel, request: dict[str, Any]) -> None:
    from . import removal

    with ResolvedPath(request["path"], request["roots"], follow=False) as place:
        if place.holds_a_root:
            raise Refusal("root")
        await removal.remove(place.folder, place.name, recursive=request["recursive"])


async def move(channel: Channel, request: dict[str, Any]) -> dict[str, Any]:
    with ResolvedPath(request["path"], request["roots"], follow=False) as source:
        if source.holds_a_root:
            raise Refusal("root")
        source.stat()
        try:
            with ResolvedPath(
                request["destination"], request["roots"], follow=False, make_folders=True
            ) as destination:
                if destination.holds_a_root:
                    raise Refusal("root")
                await _move(source, destination, usage.Room(request))
        except Refusal as refusal:
            return {"error": refusal.code, "about": "destination"}
        except OSError as error:
            return {"error": errno.errorcode.get(error.errno or 0, "EIO"), "about": "destination"}
    return {}


async def chmod(channel: Channel, request: dict[str, Any]) -> None:
    with ResolvedPath(request["path"], request["roots"]) as place:
        # It may be unreadable, and `chmod` by name would follow a link that was swapped in.
        fd = os.open(place.name, os.O_PATH | os.O_NOFOLLOW, dir_fd=place.folder)
    with Closing(fd):
        if stat.S_ISLNK(os.fstat(fd).st_mode):
            raise Refusal("denied")
        os.chmod(f"/proc/self/fd/{fd}", request["mode"])


def as_line(row: list[Any]) -> bytes:
    return frames.encode_message({"row": row}) + b"\n"


async def _move(source: ResolvedPath, destination: ResolvedPath, room: usage.Room) -> None:
    try:
        os.rename(
            source.name, destination.name, src_dir_fd=source.folder, dst_dir_fd=destination.folder
        )
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        from . import transfers

        await transfers.move_by_copying(source, destination, room)


def _entry(folder: int, name: str, path: str) -> list[Any]:
    info = os.stat(name, dir_fd=folder, follow_symlinks=False)
    kind = _KINDS.get(stat.S_IFMT(info.st_mode), "other")
    try:
        target = os.readlink(name, dir_fd=folder) if kind == "link" else ""
    except OSError:
        target = ""  # It has just been replaced.
    return [path, kind, info.st_size, stat.S_IMODE(info.st_mode), info.st_mtime, target]


def _mode_to_keep(place: ResolvedPath) -> int | None:
    """The mode of the file that a write would replace, if it may. None if there is none."""
    try:
        mode = place.stat().st_mode
    except FileNotFoundError:
        return None
    if stat.S_ISLNK(mode):
        raise Refusal("denied")  # It was swapped in after the path had been resolved.
    if not stat.S_ISREG(mode):
        raise failure(errno.EISDIR if stat.S_ISDIR(mode) else errno.ENXIO)
    # A rename would replace a read-only file, where `open` refuses.
    if not mode & 0o222 and not linux.may(place.name, os.W_OK, dir_fd=place.folder):
        raise failure(errno.EACCES)
    return mode & 0o777
