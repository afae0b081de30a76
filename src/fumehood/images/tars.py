"""Writes a tar stream, and reads a hostile one, plain or compressed, in bounded memory.

`tarfile` reads an extended header of any size into memory, takes a damaged header for the end, and
in versions that we support can be made to spin.
"""

import hashlib
import io
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any

import zstandard

from fumehood.images.work import BadImage, shown

PIECE = 1 << 20
_BLOCK = 512
_LONGEST_EXTENSION = 1 << 20
_KINDS = {
    b"0": "file",
    b"\0": "file",
    b"7": "file",
    b"1": "hard link",
    b"2": "link",
    b"3": "char",
    b"4": "block",
    b"5": "folder",
    b"6": "fifo",
}
_XATTR = "SCHILY.xattr."
_REMEDY = "save or build it again"


@dataclass(slots=True, eq=False)
class Entry:
    """One member of an archive, without its name or content."""

    kind: str
    mode: int = 0o755
    uid: int = 0
    gid: int = 0
    mtime: int = 0
    size: int = 0
    target: str = ""
    major: int = 0
    minor: int = 0
    xattrs: dict[str, str] = field(default_factory=dict)
    """Bytes that are not UTF-8 are escaped, as in file names."""
    data: str = ""
    """The file on the host that has the content."""
    offset: int = 0


class Hashed(io.RawIOBase):
    """Hashes what is read through it, and tells `count` of each piece."""

    def __init__(self, source: Any, count: Callable[[int], None]) -> None:
        self._source = source
        self._count = count
        self._hash = hashlib.sha256()
        self.size = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            size: int = self._source.readinto(buffer)
        except (EOFError, zlib.error, zstandard.ZstdError) as error:
            raise BadImage(f"its compression is damaged ({shown(error)}); {_REMEDY}") from None
        self._hash.update(memoryview(buffer)[:size])
        self.size += size
        self._count(size)
        return size

    def finish(self) -> str:
        """The digest of everything, to the very end."""
        while self.read(PIECE):
            pass
        return f"sha256:{self._hash.hexdigest()}"


def expanded(source: Hashed, count: Callable[[int], None]) -> Hashed:
    """The content decides how it is compressed, since media types are often wrong."""
    stream: Any = io.BufferedReader(source, PIECE)
    start = stream.peek(4)[:4]
    if start[:2] == b"\x1f\x8b":
        stream = _Gunzip(stream)
    elif start == b"\x28\xb5\x2f\xfd" or start[1:] == b"\x2a\x4d\x18":
        stream = zstandard.ZstdDecompressor().stream_reader(stream, read_across_frames=True)
    return Hashed(stream, count)


class _Gunzip:
    """`gzip` works in pieces of 8 KiB, and waits for the interpreter's lock after each."""

    def __init__(self, source: io.BufferedReader) -> None:
        self._source = source
        self._member = zlib.decompressobj(31)

    def readinto(self, buffer: Any) -> int:
        while True:
            member = self._member
            data = member.unused_data if member.eof else member.unconsumed_tail
            data = data or self._source.read(PIECE // 8)
            if member.eof:
                if not data.strip(b"\0"):  # tar pads what it writes to a pipe.
                    return 0
                member = self._member = zlib.decompressobj(31)
            if piece := member.decompress(data, len(buffer)):
                buffer[: len(piece)] = piece
                return len(piece)
            if not data and not member.eof:
                raise EOFError("it is cut short")


class Reader:
    """Gives each name and entry. A file's `content` must be read before the next."""

    def __init__(self, source: io.RawIOBase) -> None:
        self._stream = io.BufferedReader(source, PIECE)

    def __iter__(self) -> Iterator[tuple[str, Entry]]:
        extended: dict[str, str] = {}
        while (block := self._stream.read(_BLOCK)).strip(b"\0"):
            try:
                if found := self._parse(block, extended):
                    extended = {}
            except (ValueError, OverflowError):
                raise BadImage(f"it is not a tar archive, or a damaged one; {_REMEDY}") from None
            if found:
                yield found

    def content(self, size: int) -> Iterator[bytes]:
        padding = -size % _BLOCK
        while size:
            if not (piece := self._stream.read(min(size, PIECE))):
                raise BadImage(f"its tar archive is cut short; {_REMEDY}")
            size -= len(piece)
            yield piece
        self._stream.read(padding)  # Some builders leave it off the last file.

    def skip(self, size: int) -> int:
        """In place of `content`, in a file. Returns where that starts."""
        start = self._stream.tell()
        self._stream.seek(start + size + -size % _BLOCK)
        return start

    def _parse(self, block: bytes, extended: dict[str, str]) -> tuple[str, Entry] | None:
        if not is_header(block):
            raise ValueError
        flag, size = block[156:157], _number(block[124:136])
        if flag in b"xgLK":
            if not 0 <= size <= _LONGEST_EXTENSION or len(extended) > 1024:
                raise ValueError
            data = b"".join(self.content(size))
            if flag == b"x":
                extended.clear()
                extended.update(_records(data))
            elif flag != b"g":
                extended["path" if flag == b"L" else "linkpath"] = _text(data)
            return None
        name = _text(block[:100])
        if block[257:263] == b"ustar\0" and block[345]:
            name = f"{_text(block[345:500])}/{name}"
        name = extended.get("path") or name
        if flag not in _KINDS or any(key.startswith("GNU.sparse.") for key in extended):
            raise BadImage(f"{shown(name)!r} is a sparse or unknown kind of file; {_REMEDY}")
        entry = Entry(
            "folder" if flag == b"\0" and name.endswith("/") else _KINDS[flag],
            _number(block[100:108]) & 0o7777,
            int(extended.get("uid") or _number(block[108:116])),
            int(extended.get("gid") or _number(block[116:124])),
            min(max(int(float(extended.get("mtime") or _number(block[136:148]))), 0), 1 << 33),
        )
        if entry.kind == "file":
            entry.size = int(extended.get("size") or size)
        elif entry.kind in ("link", "hard link"):
            entry.target = extended.get("linkpath") or _text(block[157:257])
        elif entry.kind in ("char", "block"):
            entry.major, entry.minor = _number(block[329:337]), _number(block[337:345])
        for key, value in extended.items():
            if key.startswith(_XATTR):
                key.encode()  # A name that is not UTF-8 could not be written out again.
                entry.xattrs[key.removeprefix(_XATTR)] = value
        too_large = max(entry.uid, entry.gid) >> 32 or max(entry.major, entry.minor) >> 20
        least = min(entry.size, entry.uid, entry.gid, entry.major, entry.minor)
        if least < 0 or too_large or "\0" in name + entry.target:
            raise ValueError
        return name, entry


def stored(entry: Entry) -> IO[bytes]:
    (file := open(entry.data, "rb")).seek(entry.offset)  # noqa: SIM115
    return file


def index(path: str) -> Iterator[tuple[str, Entry]]:
    """The members of a plain archive, whose contents stay where they are."""
    with open(path, "rb", buffering=0) as file:
        for name, entry in (reader := Reader(file)):
            entry.data, entry.offset = path, reader.skip(entry.size)
            yield name, entry


def write(
    entries: Iterable[tuple[str, Entry]],
    file: IO[bytes],
    content: Callable[[Entry], IO[bytes]] = stored,
) -> None:
    """Names that share an entry become hard links."""
    import tarfile

    flags = {kind: flag for flag, kind in reversed(_KINDS.items())}
    first: dict[Entry, str] = {}
    for path, entry in entries:
        info = tarfile.TarInfo(path)
        info.mode, info.uid, info.gid, info.mtime = entry.mode, entry.uid, entry.gid, entry.mtime
        info.devmajor, info.devminor = entry.major, entry.minor
        info.pax_headers = {_XATTR + key: text for key, text in entry.xattrs.items()}
        if entry.kind == "file" and first.setdefault(entry, path) != path:
            info.type, info.linkname = tarfile.LNKTYPE, first[entry]
        else:
            info.type, info.linkname, info.size = flags[entry.kind], entry.target, entry.size
        file.write(info.tobuf(tarfile.PAX_FORMAT, "utf-8"))
        if left := info.size:
            with content(entry) as source:
                while left and (piece := source.read(min(left, PIECE))):
                    left -= file.write(piece)
            if left:
                raise BadImage(f"{shown(path)!r} changed while it was read; try again")
            file.write(bytes(-info.size % _BLOCK))
    file.write(bytes(2 * _BLOCK))


def is_header(block: bytes) -> bool:
    try:
        return len(block) == _BLOCK and _number(block[148:156]) == _checksum(block)
    except ValueError:
        return False


def _checksum(block: bytes) -> int:
    return sum(block.translate(None, b"\0")) - sum(block[148:156]) + 8 * ord(" ")


def _number(data: bytes) -> int:
    if data[0] & 0x80:  # GNU's base 256.
        return int.from_bytes(data[1:], "big", signed=data[0] == 0xFF)
    return int(data.partition(b"\0")[0].strip() or b"0", 8)


def _text(data: bytes) -> str:
    return data.partition(b"\0")[0].decode("utf-8", "surrogateescape")


def _records(data: bytes) -> Iterator[tuple[str, str]]:
    """Each is `LENGTH KEY=VALUE` and a newline."""
    start = 0
    while start < len(data) and data[start]:
        space = data.index(b" ", start, start + 12)
        end = start + int(data[start:space])
        if not space < end <= len(data):
            raise ValueError
        key, _, value = data[space + 1 : end - 1].decode("utf-8", "surrogateescape").partition("=")
        yield key, value
        start = end
