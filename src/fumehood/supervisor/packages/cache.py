"""The environments on the host's disk. What is in one is hostile: it is only ever copied or bound.

    packages-v1/KEY/BUILD/python         what pip installed
    packages-v1/KEY/BUILD/node_modules   what npm installed
    packages-v1/KEY.draft/BUILD          the same, until it is whole
    packages-v1/KEY.lock                 held while either is made

BUILD is random, so that a copy on an engine is never taken for a later build's.
"""

import asyncio
import os
import shutil
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path

from fumehood import home, locks


class Entry:
    """One environment in the cache."""

    def __init__(self, key: str) -> None:
        self._folder = home.packages_folder() / key

    def build(self) -> Path | None:
        return next(self._folder.glob("*"), None)

    def locked(self) -> AbstractAsyncContextManager[int]:
        self._folder.parent.mkdir(exist_ok=True)
        return locks.holding(self._folder.with_suffix(".lock"))

    @asynccontextmanager
    async def drafting(self) -> AsyncIterator[Path]:
        """A path to fill, under the lock. It becomes the build if the block succeeds."""
        draft = self._folder.with_suffix(".draft")
        await asyncio.to_thread(shutil.rmtree, draft, ignore_errors=True)  # A dead builder's.
        draft.mkdir()
        try:
            yield draft / os.urandom(12).hex()
            draft.rename(self._folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
