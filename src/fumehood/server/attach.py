"""/v1/attach: the Python client's way in. Each of its calls is made under its key's policy."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from fumehood.errors import BackendUnavailable, ConfigError, RateLimited, SandboxGone
from fumehood.manager import ManagedSandbox, Manager, codec
from fumehood.ops import Operation
from fumehood.options import Options
from fumehood.rpc import service as sessions
from fumehood.rpc.peer import Room
from fumehood.rpc.policy import MakeSnapshot, SessionPolicy
from fumehood.rpc.remote import LONGEST_MESSAGE, PATH, WebSocketTransport
from fumehood.server import policy
from fumehood.server.bodies import Refused
from fumehood.server.gateway import SERVICE, TENANT, Gateway, Surface, hang_up
from fumehood.server.service import Service
from fumehood.server.tenant import MAX_CALLS, Tenant
from fumehood.snapshots import Snapshot
from fumehood.supervisor.core import Supervisor
from fumehood.tasks import Tasks

GRACE_SECONDS = 30.0
SILENCE_SECONDS = 30.0

_SHOWN = set(policy.SETTABLE) - {"mounts", "trust"}
_QUIET_SECONDS = 0.5  # For a last answer to go out, or a cell's next call to come.
_CLOSE_SECONDS = 2.0


def mount(gateway: Gateway) -> None:
    attachments = Attachments(gateway.app[SERVICE])
    gateway.lasting.append(attachments)
    gateway.mount(Surface("attach", [web.get(PATH, attachments.serve, allow_head=False)]))


class Attachments:
    """The sessions of remote clients, which outlast their requests."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self._sessions = sessions.Service(service.manager)
        self._policies: dict[Tenant, KeySessionPolicy] = {}
        self._carrying = Tasks()
        self._calls = 0
        self._quiet_at = 0.0

    @property
    def busy(self) -> bool:
        return self._calls > 0 or time.monotonic() < self._quiet_at

    async def close(self) -> None:
        await self._sessions.shutdown()
        if self._carrying:  # Each says goodbye, so that its client does not wait for our return.
            await asyncio.wait(self._carrying, timeout=_CLOSE_SECONDS)

    async def serve(self, request: web.Request) -> web.StreamResponse:
        websocket = web.WebSocketResponse(max_msg_size=LONGEST_MESSAGE, compress=False)
        if not websocket.can_prepare(request):
            message = "this is the WebSocket of backend='remote'; let any proxy pass Upgrade"
            raise Refused(400, "invalid", message)
        granted = self._policy_of(request[TENANT])
        await websocket.prepare(request)
        # A task of its own: this one is cancelled at a break, which the session must outlive.
        transport = WebSocketTransport(websocket, lambda: None)
        await asyncio.shield(self._carrying.start(self._sessions.serve(transport, granted)))
        try:
            async with asyncio.timeout(_CLOSE_SECONDS):
                await websocket.close()
        except TimeoutError:
            hang_up(request)
        return websocket

    @asynccontextmanager
    async def under_way(self) -> AsyncIterator[None]:
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1
            self._quiet_at = time.monotonic() + _QUIET_SECONDS

    def _policy_of(self, tenant: Tenant) -> "KeySessionPolicy":
        if tenant not in self._policies:
            watching = ExitStack()

            def withdrawn() -> None:
                """A session that waits out its grace has no connection to break."""
                watching.close()
                del self._policies[tenant]
                self._sessions.end_sessions(tenant.owner)

            watching.enter_context(tenant.call(withdrawn, is_visitor=True))
            self._policies[tenant] = KeySessionPolicy(
                owner=tenant.owner,
                grace=GRACE_SECONDS,
                silence=SILENCE_SECONDS,
                most_sessions=min(4 * tenant.key.max_running + 16, MAX_CALLS // 2),
                import_expiry=tenant.policy.vet({}).snapshot_expiry,
                tenant=tenant,
                attachments=self,
            )
        return self._policies[tenant]


@dataclass(frozen=True, kw_only=True)
class KeySessionPolicy(SessionPolicy):
    """One for all of a key's sessions."""

    tenant: Tenant
    attachments: Attachments
    _room: Room = field(default_factory=lambda: Room(SessionPolicy.room, reads=8))
    _queue: asyncio.Lock = field(default_factory=asyncio.Lock)

    def new_room(self) -> Room:
        return self._room

    def vet(self, options: Options) -> Options:
        return self.tenant.policy.vet_options(options)

    def vet_update(self, options: Options, changes: dict[str, Any]) -> Mapping[str, Any]:
        return self.tenant.policy.vet_update(changes, options)

    def vet_timeout(self, seconds: float | None) -> float | None:
        vetter = self.tenant.policy
        return vetter.limits["timeout"] if seconds is None else vetter.timeout(seconds)

    def show(self, options: Options) -> Options:
        return options.only(_SHOWN)

    @asynccontextmanager
    async def admit(self, kind: type[Operation[Any]]) -> AsyncIterator[None]:
        try:
            if not kind.follows_up:
                await self._take_a_turn()
            if kind.endless:
                yield
            else:
                async with self.attachments.under_way():
                    yield
        except Refused as refused:
            if refused.status == 429:
                raise RateLimited(str(refused), refused.retry_after or 0.0) from None
            error = BackendUnavailable if refused.status == 503 else ConfigError
            raise error(str(refused)) from None

    async def start(self, options: Options) -> Supervisor:
        return await self.tenant.start_unnamed(options)

    async def open(
        self, manager: Manager, name: str, sent: Options, vetted: Options, **how: Any
    ) -> ManagedSandbox:
        """What the server has filled in is for a new sandbox. A stored one has its own."""
        said = frozenset(sent.given()).intersection(codec.NAMES)
        own = Options(**{it: getattr(vetted, it) for it in said}, asked=said, owner=self.owner)
        if manager.get(self.owner, name):
            try:
                return await self.tenant.open(name, own, **{**how, "create": False})
            except SandboxGone:
                if manager.get(self.owner, name):
                    raise
        return await self.tenant.open(name, vetted, **how)

    async def fork(self, managed: ManagedSandbox, name: str) -> ManagedSandbox:
        return (await self.tenant.fork(managed, [name]))[0]

    async def snapshot(self, managed: ManagedSandbox, name: str | None) -> Snapshot:
        return await self.tenant.snapshot(managed, name)

    async def add_snapshot(self, make: MakeSnapshot) -> Snapshot:
        return await self.tenant.add_snapshot(make)

    async def _take_a_turn(self) -> None:
        """A call over the rate waits: to refuse it would break a program in mid-stride."""
        async with self._queue:
            while True:
                if self.attachments.service.draining:
                    raise BackendUnavailable("the server is shutting down; try again shortly")
                try:
                    return self.tenant.charge()
                except RateLimited as over:
                    await asyncio.sleep(min(over.retry_after, 1.0))
