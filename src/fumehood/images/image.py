"""An image in the cache, as a back end uses it."""

from __future__ import annotations

import os
import weakref
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING

from fumehood import locks
from fumehood.images import cache

if TYPE_CHECKING:
    from fumehood.images.tars import Entry
    from fumehood.images.tree import Tree

FACTS = "image.json"
_LONGEST_READ = 16 << 20
_MAX_LINK_HOPS = 40


class Image:
    """While this object lives and is not released, nothing removes the image."""

    def __init__(self, record: cache.Record) -> None:
        """Raises `FileNotFoundError` if the image is gone, or going."""
        self.record = record
        self.name = record.name
        self.id = record.id
        self._folder = cache.folder().joinpath("images", record.id)
        path = self._folder / FACTS
        descriptor = os.open(path, os.O_RDONLY)
        self.release = weakref.finalize(self, os.close, descriptor)
        if not locks.lock_current(descriptor, path, shared=True):
            raise FileNotFoundError(path)
        facts = cache.parsed(os.read(descriptor, os.fstat(descriptor).st_size))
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
            async with cache.changing(), cache.locked("derived", self.id, name):
                if not place.exists():
                    with cache.draft() as draft:
                        await make(draft / name)
                        (draft / name).rename(place)
        return place

    def pin(self, name: str) -> None:
        """Keep the image, whatever becomes of this process, until `unpin(name)`."""
        cache.write_record(cache.pin_path(name), self.record)

    def _tree(self) -> Tree:
        from fumehood.images.tree import flatten

        return flatten(self.layers)


def held(record: cache.Record | None) -> Image | None:
    try:
        return Image(record) if record else None
    except FileNotFoundError:
        return None


def pinned(name: str) -> Image | None:
    return held(cache.read_record(cache.pin_path(name)))


def unpin(name: str) -> None:
    cache.pin_path(name).unlink(missing_ok=True)
