"""The MCP server over streamable HTTP: on loopback, behind a token, with a sandbox a session."""

import asyncio
import hmac
import logging
import os
import socket
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn
from mcp import types
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.transport_security import TransportSecurityMiddleware, TransportSecuritySettings
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import Message, Receive, Scope, Send

from fumehood import AsyncSandbox, ConfigError
from fumehood.cli.mcp_server import ClientSandbox, Context, Settings, make_server, stop_signal
from fumehood.client.handle import Handle
from fumehood.tasks import Tasks

_SESSION = "mcp-session-id"
_ABANDONED_SECONDS = (
    1800.0  # Even with no idle timeout, a client that vanished must free its place.
)
_SMALLEST_BODY_LIMIT = 8 << 20


async def serve_http(
    settings: Settings, port: int, token: str, max_clients: int, announce: Callable[[str], None]
) -> int:
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise ConfigError(
            f"cannot listen on port {port}: {reason}; choose another --port"
        ) from None
    with listener:
        # A fault of the set-up is better told to whoever starts the server than to each model.
        async with Handle(settings.options).as_a(AsyncSandbox):
            pass
        port = listener.getsockname()[1]
        app = _App(settings, port, token, max_clients)
        server = _Uvicorn(
            uvicorn.Config(
                app,
                interface="asgi3",
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_graceful_shutdown=2,
            )
        )
        stopped = stop_signal()
        try:
            async with app.sessions.run():
                serving = asyncio.create_task(server.serve([listener]))
                announce(f"http://127.0.0.1:{port}/mcp")
                either: list[asyncio.Future[Any]] = [stopped, serving]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
                server.should_exit = True
                # It would report each stream that is cut off now.
                logging.getLogger("uvicorn.error").disabled = True
        finally:
            await app.close()
        await serving
    return stopped.result() if stopped.done() else 0


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


class _App:
    """Checks each request before the SDK sees it, and ends a sandbox when its session ends."""

    def __init__(self, settings: Settings, port: int, token: str, max_clients: int) -> None:
        self._settings = settings
        self._token = token.encode()
        self._patience = settings.idle or _ABANDONED_SECONDS
        # This port only: a page that a sandbox serves on another is not to be trusted.
        hosts = [f"{name}:{port}".removesuffix(":80") for name in ("127.0.0.1", "localhost")]
        security = TransportSecuritySettings(
            allowed_hosts=hosts, allowed_origins=[f"http://{host}" for host in hosts]
        )
        self._security = TransportSecurityMiddleware(security)
        self.sessions = StreamableHTTPSessionManager(
            make_server(self._sandbox_for),
            security_settings=security,
            session_idle_timeout=self._patience,
            max_sessions=max_clients,
            max_request_body_size=max(_SMALLEST_BODY_LIMIT, 2 * settings.policy.max_write_bytes),
        )
        self._sandboxes: dict[str, ClientSandbox] = {}
        self._open_requests: Counter[str] = Counter()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._closing = Tasks()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        if refusal := await self._security.validate_request(request) or self._refusal(request):
            await refusal(scope, receive, send)
            return
        session = request.headers.get(_SESSION, "")

        async def watch(message: Message) -> None:
            if request.method == "DELETE" and message.get("status") == 200:
                self._end(session)
            await send(message)

        if timer := self._timers.pop(session, None):
            timer.cancel()
        self._open_requests[session] += 1
        try:
            await self.sessions.handle_request(scope, receive, watch)
        finally:
            self._open_requests -= Counter([session])
            # The SDK drops a session in the same case, but tells no one. Let it go first.
            if session in self._sandboxes and session not in self._open_requests:
                loop = asyncio.get_running_loop()
                self._timers[session] = loop.call_later(self._patience + 1, self._end, session)

    async def close(self) -> None:
        for session in list(self._sandboxes):
            self._end(session)
        await asyncio.gather(*self._closing)

    def _refusal(self, request: Request) -> Response | None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        given = token.strip().encode("latin-1")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given, self._token):
            text = "Send the server's token in the header 'Authorization: Bearer TOKEN'.\n"
            return PlainTextResponse(text, 401, {"WWW-Authenticate": "Bearer"})
        if request.scope["path"].rstrip("/") != "/mcp":
            return PlainTextResponse("The server is at /mcp.\n", 404)
        version = request.headers.get("mcp-protocol-version")
        if version is None or version in HANDSHAKE_PROTOCOL_VERSIONS:
            return None
        # Later versions have no sessions, so clients could not be told apart. They fall back.
        error = {
            "code": types.UNSUPPORTED_PROTOCOL_VERSION,
            "message": "A sandbox needs a session; use a protocol version that has `initialize`",
            "data": {"supported": list(HANDSHAKE_PROTOCOL_VERSIONS), "requested": version[:40]},
        }
        return JSONResponse({"jsonrpc": "2.0", "id": None, "error": error}, 400)

    def _sandbox_for(self, context: Context) -> ClientSandbox:
        assert context.request is not None
        session = context.request.headers[_SESSION]
        if session not in self._sandboxes:
            self._sandboxes[session] = ClientSandbox(self._settings)
        return self._sandboxes[session]

    def _end(self, session: str) -> None:
        if timer := self._timers.pop(session, None):
            timer.cancel()
        if sandbox := self._sandboxes.pop(session, None):
            self._closing.start(sandbox.close())
