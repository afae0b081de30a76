"""What one server shares among its keys: the manager, the keys themselves, and its room."""

import asyncio
import logging
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from fumehood.backends.base import Ending
from fumehood.errors import AuditError, ConfigError, PolicyDenied, RateLimited
from fumehood.manager import ManagedSandbox, Manager
from fumehood.options import Options
from fumehood.options.rate_limiter import Permit, RateLimiter
from fumehood.server.bodies import Budget, Full, Refused
from fumehood.server.keys import OWN, Key, Keys, KeyStore, digest
from fumehood.server.policy import Policy
from fumehood.server.site import Site
from fumehood.server.tenant import NAME_LABEL, Tenant
from fumehood.store import Record
from fumehood.supervisor.core import Supervisor

if TYPE_CHECKING:
    from fumehood.server.replicas.replica import Replica

_KEY_CHECK_SECONDS = 0.5
_STOP_SECONDS = 10.0
_OWN_RATE = 10_000

log = logging.getLogger("fumehood.server")


def own_key(defaults: Options) -> Key:
    """The server's own key may fill the server."""
    return Key(
        name=OWN,
        id=OWN,
        max_running=defaults.max_running,
        max_sandboxes=100_000,
        max_snapshots=100_000,
        max_snapshot_space=1 << 60,
        rate=_OWN_RATE,
        burst=_OWN_RATE,
    )


class Service:
    """All that a server holds: its keys, their tenants and the manager."""

    def __init__(
        self,
        folder: Path,
        defaults: Options,
        site: Site,
        config: object = None,
        replica: "Replica | None" = None,
    ) -> None:
        """`defaults.api_key`, if there is one, stands in for the stored key named default."""
        self.folder = folder
        self.defaults = replace(defaults, url=None, api_key=None)
        self.site = site
        self.config = config
        """For `config_file.read_table`."""
        self.replica = replica
        """None for a server that is on its own."""
        self.keys: Keys = replica.keys if replica else KeyStore(folder)
        self.manager = Manager(
            replica.store if replica else folder / "fleet", prepare=self._prepare_managed
        )
        self.slots = Slots(self)
        self.budget = Budget()
        self.draining = False
        self.isolation = "process"
        """What its default sandbox was seen to have."""
        self.backend = defaults.backend
        """Once it has started, never `auto`."""
        self.has_had_sudo = False
        """Whether a sandbox with `sudo` has been seen to start, with all its limits."""
        self._own = defaults.api_key and replace(own_key(defaults), sha256=digest(defaults.api_key))
        self._tenants: dict[str, Tenant] = {}
        self._by_digest: dict[str, Tenant] = {}
        self._revision: object = ()
        self._trouble: ConfigError | None = None
        self._to_stop: list[tuple[ManagedSandbox, str]] = []
        self._to_destroy: set[str] = set()
        self._doomed: set[str] = set()
        self._watcher: asyncio.Task[None] | None = None

    async def start(self) -> None:
        self.keys.read()
        await self.manager.start()
        try:
            # A fault of the set-up is better told to the operator now than to each client.
            options = Policy(own_key(self.defaults), self.defaults).vet({})
            plain = replace(options, setup=(), services=(), spares=0)
            trial = await Supervisor.start(plain, ahead=True)
            self.isolation = trial.protections.isolation
            self.backend = trial.protections.backend
            await trial.close()
        finally:
            self._watcher = asyncio.create_task(self._watch_keys())

    def ensure_key(self) -> str | None:
        """If no key would be let in, make the server's own, and return it."""
        if self.replica:
            return None  # It would be printed to a pod's log.
        if self._own or any(not key.revoked for key in self.keys.read()):
            return None
        return self.keys.create(own_key(self.defaults), replacing=True)

    async def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()
            await asyncio.wait([self._watcher])
            await self.manager.shutdown()

    def authenticate(self, secret: str | None) -> Tenant:
        if tenant := self.holder_of(secret or ""):
            return tenant
        problem = "the key is unknown, or was revoked" if secret else "no key was given"
        raise Refused(401, "unauthorized", f"{problem}; send one as 'Authorization: Bearer KEY'")

    def holder_of(self, secret: str) -> Tenant | None:
        self._require_keys()
        # By hash, so the time that this takes says nothing of any secret.
        return self._by_digest.get(digest(secret.strip()))

    def tenant(self, owner: str) -> Tenant | None:
        """None once its key is revoked."""
        self._require_keys()
        return self._tenants.get(owner)

    def owners(self) -> list[str]:
        """Those whose sandboxes need looking after."""
        self._refresh()
        return [*self._tenants, *self._doomed]

    def inherit(self, owner: str) -> None:
        """Finish what the replica that had this key left undone."""
        self.manager.recover(owner)
        self._to_destroy |= self._doomed & {owner}

    def find(self, id: str) -> tuple[Tenant, ManagedSandbox] | None:
        """Any key's sandbox, for a route that checks a token of the sandbox's own instead."""
        managed = self.manager.by_id(id)
        tenant = managed and self.tenant(managed.record.owner)
        return (tenant, managed) if tenant and managed else None

    def prepare(self, options: Options, name: str | None = None) -> Options:
        """Every start passes here: it gets its key's ceiling, a place, and an audit log."""
        if not (tenant := self.tenant(options.owner)):
            raise PolicyDenied("the sandbox's key has been revoked")
        if tenant.audit_is_full():
            raise AuditError("this key's audit log is full; ask the server's operator to rotate it")
        # They end up on containers, where a label can steer the host's own proxy or tools.
        ours = self.defaults.labels
        theirs = {f"client.{key}": it for key, it in options.labels.items() if ours.get(key) != it}
        labels = {**theirs, **ours}
        return replace(
            tenant.policy.enforce(options),
            labels={**labels, NAME_LABEL: name} if name else labels,
            rate_limiter=self.slots,
            tenant=tenant.owner,
            audit=str(tenant.audit_path),
            audit_include=self.defaults.audit_include,
        )

    def _prepare_managed(self, record: Record, options: Options) -> Options:
        if "e2b" in record.extra:  # Programs written for E2B expect this user.
            options = replace(options, account="user")
        return self.prepare(options, record.name)

    def _require_keys(self) -> None:
        self._refresh()
        if self._trouble:
            raise Refused(503, "unavailable", "the server cannot read its keys; see its log", 5)

    def _refresh(self) -> None:
        if (revision := self.keys.revision()) == self._revision and not self._trouble:
            return
        try:
            keys = {key.id: key for key in self.keys.read()}
        except ConfigError as error:
            if revision != self._revision:
                log.error("keys unreadable", extra={"fields": {"reason": str(error)}})
            self._revision, self._trouble = revision, error
            return
        self._revision, self._trouble = revision, None
        if self._own:
            keys[OWN] = self._own
        for id, tenant in list(self._tenants.items()):
            if keys.get(id) != tenant.key:
                del self._tenants[id]
                # Even if it was only replaced: they run under the old one's ceiling.
                self._cut_off(tenant, "its key was withdrawn")
                log.info("key withdrawn", extra={"fields": {"key": tenant.key.name}})
        self._doomed = {id for id, key in keys.items() if key.revoked and key.destroy}
        self._to_destroy |= self._doomed
        for id, key in keys.items():
            if not key.revoked and id not in self._tenants:
                self._tenants[id] = Tenant(self, key)
        self._by_digest = {tenant.key.sha256: tenant for tenant in self._tenants.values()}
        if len(self._tenants) > 1 and self.isolation == "process":
            advice = "a flaw in it would join them; serve with --backend gvisor or microvm"
            log.warning(f"{len(self._tenants)} keys share this machine's kernel, and {advice}")

    def _cut_off(self, tenant: Tenant, reason: str) -> None:
        tenant.disconnect()
        self._to_stop += [(managed, reason) for managed in self.manager.active(tenant.owner)]

    async def _watch_keys(self) -> None:
        """A request would notice a change by itself, but an open connection makes none."""
        while True:
            self._refresh()
            for tenant in self._tenants.values():
                if self.slots.taken[tenant.owner] and tenant.audit_is_full():
                    log.error("audit log full", extra={"fields": {"key": tenant.key.name}})
                    self._cut_off(tenant, "its key's audit log is full")
            sandboxes, self._to_stop = self._to_stop, []
            owners, self._to_destroy = self._to_destroy, set()
            work = [_stop(managed, reason) for managed, reason in sandboxes]
            work += map(self._destroy_all, owners)
            for failure in filter(None, await asyncio.gather(*work, return_exceptions=True)):
                log.error("cannot end a withdrawn key's sandbox", exc_info=failure)
            await asyncio.sleep(_KEY_CHECK_SECONDS)

    async def _destroy_all(self, owner: str) -> None:
        former = Tenant(self, Key(name=owner, id=owner))
        for record in former.records():
            await former.get(record.name).destroy()
        for snapshot in await former.snapshots.list():
            await former.snapshots.delete(snapshot.id)


async def _stop(managed: ManagedSandbox, reason: str) -> None:
    """A stop waits its turn, and the code can draw out a step such as a snapshot."""
    stopping = asyncio.create_task(managed.stop(reason))
    while (await asyncio.wait([stopping], timeout=_STOP_SECONDS))[1]:
        if managed.supervisor:
            managed.supervisor.guest.abort(Ending(reason))
    await stopping


class Slots(RateLimiter):
    """Counts running sandboxes, named or not. `Supervisor.start` takes a place for each."""

    def __init__(self, service: Service) -> None:
        self.taken: Counter[str] = Counter()
        self._service = service

    def acquire(self, tenant: str | int | None = None) -> Permit:
        owner = str(tenant)
        holder = self._service.tenant(owner)
        most = holder.key.max_running if holder else 0
        if self.taken.total() >= self._service.defaults.max_running:
            raise Full("the server runs all the sandboxes that it can; try again shortly")
        if self.taken[owner] >= most:
            raise RateLimited(f"this key may run {most} sandboxes, paused ones included; stop one")
        self.taken[owner] += 1
        return Permit(lambda: self.taken.subtract([owner]))

    def __repr__(self) -> str:
        return "<the server's quotas>"
