"""The cache on the host's disk. Each thing is made in `drafts`, and renamed once it is whole.

    images-v1/layers/DIFF_ID/   a layer's index, and its files under numbers
    images-v1/images/ID/        the configuration, the root, and what back ends derive
    images-v1/names/KEY         a `Record`: what a name stands for, for one owner
    images-v1/pins/KEY          a `Record` that something stored depends on
    images-v1/partial/KEY       a download that can carry on
    images-v1/locks/, drafts/

Whoever adds holds `lock` shared, and whoever removes holds it alone.
"""

import hashlib
import json
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from fumehood import durable, home, locks
from fumehood.errors import BackendUnavailable

_FORMAT = "images-v1"
_PARTS = ("layers", "images", "names", "pins", "partial", "locks", "drafts")


class Record(NamedTuple):
    """Which image a name stands for, and where that came from."""

    name: str
    id: str
    source: str
    """"registry", "archive" or "engine"."""
    architecture: str
    owner: str = ""
    digests: tuple[str, ...] = ()
    """Those of the index and the manifest, or the archive's own."""
    stamp: str = ""
    """What changes when the archive's file does, or the engine's image."""
    added: float = 0.0

    @property
    def path(self) -> Path:
        return name_path(self.name, self.architecture, self.owner)


def folder() -> Path:
    return home.cache_folder() / _FORMAT


def key(*parts: str) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def name_path(name: str, architecture: str, owner: str) -> Path:
    return folder().joinpath("names", key(name, architecture, owner))


def pin_path(name: str) -> Path:
    return folder().joinpath("pins", key(name))


def parsed(data: bytes) -> Any:
    """One of the cache's own JSON files, which a power cut may have left empty."""
    try:
        return json.loads(data)
    except ValueError:
        raise BackendUnavailable(
            "the image cache is damaged; empty it with `fumehood image prune --all`, "
            f"or delete {folder()}"
        ) from None


def read_record(path: Path) -> Record | None:
    try:
        record = Record(**json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return None
    return record._replace(digests=tuple(record.digests))


def write_record(path: Path, record: Record) -> None:
    try:
        durable.replace(path, json.dumps(record._asdict()).encode(), flush=False)
    except OSError as error:
        raise _unwritable(error) from error


def records(part: str) -> dict[Path, Record]:
    paths = (folder() / part).glob("[!.]*")
    return {path: record for path in paths if (record := read_record(path))}


def locked(*name: str, shared: bool = False) -> AbstractAsyncContextManager[int]:
    """With no name, the lock of the whole cache."""
    return locks.holding(folder() / (f"locks/{key(*name)}" if name else "lock"), shared=shared)


def check_system() -> None:
    if os.name != "posix":
        raise BackendUnavailable("the image cache needs Linux or macOS; use `docker load` here")


@asynccontextmanager
async def changing(*, alone: bool = False) -> AsyncIterator[None]:
    check_system()
    try:
        for part in _PARTS:
            (folder() / part).mkdir(parents=True, exist_ok=True)
        async with locked(shared=not alone):
            yield
    except OSError as error:
        raise _unwritable(error) from error


def _unwritable(error: OSError) -> BackendUnavailable:
    return BackendUnavailable(
        f"cannot write the image cache in {folder()}: {error.strerror or error}; "
        "make room with `fumehood image prune`, or set FUMEHOOD_HOME"
    )


@contextmanager
def draft() -> Iterator[Path]:
    """An empty folder, which is removed unless it has been renamed."""
    import shutil

    path = folder() / "drafts" / os.urandom(12).hex()
    path.mkdir()
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


def publish(made: Path, place: Path) -> None:
    """Whoever was first made the same thing, so theirs stays."""
    try:
        made.rename(place)
    except OSError:
        if not place.exists():
            raise
