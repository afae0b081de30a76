"""A client's first bytes, against OpenSSL's reading of them.

A row is an extension, [kind, body]; ["name", name]; or ["records", size], which cuts the hello up.
"""

import contextlib
import ssl

from fuzz._inputs import damaged, fitting, lines, pieces, raw, rows, unsigned

from fumehood.firewall import connection

COVERS = ["firewall.connection"]
_USUAL = [[10, "\0\2\0\x17"], [13, "\0\2\4\3"], [16, "\0\3\2h2"], [21, "\0\0"]]
SEEDS = [
    lines(["name", "example.com"], *_USUAL),
    lines(*_USUAL, ["name", "example.com"], ["records", 3], ["poke", 2, "\3"]),
    lines(["records", 40], [0, "\0\4\0\0\1a"], ["poke", 20, "\0"]),
    lines(*_USUAL),
    lines(["poke", 0, "GET / HTTP/1.1\r\n"]),
]
_SERVER = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)


def check(data):
    opening = _opening(list(rows(data)))
    if not opening:
        return False
    kind, late = connection.protocol_of(opening), connection.LateOpening()
    if kind in ("tls", "http") and len(opening) < 2048:
        assert any(late.turns_out_web(piece) for piece in pieces(opening, data))
    name = _by_us([opening])
    assert name == _by_us(pieces(opening, data))
    if theirs := _by_openssl(opening):
        assert kind == "tls" and name in (theirs, ValueError)
    return isinstance(name, str) or kind == "http"


def _by_us(arrivals):
    hello = connection.Hello()
    try:
        return next((it for it in map(hello.feed, arrivals) if it is not None), None)
    except ValueError:
        return ValueError


def _by_openssl(opening):
    names, incoming = [None], ssl.MemoryBIO()
    _SERVER.sni_callback = lambda _, name, __: names.append(name)
    incoming.write(opening)
    # Python cannot hand its callback a name that is not ASCII, and we refuse those.
    if _by_us([opening]) is not ValueError:
        with contextlib.suppress(ssl.SSLError):
            _SERVER.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True).do_handshake()
    return names[-1]


def _opening(described):
    extensions, size = b"", 1 << 14
    for row in described:
        if fitting(row, str, str) and row[0] == "name":
            extensions += b"\0\0" + _vector(_vector(b"\0" + _vector(raw(row[1]))))
        elif fitting(row, int, str):
            extensions += unsigned(row[0], 16).to_bytes(2) + _vector(raw(row[1]))
        elif fitting(row, str, int) and row[0] == "records":
            size = 1 + unsigned(row[1], 14)
    hello = b"\3\3" + bytes(32) + b"\0" + _vector(b"\xc0\x2b") + b"\1\0" + _vector(extensions)
    message = b"\1" + _vector(hello, 3)
    starts = range(0, len(message), size)
    opening = b"".join(b"\x16\3\1" + _vector(message[start : start + size]) for start in starts)
    for row in described:
        opening = damaged(opening, row)
    return opening


def _vector(data, width=2):
    return unsigned(len(data), 8 * width).to_bytes(width) + data
