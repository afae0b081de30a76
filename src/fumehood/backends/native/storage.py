"""The files that outlive a native sandbox, and the lock that gives them to one at a time.

native-storage-v1/NAME/
  lock      held by the monitor until the sandbox's last process has gone; names its first one
  files/    `workspace` and `home`, which belong to the sandbox's user on the host
  root/     what it has written to its root: see `stack`
"""

import asyncio
import contextlib
import os
import re
import time
from pathlib import Path

from fumehood import home, locks
from fumehood.backends.native import garbage, identity
from fumehood.errors import BackendUnavailable, ConfigError

_FOLDER = "native-storage-v1"
_WAIT_SECONDS = 30


def folder_of(name: str) -> Path:
    if not re.fullmatch("[0-9a-f]{1,128}", name):
        raise ConfigError(f"storage: {name[:40]!r} is not lower-case hex")
    return home.state_folder() / _FOLDER / name


def check_is_there(folder: Path) -> None:
    """Files that have been lost must not pass for an empty workspace."""
    if not os.path.exists(folder / "files"):
        raise BackendUnavailable(
            f"the folder {str(folder / 'files')!r}, which has this sandbox's files, is gone; "
            "put it back, restore a snapshot, or destroy the sandbox"
        )


async def claim(folder: Path) -> int:
    """Make the storage if it is missing, and return its lock once no sandbox uses it."""
    began, swept = time.monotonic(), False
    try:
        while (lock := _try_lock(folder)) is None:
            waited = time.monotonic() - began
            if waited > _WAIT_SECONDS:
                raise BackendUnavailable(
                    f"another sandbox still uses the files in {str(folder)!r}; stop it first"
                )
            if waited > 0.5 and not swept:  # It may be frozen, with no monitor left to thaw it.
                swept = True
                await asyncio.to_thread(garbage.remove_cgroups)
            await asyncio.sleep(min(0.002 + waited / 4, 0.1))
    except OSError as error:
        raise _unusable(folder, error) from None
    return lock


async def remove(folder: Path) -> None:
    if folder.exists():
        await asyncio.to_thread(_remove, folder, await claim(folder))


def _remove(folder: Path, lock: int) -> None:
    try:
        # Aside first, so that a removal which is cut short never passes for the sandbox's files.
        with contextlib.suppress(FileNotFoundError):
            (folder / "files").rename(folder / f"removed-{os.urandom(4).hex()}")
        for removed in filter(Path.is_dir, list(folder.iterdir())):
            garbage.remove_folder(removed)
        (folder / "lock").unlink()
        with contextlib.suppress(OSError):  # Someone who waited for the lock has begun anew.
            folder.rmdir()
    except OSError as error:
        raise _unusable(folder, error) from None
    finally:
        os.close(lock)


def _try_lock(folder: Path) -> int | None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with contextlib.ExitStack() as undo, contextlib.suppress(FileNotFoundError):
        lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        undo.callback(os.close, lock)
        is_current = locks.lock_current(lock, folder / "lock")
        # A monitor that is killed lets go of the lock before its sandboxes have ended.
        if is_current and not identity.is_running(os.pread(lock, 200, 0)):
            undo.pop_all()
            return lock
    return None


def _unusable(folder: Path, error: OSError) -> BackendUnavailable:
    return BackendUnavailable(
        f"cannot use the stored files in {str(folder)!r}: {error.strerror};"
        " check that disk's room and rights"
    )
