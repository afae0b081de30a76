"""A sandbox's own time, which stands still while it is paused. Every deadline is set by it."""

import asyncio
from collections.abc import Callable
from functools import partial


class Timer:
    """One deadline. `timers` holds it until it has fired or been cancelled."""

    def __init__(self, timers: "set[Timer]", when: float, action: Callable[[], object]) -> None:
        self._timers = timers
        self._when = when
        self._action = action
        self._handle: asyncio.TimerHandle | None = None
        timers.add(self)

    def cancel(self) -> None:
        self._timers.discard(self)
        self.disarm()
        # The action's owner holds this timer, and a cycle would keep all of a run's output.
        self._action = tuple

    def arm(self, loop: asyncio.AbstractEventLoop, lost: float) -> None:
        self._handle = loop.call_at(self._when + lost, self._fire)

    def disarm(self) -> None:
        if self._handle:
            self._handle.cancel()
            self._handle = None

    def _fire(self) -> None:
        action = self._action
        self.cancel()
        action()


class Clock:
    """The loop's time, less that which was lost in pauses."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._timers: set[Timer] = set()
        self._lost = 0.0
        self._stopped_at: float | None = None

    @property
    def stopped(self) -> bool:
        return self._stopped_at is not None

    def time(self) -> float:
        return (self._stopped_at or self._loop.time()) - self._lost

    def call_later(self, delay: float, action: Callable[..., object], *arguments: object) -> Timer:
        timer = Timer(self._timers, self.time() + delay, partial(action, *arguments))
        if not self.stopped:
            timer.arm(self._loop, self._lost)
        return timer

    def stop(self) -> None:
        self._stopped_at = self._stopped_at or self._loop.time()
        for timer in self._timers:
            timer.disarm()

    def go(self) -> None:
        if self._stopped_at is not None:
            self._lost += self._loop.time() - self._stopped_at
            self._stopped_at = None
            for timer in self._timers:
                timer.arm(self._loop, self._lost)
