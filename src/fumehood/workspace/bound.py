"""The binds for a `direct` or `readonly` workspace, and for its repository if that lies elsewhere.

Such a repository is shown under the same guards as the workspace's own `.git`.
"""

import os
import re
import sys
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from fumehood import errors
from fumehood.backends.base import WORKSPACE
from fumehood.errors import ConfigError
from fumehood.options import Options
from fumehood.workspace import git_settings, git_traces, gitfiles, repository
from fumehood.workspace.folder import is_within, join, parents, read_start, walk
from fumehood.workspace.git_guard import GitGuard
from fumehood.workspace.host_git import GitFailed
from fumehood.workspace.repository import Repository
from fumehood.workspace.withheld import ENVIRONMENT, PRIVATE_KEY, Sieve, Withheld

if TYPE_CHECKING:
    from fumehood.workspace.binds import BindPlan

_ELSEWHERE = "/run/git"
_CONFIG_BYTES = 16 << 20
_BOUND = {
    # These would write to objects/info, which is read-only so that no store can be named there.
    **dict.fromkeys(
        ("gc.writeCommitGraph", "fetch.writeCommitGraph", "repack.updateServerInfo"), "0"
    ),
    "maintenance.auto": "0",  # It would fail at the other working trees, which are read-only too.
    "sparse.expectFilesOutsideOfPatterns": "1",  # Or a withheld file would lose its mark.
    "safe.directory": "*",  # Our stand-in for a `.git` file is not the code's own.
}


class BoundWorkspace:
    """Adds itself to `plan`."""

    def __init__(
        self, plan: "BindPlan", options: Options, root: str, owner: tuple[int, int]
    ) -> None:
        self._plan, self._options, self._root, self._owner = plan, options, root, owner
        self._is_direct = options.workspace_mode == "direct"
        self._targets = {root: WORKSPACE}
        """Where each of the host's folders is shown."""
        self._scrubbed: dict[str, bytes] = {}
        self._repositories: list[Repository] = []
        self._environments: list[str] = []
        self._guard = GitGuard(root, owner, plan.undo)
        self.withheld = self._survey()

        own = {os.path.relpath(it, root) for it in self._own_folders()} if self._is_direct else ()
        self._show(root, self._guard, self.withheld, own)
        self._show_repositories_elsewhere()
        top = next((it for it in self._repositories if it.top == root), None)
        self.git_settings = git_settings.of(root, top.git_dir if top else None)
        self.git_settings["config"] += git_settings.as_config(_BOUND.items())
        for found in self._repositories:
            with suppress(GitFailed):
                self._hide_withheld_from(found)
                self._lend_objects(found)
        if top and self._is_direct:
            self._give_own_config(top)
        for folder in self._environments if self._is_direct else ():
            self._keep_whole(folder)

    def _survey(self) -> list[Withheld]:
        root, refused = self._root, []
        sieve = Sieve(str(self._options.workspace), self._options.withhold)
        for folder, entries in walk(root):
            sieve.sift(folder, entries)
            for entry in entries or ():
                if entry.name == "pyvenv.cfg" and folder:
                    self._environments.append(f"{root}/{folder}")
                if entry.name != ".git":
                    continue
                if self._is_direct:
                    self._guard.add(entry.path)
                try:
                    self._repositories += filter(None, [repository.at(os.path.dirname(entry.path))])
                except repository.Unproven as why:
                    if entry.is_file(follow_symlinks=False):
                        reason = f"git cannot be given its repository: {why}"
                        refused.append(Withheld(join(folder, ".git"), reason))
        for top in {root, *(it.top for it in self._repositories)} if self._is_direct else ():
            self._guard.add_outer(top)
        return [*sieve.found(), *refused]

    def _own_folders(self) -> list[str]:
        """What the host runs as fumehood, or as its Python."""
        python = self._options.python
        prefixes = {sys.prefix, sys.base_prefix, *(python.prefixes if python else ())}
        places = [f"{it}/{name}" for it in prefixes for name in ("bin", "lib", "pyvenv.cfg")]
        found = map(os.path.realpath, (*places, os.path.dirname(errors.__file__)))
        return [it for it in found if it.startswith(f"{self._root}/") and os.path.exists(it)]

    def _show(
        self, root: str, guard: GitGuard, withheld: list[Withheld], more: Collection[str] = ()
    ) -> None:
        plan, top = self._plan, self._targets[root]
        plan.show(root, top, self._is_direct, self._owner)
        read_only = {*more, *(os.path.relpath(path, root) for path in guard.read_only)}
        if "." in read_only:
            raise ConfigError(
                f"git takes hooks or settings from all of {root!r}; use workspace_mode='review'"
            )
        # What is withheld for its own name or content would be found again after a move,
        # unless that is to a place which is let in.
        lets_in = any(it.startswith("!") for it in self._options.withhold)
        movable = () if lets_in else (ENVIRONMENT, PRIVATE_KEY)
        held_in_place = [it.path for it in withheld if it.reason not in movable]
        pinned = {up for path in (*read_only, *held_in_place) for up in parents(path) if up}
        for name in sorted(read_only | pinned if self._is_direct else ()):
            target = f"{top}/{name}"
            if plan.is_writable(target) or f"{root}/{name}" in guard.writable:
                plan.show(f"{root}/{name}", target, name not in read_only, self._owner)
        for item in withheld:
            source, target = f"{root}/{item.path}", f"{top}/{item.path}"
            if item._stand_in is None:
                plan.cover(source, target)
            else:  # Git stops if it cannot add to a log. What it adds to this copy is dropped.
                self._scrubbed[source] = item._stand_in
                plan.stand_in(
                    target, item._stand_in, self._is_direct and item.path not in read_only
                )

    def _show_repositories_elsewhere(self) -> None:
        outside = [it for it in self._repositories if not is_within(it.common, self._root)]
        for common in sorted({it.common for it in outside}):
            if self._target(common):
                continue
            self._plan.policy.checked(common, "bind the repository")
            guard, sieve = (
                GitGuard(common, self._owner, self._plan.undo),
                Sieve(common, (), is_git=True),
            )
            for found in outside if self._is_direct else ():
                if is_within(found.common, common):
                    guard.add_repository(found.common, found.git_dir)
            others = []
            for folder, entries in walk(common):
                if folder and entries and any(it.name == ".git" for it in entries):
                    others.append(Withheld(folder, "a working tree"))  # In a bare repository.
                    entries.clear()
                sieve.sift(folder, entries)
            self._targets[common] = f"{_ELSEWHERE}/{len(self._targets)}"
            self._show(common, guard, [*sieve.found(), *others])
        for found in outside:
            git_dir, top = self._target(found.git_dir), self._target(found.top)
            self._stand_in(f"{found.top}/.git", os.fsencode(f"gitdir: {git_dir}\n"))
            if found.git_dir == found.common:
                path = f"{found.common}/config"
                self._stand_in(path, gitfiles.without_work_tree(self._contents(path)))
            else:
                self._stand_in(f"{found.git_dir}/gitdir", os.fsencode(f"{top}/.git\n"))
                self._stand_in(f"{found.git_dir}/commondir", b"../..\n")

    def _hide_withheld_from(self, found: Repository) -> None:
        """Git stops at a file that it cannot read, unless it is told to pass it over."""
        hidden = (f"{self._root}/{it.path}" for it in self.withheld if it._stand_in is None)
        paths = {it[len(found.top) + 1 :] for it in hidden if it.startswith(f"{found.top}/")}
        for path in sorted(paths):
            pattern = re.sub(r"[\\*?[ ]", r"\\\g<0>", path).replace("\n", "?")
            self.git_settings["ignore"] += os.fsencode(f"/{pattern}\n")
        if not (tracked := git_traces.tracked(found.git_dir, paths) if paths else []):
            return
        if self._is_direct:
            git_traces.pass_over(found.git_dir, tracked)
        elif target := self._target(f"{found.git_dir}/index"):
            copy = self._plan.private_path()
            git_traces.pass_over_in_copy(found.git_dir, tracked, copy)
            self._plan.show(copy, target, False, None)

    def _lend_objects(self, found: Repository) -> None:
        if borrowed := found.borrowed_objects():
            scratch = self._plan.undo.enter_context(borrowed[0])
            os.chmod(packs := f"{scratch.path}/objects/pack", 0o755)
            for name in borrowed[1]:
                os.chmod(f"{scratch.path}/{name}", 0o444)
            self._targets[packs] = store = f"{_ELSEWHERE}/{len(self._targets)}"
            self._plan.show(packs, f"{store}/pack", False, None)
            self._stand_in(f"{found.common}/objects/info/alternates", os.fsencode(f"{store}\n"))

    def _give_own_config(self, found: Repository) -> None:
        """Git replaces the file that its config links to, where it cannot replace a mount."""
        path = f"{found.common}/config"
        if not ((target := self._target(path)) and (held := self._plan.at(target))):
            return
        own = git_traces.lend_config(found.common, self._contents(path), self._owner)
        self._plan.undo.callback(git_traces.take_back_config, own)
        os.symlink(os.path.basename(own), link := self._plan.private_path())
        info = os.lstat(link)
        as_link = replace(held, source=link, identity=(info.st_dev, info.st_ino), owner=None)
        self._plan.put(replace(held, instead=(as_link,)))

    def _keep_whole(self, environment: str) -> None:
        """A tool remakes an environment that does not run here, which breaks it on the host."""
        from fumehood.backends.native import host_path

        target = str(self._target(environment))
        is_the_hosts = os.fsencode(environment) in read_start(
            f"{environment}/bin/activate", 1 << 16
        )
        if is_the_hosts and not self._plan.at(target) and self._plan.is_writable(target):
            runs = host_path.runs(self._options, f"{environment}/bin/python")
            self._plan.show(environment, target, False, self._owner, instead=() if runs else None)

    def _stand_in(self, source: str, data: bytes) -> None:
        if os.path.isfile(source) and (target := self._target(source)):
            self._scrubbed[source] = data
            self._plan.stand_in(target, data, False)

    def _contents(self, source: str) -> bytes:
        return (
            self._scrubbed[source]
            if source in self._scrubbed
            else read_start(source, _CONFIG_BYTES)
        )

    def _target(self, source: str) -> str | None:
        holders = (it for it in self._targets if is_within(source, it))
        return next((self._targets[it] + source[len(it) :] for it in holders), None)
