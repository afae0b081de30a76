"""A layer is a folder that is made once, flushed, and only then given its name.

    KIND/ID/               the layer. Its time says when it was last used
    KIND/ID/layer.json     its facts: `size`, `label`, the ids that it `needs`, what it is made `of`
    KIND/draft-KEY/        one that is being made, or is on its way out
    layers-v1/pins/NAME    a reference that outlasts its process

A lock on the folder holds a layer or a draft, so all that a dead process held is free. Whoever
takes a reference passes `gate`, which a collection shuts while it decides.
"""

import asyncio
import hashlib
import json
import os
import shutil
import stat
import sys
import time
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fumehood import durable, home, locks
from fumehood.tasks import in_thread

FACTS = "layer.json"

_POLL_SECONDS = 0.02
_MOST_FLUSHES = 500  # Past this, it is quicker to flush the whole file system.


def remove_tree(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


Remover = Callable[[Path], None]


class Layer:
    """While this object lives and is not released, nothing removes the layer or what it needs."""

    def __init__(self, path: Path) -> None:
        self.path, self.id = path, path.name
        descriptor = os.open(path, os.O_RDONLY)
        self._close = weakref.finalize(self, os.close, descriptor)
        locks.lock(descriptor, shared=True, wait=True)
        with suppress(OSError):
            os.utime(descriptor)

    def release(self) -> None:
        """A method, so that whoever keeps it to call later also keeps the layer."""
        self._close()

    @property
    def facts(self) -> dict[str, Any]:
        return read_json(self.path / FACTS)


class Draft:
    """A folder to fill. Only one process has it."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self.path, self._descriptor = path, descriptor

    def publish(self, id: str, **facts: object) -> Layer:
        """It blocks. Whoever was first made the same thing, so theirs stays."""
        try:
            own = own_entries(self.path)
        except OSError:  # Some belong to a sandbox's users.
            own = {}
        facts = {"size": sum(own.values()), "made": time.time(), **facts}
        (self.path / FACTS).write_text(json.dumps(facts))
        if not (own and _flush_each([*own, str(self.path / FACTS)])):
            _flush_all(self._descriptor)
        place = self.path.with_name(id)
        with gate():
            try:
                self.path.rename(place)
                locks.unlock(self._descriptor)
            except OSError:
                if not place.exists():
                    raise
            layer = Layer(place)
        durable.sync(place.parent)
        return layer


@dataclass(frozen=True)
class Kind:
    """The layers of one sort, which share a folder."""

    name: str
    place: str
    in_state: bool = False
    """Whether it is under the state folder, and not the cache."""
    idle: float | None = float("inf")
    """The seconds for which an unused one may stay. None if only its owner removes it."""

    @property
    def folder(self) -> Path:
        return (home.state_folder() if self.in_state else home.cache_folder()) / self.place

    def find(self, id: str) -> Layer | None:
        with gate(), suppress(FileNotFoundError):
            return Layer(self.folder / id)
        return None

    async def once(
        self, id: str, fill: Callable[[Path], Awaitable[object]], **facts: object
    ) -> Layer:
        """The layer, which `fill` makes if it is missing. Others who want it wait for that."""
        if found := self.find(id):
            return found
        async with self.turn(id) as draft:
            if found := self.find(id):
                return found
            await fill(draft.path)
            made = await in_thread(lambda: draft.publish(id, **facts))
        if self.idle is not None:
            from fumehood.storage.collection import tidy

            await in_thread(tidy)
        return made

    @contextmanager
    def draft(self, key: str = "", remove: Remover = remove_tree) -> Iterator[Draft]:
        """It is removed unless it is published. With a `key`, this blocks while another has it."""
        while True:
            with self._try_draft(key or os.urandom(12).hex(), remove) as draft:
                if draft:
                    yield draft
                    return
            time.sleep(_POLL_SECONDS)

    @asynccontextmanager
    async def turn(self, key: str) -> AsyncIterator[Draft]:
        """`draft`, for asyncio. It also serves as a lock."""
        while True:
            with self._try_draft(key, remove_tree) as draft:
                if draft:
                    yield draft
                    return
            await asyncio.sleep(_POLL_SECONDS)

    def remove(self, id: str) -> None:
        """Its name goes at once. Its files stay for those who hold it, until a later collection."""
        with suppress(FileNotFoundError):
            with gate(shut=True):
                doomed = set_aside(self.folder / id)
            remove_unheld(doomed, remove_tree)

    def pin(self, holder: str, id: str, /, **facts: object) -> None:
        """Keep a layer that the caller holds, until `holder` unpins it or pins another."""
        path, text = self.pin_path(holder), json.dumps({**facts, "id": id})
        if read_json(path) != json.loads(text):
            path.parent.mkdir(parents=True, exist_ok=True)
            with gate():
                durable.replace(path, text.encode())

    def pinned(self, holder: str) -> dict[str, Any]:
        return read_json(self.pin_path(holder))

    def pin_path(self, holder: str) -> Path:
        return pins_folder() / f"{holder}.{self.name.replace(' ', '-')}"

    @contextmanager
    def _try_draft(self, key: str, remove: Remover) -> Iterator[Draft | None]:
        path = self.folder / f"draft-{key}"
        try:
            path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(path, os.O_RDONLY)
        except (FileNotFoundError, FileExistsError):  # Its last holder has just finished.
            if os.path.lexists(path) and not path.is_dir():
                raise
            yield None
            return
        is_ours = False
        try:
            is_ours = locks.lock_current(descriptor, path)
            # What a dead process left is removed, for the next try.
            yield Draft(path, descriptor) if is_ours and not os.listdir(path) else None
        finally:
            with suppress(OSError):
                if is_ours and os.path.samestat(os.fstat(descriptor), path.stat()):
                    remove(set_aside(path))
            locks.unlock(descriptor)
            os.close(descriptor)


@contextmanager
def gate(*, shut: bool = False) -> Iterator[None]:
    """It blocks, so nothing slow is done inside."""
    with locks.opened(home.cache_folder(), os.O_RDONLY) as descriptor:
        locks.lock(descriptor, shared=not shut, wait=True)
        yield


def id_for(*recipe: object) -> str:
    return hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()[:32]


def pins_folder() -> Path:
    return home.state_folder() / "layers-v1" / "pins"


def unpin(holder: str) -> None:
    folder = pins_folder()
    # A glob would compile a pattern for each holder, and fill the caches of `re`.
    with suppress(FileNotFoundError):
        for name in os.listdir(folder):
            if name.startswith(f"{holder}."):
                (folder / name).unlink(missing_ok=True)


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is missing, or holds no object."""
    try:
        found = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}
    return found if isinstance(found, dict) else {}


def set_aside(path: Path) -> Path:
    """So that a removal which is cut short leaves no half of anything under its name."""
    return path.rename(path.with_name(f"draft-{os.urandom(12).hex()}"))


def remove_unheld(path: Path, remove: Remover) -> None:
    with suppress(FileNotFoundError), locks.opened(path, os.O_RDONLY) as descriptor:
        if locks.lock_current(descriptor, path):
            remove(path) if path.is_dir() else path.unlink()


def own_entries(top: Path) -> dict[str, int]:
    """The room that each file and folder takes, but for files that are linked from elsewhere."""

    def refuse(error: OSError) -> None:
        raise error

    own = {str(top): top.stat().st_blocks * 512}
    links: dict[int, int] = {}
    for parent, folders, files, descriptor in os.fwalk(top, onerror=refuse) if top.is_dir() else ():
        for name in (*folders, *files):
            info = os.stat(name, dir_fd=descriptor, follow_symlinks=False)
            links[info.st_ino] = links.get(info.st_ino, 0) + 1
            is_own_file = stat.S_ISREG(info.st_mode) and links[info.st_ino] == info.st_nlink
            if is_own_file or stat.S_ISDIR(info.st_mode):
                own[f"{parent}/{name}"] = info.st_blocks * 512
    return own


def _flush_each(paths: list[str]) -> bool:
    if len(paths) > _MOST_FLUSHES or not all(os.access(path, os.R_OK) for path in paths):
        return False
    durable.sync(*map(Path, paths))
    return True


def _flush_all(descriptor: int) -> None:
    if sys.platform == "linux":
        from fumehood.shared import linux

        linux.checked(linux.libc.syncfs(descriptor), "flushing a layer")
    else:
        os.sync()
