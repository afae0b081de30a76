"""`AsyncSandbox` and `arun`."""

import os
from collections.abc import Callable, Mapping
from types import EllipsisType
from typing import TYPE_CHECKING, Self, Unpack

from fumehood.client import commands
from fumehood.client.commands import Command, Data, Script
from fumehood.client.handle import BaseSandbox, Handle
from fumehood.client.process import AsyncProcess, Piece
from fumehood.ops import processes
from fumehood.ops.sandbox import Measure, Pause, Resume, Stats, Updated
from fumehood.options import OptionKeywords, Options, resolve
from fumehood.result import Result

if TYPE_CHECKING:
    from fumehood.client.files import AsyncFiles
    from fumehood.client.network import AsyncNetwork, AsyncPort
    from fumehood.client.stored import Snapshot
    from fumehood.store import LogEntry
    from fumehood.workspace.changes import Change, Paths, Synced


class AsyncSandbox(BaseSandbox):
    """A sandbox of your own. Use `async with`, or `await start()` and `await close()`."""

    def __init__(self, **options: Unpack[OptionKeywords]) -> None:
        self._handle = Handle(resolve(options))

    @classmethod
    async def open(
        cls, name: str, *, create: bool = True, **options: Unpack[OptionKeywords]
    ) -> Self:
        """Find or make the sandbox of this name, and have it running. `close()` only detaches.

        Options that are left out are the stored ones. One that differs from those is refused.
        """
        from fumehood.client.lifecycle import open_named

        return (await open_named(name, resolve(options), create=bool(create))).as_a(cls)

    @property
    def files(self) -> "AsyncFiles":
        """Read, write, search and copy its files."""
        from fumehood.client.files import AsyncFiles

        return AsyncFiles(self._handle)

    @property
    def network(self) -> "AsyncNetwork":
        """Change what it may reach."""
        from fumehood.client.network import AsyncNetwork

        return AsyncNetwork(self._handle)

    async def start(self) -> Self:
        """Start it, unless it has been started already. A named one starts again after a stop."""
        await self._handle.start()
        return self

    async def close(self) -> None:
        """Kill all that runs in it, and remove it with its files. A second call is harmless.

        From a named sandbox, only detach.
        """
        await self._handle.close()

    async def pause(self) -> None:
        """Freeze all that runs in it, keeping its memory. Deadlines stand still meanwhile."""
        if self.state == "running" or (self.name and self.state != "gone"):
            await self._handle.way().perform(Pause())

    async def resume(self) -> None:
        """Let a paused sandbox go on."""
        await self._handle.way().perform(Resume())

    async def update(self, **options: Unpack[OptionKeywords]) -> Updated:
        """Replace rules, credentials, limits, `env` or mounts, and say when each applies.

        If one is wrong, none is changed. What must wait for a start needs a named sandbox.
        """
        from fumehood.options import changes

        changes.check_names(options)
        return await self._handle.update(changes.parsed(options))

    async def stop(self) -> None:
        """End a named sandbox's processes, and keep its files."""
        from fumehood.client import lifecycle

        await lifecycle.end(self._handle, "stop")

    async def destroy(self) -> None:
        """End it, and remove its files for good. Its snapshots stay."""
        from fumehood.client import lifecycle

        await (lifecycle.end(self._handle, "destroy") if self.name else self.close())

    async def stats(self) -> Stats:
        """What it uses now."""
        return await self._handle.way().perform(Measure())

    async def logs(self) -> "list[LogEntry]":
        """A named sandbox's starts and stops, and the output of its `setup` and `services`."""
        from fumehood.client import lifecycle

        return await lifecycle.logs(self._handle)

    async def snapshot(self, name: str | None = None) -> "Snapshot":
        """Take a consistent copy of its files. What is unchanged since another is shared."""
        from fumehood.client import lifecycle

        return await lifecycle.snapshot(self._handle, name)

    async def fork(self, name: str | None = None) -> Self:
        """Start another sandbox with these options and a copy of these files, named or not."""
        from fumehood.client import lifecycle

        return (await lifecycle.fork(self._handle, name)).as_a(type(self))

    async def restore(self, snapshot: "Snapshot | str") -> None:
        """End its processes, and put its files back as they are in `snapshot`."""
        from fumehood.client import lifecycle

        await lifecycle.restore(self._handle, snapshot)

    async def exec(
        self,
        command: Command,
        *,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        stdin: Data | None = None,
        timeout: float | str | EllipsisType | None = ...,
        files: Mapping[str, Data] | None = None,
    ) -> Result:
        """Run a command to its end: a str in the shell, a list as argv, or a `Script`.

        `timeout` is the sandbox's unless given, and None lifts it. At the timeout, or if the call
        is cancelled, all that the command started is killed, and the sandbox lives on.
        """
        timeout = self.options.timeout if timeout is ... else timeout
        stdin = b"" if stdin is None else stdin
        launch = commands.prepare(command, cwd=cwd, env=env, stdin=stdin, timeout=timeout)
        return await self._handle.execute(
            launch, commands.prepare_files(files, self.options.max_file)
        )

    async def run(
        self,
        code: str | bytes,
        *,
        language: str = "python",
        context: str | None = None,
        timeout: float | str | EllipsisType | None = ...,
        files: Mapping[str, Data] | None = None,
        on_output: Callable[[Piece], object] | None = None,
    ) -> Result:
        """Run a cell of Python, JavaScript or Bash. Later cells in `context` see what it left.

        `on_output` gets each piece of output as it is written. At the timeout, or if the call is
        cancelled, the cell is interrupted; failing that, it is killed, and `state_lost` says so.
        """
        from fumehood.client.interpreter import Call

        return await Call(self._handle, code, language, context, timeout, files, on_output).run()

    async def reset_context(
        self, context: str | None = None, *, language: str | None = None
    ) -> None:
        """End a context's interpreters, or that of one `language`, and all that they started."""
        from fumehood.client.interpreter import reset

        await reset(self._handle, context, language)

    async def spawn(
        self,
        command: Command,
        *,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        stdin: Data | None = None,
        timeout: float | str | None = None,
        files: Mapping[str, Data] | None = None,
        tty: bool = False,
    ) -> AsyncProcess:
        """Start a command and return at once. Its input stays open, unless `stdin` gives it all."""
        launch = commands.prepare(command, cwd=cwd, env=env, stdin=stdin, timeout=timeout, tty=tty)
        await self._handle.send_files(
            contents := commands.prepare_files(files, self.options.max_file)
        )
        return await self._handle.spawn(commands.beside(contents, launch), command)

    async def processes(self, *, ended: bool = False) -> list[AsyncProcess]:
        """What `spawn` has started and is still running, oldest first, for any client.

        With `ended`, first the last 16 that ended in a named sandbox while no client held them.
        Each of those is listed once.
        """
        way = self._handle.way()
        listed = [
            self._handle.process(way, it.id, it.pid, commands.command_of(it.launch))
            for it in await way.perform(processes.List(bool(ended)))
        ]
        return [
            process for process in self._handle.keep_running(listed) if ended or process.running
        ]

    async def expose(
        self,
        port: int,
        *,
        host: str = "127.0.0.1",
        host_port: int | None = None,
        wait: bool | float = False,
    ) -> "AsyncPort":
        """Lead a free port of the host's loopback, or the one given, to `port` in the sandbox.

        With `wait`, return once a server is there: `TimeoutError` after 30 s, or that many.
        """
        from fumehood.client.network import expose

        return await expose(self._handle, port, host, host_port, wait)

    async def changes(self) -> "list[Change]":
        """What differs between the sandbox's copy of the workspace and what it was given."""
        return await self._handle.review().changes()

    async def diff(self, paths: "Paths | None" = None) -> str:
        """The changes, or those to `paths`, as a patch that `git apply` takes."""
        return await self._handle.review().diff(paths)

    async def apply(self, paths: "Paths | None" = None) -> "list[Change]":
        """Write the changes, or those to `paths`, to the workspace's folder, and return them.

        They are written as `changes` or `diff` last showed them. A risky one is left out unless
        it is named, and a move is taken whole. Your own edits to other parts of a text file stay.
        On `ApplyConflict`, nothing was written.
        """
        return await self._handle.review().apply(paths)

    async def undo(self) -> "list[Change]":
        """Take back the latest `apply`, and return what that changed in the folder."""
        return await self._handle.review().undo()

    async def bundle(self) -> bytes | None:
        """The commits made inside, as a file that `git fetch` takes. None if there are none."""
        return await self._handle.review().bundle()

    async def fetch_commits(self, branch: str) -> "list[Change]":
        """Put the commits made inside on a new branch of yours, and list the files they touch.

        No hook runs, and your working tree stays as it is. Read the `risky` ones before a checkout.
        """
        return await self._handle.review().fetch_commits(commands.as_word(branch, "branch"))

    async def sync(self, overwrite: "Paths | None" = None) -> "Synced":
        """Bring in your later edits and commits. In a conflict, each side keeps what it has.

        For the paths in `overwrite` yours goes in, and the sandbox's becomes PATH.sandbox.
        """
        return await self._handle.review().sync(overwrite)

    async def __aenter__(self) -> Self:
        return self if self.name and self.alive else await self.start()

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            await self._handle.rescue(error)
        finally:
            await self.close()


async def arun(
    code: str | bytes,
    *,
    language: str = "python",
    stdin: Data | None = None,
    files: Mapping[str, Data] | None = None,
    **options: Unpack[OptionKeywords],
) -> Result:
    """Run code in a sandbox of its own, and leave nothing behind.

    `files` maps paths under /workspace to their contents. The code's failure is in the result.
    """
    return await run_resolved(resolve(options), code, language, stdin, files)


async def run_resolved(
    options: Options,
    code: str | bytes,
    language: str,
    stdin: Data | None,
    files: Mapping[str, Data] | None,
) -> Result:
    sandbox = Handle(options)
    # Check everything before paying for a sandbox.
    launch = commands.prepare(
        Script(code, language),
        stdin=b"" if stdin is None else stdin,
        timeout=sandbox.options.timeout,
    )
    contents = commands.prepare_files(files, sandbox.options.max_file)
    await sandbox.start()
    try:
        return await sandbox.execute(sandbox.as_its_last(launch), contents)
    finally:
        await sandbox.discard()
