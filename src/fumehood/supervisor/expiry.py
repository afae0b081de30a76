"""Ends a sandbox that has idled or lived too long, and stops one that writes without end.

A sandbox is in use while the host has a channel open to it: a command, a cell, a file call, or a
connection to a published port. What the code itself asks for does not count, so it cannot keep
itself alive.

It rests on the guest's own count, so it is no protection, and `protections` does not claim it.
"""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from fumehood.backends.base import Ending
from fumehood.errors import FumehoodError
from fumehood.options import Options
from fumehood.supervisor.clock import Timer
from fumehood.supervisor.guest_connection import GuestConnection

_BUSY_SECONDS = 1.0
_IDLE_SECONDS = 30.0
_COUNT_SECONDS = 3600.0
_SHARE_OF_TIME = 0.1
_SLACK = 1 << 20


class Expiry:
    """Ends a sandbox that has idled, or lived, too long."""

    def __init__(self, guest: GuestConnection, options: Options, began: float) -> None:
        self._guest = guest
        self._idle_timeout = options.idle_timeout
        self._lifetime = options.lifetime
        self._idling: Timer | None = None
        self._living: Timer | None = None
        self._began = began
        guest.after_end(self.suspend)

    def begin(self) -> None:
        """Start both counts again."""
        self.suspend()
        self._began = self._guest.loop.time()
        self.set_lifetime(self._lifetime)
        self._set_idle_timeout(self._idle_timeout)

    def follow(self, changes: Mapping[str, Any]) -> None:
        """A new lifetime counts from the same start, so that no update outlasts a key's limit."""
        if "lifetime" in changes:
            age = 0.0 if self._guest.paused else self._guest.loop.time() - self._began
            self.set_lifetime(changes["lifetime"], age)
        if "idle_timeout" in changes:
            self._guest.note_use()
            self._set_idle_timeout(changes["idle_timeout"])

    def _set_idle_timeout(self, seconds: float | None) -> None:
        if self._idling:
            self._idling.cancel()
        self._idle_timeout = seconds
        if seconds is not None:
            self._idling = self._guest.clock.call_later(seconds, self._check_idle)

    def suspend(self) -> None:
        """Until the next `begin`."""
        for timer in filter(None, (self._idling, self._living)):
            timer.cancel()

    def set_lifetime(self, seconds: float | None, age: float = 0.0) -> None:
        """From `age` ago, and from each later resume. None lifts it."""
        if self._living:
            self._living.cancel()
        self._lifetime, self._living = seconds, None
        if seconds is not None:
            ending = Ending(f"its lifetime of {seconds:g} s was over", "lifetime")
            left = max(seconds - age, 0.0)
            self._living = self._guest.clock.call_later(left, self._guest.wind_down, ending)

    def _check_idle(self) -> None:
        assert self._idle_timeout is not None
        if (left := self._idle_timeout - self._guest.idle_for()) > 0:
            self._idling = self._guest.clock.call_later(left, self._check_idle)
        else:
            ending = Ending(f"it was idle for {self._idle_timeout:g} s", "idle_timeout")
            self._guest.wind_down(ending)


def watch(guest: GuestConnection, disk: int) -> None:
    guest.after_end(guest.loop.create_task(_watch(guest, disk)).cancel)


async def _watch(guest: GuestConnection, disk: int) -> None:
    most, counted, rest = disk, guest.loop.time(), _BUSY_SECONDS
    while True:
        await asyncio.sleep(rest)
        began, rest = guest.loop.time(), _BUSY_SECONDS
        if guest.idle_for() > began - counted < _IDLE_SECONDS:
            continue
        with suppress(FumehoodError, OSError), guest.unnoticed():
            used = await _count(guest)
            if used > most:
                await guest.call("processes.stop_all", limit="disk")
                used = await _count(guest)
            # Past the limit, a command that adds little may still clean up.
            most = used + _SLACK if used > disk else disk
        counted = guest.loop.time()
        rest = max(rest, (counted - began) / _SHARE_OF_TIME)


async def _count(guest: GuestConnection) -> int:
    with guest.channel("stats.report", disk=True) as channel:
        used = (await guest.reply(channel, seconds=_COUNT_SECONDS)).get("disk")
    return used if type(used) is int else 0
