"""The server's socket, from the first connection to the drain."""

import asyncio
import os
import resource
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from aiohttp import web

from fumehood.errors import ConfigError
from fumehood.server.gateway import SERVICE, Gateway, hang_up
from fumehood.tasks import Tasks

MAX_CONNECTIONS = 4096
FIRST_REQUEST_SECONDS = 20.0
IDLE_SECONDS = 75.0

_BACKLOG = 1024
_ACCEPTED_AT_ONCE = 128
_PAUSE_SECONDS = 1.0
_TCP_OPTIONS = {
    # A peer that has vanished, or takes nothing for two minutes, loses its connection.
    "TCP_KEEPIDLE": 30,
    "TCP_KEEPINTVL": 15,
    "TCP_USER_TIMEOUT": 120_000,
}


def bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        sock = socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except OSError as error:
        number = error.errno or 0
        reason = os.strerror(number) if number > 0 else "there is no such host"
        raise ConfigError(
            f"cannot listen on port {port} of {host}: {reason}; choose another --port or --host"
        ) from None
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        with suppress(AttributeError, OSError):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return sock


def allow_many_files() -> None:
    with suppress(ValueError, OSError):
        now, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(now, min(most, 1 << 16)), most))


def tls_context(certificate: str, key: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.set_alpn_protocols(["http/1.1"])
    try:
        context.load_cert_chain(certificate, key, password=b"")
    except OSError as error:
        cause = "they are not a pair" if isinstance(error, ssl.SSLError) else error.strerror
        raise ConfigError(
            f"cannot load the certificate {certificate!r} and its key: {cause}; give PEM files,"
            " with no passphrase, as --tls-cert and --tls-key"
        ) from None
    return context


class Door:
    """Accepts connections. asyncio's server would buffer for TLS before we could count them."""

    def __init__(self, sock: socket.socket, admit: Callable[[socket.socket], None]) -> None:
        self._sock = sock
        self._admit = admit
        self._loop = asyncio.get_running_loop()
        sock.setblocking(False)
        sock.listen(_BACKLOG)
        self._open()

    def close(self) -> None:
        if self._sock.fileno() >= 0:
            self._loop.remove_reader(self._sock)
            self._sock.close()

    def _open(self) -> None:
        if self._sock.fileno() >= 0:
            self._loop.add_reader(self._sock, self._accept)

    def _accept(self) -> None:
        for _ in range(_ACCEPTED_AT_ONCE):
            try:
                client, _address = self._sock.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:  # Out of descriptors, and the socket would stay readable.
                self._loop.remove_reader(self._sock)
                self._loop.call_later(_PAUSE_SECONDS, self._open)
                return
            self._admit(client)


class Listener:
    """Bounds the server's connections, and drains them at its end."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._runner = web.AppRunner(
            gateway.app,
            handler_cancellation=True,
            auto_decompress=False,
            access_log=None,
            keepalive_timeout=IDLE_SECONDS,
            shutdown_timeout=5.0,
        )
        self._joining: dict[web.RequestHandler, asyncio.Task[None]] = {}
        self._turned_away = Tasks()
        self._silent: dict[web.RequestHandler, float] = {}
        """Those that have made no request yet, and when each came."""
        gateway.on_request = lambda request: self._silent.pop(request.protocol, None)

    async def start(self, sock: socket.socket, tls: ssl.SSLContext | None) -> None:
        await self._runner.setup()
        self._door = await self.also(sock, tls)
        self._sweeper = asyncio.create_task(self._hang_up_on_the_silent())

    async def also(self, sock: socket.socket, tls: ssl.SSLContext | None) -> Door:
        """Serve another socket, which the caller closes."""
        return Door(sock, partial(self._admit, tls))

    async def drain(self, seconds: float | None, hurry: asyncio.Event) -> None:
        """Refuse new requests, and give those under way `seconds`. A WebSocket never finishes."""
        self._gateway.app[SERVICE].draining = True
        calls, lasting = self._gateway.calls, self._gateway.lasting
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not hurry.is_set() and (
                    any("Upgrade" not in it.headers for it in calls.values())
                    or any(it.busy for it in lasting)
                ):
                    await asyncio.sleep(0.02)
        self._door.close()
        for task in (self._sweeper, *self._joining.values()):
            task.cancel()
        for work in lasting:
            await work.close()
        for request in list(calls.values()):
            hang_up(request)
        await self._runner.cleanup()

    def _admit(self, tls: ssl.SSLContext | None, client: socket.socket) -> None:
        server, loop = self._runner.server, asyncio.get_running_loop()
        if server and len(server.connections) + len(self._joining) < MAX_CONNECTIONS:
            handler = server()
            self._silent[handler] = loop.time()
            self._joining[handler] = loop.create_task(self._join(handler, client, tls))
        elif tls:  # To say why would take the handshake that there is no room for.
            client.close()
        else:
            self._turned_away.start(loop.connect_accepted_socket(_TurnedAway, client))

    async def _join(
        self, handler: web.RequestHandler, client: socket.socket, tls: ssl.SSLContext | None
    ) -> None:
        patience = FIRST_REQUEST_SECONDS if tls else None
        try:
            with suppress(OSError):
                await asyncio.get_running_loop().connect_accepted_socket(
                    lambda: handler, client, ssl=tls, ssl_handshake_timeout=patience
                )
        finally:
            del self._joining[handler]

    async def _hang_up_on_the_silent(self) -> None:
        while True:
            await asyncio.sleep(_PAUSE_SECONDS)
            overdue = asyncio.get_running_loop().time() - FIRST_REQUEST_SECONDS
            for handler, came in list(self._silent.items()):
                if handler not in self._joining and (came < overdue or not handler.transport):
                    del self._silent[handler]
                    handler.force_close()


class _TurnedAway(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.WriteTransport)
        body = '{"code": 503, "error": "full", "message": "too many connections; try again"}'
        transport.write(
            "HTTP/1.1 503 Service Unavailable\r\nRetry-After: 1\r\nConnection: close\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        # Not at once: closing on an unread request would reset the connection, answer and all.
        asyncio.get_running_loop().call_later(0.25, transport.abort)
