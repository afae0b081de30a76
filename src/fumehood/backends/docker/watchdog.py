"""Ends a paused container if its owner dies, since a frozen guest cannot notice the hang-up."""

import asyncio
import contextlib

from fumehood.backends.docker.container import is_up, prepare_to_kill
from fumehood.backends.docker.engine import Engine
from fumehood.errors import BackendUnavailable

_ATTEMPTS = 30


def end_container(address: str, container: str, started: str) -> None:
    """`started` tells this run of the container from a later one."""
    asyncio.run(_end(address, container, started))


async def _end(address: str, container: str, started: str) -> None:
    for _ in range(_ATTEMPTS):
        with contextlib.suppress(BackendUnavailable):
            async with Engine.connected(address) as engine:
                found = await engine.find(f"containers/{container}/json")
                if found and found["State"]["StartedAt"] == started and is_up(found):
                    await prepare_to_kill(engine, f"containers/{container}")
                    await engine.call("POST", f"containers/{container}/kill")
                return
        await asyncio.sleep(2)
