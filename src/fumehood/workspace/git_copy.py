"""What a reviewed copy needs for git to work in it, beyond the files of the folder.

A working tree whose repository lies elsewhere gets a private `.git` folder with a copy of it.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import NamedTuple

from fumehood.workspace import git_settings, gitfiles, repository
from fumehood.workspace.excerpt import Excerpt
from fumehood.workspace.folder import is_within, join, parents, read_start, walk
from fumehood.workspace.host_git import GitFailed, Scratch, git
from fumehood.workspace.repository import Repository, Unproven
from fumehood.workspace.withheld import Sieve, Withheld

_ALTERNATES = "objects/info/alternates"


class Part(NamedTuple):
    """The paths `only`, of the host's folder `source`, go to `target` in the workspace."""

    source: str
    only: list[str]
    target: str


class GitCopy:
    """`tops` are the folders of the workspace `root` that have a `.git`."""

    def __init__(self, root: str, tops: Iterable[str], sieve: Sieve) -> None:
        self.parts: list[Part] = []
        self.files: dict[str, bytes] = {}
        """To be written after the parts, by path."""
        self.private: set[str] = set()
        """Each `.git` that is ours. The folder's own of that name stays out."""
        self.withheld: list[Withheld] = []
        self.repository: Repository | None = None
        """The workspace's own."""
        self.refs: dict[str, str] = {}
        self.branch: str | None = None
        self.bases: list[str] = []
        """For a subfolder, the real commit that its one commit stands for."""
        self._root = root
        self._scratches: list[Scratch] = []
        for top in dict.fromkeys(("", *tops)):
            if not sieve.withholds(dot_git := join(top, ".git")):
                try:
                    self._add(top, dot_git)
                except (Unproven, GitFailed) as why:
                    self._give_up(dot_git, why)
        self.settings = settings_for(root, self.repository)

    def close(self) -> None:
        self.parts, self.files = [], {}
        for scratch in self._scratches:
            scratch.close()

    def _add(self, top: str, dot_git: str) -> None:
        found = repository.at(f"{self._root}/{top}") if top else repository.of(self._root)
        if found is None:
            return
        if not top:
            self.branch = found.branch()
        if not is_within(found.top, self._root):
            self._add_excerpt(found)
            return
        borrowed = found.borrowed_objects()
        if is_within(found.common, self._root):
            place = os.path.relpath(found.common, self._root)
        else:
            self.private.add(place := dot_git)
            shared = f"{gitfiles.SHARED} {gitfiles.OWN * (found.git_dir == found.common)}"
            self._add_folder(found.common, shared, place)
            if found.git_dir != found.common:
                self._add_folder(found.git_dir, gitfiles.OWN, place)
        if borrowed:
            self._add_scratch(*borrowed, place)
            self.files[f"{place}/{_ALTERNATES}"] = b""
        if not top:
            self.repository, self.refs = found, found.refs()

    def _add_excerpt(self, found: Repository) -> None:
        head = found.refs().get("HEAD")
        excerpt = Excerpt(found, self._root, [head] if head else [])
        if excerpt.real:
            staged = git(found.git_dir, "ls-files", "--stage", "-z")
            self._add_scratch(excerpt.scratch, excerpt.lay_out(staged, self.branch), ".git")
            self.private.add(".git")
            self.repository, self.refs = found, excerpt.refs(self.branch)
            self.bases = list(excerpt.real.values())

    def _add_scratch(self, scratch: Scratch, paths: list[str], target: str) -> None:
        self._scratches.append(scratch)
        self.parts.append(Part(scratch.path, paths, target))

    def _add_folder(self, source: str, wanted: str, target: str) -> None:
        sieve, only, patterns = Sieve(source, (), is_git=True), [], wanted.split()
        above = {folder for pattern in patterns for folder in parents(pattern)}
        for folder, entries in walk(source):
            if entries is None:
                continue
            if folder in above and folder not in patterns:
                entries[:] = [
                    entry
                    for entry in entries
                    if (path := join(folder, entry.name)) in above
                    or any(fnmatchcase(path, pattern) for pattern in patterns)
                ]
            sieve.sift(folder, entries)
            only += [join(folder, it.name) for it in entries if it.is_file() or it.is_dir()]
        stand_ins = {item.path: item._stand_in for item in sieve.found()}
        for name in set(gitfiles.CONFIGS).intersection(only):
            config = stand_ins.get(name) or read_start(f"{source}/{name}", 16 << 20)
            stand_ins[name] = gitfiles.without_work_tree(config)
        self.parts.append(Part(source, [it for it in only if it not in stand_ins], target))
        self.files |= {f"{target}/{it}": data for it, data in stand_ins.items() if data is not None}
        self.withheld += [Withheld(f"{target}/{it.path}", it.reason) for it in sieve.found()]

    def _give_up(self, dot_git: str, why: Exception) -> None:
        """What lies wholly in the workspace is copied like any other file."""
        named = gitfiles.git_folder(os.path.dirname(f"{self._root}/{dot_git}")) or os.sep
        if isinstance(why, GitFailed) or not is_within(os.path.realpath(named), self._root):
            self.withheld.append(Withheld(dot_git, f"git cannot be given its repository: {why}"))


def settings_for(root: str, found: Repository | None) -> dict[str, bytes]:
    """With the attributes that a subfolder has from above it."""
    settings = git_settings.of(root, found.git_dir if found else None)
    if found and found.top != root:
        with suppress(GitFailed):
            above = Excerpt(found, root, []).inherited(".gitattributes", "info/attributes")
            settings["attributes"] += above
    return settings
