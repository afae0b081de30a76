"""What stands behind a `Sandbox` or an `AsyncSandbox`. Our own front ends use it directly."""

import asyncio
import os
import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

from fumehood.client import background, commands, endpoints
from fumehood.client.commands import Command
from fumehood.client.process import AsyncProcess, begin, check_loop, new_id
from fumehood.errors import ConfigError, SandboxGone
from fumehood.ops import Way, processes
from fumehood.ops.processes import Launch
from fumehood.ops.sandbox import Update, Updated
from fumehood.options import Options
from fumehood.protections import Protections
from fumehood.result import Result
from fumehood.supervisor.core import Supervisor
from fumehood.supervisor.guest_connection import kept_as

if TYPE_CHECKING:
    from fumehood.rpc.proxy import Proxy
    from fumehood.supervisor.review import BaseReview
    from fumehood.workspace.withheld import Withheld

_ROOMY = 16  # With fewer `pids`, one process more might be reported as a limit hit.
_Box = TypeVar("_Box", bound="BaseSandbox")


class Handle:
    """A caller's hold on one sandbox, whichever process runs it. `ahead` is for a pool's."""

    def __init__(self, options: Options, *, ahead: bool = False) -> None:
        self.given = options
        self.owned = True
        self.closed = False
        self.supervisor: Supervisor | Proxy | None = None
        self.proxy: Proxy | None = None
        """`supervisor` too, if another process runs the sandbox."""
        self.spawned: list[AsyncProcess] = []
        self._entrance: Way | None = None
        self._ahead = ahead
        self._starting = False
        self._processes: weakref.WeakValueDictionary[str, AsyncProcess] | None = None

    @classmethod
    def around(cls, supervisor: Supervisor, entrance: Way | None = None) -> Self:
        """For a sandbox that someone else owns. Closing or dropping it ends nothing."""
        handle = cls(supervisor.network.options)
        handle.supervisor, handle.owned = supervisor, False
        handle._entrance = entrance or supervisor.entrance()
        return handle

    @staticmethod
    def of(box: "BaseSandbox") -> "Handle":
        return box._handle

    def as_a(self, kind: type[_Box]) -> _Box:
        box = kind.__new__(kind)
        box._handle = self
        return box

    @property
    def name(self) -> str | None:
        return self.proxy.name if self.proxy else None

    @property
    def options(self) -> Options:
        return self.proxy.options if self.proxy else self.given

    @property
    def alive(self) -> bool:
        return self.supervisor is not None and self.supervisor.guest.alive

    async def start(self) -> Self:
        if self._starting:
            raise ConfigError("the sandbox is already starting; await that call first")
        if self.proxy and self.name:
            self.live()
            await self.proxy.start()
        elif self.supervisor is None and not self.closed:
            self._starting = True
            try:
                self.adopt(await self.launch(self.given))
            finally:
                self._starting = False
        if self.closed:
            await self.close()
            raise SandboxGone("the sandbox has been closed; start a new one")
        return self

    async def close(self) -> None:
        self.closed = True
        self.spawned = []  # Each leads back here, and that cycle would keep its output.
        held = self.supervisor
        if self.owned and held and held.guest.loop is asyncio.get_running_loop():
            await held.close()

    async def launch(self, options: Options) -> "Supervisor | Proxy":
        if options.backend in endpoints.ELSEWHERE:
            from fumehood.client import lifecycle

            return await lifecycle.attach(options, None)
        if options.functions:
            from fumehood.client.functions import offers

            options = replace(options, functions=offers(options.functions))
        return await Supervisor.start(options, ahead=self._ahead)

    def adopt(self, supervisor: "Supervisor | Proxy") -> None:
        self.supervisor, self._entrance = supervisor, supervisor.entrance()
        self._processes = None
        self.proxy = None if isinstance(supervisor, Supervisor) else supervisor
        self.spawned = []
        # A sandbox that no one can reach any more would otherwise live as long as the process.
        guest = supervisor.guest
        closer = weakref.finalize(
            self, background.call_soon, guest.loop, os.getpid(), guest.wind_down
        )
        closer.atexit = False
        if not self.name:
            background.before_exit(guest, supervisor.protections.backend)

    async def rescue(self, error: BaseException | None) -> None:
        """Keep what has not been applied, if `error` is about to end the sandbox."""
        guest = self.supervisor.guest if self.supervisor and not self.closed else None
        if error is None or guest is None or not self.owned:
            return
        if guest.before_end and guest.loop is asyncio.get_running_loop():
            await guest.before_end()
        if (note := kept_as(guest.kept)) and note not in str(error):
            error.add_note(f"fumehood: {note}")

    async def execute(self, launch: Launch, files: dict[str, bytes]) -> Result:
        await self.send_files(files)
        return await self.way().perform(processes.Execute(commands.beside(files, launch)))

    def as_its_last(self, launch: Launch) -> Launch:
        """For a sandbox that is destroyed next, so the job need not tidy up."""
        if isinstance(held := self.held(), Supervisor) and held.guest.boundary.ends_unseen:
            return replace(launch, last=self.options.pids >= _ROOMY)
        return launch

    async def discard(self) -> None:
        """Close a sandbox that the caller never saw. Where that cannot be told, do not wait."""
        held = self.supervisor
        if held and not (background.is_here() and isinstance(held, Supervisor) and held.let_go()):
            await held.close(hurry=True)

    async def spawn(self, launch: Launch, command: Command | None = None) -> AsyncProcess:
        way, id = self.way(), new_id()
        pid, _ = await begin(way, processes.Spawn(id, launch), id, lambda: self.alive)
        process = self.process(way, id, pid, command or commands.command_of(launch))
        return self.keep_running([process])[0]

    async def send_files(self, files: dict[str, bytes]) -> None:
        if files:
            from fumehood.ops.files import Write

            await self.way().perform(Write(files))

    async def update(self, changes: Mapping[str, Any], *, add: bool = False) -> Updated:
        """Only the process that runs a named sandbox can `add`, since it holds the secrets."""
        held = self.live()
        try:
            return await self.way().perform(Update(changes, add))
        finally:
            if isinstance(held, Supervisor):
                now = {name: getattr(held.network.options, name) for name in changes}
                self.given = replace(self.given, **now)

    async def join(self, peers: "Mapping[str, Handle]") -> None:
        """Let its code reach `peers` by these names, which are canonical."""
        await self.started().network.join({name: it.started().guest for name, it in peers.items()})

    def process(self, way: Way, id: str, pid: int, command: Command) -> AsyncProcess:
        """A process has only one, since a handle lets go of its process when it is dropped."""
        if self._processes is None:
            self._processes = weakref.WeakValueDictionary()
        if (process := self._processes.get(id)) is None:
            process = self._processes[id] = AsyncProcess(self, way, id, pid, command)
        return process

    def keep_running(self, more: list[AsyncProcess]) -> list[AsyncProcess]:
        self.spawned = [it for it in dict.fromkeys([*self.spawned, *more]) if it.running]
        return more

    def review(self) -> "BaseReview":
        # Not `live`: what was reviewed can still be applied after the sandbox has died.
        supervisor = self.held()
        if supervisor.review is None:
            self.live()
            raise ConfigError("there is no copy to review; give `workspace`, in the mode review")
        check_loop(supervisor.guest.loop)
        return supervisor.review

    def started(self) -> Supervisor:
        """For what only the process that runs the sandbox can do."""
        if not isinstance(supervisor := self.held(), Supervisor):
            raise ConfigError("that needs a sandbox which this process runs; leave out the name")
        return supervisor

    def held(self) -> "Supervisor | Proxy":
        if self.supervisor is None:
            if self.closed:
                raise SandboxGone("the sandbox has been closed; start a new one")
            raise ConfigError("the sandbox has not been started; use `async with`, or `start()`")
        return self.supervisor

    def live(self) -> "Supervisor | Proxy":
        supervisor = self.held()
        if supervisor.guest.ending:
            raise supervisor.guest.gone()
        check_loop(supervisor.guest.loop)
        return supervisor

    def way(self) -> Way:
        self.live()
        assert self._entrance
        return self._entrance


class BaseSandbox:
    """What `Sandbox` and `AsyncSandbox` can both tell without waiting."""

    _handle: Handle

    @property
    def name(self) -> str | None:
        return self._handle.name

    @property
    def options(self) -> Options:
        """The options in force, with sizes in bytes and times in seconds."""
        return self._handle.options

    @property
    def alive(self) -> bool:
        return self._handle.alive

    @property
    def state(self) -> Literal["running", "paused", "stopped", "gone"]:
        """One of "running", "paused", "stopped" and "gone". After a detach, the last one seen."""
        if self._handle.supervisor is None:
            return "gone" if self._handle.closed else "stopped"
        return self._handle.supervisor.state

    @property
    def protections(self) -> Protections:
        """What holds in this sandbox, and by what."""
        return self._handle.held().protections

    @property
    def withheld(self) -> "tuple[Withheld, ...]":
        """The files of the workspace that were kept out, and why."""
        return self._handle.held().withheld

    @property
    def changes_id(self) -> str | None:
        """The id that its unapplied changes were kept under, if it ended without a `close`."""
        return self._handle.supervisor.guest.kept if self._handle.supervisor else None

    def __repr__(self) -> str:
        if self._handle.supervisor is None:
            return "<sandbox, not started>"
        if self.name:
            return f"<sandbox {self.name!r}, {'detached' if self._handle.closed else self.state}>"
        return f"<{self.protections.backend} sandbox, {'alive' if self.alive else 'ended'}>"
