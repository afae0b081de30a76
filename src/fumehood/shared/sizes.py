"""Adds up what folders hold, at any depth. They may be hostile."""

from __future__ import annotations

import os
import stat

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container, Generator

BLOCK = 4096
"""The least that an entry is charged, so that empty files count too."""

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def charge(info: os.stat_result) -> int:
    return max(info.st_blocks * 512, BLOCK)


def walk(top: str, skipped: Container[tuple[int, int]] = ()) -> Generator[int, None, None]:
    """Yield each entry's charge. It is whole only if nothing changes the folders meanwhile."""
    linked = set()
    # Only one folder is open at a time. Each above it is here, with the subfolders still to see.
    trail: list[tuple[os.stat_result, list[str]]] = []
    try:
        folder = os.open(top, os.O_RDONLY | os.O_DIRECTORY)
    except FileNotFoundError:
        return
    try:
        while True:
            trail.append((os.fstat(folder), []))
            with os.scandir(folder) as entries:
                for entry in entries:
                    try:
                        info = entry.stat(follow_symlinks=False)
                    except (FileNotFoundError, PermissionError):
                        continue
                    if (key := (info.st_dev, info.st_ino)) in skipped:
                        continue
                    if stat.S_ISDIR(info.st_mode):
                        trail[-1][1].append(entry.name)
                    yield 0 if key in linked else charge(info)
                    if info.st_nlink > 1 and not stat.S_ISDIR(info.st_mode):
                        linked.add(key)
            while (below := _open_next(folder, trail[-1][1])) is None:
                trail.pop()
                if not trail:
                    return
                folder = _step(folder, os.open("..", _FOLDER, dir_fd=folder))
                if not os.path.samestat(os.fstat(folder), trail[-1][0]):
                    return  # It was moved, and going on could lead out of `top`.
            folder = _step(folder, below)
    except FileNotFoundError:
        return  # The folder that we were in was removed.
    finally:
        os.close(folder)


def _open_next(folder: int, names: list[str]) -> int | None:
    while names:
        try:
            found = os.open(names.pop(), _FOLDER, dir_fd=folder)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            continue
        try:
            return os.open(".", _FOLDER, dir_fd=found)  # Or we might be unable to leave it.
        except PermissionError:
            pass
        finally:
            os.close(found)
    return None


def _step(old: int, new: int) -> int:
    os.close(old)
    return new
