"""What must stay read-only in a `direct` workspace, because the host's git would run it."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from fumehood import locks
from fumehood.backends.watchdog import Watchdog
from fumehood.errors import ConfigError
from fumehood.workspace import exact, git_traces, gitfiles
from fumehood.workspace.folder import is_within, read_start

# Git takes its settings and hooks from the folder that this file names. Only a name that exists
# can be made read-only, so while a sandbox lives there is one that names the git folder itself.
_COMMONDIR = "commondir"
_ITSELF = b"./\n"
_LOCK_SECONDS = 2
_UNSEEN_END_SECONDS = 30.0  # For a sandbox to end after its owner, where its processes are hidden.
_CONFIG_BYTES = 1 << 20


class GitGuard:
    """Gathers absolute paths in `read_only`. No folder above one of them may be renamed."""

    def __init__(self, root: str, owner: exact.Owner, undo: ExitStack) -> None:
        self.read_only: set[str] = set()
        self.writable: set[str] = set()
        """Folders that stay so, in one that does not."""
        self._root = root
        self._owner = owner
        self._undo = undo
        self._seen: set[str] = set()
        self._configs: set[tuple[str, str | None]] = set()

    def add(self, dot_git: str) -> None:
        """Guard the repository that `dot_git` is, or points to."""
        work_tree = os.path.dirname(dot_git)
        if os.path.isdir(self._not_a_link(dot_git)):
            self._add_git_folder(dot_git, work_tree)
            return
        self.read_only.add(dot_git)
        named = read_start(dot_git, 4096).removeprefix(b"gitdir:").strip()
        if (folder := self._inside(work_tree, named)) and os.path.isdir(folder):
            self._add_git_folder(folder, work_tree)

    def add_repository(self, common: str, git_dir: str) -> None:
        """Guard a repository that is shown for the sake of a working tree elsewhere."""
        self._add_git_folder(common, None)
        if git_dir != common:
            self.writable.add(git_dir)
            self.read_only.update(
                self._not_a_link(f"{git_dir}/{it}") for it in (_COMMONDIR, "gitdir")
            )
            if b"worktreeconfig" in read_start(f"{common}/config", _CONFIG_BYTES).lower():
                self._add_config(f"{git_dir}/config.worktree", None)
            for module in self._submodules(f"{git_dir}/modules"):
                self._add_git_folder(module, None)

    def add_outer(self, folder: str) -> None:
        """A subfolder or a linked working tree can hold hooks of a repository that is elsewhere."""
        top = gitfiles.top_above(folder)
        if (git := gitfiles.git_folder(top)) is None:
            return
        common = os.path.realpath(gitfiles.common_folder(git))
        if not is_within(common, self._root):
            self._add_config(f"{common}/config", top)
            self._add_config(os.path.realpath(f"{git}/config.worktree"), top)
            self._add_hooks(f"{common}/hooks")

    def _add_git_folder(self, folder: str, work_tree: str | None) -> None:
        # One with no work tree yet is met again through its submodule's `.git` file.
        self._add_config(f"{folder}/config", work_tree)
        if b"worktreeconfig" in read_start(f"{folder}/config", _CONFIG_BYTES).lower():
            self._add_config(f"{folder}/config.worktree", work_tree)
        if folder in self._seen:
            return
        self._seen.add(folder)
        self._add_hooks(f"{folder}/hooks")
        self._hold_commondir(folder)
        if os.path.isdir(f"{folder}/objects"):  # Or code could name a store to borrow from.
            self._not_a_link(f"{folder}/objects")
            self._ensure(f"{folder}/objects/info", None)
        if os.path.lexists(f"{folder}/worktrees"):
            self.read_only.add(self._not_a_link(f"{folder}/worktrees"))
        for module in self._submodules(f"{folder}/modules"):
            self._add_git_folder(module, None)

    def _submodules(self, modules: str) -> Iterator[str]:
        for folder, subfolders, files in os.walk(self._not_a_link(modules)):
            if "HEAD" in files:
                subfolders.clear()
                yield folder

    def _add_config(self, path: str, work_tree: str | None) -> None:
        if (path, work_tree) in self._configs:
            return
        self._configs.add((path, work_tree))
        self._ensure(path, b"")
        for setting, value in gitfiles.named_paths(read_start(path, _CONFIG_BYTES)):
            if setting == gitfiles.HOOKS:
                if work_tree and (hooks := self._inside(work_tree, value)):
                    self._add_hooks(hooks)
            elif setting == gitfiles.PROGRAM:
                if work_tree and os.path.isfile(program := self._inside(work_tree, value) or ""):
                    self.read_only.add(program)
            elif setting == gitfiles.INCLUDE and (
                included := self._inside(os.path.dirname(path), value)
            ):
                self._add_config(included, work_tree)

    def _add_hooks(self, folder: str) -> None:
        self._ensure(folder, None)
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as hooks:
            for hook in hooks:
                if not hook.is_symlink():
                    continue
                for place in gitfiles.reached(self._root, hook.path):
                    if not is_within(path := os.path.join(self._root, place), folder):
                        self._add_script(hook.path, os.path.normpath(path))

    def _add_script(self, hook: str, path: str) -> None:
        if not os.path.lexists(self._not_a_link(path)):
            raise ConfigError(
                f"the git hook {hook!r} links to {path!r}, which is missing, so the code could "
                "supply it; remove the link, or use workspace_mode='review'"
            )
        self.read_only.add(path)

    def _hold_commondir(self, folder: str) -> None:
        """Sandboxes share the file under a lock, and the last to end removes it."""
        path = f"{folder}/{_COMMONDIR}"
        deadline = time.monotonic() + _LOCK_SECONDS
        while True:
            self._ensure(path, _ITSELF)
            with ExitStack() as attempt, suppress(FileNotFoundError):
                parent, name = attempt.enter_context(exact.parent_of(path))
                fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
                attempt.callback(os.close, fd)
                if (named := os.read(fd, 4096)) != _ITSELF:
                    break
                if locks.lock(fd, shared=True) and os.fstat(fd).st_nlink:
                    self._undo.callback(_remove_if_unused, path, held := os.dup(fd))
                    watchdog = Watchdog(_remove_after_owner, path, str(held), keep=[held])
                    self._undo.callback(watchdog.dismiss)
                    return
            if time.monotonic() > deadline:
                raise ConfigError(f"{path!r} is locked; end the other sandbox in that workspace")
            time.sleep(0.01)
        if (common := self._inside(folder, named.strip())) and common not in self._seen:
            self._add_git_folder(common, None)

    def _ensure(self, path: str, content: bytes | None) -> None:
        if not is_within(path, self._root):
            return
        if not os.path.lexists(path):
            exact.make(path, content, self._owner)
        self.read_only.add(self._not_a_link(path))

    def _inside(self, start: str, named: bytes) -> str | None:
        """The path that a setting names, if it is in the workspace."""
        if not named or b"\0" in named:
            return None
        path = os.path.normpath(os.path.join(start, os.path.expanduser(os.fsdecode(named))))
        real = os.path.realpath(path)
        if is_within(path, self._root) and real != path:
            raise _replaceable(path)
        return real if is_within(real, self._root) else None

    def _not_a_link(self, path: str) -> str:
        if os.path.islink(path):
            raise _replaceable(path)
        return path


def _replaceable(path: str) -> ConfigError:
    return ConfigError(
        f"git uses {path!r}, which is reached through a link that the code could replace; "
        "put the real thing there, or use workspace_mode='review'"
    )


def _remove_after_owner(path: str, fd: str) -> None:
    """Not while code may run: a file that is removed loses its mount, and can be made anew."""
    sees_all = os.access("/proc/1/mountinfo", os.R_OK)
    pause = 0.5 if sees_all else _UNSEEN_END_SECONDS
    time.sleep(pause)
    while _is_mounted(path):
        time.sleep(pause := min(2 * pause, _UNSEEN_END_SECONDS))
    _remove_if_unused(path, int(fd))


def _is_mounted(path: str) -> bool:
    """In any process. A table gives only the path within the file system, so compare the ends."""
    wanted = os.fsencode(path).split(b"/")
    for table in Path("/proc").glob("[0-9]*/mountinfo"):
        with suppress(OSError):
            for found in re.findall(rb"(?m)^(?:\S+ ){3}/(\S*commondir) ", table.read_bytes()):
                plain = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), found)
                if (end := plain.split(b"/")[-4:]) == wanted[-len(end) :]:
                    return True
    return False


def _remove_if_unused(path: str, fd: int) -> None:
    try:
        with suppress(OSError), exact.parent_of(path) as (parent, name):
            if locks.lock(fd) and os.path.samestat(
                os.fstat(fd), os.stat(name, dir_fd=parent, follow_symlinks=False)
            ):
                git_traces.tidy(os.path.dirname(path))
                os.unlink(name, dir_fd=parent)
    finally:
        os.close(fd)
