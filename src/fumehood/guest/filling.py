"""Fills the home folder and the workspace from a snapshot's listing.

The supervisor has checked the listing. Each entry is made by one name, and no link is followed.
"""

from __future__ import annotations

import os
import stat
import sys

from ..shared.new_file import ENTERING, Closing
from ..wire import listing
from . import state
from .paths import WORKSPACE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..wire.listing import Record


_OURS = b"home\0.fumehood"  # Certificates and clients, which each start writes afresh.
_CREATING = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_MOST_COVERED = 5


class Roots:
    """Where the listing's roots are in this sandbox, and what under them is no part of it."""

    def __init__(self, mounts: list[str]) -> None:
        paths = (os.environ["HOME"], WORKSPACE)
        self.roots = {name: os.fsencode(paths[at]) for at, name in enumerate(listing.ROOTS)}
        self.left_out = {_OURS}
        for name, root in self.roots.items():
            for mount in map(os.fsencode, mounts):
                if (mount + b"/").startswith(root + b"/"):
                    self.left_out.add(name + mount[len(root) :].replace(b"/", b"\0"))

    def is_left_out(self, path: bytes, info: os.stat_result) -> bool:
        """By inode too, since code can rename the folder that a mount is in."""
        return path in self.left_out or (info.st_dev, info.st_ino) in state.mounted

    def leads_to_a_mount(self, path: bytes) -> bool:
        return any(mount.startswith(path + b"\0") for mount in self.left_out)


class Filler:
    """Always call `close`."""

    def __init__(self, places: Roots) -> None:
        self.path = b""
        self._places = places
        self._names: list[bytes] = []
        self._folders: list[tuple[int, int]] = []
        self._file: tuple[int, Record] | None = None
        self._shared: list[bytes | None] = []
        self._closed_folders: list[tuple[bytes, int]] = []
        self._kept: set[bytes] = set()
        self._covered: dict[bytes, None] = {}
        self._old_home = b""

    def add(self, record: Record) -> None:
        kind, depth, _, mtime, size, name, payload = record
        if kind == listing.DATA:
            while payload and self._file:
                written = os.pwrite(self._file[0], payload, size)
                payload, size = payload[written:], size + written
            return
        self._leave(depth)
        self._names[depth:] = (name,)
        self.path = path = b"\0".join(self._names)
        covered = (
            depth > len(self._folders)
            or path in self._places.left_out
            or (path in self._kept and kind != listing.FOLDER)
            or (kind == listing.OTHER_NAME and not self._shared[size])
        )
        if kind == listing.SHARED_FILE:
            self._shared.append(None if covered else path)
        if path == listing.ROOTS[0]:
            self._old_home = payload
        if covered:
            if depth and len(self._covered) < _MOST_COVERED:
                self._covered[b"/".join(self._names[: len(self._folders) + 1])] = None
        elif not depth:
            self._folders.append((os.open(self._root(name), ENTERING), mtime))
            self._empty(self._folders[0][0], path)
        else:
            self._make(self._folders[-1][0], record)

    def finish(self) -> dict[str, Any]:
        self._leave(0)
        # Last, and from the inside out, since a hard link may have had to reach into one.
        for path, mode in reversed(self._closed_folders):
            folder, name = self._reach(path)
            with Closing(folder):
                os.chmod(name, mode, dir_fd=folder)
        covered = [path.decode(errors="replace")[-200:] for path in self._covered]
        return {"covered": covered, "packages": _unlink_old_python()}

    def close(self) -> None:
        if self._file:
            os.close(self._file[0])
        while self._folders:
            os.close(self._folders.pop()[0])

    def _make(self, folder: int, record: Record) -> None:
        kind, _, mode, mtime, size, name, payload = record
        if kind in (listing.FILE, listing.SHARED_FILE):
            self._file = os.open(name, _CREATING, 0o600, dir_fd=folder), record
        elif kind == listing.FOLDER:
            is_new = self.path not in self._kept
            if is_new:
                os.mkdir(name, 0o700, dir_fd=folder)
            self._folders.append((os.open(name, ENTERING, dir_fd=folder), mtime))
            if is_new:
                os.fchmod(self._folders[-1][0], mode | 0o700)
                if ~mode & 0o700:
                    self._closed_folders.append((self.path, mode))
        elif kind == listing.OTHER_NAME:
            self._link(self._shared[size] or b"", folder, name)
        else:
            if kind == listing.PIPE:
                os.mkfifo(name, dir_fd=folder)
                os.chmod(name, mode, dir_fd=folder)
            else:
                if (payload + b"/").startswith(self._old_home + b"/"):
                    payload = self._places.roots[b"home"] + payload[len(self._old_home) :]
                os.symlink(payload, name, dir_fd=folder)
            os.utime(name, ns=(mtime, mtime), dir_fd=folder, follow_symlinks=False)

    def _link(self, first: bytes, folder: int, name: bytes) -> None:
        source, first_name = self._reach(first)
        with Closing(source):
            os.link(first_name, name, src_dir_fd=source, dst_dir_fd=folder, follow_symlinks=False)

    def _leave(self, depth: int) -> None:
        """Finish the file in hand, and the folders from `depth` down."""
        if self._file:
            (fd, (_, _, mode, mtime, size, _, _)), self._file = self._file, None
            with Closing(fd):
                os.ftruncate(fd, size)
                os.fchmod(fd, mode)
                os.utime(fd, ns=(mtime, mtime))
        while len(self._folders) > depth:
            fd, mtime = self._folders.pop()
            try:
                os.utime(fd, ns=(mtime, mtime))
            except PermissionError:
                pass  # The back end made it, as another user.
            finally:
                os.close(fd)

    def _empty(self, folder: int, path: bytes) -> None:
        """An image may have put files here, which the snapshot has too unless they were removed."""
        for name in map(os.fsencode, os.listdir(folder)):
            inner = path + b"\0" + name
            info = os.stat(name, dir_fd=folder, follow_symlinks=False)
            if self._places.is_left_out(inner, info):
                self._places.left_out.add(inner)
            elif stat.S_ISDIR(info.st_mode):
                with Closing(os.open(name, ENTERING, dir_fd=folder)) as fd:
                    self._empty(fd, inner)
                if self._places.leads_to_a_mount(inner):
                    self._kept.add(inner)
                else:
                    os.rmdir(name, dir_fd=folder)
            else:
                os.unlink(name, dir_fd=folder)

    def _root(self, name: bytes) -> bytes:
        return os.path.realpath(self._places.roots[name])

    def _reach(self, path: bytes) -> tuple[int, bytes]:
        """The open folder that `path` is in, and its name there. It may pass PATH_MAX."""
        root, *folders, name = path.split(b"\0")
        fd = os.open(self._root(root), ENTERING)
        for inner in folders:
            with Closing(fd) as outer:
                fd = os.open(inner, ENTERING, dir_fd=outer)
        return fd, name


def _unlink_old_python() -> bool:
    """Whether `~/.local` is our environment for packages. It must be remade for this Python."""
    prefix = f"{os.environ['HOME']}/.local"
    if not os.path.isfile(f"{prefix}/pyvenv.cfg"):
        return False
    for name in ("python", "python3", "python{}.{}".format(*sys.version_info)):
        if os.path.islink(f"{prefix}/bin/{name}"):
            os.unlink(f"{prefix}/bin/{name}")
    return True
