"""A pool's ready sandboxes: making them ahead, and replacing those that die."""

import asyncio
import copy
import logging
import time
from collections import deque

from fumehood.client import endpoints
from fumehood.client.handle import Handle
from fumehood.errors import BackendUnavailable, ConfigError, FumehoodError, SandboxGone
from fumehood.options import Options, parse_option

_FIRST_RETRY_SECONDS = 0.1
_SLOWEST_RETRY_SECONDS = 5.0
# Callers sit out a hiccup of the engine this long. After that they get its error, at once.
_PATIENCE_SECONDS = 3.0
_INSPECTION_SECONDS = 0.5

_log = logging.getLogger("fumehood")


class Supply:
    """Keeps a pool's sandboxes made ahead.

    Each of `size` tasks is one slot, and goes round: start a sandbox, wait until it has been used
    or has died, close it. So no more than `size` ever live, none is used twice, and callers wait
    for neither a start nor a close while another slot has one ready.
    """

    def __init__(self, size: int, options: Options) -> None:
        self._size = size
        self._options = options
        self._ready: deque[Handle] = deque()
        self._finished_with: dict[Handle, asyncio.Event] = {}
        self._ending_soon: set[Handle] = set()
        self._tasks: list[asyncio.Task[None]] = []
        # The rest hold a sandbox, and must be left to close it.
        self._cancellable: set[asyncio.Task[None] | None] = set()
        self._queue = asyncio.Lock()
        self._changed = asyncio.Event()
        self._failing_since: float | None = None
        self._outage: FumehoodError | None = None
        self.closed = False

    async def fill(self) -> None:
        """Start every slot. If the first sandbox cannot be made, raise why."""
        if self._options.audit:
            from fumehood.audit.recorder import Recorder

            Recorder(self._options).check()
        first = await Handle(self._options, ahead=True).start()
        if self.closed:
            await first.close()
        self.check_open()
        self._offer(first)
        self._tasks.append(asyncio.create_task(self._keep_slot(first)))
        for work in (self._inspect(), *(self._keep_slot() for _ in range(self._size - 1))):
            self._tasks.append(asyncio.create_task(work))
        async with self._queue:
            while len(self._ready) < self._size and self._failing_since is None:
                await self._wait_for_change()

    async def take(self, tenant: object, *, briefly: bool) -> Handle:
        """A fresh sandbox, in turn. `briefly` says that it comes back whatever other callers do."""
        name = None if tenant is None else parse_option("tenant", tenant)
        if name and self._options.backend in endpoints.ELSEWHERE:
            raise ConfigError(
                "a server's sandboxes are charged as they are made, so a job cannot have a"
                " `tenant`; give it to the pool"
            )
        async with self._queue:
            while True:
                self._drop_the_dead()
                if self._ready:
                    box = self._ready.popleft()
                    try:
                        if not box.proxy:  # Another process charged and recorded it as it began.
                            await box.started().hand_over(name)
                    except BaseException:
                        self._ready.appendleft(box)  # It is still fresh.
                        raise
                    if briefly:
                        self._ending_soon.add(box)
                    return box
                # An engine with room for only some of the slots still serves everyone.
                if self._outage and not self._ending_soon:
                    raise copy.copy(self._outage)
                await self._wait_for_change()

    def give_back(self, box: Handle) -> None:
        box.held().release()
        if finished := self._finished_with.get(box):
            finished.set()

    def check_open(self) -> None:
        if self.closed:
            raise SandboxGone("the pool is closed; make a new one")

    async def close(self) -> None:
        """End every sandbox, those in use too. If this is cancelled, they still end."""
        if not self.closed:
            self.closed = True
            self._outage = None
            self._ready.clear()
            self._changed.set()
            for finished in self._finished_with.values():
                finished.set()
            for task in self._tasks:
                if task in self._cancellable:
                    task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def _wait_for_change(self) -> None:
        self.check_open()
        self._changed.clear()
        await self._changed.wait()
        self.check_open()

    async def _keep_slot(self, box: Handle | None = None) -> None:
        while box := box or await self._refill():
            try:
                await self._finished_with[box].wait()
            finally:
                del self._finished_with[box]
                try:
                    await box.close()
                except Exception:
                    _log.exception("could not remove a pool's sandbox; run `fumehood gc`")
            if box in self._ending_soon:
                self._ending_soon.remove(box)
                # Its slot is free again, so the outage may be over.
                self._failing_since = self._outage = None
            box = None

    async def _refill(self) -> Handle | None:
        """Offer a new sandbox, however many tries it takes. None once the pool is closed."""
        pause = _FIRST_RETRY_SECONDS
        self._cancellable.add(asyncio.current_task())
        try:
            while not self.closed:
                try:
                    box = await Handle(self._options, ahead=True).start()
                except Exception as error:
                    self._note_failure(error)
                else:
                    self._offer(box)
                    return box
                if not self.closed:
                    await asyncio.sleep(pause)
                pause = min(pause * 2, _SLOWEST_RETRY_SECONDS)
            return None
        finally:
            self._cancellable.remove(asyncio.current_task())

    def _offer(self, box: Handle) -> None:
        self._finished_with[box] = asyncio.Event()
        self._failing_since = self._outage = None
        if self.closed:
            self.give_back(box)
        else:
            self._ready.append(box)
            self._changed.set()

    def _note_failure(self, error: Exception) -> None:
        now = time.monotonic()
        if self._failing_since is None:
            self._failing_since = now
        if now - self._failing_since >= _PATIENCE_SECONDS:
            self._outage = (
                error
                if isinstance(error, FumehoodError)
                else BackendUnavailable(f"cannot start a sandbox: {error!r}; see `fumehood doctor`")
            )
        self._changed.set()

    async def _inspect(self) -> None:
        self._cancellable.add(asyncio.current_task())
        while not self.closed:
            await asyncio.sleep(_INSPECTION_SECONDS)
            self._drop_the_dead()

    def _drop_the_dead(self) -> None:
        for box in [box for box in self._ready if not box.alive]:
            self._ready.remove(box)
            self.give_back(box)
