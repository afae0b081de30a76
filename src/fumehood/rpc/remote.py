"""`backend="remote"`: the way to a server, by a WebSocket."""

import asyncio
import json
import os
import socket
import ssl
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from aiohttp import WSMsgType

from fumehood.errors import BackendUnavailable, ConfigError, PolicyDenied, RateLimited
from fumehood.firewall import tls
from fumehood.options import Options
from fumehood.options.network_hosts import address_of
from fumehood.options.remote import INSECURE
from fumehood.options.table import select
from fumehood.rpc.connection import NotNow
from fumehood.rpc.proxy import Endpoint

PATH = "/v1/attach"
LONGEST_MESSAGE = 1 << 20

DIAL_SECONDS = 15.0

_LONGEST_ERROR = 4096
_KEPT_HERE = select(lambda it: it.sent_to == "daemon")
_UNSET = Options()


class WebSocketTransport:
    """A message that is not binary ends the connection."""

    def __init__(self, websocket: Any, close: Callable[[], object]) -> None:
        self._websocket = websocket
        self._close = close

    async def read(self) -> bytes:
        message = await self._websocket.receive()
        return bytes(message.data) if message.type is WSMsgType.BINARY else b""

    async def write(self, data: bytes) -> None:
        await self._websocket.send_bytes(data)

    def close(self) -> None:
        self._close()


def endpoint(options: Options) -> Endpoint:
    if not options.url:
        raise ConfigError("the remote back end needs a server; set `url`, or FUMEHOOD_URL")
    if not options.api_key:
        raise ConfigError("the remote back end needs a key; set `api_key`, or FUMEHOOD_API_KEY")
    parts = urlsplit(options.url)
    if parts.scheme == "http" and not _is_loopback(parts.hostname or ""):
        raise ConfigError(
            f"the key would cross the network to {options.url} unencrypted; use https://, or on a"
            f" network that you trust, {INSECURE}://"
        )
    return Endpoint(
        partial(_dial, options.url, options.api_key, options.trust), _prepare, options.url
    )


def _prepare(options: Options) -> Options:
    if options.audit or options.audit_include:
        raise ConfigError(
            "the remote back end cannot honour `audit`, since the server keeps the log; read it at"
            " /v1/audit, or use `hooks`"
        )
    if options.workspace and options.workspace_mode != "review":
        raise ConfigError(
            f"the remote back end cannot honour workspace_mode={options.workspace_mode!r}, since"
            " the folder is on this machine; use 'review'"
        )
    unset = {name: getattr(_UNSET, name) for name in _KEPT_HERE}
    return replace(options, **unset, asked=options.asked.difference(_KEPT_HERE))


async def _dial(url: str, key: str, authorities: tuple[str, ...]) -> WebSocketTransport:
    parts, answers = urlsplit(url), []
    is_tls = parts.scheme == "https"

    async def answered(_: object, __: object, event: Any) -> None:
        answers.append(response := event.response)
        if response.status != 101:
            raise await _refusal(url, response)

    watch = aiohttp.TraceConfig()
    watch.on_request_end.append(answered)
    watch.on_request_redirect.append(answered)  # It raises, so the key goes nowhere else.
    connector = aiohttp.TCPConnector(
        ssl=await asyncio.to_thread(lambda: _tls(tls.read(authorities))) if is_tls else True,
        resolver=_Loopback() if parts.scheme == "http" else aiohttp.ThreadedResolver(),
    )
    session = aiohttp.ClientSession(connector=connector, trace_configs=[watch])
    try:
        async with asyncio.timeout(DIAL_SECONDS):
            websocket = await session.ws_connect(
                url.replace(f"{INSECURE}:", "http:", 1) + PATH,
                headers={"Authorization": f"Bearer {key}"},
                proxy=_proxy_for(parts.hostname or "") if is_tls else None,
                max_msg_size=LONGEST_MESSAGE,
            )
    except BaseException as error:
        await session.close()
        if isinstance(error, aiohttp.ClientError | OSError) and not isinstance(error, NotNow):
            raise _failure(url, error) from None
        raise
    session.detach()  # All that it holds now is this connection, which the answer closes.
    return WebSocketTransport(websocket, answers[0].close)


def _failure(url: str, error: Exception) -> Exception:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        cause = getattr(error.certificate_error, "verify_message", "it is not valid")
        return BackendUnavailable(
            f"the certificate of {url} is not trusted ({cause.rstrip('.')}); check `url`, or give"
            " the certificate of its CA as `trust`"
        )
    if isinstance(error, TimeoutError):
        cause = f"no answer in {DIAL_SECONDS:g} s"
    elif isinstance(error, aiohttp.ClientSSLError):
        cause = "it does not speak TLS"
    elif isinstance(error, aiohttp.ClientHttpProxyError):
        cause = f"HTTPS_PROXY answered {error.status}"
    elif isinstance(error, OSError) and error.errno:
        cause = os.strerror(error.errno) if error.errno > 0 else "there is no such host"
    else:
        cause = "its answer was not HTTP"
    return NotNow(
        BackendUnavailable(
            f"cannot reach the server at {url} ({cause}); check `url`, and that `fumehood serve`"
            " runs there"
        )
    )


async def _refusal(url: str, response: aiohttp.ClientResponse) -> Exception:
    status, said, wait = response.status, "", 1.0
    with suppress(ValueError, LookupError, TypeError, RecursionError, aiohttp.ClientError):
        message = json.loads(await response.content.read(_LONGEST_ERROR))["message"]
        said = "".join(filter(str.isprintable, str(message)))[:300]
        wait = int(response.headers["Retry-After"][:6])
    response.close()
    if status == 401:
        return PolicyDenied(
            f"the server at {url} does not know this key, or has revoked it; check `api_key`"
            " (FUMEHOOD_API_KEY)"
        )
    if status == 429:
        return NotNow(RateLimited(said or f"the server at {url} has too many requests", wait))
    if 300 <= status < 400:
        said = "a key never follows a redirect, so set `url` to the server's own address"
    elif status == 404 or not said:
        said = "check that `url` leads to `fumehood serve`, and that any proxy passes WebSockets"
    refusal = BackendUnavailable(f"the server at {url} answered {status}; {said}")
    return NotNow(refusal) if status >= 500 else refusal


@cache
def _tls(authorities: bytes) -> ssl.SSLContext:
    context = ssl.create_default_context()
    if authorities:
        context.load_verify_locations(cadata=authorities.decode())
    return context


def _proxy_for(host: str) -> str | None:
    proxy = urllib.request.getproxies().get("https")
    if not proxy or _is_loopback(host) or urllib.request.proxy_bypass(host):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _is_loopback(host: str) -> bool:
    address = address_of(host)
    return address.is_loopback if address else host == "localhost"


class _Loopback(aiohttp.ThreadedResolver):
    """A name server could lead "localhost" anywhere."""

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[Any]:
        found = await super().resolve(host, port, family)
        if near := [it for it in found if _is_loopback(it["host"])]:
            return near
        raise socket.gaierror(socket.EAI_NONAME, host)
