"""Writes JSON a piece at a time. What a sandbox prints can take six times its size there."""

import base64
import codecs
import json
import os
from collections.abc import Callable, Iterable, Iterator

PIECE = 48 << 10  # Whole groups of base64.


class Long:
    """A value that is written only as it is sent."""

    size = 0
    """Bytes that it holds meanwhile."""

    def __iter__(self) -> Iterator[bytes]:
        raise NotImplementedError


class Text(Long):
    """Bytes are read as UTF-8, with bad ones replaced."""

    def __init__(self, data: bytes | str) -> None:
        self._data = data
        self.size = data.__sizeof__()

    def __iter__(self) -> Iterator[bytes]:
        data = self._data
        texts = _cut(data) if isinstance(data, str) else _decoded(data, "replace")
        yield b'"'
        yield from (json.dumps(text)[1:-1].encode() for text in texts)
        yield b'"'


class Base64(Long):
    """Bytes, written as a string of base64."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.size = len(data)

    def __iter__(self) -> Iterator[bytes]:
        yield b'"'
        for start in range(0, self.size, PIECE):
            yield base64.b64encode(self._data[start : start + PIECE])
        yield b'"'


class Items(Long):
    """A list of small values, which can be sent once."""

    def __init__(self, items: Iterable[object]) -> None:
        self._items = items

    def __iter__(self) -> Iterator[bytes]:
        yield b"["
        for place, item in enumerate(self._items):
            yield b", " * bool(place) + json.dumps(item).encode()
        yield b"]"


def parts(value: object, default: Callable[[object], object] | None = None) -> list[bytes | Long]:
    """The JSON of `value`, with each `Long` in it left unwritten."""
    longs: list[Long] = []
    marker = ""

    def stand_in(item: object) -> object:
        nonlocal marker
        if isinstance(item, Long):
            longs.append(item)
            return (marker := marker or os.urandom(16).hex())
        if default is None:
            raise TypeError(f"{type(item).__name__} is not JSON")
        return default(item)

    text = json.dumps(value, default=stand_in, allow_nan=False).encode()
    *before, last = text.split(f'"{marker}"'.encode()) if longs else [text]
    return [*(it for pair in zip(before, longs, strict=True) for it in pair), last]


def size_of(written: Iterable[bytes | Long]) -> int:
    """The bytes that are held until all of it has been sent."""
    return sum(len(it) if isinstance(it, bytes) else it.size for it in written)


def line(value: object) -> Iterator[bytes]:
    """The pieces of one line of JSON Lines."""
    return pieces([*parts(value), b"\n"])


def pieces(written: Iterable[bytes | Long]) -> Iterator[bytes]:
    """Small ones are joined."""
    ready = b""
    for part in written:
        for piece in [part] if isinstance(part, bytes) else part:
            if ready and len(ready) + len(piece) > PIECE:
                yield ready
                ready = b""
            ready += piece
    yield ready


def is_utf8(data: bytes) -> bool:
    try:
        return data.isascii() or all(text is not None for text in _decoded(data, "strict"))
    except UnicodeDecodeError:
        return False


def _cut(text: str) -> Iterator[str]:
    return (text[start : start + PIECE] for start in range(0, len(text), PIECE))


def _decoded(data: bytes, errors: str) -> Iterator[str]:
    cut = (data[start : start + PIECE] for start in range(0, len(data), PIECE))
    return codecs.iterdecode(cut, "utf-8", errors)
