"""What an HTTP/2 client or server sends, and the HTTP/1.1 that the relay is given for it.

A row is ["head", stream, flags, name, value, ...] or [kind, stream, flags, payload]. With the row
["server"], they are a server's.
"""

import asyncio
import struct
from contextlib import suppress

import h11
import hpack
from fuzz._inputs import damaged, fitting, lines, pieces, raw, rows, unsigned

from fumehood.firewall.http2 import Link, ServerPipe
from fumehood.firewall.pipes import Pipe, Turns
from fumehood.firewall.policy import Refusal

COVERS = ["firewall.http2"]
_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_ASKED = [(b"host", b"example.com"), (b"te", b"trailers")]
_SETTINGS = [4, 0, 0, "\0\1\0\1\0\1\0\4\0\0\0\2"]
_TARGET = [":scheme", "https", ":authority", "example.com", ":path", "/a?b"]
SEEDS = [
    lines(
        *(_SETTINGS, ["head", 1, 5, ":method", "GET", *_TARGET, "cookie", "a", "cookie", "b"]),
        *([8, 1, 0, "\0\0\1\0"], [6, 0, 0, "12345678"], [2, 3, 0, "\0\0\0\0\1"]),
        *(["head", 3, 4, ":method", "POST", *_TARGET, "content-length", "4"], [0, 3, 1, "body"]),
        *(["head", 5, 4, ":method", "PUT", *_TARGET], [0, 5, 8, "\1a\0"], ["head", 5, 5, "a", "b"]),
        *([3, 5, 0, "\0\0\0\10"], [7, 0, 0, "\0\0\0\0\0\0\0\0"]),
    ),
    lines(
        *(["server"], _SETTINGS, ["head", 1, 4, ":status", "103"]),
        *(["head", 1, 4, ":status", "200", "content-length", "4"], [0, 1, 0, "body"]),
        *([7, 0, 0, "\0\0\0\1\0\0\0\0"], ["head", 1, 5, "grpc-status", "0"]),
    ),
]


class _Peer(Pipe):
    def __init__(self, data):
        self._pieces = pieces(data, data)

    async def _receive(self):
        await asyncio.sleep(0)
        return self._pieces.pop(0) if self._pieces else b""

    async def write(self, data):
        pass

    async def end(self):
        pass

    def close(self):
        pass

    abort = close


def check(data):
    said = list(rows(data))
    return asyncio.run((_ask if ["server"] in said else _serve)(_frames(said)))


def _frames(said):
    sent, encoder = b"", hpack.Encoder()
    for row in said:
        if fitting(row[:3], str, int, int) and row[0] == "head":
            words = [raw(word) for word in row[3:] if isinstance(word, str)]
            block = encoder.encode(zip(words[::2], words[1::2], strict=False), huffman=False)
            row = [1, *row[1:3], block.decode("latin-1")]
        if fitting(row, int, int, int, str):
            head = struct.pack("!BBI", row[0] % 256, row[2] % 256, unsigned(row[1], 32))
            sent += len(payload := raw(row[3])).to_bytes(3) + head + payload
        sent = damaged(sent, row)
    return sent


async def _serve(frames):
    async def answer(stream):
        with suppress(OSError):
            if is_whole := await _one_message(stream, h11.Connection(h11.SERVER, 1 << 20)):
                await stream.write(b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nabc")
            stream.close()
            return is_whole

    def on_request(stream):
        answers.append(asyncio.create_task(answer(stream)))
        return True

    answers = []
    with suppress(Refusal):
        await Link(_Peer(_PREFACE + frames), Turns(), to_client=True).run(on_request)
    return any(await asyncio.wait_for(asyncio.gather(*answers), 30))


async def _ask(frames):
    server, reader = ServerPipe(_Peer(frames), Turns(), secure=True), h11.Connection(h11.CLIENT)
    request = reader.send(h11.Request(method=b"GET", target=b"/", headers=_ASKED))
    with suppress(OSError):
        await server.write(request + reader.send(h11.EndOfMessage()))
    with suppress(Refusal):
        await server._reading
    return await _one_message(server, reader)


async def _one_message(pipe, reader):
    """Whether it was whole. Anything after it would be smuggled past the rules."""
    with suppress(OSError):
        while data := await pipe.read():
            reader.receive_data(data)
    with suppress(h11.RemoteProtocolError):
        while (event := reader.next_event()) not in (h11.NEED_DATA, h11.PAUSED):
            if isinstance(event, h11.EndOfMessage):
                assert not reader.trailing_data[0]
                return True
    return False
