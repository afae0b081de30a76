"""One client's session: the sandbox that it has opened, and the steps of that sandbox's life."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from fumehood.backends.base import Ending
from fumehood.errors import ConfigError, FumehoodError, SandboxGone, SandboxPaused
from fumehood.manager import ManagedSandbox, codec
from fumehood.options import Options
from fumehood.rpc.callbacks import Audience, Callbacks, fetch_secrets
from fumehood.rpc.peer import Exchange, Peer
from fumehood.rpc.status import MISSING, OWN, Description, Status
from fumehood.rpc.stores import Stores
from fumehood.rpc.terms import Terms
from fumehood.rpc.work import Work
from fumehood.store import LogEntry, check_name
from fumehood.store.records import State
from fumehood.supervisor.core import Supervisor
from fumehood.supervisor.services import bring_up
from fumehood.supervisor.stats import Stats

if TYPE_CHECKING:
    from fumehood.rpc.service import Service

_RESCUE_SECONDS = 120.0
_CALLS = """
    open describe close start stop pause resume destroy stats logs snapshot restore fork update
    halt
"""


class Session:
    def __init__(self, service: "Service", terms: Terms) -> None:
        self.terms = terms
        self.name: str | None = None
        self.peer = peer = Peer(serving=True, room=terms.new_room())
        self.callbacks = Callbacks(peer, lambda: self._audience)
        self._service = service
        self._work = Work(peer, self._live, terms)
        self._options: Options | None = None
        self._managed: ManagedSandbox | None = None
        self._own: Supervisor | None = None
        """An unnamed sandbox, or a named one while the client fills it."""
        self._remains: Supervisor | None = None
        """Has the files of an unnamed one that has died, while the client saves its work."""
        self._followed: Supervisor | None = None
        self._policy: Options | None = None
        self._runs = self._policies = 0
        self._told: Status | None = None
        self._equipping: asyncio.Task[None] | None = None
        self._left = False
        peer.handlers |= {name: getattr(self, f"_{name}") for name in _CALLS.split()}
        peer.handlers |= {"broken": self._broken, **self._work.handlers()}
        peer.handlers |= Stores(service.manager, terms, self.callbacks).handlers()
        peer.before_reply, peer.admit = self.announce, terms.admit

    def announce(self) -> None:
        """Tell the client what has changed."""
        supervisor = self._supervisor
        if self._left or not (supervisor or self._managed):
            return
        if supervisor and supervisor is not self._followed:
            self._runs += 1
            supervisor.link.after_end(self.announce)
            if self._managed:
                self._equipping = asyncio.create_task(self._equip_quietly())
        policy = supervisor.network.options if supervisor else self._policy
        self._policies += policy is not self._policy
        self._followed, self._policy = supervisor, policy
        ports = vars(supervisor).get("ports", ()) if supervisor else ()
        status = Status(
            self._state(),
            self._runs,
            None if self._managed or not supervisor else supervisor.link.ending,
            sorted((listener.host, listener.port) for listener in ports),
            self._policies,
        )
        if status != self._told:
            self._told = status
            ending = status.ending and vars(status.ending)
            self.peer.tell("status", status=vars(status) | {"ending": ending})

    async def leave(self) -> None:
        """End what the client began and waits for, and its sandbox if that has no name."""
        self._left = True
        if self.name is not None:
            self.callbacks.withdraw()
        elif self._own:
            await self._own.close()
        await self.peer.settle()
        await self._work.let_go()
        if self.name is None and self._own:
            await self._own.close()  # It may have been starting.
        self.callbacks.withdraw()

    @property
    def _supervisor(self) -> Supervisor | None:
        return self._managed.supervisor if self._managed else self._own

    @cached_property
    def _audience(self) -> Audience:
        service, owner, name = self._service, self.terms.owner, self.name
        if name is None:
            return Audience(self, lambda: [self.callbacks])
        return Audience((owner, name), lambda: [s.callbacks for s in service.attached(owner, name)])

    def _state(self) -> State:
        supervisor = self._supervisor
        if supervisor and supervisor.link.alive:
            return "paused" if supervisor.paused else "running"
        if self._managed is None or self._managed.state == "gone":
            return "gone"
        return "paused" if self._managed.state == "paused" and not supervisor else "stopped"

    def _live(self) -> Supervisor:
        supervisor = self._remains or self._supervisor
        if self._left or not (supervisor or self._managed):
            raise SandboxGone("the sandbox has been closed; open it again")
        if supervisor and (supervisor.link.alive or not self._managed):
            if supervisor.link.ending:
                raise supervisor.link.gone()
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

    async def _open(
        self,
        call: Exchange,
        options: dict[str, Any],
        name: str | None = None,
        id: str | None = None,
        create: bool = True,
        start: bool = True,
        exclusive: bool = False,
        populate: bool = False,
    ) -> Description:
        """Without `start`, only attach; to the sandbox with `id`, if that is given."""
        if self._options or self._left:
            raise ConfigError("a session has one sandbox; connect again for another")
        self.name = None if name is None else check_name(name)
        manager, owner = self._service.manager, self.terms.owner
        asked = codec.from_wire(options, self.callbacks.resolve)
        is_reviewed = asked.workspace and asked.workspace_mode == "review"
        if is_reviewed and not populate:
            raise ConfigError("a reviewed `workspace` stays with the client; copy it in instead")
        asked = replace(asked, owner=owner, hooks=asked.hooks[:1])
        vetted = self.terms.vet(replace(asked, snapshot_store=manager.snapshot_store))
        self._options = vetted = replace(vetted, owner=owner)
        if name is None:
            await self._start_own(
                replace(vetted, workspace=None) if is_reviewed else vetted, populate
            )
            if self._own and (populate or vetted.snapshot):  # A fork is reviewed too.
                self._own.link.before_end = self._let_client_rescue
        elif start:
            await fetch_secrets(vetted)
            filler = self._populate if populate else None
            self._managed = await self.terms.open(
                manager, name, asked, vetted, create=create, exclusive=exclusive, populate=filler
            )
        else:
            managed = manager.get(owner, name)
            if managed is None or id not in (None, managed.record.id):
                raise SandboxGone(f"{MISSING} {name!r}; `fumehood ls` lists them")
            self._managed = managed
        if self._managed:
            await self._equip()
        described = self._description()
        return replace(described, warnings=described.warnings + (self._left_out() if start else []))

    def _left_out(self) -> list[str]:
        """What a snapshot could not fill. It is told once."""
        if not (filled := self._managed or self._own):
            return []
        lines, filled.left_out = filled.left_out, ()
        return list(lines)

    async def _start_own(self, options: Options, populate: bool) -> None:
        if not populate:
            self._own = await self.terms.start(options)
            return
        supervisor = await self.terms.start(replace(options, setup=(), services=()))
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
        own = self._own
        if own and own.link.remains and (link := await own.link.remains):
            self._remains = Supervisor(link.boundary, own.options, link)
        with suppress(FumehoodError, TimeoutError):
            async with asyncio.timeout(_RESCUE_SECONDS):
                await self.peer.call("rescue")
        self._remains = None

    async def _populate(self, supervisor: Supervisor) -> None:
        self._own = supervisor
        try:
            self.announce()
            await self.peer.call("populate", described=self._description())
        finally:
            self._own = None

    async def _equip(self) -> None:
        """Give this client's functions and hooks to a sandbox, whoever started it."""
        supervisor, options = self._supervisor, self._options
        if supervisor and supervisor.link.alive and options and not self._left:
            if options.hooks:
                self._audience.join(supervisor)
            if options.functions:
                with suppress(SandboxPaused):  # New names are declared at the resume.
                    await supervisor.functions.offer(options.functions)

    async def _equip_quietly(self) -> None:
        with suppress(FumehoodError):
            await self._equip()

    async def _describe(self, _: Exchange) -> Description:
        return self._description()

    def _description(self) -> Description:
        supervisor, managed = self._supervisor, self._managed
        options = supervisor.network.options if supervisor else self._named().options
        if managed:
            options = managed.options
        elif supervisor and self._options:
            # Without what a supervisor adds for itself, such as the roots of mounts.
            options = self._options
        held = supervisor.protections if supervisor else None
        identity = supervisor.options.identity if supervisor else None
        recording = supervisor.link.recording if supervisor else None
        return Description(
            managed.record.id if managed else identity[0] if identity else None,
            codec.to_stored(self.terms.show(options)),
            dict(held) if held else None,
            held.backend if held else options.backend,
            held.isolation if held else "",
            held.fingerprint if held else "",
            held.pause_keeps_memory if held else True,
            [(it.path, it.reason) for it in supervisor.withheld] if supervisor else [],
            list(managed.warnings) if managed else [],
            recording.recorder.sandbox if recording else None,
        )

    async def _close(self, _: Exchange) -> None:
        await self.leave()

    def _broken(self, how: str) -> None:
        if supervisor := self._supervisor:
            supervisor.link.abort(Ending(f"its guest broke the protocol ({how[:200]!r})"))

    async def _start(self, call: Exchange) -> Description:
        """The client has seen the options in force, so only its secrets are of use."""
        managed, options = self._named(), self._options
        assert options
        await fetch_secrets(options)
        own = {name: getattr(options, name) for name in OWN}
        await managed.start(Options(**own, asked=options.asked & OWN, owner=options.owner))
        await self._equip()
        return await self._describe(call)

    async def _stop(self, _: Exchange) -> None:
        await self._named().stop()

    async def _pause(self, _: Exchange) -> None:
        if self._managed or self._state() == "running":
            await (self._managed or self._live()).pause()

    async def _resume(self, call: Exchange) -> None:
        await (self._start(call) if self._managed else self._live().resume())
        for session in self._company():
            await session._equip_quietly()

    async def _halt(self, _: Exchange) -> None:
        if self._managed is None:
            await self._live().link.halt()

    async def _destroy(self, _: Exchange) -> None:
        await self._named().destroy()

    async def _stats(self, _: Exchange) -> Stats:
        return await self._live().stats()

    async def _logs(self, _: Exchange) -> list[LogEntry]:
        return self._named().logs()

    async def _snapshot(self, _: Exchange, name: str | None) -> dict[str, Any]:
        from fumehood.supervisor.snapshotting import take

        if self._managed:
            taken = await self.terms.snapshot(self._managed, name)
        else:
            taken = await self.terms.add_snapshot(lambda _: take(self._live(), name=name))
        return vars(taken)

    async def _restore(self, _: Exchange, snapshot: str) -> list[str]:
        await self._named().restore(snapshot)
        await self._equip()
        return self._left_out()

    async def _fork(self, _: Exchange, name: str) -> str:
        return (await self.terms.fork(self._named(), name)).record.id

    async def _update(self, call: Exchange, changes: dict[str, Any]) -> Description:
        network, mine = self._live().network, self._options
        assert mine
        asked = codec.changes_from_wire(changes, self.callbacks.resolve)
        vetted = self.terms.vet_update(network.options, asked)
        before = network.options
        try:
            if self._managed and "credentials" in vetted:
                await fetch_secrets(replace(mine, credentials=vetted["credentials"]))
            await network.update(vetted)
        finally:
            if network.options is not before:
                self._options = replace(mine, **vetted, asked=mine.asked | set(asked))
            for session in self._company():
                session.announce()
        return await self._describe(call)

    def _company(self) -> "list[Session]":
        return self._service.attached(self.terms.owner, self.name) if self.name else []
