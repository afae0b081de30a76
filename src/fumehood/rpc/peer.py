"""Calls in both directions over one line.

A call is a channel: messages each way, and then the answering side closes it, perhaps with an
error. A notice is a channel that is closed at once. It is acted on as it arrives, so it is never
overtaken by a later reply.
"""

import asyncio
import logging
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Callable,
    Mapping,
)
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    aclosing,
    asynccontextmanager,
    nullcontext,
    suppress,
)
from dataclasses import asdict, is_dataclass
from functools import partial
from typing import Any

from fumehood.errors import ConfigError, FumehoodError, SandboxGone
from fumehood.ops import Notice, Operation, Reply, Stream, Upload, handlers_in
from fumehood.options.values import format_size
from fumehood.rpc import plain
from fumehood.rpc.line import Line
from fumehood.wire import frames
from fumehood.wire.channels import MAX_GUEST_CHANNELS, Channel, ChannelClosed, Switch

_SMALL = 64 << 10  # A message of this size never waits for room: it may be the one that frees some.
_LONGEST_JSON = 8 << 20
_MOST_CALLS = MAX_GUEST_CHANNELS - 8  # The rest are for notices.
_REPLIES_AT_ONCE = 8
_MOST_UNSENT = 16 << 20
_CLEAN_UP_SECONDS = 15.0

_log = logging.getLogger("fumehood")

Handler = Callable[[Any, "Exchange"], Any]
"""Takes an operation and its call. For a `Stream` it is a generator, and for a `Notice` plain."""


class _Cancel(Notice):
    op = "cancel"
    number: int


class Room:
    """Bounds what is held at once: the bytes of large requests, and the large answers."""

    def __init__(self, size: int = 1 << 62, reads: int = 4) -> None:
        self.size = self.free = size
        self.freed = asyncio.Event()
        self.reading = asyncio.Semaphore(reads)


class Exchange:
    """One call, as either side sees it."""

    def __init__(self, peer: "Peer", channel: Channel) -> None:
        self.channel = channel
        self.held = AsyncExitStack()
        """What is let go once the call has been answered."""
        self._peer = peer
        self._inbox = bytearray()

    async def send(self, value: object) -> None:
        """If the peer has closed the call, `receive` says why."""
        pieces = await plain.encode(value)
        with suppress(ChannelClosed):
            for piece in pieces:
                await self.channel.send(piece)

    async def receive(self, kind: Any = Any, room: AsyncExitStack | None = None) -> Any:
        """The next message, as the type `kind`."""
        await self._fill(plain.HEADER.size)
        text, blobs = plain.HEADER.unpack_from(self._inbox)
        await self._peer.make_room(room or self.held, text, blobs)
        middle = plain.HEADER.size + text
        await self._fill(middle + blobs)
        whole, self._inbox = memoryview(self._inbox), self._inbox[middle + blobs :]
        value = plain.decode(bytes(whole[plain.HEADER.size : middle]), whole[middle:][:blobs])
        return plain.revive(kind, value)

    def rest(self) -> AsyncIterator[bytes]:
        """The pieces that the peer pours. Each takes room only until the next is asked for."""

        async def pieces() -> AsyncGenerator[bytes, None]:
            while True:
                async with AsyncExitStack() as room:
                    if (piece := await self.receive(bytes | None, room)) is None:
                        return
                    yield piece

        self.held.push_async_callback((poured := pieces()).aclose)
        return poured

    async def _fill(self, size: int) -> None:
        while len(self._inbox) < size:
            if (piece := await self.channel.receive()) is None:
                reply = self.channel.reply
                raise plain.error_of(reply) if reply and "error" in reply else self._peer.gone()
            self._inbox += piece[1]


class Peer:
    """One side of a session. It carries any operation, and knows none."""

    def __init__(self, *, serving: bool, room: Room | None = None) -> None:
        self.room = room or Room()
        self.admit: Callable[[type[Operation[Any]]], AbstractAsyncContextManager[object]]
        self.admit = nullcontext
        """Held while a call is answered."""
        self.handlers: dict[str, tuple[type[Operation[Any]], Handler]] = {}
        self.before_reply: Callable[[], object] = lambda: None
        self.why_ended = "the sandbox has been closed; start a new one"
        self._switch = Switch(host=serving, new_event=asyncio.Event, on_open=self._opened)
        self.line = Line(self._switch, self._feed)
        self._serving = serving
        self._freed = asyncio.Event()
        self._replying = asyncio.Semaphore(_REPLIES_AT_ONCE)
        self._answering: dict[int, asyncio.Task[None]] = {}
        self.on(_Cancel, lambda op, _: self._cancel(op.number))
        if not serving:
            self._switch.post(frames.HELLO, 0, 0, b"{}")

    @property
    def ended(self) -> bool:
        return self._switch.ended

    @property
    def unsent(self) -> int:
        return self._switch.backlog

    def gone(self) -> SandboxGone:
        return SandboxGone(self.why_ended)

    def end(self, why: str | None = None) -> None:
        """Fail every call that we have made, and cancel those that we are answering."""
        if not self.ended:
            self.why_ended = why or self.why_ended
            self.line.end()
            self._switch.end()
            self.room.freed.set()
            self._freed.set()

    async def settle(self) -> None:
        """Cancel the other calls that we are answering, and wait for their clean-up."""
        if others := set(self._answering.values()) - {asyncio.current_task()}:
            for task in others:
                if not task.cancelling():
                    task.cancel()
            await asyncio.wait(others)

    def on(self, kind: type[Operation[Any]], handler: Handler) -> None:
        self.handlers[kind.op] = kind, handler

    def serve(self, answerer: object) -> None:
        """Have each operation that `answerer` has a method for answered by that method."""
        for kind, method in handlers_in(type(answerer)).items():
            self.on(kind, partial(_without_call, method, answerer))

    async def perform(self, op: Operation[Reply]) -> Reply:
        arguments = dict(vars(op))
        pieces = arguments.pop("pieces") if isinstance(op, Upload) else None
        async with self.exchange(op.op, arguments) as exchange:
            if pieces is not None:
                async for piece in pieces:
                    await exchange.send(piece)
                    if exchange.channel.closed:
                        break
                await exchange.send(None)
            reply: Reply = await exchange.receive(op.reply)
            return reply

    async def stream(self, op: Stream[Reply]) -> AsyncGenerator[Reply, None]:
        """Its replies are the messages before the answer, which is None."""
        async with self.exchange(op.op, vars(op)) as exchange:
            while (item := await exchange.receive(op.reply | None)) is not None:
                yield item

    @asynccontextmanager
    async def exchange(self, op: str, arguments: Mapping[str, object]) -> AsyncIterator[Exchange]:
        """If the block is cancelled, so is the peer's work, and its clean-up is waited for."""
        while not self._serving and self._switch.guest_channels >= _MOST_CALLS:
            await self._change()
        exchange = Exchange(self, self._open(op))
        try:
            async with exchange.held:
                await exchange.send(arguments)
                yield exchange
        except asyncio.CancelledError:
            self.tell(_Cancel(exchange.channel.number))
            with suppress(TimeoutError):
                async with asyncio.timeout(_CLEAN_UP_SECONDS):
                    while await exchange.channel.receive():
                        pass
            raise
        finally:
            exchange.channel.close()
            self._freed.set()

    def open(self, op: Operation[None]) -> Channel:
        """A call whose channel is the caller's to use and to close."""
        fields: dict[str, Any] = vars(op)
        plain_fields = {
            name: asdict(it) if is_dataclass(it) and not isinstance(it, type) else it
            for name, it in fields.items()
        }
        return self._open(op.op, **plain_fields)

    def tell(self, op: Notice) -> None:
        with suppress(SandboxGone):
            self.open(op).close()
        if self.unsent > _MOST_UNSENT:
            self.end("the other side stopped reading")

    async def make_room(self, held: AsyncExitStack, text: int, blobs: int) -> None:
        if (size := text + blobs) <= _SMALL or not self._serving:
            return
        room = self.room
        if size > room.size or text > _LONGEST_JSON:
            most = format_size(room.size if size > room.size else _LONGEST_JSON)
            raise ConfigError(f"one call can carry at most {most}; send the data in parts")
        while size > room.free and not self.ended:
            room.freed.clear()
            await room.freed.wait()
        room.free -= size

        @held.callback
        def give_back() -> None:
            room.free += size
            room.freed.set()

    def _open(self, op: str, /, **arguments: object) -> Channel:
        try:
            return self._switch.open(op, **arguments)
        except ChannelClosed:
            raise self.gone() from None

    async def _change(self) -> None:
        self._freed.clear()
        await self._freed.wait()

    def _feed(self, data: bytes) -> None:
        if not self.ended:
            self._switch.feed(data)
            self._freed.set()

    def _opened(self, channel: Channel, request: dict[str, Any]) -> None:
        op = request.pop("op", None)
        if not isinstance(op, str) or op not in self.handlers:
            unknown = f"the other side does not know {str(op)[:40]!r}; upgrade its fumehood"
            channel.close(plain.error_message(ConfigError(unknown)))
            return
        (kind, handler), exchange = self.handlers[op], Exchange(self, channel)
        if issubclass(kind, Notice):
            try:
                handler(_revived(kind, request, exchange), exchange)
            except ConfigError as error:
                raise frames.ProtocolError(str(error)) from None
            channel.close()
        elif len(self._answering) >= 2 * MAX_GUEST_CHANNELS:
            raise frames.ProtocolError("calls were abandoned faster than they could be stopped")
        else:
            task = asyncio.create_task(self._answer(op, exchange, request))
            self._answering[channel.number] = task
            channel.on_close = lambda: self._cancel(channel.number)

            def finish(_: object) -> None:
                del self._answering[channel.number]
                channel.close(plain.error_message(SandboxGone(self.why_ended)))

            task.add_done_callback(finish)

    async def _answer(self, op: str, exchange: Exchange, request: dict[str, Any]) -> None:
        (kind, handler), reply, answer = self.handlers[op], None, None
        try:
            async with self.admit(kind), exchange.held:
                asked = _revived(kind, request or await exchange.receive(), exchange)
                if isinstance(asked, Stream):
                    async with aclosing(handler(asked, exchange)) as items:
                        async for item in items:
                            await exchange.send(item)
                else:
                    answer = await handler(asked, exchange)
                self.before_reply()
                async with self._replying:
                    await exchange.send(answer)
        except Exception as error:
            if (reply := plain.error_message(error)) is None:
                _log.error("a call of %s failed", op, exc_info=error)
                problem = f"the other side failed ({type(error).__name__}); see its log"
                reply = plain.error_message(FumehoodError(problem))
            self.before_reply()
        exchange.channel.close(reply)

    def _cancel(self, number: int) -> None:
        task = self._answering.get(number)
        if task and not task.cancelling():
            task.cancel()


def _without_call(method: Callable[..., Any], answerer: object, op: object, _: Exchange) -> Any:
    return method(answerer, op)


def _revived(kind: type[Operation[Any]], given: object, exchange: Exchange) -> Operation[Any]:
    """Each field has been checked against its type, and then against its bounds."""
    fields = plain.revive_each(kind.fields, given)
    if issubclass(kind, Upload):
        fields["pieces"] = exchange.rest()
    if not kind.fields.keys() <= fields.keys() | kind.defaults.keys():
        raise plain.Malformed("it has the wrong arguments")
    return kind(**fields)
