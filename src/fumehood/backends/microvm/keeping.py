"""Folders that are made once and whole, by whichever process gets there first."""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fumehood import home, locks
from fumehood.backends import owner

_DRAFT = "draft-"


def cached(kind: str) -> Path:
    return _made(home.cache_folder() / "microvm-v1" / kind)


def kept(kind: str) -> Path:
    return _made(home.state_folder() / "microvm-v1" / kind)


def name_for(*recipe: object) -> str:
    return hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()[:32]


@contextmanager
def draft(parent: Path) -> Iterator[Path]:
    """A folder that is removed afterwards, unless it has been renamed."""
    folder = parent / f"{_DRAFT}{owner.owner_id()}-{os.urandom(6).hex()}"
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


async def once(target: Path, make: Callable[[Path], Awaitable[object]]) -> Path:
    """`target`, which `make` fills if it is missing."""
    while not target.exists():
        lock_path = target.with_suffix(".lock")
        async with locks.holding(lock_path) as lock:
            # Whoever held the lock has removed its file, and someone else may have made another.
            if os.fstat(lock).st_nlink:
                try:
                    if not target.exists():
                        with draft(target.parent) as folder:
                            await make(folder)
                            folder.rename(target)
                finally:
                    lock_path.unlink()
    return target


def remove(target: Path) -> None:
    """All at once, as others see it."""
    with draft(target.parent) as folder, suppress(FileNotFoundError):
        target.rename(folder / "old")


def sweep(parent: Path, *, seconds: float | None = None, most: int | None = None) -> list[str]:
    """Remove dead owners' drafts, folders older than `seconds`, and all but the newest `most`."""
    ages, unwanted = {}, []
    for path in parent.iterdir():
        if path.name.startswith(_DRAFT):
            unwanted += [path] * owner.is_dead(path.name.split("-")[1])
        elif not path.suffix:
            with suppress(FileNotFoundError):
                ages[path] = time.time() - path.stat().st_mtime
    for rank, path in enumerate(sorted(ages, key=ages.__getitem__)):
        if (seconds and ages[path] > seconds) or (most and rank >= most):
            unwanted.append(path)
    for path in unwanted:
        remove(path)
    return [f"folder {path}" for path in unwanted]


def _made(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return folder
