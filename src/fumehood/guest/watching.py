"""Reports changes to files, by inotify. While the reader is slow, the kernel holds the events."""

from __future__ import annotations

import errno
import os
import stat
import struct

from ..shared import linux
from ..shared.new_file import TEMPORARY_PREFIX, Closing
from . import loop
from .files import as_line
from .paths import ResolvedPath
from .state import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..wire.channels import Channel

MODIFY, ATTRIB, MOVED_FROM, MOVED_TO, CREATE, DELETE = 0x2, 0x4, 0x40, 0x80, 0x100, 0x200
_OVERFLOW, _IGNORED, _IS_FOLDER = 0x4000, 0x8000, 0x40000000
_WANTED = MODIFY | ATTRIB | MOVED_FROM | MOVED_TO | CREATE | DELETE
_EVENT = struct.Struct("iIII")

# The kernel counts watches for each user of the host, and names take the guest's own memory.
_MAX_FOLDERS = 8192
_MAX_NAMES = 200_000


class Watch:
    """Turns inotify's events for one folder, or one tree, into those of a channel."""

    def __init__(self, channel: Channel, request: dict[str, Any], fd: int) -> None:
        self._channel = channel
        self._roots = request["roots"]
        self._recursive = request["recursive"]
        self._fd = fd
        self._top = ""
        self._only: str | None = None
        self._folders: dict[int, str] = {}
        self._known: set[str] = set()  # Tells a file that was replaced from a new one.
        self._last: list[Any] = []

    async def run(self, path: str) -> None:
        with ResolvedPath(path, self._roots) as place:
            self._top = place.path
            if stat.S_ISDIR(place.stat().st_mode):
                os.close(place.open())  # Below the top, an unreadable folder is passed over.
            else:
                # Its folder, since a file is often replaced rather than written to.
                self._only, self._recursive = place.path, False
                self._known.add(place.path)
                self._listen(place.folder, os.path.dirname(place.path))
        if not self._only:
            await self._add_tree(self._top, announce=False)
        await self._say("ready", self._top, False)
        while self._folders and (events := await loop.read(self._fd)):
            self._last = []
            at = 0
            while at < len(events):
                number, mask, _, length = _EVENT.unpack_from(events, at)
                at += _EVENT.size + length
                await self._hear(number, mask, os.fsdecode(events[at - length : at].rstrip(b"\0")))

    async def _hear(self, number: int, mask: int, name: str) -> None:
        if mask & _OVERFLOW:
            await self._say("overflow", self._top, True)
            await self._add_tree(self._top, announce=False)
        elif mask & _IGNORED:
            if self._folders.pop(number, None) == self._top:
                await self._say("deleted", self._top, True)
        elif name and number in self._folders and not name.startswith(TEMPORARY_PREFIX):
            path, is_folder = os.path.join(self._folders[number], name), bool(mask & _IS_FOLDER)
            if self._only in (None, path):
                await self._changed(path, mask, is_folder)

    async def _changed(self, path: str, mask: int, is_folder: bool) -> None:
        if mask & (DELETE | MOVED_FROM):
            self._known.discard(path)
            if is_folder and mask & MOVED_FROM:
                self._forget_tree(path)
            await self._say("deleted", path, is_folder)
        elif mask & (CREATE | MOVED_TO):
            if self._learn(path):
                await self._say("created", path, is_folder)
            elif mask & MOVED_TO:
                await self._say("modified", path, is_folder)
            if is_folder and self._recursive:
                await self._add_tree(path, announce=True)
        else:
            await self._say("modified", path, is_folder)

    async def _add_tree(self, top: str, *, announce: bool) -> None:
        """A new folder may have been filled before we could watch it: `announce` what is there."""
        queue = [] if self._only else [top]
        while queue:
            folder = queue.pop()
            try:
                with ResolvedPath(folder, self._roots, follow=False) as place:
                    fd = place.open()
            except (OSError, Refusal):
                continue  # It has gone, cannot be read, or has become a link.
            with Closing(fd):
                if place.path == folder and stat.S_ISDIR(os.fstat(fd).st_mode):
                    self._listen(fd, folder)
                    queue += await self._scan(fd, folder, announce)

    async def _scan(self, fd: int, folder: str, announce: bool) -> list[str]:
        inner = []
        with os.scandir(fd) as entries:
            for count, entry in enumerate(entries):
                if count % 512 == 0:
                    await loop.sleep(0)
                path = os.path.join(folder, entry.name)
                is_folder = entry.is_dir(follow_symlinks=False)
                if not entry.name.startswith(TEMPORARY_PREFIX) and self._learn(path) and announce:
                    await self._say("created", path, is_folder)
                if is_folder and self._recursive:
                    inner.append(path)
                if len(inner) > _MAX_FOLDERS:
                    raise Refusal("watches")
        return inner

    def _listen(self, fd: int, path: str) -> None:
        number = linux.libc.inotify_add_watch(self._fd, b"/proc/self/fd/%d" % fd, _WANTED)
        self._folders[checked(number)] = path
        if len(self._folders) > _MAX_FOLDERS:
            raise Refusal("watches")

    def _learn(self, path: str) -> bool:
        is_new = path not in self._known
        if len(self._known) < _MAX_NAMES:
            self._known.add(path)
        return is_new

    def _forget_tree(self, top: str) -> None:
        below = top + "/"
        self._known = {path for path in self._known if not path.startswith(below)}
        for number, path in list(self._folders.items()):
            if path == top or path.startswith(below):
                del self._folders[number]
                linux.libc.inotify_rm_watch(self._fd, number)

    async def _say(self, kind: str, path: str, is_folder: bool) -> None:
        if self._last != [kind, path, is_folder]:
            self._last = [kind, path, is_folder]
            await self._channel.send(as_line(self._last))


async def watch(channel: Channel, request: dict[str, Any]) -> None:
    with Closing(checked(linux.libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))) as fd:
        await Watch(channel, request, fd).run(request["path"])


def checked(result: int) -> int:
    try:
        return linux.checked(result, "inotify")
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EMFILE):
            raise Refusal("watches") from None
        raise
