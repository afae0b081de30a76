"""File calls, as plain data in and out. Paths are the sandbox's, and the guest confines them.

Every answer is bounded and checked here. Nothing in this module touches the host's files.
"""

import asyncio
import errno
import os
import posixpath
import re
from collections.abc import AsyncGenerator
from contextlib import AbstractContextManager, ExitStack, aclosing, suppress
from typing import Any

from fumehood.backends.base import WORKSPACE, Ending
from fumehood.errors import ConfigError, PolicyDenied, SandboxGone
from fumehood.ops import envd, files
from fumehood.ops.files import ENTRY, FileEntry, Row, Transfer
from fumehood.options import Options
from fumehood.options.values import NO_BYTES, format_size
from fumehood.supervisor.guest_connection import GuestConnection, guest_error
from fumehood.wire import frames
from fumehood.wire.channels import Channel, ChannelClosed

_PIPELINED_WRITES = 32
_LONG_JOB_SECONDS = 600.0  # Removing or moving a large tree says nothing until it is done.
_MAX_ROWS_BYTES = 64 << 20


def _is_possible(value: object) -> bool:
    """JSON can also hold an infinity, a number of 4,000 digits, and text that has no bytes."""
    if isinstance(value, str):
        return value.isascii() or not re.search(NO_BYTES, value)
    return not isinstance(value, int | float) or abs(value) < 1 << 64


class FileCalls:
    """Answers the operations of `ops.files` and `ops.envd`."""

    def __init__(self, guest: GuestConnection, options: Options) -> None:
        self._guest = guest
        self.options = options
        self._run = ""

    async def write(self, op: files.Write) -> None:
        """Several are sent before the first reply is awaited."""
        for path, data in op.files.items():
            if len(data) > self.options.max_file:
                raise self._too_large(path)
        paths = list(op.files)
        for start in range(0, len(paths), _PIPELINED_WRITES):
            with ExitStack() as stack:
                sent = []
                group = paths[start : start + _PIPELINED_WRITES]
                room = await self._room(sum(len(op.files[path]) for path in group))
                for path in group:
                    channel = stack.enter_context(
                        self._channel("files.write", path, replace=op.replace, room=room)
                    )
                    room = room and room - len(op.files[path])
                    await self._send(channel, op.files[path])
                    channel.end()
                    sent.append((channel, path))
                for channel, path in sent:
                    await self._reply(channel, path)

    async def store(self, op: envd.Store) -> tuple[int, str]:
        import hashlib  # A first run does without it.

        total, digest, room = 0, hashlib.sha256(), await self._room()
        with self._channel("files.write", op.path, room=room, owner=op.owner) as channel:
            async for piece in op.pieces:
                if (total := total + len(piece)) > self.options.max_file:
                    raise self._too_large(op.path)
                digest.update(piece)
                await self._send(channel, piece)
                if channel.closed:
                    break
            channel.end()
            await self._reply(channel, op.path)
        return total, digest.hexdigest()

    async def sweep(self) -> None:
        """For a stored sandbox, at its start: remove what a kill left half written."""
        with suppress(OSError), self._channel("partials.sweep", "") as channel:
            await self._reply(channel, "", _LONG_JOB_SECONDS)

    async def read(self, op: files.Read) -> bytes:
        pieces: list[bytes] = []
        async with aclosing(self._contents(op.path, op.offset, op.size)) as contents:
            async for data in contents:
                # Joined as they come, or a hostile guest's one-byte pieces would cost far more.
                if pieces and len(pieces[-1]) < 4096:
                    data = pieces.pop() + data
                pieces.append(data)
        return b"".join(pieces)

    def fetch(self, op: envd.Fetch) -> AsyncGenerator[bytes, None]:
        return self._contents(op.path, 0, None)

    async def stat(self, op: files.Stat) -> FileEntry:
        with self._channel("files.describe", op.path, follow=op.follow) as channel:
            reply = await self._reply(channel, op.path)
        return files.entry_of(self._checked(reply.get("entry"), ENTRY))

    async def describe(self, op: envd.Describe) -> Row:
        with self._guest.patience():
            rows, _ = await self._rows(op.op, op.path, envd.ENTRY, 1)
        return self._checked(rows[0] if rows else [], envd.ENTRY)

    async def change(self, op: files.Change) -> None:
        with self._channel(op.op, **vars(op)) as channel:
            await self._reply(channel, op.path, _LONG_JOB_SECONDS)

    async def make_folder(self, op: envd.MakeFolder) -> None:
        with self._channel("files.mkdir", parents=True, exist_ok=False, **vars(op)) as channel:
            await self._reply(channel, op.path)

    async def move(self, op: files.Move) -> None:
        room = await self._room()  # Between file systems, a move is a copy.
        with self._channel(op.op, op.path, destination=op.target, room=room) as channel:
            await self._reply(channel, op.path, _LONG_JOB_SECONDS, op.target)

    async def label(self, op: envd.Label) -> None:
        with self._channel(op.op, op.path, metadata=op.metadata) as channel:
            await self._reply(channel, op.path)

    async def entries(self, op: files.List) -> tuple[list[Row], bool]:
        return await self._rows(op.op, op.path, ENTRY, op.limit)

    async def envd_entries(self, op: envd.List) -> tuple[list[Row], bool]:
        return await self._rows(op.op, op.path, envd.ENTRY, op.limit, depth=op.depth)

    async def search(self, op: files.Search) -> tuple[list[Row], bool]:
        query: dict[str, Any] = {"glob": op.glob}
        if op.regex is not None:
            query |= {"regex": op.regex, "literal": op.literal, "ignore_case": op.ignore_case}
        shape = (str,) if op.regex is None else (str, int, str)
        try:
            async with asyncio.timeout(op.timeout):
                return await self._rows("searching.search", op.path, shape, op.limit, **query)
        except TimeoutError:
            raise TimeoutError(
                f"the search took more than {op.timeout:g} s; simplify the pattern, or raise"
                " `timeout`"
            ) from None

    async def watch(self, op: files.Watch) -> AsyncGenerator[Row, None]:
        with self._channel("watching.watch", op.path, recursive=op.recursive) as channel:
            async with aclosing(self._lines(channel, op.path)) as lines:
                async for line in lines:
                    yield self._row(line, op.path, (str, str, bool))

    async def envd_watch(self, op: envd.Watch) -> AsyncGenerator[Row, None]:
        async def probe() -> None:
            with suppress(ChannelClosed):
                async for data in op.probes:
                    await channel.send(data)

        with self._channel(op.op, op.path, recursive=op.recursive, entries=op.entries) as channel:
            probing = asyncio.create_task(probe())
            try:
                async with aclosing(self._lines(channel, op.path)) as lines:
                    async for line in lines:
                        kind, name, entry = self._row(line, op.path, (str, str, list))
                        yield [kind, name, entry and self._checked(entry, envd.ENTRY)]
            finally:
                probing.cancel()

    async def put_tree(self, op: files.PutTree) -> Transfer:
        room = await self._room()
        with self._channel("transfers.put", op.path, name=op.file_name, room=room) as channel:
            async for batch in op.pieces:
                await self._send(channel, batch)
                if channel.closed:
                    break
            channel.end()
            reply = await self._reply(channel, op.path)
        count, size, skipped = self._checked(reply.get("copied"), (int, int, list))
        return Transfer(count, size, tuple(self._checked(skipped, (str,) * len(skipped))))

    async def get_tree(self, op: files.GetTree) -> AsyncGenerator[bytes, None]:
        max_file, chosen = op.max_file or self.options.max_file, op.only is not None
        with self._channel("transfers.get", op.path, chosen=chosen, max_file=max_file) as channel:
            if op.only is not None:
                await self._send(channel, op.only)
                channel.end()
            while batch := await self._receive(channel, op.path):
                yield batch

    async def survey(self, op: files.Survey) -> AsyncGenerator[bytes | dict[str, Any], None]:
        """Inodes and clocks can differ from one start to the next, so a mark is for its own."""
        kept = self.options.storage if self._guest.boundary.keeps_inodes else None
        self._run = self._run or kept or os.urandom(8).hex()
        since = op.since if op.run == self._run else 0
        with self._guest.channel(f"workspace.{op.question}", since=since) as channel:
            await self._send(channel, op.words)
            channel.end()
            while True:
                with self._guest.patience():
                    piece = await channel.receive()
                if not piece or not piece[1]:
                    break
                yield piece[1]
            now = (await self._guest.reply(channel, WORKSPACE)).get("since")
        yield {"since": now if type(now) is int else None, "run": self._run}

    async def exchange(self, op: files.Exchange) -> list[int]:
        with self._channel("exchange.exchange", WORKSPACE, room=await self._room()) as channel:
            async for piece in op.pieces:
                await self._send(channel, piece)
                if channel.closed:
                    break
            channel.end()
            refused = (await self._reply(channel, WORKSPACE, _LONG_JOB_SECONDS)).get("refused")
        return self._checked(refused, (int,) * len(refused) if isinstance(refused, list) else ())

    async def configure_git(self, op: files.ConfigureGit) -> None:
        sizes = {name: len(data) for name, data in op.files.items()}
        with self._guest.channel("workspace.configure_git", sizes=sizes) as channel:
            await self._send(channel, b"".join(op.files.values()))
            channel.end()
            await self._reply(channel, WORKSPACE)

    def broken(self, how: object) -> SandboxGone:
        """End a sandbox whose guest has sent nonsense, and return the error to raise."""
        self._guest.abort(Ending(f"its guest broke the protocol ({how})"))
        return self._guest.gone()

    async def _contents(
        self, path: str, offset: int, size: int | None
    ) -> AsyncGenerator[bytes, None]:
        max_file, total = self.options.max_file, 0
        most = max_file if size is None else min(size, max_file)
        with self._channel("files.read", path, offset=offset, size=size, most=most) as channel:
            while data := await self._receive(channel, path):
                if (total := total + len(data)) > most:
                    raise self._too_large(path)
                yield data

    async def _rows(
        self, op: str, path: str, shape: tuple[type, ...], limit: int, **arguments: object
    ) -> tuple[list[Row], bool]:
        """At most `limit` rows of a listing or a search, and whether there were more."""
        found: list[Row] = []
        total = 0
        with self._channel(op, path, limit=limit + 1, **arguments) as channel:
            async with aclosing(self._lines(channel, path)) as lines:
                async for line in lines:
                    total += len(line)
                    if len(found) == limit or total > _MAX_ROWS_BYTES:
                        return found, True
                    found.append(self._row(line, path, shape))
        return found, False

    def _too_large(self, path: str) -> OSError:
        return files.too_large(path, self.options.max_file)

    async def _room(self, wanted: int | None = None) -> int | None:
        return await self._guest.boundary.room(self.options.disk, wanted)

    def _channel(self, op: str, path: str, **arguments: object) -> AbstractContextManager[Channel]:
        return self._guest.channel(op, path=path, roots=self.options.file_roots, **arguments)

    async def _send(self, channel: Channel, data: bytes) -> None:
        """If the guest has refused the data, its reply says why."""
        with suppress(ChannelClosed):
            for start in range(0, len(data), frames.MAX_PAYLOAD):
                with self._guest.patience():
                    await channel.send(data[start : start + frames.MAX_PAYLOAD])

    async def _receive(self, channel: Channel, path: str) -> bytes:
        """The next data, or b"" once the guest has finished without an error."""
        with self._guest.patience():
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
        with self._guest.patience(seconds):
            while await channel.receive():
                pass
        if channel.reply is None:
            raise self._guest.gone()
        if "error" in channel.reply:
            about_other = other and channel.reply.get("about") == "destination"
            raise self._error(channel.reply, str(other) if about_other else path)
        return channel.reply

    def _error(self, reply: dict[str, Any], path: str) -> Exception:
        """A denial is recorded here, since only here is it known which path was denied."""
        error = self._translated(reply, path)
        if isinstance(error, PolicyDenied) and self._guest.recording:
            self._guest.recording.recorder.denied("file", path, error)
        return error

    def _translated(self, reply: dict[str, Any], path: str) -> Exception:
        if isinstance(below := reply.get("below"), str) and below:
            path = posixpath.join(path, below[:4096].lstrip("/"))
        match reply["error"]:
            case "EFBIG":
                return self._too_large(path)
            case "ENOSPC" | "EDQUOT":
                size = format_size(self.options.disk)
                problem = f"The sandbox's disk of {size} is full; remove files or raise `disk`"
                if (disk := self._guest.boundary.disk) and disk.host_is_fuller:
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
