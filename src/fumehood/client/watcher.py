"""The changes under a path, as they happen."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Self

from fumehood.client.background import blocking, call
from fumehood.client.file_records import FileEvent
from fumehood.client.process import check_loop
from fumehood.supervisor.files import Row


class AsyncWatcher:
    """Made by `AsyncFiles.watch`. Iterate over it, and close it or use `async with`."""

    def __init__(self, sandbox: object, rows: AsyncGenerator[Row, None]) -> None:
        self._sandbox = sandbox  # A sandbox is closed once nothing refers to it.
        self._rows = rows
        self._loop = asyncio.get_running_loop()
        self._turn = asyncio.Lock()
        # It outlives a wait that times out: cancelling it would end `rows`.
        self._next: asyncio.Future[Row | None] | None = None

    async def get(self, timeout: float | None = None) -> FileEvent | None:
        """The next change. None after `timeout` seconds, or once closed or the folder is gone."""
        check_loop(self._loop)
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout), self._turn:
                following = self._next = self._next or asyncio.ensure_future(self._following())
                if not following.done():
                    await asyncio.wait([following])
                self._next = None
                row = None if following.cancelled() else following.result()
                return FileEvent(*row) if row else None
        return None

    async def close(self) -> None:
        """Stop watching. A second call is harmless."""
        if following := self._next:
            following.cancel()
            await asyncio.gather(following, return_exceptions=True)
        await self._rows.aclose()

    async def _following(self) -> Row | None:
        return await anext(self._rows, None)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> FileEvent:
        if event := await self.get():
            return event
        raise StopAsyncIteration

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


class Watcher:
    """Made by `Files.watch`. The blocking twin of `AsyncWatcher`."""

    def __init__(self, watcher: AsyncWatcher) -> None:
        self._async = watcher

    get = blocking(AsyncWatcher.get)
    close = blocking(AsyncWatcher.close)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> FileEvent:
        if event := call(self._async.get()):
            return event
        raise StopIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
