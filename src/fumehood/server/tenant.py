"""One key's view of the server. A route that goes through it cannot reach another key's things."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from fumehood.client.asynchronous import AsyncSandbox
from fumehood.client.handle import Handle
from fumehood.errors import ConfigError, RateLimited, SandboxPaused
from fumehood.firewall.pipes import Turns
from fumehood.manager import ManagedSandbox
from fumehood.ops.sandbox import Updated
from fumehood.options import Options
from fumehood.options.values import format_size, quoted
from fumehood.server.bodies import Refused
from fumehood.server.keys import OWN, Key
from fumehood.server.policy import Policy
from fumehood.snapshots import Snapshot, SnapshotStore
from fumehood.store import Record
from fumehood.supervisor.core import Supervisor
from fumehood.supervisor.entrance import Allowance, Entrance
from fumehood.tasks import Tasks

if TYPE_CHECKING:
    from fumehood.server.service import Service

NAME_LABEL = "fumehood.name"
"""Ties the audit's records to a sandbox."""
BY_ID = "id:"
MAX_CALLS = 1024
"""Requests and connections that one key has open."""
MAX_AUDIT = 4 << 30
"""Bytes in one key's own log."""

_QUOTA_RETRY_SECONDS = 60.0
_LISTINGS_AT_ONCE = 4
_SNAPSHOTS_AT_ONCE = 4  # Each may be over the key's space until it has been measured.

Stored = Literal["sandboxes", "snapshots"]


class Tenant:
    """A key's rate, its quotas and its sandboxes."""

    def __init__(self, service: "Service", key: Key) -> None:
        self.key = key
        self.owner = key.id
        self.policy = Policy(key, service.defaults, service.config)
        self.audit_path = Path(service.defaults.audit or service.folder / f"audit/{key.id}.jsonl")
        self.snapshots = SnapshotStore(owner=key.id)
        self.scratch_snapshot = f"diff-{key.id}"
        """The name of the one that a diff takes. A kill may leave it, until the next diff."""
        self.reading_audit = asyncio.Lock()
        self._listing = Allowance(reads=asyncio.Semaphore(_LISTINGS_AT_ONCE), listens=False)
        self.turns = Turns()
        self._adding_snapshots = asyncio.Semaphore(_SNAPSHOTS_AT_ONCE)
        self._service = service
        self._manager = service.manager
        self._calls: set[Callable[[], None]] = set()
        self._full_at = {False: 0.0, True: 0.0}
        self._taking = Tasks()
        self._coming = {"sandboxes": 0, "snapshots": 0}

    def charge(self, is_visitor: bool = False) -> None:
        """Count one request against the key's rate. Its visitors, together, have as much again."""
        now, rate = time.monotonic(), self.key.rate
        debt = max(self._full_at[is_visitor] - now, 0.0)
        if (wait := debt - (self.key.burst - 1) / rate) > 1e-6:
            raise RateLimited(f"this key is over its rate of {rate:.3g} requests a second", wait)
        self._full_at[is_visitor] = now + debt + 1 / rate

    def audit_is_full(self) -> bool:
        """Its sandboxes must then stop: to drop old records would let a flood erase them."""
        if self.owner == OWN or self._service.defaults.audit:
            return False
        with suppress(OSError):
            return self.audit_path.stat().st_size > MAX_AUDIT
        return False

    @contextmanager
    def call(self, hang_up: Callable[[], None], is_visitor: bool = False) -> Iterator[None]:
        """Charge a request, and have it broken off if the key is revoked."""
        if len(self._calls) >= (most := MAX_CALLS // 2 if is_visitor else MAX_CALLS):
            raise RateLimited(f"this key has {most} requests open; wait for one to end")
        if not is_visitor:
            self.charge()
        self._calls.add(hang_up)
        try:
            yield
        finally:
            self._calls.discard(hang_up)

    def disconnect(self) -> None:
        for hang_up in list(self._calls):
            hang_up()

    async def usage(self) -> dict[str, int]:
        return {
            "running": self._service.slots.taken[self.owner],
            "sandboxes": await self._stored("sandboxes"),
            "snapshots": await self._stored("snapshots"),
        }

    def records(
        self, labels: Mapping[str, str] | None = None, state: str | None = None
    ) -> list[Record]:
        return self._manager.list(self.owner, labels=labels, state=state)

    def get(self, name: str) -> ManagedSandbox:
        """By name, or as id:ID. Another key's and one that never was get the same answer."""
        if name.startswith(BY_ID):
            return self.by_id(name.removeprefix(BY_ID))
        with suppress(ConfigError):
            if managed := self._manager.get(self.owner, name):
                return managed
        raise _no_sandbox(name)

    def by_id(self, id: str) -> ManagedSandbox:
        managed = self._manager.by_id(id)
        if managed and managed.record.owner == self.owner:
            return managed
        raise _no_sandbox(id)

    def supervisor(self, managed: ManagedSandbox) -> Supervisor:
        """That of a sandbox which is running, and not paused."""
        name = managed.record.name
        if managed.state == "paused":
            raise SandboxPaused(f"the sandbox {name!r} is paused; resume it")
        if managed.supervisor is None:
            why = f" ({managed.record.reason})" if managed.record.reason else ""
            raise Refused(409, "not_running", f"the sandbox {name!r} is stopped{why}; start it")
        return managed.supervisor

    def entrance(self, supervisor: Supervisor) -> Entrance:
        """For one request. The key's large replies take turns, each until it has been sent."""
        return Entrance(lambda: supervisor, self._listing)

    def sandbox(self, managed: ManagedSandbox) -> AsyncSandbox:
        """A handle for one request. Change its options with `update`, which vets."""
        supervisor = self.supervisor(managed)
        return Handle.around(supervisor, self.entrance(supervisor)).as_a(AsyncSandbox)

    async def update(self, managed: ManagedSandbox, given: Mapping[str, Any]) -> Updated:
        return await managed.update(self.policy.vet_update(given, managed.in_force))

    async def create(self, name: str | None, options: Options, **keywords: Any) -> ManagedSandbox:
        """`options` are from `policy`. With no name, it gets a random one."""
        return await self.open(name or new_name(), options, exclusive=True, **keywords)

    async def open(self, name: str, options: Options, **keywords: Any) -> ManagedSandbox:
        """`Manager.open`, within the key's quota. `options` are from `policy`."""
        self._require_own(options)
        async with self.room("sandboxes", 0 if self._manager.get(self.owner, name) else 1):
            return await self._manager.open(name, options, **keywords)

    async def start_unnamed(self, options: Options) -> Supervisor:
        """A sandbox that is not stored. The caller closes it."""
        self._require_own(options)
        return await Supervisor.start(self._service.prepare(options))

    @asynccontextmanager
    async def fresh(self, options: Options) -> AsyncIterator[Handle]:
        supervisor = await self.start_unnamed(options)
        try:
            yield Handle.around(supervisor)
        finally:
            await supervisor.close(hurry=True)

    async def fork(
        self, managed: ManagedSandbox, names: list[str | None], **keywords: Any
    ) -> list[ManagedSandbox]:
        async with self.room("sandboxes", len(names)):
            return await managed.forks([name or new_name() for name in names], **keywords)

    async def snapshot(self, managed: ManagedSandbox, name: str | None = None) -> Snapshot:
        """The manager goes on if the client leaves, so the quota must be kept to the end too."""
        task = self._taking.start_for_caller(self.add_snapshot(lambda _: managed.snapshot(name)))
        return await asyncio.shield(task)

    async def add_snapshot(self, make: Callable[[int], Awaitable[Snapshot]]) -> Snapshot:
        """`make` is told the space that is left. One that overfills it is removed again."""
        if self._service.replica:
            message = "replicas cannot keep a snapshot, as it would end with one pod; fork instead"
            raise Refused(501, "unsupported", message)
        async with self.room("snapshots"), self._adding_snapshots:
            if (left := await self._snapshot_space_left()) > 0:
                made, fits = await make(left), False
                try:
                    fits = await self._snapshot_space_left() >= 0
                finally:
                    if not fits:
                        await asyncio.shield(self.snapshots.delete(made.id))
                if fits:
                    return made
        most = format_size(self.key.max_snapshot_space)
        message = f"this key's snapshots may hold {most} in all; delete one"
        raise Refused(429, "quota", message, _QUOTA_RETRY_SECONDS)

    async def list_snapshots(self) -> list[Snapshot]:
        return [it for it in await self.snapshots.list() if it.name != self.scratch_snapshot]

    async def find_snapshot(self, reference: str) -> Snapshot:
        try:
            return await self.snapshots.find(reference)
        except ConfigError:
            message = f"the snapshot {quoted(reference)} was not found; check its name or id"
            raise Refused(404, "not_found", message) from None

    @asynccontextmanager
    async def room(self, kind: Stored, count: int = 1) -> AsyncIterator[None]:
        """Hold slots in the key's quota while things are made."""
        most = self.key.max_sandboxes if kind == "sandboxes" else self.key.max_snapshots
        coming = self._coming[kind]  # First: one that is finished meanwhile must not be missed.
        self._coming[kind] += count
        try:
            if count and await self._stored(kind) + coming + count > most:
                message = f"this key may store {most} {kind}; delete one"
                raise Refused(429, "quota", message, _QUOTA_RETRY_SECONDS)
            yield
        finally:
            self._coming[kind] -= count

    async def _snapshot_space_left(self) -> int:
        files = sum(it.size for it in await self.list_snapshots())
        return self.key.max_snapshot_space - files - await self.snapshots.size_beyond_files()

    async def _stored(self, kind: Stored) -> int:
        return len(self.records() if kind == "sandboxes" else await self.list_snapshots())

    def _require_own(self, options: Options) -> None:
        if options.owner != self.owner:
            raise AssertionError("these options did not come from this key's policy")


def new_name() -> str:
    return secrets.token_hex(10)


def _no_sandbox(name: str) -> Refused:
    return Refused(404, "not_found", f"the sandbox {quoted(name)} was not found; check its name")
