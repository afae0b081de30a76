"""Stands in for a supervisor that another process has, through stops, starts and restores."""

import asyncio
import warnings
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self, cast

from fumehood.backends.base import Ending
from fumehood.errors import ConfigError, FumehoodError, PolicyDenied, ProtectionWarning, SandboxGone
from fumehood.manager import codec
from fumehood.ops import Notice, Operation, Reply, Stream, sandbox
from fumehood.options import Options
from fumehood.options.rate_limiter import RateLimiter
from fumehood.options.table import select
from fumehood.protections import Protections
from fumehood.rpc import messages
from fumehood.rpc.connection import Answering, Dial, connect, hang_up
from fumehood.rpc.messages import OWN, Description, Status
from fumehood.rpc.peer import Peer
from fumehood.store.records import State
from fumehood.supervisor.admission import charge, recorder_for
from fumehood.supervisor.core import refuse_or_warn_of_gaps
from fumehood.supervisor.functions import Offer
from fumehood.supervisor.guest_connection import CLOSED, ended
from fumehood.supervisor.ports import Listener, Listeners
from fumehood.wire.channels import Channel
from fumehood.workspace.withheld import Withheld

if TYPE_CHECKING:
    from fumehood.supervisor.review import BaseReview

# The client's own, whatever the serving side has.
_ALWAYS_MINE = (*OWN - {"env"}, "rate_limiter", *select(lambda it: it.sent_to == "nobody"))
_MINE_IF_ASKED = ("env", "timeout")
# Another machine must not name a path of this one.
_MINE_IF_FAR = (
    "engine",
    "mounts",
    *select(lambda it: it.key == "closed" or it.sent_to == "daemon"),
)


@dataclass(frozen=True)
class Endpoint:
    """Where sandboxes are run for this process: the daemon, or a server."""

    dial: Dial
    prepare: Callable[[Options], Options] = lambda options: options
    """Gives the options to send, or raises. It is called in a thread."""
    server: str = ""
    """Its URL, unless it is the daemon."""
    provider_keys: Callable[[], Mapping[str, str]] = dict
    """Only for one that is this user's own. Any name there may be of a provider's sandbox."""


class Proxy:
    """To a handle it is the supervisor, the entrance and the guest's connection, all in one."""

    recording = None

    def __init__(
        self, endpoint: Endpoint, options: Options, name: str | None, offers: Mapping[str, Offer]
    ) -> None:
        self.endpoint = endpoint
        self.name = name
        self.id: str | None = None
        self.options = options
        """Those in force, with this client's own secrets and functions."""
        self.mine = options
        """As this client gave them."""
        self.loop = asyncio.get_running_loop()
        self.ending: Ending | None = None
        """Set once no call can ever succeed. Whether it is stopped, the serving side says."""
        self.kept: str | None = None
        self.withheld: tuple[Withheld, ...] = ()
        self.review: BaseReview | None = None
        self.recorded_as: str | None = None
        self.closed = False
        self.release: Callable[[], None] = lambda: None
        self.status = Status("stopped", 0, None, [], 0)
        self._offers = offers
        self._running: set[str] = set()
        self._listens_there = False
        self._listeners = Listeners(self._dial_port, lambda: self.options.max_connections)
        """For a serving side that opens no port of its own."""
        self._leaving: asyncio.Task[None] | None = None
        self._answering = Answering(options.hooks)
        self._protections: Protections | None = None
        self._peer: Peer | None = None
        self._attaching = asyncio.Lock()
        self._settled = False
        self._is_far = bool(endpoint.server)
        self._may_fill = False
        self._fill_failure: Exception | None = None
        self._workspace: dict[str, Any] = {}
        self._refreshing: asyncio.Task[None] | None = None

    @classmethod
    async def open(
        cls,
        endpoint: Endpoint,
        options: Options,
        name: str | None = None,
        offers: Mapping[str, Offer] | None = None,
        **how: Any,
    ) -> Self:
        """`how` may have `create`, `start`, `exclusive` and `id`, as `messages.Open` has them."""
        proxy = cls(endpoint, options, name, offers or {})
        try:
            await proxy.begin(how)
        except BaseException:
            await proxy.close()
            raise
        return proxy

    async def begin(self, how: dict[str, Any]) -> None:
        await self._charge()
        described = await self._open(how)
        if self._protections:
            refuse_or_warn_of_gaps(self._protections, self.mine)
        if how.get("start", True):
            _warn(described)

    def own_part(self) -> Options:
        """Options for another handle, which say nothing that is stored."""
        names = {*OWN, "backend", "url", "api_key", "timeout"}
        names |= {"trust"} if self.endpoint.server else set()
        return self.mine.only(names)

    def reviewed(
        self, root: str, withhold: tuple[str, ...], withheld: tuple[Withheld, ...]
    ) -> None:
        """Take the facts of a reviewed workspace from its baseline, not from the serving side."""
        self._workspace = {"workspace": root, "workspace_mode": "review", "withhold": withhold}
        self.options, self.withheld = replace(self.options, **self._workspace), withheld

    def forget_baseline(self) -> None:
        """The named sandbox that it was stored for does not exist."""
        from fumehood.rpc.review import stored_baseline_of

        self.review = None
        stored_baseline_of(self).remove()

    @property
    def connected(self) -> bool:
        return self._peer is not None and not self._peer.ended and not self.closed

    @property
    def state(self) -> State:
        return self.status.state

    @property
    def guest(self) -> Self:
        return self

    @property
    def alive(self) -> bool:
        return self.connected and self.state in ("running", "paused")

    @property
    def protections(self) -> Protections:
        if self._protections is None:
            raise SandboxGone(f"the sandbox {self.name!r} is stopped; start it first")
        return self._protections

    async def peer(self) -> Peer:
        """A named sandbox is attached to again if its session was lost."""
        if not self.connected or self._attaching.locked():
            if self.ending:
                raise self.gone()
            async with self._attaching:
                if not self.connected:
                    await self._reattach()
        assert self._peer
        return self._peer

    def entrance(self) -> Self:
        return self

    async def perform(self, op: Operation[Reply]) -> Reply:
        try:
            peer = await self.peer()
            reply: object = None
            if isinstance(op, sandbox.Update):  # Its functions stay here.
                reply = await self._update(op.changes, op.adds)
            elif isinstance(op, sandbox.Expose) and not self._listens_there:
                reply = await self._listen(op)
            elif isinstance(op, sandbox.Unexpose) and not self._listens_there:
                reply = self._unlisten(op)
            else:
                reply = await peer.perform(op)
            return cast(Reply, reply)
        finally:
            await self._answering.settle()

    async def stream(self, op: Stream[Reply]) -> AsyncGenerator[Reply, None]:
        async with aclosing((await self.peer()).stream(op)) as items:
            async for item in items:
                yield item

    def tell(self, op: Notice) -> None:
        if self._peer:
            self._peer.tell(op)

    def is_running(self, id: str) -> bool:
        return id in self._running and self.alive

    def is_exposed(self, host: str, port: int) -> bool:
        return (host, port) in self.status.ports or self._listener_at(host, port) is not None

    def broken(self, how: object) -> SandboxGone:
        self.tell(sandbox.Broken(str(how)[:200]))
        return SandboxGone(f"the sandbox has ended: its guest broke the protocol ({how})")

    def gone(self) -> SandboxGone:
        if self.name is None:
            return ended(self.ending or CLOSED, self.kept)
        return SandboxGone(f"this handle on {self.name!r} has been closed; open it again")

    async def start(self) -> None:
        _warn(self._take(await self.perform(messages.Start())))

    async def before_end(self) -> None:
        """A named sandbox keeps its own files."""
        if self.review and self.name is None:
            await self.review.rescue()

    def wind_down(self) -> None:
        if self.review is None:
            self.abort()
        else:
            self._leaving = self.loop.create_task(self.before_end())
            self._leaving.add_done_callback(lambda _: self.abort())

    def abort(self) -> None:
        self.ending, self.closed = self.ending or CLOSED, True
        self.release()
        self._listeners.close_all()
        if self.name is None:
            self.status = replace(self.status, state="gone", ports=[])
        if self._peer:
            self._peer.end(str(self.gone()))

    async def close(self, *, hurry: bool = False) -> None:
        """End an unnamed sandbox, or detach from a named one."""
        if self.review:
            await self.review.rescued()
        peer, was_connected, self.closed = self._peer, self.connected, True
        self.review = None
        try:
            if peer and was_connected:
                with suppress(FumehoodError):
                    await peer.perform(messages.Close())
        finally:
            self.abort()
        if peer:
            await hang_up(peer)
            await self._answering.settle()

    async def _update(self, changes: Mapping[str, Any], adds: bool) -> sandbox.Updated:
        if changes.get("mounts") and not self.endpoint.server:
            # The mount policy reads this process's variables too, which the daemon does not have.
            held = self.options.unsafe_mounts
            unsafe = (*changes.get("unsafe_mounts", held), *held * adds)
            mounted = Options(backend="native", mounts=changes["mounts"], unsafe_mounts=unsafe)
            await asyncio.to_thread(self.endpoint.prepare, mounted)
        sent = codec.changes_to_wire(changes, self._answering.refer)
        described, updated = await self.perform(messages.Update(sent, adds))
        if self.endpoint.server:  # Our own `trust` is for reaching it.
            changes = {name: value for name, value in changes.items() if name != "trust"}
        self.mine = replace(self.mine, **changes, asked=self.mine.asked.union(changes))
        self._take(described)
        return updated

    async def _listen(self, op: sandbox.Expose) -> tuple[str, int]:
        listener = await self._listeners.listen(op.inside, op.host, op.port)
        if not self.alive:
            listener.close()
            raise self.gone()
        return listener.host, listener.port

    def _unlisten(self, op: sandbox.Unexpose) -> int | None:
        if listener := self._listener_at(op.host, op.port):
            listener.close()
        return listener.inside if listener else None

    def _listener_at(self, host: str, port: int) -> Listener | None:
        return next((it for it in self._listeners if (it.host, it.port) == (host, port)), None)

    async def _dial_port(self, inside: int) -> Channel:
        if self._peer is None:
            raise self.gone()
        return self._peer.open(messages.Tunnel(inside))

    async def _charge(self) -> None:
        """A limiter counts where its other users are: in this process, or on this machine."""
        limiter = self.mine.rate_limiter
        is_ours = isinstance(limiter, RateLimiter) or (limiter and self.endpoint.server)
        if is_ours and (permit := await charge(self.mine, recorder_for(self.mine))):
            self.release = permit.release

    async def _open(self, how: dict[str, Any]) -> Description:
        mine = self.mine
        fills = mine.reads_workspace and how.get("start", True)
        if not (fills or self.name):
            return await self._attach(**how)
        from fumehood.rpc import review

        if fills:
            review.check(mine)
        self._may_fill = fills and bool(how.get("create", True))
        try:
            described = await self._attach(populate=fills, **how)
        except Exception as error:
            # With no answer, the sandbox may have been made after all.
            if self.name and self.review and self.connected:
                self.forget_baseline()
            raise self._fill_failure or error from None
        finally:
            self._may_fill = False
        if self.name:
            # The daemon compares the workspace with the one that it has stored.
            review.find(self, must_match=fills and bool(self.endpoint.server))
        return described

    async def _attach(self, **how: Any) -> Description:
        options = replace(self.mine, functions=self._offers)
        if isinstance(options.rate_limiter, RateLimiter):
            options = replace(options, rate_limiter=None, asked=options.asked - {"rate_limiter"})
        if how.get("start", True):
            options = await asyncio.to_thread(self.endpoint.prepare, options)
            self._is_far = options.backend != self.mine.backend
        else:  # The sandbox has its options, and its engine, already.
            options = options.only(OWN)
        options = replace(options, provider_keys=self.endpoint.provider_keys())
        sent = codec.to_wire(options, self._answering.refer)
        self._settled = False
        self._peer, welcome = await connect(self.endpoint.dial, [self, self._answering], self._lost)
        self._listens_there = welcome.listens
        opening = self._peer.perform(messages.Open(sent, self.name, **how))
        described = self._take(await opening)
        self._settled = True
        return described

    async def _reattach(self) -> None:
        try:
            await self._attach(start=False, id=self.id)
        except BaseException as error:
            if self._peer:
                if messages.is_missing(error):
                    self.status = replace(self.status, state="gone")
                self._peer.end()
            raise

    async def _fill(self, op: messages.Populate) -> None:
        """Once, and only while opening, or a server could read the folder whenever it liked."""
        from fumehood.rpc import review

        if not self._may_fill:
            raise PolicyDenied("the workspace is sent once, when its sandbox is made")
        self._may_fill = False
        self._take(op.described)
        try:
            await review.copy_in(self)
        except Exception as error:
            self._fill_failure = error  # Its words name this machine's files, so they stay here.
            raise ConfigError("the client could not send its workspace") from None

    def _take(self, described: Description) -> Description:
        own = [*_ALWAYS_MINE, *self.mine.asked.intersection(_MINE_IF_ASKED)]
        own += _MINE_IF_FAR if self._is_far else ()
        theirs = codec.from_stored(described.options)
        self.options = replace(
            theirs, **{it: getattr(self.mine, it) for it in own} | self._workspace
        )
        self.id, self.recorded_as = described.id, described.recorded_as or self.recorded_as
        if described.protections is not None:
            if not self._workspace:
                self.withheld = tuple(Withheld(*it) for it in described.withheld)
            self._protections = Protections(
                described.protections,
                backend=described.backend,
                isolation=described.isolation,
                fingerprint=described.fingerprint,
                pause_keeps_memory=described.pause_keeps_memory,
            )
        return described

    async def _rescue(self, op: messages.Rescue) -> None:
        await self.before_end()

    def _hear_of_process(self, op: messages.ProcessChanged) -> None:
        (self._running.add if op.running else self._running.discard)(op.id)

    def _hear(self, op: messages.StatusChanged) -> None:
        before, status = self.status, op.status
        self.status = status
        if status.state in ("stopped", "gone") or (before.run and before.run != status.run):
            self._listeners.close_all()
        if status.ending:
            self.ending = self.ending or status.ending
            self.release()
        elif self._settled and self.name and before.policy != status.policy:
            self._refreshing = asyncio.create_task(self._refresh())

    async def _refresh(self) -> None:
        with suppress(FumehoodError):
            if self._peer:
                self._take(await self._peer.perform(messages.Describe()))

    def _lost(self) -> None:
        if self._peer and not self._peer.ended:
            return  # That was an earlier session.
        self._listeners.close_all()
        self._running.clear()
        if self.name is None:
            self.ending = self.ending or Ending("the connection to it was lost")
            self.abort()
        elif not self.closed and self.state != "gone":
            self.status = replace(self.status, state="stopped", ports=[])


def _warn(described: Description) -> None:
    for warning in described.warnings:
        warnings.warn(warning, ProtectionWarning, stacklevel=1)
