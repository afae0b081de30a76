"""File locks. They hold against other tasks, threads and processes, and end with their process.

`fcntl` is imported late, since Windows has none.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

_POLL_SECONDS = 0.02


def lock(descriptor: int, *, shared: bool = False, wait: bool = False) -> bool:
    """Whether it was taken."""
    import fcntl

    how = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    try:
        fcntl.flock(descriptor, how if wait else how | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def lock_current(descriptor: int, path: Path, *, shared: bool = False, wait: bool = False) -> bool:
    """For a file that its holder may remove: False too if `path` no longer names it."""
    with suppress(FileNotFoundError):
        taken = lock(descriptor, shared=shared, wait=wait)
        return taken and os.path.samestat(os.fstat(descriptor), path.stat())
    return False


def unlock(descriptor: int) -> None:
    import fcntl

    fcntl.flock(descriptor, fcntl.LOCK_UN)


@contextmanager
def opened(path: Path, flags: int = os.O_RDWR | os.O_CREAT) -> Iterator[int]:
    """A descriptor to lock, which is unlocked and closed afterwards."""
    descriptor = os.open(path, flags, 0o600)
    try:
        yield descriptor
    finally:
        with suppress(OSError):
            unlock(descriptor)  # Closing is not enough if we have forked.
        os.close(descriptor)


@contextmanager
def holding_folder(folder: Path) -> Iterator[None]:
    """It blocks until the folder is ours alone."""
    with opened(folder, os.O_RDONLY) as descriptor:
        lock(descriptor, wait=True)
        yield


async def acquire(descriptor: int, *, shared: bool = False) -> None:
    """It polls, because a thread that waited in `flock` could not be cancelled."""
    while not lock(descriptor, shared=shared):
        await asyncio.sleep(_POLL_SECONDS)


@asynccontextmanager
async def holding(path: Path, *, shared: bool = False) -> AsyncIterator[int]:
    """The file is made if need be, and stays."""
    with opened(path) as descriptor:
        await acquire(descriptor, shared=shared)
        yield descriptor
