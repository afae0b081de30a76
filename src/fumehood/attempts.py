"""The log of what one sandbox tried to reach. It is bounded, and does no I/O."""

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from fumehood.result import Attempt

KEPT = 10_000


@dataclass
class Entry:
    """A lookup, a connection, or a request on one. All of its text is printable ASCII."""

    host: str
    port: int
    """0 for a lookup, which shows no port."""
    allowed: bool
    reason: str
    method: str | None = None
    path: str | None = None
    """Without the query."""
    rule: str | None = None
    """What to add to `allow` to permit it, where that would."""
    stand_in: bool = False
    """Marks an allowed lookup, which is reported only if no connection to its host is seen."""
    asking: bool = False
    """Marks a question, which is not in the log."""


class AttemptLog:
    """The latest `KEPT` entries, and whoever watches for new ones."""

    def __init__(self) -> None:
        self.watchers: list[Callable[[Entry], object]] = []
        """Each is given every entry once it is decided, and must neither block nor raise."""
        self._entries: deque[Entry] = deque(maxlen=KEPT)
        self._count = 0

    def add(self, entry: Entry, *, decided: bool = True) -> None:
        """An entry that is not `decided` may be amended, and is passed to `announce` later."""
        self._entries.append(entry)
        self._count += 1
        if decided:
            self.announce(entry)

    def announce(self, entry: Entry) -> None:
        for watcher in self.watchers:
            watcher(entry)

    def mark(self) -> int:
        return self._count

    def entries(self, mark: int = 0) -> list[Entry]:
        """What was tried since `mark`. Resolvers repeat themselves, so a lookup shows once."""
        recent = list(itertools.islice(reversed(self._entries), self._count - mark))
        connected = {entry.host for entry in recent if entry.port}
        found, lookups = [], set()
        for entry in reversed(recent):
            if not entry.port:
                lookup = (entry.host, entry.reason)
                if lookup in lookups or (entry.stand_in and entry.host in connected):
                    continue
                lookups.add(lookup)
            found.append(entry)
        return found

    def since(self, mark: int) -> list[Attempt]:
        if mark == self._count:
            return []
        return [
            Attempt(entry.host, entry.port, entry.allowed, entry.reason)
            for entry in self.entries(mark)
        ]
