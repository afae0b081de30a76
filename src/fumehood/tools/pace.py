"""Lets one coroutine serve both kinds of sandbox, through their public calls alone.

With an `AsyncSandbox` it runs on the loop. With a `Sandbox` each call blocks and nothing ever
suspends, so `finish` runs it to its end in the caller's thread, where Ctrl-C works as usual.
"""

import asyncio
import inspect
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any, TypeVar

from fumehood.tasks import Tasks

_T = TypeVar("_T")
_POLL_SECONDS = 0.02

_tasks = Tasks()


async def settled(value: Awaitable[_T] | _T) -> _T:
    return await value if inspect.isawaitable(value) else value


async def each(items: AsyncIterator[_T] | Iterator[_T]) -> AsyncIterator[_T]:
    if isinstance(items, AsyncIterator):
        async for item in items:
            yield item
    else:
        for item in items:
            yield item


def finish(coroutine: Coroutine[Any, Any, _T]) -> _T:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: _T = stop.value
        return result
    coroutine.close()
    raise RuntimeError("a tool waited for the loop while it served a blocking sandbox")


def _finish_quietly(work: Coroutine[Any, Any, None]) -> None:
    with suppress(asyncio.CancelledError):  # As the program exits, with the sandbox still open.
        finish(work)


class Pace:
    """Waiting, working in the background and taking turns: with threads, or on the loop."""

    def __init__(self, *, blocking: bool) -> None:
        self._blocking = blocking
        self._turn = threading.Lock()

    async def sleep(self, seconds: float) -> None:
        if self._blocking:
            time.sleep(seconds)
        else:
            await asyncio.sleep(seconds)

    async def until(self, check: Callable[[], object], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not check() and time.monotonic() < deadline:
            await self.sleep(_POLL_SECONDS)

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        if self._blocking:
            threading.Thread(
                target=_finish_quietly, args=(work,), name="fumehood-tool", daemon=True
            ).start()
        else:
            _tasks.start(work)

    async def turn(self) -> AbstractContextManager[object]:
        """For `with await pace.turn()`, which one call at a time may be in."""
        while not self._turn.acquire(blocking=False):
            await self.sleep(_POLL_SECONDS / 10)
        held = ExitStack()
        held.callback(self._turn.release)
        return held
