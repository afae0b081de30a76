"""`idle_timeout` and `lifetime`.

A sandbox is in use while the host has a channel open to it: a command, a cell, a file call, or a
connection to a published port. What the code itself asks for does not count, so it cannot keep
itself alive.
"""

from fumehood.backends.base import Ending
from fumehood.options import Options
from fumehood.supervisor.clock import Timer
from fumehood.supervisor.guest_connection import GuestConnection


class Expiry:
    """Ends a sandbox that has idled, or lived, too long."""

    def __init__(self, guest: GuestConnection, options: Options) -> None:
        self._guest = guest
        self._idle_timeout = options.idle_timeout
        self._lifetime = options.lifetime
        self._idling: Timer | None = None
        self._living: Timer | None = None
        guest.after_end(self.suspend)

    def begin(self) -> None:
        """Start both counts again."""
        self.suspend()
        self.set_lifetime(self._lifetime)
        if self._idle_timeout is not None:
            self._idling = self._guest.clock.call_later(self._idle_timeout, self._check_idle)

    def suspend(self) -> None:
        """Until the next `begin`."""
        for timer in filter(None, (self._idling, self._living)):
            timer.cancel()

    def set_lifetime(self, seconds: float | None) -> None:
        """From now, and from each later resume. None lifts it."""
        if self._living:
            self._living.cancel()
        self._lifetime, self._living = seconds, None
        if seconds is not None:
            ending = Ending(f"its lifetime of {seconds:g} s was over", "lifetime")
            self._living = self._guest.clock.call_later(seconds, self._guest.wind_down, ending)

    def _check_idle(self) -> None:
        assert self._idle_timeout is not None
        if (left := self._idle_timeout - self._guest.idle_for()) > 0:
            self._idling = self._guest.clock.call_later(left, self._check_idle)
        else:
            ending = Ending(f"it was idle for {self._idle_timeout:g} s", "idle_timeout")
            self._guest.wind_down(ending)
