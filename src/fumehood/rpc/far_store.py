"""The client's side of `stores`. Each call has a session of its own."""

import builtins
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from typing import Any

from fumehood.rpc.answering import Answering
from fumehood.rpc.connection import Dial, connect, hang_up
from fumehood.rpc.peer import Peer
from fumehood.rpc.status import SandboxInfo
from fumehood.snapshots import Snapshot
from fumehood.snapshots.store import read_file, write_file
from fumehood.supervisor.functions import Offer

Labels = Mapping[str, str | None] | None


class FarStore:
    """Its calls on snapshots are those of `SnapshotStore`."""

    def __init__(self, dial: Dial) -> None:
        self._dial = dial
        self._answering = Answering()

    async def sandboxes(self, labels: Labels, state: str | None) -> builtins.list[SandboxInfo]:
        return [*await self._call("list", builtins.list[SandboxInfo], labels=labels, state=state)]

    async def sweep(self, offers: Mapping[str, Offer], labels: Labels) -> int:
        functions = {name: self._answering.refer("functions", it) for name, it in offers.items()}
        return int(await self._call("sweep", int, functions=functions, labels=labels))

    async def list(self) -> builtins.list[Snapshot]:
        return [*map(Snapshot._from_json, await self._call("snapshots.list", builtins.list))]

    async def delete(self, reference: str) -> bool:
        return bool(await self._call("snapshots.delete", bool, reference=reference))

    async def export(self, reference: str, path: str | os.PathLike[str]) -> None:
        async with (
            self._session() as peer,
            aclosing(peer.stream("snapshots.export", bytes, reference=reference)) as pieces,
        ):
            await write_file(pieces, path)

    async def import_(self, path: str | os.PathLike[str], name: str | None = None) -> Snapshot:
        async with self._session() as peer, aclosing(read_file(path)) as pieces:
            return Snapshot._from_json(await peer.pour("snapshots.import", dict, pieces, name=name))

    async def _call(self, op: str, kind: Any, /, **arguments: object) -> Any:
        async with self._session() as peer:
            return await peer.call(op, kind, **arguments)

    @asynccontextmanager
    async def _session(self) -> AsyncIterator[Peer]:
        peer, _ = await connect(self._dial, self._answering.handlers())
        try:
            yield peer
        finally:
            await hang_up(peer)
