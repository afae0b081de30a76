"""One owner's snapshots, for asyncio. Any number of processes and threads may use one folder."""

import asyncio
import builtins
import hashlib
import logging
import os
import sqlite3
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, aclosing, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any, ParamSpec, Self, TypeVar

from fumehood import durable, home
from fumehood.backends import registry
from fumehood.errors import ConfigError, FumehoodError
from fumehood.options import Options, values
from fumehood.options import parsers as names
from fumehood.options.values import quoted
from fumehood.snapshots import archive
from fumehood.snapshots.database import FILE, Database, Row, Snapshot, origin_of, snapshot_of
from fumehood.tasks import discard

_P = ParamSpec("_P")
_R = TypeVar("_R")
StrPath = str | os.PathLike[str]

MAX_IMPORT = 64 << 30
GROUP = 2 << 20
"""How many bytes are worth a trip to the thread, and a transaction."""

_log = logging.getLogger("fumehood")


class Session:
    """An open database and its one thread, so that clean-up waits for the step in hand."""

    database: Database

    def __init__(self) -> None:
        self.stack = ExitStack()
        self._thread = ThreadPoolExecutor(1, "fumehood-snapshots")

    def run(self, step: Callable[_P, _R], *args: _P.args, **named: _P.kwargs) -> asyncio.Future[_R]:
        def explained() -> _R:
            try:
                return step(*args, **named)
            except (OSError, sqlite3.Error) as error:
                cause = getattr(error, "strerror", None) or error
                raise FumehoodError(
                    f"cannot use the store of snapshots ({cause}); check it and its disk"
                ) from error

        return asyncio.wrap_future(self._thread.submit(explained))

    async def stream(self, pieces: Iterator[bytes]) -> AsyncGenerator[list[bytes], None]:
        """Groups of what `pieces` makes in the thread, which keeps one group ahead."""
        coming = self.run(_group, pieces)
        try:
            while group := await coming:
                coming = self.run(_group, pieces)
                yield group
        finally:
            discard(coming)

    async def close(self) -> None:
        closing = self.run(self.stack.close)
        self._thread.shutdown(wait=False)
        await asyncio.shield(closing)


class SnapshotStore:
    """A reference is a name, an id or a `Snapshot`."""

    def __init__(self, folder: StrPath | None = None, owner: str = "") -> None:
        self._folder = folder
        self._key = hashlib.sha256(owner.encode(errors="surrogatepass")).hexdigest()[:32]

    @classmethod
    def of(cls, options: Options) -> Self:
        return cls(options.snapshot_store, options.owner)

    async def list(self) -> list[Snapshot]:
        """Oldest first."""
        await self.tidy()
        async with self.session() as session:
            return await session.run(session.database.all)

    async def size_beyond_files(self) -> int:
        """Of the roots and the memory that back ends keep for them."""
        async with self.session() as session:
            rows = await session.run(session.database.rows, "state = 'ready'")
        return sum((origin_of(row) or {}).get("beyond_size", 0) for row in rows)

    async def find(self, reference: object) -> Snapshot:
        async with self.session() as session:
            row = await session.run(session.database.find, _parsed(reference))
        return snapshot_of(row)

    async def origin(self, reference: object) -> dict[str, Any]:
        """Its sandbox's options, and any `note`. Empty if it holds only files, and no image."""
        async with self.session() as session:
            return origin_of(await session.run(session.database.find, _parsed(reference))) or {}

    async def publish(
        self, id: str, name: str | None, note: object, *, lasting: bool = False
    ) -> Snapshot:
        """Name one that has no name, in the step that deletes the one which had it."""
        async with self.session() as session:
            found = await session.run(session.database.publish, id, name, note, lasting)
        await self.tidy()
        return found

    async def delete(self, reference: object) -> bool:
        """Whether there was one. Those who are reading it still get all of it."""
        async with self.session() as session:
            found = await session.run(session.database.delete, _parsed(reference))
        await self.tidy()
        return found

    async def pin(self, reference: object, holder: str) -> None:
        """Keep it from expiring until `holder` unpins it, or pins another."""
        async with self.session() as session:
            await session.run(session.database.pin, _parsed(reference), holder)

    async def unpin(self, holder: str) -> None:
        async with self.session() as session:
            await session.run(session.database.unpin, holder)

    async def export_stream(self, reference: object) -> AsyncGenerator[bytes, None]:
        """The archive, a few MiB at a time. Use `aclosing`."""
        async with self.session() as session:
            snapshot = await session.run(session.database.use, _parsed(reference))
            groups = session.stream(archive.write(session.database, snapshot))
            async with aclosing(groups):
                async for group in groups:
                    yield b"".join(group)

    async def export(self, reference: object, path: StrPath) -> None:
        async with aclosing(self.export_stream(reference)) as pieces:
            await write_file(pieces, path)

    async def import_stream(
        self,
        pieces: AsyncIterable[bytes],
        name: str | None = None,
        *,
        max_size: int = MAX_IMPORT,
        expiry: float | None = Options.snapshot_expiry,
    ) -> Snapshot:
        """It gets a new id, and keeps the archive's name unless it is given one."""
        name = checked_name(name)
        try:
            async with self.session() as session:
                reader = archive.Reader(session.database, name, max_size, expiry)
                async for piece in pieces:
                    await session.run(reader.feed, piece)
                return await session.run(reader.finish)
        finally:
            await self.tidy()

    async def import_(
        self,
        path: StrPath,
        name: str | None = None,
        *,
        max_size: int = MAX_IMPORT,
        expiry: float | None = Options.snapshot_expiry,
    ) -> Snapshot:
        async with aclosing(read_file(path)) as pieces:
            return await self.import_stream(pieces, name, max_size=max_size, expiry=expiry)

    async def collect(self) -> builtins.list[str]:
        """Remove what has expired, was deleted or was never finished, and return the ids."""
        removed = []
        async with self.session() as session:
            for snapshot in await session.run(session.database.purge):
                if await _remove_capture(snapshot):
                    await session.run(session.database.forget, snapshot)
                    removed.append(snapshot["id"])
        return removed

    async def tidy(self) -> None:
        """Collect in passing. What fails now is done at a later call."""
        try:
            await self.collect()
        except FumehoodError as error:
            _log.debug("old snapshots were not removed: %s", error)

    @asynccontextmanager
    async def session(self) -> AsyncIterator[Session]:
        session = Session()
        try:
            session.database = await session.run(
                lambda: Database(_root(self._folder) / self._key, session.stack)
            )
            yield session
        finally:
            await session.close()


async def collect_all(folder: StrPath | None = None) -> list[str]:
    """`SnapshotStore.collect`, for every owner."""
    removed = []
    for found in await asyncio.to_thread(lambda: sorted(_root(folder).glob(f"*/{FILE}"))):
        store = SnapshotStore(folder)
        store._key = found.parent.name
        removed += await store.collect()
    return removed


def room_taken(folder: StrPath | None = None) -> int:
    """By the files of every owner's snapshots."""
    return sum(found.stat().st_size for found in _root(folder).glob(f"*/{FILE}"))


async def write_file(pieces: AsyncIterable[bytes], path: StrPath) -> None:
    """Write an archive, private to this user. What is at `path` is replaced only at the end."""
    target = await asyncio.to_thread(_to_replace, path)
    with _about_file("write", path), durable.drafted(target, flush=False) as draft:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            async for piece in pieces:
                await asyncio.to_thread(file.write, piece)
        await asyncio.to_thread(durable.sync, draft)


async def read_file(path: StrPath) -> AsyncGenerator[bytes, None]:
    with _about_file("read", path):
        file = await asyncio.to_thread(_path(path).open, "rb")
        with file:
            while piece := await asyncio.to_thread(file.read, GROUP):
                yield piece


def checked_name(name: object) -> str | None:
    return None if name is None else _parsed(name, names.snapshot_name)


def capture_name(snapshot_id: str) -> str:
    return snapshot_id.removeprefix("snap-")


async def _remove_capture(snapshot: Row) -> bool:
    """If its engine is away, the row stays for a later try."""
    if not (origin := origin_of(snapshot)):
        return True
    where = {key: origin[key] for key in ("engine", "runtime", "owner")}
    options = Options(backend=snapshot["backend"], capture=capture_name(snapshot["id"]), **where)
    with suppress(FumehoodError, OSError):
        await registry.get(options.backend).remove_capture(options)
        return True
    return False


def _root(folder: StrPath | None) -> Path:
    return Path(folder).absolute() if folder else home.state_folder() / "snapshots"


def _parsed(value: object, parse: Callable[[object], str] = names.snapshot_reference) -> str:
    with values.called("a snapshot's name"):
        return parse(value)


def _path(value: StrPath) -> Path:
    if not isinstance(value, str | os.PathLike) or "\0" in os.fsdecode(value):
        raise ConfigError(f"an archive's path must be text or a Path, not {quoted(value)}")
    return Path(os.path.expanduser(os.fsdecode(value)))


def _to_replace(path: StrPath) -> Path:
    """A rename would put the archive in the place of a link, a pipe or a device."""
    target = os.path.realpath(_path(path))
    if os.path.exists(_path(path)) and not os.path.isfile(target):
        raise ConfigError(f"{os.fspath(path)!r} is not a plain file; name one for the archive")
    return Path(target)


def _group(pieces: Iterator[bytes]) -> list[bytes]:
    group, size = [], 0
    while size < GROUP and (piece := next(pieces, None)):
        group.append(piece)
        size += len(piece)
    return group


@contextmanager
def _about_file(verb: str, path: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(
            f"cannot {verb} {os.fspath(path)!r}: {error.strerror}; check the path and its disk"
        ) from None
