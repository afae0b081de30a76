"""`Sandbox`: the blocking twin of `AsyncSandbox`."""

import os
from collections.abc import Callable, Mapping
from types import EllipsisType
from typing import TYPE_CHECKING, Self, Unpack

from fumehood.client.asynchronous import AsyncSandbox, State
from fumehood.client.background import blocking, call
from fumehood.client.commands import Command, Data
from fumehood.client.process import Piece, Process
from fumehood.options import OptionKeywords, Options
from fumehood.protections import Protections
from fumehood.result import Result

if TYPE_CHECKING:
    from fumehood.client.files import Files
    from fumehood.client.network import Network, Port
    from fumehood.workspace.withheld import Withheld


class Sandbox:
    """A sandbox of your own, started at once. Use `with`, or `close()`. Threads may share it."""

    def __init__(self, **options: Unpack[OptionKeywords]) -> None:
        self._async = AsyncSandbox(**options)
        call(self._async.start())

    @classmethod
    def open(cls, name: str, *, create: bool = True, **options: Unpack[OptionKeywords]) -> Self:
        """Find or make the sandbox of this name, and have it running. `close()` only detaches.

        Options that are left out are the stored ones. One that differs from those is refused.
        """
        return cls._wrapping(call(AsyncSandbox.open(name, create=create, **options)))

    @classmethod
    def _wrapping(cls, sandbox: AsyncSandbox) -> Self:
        twin = cls.__new__(cls)
        twin._async = sandbox
        return twin

    @property
    def name(self) -> str | None:
        return self._async.name

    @property
    def options(self) -> Options:
        """The options in force, with sizes in bytes and times in seconds."""
        return self._async.options

    @property
    def alive(self) -> bool:
        return self._async.alive

    @property
    def state(self) -> State:
        """One of "running", "paused", "stopped" and "gone". After a detach, the last one seen."""
        return self._async.state

    @property
    def protections(self) -> Protections:
        """What holds in this sandbox, and by what."""
        return self._async.protections

    @property
    def files(self) -> "Files":
        """Read, write, search and copy its files."""
        from fumehood.client.files import Files

        return Files(self._async.files)

    @property
    def network(self) -> "Network":
        """Change what it may reach."""
        from fumehood.client.network import Network

        return Network(self._async.network)

    @property
    def withheld(self) -> "tuple[Withheld, ...]":
        """The files of the workspace that were kept out, and why."""
        return self._async.withheld

    @property
    def changes_id(self) -> str | None:
        """The id that its unapplied changes were kept under, if it ended without a `close`."""
        return self._async.changes_id

    def start(self) -> Self:
        """Start it, unless it has been started already. A named one starts again after a stop."""
        call(self._async.start())
        return self

    close = blocking(AsyncSandbox.close)
    pause = blocking(AsyncSandbox.pause)
    resume = blocking(AsyncSandbox.resume)
    stop = blocking(AsyncSandbox.stop)
    destroy = blocking(AsyncSandbox.destroy)
    logs = blocking(AsyncSandbox.logs)
    snapshot = blocking(AsyncSandbox.snapshot)
    restore = blocking(AsyncSandbox.restore)
    stats = blocking(AsyncSandbox.stats)
    exec = blocking(AsyncSandbox.exec)
    changes = blocking(AsyncSandbox.changes)
    diff = blocking(AsyncSandbox.diff)
    apply = blocking(AsyncSandbox.apply)
    undo = blocking(AsyncSandbox.undo)
    bundle = blocking(AsyncSandbox.bundle)
    reset_context = blocking(AsyncSandbox.reset_context)

    def fork(self, name: str | None = None) -> Self:
        """Start another sandbox with these options and a copy of these files, named or not."""
        return self._wrapping(call(self._async.fork(name)))

    def run(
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

        return Call(self._async, code, language, context, timeout, files, on_output).run_blocking()

    def spawn(
        self,
        command: Command,
        *,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        stdin: Data | None = None,
        timeout: float | str | None = None,
        files: Mapping[str, Data] | None = None,
        tty: bool = False,
    ) -> Process:
        """Start a command and return at once. Its input stays open, unless `stdin` gives it all."""
        starting = self._async.spawn(
            command, cwd=cwd, env=env, stdin=stdin, timeout=timeout, files=files, tty=tty
        )
        return Process(call(starting))

    def processes(self, *, ended: bool = False) -> list[Process]:
        """What `spawn` has started and is still running, oldest first, for any client.

        With `ended`, first the last 16 that ended in a named sandbox while no client held them.
        Each of those is listed once.
        """
        return [Process(process) for process in call(self._async.processes(ended=ended))]

    def expose(
        self,
        port: int,
        *,
        host: str = "127.0.0.1",
        host_port: int | None = None,
        wait: bool | float = False,
    ) -> "Port":
        """Lead a free port of the host's loopback, or the one given, to `port` in the sandbox.

        With `wait`, return once a server is there: `TimeoutError` after 30 s, or that many.
        """
        from fumehood.client.network import Port

        return Port(call(self._async.expose(port, host=host, host_port=host_port, wait=wait)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        call(self._async.__aexit__(kind, error, trace))

    def __repr__(self) -> str:
        return repr(self._async)
