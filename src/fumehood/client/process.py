"""A process that runs in a sandbox while its caller does something else."""

import asyncio
import codecs
import itertools
import os
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal

from fumehood.client import background
from fumehood.client.background import blocking
from fumehood.client.commands import Command, Data, as_bytes
from fumehood.errors import ConfigError, FumehoodError, SandboxGone
from fumehood.ops import Operation, Reply, Way, processes
from fumehood.result import Result
from fumehood.supervisor.outcome import SIGKILL

# Linux's numbers, whatever the caller's own system.
_SIGNAL_NAMES = """
    HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP TSTP
    TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS
"""
_SIGNALS = {name: number for number, name in enumerate(_SIGNAL_NAMES.split(), start=1)}
_STREAM_NAMES: tuple[Literal["stdout", "stderr"], ...] = ("stdout", "stderr")
_ids = itertools.count()


@dataclass(frozen=True)
class Piece:
    """Some output, as it was written."""

    stream: Literal["stdout", "stderr"]
    data: bytes
    text: str
    """`data` as UTF-8. A character that is split between two pieces comes with the second."""
    skipped: int = 0
    """Bytes before this piece that were dropped, because no one was reading yet."""


class AsyncProcess:
    """Made by `AsyncSandbox.spawn`."""

    def __init__(self, sandbox: object, way: Way, id: str, pid: int, command: Command) -> None:
        self.pid = pid
        """Its process id inside the sandbox."""
        self.command = command
        self._sandbox = sandbox  # A sandbox is closed once nothing refers to it.
        self._id = id
        self._way = way
        self._loop = asyncio.get_running_loop()
        forget = partial(way.tell, processes.Forget(id))
        weakref.finalize(self, background.call_soon, self._loop, os.getpid(), forget).atexit = False

    @property
    def running(self) -> bool:
        return self._way.is_running(self._id)

    async def write(self, data: Data) -> None:
        """Send to its standard input, waiting while it is slow to read."""
        await self._perform(processes.Write(self._id, as_bytes(data, "the input")))

    async def close_stdin(self) -> None:
        await self._perform(processes.Write(self._id, b"", last=True))

    async def kill(self, signal: int | str = "KILL") -> None:
        """Signal it and all that it started. With the default, return once they are all dead."""
        await self._perform(processes.Kill(self._id, _signal_number(signal)))

    async def resize(self, rows: int, columns: int) -> None:
        """Set the size of its terminal, if it was started with `tty=True`."""
        await self._perform(processes.Resize(self._id, rows, columns))

    async def wait(self) -> Result:
        """Wait for it to end. Cancelling the wait leaves it running."""
        return await self._perform(processes.Wait(self._id))

    async def stream(self) -> AsyncIterator[Piece]:
        """Yield its output from the start, with no cap. While you are slow, it waits."""
        read = processes.Read(self._id, new_id())
        decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in _STREAM_NAMES]
        try:
            while pieces := await self._perform(read):
                for stream, data, skipped in pieces:
                    yield Piece(_STREAM_NAMES[stream], data, decoders[stream].decode(data), skipped)
        finally:
            self._way.tell(processes.DropReader(self._id, read.reader))
        for name, decoder in zip(_STREAM_NAMES, decoders, strict=True):
            if rest := decoder.decode(b"", final=True):
                yield Piece(name, b"", rest)

    def __repr__(self) -> str:
        return f"<process {self.pid}, {'running' if self.running else 'ended'}>"

    async def _perform(self, op: Operation[Reply]) -> Reply:
        check_loop(self._loop)
        return await self._way.perform(op)


class Process:
    """Made by `Sandbox.spawn`. The blocking twin of `AsyncProcess`."""

    def __init__(self, process: AsyncProcess) -> None:
        self._async = process
        self.pid = process.pid
        self.command = process.command

    @property
    def running(self) -> bool:
        return self._async.running

    write = blocking(AsyncProcess.write)
    close_stdin = blocking(AsyncProcess.close_stdin)
    kill = blocking(AsyncProcess.kill)
    resize = blocking(AsyncProcess.resize)
    wait = blocking(AsyncProcess.wait)

    def stream(self) -> Iterator[Piece]:
        """Yield its output from the start, with no cap. While you are slow, it waits."""
        return background.iterate(self._async.stream())

    def __repr__(self) -> str:
        return repr(self._async)


def new_id() -> str:
    return str(next(_ids))


async def begin(way: Way, op: Operation[Reply], id: str, is_alive: Callable[[], bool]) -> Reply:
    """Start the process `id`. In another process, a cancellation may come too late to stop that."""
    try:
        return await way.perform(op)
    except asyncio.CancelledError:
        if is_alive():
            with suppress(FumehoodError):
                await way.perform(processes.Abandon(id))
        raise


def check_loop(loop: asyncio.AbstractEventLoop) -> None:
    if asyncio.get_running_loop() is not loop:
        raise SandboxGone(
            "the sandbox belongs to another event loop, or to the process that forked this one;"
            " start a new one here"
        )


def _signal_number(signal: int | str) -> int:
    name = getattr(signal, "name", signal)
    if isinstance(name, str):
        number = _SIGNALS.get(name.upper().removeprefix("SIG"), 0)
    else:
        number = name if type(name) is int else 0
    if not 0 < number <= 64:
        raise ConfigError(f"unknown signal {signal!r}; use a name such as TERM, or {SIGKILL}")
    return number
