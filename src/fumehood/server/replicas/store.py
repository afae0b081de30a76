"""Sandboxes' records, as one Secret each. A key's holder reads them once, and is their one writer.

A Secret has a sandbox's record and its leftovers, so one write moves storage from one to the other.
"""

import asyncio
import builtins
import hashlib
import json
import os
import weakref
from collections.abc import Iterable, Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from fumehood.backends.kubernetes.api import Cluster, Object, Refused
from fumehood.backends.kubernetes.plan import ROLE
from fumehood.errors import BackendUnavailable, ConfigError, FumehoodError, RateLimited
from fumehood.server.replicas import objects
from fumehood.server.replicas.leases import Leases, give_up
from fumehood.store import Record
from fumehood.store.records import Leftover
from fumehood.tasks import uninterrupted

TAG_LENGTH = 12

_KEY = "fumehood/key"
_FILE = "sandbox.json"
_PAGE = "500"
_TRIES = 5
_RETRY_SECONDS = 2.0
_ABANDONED = "the replica that ran it ended"


def tag_of(owner: str) -> str:
    """How the ids of a key's sandboxes begin, so that any replica can route by one."""
    return hashlib.sha256(owner.encode()).hexdigest()[:TAG_LENGTH]


@dataclass(frozen=True)
class _Entry:
    owner: str
    record: Record | None = None
    leftovers: frozenset[Leftover] = frozenset()
    revision: str | None = None
    """None if it has no Secret."""


class SharedStore:
    """The records of named sandboxes, where every replica can read them."""

    def __init__(self, folder: Path, state: Cluster, sandboxes: Cluster, leases: Leases) -> None:
        self.folder = folder
        self._state = state
        self._sandboxes = sandboxes
        self._leases = leases
        self._entries: dict[str, _Entry] = {}
        self._records: dict[str, dict[str, Record]] = {}
        """By owner and name. It has every owner that has been loaded."""
        self._inherited: set[str] = set()
        self._turns = weakref.WeakValueDictionary[str, asyncio.Lock]()

    async def open(self) -> None:
        (self.folder / "logs").mkdir(mode=0o700, parents=True, exist_ok=True)

    async def close(self) -> None:
        pass

    async def refill_reserve(self) -> None:
        pass

    async def load(self, owner: str) -> None:
        """For a key whose Lease has just been taken."""
        found: dict[str, _Entry] = {}
        query = {"labelSelector": f"{ROLE}=record,{_KEY}={owner}", "limit": _PAGE}
        while True:
            page = await self._state.call("GET", "secrets", **query)
            for secret in page["items"]:
                found[secret["metadata"]["name"].rpartition("-")[2]] = _entry_in(secret, owner)
            if not (following := page["metadata"].get("continue")):
                break
            query["continue"] = following
        self._records[owner] = {}
        for id, entry in found.items():
            if entry.record and entry.record.state != "stopped":
                stopped = replace(entry.record, state="stopped", reason=_ABANDONED)
                entry = replace(entry, record=stopped)
            self._keep(id, entry)
        self._inherited.update(found)

    def new_id(self, owner: str) -> str:
        return tag_of(owner) + os.urandom(16).hex()[TAG_LENGTH:]

    def find(self, owner: str, name: str) -> Record | None:
        return self._records.get(owner, {}).get(name)

    def by_id(self, id: str) -> Record | None:
        return entry.record if (entry := self._entries.get(id)) else None

    def list(self, owner: str | None) -> builtins.list[Record]:
        groups = self._records.values() if owner is None else [self._records.get(owner, {})]
        return sorted((it for group in groups for it in group.values()), key=lambda it: it.created)

    def leftovers(self) -> builtins.list[Leftover]:
        return [it for entry in self._entries.values() for it in entry.leftovers]

    async def fence(self, record: Record) -> None:
        """The back end then waits until that pod has gone, so a claim never has two writers."""
        if record.backend != "kubernetes":
            raise ConfigError("replicas keep files only on Kubernetes; leave `backend` out")
        self._leases.check()
        if record.id in self._inherited and (stored := self.by_id(record.id)):
            await self._sandboxes.remove(f"pods/fumehood-{stored.storage}")
            self._inherited.discard(record.id)

    async def commit(
        self,
        *,
        add: Iterable[Record] = (),
        change: Mapping[str, Mapping[str, Any]] | None = None,
        delete: Iterable[Record] = (),
        leave: Iterable[Leftover] = (),
        settle: Iterable[Leftover] = (),
        durable: bool = True,
        frees_room: bool = False,
    ) -> None:
        """All of it or none, except that a crash can fall between two sandboxes."""
        added, deleted = {it.id: it for it in add}, {it.id for it in delete}
        changes, left, settled = change or {}, set(leave), set(settle)
        owners = {it.sandbox: it.owner for it in left} | {it.id: it.owner for it in added.values()}
        ids = sorted({*owners, *changes, *deleted, *(it.sandbox for it in settled)})

        def edited(id: str, entry: _Entry) -> _Entry:
            record = None if id in deleted else added.get(id, entry.record)
            if record and id in changes:
                record = replace(record, **changes[id])
            leftovers = (entry.leftovers | {it for it in left if it.sandbox == id}) - settled
            return replace(entry, record=record, leftovers=leftovers)

        async def write_all() -> None:
            async with AsyncExitStack() as stack:
                for id in ids:
                    await stack.enter_async_context(self._turns.setdefault(id, asyncio.Lock()))
                undo = await stack.enter_async_context(AsyncExitStack())
                for id in ids:
                    before = self._entries.get(id) or _Entry(owners.get(id, ""))
                    if (after := edited(id, before)) != before:
                        await self._write(id, after)
                        undo.push_async_callback(self._put_back, id, before)
                undo.pop_all()

        await uninterrupted(write_all())

    async def _put_back(self, id: str, entry: _Entry) -> None:
        now = self._entries.get(id)
        try:
            await self._write(id, replace(entry, revision=now.revision if now else None))
        except FumehoodError as error:
            give_up(f"it cannot undo half of a change ({error})")

    async def _write(self, id: str, entry: _Entry) -> None:
        """If this raises, nothing was written. It does not return while that is in doubt."""
        if entry.owner not in self._records:
            raise BackendUnavailable("this replica does not hold that key; try again")
        name, revision, failure = f"fumehood-sandbox-{id}", entry.revision, None
        for _ in range(_TRIES):
            self._leases.check()
            try:
                if failure:
                    # A conflict may be with a try of our own, or with a replica that took over.
                    found = await self._state.find(f"secrets/{name}")
                    revision = objects.revision_of(found) if found else None
                    await self._leases.refresh()
                revision = await self._send(name, replace(entry, revision=revision))
            except FumehoodError as error:
                if not failure and _is_plain_refusal(error):
                    raise
                failure = error
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                self._keep(id, replace(entry, revision=revision))
                return
        give_up(f"it cannot tell whether {name} was written ({failure})")

    async def _send(self, name: str, entry: _Entry) -> str | None:
        if not (entry.record or entry.leftovers):
            if entry.revision:
                await objects.delete(self._state, f"secrets/{name}", entry.revision)
            return None
        metadata = objects.metadata(name, "record", entry.revision)
        metadata["labels"][_KEY] = entry.owner
        document = {
            "record": entry.record and _as_json(entry.record),
            "leftovers": list(map(_as_json, entry.leftovers)),
        }
        body = objects.secret(metadata, {_FILE: json.dumps(document, default=dict).encode()})
        return objects.revision_of(await objects.write(self._state, "secrets", body))

    def _keep(self, id: str, entry: _Entry) -> None:
        named = self._records[entry.owner]
        if (old := self._entries.pop(id, None)) and old.record:
            named.pop(old.record.name, None)
        if entry.record:
            named[entry.record.name] = entry.record
        if entry.revision:
            self._entries[id] = entry
        else:
            self._inherited.discard(id)


def _is_plain_refusal(error: FumehoodError) -> bool:
    if isinstance(error, Refused):
        return error.status in (400, 401, 403, 413)
    return isinstance(error, ConfigError | RateLimited)


def _as_json(row: Record | Leftover) -> dict[str, Any]:
    return {field.name: getattr(row, field.name) for field in fields(row)}


def _entry_in(secret: Object, owner: str) -> _Entry:
    content = objects.file_in(secret, _FILE)
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        document = json.loads(content)
        record = Record(**document["record"]) if document["record"] else None
        leftovers = frozenset(Leftover(**it) for it in document["leftovers"])
        return _Entry(owner, record, leftovers, objects.revision_of(secret))
    raise ConfigError(f"{objects.called(secret)} is damaged; put back a copy of it, or delete it")
