"""A machine's root: a read-only disk, made once from the image or from the host's programs."""

import json
import os
import re
import shutil
import stat
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from fumehood.backends.microvm import disks, host, host_root, keeping
from fumehood.backends.microvm.inside.layout import FALLBACK_PYTHON
from fumehood.errors import would_need
from fumehood.options import Options
from fumehood.options.python import ours
from fumehood.tasks import in_thread

if TYPE_CHECKING:
    from fumehood.images import Image

_FACTS = "root.json"
_KINDS = {"file": stat.S_IFREG, "folder": stat.S_IFDIR, "link": stat.S_IFLNK}
# The guest needs 3.8, and the whole standard library, which "minimal" packages lack.
_FIT_PYTHON = re.compile(r"(.*/)?lib(64)?/python3\.([89]|\d\d)t?/ctypes/__init__\.pyc?")


@dataclass(frozen=True)
class Root:
    """The read-only disks of a machine, and how to start Python on them."""

    id: str
    """Of the image, or of the host's programs."""
    disks: tuple[Path, ...]
    """The root, and then the host's programs if it borrows their Python."""
    python: str
    env: Mapping[str, str]
    workdir: str | None = None
    lender: str = ""
    """A script that starts the borrowed Python."""

    def held_open(self, files: ExitStack) -> "Root":
        """The same disks until `files` closes, though their image or snapshot is removed."""
        fds = [files.enter_context(disk.open("rb")).fileno() for disk in self.disks]
        return replace(self, disks=tuple(Path(f"/proc/self/fd/{fd}") for fd in fds))

    def pin(self, folder: Path) -> None:
        """Keep it in `folder`, whatever becomes of the caches. Blocks."""
        for number, disk in enumerate(self.disks):
            place = folder.absolute() / f"root{number}"
            with disk.open("rb") as source:
                try:  # Only with a `dir_fd`, which goes unused, does this follow /proc's links.
                    os.link(disk.absolute(), place, src_dir_fd=source.fileno())
                except OSError:
                    with place.open("wb") as target:
                        disks.copy(source.fileno(), target.fileno())
        self.describe(folder)

    def describe(self, folder: Path) -> None:
        (folder / _FACTS).write_text(json.dumps({**vars(self), "disks": len(self.disks)}))


def read(folder: Path) -> Root:
    facts = json.loads((folder / _FACTS).read_bytes())
    paths = tuple(folder / f"root{number}" for number in range(facts["disks"]))
    return Root(**{**facts, "disks": paths})


async def find(options: Options) -> Root:
    if options.image is None:
        return replace(await _of_host(options), lender="")
    from fumehood.backends.engine_images import ensure_image

    # Storage keeps the disk itself, so it needs no pin on the image.
    image = await ensure_image(replace(options, storage=None))
    try:

        async def make(folder: Path) -> None:
            if options.as_found:
                raise would_need(f"make a root disk from {options.image}", "microvm")
            await in_thread(lambda: _make_from(image, folder))

        root = read(await image.derive("microvm-root-v1", make))
    finally:
        image.release()
    if root.python:
        return root
    fallback = await _of_host(options)
    return replace(
        root, disks=(*root.disks, *fallback.disks), python=FALLBACK_PYTHON, lender=fallback.lender
    )


async def _of_host(options: Options) -> Root:
    python = options.python or ours()
    name = keeping.name_for(host_root.recipe(python))

    def make(folder: Path) -> None:
        keeping.sweep(folder.parent, most=3)
        host_root.fill(tree := folder / "tree", python)
        disks.make_root_disk(disk := folder / "root0", tree)
        lender = host_root.lender(tree, python)
        Root(f"host:{name}", (disk,), host_root.PYTHON, {}, lender=lender).describe(folder)
        shutil.rmtree(tree)

    place = keeping.cached("roots") / name
    if options.as_found and not place.exists():
        raise would_need("make a root disk from this machine's programs", "microvm")
    return read(await keeping.once(place, lambda it: in_thread(lambda: make(it))))


def _make_from(image: "Image", folder: Path) -> None:
    folder.mkdir()
    disks.make_root_disk(disk := folder / "root0", image.root)
    disks.set_owners(disk, _unlike_the_cache(image))
    places = (f"{it}/python3" for it in image.env.get("PATH", host.SYSTEM_PATH).split(":"))
    names = {path for path, _ in image.walk()}
    python = next((it for it in places if it[0] == "/" and (it[1:] in names or image.read(it))), "")
    fit = any(map(_FIT_PYTHON.fullmatch, names))
    Root(image.id, (disk,), python if fit else "", image.env, image.workdir).describe(folder)


def _unlike_the_cache(image: "Image") -> Iterator[tuple[str, int, int, int]]:
    """The cache keeps no owner and no setuid bit."""
    for path, entry in image.walk():
        if entry.kind in _KINDS:
            cached = os.lstat(image.root / path).st_mode
            mode = cached if entry.kind == "link" else _KINDS[entry.kind] | stat.S_IMODE(entry.mode)
            if entry.uid or entry.gid or mode != cached:
                yield path, entry.uid, entry.gid, mode
