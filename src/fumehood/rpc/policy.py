"""What the serving side grants one client."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from fumehood.manager import ManagedSandbox, Manager
from fumehood.ops import Operation
from fumehood.options import Options
from fumehood.rpc.peer import Room
from fumehood.snapshots import Snapshot
from fumehood.supervisor.core import Supervisor

MakeSnapshot = Callable[[int], Awaitable[Snapshot]]
"""Takes the most bytes that there is space for."""


@dataclass(frozen=True, kw_only=True)
class SessionPolicy:
    """What one client is granted. These trust it; a server overrides the methods."""

    owner: str = ""
    grace: float = 0.0
    """Seconds for which a session outlives its connection."""
    silence: float | None = None
    """Seconds after which a quiet connection counts as broken."""
    listens: bool = False
    """Whether the client may publish ports on this machine."""
    room: int = 320 << 20
    """Bytes of large requests that are held at once."""
    most_sessions: int = 1024
    """For one owner."""
    largest_import: int = 64 << 30
    import_expiry: float | None = Options.snapshot_expiry

    def new_room(self) -> Room:
        """For one session. Several may share one."""
        return Room(self.room)

    def vet(self, options: Options) -> Options:
        """The options to use for those that the client sent. Raise to refuse them."""
        return options

    def vet_update(self, options: Options, changes: dict[str, Any]) -> Mapping[str, Any]:
        """Likewise, for an update of a sandbox that has `options`."""
        return changes

    def vet_timeout(self, seconds: float | None) -> float | None:
        """Likewise, for one command or cell."""
        return seconds

    def show(self, options: Options) -> Options:
        """The options in force, without what the client should not learn, such as `engine`."""
        return options

    def admit(self, kind: type[Operation[Any]]) -> AbstractAsyncContextManager[object]:
        """Held while a call is answered. Raise to refuse it."""
        return nullcontext()

    async def start(self, options: Options) -> Supervisor:
        """Start an unnamed sandbox."""
        return await Supervisor.start(options)

    async def open(
        self, manager: Manager, name: str, sent: Options, vetted: Options, **how: Any
    ) -> ManagedSandbox:
        return await manager.open(name, vetted, **how)

    async def fork(self, managed: ManagedSandbox, name: str) -> ManagedSandbox:
        return await managed.fork(name)

    async def snapshot(self, managed: ManagedSandbox, name: str | None) -> Snapshot:
        return await managed.snapshot(name)

    async def add_snapshot(self, make: MakeSnapshot) -> Snapshot:
        return await make(self.largest_import)
