"""The native back end, as the layers above see it."""

import asyncio
import marshal
import os
import socket
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from contextlib import nullcontext
from functools import cached_property, lru_cache, partial
from typing import Any, ClassVar

from fumehood import home
from fumehood.backends import seccomp
from fumehood.backends.base import (
    LIMITS,
    SANDBOX_UID,
    Backend,
    Boundary,
    Ending,
    Usage,
)
from fumehood.backends.native import garbage, messages, monitor_client, remedies
from fumehood.backends.native.confine import MOUNT_FAILED, scratch_folders
from fumehood.backends.native.monitor_client import Monitor, Ticket
from fumehood.backends.native.recipe import Key, Root, keepers_id
from fumehood.backends.native.running import Cgroups
from fumehood.backends.native.stream import SocketStream
from fumehood.errors import BackendUnavailable, ConfigError
from fumehood.options import Options
from fumehood.protections import Protection, Protections
from fumehood.shared.linux import read_counter

_REMOVAL_SECONDS = 60
_STOCK_DELAY = 0.008
_BUSY_SECONDS = 0.025
_MAX_BINDS_BYTES = 100 << 10  # A request is one message, of 128k at most.


class NativeBoundary(Boundary):
    def __init__(self, ticket: Ticket, options: Options) -> None:
        self.stream = self._stream = SocketStream(ticket.stream)
        self.protections = _protections(ticket.monitor, options.stored, options.syscalls)
        self._ticket = ticket
        if ticket.guard:
            from fumehood.backends.disk.watch import Watch

            self.disk = Watch(ticket.guard)
        self.let_go_of_image: Callable[[], None] = lambda: None
        self._writes_to_host = options.stored or any(bind.writable for bind in options.binds)
        self.ends_unseen = not (options.stored or options.binds or options.image)
        self._counters = {
            limit: (f"{folder}/{ticket.name}", file, key)
            for hierarchy in ticket.monitor.report["counters"]
            for limit, (folder, file, key) in hierarchy.items()
        }

    def limit_hits(self) -> Mapping[str, int]:
        return {
            limit: read_counter(f"{folder}/code/{file}", key)
            for limit, (folder, file, key) in self._counters.items()
        }

    @cached_property
    def _cgroups(self) -> Cgroups:
        return Cgroups(self._ticket.monitor.report, self._ticket.name)

    async def usage(self) -> Usage:
        return self._cgroups.usage()

    async def pause(self) -> None:
        async with self.disk.held() if self.disk else nullcontext():
            await self._cgroups.freeze()

    async def resume(self) -> None:
        async with self.disk.held() if self.disk else nullcontext():
            self._cgroups.thaw()

    def hides_command(self, name: str) -> bool:
        import shutil

        found = shutil.which(name)
        if self._ticket.monitor.key.root or found is None or not os.path.isabs(found):
            return False
        real = f"{os.path.realpath(found)}/"
        return not any(
            real.startswith(f"{path}/") for path in self._ticket.monitor.report["visible"]
        )

    async def why_ended(self) -> Ending:
        if "memory" in self._counters:
            folder, file, key = self._counters["memory"]
            own = f"{folder}/guest" if os.path.isdir(f"{folder}/guest") else folder
            if read_counter(f"{own}/{file}", key):
                return Ending("it ran out of memory", "memory")
        try:
            async with asyncio.timeout(0.2):
                await self._leash_readable()
            if failure := messages.receive(self._ticket.leash)[0]:
                # A mount that fails is no sign of a host that needs setting up.
                is_mount = failure.startswith(MOUNT_FAILED)
                return Ending(failure if is_mount else remedies.cannot_start(failure))
        except (OSError, ValueError):
            pass
        return Ending("its first process was killed")

    async def destroy(self) -> None:
        leash = self._ticket.leash
        if leash.fileno() < 0:
            return
        try:
            monitor_client.hang_up(leash, socket.SHUT_WR)
            if monitor_client.hung_up(leash):  # Else the monitor thaws it, once it has killed it.
                self._cgroups.thaw()
            async with asyncio.timeout(_REMOVAL_SECONDS):
                while await asyncio.get_running_loop().sock_recv(leash, 4096):
                    pass
        except OSError:
            pass  # The monitor has gone, and took its sandboxes along; or it is still at work.
        finally:
            self._close()

    async def release(self) -> None:
        if self._writes_to_host or "_cgroups" in vars(self):  # It may be frozen.
            await self.destroy()
        else:
            self._close()

    def _close(self) -> None:
        self._stream.stop_watching()
        if self.disk:
            self.disk.close()
        self._ticket.close()
        self.let_go_of_image()

    async def _leash_readable(self) -> None:
        loop = asyncio.get_running_loop()
        readable = asyncio.Event()
        loop.add_reader(self._ticket.leash, readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(self._ticket.leash)


class NativeBackend(Backend):
    name = "native"
    keeps_storage = True
    honours = LIMITS | {
        "image",
        "preload",
        "agent_user",
        "syscalls",
        "image_sha256",
        "allowed_images",
        "mounts",
    }
    remedies: ClassVar = dict.fromkeys(
        ("runtime", "user", "capabilities", "readonly_root"), "use backend='docker'"
    )

    async def create(self, options: Options) -> Boundary:
        if options.agent_user:
            from fumehood.backends import agent

            agent.check(options)
            keepers_id()
        key = Key(options.preload, options.threads, options.owner, options.agent_user)
        if options.account:
            key = key._replace(account=options.account)
        if options.image:
            return await self._create_in_image(options, key._replace(preload=()))
        if options.python and not os.path.exists(options.python.executable):
            raise BackendUnavailable(
                f"this sandbox's Python, {options.python.executable!r}, is gone; open it again"
                " from another"
            )
        return await self._create_on_storage(options, key._replace(python=options.python))

    async def remove_storage(self, options: Options) -> None:
        from fumehood.backends.native import storage

        if options.storage is None:
            return
        await storage.remove(storage.folder_of(options.storage))
        if options.image:
            from fumehood import images

            images.unpin(options.storage)

    async def _create_in_image(self, options: Options, key: Key) -> NativeBoundary:
        from fumehood.backends import image_settings
        from fumehood.backends.engine_images import ensure_image
        from fumehood.backends.native import image

        def probe(root: Root) -> Awaitable[Boundary]:
            return self._create(Options(spares=0, pids=16), key._replace(agent=None, root=root))

        held = await ensure_image(options)
        try:
            exposed = image.open_search_path(held, options, key.home)
            if exposed and key.agent:
                raise image_settings.unfit_for_agent(held.name, exposed)
            root = await image.with_python(held, probe)
            boundary = await self._create_on_storage(options, key._replace(root=root))
        except BaseException:
            held.release()
            raise
        boundary.let_go_of_image = held.release
        boundary.workdir = image_settings.workdir(held.workdir, key.home)
        if exposed and options.storage:
            boundary.protections = _protections(
                boundary._ticket.monitor, options.stored, options.syscalls, exposed
            )
        return boundary

    async def _create_on_storage(self, options: Options, key: Key) -> NativeBoundary:
        if options.storage is None:
            return await self._create(options, key)
        from fumehood.backends.native import storage

        folder = storage.folder_of(options.storage)
        if options.storage_exists:
            storage.check_is_there(folder)
        lock = await storage.claim(folder)
        try:
            return await self._create(options, key, {"kept": str(folder / "files")}, lock)
        finally:
            os.close(lock)

    async def _create(
        self,
        options: Options,
        key: Key,
        more: dict[str, Any] | None = None,
        lock: int | None = None,
    ) -> NativeBoundary:
        program = _seccomp_program(options.syscalls, options.stored)
        # The source of a bind may be replaced while a spare waits.
        spares = 0 if options.binds or options.storage else options.spares
        failure = ""
        for _ in range(2):  # A monitor can die, or be retired, between our look and our request.
            monitor = monitor_client.ready_monitor(key) or await _start_monitor(key)
            try:
                request = _request(options, program, monitor) | (more or {})
                ticket = monitor_client.take(monitor, request, lock)
            except OSError as error:
                failure = messages.describe(error)
            else:
                # Making a spare slows the run beside it. Unless calls come fast, let that go first.
                calm = time.monotonic() - ticket.ordered > _BUSY_SECONDS
                asyncio.get_running_loop().call_later(
                    _STOCK_DELAY if calm else 0,
                    monitor_client.stock,
                    monitor,
                    request,
                    spares,
                    calm,
                )
                return NativeBoundary(ticket, options)
        raise BackendUnavailable(remedies.cannot_start(failure))

    async def collect_garbage(self) -> list[str]:
        return await asyncio.to_thread(garbage.collect)


async def _start_monitor(key: Key) -> Monitor:
    """Not in the loop's executor, which refuses work once the main thread has ended."""
    started: Future[Monitor] = Future()

    def start() -> None:
        if started.set_running_or_notify_cancel():
            try:
                started.set_result(monitor_client.start_monitor(key))
            except OSError as error:
                started.set_exception(
                    BackendUnavailable(remedies.cannot_start(messages.describe(error)))
                )
            except Exception as error:
                started.set_exception(error)

    threading.Thread(target=start, name="fumehood-start", daemon=True).start()
    return await asyncio.wrap_future(started)


@lru_cache(maxsize=16)
def _seccomp_program(extra: tuple[str, ...], stored: bool) -> bytes:
    return seccomp.program(os.uname().machine, extra, guarded_disk=stored)


def _request(options: Options, program: bytes, monitor: Monitor) -> dict[str, Any]:
    guest: dict[str, Any] = {}
    if "pids" not in monitor.report["cgroups"]:
        guest["max_tasks"] = options.pids
    if "memory" not in monitor.report["cgroups"]:
        guest["watch_memory"] = options.memory
    key = monitor.key
    if key.root:
        guest |= {"home": key.home, "preload": list(options.preload)}
        guest["probe"] = not (key.root.bundle or key.root.lent)
    if key.agent:
        from fumehood.backends import agent

        guest |= agent.guest_setup(key.agent, SANDBOX_UID, SANDBOX_UID)
    storage = None
    if options.stored:
        storage = home.state_folder() / garbage.SCRATCH_FOLDER
        storage.mkdir(exist_ok=True)
        bound = {bind.target for bind in options.binds}
        stored = [scratch_folders(key.home)[name] for name in ("workspace", "home", "tmp")]
        guest["stored"] = (options.disk, [path for path in stored if path not in bound])
    request: dict[str, Any] = {
        "limits": {"memory": options.memory, "pids": options.pids, "cpus": options.cpus},
        "storage": storage and str(storage),
        "disk": options.disk,
        "sandbox": {
            "uid": SANDBOX_UID,
            "seccomp": program,
            "scratch_bytes": options.memory // 4 if options.stored else options.disk,
            "executable": options.executable_disk,
            "guest": guest,
        },
    }
    if options.binds:
        from fumehood.backends import binds

        guest["binds"] = binds.guest_setup(options.binds, os.uname().machine)
        request["sandbox"]["binds"] = [vars(bind) for bind in options.binds]
        if len(marshal.dumps((guest, request["sandbox"]["binds"]))) > _MAX_BINDS_BYTES:
            raise ConfigError(
                "the paths of the mounts and withheld files are over 100k together; "
                "mount or withhold whole folders"
            )
    return request


@lru_cache(maxsize=16)
def _protections(
    monitor: Monitor, stored: bool, syscalls: tuple[str, ...], exposed: str | None = None
) -> Protections:
    """`exposed` is a place where what earlier code stored may run in this start's guest."""
    report = monitor.report

    def by_cgroup(controller: str, otherwise: str) -> Protection:
        if version := report["cgroups"].get(controller):
            return Protection(True, f"cgroup v{version}")
        return Protection(False, f"no {controller} cgroup: {otherwise}", remedies.NO_CGROUP)

    pids = by_cgroup("pids", "RLIMIT_NPROC counts all of this user's processes before Linux 5.14")
    if not pids.enforced and _kernel_version() >= (5, 14):
        pids = Protection(True, "RLIMIT_NPROC in the sandbox's own user namespace")
    files = "mount namespace with a read-only root" + (", Landlock" if report["landlock"] else "")
    user = "the owner's uid" if report["host_id"] is None else "a dedicated uid"
    extra = f", plus {', '.join(syscalls)}" if syscalls else ""
    items = {
        "files": Protection(True, files),
        "network": Protection(True, "network namespace with only loopback"),
        "processes": Protection(True, "PID, IPC, UTS and cgroup namespaces"),
        "privileges": Protection(
            True, f"user namespace on {user}, no capabilities, no-new-privileges"
        ),
        "syscalls": Protection(True, f"seccomp allowlist v{seccomp.VERSION}{extra}"),
        "memory": by_cgroup("memory", "use is only polled"),
        "cpus": by_cgroup("cpu", "the code can use every core"),
        "pids": pids,
        "disk": Protection(True, "one tmpfs, capped in bytes and inodes"),
    }
    if stored:
        from fumehood.backends.disk import watch

        items["disk"] = watch.protection(syscalls)
        if exposed and report["host_id"] is None:
            by = "earlier code may have changed the guest, into which only root can look"
            items["disk"] = Protection(False, by, f"use an image without {exposed}")
    if monitor.key.agent:
        from fumehood.backends import agent

        items["privileges"] = agent.protection(monitor.key.agent, SANDBOX_UID)
    # With no image, what the code runs on is this Python and this system.
    version = monitor.key.python.version if monitor.key.python else sys.version
    image = monitor.key.root.id if monitor.key.root else f"host:{version}:{os.uname().machine}"
    fingerprint = partial(seccomp.fingerprint, syscalls, image)
    return Protections(items, backend="native", isolation="process", fingerprint=fingerprint)


def _kernel_version() -> tuple[int, ...]:
    return tuple(int(part) for part in os.uname().release.split("-")[0].split(".")[:2])
