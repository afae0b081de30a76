"""The user's folder, opened for writing. No step follows a link, even one swapped in meanwhile."""

import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Self

from fumehood import locks
from fumehood.errors import ConfigError
from fumehood.options.values import format_size
from fumehood.workspace.contents import CHUNK, Spool, Version
from fumehood.workspace.folder import parents
from fumehood.workspace.names import SCRATCH_NAME


def _open_folder(name: str, above: int | None = None) -> int:
    # Not a constant: Windows lacks these flags, and loads this before it refuses a workspace.
    return os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=above)


class Target:
    """Holds a lock on the folder, so that two applies take turns."""

    def __init__(self, root: str) -> None:
        try:
            self._root = _open_folder(root)
        except OSError as error:
            raise ConfigError(
                f"cannot open the workspace {root!r}: {error.strerror}; put the folder back there"
            ) from None

    def __enter__(self) -> Self:
        with suppress(OSError):  # Some network file systems have no locks.
            locks.lock(self._root, wait=True)
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self._root)

    def status(self, path: str) -> os.stat_result | None:
        """What is at `path`. Nothing is, if a parent is a link or a file."""
        folder, _, name = path.rpartition("/")
        try:
            with self._opened(folder) as parent:
                return os.stat(name, dir_fd=parent, follow_symlinks=False)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                return None
            raise

    def read(self, path: str, status: os.stat_result, spool: Spool) -> Version:
        folder, _, name = path.rpartition("/")
        with self._opened(folder) as parent:
            if stat.S_ISLNK(status.st_mode):
                return spool.add(status.st_mode, [os.readlink(os.fsencode(name), dir_fd=parent)])
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            with open(os.open(name, flags, dir_fd=parent), "rb", buffering=0) as file:
                return spool.add(status.st_mode, iter(lambda: file.read(CHUNK), b""))

    def contents(self, folder: str) -> Iterator[tuple[str, bool]]:
        """Each path under `folder` and whether it is a folder, children before their parents."""
        with self._opened(folder) as descriptor, os.scandir(descriptor) as listing:
            entries = [(item.name, item.is_dir(follow_symlinks=False)) for item in listing]
        for name, is_folder in entries:
            if is_folder:
                yield from self.contents(f"{folder}/{name}")
            yield f"{folder}/{name}", is_folder

    def write(
        self, path: str, version: Version, replaced: os.stat_result | None, *, exact: bool
    ) -> None:
        """Put `version` at `path` in one step. Unless `exact`, only its x bit is taken."""
        folder, _, name = path.rpartition("/")
        with self._opened(folder, create=True) as parent:
            self._clear_scratch(parent)
            try:
                owner = replaced or os.fstat(parent)
                if version.is_link:
                    os.symlink(version.read(), SCRATCH_NAME, dir_fd=parent)
                    _hand_over(SCRATCH_NAME, parent, owner)
                else:
                    _write_scratch(parent, version, _permissions(version, replaced, exact), owner)
                os.rename(SCRATCH_NAME, name, src_dir_fd=parent, dst_dir_fd=parent)
            except BaseException:
                self._clear_scratch(parent)
                raise

    def remove(self, path: str, *, is_folder: bool = False) -> None:
        folder, _, name = path.rpartition("/")
        with self._opened(folder) as parent:
            (os.rmdir if is_folder else os.unlink)(name, dir_fd=parent)

    def sweep(self, folder: str) -> None:
        """Remove the scratch file that a crash may have left."""
        with suppress(OSError), self._opened(folder) as descriptor:
            self._clear_scratch(descriptor)

    def prune(self, path: str, staying: Collection[str]) -> None:
        """Remove the folders above `path` that are empty."""
        for folder in parents(path):
            if not folder or folder in staying:
                return
            with suppress(OSError):
                self.remove(folder, is_folder=True)

    def flush(self, folder: str) -> None:
        with suppress(OSError), self._opened(folder) as descriptor:
            os.fsync(descriptor)

    def _clear_scratch(self, parent: int) -> None:
        with suppress(FileNotFoundError):
            os.unlink(SCRATCH_NAME, dir_fd=parent)

    @contextmanager
    def _opened(self, folder: str, *, create: bool = False) -> Iterator[int]:
        current = os.dup(self._root)
        try:
            for name in filter(None, folder.split("/")):
                if create:
                    with suppress(FileExistsError):
                        os.mkdir(name, dir_fd=current)
                        _hand_over(name, current, os.fstat(current))
                above, current = current, _open_folder(name, current)
                os.close(above)
            yield current
        finally:
            os.close(current)


class Room:
    """Space that is held on the folder's file system, in a file that has no name."""

    def __init__(self, root: str) -> None:
        self.root = root
        self._file: IO[bytes] | None = None
        self._size = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._file:
            self._file.close()

    def reserve(self, size: int) -> None:
        try:
            if size > shutil.disk_usage(self.root).free:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if size and hasattr(os, "posix_fallocate"):  # macOS has none.
                self._file, self._size = tempfile.TemporaryFile(dir=self.root), size  # noqa: SIM115
                os.posix_fallocate(self._file.fileno(), 0, size)
        except OSError as error:
            # Any other refusal may be of the top folder alone, which need not be written.
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                need = f"; nothing was written, so free {format_size((size >> 20) + 1 << 20)}"
                raise OSError(error.errno, f"{error.strerror}{need}", self.root) from None

    def release(self, size: int) -> None:
        if self._file:
            self._size = max(0, self._size - size)
            self._file.truncate(self._size)


def _permissions(version: Version, replaced: os.stat_result | None, exact: bool) -> int | None:
    """None for a new file, which follows the umask. Never setuid."""
    if exact:
        return version.mode & 0o777
    if replaced is None or not stat.S_ISREG(replaced.st_mode):
        return None
    mode = replaced.st_mode & 0o777
    if mode & 0o100 == version.mode & 0o100:
        return mode
    return mode | 0o100 | (mode & 0o044) >> 2 if version.mode & 0o100 else mode & 0o666


def _write_scratch(
    parent: int, version: Version, permissions: int | None, owner: os.stat_result
) -> None:
    first = 0o600 if permissions is not None else 0o777 if version.mode & 0o100 else 0o666
    try:  # With no name until it is whole, so that a kill leaves no part of it.
        fd, is_named = os.open(".", os.O_WRONLY | os.O_TMPFILE, first, dir_fd=parent), False
    except (AttributeError, OSError):  # Only Linux has that, and not on every file system.
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        fd, is_named = os.open(SCRATCH_NAME, flags, first, dir_fd=parent), True
    with open(fd, "wb") as file:
        file.writelines(version.chunks())
        file.flush()
        with suppress(OSError):
            os.fchown(fd, owner.st_uid, owner.st_gid)
        if permissions is not None:
            os.fchmod(fd, permissions)
        os.fsync(fd)
        if not is_named:
            os.link(f"/proc/self/fd/{fd}", SCRATCH_NAME, dst_dir_fd=parent)


def _hand_over(name: str, parent: int, owner: os.stat_result) -> None:
    """What root writes in a user's folder should be that user's. For others this may fail."""
    with suppress(OSError):
        os.chown(name, owner.st_uid, owner.st_gid, dir_fd=parent, follow_symlinks=False)
