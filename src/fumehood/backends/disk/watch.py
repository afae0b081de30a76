"""The owner's end of a guard's socket, and what `protections` says of a disk with no hard cap."""

import asyncio
import marshal
import socket
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, suppress

from fumehood.backends.base import Ending
from fumehood.backends.seccomp.allowlist import PAST_THE_DISK_GUARD
from fumehood.protections import Protection

_ENDINGS = {
    "disk": Ending("it went on writing past `disk`", "disk"),
    "host_disk": Ending("it went on writing though the host's disk is nearly full", "host_disk"),
}


def protection(syscalls: Collection[str]) -> Protection:
    by = "watched from the host, which stops a writer within 256 MiB of it"
    if opened := ", ".join(name for name in PAST_THE_DISK_GUARD if name in syscalls):
        by = f"watched from the host, but {opened} can take space too fast, or unseen"
        return Protection(False, by, f"take {opened} out of `syscalls`")
    return Protection(True, by)


class Watch:
    """Once the guard has gone, every call returns at once."""

    def __init__(self, guard: socket.socket, *, sees_code: bool = True) -> None:
        self.sees_code = sees_code
        """If not, the guard can only end the whole sandbox, and `on_hit` must stop the code."""
        self.on_hit: Callable[[str], None] = lambda limit: None
        self.on_end: Callable[[Ending], None] = lambda ending: None
        self.ending: Ending | None = None
        self.hits: dict[str, int] = {}
        self.host_is_fuller = False
        """Whether the host's reserve, and not `disk`, is what bounds the room."""
        self._guard = guard
        self._loop = asyncio.get_running_loop()
        self._turn = asyncio.Lock()
        self._news = asyncio.Event()
        self._asked = self._answered = self._used = self._room = 0
        self._is_open = True
        guard.setblocking(False)
        self._loop.add_reader(guard, self._hear)

    async def settle(self, wanted: int = 0) -> int:
        """Have the limit applied to all that is written by now. Returns the room that is left.

        That is exact if it is less than `wanted`, and otherwise may be too low.
        """
        await self._ask("settle", wanted)
        return self._room

    async def used(self) -> int:
        await self._ask("measure")
        return self._used

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        """Keep the guard's hands off the freezer, or its thaw could undo a pause."""
        try:
            await self._ask("hold")
            yield
        finally:
            self._send("go")

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._loop.remove_reader(self._guard)
            self._guard.close()
            self._news.set()
            self.on_hit, self.on_end = lambda limit: None, lambda ending: None

    async def _ask(self, order: str, wanted: int = 0) -> None:
        async with self._turn:
            serial = self._send(order, wanted)
            while self._is_open and self._answered < serial:
                self._news.clear()
                await self._news.wait()

    def _send(self, order: str, wanted: int = 0) -> int:
        self._asked += 1
        with suppress(OSError):  # It has gone, which `_hear` finds.
            self._guard.send(marshal.dumps((self._asked, order, wanted)), socket.MSG_NOSIGNAL)
        return self._asked

    def _hear(self) -> None:
        try:
            news = marshal.loads(self._guard.recv(256))
        except (BlockingIOError, ConnectionResetError):  # Its last word follows a reset.
            return
        except EOFError:
            self._end(Ending("the guard of its `disk` was lost"))
            self.close()
            return
        serial, hits, self._used, self._room, self.host_is_fuller, ended = news
        before, self.hits = self.hits, hits
        self._answered = max(self._answered, serial)
        self._news.set()
        for limit in () if self.sees_code else hits:
            if hits[limit] > before.get(limit, 0):
                self.on_hit(limit)
        if ended and not self.ending:
            self._end(_ENDINGS[ended])
        if serial < 0:  # Its last word.
            self.close()

    def _end(self, ending: Ending) -> None:
        self.ending = ending
        self.on_end(ending)
