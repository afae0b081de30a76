"""Records what the code itself does: its connections, and its calls of host functions.

It chooses how many there are, so they are rationed, or it could fill the host's disk with them.
"""

import time

from fumehood.attempts import Entry
from fumehood.audit import events
from fumehood.audit.recorder import Recorder

CONNECTIONS = (10_000, 100)
CALLS = (10_000, 100)
DENIALS = (1000, 10)
"""How many are recorded at once, and then each second."""


class _Ration:
    def __init__(self, what: str, burst: int, rate: int) -> None:
        self.what = what
        self.dropped = 0
        self._burst, self._rate = burst, rate
        self._left, self._when = float(burst), time.monotonic()

    def take(self) -> bool:
        now = time.monotonic()
        self._left = min(self._left + (now - self._when) * self._rate, self._burst)
        self._when = now
        if self._left < 1:
            self.dropped += 1
            return False
        self._left -= 1
        return True


class Traffic:
    """The rations of one sandbox."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        # Apart, so that a flood of denials cannot hide a connection that went through.
        self._rations = {
            True: _Ration("connections", *CONNECTIONS),
            False: _Ration("network denials", *DENIALS),
        }
        self._calls = _Ration("calls of host functions", *CALLS)
        self._last_lookup: tuple[str, float] = ("", 0.0)

    def watch(self, entry: Entry) -> None:
        if not entry.port and (entry.allowed or self._is_repeat(entry.host)):
            return
        if not self._rations[entry.allowed].take():
            return
        if entry.allowed:
            self._recorder.emit(
                events.Connection,
                host=entry.host,
                port=entry.port,
                reason=entry.reason,
                method=entry.method,
                path=entry.path,
            )
        else:
            place = f"{entry.host}:{entry.port}" if entry.port else entry.host
            target = f"{entry.method} {place}{entry.path or ''}" if entry.method else place
            self._recorder.denied("network", target, entry.reason)

    def function_called(self, name: str) -> None:
        if self._calls.take():
            self._recorder.emit(events.FunctionCalled, name=name)

    def flush(self) -> None:
        """Say how many were left out. Called as a run or the sandbox ends."""
        self._last_lookup = ("", 0.0)
        for ration in (*self._rations.values(), self._calls):
            if count := ration.dropped:
                ration.dropped = 0
                reason = f"too many {ration.what}"
                self._recorder.emit(events.EventsDropped, count=count, reason=reason)

    def _is_repeat(self, host: str) -> bool:
        """A resolver asks for each kind of address, and then again."""
        now = time.monotonic()
        if host == self._last_lookup[0] and now - self._last_lookup[1] < 1:
            return True
        self._last_lookup = (host, now)
        return False
