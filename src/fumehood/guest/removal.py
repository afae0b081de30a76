"""Removes a tree of any depth, following no link."""

from __future__ import annotations

import os
import stat

from ..shared.new_file import ENTERING, Closing, temporary_name
from . import loop

_MAX_DEPTH = 64  # Each level holds a descriptor.


async def remove(folder: int, name: str, *, recursive: bool) -> None:
    if not stat.S_ISDIR(os.stat(name, dir_fd=folder, follow_symlinks=False).st_mode):
        os.unlink(name, dir_fd=folder)
        return
    if recursive:
        with Closing(os.open(name, ENTERING, dir_fd=folder)) as top:
            while await _empty(top, top, 0):
                pass
    os.rmdir(name, dir_fd=folder)


async def _empty(folder: int, top: int, depth: int) -> bool:
    """What lies too deep is moved up into `top`, for another pass. Return whether any was."""
    moved = False
    with os.scandir(folder) as entries:
        for count, entry in enumerate(entries):
            if count % 128 == 0:
                await loop.sleep(0)
            try:
                if not entry.is_dir(follow_symlinks=False):
                    os.unlink(entry.name, dir_fd=folder)
                elif depth == _MAX_DEPTH:
                    os.rename(entry.name, temporary_name(), src_dir_fd=folder, dst_dir_fd=top)
                    moved = True
                else:
                    with Closing(os.open(entry.name, ENTERING, dir_fd=folder)) as inner:
                        moved |= await _empty(inner, top, depth + 1)
                    os.rmdir(entry.name, dir_fd=folder)
            except FileNotFoundError:
                pass  # Someone else has removed it.
    return moved
