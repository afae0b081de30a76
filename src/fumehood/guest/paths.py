"""Resolves a path, one name at a time, without leaving /workspace and `file_roots`.

The kernel is never given more than one name, and never follows a link or `..` for us: we read each
link, and hold each folder open. So a link that is swapped in meanwhile is checked like any other.
"""

from __future__ import annotations

import errno
import os
import stat

from ..shared.new_file import READING, Closing
from . import state
from .state import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

WORKSPACE = "/workspace"

_PASSING = getattr(os, "O_PATH", 0) | os.O_DIRECTORY | os.O_NOFOLLOW
_MAX_LINKS = 40  # As in Linux.
_MAX_DEPTH = 256  # Each level holds a descriptor.


def failure(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def real(path: str) -> str:
    return _moved(path, WORKSPACE, state.workspace)


def _moved(path: str, old: str, new: str) -> str:
    return new + path[len(old) :] if f"{path}/".startswith(f"{old}/") else path


class ResolvedPath:
    """Where a path leads: `name` in the open `folder`. It need not exist. Use it in `with`.

    Whoever acts on `name` must not follow a link there. `owner` gets the folders that are made.
    """

    def __init__(
        self,
        path: str,
        roots: Iterable[str],
        *,
        follow: bool = True,
        make_folders: bool = False,
        owner: list[int] | None = None,
    ) -> None:
        self._owner = owner
        self._roots = [_split(real(root)) for root in (WORKSPACE, *roots)]
        self._make_folders = make_folders
        self._links = 0
        self._names: list[str] = []
        self._folders = [os.open("/", _PASSING)]
        self.name = "."
        try:
            self._walk(_split(os.path.join(WORKSPACE, path)), follow)
        except BaseException:
            self.__exit__()
            raise

    @property
    def folder(self) -> int:
        return self._folders[-1]

    @property
    def path(self) -> str:
        """As callers know it, on every back end."""
        return _moved("/" + "/".join(self._full_names()), state.workspace, WORKSPACE)

    @property
    def holds_a_root(self) -> bool:
        names = self._full_names()
        return any(root[: len(names)] == names for root in self._roots)

    def stat(self) -> os.stat_result:
        return os.stat(self.name, dir_fd=self.folder, follow_symlinks=False)

    def mkdir(self, name: str) -> None:
        os.mkdir(name, dir_fd=self.folder)
        if self._owner:
            uid, gid = self._owner
            os.chown(name, uid, gid, dir_fd=self.folder, follow_symlinks=False)

    def open(self) -> int:
        """Open a file or a folder to read. Anything else is ENXIO, and is not opened."""
        while True:
            mode = self.stat().st_mode
            if stat.S_ISREG(mode) or stat.S_ISDIR(mode):
                try:
                    return os.open(self.name, READING, dir_fd=self.folder)
                except OSError as error:
                    if error.errno != errno.ELOOP:
                        raise
            elif not stat.S_ISLNK(mode):
                raise failure(errno.ENXIO)
            self._count_swap()
            self._walk([self.name], follow=True)

    def __enter__(self) -> ResolvedPath:
        return self

    def __exit__(self, *exception: object) -> None:
        while self._folders:
            os.close(self._folders.pop())

    def _full_names(self) -> list[str]:
        return self._names if self.name == "." else [*self._names, self.name]

    def _walk(self, ahead: list[str], follow: bool) -> None:
        while ahead:
            name = ahead.pop(0)
            if name == "..":
                self._go_up()
                continue
            if not self._names and f"/{name}" == WORKSPACE != state.workspace:
                ahead[:0] = _split(state.workspace)
                continue
            self._check([*self._names, name], passing=True)
            if ahead and self._enter(name, ahead):
                continue
            target = _link_target(self.folder, name) if ahead or follow else None
            if target is not None:
                self._links += 1
                if self._links > _MAX_LINKS:
                    raise failure(errno.ELOOP)
                while target.startswith("/") and self._names:
                    self._go_up()
                ahead[:0] = _split(target)
            elif not ahead:
                self.name = name
                break
            else:
                mode = os.stat(name, dir_fd=self.folder, follow_symlinks=False).st_mode
                if not (stat.S_ISDIR(mode) or stat.S_ISLNK(mode)):
                    raise self._dead_end([name, *ahead], errno.ENOTDIR)
                self._count_swap()
                ahead.insert(0, name)
        else:
            self.name = self._go_up()
        self._check(self._full_names(), passing=False)

    def _enter(self, name: str, ahead: list[str]) -> bool:
        """Step into a folder. False if `name` is something else."""
        if len(self._names) >= _MAX_DEPTH:
            raise failure(errno.ENAMETOOLONG)
        try:
            try:
                fd = os.open(name, _PASSING, dir_fd=self.folder)
            except FileNotFoundError:
                missing = self._dead_end([name, *ahead], errno.ENOENT)
                if not self._make_folders or ".." in ahead:
                    raise missing from None
                try:
                    self.mkdir(name)
                except FileExistsError:
                    pass
                fd = os.open(name, _PASSING, dir_fd=self.folder)
        except OSError as error:
            if error.errno in (errno.ENOTDIR, errno.ELOOP):
                return False
            raise
        self._folders.append(fd)
        self._names.append(name)
        return True

    def _go_up(self) -> str:
        if not self._names:
            return "."
        os.close(self._folders.pop())
        return self._names.pop()

    def _check(self, names: list[str], *, passing: bool) -> None:
        """The folders above a root may be passed through, and no more."""
        for root in self._roots:
            if names[: len(root)] == root or (passing and root[: len(names)] == names):
                return
        raise Refusal("denied")

    def _dead_end(self, rest: list[str], number: int) -> OSError:
        """A path that points outside is denied, whether or not it could be followed."""
        self._check(_split(os.path.normpath("/" + "/".join(self._names + rest))), passing=False)
        return failure(number)

    def _count_swap(self) -> None:
        self._links += 1
        if self._links > _MAX_LINKS:
            raise Refusal("denied")


def _split(path: str) -> list[str]:
    return [name for name in path.split("/") if name not in ("", ".")]


def _link_target(folder: int, name: str) -> str | None:
    try:
        return os.readlink(name, dir_fd=folder)
    except OSError as error:
        if error.errno in (errno.EINVAL, errno.ENOENT):
            return None
        raise


def opened(request: dict[str, Any]) -> Closing:
    """The file or folder that a request names, to read."""
    with ResolvedPath(request["path"], request["roots"]) as place:
        return Closing(place.open())
