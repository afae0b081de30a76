"""One byte stream over a series of connections. Each byte arrives once, so no call runs twice.

A connection opens with a line of JSON each way, which says how much its sender has received.
Records follow: a header (kind, bytes received so far, length), then that many bytes.
"""

import asyncio
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from fumehood.wire import frames
from fumehood.wire.channels import Switch
from fumehood.wire.frames import ProtocolError

PROTOCOL = 2

_HEADER = struct.Struct("!BQI")
_BYTES, _GOODBYE = 0, 1
_LONGEST_RECORD = 256 << 10
_MOST_UNCONFIRMED = 4 << 20
_LONGEST_GREETING = 4096
_GOODBYE_SECONDS = 1.0


class Transport(Protocol):
    """One connection, such as a socket or a WebSocket. One task reads and one writes."""

    async def read(self) -> bytes:
        """The next bytes, a bounded amount, or b"" at the end. It may raise `OSError`."""

    async def write(self, data: bytes) -> None:
        """Send all of `data`, waiting while the peer is slow. Raise `OSError` if it broke."""

    def close(self) -> None: ...


async def greet(transport: Transport, **greeting: object) -> None:
    await transport.write(frames.encode_message({"protocol": PROTOCOL, **greeting}) + b"\n")


async def hear_greeting(transport: Transport) -> tuple[dict[str, Any], bytes]:
    """The peer's greeting, and the bytes that came after it."""
    heard = b""
    while b"\n" not in heard[:_LONGEST_GREETING]:
        if len(heard) >= _LONGEST_GREETING:
            raise ProtocolError("the greeting was too long")
        if not (data := await transport.read()):
            raise ConnectionResetError
        heard += data
    greeting, _, rest = heard.partition(b"\n")
    return frames.decode_message(greeting), rest


class Line:
    """Counts what it has received, and keeps what it has sent until that is confirmed."""

    def __init__(self, switch: Switch, on_bytes: Callable[[bytes], object]) -> None:
        self.received = 0
        self.ended = False
        """Whether it is over for good, and not merely without a connection."""
        self._switch = switch
        self._on_bytes = on_bytes
        self._unconfirmed = bytearray()
        self._confirmed = self._sent = self._told = 0
        self._silent_beats = self._drops = 0
        self._must_speak = False
        self._carrying: list[asyncio.Task[None]] = []
        self._turn = asyncio.Lock()

    def end(self) -> None:
        self.ended = True
        self.drop()

    def drop(self) -> None:
        """Stop using the present connection. From here on, `received` stands still."""
        self._drops += 1
        self._stop_carrying()

    def _stop_carrying(self) -> None:
        for task in self._carrying:
            task.cancel()

    async def carry(
        self, transport: Transport, peer_received: object, early: bytes, silence: float | None
    ) -> None:
        """Use `transport` until it breaks, or has been quiet for `silence` seconds."""
        drops = self._drops
        async with self._turn:
            try:
                if self.ended or drops != self._drops:
                    return
                self._sent = self._confirmed + len(self._unconfirmed)
                self._confirm(peer_received)
                self._sent, self._silent_beats = self._confirmed, 0
                jobs = [self._read(transport, early), self._write(transport)]
                jobs += [self._beat(silence)] if silence else []
                self._carrying = [asyncio.create_task(job) for job in jobs]
                done, _ = await asyncio.wait(self._carrying, return_when=asyncio.FIRST_COMPLETED)
                for failure in [task.exception() for task in done if not task.cancelled()]:
                    if failure and not isinstance(failure, OSError):
                        raise failure
            except ProtocolError:
                self.ended = True
            except BaseException:
                self.ended = True
                raise
            finally:
                self._stop_carrying()
                try:
                    if self.ended:
                        with suppress(OSError):
                            async with asyncio.timeout(_GOODBYE_SECONDS):
                                await transport.write(_HEADER.pack(_GOODBYE, self.received, 0))
                finally:
                    transport.close()

    async def _read(self, transport: Transport, early: bytes) -> None:
        held = bytearray(early)
        while True:
            while len(held) >= _HEADER.size:
                kind, confirmed, length = _HEADER.unpack_from(held)
                if kind != _BYTES or length > _LONGEST_RECORD:
                    self.ended = True
                    return
                if len(held) < (end := _HEADER.size + length):
                    break
                data = bytes(held[_HEADER.size : end])
                del held[:end]
                self._confirm(confirmed)
                self.received += length
                self._on_bytes(data)
                if self.received - self._told >= _LONGEST_RECORD:
                    self._speak()
            await asyncio.sleep(0)  # A flood must not keep the loop from other clients.
            if not (data := await transport.read()):
                return
            self._silent_beats = 0
            held += data

    async def _write(self, transport: Transport) -> None:
        switch = self._switch
        while True:
            if switch.backlog and len(self._unconfirmed) < _MOST_UNCONFIRMED:
                self._unconfirmed += switch.take()
            start = self._sent - self._confirmed
            data = self._unconfirmed[start : start + _LONGEST_RECORD]
            if data or self._must_speak:
                self._sent += len(data)
                self._told, self._must_speak = self.received, False
                await transport.write(_HEADER.pack(_BYTES, self.received, len(data)) + data)
            else:
                switch.pending.clear()
                await switch.pending.wait()

    async def _beat(self, silence: float) -> None:
        """Count beats and not seconds, so that a stall of our own does not look like silence."""
        while self._silent_beats < 3:
            await asyncio.sleep(silence / 3)
            self._silent_beats += 1
            self._speak()

    def _speak(self) -> None:
        self._must_speak = True
        self._switch.pending.set()

    def _confirm(self, count: object) -> None:
        if type(count) is not int or not self._confirmed <= count <= self._sent:
            raise ProtocolError("bytes were confirmed that were never sent")
        if len(self._unconfirmed) >= _MOST_UNCONFIRMED:
            self._switch.pending.set()
        del self._unconfirmed[: count - self._confirmed]
        self._confirmed = count
