"""Lists and removes what is in the cache."""

import os
import re
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from fumehood import locks
from fumehood.errors import ConfigError
from fumehood.images import cache
from fumehood.images.cache import FACTS, held
from fumehood.images.sources import canonical
from fumehood.options import images as names
from fumehood.options import values


class Removed(NamedTuple):
    """What a removal took from the cache."""

    names: list[str]
    images: list[str]
    freed: int
    """Bytes."""


def listing() -> list[tuple[cache.Record, int]]:
    """Each name, with the size of its image."""
    records = sorted(cache.records("names").values())
    return [(record, image.size) for record in records if (image := held(record))]


async def remove(wanted: Collection[str]) -> Removed:
    """Names, or images by id. If one is unknown or in use, nothing is removed."""
    async with cache.changing(alone=True):
        records = cache.records("names")
        chosen = {path: records[path] for text in wanted for path in _find(text, records)}
        others = {record.id for path, record in records.items() if path not in chosen}
        doomed = {record.id: record.name for record in chosen.values() if record.id not in others}
        for id, name in doomed.items():
            if not _is_free(id):
                raise ConfigError(f"a sandbox uses the image {name}; destroy that first")
        return _sweep(doomed, chosen)


async def prune(*, everything: bool) -> Removed:
    """Images that nothing uses and that have no name, or with `everything`, whatever their names.
    The name of an archive that has gone does not count."""
    async with cache.changing(alone=True):
        records = cache.records("names").values()
        named = {
            record.id
            for record in records
            if not everything and (not names.is_archive(record.name) or os.path.exists(record.name))
        }
        return _sweep(set(os.listdir(cache.folder() / "images")) - named, (), unfinished=True)


def _find(text: str, records: dict[Path, cache.Record]) -> list[Path]:
    digits = text.removeprefix("sha256:")
    found = []
    if re.fullmatch("[0-9a-f]{6,64}", digits):
        found = [path for path, record in records.items() if record.id.startswith(digits)]
        if len({records[path].id for path in found}) > 1:
            raise ConfigError(
                f"several images have an id that starts with {digits}; give more of it"
            )
    if not found:
        with values.called("the image"):
            name = canonical(names.image(text))
        found = [path for path, record in records.items() if record.name == name]
    if not found:
        raise ConfigError(f"the cache has no image {text}; see `fumehood image ls`")
    return found


def _pinned() -> set[str]:
    return {record.id for record in cache.records("pins").values()}


def _is_free(id: str, *, discard: bool = False) -> bool:
    """Whether nothing holds or pins the image. It is discarded before anything can start to."""
    place = cache.folder() / "images" / id
    try:
        with (place / FACTS).open() as facts:
            if not locks.lock(facts.fileno()) or id in _pinned():
                return False
            if discard:
                _discard(place)
    except FileNotFoundError:
        if discard and place.exists():
            _discard(place)
    return True


def _sweep(ids: Collection[str], paths: Collection[Path], *, unfinished: bool = False) -> Removed:
    top = cache.folder()
    gone = [id for id in sorted(ids) if _is_free(id, discard=True)]
    left = set(os.listdir(top / "images"))
    forgotten = []
    for path, record in cache.records("names").items():
        if path in paths or record.id not in left:
            path.unlink()
            forgotten.append(record.name)
    facts = (cache.parsed((top / "images" / id / FACTS).read_bytes()) for id in left)
    needed = {layer.removeprefix("sha256:") for image in facts for layer in image["layers"]}
    for layer in set(os.listdir(top / "layers")) - needed:
        _discard(top / "layers" / layer)
    for part in ("locks", "partial") if unfinished else ():
        for path in (top / part).iterdir():
            _discard(path)
    freed = _freed_by(top / "drafts")
    shutil.rmtree(top / "drafts")
    (top / "drafts").mkdir(exist_ok=True)  # For whoever is waiting for the lock.
    return Removed(sorted(forgotten), gone, freed)


def _discard(path: Path) -> None:
    """At once, so that a removal that is interrupted leaves no half of anything."""
    path.rename(cache.folder() / "drafts" / os.urandom(12).hex())


def _freed_by(top: Path) -> int:
    """The size of the files that have no link elsewhere."""
    links: dict[int, int] = {}
    freed = 0
    for _, _, files, folder in os.fwalk(top):
        for name in files:
            found = os.stat(name, dir_fd=folder, follow_symlinks=False)
            links[found.st_ino] = links.get(found.st_ino, 0) + 1
            freed += found.st_blocks * 512 if links[found.st_ino] == found.st_nlink else 0
    return freed
