"""Sends the home folder and the workspace for a snapshot, and fills them from one.

A path here is names joined by NUL, which sorts as the listing does.
"""

from __future__ import annotations

import errno
import hashlib
import os
import stat
import struct
import time
from collections import deque

from ..shared import linux
from ..shared.new_file import ENTERING, READING
from ..wire import listing
from ..wire.tree import MAX_DEPTH
from . import loop, standstill, state, trees, usage
from .filling import Filler, Roots
from .paths import failure

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from ..wire.channels import Channel
    from ..wire.listing import Record


_TICK = 0.02  # Files' times come from a clock that moves at least this often.
_TURN = 0.02
_BLOCK = 4096
_STAMP = struct.Struct("!Qq")
_ZEROS = bytes(listing.PIECE)


async def send(channel: Channel, request: dict[str, Any]) -> dict[str, Any] | None:
    """The supervisor sends the last listing. All stands still until it closes the channel."""
    still = standstill.of_pause or standstill.Standstill()
    sender = _Sender(channel, Roots(request["mounts"]))
    try:
        await still.begin()
        await sender.send()
        channel.end()
        while await channel.receive():
            pass
    except OSError as error:
        return _failed(error, sender.path)
    finally:
        if still is not standstill.of_pause:
            still.end()
    return None


async def fill(channel: Channel, request: dict[str, Any]) -> dict[str, Any]:
    filler, room = Filler(Roots(request["mounts"])), usage.Room(request)
    try:
        while (page := await channel.receive()) and page[1]:
            records = list(listing.records(page[1]))
            room.take(sum(map(_room_for, records)))
            for record in records:
                filler.add(record)
            await loop.sleep(0)
        return filler.finish()
    except OSError as error:
        return _failed(error, filler.path)
    finally:
        filler.close()


def _room_for(record: Record) -> int:
    """Whole blocks, or tiny pieces would take far more than `disk`. An entry pays for its first."""
    kind, _, _, length, offset, name, _ = record
    if kind == listing.DATA:
        return ((offset + length - 1) // _BLOCK + 1 - max(1, offset // _BLOCK)) * _BLOCK
    return len(name) if kind == listing.OTHER_NAME else _BLOCK


def _failed(error: OSError, path: bytes) -> dict[str, Any]:
    shown = path.replace(b"\0", b"/").decode(errors="replace")
    return {"error": errno.errorcode.get(error.errno or 0, "EIO"), "path": shown[-200:]}


class _Previous:
    """The last listing, read in step with the walk."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._ahead: deque[tuple[bytes, Record]] = deque()
        self._names: list[bytes] = []
        self._path = b""
        self._ended = False

    async def next_at(self, path: bytes) -> Record | None:
        """The entry at `path`, and at later calls its pieces."""
        while self._ahead or await self._read():
            if self._ahead[0][0] > path:
                break
            found, record = self._ahead.popleft()
            if found == path:
                return record
        return None

    async def _read(self) -> bool:
        page = None if self._ended else await self._channel.receive()
        self._ended = not (page and page[1])
        for record in listing.records(page[1] if page else b""):
            if record[0] < listing.DATA:
                self._names[record[1] :] = (record[5],)
                self._path = b"\0".join(self._names)
            self._ahead.append((self._path, record))
        return not self._ended


class _Sender:
    def __init__(self, channel: Channel, places: Roots) -> None:
        self.path = b""
        self._channel = channel
        self._places = places
        self._previous = _Previous(channel)
        self._pages = listing.Pages()
        self._shared: dict[tuple[int, int], int] = {}
        self._shared_count = 0
        self._mapped: set[int] | None = None
        self._stamped_device: int | None = None
        self._newest = 0
        self._turn_ends = 0.0

    async def send(self) -> None:
        self._mapped = _mapped_inodes()
        for name, root in self._places.roots.items():
            self.path = name
            self._shared.clear()  # The roots are separate mounts, which no hard link can cross.
            if not os.path.exists(root):
                self._pages.add(listing.FOLDER, 0, 0o700, 0, 0, name, root)
                continue
            info = os.stat(root)
            self._add(listing.FOLDER, 0, name, info, payload=root)
            if not self._places.is_left_out(name, info):
                self._stamped_device = info.st_dev if _times_every_write(root) else None
                await self._folder(None, os.path.realpath(root), info, 1)
        for page in self._pages.take(everything=True):
            await self._channel.send(page)
        # Or a write just after this could get the very time that a stamp holds.
        time.sleep(max(0.0, min(_TICK, self._newest / 1e9 + _TICK - time.time())))

    async def _folder(
        self, parent: int | None, name: bytes, info: os.stat_result, depth: int
    ) -> None:
        prefix = self.path + b"\0"
        with _Opened(parent, name, info) as fd:
            for child in sorted(map(os.fsencode, os.listdir(fd))):
                self.path = prefix + child
                if depth > MAX_DEPTH:
                    raise failure(errno.ENAMETOOLONG)
                await self._entry(fd, child, depth)
                await self._give_way()

    async def _entry(self, folder: int, name: bytes, depth: int) -> None:
        try:
            info = os.stat(name, dir_fd=folder, follow_symlinks=False)
        except FileNotFoundError:
            return  # A file call that was under way has moved it.
        if self._places.is_left_out(self.path, info):
            return
        if stat.S_ISREG(info.st_mode):
            await self._file(folder, name, info, depth)
        elif stat.S_ISDIR(info.st_mode):
            self._add(listing.FOLDER, depth, name, info)
            await self._folder(folder, name, info, depth + 1)
        elif stat.S_ISLNK(info.st_mode):
            self._add(listing.LINK, depth, name, info, payload=os.readlink(name, dir_fd=folder))
        elif stat.S_ISFIFO(info.st_mode):
            self._add(listing.PIPE, depth, name, info)

    async def _file(self, folder: int, name: bytes, info: os.stat_result, depth: int) -> None:
        kind, identity = listing.FILE, (info.st_dev, info.st_ino)
        if info.st_nlink > 1:
            if identity in self._shared:
                self._add(listing.OTHER_NAME, depth, name, info, self._shared[identity])
                return
            kind, self._shared[identity] = listing.SHARED_FILE, self._shared_count
            self._shared_count += 1
        stamp = self._stamp(info)
        self._add(kind, depth, name, info, info.st_size, stamp)
        if not info.st_size:
            return
        # Before anything is awaited, so that a file call cannot put another file in its place.
        with _Opened(folder, name, info) as fd:
            old = await self._previous.next_at(self.path)
            if stamp and old and old[3:] == (info.st_mtime_ns, info.st_size, name, stamp):
                while old := await self._previous.next_at(self.path):
                    self._pages.add(*old)
                    if self._pages.full:
                        await self._give_way()
            else:
                await self._contents(fd, info)

    async def _contents(self, fd: int, info: os.stat_result) -> None:
        sparse = info.st_blocks * 512 < info.st_size
        old = await self._previous.next_at(self.path)
        for offset, length in _pieces(fd, info.st_size, sparse):
            data = os.pread(fd, length, offset)
            if not _ZEROS.startswith(data):
                if sparse:  # Where holes cannot be asked for, they must not count as data.
                    offset += len(data) - len(data := data.lstrip(b"\0"))
                    data = data.rstrip(b"\0")
                while old and old[4] < offset:
                    old = await self._previous.next_at(self.path)
                if old and old[3:5] == (len(data), offset) and old[6] == _digest(data):
                    self._pages.add(*old)
                else:
                    self._pages.add(listing.DATA, 0, 0, len(data), offset, b"", data)
            await self._give_way()

    def _stamp(self, info: os.stat_result) -> bytes:
        """Code can set mtime but not ctime. A file that is mapped can change with neither."""
        if self._mapped is None or info.st_ino in self._mapped:
            return b""
        if info.st_dev != self._stamped_device or not info.st_ctime_ns % 10**9:
            return b""
        self._newest = max(self._newest, info.st_ctime_ns)
        return _STAMP.pack(info.st_ino, info.st_ctime_ns)

    def _add(
        self,
        kind: int,
        depth: int,
        name: bytes,
        info: os.stat_result,
        size: int = 0,
        payload: bytes = b"",
    ) -> None:
        mtime = max(-listing.MAX_SIZE, min(info.st_mtime_ns, listing.MAX_SIZE))
        self._pages.add(kind, depth, info.st_mode & listing.MODE_BITS, mtime, size, name, payload)

    async def _give_way(self) -> None:
        if self._pages.full:
            for page in self._pages.take():
                await self._channel.send(page)
        if time.monotonic() > self._turn_ends:
            await loop.sleep(0)
            self._turn_ends = time.monotonic() + _TURN


class _Opened:
    """A file or folder to read, even if its owner may not. Its mode is put back afterwards."""

    def __init__(self, folder: int | None, name: bytes, info: os.stat_result) -> None:
        flags, needed = (ENTERING, 0o500) if stat.S_ISDIR(info.st_mode) else (READING, 0o400)
        self._mode = mode = stat.S_IMODE(info.st_mode)
        self._lent = mode & needed != needed
        if self._lent:
            os.chmod(name, mode | needed, dir_fd=folder)
        try:
            self._fd = os.open(name, flags, dir_fd=folder)
        except OSError:
            if self._lent:
                os.chmod(name, mode, dir_fd=folder)
            raise

    def __enter__(self) -> int:
        return self._fd

    def __exit__(self, *exception: object) -> None:
        try:
            if self._lent:
                os.fchmod(self._fd, self._mode)
        finally:
            os.close(self._fd)


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def _pieces(fd: int, size: int, sparse: bool) -> Iterator[tuple[int, int]]:
    """Each (offset, length) that may hold data. They are cut at the same offsets every time."""
    at, end = 0, 0 if sparse else size
    while at < size:
        if at >= end:
            try:
                at = os.lseek(fd, at, os.SEEK_DATA)
                end = min(size, os.lseek(fd, at, os.SEEK_HOLE))
            except OSError as error:
                if error.errno == errno.ENXIO:
                    return
                end = size
        length = min(end - at, listing.PIECE - at % listing.PIECE)
        if length <= 0:
            return
        yield at, length
        at += length


def _times_every_write(path: bytes) -> bool:
    return not state.under_gvisor() and linux.times_every_write(path)


def _mapped_inodes() -> set[int] | None:
    """The files that a process could write to through memory. None if that cannot be told."""
    inodes: set[int] = set()
    for pid in trees.scan():
        try:
            with open(f"/proc/{pid}/maps", "rb") as maps:
                rows = (line.split(None, 5) for line in maps)
                inodes.update(int(row[4]) for row in rows if row[1].endswith(b"s"))
        except (FileNotFoundError, ProcessLookupError):
            pass
        except OSError:
            return None
    return inodes
