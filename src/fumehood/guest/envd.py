"""The file calls that E2B's API needs beyond ours: owners, metadata, and finer events."""

from __future__ import annotations

import fcntl
import os
import stat
import termios

from ..shared import linux
from ..shared.new_file import ENTERING, READING, TEMPORARY_PREFIX, Closing
from ..wire.channels import ChannelClosed
from . import loop, state, watching
from .files import as_line
from .paths import ResolvedPath, opened
from .state import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..wire.channels import Channel

_PREFIX = "user.e2b."
_MOST_METADATA = 16 << 10
_SETTLE_SECONDS = 2.0
_PLAIN_EVENTS = {
    watching.MODIFY: "WRITE",
    watching.ATTRIB: "CHMOD",
    watching.MOVED_FROM: "RENAME",
    watching.DELETE: "REMOVE",
}


class _Entries:
    def __init__(self) -> None:
        self._users, self._groups = _names("/etc/passwd"), _names("/etc/group")
        if "namespace" in (sudo := state.setup.get("sudo", ())):  # One id, seen as the code does.
            uid, gid, _ = sudo["user"]
            self._users[0], self._groups[0] = self._users.get(uid, ""), self._groups.get(gid, "")

    def of(self, folder: int, name: str, path: str) -> list[Any]:
        """Path, mode, size, time, owner, group, a link's target and its mode, and metadata."""
        info = os.stat(name, dir_fd=folder, follow_symlinks=False)
        target, mode_behind, metadata = "", 0, {}
        try:
            if stat.S_ISLNK(info.st_mode):
                target = os.readlink(name, dir_fd=folder)
                mode_behind = os.stat(name, dir_fd=folder).st_mode
                target = os.path.realpath(path)
            elif stat.S_ISREG(info.st_mode):
                metadata = _metadata(folder, name)
        except OSError:
            pass  # A link to nothing, or a file that is closed to us.
        owner = self._users.get(info.st_uid, str(info.st_uid))
        group = self._groups.get(info.st_gid, str(info.st_gid))
        facts = [info.st_mode, info.st_size, info.st_mtime, owner, group]
        return [path, *facts, target, mode_behind, metadata]

    def at(self, path: str, roots: list[str]) -> list[Any]:
        with ResolvedPath(path, roots, follow=False) as place:
            return self.of(place.folder, place.name, path)


async def describe(channel: Channel, request: dict[str, Any]) -> None:
    await channel.send(as_line(_Entries().at(request["path"], request["roots"])))


async def entries(channel: Channel, request: dict[str, Any]) -> None:
    """Down to `depth`, in order of path. Links are not followed below the top."""
    describer = _Entries()

    async def walk(folder: int, path: str, depth: int) -> None:
        with Closing(folder):
            for count, name in enumerate(sorted(os.listdir(folder))):
                if count % 256 == 0:
                    await loop.sleep(0)
                try:
                    row = describer.of(folder, name, os.path.join(path, name))
                    await channel.send(as_line(row))
                    if depth > 1 and stat.S_ISDIR(row[1]):
                        await walk(os.open(name, ENTERING, dir_fd=folder), row[0], depth - 1)
                except (FileNotFoundError, NotADirectoryError, PermissionError):
                    continue

    top = opened(request)
    await walk(top, request["path"], request["depth"])


async def label(channel: Channel, request: dict[str, Any]) -> None:
    with opened(request) as fd:
        for key, value in request["metadata"].items():
            os.setxattr(fd, _PREFIX + key, os.fsencode(value))


class _Watch(watching.Watch):
    """Its rows are an event, a path from the top, and the entry there if one was asked for."""

    def __init__(self, channel: Channel, request: dict[str, Any], fd: int) -> None:
        super().__init__(channel, request, fd)
        self._entries = _Entries() if request["entries"] else None
        self._mask = 0
        self._is_upload = False

    async def answer_probes(self) -> None:
        """For each piece from the host, say SETTLED once all that happened before it is told."""
        while (piece := await self._channel.receive()) and piece[1]:
            deadline = loop.now() + _SETTLE_SECONDS
            while loop.now() < deadline and (
                self._mask or any(fcntl.ioctl(self._fd, termios.FIONREAD, bytes(4)))
            ):
                await loop.sleep(0.001)
            await self._channel.send(as_line(["SETTLED", "", []]) * len(piece[1]))

    async def _hear(self, number: int, mask: int, name: str) -> None:
        self._mask = mask
        await super()._hear(number, mask, name)
        self._mask = 0
        self._is_upload = name.startswith(TEMPORARY_PREFIX) and bool(mask & watching.MOVED_FROM)

    async def _say(self, kind: str, path: str, is_folder: bool) -> None:
        if kind in ("ready", "overflow"):
            events = [kind.upper()]
        elif self._is_upload and self._mask & watching.MOVED_TO:
            # We write a file aside and rename it. envd sets its owner, and writes it in place.
            events = ["CREATE"] * (kind == "created") + ["CHMOD", "WRITE"]
        elif kind == "created" or self._mask & watching.MOVED_TO:
            events = ["CREATE"]
        else:
            events = [it for bit, it in _PLAIN_EVENTS.items() if self._mask & bit] or ["REMOVE"]
        entry = []
        try:
            if self._entries and kind in ("created", "modified"):
                entry = self._entries.at(path, self._roots)
        except (OSError, Refusal):
            pass  # It has gone again.
        for event in events:
            await self._channel.send(as_line([event, os.path.relpath(path, self._top), entry]))


async def watch(channel: Channel, request: dict[str, Any]) -> None:
    fd = watching.checked(linux.libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
    watcher = _Watch(channel, request, fd)
    probes = loop.Task(_until_closed(watcher))
    try:
        await watcher.run(request["path"])
    finally:
        probes.cancel()
        os.close(fd)


async def _until_closed(watcher: _Watch) -> None:
    try:
        await watcher.answer_probes()
    except ChannelClosed:
        pass


def _metadata(folder: int, name: str) -> dict[str, str]:
    found, room = {}, _MOST_METADATA
    with Closing(os.open(name, READING, dir_fd=folder)) as fd:
        for key in os.listxattr(fd):
            if key.startswith(_PREFIX):
                value = os.getxattr(fd, key)
                room -= len(key) + len(value)
                if room >= 0:
                    found[key[len(_PREFIX) :]] = os.fsdecode(value)
    return found


def _names(table: str) -> dict[int, str]:
    """Not by `pwd`, which can load libraries into the guest."""
    try:
        with Closing(os.open(table, READING)) as fd:
            lines = os.fsdecode(os.read(fd, 1 << 20)).splitlines()
    except OSError:
        return {}
    rows = (line.split(":") for line in reversed(lines))
    return {int(row[2]): row[0] for row in rows if len(row) > 2 and row[2].isdecimal()}
