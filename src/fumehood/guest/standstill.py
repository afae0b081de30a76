"""Stops every process for a while, and holds back the requests that would start or change any."""

from __future__ import annotations

import os
import time

from ..shared import linux
from ..shared.linux import signal
from . import loop, state, trees

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..wire.channels import Channel

_SECONDS = 30.0
# A parent in vfork cannot stop before its child has gone on, and the child may be stopped.
_ASLEEP_SECONDS = 1.0
_STILL = {b"T", b"t", b"Z", b"X", b""}


class Standstill:
    """Parents stop before their children and go on after them, so no shell sees a job stop."""

    def __init__(self) -> None:
        self._stopped: dict[int, None] = {}
        self._over = loop.Event()

    async def begin(self) -> None:
        loop.standstill = self._over
        loop.hold_clock(True)
        began = time.monotonic()
        while True:
            found = trees.scan()
            waited = time.monotonic() - began
            still = _STILL | {b"D"} if waited > _ASLEEP_SECONDS else _STILL
            moving = {
                pid
                for pid in found
                if not _states(pid) <= (still if pid in self._stopped else _STILL)
            }
            # One more look, for a child that was made just before its parent stopped.
            if not moving and trees.scan().keys() <= found.keys():
                return
            if waited > _SECONDS:
                raise state.Refusal("EBUSY")
            for pid in moving:
                if found[pid].parent not in moving:
                    self._stopped[pid] = None
                    trees.send_signal({pid}, signal.SIGSTOP)
            time.sleep(0.001)
            await loop.sleep(0)

    def end(self, for_good: bool = False) -> None:
        """What the code itself had stopped stays so."""
        for pid in () if for_good else reversed(self._stopped):
            trees.send_signal({pid}, signal.SIGCONT)
        loop.hold_clock(False)
        loop.standstill = None
        self._over.set()


of_pause: Standstill | None = None
"""Lasts from a pause to its resume, so that the guest can be thawed alone for a snapshot."""


async def hold(channel: Channel, request: dict[str, Any]) -> None:
    """The sandbox is about to be frozen."""
    global of_pause
    of_pause = of_pause or Standstill()
    await of_pause.begin()
    waking = b"signal: %d/" % signal.SIGCONT
    if any(waking in linux.read_file(f"/proc/{pid}/timers") for pid in trees.scan()):
        raise state.Refusal("EBUSY")  # Only the freeze holds it, so there must be no thaw.


async def go(channel: Channel, request: dict[str, Any]) -> None:
    end_pause()


async def halt(channel: Channel, request: dict[str, Any]) -> None:
    """Stop the code for good, but go on serving, so that its files can be brought out."""
    global of_pause
    standstill, of_pause = of_pause or Standstill(), None
    try:
        await standstill.begin()
    finally:
        standstill.end(for_good=True)


def end_pause() -> None:
    global of_pause
    if of_pause:
        of_pause.end()
    of_pause = None


def _states(pid: int) -> set[bytes]:
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return set()
    lines = (linux.read_file(f"/proc/{pid}/task/{thread}/stat") for thread in threads)
    return {line.rpartition(b")")[2][1:2] for line in lines}
