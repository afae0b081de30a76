"""File calls, as plain data in and out. Paths are the sandbox's, and the guest confines them.

Every answer is bounded and checked here. Nothing in this module touches the host's files.
"""

import asyncio
import errno
import posixpath
import re
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, aclosing, suppress
from typing import Any, NamedTuple

from fumehood.backends.base import Ending
from fumehood.errors import ConfigError, PolicyDenied, SandboxGone
from fumehood.options import Options
from fumehood.options.values import NO_BYTES, format_size
from fumehood.supervisor.link import Link, guest_error
from fumehood.wire import frames
from fumehood.wire.channels import Channel, ChannelClosed

Row = list[Any]

ENTRY = (str, str, int, int, float, str)
"""The types in a row for one entry: path, kind, size, mode, time of change, link's target."""

_PIPELINED_WRITES = 32
_LONG_JOB_SECONDS = 600.0  # Removing or moving a large tree says nothing until it is done.
_MAX_ROWS_BYTES = 64 << 20


class Transfer(NamedTuple):
    """What an upload or a download copied."""

    files: int
    size: int
    """The bytes in those files."""
    skipped: tuple[str, ...] = ()
    """The first hundred entries that were left out, relative to the folder."""


def too_large(path: str, options: Options) -> OSError:
    size = format_size(options.max_file)
    return OSError(errno.EFBIG, f"File is larger than {size}; raise `max_file`", path)


def _is_possible(value: object) -> bool:
    """JSON can also hold an infinity, a number of 4,000 digits, and text that has no bytes."""
    if isinstance(value, str):
        return value.isascii() or not re.search(NO_BYTES, value)
    return not isinstance(value, int | float) or abs(value) < 1 << 64


class FileCalls:
    def __init__(self, link: Link, options: Options) -> None:
        self._link = link
        self._options = options

    async def write(self, files: Mapping[str, bytes], replace: bool = True) -> None:
        """Write each file atomically. Several are sent before the first reply is awaited."""
        for path, data in files.items():
            if len(data) > self._options.max_file:
                raise self.too_large(path)
        paths = list(files)
        for start in range(0, len(paths), _PIPELINED_WRITES):
            with ExitStack() as stack:
                sent = []
                group = paths[start : start + _PIPELINED_WRITES]
                room = await self._room(sum(len(files[path]) for path in group))
                for path in group:
                    channel = stack.enter_context(
                        self._channel("files.write", path, replace=replace, room=room)
                    )
                    room = room and room - len(files[path])
                    await self._send(channel, files[path])
                    channel.end()
                    sent.append((channel, path))
                for channel, path in sent:
                    await self._reply(channel, path)

    async def sweep(self) -> None:
        """For a stored sandbox, at its start: remove what a kill left half written."""
        with suppress(OSError), self._channel("partials.sweep", "") as channel:
            await self._reply(channel, "", _LONG_JOB_SECONDS)

    async def read(self, path: str, offset: int, size: int | None) -> bytes:
        max_file = self._options.max_file
        most = max_file if size is None else min(size, max_file)
        pieces: list[bytes] = []
        total = 0
        with self._channel("files.read", path, offset=offset, size=size, most=most) as channel:
            while data := await self._receive(channel, path):
                total += len(data)
                if total > most:
                    raise self.too_large(path)
                # Joined as they come, or a hostile guest's one-byte pieces would cost far more.
                if pieces and len(pieces[-1]) < 4096:
                    data = pieces.pop() + data
                pieces.append(data)
        return b"".join(pieces)

    async def stat(self, path: str, follow: bool) -> Row:
        with self._channel("files.describe", path, follow=follow) as channel:
            return self._checked((await self._reply(channel, path)).get("entry"), ENTRY)

    async def change(self, action: str, path: str, **arguments: object) -> None:
        """`action` is mkdir, remove or move."""
        if action == "move":  # Between file systems, that is a copy.
            arguments["room"] = await self._room()
        with self._channel(f"files.{action}", path, **arguments) as channel:
            await self._reply(channel, path, _LONG_JOB_SECONDS, arguments.get("destination"))

    async def rows(
        self,
        op: str,
        path: str,
        shape: tuple[type, ...],
        limit: int,
        timeout: float | None = None,
        **arguments: object,
    ) -> tuple[list[Row], bool]:
        """At most `limit` rows of a listing or a search, and whether there were more."""
        found: list[Row] = []
        total = 0
        with self._channel(op, path, limit=limit + 1, **arguments) as channel:
            async with asyncio.timeout(timeout), aclosing(self._lines(channel, path)) as lines:
                async for line in lines:
                    total += len(line)
                    if len(found) == limit or total > _MAX_ROWS_BYTES:
                        return found, True
                    found.append(self._row(line, path, shape))
        return found, False

    async def watch(self, path: str, recursive: bool) -> AsyncGenerator[Row, None]:
        """Yield (kind, path, is a folder) for each change. The first only says that it is ready."""
        with self._channel("watching.watch", path, recursive=recursive) as channel:
            async with aclosing(self._lines(channel, path)) as lines:
                async for line in lines:
                    yield self._row(line, path, (str, str, bool))

    async def put_tree(
        self, path: str, batches: AsyncIterable[bytes], file_name: str = ""
    ) -> Transfer:
        """Unpack a tree stream at `path`. A lone file goes into a folder there as `file_name`."""
        with self._channel(
            "transfers.put", path, name=file_name, room=await self._room()
        ) as channel:
            async for batch in batches:
                await self._send(channel, batch)
                if channel.closed:
                    break
            channel.end()
            reply = await self._reply(channel, path)
        files, size, skipped = self._checked(reply.get("copied"), (int, int, list))
        return Transfer(files, size, tuple(self._checked(skipped, (str,) * len(skipped))))

    async def get_tree(
        self, path: str, only: Iterable[str] | None = None, max_file: int | None = None
    ) -> AsyncGenerator[bytes, None]:
        """The tree stream of `path`, or of `only` these paths below it. It is hostile."""
        max_file = max_file or self._options.max_file
        chosen = only is not None
        with self._channel("transfers.get", path, chosen=chosen, max_file=max_file) as channel:
            if only is not None:
                names = "".join(f"{name}\0" for name in only)
                await self._send(channel, names.encode(errors="surrogateescape"))
                channel.end()
            while batch := await self._receive(channel, path):
                yield batch

    def too_large(self, path: str) -> OSError:
        return too_large(path, self._options)

    def broken(self, how: object) -> SandboxGone:
        """End a sandbox whose guest has sent nonsense, and return the error to raise."""
        self._link.abort(Ending(f"its guest broke the protocol ({how})"))
        return self._link.gone()

    async def _room(self, wanted: int | None = None) -> int | None:
        return await self._link.boundary.room(self._options.disk, wanted)

    def _channel(self, op: str, path: str, **arguments: object) -> AbstractContextManager[Channel]:
        return self._link.channel(op, path=path, roots=self._options.file_roots, **arguments)

    async def _send(self, channel: Channel, data: bytes) -> None:
        """If the guest has refused the data, its reply says why."""
        with suppress(ChannelClosed):
            for start in range(0, len(data), frames.MAX_PAYLOAD):
                with self._link.patience():
                    await channel.send(data[start : start + frames.MAX_PAYLOAD])

    async def _receive(self, channel: Channel, path: str) -> bytes:
        """The next data, or b"" once the guest has finished without an error."""
        with self._link.patience():
            piece = await channel.receive()
        if piece and piece[1]:
            return piece[1]
        await self._reply(channel, path)
        return b""

    async def _lines(self, channel: Channel, path: str) -> AsyncGenerator[bytes, None]:
        rest = b""
        while piece := await channel.receive():
            *lines, rest = (rest + piece[1]).split(b"\n")
            if len(rest) > frames.MAX_PAYLOAD:
                raise self.broken("a row was too long")
            for line in lines:
                yield line
            await asyncio.sleep(0)
        await self._reply(channel, path)

    def _row(self, line: bytes, path: str, shape: tuple[type, ...]) -> Row:
        try:
            message = frames.decode_message(line)
        except frames.ProtocolError as error:
            raise self.broken(error) from None
        if "error" in message:
            raise self._error(message, path)
        return self._checked(message.get("row"), shape)

    def _checked(self, row: object, shape: tuple[type, ...]) -> Row:
        if not isinstance(row, list) or tuple(map(type, row)) != shape:
            raise self.broken("a row had the wrong shape")
        if not all(map(_is_possible, row)):
            raise self.broken("a row had a value that no file has")
        return row

    async def _reply(
        self, channel: Channel, path: str, seconds: float | None = None, other: object = None
    ) -> dict[str, Any]:
        with self._link.patience(seconds):
            while await channel.receive():
                pass
        if channel.reply is None:
            raise self._link.gone()
        if "error" in channel.reply:
            about_other = other and channel.reply.get("about") == "destination"
            raise self._error(channel.reply, str(other) if about_other else path)
        return channel.reply

    def _error(self, reply: dict[str, Any], path: str) -> Exception:
        if isinstance(below := reply.get("below"), str) and below:
            path = posixpath.join(path, below[:4096].lstrip("/"))
        match reply["error"]:
            case "EFBIG":
                return self.too_large(path)
            case "ENOSPC" | "EDQUOT":
                size = format_size(self._options.disk)
                problem = f"The sandbox's disk of {size} is full; remove files or raise `disk`"
                if (disk := self._link.boundary.disk) and disk.host_is_fuller:
                    return OSError(errno.ENOSPC, "The host's disk is nearly full; make room there")
                return OSError(errno.ENOSPC, problem, path)
            case "ENXIO":
                return OSError(errno.ENXIO, "Not a regular file or a folder", path)
            case "root":
                return PolicyDenied(f"{path!r} is a root and must stay; name what is in it")
            case "pids":
                return OSError(errno.EAGAIN, "No room for a process to search; raise `pids`", path)
            case "watches":
                return OSError(errno.EMFILE, "Too many folders to watch; watch fewer", path)
            case "pattern":
                problem = ascii(str(reply.get("message"))[:200])
                return ConfigError(f"bad pattern: {problem}; correct it, or use literal=True")
        return guest_error(reply, path)
