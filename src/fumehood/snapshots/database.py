"""One owner's snapshots, in one SQLite file. Everything here blocks.

A snapshot is a "draft" while it is written, then "ready", then "dead" while it is removed. Each
change is one transaction, and a chunk is only ever added together with its first use and removed
with its last. Whoever writes or reads a snapshot holds a lease on it: a shared lock on a file,
which ends with the process. A draft or a dead snapshot with no lease can be removed.
"""

import errno
import hashlib
import json
import os
import shutil
import sqlite3
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import zstandard

from fumehood import durable, locks
from fumehood.errors import ConfigError, FumehoodError
from fumehood.wire.frames import MAX_PAYLOAD

VERSION = 1
FILE = "snapshots.sqlite"
HEADROOM = 64 << 20
"""What a draft leaves free, for its own removal and for all else on the disk."""

_BUSY_SECONDS = 120.0
_PURGE_STEP = 256  # Chunks to a transaction, so that removal blocks no one.
_ROOM_TO_DROP = 512 << 10  # To remove a chunk, SQLite first logs the pages that fill its place.
_RESERVE = 4 << 20
_SCHEMA = f"""
PRAGMA page_size = 16384;
PRAGMA auto_vacuum = INCREMENTAL;
PRAGMA journal_mode = WAL;
BEGIN IMMEDIATE;
CREATE TABLE snapshots (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, state TEXT NOT NULL,
    name TEXT UNIQUE, source TEXT, storage TEXT, created REAL NOT NULL, used REAL NOT NULL,
    expiry REAL, size INTEGER, files INTEGER, backend TEXT NOT NULL, beyond_files TEXT, origin TEXT
);
CREATE TABLE pages (
    snapshot INTEGER, place INTEGER, digest BLOB NOT NULL, data BLOB NOT NULL,
    PRIMARY KEY (snapshot, place)
);
CREATE TABLE chunks (
    number INTEGER PRIMARY KEY, digest BLOB NOT NULL UNIQUE, size INTEGER NOT NULL,
    data BLOB NOT NULL
);
CREATE TABLE uses (snapshot INTEGER, chunk INTEGER, PRIMARY KEY (snapshot, chunk)) WITHOUT ROWID;
CREATE INDEX uses_by_chunk ON uses (chunk);
CREATE TABLE pins (holder TEXT PRIMARY KEY, snapshot INTEGER NOT NULL);
PRAGMA user_version = {VERSION};
COMMIT;
"""
_EXPIRES = "CASE WHEN number NOT IN (SELECT snapshot FROM pins) THEN used + expiry END"
_ROWS = f"SELECT *, {_EXPIRES} AS expires FROM snapshots WHERE"
_DUE = "CASE state WHEN 'ready' THEN used + expiry ELSE 0 END"
_UNWANTED = f"{_DUE} < :now AND (state != 'ready' OR {_EXPIRES} < :now)"
# Each new snapshot tidies up, which must not read every row. Older stores get it at their next one.
INDEX = f"CREATE INDEX IF NOT EXISTS snapshots_by_due ON snapshots ({_DUE})"

Row = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """Times are seconds since 1970."""

    id: str
    name: str | None
    source: str | None
    """The name of the sandbox that it was taken from."""
    created: float
    used: float
    expires: float | None
    """None if it has no expiry, or while a sandbox needs it."""
    size: int
    """Bytes of data in its files, before sharing and compression."""
    files: int
    backend: str
    beyond_files: str | None
    """What the back end kept as well: "root" or "memory"."""


def snapshot_of(row: Mapping[str, Any]) -> Snapshot:
    return Snapshot(**{field.name: row[field.name] for field in fields(Snapshot)})


def digest_of(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def expand(packed: bytes, decompressor: zstandard.ZstdDecompressor) -> bytes | None:
    """A chunk or a page, or None if `packed` is damaged or would grow larger than either."""
    with suppress(zstandard.ZstdError):
        if 0 < zstandard.frame_content_size(packed) <= MAX_PAYLOAD:
            return decompressor.decompress(packed)
    return None


class Database:
    """One connection, with the leases that it has taken."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        """`stack` closes it, and ends its leases."""
        if os.name != "posix":
            raise ConfigError("snapshots need Linux or macOS; use WSL")
        self._stack = stack
        self._leases = folder / "leases"
        self._decompressor = zstandard.ZstdDecompressor()
        for needed in (folder.parent, folder, self._leases):
            needed.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._reserve = folder.parent / "reserve"
        if self._room() < _RESERVE:  # Even to read, or to remove, takes room.
            self._reserve.unlink(missing_ok=True)
        self.sql = sql = sqlite3.connect(folder / FILE, timeout=_BUSY_SECONDS, isolation_level=None)
        stack.callback(sql.close)
        with locks.holding_folder(folder):  # SQLite does not wait its turn to enter WAL mode.
            (version,) = sql.execute("PRAGMA user_version").fetchone()
            if not version:
                sql.executescript(_SCHEMA)
                durable.sync(*folder.parents[:2])
        if version > VERSION:
            raise FumehoodError(
                f"the snapshots in {str(folder)!r} are from a newer fumehood (format {version});"
                " upgrade fumehood"
            )
        sql.execute("PRAGMA secure_delete = OFF")  # Freed pages are cut off the file anyway.

    def check_room(self) -> None:
        """Before anything is added."""
        if self._room() < HEADROOM:
            raise OSError(errno.ENOSPC, "the disk is full")
        if not self._reserve.exists():
            self._reserve.write_bytes(os.urandom(_RESERVE))  # Zeros might be compressed away.

    @contextmanager
    def transaction(self, *, durable: bool = True) -> Iterator[sqlite3.Connection]:
        """One that is `durable` also brings all those before it to the disk."""
        self.sql.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
        self.sql.execute("BEGIN IMMEDIATE")
        try:
            yield self.sql
            self.sql.execute("COMMIT")
        finally:
            if self.sql.in_transaction:
                self.sql.execute("ROLLBACK")

    def rows(self, condition: str, **values: object) -> list[Row]:
        cursor = self.sql.execute(f"{_ROWS} {condition}", values)
        names = [column[0] for column in cursor.description]
        return [dict(zip(names, row, strict=True)) for row in cursor]

    def look_up(self, reference: str) -> Row | None:
        found = self.rows("state = 'ready' AND (id = :it OR name = :it)", it=reference)
        return found[0] if found else None

    def find(self, reference: str) -> Row:
        if row := self.look_up(reference):
            return row
        raise missing(reference)

    def all(self) -> list[Snapshot]:
        return [snapshot_of(row) for row in self.rows("state = 'ready' ORDER BY number")]

    def hold(self, reference: str) -> Row | None:
        """The snapshot, which stays whole until this database is closed, even if it is deleted."""
        if row := self.look_up(reference):
            self.lease(row["id"])
            return self.look_up(row["id"])
        return None

    def use(self, reference: str) -> Row:
        """Hold it, and start its expiry again."""
        if not (row := self.hold(reference)):
            raise missing(reference)
        # A full disk must not keep anyone from reading.
        with suppress(sqlite3.OperationalError), self.transaction() as sql:
            sql.execute("UPDATE snapshots SET used = ? WHERE id = ?", (time.time(), row["id"]))
        return row

    def latest_of(self, storage: str) -> str | None:
        """The last snapshot that was taken of this storage, or else the one that it came from."""
        found = self.rows(
            "state = 'ready' AND (storage = :it OR number IN"
            " (SELECT snapshot FROM pins WHERE holder = :it)) ORDER BY number DESC LIMIT 1",
            it=storage,
        )
        return found[0]["id"] if found else None

    def pages(self, snapshot: Row) -> Iterator[bytes]:
        query = "SELECT digest, data FROM pages WHERE snapshot = ? AND place = ?"
        place = 0
        while found := self.sql.execute(query, (snapshot["number"], place)).fetchone():
            yield self._verified(snapshot, *found)
            place += 1

    def chunk(self, snapshot: Row, digest: bytes) -> tuple[bytes, bytes]:
        """Its bytes, and the same compressed."""
        # By the row's own digest too, since a damaged index could lead to another sound chunk.
        number = "SELECT number FROM chunks WHERE digest = ?"
        query = f"SELECT digest, data FROM chunks WHERE number = ({number})"
        found, packed = self.sql.execute(query, (digest,)).fetchone() or (b"", b"")
        return self._verified(snapshot, digest, packed if found == digest else b""), packed

    def delete(self, reference: str) -> bool:
        with self.transaction():
            if row := self.look_up(reference):
                self._bury(row)
        return row is not None

    def publish(self, id: str, name: str | None, note: object, lasting: bool) -> Snapshot:
        with self.transaction() as sql:
            row = self.find(id)
            if name and (older := self.look_up(name)):
                self._bury(older)
            origin = origin_of(row)
            noted = origin and json.dumps({**origin, "note": note})
            sql.execute(
                "UPDATE snapshots SET name = ?, origin = ?, expiry = ? WHERE id = ?",
                (name, noted, None if lasting else row["expiry"], id),
            )
            return snapshot_of(self.find(id))

    def pin(self, reference: str, holder: str) -> None:
        with self.transaction() as sql:
            number = self.find(reference)["number"]
            self._release(holder)
            sql.execute("INSERT INTO pins VALUES (?, ?)", (holder, number))

    def unpin(self, holder: str) -> None:
        with self.transaction():
            self._release(holder)

    def lease(self, name: str) -> None:
        while not self._lock(name, self._stack, shared=True):
            pass

    def purge(self) -> list[Row]:
        """Remove the data of all that is unwanted and has no lease. `forget` removes their rows."""
        purged = []
        unwanted = {row["id"] for row in self.rows(_UNWANTED, now=time.time())}
        for name in sorted(unwanted.union(os.listdir(self._leases))):
            with ExitStack() as stack:
                if not self._lock(name, stack, shared=False):
                    continue
                if name in unwanted:
                    purged += self._purge(name)
                (self._leases / name).unlink()
        return purged

    def forget(self, snapshot: Row) -> None:
        with self.transaction(durable=False) as sql:
            sql.execute("DELETE FROM snapshots WHERE number = ?", (snapshot["number"],))

    def _purge(self, name: str) -> list[Row]:
        with self.transaction():
            # Again, since it may have been finished, used or pinned meanwhile.
            found = self.rows(f"id = :id AND {_UNWANTED}", id=name, now=time.time())
            for row in found:
                self._bury(row)
        for row in found:
            while self._drop_some(row["number"]):
                pass
        return found

    def _drop_some(self, number: int) -> bool:
        """The newest first, since those at the end of the file leave no gap to fill."""
        step = max(1, min(_PURGE_STEP, self._room() // _ROOM_TO_DROP))
        with self.transaction(durable=False) as sql:
            query = "SELECT chunk FROM uses WHERE snapshot = ? ORDER BY chunk DESC LIMIT ?"
            chunks = sql.execute(query, (number, step)).fetchall()
            sql.executemany(f"DELETE FROM uses WHERE snapshot = {number:d} AND chunk = ?", chunks)
            sql.executemany(
                "DELETE FROM chunks WHERE number = ?"
                " AND NOT EXISTS (SELECT 1 FROM uses WHERE chunk = chunks.number)",
                chunks,
            )
            if not chunks:
                sql.execute("DELETE FROM pages WHERE snapshot = ?", (number,))
        # As a script, since `execute` would stop after one page.
        self.sql.executescript("PRAGMA incremental_vacuum")
        if step < _PURGE_STEP:  # Only this gives the room back.
            with suppress(sqlite3.OperationalError):
                self.sql.execute("PRAGMA wal_checkpoint").fetchall()
        return bool(chunks)

    def _bury(self, row: Row) -> None:
        self.sql.execute("UPDATE snapshots SET state = 'dead', name = NULL WHERE id = :id", row)
        self.sql.execute("DELETE FROM pins WHERE snapshot = :number", row)

    def _release(self, holder: str) -> None:
        """A snapshot was in use for as long as it was pinned."""
        self.sql.execute(
            "UPDATE snapshots SET used = ?"
            " WHERE number IN (SELECT snapshot FROM pins WHERE holder = ?)",
            (time.time(), holder),
        )
        self.sql.execute("DELETE FROM pins WHERE holder = ?", (holder,))

    def _room(self) -> int:
        return shutil.disk_usage(self._leases).free

    def _lock(self, name: str, stack: ExitStack, *, shared: bool) -> bool:
        """False if another has it, or removed the file. Only a shared lock is waited for."""
        path = self._leases / name
        lease = stack.enter_context(locks.opened(path))
        return locks.lock_current(lease, path, shared=shared, wait=shared)

    def _verified(self, snapshot: Row, digest: bytes, packed: bytes) -> bytes:
        data = expand(packed, self._decompressor)
        # zstd's own checksum is several times as quick. What was stored with none is hashed.
        if data is None or not (
            zstandard.get_frame_parameters(packed).has_checksum or digest_of(data) == digest
        ):
            raise FumehoodError(
                f"{snapshot['id']} is damaged on disk; delete it, and import or take it again"
            )
        return data


def origin_of(snapshot: Row) -> dict[str, Any] | None:
    """The options of the sandbox whose back end may hold a capture for this snapshot."""
    return json.loads(snapshot["origin"]) if snapshot["origin"] else None


def missing(reference: str) -> ConfigError:
    return ConfigError(
        f"there is no snapshot {reference!r}; it may have expired: list the snapshots to see"
    )
