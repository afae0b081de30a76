"""Rate limits counted across all of one user's processes, as those of the command must be."""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from fumehood import home
from fumehood.backends import owner
from fumehood.errors import FumehoodError
from fumehood.options.rate_limiter import MOST_TENANTS, Limit, Permit

_FILE_NAME = "rate-limits-1.sqlite"  # The number is the format's version.
_LOCK_SECONDS = 5.0
_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS buckets (name TEXT PRIMARY KEY, full_at REAL NOT NULL)",
    "CREATE INDEX IF NOT EXISTS by_time ON buckets (full_at)",
    "CREATE TABLE IF NOT EXISTS live (id TEXT PRIMARY KEY, name TEXT, owner TEXT)",
)


def acquire(limit: Limit, tenant: str | None) -> Permit:
    """Processes share a count when they give the same numbers and the same tenant."""
    path = str(home.state_folder() / _FILE_NAME)
    name = f"{limit.rate} {limit.burst} {limit.max_live} {tenant or ''}"
    place = os.urandom(8).hex()
    with _transaction(path) as db:
        for (daemon,) in db.execute("SELECT DISTINCT owner FROM live").fetchall():
            if owner.is_dead(daemon):
                db.execute("DELETE FROM live WHERE owner = ?", [daemon])
        (live,) = db.execute("SELECT count(*) FROM live WHERE name = ?", [name]).fetchone()
        now = time.time()
        db.execute("DELETE FROM buckets WHERE full_at <= ?", [now])
        row = db.execute("SELECT full_at FROM buckets WHERE name = ?", [name]).fetchone()
        if debt := limit.charge(tenant, row[0] - now if row else 0.0, live):
            db.execute("REPLACE INTO buckets VALUES (?, ?)", [name, now + debt])
            if db.execute("SELECT count(*) FROM buckets").fetchone()[0] > MOST_TENANTS:
                fullest = "SELECT name FROM buckets ORDER BY full_at LIMIT 1"
                db.execute(f"DELETE FROM buckets WHERE name IN ({fullest})")
        if limit.max_live is None:
            return Permit(lambda: None)
        db.execute("INSERT INTO live VALUES (?, ?, ?)", [place, name, owner.owner_id()])

    def release() -> None:
        # Failing this, the place is freed when this process ends.
        with suppress(FumehoodError), _transaction(path) as db:
            db.execute("DELETE FROM live WHERE id = ?", [place])

    return Permit(release)


@contextmanager
def _transaction(path: str) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(path, timeout=_LOCK_SECONDS, isolation_level=None)) as db:
            db.execute("PRAGMA synchronous = OFF")  # Counts are not worth a wait for the disk.
            db.execute("BEGIN IMMEDIATE")
            for statement in _SCHEMA:
                db.execute(statement)
            yield db
            db.execute("COMMIT")
    except sqlite3.Error as error:
        raise FumehoodError(
            f"cannot keep the rate limits in {path!r}: {error}; mend that, or delete the file"
        ) from None
