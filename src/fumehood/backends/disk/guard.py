"""The guard: a process on the host that holds one sandbox to `disk`, and off the host's reserve.

It watches the file system's free space, which costs the same whatever the code does. Once that has
moved by as much as the sandbox had left, it freezes the sandbox, counts, and kills the code if the
count is over. It is a process of its own because the owner may be busy, or stopped.
"""

from __future__ import annotations

import _socket
import marshal
import os
import select
import time
from contextlib import suppress

from ...shared import sizes
from . import reserve
from .suspect import Suspect

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

MIB = 1 << 20
_RESERVED_FILES = 65536

# These three add up to how far a writer can get, which is promised to be 256 MiB at most.
_SLACK = 32 * MIB  # Past the limit before a count is urgent, so that others' writes force few.
_UNSEEN = 64 * MIB  # Between two looks.
_LAST_STRAW = 128 * MIB  # Past the limit, for a sandbox that was stopped before or will not freeze.

_GRACE = 256 << 10  # For the script that makes room.
_FASTEST_WRITER = 8 << 30  # Bytes a second, on one core.
_LONGEST_PAUSE = 0.25
_FREEZE_SECONDS = 10


class Guard:
    """Measures one sandbox's folders until it ends, and stops it if they hold too much."""

    def __init__(self, terms: dict[str, Any], owner: int, first: int) -> None:
        """`first` is a pidfd of the sandbox's first process."""
        self._cap: int = terms["cap"]
        self._folders: list[str] = terms["folders"]
        self._sees_code: bool = terms["sees_code"]
        self._is_stacked: bool = terms.get("stacked", False)
        self._cores = os.cpu_count() or 1
        self._own_cores = min(max(terms["cpus"], 1), self._cores)
        self._suspect = Suspect(terms["pid"], terms["freezer"], terms.get("host_path"))
        self._owner = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET, 0, owner)
        self._owner.setblocking(False)
        self._first = first
        self._systems = {os.stat(it).st_dev: os.open(it, os.O_PATH) for it in self._folders}
        self._hits = {"disk": 0, "host_disk": 0}
        self._ended: str | None = None
        self._held = False
        """Whether the owner is pausing or resuming the sandbox, with the same freezer."""

        self._free = self._headroom = 0
        self._is_low = False
        self._moved = self._lost = 0
        """Since the last count: all change in the free space, up or down; and the net loss."""
        self._used = self._shown = 0
        self._floor: int | None = None
        """While it is past a limit: what it may keep, so that code can still run to make room."""
        self._mark = 0
        """What it held when it came to that limit."""
        self._before: tuple[int, int | None] = (0, None)
        """The loss, and the sandbox's processor time, early in the count that is under way."""
        self._walked = self._walk_took = 0.0

    def run(self) -> None:
        """If this fails, the socket closes with no last word, and the owner ends the sandbox."""
        self._look()
        self._judge(self._walk() or 0, 0, True, at_start=True)
        waiting = select.poll()
        for fd in (self._first, self._owner.fileno()):
            waiting.register(fd, select.POLLIN)
        while self._first not in (ready := dict(waiting.poll(1000 * self._pause()))):
            self._look()
            if self._is_urgent() or (self._may_be_over() and self._has_rested(20, 0.1)):
                self._count()
            elif self._has_rested(200, 10):
                self._glance()  # Some file systems are slow to show what is free.
            if ready and not self._answer():
                waiting.unregister(self._owner.fileno())  # The sandbox is about to follow.
        self._tell(-1)

    def _answer(self) -> bool:
        try:
            serial, order, wanted = marshal.loads(self._owner.recv(256))
        except (EOFError, OSError):
            return False
        if order in ("hold", "go"):
            self._held = order == "hold"
        elif order == "measure" and self._has_rested(20, 0):
            self._glance()
        elif order == "settle" and (self._may_be_over() or (self._moved and self._room() < wanted)):
            self._count()
        # The next command must not be given a child of the guest's that is about to die.
        while self._suspect.is_dying() and not (self._is_urgent() or self._has_rested(0, 2)):
            time.sleep(0.001)
            self._look()
        self._tell(serial)
        return True

    def _tell(self, serial: int) -> None:
        room = self._room()
        news = (serial, self._hits, self._shown, room, room == self._headroom, self._ended)
        with suppress(OSError):  # It has gone, or is not reading. Each message has all the news.
            self._owner.send(marshal.dumps(news), _socket.MSG_NOSIGNAL)

    def _look(self) -> None:
        free, headrooms, self._is_low = 0, [], False
        for fd in self._systems.values():
            space = os.statvfs(fd)
            available = space.f_bavail * space.f_frsize
            free += available + space.f_favail * sizes.BLOCK
            headrooms.append(available - reserve(space.f_blocks * space.f_frsize))
            self._is_low |= space.f_favail < min(_RESERVED_FILES, space.f_files // 8)
        self._headroom = min(headrooms)
        self._is_low |= self._headroom < 0
        # A rise counts too, since what others delete can hide what the sandbox adds.
        self._moved += abs(self._free - free)
        self._lost += self._free - free
        self._free = free

    def _room(self) -> int:
        return min(self._cap - self._used - self._moved, self._headroom)

    def _pause(self) -> float:
        own = (max(self._cap - self._used - self._moved, 0) + _UNSEEN) / self._own_cores
        shared = (max(self._headroom, 0) + _UNSEEN) / self._cores  # Other sandboxes write too.
        return float(min(min(own, shared) / _FASTEST_WRITER, _LONGEST_PAUSE))

    def _may_be_over(self) -> bool:
        return self._moved > 0 and (self._is_low or self._room() < 0)

    def _is_urgent(self) -> bool:
        if self._is_low:
            return self._floor is None or self._moved > _SLACK
        return self._moved > max(self._cap - self._used, 0) + _SLACK

    def _has_rested(self, ratio: int, least: float) -> bool:
        return time.monotonic() - self._walked > max(least, ratio * self._walk_took)

    def _glance(self) -> None:
        """With the code running, which can hide files from it. So it only ever raises the alarm."""
        self._shown = self._walk(unless=self._is_urgent) or self._shown
        if self._is_urgent() or self._shown > max(self._cap, self._used + _GRACE):
            self._count()

    def _count(self) -> None:
        freezer = self._suspect.freezer
        is_ours = not (self._held or freezer.is_frozen())
        if not (is_ours or freezer.is_frozen() or self._is_far_over()):
            return  # The owner is about to freeze it, or has just thawed it.
        self._before = (self._lost, None)
        try:
            began = time.monotonic()
            # Asked each time, since version 1 misses a process that is just going to sleep.
            while is_ours and freezer.set(frozen=True) and not freezer.is_frozen():
                time.sleep(0.001)
                self._look()
                if self._writes_on() or time.monotonic() - began > _FREEZE_SECONDS:
                    break
            named = None if self._writes_on() else self._walk(unless=self._writes_on)
            if named is None:
                self._judge(self._used, 0, False, writing=True)
            else:
                deleted, is_all = self._suspect.deleted_files(
                    None if self._is_stacked else set(self._systems)
                )
                # Under gVisor this is the slow part. With no rest for it, the code would never run.
                self._walk_took += time.monotonic() - self._walked
                self._walked = time.monotonic()
                self._judge(named, deleted, is_all and freezer.is_frozen())
        finally:
            if is_ours:
                freezer.set(frozen=False)

    def _writes_on(self) -> bool:
        """Since the count began. One call can write 2 GiB, and only a kill cuts it short."""
        lost, ticks = self._before
        if self._lost - lost < _SLACK // 2:
            return False
        if ticks is None:
            self._before = (lost, ticks := self._suspect.ticks())
        # One that is frozen, or only waits for the disk while others write, uses no processor.
        return self._is_far_over() and self._suspect.ticks() > ticks + 1

    def _is_far_over(self) -> bool:
        past = max(self._used + self._lost - max(self._cap, self._used), -self._headroom)
        return past > _LAST_STRAW

    def _walk(self, unless: Callable[[], bool] = bool) -> int | None:
        began, total = time.monotonic(), 0
        try:
            for folder in self._folders:
                for number, size in enumerate(sizes.walk(folder), 1):
                    total += size
                    if number % 256 == 0:
                        self._look()
                        if self._has_ended():
                            return 0  # Its files are being removed.
                        if unless():
                            return None
            return total
        finally:
            self._walked = time.monotonic()
            self._walk_took = self._walked - began

    def _has_ended(self) -> bool:
        ended = select.poll()
        ended.register(self._first, select.POLLIN)
        return bool(ended.poll(0))

    def _judge(
        self,
        named: int,
        deleted: int,
        is_all: bool,
        *,
        at_start: bool = False,
        writing: bool = False,
    ) -> None:
        self._look()
        used = self._shown = named + deleted
        if not is_all:  # What cannot be counted is charged with all that was lost.
            used = max(used, self._used + self._lost)
        self._used, self._moved, self._lost = used, 0, 0
        limit = "disk" if used > self._cap else "host_disk" if self._is_low else None
        was_past = self._floor is not None
        if not was_past:
            self._mark = used if at_start else min(used, self._cap)
        if limit is None:
            self._floor = None
        elif self._floor is None and (at_start or (limit == "host_disk" and not writing)):
            self._floor = used  # It may be another that filled the host's disk.
        elif self._floor is None or used > self._floor + _GRACE:
            # Each new command gets a little further, so there must be an end to them.
            self._stop(limit, for_good=was_past and used > self._mark + _LAST_STRAW)
            if self._sees_code:  # What they held with no name goes with them.
                self._used = (self._walk() or 0) if writing else named
            self._floor = self._used
        else:
            self._floor = min(self._floor, used)

    def _stop(self, limit: str, *, for_good: bool) -> None:
        """The guest outlives the first stop `for_good`, so that its work can be brought out."""
        spare_first = self._ended is None
        self._hits[limit] += 1
        self._ended = self._ended or (limit if for_good else None)
        self._tell(0)  # First, so that the owner knows why by the time it sees the deaths.
        if self._sees_code or not spare_first:
            self._suspect.kill(spare_first=spare_first)
            # Again, for a command that began after that news and was still caught.
            self._hits[limit] += 1
            self._tell(0)
