"""Runs the host's git on what a sandbox may have written, so that none of that is run.

Only plumbing is called, in an empty working tree. Hooks, the file system monitor, every transport
and the user's own config are off, and an index is written without the repository's config too.
"""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO

from fumehood.errors import FumehoodError
from fumehood.workspace import gitfiles
from fumehood.workspace.passing import PassingFolder

SECONDS = 600.0

# Not PATH, which may start with a folder that code can write, such as the project's .venv/bin.
_PLACES = """/opt/homebrew/bin /home/linuxbrew/.linuxbrew/bin ~/.nix-profile/bin
    /run/current-system/sw/bin /usr/local/bin /usr/bin /bin"""
_OFF = ("core.hooksPath=/dev/null", "core.fsmonitor=false", "core.bare=false", "gc.auto=0")
_ENVIRONMENT = {
    "PATH": os.defpath,
    "LC_ALL": "C",
    "HOME": os.devnull,  # With none, git stops at a config that includes a file of ~.
    "GIT_ALLOW_PROTOCOL": "",
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_NO_REPLACE_OBJECTS": "1",
    "GIT_OPTIONAL_LOCKS": "0",
}
NO_CONFIG = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_GLOBAL": os.devnull}
# Against bombs: 2 GiB of memory, and no file over 2 GiB (or 4, where a block is 1 KiB).
_BOUNDED = ("/bin/sh", "-c", 'ulimit -d 2097152; ulimit -f 4194304; exec "$@"', "git")
_MOST_OUTPUT = 256 << 20


class GitFailed(FumehoodError):
    """`code` is git's exit code, if it ran to an end."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


def git(
    folder: str | None,
    *words: str,
    stdin: bytes | IO[bytes] = b"",
    config: Mapping[str, str] = NO_CONFIG,
    bounded: bool = False,
    writes: bool = False,
) -> bytes:
    """Its output, for the git `folder`. `config` has the variables that lead to config files.

    `bounded` is for hostile input. One that `writes` does so, for root, as the folder's owner.
    """
    search = ":".join(map(os.path.expanduser, _PLACES.split()))
    if not (program := shutil.which("git", path=search)):
        raise GitFailed("this needs git on the host, in /usr/bin or the like; install it")
    owner = os.stat(folder) if folder and writes and os.geteuid() == 0 else None
    if writes:
        config = {**config, **_without_configured_hooks(folder)}
    with tempfile.TemporaryDirectory() as empty, tempfile.TemporaryFile() as output:
        os.chmod(empty, 0o755)
        places = (f"--git-dir={folder or os.devnull}", f"--work-tree={empty}")
        off = (word for setting in _OFF for word in ("-c", setting))
        try:
            done = subprocess.run(
                [*_BOUNDED * bounded, program, *places, *off, *words],
                input=stdin if isinstance(stdin, bytes) else None,
                stdin=None if isinstance(stdin, bytes) else stdin,
                stdout=output,
                stderr=subprocess.PIPE,
                cwd=empty,
                env={**_ENVIRONMENT, **config},
                timeout=SECONDS,
                user=owner.st_uid if owner else None,
                group=owner.st_gid if owner else None,
                extra_groups=[] if owner and owner.st_uid else None,
            )
        except subprocess.TimeoutExpired:
            raise GitFailed(f"git {words[0]} took over {SECONDS:g} s on the host") from None
        if done.returncode:
            said = done.stderr.decode(errors="replace").strip()[-200:]
            raise GitFailed(f"git {words[0]} failed on the host ({said!r})", done.returncode)
        if os.fstat(output.fileno()).st_size > _MOST_OUTPUT and bounded:
            raise GitFailed(f"git {words[0]} had over 256m to say")
        output.seek(0)
        return output.read()


def update_index(folder: str, flag: str, paths: bytes, copy: str | None = None) -> None:
    """Give a `flag` to the `paths`, in the index of the git `folder` or in a `copy` of it.

    Git runs a filter on each entry that it doubts, and a forged index can name any file at all.
    """
    real = gitfiles.common_folder(folder)
    with tempfile.TemporaryDirectory() as common:
        os.mkdir(f"{common}/refs")
        settings = Path(common, "config")
        settings.write_bytes(_config_for(gitfiles.object_format(gitfiles.read(folder, "config"))))
        for path in (common, f"{common}/refs", settings):
            os.chmod(path, 0o755)
        config = {**NO_CONFIG, "GIT_COMMON_DIR": common, "GIT_OBJECT_DIRECTORY": f"{real}/objects"}
        config["GIT_INDEX_FILE"] = copy or f"{folder}/index"
        words = ("update-index", *["--no-split-index"] * bool(copy), flag, "-z", "--stdin")
        git(folder, *words, stdin=paths, config=config, writes=not copy)


def _config_for(object_format: str) -> bytes:
    if object_format == "sha1":
        return b"[core]\nrepositoryFormatVersion = 0\n"
    return b"[core]\nrepositoryFormatVersion = 1\n[extensions]\nobjectFormat = sha256\n"


def _without_configured_hooks(folder: str | None) -> dict[str, str]:
    """From git 2.54, the config can name hooks too. An empty event takes one's others away."""
    names = os.fsdecode(git(folder, "config", "--list", "--name-only", "-z")).split("\0")
    events = [name for name in names if name.startswith("hook.") and name.endswith(".event")]
    found = {"GIT_CONFIG_COUNT": str(len(events))}
    for number, name in enumerate(events):
        found |= {f"GIT_CONFIG_KEY_{number}": name, f"GIT_CONFIG_VALUE_{number}": ""}
    return found


def lines(words: Iterable[str], end: str = "\n") -> bytes:
    return os.fsencode("".join(f"{word}{end}" for word in words))


class Scratch(PassingFolder):
    """A repository of our own. It reads the objects in `stores`, and writes to none of them."""

    def __init__(self, stores: Iterable[str], object_format: str, shallow: bytes = b"") -> None:
        super().__init__()
        for name in ("refs", "objects/info", "objects/pack"):
            os.makedirs(f"{self.path}/{name}")
        self.write("config", _config_for(object_format))
        self.write("HEAD", b"ref: refs/heads/main\n")
        self.write("objects/info/alternates", lines(stores))
        if shallow:
            self.write("shallow", shallow)

    def write(self, name: str, data: bytes) -> None:
        Path(self.path, name).write_bytes(data)

    def git(self, *words: str, stdin: bytes = b"", bounded: bool = False) -> bytes:
        return git(self.path, *words, stdin=stdin, bounded=bounded)

    def one(self, *words: str, stdin: bytes = b"") -> str:
        """The output of a command that prints one line."""
        return os.fsdecode(self.git(*words, stdin=stdin)).strip()

    def objects(self, tips: Iterable[str], known: Iterable[str], *, bounded: bool = False) -> bytes:
        """A line for each object that `tips` reach and `known` do not."""
        asked = lines([*tips, *(f"^{it}" for it in self.present(known))])
        more = () if bounded else ("--missing=allow-any",)  # A partial clone lacks some.
        return self.git("rev-list", "--objects", *more, "--stdin", stdin=asked, bounded=bounded)

    def present(self, ids: Iterable[str]) -> list[str]:
        found = self.git("cat-file", "--batch-check", stdin=lines(ids)).decode().splitlines()
        return [line.partition(" ")[0] for line in found if not line.endswith(" missing")]

    def pack(self, objects: bytes, *, bounded: bool = False) -> list[str]:
        """Pack those lines' objects. Gives the paths of the pack and its index in this folder."""
        stem = "objects/pack/pack"
        words = ("pack-objects", "--quiet", f"{self.path}/{stem}")
        name = self.git(*words, stdin=objects, bounded=bounded).decode().strip()
        return [f"{stem}-{name}.pack", f"{stem}-{name}.idx"]
