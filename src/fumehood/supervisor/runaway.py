"""Stops a runaway writer where the host cannot watch `disk`.

It rests on the guest's own count, so it is no protection, and `protections` does not claim it.
"""

import asyncio
from contextlib import suppress

from fumehood.errors import FumehoodError
from fumehood.supervisor.guest_connection import GuestConnection

_BUSY_SECONDS = 1.0
_IDLE_SECONDS = 30.0
_COUNT_SECONDS = 3600.0
_SHARE_OF_TIME = 0.1
_SLACK = 1 << 20


def watch(guest: GuestConnection, disk: int) -> None:
    task = guest.loop.create_task(_watch(guest, disk))

    def cancel() -> None:
        task.cancel()

    guest.after_end(cancel)


async def _watch(guest: GuestConnection, disk: int) -> None:
    most, counted, rest = disk, guest.loop.time(), _BUSY_SECONDS
    while True:
        await asyncio.sleep(rest)
        began, rest = guest.loop.time(), _BUSY_SECONDS
        if guest.idle_for() > began - counted < _IDLE_SECONDS:
            continue
        with suppress(FumehoodError, OSError), guest.unnoticed():
            used = await _count(guest)
            if used > most:
                await guest.call("processes.stop_all", limit="disk")
                used = await _count(guest)
            # Past the limit, a command that adds little may still clean up.
            most = used + _SLACK if used > disk else disk
        counted = guest.loop.time()
        rest = max(rest, (counted - began) / _SHARE_OF_TIME)


async def _count(guest: GuestConnection) -> int:
    with guest.channel("stats.report", disk=True) as channel:
        with guest.patience(_COUNT_SECONDS):
            while await channel.receive():
                pass
        used = (await guest.reply(channel)).get("disk")
    return used if type(used) is int else 0
