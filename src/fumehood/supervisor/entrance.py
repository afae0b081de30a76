"""The one way into a sandbox. Each operation is bounded, recorded and dispatched here.

Every caller has an `Entrance` of its own: a handle in this process, a session of `rpc`, or one
request to a server. It has that caller's names for the processes and the ports that it holds. The
things themselves are the supervisor's, so each caller sees what the others have started.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from fumehood.attempts import Entry
from fumehood.errors import ConfigError, FumehoodError, PolicyDenied, SandboxGone
from fumehood.ops import (
    OPERATIONS,
    Notice,
    Operation,
    Reply,
    Stream,
    handlers_in,
    processes,
    sandbox,
)
from fumehood.ops.processes import Launch, ProcessInfo
from fumehood.result import Result
from fumehood.supervisor.outcome import SIGKILL
from fumehood.supervisor.processes import Running
from fumehood.wire.channels import Channel

if TYPE_CHECKING:
    from fumehood.supervisor.core import Supervisor
    from fumehood.supervisor.ports import Listener

_MOST_READERS = 64


class Allowance(NamedTuple):
    """What one caller may do. The defaults are those of the process that runs the sandbox."""

    reads: asyncio.Semaphore | None = None
    """The slots for large replies, which callers may share."""
    most_processes: int | None = None
    listens: bool = True
    """Whether it may open ports of this machine."""
    vet_timeout: Callable[[float | None], float | None] | None = None
    """Gives the timeout of a command or a cell for the one that was asked for, or raises."""


_UNBOUNDED = Allowance()


class _Held:
    def __init__(self, process: Running, on_end: Callable[[object], object]) -> None:
        self.process = process
        self.on_end = on_end
        self.readers: set[str] = set()


class Entrance:
    """`live` gives the sandbox's present supervisor, or raises.

    `on_change` is told, of each command that the caller holds, its id and whether it is running.
    """

    def __init__(
        self,
        live: Callable[[], "Supervisor"],
        allowance: Allowance = _UNBOUNDED,
        on_change: Callable[[str, bool], object] = lambda id, running: None,
    ) -> None:
        self._live = live
        self._allowance = allowance
        self._on_change = on_change
        self._held: dict[str, _Held] = {}
        self._listeners: dict[tuple[str, int], Listener] = {}

    async def perform(self, op: Operation[Reply], sending: AsyncExitStack | None = None) -> Reply:
        """A caller that passes the reply on keeps `sending` open until it has done so."""
        if op.slot is None:
            return await self._recorded(op)
        async with AsyncExitStack() as briefly:
            slots = self._allowance.reads if op.slot == "reads" else self._live().processes.turns
            if slots:
                await (sending or briefly).enter_async_context(slots)
            return await self._recorded(op)

    async def stream(self, op: Stream[Reply]) -> AsyncGenerator[Reply, None]:
        try:
            async with aclosing(self._dispatch(op)) as replies:
                async for reply in replies:
                    yield reply
        except PolicyDenied:
            await self._settle()
            raise

    def tell(self, op: Notice) -> None:
        self._dispatch(op)

    def is_running(self, id: str) -> bool:
        return id in self._held and not self._held[id].process.result.done()

    def is_exposed(self, host: str, port: int) -> bool:
        listener = self._listeners.get((host, port))
        return listener is not None and not listener.closed

    def broken(self, how: object) -> SandboxGone:
        return self._live().files.broken(how)

    async def leave(self) -> None:
        """The caller has gone. What it spawned runs on, but its cells are interrupted."""
        cells = [it.process for it in self._held.values() if it.process.is_cell]
        for id in list(self._held):
            self._let_go(id)
        if cells:
            await asyncio.gather(*(it.kill(SIGKILL) for it in cells), return_exceptions=True)

    async def _recorded(self, op: Operation[Reply]) -> Reply:
        reply: Reply
        if op.event is None:
            try:
                reply = await self._dispatch(op)
            except PolicyDenied:
                await self._settle()
                raise
            return reply
        guest = self._live().guest
        work = guest.recording.around(op, self._dispatch) if guest.recording else self._dispatch(op)
        reply = await (guest.see_through(work) if op.finishes else work)
        return reply

    def _dispatch(self, op: Operation[Any]) -> Any:
        if handler := _HANDLERS.get(type(op)):
            return handler(self, op)
        return _file_handlers()[type(op)](self._live().files, op)

    async def _settle(self) -> None:
        """So that hooks have heard of a denial before its caller does."""
        with suppress(FumehoodError):
            if recording := self._live().guest.recording:
                await recording.settle()

    async def _execute(self, op: processes.Execute) -> Result:
        return await self._live().processes.execute(self._vetted(op.launch))

    async def _spawn(self, op: processes.Spawn) -> tuple[int, str]:
        self._check_room(op.id)
        table = self._live().processes
        process = await table.spawn(self._vetted(op.launch))
        self._hold(op.id, process)
        table.enlist(process, keep=op.keep)
        return process.pid, process.id

    async def _start_cell(self, op: processes.StartCell) -> None:
        self._check_room(op.id)
        interpreters, launch = self._live().interpreters, self._vetted(op.launch)
        self._hold(op.id, await interpreters.start(op.context, launch, followable=op.followable))

    async def _reset_context(self, op: processes.ResetContext) -> None:
        await self._live().interpreters.reset(op.context, op.language)

    async def _list(self, op: processes.List) -> list[ProcessInfo]:
        table, found = self._live().processes, []
        ids = {held.process: id for id, held in self._held.items()}
        running = [process for process in table.listed if not process.result.done()]
        for process in [*(table.unclaimed if op.ended else ()), *running]:
            if (id := ids.get(process)) is None:
                self._check_room(id := f"found-{process.id}")
                self._hold(id, process)
            if process in table.unclaimed:
                table.unclaimed.remove(process)
            found.append(process.describe(id))
        return found

    async def _write(self, op: processes.Write) -> None:
        await self._find(op.id).process.write(op.data, last=op.last)

    async def _read(self, op: processes.Read) -> list[tuple[int, bytes, int]]:
        held = self._find(op.id)
        if op.reader not in held.readers and len(held.readers) >= _MOST_READERS:
            raise ConfigError(f"a process can have {_MOST_READERS} streams; close one first")
        held.readers.add(op.reader)
        return await held.process.read(self._reader(op.id, op.reader))

    async def _listen(self, op: processes.Listen) -> bytes:
        return await self._find(op.id).process.listen()

    async def _wait(self, op: processes.Wait) -> Result:
        return await self._find(op.id).process.wait()

    async def _kill(self, op: processes.Kill) -> None:
        await self._find(op.id).process.kill(op.signal)

    async def _resize(self, op: processes.Resize) -> None:
        await self._find(op.id).process.resize(op.rows, op.columns)

    async def _abandon(self, op: processes.Abandon) -> None:
        if process := self._let_go(op.id):
            with suppress(FumehoodError):
                await process.kill(SIGKILL)

    def _forget(self, op: processes.Forget) -> None:
        self._let_go(op.id)

    def _drop_reader(self, op: processes.DropReader) -> None:
        if held := self._held.get(op.id):
            held.readers.discard(op.reader)
            held.process.output.drop_reader(self._reader(op.id, op.reader))

    async def _pause(self, op: sandbox.Pause) -> bool:
        return await self._live().pause()

    async def _resume(self, op: sandbox.Resume) -> bool:
        return await self._live().resume()

    async def _halt(self, op: sandbox.Halt) -> None:
        await self._live().guest.halt()

    async def _ping(self, op: sandbox.Ping) -> None:
        await self._live().guest.call("main.ping")

    def _broken(self, op: sandbox.Broken) -> None:
        with suppress(SandboxGone):
            self.broken(repr(op.how[:200]))

    async def _measure(self, op: sandbox.Measure) -> sandbox.Stats:
        return await self._live().stats()

    async def _take_snapshot(self, op: sandbox.TakeSnapshot) -> dict[str, Any]:
        from fumehood.supervisor import snapshotting

        supervisor = self._live()
        _, source = supervisor.options.identity or (None, None)
        return vars(await snapshotting.take(supervisor, name=op.name, source=source))

    async def _update(self, op: sandbox.Update) -> sandbox.Updated:
        return await self._live().update(op.changes, op.adds)

    def _watch_network(self, op: sandbox.WatchNetwork) -> AsyncGenerator[list[Entry], None]:
        return self._live().network.watch(op.asks)

    def _answer(self, op: sandbox.Answer) -> None:
        with suppress(SandboxGone):
            self._live().network.answer(op.rule, op.allows)

    async def _expose(self, op: sandbox.Expose) -> tuple[str, int]:
        if not self._allowance.listens:
            raise PolicyDenied("this server publishes no port of its own; listen on your side")
        ports = self._live().ports
        self._listeners = {key: it for key, it in self._listeners.items() if not it.closed}
        for listener in set(ports).difference(self._listeners.values()):
            is_same = (listener.inside, listener.host) == (op.inside, op.host)
            if is_same and op.port in (0, listener.port):
                break
        else:
            listener = await ports.listen(op.inside, op.host, op.port)
        self._listeners[listener.host, listener.port] = listener
        return listener.host, listener.port

    async def _unexpose(self, op: sandbox.Unexpose) -> int | None:
        if not self.is_exposed(op.host, op.port):
            return None
        listener = self._listeners.pop((op.host, op.port))
        listener.close()
        return listener.inside

    async def _await_port(self, op: sandbox.AwaitPort) -> None:
        await self._live().ports.wait(op.inside, op.timeout)

    async def _find_ports(self, op: sandbox.FindPorts) -> sandbox.Listening:
        return sandbox.Listening(await self._live().ports.listening())

    async def _connect(self, op: sandbox.Connect) -> Channel:
        guest = self._live().guest
        channel = guest.open("ports.connect", port=op.inside)
        if guest.recording:
            guest.recording.port_reached(op.inside)
        return channel

    def _vetted(self, launch: Launch) -> Launch:
        vet = self._allowance.vet_timeout
        return replace(launch, timeout=vet(launch.timeout)) if vet else launch

    def _check_room(self, id: str) -> None:
        if id in self._held:
            raise ConfigError("a process's id is in use; choose another")
        if (most := self._allowance.most_processes) and len(self._held) >= most:
            raise ConfigError(f"a client can hold {most} processes; let some go")

    def _hold(self, id: str, process: Running) -> None:
        self._let_go(id)  # Only if two starts have raced for one id.
        on_change = self._on_change
        held = self._held[id] = _Held(process, lambda _: on_change(id, False))
        process.holders += 1
        if not (process.is_cell or process.result.done()):
            on_change(id, True)
            process.result.add_done_callback(held.on_end)

    def _let_go(self, id: str) -> Running | None:
        if (held := self._held.pop(id, None)) is None:
            return None
        held.process.holders -= 1
        if held.process.result.remove_done_callback(held.on_end):
            self._on_change(id, False)
        for reader in held.readers:
            held.process.output.drop_reader(self._reader(id, reader))
        return held.process

    def _find(self, id: str) -> _Held:
        if id not in self._held:
            raise SandboxGone("the process ended with an earlier run of the sandbox; spawn it anew")
        return self._held[id]

    def _reader(self, name: str, reader: str) -> str:
        """No caller can name another's."""
        return f"{id(self)}/{name}/{reader}"


_HANDLERS = handlers_in(Entrance)


@cache
def _file_handlers() -> dict[type[Operation[Any]], Callable[..., Any]]:
    """A first run does without them. An operation with none of its own has that of its base."""
    from fumehood.supervisor.files import FileCalls

    own = handlers_in(FileCalls)
    return {
        kind: own[base]
        for kind in OPERATIONS.values()
        for base in reversed(kind.__mro__)
        if base in own
    }


def offered() -> list[type[Operation[Any]]]:
    """The operations that a caller in another process may ask for."""
    return [kind for kind in _HANDLERS | _file_handlers() if not kind.in_process]
