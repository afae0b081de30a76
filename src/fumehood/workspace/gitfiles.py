"""Reads a few of git's files as data. Running git could run what a repository's config says.

They are found in the user's folder as it is now, which is what the host would follow.
"""

import os
import re
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress

from fumehood.workspace.folder import is_within, read_start

HOOKS, INCLUDE, PROGRAM = "hooks", "include", "program"

CONFIGS = ("config", "config.worktree")
# What a git folder holds for all of its working trees, and for one of them.
SHARED = """objects refs packed-refs reftable shallow config hooks info logs/refs lfs rr-cache
    remotes git-crypt"""
OWN = """HEAD index sharedindex.* config.worktree info/sparse-checkout logs/HEAD *_HEAD
    MERGE_* BISECT_* rebase-merge rebase-apply sequencer"""

INDEX_BYTES = 1 << 30

_LONGEST_PATH = 4096  # Or names that each add to the last could fill the memory.
_STAT_BYTES = 40
_OBJECT_ID = re.compile(rb"^(?:[0-9a-f]{64}|[0-9a-f]{40})\b", re.MULTILINE)
_SECTION_OR_PATH = re.compile(
    rb"(?im)^[ \t]*\[(\w+)|[#;].*"
    rb'|\b(hookspath|path|fsmonitor)[ \t]*=[ \t]*(?:"([^"\n\0]+)"|([^#;\n\0]+))'
)
_PATH_SETTINGS = {
    b"core.hookspath": HOOKS,
    b"core.fsmonitor": PROGRAM,
    b"include.path": INCLUDE,
    b"includeif.path": INCLUDE,
}

_MOST_LINKS = 40  # As the kernel has it.
_CONFIG_BYTES = 1 << 20


def top_above(folder: str) -> str:
    """The nearest folder with a .git, from this one upwards; failing that, the topmost."""
    while not os.path.lexists(os.path.join(folder, ".git")) and folder != os.path.dirname(folder):
        folder = os.path.dirname(folder)
    return folder


def git_folder(top: str) -> str | None:
    """Where the repository whose working tree is `top` keeps its index."""
    path = os.path.join(top, ".git")
    if os.path.isdir(path):
        return path
    label, _, target = read_start(path, 4096).partition(b":")
    return os.path.join(top, os.fsdecode(target.strip())) if label == b"gitdir" else None


def common_folder(folder: str) -> str:
    """Git's `folder`, or that of the repository which it is a linked working tree of."""
    common = os.fsdecode(read_start(os.path.join(folder, "commondir"), 4096).rstrip(b"\r\n"))
    return os.path.join(folder, common)


def read(folder: str, name: str) -> bytes:
    return read_start(os.path.join(common_folder(folder), name), _CONFIG_BYTES)


def read_indexes(folder: str, most: int = INDEX_BYTES) -> list[bytes]:
    """The index, and the shared parts of a split one, up to `most` bytes in all."""
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    wanted = [name for name in names if name == "index" or name.startswith("sharedindex.")]
    found, room = [], most
    for name in sorted(wanted):
        found.append(read_start(os.path.join(folder, name), room))
        room -= len(found[-1])
    return found


def object_format(config: bytes) -> str:
    return "sha256" if re.search(rb"(?im)^[^\S\n]*objectformat\s*=\s*sha256", config) else "sha1"


def object_ids(data: bytes) -> list[str]:
    """The ids in a loose ref, a detached HEAD or packed-refs."""
    return [found.decode() for found in _OBJECT_ID.findall(data)]


def named_paths(config: bytes) -> Iterator[tuple[str, bytes]]:
    """Each folder of `HOOKS`, config to `INCLUDE` and `PROGRAM` that `config` names."""
    section = b""
    for header, key, quoted, bare in _SECTION_OR_PATH.findall(config):
        section = header.lower() or section
        setting = _PATH_SETTINGS.get(b"%s.%s" % (section, key.lower()))
        if setting and (value := quoted or bare.strip()):
            yield setting, value


def without_work_tree(config: bytes) -> bytes:
    """For a git folder that is shown at another place."""
    return re.sub(rb"(?im)^[ \t]*(?:worktree|bare)[ \t]*=.*\n?", b"", config)


def is_stamp_of(stamp: bytes, info: os.stat_result) -> bool:
    """Whether an index's entry was made from this very file, which no call can forge."""
    seconds, _, _, _, _, inode = struct.unpack_from("!6I", stamp)
    return (seconds, inode) == (info.st_ctime_ns // 10**9 & 0xFFFFFFFF, info.st_ino & 0xFFFFFFFF)


def tracked_paths(index: bytes, object_format: str) -> list[str]:
    return [path for path, _ in index_entries(index, object_format)]


def index_entries(index: bytes, object_format: str) -> Iterator[tuple[str, bytes]]:
    """Each path and its stamp, in version 2, 3 or 4. Raises `ValueError` for anything else."""
    id_bytes = 32 if object_format == "sha256" else 20
    position, name = 12, b""
    try:
        signature, version, count = struct.unpack_from("!4sII", index)
        if signature != b"DIRC" or version not in (2, 3, 4):
            raise ValueError("not an index that is known")
        for _ in range(count):
            stamp, flags = index[position : position + 24], position + _STAT_BYTES + id_bytes
            start = flags + (4 if index[flags] & 0x40 else 2)
            if version == 4:
                # Each name is the one before, less some bytes at its end, plus some.
                dropped = index[start] & 0x7F
                while index[start] & 0x80 and dropped <= len(name):
                    start += 1
                    dropped = (dropped + 1) << 7 | index[start] & 0x7F
                if dropped > len(name):
                    raise ValueError("the index has an impossible name")
                end = index.index(0, start + 1)
                name = name[: len(name) - dropped] + index[start + 1 : end]
                position = end + 1
            else:
                end = index.index(0, start)
                name = index[start:end]
                position += (end - position + 8) & ~7
            if len(name) > _LONGEST_PATH:
                raise ValueError("the index has an impossible name")
            yield os.fsdecode(name), stamp
    except (struct.error, IndexError):
        raise ValueError("the index is cut short") from None


def reached(root: str, path: str) -> Iterator[str]:
    """Each link on the way to the absolute `path`, and then its end, if they are in `root`."""
    place, ahead = "/", path.split("/")[::-1]
    links: list[str] = []
    while ahead and len(links) < _MOST_LINKS:
        step = os.path.normpath(os.path.join(place, ahead.pop()))
        try:
            target = os.readlink(step)
        except (OSError, ValueError):
            place = step
        else:
            links.append(step)
            ahead += target.split("/")[::-1]
            place = "/" if target.startswith("/") else place
    yield from (found[len(root) + 1 :] for found in (*links, place) if is_within(found, root))


def run_by_git(root: str, repositories: Iterable[str]) -> Iterator[str]:
    """The absolute paths of the settings and hooks of these repositories, and of one above."""
    above = top_above(root)
    for top in {above, *(os.path.normpath(os.path.join(root, top)) for top in repositories)}:
        is_bare = os.path.isfile(f"{top}/HEAD")
        if not (git := git_folder(top) or (is_bare and top)):
            continue
        common = common_folder(git)
        configs, hooks = [f"{common}/config", f"{git}/config.worktree"], [f"{common}/hooks"]
        yield f"{git}/commondir"
        seen = set()
        for config in configs:
            yield config
            if (real := os.path.realpath(config)) in seen:
                continue
            seen.add(real)
            for setting, value in named_paths(read_start(real, _CONFIG_BYTES)):
                path = os.path.expanduser(os.fsdecode(value))
                if setting == INCLUDE:
                    configs.append(os.path.join(os.path.dirname(config), path))
                else:
                    hooks.append(os.path.join(top, path))
        for folder in hooks:
            yield folder
            with suppress(OSError):
                yield from [os.path.join(folder, name) for name in os.listdir(folder)]
