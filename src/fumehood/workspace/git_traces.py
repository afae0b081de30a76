"""What a `direct` workspace's git folder holds while a sandbox lives, and how that is taken back.

The code can rewrite all of it, so nothing in it is trusted with more than the code could do itself.
"""

import glob
import os
import re
import shutil
from collections.abc import Collection
from contextlib import suppress

from fumehood.errors import ConfigError
from fumehood.workspace import exact, git_settings, repository
from fumehood.workspace.folder import parents, read_start
from fumehood.workspace.host_git import GitFailed, git, lines, update_index

_PASSED_OVER = "fumehood-withheld"
_CONFIG = "fumehood-config-"
_MOST_BYTES = 1 << 20
_UPSTREAM = re.compile(r"branch\.([\w./+@-]+)\.merge=(refs/heads/[\w./+@-]+)")


def tracked(git_dir: str, places: Collection[str]) -> list[str]:
    """The files at or under `places` that git would look at."""
    rows = os.fsdecode(git(git_dir, "ls-files", "-t", "-z")).split("\0")
    paths = (row[2:] for row in rows if row.startswith("H "))
    return [path for path in paths if any(it in places for it in (path, *parents(path)))]


def pass_over(git_dir: str, paths: list[str]) -> None:
    """Mark them in the user's own index, until `tidy`. The note comes first, in case of a kill."""
    note, info = f"{git_dir}/{_PASSED_OVER}-{os.urandom(4).hex()}", os.stat(git_dir)
    exact.make(note, words := lines(paths, "\0"), (info.st_uid, info.st_gid))
    _update_index(git_dir, "--skip-worktree", words)


def pass_over_in_copy(git_dir: str, paths: list[str], copy: str) -> None:
    shutil.copy2(f"{git_dir}/index", copy)
    update_index(git_dir, "--skip-worktree", lines(paths, "\0"), copy)
    shutil.copystat(f"{git_dir}/index", copy)
    os.chmod(copy, 0o444)


def lend_config(common: str, config: bytes, owner: exact.Owner) -> str:
    exact.make(path := f"{common}/{_CONFIG}{os.urandom(4).hex()}", config, owner)
    return path


def take_back_config(path: str) -> None:
    """Remove the sandbox's config. Of what it set, only a branch's first upstream is kept."""
    common = os.path.dirname(path)
    with suppress(GitFailed, OSError), exact.parent_of(path) as (parent, name):
        theirs = read_start(path, _MOST_BYTES)
        os.unlink(name, dir_fd=parent)
        if b"merge" in theirs and (more := _upstreams(theirs, f"{common}/config")):
            # Added in place: a file that is replaced loses its guard in every other sandbox.
            flags = os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK
            with open(os.open("config", flags, dir_fd=parent), "wb") as file:
                file.write(b"\n" + more)


def tidy(common: str) -> None:
    """Once the last sandbox in this repository has ended."""
    top = glob.escape(common)
    for path in glob.glob(f"{top}/{_CONFIG}*"):
        take_back_config(path)
    for note in glob.glob(f"{top}/{_PASSED_OVER}*") + glob.glob(
        f"{top}/worktrees/*/{_PASSED_OVER}*"
    ):
        with (
            suppress(GitFailed, OSError, ConfigError, repository.Unproven),
            exact.parent_of(note) as (parent, name),
        ):
            git_dir, noted = os.path.dirname(note), read_start(note, _MOST_BYTES).split(b"\0")
            repository.checked_common(git_dir)
            still = set(git(git_dir, "ls-files", "-z").split(b"\0")).intersection(noted) - {b""}
            _update_index(git_dir, "--no-skip-worktree", b"".join(it + b"\0" for it in still))
            os.unlink(name, dir_fd=parent)


def _update_index(git_dir: str, flag: str, paths: bytes) -> None:
    # Git would follow a link here, and write at its end. The index's time tells it what to doubt.
    before = exact.look(index := f"{git_dir}/index")
    update_index(git_dir, flag, paths)
    os.utime(index, ns=(before.st_atime_ns, before.st_mtime_ns), follow_symlinks=False)


def _upstreams(theirs: bytes, config: str) -> bytes:
    settings = dict(git_settings.parsed(theirs))
    ours = dict(git_settings.parsed(read_start(config, _MOST_BYTES)))
    found: list[tuple[str, str]] = []
    for key, value in settings.items():
        if (match := _UPSTREAM.fullmatch(f"{key}={value}")) and key not in ours:
            remote = settings.get(name := f"branch.{match[1]}.remote", "")
            if name not in ours and (remote == "." or f"remote.{remote}.url" in ours):
                found += [(name, remote), (key, value)]
    # A config is guarded and scrubbed only as far as it is read.
    more = git_settings.as_config(found)
    return more if os.path.getsize(config) + len(more) < _MOST_BYTES // 2 else b""
