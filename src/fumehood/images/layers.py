"""A layer in the cache: an index of its entries, and their contents in numbered files.

No name from a layer is a path here, so unpacking can write nowhere else.
"""

import json
import os
import posixpath
from collections.abc import Iterator
from pathlib import Path

from fumehood.images import cache, tars
from fumehood.images.tars import Entry
from fumehood.images.work import BadImage, Work, shown
from fumehood.storage.kinds import IMAGE_LAYERS

# Names are held in memory, so this much of them counts as one more file.
_TEXT_PER_ENTRY = 256


def place(diff_id: str) -> Path:
    return IMAGE_LAYERS.folder / diff_id.removeprefix("sha256:")


def reuse(diff_id: str, work: Work) -> bool:
    """Whether the layer is there for this owner. Knowing its digest must not be enough to get it,
    so each owner has to bring the content once."""
    if not (layer := IMAGE_LAYERS.find(place(diff_id).name)):
        return False
    if not _proof(diff_id, work.owner).exists():
        return False
    work.held.append(layer)
    work.spend(*cost_of(diff_id))
    return True


def cost_of(diff_id: str) -> list[int]:
    """Its bytes once expanded, and its entries."""
    return list(cache.parsed((place(diff_id) / "cost").read_bytes()))


def brought_by(owner: str) -> set[str]:
    every = (f"sha256:{path.name}" for path in IMAGE_LAYERS.folder.glob("*"))
    return {diff_id for diff_id in every if _proof(diff_id, owner).exists()}


def add(blob: Path, diff_id: str | None, work: Work, label: str) -> str:
    """Unpack `blob`, and keep it under the digest that it expands to, which must be `diff_id`."""
    with blob.open("rb", buffering=0) as file, IMAGE_LAYERS.draft() as draft:
        total = os.fstat(file.fileno()).st_size
        packed = tars.Hashed(file, lambda _: work.progress(label, "unpacking", file.tell(), total))
        plain = tars.expanded(packed, work.spend)
        reader = tars.Reader(plain)
        rows, entries = [], 0
        files = os.open(draft.path, os.O_RDONLY)
        try:
            for number, (name, entry) in enumerate(reader):
                text = len(name) + len(entry.target) + len(str(entry.xattrs))
                entries += (cost := 1 + text // _TEXT_PER_ENTRY)
                work.spend(entries=cost)
                if entry.kind == "hard link":
                    entry.target = inside(entry.target)
                rows.append([inside(name), *_fields(entry)])
                if entry.kind == "file":
                    work.check(entry.size)
                    _write(files, str(number), entry, reader.content(entry.size))
        finally:
            os.close(files)
        if diff_id not in (found := plain.finish(), None):
            raise BadImage(
                f"a layer expands to {found}, not to the {diff_id} that its configuration names; "
                "it is damaged or was altered, so get it again"
            )
        (draft.path / "index").write_text(json.dumps(rows))
        (draft.path / "cost").write_text(json.dumps([plain.size, entries]))
        work.held.append(draft.publish(place(found).name))
    _proof(found, work.owner).touch()
    work.progress(label, "done", total, total)
    return found


def entries(diff_id: str) -> Iterator[tuple[str, Entry]]:
    folder = str(place(diff_id))
    for number, (name, *fields) in enumerate(cache.parsed(Path(folder, "index").read_bytes())):
        entry = Entry(*fields)
        if entry.kind == "file":
            entry.data = f"{folder}/{number}"
        yield name, entry


def _fields(entry: Entry) -> tuple[object, ...]:
    """In the order of `Entry`, which is therefore part of the cache's format."""
    owned = (entry.kind, entry.mode, entry.uid, entry.gid, entry.mtime)
    return (*owned, entry.size, entry.target, entry.major, entry.minor, entry.xattrs)


def _proof(diff_id: str, owner: str) -> Path:
    return place(diff_id) / f"owner-{cache.key(owner)}"


def inside(name: str) -> str:
    """The path from the root, which is itself "". Builders write `a`, `./a` and `/a`."""
    path = posixpath.normpath(name.lstrip("/"))
    if path == ".." or path.startswith("../"):
        raise BadImage(f"a layer reaches outside its root, to {shown(name)!r}; do not trust it")
    return "" if path == "." else path


def _write(folder: int, name: str, entry: Entry, content: Iterator[bytes]) -> None:
    file = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
    try:
        for piece in content:
            while piece:
                piece = piece[os.write(file, piece) :]
        # Never setuid on the host, and always readable by us.
        os.fchmod(file, entry.mode & 0o777 | 0o400)
        os.utime(file, (entry.mtime, entry.mtime))
    finally:
        os.close(file)
