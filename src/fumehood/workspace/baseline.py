"""What the sandbox was given. A diff needs it even after the user's own files have moved on.

The baseline is recorded from the very stream that goes in, so the two cannot differ.

`contents` only grows and `baseline.json` is replaced in one step, so reading needs no lock.
"""

import hashlib
import json
import os
import shutil
import stat
import time
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple, Self

from fumehood import durable, locks
from fumehood.errors import ConfigError
from fumehood.home import state_folder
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

VERSION = 1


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
        self.files: dict[str, dict[str, Version]] = {}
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
        self._open_folders: list[tuple[str, dict[str, Version] | None]] = []
        self._unfinished: tuple[dict[str, Version], str, int] | None = None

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
            "files": {
                folder: {name: (it.mode, it.offset, it.size) for name, it in files.items()}
                for folder, files in self.files.items()
            },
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
        self.files = {
            folder: {name: Version(it[0], spool, it[1], it[2]) for name, it in files.items()}
            for folder, files in stored["files"].items()
        }
        if any(it.offset + it.size > spool.size for f in self.files.values() for it in f.values()):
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
        folder, _, name = path.rpartition("/")
        return self.files.get(folder, {}).get(name)

    def links(self) -> Iterator[tuple[str, Version]]:
        for folder, files in self.files.items():
            for name, version in files.items():
                if version.mode >= stat.S_IFLNK:
                    yield join(folder, name), version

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
                    files[name] = Version(stat.S_IFREG | mode, spool, start, offset - start)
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
            kept[name] = Version(mode, spool, offset, len(payload))
            pieces.append(payload)
            offset += len(payload)
        spool.append(b"".join(pieces))

    def record_stand_ins(self) -> dict[str, bytes]:
        """The files that go in with their credentials cut out, by path."""
        found = {item.path: item._stand_in for item in self.withheld if item._stand_in is not None}
        for path, data in found.items():
            folder, _, name = path.rpartition("/")
            if folder in self.files:
                self.files[folder][name] = self._spool.add(stat.S_IFREG | 0o644, [data])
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
        held = {edit.path: self.version(edit.path) for edit in edits}
        before = {
            "files": {path: it and (it.mode, it.offset, it.size) for path, it in held.items()},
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
            self.advance(
                [
                    Edit(path, None, it and Version(it[0], self._spool, it[1], it[2]))
                    for path, it in before["files"].items()
                ]
            )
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
                self.files.setdefault(folder, {})[name] = self._spool.add(new.mode, new.chunks())

    def read_ignored_again(self) -> None:
        self.ignored = Ignored(self.root)
        for folder in sorted(self.files):
            held = {*self.files[folder], *[".git"] * (folder in self.repositories)}
            self.ignored.learn(folder, held)

    def _enter(self, name: str) -> tuple[str, dict[str, Version] | None]:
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


class StoredBaseline:
    """One baseline's folder, which several processes may share."""

    def __init__(self, key: str, whose: dict[str, str] | None = None) -> None:
        self._folder = state_folder() / "baselines" / key
        self._whose = whose or {"name": "a named sandbox"}
        self._held: tuple[bytes, Baseline] | None = None

    @classmethod
    def of(cls, server: str, name: str, id: str) -> Self:
        """The server chooses the id, so it must not be able to name another's baseline by it."""
        key = hashlib.sha256(json.dumps([server, name, id]).encode()).hexdigest()[:32]
        return cls(key, {"server": server, "name": name, "id": id})

    def exists(self) -> bool:
        return self._folder.exists()

    def about(self) -> tuple[str, tuple[str, ...], list[tuple[str, str]]]:
        """The folder, `withhold` and what was withheld, without the cost of a `load`."""
        with self._reading():
            about = self._parsed((self._folder / "about.json").read_bytes())
            withheld = [(str(path), str(reason)) for path, reason in about["withheld"]]
            return str(about["root"]), tuple(about["withhold"]), withheld

    def create(self, baseline: Baseline) -> None:
        """Store a copy of `baseline`, whole or not at all."""
        self._folder.parent.mkdir(exist_ok=True)
        about: dict[str, Any] = {
            **self._whose,
            "root": baseline.root,
            "withhold": baseline.withhold,
        }
        about["withheld"] = [(it.path, it.reason) for it in baseline.withheld]
        try:
            with durable.drafted(self._folder) as draft:
                draft.mkdir()
                durable.create(draft / "about.json", [_encoded(about)])
                durable.create(draft / "baseline.json", [_encoded(baseline.as_json())])
                durable.create(draft / "contents", baseline.contents())
        except OSError as error:
            raise ConfigError(
                f"cannot keep the workspace's baseline in {str(self._folder.parent)!r}:"
                f" {error.strerror}; make room there, or move FUMEHOOD_HOME"
            ) from None

    def load(self) -> Baseline:
        """As the last apply or undo left it, whoever made that."""
        with self._reading():
            text = (self._folder / "baseline.json").read_bytes()
            if not self._held or self._held[0] != _digest(text):
                stored = self._parsed(text)
                spool = Spool(os.open(self._folder / "contents", os.O_RDWR))
                self._held = _digest(text), Baseline.from_json(stored, spool)
                self._held[1].origin = self._folder.name
            return self._held[1]

    @contextmanager
    def changing(self) -> Iterator[Baseline]:
        """Wait for any other process's change, and store this one."""
        with ExitStack() as stack:
            with self._reading():
                stack.enter_context(locks.holding_folder(self._folder))
            baseline, self._held = self.load(), None
            yield baseline
            baseline.flush()
            durable.replace(self._folder / "baseline.json", text := _encoded(baseline.as_json()))
            self._held = _digest(text), baseline

    def remove(self) -> None:
        self._held = None
        shutil.rmtree(self._folder, ignore_errors=True)

    def _parsed(self, text: bytes) -> dict[str, Any]:
        stored: dict[str, Any] = json.loads(text)
        if stored["version"] != VERSION:
            raise ConfigError(
                f"the baseline of {self._whose['name']!r} is from a newer fumehood; upgrade it"
            )
        return stored

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except ConfigError:
            raise
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise ConfigError(
                f"the baseline of {self._whose['name']!r}, in {str(self._folder)!r}, is missing or"
                " damaged; get the sandbox's files with files.download"
            ) from None


def baseline_of(changes: ChangeSet) -> AbstractContextManager[Baseline | None]:
    """For changing it, if these are changes of a named sandbox that still exists."""
    stored = StoredBaseline(changes.origin) if changes.origin else None
    return stored.changing() if stored and stored.exists() else nullcontext()


def _encoded(document: dict[str, Any]) -> bytes:
    return json.dumps({"version": VERSION, **document}, separators=(",", ":")).encode()


def _digest(text: bytes) -> bytes:
    return hashlib.sha256(text).digest()
