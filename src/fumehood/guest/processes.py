"""Runs a command or a script for the supervisor: its input, output, deadline and end.

On a `spawn` channel the supervisor sends the code, if any, then standard input. The guest sends a
message with the pid, then output, and closes the channel with a report of how the job ended.
"""

from __future__ import annotations

import os
import struct

from ..shared import linux
from ..shared.linux import signal
from ..wire import frames
from ..wire.channels import ChannelClosed
from . import children, job, loop, scripts, state, trees, usage
from .state import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..wire.channels import Channel

_REMEMBERED = 4096  # Finished jobs whose background processes can still be killed by id.
_MAX_LEFT_IN_PIPE = 1 << 20
_QUICK_SECONDS = 0.01
_FEW_BYTES = 1024

running: dict[str, Job] = {}
tags: dict[str, int] = {}
_started = 0

_END_OF_INPUT = b"\x04"
_SET_LOCK, _GET_NUMBER = 0x40045431, 0x80045430  # TIOCSPTLCK and TIOCGPTN.


class Output:
    """Sends what a job writes to one descriptor. Later writers are read and ignored."""

    def __init__(self, channel: Channel, lane: int, fd: int, room: int | None) -> None:
        self.due: loop.Event | None = None
        """What a first few bytes wait for, since a quick job's report can go with them."""
        self._channel, self._lane, self._fd, self._room = channel, lane, fd, room
        self._open = True
        self._finishing = False
        self._idle = loop.Event()
        self._idle.set()
        self._task = loop.Task(self._pump())

    async def flush(self) -> None:
        """Send what was written before now. A background process may never close the pipe."""
        self._finishing = True
        if self.due:
            self.due.set()
        await self._idle.wait()
        self._task.cancel()
        left = _MAX_LEFT_IN_PIPE
        while self._open and left > 0:
            try:
                data = os.read(self._fd, 65536)
            except BlockingIOError:
                return
            except OSError:
                data = b""
            left -= len(data)
            await self._send(data)

    def release(self) -> None:
        self._task.cancel()
        if self._open:
            loop.Task(self._discard())
        else:
            os.close(self._fd)

    async def _pump(self) -> None:
        while self._open and not self._finishing:
            data = await loop.read(self._fd)
            self._idle.clear()
            if self.due and len(data) < _FEW_BYTES:
                await self.due.wait()
            await self._send(data)
            self._idle.set()

    async def _send(self, data: bytes) -> None:
        self._open = bool(data)
        if self._room is not None:
            data = data[: self._room]
            self._room -= len(data)
        try:
            await self._channel.send(data, self._lane)
        except ChannelClosed:
            pass

    async def _discard(self) -> None:
        while await loop.read(self._fd):
            pass
        os.close(self._fd)


class Job:
    """One command or script, with every process that it starts."""

    def __init__(
        self,
        channel: Channel,
        request: dict[str, Any],
        number: int,
        child: children.Child | None = None,
    ) -> None:
        self.channel = channel
        self.request = request
        self.terminal: int | None = None
        self.limit: str | None = None
        self._hits_before = usage.limit_hits()
        self._began = loop.now()
        self.child = child = child or children.start_directly(request) or children.take()
        self._inputs = {child.stdin, child.control}
        self._outputs = [
            Output(channel, frames.STDOUT, child.stdout, request["room"]),
            Output(channel, frames.STDERR, child.stderr, request["room"]),
        ]
        if request.get("control"):
            self._outputs.append(Output(channel, frames.CONTROL, os.dup(child.control), None))
        self._tasks: list[loop.Task] = []
        if "script" in request:
            request["script"]["folder"] = scripts.folder_for(number)

    async def run(self) -> dict[str, Any]:
        if self.request["tty"]:
            self._open_terminal()
        self._tasks.append(loop.Task(self._feed()))
        self._tasks.append(loop.Task(self._announce()))
        await self.child.ended.wait()
        status, used = self.child.status, self.child.usage
        assert used is not None
        report = {
            "signal": os.WTERMSIG(status) if os.WIFSIGNALED(status) else 0,
            "code": os.WEXITSTATUS(status),
            "duration": loop.now() - self._began,
            "cpu_time": used.ru_utime + used.ru_stime,
            "peak_memory": used.ru_maxrss * 1024,
            "killed_for": self.limit,
            "hit": usage.limits_hit(self._hits_before, failed=status != 0),
        }
        if "script" in self.request:
            scripts.keep_new_files(self.request["script"], self.request["cwd"])
        for output in self._outputs:
            await output.flush()
        return report

    def stop(self, limit: str | None = None) -> None:
        """Kill the job's whole tree, unless the job has ended already."""
        children.reap_now()
        if not self.child.ended.is_set:
            self.limit = self.limit or limit
            trees.kill(self.child.tag, self.child.pid, children.pids() - {self.child.pid})
            children.reap_now()

    def clean_up(self) -> None:
        if not self.child.ended.is_set:
            self.stop()
        for task in self._tasks:
            task.cancel()
        for output in self._outputs:
            output.release()
        for fd in self._inputs:
            os.close(fd)

    async def _announce(self) -> None:
        if self.request["room"] is not None:
            # No one waits for the pid or follows the output: wake the host only once.
            due = loop.Event()
            for output in self._outputs:
                output.due = due
            await loop.sleep(_QUICK_SECONDS)
            due.set()
        try:
            await self.channel.send_message({"pid": self.child.pid})
        except ChannelClosed:
            pass

    def _open_terminal(self) -> None:
        self.terminal, other_side, self.request["terminal"] = _open_terminal()
        # While we hold the other side, reading cannot fail for want of a process that has it.
        self._inputs |= {self.terminal, other_side}
        _resize_terminal(self.terminal, *self.request["tty"])
        output = Output(self.channel, frames.STDOUT, os.dup(self.terminal), self.request["room"])
        self._outputs.append(output)

    async def _feed(self) -> None:
        code = await state.gathered(self.channel) if "script" in self.request else b""
        await self._write(self.child.control, job.encode({**self.request, "code": code}))
        self._began = loop.now()
        if self.request["timeout"] is not None:
            self._tasks.append(loop.Task(self._enforce_timeout()))
        while piece := await self.channel.receive():
            if self.terminal is not None:
                await self._write(self.terminal, piece[1] or _END_OF_INPUT)
            elif piece[1]:
                await self._write(self.child.stdin, piece[1])
            elif self.child.stdin in self._inputs:
                self._inputs.remove(self.child.stdin)
                os.close(self.child.stdin)

    async def _write(self, fd: int, data: bytes) -> None:
        try:
            if fd in self._inputs:
                await loop.write(fd, data)
        except OSError:
            pass  # A process need not read its input.

    async def _enforce_timeout(self) -> None:
        await loop.sleep(self.request["timeout"])
        self.stop("timeout")


def choose_folder(request: dict[str, Any]) -> None:
    """An image's WORKDIR may be missing, or closed to the code, as /root is."""
    if (workdir := request.get("workdir")) and linux.may(f"{workdir}/.", os.X_OK):
        request["cwd"] = workdir


async def spawn(channel: Channel, request: dict[str, Any]) -> dict[str, Any]:
    global _started
    choose_folder(request)
    _started += 1
    try:
        current = Job(channel, request, _started)
    except BlockingIOError:
        raise Refusal("pids") from None
    running[request["id"]] = current
    tags[request["id"]] = current.child.tag
    if len(tags) > _REMEMBERED:
        del tags[next(iter(tags))]
    try:
        return await current.run()
    finally:
        del running[request["id"]]
        current.clean_up()
        if not request["last"]:
            loop.Task(_tidy(request))


async def kill(channel: Channel, request: dict[str, Any]) -> None:
    """Signal a job's whole tree. After SIGKILL, the reply means that all of it is dead."""
    current = running.get(request["id"])
    if request.get("limit"):
        if current:
            current.stop(request["limit"])
        return
    tag = current.child.tag if current else tags.get(request["id"])
    if tag is None:
        return
    leader = current.child.pid if current and not current.child.ended.is_set else None
    others = children.pids() - {leader}
    if request["signal"] == signal.SIGKILL:
        trees.kill(tag, leader, others)
        children.reap_now()
    else:
        trees.send_signal(set(trees.members(tag, leader, others)), request["signal"])


async def stop_all(channel: Channel, request: dict[str, Any]) -> None:
    stop_everything(request["limit"])


async def resize(channel: Channel, request: dict[str, Any]) -> None:
    current = running.get(request["id"])
    if current and current.terminal is not None:
        _resize_terminal(current.terminal, request["rows"], request["columns"])


def stop_everything(limit: str) -> None:
    """Kill all code, background processes too, because the sandbox has passed a limit."""
    for current in running.values():
        current.stop(limit)
    trees.kill_all()


async def _tidy(request: dict[str, Any]) -> None:
    await loop.sleep(0)  # The reply goes first.
    if "script" in request:
        scripts.remove(request["script"])
    # A sandbox that has run one job is most often about to be destroyed.
    if _started > 1 and not running and not job.can_start_directly(request):
        children.keep_one_ready()


def _open_terminal() -> tuple[int, int, str]:
    """Our side (non-blocking), the job's side, and the path by which the job opens that."""
    import fcntl

    # Not `openpty`: before 2.33, glibc gives the terminal to the real uid, and the keeper's is 0.
    ours = os.open("/dev/ptmx", os.O_RDWR | os.O_NOCTTY | os.O_NONBLOCK)
    try:
        fcntl.ioctl(ours, _SET_LOCK, bytes(4))
        (number,) = struct.unpack("I", fcntl.ioctl(ours, _GET_NUMBER, bytes(4)))
        path = f"/dev/pts/{number}"
        return ours, os.open(path, os.O_RDWR | os.O_NOCTTY), path
    except OSError:
        os.close(ours)
        raise


def _resize_terminal(terminal: int, rows: int, columns: int) -> None:
    import fcntl
    import termios

    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))
