"""HTTP/2, translated at each edge, so that the relay decides every request in one way.

    client -- Link -- ClientStream -- relay, in HTTP/1.1 -- ServerPipe -- Link -- server

Each of a client's streams has a relay and a connection to the server of its own, and either side
may speak HTTP/1.1 instead. Nothing here decides anything but how much a peer may cost.
"""

import asyncio
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import h11
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import H2Error
from h2.settings import SettingCodes, Settings

from fumehood.firewall import messages
from fumehood.firewall.messages import LONGEST_HEAD, Headers
from fumehood.firewall.pipes import Pipe, Turns
from fumehood.firewall.policy import Refusal
from fumehood.tasks import discard

MOST_STREAMS = 100
MOST_RESETS = 200
"""A stream that is cut short has cost us its start, and frees its place at once."""
_RESETS_A_SECOND = 20
_WINDOW = 256 << 10
_MOST_UNREAD = 8 * _WINDOW  # Framing for each byte, or heads without end, which have no window.
_PREFACE, _FRAME_HEAD, _LARGEST_FRAME = 24, 9, 16 << 10
_LARGEST_TABLE = 64 << 10  # Of the headers that we have sent. Browsers ask for this much.
_DATA, _HEADERS, _GOAWAY, _CONTINUATION = 0, 1, 7, 9
_GOODBYE_SECONDS = 2.0
_BODILESS = (204, 304)


class Link:
    """One HTTP/2 connection. Only its own tasks touch the pipe, so no stream can cut a frame."""

    def __init__(self, pipe: Pipe, turns: Turns, *, to_client: bool) -> None:
        self.h2 = H2Connection(H2Configuration(client_side=not to_client))
        limits = {
            SettingCodes.MAX_CONCURRENT_STREAMS: MOST_STREAMS,
            SettingCodes.MAX_HEADER_LIST_SIZE: LONGEST_HEAD,
            SettingCodes.INITIAL_WINDOW_SIZE: _WINDOW,
            SettingCodes.ENABLE_PUSH: 0,
        }
        self.h2.local_settings = Settings(not to_client, limits)
        self.h2.initiate_connection()
        self.h2.increment_flow_control_window(MOST_STREAMS * _WINDOW)
        self.streams: dict[int, _Stream] = {}
        self.is_open = True
        self.is_leaving = False
        """Whether the peer wants no more streams."""
        self._pipe, self._turns, self._to_client = pipe, turns, to_client
        self._unsent, self._sent = asyncio.Event(), asyncio.Event()
        self._unsent.set()
        self._head_size = 0
        self._resets, self._reset_at = 0.0, 0.0

    async def run(
        self,
        on_request: Callable[["ClientStream"], bool] = lambda stream: False,
        idle_seconds: float | None = None,
    ) -> None:
        """Until the connection ends. `on_request` says whether it has taken the stream."""
        writing = asyncio.create_task(self._write())
        try:
            try:
                await self._read(on_request, idle_seconds)
                self.h2.close_connection()
            except H2Error:  # It has said goodbye itself.
                raise Refusal("the request is not well-formed HTTP/2", 400) from None
            except Refusal:
                self.h2.close_connection(ErrorCodes.ENHANCE_YOUR_CALM)
                raise
            finally:
                for stream in list(self.streams.values()):
                    stream.break_off()
                if self._to_client and not asyncio.current_task().cancelling():  # type: ignore[union-attr]
                    with suppress(OSError):
                        async with asyncio.timeout(_GOODBYE_SECONDS):
                            await self.flush()
        finally:
            self.is_open = False
            self._sent.set()
            discard(writing)

    def send_soon(self) -> None:
        self._unsent.set()

    async def flush(self) -> None:
        if self.is_open:
            self._unsent.set()
            self._sent.clear()
            await self._sent.wait()
        if not self.is_open:
            raise BrokenPipeError

    async def _write(self) -> None:
        with suppress(OSError):
            while await self._unsent.wait():
                self._unsent.clear()
                if data := self.h2.data_to_send():
                    await self._pipe.write(data)
                if not self._unsent.is_set():
                    self._sent.set()
        self.is_open = False
        self._sent.set()

    async def _read(
        self, on_request: Callable[["ClientStream"], bool], idle_seconds: float | None
    ) -> None:
        """Frame by frame, so that each is bounded and takes its turn before it is parsed."""
        held, preface = bytearray(), _PREFACE * self._to_client
        while data := await self._next_bytes(idle_seconds):
            held += data
            if preface and len(held) >= preface:
                self.h2.receive_data(bytes(held[:preface]))
                held, preface = held[preface:], 0
            while not preface and len(held) >= _FRAME_HEAD:
                size, kind = int.from_bytes(held[:3]), held[3]
                if size > _LARGEST_FRAME:
                    raise Refusal("an HTTP/2 frame is over 16k", 400)
                if len(held) < _FRAME_HEAD + size:
                    break
                frame = bytes(held[: _FRAME_HEAD + size])
                del held[: len(frame)]
                await self._turns.take(size // 16 if kind == _DATA else size)
                for event in self._events(kind, frame):
                    self._dispatch(event, on_request)
            # A peer that reads none of our answers is read no further.
            with suppress(BrokenPipeError):
                await self.flush()
            if self._to_client and not self.is_open:
                return

    async def _next_bytes(self, idle_seconds: float | None) -> bytes:
        while True:
            try:
                async with asyncio.timeout(idle_seconds):
                    return await self._pipe.read()
            except TimeoutError:
                if not (idle_seconds and self.streams):
                    return b""

    def _events(self, kind: int, frame: bytes) -> list[events.Event]:
        if kind in (_HEADERS, _CONTINUATION):
            self._head_size = len(frame) + self._head_size * (kind == _CONTINUATION)
            if self._head_size > LONGEST_HEAD:
                raise Refusal("the request's header is over 64k", 431)
        if kind != _GOAWAY:
            return self.h2.receive_data(frame)
        # h2 would end the streams under way too, which the peer means to finish.
        self.is_leaving, last = True, int.from_bytes(frame[_FRAME_HEAD : _FRAME_HEAD + 4])
        for id, stream in list(self.streams.items()):
            if id > last and not self._to_client:
                stream.break_off()
        return []

    def _dispatch(self, event: Any, on_request: Callable[["ClientStream"], bool]) -> None:
        stream = self.streams.get(getattr(event, "stream_id", 0))
        if isinstance(event, events.RequestReceived):
            stream = ClientStream(self, event.stream_id)
            stream.take(event)
            if stream.is_broken or not on_request(stream):
                stream.reset(ErrorCodes.REFUSED_STREAM)
                self._count_reset()
        elif isinstance(event, events.WindowUpdated | events.RemoteSettingsChanged):
            self._bound_the_table()
            for waiting in [stream] if stream else self.streams.values():
                waiting.may_send.set()
        elif isinstance(event, events.StreamReset):
            if stream:
                stream.break_off()
            self._count_reset()
        elif stream:
            stream.take(event)
        elif isinstance(event, events.DataReceived):
            self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)

    def _bound_the_table(self) -> None:
        """h2 takes any size that the peer offers, and keeps each to announce it."""
        encoder = self.h2.encoder
        if encoder.header_table_size > _LARGEST_TABLE:
            encoder.header_table_size = _LARGEST_TABLE
        if sizes := encoder.table_size_changes:
            sizes[:] = sorted({min(sizes), sizes[-1]})

    def _count_reset(self) -> None:
        now = time.monotonic()
        self._resets = max(self._resets - (now - self._reset_at) * _RESETS_A_SECOND, 0) + 1
        self._reset_at = now
        if self._resets > MOST_RESETS and self._to_client:
            raise Refusal("too many HTTP/2 streams were reset", 429)


class _Stream(Pipe):
    """One stream, as a pipe that speaks HTTP/1.1."""

    _h11: h11.Connection

    def __init__(self, link: Link, id: int) -> None:
        self.on_break: Callable[[], object] = lambda: None
        self.is_broken = False
        self.may_send = asyncio.Event()
        self._link, self._id = link, id
        self._inbox = bytearray()
        self._readable = asyncio.Event()
        self._unacknowledged = 0
        self._is_whole = False
        self._trailers: Headers = []
        if id:
            link.streams[id] = self

    def take(self, event: object) -> None:
        try:
            if isinstance(event, events.DataReceived):
                self._unacknowledged += event.flow_controlled_length
                if event.data:
                    self._put(h11.Data(data=event.data))
            elif isinstance(event, events.StreamEnded):
                self._is_whole = True
                self._put(h11.EndOfMessage(headers=self._trailers))
            else:
                self._take_head(event)
        except (h11.ProtocolError, ValueError):
            self.reset(ErrorCodes.PROTOCOL_ERROR)
        if len(self._inbox) > _MOST_UNREAD:
            self.reset(ErrorCodes.ENHANCE_YOUR_CALM)
        self._readable.set()

    def reset(self, code: ErrorCodes) -> None:
        """A stream that has ended both ways needs none, and gets none."""
        if self._link.streams.get(self._id) is self:
            with suppress(H2Error):
                self._link.h2.reset_stream(self._id, code)
        self.break_off()

    def break_off(self) -> None:
        """What has arrived can still be read."""
        self._release()
        was_broken, self.is_broken = self.is_broken, True
        self._readable.set()
        self.may_send.set()
        if not was_broken:
            self.on_break()

    async def write(self, data: bytes) -> None:
        if not data:  # h11 would take it for the end.
            return
        with _as_broken_pipe():
            self._h11.receive_data(data)
            found = list(self._parsed())
            for event, following in zip(found, [*found[1:], None], strict=False):
                if self.is_broken:
                    raise BrokenPipeError
                if isinstance(event, h11.Data):
                    await self._send_data(event.data)
                elif not isinstance(event, h11.EndOfMessage):
                    # gRPC tells a reply with no message by this.
                    is_last = isinstance(following, h11.EndOfMessage) and not following.headers
                    self._send_head(event, is_last)
                    if is_last:
                        break
                elif event.headers:
                    self._link.h2.send_headers(self._id, _for_h2(event.headers), end_stream=True)
                else:
                    self._link.h2.end_stream(self._id)
        await self._link.flush()

    async def end(self) -> None:
        pass  # Its messages say where they end.

    @abstractmethod
    def _take_head(self, event: object) -> None: ...

    @abstractmethod
    def _send_head(self, head: Any, is_last: bool) -> None: ...

    def _parsed(self) -> Iterator[Any]:
        while (event := self._h11.next_event()) not in (h11.NEED_DATA, h11.PAUSED):
            yield event
            if isinstance(event, h11.EndOfMessage):
                return

    def _put(self, event: Any) -> None:
        self._inbox += self._h11.send(event) or b""

    async def _receive(self) -> bytes:
        while not self._inbox:
            if self._is_whole and isinstance(self, ClientStream):  # A server's has more replies.
                return b""
            if self.is_broken:
                raise ConnectionResetError
            self._acknowledge()  # Padding takes up the window too.
            self._readable.clear()
            await self._readable.wait()
        data, self._inbox = bytes(self._inbox), bytearray()
        self._acknowledge()
        return data

    async def _send_data(self, data: bytes) -> None:
        h2, start = self._link.h2, 0
        while start < len(data):
            if self.is_broken:
                raise BrokenPipeError
            if (room := min(h2.local_flow_control_window(self._id), _LARGEST_FRAME)) > 0:
                h2.send_data(self._id, bytes(data[start : start + room]))
                start += room
            else:
                self.may_send.clear()
                self._link.send_soon()
                await self.may_send.wait()

    def _acknowledge(self) -> None:
        if size := self._unacknowledged:
            self._unacknowledged = 0
            with suppress(H2Error):
                self._link.h2.acknowledge_received_data(size, self._id)
            self._link.send_soon()

    def _release(self) -> None:
        self._acknowledge()
        self._link.streams.pop(self._id, None)
        self._link.send_soon()


class ClientStream(_Stream):
    """Gives one request, and takes its reply."""

    def __init__(self, link: Link, id: int) -> None:
        super().__init__(link, id)
        self._h11 = h11.Connection(h11.CLIENT, 4 * LONGEST_HEAD)

    def close(self) -> None:
        is_answered = self._h11.their_state in (h11.DONE, h11.MUST_CLOSE)
        self.on_break = lambda: None
        self.reset(ErrorCodes.NO_ERROR if is_answered else ErrorCodes.INTERNAL_ERROR)

    abort = close

    def _take_head(self, event: object) -> None:
        if isinstance(event, events.RequestReceived):  # Its trailers are dropped.
            special = dict(event.headers)
            method, host = special[b":method"], special.get(b":authority") or special.get(b"host")
            headers = [(b"host", host or b""), *_for_h11(event.headers, b"host")]
            if b"content-length" not in special:
                if not event.stream_ended:
                    headers.append((b"transfer-encoding", b"chunked"))
                elif method in messages.EXPECT_A_BODY:
                    headers.append((b"content-length", b"0"))
            self._put(
                h11.Request(method=method, target=special.get(b":path", b""), headers=headers)
            )

    def _send_head(self, head: Any, is_last: bool) -> None:
        headers = [(b":status", b"%d" % head.status_code), *_for_h2(head.headers)]
        self._link.h2.send_headers(self._id, headers, end_stream=is_last)


class ServerPipe(_Stream):
    """Takes one request at a time, and gives its reply."""

    def __init__(self, pipe: Pipe, turns: Turns, *, secure: bool) -> None:
        super().__init__(Link(pipe, turns, to_client=False), 0)
        self._pipe = pipe
        self._scheme = b"https" if secure else b"http"
        self._h11 = h11.Connection(h11.SERVER, 4 * LONGEST_HEAD)
        self._wants_trailers = self._is_bodiless = self._is_chunked = False
        self._reading = asyncio.create_task(self._link.run())
        self._reading.add_done_callback(self._ended)

    @property
    def quiet(self) -> bool:
        is_idle = not (self._held or self._inbox) and (self._is_whole or not self._id)
        return is_idle and self._link.is_open and not (self._link.is_leaving or self.is_broken)

    def take(self, event: object) -> None:
        super().take(event)
        if self._is_whole and self._h11.their_state is h11.DONE:
            self._release()  # A late reset is not for the next request.

    async def write(self, data: bytes) -> None:
        if data and self._h11.their_state is h11.DONE and self._is_whole:
            self._release()
            self._h11 = h11.Connection(h11.SERVER, 4 * LONGEST_HEAD)
            self._is_whole, self._trailers = False, []
        await super().write(data)

    def close(self) -> None:
        self._reading.cancel()
        self._pipe.close()

    def abort(self) -> None:
        self._reading.cancel()
        self._pipe.abort()

    def _ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            task.exception()  # Its reader hears of it as a broken pipe.
        self.break_off()

    def _send_head(self, head: Any, is_last: bool) -> None:
        headers = [
            (b":method", head.method),
            (b":scheme", self._scheme),
            (b":authority", messages.value_of(head, b"host")),
            (b":path", head.target),
            *_for_h2(head.headers, b"host", b"te"),
        ]
        self._is_bodiless = head.method == b"HEAD"
        self._wants_trailers = b"trailers" in messages.value_of(head, b"te").lower()
        headers += [(b"te", b"trailers")] * self._wants_trailers
        self._id = self._link.h2.get_next_available_stream_id()
        self._link.streams[self._id] = self
        self._link.h2.send_headers(self._id, headers, end_stream=is_last)

    def _take_head(self, event: object) -> None:
        if isinstance(event, events.TrailersReceived) and self._is_chunked:
            self._trailers = _for_h11(event.headers)
        elif isinstance(event, events.InformationalResponseReceived | events.ResponseReceived):
            status, headers = int(dict(event.headers)[b":status"]), _for_h11(event.headers)
            if isinstance(event, events.InformationalResponseReceived):
                self._put(h11.InformationalResponse(status_code=status, headers=headers))
                return
            is_bodiless = self._is_bodiless or status in _BODILESS
            if not is_bodiless and (event.stream_ended or self._wants_trailers):
                # In HTTP/1.1, only a body of no stated length can have trailers.
                headers = _for_h11(headers, b"content-length")
                headers += [(b"content-length", b"0")] * bool(event.stream_ended)
            self._is_chunked = not (is_bodiless or b"content-length" in dict(headers))
            self._put(h11.Response(status_code=status, headers=headers))


def _for_h11(headers: Iterable[Any], *without: bytes) -> Headers:
    return [(name, it) for name, it in headers if name[:1] != b":" and name not in without]


def _for_h2(headers: Iterable[tuple[bytes, bytes]], *without: bytes) -> Headers:
    return messages.passed_on(headers, (b"transfer-encoding", *without))


@contextmanager
def _as_broken_pipe() -> Iterator[None]:
    try:
        yield
    except (H2Error, h11.ProtocolError):
        raise BrokenPipeError from None
