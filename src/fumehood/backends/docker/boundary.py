"""A running container, with the engine's attach connection as the stream to its guest."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import sys
import time
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any

from fumehood.backends import image_settings, launch
from fumehood.backends.base import WORKSPACE, Boundary, Capture, Ending, Usage
from fumehood.backends.docker import fallback, mounts, roots, sight
from fumehood.backends.docker.attach import AttachStream
from fumehood.backends.docker.container import (
    Container,
    end_container,
    owner_labels,
    prepare_to_kill,
    remove,
)
from fumehood.backends.docker.endpoint import Endpoint
from fumehood.backends.docker.engine import Engine, EngineRefused, EngineReport
from fumehood.backends.docker.images import User, archive_of, ensure_image
from fumehood.backends.docker.plan import Plan
from fumehood.backends.docker.promises import protections_of
from fumehood.backends.docker.storage import Storage
from fumehood.backends.isolation import kernel_of
from fumehood.backends.text import one_line
from fumehood.backends.watchdog import Watchdog
from fumehood.errors import BackendUnavailable, ConfigError
from fumehood.options import Options
from fumehood.tasks import uninterrupted

_EXPLANATION_SECONDS = 5
_SENDING_SECONDS = 0.002
_KERNEL_SECONDS = 60
_KILLED = "137"
_SIGHT_SECONDS = 120
_WATCH_AFTER_SECONDS = 0.5  # Most runs are over by then, and so pay nothing for the watch.
_LAST_WORDS_SECONDS = 0.5
_MOUNT_REMEDY = (
    "check that it can see each mount's source, and that the image has nothing of another kind "
    "at the target"
)

_kernels: dict[tuple[Endpoint, str], tuple[float, sight.Sight]] = {}
# An event loop holds its tasks only weakly.
_removals: set[asyncio.Task[None]] = set()


class NoPython(BackendUnavailable):
    """The Python that the container was to start with is missing, or cannot run the guest."""


class ContainerBoundary(Boundary):
    """Owns the container and the connection to the engine."""

    stream: AttachStream

    def __init__(self, engine: Engine) -> None:
        self.storage: Storage | None = None
        self.seen: sight.Sight | None = None
        self._watchdog: Watchdog | None = None
        self._engine = engine
        self._container = Container(engine)
        self._attached: AttachStream | None = None
        self._removal: asyncio.Task[None] | None = None
        self._watching: asyncio.Task[None] | None = None
        self._ending: Ending | None = None
        self._writes_to_host = False
        self._memory_kills: set[int] = set()
        self._volume: str | None = None

    async def start(self, plan: Plan) -> None:
        """The caller must `destroy` this if it fails."""
        # There a memory kill takes the guest too, and the work in /workspace must outlast it.
        if plan.gvisor and WORKSPACE in plan.volumes and not (self.storage or plan.podman):
            self._volume = plan.lasting_volume or f"{self._container.name}-workspace"
            plan = replace(plan, lasting_volume=self._volume)
        engine, self._plan = self._engine, plan
        self.workdir = image_settings.workdir(plan.image.workdir, plan.home, plan.options)
        self.variables = image_settings.variables(plan.options)
        self._writes_to_host = any(bind.writable for bind in plan.options.binds)
        try:
            warnings = await self._create(plan)
            container = self._container
            created = await engine.call("GET", f"{container.path}/json")
            limits = plan.check(created, warnings)
            self._id = created["Id"]
            self._since = str(int(datetime.fromisoformat(created["Created"]).timestamp()) - 1)
            if not plan.podman:
                await self._hand_over_volumes(created)
            self.stream = self._attached = await engine.attach(self._id)
            # A runtime that is interrupted half way can leave its processes and mounts behind.
            await uninterrupted(engine.call("POST", f"{container.path}/start"))
            if plan.podman:  # It sets the owners itself as it starts. The guest is still waiting.
                for folder in plan.volumes:
                    await self._give(container, "/", folder, path=folder)
            if plan.keeps_root:  # Its history has earlier runs in it.
                self._since = f"{datetime.fromisoformat(await self._started()).timestamp():.6f}"
            if plan.stored and sys.platform == "linux" and os.geteuid() == 0:
                from fumehood.backends.docker.disk import start_guard

                self.disk = start_guard(plan, await engine.call("GET", f"{container.path}/json"))
        except EngineRefused as error:
            raise _explain_refusal(error, plan) from error
        mounts.check_unchanged(plan.options.binds)
        if seen := await self._hear(plan):
            self.seen, limits = seen, plan.confirm(limits, seen)
            if plan.podman and plan.may_run_earlier_code:  # Podman's own word is not enough.
                limits = plan.confirm(
                    limits, await sight_of_twin(engine, plan.options, plan.engine)
                )
        self.protections = protections_of(plan, limits, guarded=bool(self.disk))
        # Without waiting, as it may never be read. If the guest has ended, the first read shows it.
        self.stream.queue(launch.payload(plan.guest_setup(limits)))
        self._watching = asyncio.ensure_future(self._end_stream_at_death())

    async def _create(self, plan: Plan) -> list[str]:
        storage = self.storage
        if storage is None:
            return await self._container.create(plan.settings(owner_labels()))
        if not plan.keeps_root:
            self._container = storage.claim
            return await storage.take(plan.settings(owner_labels()))
        await self._check_root_is_seen()
        await storage.take_beside_root(plan.image.id)
        settings = plan.settings({})
        self._container, warnings = await roots.kept(self._engine, storage, plan.image, settings)
        return warnings

    async def _check_root_is_seen(self) -> None:
        if self._plan.gvisor:
            await roots.check_runtime(self._engine, self._plan.runtime)

    async def _started(self) -> str:
        found = await self._engine.call("GET", f"{self._container.path}/json")
        return str(found["State"]["StartedAt"])

    def limit_hits(self) -> Mapping[str, int] | None:
        """Inside gVisor, a process that the host kills for its memory only seems to fail."""
        return None if self._plan.on_host_kernel else {"memory": len(self._memory_kills)}

    async def pause(self) -> None:
        if not self._plan.engine.limits:
            raise ConfigError(
                "the docker back end cannot pause a sandbox on an engine with no cgroups; "
                "see `fumehood doctor`"
            )
        if self._watchdog is None:
            started = await self._started()
            if self._removal is None:
                address = self._engine.endpoint.to_json()
                self._watchdog = Watchdog(end_container, address, self._id, started)
        await self._set_paused(True)

    async def resume(self) -> None:
        await self._set_paused(False)

    async def _set_paused(self, paused: bool) -> None:
        path = self._container.path
        try:
            async with self.disk.held() if self.disk else contextlib.nullcontext():
                await self._engine.call("POST", f"{path}/{'pause' if paused else 'unpause'}")
        except EngineRefused:
            found = await self._engine.find(f"{path}/json")
            if not found or found["State"]["Status"] != ("paused" if paused else "running"):
                raise

    async def usage(self) -> Usage:
        if not self._plan.engine.limits:
            return Usage()  # It would give the figures of a cgroup that others share.
        query = {"stream": "0", "one-shot": "1"}
        stats: Any = await self._engine.find(f"{self._container.path}/stats", **query) or {}
        cpu = ((stats.get("cpu_stats") or {}).get("cpu_usage") or {}).get("total_usage")
        memory = stats.get("memory_stats") or {}
        details = memory.get("stats") or {}
        reclaimable = details.get("total_inactive_file", details.get("inactive_file", 0))
        # Under another kernel, the cgroup counts that kernel's own threads.
        tasks = (stats.get("pids_stats") or {}).get("current") if self._plan.on_host_kernel else 0
        return Usage(
            cpu_time=cpu / 1e9 if cpu else None,
            memory=max(0, memory["usage"] - reclaimable) if memory.get("usage") else None,
            processes=tasks - 1 if tasks else None,
        )

    async def capture(self, name: str) -> Capture | None:
        plan = self._plan
        if plan.options.readonly_root and not plan.options.capture:
            # One that is given by its id cannot move, and would be removed with our tag.
            if plan.options.image and not plan.image.id.removeprefix("sha256:").startswith(
                plan.options.image.removeprefix("sha256:")
            ):
                await roots.pin(self._engine, plan.image, name)
            return None
        image = roots.capture_image(name)
        if plan.options.readonly_root:
            await roots.tag(self._engine, plan.image.id, image)
            return Capture()
        await self._check_root_is_seen()
        # The engine would finish after a hang-up, and so after the caller had cleaned up.
        saving = roots.save(self._engine, self._container.path, plan.image, image)
        return Capture(size=await uninterrupted(saving))

    async def _end_stream_at_death(self) -> None:
        """Docker keeps the connection open for ever if a container dies with input unread."""
        await asyncio.sleep(_WATCH_AFTER_SECONDS if self._plan.on_host_kernel else 0)
        events: dict[str, str | None] = {}
        with contextlib.suppress(BackendUnavailable, TimeoutError):
            await self._read_history(events)
        if "die" in events:
            await asyncio.sleep(_LAST_WORDS_SECONDS)
            self.stream.abort()

    async def reopen(self) -> Boundary | None:
        if not (self._volume and await self._engine.find(f"volumes/{self._volume}")):
            return None
        await self._container.remove()
        options = replace(self._plan.options, preload=())
        successor = ContainerBoundary(await Engine.connect(options.engine))
        try:
            await successor.start(replace(self._plan, options=options))
        except BaseException:
            await successor.destroy()
            raise
        self._volume = None
        return successor

    async def why_ended(self) -> Ending:
        if self._ending is None:
            events: dict[str, str | None] = {}
            if self._removal is None:
                with contextlib.suppress(BackendUnavailable, TimeoutError, RuntimeError):
                    async with asyncio.timeout(_EXPLANATION_SECONDS):
                        await self._read_history(events)
            self._ending = _ending(events, self.stream.stderr_tail)
        return self._ending

    async def destroy(self) -> None:
        removal = self._begin_removal()
        if not removal.done():
            await uninterrupted(asyncio.wait([removal]))

    async def release(self) -> None:
        if self._writes_to_host or self.storage or self._volume:
            await self.destroy()
            return
        # The engine takes a quarter of a cold run to remove a container, and needs no help with it.
        await asyncio.wait([self._begin_removal()], timeout=_SENDING_SECONDS)

    def _begin_removal(self) -> asyncio.Task[None]:
        if self._removal is None:
            self._removal = asyncio.ensure_future(self._remove())
            _removals.add(self._removal)
            self._removal.add_done_callback(_removals.discard)
        return self._removal

    async def _remove(self) -> None:
        try:
            if self.disk:
                self.disk.close()
            if self._watching:
                self._watching.cancel()
                await asyncio.wait([self._watching])
            if self._attached:
                self._attached.close()
            try:
                if self._watchdog:  # It has been paused, and may still be.
                    with contextlib.suppress(BackendUnavailable):
                        await prepare_to_kill(self._engine, self._container.path)
                await self._container.remove()
                if self.storage and self._attached and self._plan.keeps_root:
                    plan = self._plan
                    # If this fails, the stopped container still has it all.
                    with contextlib.suppress(BackendUnavailable, ConfigError):
                        await roots.put_away(
                            self._engine, self.storage, plan.image, plan.settings({})
                        )
                if self._volume:
                    with contextlib.suppress(BackendUnavailable):  # A later sweep removes it.
                        await remove(self._engine, f"volumes/{self._volume}")
            finally:
                if self.storage:
                    await self.storage.claim.remove()
        finally:
            if self.storage:
                self.storage.let_go()
            if self._watchdog:
                self._watchdog.dismiss()
            await self._engine.close()

    async def _hear(self, plan: Plan) -> sight.Sight | None:
        """None if the container has ended, and another Python would do no better."""
        said = b""
        try:
            async with asyncio.timeout(_SIGHT_SECONDS):
                while data := await self.stream.read():
                    said += data
                    if seen := sight.Sight.parse(said):
                        return seen
                    if not said.startswith(sight.MARK) or len(said) > sight.LONGEST:
                        break
        except TimeoutError:
            raise NoPython("the image's python3 did not start in time; try again") from None
        if not data:
            ending = await self.why_ended()
            if ending.limit or not plan.tests_python:
                return None  # The caller's first read says why.
            if f"status {fallback.UNFIT_STATUS}" in ending.reason and not plan.has_used_root:
                fallback.remember_need(plan.image)
        raise NoPython("the image's python3 cannot run the guest; choose another image")

    async def _hand_over_volumes(self, created: dict[str, Any]) -> None:
        """A new volume is root's. Unpacking an entry for it, from the folder above, changes that.

        The sandbox's own root may be read-only, so this takes a container that never starts.
        """
        plan, helper = self._plan, Container(self._engine)
        names = {it["Destination"]: it.get("Name") for it in created.get("Mounts") or ()}
        volume = {"Type": "volume", "VolumeOptions": {"NoCopy": True}}
        folders = {f".fumehood-{n}": folder for n, folder in enumerate(plan.volumes)}
        volumes = [
            {**volume, "Source": names[it], "Target": f"/{at}"} for at, it in folders.items()
        ]
        settings = {"Image": plan.image.id, "Cmd": ["none"], "Labels": owner_labels()}
        try:
            if volumes:
                await helper.create({**settings, "HostConfig": {"Mounts": volumes}})
            for entry, folder in folders.items():
                await self._give(helper, entry, folder, path="/")
        finally:
            await helper.remove()

    async def _give(self, container: Container, entry: str, folder: str, *, path: str) -> None:
        user, mode = self._plan.user, self._plan.mode_of(folder)
        archive = archive_of(entry, mode=mode, uid=user.uid, gid=user.gid)
        await self._engine.call("PUT", f"{container.path}/archive", archive, path=path)

    async def _read_history(self, events: dict[str, str | None]) -> None:
        """The container removes itself, but the engine still remembers its recent events."""
        history = self._engine.follow(
            "GET",
            "events",
            since=self._since,
            filters={"type": ["container"], "container": [self._id]},
        )
        async with contextlib.aclosing(history):
            async for event in history:
                action = event.get("Action", "")
                events[action] = event.get("Actor", {}).get("Attributes", {}).get("exitCode")
                if action == "oom":  # By its time, as the history may be read twice.
                    self._memory_kills.add(event.get("timeNano", 0))
                if action == "die":
                    return


async def sight_of_twin(engine: Engine, options: Options, report: EngineReport) -> sight.Sight:
    """That of a container with the same runtime and limits, in which nothing is the user's."""
    same = ("runtime", "memory", "cpus", "pids")
    plain = Options(**{name: getattr(options, name) for name in same}, disk=options.memory // 2)
    image = await ensure_image(engine, None, as_found=options.as_found)
    twin = ContainerBoundary(await Engine.connect(engine.endpoint.to_json()))
    try:
        await twin.start(Plan(plain, report, image, User()))
        if twin.seen is None:
            ending = await twin.why_ended()
            raise BackendUnavailable(f"the sandbox did not start: {ending.reason}; {ending.remedy}")
        return twin.seen
    finally:
        await twin.destroy()


async def identify(engine: Engine, options: Options, runtime: str) -> EngineReport:
    """The engine's report, with `runtime` told by the kernel that it gives, where that is needed.

    An engine names no program for a runtime that is registered by type, and a wrapper hides it.
    """
    report, key = engine.report, (engine.endpoint, runtime)
    is_told = runtime in (*report.gvisor_runtimes, *report.runc_runtimes)
    if is_told or runtime not in report.runtimes or kernel_of(runtime) == "vm":
        return report
    asked, seen = _kernels.get(key, (0.0, None))
    if seen is None or time.monotonic() - asked > _KERNEL_SECONDS:
        seen = await sight_of_twin(
            engine, Options(runtime=runtime, as_found=options.as_found), report
        )
        _kernels[key] = (time.monotonic(), seen)
    if seen.is_gvisor:
        return replace(report, gvisor_runtimes=(*report.gvisor_runtimes, runtime))
    if seen.release == report.kernel:
        return replace(report, runc_runtimes=(*report.runc_runtimes, runtime))
    return report


def _ending(events: dict[str, str | None], stderr: bytes) -> Ending:
    status = events.get("die")
    if "kill" in events:
        return Ending("the container was stopped from outside")
    if status == _KILLED or ("oom" in events and status not in (None, "0")):
        # Nothing inside can kill the first process. Podman sends no "oom", and Docker can miss it.
        cause = "ran out of memory" if "oom" in events else "was killed, most likely for its memory"
        return Ending(f"the container {cause}", limit="memory")
    reason = "the connection to the container broke"
    if status is not None:
        reason = f"the container exited with status {one_line(status)}"
    if lines := stderr.decode(errors="replace").strip().splitlines():
        reason += f" ({one_line(lines[-1], 200)})"
    return Ending(reason)


def _explain_refusal(error: EngineRefused, plan: Plan) -> ConfigError | BackendUnavailable:
    detail = error.detail.lower()
    if plan.options.binds and re.search(r"bind source|mounting|mounts denied", detail):
        return ConfigError(f"the engine could not make a mount: {error.detail}; {_MOUNT_REMEDY}")
    if re.search(r"python3[\\\"`:].*(not found|no such file)", detail):
        if not plan.has_used_root:  # Or one sandbox's doing would be held against the image.
            fallback.remember_need(plan.image)
        return NoPython(f"the image {plan.image.name} could not start Python: {error.detail}")
    if re.search(r"unknown (or invalid )?runtime|runtime .*not installed", detail):
        return unknown_runtime(plan.runtime, plan.engine.runtimes)
    # gVisor does not say that it was a mount which failed.
    remedy = _MOUNT_REMEDY if plan.options.binds else "see `fumehood doctor`"
    return BackendUnavailable(f"the engine could not start the container: {error.detail}; {remedy}")


def unknown_runtime(name: str, known: tuple[str, ...]) -> BackendUnavailable:
    return BackendUnavailable(
        f"the container engine has no runtime {name!r}; "
        f"install it and register it with the engine, or choose from {', '.join(known)}"
    )
