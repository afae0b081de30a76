"""A named sandbox's storage, the way from its record to a supervisor, and that one's network."""

from __future__ import annotations

import asyncio
import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fumehood.attempts import AttemptLog
from fumehood.backends import registry
from fumehood.errors import ConfigError, FumehoodError
from fumehood.manager import codec
from fumehood.manager.settings import describe
from fumehood.options import Options, network
from fumehood.options.changes import LIVE
from fumehood.options.layers import STORED_DISK
from fumehood.options.network_credentials import Credential
from fumehood.snapshots import SnapshotStore
from fumehood.store import Record, RecordStore, records
from fumehood.store.records import Leftover
from fumehood.supervisor.core import Supervisor
from fumehood.supervisor.services import Log

if TYPE_CHECKING:
    from fumehood.manager.managed import ManagedSandbox


_REMOVAL_SECONDS = 600.0


async def boot(
    managed: ManagedSandbox,
    record: Record,
    *,
    snapshot: str | None = None,
    is_new: bool = False,
    copy_workspace: bool = False,
    is_populated: bool = False,
    sealed: bool = False,
) -> Supervisor:
    """It has run no set-up and no service. A `sealed` one is only for reaching the files."""
    options = replace(
        managed.options,
        storage=record.storage,
        storage_exists=not (is_new or snapshot),
        identity=(record.id, record.name),
        snapshot=snapshot,
        image_holder=managed.record.storage,  # For a restore from a snapshot that kept no image.
        replaces_workspace=is_populated,
        snapshot_store=managed.manager.snapshot_store,
        setup=(),
        services=(),
        workspace_filled=not copy_workspace,
    )
    options = managed.manager.prepare(record, options)
    await managed.manager.store.fence(record)
    if sealed:
        options = replace(options, allow=(), credentials=(), lifetime=None, idle_timeout=None)
    # An update may have shut a credential's host, and a start would refuse that credential.
    late = () if is_new else options.credentials
    try:
        supervisor = await Supervisor.start(replace(options, credentials=()) if late else options)
    except ConfigError:
        if snapshot or not sealed or _bare(options) == options:
            raise
        supervisor = await Supervisor.start(_bare(options))
    boundary = supervisor.guest.boundary
    why, boundary.memory_left_out = boundary.memory_left_out, None
    if snapshot:
        managed.left_out = supervisor.left_out
    elif why:
        managed.left_out = (f"the sandbox's memory and processes were left out; {why}",)
        managed.log("fumehood", f"{managed.left_out[0]}\n")
    try:
        await supervisor.files.sweep()
        await supply_credentials(supervisor, late, managed.log)
    except BaseException:
        await supervisor.close()
        raise
    return supervisor


async def supply_credentials(
    supervisor: Supervisor, credentials: Sequence[Credential], log: Log
) -> None:
    """Add each, or put it in the place of the one that it renews."""
    for credential in credentials:
        held = supervisor.network.options.credentials
        others = [other for other in held if describe(other) != describe(credential)]
        try:
            await supervisor.network.update({"credentials": (*others, credential)})
        except ConfigError as error:
            log("fumehood", f"{error}\n")


async def catch_up(new: Supervisor, old: Supervisor, log: Log) -> None:
    """Give `new` what `old` was given while `new` was being filled."""
    if changes := _changes(new.network.options, old.network.options):
        await new.update({**changes, "credentials": ()})
        await supply_credentials(new, old.network.options.credentials, log)


async def check_update(options: Options, changes: Mapping[str, Any], *, is_live: bool) -> None:
    """Refuse now what the next start would."""
    changed = replace(options, **changes)
    if changes.keys() & {"mounts", "unsafe_mounts"}:
        changed = await asyncio.to_thread(_with_binds, changed)
        try:
            options = await asyncio.to_thread(_with_binds, options)
        except ConfigError:  # A folder has gone, and this update is the way out.
            options = replace(options, binds=changed.binds)
    if changes.keys() - LIVE:
        registry.get(options.backend).check_update(options, changed)
    if not is_live and changes.keys() & network.NAMES:
        from fumehood.firewall.gate import Gate

        new = tuple(it for it in changed.credentials if it not in options.credentials)
        await Gate(AttemptLog()).apply(replace(changed, credentials=new))


def _with_binds(options: Options) -> Options:
    from fumehood.workspace.binds import BindPlan

    if not options.has_mounts:
        return options
    with closing(BindPlan(options)) as plan:
        return replace(options, binds=tuple(plan.binds))


def _bare(options: Options) -> Options:
    """It writes nothing in a home that the code has spoiled, and needs no folder that has gone."""
    mounts = tuple(mount for mount in options.mounts if os.path.exists(mount.source))
    has_workspace = options.workspace and os.path.exists(options.workspace)
    options = replace(options, functions={}, tokens=None, packages=(), preload=(), trust=())
    return replace(options, mounts=mounts, workspace=options.workspace if has_workspace else None)


def _changes(before: Options, after: Options) -> dict[str, Any]:
    return {
        name: getattr(after, name) for name in LIVE if getattr(after, name) != getattr(before, name)
    }


def new_id() -> str:
    return os.urandom(16).hex()


async def pinned(options: Options, prepare: Callable[[Options], Options]) -> Options:
    """With the place for its files settled, since another back end or engine would lack them."""
    if "disk" not in options.asked:
        options = replace(options, disk=STORED_DISK)
    name = "microvm" if options.docker and options.backend == "auto" else options.backend
    if name == "auto":  # Only trying tells which it would be.
        boundary = await registry.create(replace(prepare(options), preload=()))
        name = boundary.protections.backend
        await boundary.release()
    if not registry.get(name).keeps_storage:
        raise ConfigError(
            f"the {name} back end cannot keep a named sandbox's files; use another, or no name"
        )
    engine = options.engine or await registry.get(name).locate(options)
    return replace(options, backend=name, engine=engine)


def files_of(record: Record) -> Leftover:
    return Leftover("storage", record.storage, record.owner, record.id, record.options_json)


def passing_snapshot(record: Record) -> Leftover:
    """One that is needed only for a fork."""
    return Leftover("snapshot", f"fork-{new_id()}", record.owner, record.id, record.options_json)


async def remove(store: RecordStore, snapshots: SnapshotStore, leftover: Leftover) -> None:
    """If this fails, the leftover is still listed, for another try."""
    async with asyncio.timeout(_REMOVAL_SECONDS):
        if leftover.kind == "snapshot":
            await snapshots.delete(leftover.name)
        else:
            options = codec.from_stored(json.loads(leftover.options_json))
            options = replace(options, owner=leftover.owner, storage=leftover.name)
            await registry.get(options.backend).remove_storage(options)
    if store.by_id(leftover.sandbox) is None:
        records.remove(store.folder, leftover.sandbox)
    with suppress(FumehoodError):  # What mattered is done, and doing it twice is harmless.
        await snapshots.unpin(leftover.name)
        await store.commit(settle=[leftover], durable=False, frees_room=True)
        await store.refill_reserve()
