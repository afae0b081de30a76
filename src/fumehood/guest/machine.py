"""In a copy of a running machine: let go of the old supervisor, and greet the new one."""

from __future__ import annotations

import json
import os

from . import loop, main, processes, standstill, state

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn


async def rejoin_when_told(
    news: int, stream: int, pumps: list[loop.Task], failed: dict[str, str] | None
) -> NoReturn:
    """The back end writes to `news` in each copy, before anything else runs."""
    while True:
        told = json.loads(await loop.read(news))
        for pump in pumps:
            pump.cancel()
        _let_go_of_jobs(told["marker"])
        state.switch.end()
        state.copies += 1
        state.setup["durable"] = told["durable"]
        standstill.end_pause()
        try:
            while os.read(stream, 65536):
                pass  # The last words of the old supervisor.
        except BlockingIOError:
            pass
        # Half a frame of ours may be on its way. The host drops all that comes before this.
        await loop.write(stream, told["marker"].encode())
        pumps = main.greet(stream, stream, failed)


def _let_go_of_jobs(marker: str) -> None:
    """Commands run on, unheard. Cells end with their channels, and so do services."""
    for name, job in list(processes.running.items()):
        if type(job) is processes.Job and not job.channel.closed and not name.startswith("service"):
            job.channel.on_close = None
            # The new supervisor may choose the same id.
            job.request["id"] = f"{marker} {name}"
            processes.running[job.request["id"]] = processes.running.pop(name)
    processes.tags.clear()
