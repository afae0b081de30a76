"""For work that a cancellation must not leave half done, and work that goes on by itself."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


class Tasks(set[asyncio.Task[Any]]):
    """Those that are under way. The loop itself holds only weak references to them."""

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self.add(task := asyncio.create_task(work))
        task.add_done_callback(self.discard)
        return task

    def start_for_caller(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Its failure is for a caller, who may have left, so asyncio does not complain of it."""
        task = self.start(work)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        return task


async def uninterrupted(work: Awaitable[T], hurry: Callable[[], object] | None = None) -> T:
    """Let `work` finish, and only then pass on a cancellation, of which `hurry` is told."""
    task = asyncio.ensure_future(work)
    cancellation = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancellation = error
            if hurry:
                hurry()
    if cancellation is None:
        return task.result()
    raise cancellation from (None if task.cancelled() else task.exception())


async def in_thread(work: Callable[[], T], hurry: Callable[[], object] | None = None) -> T:
    """A thread cannot be cancelled, and must not outlive the locks and folders that it uses."""
    return await uninterrupted(asyncio.get_running_loop().run_in_executor(None, work), hurry)


async def hang_up(close: Callable[[], Awaitable[object]]) -> None:
    """Close a WebSocket at once: cancelling its handshake drops the connection."""
    for _ in range(2):  # The first may be spent on waking its reader.
        with suppress(TimeoutError):
            async with asyncio.timeout(0):
                await close()


def discard(future: asyncio.Future[Any]) -> None:
    """Give it up, along with any error that it has."""
    if not future.cancel() and not future.cancelled():
        future.exception()
