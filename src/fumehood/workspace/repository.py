"""Finds a working tree's repository, where that may lie outside the workspace.

An earlier sandbox may have written a `.git` file, and all that it points to. So a pointer counts
only if the repository at its end names this working tree, and no link in a git folder is followed.
What such a sandbox can forge then leads only to what it wrote itself.
"""

import os
import re
import stat
from contextlib import suppress
from typing import NamedTuple

from fumehood.errors import ConfigError
from fumehood.workspace import gitfiles
from fumehood.workspace.folder import join, read_start, walk
from fumehood.workspace.host_git import NO_CONFIG, GitFailed, Scratch, git, lines

_FOLLOWED = """HEAD commondir index objects objects/info objects/pack refs packed-refs
    reftable logs shallow""".split()  # noqa: SIM905
_ALL_FOLLOWED = ("refs/", "logs/", "reftable/")
_MOST_CONFIGS = 100
_MOST_BYTES = 1 << 28
# From git 2.54, this setting can name a folder too.
_REFS_ELSEWHERE = re.compile(rb"(?im)\brefstorage[ \t]*=(?![ \t]*(?:files|reftable)[ \t\r]*$)")
_REF = re.compile(rb"(?m)^([0-9a-f]{40,64}) (refs/\S+)")
_WORK_TREE = re.compile(rb'(?im)^[ \t]*worktree[ \t]*=[ \t]*"?([^"\r\n]+)')


class Unproven(Exception):
    """Says why a repository is not taken for a working tree's own."""


class Repository(NamedTuple):
    """All three are real paths."""

    top: str
    git_dir: str
    """Where this working tree's HEAD and index are."""
    common: str
    """Where the objects, the refs and the config are."""

    @property
    def object_format(self) -> str:
        return gitfiles.object_format(self.read("config"))

    @property
    def has_reftable(self) -> bool:
        return os.path.isdir(f"{self.common}/reftable")

    def read(self, name: str) -> bytes:
        return read_start(f"{self.common}/{name}", _MOST_BYTES)

    def branch(self) -> str | None:
        """The whole name of the one that is checked out."""
        head = read_start(f"{self.git_dir}/HEAD", 4096)
        if self.has_reftable:
            head = b""
            with suppress(GitFailed):
                head = b"ref: " + git(self.git_dir, "symbolic-ref", "--quiet", "HEAD")
        return os.fsdecode(head[4:].strip()) if head.startswith(b"ref:") else None

    def refs(self) -> dict[str, str]:
        """The id of each, and of HEAD."""
        packed, head = self.read("packed-refs"), read_start(f"{self.git_dir}/HEAD", 4096)
        if self.has_reftable:
            with suppress(GitFailed):
                head = packed = git(self.git_dir, "show-ref", "--head")
        found = {os.fsdecode(name): id.decode() for id, name in _REF.findall(packed)}
        for folder, entries in walk(f"{self.common}/refs"):
            for entry in entries or ():
                for id in gitfiles.object_ids(read_start(entry.path, 80)):
                    found[f"refs/{join(folder, entry.name)}"] = id
        branch = self.branch()
        tip = found.get(branch) if branch else next(iter(gitfiles.object_ids(head)), None)
        return found | {"HEAD": tip} if tip else found

    def scratch(self) -> Scratch:
        return Scratch([f"{self.common}/objects"], self.object_format, self.read("shallow"))

    def borrowed_objects(self) -> tuple[Scratch, list[str]] | None:
        """A pack of what its own refs reach in the stores that it borrows from, if any."""
        named = os.fsdecode(self.read("objects/info/alternates")).splitlines()
        stores = [os.path.join(self.common, "objects", it) for it in named if it[:1] not in "#"]
        if not stores:
            return None
        everything = ("--single-worktree", "--all", "--reflog", "--indexed-objects")
        listing = ("--objects", "--no-object-names", "--missing=allow-any")
        reached = git(self.git_dir, "rev-list", *everything, *listing).decode().split()
        # None of its own: a `git gc` drops the objects that it finds in a borrowed store.
        scratch = Scratch(stores, self.object_format)
        return scratch, scratch.pack(lines(scratch.present(reached)))


def at(top: str) -> Repository | None:
    """The repository whose working tree is the real path `top`. It may raise `Unproven`."""
    named = gitfiles.git_folder(top)
    if not named or "\0" in named or not os.path.lexists(f"{named}/HEAD"):
        return None
    git_dir = os.path.realpath(named)
    common = checked_common(git_dir)
    if git_dir != f"{top}/.git" and not _names(git_dir, top):
        raise Unproven(f"it leads to {git_dir!r}, which does not know this folder")
    return Repository(top, git_dir, common)


def checked_common(git_dir: str) -> str:
    """Where that real path's objects are, if the host's git may be run there. Or `Unproven`."""
    # Git must not read either of these files otherwise than we do, or it could go elsewhere.
    if not re.fullmatch(rb"[^\0]{0,4000}", read_start(f"{git_dir}/commondir", 4096)):
        raise Unproven("its commondir holds no path")
    common = os.path.realpath(gitfiles.common_folder(git_dir))
    config = read_start(os.path.realpath(f"{common}/config"), _MOST_BYTES)
    if len(config) == _MOST_BYTES or _REFS_ELSEWHERE.search(config):
        raise Unproven("its config may keep its refs elsewhere")
    if common != git_dir and f"{common}/worktrees" != os.path.dirname(git_dir):
        raise Unproven(f"it leads on to {common!r}, which has no such working tree")
    # Any folder may have one called `worktrees`, and a workspace in that.
    if not (os.path.isfile(f"{common}/HEAD") and os.path.isdir(f"{common}/objects")):
        raise Unproven(f"{common!r} is no repository")
    for folder in {git_dir, common}:
        _check_files(folder)
    _check_includes([f"{common}/config", f"{git_dir}/config.worktree"])
    return common


def of(root: str) -> Repository | None:
    """The one that the workspace is, or is a subfolder of."""
    top = gitfiles.top_above(root)
    found = at(top)
    # Anyone can make a repository in a folder such as /tmp. Git has the same rule.
    is_own = top == root or (found and os.stat(found.git_dir).st_uid == os.stat(root).st_uid)
    return found if is_own else None


def required(root: str) -> Repository:
    try:
        if found := of(root):
            return found
    except Unproven as why:
        raise ConfigError(f"cannot use the .git of {root!r}: {why}; use the diff") from None
    raise ConfigError(f"{root!r} is in no git repository; use the diff")


def _names(git_dir: str, top: str) -> bool:
    """A linked working tree and a submodule are named. Otherwise, the index knows a file of it.

    Only one at its top counts: code can move a folder, and the files in that keep their stamps.
    """
    config = b"\n".join(read_start(f"{git_dir}/{it}", 1 << 20) for it in gitfiles.CONFIGS)
    back = read_start(f"{git_dir}/gitdir", 4096).strip()
    for path in (*_WORK_TREE.findall(config), *[os.path.dirname(back)] * bool(back)):
        if os.path.normpath(os.path.join(git_dir, os.fsdecode(path))) == top:
            return True
    object_format = gitfiles.object_format(config)
    for index in gitfiles.read_indexes(git_dir):
        with suppress(ValueError):
            for path, stamp in gitfiles.index_entries(index, object_format):
                with suppress(OSError):
                    if "/" not in path and gitfiles.is_stamp_of(stamp, os.lstat(f"{top}/{path}")):
                        return True
    return False


def _check_files(git_dir: str) -> None:
    for folder, entries in walk(git_dir):
        for entry in entries or ():
            path = join(folder, entry.name)
            if entry.is_symlink() and (path in _FOLLOWED or path.startswith(_ALL_FOLLOWED)):
                raise Unproven(f"git would follow the link {entry.path!r}")
            if not entry.is_file(follow_symlinks=False):
                _check_kind(entry.path)
        if entries and not folder:
            entries[:] = [it for it in entries if it.name in (*_FOLLOWED, "info")]


def _check_includes(configs: list[str]) -> None:
    for number, path in enumerate(configs):
        if number > _MOST_CONFIGS:
            raise Unproven(f"its config includes over {_MOST_CONFIGS} files")
        _check_kind(path)
        if b"include" in (config := read_start(os.path.realpath(path), _MOST_BYTES)).lower():
            named = (os.path.join(os.path.dirname(path), it) for it in _includes(config))
            configs += [it for it in dict.fromkeys(named) if it not in configs]


def _includes(config: bytes) -> list[str]:
    words = ("--file=-", "--no-includes", "--path", "-z", "--get-regexp", r"^include.*\.path$")
    variables = {**NO_CONFIG, "HOME": os.path.expanduser("~")}
    try:
        rows = os.fsdecode(git(None, "config", *words, stdin=config, config=variables))
    except GitFailed as error:
        if error.code in (None, 1):  # There is no git, or no such setting.
            return []
        raise Unproven("git cannot read its config") from None
    return [row.partition("\n")[2] for row in rows.split("\0")[:-1]][: _MOST_CONFIGS + 1]


def _check_kind(path: str) -> None:
    with suppress(OSError):
        mode = os.stat(path).st_mode
        is_device = stat.S_ISCHR(mode) or stat.S_ISBLK(mode)
        if stat.S_ISFIFO(mode) or (is_device and os.path.realpath(path) != os.devnull):
            raise Unproven(f"git would wait on the pipe or device {path!r}")
