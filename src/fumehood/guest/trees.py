"""Finds and kills all that a job started, daemons too, without touching other jobs.

Sessions and parents can be shed, and a container has no cgroup to give each job. So each job gets
a tag, kept in its RLIMIT_RSS: Linux ignores that limit, and hands it down through fork and exec.
A limit can only be lowered and tags count down, so a process cannot pass for an earlier job's.
One whose tag was never issued belongs to whichever job is being killed.
"""

from __future__ import annotations

import os
import resource
import time

from ..shared import linux
from ..shared.linux import signal
from . import state

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_ceiling = resource.getrlimit(resource.RLIMIT_RSS)[1]
_FIRST_TAG = _ceiling - 1 if _ceiling > 0 else 1 << 62
_last_made = _last_issued = _FIRST_TAG + 1


class Process:
    """What /proc says of one process."""

    def __init__(self, pid: int, fields: list[bytes]) -> None:
        self.pid = pid
        self.parent = int(fields[1])
        self.threads = int(fields[17])
        # A leader that has exited shows as a zombie while its other threads run on.
        self.alive = fields[0] not in (b"Z", b"X") or self.threads > 1
        self.tag = int(fields[22])
        if state.under_gvisor():
            # gVisor shows the reader's own limit there, but lets the guest ask.
            try:
                self.tag = resource.prlimit(pid, resource.RLIMIT_RSS)[0]
            except OSError:
                self.tag = 0


def new_tag() -> int:
    global _last_made
    _last_made -= 1
    return _last_made


def issue(tag: int) -> None:
    global _last_issued
    _last_issued = min(_last_issued, tag)


def wear(tag: int) -> None:
    resource.setrlimit(resource.RLIMIT_RSS, (tag, tag))


def scan() -> dict[int, Process]:
    """Every process below the guest."""
    if "agent" in state.setup and state.under_gvisor():
        from . import keeper

        return keeper.with_agents_real_uid(_scan)  # Or it would not be told their tags.
    return _scan()


def _scan() -> dict[int, Process]:
    found = {}
    for name in os.listdir("/proc"):
        if name.isdigit() and (stat := linux.read_file(f"/proc/{name}/stat")):
            found[int(name)] = Process(int(name), stat.rpartition(b")")[2].split())
    guest = os.getpid()
    found.pop(guest, None)
    if (ours := found.get(state.setup.get("bystander", 0))) and ours.tag > _FIRST_TAG:
        del found[ours.pid]
    if guest != 1:
        return _with_descendants(found, {guest})
    # One with no parent here is the runtime's own `exec`, which may be carrying the stream.
    return {pid: process for pid, process in found.items() if process.parent}


def members(tag: int, leader: int | None, others: set[int]) -> dict[int, Process]:
    """One job's processes. `others` are the guest's other children, which may be untagged yet."""
    found = scan()
    roots = {leader} if leader else set()
    for process in found.values():
        stray = not _last_issued <= process.tag <= _FIRST_TAG and process.parent == os.getpid()
        if (process.tag == tag or stray) and process.pid not in others:
            roots.add(process.pid)
    return _with_descendants(found, roots)


def send_signal(pids: set[int], number: int) -> None:
    for pid in pids:
        try:
            os.kill(pid, number)
        except (ProcessLookupError, PermissionError):
            pass


def kill(tag: int, leader: int | None, others: set[int]) -> None:
    """Return once nothing of the job is alive."""
    # Stop most of it at once: then we have the CPU. gVisor can crash if the group is forking.
    if leader and not state.under_gvisor():
        send_signal({-leader}, signal.SIGSTOP)
    _kill(lambda: members(tag, leader, others))


def kill_all() -> None:
    _kill(scan)


def _kill(find: Callable[[], dict[int, Process]]) -> None:
    # Nothing is reaped meanwhile. The dead keep their places under `pids`, so a fork loop runs
    # out, and a process that keeps moving to a new pid leaves a trail that shows it is still there.
    seen: set[int] = set()
    while True:
        found = find()
        alive = {pid for pid, process in found.items() if process.alive}
        if not alive and seen.issuperset(found):
            return
        send_signal(alive, signal.SIGKILL)
        seen.update(found)
        time.sleep(0.001)


def _with_descendants(found: dict[int, Process], roots: set[int]) -> dict[int, Process]:
    children: dict[int, list[int]] = {}
    for process in found.values():
        children.setdefault(process.parent, []).append(process.pid)
    family = {}
    queue = list(roots)
    for pid in queue:
        if pid in found:
            family[pid] = found[pid]
        queue += children.pop(pid, ())
    return family
