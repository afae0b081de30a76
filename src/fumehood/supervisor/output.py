"""A process's output, held in bounded memory and read by offset.

A client may keep thousands of commands, each with all that it was given and all that it said.
"""

import asyncio
import gc
import time
from collections import Counter
from contextlib import suppress

from fumehood.errors import RateLimited
from fumehood.options.values import format_size

MOST = 1 << 30

UNREAD_RATE = 8 << 20
"""Bytes a second that are taken from a key's commands only to be thrown away."""

_SMALLEST_PIECE = 16 << 10  # A smaller one costs as much.
_COLLECT_SECONDS = 5.0

_held: Counter[str] = Counter()
_throttled_until: dict[str, float] = {}
_collected = float("-inf")


_TAIL = 1 << 20
_READ_SIZE = 1 << 18
_ALWAYS_KEPT = 1 << 16
# What may still be on its way once a process is dead: the channel's window and both pipes.
_IN_FLIGHT = 4 << 20
# `spawn` returns before its caller can start to read. Lose nothing in that gap.
_READER_GRACE_SECONDS = 1.0


class Holding:
    """One command's part. It is given back when nothing refers to the command any more."""

    def __init__(self, owner: str, size: int) -> None:
        self._owner = owner
        self._size = 0
        if not self.has_room(size):
            raise RateLimited(
                f"this key's commands hold {format_size(MOST)} of input and output on the server;"
                " end some, and let go of those that have ended",
                _COLLECT_SECONDS,
            )
        self.add(size)

    def has_room(self, size: int) -> bool:
        global _collected
        if _held[self._owner] + size > MOST and time.monotonic() > _collected + _COLLECT_SECONDS:
            gc.collect()  # A command that failed may be held only by its traceback.
            _collected = time.monotonic()
        return _held[self._owner] + size <= MOST

    def add(self, size: int) -> None:
        self._size += size
        _held[self._owner] += size

    def delay(self, size: int) -> float:
        """The seconds to wait before taking output that no one reads."""
        now = time.monotonic()
        due = max(_throttled_until.get(self._owner, now), now)
        _throttled_until[self._owner] = due + max(size, _SMALLEST_PIECE) / UNREAD_RATE
        return due - now

    def __del__(self) -> None:
        _held[self._owner] -= self._size


class _Log:
    """One stream: its first `cap` bytes, which the result keeps, and its latest ones."""

    def __init__(self, cap: int) -> None:
        self.cap = cap
        self.head: bytes | bytearray = bytearray()
        self.tail = bytearray()
        self.total = 0

    def append(self, data: bytes, keep: int) -> None:
        room = self.cap - len(self.head)
        self.head += data[:room]
        self.tail += data[room:]
        self.total += len(data)
        del self.tail[: max(0, len(self.tail) - keep)]

    def finish(self) -> bytes:
        """The head, of which a result then holds the only copy."""
        self.head = head = bytes(self.head)
        return head

    @property
    def size(self) -> int:
        return len(self.head) + len(self.tail)

    def read(self, offset: int) -> tuple[bytes, int]:
        """Bytes from `offset`, or from the next that is still held, and the offset after them."""
        if offset < len(self.head):
            data = bytes(self.head[offset : offset + _READ_SIZE])
            return data, offset + len(data)
        first = self.total - len(self.tail)
        start = max(0, offset - first)
        data = bytes(self.tail[start : start + _READ_SIZE])
        return data, first + start + len(data)


class Output:
    """Standard output and error. A reader that follows them misses nothing, and sets the pace."""

    def __init__(self, cap: int, *, followable: bool, holding: "Holding | None" = None) -> None:
        self.holding = holding
        self.stdout, self.stderr = self._logs = _Log(cap), _Log(cap)
        self._keep = _TAIL if followable else 0
        self._expecting_reader = followable
        self._readers: dict[str, list[int]] = {}
        self._draining = False
        self._ended = False
        self._changed = asyncio.Event()

    @property
    def truncated(self) -> bool:
        return any(log.total > log.cap for log in self._logs)

    async def append(self, stream: int, data: bytes) -> None:
        log = self._logs[stream]
        if self.holding and log.total < log.cap and not self.holding.has_room(len(data)):
            log.cap = min(log.cap, max(log.total, _ALWAYS_KEPT))
        if self._expecting_reader and log.total + len(data) > log.cap + _TAIL:
            timer = asyncio.get_running_loop().call_later(
                _READER_GRACE_SECONDS, self.stop_expecting
            )
            while self._expecting_reader:
                await self._change()
            timer.cancel()
        if self.holding and log.total > log.cap + _TAIL and not (self._readers or self._draining):
            with suppress(TimeoutError):
                async with asyncio.timeout(self.holding.delay(len(data))):
                    while not (self._readers or self._draining):
                        await self._change()
        while not self._draining and any(
            log.total + len(data) - max(offsets[stream], log.cap) > _TAIL
            for offsets in self._readers.values()
        ):
            await self._change()
        before = log.size
        log.append(data, self._keep)
        if self.holding:
            self.holding.add(log.size - before)
        self._changed.set()

    async def read(self, reader: str) -> list[tuple[int, bytes, int]]:
        """What is new for `reader`, as (stream, data, bytes skipped). Empty after the end."""
        offsets = self._readers.setdefault(reader, [0, 0])
        self._expecting_reader = False
        while True:
            pieces = []
            for stream, log in enumerate(self._logs):
                before = offsets[stream]
                data, offsets[stream] = log.read(before)
                if data:
                    pieces.append((stream, data, offsets[stream] - before - len(data)))
            if pieces or self._ended:
                self._changed.set()
                return pieces
            await self._change()

    def drop_reader(self, reader: str) -> None:
        self._readers.pop(reader, None)
        self._changed.set()

    def stop_expecting(self) -> None:
        self._expecting_reader = False
        self._changed.set()

    def drain(self) -> None:
        """The process is being killed: a slow reader must not delay the news of its end."""
        if not self._draining:
            self._draining = True
            self._keep += _IN_FLIGHT if self._keep else 0
            self.stop_expecting()

    def end(self) -> None:
        self._ended = True
        self._changed.set()

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()
