"""What the relay checks and changes in the head of an HTTP message. It does no I/O."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import h11

from fumehood.firewall.policy import Refusal
from fumehood.options.network_hosts import canonical_host, parse_port, split_authority

Headers = list[tuple[bytes, bytes]]

LONGEST_HEAD = 64 << 10
EXPECT_A_BODY = (b"POST", b"PUT", b"PATCH")

# These are about one hop. h11 frames each body anew.
_ONE_HOP = frozenset(
    b"connection keep-alive upgrade http2-settings proxy-connection proxy-authorization"
    b" proxy-authenticate".split()
)
# With these, some servers act on another host, method or path than the one that was checked.
OVERRIDES = frozenset(
    b"x-http-method-override x-http-method x-method-override x-original-url x-rewrite-url"
    b" x-forwarded-host x-host x-http-host-override forwarded x-original-uri x-forwarded-uri"
    b" x-original-method x-forwarded-method".split()
)
_TARGET = re.compile(r"(?i)(?:(https?)://([^/?#@]+))?(/[^?#]*)?(\?[^#]*)?")


@dataclass(frozen=True)
class Target:
    """What a request line asks for."""

    path: str
    query: str = ""
    place: tuple[str, int] | None = None
    """The host and port, where the line has a whole URL."""
    secure: bool = False


def target_of(request: h11.Request) -> Target:
    """Also refuses a request that two servers could read in two ways."""
    headers = request.headers.raw_items()
    names = [name.lower() for name, _ in headers]
    size = len(request.target) + sum(len(name) + len(value) for name, value in headers)
    if size > LONGEST_HEAD:
        raise Refusal("the request's header is over 64k", 431)
    if request.http_version not in (b"1.0", b"1.1"):
        raise Refusal("only HTTP/1.0 and HTTP/1.1 can be checked", 505)
    if {b"transfer_encoding", b"content_length"} & set(names) or (
        b"transfer-encoding" in names
        and (b"content-length" in names or request.http_version == b"1.0")
    ):
        raise Refusal("the request gives the length of its body in two ways", 400)
    text = request.target.decode()
    if request.method == b"CONNECT":
        return Target("", place=host_and_port(text, 443))
    found = _TARGET.fullmatch(text)
    if not found or not (found[2] or found[3]):
        raise Refusal("the request's target is malformed", 400)
    secure = (found[1] or "").lower() == "https"
    place = host_and_port(found[2], 443 if secure else 80) if found[2] else None
    return Target(found[3] or "/", found[4] or "", place, secure)


def host_and_port(text: str, usual_port: int) -> tuple[str, int]:
    host, port = split_authority(text)
    try:
        if not text.isascii():  # The server gets it as it is, and may take it for another name.
            raise ValueError
        return canonical_host(host), parse_port(port) if port else usual_port
    except ValueError:
        raise Refusal("the request's host is malformed", 400) from None


def value_of(message: h11.Request | h11.Response | h11.InformationalResponse, name: bytes) -> bytes:
    return b",".join([value for key, value in message.headers.raw_items() if key.lower() == name])


def passed_on(headers: Iterable[tuple[bytes, bytes]], without: Collection[bytes] = ()) -> Headers:
    """`without` are in lower case. Many servers read _ in a name as -, and so do we."""
    return [
        (name, value)
        for name, value in headers
        if (key := plain_name(name)) not in _ONE_HOP and key not in without
    ]


def plain_name(name: bytes) -> bytes:
    return name.lower().replace(b"_", b"-")
