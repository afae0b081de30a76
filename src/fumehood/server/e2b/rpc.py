"""Serves envd's calls, which speak Connect."""

import asyncio
import re
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from functools import wraps
from typing import Any, TypeVar

from aiohttp import web

from fumehood.backends import connect
from fumehood.backends.connect import ConnectError
from fumehood.errors import ConfigError
from fumehood.server import bodies, gateway
from fumehood.server.bodies import Refused
from fumehood.server.e2b import access

Message = dict[str, Any]
Unary = Callable[[web.Request, Message], Awaitable[Message]]
Streaming = Callable[[web.Request, Message], AsyncGenerator[Message, None]]

_QUIET_SECONDS = 90
_PIECE = 64 << 10
_T = TypeVar("_T")
_CODES = {
    **dict.fromkeys((400, 405, 409, 415), "invalid_argument"),
    **dict.fromkeys((413, 429), "resource_exhausted"),
    **dict.fromkeys((502, 503), "unavailable"),
    401: "unauthenticated",
    403: "permission_denied",
    404: "not_found",
    408: "deadline_exceeded",
    501: "unimplemented",
}
_WORDS = {"EEXIST": "already_exists", "ENOSPC": "resource_exhausted", "EIO": "internal"}


class Calls(list[web.RouteDef]):
    """The routes of one service."""

    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def unary(self, method: str) -> Callable[[Unary], Unary]:
        def add(work: Unary) -> Unary:
            @wraps(work)
            async def handle(request: web.Request) -> web.StreamResponse:
                _require_json(request)
                message = await bodies.read_json(request)
                return await gateway.send(request, await work(request, message))

            self.append(web.post(f"/{self._service}/{method}", handle))
            return work

        return add

    def streaming(self, method: str) -> Callable[[Streaming], Streaming]:
        """A call with one message in, and any number out."""

        def add(work: Streaming) -> Streaming:
            async def replies(request: web.Request) -> AsyncGenerator[Message, None]:
                deframer = connect.Deframer(bodies.MAX_JSON)
                body = await bodies.read_bytes(request, bodies.MAX_JSON)
                size = 5 + int.from_bytes(body[1:5], "big")
                found = deframer.feed(body[:size])
                if len(body) != size or not found:
                    raise ConfigError("the body must be one framed message; use E2B's SDK")
                asked = bodies.parse_json(found[0][1], request[bodies.SHARE])
                async with aclosing(work(request, asked)) as out:
                    async for message in out:
                        yield message

            self.add_stream(method, replies)
            return work

        return add

    def add_stream(
        self, method: str, replies: Callable[[web.Request], AsyncGenerator[Message, None]]
    ) -> None:
        async def handle(request: web.Request) -> web.StreamResponse:
            _require_json(request)
            response = web.StreamResponse(headers={"Content-Type": connect.STREAM_TYPE})
            failure = None
            try:
                async with aclosing(replies(request)) as out:
                    async for message in out:
                        await response.prepare(request)
                        await gateway.write(request, response, [connect.frame(message)])
            except ConnectError as error:
                failure = error
            except Exception as error:
                if isinstance(error, ConnectionError) or not (it := bodies.refusal_for(error)):
                    raise
                if response.prepared and access.was_killed(request):
                    raise
                failure = _as_error(request, it)
            await response.prepare(request)
            await response.write_eof(connect.end_frame(failure))
            return response

        self.append(web.post(f"/{self._service}/{method}", handle))


async def messages(request: web.Request, most: int) -> AsyncIterator[Message]:
    """Those of a client's stream. It may be silent for as long as the SDKs' keep-alives allow."""
    deframer = connect.Deframer(most)
    request[bodies.SHARE].take(most)
    while True:
        try:
            async with asyncio.timeout(_QUIET_SECONDS):
                data = await request.content.read(_PIECE)
        except TimeoutError:
            message = f"the stream said nothing for {_QUIET_SECONDS} s; send keep-alives"
            raise Refused(408, "timeout", message) from None
        except web.RequestPayloadError:
            raise ConfigError("the body is cut short or damaged; send it again") from None
        if not data:
            deframer.finish()
            return
        for _, text in deframer.feed(data):
            yield bodies.parse_json(text)
        await asyncio.sleep(0)


def field(message: Message, name: str, kind: type[_T], default: _T | None = None) -> _T:
    """A field that is left out has its zero value. Unknown ones are ignored, as Connect has it."""
    value = message.get(name)
    if value is None:
        return kind() if default is None else default
    if kind is int and isinstance(value, str) and re.fullmatch("[0-9]{1,18}", value):
        value = int(value)
    if type(value) is not kind:
        raise ConfigError(f"{name} has the wrong type; send a JSON {kind.__name__}")
    return value


def header_number(request: web.Request, name: str) -> int:
    """0 if it is not there."""
    if not re.fullmatch("[0-9]{1,10}", text := request.headers.get(name, "0").strip()):
        raise ConfigError(f"the header {name} must be a whole number of up to 10 digits")
    return int(text)


def quiet_seconds(request: web.Request) -> int:
    """How long a stream may say nothing, before it sends a keep-alive."""
    return header_number(request, "Keepalive-Ping-Interval") or _QUIET_SECONDS


def render(request: web.Request, refused: Refused) -> web.Response:
    if refused.status == 502:  # As E2B's proxy says it, which is what the SDKs look for.
        return access.render(request, refused)
    error = _as_error(request, refused)
    return web.json_response(error.as_json(), status=connect.STATUSES[error.code])


def _as_error(request: web.Request, refused: Refused) -> ConnectError:
    refused = access.in_e2bs_terms(request, refused)
    code = _WORDS.get(refused.error) or _CODES.get(refused.status, "internal")
    return ConnectError(code, str(refused))


def _require_json(request: web.Request) -> None:
    if "proto" in request.content_type or "grpc" in request.content_type:
        raise access.not_served("protobuf or gRPC", "use Connect's JSON codec, as the SDKs do")
