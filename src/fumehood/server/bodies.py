"""Reads what a client sends, within limits, and gives each refusal a status and a line."""

import asyncio
import errno
import json
import math
import zlib
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

from aiohttp import web

from fumehood import errors
from fumehood.errors import ConfigError, RateLimited
from fumehood.options.values import format_size, quoted, suggestion

MAX_JSON = 16 << 20
MAX_DEPTH = 32
MAX_ITEMS = 100_000
MAX_HELD = 1 << 30
"""Bytes of bodies in memory at once. One key may have half."""
SILENCE_SECONDS = 30.0

_PIECE = 256 << 10
_PARSED_ITEM = 100  # Bytes, whatever its text takes.
_TYPES = {str: "text", int: "a whole number", bool: "true or false", list: "a list"}
_TYPES |= {dict: "an object", float: "a number"}


class Refused(errors.FumehoodError):
    """`error` is a word for programs to match, and `retry_after` is in seconds."""

    def __init__(
        self, status: int, error: str, message: str, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.error = error
        self.retry_after = retry_after


class Full(errors.RateLimited):
    """The whole server has no room, whatever the key has left."""


_KINDS: tuple[tuple[type[BaseException], int, str], ...] = (
    (Full, 503, "full"),
    (errors.RateLimited, 429, "rate_limited"),
    (errors.PolicyDenied, 403, "denied"),
    (errors.SandboxPaused, 409, "paused"),
    (errors.SandboxGone, 409, "not_running"),
    (errors.BackendUnavailable, 503, "unavailable"),
    (errors.AuditError, 503, "unavailable"),
    (errors.ConfigError, 400, "invalid"),
    (errors.FumehoodError, 409, "conflict"),
    (TimeoutError, 408, "timeout"),
)
_FILE_STATUSES = {
    errno.ENOENT: 404,
    errno.EFBIG: 413,
    errno.ENAMETOOLONG: 400,
    errno.EINVAL: 400,
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), 403),
}
_RETRY_SECONDS = 1.0


def refusal_for(error: BaseException) -> Refused | None:
    """None for a fault of our own."""
    if isinstance(error, Refused):
        return error
    if isinstance(error, web.HTTPException):
        word = error.reason.lower().replace(" ", "_")
        message = f"{error.reason.lower()}; /v1/openapi.json lists the routes"
        return Refused(error.status, word, message)
    for kind, status, word in _KINDS:
        if isinstance(error, kind):
            wait = getattr(error, "retry_after", 0) or _RETRY_SECONDS
            return Refused(status, word, str(error) or word, wait if status in (429, 503) else None)
    if isinstance(error, OSError) and error.errno and error.errno in errno.errorcode:
        status = _FILE_STATUSES.get(error.errno, 409)
        return Refused(status, errno.errorcode[error.errno], str(error).partition("] ")[2])
    return None


def document_of(refused: Refused) -> dict[str, Any]:
    """Our shape. E2B's clients read it too."""
    return {"code": refused.status, "error": refused.error, "message": str(refused)}


def as_json(request: web.Request, refused: Refused) -> web.Response:
    return web.json_response(document_of(refused), status=refused.status)


def headers_of(refused: Refused) -> dict[str, str]:
    if refused.retry_after is not None:
        return {"Retry-After": str(max(math.ceil(refused.retry_after), 1))}
    return {"WWW-Authenticate": "Bearer"} if refused.status == 401 else {}


class Budget:
    """The memory that requests hold."""

    def __init__(self) -> None:
        self._held: Counter[str] = Counter()

    @contextmanager
    def share(self, owner: str) -> Iterator["Share"]:
        share = Share(self._held, owner)
        try:
            yield share
        finally:
            self._held[owner] -= share.size


class Share:
    """One request's part of the `Budget`."""

    def __init__(self, held: Counter[str], owner: str) -> None:
        self.size = 0
        self._held = held
        self._owner = owner

    def take(self, size: int) -> None:
        if self._held[self._owner] + size > MAX_HELD // 2:
            raise RateLimited("this key is sending too much at once; try again shortly")
        if self._held.total() + size > MAX_HELD:
            raise Full("the server is being sent too much at once; try again shortly")
        self._held[self._owner] += size
        self.size += size


SHARE = web.RequestKey("share", Share)


async def pieces(request: web.Request, most: int) -> AsyncIterator[bytes]:
    """The body as it comes, with gzip undone. None of it is kept."""
    encoding = request.headers.get("Content-Encoding", "identity").strip().lower()
    if encoding not in ("identity", "gzip"):
        raise Refused(415, "invalid", "the body's encoding is unknown; use gzip, or none")
    too_large = Refused(413, "too_large", f"the body is over {format_size(most)}; send less")
    if (request.content_length or 0) > most:
        raise too_large
    inflater, total = zlib.decompressobj(31) if encoding == "gzip" else None, 0
    while True:
        try:
            if not (inflater and (data := inflater.unconsumed_tail)):
                async with asyncio.timeout(SILENCE_SECONDS):
                    data = await request.content.read(_PIECE)
            ended = not data
            if inflater:
                data = inflater.flush() if ended else inflater.decompress(data, _PIECE)
                if inflater.unused_data or (ended and not inflater.eof):
                    raise zlib.error
        except TimeoutError:
            message = f"no more of the body came in {SILENCE_SECONDS:g} s; send it again"
            raise Refused(408, "timeout", message) from None
        except (zlib.error, web.RequestPayloadError, ConnectionError):
            raise ConfigError("the body is cut short or damaged; send it again") from None
        total += len(data)
        if total > most:
            raise too_large
        if data:
            yield data
        if ended:
            return


async def read_bytes(request: web.Request, most: int) -> bytes:
    """The whole body. It counts against the key until the request ends."""
    body = bytearray()
    async for piece in pieces(request, most):
        request[SHARE].take(len(piece))
        body += piece
    return bytes(body)


async def read_json(request: web.Request, most: int = MAX_JSON) -> dict[str, Any]:
    """A JSON object, whatever the content type says. No body is an empty one."""
    return parse_json(await read_bytes(request, most) or b"{}", request[SHARE])


def parse_json(data: bytes, share: Share | None = None) -> dict[str, Any]:
    """`share` is charged for the items, where they are kept as long as the request."""
    too_deep = ConfigError(f"the body is nested more than {MAX_DEPTH} deep; flatten it")
    # Counted first: a parsed item takes twenty times its text. Code has commas too, so not tightly.
    if sum(map(data.count, (b"[", b"{", b","))) > 10 * MAX_ITEMS:
        raise Refused(413, "too_large", "the body has too many commas; send large data as a file")
    try:
        document = json.loads(data, parse_constant=int)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        where = f" ({error})" if isinstance(error, json.JSONDecodeError) else ""
        raise ConfigError(f"the body is not valid JSON{where}; check its quoting") from None
    if not isinstance(document, dict):
        raise ConfigError('the body must be a JSON object, such as {"code": "print(1)"}')
    level: list[Any] = [document]
    for _ in range(MAX_DEPTH):
        inside = [it for part in level for it in (part.values() if type(part) is dict else part)]
        if len(inside) > MAX_ITEMS:
            raise Refused(413, "too_large", f"the body has over {MAX_ITEMS} items; send fewer")
        if math.inf in inside or -math.inf in inside:
            raise ConfigError("the body has a number that is too large; send a smaller one")
        if share:
            share.take(len(inside) * _PARSED_ITEM)
        if not (level := [it for it in inside if isinstance(it, dict | list)]):
            return document
    raise too_deep


def check_fields(
    body: dict[str, Any], required: str = "", /, **types: type | tuple[type, ...]
) -> dict[str, Any]:
    """`body` without its nulls, once every field is known and has its type."""
    for name, value in body.items():
        if name not in types:
            remedy = suggestion(name, types) or f"the fields are {', '.join(types) or 'none'}"
            raise ConfigError(f"unknown field {quoted(name)}; {remedy}")
        kinds = wanted if isinstance(wanted := types[name], tuple) else (wanted,)
        if value is not None and type(value) not in kinds:
            raise ConfigError(f"{name} must be {' or '.join(_TYPES[kind] for kind in kinds)}")
    if required and body.get(required) is None:
        raise ConfigError(f"the body has no {required!r}; add it")
    return {name: value for name, value in body.items() if value is not None}
