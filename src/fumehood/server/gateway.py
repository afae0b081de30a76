"""The one way in. Every request is checked, authenticated, counted and answered through here."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Protocol

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.exposition import generate_latest

from fumehood import long_json
from fumehood.errors import RateLimited
from fumehood.server import bodies
from fumehood.server.bodies import Refused
from fumehood.server.service import Service, log
from fumehood.server.tenant import Tenant
from fumehood.supervisor.core import Supervisor
from fumehood.supervisor.entrance import Entrance

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SECONDS = (0.005, 0.025, 0.1, 0.5, 2.5, 10, 60)

SERVICE = web.AppKey("service", Service)
TENANT = web.RequestKey("tenant", Tenant)
HOLDER = web.RequestKey("holder", str)
"""The address of the replica that the request was forwarded to."""
LARGE = 256 << 10
HELD = web.RequestKey("held", AsyncExitStack)
"""What is let go once the answer has been sent."""
_BEGUN = web.RequestKey("begun", bool)

_DRAINING = "the server is shutting down; try again shortly"
_CLIENT_LEFT = 499
_OUR_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Resource-Policy": "same-origin",
    # A sandbox's file that is opened as a page runs nothing. A page of ours sets its own.
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'; sandbox",
}

_JSON = {"Content-Type": "application/json; charset=utf-8"}


class Metrics:
    """What /metrics shows, in Prometheus's format."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._registry = registry = CollectorRegistry()
        self._requests = Counter(
            "fumehood_requests", "Requests answered.", ("surface", "status"), registry=registry
        )
        self._durations = Histogram(
            "fumehood_request_seconds",
            "Time to answer.",
            ("route",),
            buckets=_SECONDS,
            registry=registry,
        )
        ProcessCollector(registry=registry)

    def observe(self, surface: str, route: str, status: int, seconds: float) -> None:
        self._requests.labels(surface, str(status)).inc()
        self._durations.labels(route).observe(seconds)

    async def render(self, tenant: Tenant | None) -> bytes:
        running, room = self._service.slots.taken.total(), self._service.defaults.max_running
        gauges = CollectorRegistry()
        Gauge("fumehood_running", "Sandboxes running or paused.", registry=gauges).set(running)
        Gauge("fumehood_max_running", "How many may be.", registry=gauges).set(room)
        if tenant:
            for name, count in (await tenant.usage()).items():
                gauge = Gauge(f"fumehood_key_{name}", "Of this key.", ("key",), registry=gauges)
                gauge.labels(tenant.key.name).set(count)
        return generate_latest(self._registry) + generate_latest(gauges)


def key_in(request: web.Request) -> str | None:
    scheme, _, secret = request.headers.get("Authorization", "").strip().partition(" ")
    return request.headers.get("X-API-Key") or (secret if scheme.lower() == "bearer" else None)


def by_key(request: web.Request) -> Tenant:
    return request.app[SERVICE].authenticate(key_in(request))


def public(request: web.Request) -> None:
    """For routes that hold nothing of any key's."""


@dataclass(frozen=True)
class Surface:
    """Routes that authenticate in one way, and have one shape of error."""

    name: str
    routes: Iterable[web.AbstractRouteDef]
    authenticate: Callable[[web.Request], Tenant | None] = by_key
    render: Callable[[web.Request, Refused], web.StreamResponse] = bodies.as_json
    is_visitor: bool = False
    """Whether its callers only hold a link, and so must not use up the key's own allowance."""


class Lasting(Protocol):
    """Work that outlives a request, and that a drain waits for and then ends."""

    @property
    def busy(self) -> bool: ...
    async def close(self) -> None: ...


_UNKNOWN = Surface("unknown", ())


class Gateway:
    """What every request passes: it is authenticated, charged, answered and logged."""

    def __init__(
        self, service: Service, metrics: Metrics, previews: Surface, preview: Handler
    ) -> None:
        self.calls: dict[asyncio.Task[object], web.Request] = {}
        self.on_request: Callable[[web.Request], object] = lambda request: None
        self.lasting: list[Lasting] = []
        self.app = web.Application(middlewares=[self._serve], client_max_size=1 << 20)
        self.app[SERVICE] = service
        self.app.on_response_prepare.append(self._finish_headers)
        self._service = service
        self._metrics = metrics
        self._previews = previews, preview
        self._surfaces: dict[object, Surface] = {}

    def mount(self, surface: Surface) -> None:
        for route in self.app.add_routes(surface.routes):
            self._surfaces[route.handler] = surface

    @web.middleware
    async def _serve(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self.on_request(request)
        if replica := self._service.replica:
            request = replica.as_sent(request)
        began, status, task = time.monotonic(), _CLIENT_LEFT, asyncio.current_task()
        assert task
        surface = self._surfaces.get(request.match_info.handler, _UNKNOWN)
        self.calls[task] = request
        try:
            async with AsyncExitStack() as held:
                request[HELD] = held
                try:
                    if self._service.site.preview_of(request):
                        surface, handler = self._previews
                    else:
                        self._service.site.check(request)
                    if self._service.draining:
                        raise Refused(503, "draining", _DRAINING, 5)
                    response = None
                    if replica:
                        response = await replica.elsewhere(request, surface.authenticate)
                    if response is None:
                        self._admit(request, surface, held)
                        response = await handler(request)
                        if isinstance(response, web.Response):
                            hold(request, response.content_length or 0)
                except Exception as error:
                    response = self._answer(request, surface, error)
                status = response.status
                # Sent here, so that a client that reads slowly still counts against its key.
                await response.prepare(request)
                await response.write_eof()
                return response
        except ConnectionError:
            raise asyncio.CancelledError from None
        finally:
            del self.calls[task]
            self._record(request, surface, status, time.monotonic() - began)

    def _admit(self, request: web.Request, surface: Surface, held: AsyncExitStack) -> None:
        if tenant := surface.authenticate(request):
            if self._service.replica:
                self._service.replica.require(tenant.owner)
            request[TENANT] = tenant
            held.enter_context(tenant.call(lambda: hang_up(request), surface.is_visitor))
        owner = tenant.owner if tenant else ""
        request[bodies.SHARE] = held.enter_context(self._service.budget.share(owner))

    def _answer(
        self, request: web.Request, surface: Surface, error: Exception
    ) -> web.StreamResponse:
        if isinstance(error, web.HTTPException) and error.status < 400:
            return web.Response(status=error.status, headers=error.headers)
        refused = bodies.refusal_for(error)
        if refused is None and not isinstance(error, ConnectionError):
            log.error("internal error", exc_info=error)
        if request.get(_BEGUN):
            hang_up(request)  # So that half an answer cannot pass for a whole one.
            raise ConnectionResetError
        refused = refused or Refused(500, "internal", "fumehood failed; the server's log says how")
        response = surface.render(request, refused)
        response.headers.update(bodies.headers_of(refused))
        if isinstance(error, web.HTTPMethodNotAllowed):
            response.headers["Allow"] = error.headers["Allow"]
        if self._service.draining:
            response.force_close()
        return response

    async def _finish_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        request[_BEGUN] = True
        response.headers["Server"] = "fumehood"
        try:
            is_preview = self._service.site.preview_of(request)
        except Refused:
            is_preview = None
        for name, value in () if is_preview else _OUR_HEADERS.items():
            response.headers.setdefault(name, value)

    def _record(self, request: web.Request, surface: Surface, status: int, seconds: float) -> None:
        """By the route's pattern: a path or a query could hold a token."""
        resource, tenant = request.match_info.route.resource, request.get(TENANT)
        route = resource.canonical if resource and surface is not self._previews[0] else ""
        name = "forwarded" if HOLDER in request else surface.name  # Its holder counts it too.
        self._metrics.observe(name, route, status, seconds)
        if status != 200 or route not in ("/healthz", "/metrics"):
            fields = {
                "surface": name,
                "method": request.method,
                "route": route,
                "status": status,
                "ms": round(seconds * 1000, 1),
                "key": tenant and tenant.key.name,
                "sandbox": request.match_info.get("name", "")[:64] or None,
                "client": request.remote,
                "holder": request.get(HOLDER),
            }
            log.info("request", extra={"fields": fields})


def entrance_to(request: web.Request, supervisor: Supervisor) -> Entrance:
    """All that it holds is let go when the request ends."""
    entrance = request[TENANT].entrance(supervisor)
    request[HELD].push_async_callback(entrance.leave)
    return entrance


def hold(request: web.Request, size: int) -> None:
    """Count a large answer against the key's memory, until its client has read it."""
    if size > LARGE:
        try:
            request[bodies.SHARE].take(size)
        except RateLimited:
            message = "it was done, but too many answers are unread to hold this one; read those"
            raise Refused(409, "answer_dropped", message) from None


def hang_up(request: web.Request) -> None:
    """Break the connection, which cancels its handler."""
    if request.transport:
        request.transport.abort()


async def send(request: web.Request, document: object, status: int = 200) -> web.StreamResponse:
    """`document` has a `long_json.Long` for all that may be large."""
    parts = long_json.parts(document)
    hold(request, long_json.size_of(parts))
    pieces, start = long_json.pieces(parts), b""
    for piece in pieces:
        if len(start := start + piece) > LARGE:
            break
    else:
        return web.Response(body=start, status=status, headers=_JSON)
    response = web.StreamResponse(status=status, headers=_JSON)
    await response.prepare(request)
    await response.write(start)
    await write(request, response, pieces)
    return response


async def write(
    request: web.Request, response: web.StreamResponse, pieces: Iterable[bytes]
) -> None:
    """A write waits only for a slow reader, so a fast one would keep the loop to itself."""
    for piece in pieces:
        await response.write(piece)
        await request[TENANT].turns.take(len(piece))
