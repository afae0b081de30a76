"""One running gVisor sandbox, as the layers above see it."""

import asyncio
import os
import tempfile
from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from fumehood import tasks
from fumehood.backends.base import Boundary, Capture, Ending, Usage
from fumehood.backends.gvisor import memory, plan, runsc
from fumehood.backends.gvisor.runner import DONE, FAILED, MARKER_BYTES
from fumehood.backends.native import garbage, messages
from fumehood.backends.native.boundary import NativeBoundary
from fumehood.backends.native.confine import MOUNT_FAILED
from fumehood.backends.native.monitor_client import Ticket
from fumehood.backends.native.stack import Stack
from fumehood.backends.text import one_line
from fumehood.errors import BackendUnavailable
from fumehood.options import Options
from fumehood.storage.kinds import MEMORY_IMAGES
from fumehood.storage.layers import Layer

_START_SECONDS = 30
_ORDER_SECONDS = 900
_MOST_STALE = 64 << 20


class GVisorBoundary(NativeBoundary):
    """A monitor's sandbox whose first process is `runner`. Orders reach that by the leash."""

    keeps_inodes = False
    terms: Callable[[], dict[str, Any]]
    """Those of a memory image of it."""
    start_on: Callable[[str, int], Awaitable["GVisorBoundary"]]
    """Starts another like it, given the folder with its files and a lock."""

    def __init__(
        self,
        ticket: Ticket,
        options: Options,
        stack: Stack | None,
        version: str,
        kept: str | None,
    ) -> None:
        super().__init__(ticket, options, stack)
        self.protections = plan.protections(self.protections, options, version)
        self._options = options
        self._saved: Layer | None = None
        self._remains: Path | None = None
        self._folders = kept or ticket.folder
        self._ordering = asyncio.Lock()
        self._has_freezer = "freezer" in ticket.monitor.report["folders"]
        self._is_paused = False
        if self.disk:
            self.disk.sees_code = False

    async def rejoin(self, saved: Layer) -> None:
        """Drop what the restored guest was saying to its last supervisor. A failure ends it."""
        seen = b""
        try:
            async with asyncio.timeout(_ORDER_SECONDS):
                while len(seen) < MARKER_BYTES or seen[:MARKER_BYTES] not in seen[MARKER_BYTES:]:
                    if not (data := await self.stream.read()) or len(seen) > _MOST_STALE:
                        cause = (await self.why_ended()).reason
                        raise BackendUnavailable(cause.partition("; if no sandbox")[0])
                    seen += data
            self._stream.unread(seen.split(seen[:MARKER_BYTES], 2)[2])
            self.secret = (saved.path / "secret").read_bytes()
        except BaseException as error:
            if isinstance(error, BackendUnavailable):
                self._stack = None  # It is still needed, for a start without the memory.
            await self.destroy()
            raise
        # A later runsc may read the pages as they are needed.
        self._saved, self.ends_unseen, self._writes_to_host = saved, False, True

    async def wait_for_guest(self) -> None:
        """Until it speaks, which is left to be read. A failure ends it."""
        try:
            with suppress(TimeoutError):  # Whoever waits for its hello reports that.
                if not (data := await asyncio.wait_for(self.stream.read(), _START_SECONDS)):
                    ending = await self.why_ended()
                    remedy = f"; raise `{ending.limit}`" if ending.limit else ""
                    raise BackendUnavailable(f"the sandbox did not start: {ending.reason}{remedy}")
                self._stream.unread(data)
        except BaseException:
            await self.destroy()
            raise

    def limit_hits(self) -> Mapping[str, int]:
        """A kill by the host ends gVisor. The guest tells of its own."""
        return {"memory": super().limit_hits().get("memory", 0)}

    async def usage(self) -> Usage:
        return (await super().usage())._replace(processes=None)

    async def set_limit(self, name: str, old: Any, new: Any) -> bool:
        return False

    async def pause(self) -> None:
        if self._has_freezer:
            await super().pause()
        elif failure := await self._order(["pause"]):
            raise BackendUnavailable(f"gVisor did not pause ({failure}); try again")
        self._is_paused = True

    async def resume(self) -> None:
        if self._has_freezer:
            await super().resume()
        elif failure := await self._order(["resume"]):
            raise BackendUnavailable(f"gVisor did not resume ({failure}); start a new sandbox")
        self._is_paused = False

    async def capture(self, name: str) -> Capture | None:
        root = await super().capture(name)
        below = root.size if root else 0
        try:
            size = await self._save(name, "--leave-running", copies=self._folders)
        except BackendUnavailable as error:
            self.memory_left_out = str(error)
            return root
        self.memory_left_out = None
        return Capture(memory=True, size=below + size)

    async def hibernate(self) -> None:
        assert self._options.storage
        if self._is_paused:
            await self.resume()  # The guest still holds the code.
        await self._save(self._options.storage)

    async def why_ended(self) -> Ending:
        if self.limit_hits()["memory"]:
            return Ending("it ran out of memory", "memory")
        try:
            async with asyncio.timeout(0.2), self._ordering:
                said = await self._hear()
        except TimeoutError:
            said = None
        if not said:
            return Ending("gVisor was killed")
        if said.startswith(MOUNT_FAILED):
            return Ending(said)
        remedy = f"; if no sandbox starts, {runsc.REMEDY}" if said.startswith(FAILED) else ""
        return Ending(f"gVisor stopped ({one_line(said)}){remedy}")

    async def reopen(self) -> Boundary | None:
        if self._options.storage or not self._folders:
            return None
        # Under a name of the same owner's, so that `gc` finds it if we are killed.
        os.rename(self._folders, kept := f"{self._folders}-remains")
        try:
            with tempfile.TemporaryFile() as lock:
                successor = await self.start_on(kept, lock.fileno())
        except BaseException:
            await asyncio.to_thread(garbage.remove_folder, Path(kept))
            raise
        successor._remains = Path(kept)
        return successor

    async def destroy(self) -> None:
        await super().destroy()
        saved, remains, self._saved, self._remains = self._saved, self._remains, None, None
        with suppress(RuntimeError):  # Python is exiting, and starts no thread.
            if saved:
                await asyncio.to_thread(memory.let_go, saved)
            if remains:
                await asyncio.to_thread(garbage.remove_folder, remains)

    async def checkpoint(self, draft: Path, *flags: str) -> None:
        """Without --leave-running, that is its end."""
        used = (await self.usage()).memory or self._options.memory
        if memory.room_in(draft) < used + (await self.disk.used() if self.disk else 0):
            raise BackendUnavailable("FUMEHOOD_HOME has no room for them")
        order = ["checkpoint", "--image-path=.", "--compression=none", *flags]
        if failure := await self._order(order, str(draft / "image")):
            if "deleted and invalidated" in failure:
                failure = "it cannot while a deleted file is open outside /tmp"
            raise BackendUnavailable(f"gVisor did not save them: {one_line(failure)}")
        (draft / "secret").touch(0o600)
        (draft / "secret").write_bytes(self.secret)

    async def _save(self, holder: str, *flags: str, copies: str | None = None) -> int:
        """Make a memory image, and pin it. Returns its size."""
        options, id = self._options, f"memory-{os.urandom(12).hex()}"
        try:
            with MEMORY_IMAGES.draft(id, garbage.remove_folder) as draft:
                await self.checkpoint(draft.path, *flags)

                def publish() -> Layer:
                    if copies:
                        room = min(2 * options.disk, memory.room_in(draft.path))
                        memory.copy_folders(copies, draft.path, room)
                    layer = draft.publish(id, terms=self.terms(), label=holder)
                    MEMORY_IMAGES.pin(holder, id)
                    return layer

                layer = await tasks.in_thread(publish)
        except OSError as error:
            raise BackendUnavailable(f"they could not be stored: {error.strerror}") from None
        layer.release()
        return int(layer.facts["size"])

    async def _order(self, words: list[str], folder: str | None = None) -> str:
        """Have `runner` run runsc, in `folder`. Returns the cause of a failure."""

        async def exchange() -> str:
            async with self._ordering, self.disk.held() if self.disk else nullcontext():
                self.held_still = True
                try:
                    messages.send(self._ticket.leash, (words, folder))
                    said = await asyncio.wait_for(self._hear(), _ORDER_SECONDS)
                except OSError:  # A late answer would pass for that of the next order.
                    await self.destroy()
                    said = None
                finally:
                    self.held_still = False
            return "" if said == DONE else said or "it has ended"

        return await tasks.uninterrupted(exchange())

    async def _hear(self) -> str | None:
        if self._ticket.leash.fileno() < 0:
            return None
        await self._leash_readable()
        said: str | None = messages.receive(self._ticket.leash)[0]
        return said
