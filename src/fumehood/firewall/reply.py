"""Turns a server's reply into the client's, with secrets masked. It does no I/O.

A compressed body keeps its bytes. If its start holds a secret, it goes decoded and masked instead,
so its head waits until that is known. A secret that comes later breaks the reply off.
"""

import re
import time
import zlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Collection, Iterator

import brotli
import h11
import zstandard

from fumehood.firewall import messages
from fumehood.firewall.masking import Masker
from fumehood.firewall.policy import Refusal

PIECE = 256 << 10
ERRORS = (zlib.error, brotli.error, zstandard.ZstdError)

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_ZSTD_WINDOW = 16 << 20  # As brotli's largest.
_ZSTD_STEP = 128  # Its output cannot be capped, and four bytes can stand for 128 KiB.

_PAUSE_SECONDS = 0.02
_HEAD_WAIT_SECONDS = 1.0  # Only for a body of no stated length, which may be a live stream.
_MOST_HELD = 4 * PIECE
_GRPC = re.compile(rb"(?i)application/grpc($|[+;])")
_MESSAGE_HEAD = 5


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


class Reply:
    """One response on its way to the client."""

    def __init__(self, client: h11.Connection, host: str, secrets: Collection[bytes]) -> None:
        self.secrets = secrets
        self.has_trailers = False
        """Whether the client takes them."""
        self._messages: Messages | None = None
        self._masker = Masker(secrets)
        self._client = client
        self._host = host
        self._coding: type[Decoder] | None = None
        self._waiting: h11.Response | None = None
        self._waiting_since = 0.0
        self._screen: Screen | None = None
        self._decoder: Decoder | None = None

    @property
    def takes_much_memory(self) -> bool:
        return bool(self._coding and self._coding.has_large_window)

    @property
    def patience(self) -> float | None:
        """How long the server may be quiet before `pause` is due, if it ever is."""
        if not self._waiting:
            return _PAUSE_SECONDS if self._masker.held or self._screen else None
        if not self._screen or messages.value_of(self._waiting, b"content-length"):
            return None
        return self._waiting_since + _HEAD_WAIT_SECONDS - time.monotonic()

    def translate(self, event: object) -> Iterator[bytes]:
        """The bytes to send for one event from the server, in pieces of bounded size and cost."""
        if isinstance(event, h11.Data):
            try:
                yield from self._data(bytes(event.data))
            except ERRORS:
                raise self._unreadable() from None
        elif isinstance(event, h11.Response):
            encoding = messages.value_of(event, b"content-encoding").lower()
            self.has_trailers &= self._client.their_http_version == b"1.1"
            self.has_trailers &= not messages.value_of(event, b"content-length")
            if self.secrets and encoding not in (b"", b"identity"):
                self._waiting, self._coding = event, DECODERS.get(encoding)
            else:
                if self.secrets and _GRPC.match(messages.value_of(event, b"content-type")):
                    self._messages = Messages(self.secrets, self._unreadable())
                yield self._head(event, messages.passed_on(event.headers.raw_items()))
        elif isinstance(event, h11.EndOfMessage):
            if self._screen and not self._screen.finish():
                raise self._unreadable()
            yield self._cleared() + self._body(self._masker.finish())
            trailers = messages.passed_on(event.headers.raw_items()) if self.has_trailers else []
            yield self._masked(self._client.send(h11.EndOfMessage(headers=trailers)))
        elif isinstance(event, h11.InformationalResponse):
            headers = messages.passed_on(event.headers.raw_items())
            if event.status_code == 101:
                upgrade = messages.value_of(event, b"upgrade")
                headers += [(b"Connection", b"Upgrade"), (b"Upgrade", upgrade)]
            if self._client.their_http_version == b"1.1":
                yield self._head(event, headers)

    def pause(self) -> bytes:
        """The server has gone quiet: hold back only what could be the start of a secret."""
        if self._messages and self._messages.are_whole:  # The client may have to answer one.
            return self._body(self._masker.finish())
        if not self._screen:
            return self._body(self._masker.pause())
        self._screen.pause()
        return self._cleared()

    def _data(self, data: bytes) -> Iterator[bytes]:
        if self._waiting and not self._screen:
            self._screen = Screen(self._new_decoder(), self.secrets)
            self._waiting_since = time.monotonic()
        if self._screen:
            yield from (b"" for _ in self._screen.feed(data))
            if not self._screen.found:
                if not self._waiting or len(self._screen.held) >= PIECE:
                    yield self._cleared()
                if len(self._screen.held) > _MOST_HELD:
                    raise self._unreadable()
                return
            if not self._waiting:
                raise Refusal(f"a secret came late in a compressed reply of {self._host}", 502)
            data, self._screen, self._decoder = bytes(self._screen.held), None, self._new_decoder()
            yield self._waiting_head(b"content-encoding", b"content-length")
        reader = self._decoder or self._messages
        for piece in reader.feed(data) if reader else [data]:
            yield self._body(self._masker.feed(piece) if self.secrets else piece)

    def _cleared(self) -> bytes:
        return self._waiting_head() + self._body(self._screen.release() if self._screen else b"")

    def _waiting_head(self, *without: bytes) -> bytes:
        head, self._waiting = self._waiting, None
        if head is None:
            return b""
        return self._head(head, messages.passed_on(head.headers.raw_items(), without))

    def _body(self, data: bytes) -> bytes:
        return self._client.send(h11.Data(data=data)) if data else b""

    def _head(
        self, head: h11.Response | h11.InformationalResponse, headers: messages.Headers
    ) -> bytes:
        event = type(head)(status_code=head.status_code, reason=head.reason, headers=headers)
        return self._masked(self._client.send(event))

    def _masked(self, data: bytes) -> bytes:
        return Masker(self.secrets).finish(data) if self.secrets else data

    def _new_decoder(self) -> Decoder:
        if not self._coding:
            raise self._unreadable()
        return self._coding()

    def _unreadable(self) -> Refusal:
        return Refusal(f"{self._host} compressed its reply so that it cannot be masked", 502)


class Messages:
    """Follows a gRPC body. A compressed message passes only once it is known to hide no secret."""

    def __init__(self, secrets: Collection[bytes], refusal: Refusal) -> None:
        self._secrets, self._refusal = secrets, refusal
        self._held = bytearray()
        self._left = 0

    @property
    def are_whole(self) -> bool:
        return not (self._held or self._left)

    def feed(self, data: bytes) -> Iterator[bytes]:
        held = self._held
        held += data
        while held and (self._left or len(held) >= _MESSAGE_HEAD):
            if not self._left:
                size = _MESSAGE_HEAD + int.from_bytes(held[1:_MESSAGE_HEAD])
                if held[0]:
                    if size > _MOST_HELD:
                        raise self._refusal
                    if len(held) < size:
                        return
                    yield from self._screened(bytes(held[_MESSAGE_HEAD:size]))
                self._left = size
            piece = bytes(held[: self._left])
            del held[: len(piece)]
            self._left -= len(piece)
            yield piece

    def _screened(self, message: bytes) -> Iterator[bytes]:
        screen = Screen(_Deflate(), self._secrets)
        yield from (b"" for _ in screen.feed(message))
        if screen.found:
            raise self._refusal


class Screen:
    """Holds a compressed body back until it is known to hide no secret."""

    def __init__(self, decoder: Decoder, secrets: Collection[bytes]) -> None:
        self.held = bytearray()
        self._decoder = decoder
        self._content = Masker(secrets)
        self._wrapping = Masker(secrets)  # A format's names and comments are not in its content.
        self._fed = self._decoded = self._cleared = 0
        self._marks: deque[tuple[int, int]] = deque()
        """The first so many bytes of the body tell only the first so many of its content."""

    @property
    def found(self) -> bool:
        return self._content.found or self._wrapping.found

    def feed(self, data: bytes) -> Iterator[None]:
        """Yields between steps, since a little data can take long."""
        self.held += data
        self._fed += len(data)
        self._wrapping.feed(data)
        for piece in self._decoder.feed(data):
            self._decoded += len(piece)
            self._content.feed(piece)
            if self.found:
                return
            yield
        if self._marks and self._marks[-1][1] == self._decoded:
            self._marks.pop()
        self._marks.append((self._fed - self._decoder.unread, self._decoded))

    def pause(self) -> None:
        self._content.pause()
        self._wrapping.pause()

    def finish(self) -> bool:
        """Whether all of the body could be read."""
        self._content.finish()
        self._wrapping.finish()
        return not self._decoder.unread

    def release(self) -> bytes:
        """What can be passed on, unless a secret is `found`."""
        while self._marks and self._marks[0][1] <= self._decoded - self._content.held:
            self._cleared = self._marks.popleft()[0]
        kept = max(self._fed - self._cleared, self._wrapping.held)
        released = bytes(self.held[: max(len(self.held) - kept, 0)])
        del self.held[: len(released)]
        return released
