"""The gvisor back end, as the layers above see it."""

import asyncio
from dataclasses import replace
from typing import Any

from fumehood.backends.base import Boundary
from fumehood.backends.gvisor import memory, plan, runsc
from fumehood.backends.gvisor.boundary import GVisorBoundary
from fumehood.backends.native.backend import MonitoredBackend, request_for
from fumehood.backends.native.monitor_client import Monitor
from fumehood.backends.native.recipe import Key
from fumehood.backends.native.stack import Stack
from fumehood.errors import BackendUnavailable
from fumehood.options import Options
from fumehood.storage.layers import Layer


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

        why = None
        if saved := memory.saved_for(options):
            wanted = memory.terms(options, key, program, describe(await self.monitor(key)))
            if not (why := memory.misfit(saved, wanted)):
                try:
                    return await begin(saved)
                except BackendUnavailable as error:
                    why = str(error)
            await asyncio.to_thread(memory.let_go, saved)
        boundary = await begin(None)
        boundary.memory_left_out = why
        return boundary

    async def collect_garbage(self) -> list[str]:
        """What its monitors leave, the native back end finds."""
        return []
