"""The host's side of guest/envd.py. What the guest says of a file is checked, and put E2B's way."""

import posixpath
import stat
from collections.abc import AsyncGenerator, AsyncIterable, Iterator, Mapping
from contextlib import aclosing, contextmanager
from typing import Any

from aiohttp import web

from fumehood.long_json import Items
from fumehood.server.e2b import access
from fumehood.server.e2b.control import as_time
from fumehood.server.refusals import Refused
from fumehood.supervisor.core import Supervisor
from fumehood.supervisor.files import FileCalls, Row
from fumehood.wire.channels import Channel

MOST_ENTRIES = 50_000

_ENTRY = (str, int, int, float, str, str, str, int, dict)
_TYPES = {stat.S_IFREG: "FILE", stat.S_IFDIR: "DIRECTORY", stat.S_IFLNK: "SYMLINK"}
_LATEST = 253_402_300_799  # The end of the year 9999.


class Files(FileCalls):
    def __init__(self, supervisor: Supervisor) -> None:
        super().__init__(supervisor.link, supervisor.options)
        self.max_file = supervisor.options.max_file

    async def describe(self, path: str) -> dict[str, Any]:
        with self._link.patience():
            rows, _ = await self.rows("envd.describe", path, _ENTRY, 1)
        return self.entry(rows[0] if rows else [])

    async def list_folder(self, path: str, depth: int) -> Items:
        rows, more = await self.rows("envd.entries", path, _ENTRY, MOST_ENTRIES, depth=depth)
        if more:
            message = f"{path!r} has too many entries for one answer; list it with less depth"
            raise Refused(413, "too_large", message)
        return Items(map(self.entry, rows))

    async def upload(self, path: str, pieces: AsyncIterable[bytes]) -> None:
        """It appears whole or not at all, and is never all in our memory."""
        total = 0
        with self._channel("files.write", path, room=await self._room()) as channel:
            async for piece in pieces:
                if (total := total + len(piece)) > self.max_file:
                    raise self.too_large(path)
                await self._send(channel, piece)
                if channel.closed:
                    break
            channel.end()
            await self._reply(channel, path)

    async def download(self, path: str) -> AsyncGenerator[bytes, None]:
        total = 0
        with self._channel("files.read", path, offset=0, size=None, most=self.max_file) as channel:
            while data := await self._receive(channel, path):
                if (total := total + len(data)) > self.max_file:
                    raise self.too_large(path)
                yield data

    async def label(self, path: str, metadata: Mapping[str, str]) -> None:
        with self._channel("envd.label", path, metadata=metadata) as channel:
            await self._reply(channel, path)

    @contextmanager
    def watching(self, path: str, *, recursive: bool, entries: bool) -> Iterator[Channel]:
        with self._link.unnoticed():
            channel = self._link.open(
                "envd.watch",
                path=path,
                roots=self._options.file_roots,
                recursive=recursive,
                entries=entries,
            )
        try:
            yield channel
        finally:
            channel.close()

    async def events(self, channel: Channel, path: str) -> AsyncGenerator[Row, None]:
        async with aclosing(self._lines(channel, path)) as lines:
            async for line in lines:
                yield self._row(line, path, (str, str, list))

    def entry(self, row: Row) -> dict[str, Any]:
        path, mode, size, time, owner, group, target, behind, metadata = self._checked(row, _ENTRY)
        mode, behind = mode & 0xFFFF, behind & 0xFFFF
        kind = _TYPES.get(stat.S_IFMT(behind or mode), "UNSPECIFIED")
        entry = {
            "name": _text(posixpath.basename(path) or "/"),
            "type": f"FILE_TYPE_{kind}",
            "path": _text(path),
            "size": str(min(max(size, 0), 1 << 62)),
            "mode": (behind or mode) & 0o777,
            "permissions": stat.filemode(mode),
            "owner": _text(owner),
            "group": _text(group),
            "modifiedTime": as_time(time if 0 <= time <= _LATEST else 0),
            "metadata": {_text(key): _text(str(value)) for key, value in metadata.items()},
        }
        if stat.S_ISLNK(mode):
            entry |= {"isSymlink": True, "symlinkTarget": _text(target)}
        return entry


async def files_of(request: web.Request) -> Files:
    return Files(await access.supervisor_of(request))


def _text(name: str) -> str:
    """A name need not be UTF-8, and the SDKs refuse a whole answer for one that is not."""
    return name.encode(errors="replace").decode()
