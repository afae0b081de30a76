"""Writes out a tree stream that may be hostile.

Each entry is made by one plain name in a folder that we hold open, and no link is ever followed.
So whatever the stream says, and whichever names the file system takes for the same, nothing is
written outside the root. Only files, folders and links are made, with no special mode bits.
"""

from __future__ import annotations

import errno
import os

from ..wire import tree
from ..wire.frames import ProtocolError
from .new_file import ENTERING, NewFile, temporary_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

# The list of what was skipped must fit in one frame, however its characters are escaped.
_MAX_SKIPPED, _SKIPPED_LENGTH = 100, 200


class TooMuch(OSError):
    """The stream passed the limit called `limit`."""

    def __init__(self, limit: str) -> None:
        super().__init__(errno.EFBIG, os.strerror(errno.EFBIG))
        self.limit = limit


class _Folder:
    def __init__(self, fd: int, name: bytes, mtime: int | None) -> None:
        self.fd = fd
        self.name = name
        self.mtime = mtime
        self.is_new = mtime is not None
        self.written: set[int] = set()
        """Inodes put into a folder that was there before, to notice two names for one file."""


class Unpacker:
    """Makes the stream's root as `name` in the open folder `parent`, merging with what is there.

    If the root is a file and `name` a folder, it goes in there as `file_name`. Always call `close`.
    An `OSError` has, as its `filename`, the path below the root.
    """

    def __init__(
        self,
        parent: int,
        name: str,
        *,
        file_name: str = "",
        max_file: float = float("inf"),
        max_bytes: float = float("inf"),
        max_entries: float = float("inf"),
        outside_links: bool = True,
        umask: int = 0o777,
    ) -> None:
        self.entries = 0
        self.files = 0
        self.size = 0
        self.skipped: list[str] = []
        self.made_root = False
        self._root = _Folder(parent, os.fsencode(name), None)
        self._file_name = os.fsencode(file_name)
        self._max_file, self._max_bytes, self._max_entries = max_file, max_bytes, max_entries
        self._outside_links = outside_links
        self._umask = umask  # Where it is known, most files need no chmod.
        self._folders: list[_Folder] = []
        self._file: NewFile | None = None
        self._name = b""

    def feed(self, batch: bytes) -> None:
        self.write(tree.records(batch))

    def write(self, records: Iterable[tuple[int, int, int, int, bytes, memoryview]]) -> None:
        try:
            for kind, depth, mode, mtime, name, payload in records:
                if (kind >= tree.MIDDLE) != (self._file is not None):
                    raise ProtocolError("a file's pieces were out of order")
                if kind < tree.MIDDLE:
                    self._begin(kind, depth, mode, mtime, name, payload)
                if self._file:
                    self._write(self._file, payload, kind in (tree.FILE, tree.LAST), mtime)
        except OSError as error:
            error.filename, error.filename2 = self._path(), None
            raise

    def finish(self) -> None:
        if self._file or not self.entries:
            raise ProtocolError("the tree was cut short")
        self._leave(0)

    def close(self) -> None:
        if self._file:
            self._file.abandon()
            self._file = None
        while self._folders:
            os.close(self._folders.pop().fd)

    def _begin(
        self, kind: int, depth: int, mode: int, mtime: int, name: bytes, payload: memoryview
    ) -> None:
        if depth > len(self._folders) or (not depth and self.entries):
            raise ProtocolError("an entry lay in no folder")
        if depth < len(self._folders):
            self._leave(depth)
        self._name = name if depth else b""
        if self.entries > self._max_entries:  # The root is not counted.
            raise TooMuch("max_entries")
        self.entries += 1
        if depth:
            folder = self._folders[-1]
        else:
            folder, name = self._place_root(kind)
        if kind >= tree.FILE:
            self._file = file = NewFile(folder.fd, name, mode, folder.is_new)
            if mode & self._umask:
                os.fchmod(file.fd, mode)
            if not folder.is_new:
                _claim(folder, name, os.fstat(file.fd).st_ino)
        elif kind == tree.FOLDER:
            self._enter(folder, name, mode, mtime)
        elif kind == tree.LINK and (self._outside_links or _stays_inside(bytes(payload), depth)):
            _make_link(folder, name, bytes(payload))
        elif len(self.skipped) < _MAX_SKIPPED:
            self.skipped.append(self._path()[-_SKIPPED_LENGTH:])

    def _place_root(self, kind: int) -> tuple[_Folder, bytes]:
        if kind in (tree.LINK, tree.SKIPPED):
            raise ProtocolError("the root was neither a file nor a folder")
        if kind != tree.FOLDER and self._file_name:
            try:
                fd = os.open(self._root.name, ENTERING, dir_fd=self._root.fd)
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                    raise
            else:
                self._folders.append(_Folder(fd, b"", None))
                self._max_entries = 0
                return self._folders[0], self._file_name
        return self._root, self._root.name

    def _write(self, file: NewFile, data: memoryview, is_last: bool, mtime: int) -> None:
        self.size += len(data)
        if file.size + len(data) > self._max_file:
            raise TooMuch("max_file")
        if self.size > self._max_bytes:
            raise TooMuch("max_bytes")
        file.write(data)
        if is_last:
            os.utime(file.fd, ns=(mtime, mtime))
            file.commit()
            self._file = None
            self.files += 1

    def _enter(self, parent: _Folder, name: bytes, mode: int, mtime: int) -> None:
        mode |= 0o700  # Or it could be neither filled nor removed.
        try:
            os.mkdir(name, mode, dir_fd=parent.fd)
            is_new = True
            self.made_root |= parent is self._root
        except FileExistsError:
            if parent.is_new:
                raise
            is_new = False
        fd = os.open(name, ENTERING, dir_fd=parent.fd)
        self._folders.append(_Folder(fd, name, mtime if is_new else None))
        self._name = b""
        if is_new and mode & self._umask:
            os.fchmod(fd, mode)

    def _leave(self, depth: int) -> None:
        while len(self._folders) > depth:
            folder = self._folders.pop()
            try:
                if folder.mtime is not None:
                    os.utime(folder.fd, ns=(folder.mtime, folder.mtime))
            finally:
                os.close(folder.fd)

    def _path(self) -> str:
        names = [folder.name for folder in self._folders[1:]] + [self._name]
        return os.fsdecode(b"/".join(filter(None, names)))


def _claim(folder: _Folder, name: bytes, inode: int) -> None:
    """Where case is ignored, `A` must not replace the `a` that the same stream has just made."""
    try:
        if os.stat(name, dir_fd=folder.fd, follow_symlinks=False).st_ino in folder.written:
            raise OSError(errno.EEXIST, os.strerror(errno.EEXIST))
    except FileNotFoundError:
        pass
    folder.written.add(inode)


def _make_link(folder: _Folder, name: bytes, target: bytes) -> None:
    if folder.is_new:
        os.symlink(target, name, dir_fd=folder.fd)
        return
    temporary = temporary_name()
    os.symlink(target, temporary, dir_fd=folder.fd)
    try:
        _claim(folder, name, os.stat(temporary, dir_fd=folder.fd, follow_symlinks=False).st_ino)
        os.rename(temporary, name, src_dir_fd=folder.fd, dst_dir_fd=folder.fd)
    except OSError:
        os.unlink(temporary, dir_fd=folder.fd)
        raise


def _stays_inside(target: bytes, depth: int) -> bool:
    """`..` is trusted only at the start: after a name, which may be a link, it leads anywhere."""
    names = [name for name in target.split(b"/") if name not in (b"", b".")]
    ups = names.count(b"..")
    return not target.startswith(b"/") and ups < depth and b".." not in names[ups:]
