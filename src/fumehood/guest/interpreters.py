"""Keeps an interpreter for each context, and runs cells in it. `drivers` describes their protocol.

A `run` channel is like a `spawn` channel, with the driver's answer on the control lane. The
supervisor sends one cell at a time to a context.
"""

from __future__ import annotations

import os
from binascii import hexlify

from ..shared import linux
from ..shared.linux import signal
from ..wire import frames
from ..wire.channels import ChannelClosed
from . import children, job, loop, processes, python_main, state, trees, usage
from .state import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..wire.channels import Channel

_TICKS = os.sysconf("SC_CLK_TCK")
_SETTLE_SECONDS = 0.05  # A driver that has not begun its cell would miss an interrupt.
_MOST_LATE = 64 << 10
_BASH_CELL = (
    b"if __fumehood_begin $'%s'; then builtin . \"$__fumehood_file\" </dev/null 2>&251;"
    b' else builtin eval "$__fumehood_code" </dev/null 2>&251; fi\n'
)

_drivers: dict[str, str] = {}
_interpreters: dict[tuple[str, str], Interpreter] = {}


class Interpreter:
    """The guest's end of one interpreter's process."""

    def __init__(self, language: str, request: dict[str, Any]) -> None:
        self.language = language
        self.child = child = children.take()
        self.cell: Cell | None = None
        self.cpu_time = 0.0
        self._has_peak = True
        self._copies = state.copies
        self._tables: dict[str, int] = {}
        self._env: dict[str, str] = request["env"]
        os.close(child.stdin)
        self.late = {child.stdout: bytearray(), child.stderr: bytearray()}
        """The end of what was written since the last cell."""
        self._idlers: list[loop.Task] = []
        start = {"language": language, "driver": _drivers[language]}
        self._unsent = job.encode({**start, "env": request["env"], "cwd": request["cwd"]})
        if language == "bash":
            self._unsent += b'eval "$FUMEHOOD_DRIVER"\n'
        loop.Task(self._watch())

    async def _watch(self) -> None:
        await self.child.ended.wait()
        if self.cell:
            self.cell.over.set()

    def message_for(self, code: bytes, room: int, env: dict[str, str]) -> bytes:
        first, self._unsent = self._unsent, b""
        news = self._news(env)
        if self.language != "bash":
            words = [b"%d %d" % (len(code), room), *map(hexlify, news)]
            if self.language == "python" and self._copies != state.copies:
                self._copies = state.copies
                words.append(b"!" + hexlify(python_main.RESEED.encode()))
            return b"%s%s\n%s" % (first, b" ".join(words), code)
        for word in news:
            first += b"builtin %s $'%s'; " % (
                b"export" if b"=" in word else b"unset",
                _quoted(word),
            )
        return first + _BASH_CELL % _quoted(code)

    def _news(self, env: dict[str, str]) -> list[bytes]:
        """NAME=VALUE for each variable that the host has changed, or NAME if it is gone."""
        before, self._env = self._env, env
        changed = [f"{name}={value}" for name, value in env.items() if before.get(name) != value]
        return [os.fsencode(word) for word in (*changed, *(before.keys() - env.keys()))]

    def rest(self) -> None:
        """Output between cells goes with the next, and its writers must not be left waiting."""
        self.cell = None
        self._idlers = [loop.Task(_keep(fd, kept)) for fd, kept in self.late.items()]

    def wake(self) -> None:
        while self._idlers:
            self._idlers.pop().cancel()

    def kill(self) -> None:
        """Kill it, with all that any of its cells started."""
        children.reap_now()
        leader = None if self.child.ended.is_set else self.child.pid
        trees.kill(self.child.tag, leader, children.pids() - {leader})
        children.reap_now()

    def close(self) -> None:
        self.wake()
        self.kill()
        for fd in (*self.child.descriptors()[1:], *self._tables.values()):
            os.close(fd)

    def measure(self) -> dict[str, float]:
        """The CPU time since the last cell, and the most memory so far."""
        before = self.cpu_time
        if used := self.child.usage:
            self.cpu_time, peak = used.ru_utime + used.ru_stime, used.ru_maxrss
        else:
            fields = self._table("stat").rpartition(b")")[2].split()
            self.cpu_time = sum(map(int, fields[11:15])) / _TICKS
            peak = self._has_peak and linux.counter_in(self._table("status"), b"VmHWM:")
            self._has_peak = bool(peak)  # gVisor keeps none, and is slow to say so.
        return {"cpu_time": self.cpu_time - before, "peak_memory": peak * 1024}

    def _table(self, name: str) -> bytes:
        """A file of /proc about it. It stays open, since opening costs more than reading."""
        try:
            if name not in self._tables:
                self._tables[name] = os.open(f"/proc/{self.child.pid}/{name}", os.O_RDONLY)
            return os.pread(self._tables[name], 4096, 0)
        except OSError:
            return b""


class CellOutput(processes.Output):
    """An interpreter's output, for as long as one cell runs."""

    def __init__(
        self, channel: Channel, lane: int, fd: int, room: int | None, late: bytearray
    ) -> None:
        super().__init__(channel, lane, fd, room)
        # It must leave room for the cell's own.
        self._late = bytes(late if room is None else late[-(room // 2) - 1 :])
        late.clear()

    async def _pump(self) -> None:
        if self._late:
            self._idle.clear()
            await self._send(self._late)
            self._idle.set()
        await super()._pump()

    def release(self) -> None:
        self._task.cancel()  # The pipe is the interpreter's, and outlasts the cell.


class Cell(processes.Job):
    """A job whose process was there before it, and should be there afterwards."""

    def __init__(self, channel: Channel, request: dict[str, Any], interpreter: Interpreter) -> None:
        self.channel = channel
        self.request = request
        self.terminal = None
        self.limit = None
        self.child = child = interpreter.child
        self.exit_code: int | None = None
        self._interpreter = interpreter
        self.over = loop.Event()
        self._interrupted = False
        self._last_words = b""
        self._hits_before = usage.limit_hits()
        self._earlier = set(os.listdir("/proc"))
        self._began = loop.now()
        self._inputs = {child.control}
        self._outputs = [
            CellOutput(channel, lane, fd, request["room"], interpreter.late[fd])
            for lane, fd in ((frames.STDOUT, child.stdout), (frames.STDERR, child.stderr))
        ]
        self._tasks = [loop.Task(step()) for step in (self._feed, self._relay)]

    async def run(self) -> dict[str, Any]:
        await self.over.wait()
        self._cancel_tasks()
        ended = self.exit_code is None or self.child.ended.is_set
        status = self.child.status if ended else 0
        code = os.WEXITSTATUS(status) if ended else self.exit_code
        report = {
            "signal": os.WTERMSIG(status) if os.WIFSIGNALED(status) else 0,
            "code": code,
            "duration": loop.now() - self._began,
            "killed_for": self.limit,
            "hit": usage.limits_hit(self._hits_before, failed=bool(status or code)),
            "ended": ended,
            **self._interpreter.measure(),
        }
        if ended:
            self._interpreter.kill()
        elif self._interrupted:
            self._kill_offspring()
        for output in self._outputs:
            await output.flush()
        await self.channel.send(self._last_words, frames.CONTROL)
        return report

    def interrupt(self, limit: str | None = None) -> None:
        if not self._interrupted and not self.over.is_set:
            self._interrupted = True
            self.limit = self.limit or limit
            self._tasks.append(loop.Task(self._insist()))

    def clean_up(self) -> None:
        self._cancel_tasks()
        for output in self._outputs:
            output.release()

    def _cancel_tasks(self) -> None:
        while self._tasks:
            self._tasks.pop().cancel()

    async def _feed(self) -> None:
        code = await state.gathered(self.channel)
        room, env = self.request["text_room"], self.request["env"]
        message = self._interpreter.message_for(code, room, env)
        await self._write(self.child.control, message)
        self._began = loop.now()
        timeout = self.request["timeout"]
        if timeout is not None:
            # The host starts its own clock at this message. A quick cell need not wake it for that.
            await loop.sleep(min(timeout, _SETTLE_SECONDS))
            self._tasks.append(loop.Task(self._announce()))
            await loop.sleep(self._began + timeout - loop.now())
            self.interrupt("timeout")

    async def _announce(self) -> None:
        try:
            await self.channel.send_message({"pid": self.child.pid})
        except ChannelClosed:
            pass

    async def _relay(self) -> None:
        """Pass the driver's lines on, up to the one that ends the cell."""
        line = b""  # The start of the line that is coming.
        while data := await loop.read(self.child.control):
            *whole, line = (line + data).split(b"\n")
            line = line[:16]
            if whole and whole[-1].startswith(b"= ") and whole[-1][2:5].isdigit():
                self.exit_code = int(whole[-1][2:5])
                self._last_words = data  # They go in one write with the report.
                self.over.set()
                return
            try:
                await self.channel.send(data, frames.CONTROL)
            except ChannelClosed:
                return

    async def _insist(self) -> None:
        """Interrupt; then kill what the cell started and interrupt again; then kill everything."""
        grace = self.request["grace"]
        await loop.sleep(self._began + _SETTLE_SECONDS - loop.now())
        spared = self._spared()
        offspring = trees.members(self.child.tag, None, spared)
        trees.send_signal({self.child.pid}, signal.SIGINT)
        trees.send_signal(set(offspring), signal.SIGINT)
        await loop.sleep(grace / 3)
        self._kill_offspring()
        trees.send_signal({self.child.pid}, signal.SIGINT)
        await loop.sleep(grace * 2 / 3)
        self.stop()

    def _spared(self) -> set[int]:
        """The interpreter, and what earlier cells left running, with all that has come of it."""
        family = trees.members(self.child.tag, self.child.pid, children.pids() - {self.child.pid})
        older = {pid for pid in family if str(pid) in self._earlier} - {self.child.pid}
        while younger := {pid for pid, it in family.items() if it.parent in older} - older:
            older |= younger
        return older | children.pids()

    def _kill_offspring(self) -> None:
        trees.send_signal({self.child.pid}, signal.SIGSTOP)  # Or a pool would replace its workers.
        trees.kill(self.child.tag, None, self._spared())
        trees.send_signal({self.child.pid}, signal.SIGCONT)


async def run(channel: Channel, request: dict[str, Any]) -> dict[str, Any]:
    processes.choose_folder(request)
    language = request["script"]["language"]
    key = (language, request["context"])
    if request["driver"]:
        _drivers[language] = request["driver"]
    if key in _interpreters and _interpreters[key].child.ended.is_set:
        _interpreters.pop(key).close()
    fresh = key not in _interpreters
    if fresh:
        try:
            _interpreters[key] = Interpreter(language, request)
        except BlockingIOError:
            raise Refusal("pids") from None
    interpreter = _interpreters[key]
    interpreter.wake()
    cell = interpreter.cell = processes.running[request["id"]] = Cell(channel, request, interpreter)
    try:
        return {**await cell.run(), "fresh": fresh}
    finally:
        del processes.running[request["id"]]
        cell.clean_up()
        if cell.exit_code is None or interpreter.child.ended.is_set:
            _interpreters.pop(key).close()
        else:
            interpreter.rest()


async def interrupt(channel: Channel, request: dict[str, Any]) -> None:
    cell = processes.running.get(request["id"])
    if isinstance(cell, Cell):
        cell.interrupt()


async def reset(channel: Channel, request: dict[str, Any]) -> None:
    for language in request["languages"]:
        key = (language, request["context"])
        if key in _interpreters and _interpreters[key].cell:
            _interpreters[key].kill()  # Its cell sees to the rest.
        elif key in _interpreters:
            _interpreters.pop(key).close()


def _quoted(text: bytes) -> bytes:
    """For the inside of Bash's $'...'."""
    return text.replace(b"\\", b"\\\\").replace(b"'", b"\\'").replace(b"\n", b"\\n")


async def _keep(fd: int, kept: bytearray) -> None:
    while data := await loop.read(fd):
        kept += data
        del kept[:-_MOST_LATE]
