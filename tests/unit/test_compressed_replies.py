"""What becomes of a compressed reply from a host with a credential, however it is cut."""

import gzip
import io
import tracemalloc
import zlib

import brotli
import h11
import pytest
import zstandard
from network_servers import CODINGS, STORED

from fumehood.firewall.policy import Refusal
from fumehood.firewall.reply import Reply

KEY = b"sk-test-0123456789abcdef"
TEXT = b"some words, again and again\n" * 200
each_coding = pytest.mark.parametrize("coding", CODINGS)


class Exchange:
    """`body` and `headers` are what the client has had so far."""

    def __init__(self, coding):
        self.body, self.headers = bytearray(), None
        self._client, firewall = h11.Connection(h11.CLIENT), h11.Connection(h11.SERVER)
        request = h11.Request(method="GET", target="/", headers=[("Host", "a.test")])
        firewall.receive_data(self._client.send(request))
        firewall.next_event()
        self.reply = Reply(firewall, "a.test", {KEY})
        self._pass(h11.Response(status_code=200, headers=[("Content-Encoding", coding)]))

    def feed(self, data, size=1 << 16, pausing=False):
        for start in range(0, len(data), size):
            self._pass(h11.Data(data=data[start : start + size]))
            if pausing:
                self._hear(self.reply.pause())
        return self

    def end(self):
        self._pass(h11.EndOfMessage())
        return self.headers.get(b"content-encoding", b"").decode(), self.body

    def _pass(self, event):
        for piece in self.reply.translate(event):
            self._hear(piece)

    def _hear(self, data):
        if data:
            self._client.receive_data(data)
        while isinstance(event := self._client.next_event(), h11.Event):
            if isinstance(event, h11.Response):
                self.headers = dict(event.headers)
            elif isinstance(event, h11.Data):
                self.body += event.data


def flushed(coding, *parts):
    """One stream, with all of each part in its own piece."""
    if coding == "br":
        packer = brotli.Compressor(quality=2)
        return [packer.process(part) + packer.flush() for part in parts]
    if coding == "zstd":
        packer, how = zstandard.ZstdCompressor().compressobj(), zstandard.COMPRESSOBJ_FLUSH_BLOCK
    else:
        packer, how = zlib.compressobj(wbits=31 if coding == "gzip" else 15), zlib.Z_SYNC_FLUSH
    return [packer.compress(part) + packer.flush(how) for part in parts]


@each_coding
@pytest.mark.parametrize("size", [1, 7, 1 << 16])
def test_the_bytes_are_kept_or_the_secret_is_masked(coding, size):
    clean, echo = CODINGS[coding](TEXT), CODINGS[coding](TEXT + KEY + TEXT)
    for pausing in (False, True):
        assert Exchange(coding).feed(clean, size, pausing).end() == (coding, clean)
    assert Exchange(coding).feed(echo, size).end() == ("", TEXT + b"*" * len(KEY) + TEXT)


@pytest.mark.parametrize(
    ("coding", "body"),
    [
        ("gzip", gzip.compress(bytes(256 << 10)) * 2),
        ("zstd", zstandard.compress(TEXT) * 2),
        ("deflate", zlib.compress(TEXT, wbits=-15)),
        ("compress", b""),
    ],
    ids=["parts", "frames", "bare", "empty"],
)
def test_odd_forms_are_kept(coding, body):
    assert Exchange(coding).feed(body).end() == (coding, body)


@each_coding
@pytest.mark.parametrize("size", [1, 1 << 16])
def test_a_live_stream_flows_but_no_part_of_a_secret_does(coding, size):
    first, start, rest = flushed(coding, TEXT, TEXT + KEY[:-1], KEY[-1:] + TEXT)
    exchange = Exchange(coding).feed(first, size, pausing=True)
    assert exchange.body == first
    exchange.feed(start, size, pausing=True)
    with pytest.raises(Refusal, match="came late"):
        exchange.feed(rest, size, pausing=True)
    if coding == "zstd":  # Part of a block has its text, though no decoder gives that out.
        assert exchange.body == first
    elif coding == "br":
        assert KEY[:8] not in brotli.Decompressor().process(bytes(exchange.body))
    else:
        assert KEY[:8] not in zlib.decompressobj(47).decompress(exchange.body)


def test_a_secret_beside_the_content_is_found():
    with gzip.GzipFile(KEY.decode(), "wb", fileobj=(named := io.BytesIO())) as file:
        file.write(TEXT)
    assert Exchange("gzip").feed(named.getvalue(), 5).end() == ("", TEXT)
    skipped = b"\x50\x2a\x4d\x18" + len(KEY).to_bytes(4, "little") + KEY
    assert Exchange("zstd").feed(zstandard.compress(TEXT) + skipped).end() == ("", TEXT)


@pytest.mark.parametrize(
    ("coding", "body"),
    [
        ("compress", TEXT),
        ("gzip, br", brotli.compress(gzip.compress(KEY))),
        ("gzip", gzip.compress(TEXT + KEY)[5:]),
        ("br", brotli.compress(TEXT) + zlib.compress(KEY * 9)),
        ("zstd", zstandard.compress(STORED[:9000] + KEY)[:-1]),
    ],
    ids=["unknown", "stacked", "a range", "trailed", "cut short"],
)
def test_what_cannot_be_read_is_refused(coding, body):
    exchange = Exchange(coding)
    with pytest.raises(Refusal, match="cannot be masked"):
        exchange.feed(body).end()
    assert exchange.headers is None


@each_coding
def test_a_bomb_passes_in_little_memory(coding):
    bomb = CODINGS[coding](bytes(96 << 20))
    tracemalloc.start()
    try:
        assert Exchange(coding).feed(bomb).end() == (coding, bomb)
        assert tracemalloc.get_traced_memory()[1] < 24 << 20
    finally:
        tracemalloc.stop()
