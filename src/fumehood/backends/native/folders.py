"""Removes or copies a folder that a sandbox has written, whatever its modes and links."""

from __future__ import annotations

import ctypes
import errno
import os
import stat

from ...shared.linux import checked, libc
from ...shared.sizes import charge

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_DEEPEST = 200
_WHOLE_FILE = (ctypes.c_int64(0), ctypes.c_int64(0))
_WRITE_ALL_DIRTY = 3  # SYNC_FILE_RANGE_WAIT_BEFORE and _WRITE.
_OPAQUE = "user.overlay.opaque"


def remove(path: str) -> None:
    """Nothing may still be writing there. Subfolders move up to the top, so depth costs nothing."""
    try:
        top = os.open(path, _FOLDER)
    except FileNotFoundError:
        return
    try:
        os.fchmod(top, 0o700)
        queue = _empty(top, top)
        while queue:
            name = queue.pop()
            folder = os.open(name, _FOLDER, dir_fd=top)
            try:
                queue += _empty(folder, top)
            finally:
                os.close(folder)
            os.rmdir(name, dir_fd=top)
    finally:
        os.close(top)
    os.rmdir(path)


def _empty(folder: int, top: int) -> list[str]:
    """Delete the files, move the subfolders into `top`, and return their new names."""
    moved = []
    with os.scandir(folder) as listing:
        entries = [(entry.name, entry.is_dir(follow_symlinks=False)) for entry in listing]
    for name, is_folder in entries:
        if is_folder:
            moved.append(os.urandom(12).hex())
            os.chmod(name, 0o700, dir_fd=folder)
            os.rename(name, moved[-1], src_dir_fd=folder, dst_dir_fd=top)
        else:
            os.unlink(name, dir_fd=folder)
    return moved


class Copier:
    """Keeps owners, modes, times, holes, hard links, and an overlay's marks of what was deleted.

    It follows no link, even one that is swapped in meanwhile. A file whose stamp is in `earlier` is
    linked from the copy that was made then. `shared` is the room that those take.
    """

    def __init__(self, room: int, earlier: frozenset[tuple[str, int, int]] | None = None) -> None:
        self.stamps: set[tuple[str, int, int]] = set()
        self.room, self.shared = room, 0
        self._earlier = earlier
        self._first_names: dict[int, str] = {}

    def copy(self, source: str | int, target: str, before: str = "") -> None:
        """Into the folder `target`, which nothing else is writing. `before` is the earlier copy."""
        self._target, self._before = target, before
        self._folder(os.open(source, _FOLDER) if isinstance(source, str) else source, "")

    def _folder(self, folder: int, path: str) -> None:
        try:
            if path.count("/") > _DEEPEST:
                raise OSError(errno.ENAMETOOLONG, f"Nested more than {_DEEPEST} deep", path)
            for name in os.listdir(folder):
                try:
                    self._entry(folder, name, f"{path}/{name}")
                except FileNotFoundError:
                    pass  # It has just been removed.
            if path:
                self._describe(path, os.fstat(folder), folder)
        finally:
            os.close(folder)

    def _entry(self, folder: int, name: str, path: str) -> None:
        info, copy = os.stat(name, dir_fd=folder, follow_symlinks=False), self._target + path
        if stat.S_ISREG(info.st_mode):
            file = os.open(name, _FILE, dir_fd=folder)
            try:
                self._file(file, path)
            finally:
                os.close(file)
            return
        self._take(charge(info))
        if stat.S_ISDIR(info.st_mode):
            os.mkdir(copy, 0o700)
            self._folder(os.open(name, _FOLDER, dir_fd=folder), path)
        elif stat.S_ISLNK(info.st_mode):
            os.symlink(os.readlink(name, dir_fd=folder), copy)
            self._describe(path, info)
        elif stat.S_ISFIFO(info.st_mode) or (stat.S_ISCHR(info.st_mode) and not info.st_rdev):
            os.mknod(copy, stat.S_IFMT(info.st_mode))  # The device 0:0 marks a deleted file.
            self._describe(path, info)

    def _file(self, file: int, path: str) -> None:
        info, copy = os.fstat(file), self._target + path
        self.stamps.add(stamp := (path, info.st_ino, info.st_ctime_ns))
        if (first := self._first_names.setdefault(info.st_ino, copy)) != copy:
            os.link(first, copy, follow_symlinks=False)
        elif self._earlier and stamp in self._earlier:
            os.link(self._before + path, copy, follow_symlinks=False)
            self.shared += charge(info)
        else:
            if self._earlier is not None:  # A write through mmap to a dirty page changes no time.
                checked(libc.sync_file_range(file, *_WHOLE_FILE, _WRITE_ALL_DIRTY), path)
            self._take(4096)
            with open(copy, "xb", buffering=0) as written:
                written.truncate(info.st_size)
                at = 0
                while (at := _next_data(file, at)) < info.st_size:
                    size = min(os.lseek(file, at, os.SEEK_HOLE) - at, 64 << 20)
                    self._take(size - 4096 * (not at))
                    written.seek(at)
                    at += os.sendfile(written.fileno(), file, at, size) or info.st_size
            self._describe(path, info, file)

    def _describe(self, path: str, info: os.stat_result, source: int | None = None) -> None:
        copy = self._target + path
        os.lchown(copy, info.st_uid, info.st_gid)
        for name in os.listxattr(source) if source is not None else ():
            if name == _OPAQUE or (name.startswith("user.") and ".overlay." not in name):
                os.setxattr(copy, name, os.getxattr(source or 0, name))
        if not stat.S_ISLNK(info.st_mode):
            os.chmod(copy, stat.S_IMODE(info.st_mode))
        os.utime(copy, ns=(info.st_atime_ns, info.st_mtime_ns), follow_symlinks=False)

    def _take(self, size: int) -> None:
        self.room -= size
        if self.room < 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _next_data(file: int, at: int) -> int:
    try:
        return os.lseek(file, at, os.SEEK_DATA)
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise
        return 1 << 63
