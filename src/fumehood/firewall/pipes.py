"""Byte streams over a channel or a socket, and the pump between two. None buffers without bound."""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from typing import TypeVar, cast

from fumehood.tasks import discard
from fumehood.wire.channels import Channel, ChannelClosed

T = TypeVar("T")

TURN = 16 << 10
"""Work is counted in bytes that are parsed one by one. This many take some milliseconds."""
STEP = 256
"""What the smallest piece of work counts for."""

Filter = Callable[[bytes], bytes]

_READ_AHEAD = 256 << 10
_FLUSH_SECONDS = 30.0

# Well under any server's own patience, so that one is not taken just as the server drops it.
_KEPT_SECONDS = 1.0
_MOST = 8


class Turns:
    """Bytes that have arrived are read without a wait, however costly the sender has made them."""

    def __init__(self) -> None:
        self._spent = 0
        self._queue = asyncio.Lock()

    async def take(self, size: int = 0) -> None:
        """Call before the work. Past a turn, the sandbox's connections go on one at a time."""
        self._spent += STEP + size
        if self._spent > TURN:
            async with self._queue:
                await asyncio.sleep(0)
                self._spent = STEP + size


async def seen_through(
    place: asyncio.Lock | asyncio.Semaphore, work: Callable[[], Awaitable[T]]
) -> T:
    """Do `work` while holding `place`. A client that hangs up neither stops it nor frees that."""

    def finished(job: asyncio.Future[T]) -> None:
        place.release()
        if not job.cancelled():
            job.exception()  # Or asyncio would log its text, which could hold a secret.

    await place.acquire()
    job = asyncio.ensure_future(work())
    job.add_done_callback(finished)
    await asyncio.wait([job])  # Unlike a plain await, it passes no cancellation on.
    return job.result()


class Pipe(ABC):
    """One task reads and one writes. A broken pipe raises `OSError`. Reads may be cancelled."""

    _held = b""

    async def read(self) -> bytes:
        """The next bytes, or b"" from the end on."""
        data, self._held = self._held, b""
        return data or await self._receive()

    async def peek(self) -> bytes:
        if not self._held:
            self._held = await self._receive()
        return self._held

    def unread(self, data: bytes) -> None:
        self._held = data + self._held

    @property
    def quiet(self) -> bool:
        """Whether it is open, with nothing to read."""
        return not self._held

    @abstractmethod
    async def _receive(self) -> bytes: ...

    @abstractmethod
    async def write(self, data: bytes) -> None: ...

    @abstractmethod
    async def end(self) -> None:
        """Say that nothing more will be written."""

    @abstractmethod
    def close(self) -> None:
        """What was written is still delivered. A second call, or one after `abort`, is harmless."""

    @abstractmethod
    def abort(self) -> None:
        """Close it now, so that the peer can tell it from a proper end."""


class ChannelPipe(Pipe):
    """The other end is `fumehood.guest.ports`."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._heard_end = self._sent_end = False

    async def _receive(self) -> bytes:
        if self._heard_end:
            return b""
        piece = await self._channel.receive()
        if piece is None and self._channel.reply != {}:
            raise ConnectionResetError
        self._heard_end = not (piece and piece[1])
        return piece[1] if piece else b""

    async def write(self, data: bytes) -> None:
        try:
            await self._channel.send(data)
        except ChannelClosed:
            raise BrokenPipeError from None

    async def end(self) -> None:
        if not self._sent_end:
            self._sent_end = True
            self._channel.end()

    def close(self) -> None:
        self._channel.close()

    def abort(self) -> None:
        self._channel.close({"error": "ECONNRESET"})


class SocketPipe(Pipe, asyncio.Protocol):
    """A protocol for `loop.create_connection` and `loop.create_server`."""

    def __init__(self, on_connect: "Callable[[SocketPipe], object] | None" = None) -> None:
        self._on_connect = on_connect
        self._inbox: deque[bytes] = deque()
        self._waiting = 0
        self._ended = self._broken = False
        self._readable = asyncio.Event()
        self._writable = asyncio.Event()
        self._writable.set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self._on_connect:
            self._on_connect(self)

    def data_received(self, data: bytes) -> None:
        self._inbox.append(data)
        self._waiting += len(data)
        self._readable.set()
        if self._waiting > _READ_AHEAD:
            self._transport.pause_reading()

    def eof_received(self) -> bool:
        self._ended = True
        self._readable.set()
        return True  # The other direction stays open.

    def connection_lost(self, error: Exception | None) -> None:
        self._broken = True
        self._readable.set()
        self._writable.set()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    @property
    def quiet(self) -> bool:
        return not (self._held or self._inbox or self._ended or self._broken)

    async def _receive(self) -> bytes:
        while not self._inbox:
            if self._ended:
                return b""
            if self._broken:
                raise ConnectionResetError
            self._readable.clear()
            await self._readable.wait()
        data = self._inbox.popleft()
        self._waiting -= len(data)
        if self._waiting <= _READ_AHEAD:
            self._transport.resume_reading()
        return data

    async def write(self, data: bytes) -> None:
        if self._transport.is_closing():
            raise BrokenPipeError
        self._transport.write(data)
        await self._writable.wait()

    async def end(self) -> None:
        self._transport.write_eof()

    def close(self) -> None:
        if not self._transport.is_closing() and self._transport.get_write_buffer_size():
            # A peer that never reads must not keep the socket for ever.
            asyncio.get_running_loop().call_later(_FLUSH_SECONDS, self.abort)
        self._transport.close()

    def abort(self) -> None:
        if not self._broken:
            self._transport.abort()


class PacedPipe(Pipe):
    """`inner`, read a turn at a time, for bytes that are costly to pass on."""

    def __init__(self, inner: Pipe, turns: Turns) -> None:
        self._inner = inner
        self._turns = turns

    async def _receive(self) -> bytes:
        await self._turns.take(min(len(await self._inner.peek()), TURN))
        data = await self._inner.read()
        self._inner.unread(data[TURN:])
        return data[:TURN]

    async def write(self, data: bytes) -> None:
        await self._inner.write(data)

    async def end(self) -> None:
        await self._inner.end()

    def close(self) -> None:
        self._inner.close()

    def abort(self) -> None:
        self._inner.abort()


async def splice(
    near: Pipe, far: Pipe, *, outward: Filter | None = None, inward: Filter | None = None
) -> None:
    """Copy both ways until both have ended, or one breaks. The caller closes the pipes."""
    sending = asyncio.create_task(_copy(near, far, outward))
    receiving = asyncio.create_task(_copy(far, near, inward))
    try:
        await asyncio.wait([sending, receiving], return_when=asyncio.FIRST_EXCEPTION)
        for task in (sending, receiving):
            if task.done():
                task.result()
    finally:
        for task in (sending, receiving):
            discard(task)


async def _copy(source: Pipe, sink: Pipe, change: Filter | None) -> None:
    """A sink that is gone ends only this direction: its last words may be on their way."""
    while data := await source.read():
        try:
            await sink.write(change(data) if change else data)
        except BrokenPipeError:
            return
    await sink.end()


class IdleConnections:
    """One sandbox's. They are never shared."""

    def __init__(self) -> None:
        self._kept: dict[Pipe, tuple[Hashable, asyncio.Task[None]]] = {}

    def keep(self, key: Hashable, pipe: Pipe) -> None:
        if len(self._kept) >= _MOST:
            pipe.close()
            return
        # A task and not a timer, so that a loop which shuts down closes it too.
        expiry = asyncio.create_task(asyncio.sleep(_KEPT_SECONDS))
        expiry.add_done_callback(lambda _: self._expire(pipe, expiry))
        self._kept[pipe] = (key, expiry)

    def take(self, key: Hashable) -> Pipe | None:
        for pipe, (own_key, expiry) in self._kept.items():
            if own_key == key and pipe.quiet:
                del self._kept[pipe]
                expiry.cancel()
                return pipe
        return None

    def clear(self) -> None:
        for pipe, (_, expiry) in list(self._kept.items()):
            self._expire(pipe, expiry)

    def _expire(self, pipe: Pipe, expiry: asyncio.Task[None]) -> None:
        if pipe in self._kept and self._kept[pipe][1] is expiry:
            del self._kept[pipe]
            expiry.cancel()
            pipe.close()
