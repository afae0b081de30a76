"""Reads a tree into batches of the tree stream.

Every step is made from a descriptor and follows no link, so the tree may change meanwhile.
"""

from __future__ import annotations

import errno
import os
import stat
import sys

from ..wire import tree
from ..wire.frames import MAX_PAYLOAD
from .new_file import READING

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Generator, Iterable, Iterator
    from typing import Any

_ENCODING = sys.getfilesystemencoding()
_LATEST = (1 << 63) - 1


def as_nested(paths: Iterable[str]) -> dict[str, Any]:
    """Relative paths as a dict of dicts, by name."""
    top: dict[str, Any] = {}
    for path in paths:
        level = top
        for name in path.split("/"):
            if name in ("", ".", ".."):
                raise ValueError(f"{path!r} is not a plain relative path")
            level = level.setdefault(name, {})
    return top


class Packer:
    """An `OSError` from it has, as its `filename`, the path below the root."""

    def __init__(
        self, max_file: int, seen: Callable[[str, os.stat_result], object] | None = None
    ) -> None:
        self._max_file = max_file
        self._seen = seen
        self._parts: list[bytes] = []
        self._size = 0
        self._full: list[bytes] = []
        self._path = ""

    def batches(self, root: int, only: Iterable[str] | None = None) -> Generator[bytes, None, None]:
        """All of the open file or folder `root`, or `only` these paths and their folders."""
        chosen = None if only is None else as_nested(only)
        try:
            info = os.fstat(root)
            if stat.S_ISDIR(info.st_mode):
                yield from self._folder(root, info, 0, b"", chosen)
            elif stat.S_ISREG(info.st_mode):
                yield from self._file(root, info, 0, b"")
            else:
                raise OSError(errno.ENXIO, "Not a regular file or a folder")
        except OSError as error:
            error.filename = self._path
            raise
        self._end_batch()
        yield from self._full

    def _folder(
        self, fd: int, info: os.stat_result, depth: int, name: bytes, chosen: dict[str, Any] | None
    ) -> Iterator[bytes]:
        self._add(tree.FOLDER, depth, name, info)
        prefix = f"{self._path}/" if depth else ""
        depth += 1
        for child, openable in _children(fd, chosen):
            self._path = prefix + child
            if depth > tree.MAX_DEPTH:
                raise OSError(errno.ENAMETOOLONG, f"Nested more than {tree.MAX_DEPTH} deep")
            name = child.encode(_ENCODING, "surrogateescape")
            inner = _open(fd, name) if openable else None
            if inner is None:
                self._link(fd, depth, name)
            else:
                try:
                    info = os.fstat(inner)
                    if self._seen:
                        self._seen(self._path, info)
                    if stat.S_ISREG(info.st_mode):
                        yield from self._file(inner, info, depth, name)
                    elif stat.S_ISDIR(info.st_mode):
                        below = None if chosen is None else chosen[child]
                        yield from self._folder(inner, info, depth, name, below)
                    else:
                        self._add(tree.SKIPPED, depth, name, info)
                finally:
                    os.close(inner)
            while self._full:
                yield self._full.pop(0)

    def _file(self, fd: int, info: os.stat_result, depth: int, name: bytes) -> Iterator[bytes]:
        total = info.st_size
        if total <= self._max_file:
            data = os.read(fd, min(total + 1, tree.MAX_PIECE))
            if len(data) == total:
                self._add(tree.FILE, depth, name, info, data)
                return
            self._add(tree.FIRST, depth, name, info, data)
            total = len(data)
        while total <= self._max_file:
            data = os.read(fd, tree.MAX_PIECE)
            self._add(tree.MIDDLE if data else tree.LAST, 0, b"", info, data)
            if not data:
                return
            total += len(data)
            while self._full:
                yield self._full.pop(0)
        raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))

    def _link(self, folder: int, depth: int, name: bytes) -> None:
        try:
            target = os.readlink(name, dir_fd=folder)
            info = os.stat(name, dir_fd=folder, follow_symlinks=False)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOENT):
                raise
            self._add(tree.SKIPPED, depth, name, os.fstat(folder))
            return
        if self._seen:
            self._seen(self._path, info)
        self._add(tree.LINK, depth, name, info, target)

    def _add(
        self, kind: int, depth: int, name: bytes, info: os.stat_result, payload: bytes = b""
    ) -> None:
        size = tree.HEADER.size + len(name) + len(payload)
        if self._size + size > MAX_PAYLOAD or len(self._parts) >= 3 * tree.MAX_RECORDS:
            self._end_batch()
        mtime = info.st_mtime_ns
        if not -_LATEST < mtime < _LATEST:
            mtime = 0
        header = tree.HEADER.pack(kind, depth, info.st_mode & 0o777, len(name), mtime, len(payload))
        self._parts += (header, name, payload)
        self._size += size

    def _end_batch(self) -> None:
        self._full.append(b"".join(self._parts))
        self._parts.clear()
        self._size = 0


def _children(folder: int, chosen: dict[str, Any] | None) -> Iterator[tuple[str, bool]]:
    """Each name, and whether it may be a file or a folder. Merely opening a device can act."""
    if chosen is not None:
        for name in chosen:
            yield name, True
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            is_file = entry.is_file(follow_symlinks=False)
            yield entry.name, is_file or entry.is_dir(follow_symlinks=False)


def _open(folder: int, name: bytes) -> int | None:
    """None for a link, a socket, or what has gone."""
    try:
        return os.open(name, READING, dir_fd=folder)
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.ENOENT, errno.ENXIO, errno.EOPNOTSUPP):
            return None
        raise
