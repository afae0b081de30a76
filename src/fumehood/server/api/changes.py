"""The route that says what has changed in a sandbox's workspace, since a snapshot.

The listings of the two snapshots are sorted, so they are read in step.
"""

import asyncio
import hashlib
import heapq
import itertools
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from fumehood.errors import ConfigError, FumehoodError, RateLimited
from fumehood.long_json import Text
from fumehood.manager import ManagedSandbox
from fumehood.server.api.routes import BOX, route
from fumehood.server.api.schemas import answer, array, given, of, ref
from fumehood.server.tenant import Tenant
from fumehood.snapshots.database import Database, Row
from fumehood.tasks import Tasks
from fumehood.wire import listing
from fumehood.workspace import names, risky
from fumehood.workspace.changes import Edit
from fumehood.workspace.contents import Spool, Version, same
from fumehood.workspace.ignored import Patterns
from fumehood.workspace.patch import readable

_MOST_PATTERNS = 32
_LONGEST_PATTERN = 256
_under_way: WeakKeyDictionary[Tenant, asyncio.Task[Any]] = WeakKeyDictionary()

_diffs = Tasks()
MAX_CHANGES = 1000
MAX_FILE = 1 << 20
"""The largest whose lines are compared."""
MAX_READ = 8 << 20
MAX_RECORDS = 500_000

_NAMELESS = (listing.DATA, listing.DIGEST)


@route(
    "POST",
    BOX + "/diff",
    "diffWorkspace",
    body=given(
        snapshot=str,
        exclude=array(
            of(str, maxLength=_LONGEST_PATTERN),
            "Patterns as in .gitignore.",
            maxItems=_MOST_PATTERNS,
        ),
    ),
    reply=answer(changes=array(ref("Change"), "The first 1,000."), total=int),
)
async def diff(tenant: Tenant, managed: ManagedSandbox, body: dict[str, Any]) -> object:
    """Compare its workspace with a snapshot's, or with an empty one."""
    exclude = body.get("exclude", [])
    if len(exclude) > _MOST_PATTERNS or not all(
        isinstance(it, str) and len(it) <= _LONGEST_PATTERN for it in exclude
    ):
        raise ConfigError(
            f"exclude must be up to {_MOST_PATTERNS} patterns, as in .gitignore, of up to"
            f" {_LONGEST_PATTERN} characters"
        )
    before = (await tenant.find_snapshot(body["snapshot"])).id if "snapshot" in body else None
    # One at a time, since its snapshot is outside the quota.
    if tenant in _under_way:
        raise RateLimited("this key has a diff under way; wait for it")

    _under_way[tenant] = task = _diffs.start_for_caller(_compare(tenant, managed, before, exclude))
    task.add_done_callback(lambda _: _under_way.pop(tenant))
    # It goes on if the client leaves, or nothing would delete that snapshot.
    return await asyncio.shield(task)


async def _compare(
    tenant: Tenant, managed: ManagedSandbox, before: str | None, exclude: list[str]
) -> Any:
    await tenant.snapshots.delete(tenant.scratch_snapshot)
    now = await managed.snapshot(tenant.scratch_snapshot)
    try:
        async with tenant.snapshots.session() as session:
            return await session.run(between, session.database, before, now.id, exclude)
    finally:
        await tenant.snapshots.delete(now.id)


@dataclass
class _File:
    snapshot: Row
    mode: int
    """As git has it."""
    size: int
    target: bytes = b""
    pieces: list[tuple[int, bytes]] = field(default_factory=list)
    """Offsets and digests, if it is small enough to read."""
    fingerprint: bytes = b""

    @property
    def identity(self) -> object:
        return self.mode, self.size, self.target, self.fingerprint


def between(database: Database, before: str | None, after: str, exclude: list[str]) -> Any:
    """The answer to `POST diff`. With no `before`, every file is new. It blocks."""
    patterns, spool = Patterns(exclude), Spool.temporary()
    old_files = _files(database, database.use(before), patterns) if before else iter(())
    new_files = _files(database, database.use(after), patterns)
    both = heapq.merge(
        ((place, 0, file) for place, file in old_files),
        ((place, 1, file) for place, file in new_files),
    )
    changes: list[dict[str, Any]] = []
    total = 0
    for place, found in itertools.groupby(both, lambda it: it[0]):
        sides = {side: file for _, side, file in found}
        old, new = sides.get(0), sides.get(1)
        if old and new and old.identity == new.identity:
            continue
        if len(changes) < MAX_CHANGES:
            path, patch = os.fsdecode(b"/".join(place)), None
            sizes = [file.size for file in sides.values()]
            if max(sizes) <= MAX_FILE and spool.size + sum(sizes) <= MAX_READ:
                edit = Edit(path, _read(database, old, spool), _read(database, new, spool))
                if same(edit.old, edit.new):  # Zeros, where the other has a hole.
                    continue
                patch = _valid("".join(readable(edit)))
            reason = risky.by_name(path)
            changes.append(
                {
                    "path": _valid(path),
                    "kind": "modified" if old and new else "added" if new else "deleted",
                    "risky": reason is not None,
                    "reason": reason,
                    "patch": patch and Text(patch),
                }
            )
        total += 1
    return {"changes": changes, "total": total}


def _files(
    database: Database, snapshot: Row, patterns: Patterns
) -> Iterator[tuple[tuple[bytes, ...], _File]]:
    """Those that count, with the names that lead to each from the workspace."""
    trail: list[bytes] = []
    counts: list[bool] = []
    for (kind, depth, _, _, _, name, _), file in _entries(database, snapshot):
        trail[depth:] = [name]
        if not depth:
            counts[:] = [name == b"workspace"]
            continue
        is_folder = kind == listing.FOLDER
        counts[depth:] = [counts[depth - 1] and _counts(trail[1:], is_folder, patterns)]
        if file and counts[depth]:
            yield tuple(trail[1:]), file


def _counts(trail: list[bytes], is_folder: bool, patterns: Patterns) -> bool:
    path = os.fsdecode(b"/".join(trail))
    if (rest := names.inside_git(path)) is not None:
        return rest == "hooks" if is_folder else names.is_git_setting(path)
    return not patterns.verdict(path, folder=is_folder)


def _entries(database: Database, snapshot: Row) -> Iterator[tuple["listing.Record", _File | None]]:
    """Each entry, once all its pieces have been seen."""
    shared: list[_File] = []
    entry: listing.Record | None = None
    file: _File | None = None
    records = (it for page in database.pages(snapshot) for it in listing.records(page))
    for count, record in enumerate(records):
        if count >= MAX_RECORDS:
            raise FumehoodError(
                f"there are over {MAX_RECORDS:,} files and pieces of files to compare; move some"
                " to /tmp"
            )
        kind, _, mode, _, size, _, payload = record
        if kind in _NAMELESS:
            assert file
            file.fingerprint = hashlib.sha256(
                b"%b%b%d" % (file.fingerprint, payload, size)
            ).digest()
            if file.size <= MAX_FILE:
                file.pieces.append((size, payload))
            continue
        if entry:
            yield entry, file
        entry, file = record, None
        if kind in (listing.FILE, listing.SHARED_FILE):
            file = _File(snapshot, 0o100755 if mode & 0o100 else 0o100644, size)
            shared += [file] * (kind == listing.SHARED_FILE)
        elif kind == listing.OTHER_NAME:
            file = shared[size]
        elif kind == listing.LINK:
            file = _File(snapshot, stat.S_IFLNK, len(payload), payload)
    if entry:
        yield entry, file


def _read(database: Database, file: _File | None, spool: Spool) -> Version | None:
    if file is None:
        return None
    data = bytearray(file.target or file.size)
    for offset, digest in file.pieces:
        piece, _ = database.chunk(file.snapshot, digest)
        data[offset : offset + len(piece)] = piece
    return spool.add(file.mode, [bytes(data)])


def _valid(text: str) -> str:
    """Some languages refuse JSON with half a surrogate pair, as a stray byte would give."""
    return os.fsencode(text).decode(errors="backslashreplace")
