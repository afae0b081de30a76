"""The guest's name server. The input is a query, and the supervisor's part is played here."""

import asyncio
import struct
from unittest import mock

from fumehood.guest import network

COVERS = ["guest.network"]
_ADDRESS = "127.77.1.2"
SEEDS = [
    struct.pack("!6H", 7, 0x100, 1, 0, 0, 0) + name + b"\0" + struct.pack("!2H", kind, 1)
    for name, kind in [(b"\3Yes\7example", 1), (b"\2no\7example", 1), (b"\3yes", 28)]
]


def check(data):
    query, asked = data[:1024], []

    async def address_of(name):
        asked.append(name)
        return _ADDRESS if name.startswith("yes") else None

    with mock.patch.object(network, "_address_of", address_of):
        try:
            reply = asyncio.run(network._answer(query))
        except (ValueError, IndexError):  # `serve` drops these.
            return False
    ident, flags, questions, answers, *others = struct.unpack_from("!6H", reply)
    assert (ident.to_bytes(2), flags >> 15, questions, others) == (query[:2], 1, 1, [0, 0])
    labels, end = _name(reply)
    assert reply[12 : end + 4] == query[12 : end + 4]
    # It is asked for under the name that the question has, and under no other.
    assert [name.split(".") for name in asked] in ([], [labels or [""]])
    assert answers == any(name.startswith("yes") for name in asked)
    answer = struct.pack("!3HIH4B", 0xC00C, 1, 1, 0, 4, *map(int, _ADDRESS.split(".")))
    assert reply[end + 4 :] == answer * answers
    return True


def _name(message):
    """As RFC 1035 has it, where a length over 63 is a pointer or is reserved."""
    labels, place = [], 12
    while length := message[place]:
        assert length < 64
        labels.append(message[place + 1 :][:length].decode().lower())
        place += 1 + length
    return labels, place + 1
