"""Channels over one stream, each with its own flow control.

Either side opens a channel with a request, both send data on it, and either side closes it with a
reply. A plain call is a channel with no data. The host's channels have odd ids, the guest's even.

The peer may be hostile, so all that it can make us hold is bounded: data by each channel's window,
channels by their count, and our unsent replies by `_MAX_BACKLOG`.
"""

from __future__ import annotations

from collections import deque

from . import frames
from .frames import ProtocolError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, Protocol

    class Event(Protocol):
        """`asyncio.Event` on the host, and its like in the guest."""

        def set(self) -> None: ...
        def clear(self) -> None: ...
        async def wait(self) -> object: ...


MAX_GUEST_CHANNELS = 512
# The guest chooses how many of its own channels there are, so those get the smaller window.
_HOST_WINDOW = 4 * frames.MAX_PAYLOAD
_GUEST_WINDOW = frames.MAX_PAYLOAD * 3 // 2
_FRAME_COST = 128  # What holding a frame costs beyond its payload. It bounds tiny frames too.
_END_ALLOWANCE = 8 * _FRAME_COST  # Ending a lane never waits for credit.
_HIGH_WATER = 2 << 20
_MAX_BACKLOG = 32 << 20


class ChannelClosed(Exception):
    """The channel has been closed, by either side or with its stream."""


class Channel:
    """One call: its request, data both ways, and its reply."""

    def __init__(self, switch: Switch, number: int) -> None:
        self.number = number
        self.closed = False
        self.reply: dict[str, Any] | None = None
        """What the peer closed it with. None if it was closed here, or the stream ended."""
        self.on_close: Callable[[], object] | None = None
        """Called when the peer closes it or the stream ends."""
        self._switch = switch
        self._window = _HOST_WINDOW if number % 2 else _GUEST_WINDOW
        self._credit = self._window
        self._peer_credit = self._window + _END_ALLOWANCE
        self._consumed = 0
        self._inbox: deque[tuple[int, bytes]] = deque()
        self._changed = switch.new_event()

    async def send(self, data: bytes, lane: int = frames.BYTES) -> None:
        """Send any amount, waiting while the peer is slow. One task at a time for each lane."""
        step = self._window // 4
        for start in range(0, len(data), step):
            await self._send_frame(data[start : start + step], lane)

    async def send_message(self, message: dict[str, Any]) -> None:
        payload = frames.encode_message(message)
        frames.header(frames.DATA, frames.MESSAGE, self.number, len(payload))  # Refuse, not wait.
        await self._send_frame(payload, frames.MESSAGE)

    def end(self, lane: int = frames.BYTES) -> None:
        """Say that no more will be sent on this lane."""
        if not self.closed:
            self._credit -= _FRAME_COST
            self._switch.post(frames.DATA, lane, self.number, b"")

    async def receive(self) -> tuple[int, bytes] | None:
        """The next (lane, data), where empty data ends the lane. None once closed and drained."""
        while not self._inbox:
            if self.closed:
                return None
            self._changed.clear()
            await self._changed.wait()
        lane, data = self._inbox.popleft()
        self._consumed += len(data) + _FRAME_COST
        if self._consumed >= self._window // 4 and not self.closed:
            self._switch.post(frames.CREDIT, 0, self.number, self._consumed.to_bytes(4, "big"))
            self._peer_credit += self._consumed
            self._consumed = 0
        return lane, data

    def close(self, reply: dict[str, Any] | None = None) -> None:
        """End the channel. The peer can still read what was sent. A second call is harmless."""
        if not self.closed:
            self._switch.post(frames.CLOSE, 0, self.number, frames.encode_message(reply or {}))
            self.on_close = None
            self.finish(None)

    async def _send_frame(self, payload: bytes, lane: int) -> None:
        cost = len(payload) + _FRAME_COST
        while True:
            if self.closed:
                raise ChannelClosed
            if self._credit < cost:
                self._changed.clear()
                await self._changed.wait()
            elif self._switch.backlog > _HIGH_WATER:
                self._switch.drained.clear()
                await self._switch.drained.wait()
            else:
                break
        self._credit -= cost
        self._switch.post(frames.DATA, lane, self.number, payload)

    def receive_frame(self, kind: int, lane: int, payload: bytes) -> None:
        if kind == frames.DATA:
            self._peer_credit -= len(payload) + _FRAME_COST
            if self._peer_credit < 0:
                raise ProtocolError("a channel was sent more than its window")
            self._inbox.append((lane, payload))
        elif kind == frames.CREDIT:
            self._credit += int.from_bytes(payload[:4], "big")
            if self._credit > self._window:
                raise ProtocolError("a channel was given more credit than it had used")
        else:
            self.finish(frames.decode_message(payload))
        self._changed.set()

    def finish(self, reply: dict[str, Any] | None) -> None:
        self.closed = True
        self.reply = reply
        self._switch.forget(self)
        self._changed.set()
        on_close, self.on_close = self.on_close, None
        if on_close:
            on_close()


class Switch:
    """One side's channels. Its owner moves bytes: in through `feed`, out through `take`."""

    def __init__(
        self,
        *,
        host: bool,
        new_event: Callable[[], Event],
        on_open: Callable[[Channel, dict[str, Any]], None],
    ) -> None:
        self.new_event = new_event
        self.hello: dict[str, Any] | None = None if host else {}
        self.ended = False
        self.backlog = 0
        self.pending = new_event()
        """Set when there is something to `take`."""
        self.drained = new_event()
        self.on_forget: Callable[[Channel], object] | None = None
        self.channels: dict[int, Channel] = {}
        self.guest_channels = 0
        self.on_open = on_open
        self._reader = frames.FrameReader()
        self._outbox: list[bytes] = []
        self._last_own = -1 if host else 0
        self._last_peer = 0 if host else -1

    def open(self, op: str, **arguments: object) -> Channel:
        if self.ended:
            raise ChannelClosed
        number = self._last_own + 2
        if number % 2 == 0 and self.guest_channels >= MAX_GUEST_CHANNELS:
            raise ChannelClosed
        self.post(frames.OPEN, 0, number, frames.encode_message({"op": op, **arguments}))
        self._last_own = number
        return self._add(number)

    def feed(self, data: bytes) -> int:
        """Act on the frames that `data` completes, and return how many there were."""
        complete = self._reader.feed(data)
        for kind, lane, number, payload in complete:
            if (kind == frames.HELLO) != (self.hello is None):
                raise ProtocolError("the hello was missing or repeated")
            if kind == frames.HELLO:
                self.hello = frames.decode_message(payload)
            elif kind == frames.OPEN:
                self._opened(number, frames.decode_message(payload))
            elif number in self.channels:
                self.channels[number].receive_frame(kind, lane, payload)
            elif not 0 < number <= self._last_of(number):
                # A frame for a channel that once existed merely crossed our CLOSE.
                raise ProtocolError("a frame named a channel that was never opened")
        if self.backlog > _MAX_BACKLOG:
            raise ProtocolError("the peer sends requests and reads no replies")
        return len(complete)

    def take(self) -> bytes:
        data = b"".join(self._outbox)
        self._outbox.clear()
        self.backlog = 0
        self.pending.clear()
        self.drained.set()
        return data

    def post(self, kind: int, lane: int, number: int, payload: bytes) -> None:
        self._outbox += (frames.header(kind, lane, number, len(payload)), payload)
        self.backlog += len(payload) + _FRAME_COST
        self.pending.set()

    def end(self) -> None:
        """The stream is over: close every channel without a reply."""
        self.ended = True
        for channel in list(self.channels.values()):
            if not channel.closed:
                channel.finish(None)
        self.take()

    def forget(self, channel: Channel) -> None:
        if self.on_forget:
            self.on_forget(channel)
        del self.channels[channel.number]
        self.guest_channels -= channel.number % 2 == 0

    def _add(self, number: int) -> Channel:
        self.channels[number] = channel = Channel(self, number)
        self.guest_channels += number % 2 == 0
        return channel

    def _last_of(self, number: int) -> int:
        return self._last_own if number % 2 == self._last_own % 2 else self._last_peer

    def _opened(self, number: int, request: dict[str, Any]) -> None:
        if number != self._last_peer + 2:
            raise ProtocolError("a channel was opened out of turn")
        if self.guest_channels >= MAX_GUEST_CHANNELS and number % 2 == 0:
            raise ProtocolError("too many channels were opened")
        self._last_peer = number
        self.on_open(self._add(number), request)
