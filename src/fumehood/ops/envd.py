"""The file operations that only E2B's API needs. `guest/envd.py` answers most of them."""

from collections.abc import AsyncIterable, Mapping

from fumehood.ops import Facts, Operation, Stream, Upload
from fumehood.ops.files import Limit, Path, Row

ENTRY = (str, int, int, float, str, str, str, int, dict)
"""Path, mode, size, time of change, owner, group, link's target, that target's mode, metadata."""
Owner = tuple[int, int] | None
"""The uid and gid of what is made, if not the code's own. It needs `sudo`."""


class Describe(Operation[Row]):
    """Describe one entry, as a row like `ENTRY`."""

    op, in_process = "envd.describe", True
    path: Path


class List(Operation[tuple[list[Row], bool]]):
    """List a folder to some depth: at most `limit` rows, and whether there were more."""

    op, in_process, slot = "envd.entries", True, "reads"
    path: Path
    depth: int
    limit: Limit


class Store(Upload[tuple[int, str]]):
    """Write a file that is never all in memory. Gives its size and its SHA-256."""

    op, in_process, event = "envd.store", True, "file.changed"
    path: Path
    owner: Owner = None

    def subjects(self) -> list[Facts]:
        return [{"action": "write", "path": self.path}]

    def outcome(self, reply: tuple[int, str]) -> Facts:
        return {"size": reply[0], "sha256": reply[1]}


class MakeFolder(Operation[None]):
    """Make a folder that is not there yet, and those above it."""

    op, in_process, event = "envd.mkdir", True, "file.changed"
    path: Path
    owner: Owner

    def subjects(self) -> list[Facts]:
        return [{"action": "mkdir", "path": self.path}]


class Fetch(Stream[bytes]):
    """Read a file that is never all in memory."""

    op, in_process = "envd.fetch", True
    path: Path


class Label(Operation[None]):
    """Set a file's metadata."""

    op, in_process, event = "envd.label", True, "file.changed"
    path: Path
    metadata: Mapping[str, str]

    def subjects(self) -> list[Facts]:
        return [{"action": "label", "path": self.path}]


class Watch(Stream[Row]):
    """Give (kind, name, entry or []) for each change. The first only says that it is ready."""

    op, in_process, endless = "envd.watch", True, True
    path: Path
    recursive: bool
    entries: bool
    probes: AsyncIterable[bytes]
    """Each is answered by the kind SETTLED, after all that happened before it."""
