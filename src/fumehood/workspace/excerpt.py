"""A repository for a workspace that is a subfolder of one. It has nothing of what lies beside it.

Its history is one commit for each state of the folder that it has been given. Commits made on those
are put back onto the real ones, with the folder in its place.
"""

import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

from fumehood.workspace import bundles
from fumehood.workspace.folder import parents, read_start
from fumehood.workspace.host_git import GitFailed, lines
from fumehood.workspace.repository import Repository

MAX_COMMITS = 1000

_NOBODY = "fumehood sandbox <sandbox@fumehood.invalid>"
_MOST_BYTES = 1 << 20


class Excerpt:
    """`bases` are the real commits that it has been given, oldest first."""

    def __init__(self, repository: Repository, root: str, bases: list[str]) -> None:
        self.scratch = repository.scratch()
        self.real: dict[str, str] = {}
        """The commit that each of its own stands for, oldest first."""
        self._repository = repository
        self._prefix = os.path.relpath(root, repository.top)
        self._tree = ""
        for base in bases:
            self.add(base)

    def add(self, base: str) -> None:
        """Unless the folder is not in that commit, or is the same as in the one before."""
        asked = os.fsencode(f"{base}:{self._prefix}\n")
        tree, kind, *_ = self.scratch.one("cat-file", "--batch-check", stdin=asked).split()
        if kind != "tree" or tree == self._tree:
            return
        when = self.scratch.one("rev-list", "-1", "--timestamp", base).split()[0]
        head = [f"tree {tree}", *(f"parent {it}" for it in list(self.real)[-1:])]
        head += [f"{role} {_NOBODY} {when} +0000" for role in ("author", "committer")]
        commit = self._commit(lines([*head, "", f"{self._prefix}/ as of {base[:12]}"]))
        self.real[commit], self._tree = base, tree

    def refs(self, branch: str | None) -> dict[str, str]:
        return {name: list(self.real)[-1] for name in ("HEAD", branch) if name and self.real}

    def lay_out(self, staged: bytes, branch: str | None) -> list[str]:
        """Make its git folder, and give the paths in it. `staged` is from `ls-files --stage -z`."""
        scratch, prefix = self.scratch, os.fsencode(f"\t{self._prefix}/")
        own = (it.replace(prefix, b"\t", 1) for it in staged.split(b"\0") if prefix in it)
        scratch.git("update-index", "-z", "--index-info", stdin=b"".join(it + b"\0" for it in own))
        tip = list(self.real)[-1]
        scratch.write("HEAD", lines([f"ref: {branch}" if branch else tip]))
        scratch.write("packed-refs", lines([f"{tip} {branch}"] if branch else []))
        os.mkdir(f"{scratch.path}/info")
        scratch.write("info/exclude", self.inherited(".gitignore", "info/exclude"))
        packs = scratch.pack(scratch.git("rev-list", "--objects", "--indexed-objects", tip))
        return ["HEAD", "config", "index", "packed-refs", "refs", "info/exclude", *packs]

    def inherited(self, name: str, in_git: str) -> bytes:
        """The rules of the files called `name` above it, as far as they reach into it."""
        top = self._repository.top
        texts = [(self._repository.read(in_git), "")]
        for folder in reversed(list(parents(self._prefix))):
            texts.append((read_start(os.path.join(top, folder, name), _MOST_BYTES), folder))
        return lines(
            rule
            for text, folder in texts
            for line in text.decode("utf-8-sig", "surrogateescape").splitlines()
            for rule in _moved(line, self._prefix[len(folder) :].lstrip("/"), name == ".gitignore")
        )

    def put_back(self, bundle: bytes) -> bytes | None:
        """The same commits, as a bundle for the real repository."""
        scratch, new = self.scratch, dict(self.real)
        refs = bundles.take_in(scratch, bundle)
        tips = {name: scratch.one("rev-parse", f"{id}^{{commit}}") for name, id in refs.items()}
        asked = lines([*tips.values(), *(f"^{it}" for it in new)])
        order = ("--topo-order", "--reverse", f"--max-count={MAX_COMMITS + 1}")
        commits = scratch.git("rev-list", *order, "--stdin", stdin=asked, bounded=True).split()
        if len(commits) > MAX_COMMITS:
            raise GitFailed(f"a subfolder's sandbox can give {MAX_COMMITS:,} commits; squash some")
        for commit in map(bytes.decode, commits):
            raw = scratch.git("cat-file", "commit", commit, bounded=True)
            head, _, message = raw.partition(b"\n\n")
            above = [new[it.decode()] for it in re.findall(rb"(?m)^parent (\w+)", head)]
            above = above or list(self.real.values())[-1:]
            # After a merge of the host's later state, what lies beside the folder is the latest.
            outer = self._base_of(above)
            tree = self._spliced(f"{outer}^{{tree}}", self._prefix, head.split()[1].decode())
            kept = re.findall(rb"(?m)^(?:author|committer|encoding) .*\n", head + b"\n")
            start = lines([f"tree {tree}", *(f"parent {it}" for it in above)])
            new[commit] = self._commit(b"".join([start, *kept, b"\n", message]))
        moved = {name: new[id] for name, id in tips.items() if id not in self.real}
        return bundles.make(scratch, moved, self.real.values()) if moved else None

    def _base_of(self, commits: list[str]) -> str:
        """The latest base that these descend from."""
        for base in reversed(self.real.values()):
            asked = lines([base, *(f"^{it}" for it in commits)])
            if not self.scratch.git("rev-list", "-1", "--stdin", stdin=asked):
                return base
        raise GitFailed("a commit of the sandbox descends from nothing that it was given")

    def _spliced(self, outer: str, path: str, inner: str) -> str:
        """The tree `outer`, with `inner` at `path`."""
        name, _, rest = path.partition("/")
        rows = os.fsdecode(self.scratch.git("ls-tree", "-z", outer)).split("\0")[:-1]
        entries = {row.partition("\t")[2]: row.partition("\t")[0] for row in rows}
        tree = self._spliced(entries[name].split()[2], rest, inner) if rest else inner
        entries[name] = f"040000 tree {tree}"
        listing = "".join(f"{entry}\t{name}\0" for name, entry in entries.items())
        return self.scratch.one("mktree", "-z", "--missing", stdin=os.fsencode(listing))

    def _commit(self, raw: bytes) -> str:
        return self.scratch.one("hash-object", "-t", "commit", "-w", "--stdin", stdin=raw)


def _moved(line: str, way: str, is_whole: bool) -> Iterator[str]:
    """A rule, as it reads from the folder `way` below its own. Not whole, it has attributes."""
    pattern, *rest = [line] if is_whole else line.split(None, 1) or [""]
    sign, body = "!" * pattern.startswith("!"), pattern.removeprefix("!")
    if not body.strip() or pattern.startswith("#"):
        return
    if "/" not in body.rstrip("/ "):
        yield line
        return
    names = body.lstrip("/").split("/")
    for step in way.split("/"):
        if names[:1] == ["**"]:
            break
        if not names or not fnmatchcase(step, names.pop(0)):
            return
    if any(names):
        yield " ".join([f"{sign}/{'/'.join(names)}", *rest])
