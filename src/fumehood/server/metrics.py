"""Prometheus metrics. They count the whole server, and name a key only to its own daemon."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.exposition import generate_latest

from fumehood.server.service import Service
from fumehood.server.tenant import Tenant

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SECONDS = (0.005, 0.025, 0.1, 0.5, 2.5, 10, 60)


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
