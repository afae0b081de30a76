"""Writes a file so that it appears whole, or not at all."""

from __future__ import annotations

import os

TEMPORARY_PREFIX = ".fumehood-partial-"

_CREATING = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW
# Without O_NONBLOCK, opening a pipe would wait for a writer.
READING = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
ENTERING = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW

NOTE = ".in"
notes: str | None = None
"""Where files outlive a kill: the folder with a link to the place of each that is half written."""


def temporary_name() -> str:
    return TEMPORARY_PREFIX + os.urandom(8).hex()


def noted_name(folder: int) -> str:
    """A temporary name that `partials` removes after a kill, until `drop_note`."""
    name = temporary_name()
    try:
        if notes:
            os.symlink(os.readlink(f"/proc/self/fd/{folder}"), f"{notes}/{name}{NOTE}")
    except OSError:
        pass  # A spoiled home must not stop writes elsewhere.
    return name


def drop_note(name: str | bytes) -> None:
    try:
        if notes:
            os.unlink(f"{notes}/{os.fsdecode(name)}{NOTE}")
    except OSError:
        pass


class NewFile:
    """Call `commit` or `abandon`. Whatever has the name now, a link too, is replaced unopened.

    With `in_place` it takes its name at once, which must be free. That saves a rename.
    """

    __slots__ = ("_folder", "_name", "_written_as", "fd", "size")

    def __init__(self, folder: int, name: str | bytes, mode: int, in_place: bool = False) -> None:
        self._folder = folder
        self._name = name
        self._written_as = name if in_place else noted_name(folder)
        try:
            self.fd = os.open(self._written_as, _CREATING, mode, dir_fd=folder)
        except OSError:
            drop_note(self._written_as)
            raise
        self.size = 0

    def write(self, data: bytes | memoryview) -> None:
        self.size += len(data)
        while data:
            data = data[os.write(self.fd, data) :]

    def commit(self, replace: bool = True) -> None:
        fd, self.fd = self.fd, -1
        os.close(fd)
        if self._written_as is self._name:
            return
        folder = self._folder
        if replace:
            os.rename(self._written_as, self._name, src_dir_fd=folder, dst_dir_fd=folder)
        else:
            os.link(self._written_as, self._name, src_dir_fd=folder, dst_dir_fd=folder)
            os.unlink(self._written_as, dir_fd=folder)
        drop_note(self._written_as)

    def abandon(self) -> None:
        try:
            os.unlink(self._written_as, dir_fd=self._folder)
        except OSError:
            pass  # Someone else has removed it.
        drop_note(self._written_as)
        if self.fd >= 0:
            os.close(self.fd)


class Closing(int):
    """A descriptor for `with`. Importing `contextlib` would slow the guest."""

    def __enter__(self) -> int:
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self)


def replace(path: str, data: bytes = b"", link: str | None = None) -> None:
    # The name is new, so the code cannot have left a FIFO there to stall us.
    draft = f"{path}.{os.urandom(6).hex()}"
    try:
        if link:
            os.symlink(link, draft)
        else:
            with open(draft, "xb") as file:
                file.write(data)
        os.rename(draft, path)
    except OSError:
        if os.path.lexists(draft):
            os.unlink(draft)
        raise
