"""A request's head and its path, against how servers of several kinds would read that path."""

import fnmatch
import posixpath
import re
from urllib.parse import unquote, urljoin, urlsplit

import h11

from fumehood.firewall import messages, paths
from fumehood.firewall.policy import Policy, Refusal

COVERS = ["firewall.paths", "firewall.messages"]
_HOST = "example.com"
_ONLY_V1 = Policy([f"GET {_HOST}/v1/*"])
_ALL_BUT_ADMIN = Policy([_HOST], [f"{_HOST}/admin"])
SEEDS = [
    b"GET %s HTTP/1.1\r\nHost: example.com\r\nContent-Length: 0" % target
    for target in (
        *(b"/v1/a/../b/./c?d", b"/v1/%2e%2E/admin", b"/v1/..;/admin/x", b"/v1/a%2f..%2f..%2fadmin"),
        *(b"//v1//%2561dmin", b"/a;b/..\\Admin", b"https://example.com:443/v1/*a*", b"/%61dmin;a/"),
    )
] + [b"CONNECT [::1]:443 HTTP/1.0\r\nProxy_Authorization: a"]


def _tidied(path):
    return posixpath.normpath("/" + path.lstrip("/"))


_SERVERS = [
    lambda path: path,
    lambda path: urlsplit(urljoin("http://example.com/", path.replace(";", "%3B"))).path,
    lambda path: _tidied(unquote(path)),
    lambda path: _tidied(unquote(unquote(path))),
    lambda path: _tidied(unquote(path).replace("\\", "/")),
    lambda path: _tidied(unquote(re.sub(r";[^/]*", "", path))),
    lambda path: _tidied(unquote(path).partition("\0")[0]),
]


def check(data):
    server = h11.Connection(h11.SERVER)
    server.receive_data(data + b"\r\n\r\n")
    try:
        if not isinstance(request := server.next_event(), h11.Request):
            return False
        target = messages.target_of(request)
    except (h11.RemoteProtocolError, Refusal):
        return False
    kept = {name.replace(b"_", b"-") for name, _ in messages.passed_on(request.headers)}
    assert b"proxy-authorization" not in kept
    if target.path:
        _check_path(target.path)
    return True


def _check_path(given):
    path = paths.resolve(given)
    assert paths.resolve(path) == path and not {".", ".."} & set(path.split("/"))
    if not re.search("//|[%;]", given):
        assert path == urljoin("http://example.com", given).removeprefix("http://example.com")
    readings = [_tidied(server(path)) + "/" for server in _SERVERS]
    verdict = _ONLY_V1.request(_HOST, 443, "GET", path)
    if verdict.allowed:
        assert all(reading.startswith("/v1/") for reading in readings)
    elif verdict.rule:
        assert Policy([verdict.rule]).request(_HOST, 443, "GET", path).allowed
    if _ALL_BUT_ADMIN.request(_HOST, 443, "GET", path).allowed:
        assert not any(reading.lower().startswith("/admin/") for reading in readings)
    if not re.search(r"[?[]", pattern := given[:40]):
        text = given.replace("*", "a")[len(given) % 2 : 50]
        assert paths.matches(pattern, text) == fnmatch.fnmatchcase(text, pattern)
