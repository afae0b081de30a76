"""One running machine, as the layers above see it."""

import asyncio
import os
import time
from collections.abc import Awaitable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from fumehood import durable
from fumehood.backends import seccomp
from fumehood.backends.base import Boundary, Capture, Ending, Usage
from fumehood.backends.microvm import keeping, plan, storage
from fumehood.backends.microvm.qemu import Broken, Qemu, printable
from fumehood.backends.microvm.roots import Root
from fumehood.errors import ConfigError, FumehoodError, SandboxGone
from fumehood.options import Options
from fumehood.tasks import in_thread
from fumehood.wire.frames import MAX_PAYLOAD

_ANSWER_SECONDS = 10
_STOP_SECONDS = 30
_CAPTURE_SECONDS = 900
_MOST_STALE = 64 << 20


class PortStream:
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
    def __init__(self, qemu: Qemu, options: Options, root: Root, disk: int | None) -> None:
        """`disk` is the data disk, for copying."""
        self.open_files = ExitStack()
        """Closed with the boundary."""
        self.stream = self._port = PortStream(qemu)
        self.protections = plan.protections(options, root)
        self.workdir = plan.workdir(root)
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
        place, size = storage.folder_of("captures", name), 0
        terms = plan.terms(self._options)

        async def keep(folder: Path) -> None:
            nonlocal size
            async with self._changing:
                try:
                    self.held_still = True
                    if not self._paused:
                        await self._hold()
                    with (folder / storage.STATE).open("wb") as file:
                        await asyncio.wait_for(self._qemu.save(file), _CAPTURE_SECONDS)
                    await in_thread(
                        lambda: storage.keep_beside_memory(folder, self._root, terms, self._disk)
                    )
                finally:
                    self.held_still = False
                    if not self._paused:
                        await asyncio.shield(self._go_on())
            size = await in_thread(lambda: storage.finish(folder))

        try:
            await keeping.once(place, keep)
            await in_thread(lambda: durable.sync(place.parent))
        except (Broken, OSError) as error:
            raise FumehoodError(
                f"cannot save the machine: {getattr(error, 'strerror', None) or error!r};"
                " check the room in FUMEHOOD_HOME"
            ) from None
        return Capture(memory=True, size=size)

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
