"""Writes files and folders on the host so that each appears whole, or not at all."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def drafted(target: Path, draft: Path | None = None, *, flush: bool = True) -> Iterator[Path]:
    """A free path, at which to make a file or a folder. It becomes `target`, or is removed.

    With `flush` it also outlasts a power cut. Of a folder, that covers one level.
    """
    draft = draft or target.with_name(f".{os.urandom(8).hex()}.draft")
    try:
        yield draft
        if flush:
            sync(*(draft.iterdir() if draft.is_dir() else ()), draft)
        draft.replace(target)
        if flush:
            sync(target.parent)
    finally:
        if draft.is_dir():
            shutil.rmtree(draft, ignore_errors=True)
        else:
            draft.unlink(missing_ok=True)


def replace(target: Path, data: bytes, *, flush: bool = True) -> None:
    with drafted(target, flush=flush) as draft:
        create(draft, [data])


def create(path: Path, chunks: Iterable[bytes]) -> None:
    """A new file that only this user can read."""
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.writelines(chunks)


def sync(*paths: Path) -> None:
    for path in paths:
        # Windows cannot open a folder, and flushes only a file that is open for writing.
        if os.name == "posix" or not path.is_dir():
            descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
