"""Lays layers over one another in memory, and writes the result as a folder.

Links are followed only in memory. On the disk, each path is created once, in a folder that was
itself just created, so nothing is ever written through a link.
"""

import asyncio
import errno
import json
import os
import shutil
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from fumehood.images import cache, layers
from fumehood.images.cache import FACTS
from fumehood.images.manifests import Config
from fumehood.images.tars import PIECE, Entry
from fumehood.images.work import BadImage, Work, shown
from fumehood.storage.kinds import IMAGE_LAYERS, IMAGES

WHITEOUT = ".wh."
OPAQUE = ".wh..wh..opq"
_MAX_LINK_HOPS = 40
# For the whole image: chains of long links could otherwise take hours to follow.
_MOST_LINK_STEPS = 20_000_000
DEEPEST = 200
_LONGEST_NAME = 255
_LONGEST_PATH = 4095

_LAYERS_AT_ONCE = 4


@dataclass(slots=True)
class _Folder:
    entry: Entry = field(default_factory=lambda: Entry("folder"))
    children: "dict[str, _Folder | Entry]" = field(default_factory=dict)


class Tree:
    """The files of an image, as its layers so far leave them."""

    def __init__(self, on_implied: Callable[[], None]) -> None:
        self._root = _Folder()
        self._on_implied = on_implied
        self._link_steps = 0

    def apply(self, layer: Iterable[tuple[str, Entry]]) -> None:
        # A whiteout hides only what lower layers have, wherever it stands in its own.
        additions = []
        for path, entry in layer:
            if f"/{WHITEOUT}" in f"/{path}":
                self._hide(path)
            else:
                additions.append((path, entry))
        for path, entry in additions:
            self._add(path, entry)

    def walk(self) -> Iterator[tuple[str, Entry]]:
        pending = [("", 1, self._root)]
        while pending:
            prefix, depth, folder = pending.pop()
            for name, child in folder.children.items():
                entry = child.entry if isinstance(child, _Folder) else child
                path = prefix + name
                if (
                    depth > DEEPEST
                    or len(_bytes(name)) > _LONGEST_NAME
                    or max(len(_bytes(path)), len(_bytes(entry.target))) > _LONGEST_PATH
                ):
                    raise BadImage(f"the path {shown(path, 60)!r} is too long or deep; shorten it")
                yield path, entry
                if isinstance(child, _Folder):
                    pending.append((f"{path}/", depth + 1, child))

    def get(self, path: str) -> Entry | None:
        """Follows no link."""
        found = self._find(path)
        return found.entry if isinstance(found, _Folder) else found

    def names(self, path: str) -> list[str]:
        found = self._find(path)
        return sorted(found.children) if isinstance(found, _Folder) else []

    def write_folder(self, place: Path) -> tuple[int, int]:
        """Returns the size and the number of entries. Devices and FIFOs are left out: on the host
        they would be a way out, or a way between sandboxes."""
        place.mkdir()
        place.chmod(0o755)
        root = os.open(place, os.O_RDONLY)
        folders, files, count = [], set(), 0
        try:
            for name, entry in self.walk():
                path, count = _bytes(name), count + 1
                if entry.kind == "folder":
                    os.mkdir(path, dir_fd=root)
                    folders.append((path, entry))
                elif entry.kind == "link":
                    os.symlink(_bytes(entry.target), path, dir_fd=root)
                elif entry.kind == "file":
                    _share(entry.data, path, root)
                    files.add(entry)
            for path, entry in folders:
                os.chmod(path, entry.mode & 0o1777 | 0o700, dir_fd=root)
                os.utime(path, (entry.mtime, entry.mtime), dir_fd=root)
        finally:
            os.close(root)
        return sum(entry.size for entry in files), count

    def _find(self, path: str) -> _Folder | Entry | None:
        found: _Folder | Entry | None = self._root
        for part in path.split("/") if path else ():
            found = found.children.get(part) if isinstance(found, _Folder) else None
        return found

    def _hide(self, path: str) -> None:
        """Follows no link: the layer may be about to put a folder in that link's place."""
        *parents, name = path.split("/")
        folder = self._root
        for part in parents:
            if not isinstance(child := folder.children.get(part), _Folder):
                return
            folder = child
        if name == OPAQUE:
            folder.children.clear()
        else:
            folder.children.pop(name.removeprefix(WHITEOUT), None)

    def _add(self, path: str, entry: Entry) -> None:
        if not path:
            return
        if entry.kind == "hard link":
            target = self._parent(entry.target).children.get(entry.target.rpartition("/")[2])
            if not isinstance(target, Entry):
                raise BadImage(
                    f"{shown(path)!r} is a hard link to {shown(entry.target)!r}, "
                    "which is no file in the image; do not trust it"
                )
            entry = target
        elif entry.kind == "link" and not entry.target:
            raise BadImage(f"the link {shown(path)!r} has no target; build the image again")
        children, name = self._parent(path).children, path.rpartition("/")[2]
        if entry.kind != "folder":
            children[name] = entry
        elif isinstance(existing := children.get(name), _Folder):
            existing.entry = entry
        else:
            children[name] = _Folder(entry)

    def _parent(self, path: str) -> _Folder:
        """Makes the folders that a layer only implies, but none that a link names."""
        trail = [self._root]
        rest = path.split("/")[-2::-1]
        own, hops = len(rest), 0
        while rest:
            part = rest.pop()
            is_own, own = len(rest) < own, min(own, len(rest))
            child = trail[-1].children.get(part)
            if isinstance(child, _Folder):
                trail.append(child)
            elif part == ".." and len(trail) > 1:
                trail.pop()
            elif part in ("", "."):
                continue
            elif child is None and is_own:
                self._on_implied()
                trail[-1].children[part] = made = _Folder()
                trail.append(made)
            elif child and child.kind == "link" and (hops := hops + 1) <= _MAX_LINK_HOPS:
                if child.target.startswith("/"):
                    del trail[1:]
                rest += reversed(child.target[:_LONGEST_PATH].split("/"))
                self._link_steps += len(rest)
                if self._link_steps > _MOST_LINK_STEPS:
                    raise BadImage("its paths lead through too many links; do not trust it")
            else:
                raise BadImage(
                    f"a layer reaches {shown(path)!r} through something that is no folder inside "
                    "its root; do not trust it"
                )
        return trail[-1]


def flatten(diff_ids: Iterable[str], on_implied: Callable[[], None] = lambda: None) -> Tree:
    tree = Tree(on_implied)
    for diff_id in diff_ids:
        tree.apply(layers.entries(diff_id))
    return tree


def _bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def _share(source: str, path: bytes, root: int) -> None:
    try:
        os.link(source, path, dst_dir_fd=root)
    except OSError as error:
        if error.errno not in (errno.EMLINK, errno.EPERM, errno.EOPNOTSUPP, errno.EXDEV):
            raise
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with open(source, "rb") as old, open(os.open(path, flags, dir_fd=root), "wb") as new:
            shutil.copyfileobj(old, new, PIECE)
            new.flush()
            found = os.fstat(old.fileno())
            os.fchmod(new.fileno(), found.st_mode)
            os.utime(new.fileno(), (found.st_mtime, found.st_mtime))


async def assemble(config: Config, bring: Callable[[int], Awaitable[None]], work: Work) -> None:
    """`bring` adds the layer at a position to the cache. It is called for each missing one."""
    turns = asyncio.Semaphore(_LAYERS_AT_ONCE)

    async def ensure(position: int, diff_id: str) -> None:
        # A lock for each owner, so that one's slow registry holds up no other.
        async with turns, IMAGE_LAYERS.turn(cache.key(work.owner, diff_id)):
            if not layers.reuse(diff_id, work):
                await bring(position)

    try:
        async with asyncio.TaskGroup() as group:
            for position, diff_id in enumerate(config.layers):
                group.create_task(ensure(position, diff_id))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    await lay_out(config, work)


async def lay_out(config: Config, work: Work) -> None:
    """Make the image, of layers that the work holds."""

    def fill(draft: Path) -> None:
        tree = flatten(config.layers, lambda: work.spend(entries=1))
        size, entries = tree.write_folder(draft / "root")
        facts = {**config._asdict(), "size": size, "entries": entries}
        (draft / FACTS).write_text(json.dumps(facts))

    needs = [layers.place(diff_id).name for diff_id in config.layers]
    work.held.append(
        await IMAGES.once(config.id, lambda draft: work.in_thread(fill, draft), needs=needs)
    )
