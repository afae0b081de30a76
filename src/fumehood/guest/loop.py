"""A small scheduler for coroutines. It has one thread, so the guest can fork at any time."""

from __future__ import annotations

import os
import select
import time
from collections import deque

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Coroutine, Generator
    from typing import Any

_ready: deque[Task] = deque()
_waiting: dict[int, dict[int, Task]] = {select.POLLIN: {}, select.POLLOUT: {}}
_sleeping: dict[Task, float] = {}
_poll = select.poll()
_current: Task
_held_at: float | None = None
_lost = 0.0
standstill: Event | None = None
"""While a snapshot is taken, what new requests wait for."""


class Task:
    """Runs a coroutine. An exception that it lets out ends the guest, and so the sandbox."""

    def __init__(self, coroutine: Coroutine[Any, Any, object]) -> None:
        self.done = False
        self._coroutine = coroutine
        self._queued = False
        self.wake()

    def wake(self) -> None:
        if not self._queued:
            self._queued = True
            _ready.append(self)

    def cancel(self) -> None:
        """Stop another task now. Its `finally` blocks run at once, and must not await."""
        self.done = True
        self._coroutine.close()

    def step(self) -> None:
        global _current
        self._queued = False
        if not self.done:
            _current = self
            try:
                self._coroutine.send(None)
            except StopIteration:
                self.done = True


class _Suspend:
    def __await__(self) -> Generator[None, None, None]:
        yield


_SUSPEND = _Suspend()


class Event:
    """Like `asyncio.Event`."""

    def __init__(self) -> None:
        self.is_set = False
        self._waiters: list[Task] = []

    def set(self) -> None:
        self.is_set = True
        while self._waiters:
            self._waiters.pop(0).wake()

    def clear(self) -> None:
        self.is_set = False

    async def wait(self) -> None:
        if not self.is_set:
            self._waiters.append(_current)
            await _SUSPEND


def now() -> float:
    """The time for deadlines and durations, which leaves out pauses."""
    return (_held_at or time.monotonic()) - _lost


def hold_clock(held: bool) -> None:
    global _held_at, _lost
    _lost = time.monotonic() - now() if _held_at else _lost
    _held_at = time.monotonic() if held else None


async def sleep(seconds: float) -> None:
    """Wait. With 0, let the stream and the other tasks be served: long jobs must do so often."""
    task = _current
    _sleeping[task] = now() + seconds
    try:
        await _SUSPEND
    finally:
        del _sleeping[task]


async def readable(fd: int) -> None:
    """Wait for input. One task at a time, which must be cancelled before `fd` is closed."""
    await _wait_for(fd, select.POLLIN)


async def writable(fd: int) -> None:
    await _wait_for(fd, select.POLLOUT)


async def read(fd: int, size: int = 65536) -> bytes:
    """The next bytes of a non-blocking descriptor, or b"" if it has ended or broken."""
    while True:
        await readable(fd)  # Always, so that a busy descriptor cannot starve the rest.
        try:
            return os.read(fd, size)
        except BlockingIOError:
            continue
        except OSError:
            return b""


async def write(fd: int, data: bytes) -> None:
    """Write all of `data` to a non-blocking descriptor."""
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(fd, view) :]
        except BlockingIOError:
            await writable(fd)


def run(main: Task) -> None:
    """Until `main` is done."""
    while True:
        while _ready:
            _ready.popleft().step()
        if main.done:
            return
        timeout = None
        if _sleeping:
            timeout = min(max(0.0, min(_sleeping.values()) - now()), 3600) * 1000
        for fd, happened in _poll.poll(timeout):
            for event, tasks in _waiting.items():
                # A hang-up or an error concerns both directions.
                if fd in tasks and happened & (event | ~(select.POLLIN | select.POLLOUT)):
                    tasks[fd].wake()
        moment = now()
        for task, deadline in _sleeping.items():
            if deadline <= moment:
                task.wake()


async def _wait_for(fd: int, event: int) -> None:
    _waiting[event][fd] = _current
    _register(fd)
    try:
        await _SUSPEND
    finally:
        del _waiting[event][fd]
        _register(fd)


def _register(fd: int) -> None:
    events = sum(event for event, tasks in _waiting.items() if fd in tasks)
    if events:
        _poll.register(fd, events)
    else:
        _poll.unregister(fd)
