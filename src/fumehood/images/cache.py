"""The cache on the host's disk. Each thing is made in `drafts`, and renamed once it is whole.

    images-v1/layers/DIFF_ID/   a layer's index, and its files under numbers
    images-v1/images/ID/        the configuration, the root, and what back ends derive
    images-v1/names/KEY         a `Record`: what a name stands for, for one owner
    images-v1/pins/KEY          a `Record` that something stored depends on
    images-v1/partial/KEY       a download that can carry on
    images-v1/locks/, drafts/

Whoever adds holds `lock` shared, and whoever removes holds it alone.
"""

from __future__ import annotations

import hashlib
import json
import os
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from fumehood import durable, home, locks
from fumehood.errors import BackendUnavailable

if TYPE_CHECKING:
    from fumehood.images.tars import Entry
    from fumehood.images.tree import Tree


_FORMAT = "images-v1"
_PARTS = ("layers", "images", "names", "pins", "partial", "locks", "drafts")

FACTS = "image.json"
_LONGEST_READ = 16 << 20
_MAX_LINK_HOPS = 40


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


class Image:
    """While this object lives and is not released, nothing removes the image."""

    def __init__(self, record: Record) -> None:
        """Raises `FileNotFoundError` if the image is gone, or going."""
        self.record = record
        self.name = record.name
        self.id = record.id
        self._folder = folder().joinpath("images", record.id)
        path = self._folder / FACTS
        descriptor = os.open(path, os.O_RDONLY)
        self.release = weakref.finalize(self, os.close, descriptor)
        if not locks.lock_current(descriptor, path, shared=True):
            raise FileNotFoundError(path)
        facts = parsed(os.read(descriptor, os.fstat(descriptor).st_size))
        self.env: dict[str, str] = facts["env"]
        self.workdir: str | None = facts["workdir"]
        self.user: str | None = facts["user"]
        self.size: int = facts["size"]
        self.entries: int = facts["entries"]
        self.layers: list[str] = facts["layers"]

    @property
    def root(self) -> Path:
        """Other images share its files, so it is only ever read. Its links may lead anywhere."""
        return self._folder / "root"

    def read(self, path: str) -> bytes | None:
        """A file's content, following links as they would be followed inside the image."""
        here: list[str] = []
        rest, hops = path.split("/"), 0
        try:
            while rest and hops <= _MAX_LINK_HOPS:
                if (part := rest.pop(0)) == "..":
                    del here[-1:]
                elif part in ("", "."):
                    continue
                elif (step := self.root.joinpath(*here, part)).is_symlink():
                    target, hops = os.readlink(step), hops + 1
                    here = [] if target.startswith("/") else here
                    rest[:0] = target.split("/")
                else:
                    here.append(part)
            found = self.root.joinpath(*here)
            return None if rest or found.stat().st_size > _LONGEST_READ else found.read_bytes()
        except OSError:
            return None

    def walk(self) -> Iterator[tuple[str, Entry]]:
        """Every path, parents first, with its true owner and mode. Hard links share an entry."""
        return self._tree().walk()

    def write_tar(self, file: IO[bytes]) -> None:
        """All that `walk` gives, as one archive."""
        self._tree().write_tar(file)

    async def derive(self, name: str, make: Callable[[Path], Awaitable[object]]) -> Path:
        """A file or folder that `make` creates once, and that is removed with the image."""
        place = self._folder / "derived" / name
        if not place.exists():
            async with changing(), locked("derived", self.id, name):
                if not place.exists():
                    with draft() as folder:
                        await make(folder / name)
                        (folder / name).rename(place)
        return place

    def pin(self, name: str) -> None:
        """Keep the image, whatever becomes of this process, until `unpin(name)`."""
        write_record(pin_path(name), self.record)

    def _tree(self) -> Tree:
        from fumehood.images.tree import flatten

        return flatten(self.layers)


def held(record: Record | None) -> Image | None:
    try:
        return Image(record) if record else None
    except FileNotFoundError:
        return None


def pinned(name: str) -> Image | None:
    return held(read_record(pin_path(name)))


def unpin(name: str) -> None:
    pin_path(name).unlink(missing_ok=True)
