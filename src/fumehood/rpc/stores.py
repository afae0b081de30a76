"""Calls about all of an owner's sandboxes and snapshots, which need no open sandbox."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

from fumehood.manager import Manager
from fumehood.rpc import messages
from fumehood.rpc.callbacks import Callbacks
from fumehood.rpc.policy import SessionPolicy
from fumehood.snapshots import SnapshotStore
from fumehood.store.database import matching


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
