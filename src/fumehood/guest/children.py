"""Forks the processes that run jobs, and reaps everything that ends in the sandbox."""

from __future__ import annotations

import _socket
import os
from resource import RUSAGE_SELF, getrusage

from ..shared.linux import signal
from . import job, loop, state, trees

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from resource import struct_rusage
    from typing import Any, NoReturn

_NO_PID = 1 << 30

_unreaped: dict[int, Child] = {}
_spare: Child | None = None


def _fork(descriptors: tuple[int, int, int, int], tag: int) -> int:
    return os.fork() or job.become(descriptors, tag)


class Child:
    """By default a fork that has confined itself, and waits on `control` to be told its job."""

    def __init__(self, start: Callable[[tuple[int, int, int, int], int], int] = _fork) -> None:
        """`start` gets the child's descriptors and tag, and returns its pid."""
        self.tag = trees.new_tag()
        self.ended = loop.Event()
        self.status = 0
        self.usage: struct_rusage | None = None
        opened: list[int] = []
        try:
            for _ in range(3):
                opened += os.pipe()
            opened += (end.detach() for end in _socket.socketpair())
            stdin, self.stdin, self.stdout, stdout, self.stderr, stderr = opened[:6]
            self.control, control = opened[6:]
            self.pid = start((stdin, stdout, stderr, control), self.tag)
        except OSError:
            for fd in opened:
                os.close(fd)
            raise
        _unreaped[self.pid] = self
        for fd in (stdin, stdout, stderr, control):
            os.close(fd)
        for fd in self.descriptors():
            os.set_blocking(fd, False)

    def descriptors(self) -> tuple[int, int, int, int]:
        return self.stdin, self.stdout, self.stderr, self.control


class StandIn(Child):
    """For a rehearsal: it has written a line, and is no process."""

    def __init__(self) -> None:
        super().__init__(lambda descriptors, _: os.write(descriptors[1], b"\n") and _NO_PID)
        del _unreaped[self.pid]

    async def end(self) -> None:
        await loop.sleep(0)
        self.usage = getrusage(RUSAGE_SELF)
        self.ended.set()


def take() -> Child:
    """A child for a job. The caller closes its descriptors."""
    global _spare
    child, _spare = _spare, None
    if "stored" in state.setup:
        reap_now()  # The host may have killed it, with all the code.
    if child and child.ended.is_set:
        for fd in child.descriptors():
            os.close(fd)
        child = None
    elif child:
        trees.send_signal({child.pid}, signal.SIGCONT)  # Code may have stopped all that it could.
    child = child or Child()
    trees.issue(child.tag)
    return child


def start_directly(request: dict[str, Any]) -> Child | None:
    """A child that is already running the command, where that can be done without a fork."""
    if _spare or not job.can_start_directly(request):
        return None
    try:
        child = Child(lambda descriptors, tag: job.start_directly(request, descriptors, tag))
    except (OSError, ValueError):
        return None  # A fork meets the same fault, and reports it.
    trees.issue(child.tag)
    return child


def keep_one_ready() -> None:
    """Fork ahead of need, which takes the fork off the path of the next job."""
    global _spare
    if _spare is None:
        try:
            _spare = Child()
        except OSError:
            pass  # `take` tries again, and has a caller to tell.


def discard_ready() -> None:
    """The guest has changed, and a fork from before would not know. It ends with its input."""
    global _spare
    for fd in _spare.descriptors() if _spare else ():
        os.close(fd)
    _spare = None


def waiting() -> set[int]:
    """The children that have no job yet."""
    return {_spare.pid} if _spare else set()


def pids() -> set[int]:
    return set(_unreaped)


async def reap() -> NoReturn:
    keep_one_ready()
    # Not a pipe, which under gVisor the code could open through /proc, and drain.
    ends = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_STREAM | _socket.SOCK_NONBLOCK)
    woken, wake = (end.detach() for end in ends)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        reap_now()
        await loop.read(woken)


def reap_now() -> None:
    # Bounded, since code can make orphans as fast as we reap them; each sends another SIGCHLD.
    for _ in range(65536):
        try:
            pid, status, used = os.wait4(-1, os.WNOHANG)
        except ChildProcessError:
            return
        if pid == 0:
            return
        if child := _unreaped.pop(pid, None):
            child.status, child.usage = status, used
            child.ended.set()
