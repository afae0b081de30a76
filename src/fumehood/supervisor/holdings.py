"""On a server, what one key's commands cost here: memory for input and output, and time.

A client may keep thousands of commands, each with all that it was given and all that it said.
"""

import gc
import time
from collections import Counter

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
