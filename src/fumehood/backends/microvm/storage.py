"""What outlives a machine: the storage of a named sandbox, and captures of whole machines.

Each is a folder with the root, pinned, and the data disk. A capture also has memory and terms.
"""

import asyncio
import json
import re
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import IO, Any

from fumehood import home, locks
from fumehood.backends.base import CaptureUnfit
from fumehood.backends.microvm import disks
from fumehood.backends.microvm.roots import Root
from fumehood.errors import BackendUnavailable, ConfigError
from fumehood.storage.kinds import MICROVM_STORAGE
from fumehood.storage.layers import Kind
from fumehood.tasks import in_thread

DISK, STATE, SECRET = "disk", "state", "secret"
_TERMS = "terms.json"
_WAIT_SECONDS = 30
# The options behind those terms that have another name.
_CALLED = {"executable": "profile", "has_disk": "disk"}


def folder_of(kind: Kind, name: str) -> Path:
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,100}", name):
        raise ConfigError(f"{name[:40]!r} cannot name a {kind.name}; use lower-case hex")
    return kind.folder / name


async def create(place: Path, root: Root, room: int, capture: Path | None) -> None:
    def make(folder: Path) -> None:
        root.pin(folder)
        with (folder / DISK).open("xb") as disk:
            _fill(disk, room, capture)

    (await MICROVM_STORAGE.once(place.name, lambda it: in_thread(lambda: make(it)))).release()


def check_is_there(place: Path) -> None:
    """Files that have been lost must not pass for an empty workspace."""
    if not (place / DISK).exists():
        raise BackendUnavailable(
            f"the disk {str(place / DISK)!r}, which has this sandbox's files, is gone;"
            " put it back, restore a snapshot, or destroy the sandbox"
        )


@asynccontextmanager
async def claimed(place: Path) -> AsyncIterator[int]:
    """The disk, once its last machine has gone. The lock goes to QEMU with the descriptor."""
    with (place / DISK).open("r+b") as disk:
        try:
            await asyncio.wait_for(locks.acquire(disk.fileno()), _WAIT_SECONDS)
        except TimeoutError:
            raise BackendUnavailable(
                "another sandbox still uses this storage; stop that one first"
            ) from None
        yield disk.fileno()


async def remove(place: Path) -> None:
    try:
        async with claimed(place):
            await in_thread(lambda: MICROVM_STORAGE.remove(place.name))
    except FileNotFoundError:
        MICROVM_STORAGE.remove(place.name)


@asynccontextmanager
async def scratch(room: int, capture: Path | None) -> AsyncIterator[int]:
    """A data disk with no name, so that nothing is left however the owner ends."""
    with tempfile.TemporaryFile(dir=home.state_folder()) as disk:
        await in_thread(lambda: _fill(disk, room, capture))
        yield disk.fileno()


def keep_beside_memory(folder: Path, root: Root, terms: dict[str, Any], disk: int | None) -> None:
    root.pin(folder)
    (folder / _TERMS).write_text(json.dumps(terms))
    if disk is not None:
        with (folder / DISK).open("xb") as target:
            disks.copy(disk, target.fileno())


def check_capture(place: Path, terms: dict[str, Any]) -> None:
    """A running machine keeps the terms that it was started on."""
    try:
        theirs = json.loads((place / _TERMS).read_bytes())
    except FileNotFoundError:
        raise CaptureUnfit("its saved machine is missing") from None
    for name, value in theirs.items():
        if terms.get(name) != value:
            raise CaptureUnfit(f"its machine ran with another `{_CALLED.get(name, name)}`")


def _fill(disk: IO[bytes], room: int, capture: Path | None) -> None:
    if capture is None:
        disks.format_data_disk(disk.fileno(), room)
    else:
        with (capture / DISK).open("rb") as source:
            disks.copy(source.fileno(), disk.fileno())
