"""The client of a sandbox's interpreters: what `run` and `reset_context` do."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import EllipsisType
from typing import Any

from fumehood.client import background, commands
from fumehood.client.commands import Data, Script
from fumehood.client.handle import Handle
from fumehood.client.process import AsyncProcess, Piece, begin, new_id
from fumehood.errors import ConfigError, SandboxGone
from fumehood.ops import Way, processes
from fumehood.result import Result
from fumehood.supervisor.outcome import SIGKILL

_MAX_NAME = 200


class Call:
    """One cell, checked and ready to run."""

    def __init__(
        self,
        sandbox: Handle,
        code: str | bytes,
        language: str,
        context: str | None,
        timeout: float | str | EllipsisType | None,
        files: Mapping[str, Data] | None,
        on_output: Callable[[Piece], object] | None,
    ) -> None:
        timeout = sandbox.options.timeout if timeout is ... else timeout
        cwd = None if files is None else "."  # Where files go, and not the image's WORKDIR.
        script = Script(code, language)
        self._launch = commands.prepare(script, cwd=cwd, stdin=None, timeout=timeout)
        if commands.language_name(language) == "bash" and b"\0" in self._launch.code:
            raise ConfigError("Bash code cannot hold a NUL character; send such data as a file")
        if on_output is not None and not callable(on_output):
            raise ConfigError("on_output must be a function that takes each piece of output")
        self._files = commands.prepare_files(files, sandbox.options.max_file)
        self._context = _context_name(context)
        self._sandbox = sandbox
        self._on_output = on_output
        self._id = new_id()
        self._pieces: Any = None
        self._way: Way | None = None
        self._unread = False

    async def run(self) -> Result:
        try:
            await self._start()
            while self._on_output and (piece := await anext(self._pieces, None)):
                if inspect.isawaitable(waiting := self._on_output(piece)):
                    await waiting
            return await self._wait()
        finally:
            await self._finish()

    def run_blocking(self) -> Result:
        """`on_output` is called in this thread, so it may block, and may use the sandbox."""
        if self._on_output is None:
            return background.call(self.run())
        if inspect.iscoroutinefunction(self._on_output):
            raise ConfigError("on_output is async; use a plain function, or AsyncSandbox")
        try:
            background.call(self._start())
            for piece in background.iterate(self._pieces):
                self._on_output(piece)
            return background.call(self._wait())
        finally:
            background.call(self._finish())

    async def _start(self) -> None:
        await self._sandbox.send_files(self._files)
        sandbox, followable = self._sandbox, self._on_output is not None
        way = self._way = sandbox.way()
        start = processes.StartCell(self._id, self._context, self._launch, followable)
        await begin(way, start, self._id, lambda: sandbox.alive)
        self._unread = True
        if followable:
            process = AsyncProcess(sandbox, way, self._id, 0, "")
            self._pieces = process.stream()
            self._process = process  # The table forgets a process that nothing refers to.

    async def _wait(self) -> Result:
        assert self._way
        result = await self._way.perform(processes.Wait(self._id))
        self._unread = False
        return result

    async def _finish(self) -> None:
        """If the caller has given up, stop the cell."""
        if (way := self._way) is None:
            return
        try:
            if self._unread:
                with suppress(SandboxGone):
                    await way.perform(processes.Kill(self._id, SIGKILL))
        finally:
            way.tell(processes.Forget(self._id))
            if self._pieces:
                await self._pieces.aclose()


async def reset(sandbox: Handle, context: str | None, language: str | None) -> None:
    known: Any = None if language is None else commands.language_name(language)
    await sandbox.way().perform(processes.ResetContext(_context_name(context), known))


def _context_name(context: object) -> str:
    if context is None:
        return "default"
    if not isinstance(context, str) or not 0 < len(context) <= _MAX_NAME:
        raise ConfigError(f"context must be a name of 1 to {_MAX_NAME} characters, or None")
    return context
