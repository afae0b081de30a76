"""Versions of files. Their bytes stay on disk, so that a large workspace costs little memory."""

import os
import stat
import weakref
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fumehood.home import state_folder

CHUNK = 1 << 20


class Spool:
    """A file that grows at its end. It is closed with the last version that points into it."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.size = os.fstat(descriptor).st_size
        weakref.finalize(self, os.close, descriptor).atexit = False

    @classmethod
    def temporary(cls) -> "Spool":
        """One with no name, so a crash leaves nothing. Not in /tmp, which may be memory."""
        import tempfile

        with tempfile.TemporaryFile(dir=state_folder()) as file:
            return cls(os.dup(file.fileno()))

    def append(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            written = os.pwrite(self.descriptor, rest, self.size)
            self.size += written
            rest = rest[written:]

    def take_back(self, last: "Version") -> None:
        """Let the next version have the place of the last."""
        self.size = last.offset

    def add(self, mode: int, chunks: Iterable[bytes]) -> "Version":
        offset = self.size
        for chunk in chunks:
            self.append(chunk)
        return Version(mode, self, offset, self.size - offset)


class Version(NamedTuple):
    """A regular file, or a link with its target for contents. `mode` is as in `os.stat`."""

    mode: int
    spool: Spool
    offset: int
    size: int

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.mode)

    @property
    def git_mode(self) -> int:
        """All of a mode that counts as a change."""
        return stat.S_IFLNK if self.is_link else 0o100755 if self.mode & 0o100 else 0o100644

    def chunks(self) -> Iterator[bytes]:
        end = self.offset + self.size
        for start in range(self.offset, end, CHUNK):
            yield os.pread(self.spool.descriptor, min(CHUNK, end - start), start)

    def read(self, most: int | None = None) -> bytes:
        if most is None:
            return b"".join(self.chunks())
        return os.pread(self.spool.descriptor, min(most, self.size), self.offset)


def same_bytes(one: Version, other: Version) -> bool:
    pairs = zip(one.chunks(), other.chunks(), strict=True)
    return one.size == other.size and all(left == right for left, right in pairs)


def same(one: Version | None, other: Version | None) -> bool:
    if one is None or other is None:
        return one is other
    return one.git_mode == other.git_mode and same_bytes(one, other)
