"""Replaces files of the workspace that are still as the host knows them, and leaves the others.

Each edit is a piece of JSON, and then the pieces of its new contents.
"""

from __future__ import annotations

import errno
import hashlib
import os
import stat

from ..shared.new_file import READING, Closing, NewFile
from ..wire import frames
from . import loop, usage
from .paths import WORKSPACE, ResolvedPath
from .state import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..wire.channels import Channel

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


async def exchange(channel: Channel, request: dict[str, Any]) -> dict[str, Any]:
    """Reply with the number of each edit that was not made."""
    room, refused, number = usage.Room(request), [], 0
    while (piece := await channel.receive()) and piece[1]:
        edit = frames.decode_message(piece[1])
        room.take(edit["size"] or 0)
        try:
            await _make(channel, edit)
        except (OSError, Refusal) as error:
            if getattr(error, "errno", None) in _FULL:
                raise
            is_gone = isinstance(error, (FileNotFoundError, NotADirectoryError))
            refused += [] if is_gone and not edit["new"] else [number]
        while await _next(channel, edit):
            pass
        number += 1
        await loop.sleep(0)
    return {"refused": refused}


async def _make(channel: Channel, edit: dict[str, Any]) -> None:
    path, mode = edit["path"], edit["mode"]
    with ResolvedPath(path, (), follow=False, make_folders=bool(mode)) as place:
        if place.path != f"{WORKSPACE}/{path}":  # A folder has become a link.
            raise Refusal("denied")
        if mode and stat.S_ISREG(mode):
            file = NewFile(place.folder, place.name, 0o600)
            try:
                os.fchmod(file.fd, mode & 0o777)
                while data := await _next(channel, edit):
                    file.write(data)
                # Only now, so that the code has no more than an instant to write unseen.
                (file.commit if _make_way(place, edit) else file.abandon)()
            except BaseException:
                file.abandon()
                raise
        elif _make_way(place, edit):
            if _print(place):
                os.unlink(place.name, dir_fd=place.folder)
            if mode:
                os.symlink(await _next(channel, edit), place.name, dir_fd=place.folder)
    if not mode:
        _prune(path)


def _make_way(place: ResolvedPath, edit: dict[str, Any]) -> bool:
    """False if the edit is there already."""
    found = _print(place)
    if found == edit["new"]:
        return False
    if found != edit["old"] and not edit["aside"]:
        raise Refusal("denied")
    if found and found != edit["old"]:
        aside = f"{place.name}.sandbox"
        while os.path.lexists(f"/proc/self/fd/{place.folder}/{aside}"):
            aside += "~"
        os.rename(place.name, aside, src_dir_fd=place.folder, dst_dir_fd=place.folder)
    return True


def _print(place: ResolvedPath) -> str | None:
    """Its mode, as git has it, and its digest."""
    try:
        mode = place.stat().st_mode
    except FileNotFoundError:
        return None
    digest = hashlib.sha256()
    if stat.S_ISLNK(mode):
        digest.update(os.readlink(os.fsencode(place.name), dir_fd=place.folder))
        mode = stat.S_IFLNK
    elif stat.S_ISREG(mode):
        with Closing(os.open(place.name, READING, dir_fd=place.folder)) as fd:
            while data := os.read(fd, 1 << 20):
                digest.update(data)
        mode = 0o100755 if mode & 0o100 else 0o100644
    return f"{mode:o} {digest.hexdigest()}"


async def _next(channel: Channel, edit: dict[str, Any]) -> bytes:
    piece = await channel.receive() if edit["size"] else None
    if edit["size"] and not (piece and piece[1]):
        raise Refusal("denied")  # The host has gone, and half a file must not take the name.
    if piece:
        edit["size"] -= len(piece[1])
    return piece[1] if piece else b""


def _prune(path: str) -> None:
    try:
        while path := os.path.dirname(path):
            with ResolvedPath(path, (), follow=False) as place:
                os.rmdir(place.name, dir_fd=place.folder)
    except (OSError, Refusal):
        pass  # It has more in it.
