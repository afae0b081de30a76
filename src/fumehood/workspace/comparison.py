"""Works out the changes, from what the guest says and sends. None of that is trusted.

The guest is asked only about folders that we name, a level at a time, and then for files that we
name. Whatever it answers, an edit has a plain path in the workspace and bytes that we hold. All
that it gains by lying is to hide a change, which then is not applied.

A folder that a tool remakes is looked into last, and only to learn whether it differs, and whether
a deleted file has moved there.
"""

import os
import shutil
import stat
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from fumehood.backends.disk import reserve
from fumehood.errors import FumehoodError
from fumehood.home import state_folder
from fumehood.options import Options
from fumehood.options.values import format_size
from fumehood.wire import tree
from fumehood.wire.frames import ProtocolError
from fumehood.workspace import names
from fumehood.workspace.baseline import Baseline
from fumehood.workspace.changes import ChangeSet, Edit
from fumehood.workspace.contents import Spool, Version, same
from fumehood.workspace.folder import MAX_DEPTH, join, parents
from fumehood.workspace.risky import judged

MAX_NEW = 250_000
MAX_LISTING = 128 << 20
_SOME_ROOM = 32 << 20  # For the edits of a sandbox that was stopped at the host's reserve.


class _Listing(NamedTuple):
    files: set[str]
    touched: dict[str, str]
    """The guest's word on each of `files` that may have changed."""
    folders: set[str]
    is_whole: bool


class Comparison:
    """Call `listed` until `folders` is empty, `fetched` with the stream of `wanted`, `result`."""

    def __init__(self, baseline: Baseline, options: Options, named: Collection[str] = ()) -> None:
        """A remade folder is compared file by file if it, or a path in it, is `named`."""
        self.folders = [""]
        self.wanted: dict[str, int] = {}
        """The most bytes that are taken, by path."""
        self._baseline = baseline
        self._options = options
        # Files go straight to disk, so by default a large one, such as a model, is not left behind.
        self._largest = options.max_file if "max_file" in options.asked else options.disk
        self._named = {place for path in named for place in (path, *parents(path))}
        self._spool = Spool.temporary()
        # Half of what is over the reserve, since the changes are then stored under their id too.
        disk = shutil.disk_usage(state_folder())
        self._room = max((disk.free - reserve(disk.total)) // 2, min(_SOME_ROOM, disk.free // 8))
        self._found: dict[str, Version | None] = {}
        self._unread: dict[str, str] = {}
        self._unread_sizes: dict[str, int | None] = {}
        self._visited: set[str] = set()
        self._tops: dict[str, str | None] = {"": None}
        self._put_off: list[tuple[str, _Listing]] = []
        self._gone_sizes: set[int] | None = None
        self._differing: set[str] = set()
        """The remade folders that get a line."""
        self._doubts: dict[str, int] = {}
        """Touched files in those folders, which only their bytes can show to have changed."""
        self._wanted_sizes: dict[str, int] = {}
        self._new_paths = self._listing_bytes = 0
        self._records = self._received_bytes = 0
        self._open_folders: list[str] = []
        self._unfinished: str | None = None

    def count_listing(self, size: int) -> None:
        self._listing_bytes += size
        if self._listing_bytes > MAX_LISTING:
            raise _too_many()

    def listed(self, answer: bytes) -> None:
        """Take the guest's answer about `folders`, which then become the next level down."""
        words = _words(answer)
        asked, self.folders = self.folders, []
        for folder in asked:
            self._take(folder, self._parse(folder, words))
        if next(words, None) is not None:
            raise ProtocolError("a listing went on past its end")
        if not self.folders and self._gone_sizes is None:
            self._gone_sizes = self._note_deletions()
            for folder, listing in self._put_off:
                self._glance(folder, folder, listing)
        if not self.folders:
            self._settle_remade()
            self._keep_within_disk()

    def fetched(self, batch: bytes) -> None:
        self._received_bytes += len(batch)
        if self._received_bytes > 2 * self._options.disk + MAX_LISTING:
            raise FumehoodError("files grew faster than they were read; stop what writes them")
        for kind, depth, mode, _, name, payload in tree.records(batch):
            if (kind >= tree.MIDDLE) != (self._unfinished is not None):
                raise ProtocolError("a file's pieces were out of order")
            if self._unfinished is not None:
                self._extend(self._unfinished, payload)
                if kind == tree.LAST:
                    self._finish(self._unfinished)
                continue
            self._records += 1
            if depth > len(self._open_folders) or self._records > self._most_records():
                raise ProtocolError("an entry was sent that was not asked for")
            del self._open_folders[depth:]
            path = join(self._open_folders[-1], os.fsdecode(name)) if depth else ""
            if kind == tree.FOLDER:
                self._open_folders.append(path)
            elif kind != tree.SKIPPED and path in self.wanted:
                mode |= stat.S_IFLNK if kind == tree.LINK else stat.S_IFREG
                self._found[path] = Version(mode, self._spool, self._spool.size, 0)
                self._extend(path, payload)
                self._unfinished = path
                if kind != tree.FIRST:
                    self._finish(path)
            elif kind != tree.SKIPPED and path not in self._visited:
                raise ProtocolError("a file was sent that was not asked for")
            elif kind == tree.FIRST:
                self._unfinished = path  # A folder that has become a file since it was listed.

    def result(self) -> ChangeSet:
        if self._unfinished is not None or (self.wanted and not self._records):
            raise ProtocolError("the tree was cut short")
        baseline = self._baseline
        nothing = Version(stat.S_IFREG | 0o644, self._spool, 0, 0)
        edits = [
            Edit(path, baseline.version(path), nothing, f"never applied: {why}", unread=True)
            for path, why in self._unread.items()
        ]
        for path, new in self._found.items():
            if path not in self._unread and ((old := baseline.version(path)) or new):
                edits.append(Edit(path, old, new))
        edits = [self._placed(edit) for edit in edits]
        self._differing |= {edit.remade for edit in edits if edit.remade} - self._named
        edits = judged(baseline, edits, folded=self._differing)
        edits += [
            Edit(
                top,
                nothing if baseline.has_files_in(top) else None,
                nothing if top in self._visited else None,
                names.REMADE,
                unread=True,
                ignored=baseline.ignored.folder(top),
                remade=top,
            )
            for top in self._differing
        ]
        edits.sort(key=lambda edit: edit.path)
        above = {folder for edit in edits if edit.new is None for folder in parents(edit.path)}
        staying = frozenset(above & self._visited)
        return ChangeSet(
            baseline.root, edits, staying, baseline.ignored.object_format, baseline.origin
        )

    def _parse(self, folder: str, words: Iterator[str]) -> _Listing:
        prefix = join(folder, "")
        known, rewritten = self._baseline.files.get(folder, {}), self._baseline.rewritten
        files: set[str] = set()
        folders: set[str] = set()
        touched: dict[str, str] = {}
        for word in words:
            state, _, name = word.partition("/")
            if not name:
                return _Listing(files, touched, folders, word == ".")
            if name in files or name in folders:
                continue  # A folder that is being written can list a name twice.
            if state == "=" and name in known and not (rewritten and prefix + name in rewritten):
                files.add(name)
                continue
            if not names.is_name(name) or len(os.fsencode(name)) > names.MAX_NAME:
                raise ProtocolError("a listing had a name that was not plain")
            if name not in known:
                self.count_listing(len(prefix) + 32)  # About what it costs to hold.
            if state == "d":
                folders.add(name)
            else:
                files.add(name)
                touched[name] = state
        raise ProtocolError("a listing was cut short")

    def _take(self, folder: str, listing: _Listing) -> None:
        if not listing.is_whole:
            if not folder:
                raise FumehoodError("/workspace cannot be listed in the sandbox; try again")
            self._leave_unread(folder, "the folder cannot be read")
            return
        self._visited.add(folder)
        if not (top := self._folded(folder, listing)):
            self._compare(folder, listing)
        elif top == folder:
            self._put_off.append((folder, listing))
        else:
            self._glance(top, folder, listing)

    def _compare(self, folder: str, listing: _Listing) -> None:
        baseline, prefix = self._baseline, join(folder, "")
        known = baseline.files.get(folder, {})
        new = listing.touched.keys() - known.keys()
        new.update(name for name in listing.folders if prefix + name not in baseline.files)
        if self._new_paths + len(new) <= MAX_NEW:
            self._new_paths += len(new)
            new.clear()
        elif folder:
            self._leave_unread(folder, f"the sandbox made over {MAX_NEW:,} files; remove some")
        else:
            raise _too_many()
        for name in sorted(listing.folders - new):
            self._enter(prefix + name)
        for name in sorted(listing.touched.keys() - new):
            if baseline.counts_file(prefix + name):
                self._want(prefix + name, listing.touched[name])
        self._note_gone(folder, known.keys() - listing.files)

    def _glance(self, top: str, folder: str, listing: _Listing) -> None:
        prefix, gone_sizes = join(folder, ""), self._gone_sizes or ()
        known = self._baseline.files.get(folder, {})
        if known.keys() != listing.files:
            self._differing.add(top)
        for name, state in listing.touched.items():
            size, old = _size(state), self._baseline.version(prefix + name)
            if size in gone_sizes and self._new_paths < MAX_NEW:
                self._new_paths += name not in known
                self._want(prefix + name, state)
            elif size in gone_sizes:  # Too many to read, and the deleted file could be any.
                self._unread_sizes[prefix + name] = size
                self._differing.add(top)
            elif not old or state[:1] == "?" or size not in (None, old.size):
                self._differing.add(top)
            else:
                self._doubts[prefix + name] = old.size
        if gone_sizes or top not in self._differing:
            for name in sorted(listing.folders):
                self._enter(prefix + name)

    def _note_deletions(self) -> set[int]:
        """Once all but the remade folders have been listed. Returns the deleted files' sizes."""
        baseline = self._baseline
        for folder in baseline.files.keys() - self._visited:
            if self._unread.keys().isdisjoint(parents(f"{folder}/")) and not self._folded(folder):
                self._note_gone(folder, baseline.files[folder])
        gone = (baseline.version(path) for path in self._found.keys() - self.wanted.keys())
        return {old.size for old in gone if old and old.size}

    def _settle_remade(self) -> None:
        for folder in self._baseline.files.keys() - self._visited:
            if self._baseline.files[folder] and (top := self._folded(folder)):
                self._differing.add(top)
        for path, size in self._doubts.items():
            if self._top(path.rpartition("/")[0]) not in self._differing:
                self._want(path, str(size))

    def _enter(self, path: str) -> None:
        if path in self._baseline.files:
            self.folders.append(path)
        elif self._baseline.counts_folder(path):
            if path.count("/") + 1 >= MAX_DEPTH or len(os.fsencode(path)) > names.MAX_PATH:
                self._leave_unread(path, "the folder is nested too deeply")
            else:
                self.folders.append(path)

    def _want(self, path: str, state: str) -> None:
        old, size = self._baseline.version(path), _size(state)
        most = max(self._largest, old.size if old else 0)
        if state[:1] == "?":
            self._leave_unread(path, "it cannot be read; give it mode 644", size)
        elif (size := size or 0) > most and size <= self._options.disk:
            self._leave_unread(path, self._over_max_file(), size)
        else:
            self.wanted[path], self._wanted_sizes[path] = most, size
            self._found[path] = None  # Unless it is still there when it is fetched.

    def _keep_within_disk(self) -> None:
        """The largest go first, so that what filled the disk does not crowd out the edits."""
        sizes = self._wanted_sizes
        total = 0
        for path in sorted(sizes, key=sizes.__getitem__):
            if (total := total + sizes[path]) > self._options.disk:
                del self.wanted[path], self._found[path]
                self._leave_unread(path, "the changes are over `disk` in all", sizes[path])

    def _leave_unread(self, path: str, why: str, size: int | None = None) -> None:
        """With no `size`, anything could be there."""
        self._unread[path], self._unread_sizes[path] = why, size

    def _note_gone(self, folder: str, gone: Iterable[str]) -> None:
        for name in gone:
            if self._baseline.counts_file(path := join(folder, name)):
                self._found[path] = None

    def _placed(self, edit: Edit) -> Edit:
        """With the remade folder that holds it. A deletion may be half of a move that is unread."""
        if edit.old and edit.old.size and not edit.new:
            by_size = self._unread_by_size
            if place := by_size.get(edit.old.size) or by_size.get(None):
                edit = edit._replace(risk=f"it may have moved to {place!r}, which is never applied")
        top = self._top(edit.path.rpartition("/")[0])
        return edit._replace(remade=top) if top else edit

    @cached_property
    def _unread_by_size(self) -> dict[int | None, str]:
        return {size: path for path, size in self._unread_sizes.items()}

    def _top(self, folder: str, listing: _Listing | None = None) -> str | None:
        """The outermost remade folder that `folder` is, or is in."""
        if folder not in self._tops:
            top = self._top(folder.rpartition("/")[0])
            now = (listing.files, listing.folders) if listing else ((), ())
            self._tops[folder] = top or (folder if self._baseline.is_remade(folder, *now) else None)
        return self._tops[folder]

    def _folded(self, folder: str, listing: _Listing | None = None) -> str | None:
        """The same, unless it was named."""
        top = self._top(folder, listing)
        return None if top in self._named else top

    def _extend(self, path: str, payload: memoryview) -> None:
        if path not in self._unread and (version := self._found.get(path)):
            if version.size + len(payload) > self.wanted[path]:
                self._leave_unread(path, self._over_max_file())
            elif self._spool.size + len(payload) > self._room:
                self._leave_unread(path, "the host's disk has no room for it; free some")
            else:
                self._spool.append(payload)
                self._found[path] = version._replace(size=version.size + len(payload))

    def _finish(self, path: str) -> None:
        self._unfinished = None
        version = self._found.get(path)
        if version and (path in self._unread or same(self._baseline.version(path), version)):
            self._spool.take_back(version)
            del self._found[path]

    def _over_max_file(self) -> str:
        return f"it is over {format_size(self._largest)}; raise `max_file`"

    def _most_records(self) -> int:
        return len(self.wanted) + len(self._visited) + len(self._unread)


def _size(state: str) -> int | None:
    digits = state.removeprefix("?")
    return int(digits) if digits.isascii() and digits.isdigit() and len(digits) < 20 else None


def _too_many() -> FumehoodError:
    return FumehoodError(
        f"the sandbox made too many files to review (the limits are {MAX_NEW:,}, and "
        f"{format_size(MAX_LISTING)} of names); remove some, or move them to /tmp"
    )


def _words(answer: bytes) -> Iterator[str]:
    """A piece at a time, since a list of very many short words would take far more memory."""
    start = 0
    while start < len(answer):
        end = answer.rfind(b"\0", start, start + (1 << 16))
        if end < 0:
            raise ProtocolError("a word of a listing had no end")
        yield from os.fsdecode(answer[start:end]).split("\0")
        start = end + 1
