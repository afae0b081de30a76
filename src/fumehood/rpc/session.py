"""One client's session: the sandbox that it has opened, and the steps of that sandbox's life."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from fumehood.errors import ConfigError, FumehoodError, PolicyDenied, SandboxGone, SandboxPaused
from fumehood.firewall.pipes import ChannelPipe
from fumehood.manager import ManagedSandbox, Manager, codec
from fumehood.ops import Notice, Operation, Stream, sandbox
from fumehood.options import Options
from fumehood.options.changes import added
from fumehood.rpc import messages
from fumehood.rpc.callbacks import Audience, Callbacks, fetch_secrets
from fumehood.rpc.messages import MISSING, OWN, Description, Status
from fumehood.rpc.peer import Exchange, Peer
from fumehood.rpc.policy import SessionPolicy
from fumehood.snapshots import Snapshot, SnapshotStore
from fumehood.store import LogEntry, check_name
from fumehood.store.database import matching
from fumehood.store.records import State
from fumehood.supervisor.core import Supervisor
from fumehood.supervisor.entrance import Allowance, Entrance, offered
from fumehood.supervisor.ports import carry
from fumehood.supervisor.services import bring_up

if TYPE_CHECKING:
    from fumehood.rpc.service import Service


_RESCUE_SECONDS = 120.0
_MOST_PROCESSES = 4096


class Session:
    """Its client is hostile. What it asks of a live sandbox goes to the entrance unread."""

    def __init__(self, service: "Service", policy: SessionPolicy) -> None:
        self.policy = policy
        self.name: str | None = None
        self.peer = peer = Peer(serving=True, room=policy.new_room())
        self.callbacks = Callbacks(peer, lambda: self._audience)
        self._service = service
        allowance = Allowance(
            reads=peer.room.reading,
            most_processes=_MOST_PROCESSES,
            listens=policy.listens,
            vet_timeout=policy.vet_timeout,
        )
        self._entrance = Entrance(self._live, allowance, self._process_changed)
        self._tunnels = 0
        self._options: Options | None = None
        self._managed: ManagedSandbox | None = None
        self._own: Supervisor | None = None
        """An unnamed sandbox, or a named one while the client fills it."""
        self._remains: Supervisor | None = None
        """Has the files of an unnamed one that has died, while the client saves its work."""
        self._followed: Supervisor | None = None
        self._rules: Options | None = None
        self._runs = self._policies = 0
        self._told: Status | None = None
        self._equipping: asyncio.Task[None] | None = None
        self._left = False
        for kind in offered():
            peer.on(kind, self._enter)
        peer.serve(self)  # The steps of a sandbox's life, which a manager may have to take.
        peer.serve(Stores(service.manager, policy, self.callbacks))
        peer.on(messages.Tunnel, self._tunnel_for)
        peer.before_reply, peer.admit = self.announce, policy.admit

    def announce(self) -> None:
        """Tell the client what has changed."""
        supervisor = self._supervisor
        if self._left or not (supervisor or self._managed):
            return
        if supervisor and supervisor is not self._followed:
            self._runs += 1
            supervisor.guest.after_end(self.announce)
            if self._managed:
                self._equipping = asyncio.create_task(self.equip_quietly())
        policy = supervisor.network.options if supervisor else self._rules
        self._policies += policy is not self._rules
        self._followed, self._rules = supervisor, policy
        ports = vars(supervisor).get("ports", ()) if supervisor else ()
        status = Status(
            self._state(),
            self._runs,
            None if self._managed or not supervisor else supervisor.guest.ending,
            sorted((listener.host, listener.port) for listener in ports),
            self._policies,
        )
        if status != self._told:
            self._told = status
            self.peer.tell(messages.StatusChanged(status))

    async def leave(self) -> None:
        """End what the client began and waits for, and its sandbox if that has no name."""
        self._left = True
        if self.name is not None:
            self.callbacks.withdraw()
        elif self._own:
            await self._own.close()
        await self.peer.settle()
        await self._entrance.leave()
        if self.name is None and self._own:
            await self._own.close()  # It may have been starting.
        self.callbacks.withdraw()

    @property
    def _supervisor(self) -> Supervisor | None:
        return self._managed.supervisor if self._managed else self._own

    @cached_property
    def _audience(self) -> Audience:
        service, owner, name = self._service, self.policy.owner, self.name
        if name is None:
            return Audience(self, lambda: [self.callbacks])
        return Audience((owner, name), lambda: [s.callbacks for s in service.attached(owner, name)])

    def _state(self) -> State:
        sandbox = self._managed or self._own
        return sandbox.state if sandbox else "gone"

    def _enter(self, op: Operation[Any], call: Exchange) -> Any:
        if isinstance(op, Notice):
            return self._entrance.tell(op)
        if isinstance(op, Stream):
            return self._entrance.stream(op)
        return self._entrance.perform(op, call.held)

    def _process_changed(self, id: str, running: bool) -> None:
        if not self._left:
            self.announce()
            self.peer.tell(messages.ProcessChanged(id, running))

    async def _tunnel_for(self, tunnel: messages.Tunnel, call: Exchange) -> None:
        if self._tunnels >= self._live().network.options.max_connections:
            raise PolicyDenied("too many connections are open; raise `max_connections`")
        call.channel.on_close = None  # What the client sent before it closed is still delivered.
        self._tunnels += 1
        try:
            connect = self._entrance.perform
            await carry(
                ChannelPipe(call.channel), lambda it: connect(sandbox.Connect(it)), tunnel.port
            )
        finally:
            self._tunnels -= 1

    def _live(self) -> Supervisor:
        supervisor = self._remains or self._supervisor
        if self._left or not (supervisor or self._managed):
            raise SandboxGone("the sandbox has been closed; open it again")
        if supervisor and (supervisor.guest.alive or not self._managed):
            if supervisor.guest.ending:
                raise supervisor.guest.gone()
            return supervisor
        if self._state() == "gone":
            raise SandboxGone(f"the sandbox {self.name!r} has been destroyed; open a new one")
        reason = self._managed and self._managed.record.reason
        why = f" ({reason})" if reason else ""
        raise SandboxGone(f"the sandbox {self.name!r} is stopped{why}; start it first")

    def _named(self) -> ManagedSandbox:
        if self._managed is None:
            raise ConfigError("only a named sandbox keeps its files; use Sandbox.open(name)")
        return self._managed

    async def _open(self, op: messages.Open) -> Description:
        name, populate = op.name, op.populate
        if self._options or self._left:
            raise ConfigError("a session has one sandbox; connect again for another")
        self.name = None if name is None else check_name(name)
        manager, owner = self._service.manager, self.policy.owner
        asked = codec.from_wire(op.options, self.callbacks.resolve)
        is_reviewed = asked.workspace and asked.workspace_mode == "review"
        if is_reviewed and not (populate or asked.snapshot):  # A fork has its copy already.
            raise ConfigError("a reviewed `workspace` stays with the client; copy it in instead")
        asked = replace(asked, owner=owner, hooks=asked.hooks[:1])
        vetted = self.policy.vet(replace(asked, snapshot_store=manager.snapshot_store))
        self._options = vetted = replace(vetted, owner=owner)
        if name is None:
            await self._start_own(replace(vetted, workspace_filled=True), populate)
            if self._own and (populate or vetted.snapshot):  # A fork is reviewed too.
                self._own.guest.before_end = self._let_client_rescue
        elif op.start:
            await fetch_secrets(vetted)
            filler = self._populate if populate else None
            self._managed = await self.policy.open(
                manager,
                name,
                asked,
                vetted,
                create=op.create,
                exclusive=op.exclusive,
                populate=filler,
            )
        else:
            managed = manager.get(owner, name)
            if managed is None or op.id not in (None, managed.record.id):
                raise SandboxGone(f"{MISSING} {name!r}; `fumehood ls` lists them")
            self._managed = managed
        if self._managed:
            await self._equip()
        described = self._description()
        return replace(
            described, warnings=described.warnings + (self._left_out() if op.start else [])
        )

    def _left_out(self) -> list[str]:
        """What a snapshot could not fill. It is told once."""
        if not (filled := self._managed or self._own):
            return []
        lines, filled.left_out = filled.left_out, ()
        return list(lines)

    async def _start_own(self, options: Options, populate: bool) -> None:
        if not populate:
            self._own = await self.policy.start(options)
            return
        bare = replace(options, setup=(), services=(), replaces_workspace=True)
        supervisor = await self.policy.start(bare)
        supervisor.expiry.suspend()
        try:
            await self._populate(supervisor)
            await bring_up(supervisor, options.setup, options.services)
        except BaseException:
            await supervisor.close()
            raise
        supervisor.expiry.begin()
        self._own = supervisor

    async def _let_client_rescue(self) -> None:
        """The baseline is the client's, so only it can tell what to keep."""
        self._remains = await self._own.remains() if self._own else None
        with suppress(FumehoodError, TimeoutError):
            async with asyncio.timeout(_RESCUE_SECONDS):
                await self.peer.perform(messages.Rescue())
        self._remains = None

    async def _populate(self, supervisor: Supervisor) -> None:
        self._own = supervisor
        try:
            self.announce()
            await self.peer.perform(messages.Populate(self._description()))
        finally:
            self._own = None

    async def _equip(self) -> None:
        """Give this client's functions and hooks to a sandbox, whoever started it."""
        supervisor, options = self._supervisor, self._options
        if supervisor and supervisor.guest.alive and options and not self._left:
            if options.hooks:
                self._audience.join(supervisor)
            if options.functions:
                with suppress(SandboxPaused):  # New names are declared at the resume.
                    await supervisor.functions.offer(options.functions)

    async def equip_quietly(self) -> None:
        with suppress(FumehoodError):
            await self._equip()

    async def _describe(self, op: messages.Describe) -> Description:
        return self._description()

    def _description(self) -> Description:
        supervisor, managed = self._supervisor, self._managed
        # Without what a supervisor adds for itself, such as the roots of mounts.
        options = self._options if supervisor and not managed else self._named().options
        assert options
        held = supervisor.protections if supervisor else None
        identity = supervisor.options.identity if supervisor else None
        recording = supervisor.guest.recording if supervisor else None
        return Description(
            managed.record.id if managed else identity[0] if identity else None,
            codec.to_stored(self.policy.show(options)),
            dict(held) if held else None,
            held.backend if held else options.backend,
            held.isolation if held else "",
            held.fingerprint if held else "",
            held.pause_keeps_memory if held else True,
            [(it.path, it.reason) for it in supervisor.withheld] if supervisor else [],
            list(managed.warnings) if managed else [],
            recording.recorder.sandbox if recording else None,
        )

    async def _close(self, op: messages.Close) -> None:
        await self.leave()

    async def _start(self, op: messages.Start) -> Description:
        """The client has seen the options in force, so only its secrets are of use."""
        managed, options = self._named(), self._options
        assert options
        await fetch_secrets(options)
        await managed.start(options.only(OWN, owner=options.owner))
        await self._equip()
        return self._description()

    async def _stop(self, op: messages.Stop) -> None:
        await self._named().stop()

    async def _pause(self, op: sandbox.Pause) -> bool:
        before = self._state()
        if self._managed:
            await self._managed.pause()
        elif before == "running":
            await self._entrance.perform(op)
        return self._state() != before

    async def _resume(self, op: sandbox.Resume) -> bool:
        before = self._state()
        await (self._start(messages.Start()) if self._managed else self._entrance.perform(op))
        for session in self._company():
            await session.equip_quietly()
        return self._state() != before

    async def _halt(self, op: sandbox.Halt) -> None:
        if self._managed is None:
            await self._entrance.perform(op)

    async def _destroy(self, op: messages.Destroy) -> None:
        await self._named().destroy()

    async def _logs(self, op: messages.Logs) -> list[LogEntry]:
        return self._named().logs()

    async def _snapshot(self, op: sandbox.TakeSnapshot) -> dict[str, Any]:
        async def take(_: int) -> Snapshot:
            return Snapshot(**await self._entrance.perform(op))

        if self._managed:
            return vars(await self.policy.snapshot(self._managed, op.name))
        return vars(await self.policy.add_snapshot(take))

    async def _restore(self, op: messages.Restore) -> list[str]:
        await self._named().restore(op.snapshot)
        await self._equip()
        return self._left_out()

    async def _fork(self, op: messages.Fork) -> str:
        return (await self.policy.fork(self._named(), op.name)).record.id

    async def _update(self, op: messages.Update) -> tuple[Description, sandbox.Updated]:
        managed, mine = self._managed, self._options
        assert mine
        asked = codec.changes_from_wire(op.changes, self.callbacks.resolve)
        if managed and "credentials" in asked:
            await fetch_secrets(replace(mine, credentials=asked["credentials"]))

        def options() -> Options:
            return managed.options if managed else self._live().network.options

        async with managed.adding if managed and op.adds else nullcontext():
            before = options()
            in_force = managed.in_force if managed else before
            if op.adds:  # Other clients may have brought credentials too.
                asked = added(replace(before, credentials=in_force.credentials), asked)
            vetted = self.policy.vet_update(in_force, asked)
            try:
                if managed:
                    updated = await managed.update(vetted, op.adds)
                else:
                    updated = await self._entrance.perform(sandbox.Update(vetted))
            finally:
                with suppress(SandboxGone):
                    if options() is not before:
                        self._options = replace(mine, **vetted, asked=mine.asked | set(asked))
                for session in self._company():
                    session._policies += 1
                    session.announce()
        return self._description(), updated

    def _company(self) -> "list[Session]":
        return self._service.attached(self.policy.owner, self.name) if self.name else []


class Stores:
    """Answers them for one session."""

    def __init__(self, manager: Manager, policy: SessionPolicy, callbacks: Callbacks) -> None:
        self._manager = manager
        self._policy = policy
        self._callbacks = callbacks

    async def _list(self, op: messages.ListSandboxes) -> list[messages.SandboxInfo]:
        records = self._manager.list(self._policy.owner, op.labels, op.state)
        return list(map(messages.info_of, records))

    async def _sweep(self, op: messages.Sweep) -> int:
        """Calls that come meanwhile are for the next sweep."""
        resolve = self._callbacks.resolve
        offers = {name: resolve("functions", it) for name, it in op.functions.items()}
        calls = []
        for managed in self._manager.live():
            record, supervisor = managed.record, managed.supervisor
            if (
                supervisor
                and record.owner == self._policy.owner
                and matching([record], op.labels, None)
            ):
                calls += supervisor.functions.relay(offers)
        if calls:
            await asyncio.wait(calls)
        return len(calls)

    async def _list_snapshots(self, op: messages.ListSnapshots) -> list[dict[str, Any]]:
        return [vars(snapshot) for snapshot in await self._snapshots().list()]

    async def _delete_snapshot(self, op: messages.DeleteSnapshot) -> bool:
        return await self._snapshots().delete(op.reference)

    def _export_snapshot(self, op: messages.ExportSnapshot) -> AsyncGenerator[bytes, None]:
        return self._snapshots().export_stream(op.reference)

    async def _import_snapshot(self, op: messages.ImportSnapshot) -> dict[str, Any]:
        store, expiry = self._snapshots(), self._policy.import_expiry
        added = await self._policy.add_snapshot(
            lambda most: store.import_stream(op.pieces, op.name, max_size=most, expiry=expiry)
        )
        return vars(added)

    def _snapshots(self) -> SnapshotStore:
        return SnapshotStore(self._manager.snapshot_store, self._policy.owner)
