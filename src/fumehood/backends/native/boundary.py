"""One running native sandbox, as the layers above see it."""

import asyncio
import errno
import os
import socket
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any, TypeVar

from fumehood.backends import seccomp
from fumehood.backends.base import (
    SANDBOX_UID,
    Boundary,
    Capture,
    Ending,
    Usage,
)
from fumehood.backends.disk.suspect import Freezer
from fumehood.backends.native import garbage, messages, monitor_client, remedies
from fumehood.backends.native.confine import MOUNT_FAILED
from fumehood.backends.native.monitor_client import Monitor, Ticket
from fumehood.errors import BackendUnavailable, ConfigError
from fumehood.options import Options
from fumehood.protections import Protection, Protections
from fumehood.shared.linux import read_counter, read_file
from fumehood.tasks import in_thread
from fumehood.wire.frames import MAX_PAYLOAD

if TYPE_CHECKING:
    from fumehood.backends.native.stack import Stack
    from fumehood.images.cache import Image

_T = TypeVar("_T")

_REMOVAL_SECONDS = 60
_FREEZE_SECONDS = 20


class SocketStream:
    """It stays in the loop's selector between reads, which `sock_recv` leaves and joins anew."""

    def __init__(self, end: socket.socket) -> None:
        self._end = end
        self._loop = asyncio.get_running_loop()
        self._readable = asyncio.Event()
        self._watching = False
        self._ahead = b""

    def unread(self, data: bytes) -> None:
        self._ahead = data

    async def read(self) -> bytes:
        if data := self._ahead:
            self._ahead = b""
            return data
        while True:
            self._readable.clear()
            try:
                return self._end.recv(MAX_PAYLOAD)
            except BlockingIOError:
                pass
            except OSError:
                return b""
            if not self._watching:
                self._watching = True
                self._loop.add_reader(self._end.fileno(), self._wake)
            await self._readable.wait()

    async def write(self, data: bytes) -> None:
        await self._loop.sock_sendall(self._end, data)

    def stop_watching(self) -> None:
        """Call this before the socket is closed."""
        if self._watching:
            self._watching = False
            self._loop.remove_reader(self._end.fileno())

    def _wake(self) -> None:
        if self._readable.is_set():  # Nobody is reading, so the loop would spin.
            self.stop_watching()
        self._readable.set()


class Cgroups:
    """One live sandbox's cgroups, through which it is frozen and measured."""

    def __init__(self, report: dict[str, Any], name: str) -> None:
        self._folders = {key: f"{folder}/{name}" for key, folder in report["folders"].items()}
        self._versions: dict[str, int] = report["cgroups"]
        self._wanted_frozen = False

    async def freeze(self) -> None:
        if "freezer" not in self._folders:
            # Stop signals would not do: code can set a timer that sends it SIGCONT.
            raise ConfigError(
                f"the native back end cannot pause a sandbox without a cgroup; {remedies.NO_CGROUP}"
            )
        began = time.monotonic()
        self._wanted_frozen = True
        try:
            # Asked each time, since version 1 misses a process that is just going to sleep.
            while self._wanted_frozen and self._set(frozen=True) and not self._freezer.is_frozen():
                waited = time.monotonic() - began
                if waited > _FREEZE_SECONDS:
                    raise BackendUnavailable(
                        f"the sandbox did not freeze in {_FREEZE_SECONDS} s, and runs on; try again"
                    )
                await asyncio.sleep(0 if waited < 0.001 else min(waited / 4, 0.05))
        except BaseException:
            self.thaw()
            raise

    def thaw(self) -> None:
        if self._wanted_frozen:
            self._wanted_frozen = False
            self._set(frozen=False)

    def set_limit(self, name: str, old: Any, new: Any) -> bool:
        from fumehood.backends.native import cgroups

        controller = {"memory": "memory", "cpus": "cpu", "pids": "pids"}.get(name, "")
        if controller not in self._folders:
            return False
        return cgroups.change(self._folders[controller], self._versions[controller], name, old, new)

    def usage(self) -> Usage:
        seconds: float | None
        if self._versions.get("cpuacct") == 2:
            seconds = read_counter(f"{self._folders['cpuacct']}/cpu.stat", b"usage_usec") / 1e6
        else:
            nanoseconds = self._number("cpuacct", "cpuacct.usage")
            seconds = None if nanoseconds is None else nanoseconds / 1e9
        is_v2 = self._versions.get("memory") == 2
        memory = self._number("memory", "memory.current" if is_v2 else "memory.usage_in_bytes")
        if memory is not None:  # As `docker stats` does, leave out the cache that can be dropped.
            idle = b"inactive_file" if is_v2 else b"total_inactive_file"
            memory = max(0, memory - read_counter(f"{self._folders['memory']}/memory.stat", idle))
        return Usage(seconds, memory, self._number("pids", "pids.current"))

    def _number(self, controller: str, file: str) -> int | None:
        text = controller in self._folders and read_file(f"{self._folders[controller]}/{file}")
        return int(text) if text else None

    def _set(self, *, frozen: bool) -> bool:
        try:
            return self._freezer.set(frozen=frozen)
        except OSError as error:
            raise BackendUnavailable(f"cannot write {error.filename}: {error.strerror}") from None

    @cached_property
    def _freezer(self) -> Freezer:
        return Freezer(self._folders["freezer"])


class NativeBoundary(Boundary):
    """One sandbox of a monitor's, which lives until its ticket is closed."""

    keeps_inodes = True

    def __init__(self, ticket: Ticket, options: Options, stack: "Stack | None") -> None:
        self.stream = self._stream = SocketStream(ticket.stream)
        is_stored = ticket.folder is not None
        self.protections = _protections(ticket.monitor, is_stored, options.syscalls, options.cpus)
        self._stack, self._has_own_root = stack, not options.readonly_root
        if stack:
            self.protections = _with_users(self.protections, stack, options)
            if options.user:
                self.variables = dict.fromkeys(("USER", "LOGNAME"), stack.user.name)
            if options.user and not options.readonly_root:
                self.variables = {**self.variables, "HOME": stack.user.home}
        self._ticket = ticket
        if ticket.guard:
            from fumehood.backends.disk.watch import Watch

            self.disk = Watch(ticket.guard)
        self.image: Image | None = None
        self._writes_to_host = is_stored or any(bind.writable for bind in options.binds)
        self.ends_unseen = not (is_stored or options.binds or options.image or stack)
        self._counters = {
            limit: (f"{folder}/{ticket.name}", file, key)
            for hierarchy in ticket.monitor.report["counters"]
            for limit, (folder, file, key) in hierarchy.items()
        }

    def report_exposure(self, options: Options, place: str) -> None:
        """Say, in `protections`, that what earlier code stored at `place` may run in the guest."""
        monitor, usual = self._ticket.monitor, self.protections
        exposed = _protections(monitor, options.stored, options.syscalls, options.cpus, place)
        self.protections = Protections(
            {**usual, "disk": exposed["disk"]},
            backend=usual.backend,
            isolation=usual.isolation,
            fingerprint=lambda: usual.fingerprint,
        )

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

    async def set_limit(self, name: str, old: Any, new: Any) -> bool:
        return self._cgroups.set_limit(name, old, new)

    async def pause(self) -> None:
        async with self.disk.held() if self.disk else nullcontext():
            await self._cgroups.freeze()

    async def resume(self) -> None:
        async with self.disk.held() if self.disk else nullcontext():
            self._cgroups.thaw()

    async def capture(self, name: str) -> Capture | None:
        if self.image:
            await asyncio.to_thread(self.image.pin, name)
        if not (self._stack and self._has_own_root):
            return None
        volume = self._stack.volume or f"{self._ticket.folder}/root"
        return Capture(size=await on_layers(self._stack.capture, name, volume))

    async def write_changes(self, archive: str) -> bool:
        assert self._stack
        await in_thread(partial(self._stack.write_changes, f"{self._ticket.folder}/root", archive))
        return not self._stack.has_one_id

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
        if self._stack and self._stack.has_captures:  # Their snapshots may have been deleted.
            with suppress(RuntimeError):  # Python is exiting, and starts no thread.
                await asyncio.to_thread(garbage.let_go)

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
        if self.image:
            self.image.release()
        if self._stack:
            self._stack.release()

    async def _leash_readable(self) -> None:
        loop = asyncio.get_running_loop()
        readable = asyncio.Event()
        loop.add_reader(self._ticket.leash, readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(self._ticket.leash)


async def on_layers(work: Callable[..., _T], *arguments: object) -> _T:
    try:
        return await asyncio.to_thread(work, *arguments)
    except OSError as error:
        is_deep = error.errno == errno.ENAMETOOLONG
        raise BackendUnavailable(
            f"cannot store the sandbox's root: {error.strerror}"
            f" ({str(error.filename or '')[:200]!r});"
            f" {'remove that folder' if is_deep else 'check the room in FUMEHOOD_HOME'}"
        ) from None


def _with_users(usual: Protections, stack: "Stack", options: Options) -> Protections:
    who = f"uid {stack.user.uid}" + (", and root by sudo" if options.sudo else "")
    held = ", ".join(stack.capabilities) or "no capabilities"
    ids = "one id, so owners and other users are not real" if stack.has_one_id else "a range of ids"
    items = {
        "privileges": Protection(
            True, f"{who}, with {held}; no-new-privileges; user namespace on {ids}"
        )
    }
    if not options.readonly_root:
        by = usual["files"].by.replace("a read-only root", "a writable root of its own")
        items["files"] = Protection(True, by)
    return Protections(
        {**usual, **items},
        backend="native",
        isolation="process",
        fingerprint=lambda: usual.fingerprint,
    )


@lru_cache(maxsize=16)
def _protections(
    monitor: Monitor, stored: bool, syscalls: tuple[str, ...], cpus: float, exposed: str = ""
) -> Protections:
    """`exposed` is a place where what earlier code stored may run in this start's guest."""
    report = monitor.report

    def by_cgroup(controller: str, otherwise: str) -> Protection:
        if version := report["cgroups"].get(controller):
            return Protection(True, f"cgroup v{version}")
        return Protection(False, f"no cgroup, so {otherwise}", remedies.NO_CGROUP)

    pids = by_cgroup("pids", "all of this user's processes count before Linux 5.14")
    if not pids.enforced and _kernel_version() >= (5, 14):
        pids = Protection(True, "RLIMIT_NPROC in the sandbox's own user namespace")
    cores = by_cgroup("cpu", "it is rounded up to whole cores")
    if not cores.enforced and "io_uring_setup" in syscalls:
        cores = by_cgroup("cpu", "io_uring's threads can use every core")
    elif not cores.enforced and (cpus == int(cpus) or cpus > len(os.sched_getaffinity(0))):
        cores = Protection(True, "CPU affinity, which seccomp keeps the code from changing")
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
        "memory": by_cgroup("memory", "it is only polled"),
        "cpus": cores,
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
