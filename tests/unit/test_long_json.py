"""JSON that is written in pieces says what JSON that is written at once would."""

import base64
import json

import pytest

from fumehood import long_json
from fumehood.long_json import PIECE, Base64, Items, Text


@pytest.mark.parametrize("tail", [b"", b"\xf0\x9f", b"\xff"])
@pytest.mark.parametrize("shift", range(4))
def test_a_cut_may_fall_anywhere(shift, tail):
    data = b"x" * shift + '\0"é😀'.encode() * PIECE + tail
    text = data.decode(errors="replace")
    document = {"a": [Text(data), Text(text)], "b": Base64(data), "c": Items(iter([{}, 1]))}
    pieces = list(long_json.pieces(long_json.parts(document)))
    assert max(map(len, pieces)) <= 12 * PIECE
    expected = {"a": [text, text], "b": base64.b64encode(data).decode(), "c": [{}, 1]}
    assert json.loads(b"".join(pieces)) == expected
    assert long_json.is_utf8(data) == (not tail)
