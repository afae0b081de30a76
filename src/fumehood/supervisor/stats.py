"""What a live sandbox uses."""

from dataclasses import dataclass

from fumehood.supervisor.link import Link


@dataclass(frozen=True, kw_only=True)
class Stats:
    """What the host cannot see is on the sandbox's own word, or None, as `disk` is in a pause."""

    cpu_time: float | None = None
    """Seconds, since the start."""
    memory: int | None = None
    """Bytes."""
    processes: int | None = None
    disk: int | None = None
    """Bytes."""


async def measure(link: Link) -> Stats:
    if not link.alive:
        raise link.gone()
    usage = await link.boundary.usage()
    told: dict[str, int] = {}
    if not link.paused:
        with link.unnoticed():
            reply = await link.call("stats.report", disk=not link.boundary.disk)
        told = {name: it for name, it in reply.items() if type(it) is int and 0 <= it < 1 << 62}
        if link.boundary.disk:
            told["disk"] = await link.boundary.disk.used()
    cpu_time = told["cpu_ns"] / 1e9 if "cpu_ns" in told else None
    return Stats(
        cpu_time=cpu_time if usage.cpu_time is None else usage.cpu_time,
        memory=told.get("memory") if usage.memory is None else usage.memory,
        processes=told.get("processes") if usage.processes is None else usage.processes,
        disk=told.get("disk"),
    )
