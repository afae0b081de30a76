"""What file calls return. All of it came from the sandbox."""

import posixpath
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, TypeVar

_T = TypeVar("_T")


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


@dataclass(frozen=True)
class FileMatch:
    """A line that `grep` found."""

    path: str
    line: int
    """Counted from 1."""
    text: str
    """Without its ending. Of a very long line, the 2,000 characters around the match."""


@dataclass(frozen=True)
class FileEvent:
    """A change that `watch` saw. After an overflow some were lost, so look at the files again."""

    kind: Literal["created", "modified", "deleted", "overflow"]
    path: str
    """Absolute."""
    is_dir: bool


class Listing(list[_T]):
    """A list that says whether it was cut short."""

    def __init__(self, items: Iterable[_T] = (), truncated: bool = False) -> None:
        super().__init__(items)
        self.truncated = truncated
