"""For work that a cancellation must not leave half done."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")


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
