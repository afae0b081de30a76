"""The cache of steps, and the layers that they make.

    builds-v1/steps/KEY/layer.json   `needs` has the step's layer, if it changed anything

A key covers the layers below the step, and all else that decides its outcome. Each layer that is
made here names its folders, parents first, and has no link on the way to anything. So it means the
same to an overlay as it does in an image.
"""

import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import IO

from fumehood.builds import files
from fumehood.builds.words import Refused
from fumehood.images import Image, layers, tars
from fumehood.images.tars import Entry
from fumehood.images.tree import WHITEOUT, Tree
from fumehood.images.work import Work, shown
from fumehood.storage.kinds import BUILD_STEPS
from fumehood.storage.layers import Draft, id_for

_VERSION = 1
_LONGEST_TABLE = 16 << 20

Content = Callable[[Entry], IO[bytes]]


class Root:
    """A stage's files: an image, and the layers that steps have laid on it."""

    def __init__(self, image: Image, added: Iterable[str] = ()) -> None:
        self.image, self.added = image, list(added)
        self._tree, self._applied = Tree(lambda: None), 0

    @property
    def layers(self) -> list[str]:
        return [*self.image.layers, *self.added]

    def tree(self) -> Tree:
        """It blocks, so a step that is cached does without."""
        for diff_id in self.layers[self._applied :]:
            self._tree.apply(layers.entries(diff_id))
            self._applied += 1
        return self._tree

    def accounts(self) -> tuple[str, str]:
        """/etc/passwd and /etc/group. It blocks."""

        def text(path: str) -> str:
            entry = self.tree().get(files.resolve(self.tree(), path))
            if entry is None or entry.kind != "file":
                return ""
            with tars.stored(entry) as file:
                return file.read(_LONGEST_TABLE).decode(errors="surrogateescape")

        return text("etc/passwd"), text("etc/group")


class Addition:
    """A layer in the making. As `Entries`, it is the tree with that layer on it."""

    def __init__(self, tree: Tree) -> None:
        self.entries: dict[str, Entry] = {}
        self.now = int(time.time())
        self._tree = tree

    def get(self, path: str) -> Entry | None:
        return self.entries.get(path) or self._tree.get(path)

    def folder(self, path: str, like: Entry) -> None:
        """Have `path` be a folder. Those that are missing are made `like` this one."""
        if path and not files.is_folder(self.entries.get(path)):
            self.folder(path.rpartition("/")[0], like)
            if (found := self.get(path)) and found.kind != "folder":
                raise Refused(f"/{shown(path)} is not a folder; remove it first")
            self._set(path, found or replace(like, kind="folder", mtime=self.now))

    def put(self, path: str, entry: Entry, like: Entry) -> None:
        """`path` has no link before its last name. A folder follows a link that is there."""
        if entry.kind == "folder":
            self.folder(path := files.resolve(self, path), like)
        elif files.is_folder(self.get(path)):
            raise Refused(
                f"/{shown(path)} is a folder, which a file cannot replace; remove it first"
            )
        else:
            self.folder(path.rpartition("/")[0], like)
        if path:
            self._set(path, entry)

    def _set(self, path: str, entry: Entry) -> None:
        if f"/{WHITEOUT}" in f"/{path}":
            raise Refused(f"no image can have /{shown(path)}, as {WHITEOUT} hides files; rename it")
        self.entries[path] = entry


class Steps:
    """One build's use of the cache. Its `work` holds each layer that it finds or makes."""

    def __init__(self, work: Work, *, no_cache: bool) -> None:
        self.work, self._no_cache = work, no_cache
        self.made = 0

    async def once(
        self, recipe: object, label: str, make: Callable[[Path], Awaitable[list[str]]]
    ) -> list[str]:
        """The step's layer, or none. `make` gets a folder to work in. Others wait for it."""
        key = id_for(_VERSION, self.work.architecture, recipe)
        if not self._no_cache and (found := self.find(key)) is not None:
            return found
        async with BUILD_STEPS.turn(key) as draft:
            if not self._no_cache and (found := self.find(key)) is not None:
                return found
            self.made += 1
            with BUILD_STEPS.draft() as scratch:
                made = await make(scratch.path)
            await self.work.in_thread(self.keep, draft, key, made, label)
        return made

    def find(self, key: str) -> list[str] | None:
        if not (step := BUILD_STEPS.find(key)):
            return None
        found = [f"sha256:{it}" for it in step.facts.get("needs", ())]
        is_whole = "needs" in step.facts and all(layers.reuse(it, self.work) for it in found)
        return found if is_whole else None

    def keep(self, draft: Draft, key: str, made: list[str], label: str) -> None:
        """In place of what the key had. It blocks."""
        BUILD_STEPS.remove(key)
        needs = [layers.place(it).name for it in made]
        draft.publish(key, label=label, needs=needs).release()

    def store(
        self, entries: dict[str, Entry], scratch: Path, content: Content = tars.stored
    ) -> list[str]:
        """It blocks."""
        if not entries:
            return []
        self.work.check(sum(it.size for it in set(entries.values())), len(entries))
        with (archive := scratch / "layer.tar").open("wb") as file:
            tars.write(entries.items(), file, content)
        return [layers.add(archive, None, self.work, "")]
