"""What has changed in the user's folder, and in its repository, since the sandbox was given it.

As in the guest, a file is read only if its ctime is not before the mark, or its folder has moved.
"""

import os
import stat
from collections.abc import Iterator

from fumehood.workspace import repository
from fumehood.workspace.baseline import Baseline, Mark, host_time
from fumehood.workspace.changes import Edit
from fumehood.workspace.contents import Spool, same
from fumehood.workspace.excerpt import Excerpt
from fumehood.workspace.folder import checked_root, join, parents, walk
from fumehood.workspace.git_copy import settings_for
from fumehood.workspace.host_git import Scratch
from fumehood.workspace.target import Target
from fumehood.workspace.withheld import Sieve

_SENT = ("refs/heads/", "refs/tags/", "refs/remotes/")


class HostEdits:
    """Git's own folders are passed over, and so are those that a tool remakes."""

    def __init__(self, baseline: Baseline) -> None:
        root = checked_root(baseline.root)
        self.mark = Mark(host_time(), {"": os.stat(root).st_ino})
        self.links: list[str] = []
        self._baseline = baseline
        self._sieve = Sieve(root, baseline.withhold)
        self._passed: set[str] = set()
        suspects = set(self._suspects())
        self.withheld = [it for it in self._sieve.found() if it.path not in baseline.hidden]
        self.is_quiet = not (suspects or self.withheld)
        suspects -= {it.path for it in self.withheld}
        self.edits: list[Edit] = []
        """Deletions come first."""
        spool = Spool.temporary()
        with Target(root) as target:
            for path in sorted(suspects):
                found, new = target.status(path), None
                if found and (stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode)):
                    new = target.read(path, found, spool)
                if not same(old := baseline.version(path), new):
                    self.edits.append(Edit(path, old, new))
                elif new:
                    spool.take_back(new)
        self.edits.sort(key=lambda edit: edit.new is not None)

    def _suspects(self) -> Iterator[str]:
        baseline, visited = self._baseline, set()
        for folder, entries in walk(baseline.root):
            visited.add(folder)
            if entries is None:
                self._passed.add(folder)
            else:
                yield from self._in_folder(folder, entries)
        for folder in baseline.files.keys() - visited:
            places = [folder, *parents(folder)]
            if self._passed.isdisjoint(places) and not any(
                it.rpartition("/")[2] == ".git" or baseline.is_remade(it, (), ()) for it in places
            ):
                yield from (join(folder, name) for name in baseline.files[folder])

    def _in_folder(self, folder: str, entries: list[os.DirEntry[str]]) -> Iterator[str]:
        """Leaves in `entries` the folders to go into."""
        baseline, prefix, seen = self._baseline, join(folder, ""), self._baseline.seen
        known = baseline.files.get(folder, {})
        files = {it.name: it for it in entries if not it.is_dir(follow_symlinks=False)}
        folders = [it for it in entries if it.name not in files]
        entries.clear()
        if folder and baseline.is_remade(folder, files, [it.name for it in folders]):
            self._passed.add(folder)
            return
        since = seen.since if seen.inodes.get(folder) == self.mark.inodes[folder] else 0
        touched = [
            it
            for name, it in files.items()
            if name not in known or _ctime(it) >= since or prefix + name in baseline.unsynced
        ]
        chosen = [
            it
            for it in (*folders, *touched)
            if it.name != ".git" and prefix + it.name not in baseline.hidden
        ]
        self._sieve.sift(folder, chosen)
        for entry in chosen:
            if entry.name not in files:
                entries.append(entry)
                self.mark.inodes[prefix + entry.name] = entry.inode()
            elif entry.is_symlink() or entry.is_file():
                self.links += [prefix + entry.name] * entry.is_symlink()
                yield prefix + entry.name
        self._passed.update(prefix + it.name for it in folders if it not in entries)
        yield from (prefix + name for name in known.keys() - files.keys() - {".git"})


def _ctime(entry: os.DirEntry[str]) -> int:
    try:
        return entry.stat(follow_symlinks=False).st_ctime_ns
    except FileNotFoundError:
        return 1 << 64


class HostCommits:
    """The refs that have moved, and a pack of what they newly reach."""

    def __init__(self, baseline: Baseline) -> None:
        self.refs, self.branch, self.bases = baseline.refs, baseline.branch, baseline.bases
        self.moved: dict[str, str] = {}
        self.gone: list[str] = []
        self.pack: str | None = None
        self._scratch: Scratch | None = None
        try:
            found = repository.of(baseline.root) if baseline.has_repository else None
        except repository.Unproven:
            found = None
        self.settings = settings_for(baseline.root, found)
        if found is None or (found.top != baseline.root) != bool(baseline.bases):
            return
        self.refs, self.branch = found.refs(), found.branch()
        if baseline.bases:
            head = self.refs.get("HEAD")
            excerpt = Excerpt(found, baseline.root, [*baseline.bases, *filter(None, [head])])
            self.refs, self.bases = excerpt.refs(self.branch), list(excerpt.real.values())
            self._scratch = excerpt.scratch
        self.moved = {
            name: id
            for name, id in self.refs.items()
            if baseline.refs.get(name) != id and (name == "HEAD" or name.startswith(_SENT))
        }
        self.gone = [it for it in baseline.refs if it.startswith(_SENT) and it not in self.refs]
        if tips := set(self.moved.values()) - baseline.commits:
            scratch = self._scratch = self._scratch or found.scratch()
            packed = scratch.pack(scratch.objects(tips, baseline.commits))
            self.pack = f"{scratch.path}/{packed[0]}"
