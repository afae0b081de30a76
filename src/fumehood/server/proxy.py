"""Carries one HTTP request or WebSocket to a port in a sandbox. The host opens no port for it."""

import asyncio
import socket
import weakref
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial
from typing import Any, cast

import aiohttp
from aiohttp import web
from aiohttp.base_protocol import BaseProtocol
from aiohttp.client_proto import ResponseHandler
from multidict import CIMultiDict, MultiMapping
from yarl import URL

from fumehood.errors import FumehoodError, RateLimited
from fumehood.firewall.pipes import ChannelPipe, SocketPipe, splice
from fumehood.ops.sandbox import Connect
from fumehood.server import bodies
from fumehood.server.bodies import Refused
from fumehood.supervisor.core import Supervisor

MAX_OPEN = 128
"""Requests and WebSockets at once, for one sandbox."""

_HOP_BY_HOP = {
    *("connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection"),
    *("te", "trailer", "transfer-encoding", "upgrade", "expect"),
}
_NOT_OURS_TO_ADD = ("Accept", "Accept-Encoding", "User-Agent", "Content-Type")
_UPGRADE = {"Connection": "Upgrade", "Upgrade": "websocket"}
_READ_AHEAD = 64 << 10


_open: "weakref.WeakKeyDictionary[Supervisor, int]" = weakref.WeakKeyDictionary()


async def forward(
    request: web.Request,
    supervisor: Supervisor,
    port: int,
    path: str,
    headers: MultiMapping[str],
    amend: Callable[[CIMultiDict[str]], None],
) -> web.StreamResponse:
    """Send `headers`, which must hold no secret of ours. `amend` edits those of the answer."""
    if _open.get(supervisor, 0) >= MAX_OPEN:
        raise RateLimited(f"a sandbox's previews take {MAX_OPEN} requests at once; try again")
    url = URL(f"http://sandbox{path if path.startswith('/') else '/'}", encoded=True)
    _open[supervisor] = _open.get(supervisor, 0) + 1
    try:
        async with plain_session(_Connector(supervisor, port)) as session:
            return await carry(request, session, url, end_to_end(headers), amend)
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, ValueError):
        message = f"nothing in the sandbox gave an HTTP answer on port {port}; start its server"
        raise Refused(502, "bad_gateway", message) from None
    finally:
        _open[supervisor] -= 1


def plain_session(connector: aiohttp.BaseConnector, connect: float = 0) -> aiohttp.ClientSession:
    """One that adds nothing, and remembers nothing. `connect` bounds a connection's start."""
    return aiohttp.ClientSession(
        connector=connector,
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=_NOT_OURS_TO_ADD,
        timeout=aiohttp.ClientTimeout(connect=connect or None),
        max_field_size=64 << 10,  # An editor's Content-Security-Policy is long.
    )


async def carry(
    request: web.Request,
    session: aiohttp.ClientSession,
    url: URL,
    headers: CIMultiDict[str],
    amend: Callable[[CIMultiDict[str]], None] = lambda headers: None,
) -> web.StreamResponse:
    if upgrading := _names_websocket(request.headers) and not request.body_exists:
        headers.update(_UPGRADE)

    async def body() -> AsyncIterator[bytes]:
        while data := await asyncio.wait_for(request.content.readany(), bodies.SILENCE_SECONDS):
            yield data

    data = body() if request.body_exists else None
    async with session.request(
        request.method, url, headers=headers, data=data, allow_redirects=False
    ) as answer:
        switched = upgrading and answer.status == 101 and _names_websocket(answer.headers)
        if not (switched or 200 <= answer.status < 600):
            raise ValueError
        response = web.StreamResponse(status=answer.status, headers=end_to_end(answer.headers))
        amend(response.headers)
        if switched:
            await _carry_socket(request, response, answer)
            return response
        await response.prepare(request)
        async for piece in answer.content.iter_any():
            await response.write(piece)
        return response


def _names_websocket(headers: MultiMapping[str]) -> bool:
    said = {name: headers.get(name, "").lower() for name in _UPGRADE}
    return said["Upgrade"] == "websocket" and "upgrade" in said["Connection"]


async def _carry_socket(
    request: web.Request, response: web.StreamResponse, answer: aiohttp.ClientResponse
) -> None:
    """As plain bytes. Whole messages would let each socket hold several times the largest one."""
    if answer.connection is None or (far := answer.connection.protocol) is None:
        raise aiohttp.ServerDisconnectedError
    inside, outside = _Upgraded(far), _Upgraded(request.protocol)
    far.set_parser(inside, inside.incoming)
    response.headers.update(_UPGRADE)
    response.force_close()
    await response.prepare(request)
    request.protocol.set_parser(cast(Any, outside))
    pumps = [asyncio.create_task(it) for it in (inside.pump(outside), outside.pump(inside))]
    try:
        await asyncio.wait(pumps[:1])  # A client that leaves cancels us.
    finally:
        for pump in pumps:
            pump.cancel()


class _Upgraded:
    """One connection once HTTP is over. aiohttp takes it for a WebSocket's parser."""

    def __init__(self, protocol: BaseProtocol) -> None:
        loop = asyncio.get_running_loop()
        self.incoming = aiohttp.StreamReader(protocol, _READ_AHEAD, loop=loop)
        self.outgoing = aiohttp.http.StreamWriter(protocol, loop)

    def feed_data(self, data: bytes) -> tuple[bool, bytes]:
        self.incoming.feed_data(data)
        return False, b""

    def feed_eof(self) -> None:
        self.incoming.feed_eof()

    async def pump(self, sink: "_Upgraded") -> None:
        with suppress(OSError, aiohttp.ClientError):
            async for piece in self.incoming.iter_any():
                await sink.outgoing.write(piece)


def end_to_end(headers: MultiMapping[str]) -> CIMultiDict[str]:
    dropped = _HOP_BY_HOP | set(headers.get("Connection", "").lower().replace(",", " ").split())
    return CIMultiDict((name, it) for name, it in headers.items() if name.lower() not in dropped)


class _Connector(aiohttp.BaseConnector):
    """Whatever a URL or a redirect says, each connection leads to the one port inside."""

    def __init__(self, supervisor: Supervisor, port: int) -> None:
        super().__init__()
        self._supervisor = supervisor
        self._port = port
        self._tasks: list[asyncio.Task[None]] = []

    async def _create_connection(self, *arguments: Any, **keywords: Any) -> ResponseHandler:
        near, far = socket.socketpair()
        handler = partial(ResponseHandler, asyncio.get_running_loop())
        try:
            _, pipe = await asyncio.get_running_loop().create_connection(SocketPipe, sock=far)
            self._tasks.append(asyncio.create_task(self._carry(pipe)))
            return (await asyncio.get_running_loop().create_connection(handler, sock=near))[1]
        except BaseException:
            near.close()
            raise

    async def _carry(self, pipe: SocketPipe) -> None:
        inside = None
        try:
            with suppress(OSError, FumehoodError):
                inside = ChannelPipe(await self._supervisor.perform(Connect(self._port)))
                await splice(pipe, inside)
        finally:
            for end in filter(None, (pipe, inside)):
                end.close()

    async def close(self, **keywords: Any) -> None:
        for task in self._tasks:
            task.cancel()
        await super().close(**keywords)
