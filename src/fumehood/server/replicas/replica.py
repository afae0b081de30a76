"""One replica: it follows the shared state, takes free keys, and says where each request goes."""

import asyncio
import random
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

from aiohttp import web

from fumehood.errors import ConfigError, FumehoodError
from fumehood.options import Options
from fumehood.server.bodies import Refused
from fumehood.server.gateway import HOLDER
from fumehood.server.replicas import objects, peers
from fumehood.server.replicas.leases import SECONDS, Leases
from fumehood.server.replicas.objects import FollowedKeys
from fumehood.server.replicas.store import TAG_LENGTH, SharedStore, tag_of
from fumehood.server.service import Service, log
from fumehood.server.tenant import Tenant

Authenticate = Callable[[web.Request], Tenant | None]

_LOOK_SECONDS = 2.0
_REST_SECONDS = 0.25  # Anyone can ask for a look, by sending a wrong key.
_PATIENCE_SECONDS = 10.0
_TAKEN_AT_ONCE = 4  # So that a dead replica's keys spread over the others.


@asynccontextmanager
async def connected(
    folder: Path, defaults: Options, namespace: str, address: str
) -> AsyncIterator["Replica"]:
    """Stop the sandboxes before leaving this, which frees their keys."""
    async with AsyncExitStack() as stack:
        # The Leases have a connection of their own, so that a crowd of writes cannot hold them up.
        clusters = []
        for name in (namespace, namespace, None):
            clusters.append(await objects.connect(defaults, name))
            stack.push_async_callback(clusters[-1].close)
        steady, state, sandboxes = clusters
        if sandboxes.namespace == namespace:
            raise ConfigError(
                f"sandboxes must not run in {namespace!r}, which has the keys; set `namespace`"
            )
        keys, leases = FollowedKeys(steady), Leases(steady, address)
        await keys.refresh()
        others = peers.Peers(await peers.shared_identity(state), folder)
        stack.push_async_callback(others.close)
        store = SharedStore(folder / "shared", state, sandboxes, leases)
        replica = Replica(keys, store, leases, others)
        stack.push_async_callback(replica._leave)
        yield replica


class Replica:
    """This server, as one of several that share the keys."""

    def __init__(
        self, keys: FollowedKeys, store: SharedStore, leases: Leases, others: peers.Peers
    ) -> None:
        self.keys = keys
        self.store = store
        self.peers = others
        self.on_takeover: Callable[[str], object] = lambda owner: None
        """Called with a key's id once its records are here, and before it is served."""
        self._leases = leases
        self._serving: set[str] = set()
        self._taking: dict[str, asyncio.Task[None]] = {}
        self._forwards: dict[asyncio.Timeout, tuple[str, float]] = {}
        """For each call under way: its holder's address, and from when it may be given up."""
        self._owners: dict[str, str] = {}
        self._wanted, self._looked = asyncio.Event(), asyncio.Event()
        self._following: asyncio.Task[None] | None = None

    async def join(self, service: Service) -> None:
        self._service = service
        await self._leases.join()
        await self._leases.refresh()
        self._following = asyncio.create_task(self._follow())

    as_sent = staticmethod(peers.as_sent)

    async def elsewhere(
        self, request: web.Request, authenticate: Authenticate
    ) -> web.StreamResponse | None:
        """Another replica's answer, or None if this one is to let the request in or refuse it."""
        self._leases.check()
        purpose = peers.purpose_of(request)
        if purpose == "ask":
            authenticate(request)
            return web.Response(status=204)
        if not self._following:
            raise Refused(503, "unavailable", "the server is starting; try again shortly", 1)
        try:
            owner = self._owner(request, authenticate)
        except Refused:
            if not purpose and "signature" in request.query:
                return await self._to_whoever_admits(request)
            await self._look_again()  # The key may be new.
            owner = self._owner(request, authenticate)
        for _ in range(3):
            if owner is None or owner in self._serving:
                return None
            holder = self._leases.holder(owner)
            if holder is None or holder == self._leases.identity:
                await self._take_for_a_client(owner)
                continue
            if purpose:
                break
            with suppress(peers.Unreached):
                return await self._forward(request, holder)
            await self._look_again()
            if self._leases.holder(owner) == holder:
                break
        raise _moving()

    def require(self, owner: str) -> None:
        if owner not in self._serving:
            raise _moving()

    def _owner(self, request: web.Request, authenticate: Authenticate) -> str | None:
        try:
            tenant = authenticate(request)
        except Refused:
            # Only its holder can check a sandbox's own token.
            preview = self._service.site.preview_of(request)
            id = preview[0] if preview else request.headers.get("E2b-Sandbox-Id", "")
            if owner := self._owners.get(id[:TAG_LENGTH]):
                return owner
            raise
        return tenant.owner if tenant else None

    async def _to_whoever_admits(self, request: web.Request) -> web.StreamResponse | None:
        """E2B's signed URLs name neither a key nor a sandbox."""
        known = dict(self._leases.peers)
        answers = await asyncio.gather(*(self.peers.admits(request, it) for it in known.values()))
        for holder, admits in zip(known, answers, strict=True):
            if admits and holder in self._leases.peers:
                with suppress(peers.Unreached):
                    return await self._forward(request, holder)
                raise _moving()
        return None

    async def _forward(self, request: web.Request, holder: str) -> web.StreamResponse:
        request[HOLDER] = address = self._leases.peers[holder]
        # One that cannot connect fails before this, and may then be tried elsewhere.
        connected_by = asyncio.get_running_loop().time() + peers.CONNECT_SECONDS + 1
        limit = asyncio.timeout(None)
        self._forwards[limit] = address, connected_by
        try:
            async with limit:
                return await self.peers.forward(request, address)
        except peers.Unreached:
            del request[HOLDER]
            raise
        except TimeoutError:
            if limit.expired():
                raise peers.broke_off() from None
            raise
        finally:
            del self._forwards[limit]

    async def _look_again(self) -> None:
        """Wait for a look at the cluster that begins after now."""
        self._wanted.set()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._looked.wait(), _PATIENCE_SECONDS)

    async def _follow(self) -> None:
        revision: object = ()
        owners: list[str] = []
        while True:
            self._wanted.clear()
            looked, self._looked = self._looked, asyncio.Event()
            looks = (asyncio.wait_for(it.refresh(), 8) for it in (self._leases, self.keys))
            for failure in filter(None, await asyncio.gather(*looks, return_exceptions=True)):
                reason = str(failure) or type(failure).__name__
                log.error("cannot follow the cluster", extra={"fields": {"reason": reason}})
            if revision != (revision := self.keys.revision()):
                owners = self._service.owners()
                self._owners = {tag_of(owner): owner for owner in owners}
            # By address: a restarted replica answers at its old one before we learn its new name.
            alive = set(self._leases.peers.values())
            for limit, (address, connected_by) in self._forwards.items():
                if address not in alive and limit.when() is None:
                    limit.reschedule(connected_by)  # Its node may have gone without a word.
            # With no client asking: deadlines must pass, and a revoked key's things must go.
            ours = (None, self._leases.identity)
            free = [it for it in set(owners) - self._serving if self._leases.holder(it) in ours]
            for owner in random.sample(free, min(len(free), _TAKEN_AT_ONCE)):
                if not self._service.draining:
                    self._take(owner)
            looked.set()
            await asyncio.sleep(_REST_SECONDS)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wanted.wait(), _LOOK_SECONDS - _REST_SECONDS)

    async def _take_for_a_client(self, owner: str) -> None:
        try:
            await asyncio.shield(self._take(owner))
        except FumehoodError:
            message = "the server cannot read this key's sandboxes; see its log"
            raise Refused(503, "unavailable", message, 5) from None

    def _take(self, owner: str) -> asyncio.Task[None]:
        def done(task: asyncio.Task[None]) -> None:
            del self._taking[owner]
            if not task.cancelled() and (error := task.exception()):
                fields = {"key_id": owner, "reason": str(error)}
                log.error("cannot take a key", extra={"fields": fields})

        if owner not in self._taking:
            self._taking[owner] = asyncio.create_task(self._take_over(owner))
            self._taking[owner].add_done_callback(done)
        return self._taking[owner]

    async def _take_over(self, owner: str) -> None:
        if not await self._leases.take(owner):
            await self._look_again()
            return
        await self.store.load(owner)
        self._serving.add(owner)
        self._service.inherit(owner)
        self.on_takeover(owner)
        log.info("key taken", extra={"fields": {"key_id": owner}})

    async def _leave(self) -> None:
        if tasks := [*filter(None, [self._following]), *self._taking.values()]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        await self._leases.leave()


def _moving() -> Refused:
    message = f"the replica that has this key does not answer; another takes over in {SECONDS} s"
    return Refused(503, "unavailable", message, 2)
