"""The table of a sandbox's processes, with the host's own deadlines and caps."""

import asyncio
import itertools
import os
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

from fumehood.backends.base import WORKSPACE, Ending
from fumehood.errors import RateLimited
from fumehood.ops.processes import Launch, ProcessInfo
from fumehood.options import Options
from fumehood.result import Result
from fumehood.supervisor import outcome
from fumehood.supervisor.clock import Timer
from fumehood.supervisor.guest_connection import GuestConnection
from fumehood.supervisor.outcome import Holding, Output
from fumehood.tasks import Tasks
from fumehood.wire import frames
from fumehood.wire.channels import ChannelClosed

KILL_SECONDS = 5.0
"""How long the guest has to confirm a kill, before the host destroys the whole sandbox."""
SERVICE_PREFIX = "service-"
"""Of the ids of `setup` and `services`."""
_MOST_UNCLAIMED = 16
_GUEST_GOES_FIRST_SECONDS = 0.25

_STREAMS = {frames.STDOUT: 0, frames.STDERR: 1}
_NO_ROOM = b"fumehood: the sandbox has no room for another process\n"


class Running:
    """One process, from its request to its result."""

    _OP = "processes.spawn"
    is_cell = False
    was_interrupted = False
    """Only of a cell, whose result would pass for that of one which raised."""

    def __init__(
        self, guest: GuestConnection, options: Options, id: str, launch: Launch, *, followable: bool
    ) -> None:
        self.id = id
        self.launch = launch
        self.pid = 0
        self.alone = True
        self.holders = 0
        """The callers that will hear of its end."""
        self.started = asyncio.Event()
        holding = None
        if options.owner:
            holding = Holding(options.owner, launch.size())
        self.output = Output(options.max_output, followable=followable, holding=holding)
        self._said = Output(0, followable=True, holding=holding)
        """On its control socket. None of that is dropped while the process lives."""
        self._said.add_reader("")
        self._guest = guest
        self._options = options
        self._hits_before = {} if guest.untouched else guest.limit_hits()
        self._network_mark = guest.attempts.mark()
        self._began = guest.clock.time()
        self._overdue = False
        self._timer: Timer | None = None
        self._writing = asyncio.Lock()
        self._input_ended = False
        env = guest.environment(own := {**options.env, **launch.env})
        for name in guest.boundary.variables.keys() - own if launch.user else ():
            del env[name]  # They describe the sandbox's usual user.
        # Queued before the request wakes the stream's writer, so that both leave in one write.
        self._feeding = guest.loop.create_task(self._feed())
        try:
            self._channel = guest.open(
                self._OP,
                id=id,
                cwd=launch.cwd or WORKSPACE,
                workdir=None if launch.cwd or options.workspace else guest.boundary.workdir,
                env=env,
                timeout=launch.timeout,
                tty=launch.tty,
                last=launch.last,
                control=launch.control,
                user=launch.user,
                bare=launch.bare,
                # One byte past the cap shows that there was more.
                room=None if followable else options.max_output + 1,
                **launch.program,
            )
        except BaseException:
            self._feeding.cancel()
            raise
        self._arm(KILL_SECONDS)
        self.result = guest.loop.create_task(self._follow())

    async def write(self, data: bytes, *, last: bool = False) -> None:
        """Input for a process that has ended, or stopped reading, is dropped."""
        if not self._feeding.done():
            await asyncio.wait([self._feeding])
        await self._write(data, last=last)
        if not self._guest.alive:
            raise self._guest.gone()

    async def read(self, reader: str) -> list[tuple[int, bytes, int]]:
        pieces = await self.output.read(reader)
        if not pieces:
            await asyncio.shield(self.result)  # So that a lost sandbox is not a quiet end.
        return pieces

    async def listen(self) -> bytes:
        return b"".join(data for _, data, _ in await self._said.read(""))

    def drain(self) -> None:
        self.output.drain()
        self._said.drain()

    async def wait(self) -> Result:
        self.output.stop_expecting()
        result = await asyncio.shield(self.result)
        if self._guest.recording:
            await self._guest.recording.settle()
        return result

    async def resize(self, rows: int, columns: int) -> None:
        await self._guest.call("processes.resize", id=self.id, rows=rows, columns=columns)

    def describe(self, id: str) -> ProcessInfo:
        return ProcessInfo(
            id,
            self.id,
            self.pid,
            replace(self.launch, env={}, stdin=None),
            running=not self.result.done(),
            takes_input=self.launch.stdin is None and not self._input_ended,
            written=(self.output.stdout.total, self.output.stderr.total),
        )

    async def kill(self, signal: int) -> None:
        if signal == outcome.SIGKILL:
            self.drain()
        if self._guest.paused:
            self._guest.tell("processes.kill", id=self.id, signal=signal)  # It acts at the resume.
            return
        with self._guest.patience(KILL_SECONDS):
            await self._guest.call("processes.kill", id=self.id, signal=signal)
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
                elif lane == frames.CONTROL and self.launch.control and not self.is_cell:
                    await self._said.append(0, data)
                elif lane == frames.CONTROL:
                    self._hear_control(data)
                elif lane == frames.MESSAGE and not self.started.is_set():
                    self._hear_start(data)
            result = await self._conclude()
            attempts = self._guest.attempts.since(self._network_mark)
            return replace(result, network=attempts) if attempts else result
        finally:
            if self._timer:
                self._timer.cancel()
            self._feeding.cancel()
            self._channel.close()
            self.started.set()
            self.output.end()
            self._said.end()

    def _hear_control(self, data: bytes) -> None:
        """An interpreter's cell answers on this lane."""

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
            self._timer = self._guest.clock.call_later(
                self.launch.timeout + slack, self._time_is_up
            )

    def _time_is_up(self) -> None:
        """The guest should have acted by now. Tell it to, and then stop relying on it."""
        self._overdue = True
        self.drain()
        if self._guest.alive and not self._channel.closed:
            self._guest.tell("processes.kill", id=self.id, limit="timeout")
            unconfirmed = Ending("it did not confirm a kill in time")
            self._timer = self._guest.clock.call_later(KILL_SECONDS, self._guest.abort, unconfirmed)

    async def _conclude(self) -> Result:
        report = self._channel.reply
        if report is None:
            report = await self._report_for_lost_sandbox()
        elif "error" in report:
            crowded = report["error"] == "pids"
            failure = f"fumehood: the process did not start: {str(report['error'])[:40]!r}\n"
            await self.output.append(1, _NO_ROOM if crowded else failure.encode())
            report = {"code": 126, "hit": ["pids"] if crowded else []}
        if report.get("code"):
            stderr = bytes(self.output.stderr.head[-512:])
            note = outcome.refusal_note(stderr, self._options)
            if not (note or self._options.owner):  # What a server has is not a key's to learn.
                is_hidden = self._guest.boundary.hides_command
                note = outcome.hidden_command_note(report, self.launch.words(), stderr, is_hidden)
            # Whole or not at all, so that the tools can keep it from a model.
            if note and self.output.stderr.total + len(note) <= self.output.stderr.cap:
                await self.output.append(1, note)
        if (disk := self._guest.boundary.disk) and self._guest.alive:
            await disk.settle()  # Or the next command would pay for what this one wrote.
        hits = self._guest.limit_hits()
        return outcome.build(
            report,
            stdout=self.output.stdout.finish(),
            stderr=self.output.stderr.finish(),
            truncated=self.output.truncated,
            elapsed=self._guest.clock.time() - self._began,
            hit=[limit for limit in hits if hits[limit] > self._hits_before.get(limit, 0)],
            alone=self.alone,
            stored=self._options.stored,
            guarded=disk is not None,
        )

    async def _report_for_lost_sandbox(self) -> dict[str, Any]:
        """A limit that took the whole sandbox is still the code's failure, and so a result."""
        limit = (self._guest.ending and self._guest.ending.limit) or (self._overdue and "timeout")
        if not limit:
            raise self._guest.gone()
        await self._guest.close()
        return {"signal": outcome.SIGKILL, "killed_for": limit}


class ProcessTable:
    """All that runs in one sandbox, whoever started it."""

    def __init__(self, guest: GuestConnection, options: Options) -> None:
        self.turns = asyncio.Semaphore(options.max_processes)
        """Held for each call that `max_processes` counts."""
        self.listed: list[Running] = []
        """What callers have spawned, while it runs."""
        self.unclaimed: deque[Running] = deque(maxlen=_MOST_UNCLAIMED)
        """Those of them that ended with no caller to hear of it."""
        self._guest = guest
        self.options = options
        self._live: set[Running] = set()
        # From a random start, since a machine that is started from memory has older ones.
        self._ids = itertools.count(int.from_bytes(os.urandom(7)))
        self._withdrawing = Tasks()
        guest.after_end(self._drain_all)

    def follow(self, options: Options) -> None:
        """For what starts from now on."""
        more, self.options = options.max_processes - self.options.max_processes, options
        for _ in range(more):
            self.turns.release()
        for _ in range(-more):
            self._withdrawing.start(self.turns.acquire())

    async def execute(self, launch: Launch) -> Result:
        """Run to the end. If cancelled, kill the whole tree first."""
        async with self.turns:
            process = self.start(launch, followable=False)
            try:
                return await process.wait()
            except asyncio.CancelledError:
                await _kill_quietly(process)
                raise

    async def spawn(self, launch: Launch, prefix: str = "") -> Running:
        """Start a process, and wait until it has a pid or has failed."""
        process = self.start(launch, followable=True, prefix=prefix)
        try:
            with self._guest.patience():
                await process.started.wait()
            if not process.pid:
                await asyncio.shield(process.result)
        except BaseException:
            await _kill_quietly(process)
            raise
        return process

    def enlist(self, process: Running, *, keep: bool) -> None:
        def ended(_: object) -> None:
            self.listed.remove(process)
            if keep and not process.holders and self._guest.alive:
                self.unclaimed.append(process)

        self.listed.append(process)
        process.result.add_done_callback(ended)

    def _drain_all(self) -> None:
        """A paused reader must not keep the news of the sandbox's end from those who wait."""
        for process in self._live:
            process.drain()
        self.unclaimed.clear()

    def start(
        self,
        launch: Launch,
        *,
        followable: bool,
        kind: Callable[..., Running] = Running,
        prefix: str = "",
    ) -> Running:
        most = self.options.process_ceiling
        if most and sum(map(_is_a_command, self._live)) >= most:
            raise RateLimited(
                f"this key may run {most:g} commands at once in a sandbox (max_processes); end one"
            )
        id = f"{prefix}{next(self._ids):x}"
        start = partial(kind, self._guest, self.options, id, launch, followable=followable)
        recording = self._guest.recording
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


@cache
def driver(name: str) -> str:
    """The text of a file in `guest/drivers`."""
    path = os.path.join(os.path.dirname(os.path.dirname(__file__)), "guest", "drivers", name)
    with open(path, encoding="utf-8") as file:
        return file.read()
