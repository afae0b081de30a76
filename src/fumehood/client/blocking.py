"""`Sandbox`: the blocking twin of `AsyncSandbox`."""

from collections.abc import Callable, Mapping
from functools import cached_property
from types import EllipsisType
from typing import TYPE_CHECKING, Self, Unpack

from fumehood.client.asynchronous import AsyncSandbox
from fumehood.client.background import blocking, call, wrapping
from fumehood.client.commands import Data
from fumehood.client.handle import BaseSandbox, Handle
from fumehood.client.process import Piece, Process
from fumehood.options import OptionKeywords, resolve
from fumehood.result import Result

if TYPE_CHECKING:
    from fumehood.client.files import Files
    from fumehood.client.network import AsyncPort, Network, Port


def _port(exposed: "AsyncPort") -> "Port":
    from fumehood.client.network import Port

    return Port(exposed)


class Sandbox(BaseSandbox):
    """A sandbox of your own, started at once. Use `with`, or `close()`. Threads may share it."""

    def __init__(self, **options: Unpack[OptionKeywords]) -> None:
        self._handle = Handle(resolve(options))
        self.start()

    @cached_property
    def _async(self) -> AsyncSandbox:
        return self._handle.as_a(AsyncSandbox)

    @classmethod
    def open(cls, name: str, *, create: bool = True, **options: Unpack[OptionKeywords]) -> Self:
        """Find or make the sandbox of this name, and have it running. `close()` only detaches.

        Options that are left out are the stored ones. One that differs from those is refused.
        """
        return Handle.of(call(AsyncSandbox.open(name, create=create, **options))).as_a(cls)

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

    def start(self) -> Self:
        """Start it, unless it has been started already. A named one starts again after a stop."""
        call(self._handle.start())
        return self

    close = blocking(AsyncSandbox.close)
    pause = blocking(AsyncSandbox.pause)
    resume = blocking(AsyncSandbox.resume)
    update = blocking(AsyncSandbox.update)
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
    fetch_commits = blocking(AsyncSandbox.fetch_commits)
    sync = blocking(AsyncSandbox.sync)
    reset_context = blocking(AsyncSandbox.reset_context)
    spawn = wrapping(AsyncSandbox.spawn, Process)
    processes = wrapping(AsyncSandbox.processes, lambda found: [*map(Process, found)])
    expose = wrapping(AsyncSandbox.expose, _port)

    def fork(self, name: str | None = None) -> Self:
        """Start another sandbox with these options and a copy of these files, named or not."""
        return Handle.of(call(self._async.fork(name))).as_a(type(self))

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

        return Call(self._handle, code, language, context, timeout, files, on_output).run_blocking()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        call(self._async.__aexit__(kind, error, trace))
