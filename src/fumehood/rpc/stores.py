"""Calls about all of an owner's sandboxes and snapshots, which need no open sandbox."""

import asyncio
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

from fumehood.manager import Manager
from fumehood.rpc.callbacks import Callbacks
from fumehood.rpc.peer import Exchange, Handler
from fumehood.rpc.status import SandboxInfo
from fumehood.rpc.terms import Terms
from fumehood.store.database import matching

if TYPE_CHECKING:
    from fumehood.snapshots import SnapshotStore


class Stores:
    def __init__(self, manager: Manager, terms: Terms, callbacks: Callbacks) -> None:
        self._manager = manager
        self._terms = terms
        self._callbacks = callbacks

    def handlers(self) -> dict[str, Handler]:
        snapshots = ("list", "delete", "export", "import")
        return {
            "list": self._list,
            "sweep": self._sweep,
            **{f"snapshots.{name}": getattr(self, f"_snapshots_{name}") for name in snapshots},
        }

    async def _list(
        self, _: Exchange, labels: dict[str, str | None] | None, state: str | None
    ) -> list[SandboxInfo]:
        return list(map(SandboxInfo._of, self._manager.list(self._terms.owner, labels, state)))

    async def _sweep(
        self, _: Exchange, functions: dict[str, str], labels: dict[str, str | None] | None
    ) -> int:
        """Answer the calls that wait now. Those that come meanwhile are for the next sweep."""
        offers = {name: self._callbacks.resolve("functions", it) for name, it in functions.items()}
        calls = []
        for managed in self._manager.live():
            record, supervisor = managed.record, managed.supervisor
            if (
                supervisor
                and record.owner == self._terms.owner
                and matching([record], labels, None)
            ):
                calls += supervisor.functions.relay(offers)
        if calls:
            await asyncio.wait(calls)
        return len(calls)

    async def _snapshots_list(self, _: Exchange) -> list[dict[str, Any]]:
        return [vars(snapshot) for snapshot in await self._snapshots().list()]

    async def _snapshots_delete(self, _: Exchange, reference: str) -> bool:
        return await self._snapshots().delete(reference)

    async def _snapshots_export(self, call: Exchange, reference: str) -> None:
        async with aclosing(self._snapshots().export_stream(reference)) as pieces:
            async for piece in pieces:
                await call.send(piece)

    async def _snapshots_import(self, call: Exchange, name: str | None) -> dict[str, Any]:
        store, expiry = self._snapshots(), self._terms.import_expiry
        added = await self._terms.add_snapshot(
            lambda most: store.import_stream(call.rest(), name, max_size=most, expiry=expiry)
        )
        return vars(added)

    def _snapshots(self) -> "SnapshotStore":
        from fumehood.snapshots import SnapshotStore

        return SnapshotStore(self._manager.snapshot_store, self._terms.owner)
