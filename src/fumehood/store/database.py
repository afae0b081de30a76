"""The SQLite file of a store. One process at a time writes it, and any process may read it.

Whatever takes room outside it is named by a sandbox or by a leftover, from before it is made until
after it is removed. Each step moves it from one to the other in a single transaction, so whoever
opens the store after a crash has only to remove the leftovers.
"""

import asyncio
import builtins
import errno
import json
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

from fumehood import durable, locks
from fumehood.errors import ConfigError, FumehoodError
from fumehood.home import state_folder
from fumehood.options.values import quoted
from fumehood.store.records import Leftover, Record, check_name

VERSION = 1
_APPLICATION = 0x46554D45  # "FUME"
_FILE = "sandboxes.sqlite"
_RESERVE = 1 << 20
_LOCK_SECONDS = 0.5  # A reader holds the lock for a moment, to see whether anyone else does.
_ABANDONED = "the process that ran it ended"

_SCHEMA = f"""
    BEGIN;
    CREATE TABLE sandboxes (
        id TEXT NOT NULL UNIQUE, owner TEXT NOT NULL, name TEXT NOT NULL, state TEXT NOT NULL,
        reason TEXT, created REAL NOT NULL, started REAL, backend TEXT NOT NULL,
        storage TEXT NOT NULL UNIQUE, labels TEXT NOT NULL, extra TEXT NOT NULL,
        options_json TEXT NOT NULL, UNIQUE (owner, name)
    );
    CREATE TABLE leftovers (
        kind TEXT NOT NULL, name TEXT NOT NULL, owner TEXT NOT NULL, sandbox TEXT NOT NULL,
        options_json TEXT NOT NULL, PRIMARY KEY (kind, name)
    );
    PRAGMA application_id = {_APPLICATION};
    PRAGMA user_version = {VERSION};
    COMMIT;
"""
_COLUMNS = [field.name for field in fields(Record)]

_T = TypeVar("_T")
_Statement = tuple[str, Sequence[object]]


class StoreBusy(FumehoodError):
    """Another process runs this store's sandboxes."""


def default_folder() -> Path:
    """The store of the user's own named sandboxes. It may not exist yet."""
    return state_folder() / "sandboxes"


def list_records(
    folder: str | os.PathLike[str],
    owner: str | None = "",
    labels: Mapping[str, str | None] | None = None,
    state: str | None = None,
) -> list[Record]:
    """Oldest first. None is any owner, any state, and any value of a label."""
    where = ("", ()) if owner is None else ("WHERE +owner = ?", (owner,))  # The + skips a sort.
    return matching(_read(Path(folder), where), labels, state)


def find_record(folder: str | os.PathLike[str], owner: str, name: str) -> Record | None:
    return next(iter(_read(Path(folder), _named(owner, check_name(name)))), None)


def matching(
    records: Iterable[Record], labels: Mapping[str, str | None] | None, state: str | None
) -> list[Record]:
    if state not in (None, "running", "paused", "stopped"):
        raise ConfigError(f"state must be running, paused or stopped, not {quoted(state)}")
    wanted = (labels or {}).items()
    return [
        record
        for record in records
        if state in (None, record.state)
        and all(key in record.labels and it in (None, record.labels[key]) for key, it in wanted)
    ]


class Store:
    """The writer. Its commits are made in a thread, since they wait for the disk."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._thread = ThreadPoolExecutor(1, "fumehood-store")
        self._held: list[Callable[[], object]] = []

    async def open(self) -> None:
        """Take the lock. Whatever was running has died with the lock's last owner."""
        try:
            await self._in_thread(self._open)
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        def let_go() -> None:
            while self._held:
                self._held.pop()()

        if self._held:
            await asyncio.shield(self._in_thread(let_go))
        self._thread.shutdown(wait=False)

    def new_id(self, owner: str) -> str:
        return os.urandom(16).hex()

    async def fence(self, record: Record) -> None:
        """Back ends see for themselves that a process of this machine has died."""

    def list(self, owner: str | None) -> builtins.list[Record]:
        return list_records(self.folder, owner)

    def find(self, owner: str, name: str) -> Record | None:
        with _explained(self.folder):
            return next(iter(_select(self._reader, _named(owner, name))), None)

    def by_id(self, id: str) -> Record | None:
        with _explained(self.folder):
            return next(iter(_select(self._reader, ("WHERE id = ?", (id,)))), None)

    def leftovers(self) -> builtins.list[Leftover]:
        with _explained(self.folder):
            return [Leftover(*row) for row in self._reader.execute("SELECT * FROM leftovers")]

    async def commit(
        self,
        *,
        add: Iterable[Record] = (),
        change: Mapping[str, Mapping[str, object]] | None = None,
        delete: Iterable[Record] = (),
        leave: Iterable[Leftover] = (),
        settle: Iterable[Leftover] = (),
        durable: bool = True,
        frees_room: bool = False,
    ) -> None:
        """Do all of it or none. What `frees_room` may use the reserve, if the disk is full."""
        insert = f"INSERT INTO sandboxes VALUES ({', '.join('?' * len(_COLUMNS))})"
        statements: list[_Statement] = [
            *((insert, _values(record)) for record in add),
            *(_update(id, columns) for id, columns in (change or {}).items()),
            *(("DELETE FROM sandboxes WHERE id = ?", (record.id,)) for record in delete),
            *(("INSERT INTO leftovers VALUES (?, ?, ?, ?, ?)", _values(it)) for it in leave),
            *(("DELETE FROM leftovers WHERE kind = ? AND name = ?", _key(it)) for it in settle),
        ]

        def write() -> None:
            self._write(statements, durable=durable)

        await self._in_thread(lambda: self._with_reserve(write) if frees_room else write())

    async def refill_reserve(self) -> None:
        await self._in_thread(self._refill_reserve)

    async def _in_thread(self, work: Callable[[], _T]) -> _T:
        with _explained(self.folder):
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    def _open(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = os.open(self.folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        self._held.append(lambda: os.close(lock))
        deadline = time.monotonic() + _LOCK_SECONDS
        while not locks.lock(lock):
            if time.monotonic() > deadline:
                raise StoreBusy(
                    f"another process runs the sandboxes in {str(self.folder)!r}; end it first"
                )
            time.sleep(0.01)
        self._with_reserve(self._connect)
        (self.folder / "logs").mkdir(mode=0o700, exist_ok=True)
        self._refill_reserve()

    def _connect(self) -> None:
        path = self.folder / _FILE
        if not path.exists():
            _create(path)
        # Read-only first: even closing a connection that can write may change the file.
        self._reader = _connect(path, "ro")
        self._held.append(self._reader.close)
        if (verdict := self._reader.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(verdict)
        self._writer = _connect(path, "rw")
        self._held.insert(-1, self._writer.close)  # Closed last, so that it empties the WAL.
        abandon = "UPDATE sandboxes SET state = 'stopped', reason = ? WHERE state != 'stopped'"
        self._write([(abandon, (_ABANDONED,))], durable=False)

    def _write(self, statements: Iterable[_Statement], *, durable: bool) -> None:
        self._writer.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
        with self._writer:
            self._writer.execute("BEGIN IMMEDIATE")
            for statement in statements:
                self._writer.execute(*statement)

    def _with_reserve(self, work: Callable[[], None]) -> None:
        try:
            work()
        except (sqlite3.OperationalError, OSError):
            (self.folder / "reserve").unlink(missing_ok=True)
            work()

    def _refill_reserve(self) -> None:
        """Room that is set aside, so that a sandbox can be destroyed when the disk is full."""
        path = self.folder / "reserve"
        if not path.exists():
            try:
                path.write_bytes(os.urandom(_RESERVE))  # Zeros might be compressed away.
            except OSError:
                path.unlink(missing_ok=True)


def _create(path: Path) -> None:
    """Under another name, so that a file which is empty or half made can only be damage."""
    for stale in (*path.parent.glob("draft.sqlite*"), *path.parent.glob(f"{_FILE}-*")):
        stale.unlink()
    with durable.drafted(path, path.with_name("draft.sqlite")) as draft:
        draft.touch(0o600)
        with closing(sqlite3.connect(draft, isolation_level=None)) as connection:
            connection.executescript(_SCHEMA)
            connection.execute("PRAGMA journal_mode = WAL")


def _connect(path: Path, mode: str) -> sqlite3.Connection:
    uri = f"{path.absolute().as_uri()}?mode={mode}"
    connection = sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False)
    try:
        if connection.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION:
            raise sqlite3.DatabaseError("it is not a store of fumehood's")
        if (version := connection.execute("PRAGMA user_version").fetchone()[0]) > VERSION:
            raise ConfigError(
                f"the store {str(path)!r} has version {version}, and this fumehood reads version"
                f" {VERSION}; upgrade fumehood"
            )
    except BaseException:
        connection.close()
        raise
    return connection


def _read(folder: Path, where: _Statement) -> list[Record]:
    with _explained(folder):
        if not (folder / _FILE).exists():
            return []
        with closing(_connect(folder / _FILE, "ro")) as connection:
            return _select(connection, where, abandoned=not _is_locked(folder))


def _select(
    connection: sqlite3.Connection, where: _Statement, *, abandoned: bool = False
) -> list[Record]:
    records = []
    for row in connection.execute(f"SELECT * FROM sandboxes {where[0]} ORDER BY rowid", where[1]):
        found: dict[str, Any] = dict(zip(_COLUMNS, row, strict=True))
        found.update(labels=json.loads(found["labels"]), extra=json.loads(found["extra"]))
        if abandoned and found["state"] != "stopped":
            found.update(state="stopped", reason=_ABANDONED)
        records.append(Record(**found))
    return records


def _named(owner: str, name: str) -> _Statement:
    return "WHERE owner = ? AND name = ?", (owner, name)


def _update(id: str, columns: Mapping[str, object]) -> _Statement:
    assignments = ", ".join(f"{column} = ?" for column in columns)
    return f"UPDATE sandboxes SET {assignments} WHERE id = ?", [*map(_cell, columns.values()), id]


def _values(row: Record | Leftover) -> list[object]:
    return [_cell(getattr(row, field.name)) for field in fields(row)]


def _cell(value: object) -> object:
    return json.dumps(dict(value)) if isinstance(value, Mapping) else value


def _key(leftover: Leftover) -> tuple[str, str]:
    return leftover.kind, leftover.name


def _is_locked(folder: Path) -> bool:
    with suppress(FileNotFoundError), open(folder / "lock", "rb") as lock:
        return not locks.lock(lock.fileno(), shared=True)
    return False


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError, json.JSONDecodeError) as error:
        store = f"the store {str(folder / _FILE)!r}"
        cause = " ".join(str(getattr(error, "strerror", None) or error).split())[:200]
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_FULL or getattr(error, "errno", 0) == errno.ENOSPC:
            message = f"cannot write {store}: its disk is full; make room there"
        elif isinstance(error, OSError | sqlite3.OperationalError) and code != sqlite3.SQLITE_ERROR:
            message = f"cannot use {store}: {cause}; check the room and rights of its folder"
        else:
            message = (
                f"{store} is damaged ({cause}), and was left as it is; put back a copy of it, or"
                " move its folder away to start afresh"
            )
        raise FumehoodError(message) from None
