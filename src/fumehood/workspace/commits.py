"""Puts a sandbox's commits on a new branch of the user's repository.

The bundle is unpacked and examined in a repository of our own. Only what its tip reaches goes on
from there, and one ref is made. No hook runs, and no file of the working tree changes.
"""

import os
import stat
from collections.abc import Iterator
from typing import Literal, Protocol

from fumehood.errors import ConfigError
from fumehood.options.values import format_size, quoted
from fumehood.workspace import bundles, gitfiles, repository, risky
from fumehood.workspace.changes import Change
from fumehood.workspace.comparison import MAX_NEW
from fumehood.workspace.folder import parents
from fumehood.workspace.host_git import GitFailed, git, lines

MAX_COMMITS = 10_000
MAX_BYTES = 2 << 30

_SUBMODULE = 0o160000
_KINDS: dict[str, Literal["added", "deleted"]] = {"A": "added", "D": "deleted"}


class Recorder(Protocol):
    """The part of the audit's recorder that is needed here."""

    def check(self) -> None: ...
    def branched(self, ref: str, commit: str) -> None: ...


class Commits:
    """Those of `bundle` that the repository of the workspace `root` lacks."""

    def __init__(self, root: str, bundle: bytes) -> None:
        found = repository.required(root)
        self._root, self._repository, self._scratch = root, found, found.scratch()
        self._known = self._scratch.present(set(found.refs().values()))
        refs = bundles.take_in(self._scratch, bundle)
        self._tip = _tip_of(refs)
        others = [*refs.values(), *(f"^{it}" for it in (self._tip, *self._known))]
        self.has_others = bool(self._scratch.git("rev-list", "-1", "--stdin", stdin=lines(others)))
        """Whether the bundle has more commits, which its tip does not reach."""
        asked = lines([f"{self._tip}^{{commit}}", *(f"^{it}" for it in self._known)])
        words = ("rev-list", "--reverse", f"--max-count={MAX_COMMITS + 1}", "--pretty=oneline")
        listed = self._scratch.git(*words, "--stdin", stdin=asked, bounded=True).split(b"\n")[:-1]
        if len(listed) > MAX_COMMITS:
            raise ConfigError(f"the sandbox made over {MAX_COMMITS:,} commits; squash some there")
        rows = (line.decode(errors="replace").partition(" ") for line in listed)
        self.subjects = {id: subject[:200] for id, _, subject in rows}
        """By id, oldest first. The sandbox wrote them, so escape them before you show them."""

    def changes(self) -> list[Change]:
        """Each file that any of them touches, by its path in the workspace."""
        top = self._repository.top
        found: dict[str, Change] = {}
        by_git = {it for path in gitfiles.run_by_git(top, ()) for it in gitfiles.reached(top, path)}
        for path, status, mode in self._touched():
            own = os.path.relpath(os.path.join(top, path), self._root)
            reason = risky.by_name(path) or _by_mode(mode)
            reason = reason or (None if by_git.isdisjoint((path, *parents(path))) else risky.GIT)
            kind: Literal["added", "modified", "deleted"] = _KINDS.get(status, "modified")
            if before := found.get(own):
                reason = reason or before.reason
                kind = before.kind if kind == "modified" else kind
            found[own] = Change(own, kind, reason is not None, reason)
            if len(found) > MAX_NEW:
                raise ConfigError(f"the commits touch over {MAX_NEW:,} files; use the diff")
        return [found[path] for path in sorted(found)]

    def put_on(self, branch: str, recorder: Recorder | None) -> None:
        if recorder:
            recorder.check()
        scratch, git_dir, ref = self._scratch, self._repository.git_dir, self._new_ref(branch)
        tip = scratch.one("rev-parse", "--verify", f"{self._tip}^{{commit}}")
        if objects := scratch.objects([tip], self._known, bounded=True):
            sizes = ("cat-file", "--batch-check=%(objectsize)%(rest)")
            ids = lines(line.partition(b" ")[0].decode() for line in objects.split(b"\n")[:-1])
            if sum(map(int, scratch.git(*sizes, stdin=ids, bounded=True).split())) > MAX_BYTES:
                raise ConfigError(f"the commits hold over {format_size(MAX_BYTES)}; use the diff")
            with open(f"{scratch.path}/{scratch.pack(objects, bounded=True)[0]}", "rb") as pack:
                git(git_dir, "index-pack", "--stdin", stdin=pack, writes=True)
        git(git_dir, "update-ref", "-m", "fumehood", "--no-deref", ref, tip, "", writes=True)
        if recorder:
            recorder.branched(f"{self._repository.common}/{ref}", tip)

    def _new_ref(self, branch: str) -> str:
        ref = f"refs/heads/{branch}"
        try:
            if branch in ("HEAD", "@") or branch.startswith("-") or not branch.isprintable():
                raise GitFailed(branch)
            git(None, "check-ref-format", ref)
        except GitFailed:
            raise ConfigError(f"{quoted(branch)} cannot name a branch; use one like fix") from None
        taken = {*self._repository.refs(), self._repository.branch() or ""}
        if any(it in (ref, *parents(ref)) or it.startswith(f"{ref}/") for it in taken - {""}):
            raise ConfigError(f"the branch {quoted(branch)} is taken; name a new one")
        return ref

    def _touched(self) -> Iterator[tuple[str, str, int]]:
        """A path, its status and its new mode. Of a merge, only what none of its parents has."""
        words = ("diff-tree", "--stdin", "-r", "-c", "--root", "--raw", "--no-commit-id", "-z")
        raw = self._scratch.git(*words, "--no-renames", stdin=lines(self.subjects), bounded=True)
        fields = os.fsdecode(raw).split("\0")
        for facts, path in zip(fields[::2], fields[1::2], strict=False):
            yield path, facts[-1], int(facts.lstrip(":").split()[facts.count(":")], 8)


def _tip_of(refs: dict[str, str]) -> str:
    branches = {id: name for name, id in refs.items() if name.startswith("refs/heads/")}
    if "HEAD" not in refs and len(branches) != 1:
        raise ConfigError(
            "the new commits are on several branches or none, and HEAD is not among them; check"
            " one out in the sandbox, or fetch from the bundle"
        )
    return refs.get("HEAD") or next(iter(branches))


def _by_mode(mode: int) -> str | None:
    return {stat.S_IFLNK: "a link, which could point anywhere", _SUBMODULE: "a submodule"}.get(mode)
