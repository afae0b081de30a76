"""A sandbox's use over time. Sampling begins when it is first asked for, as most never are."""

import asyncio
import math
import time
from collections import deque
from contextlib import suppress
from typing import Any

from fumehood.errors import FumehoodError
from fumehood.ops.sandbox import Measure
from fumehood.supervisor.core import Supervisor

_EVERY_SECONDS = 5.0
_KEPT = 720
_SHORTEST_SPAN = 0.1


class History:
    """The latest samples of one run of a sandbox."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._samples: deque[dict[str, Any]] = deque(maxlen=_KEPT)
        self._last: tuple[float, float] | None = None
        self._turn = asyncio.Lock()
        self._sampler = asyncio.create_task(self._keep_sampling())
        supervisor.guest.after_end(self._stop)

    async def read(self) -> list[dict[str, Any]]:
        await self._sample()
        return list(self._samples)

    def _stop(self) -> None:
        self._sampler.cancel()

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
