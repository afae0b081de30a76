"""The table of a sandbox's processes, with the host's own deadlines and caps.

Callers name a process by an id of their choosing, and pass and get only plain data.
"""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from fumehood.backends.base import WORKSPACE, Ending
from fumehood.errors import RateLimited
from fumehood.options import Options
from fumehood.result import Result
from fumehood.supervisor import outcome
from fumehood.supervisor.clock import Timer
from fumehood.supervisor.link import Link
from fumehood.supervisor.output import Output
from fumehood.wire import frames
from fumehood.wire.channels import ChannelClosed

KILL_SECONDS = 5.0
"""How long the guest has to confirm a kill, before the host destroys the whole sandbox."""
SERVICE_PREFIX = "service-"
"""Of the ids of `setup` and `services`."""
_GUEST_GOES_FIRST_SECONDS = 0.25

_STREAMS = {frames.STDOUT: 0, frames.STDERR: 1}
_NO_ROOM = b"fumehood: the sandbox has no room for another process\n"


@dataclass(frozen=True, kw_only=True)
class Launch:
    """What to start. `program` has one key: "shell", "argv" or "script"."""

    program: dict[str, Any]
    code: bytes = b""
    cwd: str = WORKSPACE
    """Empty where the user named none."""
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    stdin: bytes | None = b""
    """All of the input, or None to leave it open."""
    timeout: float | None = None
    tty: tuple[int, int] | None = None
    last: bool = False
    """Whether the sandbox ends with it, and has room for one more process until then."""

    def size(self) -> int:
        """Roughly, in bytes."""
        return len(self.code) + len(self.stdin or b"") + len(repr((self.program, self.env)))

    def words(self) -> str:
        """The command as the caller wrote it."""
        if "argv" in self.program:
            return str(self.program["argv"][0])
        if "shell" in self.program:
            return str(self.program["shell"])
        is_node = self.program["script"]["language"] == "javascript"
        return "node" if is_node else self.code.decode(errors="replace")


class Running:
    """One process, from its request to its result."""

    _OP = "processes.spawn"

    def __init__(
        self, link: Link, options: Options, id: str, launch: Launch, *, followable: bool
    ) -> None:
        self.id = id
        self.launch = launch
        self.pid = 0
        self.alone = True
        self.started = asyncio.Event()
        holding = None
        if options.owner:
            from fumehood.supervisor.holdings import Holding

            holding = Holding(options.owner, launch.size())
        self.output = Output(options.max_output, followable=followable, holding=holding)
        self._link = link
        self._stored = options.stored
        self._owns_host = not options.owner  # What a server has installed is not a key's to learn.
        self._hits_before = {} if link.untouched else link.limit_hits()
        self._network_mark = link.attempts.mark()
        self._began = link.clock.time()
        self._overdue = False
        self._timer: Timer | None = None
        self._writing = asyncio.Lock()
        self._input_ended = False
        # Queued before the request wakes the stream's writer, so that both leave in one write.
        self._feeding = link.loop.create_task(self._feed())
        try:
            self._channel = link.open(
                self._OP,
                id=id,
                cwd=launch.cwd or WORKSPACE,
                workdir=None if launch.cwd or options.workspace else link.boundary.workdir,
                env=link.environment({**options.env, **launch.env}),
                timeout=launch.timeout,
                tty=launch.tty,
                last=launch.last,
                # One byte past the cap shows that there was more.
                room=None if followable else options.max_output + 1,
                **launch.program,
            )
        except BaseException:
            self._feeding.cancel()
            raise
        self._arm(KILL_SECONDS)
        self.result = link.loop.create_task(self._follow())

    async def write(self, data: bytes, *, last: bool = False) -> None:
        """Input for a process that has ended, or stopped reading, is dropped."""
        await asyncio.wait([self._feeding])
        await self._write(data, last=last)

    async def kill(self, signal: int) -> None:
        if signal == outcome.SIGKILL:
            self.output.drain()
        if self._link.paused:
            self._link.tell("processes.kill", id=self.id, signal=signal)  # It acts at the resume.
            return
        with self._link.patience(KILL_SECONDS):
            await self._link.call("processes.kill", id=self.id, signal=signal)
            if signal == outcome.SIGKILL:
                await asyncio.wait([self.result])

    async def _write(self, data: bytes, *, last: bool) -> None:
        async with self._writing:
            with suppress(ChannelClosed):
                await self._channel.send(data, frames.STDIN)
                if last and not self._input_ended:
                    self._input_ended = True
                    self._channel.end(frames.STDIN)

    async def _feed(self) -> None:
        if "script" in self.launch.program:
            with suppress(ChannelClosed):
                await self._channel.send(self.launch.code, frames.CODE)
            self._channel.end(frames.CODE)
        if self.launch.stdin is not None:
            await self._write(self.launch.stdin, last=True)

    async def _follow(self) -> Result:
        try:
            while piece := await self._channel.receive():
                lane, data = piece
                if lane in _STREAMS:
                    await self.output.append(_STREAMS[lane], data)
                elif lane == frames.CONTROL:
                    self._hear_control(data)
                elif lane == frames.MESSAGE and not self.started.is_set():
                    self._hear_start(data)
            result = await self._conclude()
            attempts = self._link.attempts.since(self._network_mark)
            return replace(result, network=attempts) if attempts else result
        finally:
            if self._timer:
                self._timer.cancel()
            self._feeding.cancel()
            self._channel.close()
            self.started.set()
            self.output.end()

    def _hear_control(self, data: bytes) -> None:
        """Only an interpreter's cell has anything to say on this lane."""

    def _hear_start(self, message: bytes) -> None:
        with suppress(frames.ProtocolError):
            pid = frames.decode_message(message).get("pid")
            self.pid = pid if type(pid) is int and 0 < pid < 1 << 32 else 0
        self.started.set()
        if not self._overdue:
            self._arm(_GUEST_GOES_FIRST_SECONDS)

    def _arm(self, slack: float) -> None:
        if self._timer:
            self._timer.cancel()
        if self.launch.timeout is not None:
            self._timer = self._link.clock.call_later(self.launch.timeout + slack, self._time_is_up)

    def _time_is_up(self) -> None:
        """The guest should have acted by now. Tell it to, and then stop relying on it."""
        self._overdue = True
        self.output.drain()
        if self._link.alive and not self._channel.closed:
            self._link.tell("processes.kill", id=self.id, limit="timeout")
            unconfirmed = Ending("it did not confirm a kill in time")
            self._timer = self._link.clock.call_later(KILL_SECONDS, self._link.abort, unconfirmed)

    async def _conclude(self) -> Result:
        report = self._channel.reply
        if report is None:
            report = await self._report_for_lost_sandbox()
        elif "error" in report:
            crowded = report["error"] == "pids"
            failure = f"fumehood: the process did not start: {str(report['error'])[:40]!r}\n"
            await self.output.append(1, _NO_ROOM if crowded else failure.encode())
            report = {"code": 126, "hit": ["pids"] if crowded else []}
        if report.get("code") and self._owns_host:
            stderr = bytes(self.output.stderr.head[-512:])
            is_hidden = self._link.boundary.hides_command
            note = outcome.hidden_command_note(report, self.launch.words(), stderr, is_hidden)
            # Whole or not at all, so that the tools can keep it from a model.
            if note and self.output.stderr.total + len(note) <= self.output.stderr.cap:
                await self.output.append(1, note)
        if (disk := self._link.boundary.disk) and self._link.alive:
            await disk.settle()  # Or the next command would pay for what this one wrote.
        hits = self._link.limit_hits()
        return outcome.build(
            report,
            stdout=self.output.stdout.finish(),
            stderr=self.output.stderr.finish(),
            truncated=self.output.truncated,
            elapsed=self._link.clock.time() - self._began,
            hit=[limit for limit in hits if hits[limit] > self._hits_before.get(limit, 0)],
            alone=self.alone,
            stored=self._stored,
            guarded=disk is not None,
        )

    async def _report_for_lost_sandbox(self) -> dict[str, Any]:
        """A limit that took the whole sandbox is still the code's failure, and so a result."""
        limit = (self._link.ending and self._link.ending.limit) or (self._overdue and "timeout")
        if not limit:
            raise self._link.gone()
        await self._link.close()
        return {"signal": outcome.SIGKILL, "killed_for": limit}


class ProcessTable:
    def __init__(self, link: Link, options: Options) -> None:
        self._link = link
        self._options = options
        self._known: dict[str, Running] = {}
        self._live: set[Running] = set()
        link.after_end(self._drain_all)
        self.turns = asyncio.Semaphore(options.max_processes)
        """Held for each call that `max_processes` counts."""

    async def execute(self, id: str, launch: Launch) -> Result:
        """Run to the end. If cancelled, kill the whole tree first."""
        async with self.turns:
            process = self._start(id, launch, followable=False)
            try:
                return await self._result(process)
            except asyncio.CancelledError:
                await _kill_quietly(process)
                raise

    async def spawn(self, id: str, launch: Launch) -> int:
        """Start a process, unless `id` has been started already, and return its pid."""
        if id not in self._known:
            self._known[id] = self._start(id, launch, followable=True)
        process = self._known[id]
        try:
            with self._link.patience():
                await process.started.wait()
            if not process.pid:
                await asyncio.shield(process.result)
        except BaseException:
            self.forget(id)
            await _kill_quietly(process)
            raise
        return process.pid

    def start_as(
        self, kind: Callable[..., Running], id: str, launch: Launch, *, followable: bool
    ) -> Running:
        """Start another kind of `Running`, known by `id` until it is forgotten."""
        self._known[id] = self._start(id, launch, followable=followable, kind=kind)
        return self._known[id]

    def find(self, id: str) -> Running:
        return self._known[id]

    def is_running(self, id: str) -> bool:
        return not self._known[id].result.done()

    async def write(self, id: str, data: bytes, *, last: bool = False) -> None:
        await self._known[id].write(data, last=last)
        if not self._link.alive:
            raise self._link.gone()

    async def read(self, id: str, reader: str) -> list[tuple[int, bytes, int]]:
        process = self._known[id]
        pieces = await process.output.read(reader)
        if not pieces:
            await asyncio.shield(process.result)  # So that a lost sandbox is not a quiet end.
        return pieces

    def drop_reader(self, id: str, reader: str) -> None:
        if id in self._known:
            self._known[id].output.drop_reader(reader)

    async def wait(self, id: str) -> Result:
        process = self._known[id]
        process.output.stop_expecting()
        return await self._result(process)

    async def kill(self, id: str, signal: int) -> None:
        await self._known[id].kill(signal)

    async def resize(self, id: str, rows: int, columns: int) -> None:
        await self._link.call("processes.resize", id=id, rows=rows, columns=columns)

    def forget(self, id: str) -> None:
        """No one will ask about this process again. It runs on."""
        self._known.pop(id, None)

    async def _result(self, process: Running) -> Result:
        result = await asyncio.shield(process.result)
        if self._link.recording:
            await self._link.recording.settle()
        return result

    def _drain_all(self) -> None:
        """A paused reader must not keep the news of the sandbox's end from those who wait."""
        for process in self._live:
            process.output.drain()

    def _start(
        self, id: str, launch: Launch, *, followable: bool, kind: Callable[..., Running] = Running
    ) -> Running:
        most = self._options.process_ceiling
        if most and sum(map(_is_a_command, self._live)) >= most:
            raise RateLimited(
                f"this key may run {most:g} commands at once in a sandbox (max_processes); end one"
            )
        start = partial(kind, self._link, self._options, id, launch, followable=followable)
        recording = self._link.recording
        process = recording.run(start, launch, followable) if recording else start()
        for other in self._live:
            other.alone = process.alone = False
        self._live.add(process)

        def ended(result: asyncio.Task[Result]) -> None:
            self._live.discard(process)
            if not result.cancelled():
                result.exception()  # Or asyncio would complain of one that no one waited for.

        process.result.add_done_callback(ended)
        return process


def _is_a_command(process: Running) -> bool:
    return not (process.result.done() or process.id.startswith(SERVICE_PREFIX))


async def _kill_quietly(process: Running) -> None:
    if not process.result.done():
        with suppress(Exception):
            await process.kill(outcome.SIGKILL)
