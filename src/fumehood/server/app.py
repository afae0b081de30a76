"""Puts a server together, and runs it. A new API is one more `Surface` in `build`."""

import asyncio
import json
import logging
import signal
import socket
import ssl
from contextlib import AsyncExitStack
from datetime import UTC, datetime
from typing import Any

from aiohttp import web

from fumehood.client.network import REACHED_BY
from fumehood.options import Options
from fumehood.options.network_hosts import address_of, authority
from fumehood.server import api, attach, console, keys, listener, previews
from fumehood.server.e2b import surfaces as e2b
from fumehood.server.e2b.boxes import BOXES
from fumehood.server.gateway import (
    CONTENT_TYPE,
    TENANT,
    Gateway,
    Metrics,
    Surface,
    by_key,
    key_in,
    public,
)
from fumehood.server.service import Service, log
from fumehood.server.site import Site


def build(service: Service) -> Gateway:
    metrics = Metrics(service)

    async def health(request: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def scrape(request: web.Request) -> web.Response:
        text = await metrics.render(request.get(TENANT))
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE})

    gateway = Gateway(service, metrics, previews.SURFACE, previews.serve)
    for surface in (
        Surface("health", [web.get("/healthz", health)], public),
        Surface(
            "metrics", [web.get("/metrics", scrape)], lambda it: by_key(it) if key_in(it) else None
        ),
        *api.SURFACES,
        *console.SURFACES,
    ):
        gateway.mount(surface)
    attach.mount(gateway)
    e2b.mount(gateway)
    if service.replica:
        # E2B's timeouts pass to this replica along with the key.
        service.replica.on_takeover = gateway.app[BOXES].keep_deadlines
    return gateway


async def run(
    defaults: Options,
    names: Site,
    config: object,
    settings: dict[str, Any],
    sock: socket.socket,
    tls: ssl.SSLContext | None,
) -> None:

    folder, replica, peer_sock = keys.server_folder(), None, None
    async with AsyncExitStack() as stack:
        if namespace := settings.get("state_namespace"):
            from fumehood.server.replicas.replica import connected

            peer_sock = stack.enter_context(listener.bind(*settings["peer_address"]))
            address = authority(*peer_sock.getsockname()[:2])
            joining = connected(folder, defaults, namespace, address)
            replica = await stack.enter_async_context(joining)
        service = Service(folder, defaults, names, config, replica)
        await _serve(service, sock, peer_sock, tls, settings.get("drain", 30.0))


async def _serve(
    service: Service,
    sock: socket.socket,
    peer_sock: socket.socket | None,
    tls: ssl.SSLContext | None,
    drain: float | None,
) -> None:

    stop, hurry = asyncio.Event(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(
                number, lambda: (hurry if stop.is_set() else stop).set()
            )
    try:
        await service.start()
        server = listener.Listener(build(service))
        await server.start(sock, tls)
        if service.replica and peer_sock:
            await server.also(peer_sock, service.replica.peers.server_context)
            await service.replica.join(service)
        host, port = sock.getsockname()[:2]
        reached = REACHED_BY.get(host, host)
        own_url = f"http{'s' * bool(tls)}://{authority(reached, port)}"
        url, address = service.site.public_url or own_url, address_of(host)
        if url.startswith("http:") and not (address and address.is_loopback):
            log.warning("keys cross the network unencrypted; add --tls-cert, or a proxy with TLS")
        log.info("listening", extra={"fields": {"url": own_url, "host": host}})
        _announce(url, service.ensure_key())
        await stop.wait()
        log.info("draining")
        await server.drain(drain, hurry)
    finally:
        await service.close()
    log.info("stopped")


def _announce(url: str, secret: str | None) -> None:
    """On standard output, apart from the log, and in a form that a shell can read."""
    said = "This key is new, and is not shown again." if secret else "Clients need a key too."
    keys = {"FUMEHOOD_API_KEY": secret, "E2B_API_KEY": secret} if secret else {}
    ours = {"FUMEHOOD_BACKEND": "remote", "FUMEHOOD_URL": url}
    lines = [f"# fumehood is serving at {url}. {said}"]
    for prefix in ("FUMEHOOD", "E2B"):
        variables = {**ours, "E2B_API_URL": url, "E2B_SANDBOX_URL": url, **keys}
        words = (f"{name}={it}" for name, it in variables.items() if name.startswith(prefix))
        lines.append(f"export {' '.join(words)}")
    print(*lines, f"# The console is at {url}/console/", sep="\n", flush=True)


class _Lines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **{name: it for name, it in getattr(record, "fields", {}).items() if it is not None},
        }
        if record.exc_info and record.name.startswith("aiohttp"):
            # Its parser quotes the line that it refused, which may hold a key.
            entry["exception"] = type(record.exc_info[1]).__name__
        elif record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def begin_log() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Lines())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("fumehood.server").setLevel(logging.INFO)
