"""What the sandbox uses, as far as can be told from inside."""

from __future__ import annotations

import os

from ..shared import linux, sizes
from . import loop, state, trees, usage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..wire.channels import Channel


async def report(channel: Channel, request: dict[str, Any]) -> dict[str, int]:
    found = {"processes": len(trees.scan())}
    if request["disk"]:
        found["disk"] = await _disk()
    if state.setup.get("read_cgroup"):
        found["memory"] = _number("memory.current") or _number("memory/memory.usage_in_bytes")
        microseconds = linux.read_counter("/sys/fs/cgroup/cpu.stat", b"usage_usec")
        found["cpu_ns"] = 1000 * microseconds or _number("cpuacct/cpuacct.usage")
    elif state.setup.keys() & {"watch_memory", "owns_memory"}:
        pids = trees.scan()
        is_ours = "owns_memory" in state.setup
        found["memory"] = usage.kernels_memory_used() if is_ours else usage.memory_held()
        found["cpu_ns"] = sum(map(_ticks, (*pids, os.getpid()))) * 10**9 // os.sysconf("SC_CLK_TCK")
    return found


def _ticks(pid: int) -> int:
    """With those of the children that it has reaped."""
    return sum(map(int, linux.read_file(f"/proc/{pid}/stat").rpartition(b")")[2].split()[11:15]))


def _number(name: str) -> int:
    return int(linux.read_file(f"/sys/fs/cgroup/{name}") or 0)


async def _disk() -> int:
    if "stored" in state.setup:
        total = 0
        for folder in state.setup["stored"][1]:
            for number, size in enumerate(sizes.walk(folder, state.mounted)):
                total += size
                if number % 512 == 0:
                    await loop.sleep(0)
        return total
    used = {}
    for folder in ("/workspace", "/tmp", "/dev/shm"):
        info = os.stat(folder)
        if (info.st_dev, info.st_ino) not in state.mounted:
            space = os.statvfs(folder)
            used[info.st_dev] = (space.f_blocks - space.f_bfree) * space.f_frsize
    return sum(used.values())
