"""The attach protocol, as a daemon or a server reads a client.

A line is `open`, `send` or `close`, the digit of a channel, and JSON. A message that is sent has
four bytes after it. A line of another kind is JSON that damages the stream.
"""

import asyncio
import logging
import struct
from collections.abc import Mapping
from typing import Literal
from unittest import mock

from fuzz._inputs import damaged, pieces, rows

from fumehood import FumehoodError, FunctionError, Result
from fumehood.ops import Notice, Operation, Upload
from fumehood.ops.processes import Launch
from fumehood.rpc import line, plain
from fumehood.rpc.peer import Peer, Room
from fumehood.wire import frames

COVERS = ["rpc.plain", "rpc.line", "rpc.peer"]
_BYTES = b'{"\\u0000": 2}'
SEEDS = [
    b'open 2 {"op": "run"}\nsend 2 {"launch": {"program": {"shell": "ls"}, "code": %s,'
    b' "env": {"A": "b"}, "stdin": null, "timeout": 1.5, "tty": [24, 80]}}' % _BYTES,
    b'open 2 {"op": "note", "kind": "a", "sizes": {"b": [1, 2]}}\n'
    b'close 2 {}\n["poke", 0, "\\u0000"]',
    b'open 2 {"op": "pour"}\nsend 2 {}\nsend 2 %s\nsend 2 null\n'
    b'open 4 {"op": "cancel", "number": 2}' % _BYTES,
    b'send 1 {"stdout_bytes": %s, "status": "timeout", "error": {"name": "E", "message": "m"},'
    b' "displays": [{"mime": "a/b", "data": "c", "formats": {}}], "duration": 1}' % _BYTES,
    b'close 1 {"error": "RateLimited", "message": "wait", "retry_after": 1.5}',
    b'close 1 {"error": "ENOENT", "message": "gone", "path": "/a"}',
]


class _Run(Operation[Launch]):
    op = "run"
    launch: Launch


class _Pour(Upload[bytes]):
    op = "pour"


class _Note(Notice):
    op = "note"
    kind: Literal["a", "b"]
    sizes: Mapping[str, tuple[int, ...]]


class _Ask(Operation[Result]):
    op = "ask"


class _Handlers:
    async def run(self, op: _Run) -> Launch:
        launch = op.launch
        assert type(launch.code) is bytes and all(type(it) is str for it in launch.env.values())
        assert launch.tty is None or list(map(type, launch.tty)) == [int, int]
        return launch

    async def pour(self, op: _Pour) -> bytes:
        return b"".join([piece async for piece in op.pieces])

    def note(self, op: _Note) -> None:
        assert op.kind in ("a", "b") and all(type(it) is tuple for it in op.sizes.values())


class _Connection:
    def __init__(self, arrivals):
        self._arrivals = arrivals

    async def read(self):
        for _ in range(1 if self._arrivals else 20):
            await asyncio.sleep(0)
        return self._arrivals.pop(0) if self._arrivals else b""

    async def write(self, data):
        pass

    def close(self):
        pass


def check(data):
    sent = frames.header(frames.HELLO, 0, 0, 2) + b"{}"
    kinds = {b"open": frames.OPEN, b"send": frames.DATA, b"close": frames.CLOSE}
    for said in data.split(b"\n")[:50]:
        word, number, text = [*said.split(b" ", 2), b"", b""][:3]
        if word in kinds and number.isdigit():
            payload = plain.HEADER.pack(len(text), 4) + text + b"blob" if word == b"send" else text
            sent += frames.header(kinds[word], 0, int(number[:1]), len(payload)) + payload
    stream = struct.pack("!BQI", 0, 0, len(sent)) + sent
    for row in rows(data):
        stream = damaged(stream, row)
    # A handler's unexpected error is logged, and not raised.
    with mock.patch.object(logging.getLogger("fumehood"), "error") as logged:
        accepted = asyncio.run(_serve(_Connection(pieces(b'{"received": 0}\n' + stream, data))))
    assert not logged.called, logged.call_args.kwargs
    return accepted


async def _serve(connection):
    peer = Peer(serving=True, room=Room(1 << 20))
    peer.serve(_Handlers())
    asking = asyncio.create_task(peer.perform(_Ask()))
    greeting, early = await line.hear_greeting(connection)
    await peer.line.carry(connection, greeting["received"], early, None)
    accepted = not peer.line.ended
    peer.end()
    await peer.settle()
    try:
        assert repr(await asking).startswith("Result(")
    except (FumehoodError, FunctionError, OSError) as error:
        assert plain.error_message(error)
    assert peer.room.free == peer.room.size
    return accepted
