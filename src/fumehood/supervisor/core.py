"""The supervisor: starts one sandbox, checks what holds in it, and owns all its parts."""

import asyncio
import sys
import warnings
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from fumehood.backends import registry
from fumehood.backends.base import Boundary
from fumehood.errors import BackendUnavailable, ConfigError, ProtectionWarning
from fumehood.ops import Operation, Reply
from fumehood.ops.sandbox import Stats, Updated
from fumehood.options import Options
from fumehood.protections import Protection, Protections
from fumehood.supervisor.entrance import Entrance
from fumehood.supervisor.guest_connection import GuestConnection
from fumehood.supervisor.network import Network
from fumehood.supervisor.processes import ProcessTable

if TYPE_CHECKING:
    from fumehood.supervisor.expiry import Expiry
    from fumehood.supervisor.files import FileCalls
    from fumehood.supervisor.functions import FunctionCalls
    from fumehood.supervisor.interpreters import Interpreters
    from fumehood.supervisor.ports import Ports
    from fumehood.supervisor.review import Review
    from fumehood.supervisor.snapshotting import Fill
    from fumehood.workspace.withheld import Withheld

_ENFORCED_HERE = {
    "timeout": Protection(
        True, "SIGKILL to the whole tree; failing that, the host ends the sandbox"
    ),
    "max_output": Protection(True, "the host keeps no more"),
}

_warned: set[tuple[str, str]] = set()


class Supervisor:
    """One live sandbox. Front ends reach it only through an `Entrance`."""

    def __init__(
        self, boundary: Boundary, options: Options, guest: GuestConnection | None = None
    ) -> None:
        self.options = self.asked = options
        """`asked` is as they were before `packages` became binds or an image."""
        self.guest = guest or GuestConnection(boundary)
        self.network = Network(self.guest, options)
        self.processes = ProcessTable(self.guest, options)
        self.release: Callable[[], None] = lambda: None
        """Frees the tenant's slot before the sandbox has quite gone."""
        self.review: Review | None = None
        self.withheld: tuple[Withheld, ...] = ()
        self.git_settings: dict[str, bytes] = {}
        """For a bound workspace."""
        self.base_snapshot: str | None = None
        """The snapshot that was last taken of it, or that it started from."""
        self.left_out: tuple[str, ...] = ()
        """A line for each part of `options.snapshot` that it could not be given."""
        self.keep: Callable[[Mapping[str, Any], bool], Awaitable[None]] | None = None
        """For a named one: stores each update, given its changes and whether it only adds."""
        self._below = boundary.protections
        self._began = self.guest.loop.time()

    @property
    def protections(self) -> Protections:
        below = self._below
        items = {**below, **_ENFORCED_HERE}
        if "network" in items:
            items["network"] = self.network.protection(items["network"])
        return Protections(
            items,
            backend=below.backend,
            isolation=below.isolation,
            fingerprint=lambda: below.fingerprint,
            pause_keeps_memory=self.guest.boundary.pause_keeps_memory,
        )

    @cached_property
    def files(self) -> "FileCalls":
        from fumehood.supervisor.files import FileCalls

        return FileCalls(self.guest, self.options)

    @cached_property
    def interpreters(self) -> "Interpreters":
        from fumehood.supervisor.interpreters import Interpreters

        return Interpreters(self.guest, self.options, self.processes)

    @cached_property
    def functions(self) -> "FunctionCalls":
        from fumehood.supervisor.functions import FunctionCalls

        return FunctionCalls(self.guest)

    @cached_property
    def ports(self) -> "Ports":
        from fumehood.supervisor.ports import Ports

        return Ports(self.guest, lambda: self.network.options.max_connections)

    @cached_property
    def expiry(self) -> "Expiry":
        from fumehood.supervisor.expiry import Expiry

        return Expiry(self.guest, self.options, self._began)

    @property
    def paused(self) -> bool:
        return self.guest.paused

    @property
    def state(self) -> Literal["running", "paused", "gone"]:
        return "gone" if not self.guest.alive else "paused" if self.paused else "running"

    def entrance(self) -> Entrance:
        """For a caller in this process."""
        return Entrance(lambda: self)

    async def perform(self, op: Operation[Reply]) -> Reply:
        """For a caller that holds nothing between its operations."""
        return await self.entrance().perform(op)

    async def update(self, changes: Mapping[str, Any], adds: bool = False) -> Updated:
        """If one of `changes` is wrong, none is made."""
        from fumehood.options.changes import LIVE

        live = {name: it for name, it in changes.items() if name in LIVE}
        later = [name for name in changes if name not in live]
        if later and not self.keep:
            raise ConfigError(
                f"`{later[0]}` can change only on a named sandbox; use Sandbox.open(name)"
            )

        async def follow() -> None:
            for name in list(later):
                old, new = getattr(self.asked, name), changes[name]
                if new == old or await self.guest.boundary.set_limit(name, old, new):
                    later.remove(name)
            made = {name: it for name, it in changes.items() if name not in later}
            self._follow(made)
            if self.keep:
                await self.keep(changes, adds)

        await self.network.update(live, follow)
        return Updated([name for name in changes if name not in later], later)

    def _follow(self, changes: Mapping[str, Any]) -> None:
        self.options, self.asked = replace(self.options, **changes), replace(self.asked, **changes)
        self.processes.follow(self.options)
        for name in ("files", "interpreters"):
            if part := vars(self).get(name):
                part.options = self.options
        if changes.keys() & {"lifetime", "idle_timeout"}:
            self.expiry.follow(changes)
        if changes.keys() & {"memory", "cpus", "pids"}:
            self.network.options = replace(self.network.options, **changes)
            if self.guest.recording:
                self.guest.recording.policy_changed(self.network.options)

    async def pause(self) -> bool:
        return await self.guest.pause()

    async def resume(self) -> bool:
        if was_paused := await self.guest.resume():
            self.expiry.begin()
        return was_paused

    async def stats(self) -> Stats:
        guest = self.guest
        if not guest.alive:
            raise guest.gone()
        usage = await guest.boundary.usage()
        told: dict[str, int] = {}
        if not guest.paused:
            with guest.unnoticed():
                reply = await guest.call("stats.report", disk=not guest.boundary.disk)
            told = {name: it for name, it in reply.items() if type(it) is int and 0 <= it < 1 << 62}
            if guest.boundary.disk:
                told["disk"] = await guest.boundary.disk.used()
        cpu_time = told["cpu_ns"] / 1e9 if "cpu_ns" in told else None
        return Stats(
            cpu_time=cpu_time if usage.cpu_time is None else usage.cpu_time,
            memory=told.get("memory") if usage.memory is None else usage.memory,
            processes=told.get("processes") if usage.processes is None else usage.processes,
            disk=told.get("disk"),
        )

    @classmethod
    async def start(cls, options: Options, *, ahead: bool = False) -> "Supervisor":
        """One that is made `ahead` is not charged, recorded or aged until `hand_over`."""
        if _is_accounted(options) and not ahead:
            from fumehood.supervisor.admission import admit

            supervisor = await admit(options, lambda: cls._start(options), traced=_is_traced())
        else:
            supervisor = await cls._start(options)
        if options.setup or options.services:
            from fumehood.supervisor.services import bring_up

            try:
                await bring_up(supervisor, options.setup, options.services)
            except BaseException:
                await supervisor.close()
                raise
        supervisor.guest.hibernates = options.hibernate and options.storage is not None
        if not ahead:
            supervisor.begin_to_age()
        return supervisor

    def begin_to_age(self) -> None:
        self._began = self.guest.loop.time()
        if self.options.idle_timeout or self.options.lifetime:
            self.expiry.begin()

    async def hand_over(self, tenant: str | None) -> None:
        if _is_accounted(self.options):
            from fumehood.supervisor.admission import admit

            options = replace(self.options, tenant=tenant or self.options.tenant)
            await admit(options, self, traced=_is_traced())
        self.begin_to_age()

    @classmethod
    async def _start(cls, options: Options, fill: "Fill | None" = None) -> "Supervisor":
        if options.snapshot and not fill:
            from fumehood.supervisor.snapshotting import start_from_snapshot

            return await start_from_snapshot(options, cls._start)
        baseline = None
        if options.reads_workspace:
            from fumehood.supervisor.review import Review
            from fumehood.workspace.baseline import Baseline

            # First, so that a folder is refused before a sandbox is paid for.
            baseline = await asyncio.to_thread(Baseline, options)
        asked, packages = options, None
        if options.packages:
            from fumehood.supervisor.packages.environment import with_environment

            options, packages = await with_environment(cls, options)
        if options.has_mounts:
            from fumehood.supervisor.mounts import create_with_mounts

            supervisor = await create_with_mounts(cls, options)
        else:
            supervisor = cls(await registry.create(options), options)
        supervisor.asked = asked
        if packages:
            supervisor.guest.after_end(packages.release)
        try:
            refuse_or_warn_of_gaps(supervisor.protections, options)
            await supervisor.guest.greet()
            # Its saved memory is used up by now, so a failure below must save it again.
            supervisor.guest.hibernates = options.hibernate and options.storage_exists
            if fill:
                await fill(supervisor)
            if options.packages:
                await supervisor.network.installing.prepare(pip=False)
                if asked.preload:
                    await supervisor.network.installing.preload(asked.preload)
            await supervisor.network.start()
            if options.tokens:
                from fumehood.supervisor.functions import token_functions

                built_in = token_functions(options.tokens, options.identity)
                await supervisor.functions.provide(built_in)
            if options.functions:
                await supervisor.functions.offer(options.functions)
            if supervisor.git_settings:
                from fumehood.ops.files import ConfigureGit

                await supervisor.perform(ConfigureGit(supervisor.git_settings))
            if baseline:
                supervisor.withheld = baseline.withheld
                supervisor.review = Review(supervisor, options, baseline)
                await supervisor.review.copy_in()
            if (disk := supervisor.protections.get("disk")) and disk.waived:
                from fumehood.supervisor import expiry

                expiry.watch(supervisor.guest, options.disk)
        except BaseException:
            await supervisor.close()
            raise
        return supervisor

    async def remains(self) -> "Supervisor | None":
        """After a sudden end, a sandbox that has its files while they are being saved."""
        guest = await self.guest.remains if self.guest.remains else None
        return Supervisor(guest.boundary, self.options, guest) if guest else None

    def let_go(self) -> bool:
        """Leave the rest of closing to the loop, unless the caller could tell. Then do nothing."""
        unseen = self.guest.boundary.ends_unseen and not _is_accounted(self.options)
        if unseen:
            self.guest.begin_to_close(hurry=True)
        return unseen

    async def close(self, *, hurry: bool = False) -> None:
        self.review = None  # Which frees the disk that its baseline takes.
        await self.guest.close(hurry=hurry)
        await self.guest.saved()
        if self.guest.recording:
            await self.guest.recording.settle()


def _is_accounted(options: Options) -> bool:
    return bool(options.audit or options.hooks or options.rate_limiter) or _is_traced()


def _is_traced() -> bool:
    """Whether the application has set OpenTelemetry up, which it cannot have without loading it."""
    provider = getattr(sys.modules.get("opentelemetry.trace"), "get_tracer_provider", None)
    return provider is not None and not type(provider()).__name__.startswith(("Proxy", "NoOp"))


def refuse_or_warn_of_gaps(protections: Protections, options: Options) -> None:
    gaps = {name: item for name, item in protections.items() if not item.enforced}
    for name, gap in gaps.items():
        if name in options.asked and not gap.waived and not _is_loosened(name, options):
            raise BackendUnavailable(_describe({name: gap}, protections.backend))
    news = {name: gap for name, gap in gaps.items() if (protections.backend, name) not in _warned}
    if news:
        # First, so that a filter which makes this an error refuses every sandbox.
        text = _describe(news, protections.backend)
        warnings.warn_explicit(text, ProtectionWarning, "fumehood", 0, __name__)  # One line.
        _warned.update((protections.backend, name) for name in news)


def _is_loosened(name: str, options: Options) -> bool:
    """Whoever may run under the default limit, with its gap, may run under a looser one."""
    return name in ("memory", "cpus", "pids") and getattr(options, name) >= getattr(Options, name)


def _describe(gaps: dict[str, Protection], backend: str) -> str:
    names = " and ".join(f"`{name}`" for name in gaps)
    causes = "; ".join(gap.by for gap in gaps.values())
    remedies = "; ".join(dict.fromkeys(gap.remedy for gap in gaps.values() if gap.remedy))
    return f"the {backend} back end cannot enforce {names} here ({causes}); {remedies}".rstrip("; ")
