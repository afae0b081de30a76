"""One running machine, as the layers above see it, and the steps that start it."""

import asyncio
import os
import time
from collections.abc import Awaitable
from contextlib import AsyncExitStack, ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fumehood.backends import image_settings, seccomp
from fumehood.backends.base import Boundary, Capture, CaptureUnfit, Ending, Usage
from fumehood.backends.microvm import booting, host, kernels, plan, roots, storage
from fumehood.backends.microvm.qemu import Broken, Qemu, printable
from fumehood.backends.microvm.roots import Root
from fumehood.errors import BackendUnavailable, ConfigError, FumehoodError, SandboxGone
from fumehood.options import Options
from fumehood.storage.kinds import MICROVM_CAPTURES, MICROVM_STORAGE
from fumehood.tasks import in_thread
from fumehood.wire.frames import MAX_PAYLOAD

_ANSWER_SECONDS = 10
_STOP_SECONDS = 30
_CAPTURE_SECONDS = 900
_MOST_STALE = 64 << 20


class PortStream:
    """The guest's stream, over one of the machine's ports."""

    def __init__(self, qemu: Qemu) -> None:
        self._end = qemu.stream
        self._ahead = b""

    async def read(self) -> bytes:
        data, self._ahead = self._ahead, b""
        try:
            return data or await asyncio.get_running_loop().sock_recv(self._end, MAX_PAYLOAD)
        except OSError:
            return b""

    async def write(self, data: bytes) -> None:
        await asyncio.get_running_loop().sock_sendall(self._end, data)

    async def skip_past(self, marker: bytes) -> None:
        """Drop what a copied guest was saying to its last supervisor."""
        seen, count = b"", 0
        while marker not in seen:
            data = await self.read()
            count += len(data)
            if not data or count > _MOST_STALE:
                raise Broken
            seen = seen[-len(marker) :] + data
        self._ahead = seen.partition(marker)[2]


class MicroVMBoundary(Boundary):
    """Owns one QEMU process and the files that it has open."""

    def __init__(self, qemu: Qemu, options: Options, root: Root, disk: int | None) -> None:
        """`disk` is the data disk, for copying."""
        self.open_files = ExitStack()
        """Closed with the boundary."""
        self.stream = self._port = PortStream(qemu)
        self.protections = plan.protections(options, root)
        self.workdir = plan.workdir(root, options)
        self.variables = image_settings.variables(options)
        self._qemu, self._options, self._root, self._disk = qemu, options, root, disk
        self._paused = self._destroyed = False
        self._changing = asyncio.Lock()
        self._last_usage: dict[str, Any] = {}

    async def start(self, engine_seconds: float) -> None:
        """Have a machine that awaits orders build the sandbox."""
        options = self._options
        answer = await self._order(
            "start",
            terms=plan.terms(options),
            sudo=plan.sudo(options),
            seeded=image_settings.seeded(options),
            seccomp=seccomp.program("x86_64", options.syscalls).hex(),
            durable=options.storage is not None,
            engine_seconds=engine_seconds,
        )
        if answer.get("refused") is True:
            raise ConfigError(printable(str(answer.get("error"))[:800]))
        if "error" in answer:
            raise Broken(printable(str(answer["error"])[:800]))

    async def rejoin(self) -> None:
        """Have a copy of a running machine greet us."""
        marker = os.urandom(16).hex()
        await self._order("wake", marker=marker, durable=self._options.storage is not None)
        await self._port.skip_past(marker.encode())

    async def usage(self) -> Usage:
        """Only the CPU time is the host's own count."""
        if not self._changing.locked() and not self._paused:
            self._last_usage = await self._suggest("usage")
        said = map(self._last_usage.get, ("memory", "processes"))
        most = self._qemu.shape.memory
        memory, processes = (it if type(it) is int and 0 <= it <= most else None for it in said)
        return Usage(self._qemu.cpu_time(), memory, processes)

    async def pause(self) -> None:
        async with self._changing:
            await self._hold()
            self._paused = True

    async def resume(self) -> None:
        async with self._changing:
            await self._go_on()
            self._paused = False

    async def capture(self, name: str) -> Capture:
        target = storage.folder_of(MICROVM_CAPTURES, name)
        terms = plan.terms(self._options)

        async def keep(folder: Path) -> None:
            async with self._changing:
                try:
                    self.held_still = True
                    if not self._paused:
                        await self._hold()
                    with (folder / storage.STATE).open("wb") as file:
                        await asyncio.wait_for(self._qemu.save(file), _CAPTURE_SECONDS)
                    (folder / storage.SECRET).touch(0o600)
                    (folder / storage.SECRET).write_bytes(self.secret)
                    await in_thread(
                        lambda: storage.keep_beside_memory(folder, self._root, terms, self._disk)
                    )
                finally:
                    self.held_still = False
                    if not self._paused:
                        await asyncio.shield(self._go_on())

        try:
            layer = await MICROVM_CAPTURES.once(target.name, keep, label=f"snap-{name}")
        except (Broken, OSError) as error:
            raise FumehoodError(
                f"cannot save the machine: {getattr(error, 'strerror', None) or error!r};"
                " check the room in FUMEHOOD_HOME"
            ) from None
        layer.release()
        return Capture(memory=True, size=layer.facts["size"])

    async def why_ended(self) -> Ending:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._qemu.ended(), 2)
        if "fumehood: out of memory" in self._qemu.console:
            return Ending("it ran out of memory", "memory")
        return Ending(f"its machine stopped, and {self._qemu.last_lines()}")

    async def destroy(self) -> None:
        first, self._destroyed = not self._destroyed, True
        try:
            if first and self._options.storage is not None and not self._paused:
                # What the code wrote since our last call is not on the disk yet.
                with suppress(Broken, TimeoutError):
                    async with asyncio.timeout(_STOP_SECONDS):
                        await self._order("stop", gently=True)
        finally:
            try:
                await self._qemu.kill()
            finally:
                self.open_files.close()

    async def _hold(self) -> None:
        self._last_usage = await self._suggest("hold")
        await self._insist(self._qemu.command("stop"))

    async def _go_on(self) -> None:
        await self._insist(self._qemu.run_on())
        await self._suggest("wake")

    async def _insist(self, command: Awaitable[object]) -> None:
        try:
            await asyncio.wait_for(command, _STOP_SECONDS)
        except (Broken, TimeoutError):
            await self._qemu.kill()
            raise SandboxGone(
                "the sandbox has ended: its QEMU stopped answering; start a new one"
            ) from None

    async def _suggest(self, op: str) -> dict[str, Any]:
        """An order that protects nothing, so that a machine may ignore it."""
        try:
            return await asyncio.wait_for(self._order(op), _ANSWER_SECONDS)
        except (Broken, TimeoutError):
            return {}

    async def _order(self, op: str, **more: object) -> dict[str, Any]:
        now = {"time": time.time(), "seed": os.urandom(32).hex()}
        return await self._qemu.control.ask({"op": op, **now, **more})


async def start(options: Options) -> MicroVMBoundary:
    plan.check(options)
    host.check_programs()
    kernel = kernels.find(options.kernel)
    if options.accelerator == "kvm":
        await booting.require_kvm(kernel, remember=not options.as_found)

    kept = None if options.storage is None else storage.folder_of(MICROVM_STORAGE, options.storage)
    if kept and options.storage_exists:
        storage.check_is_there(kept)
    if options.capture is None or (kept and kept.exists()):
        return await _start(options, kernel, kept, None)

    capture = storage.folder_of(MICROVM_CAPTURES, options.capture)
    storage.check_capture(capture, plan.terms(options))
    try:
        return await _start(options, kernel, kept, capture)
    except (BackendUnavailable, FileNotFoundError) as error:
        if kept:  # It is only a copy of the capture's disk.
            await storage.remove(kept)
        raise CaptureUnfit(str(error)) from None


async def _start(
    options: Options, kernel: kernels.Kernel, kept: Path | None, capture: Path | None
) -> MicroVMBoundary:
    is_old = kept is not None and kept.exists()
    shape = plan.shape(options)
    async with AsyncExitStack() as fallback:
        files = fallback.enter_context(ExitStack())  # The boundary's, if it starts.
        root = await _root(options, kept if is_old else capture, files)
        if kept and not is_old:
            await storage.create(kept, root, options.disk, capture)
            root = roots.read(kept)
        root = root.held_open(files)
        disks = [fallback.enter_context(path.open("rb")).fileno() for path in root.disks]
        disk = None
        if shape.disk:
            source = storage.claimed(kept) if kept else storage.scratch(options.disk, capture)
            disks.append(await fallback.enter_async_context(source))
            # Opened anew, so that the lock ends with QEMU whatever forks of ours there are.
            disk = os.open(f"/proc/self/fd/{disks[-1]}", os.O_RDONLY)
            files.callback(os.close, disk)
            shape = replace(shape, disk=os.fstat(disk).st_size)
        if capture:
            qemu = await booting.resume(capture / storage.STATE, shape, disks)
        else:
            boot = booting.cold if options.as_found else booting.warm
            qemu = await boot(booting.Recipe(options, kernel, root, shape), disks)
        seconds = booting.BOOT_SECONDS[options.accelerator]
        for_engine = 2 * seconds * options.docker
        async with qemu.starting(seconds + for_engine, "check `image` and `memory`"):
            boundary = MicroVMBoundary(qemu, options, root, disk)
            if capture and (capture / storage.SECRET).exists():  # Version 1 has none.
                boundary.secret = (capture / storage.SECRET).read_bytes()
            await (boundary.rejoin() if capture else boundary.start(for_engine))
        boundary.open_files = files.pop_all()
    return boundary


async def _root(options: Options, pinned_in: Path | None, held: ExitStack) -> roots.Root:
    if pinned_in is None and options.image and (holder := options.image_holder):
        places = (storage.folder_of(kind, holder) for kind in (MICROVM_CAPTURES, MICROVM_STORAGE))
        pinned_in = next(filter(Path.exists, places), None)
    if pinned_in is None:
        return await roots.find(options, held)
    if options.image is not None:
        from fumehood.images import sources

        sources.admit(options)  # The list of allowed images may have changed since.
    return roots.read(pinned_in)
