"""Undoes a reply's `Content-Encoding`, in pieces of bounded size. It does no I/O."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator

import brotli
import zstandard

PIECE = 256 << 10
ERRORS = (zlib.error, brotli.error, zstandard.ZstdError)

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_ZSTD_WINDOW = 16 << 20  # As brotli's largest.
_ZSTD_STEP = 128  # Its output cannot be capped, and four bytes can stand for 128 KiB.


class Decoder(ABC):
    """Expands one compressed body."""

    has_large_window = True
    unread = 0
    """How many of the last bytes that it was fed may say more than it has given out."""

    @abstractmethod
    def feed(self, data: bytes) -> Iterator[bytes]: ...


class _Gzip(Decoder):
    has_large_window = False

    def __init__(self) -> None:
        self._part: zlib._Decompress | None = None

    def feed(self, data: bytes) -> Iterator[bytes]:
        piece = b""
        while data or len(piece) == PIECE:
            if data and (self._part is None or self._part.eof):  # There may be several parts.
                self._part = zlib.decompressobj(self._format(data[0]))
            assert self._part
            yield (piece := self._part.decompress(data, PIECE))
            data = self._part.unused_data if self._part.eof else self._part.unconsumed_tail

    def _format(self, first: int) -> int:
        return _GZIP_OR_ZLIB


class _Deflate(_Gzip):
    def _format(self, first: int) -> int:
        """Some servers leave out zlib's header, and clients bear with them."""
        return _GZIP_OR_ZLIB if first & 0x0F == 8 or first == 0x1F else -zlib.MAX_WBITS


class _Brotli(Decoder):
    def __init__(self) -> None:
        self._stream = brotli.Decompressor()

    def feed(self, data: bytes) -> Iterator[bytes]:
        while True:
            yield (piece := self._stream.process(data, output_buffer_limit=PIECE))
            data = b""
            if self._stream.is_finished() or (not piece and self._stream.can_accept_more_data()):
                return


class _Zstd(Decoder):
    def __init__(self) -> None:
        self._frames = zstandard.ZstdDecompressor(max_window_size=_ZSTD_WINDOW)
        self._frame = self._frames.decompressobj()

    def feed(self, data: bytes) -> Iterator[bytes]:
        """A block comes out only once it is whole. The last byte goes alone, to tell if one is."""
        start, last = 0, len(data) - 1
        while start <= last:
            if self._frame.eof:
                self._frame = self._frames.decompressobj()
            step = data[start : min(start + _ZSTD_STEP, last)] or data[last:]
            piece = self._frame.decompress(step)
            taken = len(step) - len(self._frame.unused_data)
            start += taken
            if self._frame.eof:
                self.unread = 0
            else:
                self.unread = taken - 1 if piece else self.unread + taken
            if piece or self._frame.eof:
                yield piece


DECODERS: dict[bytes, type[Decoder]] = {
    b"gzip": _Gzip,
    b"x-gzip": _Gzip,
    b"deflate": _Deflate,
    b"br": _Brotli,
    b"zstd": _Zstd,
}
