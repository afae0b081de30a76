"""The frozen layers under a writable root. Each is made in `drafts`, flushed, and then named.

    layers-v1/ID/ref        its facts. Each hard link to this file keeps the layer, as does a lock
    layers-v1/ID/parent     such a link, to the layer below
    layers-v1/ID/files/     a folder for each overlay, named by `confine.part_of`
    layers-v1/captures/     such links, for snapshots

A base can be made again, so it is a cache and nothing links to it. Whoever adds a layer holds
`lock` shared, and whoever removes one holds it alone.
"""

import json
import os
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fumehood import home, locks
from fumehood.backends.native import garbage
from fumehood.shared import linux

MOST_BASES = 10 << 30
"""Bytes, of bases that nothing is using."""


class Layer:
    """While this object lives, nothing removes the layer, or those below it."""

    def __init__(self, ref: Path) -> None:
        """`ref` is any link to it. Raises `FileNotFoundError` if the layer is gone, or going."""
        descriptor = os.open(ref, os.O_RDONLY)
        self.release = weakref.finalize(self, os.close, descriptor)
        self.facts: dict[str, Any] = json.loads(os.read(descriptor, 1 << 20))
        self.folder = folder() / self.facts["id"]
        self.ref = self.folder / "ref"
        if not locks.lock_current(descriptor, self.ref, shared=True, wait=True):
            raise FileNotFoundError(ref)
        os.utime(descriptor)

    def stack(self) -> list[str]:
        """Its files, and then those of each layer below."""
        return [str(folder() / id / "files") for id in (self.facts["id"], *self.facts["below"])]


def folder() -> Path:
    return home.state_folder() / "layers-v1"


def capture_ref(name: str) -> Path:
    return folder() / "captures" / name


def find(ref: Path) -> Layer | None:
    try:
        return Layer(ref)
    except FileNotFoundError:
        return None


def add(id: str, fill: Callable[[Path], dict[str, Any]], parent: Layer | None = None) -> Layer:
    """`fill` makes `files` in the folder that it is given, and returns more facts. It blocks."""
    with _locked(shared=True), locks.opened(folder() / "drafts" / f"{id}.lock") as turn:
        locks.lock(turn, wait=True)
        if found := find(folder() / id / "ref"):
            return found
        draft = folder() / "drafts" / os.urandom(12).hex()
        draft.mkdir()
        try:
            below = [parent.facts["id"], *parent.facts["below"]] if parent else []
            (draft / "ref").write_text(json.dumps({**fill(draft), "id": id, "below": below}))
            if parent:
                os.link(parent.ref, draft / "parent")
            linux.checked(linux.libc.syncfs(turn), "flushing a layer")
            draft.rename(folder() / id)
            return Layer(folder() / id / "ref")
        finally:
            garbage.remove_folder(draft)


def sweep(*, bases_after: float | None = None) -> list[str]:
    """Remove what nothing keeps. Bases stay up to `MOST_BASES`, or for `bases_after` seconds."""
    removed: list[str] = []
    if not folder().exists():
        return removed
    with suppress(BlockingIOError), _locked(shared=False):  # Else it is done at a later call.
        while found := _discard_unused(bases_after):  # That may free the layers below.
            removed += found
        _empty_drafts()
    return removed


def _discard_unused(bases_after: float | None) -> list[str]:
    found, cached = [], 0
    for ref in sorted(folder().glob("*-*/ref"), key=lambda it: -it.stat().st_mtime):
        with locks.opened(ref, os.O_RDONLY) as descriptor:
            info = os.fstat(descriptor)
            if info.st_nlink > 1 or not locks.lock(descriptor):
                continue
            if size := json.loads(ref.read_bytes()).get("base_size"):
                is_old = bases_after is not None and time.time() - info.st_mtime > bases_after
                is_latest, cached = not cached, cached + size
                if not is_old and (is_latest or cached <= MOST_BASES):
                    continue
            found.append(f"layer {ref.parent.name}")
            ref.parent.rename(draft := folder() / "drafts" / os.urandom(12).hex())
            (draft / "parent").unlink(missing_ok=True)
    return found


def _empty_drafts() -> None:
    for draft in (folder() / "drafts").iterdir():
        garbage.remove_folder(draft) if draft.is_dir() else draft.unlink()


@contextmanager
def _locked(*, shared: bool) -> Iterator[None]:
    for part in ("drafts", "captures"):
        (folder() / part).mkdir(parents=True, exist_ok=True)
    with locks.opened(folder() / "lock") as descriptor:
        if not locks.lock(descriptor, shared=shared, wait=shared):
            raise BlockingIOError
        yield
