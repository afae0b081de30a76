"""A snapshot as one tar archive, written and read as a stream: docs/reference/stored-formats.md.

No member's name is ever used as a path, and tar's extensions are refused unread.
"""

import hashlib
import json
import re
import tarfile
from collections.abc import Generator, Iterator
from typing import Any

import zstandard

from fumehood.errors import ConfigError
from fumehood.options import parsers as names
from fumehood.options.values import format_size
from fumehood.snapshots.database import Database, Row, Snapshot, digest_of, expand
from fumehood.snapshots.draft import Draft, TooLarge
from fumehood.wire import listing
from fumehood.wire.frames import MAX_PAYLOAD, ProtocolError

FORMAT = "fumehood-snapshot"
VERSION = 1

_FIRST, _LAST = "snapshot.json", "end.json"
_BLOCK = tarfile.BLOCKSIZE
_LARGEST_MEMBER = MAX_PAYLOAD + 4096
_MOST_PADDING = 1 << 20
_GROUP = 4 << 20


def write(database: Database, snapshot: Row) -> Iterator[bytes]:
    described = {key: snapshot[key] for key in ("name", "size", "backend", "beyond_files")}
    header = json.dumps({"format": FORMAT, "version": VERSION, **described}).encode()
    total, compress = hashlib.sha256(header), zstandard.ZstdCompressor().compress
    yield _member(_FIRST, header)
    written: set[bytes] = set()
    for place, page in enumerate(database.pages(snapshot)):
        for kind, *_, digest in listing.records(page):
            if kind == listing.DIGEST and digest not in written:
                written.add(digest)
                yield _member(f"chunks/{digest.hex()}.zst", database.chunk(snapshot, digest)[1])
        total.update(page)
        yield _member(f"listing/{place}.zst", compress(page))
    yield _member(_LAST, json.dumps({"sha256": total.hexdigest()}).encode()) + bytes(2 * _BLOCK)


class Reader:
    """Makes a snapshot of the bytes that it is fed. Every fault is a `ConfigError`."""

    def __init__(
        self, database: Database, name: str | None, max_size: int, expiry: float | None
    ) -> None:
        self._database = database
        self._name = name
        self._max_size = max_size
        self._expiry = expiry
        self._header: dict[str, Any] = {}
        self._whole: Draft | None = None
        self._buffer = bytearray()
        self._steps = self._read()
        self._wanted = next(self._steps)

    def feed(self, data: bytes) -> None:
        self._buffer += data
        try:
            while len(self._buffer) >= self._wanted:
                taken = bytes(self._buffer[: self._wanted])
                del self._buffer[: self._wanted]
                self._wanted = self._steps.send(taken)
        except (ProtocolError, tarfile.HeaderError) as error:
            raise self._damaged(error) from None
        except TooLarge:
            raise self._damaged("it holds more than it says") from None

    def finish(self) -> Snapshot:
        if not self._whole:
            raise self._damaged("it is cut short")
        try:
            return self._whole.finish(self._header["beyond_files"])
        except ProtocolError as error:
            raise self._damaged(error) from None

    def _read(self) -> Generator[int, bytes, None]:
        name, data = yield from _next_member()
        draft = self._begin(_document(data) if name == _FIRST else {})
        total, decompressor = hashlib.sha256(data), zstandard.ZstdDecompressor()
        chunks: list[bytes] = []
        held = unlisted = listed = place = 0
        while True:
            name, packed = yield from _next_member()
            if name == _LAST:
                break
            data = expand(packed, decompressor) or b""
            if data and name == f"listing/{place}.zst":
                if any(record[0] == listing.DATA for record in listing.records(data)):
                    raise ProtocolError("its listing holds data")
                total.update(data)
                draft.add([data], chunks)
                chunks, held, unlisted, listed, place = [], 0, 0, listed + len(data), place + 1
            elif data and name == f"chunks/{digest_of(data).hex()}.zst":
                chunks.append(data)
                held, unlisted = held + len(data), unlisted + 1
                if held > _GROUP:
                    draft.add([], chunks)
                    chunks, held = [], 0
            else:
                raise ProtocolError(f"{name[:80]!r} is damaged or out of place")
            if unlisted > MAX_PAYLOAD // 32 or place > 2 + 2 * listed // MAX_PAYLOAD:
                raise ProtocolError("it has more members than its listing accounts for")
        if unlisted or _document(packed).get("sha256") != total.hexdigest():
            raise ProtocolError("its checksum is wrong")
        self._whole = draft
        for _ in range(_MOST_PADDING // _BLOCK):
            if any((yield _BLOCK)):
                break
        raise ProtocolError("there is more after its end")

    def _begin(self, header: dict[str, Any]) -> Draft:
        version, size, backend = (header.get(key) for key in ("version", "size", "backend"))
        if header.get("format") != FORMAT or type(version) is not int or version < 1:
            raise ProtocolError("it has no header")
        if version > VERSION:
            raise ConfigError("the archive is from a newer fumehood; upgrade fumehood to import it")
        self._header = header
        try:
            own_name = None if header["name"] is None else names.snapshot_name(header["name"])
            sound = header["beyond_files"] in (None, "root", "memory")
        except (KeyError, ValueError):
            own_name, sound = None, False
        sound = sound and isinstance(backend, str) and bool(re.fullmatch(r"[\w.-]{1,63}", backend))
        if not sound or type(size) is not int or size < 0:
            raise ProtocolError("its header is malformed")
        if size > self._max_size:
            raise ConfigError(
                f"the archive's files hold more than {format_size(self._max_size)},"
                " the most that can be imported; export a smaller snapshot"
            )
        return Draft(
            self._database,
            name=self._name or own_name,
            backend=str(backend),
            max_size=size,
            max_listing=self._max_size,
            expiry=self._expiry,
        )

    def _damaged(self, how: object) -> ConfigError:
        if not self._header:
            return ConfigError(
                "this is not a snapshot archive; give the file that an export wrote, uncompressed"
            )
        return ConfigError(f"the snapshot archive is damaged ({how}); export it again")


def _member(name: str, data: bytes) -> bytes:
    info = tarfile.TarInfo(name)
    info.size = len(data)
    return info.tobuf(tarfile.USTAR_FORMAT) + data + bytes(-len(data) % _BLOCK)


def _next_member() -> Generator[int, bytes, tuple[str, bytes]]:
    info = tarfile.TarInfo.frombuf((yield _BLOCK), "ascii", "replace")
    if info.type != tarfile.REGTYPE or not 0 < info.size <= _LARGEST_MEMBER:
        raise ProtocolError("a member is too large, or is not a plain file")
    return info.name, (yield info.size + -info.size % _BLOCK)[: info.size]


def _document(data: bytes) -> dict[str, Any]:
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) else {}
