"""File locks for asyncio. They hold against other tasks, threads and processes.

The kernel frees a dead daemon's lock. `fcntl` is imported late, since Windows has none.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

_POLL_SECONDS = 0.02


async def acquire(descriptor: int, *, shared: bool = False) -> None:
    """It polls, because a thread that waited in `flock` could not be cancelled."""
    import fcntl

    how = (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB
    while True:
        try:
            return fcntl.flock(descriptor, how)
        except BlockingIOError:
            await asyncio.sleep(_POLL_SECONDS)


@asynccontextmanager
async def holding(path: Path, *, shared: bool = False) -> AsyncIterator[None]:
    """The file is made if need be, and stays."""
    import fcntl

    with path.open("w") as file:
        await acquire(file.fileno(), shared=shared)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # Closing is not enough if we have forked.
