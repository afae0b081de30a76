"""E2B's life of a sandbox, over the manager's: running until a deadline, paused, or killed.

A restart of the server stops every sandbox. One that its client had not paused still counts as
running, and starts again at its next call.
"""

import asyncio
import hmac
import math
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Literal, Self, TypeVar

from aiohttp import web

from fumehood.errors import ConfigError, FumehoodError
from fumehood.manager import ManagedSandbox
from fumehood.ops.sandbox import Measure
from fumehood.options.values import quoted
from fumehood.server.bodies import Refused
from fumehood.server.gateway import TENANT
from fumehood.server.service import Service, log
from fumehood.server.tenant import Tenant
from fumehood.store import Record
from fumehood.supervisor.core import Supervisor
from fumehood.tasks import Tasks

USER = "user"
HOME = "/home/user"
TRAFFIC_HEADER = "E2B-Traffic-Access-Token"
KEY = "e2b"
"""In `Record.extra`."""

_VERSION = 1

DEFAULT_SECONDS = 300

_LONGEST_SLEEP = 60.0  # The loop's clock stands still while the machine sleeps, and ours does not.
_RETRY_SECONDS = 5.0
_T = TypeVar("_T")

_EVERY_SECONDS = 5.0
_KEPT = 720
_SHORTEST_SPAN = 0.1


def new_secret() -> str:
    return secrets.token_hex(32)


@dataclass(frozen=True, kw_only=True)
class Terms:
    """Times are seconds since 1970, so that they run on while the server is down."""

    template: str
    ends: float
    secret: str = field(default_factory=new_secret, repr=False)
    metadata: dict[str, str] = field(default_factory=dict)
    network: dict[str, Any] = field(default_factory=dict)
    """As it was asked for, without the values of headers."""
    auto_pause: bool = False
    auto_pause_memory: bool = True
    auto_resume: bool = False
    retention: int | None = None
    paused_at: float | None = None
    has_memory: bool = False
    """Whether its pause was to keep memory."""
    user: str = USER
    folder: str = ""
    """For a call that names neither. Empty for that user's home."""
    services: list[dict[str, Any]] = field(default_factory=list)
    """A built template's start command."""
    contexts: list[dict[str, Any]] = field(default_factory=list)
    is_for_build: bool = False

    @classmethod
    def of(cls, record: Record) -> Self:
        stored = _readable(record.extra[KEY])
        return cls(**{it.name: stored[it.name] for it in fields(cls) if it.name in stored})

    @staticmethod
    def from_snapshot(note: dict[str, Any] | None) -> dict[str, Any]:
        return dict(_readable(note)["terms"]) if note else {}

    def for_snapshot(self) -> dict[str, Any]:
        """Those that a sandbox from its snapshot begins with."""
        names = ("template", "user", "folder", "services", "contexts")
        return {"version": _VERSION, "terms": {name: getattr(self, name) for name in names}}

    def as_extra(self) -> dict[str, Any]:
        return {KEY: {"version": _VERSION, **asdict(self)}}


def _readable(stored: dict[str, Any]) -> dict[str, Any]:
    if stored["version"] > _VERSION:
        raise FumehoodError("a newer fumehood made this sandbox; upgrade the server")
    return stored


def token(record: Record, use: Literal["envd", "traffic"]) -> str:
    """With the id in it, since the forks of one call share a secret."""
    secret = record.extra[KEY]["secret"]
    return hmac.new(secret.encode(), f"{use} {record.id}".encode(), "sha256").hexdigest()


def is_token(shown: str, record: Record, use: Literal["envd", "traffic"]) -> bool:
    return (
        KEY in record.extra and shown.isascii() and hmac.compare_digest(shown, token(record, use))
    )


class Box:
    """One sandbox that was made through E2B's API, and its deadline."""

    def __init__(self, boxes: "Boxes", managed: ManagedSandbox) -> None:
        self.managed = managed
        self.id = managed.record.id
        self.terms = Terms.of(managed.record)
        self.envd_token = token(managed.record, "envd")
        self._boxes = boxes
        self._turn = asyncio.Lock()
        self._timer: asyncio.TimerHandle | None = None
        self._parts: dict[object, Any] = {}
        self._parts_of: Supervisor | None = None

    @property
    def paused(self) -> bool:
        state = self.managed.state
        return state == "paused" or (state == "stopped" and self.terms.paused_at is not None)

    @property
    def expires(self) -> float | None:
        """When a paused one is deleted."""
        since, retention = self.terms.paused_at, self.terms.retention
        return since + retention if self.paused and since and retention is not None else None

    def part(self, supervisor: Supervisor, make: Callable[[Supervisor], _T]) -> _T:
        """The one thing of this kind, such as a table of watchers, for this run of the sandbox."""
        if self._parts_of is not supervisor:
            parts = self._parts = {}
            self._parts_of = supervisor
            supervisor.guest.after_end(lambda: self._drop_parts(parts))
        if make not in self._parts:
            self._parts[make] = make(supervisor)
        found: _T = self._parts[make]
        return found

    async def awake(self, tenant: Tenant) -> Supervisor:
        """For a call into the sandbox."""
        if not ((running := self.managed.supervisor) and running.guest.alive):
            async with self._turn:  # A pause that is under way must not pass for a crash.
                pass
        if self.paused and not self.terms.auto_resume:
            raise gone(self.id, "as it is paused; connect to it first")
        supervisor = self.managed.supervisor
        if self.paused or not (supervisor and supervisor.guest.alive):
            try:
                await self.connect(seconds_to_live(tenant, None) if self.paused else 0)
            except Refused:
                if self.managed.state == "gone":
                    raise gone(self.id, "as it has been killed") from None
                raise
        return tenant.supervisor(self.managed)

    async def connect(self, seconds: float, *, reboot: bool = False) -> bool:
        """Have it run for at least `seconds`. Whether it had been paused."""

        async def step() -> bool:
            was_paused = self.paused
            if was_paused and reboot:
                if self.managed.options.hibernate:
                    await self.managed.start()  # Which uses up a saved memory.
                await self.managed.stop("it was resumed without its memory", drop_memory=True)
            await self.managed.start()
            ends = time.time() + seconds
            if was_paused or self.terms.paused_at or (seconds and ends > self.terms.ends):
                await self._store(ends=ends, paused_at=None)
            return was_paused

        return await self._in_turn(step)

    async def pause(self, *, keep_memory: bool) -> bool:
        """False if it was paused already."""

        async def step() -> bool:
            was_running = not self.paused
            if was_running or not self.terms.paused_at:
                await self._pause(keep_memory)
            return was_running

        return await self._in_turn(step)

    async def kill(self) -> None:
        await self._in_turn(self.managed.destroy)

    async def change(self, **changes: Any) -> None:
        await self._in_turn(lambda: self._store(**changes))

    async def set_timeout(self, seconds: float) -> None:
        async def step() -> None:
            self.require_running()
            await self._store(ends=time.time() + seconds, paused_at=None)

        await self._in_turn(step)

    def require_running(self) -> None:
        if self.paused:
            raise Refused(409, "paused", "the sandbox is paused; connect to it first")

    def arm(self, at_least: float = 0.0) -> None:
        if self._timer:
            self._timer.cancel()
        if self.managed.state == "gone":
            self._boxes.known.pop(self.id, None)
        elif self._boxes.is_open and (due := self._due()) is not None:
            wait = min(max(due - time.time(), at_least), _LONGEST_SLEEP)
            self._timer = asyncio.get_running_loop().call_later(
                wait, lambda: self._boxes.tasks.start_for_caller(self._expire())
            )

    def _due(self) -> float | None:
        """None, too, for one that was paused here and resumed by another of our APIs."""
        return self.expires if self.terms.paused_at else self.terms.ends

    async def _expire(self) -> None:
        async with self._turn:
            wait, due = 0.0, self._due()
            try:
                if not self._boxes.is_open or due is None or due > time.time():
                    return
                if self.terms.paused_at or not self.terms.auto_pause:
                    await self.managed.destroy()
                    return
                try:
                    await self._pause(self.terms.auto_pause_memory)
                except ConfigError:  # It cannot be frozen here, and must not run on.
                    await self._pause(keep_memory=False)
            except (FumehoodError, OSError) as error:
                wait = _RETRY_SECONDS
                fields = {"sandbox": self.managed.record.name, "reason": str(error)}
                log.error("cannot end a sandbox at its timeout", extra={"fields": fields})
            finally:
                self.arm(wait)

    async def _pause(self, keep_memory: bool) -> None:
        if keep_memory:
            await self.managed.pause()
        else:
            await self.managed.stop("it was paused", drop_memory=True)
        await self._store(paused_at=time.time(), ends=time.time(), has_memory=keep_memory)

    async def _store(self, **changes: Any) -> None:
        changed = replace(self.terms, **changes)
        await self.managed.update_extra(changed.as_extra())
        self.terms = changed

    async def _in_turn(self, work: Callable[[], Coroutine[Any, Any, _T]]) -> _T:
        """It finishes if its client leaves, or a sandbox could be left with no deadline."""

        async def step() -> _T:
            async with self._turn:
                try:
                    if self.managed.state == "gone":
                        raise _unknown(self.id)
                    return await work()
                finally:
                    self.arm()

        return await asyncio.shield(self._boxes.tasks.start_for_caller(step()))

    def _drop_parts(self, parts: dict[object, Any]) -> None:
        if self._parts is parts:
            self._parts, self._parts_of = {}, None


class Boxes:
    """All of them, by id."""

    def __init__(self, service: Service) -> None:
        self.known: dict[str, Box] = {}
        self.is_open = False
        self._service = service
        self.tasks = Tasks()
        service.manager.on_change.append(self._changed)

    def _changed(self, managed: ManagedSandbox) -> None:
        if managed.state == "gone" and (box := self.known.get(managed.record.id)):
            box.arm()  # Which forgets it, whichever of our APIs destroyed it.

    async def lifespan(self, app: web.Application) -> AsyncIterator[None]:
        """Deadlines hold from the server's start, whether or not a client comes back."""
        self.is_open = True
        self.keep_deadlines(None)
        yield
        self.is_open = False

    def keep_deadlines(self, owner: str | None) -> None:
        """Those of an owner's stored sandboxes, or of all."""
        for record in self._service.manager.list(owner):
            if KEY in record.extra and (managed := self._service.manager.by_id(record.id)):
                with suppress(FumehoodError):  # A newer one's. Its client is told, if it asks.
                    box = self.of(managed)
                    if box.terms.is_for_build:  # Which ended with the server that ran it.
                        box.terms = replace(box.terms, ends=0.0)
                        box.arm()

    def of(self, managed: ManagedSandbox) -> Box:
        if KEY not in managed.record.extra:
            raise _unknown(managed.record.id)
        if not (box := self.known.get(managed.record.id)):
            box = self.known[managed.record.id] = Box(self, managed)
            box.arm()
        return box

    @contextmanager
    def making(self, tenant: Tenant, *names: str) -> Iterator[None]:
        """A sandbox that is stored just as its client leaves must still get its deadline."""
        try:
            yield
        finally:
            for name in names:
                with suppress(FumehoodError):
                    self.of(tenant.get(name))


BOXES = web.AppKey("e2b_boxes", Boxes)


def box_in_path(request: web.Request) -> Box:
    return request.app[BOXES].of(request[TENANT].by_id(request.match_info["id"]))


def seconds_to_live(tenant: Tenant, asked: int | None) -> float:
    """A sandbox's `timeout`, which the key's `lifetime` bounds."""
    most = tenant.policy.limits["lifetime"] or 100 * 365 * 86400
    if asked is not None and not 0 <= asked <= most:
        raise ConfigError(f"timeout must be from 0 to {most:.0f} seconds; ask for one of those")
    return min(DEFAULT_SECONDS, most) if asked is None else asked


def gone(id: str, why: str = "or the token is not its own; it may have timed out") -> Refused:
    """The SDKs know a sandbox that is not running by this status and these words."""
    return Refused(502, "unavailable", f"the sandbox {quoted(id)} was not found, {why}")


def _unknown(id: str) -> Refused:
    return Refused(404, "not_found", f"the sandbox {quoted(id)} was not found; check its id")


class History:
    """The latest samples of one run of a sandbox."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._samples: deque[dict[str, Any]] = deque(maxlen=_KEPT)
        self._last: tuple[float, float] | None = None
        self._turn = asyncio.Lock()
        supervisor.guest.after_end(asyncio.create_task(self._keep_sampling()).cancel)

    async def read(self) -> list[dict[str, Any]]:
        await self._sample()
        return list(self._samples)

    async def _keep_sampling(self) -> None:
        while self._supervisor.guest.alive:
            await asyncio.sleep(_EVERY_SECONDS)
            with suppress(FumehoodError, OSError):
                await self._sample()

    async def _sample(self) -> None:
        supervisor, options = self._supervisor, self._supervisor.options
        async with self._turn:
            if supervisor.paused or (self._last and time.monotonic() - self._last[0] < 1):
                return
            if not self._last:  # A rate needs two readings.
                usage = await supervisor.guest.boundary.usage()
                before = time.monotonic(), usage.cpu_time or 0.0
                await asyncio.sleep(_SHORTEST_SPAN)
            then, spent = self._last or before
            stats = await supervisor.perform(Measure())
            now, cpu_time = self._last = time.monotonic(), stats.cpu_time or 0.0
            share = (cpu_time - spent) / (now - then) / options.cpus
            self._samples.append(
                {
                    "timestampUnix": int(time.time()),
                    "cpuCount": math.ceil(options.cpus),
                    "cpuUsedPct": round(min(max(share, 0.0), 1.0) * 100, 2),
                    "memUsed": stats.memory or 0,
                    "memTotal": options.memory,
                    "memCache": 0,
                    "diskUsed": stats.disk or 0,
                    "diskTotal": options.disk,
                }
            )
