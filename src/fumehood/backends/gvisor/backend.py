"""The gvisor back end, as the layers above see it."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fumehood.backends.base import Boundary
from fumehood.backends.gvisor import memory, plan, runsc
from fumehood.backends.gvisor.boundary import GVisorBoundary
from fumehood.backends.native.backend import MonitoredBackend, request_for
from fumehood.backends.native.monitor_client import Monitor
from fumehood.backends.native.recipe import Key
from fumehood.backends.native.stack import Stack
from fumehood.errors import BackendUnavailable, FumehoodError
from fumehood.options import Options
from fumehood.storage.kinds import PRELOADED
from fumehood.storage.layers import Layer, id_for

_PRELOAD_SECONDS = 120
_PRELOADED_SECONDS = 600


class GVisorBackend(MonitoredBackend):
    """Has a monitor build what it would for a native sandbox, and start `runsc` in it."""

    name = "gvisor"
    honours = MonitoredBackend.honours | {"runtime", "hibernate"}

    async def create(self, options: Options) -> Boundary:
        runsc.find(options)  # Before an image is pulled for nothing.
        return await super().create(options)

    def key_for(self, options: Options) -> Key:
        return super().key_for(options)._replace(preload=(), gvisor=True)

    async def start(
        self, options: Options, key: Key, stack: Stack | None, lock: int | None, **more: Any
    ) -> GVisorBoundary:
        program = runsc.find(options)

        def describe(monitor: Monitor, saved: Layer | None = None) -> dict[str, Any]:
            request = request_for(options, monitor, stack) | more
            image = str(saved.path) if saved else None
            return plan.adapt(request, options, key, program.path, image)

        async def begin(saved: Layer | None) -> GVisorBoundary:
            ticket, request = await self.take(options, key, lambda it: describe(it, saved), lock)
            boundary = GVisorBoundary(ticket, options, stack, program.version, more.get("kept"))
            boundary.terms = lambda: memory.terms(options, key, program, request)
            boundary.start_on = lambda kept, lock: self.start(
                replace(options, preload=(), capture=None), key, stack, lock, kept=kept
            )
            if saved:
                await boundary.rejoin(saved)
            return boundary

        async def terms() -> dict[str, Any]:
            return memory.terms(options, key, program, describe(await self.monitor(key)))

        async def preload(draft: Path) -> None:
            boundary = await begin(None)
            try:
                await asyncio.wait_for(boundary.stream.read(), _PRELOAD_SECONDS)  # Its hello.
                await boundary.checkpoint(draft)
            finally:
                await boundary.destroy()

        async def take_up(saved: Layer) -> GVisorBoundary:
            try:
                if not (why := memory.misfit(saved, await terms())):
                    try:
                        return await begin(saved)
                    except BackendUnavailable as error:
                        why = str(error)
                boundary = await begin(None)
                await boundary.wait_for_guest()
            except FumehoodError:  # Nothing starts at all, so the fault is not the image's.
                memory.put_back(saved, options)
                raise
            boundary.memory_left_out = why
            await asyncio.to_thread(memory.let_go, saved)
            return boundary

        if saved := memory.saved_for(options):
            return await take_up(saved)
        if options.preload and options.readonly_root and not (options.binds or more):
            # As with a zygote, its copies share an address layout, so it serves only for a while.
            id = id_for(await terms(), key, time.time() // _PRELOADED_SECONDS)
            with suppress(BackendUnavailable, OSError):  # A plain start reports what is wrong.
                return await begin(await PRELOADED.once(id, preload, label=id))
        return await begin(None)

    async def collect_garbage(self) -> list[str]:
        """What its monitors leave, the native back end finds."""
        return []
