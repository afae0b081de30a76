"""Where a named sandbox's files are kept: choosing the back end, and removing what is left over."""

import asyncio
import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from fumehood.backends import registry
from fumehood.errors import ConfigError, FumehoodError
from fumehood.manager import codec
from fumehood.options import Options
from fumehood.options.layers import STORED_DISK
from fumehood.snapshots import SnapshotStore
from fumehood.store import Record, RecordStore, logs
from fumehood.store.records import Leftover

_REMOVAL_SECONDS = 600.0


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
        logs.remove(store.folder, leftover.sandbox)
    with suppress(FumehoodError):  # What mattered is done, and doing it twice is harmless.
        await snapshots.unpin(leftover.name)
        await store.commit(settle=[leftover], durable=False, frees_room=True)
        await store.refill_reserve()
