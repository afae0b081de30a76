"""Operations on a sandbox's files, and what they return. All of that came from the sandbox."""

import errno
import os
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

from fumehood.backends.base import WORKSPACE
from fumehood.errors import ConfigError
from fumehood.ops import Facts, Operation, Route, Seconds, Stream, Upload, Within
from fumehood.options.values import format_size

Row = list[Any]
ENTRY = (str, str, int, int, float, str)
"""The types in a row for one entry: path, kind, size, mode, time of change, link's target."""
LARGEST = 1 << 62
MOST_EXCHANGED = 10_000

_LONGEST_PATH = 4096
_MOST_ROWS = 1_000_000


@dataclass(frozen=True)
class FileEntry:
    """A file, a folder or a link."""

    path: str
    """Absolute, with the links before its last name resolved."""
    kind: Literal["file", "folder", "link", "other"]
    size: int
    mode: int
    """Its permission bits."""
    modified: float
    """Seconds since the epoch."""
    target: str | None = None
    """What it points to, if it is a link."""

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def is_dir(self) -> bool:
        return self.kind == "folder"


class Transfer(NamedTuple):
    """What an upload or a download copied."""

    files: int
    size: int
    """The bytes in those files."""
    skipped: tuple[str, ...] = ()
    """The first hundred entries that were left out, relative to the folder."""


def entry_of(row: Row) -> FileEntry:
    path, kind, size, mode, modified, target = row
    known: Any = kind if kind in ("file", "folder", "link") else "other"
    return FileEntry(path, known, size, mode, modified, target or None)


def too_large(path: str, max_file: int) -> OSError:
    size = format_size(max_file)
    return OSError(errno.EFBIG, f"File is larger than {size}; raise `max_file`", path)


def absolute(path: str, name: str = "path") -> str:
    """Only the guest can tell where a path leads, so it is the guest that confines it."""
    if not path:
        raise ConfigError("a path is empty; use '.' for /workspace")
    if "\0" in path:
        raise ConfigError("a path has a NUL character; remove it")
    whole = WORKSPACE if path == "." else posixpath.join(WORKSPACE, path)
    if len(whole) > _LONGEST_PATH:
        raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG), path[:200] + "...")
    return whole


def last_name(path: str) -> str:
    return posixpath.basename(posixpath.normpath(path))


def _glob(pattern: str, name: str) -> str:
    if not 0 < len(pattern) <= _LONGEST_PATH:
        raise ConfigError(f"a glob has 1 to {_LONGEST_PATH} characters, as in '**/*.py'")
    return pattern


def _names(joined: bytes | None, name: str) -> bytes | None:
    if joined and joined.count(b"\0") > _MOST_ROWS:
        raise ConfigError(f"one call can name {_MOST_ROWS:,} files; name fewer")
    return joined


def _by_path(files: Mapping[str, bytes], name: str) -> Mapping[str, bytes]:
    return {absolute(path): data for path, data in files.items()}


def _git_files(files: Mapping[str, bytes], name: str) -> Mapping[str, bytes]:
    if not files.keys() <= {"config", "ignore", "attributes"}:
        raise ConfigError("git's settings are its config, ignore and attributes")
    return files


Path = Annotated[str, absolute]
Limit = Annotated[int, Within(1, _MOST_ROWS)]


class Read(Operation[bytes]):
    """Read a file, or at most `size` bytes of it."""

    op, slot = "files.read", "reads"
    path: Path
    offset: Annotated[int, Within(0, LARGEST)] = 0
    size: Annotated[int | None, Within(0, LARGEST, or_none=True)] = None


class Write(Operation[None]):
    """Make or replace files, each all at once."""

    op, event = "files.write", "file.changed"
    files: Annotated[Mapping[str, bytes], _by_path]
    replace: bool = True

    def subjects(self) -> list[Facts]:
        return [
            {"action": "write", "path": path, "size": len(data), "sha256": data}
            for path, data in self.files.items()
        ]


class Stat(Operation[FileEntry]):
    """Describe a file or a folder."""

    op = "files.stat"
    route = Route("GET", "files/stat", "statFile", {"path": "path"})
    path: Path
    follow: bool = True


class List(Operation[tuple[list[Any], bool]]):
    """List a folder: at most `limit` rows like `ENTRY`, and whether there were more."""

    op, slot = "files.entries", "reads"
    path: Path
    limit: Limit


class Search(Operation[tuple[list[Any], bool]]):
    """Find paths, or with `regex` lines: at most `limit` rows, and whether there were more."""

    op, slot = "files.search", "processes"
    path: Path
    glob: Annotated[str, _glob]
    limit: Limit
    timeout: Seconds
    regex: str | None = None
    literal: bool = False
    ignore_case: bool = False


class Watch(Stream[Row]):
    """Give (kind, path, is a folder) for each change. The first only says that it is ready."""

    op, endless = "files.watch", True
    path: Path
    recursive: bool


class Change(Operation[None]):
    """A change to one path, which the function of the same name in `guest/files.py` makes."""

    event = "file.changed"
    path: Path

    def subjects(self) -> list[Facts]:
        return [{"action": self.op.removeprefix("files."), "path": self.path}]


class Mkdir(Change):
    """Make a folder, and those above it."""

    op = "files.mkdir"
    route = Route("POST", "files/mkdir", "makeFolder", {"path": "path"})
    parents: bool = True
    exist_ok: bool = True


class Remove(Change):
    """Remove a file or a folder."""

    op = "files.remove"
    route = Route("DELETE", "files", "removeFile", {"path": "path", "recursive": "recursive"})
    recursive: bool = False


class Move(Change):
    """Move a file or a folder."""

    op = "files.move"
    route = Route("POST", "files/move", "moveFile", {"path": "path", "to": "destination"})
    destination: Path
    """If it ends in a slash, the folder to move into."""

    @property
    def target(self) -> str:
        return self.destination + (last_name(self.path) if self.destination.endswith("/") else "")

    def subjects(self) -> list[Facts]:
        return [{"action": "move", "path": self.path, "destination": self.target}]


class Chmod(Change):
    """Set the permission bits of a file or a folder."""

    op = "files.chmod"
    route = Route("POST", "files/chmod", "chmodFile", {"path": "path", "mode": "mode"})
    mode: Annotated[int, Within(0, 0o777)]
    """Never set-user-id or set-group-id, since the file may be one of the host's."""

    def outcome(self, reply: None) -> Facts:
        return {"change": f"{self.mode:03o}"}


class PutTree(Upload[Transfer]):
    """Unpack a tree stream at `path`. A lone file goes into a folder there as `file_name`."""

    op, event = "files.put_tree", "file.changed"
    path: Path
    file_name: str = ""

    def subjects(self) -> list[Facts]:
        return [{"action": "upload", "path": self.path}]

    def outcome(self, reply: Transfer) -> Facts:
        return {"size": min(max(reply.size, 0), 1 << 60)}


class GetTree(Stream[bytes]):
    """Give the tree stream of `path`, which is hostile."""

    op = "files.get_tree"
    path: Path
    only: Annotated[bytes | None, _names] = None
    """The paths below it that are wanted, each ended by a NUL."""
    max_file: Annotated[int | None, Within(1, LARGEST, or_none=True)] = None
    """A tree is streamed, so a limit of the caller's own costs the supervisor nothing."""


class Survey(Stream[bytes | dict[str, Any]]):
    """For a review: mark the workspace, or look at it. Gives pieces, and then the new mark."""

    op = "files.survey"
    question: Literal["mark", "look"]
    words: bytes
    since: Annotated[int, Within(0, 1 << 64)]
    run: str


class Exchange(Upload[list[int]]):
    """For a review: make edits as `guest/exchange.py` takes them. Gives those that it refused."""

    op, event = "files.exchange", "file.changed"

    def subjects(self) -> list[Facts]:
        return [{"action": "sync", "path": WORKSPACE}]


class ConfigureGit(Operation[None]):
    """Replace these files of ~/.config/git."""

    op = "files.configure_git"
    files: Annotated[Mapping[str, bytes], _git_files]
