"""One named sandbox. Its steps take turns, and each finishes even if its caller has gone."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from fumehood.errors import ConfigError, FumehoodError, SandboxGone
from fumehood.manager import booting
from fumehood.manager.settings import Settings
from fumehood.ops.sandbox import Pause, Resume, TakeSnapshot, Update, Updated
from fumehood.options import Options, parse_option
from fumehood.snapshots import Snapshot
from fumehood.store import LogEntry, Record, records
from fumehood.store.records import Leftover, State
from fumehood.supervisor.core import Supervisor
from fumehood.supervisor.guest_connection import CLOSED
from fumehood.supervisor.services import bring_up

if TYPE_CHECKING:
    from fumehood.manager.core import Manager, Populate

_LARGEST_EXTRA = 1 << 20
_T = TypeVar("_T")


class ManagedSandbox:
    """A name, its files, and its supervisor while it runs."""

    def __init__(self, manager: Manager, record: Record, settings: Settings) -> None:
        self.record = record
        self.supervisor: Supervisor | None = None
        """A new one after each start and each restore."""
        self.left_out: tuple[str, ...] = ()
        """What it was not given of its last snapshot, until a client has been told."""
        self.manager = manager
        self._store = manager.store
        self.settings = settings
        self.turn = asyncio.Lock()
        self.adding = asyncio.Lock()
        """Held from reading a list to storing it with more, so that no addition is lost."""
        self.steps = 0
        self.has_slot = False
        self._awaits_services = False

    @property
    def state(self) -> State:
        """Its supervisor's, while it has one. The record follows that, for those who list it."""
        if live := self.supervisor:
            return live.state if live.guest.alive else "stopped"
        return self.record.state

    @property
    def options(self) -> Options:
        return self.settings.options

    @property
    def in_force(self) -> Options:
        """Its options, with what was added at its start, if it runs."""
        return self.supervisor.network.options if self.supervisor else self.options

    @property
    def warnings(self) -> tuple[str, ...]:
        """A line for each secret that it is running without."""
        used = self.supervisor and self.supervisor.network.options
        return tuple(
            f"the sandbox {self.record.name!r} runs without {what}, which fumehood does not store;"
            f" {'open' if 'credential' in what else 'stop it, and open'} it with that given"
            for what in (self.settings.lacking(used) if used else ())
        )

    def logs(self) -> list[LogEntry]:
        return records.read_log(self._store.folder, self.record.id)

    async def start(self, options: Options | None = None) -> None:
        """Have it running. `options` must agree with its own, and bring its secrets."""
        await self._step(self._start, options)

    async def resume(self) -> None:
        await self.start()

    async def pause(self) -> None:
        await self._step(self._pause)

    async def stop(self, reason: str = "it was stopped", *, drop_memory: bool = False) -> None:
        if drop_memory and self.supervisor:
            self.supervisor.guest.hibernates = False
        self._cut_the_wait_short()
        await self._step(self.stop_in_turn, reason)

    async def destroy(self) -> None:
        self._cut_the_wait_short()
        await self._step(self._destroy)

    async def snapshot(self, name: str | None = None) -> Snapshot:
        return await self._step(self.snapshot_in_turn, name)

    async def restore(self, snapshot: object) -> None:
        await self._step(self._restore, parse_option("snapshot", snapshot))

    async def fork(
        self, name: str | None = None, *, extra: Mapping[str, Any] | None = None
    ) -> ManagedSandbox:
        return (await self.forks([name], extra=extra))[0]

    async def forks(
        self, names: Sequence[str | None], *, extra: Mapping[str, Any] | None = None
    ) -> list[ManagedSandbox]:
        """Running copies, from one snapshot: all of them, or none."""
        self._check_exists()
        return await self.manager.make_forks(self, names, extra)

    async def update(self, changes: Mapping[str, Any], adds: bool = False) -> Updated:
        """While it runs this takes no turn, so that shutting its network never waits."""

        async def update() -> Updated:
            self._check_exists()
            live = self.supervisor if self.supervisor and self.supervisor.guest.alive else None
            await booting.check_update(self.options, changes, is_live=bool(live))
            if live:
                return await live.perform(Update(changes, adds))
            await self._keep(None, changes, adds)
            return Updated([], list(changes))

        return await (update() if self.state in ("running", "paused") else self._step(update))

    async def update_extra(self, changes: Mapping[str, Any]) -> None:
        """None removes a key."""

        async def update() -> None:
            self._check_exists()
            merged = {**self.record.extra, **changes}
            extra = checked_extra({key: it for key, it in merged.items() if it is not None})
            await self._store.commit(change={self.record.id: {"extra": extra}})
            self.record = replace(self.record, extra=extra)

        await self._step(update)

    async def _start(self, given: Options | None) -> None:
        self._check_exists()
        if given:
            self.settings.check(self.record.name, given)
            self.settings.hold(given)
        if supervisor := await self._living():
            supervisor.guest.note_use()  # Or it could idle out before the opener's first call.
            if supervisor.paused:
                await supervisor.perform(Resume())
                await self._become("running", "resumed")
            if given and given.credentials:
                await booting.supply_credentials(supervisor, given.credentials, self.log)
            return
        self.claim_slot()
        try:
            supervisor = await booting.boot(self, self.record)
        except ConfigError as error:
            rescue = f"`fumehood snapshot take {self.record.name}` can still save its files"
            raise ConfigError(f"{error} ({rescue})") from None
        self.record = replace(self.record, started=time.time())
        self.adopt(supervisor, "started")
        await self._note()
        await self._start_services(supervisor)

    async def _pause(self) -> None:
        if (supervisor := await self._living()) and not supervisor.paused:
            if supervisor.guest.boundary.pause_keeps_memory:
                await supervisor.perform(Pause())
                await self._become("paused", "paused")
            else:
                await self.stop_in_turn("it was paused, on a back end that cannot keep its memory")

    async def stop_in_turn(self, reason: str) -> None:
        if supervisor := self.supervisor:
            try:
                await supervisor.close()
            finally:
                if (ending := supervisor.guest.ending) and ending is not CLOSED:
                    reason = ending.reason
                guest = supervisor.guest
                if guest.hibernates and (why := guest.boundary.memory_left_out):
                    reason += f", without its memory and processes; {why}"
                    self.left_out = (f"the sandbox's memory and processes were left out; {why}",)
                self.supervisor, self.has_slot = None, False
                await self._become("stopped", f"stopped: {reason}", reason)

    async def _destroy(self) -> None:
        if self.state == "gone":
            return
        files = booting.files_of(self.record)
        await self._store.commit(delete=[self.record], leave=[files], frees_room=True)
        supervisor, self.supervisor = self.supervisor, None
        self.record = replace(self.record, state="gone", reason="it was destroyed")
        try:
            if supervisor:
                supervisor.guest.hibernates = False
                await supervisor.close()
            await booting.remove(self._store, self.manager.snapshots_of(files.owner), files)
        except (FumehoodError, OSError) as error:
            raise FumehoodError(
                f"the sandbox {self.record.name!r} is destroyed, but its files stay until the next"
                f" daemon or server can remove them: {error}"
            ) from None

    async def snapshot_in_turn(self, name: str | None) -> Snapshot:
        self._check_exists()
        live = await self._living()
        supervisor = live or await booting.boot(self, self.record, sealed=True)
        try:
            snapshot = Snapshot(**await supervisor.perform(TakeSnapshot(name)))
        finally:
            if not live:
                await supervisor.close()
        self.log("fumehood", f"snapshot {snapshot.id} taken\n")
        return snapshot

    async def _restore(self, snapshot: str) -> None:
        """New files are filled beside the old, which stay in use until one commit swaps them."""
        self._check_exists()
        old = await self._living()
        record = replace(self.record, storage=booting.new_id())
        before, after = booting.files_of(self.record), booting.files_of(record)
        unwanted: Leftover | None = after
        new = None
        try:
            await self._store.commit(leave=[after])
            await self._pin(snapshot, record)
            new = await booting.boot(self, record, snapshot=snapshot, sealed=not old)
            switch = {record.id: {"storage": record.storage}}
            unwanted = None  # If this is cancelled, only the store knows which one it is.
            try:
                await self._store.commit(change=switch, settle=[after], leave=[before])
            except FumehoodError:
                unwanted = after
                raise
            self.record = replace(self.record, storage=record.storage)
            unwanted = before
            if old:
                old.guest.hibernates = False
                await old.close()
                await booting.catch_up(new, old, self.log)
                self.record = replace(self.record, started=time.time())
                self.adopt(new, f"restored from snapshot {snapshot}")
                await self._note()
            else:
                self.log("fumehood", f"restored from snapshot {snapshot}\n")
        finally:
            if new and new is not self.supervisor:
                await new.close()
            if unwanted:
                await self.manager.discard(unwanted)
        if old:
            await self._start_services(new)

    async def make(self, populate: Populate | None, fork_of: str | None) -> Supervisor:
        """Its first supervisor, with everything in place."""
        options = self.options
        if options.snapshot and not fork_of:
            await self._pin(options.snapshot, self.record)
        supervisor = await booting.boot(
            self,
            self.record,
            snapshot=fork_of or options.snapshot,
            is_new=not fork_of,
            copy_workspace=not (fork_of or populate or options.snapshot),
            is_populated=bool(populate),
        )
        supervisor.expiry.suspend()  # As without a name, it ages from when it is ready.
        try:
            if populate:
                await populate(supervisor)
            await bring_up(supervisor, () if fork_of else options.setup, options.services, self.log)
        except BaseException:
            await supervisor.close()
            raise
        return supervisor

    async def _pin(self, snapshot: str, record: Record) -> None:
        """The snapshot that the files came from does not expire while they are kept."""
        await self.manager.snapshots_of(record.owner).pin(snapshot, record.storage)

    async def _start_services(self, supervisor: Supervisor) -> None:
        self._awaits_services = True
        try:
            await bring_up(supervisor, (), self.options.services, self.log)
        except ConfigError as error:
            # Were it stopped again, a broken service would lock its owner out of the files.
            raise ConfigError(f"{error} (the sandbox runs on: open it again to do so)") from None
        finally:
            self._awaits_services = False

    def _cut_the_wait_short(self) -> None:
        """A service may never become healthy, and may have no timeout."""
        if self._awaits_services and self.supervisor:
            self.supervisor.guest.abort()

    def adopt(self, supervisor: Supervisor, event: str) -> None:
        self.supervisor = supervisor
        self.record = replace(self.record, state="running", reason=None)
        supervisor.keep = partial(self._keep, supervisor)

        def ended() -> None:
            if self.supervisor is supervisor and self.manager.is_open:
                self.manager.spawn(self.in_turn(self._living))

        supervisor.guest.after_end(ended)
        if not supervisor.guest.alive:
            ended()
        supervisor.expiry.begin()
        for line in (event, *self.warnings):
            self.log("fumehood", f"{line}\n")
        self.manager.changed(self)

    async def _keep(self, live: Supervisor | None, changes: Mapping[str, Any], adds: bool) -> None:
        """Or a restart would bring back rules that had been tightened."""
        if live and not live.guest.alive:
            raise live.guest.gone()
        self.settings.change(changes, live.network.options if live else self.options, adds)
        self.record = replace(self.record, options_json=self.settings.json)
        self.log("fumehood", f"update changed {', '.join(changes) or 'nothing'}\n")
        change = {self.record.id: {"options_json": self.record.options_json}}
        try:
            await self._store.commit(change=change, frees_room=True)
        except FumehoodError as error:
            raise FumehoodError(
                f"the new options are in force, but a restart may undo them: {error}"
            ) from None

    async def _living(self) -> Supervisor | None:
        """One that has died or expired is seen to first."""
        if self.supervisor and not self.supervisor.guest.alive:
            await self.stop_in_turn("it ended")
        return self.supervisor

    async def _become(self, state: State, event: str, reason: str | None = None) -> None:
        self.record = replace(self.record, state=state, reason=reason)
        self.log("fumehood", f"{event}\n")
        await self._note()

    async def _note(self) -> None:
        """Only listings read this, and a crash stops every sandbox, so it need not be durable."""
        self.record = replace(self.record, options_json=self.settings.json)
        names = ("state", "reason", "started", "options_json")
        change = {self.record.id: {name: getattr(self.record, name) for name in names}}
        with suppress(FumehoodError):
            await self._store.commit(change=change, durable=False)

    def log(self, source: str, text: str) -> None:
        for secret in self.settings.secret_values():
            text = text.replace(secret, "[redacted]")
        if self.state != "gone" or self.record.reason is None:  # In the making, but not destroyed.
            records.append(self._store.folder, self.record.id, source, text)

    def _check_exists(self) -> None:
        if self.state == "gone":
            raise SandboxGone(f"the sandbox {self.record.name!r} was destroyed; open a new one")

    def claim_slot(self) -> None:
        self.manager.check_room(self)
        self.has_slot = True

    async def _step(self, work: Callable[..., Awaitable[_T]], *arguments: object) -> _T:
        self.manager.check_open()
        task = self.manager.spawn(self.in_turn(work, *arguments))
        await asyncio.wait([task])
        return self.manager.outcome(task)

    async def in_turn(self, work: Callable[..., Awaitable[_T]], *arguments: object) -> _T:
        async with self.turn_taken():
            return await work(*arguments)

    @asynccontextmanager
    async def turn_taken(self) -> AsyncIterator[None]:
        self.steps += 1
        self.manager.activate(self)
        try:
            async with self.turn:
                try:
                    yield
                finally:
                    self.has_slot = self.supervisor is not None
        finally:
            self.steps -= 1
            self.manager.changed(self)


def checked_extra(extra: Mapping[str, Any]) -> dict[str, Any]:
    try:
        if len(text := json.dumps(dict(extra))) <= _LARGEST_EXTRA:
            return dict(json.loads(text))
    except (TypeError, ValueError, RecursionError):
        pass
    raise ConfigError("what is kept with a sandbox must be JSON of under 1m; keep more in a file")
