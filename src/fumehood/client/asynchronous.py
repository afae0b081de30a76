"""`AsyncSandbox` and `arun`."""

import asyncio
import os
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack

from fumehood.client import background, commands, endpoints
from fumehood.client.commands import Command, Data, Script
from fumehood.client.process import AsyncProcess, Piece, begin, check_loop, new_id
from fumehood.errors import ConfigError, SandboxGone
from fumehood.ops import Way, processes
from fumehood.ops.processes import Launch
from fumehood.ops.sandbox import Measure, Pause, Resume, Stats, UpdateNetwork
from fumehood.options import OptionKeywords, Options, resolve
from fumehood.protections import Protections
from fumehood.result import Result
from fumehood.supervisor.core import Supervisor
from fumehood.supervisor.guest_connection import kept_as

if TYPE_CHECKING:
    from fumehood.client.files import AsyncFiles
    from fumehood.client.network import AsyncNetwork, AsyncPort
    from fumehood.client.stored import Snapshot
    from fumehood.rpc.proxy import Proxy
    from fumehood.store import LogEntry
    from fumehood.supervisor.review import BaseReview
    from fumehood.workspace.changes import Change, Paths
    from fumehood.workspace.withheld import Withheld

State = Literal["running", "paused", "stopped", "gone"]

_ROOMY = 16  # With fewer `pids`, one process more might be reported as a limit hit.


class AsyncSandbox:
    """A sandbox of your own. Use `async with`, or `await start()` and `await close()`."""

    def __init__(self, **options: Unpack[OptionKeywords]) -> None:
        self._set_up(resolve(options))

    @classmethod
    def _from_options(cls, options: Options) -> Self:
        sandbox = cls.__new__(cls)
        sandbox._set_up(options)
        return sandbox

    @classmethod
    def _around(cls, supervisor: Supervisor) -> Self:
        """A handle on a sandbox that someone else owns. Closing or dropping it ends nothing."""
        sandbox = cls._from_options(supervisor.network.options)
        sandbox._supervisor, sandbox._owned = supervisor, False
        sandbox._entrance = supervisor.entrance()
        return sandbox

    @classmethod
    async def open(
        cls, name: str, *, create: bool = True, **options: Unpack[OptionKeywords]
    ) -> Self:
        """Find or make the sandbox of this name, and have it running. `close()` only detaches.

        Options that are left out are the stored ones. One that differs from those is refused.
        """
        from fumehood.client import lifecycle

        return await lifecycle.open_named(cls, name, resolve(options), create=bool(create))

    def _set_up(self, options: Options) -> None:
        self._options = options
        self._owned = True
        self._supervisor: Supervisor | Proxy | None = None
        self._entrance: Way | None = None
        self._proxy: Proxy | None = None
        """`_supervisor` too, if another process runs the sandbox."""
        self._ahead = False
        self._starting = False
        self._closed = False
        self._spawned: list[AsyncProcess] = []
        self._handles: weakref.WeakValueDictionary[str, AsyncProcess] | None = None

    @property
    def name(self) -> str | None:
        return self._proxy.name if self._proxy else None

    @property
    def options(self) -> Options:
        """The options in force, with sizes in bytes and times in seconds."""
        return self._proxy.options if self._proxy else self._options

    @property
    def alive(self) -> bool:
        return self._supervisor is not None and self._supervisor.guest.alive

    @property
    def state(self) -> State:
        """One of "running", "paused", "stopped" and "gone". After a detach, the last one seen."""
        if self._supervisor is None:
            return "gone" if self._closed else "stopped"
        return self._supervisor.state

    @property
    def protections(self) -> Protections:
        """What holds in this sandbox, and by what."""
        return self._held().protections

    @property
    def files(self) -> "AsyncFiles":
        """Read, write, search and copy its files."""
        from fumehood.client.files import AsyncFiles

        return AsyncFiles(self, self._way)

    @property
    def network(self) -> "AsyncNetwork":
        """Change what it may reach."""
        from fumehood.client.network import AsyncNetwork

        return AsyncNetwork(self._update_network)

    @property
    def withheld(self) -> "tuple[Withheld, ...]":
        """The files of the workspace that were kept out, and why."""
        return self._held().withheld

    @property
    def changes_id(self) -> str | None:
        """The id that its unapplied changes were kept under, if it ended without a `close`."""
        return self._supervisor.guest.kept if self._supervisor else None

    async def start(self) -> Self:
        """Start it, unless it has been started already. A named one starts again after a stop."""
        if self._starting:
            raise ConfigError("the sandbox is already starting; await that call first")
        if self._proxy and self.name:
            self._live()
            await self._proxy.start()
        elif self._supervisor is None and not self._closed:
            self._starting = True
            try:
                self._adopt(await self._launch(self._options))
            finally:
                self._starting = False
        if self._closed:
            await self.close()
            raise SandboxGone("the sandbox has been closed; start a new one")
        return self

    async def close(self) -> None:
        """Kill all that runs in it, and remove it with its files. A second call is harmless.

        From a named sandbox, only detach.
        """
        self._closed = True
        self._spawned = []  # Each leads back here, and that cycle would keep its output.
        if (
            self._owned
            and self._supervisor is not None
            and self._supervisor.guest.loop is asyncio.get_running_loop()
        ):
            await self._supervisor.close()

    async def pause(self) -> None:
        """Freeze all that runs in it, keeping its memory. Deadlines stand still meanwhile."""
        if self.state == "running" or (self.name and self.state != "gone"):
            await self._way().perform(Pause())

    async def resume(self) -> None:
        """Let a paused sandbox go on."""
        await self._way().perform(Resume())

    async def stop(self) -> None:
        """End a named sandbox's processes, and keep its files."""
        from fumehood.client import lifecycle

        await lifecycle.end(self, "stop")

    async def destroy(self) -> None:
        """End it, and remove its files for good. Its snapshots stay."""
        from fumehood.client import lifecycle

        await (lifecycle.end(self, "destroy") if self.name else self.close())

    async def stats(self) -> Stats:
        """What it uses now."""
        return await self._way().perform(Measure())

    async def logs(self) -> "list[LogEntry]":
        """A named sandbox's starts and stops, and the output of its `setup` and `services`."""
        from fumehood.client import lifecycle

        return await lifecycle.logs(self)

    async def snapshot(self, name: str | None = None) -> "Snapshot":
        """Take a consistent copy of its files. What is unchanged since another is shared."""
        from fumehood.client import lifecycle

        return await lifecycle.snapshot(self, name)

    async def fork(self, name: str | None = None) -> Self:
        """Start another sandbox with these options and a copy of these files, named or not."""
        from fumehood.client import lifecycle

        return await lifecycle.fork(self, name)

    async def restore(self, snapshot: "Snapshot | str") -> None:
        """End its processes, and put its files back as they are in `snapshot`."""
        from fumehood.client import lifecycle

        await lifecycle.restore(self, snapshot)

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
        return await self._execute(launch, commands.prepare_files(files, self.options.max_file))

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

        return await Call(self, code, language, context, timeout, files, on_output).run()

    async def reset_context(
        self, context: str | None = None, *, language: str | None = None
    ) -> None:
        """End a context's interpreters, or that of one `language`, and all that they started."""
        from fumehood.client.interpreter import reset

        await reset(self, context, language)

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
        await self._send_files(contents := commands.prepare_files(files, self.options.max_file))
        launch = commands.beside(contents, launch)
        way, id = self._way(), new_id()
        pid, _ = await begin(way, processes.Spawn(id, launch), id, lambda: self.alive)
        return self._keep_running([self._handle(way, id, pid, command)])[0]

    async def processes(self, *, ended: bool = False) -> list[AsyncProcess]:
        """What `spawn` has started and is still running, oldest first, for any client.

        With `ended`, first the last 16 that ended in a named sandbox while no client held them.
        Each of those is listed once.
        """
        way = self._way()
        listed = [
            self._handle(way, it.id, it.pid, commands.command_of(it.launch))
            for it in await way.perform(processes.List(bool(ended)))
        ]
        return [process for process in self._keep_running(listed) if ended or process.running]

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

        return await expose(self, port, host, host_port, wait)

    async def changes(self) -> "list[Change]":
        """What differs between the sandbox's copy of the workspace and what it was given."""
        return await self._review().changes()

    async def diff(self, paths: "Paths | None" = None) -> str:
        """The changes, or those to `paths`, as a patch that `git apply` takes."""
        return await self._review().diff(paths)

    async def apply(self, paths: "Paths | None" = None) -> "list[Change]":
        """Write the changes, or those to `paths`, to the workspace's folder, and return them.

        They are written as `changes` or `diff` last showed them. A risky one is left out unless
        it is named, and a move is taken whole. On `ApplyConflict`, nothing was written.
        """
        return await self._review().apply(paths)

    async def undo(self) -> "list[Change]":
        """Take back the latest `apply`, and return what that changed in the folder."""
        return await self._review().undo()

    async def bundle(self) -> bytes | None:
        """The commits made inside, as a file that `git fetch` takes. None if there are none."""
        return await self._review().bundle()

    async def __aenter__(self) -> Self:
        return self if self.name and self.alive else await self.start()

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            await self._rescue(error)
        finally:
            await self.close()

    def __repr__(self) -> str:
        if self._supervisor is None:
            return "<sandbox, not started>"
        if self.name:
            return f"<sandbox {self.name!r}, {'detached' if self._closed else self.state}>"
        return f"<{self.protections.backend} sandbox, {'alive' if self.alive else 'ended'}>"

    async def _launch(self, options: Options) -> "Supervisor | Proxy":
        if options.backend in endpoints.ELSEWHERE:
            from fumehood.client import lifecycle

            return await lifecycle.attach(options, None)
        if options.functions:
            from fumehood.client.functions import offers

            options = replace(options, functions=offers(options.functions))
        return await Supervisor.start(options, ahead=self._ahead)

    def _adopt(self, supervisor: "Supervisor | Proxy") -> None:
        self._supervisor, self._entrance = supervisor, supervisor.entrance()
        self._handles = None
        self._proxy = None if isinstance(supervisor, Supervisor) else supervisor
        self._spawned = []
        # A sandbox that no one can reach any more would otherwise live as long as the process.
        guest = supervisor.guest
        closer = weakref.finalize(
            self, background.call_soon, guest.loop, os.getpid(), guest.wind_down
        )
        closer.atexit = False
        if not self.name:
            background.before_exit(guest, supervisor.protections.backend)

    async def _rescue(self, error: BaseException | None) -> None:
        """Keep what has not been applied, if `error` is about to end the sandbox."""
        guest = self._supervisor.guest if self._supervisor and not self._closed else None
        if error is None or guest is None or not self._owned:
            return
        if guest.before_end and guest.loop is asyncio.get_running_loop():
            await guest.before_end()
        if (note := kept_as(guest.kept)) and note not in str(error):
            error.add_note(f"fumehood: {note}")

    async def _execute(self, launch: Launch, files: dict[str, bytes]) -> Result:
        await self._send_files(files)
        return await self._way().perform(processes.Execute(commands.beside(files, launch)))

    async def _execute_last(self, launch: Launch, files: dict[str, bytes]) -> Result:
        """For a sandbox that is destroyed next, so the job need not tidy up."""
        if isinstance(held := self._held(), Supervisor) and held.guest.boundary.ends_unseen:
            launch = replace(launch, last=self.options.pids >= _ROOMY)
        return await self._execute(launch, files)

    async def _send_files(self, files: dict[str, bytes]) -> None:
        if files:
            from fumehood.ops.files import Write

            await self._way().perform(Write(files))

    async def _update_network(self, changes: Mapping[str, Any]) -> None:
        held = self._live()
        try:
            await self._way().perform(UpdateNetwork(changes))
        finally:
            if isinstance(held, Supervisor):
                now = {name: getattr(held.network.options, name) for name in changes}
                self._options = replace(self._options, **now)

    def _handle(self, way: Way, id: str, pid: int, command: Command) -> AsyncProcess:
        """A process has only one, since a handle lets go of its process when it is dropped."""
        if self._handles is None:
            self._handles = weakref.WeakValueDictionary()
        if (process := self._handles.get(id)) is None:
            process = self._handles[id] = AsyncProcess(self, way, id, pid, command)
        return process

    def _keep_running(self, more: list[AsyncProcess]) -> list[AsyncProcess]:
        self._spawned = [it for it in dict.fromkeys([*self._spawned, *more]) if it.running]
        return more

    def _review(self) -> "BaseReview":
        # Not `_live`: what was reviewed can still be applied after the sandbox has died.
        supervisor = self._held()
        if supervisor.review is None:
            self._live()
            raise ConfigError("there is no copy to review; give `workspace`, in the mode review")
        check_loop(supervisor.guest.loop)
        return supervisor.review

    def _started(self) -> Supervisor:
        """For what only the process that runs the sandbox can do."""
        if not isinstance(supervisor := self._held(), Supervisor):
            raise ConfigError("that needs a sandbox which this process runs; leave out the name")
        return supervisor

    def _held(self) -> "Supervisor | Proxy":
        if self._supervisor is None:
            if self._closed:
                raise SandboxGone("the sandbox has been closed; start a new one")
            raise ConfigError("the sandbox has not been started; use `async with`, or `start()`")
        return self._supervisor

    def _live(self) -> "Supervisor | Proxy":
        supervisor = self._held()
        if supervisor.guest.ending:
            raise supervisor.guest.gone()
        check_loop(supervisor.guest.loop)
        return supervisor

    def _way(self) -> Way:
        self._live()
        assert self._entrance
        return self._entrance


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
    sandbox = AsyncSandbox._from_options(options)
    # Check everything before paying for a sandbox.
    launch = commands.prepare(
        Script(code, language),
        stdin=b"" if stdin is None else stdin,
        timeout=sandbox.options.timeout,
    )
    contents = commands.prepare_files(files, sandbox.options.max_file)
    held = (await sandbox.start())._held()
    try:
        return await sandbox._execute_last(launch, contents)
    finally:
        if not (background.is_here() and isinstance(held, Supervisor) and held.let_go()):
            await held.close(hurry=True)
