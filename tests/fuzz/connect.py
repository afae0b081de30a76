"""E2B's framing, and the JSON in it. A line is a flag, as one digit, and then a message."""

import base64
import json
import struct

from fuzz._inputs import assert_one_line, pieces

from fumehood import ConfigError
from fumehood.backends import connect
from fumehood.server import bodies
from fumehood.server.bodies import Refused
from fumehood.server.e2b import rpc

COVERS = ["backends.connect"]
_MOST = 4096
SEEDS = [
    b'0{"process": {"pid": "12"}, "input": {"stdin": "aGk-_w"}}\n2{}',
    b'0{"pid": 1, "stdin": "aGk=", "list": [1.5, null, true, ["a"]]}',
    b"\0\0\0\0\2{}",
]


def check(data):
    stream = b"".join(
        struct.pack(">BI", int(line[:1]), len(line) - 1) + line[1:] if line[:1].isdigit() else line
        for line in data.split(b"\n")
    )
    found = _deframed([stream])
    assert found == _deframed(pieces(stream, data))
    if found is None:
        return False
    assert b"".join(struct.pack(">BI", flag, len(text)) + text for flag, text in found) == stream
    try:
        for _, text in found:
            assert len(text) <= _MOST
            _check_message(bodies.parse_json(text))
    except (ConfigError, Refused, connect.ConnectError) as error:
        assert_one_line(error)
        return False
    return True


def _deframed(arrivals):
    deframer = connect.Deframer(_MOST)
    try:
        found = [message for arrival in arrivals for message in deframer.feed(arrival)]
        deframer.finish()
    except connect.ConnectError as error:
        assert error.code in connect.STATUSES
        return None
    return found


def _check_message(message):
    json.dumps(message, allow_nan=False)
    ((_, text),) = connect.Deframer(1 << 20).feed(connect.frame(message))
    assert bodies.parse_json(text) == message
    for part in (message, rpc.field(message, "process", dict), rpc.field(message, "input", dict)):
        assert type(rpc.field(part, "pid", int)) is int
        data = connect.to_bytes(text := rpc.field(part, "stdin", str))
        assert data == base64.urlsafe_b64decode(text + "===")
        assert connect.to_bytes(connect.to_text(data)) == data
