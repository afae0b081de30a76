"""Lists the layers, and removes those that nothing needs. Everything here blocks.

A layer is in use while a process holds it, a pin names it, or one that is in use needs it. The
others stay, the latest used first, for their kind's time and up to one size for all.
"""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from fumehood import durable, locks
from fumehood.options import values
from fumehood.storage import kinds, layers
from fumehood.storage.layers import Kind, Remover, read_json


class Stored(NamedTuple):
    """One layer, as it was when it was listed."""

    kind: Kind
    path: Path
    label: str
    size: int
    used: float
    needs: tuple[str, ...]
    of: str | None
    """The image that it was made from, and is removed with."""

    @property
    def id(self) -> str:
        return self.path.name


def size_setting(variable: str, default: str) -> int:
    with values.called(variable):
        return values.size(0, 1 << 50)(os.environ.get(variable, "").strip() or default)


def listing() -> list[Stored]:
    found = []
    for kind in kinds.ALL:
        for path in kind.folder.glob("[!.]*"):
            if not _is_draft(path):
                with suppress(FileNotFoundError):
                    found.append(_describe(kind, path))
    return found


def in_use(found: list[Stored]) -> set[str]:
    """The ids of those that are held, pinned or needed."""
    ids = {it.id for it in found if it.kind.idle is None or _is_held(it.path)}
    # Version 1 pinned its images in the cache.
    for folder in (layers.pins_folder(), kinds.IMAGES.folder.with_name("pins")):
        ids.update(read_json(path).get("id", "") for path in folder.glob("[!.]*"))
    return ids.union(*(it.needs for it in found if it.id in ids))


def collect(
    unwanted: Callable[[Stored], bool] = lambda _: False,
    remove: Remover = layers.remove_tree,
) -> list[Stored]:
    """Remove what is not in use, if it is `unwanted`, too old, or past the size."""
    room = size_setting("FUMEHOOD_CACHE_SIZE", "20g")
    listing()  # Which measures what has no facts yet, while the gate is open.
    with layers.gate(shut=True):
        found = listing()
        doomed = _choose(found, unwanted, room)
        # Those that need others go first, so that a kill leaves none with a part missing.
        for it in sorted(doomed, key=lambda it: -len(it.needs)):
            with suppress(FileNotFoundError):
                layers.set_aside(it.path)
    for kind in kinds.ALL:
        for path in filter(_is_draft, kind.folder.glob("[!.]*")):
            with suppress(PermissionError):  # It is left for a stronger `remove`.
                layers.remove_unheld(path, remove)
    return doomed


def tidy(remove: Remover = layers.remove_tree) -> None:
    """Collect in passing. What fails now is done at a later call."""
    with suppress(OSError):
        collect(remove=remove)


def _choose(found: list[Stored], unwanted: Callable[[Stored], bool], room: int) -> list[Stored]:
    kept, sizes = in_use(found), {it.id: it.size for it in found}
    named = _irreplaceable()
    kept.update(*((it.id, *it.needs) for it in found if it.id in named and not unwanted(it)))
    now = time.time()
    # What is made of an image comes last, when the image's fate is known.
    for it in sorted(found, key=lambda it: (bool(it.of), -it.used)):
        is_fresh = bool(it.kind.idle) and now - it.used < (it.kind.idle or 0)
        if is_fresh and not unwanted(it) and (not it.of or it.of in kept):
            more = {it.id, *it.needs} - kept
            if (size := sum(sizes.get(id, 0) for id in more)) <= room:
                kept, room = kept | more, room - size
    return [it for it in found if it.id not in kept]


def _irreplaceable() -> set[str]:
    """The images that were loaded or built under a name, and so may exist nowhere else."""
    paths = kinds.IMAGES.folder.with_name("names").glob("[!.]*")
    records, passing = map(read_json, paths), ("/", f"{kinds.UNTAGGED}:")
    return {
        it["id"]
        for it in records
        if it and it["source"] != "registry" and not it["name"].startswith(passing)
    }


def _describe(kind: Kind, path: Path) -> Stored:
    info, facts = path.stat(), read_json(path / layers.FACTS)
    if not path.is_dir() or kind.idle is None:  # It may still grow.
        facts["size"] = sum(layers.own_entries(path).values())
    elif not facts:
        facts = _adopt(kind, path)
        os.utime(path, ns=(info.st_atime_ns, info.st_mtime_ns))
    label, needs = facts.get("label", ""), tuple(facts.get("needs", ()))
    return Stored(kind, path, label, facts["size"], info.st_mtime, needs, facts.get("of"))


def _adopt(kind: Kind, path: Path) -> dict[str, Any]:
    """Give facts to a layer of version 1, which has none."""
    needs = [it.removeprefix("sha256:") for it in read_json(path / "image.json").get("layers", ())]
    size = sum(layers.own_entries(path).values())
    if kind is kinds.IMAGE_LAYERS:  # Its files are linked from the images, which do not count them.
        size = sum(it.stat().st_blocks * 512 for it in path.iterdir())
    facts = {"size": size, "needs": needs}
    with suppress(OSError):  # On a full disk, it is measured again.
        durable.replace(path / layers.FACTS, json.dumps(facts).encode())
    return facts


def _is_draft(path: Path) -> bool:
    """Version 1 also left `KEY.draft` and `KEY.lock`."""
    return path.name.startswith("draft-") or bool(path.suffix)


def _is_held(path: Path) -> bool:
    with suppress(FileNotFoundError), locks.opened(path, os.O_RDONLY) as descriptor:
        return not locks.lock(descriptor)
    return False
