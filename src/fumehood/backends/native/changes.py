"""Writes an overlay's private layer as a layer of an image. All of it is hostile.

No link is followed, even one that is swapped in meanwhile. Devices, sockets and extended attributes
are left out.
"""

import errno
import os
import stat
from collections.abc import Iterator
from typing import IO

from fumehood.backends.native import identity
from fumehood.backends.native.bases import Ids
from fumehood.images import tars
from fumehood.images.tars import Entry
from fumehood.images.tree import DEEPEST, OPAQUE, WHITEOUT

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


def write(upper: str, archive: str, ids: Ids, room: int) -> None:
    """`room` bounds the files' sizes, holes included."""
    with open(archive, "wb") as file:
        tars.write(_Walk(ids, room).folder(os.open(upper, _FOLDER), ""), file, _content)


def _content(entry: Entry) -> IO[bytes]:
    return open(int(entry.data), "rb", closefd=False)


class _Walk:
    """A file's descriptor is in its entry's `data`, and is open until the next entry."""

    def __init__(self, ids: Ids, room: int) -> None:
        self._ids, self._room = ids, room
        self._linked: dict[int, Entry] = {}

    def folder(self, folder: int, prefix: str) -> Iterator[tuple[str, Entry]]:
        try:
            if prefix.count("/") >= DEEPEST:
                raise OSError(errno.ENAMETOOLONG, f"Nested more than {DEEPEST} deep", prefix)
            if prefix and "user.overlay.opaque" in os.listxattr(folder):
                yield prefix + OPAQUE, Entry("file")
            for name in sorted(os.listdir(folder)):
                yield from self._child(folder, prefix, name)
        finally:
            os.close(folder)

    def _child(self, folder: int, prefix: str, name: str) -> Iterator[tuple[str, Entry]]:
        info, path = os.stat(name, dir_fd=folder, follow_symlinks=False), prefix + name
        if name.startswith(WHITEOUT):
            raise OSError(errno.EILSEQ, f"No image can have a name that starts {WHITEOUT}", path)
        if stat.S_ISDIR(info.st_mode):
            yield path, self._entry("folder", info)
            yield from self.folder(os.open(name, _FOLDER, dir_fd=folder), f"{path}/")
        elif stat.S_ISLNK(info.st_mode):
            entry = self._entry("link", info)
            entry.target = os.readlink(name, dir_fd=folder)
            yield path, entry
        elif stat.S_ISFIFO(info.st_mode):
            yield path, self._entry("fifo", info)
        elif not stat.S_ISREG(info.st_mode):  # What lay below is hidden, as by the device 0:0.
            yield prefix + WHITEOUT + name, Entry("file")
        elif info.st_ino in self._linked:
            yield path, self._linked[info.st_ino]
        else:
            file = os.open(name, _FILE, dir_fd=folder)
            try:
                yield path, self._file(file, path)
            finally:
                os.close(file)

    def _file(self, file: int, path: str) -> Entry:
        info = os.fstat(file)
        entry = self._entry("file", info)
        entry.size, entry.data = info.st_size, str(file)
        self._room -= entry.size
        if self._room < 0:
            raise OSError(errno.EFBIG, "Its files are larger than `disk`", path)
        if info.st_nlink > 1:
            self._linked[info.st_ino] = entry
        return entry

    def _entry(self, kind: str, info: os.stat_result) -> Entry:
        def inside(number: int, first: int, own: int) -> int:
            return number - first if first and 0 <= number - first < identity.RANGE else own

        uid = inside(info.st_uid, self._ids.first_uid, self._ids.uid)
        gid = inside(info.st_gid, self._ids.first_gid, self._ids.gid)
        return Entry(kind, stat.S_IMODE(info.st_mode), uid, gid, max(int(info.st_mtime), 0))
