"""The guest's ends of the tree stream."""

from __future__ import annotations

import errno
import os
import stat

from ..shared.new_file import drop_note, noted_name
from ..shared.packing import Packer
from ..shared.sizes import BLOCK
from ..shared.unpacking import Unpacker
from ..wire import tree
from . import loop, removal, state, usage
from .paths import ResolvedPath, failure, opened

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..wire.channels import Channel


async def put(channel: Channel, request: dict[str, Any]) -> dict[str, Any]:
    room = usage.Room(request)
    with ResolvedPath(request["path"], request["roots"], make_folders=True) as place:
        unpacker = Unpacker(place.folder, place.name, file_name=request["name"], umask=_umask())
        try:
            while (piece := await channel.receive()) and piece[1]:
                records = list(tree.records(piece[1]))
                room.take(len(piece[1]) + BLOCK * len(records))
                unpacker.write(records)
                await loop.sleep(0)
            unpacker.finish()
        except OSError as error:
            return _failed(error)
        finally:
            unpacker.close()
    return {"copied": [unpacker.files, unpacker.size, unpacker.skipped]}


async def get(channel: Channel, request: dict[str, Any]) -> dict[str, Any]:
    """The supervisor first sends the chosen paths, if any, each ended by a NUL."""
    only = None
    if request["chosen"]:
        only = os.fsdecode(await state.gathered(channel)).split("\0")[:-1]
    root = opened(request)
    batches = Packer(request["max_file"]).batches(root, only)
    try:
        for batch in batches:
            await channel.send(batch)
            await loop.sleep(0)
    except OSError as error:
        return _failed(error)
    finally:
        batches.close()
        os.close(root)
    return {}


async def move_by_copying(
    source: ResolvedPath, destination: ResolvedPath, room: usage.Room
) -> None:
    """Between file systems. The copy takes its name only once it is whole."""
    folder, copy = destination.folder, noted_name(destination.folder)
    try:
        if stat.S_ISLNK(source.stat().st_mode):
            os.symlink(os.readlink(source.name, dir_fd=source.folder), copy, dir_fd=folder)
        else:
            await _copy(source.open(), Unpacker(folder, copy, umask=_umask()), room)
        os.rename(copy, destination.name, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        loop.Task(_discard(os.dup(folder), copy))  # A cancelled task cannot wait.
        raise
    drop_note(copy)
    await removal.remove(source.folder, source.name, recursive=True)


async def _copy(root: int, unpacker: Unpacker, room: usage.Room) -> None:
    batches = Packer(1 << 63).batches(root)
    try:
        for batch in batches:
            room.take(len(batch))
            unpacker.feed(batch)
            await loop.sleep(0)
        unpacker.finish()
    finally:
        batches.close()
        unpacker.close()
        os.close(root)
    if unpacker.skipped:
        raise failure(errno.ENXIO)  # Going on would lose them.


async def _discard(folder: int, name: str) -> None:
    try:
        await removal.remove(folder, name, recursive=True)
    except OSError:
        pass  # It was never made.
    finally:
        drop_note(name)
        os.close(folder)


def _umask() -> int:
    mask = os.umask(0)
    os.umask(mask)
    return mask


def _failed(error: OSError) -> dict[str, Any]:

    return {"error": errno.errorcode.get(error.errno or 0, "EIO"), "below": error.filename}
