"""Stops a runaway writer where the host cannot watch `disk`.

It rests on the guest's own count, so it is no protection, and `protections` does not claim it.
"""

import asyncio
from contextlib import suppress

from fumehood.errors import FumehoodError
from fumehood.supervisor.link import Link

_BUSY_SECONDS = 1.0
_IDLE_SECONDS = 30.0
_COUNT_SECONDS = 3600.0
_SHARE_OF_TIME = 0.1
_SLACK = 1 << 20


def watch(link: Link, disk: int) -> None:
    task = link.loop.create_task(_watch(link, disk))

    def cancel() -> None:
        task.cancel()

    link.after_end(cancel)


async def _watch(link: Link, disk: int) -> None:
    most, counted, rest = disk, link.loop.time(), _BUSY_SECONDS
    while True:
        await asyncio.sleep(rest)
        began, rest = link.loop.time(), _BUSY_SECONDS
        if link.idle_for() > began - counted < _IDLE_SECONDS:
            continue
        with suppress(FumehoodError, OSError), link.unnoticed():
            used = await _count(link)
            if used > most:
                await link.call("processes.stop_all", limit="disk")
                used = await _count(link)
            # Past the limit, a command that adds little may still clean up.
            most = used + _SLACK if used > disk else disk
        counted = link.loop.time()
        rest = max(rest, (counted - began) / _SHARE_OF_TIME)


async def _count(link: Link) -> int:
    with link.channel("stats.report", disk=True) as channel:
        with link.patience(_COUNT_SECONDS):
            while await channel.receive():
                pass
        used = (await link.reply(channel)).get("disk")
    return used if type(used) is int else 0
