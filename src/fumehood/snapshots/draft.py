"""A snapshot that is being written, from a guest or an archive. Both are hostile."""

import json
import secrets
import time
from collections.abc import Iterable, Mapping

import zstandard

from fumehood.errors import ConfigError
from fumehood.options.values import format_size
from fumehood.snapshots.database import INDEX, Database, Row, Snapshot, digest_of, snapshot_of
from fumehood.wire import listing
from fumehood.wire.frames import ProtocolError

MAX_ENTRIES = 2_000_000
MAX_LISTING = 512 << 20


class TooLarge(ConfigError):
    """The data passed the draft's `max_size`."""


class Draft:
    """A digest in the listing must be of a chunk that came with it, or that `base` has.

    So to know a digest gives no one the data, and does not even tell whether it is stored.
    """

    def __init__(
        self,
        database: Database,
        *,
        name: str | None,
        backend: str,
        max_size: int,
        max_listing: int,
        expiry: float | None,
        base: Row | None = None,
        source: str | None = None,
        storage: str | None = None,
        origin: Mapping[str, object] | None = None,
    ) -> None:
        self.id = f"snap-{secrets.token_hex(12)}"
        self._database = database
        self._name, self._origin = name, origin or {}
        self._max_size = max_size
        self._max_listing = min(max_listing, MAX_LISTING)
        self._checker = listing.Checker()
        self._pages = listing.Pages()
        self._compress = zstandard.ZstdCompressor(level=1, write_checksum=True).compress
        self._place = self._listed = self._received = 0
        self._check_name()
        database.check_room()
        database.lease(self.id)
        now, noted = time.time(), json.dumps(origin) if origin else None
        with database.transaction(durable=False) as sql:
            sql.execute(INDEX)
            self._number = sql.execute(
                "INSERT INTO snapshots (id, state, source, storage, created, used, expiry, backend,"
                " origin) VALUES (?, 'draft', ?, ?, ?, ?, ?, ?, ?)",
                (self.id, source, storage, now, now, expiry, backend, noted),
            ).lastrowid
        self._base = base["number"] if base else self._number

    def add(self, pages: Iterable[bytes], chunks: Iterable[bytes] = ()) -> None:
        """The next pages of the listing, and chunks that these or later pages name."""
        new = {digest_of(data): data for data in chunks}
        self._received += sum(map(len, new.values()))
        named: set[tuple[bytes, int]] = set()
        for page in pages:
            for record in listing.records(page):
                self._checker.check(record)
                kind, _, _, length, offset, _, payload = record
                if kind == listing.DATA:
                    new[digest := digest_of(payload)] = payload
                    record = (listing.DIGEST, 0, 0, length, offset, b"", digest)
                elif kind == listing.DIGEST:
                    named.add((payload, length))
                self._pages.add(*record)
            self._check_limits()
        self._check_limits()
        if new or named or self._pages.full:
            self._write(new, named)

    def finish(
        self, beyond_files: str | None = None, *, captured: bool = False, **facts: object
    ) -> Snapshot:
        """`facts` join the origin, which is kept only if the back end has `captured` anything."""
        self._checker.finish()
        origin = json.dumps({**self._origin, **facts}) if captured else None
        with self._database.transaction() as sql:
            self._check_name()
            self._write_pages(everything=True)
            counts = (self._checker.size, self._checker.files)
            sql.execute(
                "UPDATE snapshots SET state = 'ready', name = ?, used = ?, size = ?, files = ?,"
                " beyond_files = ?, origin = ? WHERE id = ?",
                (self._name, time.time(), *counts, beyond_files, origin, self.id),
            )
            return snapshot_of(self._database.find(self.id))

    def _write(self, new: dict[bytes, bytes], named: set[tuple[bytes, int]]) -> None:
        self._database.check_room()
        sql = self._database.sql
        # Compress before the transaction, which keeps other writers waiting.
        packed = {it: self._compress(data) for it, data in new.items() if not self._stored(it)}
        with self._database.transaction(durable=False):
            used = []
            for digest, data in new.items():
                number = self._stored(digest)
                if number is None:
                    number = sql.execute(
                        "INSERT INTO chunks (digest, size, data) VALUES (?, ?, ?)",
                        (digest, len(data), packed.get(digest) or self._compress(data)),
                    ).lastrowid
                used.append(number)
            self._use(used)
            self._use([self._known(digest, length) for digest, length in named])
            self._write_pages(everything=False)

    def _stored(self, digest: bytes) -> int | None:
        query = "SELECT number FROM chunks WHERE digest = ?"
        found = self._database.sql.execute(query, (digest,)).fetchone()
        return found[0] if found else None

    def _known(self, digest: bytes, length: int) -> int:
        found = self._database.sql.execute(
            "SELECT number FROM chunks JOIN uses ON snapshot = ? AND chunk = number"
            " WHERE digest = ? AND size = ?",
            (self._base, digest, length),
        ).fetchone()
        if not found:
            raise ProtocolError("a file named data that was never sent")
        return int(found[0])

    def _use(self, chunks: Iterable[int | None]) -> None:
        self._database.sql.executemany(
            "INSERT OR IGNORE INTO uses VALUES (?, ?)", ((self._number, it) for it in chunks)
        )

    def _write_pages(self, *, everything: bool) -> None:
        for page in self._pages.take(everything=everything):
            self._database.sql.execute(
                "INSERT INTO pages VALUES (?, ?, ?, ?)",
                (self._number, self._place, digest_of(page), self._compress(page)),
            )
            self._place += 1
            self._listed += len(page)

    def _check_limits(self) -> None:
        if max(self._checker.size, self._received) > self._max_size:
            raise TooLarge(f"the files hold more than {format_size(self._max_size)}")
        if self._checker.entries > MAX_ENTRIES:
            raise ConfigError(f"a snapshot holds at most {MAX_ENTRIES:,} entries; remove some")
        if self._listed > (most := self._max_listing):
            raise ConfigError(f"the list of files is over {format_size(most)}; remove some")

    def _check_name(self) -> None:
        if self._name and self._database.look_up(self._name):
            raise ConfigError(
                f"there is a snapshot called {self._name!r} already; delete it, or use another name"
            )
