"""Takes events to hooks. Each hook has a queue and a thread of its own, so none can hold up a run.

A call that returns to the user first lets quick hooks catch up. A hook that proves slow is not
waited for again until it has proved quick.
"""

import asyncio
import atexit
import contextvars
import inspect
import logging
import os
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from concurrent import futures
from contextlib import suppress
from typing import NamedTuple

from fumehood.audit.events import CONTENT, Event, EventsDropped

Hook = Callable[[Event], object]

MOST_QUEUED = 10_000
_CHARACTERS_A_PLACE = 2048  # An event with code or output takes more of a queue.
GRACE_SECONDS = 0.1
_QUICK_SECONDS = 0.01
_STREAK = 3  # One call proves nothing on a busy machine.
_LONGEST_WAIT_SECONDS = 1.0  # For a thread that has not had its turn.
_IDLE_SECONDS = 0.25
_EXIT_SECONDS = 2.0
_MOST_LANES = 512

_log = logging.getLogger("fumehood")
_lock = threading.RLock()
_lanes: dict[object, "_Lane"] = {}
_crowded = False


class Relay(ABC):
    """A hook of our own, which never blocks, and so is called at once.

    In a queue it could pass for slow on a busy machine, and be too late for a client that leaves.
    """

    @abstractmethod
    def __call__(self, event: Event) -> None: ...


class _Delivery(NamedTuple):
    event: Event
    context: contextvars.Context
    loop: asyncio.AbstractEventLoop | None
    """The application's, on which an async hook expects to run."""
    places: int = 1


class _Lane:
    """All but the call of the hook itself is done under `_lock`."""

    def __init__(self, key: object, hook: Hook) -> None:
        self.hook = hook
        self.slow = False
        self.working = False
        self._key = key
        self._queue: deque[_Delivery] = deque()
        self._arrived = threading.Condition(_lock)
        self._given = self._done = self._dropped = self._streak = self._taken = 0
        self._waiters: deque[tuple[int, futures.Future[None]]] = deque()
        self._began: float | None = None
        self._has_failed = False
        self._loop: asyncio.AbstractEventLoop | None = None

    def give(self, delivery: _Delivery) -> None:
        if self._taken >= MOST_QUEUED:
            self._dropped += 1
            return
        self._own_up()
        self._append(delivery)
        if self.working:
            self._arrived.notify()
            return
        with suppress(RuntimeError):  # No thread can start now. The next event tries again.
            threading.Thread(target=self._work, name="fumehood-hook", daemon=True).start()
            self.working = True

    def caught_up(self) -> "futures.Future[None] | None":
        """Done when all that it has been given so far is. None if that is so already."""
        if self._done == self._given or not self.working:
            return None
        waiter: futures.Future[None] = futures.Future()
        waiter.set_running_or_notify_cancel()
        self._waiters.append((self._given, waiter))
        return waiter

    def is_worth_a_wait(self) -> bool:
        began = self._began
        if began is not None and time.monotonic() - began > GRACE_SECONDS:
            self.slow, self._streak = True, 0
        return not self.slow

    def _append(self, delivery: _Delivery) -> None:
        self._queue.append(delivery)
        self._given += 1
        self._taken += delivery.places

    def _own_up(self) -> None:
        if self._dropped:
            gap = EventsDropped(
                time=time.time(), count=self._dropped, reason="the hook fell behind"
            )
            self._append(_Delivery(gap, contextvars.Context(), self._loop))
            self._dropped = 0

    def _work(self) -> None:
        while delivery := self._next():
            self._loop = delivery.loop
            self._began = began = time.monotonic()
            try:
                delivery.context.run(self._call, delivery)
            except BaseException:
                if not self._has_failed:
                    _log.exception("a hook raised; it still gets events, and this is said once")
                self._has_failed = True
            self._began = None
            self._finish(time.monotonic() - began > _QUICK_SECONDS)

    def _next(self) -> _Delivery | None:
        with _lock:
            if not self._queue:
                self._own_up()
            if self._queue or self._arrived.wait_for(lambda: self._queue, _IDLE_SECONDS):
                self._taken -= self._queue[0].places
                return self._queue.popleft()
            self.working = False
            if not (self.slow or self._streak or self._has_failed):
                del _lanes[self._key]  # There is nothing to remember it for.
            return None

    def _call(self, delivery: _Delivery) -> None:
        outcome = self.hook(delivery.event)
        if not inspect.isawaitable(outcome):
            return
        loop = delivery.loop
        if loop is None or not loop.is_running():
            asyncio.run(_awaited(outcome))
            return
        running = asyncio.run_coroutine_threadsafe(_awaited(outcome), loop)
        while not futures.wait([running], _IDLE_SECONDS).done:
            if running.cancelled() or loop.is_closed():
                return
        running.result()

    def _finish(self, was_slow: bool) -> None:
        with _lock:
            self._streak = 0 if was_slow == self.slow else self._streak + 1
            if self._streak == _STREAK:
                self.slow, self._streak = was_slow, 0
            self._done += 1
            while self._waiters and self._waiters[0][0] <= self._done:
                self._waiters.popleft()[1].set_result(None)


def deliver(hooks: Iterable[Hook], event: Event) -> None:
    loop = None
    if threading.current_thread().name != "fumehood":  # No hook may block the blocking API's loop.
        with suppress(RuntimeError):
            loop = asyncio.get_running_loop()
    places = 1 + sum(len(getattr(event, it, None) or "") for it in CONTENT) // _CHARACTERS_A_PLACE
    with _lock:
        for hook in hooks:
            if isinstance(hook, Relay):
                hook(event)
            elif lane := _lanes.get(_key(hook)) or _new_lane(hook):
                lane.give(_Delivery(event, contextvars.copy_context(), loop, places))


async def settle(hooks: Iterable[Hook]) -> None:
    """Let those of `hooks` that are quick catch up."""
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    for lane, waiter in _waiters(hooks):
        waiting = asyncio.wrap_future(waiter)
        while not waiter.done() and lane.is_worth_a_wait() and time.monotonic() < deadline:
            await asyncio.wait([waiting], timeout=_QUICK_SECONDS)
        waiting.cancel()


def settle_blocking(hooks: Iterable[Hook]) -> None:
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    for lane, waiter in _waiters(hooks):
        while not waiter.done() and lane.is_worth_a_wait() and time.monotonic() < deadline:
            futures.wait([waiter], _QUICK_SECONDS)


def _waiters(hooks: Iterable[Hook]) -> "list[tuple[_Lane, futures.Future[None]]]":
    with _lock:
        lanes = [lane for hook in hooks if (lane := _lanes.get(_key(hook)))]
        return [(it, waiter) for it in lanes if it.is_worth_a_wait() and (waiter := it.caught_up())]


def _key(hook: Hook) -> object:
    """`events.append` is a new object each time, but one hook, whose events stay in order."""
    return hook if inspect.ismethod(hook) or inspect.isbuiltin(hook) else id(hook)


def _new_lane(hook: Hook) -> _Lane | None:
    global _crowded
    if len(_lanes) >= _MOST_LANES:
        for key in [key for key, lane in _lanes.items() if not lane.working]:
            del _lanes[key]
    if len(_lanes) >= _MOST_LANES:
        if not _crowded:
            _log.error("%d hooks are busy, so new ones get no events; mend those", _MOST_LANES)
        _crowded = True
        return None
    lane = _lanes[_key(hook)] = _Lane(_key(hook), hook)
    return lane


async def _awaited(outcome: Awaitable[object]) -> None:
    await outcome


@atexit.register
def _drain() -> None:
    """Slow hooks get a last chance."""
    with _lock:
        waiters = [waiter for lane in _lanes.values() if (waiter := lane.caught_up())]
    futures.wait(waiters, _EXIT_SECONDS)


def _after_fork() -> None:
    global _lock, _lanes
    _lock, _lanes = threading.RLock(), {}


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
