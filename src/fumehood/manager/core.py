"""The manager: finds and makes the named sandboxes of one store, and keeps count of them."""

from __future__ import annotations

import asyncio
import builtins
import logging
import os
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from fumehood.errors import ConfigError, FumehoodError, RateLimited, SandboxGone
from fumehood.manager import booting, codec
from fumehood.manager.managed import ManagedSandbox, checked_extra
from fumehood.manager.settings import Settings
from fumehood.options import Options
from fumehood.snapshots import SnapshotStore
from fumehood.store import Record, RecordStore, Store, check_name
from fumehood.store.database import matching
from fumehood.store.records import Leftover
from fumehood.supervisor.core import Supervisor
from fumehood.tasks import Tasks, uninterrupted

Populate = Callable[[Supervisor], Awaitable[object]]

_RECOVERY_SECONDS = 10.0
_SHUTDOWN_SECONDS = 10.0
_RETRY_SECONDS = 5.0  # No one knows when a sandbox will stop.
_T = TypeVar("_T")
_logger = logging.getLogger("fumehood")


class Manager:
    """`prepare` may add to the options of each start, or refuse it. What it adds is not stored.

    Snapshots are kept in the folder `snapshot_store`, or else with the user's own.
    """

    def __init__(
        self,
        store: str | os.PathLike[str] | RecordStore,
        *,
        snapshot_store: str | None = None,
        max_running: int | None = None,
        prepare: Callable[[Record, Options], Options] | None = None,
    ) -> None:
        self.store: RecordStore = (
            Store(Path(store)) if isinstance(store, str | os.PathLike) else store
        )
        self.snapshot_store = snapshot_store
        self.max_running = max_running
        """For all owners together. Each also has the option of the same name."""
        self.on_change: builtins.list[Callable[[ManagedSandbox], object]] = []
        self.prepare = prepare or (lambda record, options: options)
        self._sandboxes: dict[tuple[str, str], ManagedSandbox] = {}
        self._active: set[ManagedSandbox] = set()
        self._tasks = Tasks()
        self.is_open = False

    async def start(self) -> None:
        """Take the store, and remove whatever a crash left half made or half removed."""
        await self.store.open()
        self.is_open = True
        # An engine that does not answer must not keep the other sandboxes waiting.
        await asyncio.wait([self.recover(None)], timeout=_RECOVERY_SECONDS)

    def recover(self, owner: str | None) -> asyncio.Task[None]:
        """Begin to remove the leftovers of an owner, or of all, that has no step under way."""
        leftovers = [it for it in self.store.leftovers() if owner in (None, it.owner)]
        return self.spawn(self.discard(*leftovers))

    async def shutdown(self) -> None:
        """Stop every sandbox, and let go of the store."""
        self.is_open = False
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_SHUTDOWN_SECONDS)
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)
        reason = "the process that ran it was shut down"
        await asyncio.gather(
            *(it.stop_in_turn(reason) for it in self.live()), return_exceptions=True
        )
        await self.store.close()

    @property
    def running(self) -> int:
        """How many are running, paused, or in the middle of a step."""
        return len(self._active)

    def live(self) -> builtins.list[ManagedSandbox]:
        return [managed for managed in self._active if managed.supervisor]

    def active(self, owner: str) -> builtins.list[ManagedSandbox]:
        """Those that are live, or may be once their steps are done."""
        return [managed for managed in self._active if managed.record.owner == owner]

    def get(self, owner: str, name: str) -> ManagedSandbox | None:
        managed = self._find(owner, check_name(name))
        return managed if managed and managed.state != "gone" else None

    def by_id(self, id: str) -> ManagedSandbox | None:
        record = self.store.by_id(id) if id.isascii() else None
        return self.get(record.owner, record.name) if record else None

    def list(
        self,
        owner: str | None,
        labels: Mapping[str, str | None] | None = None,
        state: str | None = None,
    ) -> builtins.list[Record]:
        # On a full disk, a change of state may not have been written.
        held = {managed.record.id: managed.record for managed in self._sandboxes.values()}
        records = (held.get(it.id, it) for it in self.store.list(owner))
        return matching((it for it in records if it.state != "gone"), labels, state)

    async def open(
        self,
        name: str,
        options: Options,
        *,
        create: bool = True,
        exclusive: bool = False,
        populate: Populate | None = None,
        extra: Mapping[str, Any] | None = None,
    ) -> ManagedSandbox:
        """Find or make `name`, and have it running. A creation that is cancelled is undone."""
        check_name(name)
        self.check_open()
        while managed := self._find(options.owner, name):
            async with managed.turn:  # It may be in the making, or on its way out.
                if managed.state == "gone":
                    continue
            if exclusive:
                raise _taken(name)
            try:
                await managed.start(options)
            except SandboxGone:
                if managed.record.state != "gone":
                    raise
            else:
                return managed
        if not create:
            raise SandboxGone(f"there is no sandbox named {name!r}; `fumehood ls` lists them")
        managed = self._enrol(name, _settings_of(options), extra)

        async def make() -> None:
            pinned = await booting.pinned(options, partial(self.prepare, managed.record))
            managed.settings = _settings_of(pinned)
            await self._create([managed], populate=populate)

        await self._in_the_making([managed], make)
        return managed

    async def make_forks(
        self, source: ManagedSandbox, names: Sequence[str | None], extra: Mapping[str, Any] | None
    ) -> builtins.list[ManagedSandbox]:
        owner = source.record.owner
        if source.options.workspace and source.options.workspace_mode == "direct":
            raise ConfigError(
                "a fork would share this sandbox's workspace, which is the host's own folder; use"
                " workspace_mode='review'"
            )
        stem = source.record.name[:54]
        chosen = [f"{stem}-{os.urandom(4).hex()}" if it is None else check_name(it) for it in names]
        for index, name in enumerate(chosen):
            if self._find(owner, name) or name in chosen[:index]:
                raise _taken(name)
        forks = [self._enrol(name, source.settings.copy(), extra) for name in chosen]
        passing = booting.passing_snapshot(source.record)

        async def make() -> None:
            await self.store.commit(leave=[passing])
            try:
                snapshot = await source.in_turn(source.snapshot_in_turn, passing.name)
                for fork in forks:  # Its rules may have changed while it waited for its turn.
                    fork.settings = source.settings.copy()
                await self._create(forks, snapshot=snapshot.id)
            finally:
                await self.discard(passing)

        await self._in_the_making(forks, make)
        return forks

    def _find(self, owner: str, name: str) -> ManagedSandbox | None:
        if (owner, name) not in self._sandboxes and (record := self.store.find(owner, name)):
            self._sandboxes[owner, name] = ManagedSandbox(
                self, record, Settings(record.options, owner)
            )
        return self._sandboxes.get((owner, name))

    def _enrol(
        self, name: str, settings: Settings, extra: Mapping[str, Any] | None
    ) -> ManagedSandbox:
        """It counts as gone until it is stored."""
        record = Record(
            id=self.store.new_id(settings.options.owner),
            owner=settings.options.owner,
            name=name,
            state="gone",
            reason=None,
            created=time.time(),
            started=None,
            backend=settings.options.backend,
            storage=booting.new_id(),
            labels=settings.options.labels,
            extra=checked_extra(extra or {}),
            options_json=settings.json,
        )
        return ManagedSandbox(self, record, settings)

    async def _in_the_making(
        self, sandboxes: Sequence[ManagedSandbox], make: Callable[[], Coroutine[Any, Any, None]]
    ) -> None:
        """Hold their names, and their slots in the quota, while `make` runs."""
        async with AsyncExitStack() as turns:
            for managed in sandboxes:
                self._sandboxes[managed.record.owner, managed.record.name] = managed
                await turns.enter_async_context(managed.turn_taken())
            for managed in sandboxes:
                managed.claim_slot()
            making = self.spawn(make())
            try:
                await asyncio.wait([making])
            except asyncio.CancelledError:
                making.cancel()
                await uninterrupted(asyncio.wait([making]))  # The names are not free until then.
                raise
            self.outcome(making)

    async def _create(
        self,
        sandboxes: Sequence[ManagedSandbox],
        *,
        populate: Populate | None = None,
        snapshot: str | None = None,
    ) -> None:
        """They come to exist together, in one commit, once each is set up and healthy."""
        for managed in sandboxes:
            settings = managed.settings
            managed.record = replace(
                managed.record, backend=settings.options.backend, options_json=settings.json
            )
        files = [booting.files_of(managed.record) for managed in sandboxes]
        made: builtins.list[Supervisor] = []
        storing: asyncio.Future[None] | None = None
        try:
            await self.store.commit(leave=files)
            for managed in sandboxes:
                made.append(await managed.make(populate, snapshot))
            records = [replace(it.record, state="running", started=time.time()) for it in sandboxes]
            storing = asyncio.ensure_future(self.store.commit(add=records, settle=files))
            await asyncio.shield(storing)
        finally:
            if storing:
                await asyncio.wait([storing])  # A commit cannot be called back.
            if storing and not storing.exception():
                for managed, record, supervisor in zip(sandboxes, records, made, strict=True):
                    managed.record = record
                    managed.adopt(supervisor, "created")
            else:
                await asyncio.gather(*(it.close() for it in made), return_exceptions=True)
                await self.discard(*files)

    async def discard(self, *leftovers: Leftover) -> None:
        for leftover in leftovers:
            try:
                await booting.remove(self.store, self.snapshots_of(leftover.owner), leftover)
            except (FumehoodError, OSError) as error:
                _logger.warning("the %s %s stays for now: %s", leftover.kind, leftover.name, error)

    def snapshots_of(self, owner: str) -> SnapshotStore:
        return SnapshotStore(self.snapshot_store, owner)

    def check_room(self, managed: ManagedSandbox) -> None:
        others = [other for other in self._active if other.has_slot and other is not managed]
        own = sum(other.record.owner == managed.record.owner for other in others)
        for count, most in ((own, managed.options.max_running), (len(others), self.max_running)):
            if most is not None and count >= most:
                raise RateLimited(
                    f"as many named sandboxes are running as may ({most}); stop one, or raise"
                    " `max_running`",
                    _RETRY_SECONDS,
                )

    def check_open(self) -> None:
        if not self.is_open:
            raise _shut()

    def activate(self, managed: ManagedSandbox) -> None:
        self._active.add(managed)

    def changed(self, managed: ManagedSandbox) -> None:
        key = managed.record.owner, managed.record.name
        if managed.supervisor or managed.steps:
            self._active.add(managed)
        else:
            self._active.discard(managed)
        if (
            managed.state == "gone"
            and not managed.turn.locked()
            and self._sandboxes.get(key) is managed
        ):
            del self._sandboxes[key]
        for tell in self.on_change:
            try:
                tell(managed)
            except Exception:
                _logger.exception("a manager's on_change failed")

    def spawn(self, work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        """A task that only `shutdown` cancels."""
        return self._tasks.start_for_caller(work)

    def outcome(self, task: asyncio.Task[_T]) -> _T:
        if task.cancelled():
            raise _shut()
        return task.result()


def _settings_of(options: Options) -> Settings:
    settings = Settings(codec.to_stored(options), options.owner)
    settings.hold(options)
    return settings


def _taken(name: str) -> ConfigError:
    return ConfigError(f"there is a sandbox named {name!r} already; open it, or use another name")


def _shut() -> SandboxGone:
    return SandboxGone("the process that runs this sandbox is shutting down; open it again")
