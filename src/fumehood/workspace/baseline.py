"""What the sandbox was given. A diff needs it even after the user's own files have moved on.

The baseline is recorded from the very stream that goes in, so the two cannot differ.
"""

import os
import stat
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self

from fumehood.errors import ConfigError
from fumehood.options import Options
from fumehood.options.values import format_size
from fumehood.wire import tree
from fumehood.workspace import names
from fumehood.workspace.changes import ChangeSet, Edit
from fumehood.workspace.contents import Spool, Version, same
from fumehood.workspace.folder import checked_root, is_within, join, walk
from fumehood.workspace.git_copy import GitCopy
from fumehood.workspace.ignored import Ignored
from fumehood.workspace.merge import merged
from fumehood.workspace.withheld import Sieve, Withheld

# Adding up sizes would slow every start, so it waits until this much has been sent.
_MEASURE_AFTER = 128 << 20

Place = Sequence[int]
"""A file's mode, offset and size, as they are stored. A `Version` of each would slow every load."""


class Mark(NamedTuple):
    """How the guest tells an untouched file. With the default, every file is read and compared."""

    since: int = 0
    inodes: dict[str, int] = {}  # noqa: RUF012
    run: str = ""
    """The start of the sandbox for which it holds."""


def host_time() -> int:
    """Before the ctime of any later change. Stamps move in ticks, of up to two seconds."""
    return time.time_ns() - 2 * 10**9


class Baseline:
    """The workspace's files as they went in, or as an apply has since left them."""

    def __init__(self, options: Options) -> None:
        """Survey the folder. Raises `ConfigError` if it cannot be a workspace."""
        assert options.workspace is not None
        self.root = checked_root(options.workspace)
        self.ignored = Ignored(self.root)
        self.files: dict[str, dict[str, Place]] = {}
        """By folder and name. Of git's own folders, only the top and the hooks are here."""
        self.lacks_ignored = False
        """Whether it was stored with no record of the files that git ignores."""
        self.origin: str | None = None
        """The key of the `StoredBaseline` that it is stored on."""
        self.rewritten: set[str] = set()
        """Paths that an apply has moved on, so that an untouched copy may differ."""
        self.to_copy: list[str] = []
        self.seen = Mark(host_time(), {"": os.stat(self.root).st_ino})
        """The same as `mark`, for the user's folder at the last `sync`."""
        self.unsynced: set[str] = set()
        """Paths that a `sync` must look at, touched or not."""
        self.syncs: list[dict[str, Any]] = []
        """What each has replaced, oldest first."""
        self.repositories: list[str] = []
        """The working trees and bare repositories."""
        self.all_links: list[str] = []
        """Ignored ones too."""
        self.withhold = options.withhold
        self.mark = Mark()
        self.journals: list[str] = []
        """Of the applies that can be taken back, oldest first."""
        self._options = options
        self._sent = 0
        self._spool = Spool.temporary()
        self._open_folders: list[tuple[str, dict[str, Place] | None]] = []
        self._unfinished: tuple[dict[str, Place], str, int] | None = None

        sieve = Sieve(options.workspace, options.withhold)
        self._survey(sieve)
        self.git = git = GitCopy(self.root, self.repositories, sieve)
        """Only until the copy has gone in."""
        self.refs, self.branch, self.bases = git.refs, git.branch, git.bases
        self.commits = set(git.refs.values())
        """All that the repository's refs have pointed to."""
        self.private = git.private
        self.withheld = (*sieve.found(), *git.withheld)
        self.hidden = {item.path for item in sieve.found() if item._stand_in is None}
        if absent := {item.path for item in sieve.found()} | git.private:
            self.to_copy = [path for path in self.to_copy if path not in absent]

    def as_json(self) -> dict[str, Any]:
        """All but `contents`, once the copy has gone in."""
        return {
            "root": self.root,
            "files": self.files,
            "lacks_ignored": self.lacks_ignored,
            "rewritten": sorted(self.rewritten),
            "commits": sorted(self.commits),
            "refs": self.refs,
            "branch": self.branch,
            "bases": self.bases,
            "private": sorted(self.private),
            "seen": self.seen._asdict(),
            "unsynced": sorted(self.unsynced),
            "syncs": self.syncs,
            "repositories": self.repositories,
            "links": self.all_links,
            "withhold": self.withhold,
            "withheld": [(it.path, it.reason) for it in self.withheld],
            "hidden": sorted(self.hidden),
            "ignored": self.ignored.as_json(),
            "mark": self.mark._asdict(),
            "journals": self.journals,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any], spool: Spool) -> Self:
        """It reads nothing of the folder, which may have moved on."""
        self = cls.__new__(cls)
        self.root, self._spool = str(stored["root"]), spool
        self.files = {folder: dict(files) for folder, files in stored["files"].items()}
        ends = [at + size for files in self.files.values() for _, at, size in files.values()]
        if max(ends, default=0) > spool.size:
            raise ValueError("the contents are shorter than the list says")
        self.lacks_ignored, self.origin = stored.get("lacks_ignored", True), None
        self.rewritten, self.commits = set(stored["rewritten"]), set(stored["commits"])
        self.repositories, self.all_links = list(stored["repositories"]), list(stored["links"])
        self.withhold, self.hidden = tuple(stored["withhold"]), set(stored["hidden"])
        self.withheld = tuple(Withheld(*it) for it in stored["withheld"])
        self.mark, self.journals = Mark(**stored["mark"]), list(stored["journals"])
        self.refs, self.branch = dict(stored.get("refs", {})), stored.get("branch")
        self.bases, self.private = list(stored.get("bases", ())), set(stored.get("private", ()))
        self.seen, self.unsynced = Mark(**stored.get("seen", {})), set(stored.get("unsynced", ()))
        self.ignored, self.syncs = Ignored.from_json(stored["ignored"]), [*stored.get("syncs", ())]
        return self

    def contents(self) -> Iterator[bytes]:
        return Version(0, self._spool, 0, self._spool.size).chunks()

    def flush(self) -> None:
        os.fsync(self._spool.descriptor)

    def copy(self) -> Self:
        """For a fork, which has other files and has applied nothing."""
        stored, spool = self.as_json(), Spool.temporary()
        spool.add(0, self.contents())
        return self.from_json({**stored, "mark": {}, "journals": []}, spool)

    @property
    def has_repository(self) -> bool:
        return ".git" in self.files or ".git" in self.private

    def counts_folder(self, path: str) -> bool:
        """Whether a change in this folder could count, given that one in its parent could."""
        return names.inside_git(path) in (None, "hooks") and path not in self.private

    def counts_file(self, path: str) -> bool:
        return names.inside_git(path) is None or names.is_git_setting(path)

    def is_remade(self, folder: str, files: Collection[str], folders: Collection[str]) -> bool:
        """By what it held at the start, or if that was no file, by the names that it holds now."""
        if held := self.files.get(folder):
            files, folders = held, ()
            if "pyvenv.cfg" in held:
                places = (path.rpartition("/") for path in self.files)
                folders = [name for parent, _, name in places if parent == folder]
        return names.is_remade(folder, files, folders) and not self.ignored.tracks(folder)

    def has_files_in(self, folder: str) -> bool:
        return folder in self.files and any(
            files and is_within(path, folder) for path, files in self.files.items()
        )

    def version(self, path: str) -> Version | None:
        return self._version_at(place) if (place := self._place(path)) else None

    def links(self) -> Iterator[tuple[str, Version]]:
        for folder, files in self.files.items():
            for name, place in files.items():
                if place[0] >= stat.S_IFLNK:
                    yield join(folder, name), self._version_at(place)

    def record(self, batch: bytes) -> None:
        """Take in the next batch of the tree stream."""
        before, self._sent = self._sent, self._sent + len(batch)
        if before <= min(_MEASURE_AFTER, self._options.disk // 2) < self._sent:
            self._check_size()
        spool, folders, pieces = self._spool, self._open_folders, []
        offset = spool.size
        for kind, depth, mode, _, raw_name, payload in tree.records(batch):
            if kind >= tree.MIDDLE:
                if self._unfinished:
                    files, name, start = self._unfinished
                    pieces.append(payload)
                    offset += len(payload)
                    files[name] = stat.S_IFREG | mode, start, offset - start
                continue
            self._unfinished = None
            if kind == tree.FOLDER:
                del folders[depth:]
                folders.append(self._enter(os.fsdecode(raw_name)))
                continue
            folder, kept = folders[depth - 1]
            if kept is None or kind == tree.SKIPPED:
                continue
            name = os.fsdecode(raw_name)
            # To keep a small file of git's own costs less than to ask whether it is one.
            if kind == tree.FIRST:
                if not self.counts_file(join(folder, name)):
                    continue
                self._unfinished = kept, name, offset
            mode |= stat.S_IFLNK if kind == tree.LINK else stat.S_IFREG
            kept[name] = mode, offset, len(payload)
            pieces.append(payload)
            offset += len(payload)
        spool.append(b"".join(pieces))

    def record_stand_ins(self) -> dict[str, bytes]:
        """The files that go in with their credentials cut out, by path."""
        found = {item.path: item._stand_in for item in self.withheld if item._stand_in is not None}
        for path, data in found.items():
            folder, _, name = path.rpartition("/")
            if folder in self.files:
                self.files[folder][name] = self._add(stat.S_IFREG | 0o644, [data])
        return found

    def rebased(self, changes: ChangeSet) -> ChangeSet:
        """For `apply`. They may be older than a sync, whose edits must stay the user's own."""
        spool = Spool.temporary()
        pairs = ((edit, self._rebased(edit, spool)) for edit in changes.edits)
        return changes.having(edit if same(it.old, it.new) else it for edit, it in pairs)

    def _rebased(self, edit: Edit, spool: Spool) -> Edit:
        if same(held := self.version(edit.path), edit.old) or not (held and edit.old and edit.new):
            return edit
        both = merged(edit.old, held, edit.new, spool)
        return edit._replace(old=held, new=both) if both else edit

    def applied(self, edits: list[Edit], journal: str | None) -> None:
        self.journals += [journal] if journal else []
        spool = Spool.temporary()
        self.advance([self._rebased(edit, spool) for edit in edits])
        self.unsynced.update(edit.path for edit in edits)  # The folder may have more, by a merge.

    def undone(self, back: list[Edit], journal: str) -> None:
        self.journals = [it for it in self.journals if it != journal]
        # The sandbox has not seen the user's part of a merge, and must not seem to take it back.
        self.advance([edit._replace(new=edit.base or edit.new) for edit in back])

    def synced(
        self, edits: list[Edit], refs: dict[str, str], branch: str | None, bases: list[str]
    ) -> None:
        before = {
            "files": {edit.path: self._place(edit.path) for edit in edits},
            "refs": {name: self.refs.get(name) for name, _ in refs.items() ^ self.refs.items()},
            "new_commits": sorted(set(refs.values()) - self.commits),
        }
        if any(before.values()) or branch != self.branch:
            self.syncs.append({**before, "at": time.time(), "on": (self.branch, self.bases)})
        self.advance(edits)
        self.refs, self.branch, self.bases = refs, branch, bases
        self.commits.update(refs.values())

    def forget_syncs_since(self, when: float) -> None:
        """For a sandbox that goes back to then, and must not seem to undo the user's edits."""
        while self.syncs and self.syncs[-1]["at"] >= when:
            before = self.syncs.pop()
            places = before["files"].items()
            self.advance([Edit(path, None, it and self._version_at(it)) for path, it in places])
            self.unsynced.update(before["files"])
            self.refs = {name: id for name, id in (self.refs | before["refs"]).items() if id}
            self.branch, self.bases = before["on"]
            self.commits.difference_update(before["new_commits"])

    def advance(self, edits: list[Edit]) -> None:
        """Both sides now have these edits, so changes are counted from them."""
        for edit in edits:
            folder, _, name = edit.path.rpartition("/")
            self.rewritten.add(edit.path)
            if (new := edit.new) is None:
                self.files.get(folder, {}).pop(name, None)
            else:
                self.files.setdefault(folder, {})[name] = self._add(new.mode, new.chunks())

    def read_ignored_again(self) -> None:
        self.ignored = Ignored(self.root)
        for folder in sorted(self.files):
            held = {*self.files[folder], *[".git"] * (folder in self.repositories)}
            self.ignored.learn(folder, held)

    def _place(self, path: str) -> Place | None:
        folder, _, name = path.rpartition("/")
        return self.files.get(folder, {}).get(name)

    def _version_at(self, place: Place) -> Version:
        mode, offset, size = place
        return Version(mode, self._spool, offset, size)

    def _add(self, mode: int, chunks: Iterable[bytes]) -> Place:
        added = self._spool.add(mode, chunks)
        return mode, added.offset, added.size

    def _enter(self, name: str) -> tuple[str, dict[str, Place] | None]:
        if not self._open_folders:
            return "", self.files.setdefault("", {})
        parent, kept = self._open_folders[-1]
        path = join(parent, name)
        counts = kept is not None and self.counts_folder(path)
        return path, self.files.setdefault(path, {}) if counts else None

    def _survey(self, sieve: Sieve) -> None:
        for folder, entries in walk(self.root):
            if entries:
                held = {entry.name for entry in entries}
                self.ignored.learn(folder, held)
                if ".git" in held or held >= {"HEAD", "objects", "refs"}:
                    self.repositories.append(folder)
            sieve.sift(folder, entries)
            prefix = join(folder, "")
            self.all_links += [prefix + item.name for item in entries or () if item.is_symlink()]
            # A device is left out, since merely to open one can act.
            self.to_copy += [
                prefix + entry.name
                for entry in entries or ()
                if entry.is_symlink() or entry.is_file() or entry.is_dir()
            ]
            for entry in entries or () if names.inside_git(prefix) is None else ():
                if entry.is_dir(follow_symlinks=False):
                    self.seen.inodes[prefix + entry.name] = entry.inode()

    def _check_size(self) -> None:
        size = 0
        for path in self.to_copy:
            with suppress(OSError):
                size += os.lstat(os.path.join(self.root, path)).st_size
            if size > self._options.disk:
                raise too_large(self.root, self._options)


def too_large(root: str, options: Options) -> ConfigError:
    return ConfigError(
        f"the workspace {root!r} does not fit in a `disk` of {format_size(options.disk)}; "
        "raise `disk`, or leave large folders out with `withhold`"
    )
