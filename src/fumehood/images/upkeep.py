"""Lists and removes images by their names, and with them all else that the store can spare."""

import os
import re
from collections.abc import Callable, Collection
from typing import NamedTuple

from fumehood.errors import ConfigError
from fumehood.images import cache
from fumehood.images.cache import Record
from fumehood.images.sources import canonical
from fumehood.options import images as names
from fumehood.options import values
from fumehood.storage import collection, layers
from fumehood.storage.collection import Stored
from fumehood.storage.kinds import BUILD_STEPS, DOWNLOADS, IMAGE_LAYERS, IMAGES, UNTAGGED
from fumehood.storage.layers import Remover, remove_tree


class Removed(NamedTuple):
    """What a removal took from the cache."""

    names: list[str]
    images: list[str]
    freed: int
    """Bytes."""


def listing() -> list[tuple[Record, int]]:
    """Each name, with the size of its image. It counts as no use."""
    facts = ((it, layers.read_json(IMAGES.folder / it.id / cache.FACTS)) for it in cache.records())
    return sorted((record, found["size"]) for record, found in facts if found)


def find(text: str) -> cache.Image:
    """By its name or id."""
    if image := cache.held(_find(text, cache.records())[0]):
        return image
    raise ConfigError(f"the image {text} has left the cache; pull, load or build it again")


def remove(wanted: Collection[str], remover: Remover = remove_tree) -> Removed:
    """Names, or images by id. If one is unknown or in use, nothing is removed."""
    records = cache.records()
    chosen = {record for text in wanted for record in _find(text, records)}
    others = {record.id for record in records if record not in chosen}
    doomed = {record.id: record.name for record in chosen if record.id not in others}
    for id in collection.in_use(collection.listing()).intersection(doomed):
        raise ConfigError(
            f"a sandbox uses the image {doomed[id]}, or a snapshot does; remove that first"
        )
    return _collect(lambda it: it.id in doomed or it.kind is IMAGE_LAYERS, chosen, remover)


def prune(*, everything: bool, remover: Remover = remove_tree) -> Removed:
    """What nothing uses: with `everything` all of it, and otherwise the images that have no name.
    The name of an archive that has gone does not count."""
    named = {
        it.id
        for it in cache.records()
        if not it.name.startswith(f"{UNTAGGED}:")
        and (not names.is_archive(it.name) or os.path.exists(it.name))
    }

    def is_unwanted(it: Stored) -> bool:
        is_nameless = it.kind is IMAGES and it.id not in named
        return everything or is_nameless or it.kind in (IMAGE_LAYERS, DOWNLOADS, BUILD_STEPS)

    return _collect(is_unwanted, (), remover)


def _collect(
    unwanted: Callable[[Stored], bool], chosen: Collection[Record], remover: Remover
) -> Removed:
    with cache.changing():
        gone = collection.collect(unwanted, remover)
        with layers.gate(shut=True):
            lost = [
                it for it in cache.records() if it in chosen or not (IMAGES.folder / it.id).exists()
            ]
            for record in lost:
                record.path.unlink(missing_ok=True)
    images = sorted(it.id for it in gone if it.kind is IMAGES)
    return Removed(sorted(it.name for it in lost), images, sum(it.size for it in gone))


def _find(text: str, records: list[Record]) -> list[Record]:
    digits = text.removeprefix("sha256:")
    found = []
    if re.fullmatch("[0-9a-f]{6,64}", digits):
        found = [record for record in records if record.id.startswith(digits)]
        if len({record.id for record in found}) > 1:
            raise ConfigError(
                f"several images have an id that starts with {digits}; give more of it"
            )
    if not found:
        with values.called("the image"):
            name = canonical(names.image(text))
        found = [record for record in records if record.name == name]
    if not found:
        raise ConfigError(f"the cache has no image {text}; see `fumehood image ls`")
    return found
