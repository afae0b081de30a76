"""Tells which limits were hit, and polls `memory` where the kernel cannot enforce it."""

from __future__ import annotations

import ctypes
import errno
import os
import struct

from ..shared import linux
from ..shared.linux import signal
from . import children, loop, state, trees

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

_POLL_SECONDS = 0.05
_GROWTH = 1 << 20  # After which the next look comes sooner.
_FASTEST = 2 << 30  # Bytes a second that code can take from gVisor.
_SHORTEST_POLL = 0.005
_FREEING_SECONDS = 0.5
_NEARLY_FULL = 64 * 1024
_COUNTERS = {
    "memory": (b"oom_kill", ("memory.events", "memory/memory.oom_control")),
    "pids": (b"max", ("pids.events", "pids/pids.events")),
}

_full: set[str] = set()
_kills = 0
_counters: list[tuple[str, bytes, int]] | None = None


def limit_hits() -> dict[str, int]:
    global _counters
    if _counters is None:
        _counters = []
        for limit, (key, files) in _COUNTERS.items() if state.setup.get("read_cgroup") else ():
            for path in (f"/sys/fs/cgroup/{file}" for file in files):
                if os.access(path, os.R_OK):
                    _counters.append((limit, key, os.open(path, os.O_RDONLY)))
    hits = {limit: linux.counter_in(os.pread(fd, 4096, 0), key) for limit, key, fd in _counters}
    return {**hits, "memory": _kills} if "owns_memory" in state.setup else hits


def limits_hit(before: dict[str, int], *, failed: bool) -> list[str]:
    """The limits that a job ran into, given `limit_hits` from before it."""
    global _full
    hit = [limit for limit, count in limit_hits().items() if count > before[limit]]
    full_before, _full = _full, _full_folders()
    hit += _full if failed else _full - full_before
    if failed and "max_tasks" in state.setup:
        # An rlimit keeps no count, so judge by what the job left. Its own process is gone.
        tasks = sum(max(process.threads, 1) for process in trees.scan().values())
        if tasks and tasks + 1 >= state.setup["max_tasks"]:
            hit.append("pids")
    return hit


class Room:
    """What the host says that a file call may write, so that it fails cleanly and is not killed."""

    def __init__(self, request: dict[str, Any]) -> None:
        self._left: int | None = request.get("room")

    def take(self, size: int) -> None:
        if self._left is not None:
            self._left -= size
            if self._left < 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def start_watching() -> None:
    if "watch_memory" in state.setup:
        loop.Task(_watch_memory(state.setup["watch_memory"]))
    if "owns_memory" in state.setup:
        loop.Task(_kill_when_full())


def _full_folders() -> set[str]:
    full = set()
    for folder, name in (("/workspace", "disk"), ("/tmp", "disk"), ("/dev/shm", "shm")):
        try:
            space = os.statvfs(folder)
        except OSError:
            continue
        no_inodes = space.f_files and not space.f_favail
        if no_inodes or (space.f_blocks and space.f_bavail * space.f_frsize < _NEARLY_FULL):
            full.add(name)
    return full


def memory_held(*, exact: bool = True) -> int:
    """If not `exact`, a page counts for each process that has it, which is far quicker to find."""
    private = mapped = 0
    files = {}
    for pid in trees.scan():
        # A process can close this table to us, but not its status.
        if exact and (table := linux.read_file(f"/proc/{pid}/smaps_rollup")):
            keys = (b"Pss_Anon:", b"SwapPss:", b"Pss_Shmem:")
        else:
            table, keys = (
                linux.read_file(f"/proc/{pid}/status"),
                (b"RssAnon:", b"VmSwap:", b"RssShmem:"),
            )
        table = table.partition(b"\n")[2]  # The first line has a name that the code chose.
        own, swapped, shared = (1024 * linux.counter_in(table, key) for key in keys)
        private, mapped = private + own + swapped, mapped + shared
        try:
            for fd in os.listdir(f"/proc/{pid}/fd"):
                if os.readlink(f"/proc/{pid}/fd/{fd}").startswith("/memfd:"):
                    info = os.stat(f"/proc/{pid}/fd/{fd}")
                    files[info.st_ino] = 512 * info.st_blocks
        except OSError:
            pass
    segments = linux.read_file("/proc/sysvipc/shm").splitlines()[1:]
    # What is mapped is most often one of these too.
    return private + max(mapped, sum(files.values()) + sum(int(it.split()[14]) for it in segments))


async def _watch_memory(cap: int) -> NoReturn:
    used = before = 0
    while True:
        await loop.sleep(_POLL_SECONDS / (10 if used > before + _GROWTH else 1))
        before, used = used, memory_held(exact=False)
        if used > cap and memory_held() > cap:
            from . import processes

            processes.stop_everything("memory")


async def _kill_when_full() -> NoReturn:
    """gVisor has no such killer. Like Linux's, this takes the largest process."""
    global _kills

    def size(pid: int) -> int:
        return int((linux.read_file(f"/proc/{pid}/statm") or b"0 0").split()[1])

    while True:
        if free := _free_memory():
            await loop.sleep(max(free / _FASTEST, _SHORTEST_POLL))
            continue
        alive = {pid for pid, it in trees.scan().items() if it.alive} - children.waiting()
        if alive:
            _kills += 1
            trees.send_signal({max(alive, key=size)}, signal.SIGKILL)
        deadline = loop.now() + _FREEING_SECONDS
        while not _free_memory() and loop.now() < deadline:
            await loop.sleep(_SHORTEST_POLL)


def kernels_memory_used() -> int:
    """All that counts towards `memory`, where the kernel is the sandbox's own."""
    total, free = _total_and_free_memory()
    return total - free


def _free_memory() -> int:
    return _total_and_free_memory()[1]


def _total_and_free_memory() -> tuple[int, int]:
    answer = ctypes.create_string_buffer(128)
    linux.libc.sysinfo(answer)
    return struct.unpack_from("QQ", answer, 32)
