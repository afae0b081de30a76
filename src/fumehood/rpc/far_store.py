"""The client's side of `stores`. Each call has a session of its own."""

import builtins
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager

from fumehood.ops import Operation, Reply
from fumehood.rpc import messages
from fumehood.rpc.answering import Answering
from fumehood.rpc.connection import Dial, connect, hang_up
from fumehood.rpc.messages import Labels, SandboxInfo
from fumehood.rpc.peer import Peer
from fumehood.snapshots import Snapshot
from fumehood.snapshots.store import read_file, write_file
from fumehood.supervisor.functions import Offer


class FarStore:
    """Its calls on snapshots are those of `SnapshotStore`."""

    def __init__(self, dial: Dial) -> None:
        self._dial = dial
        self._answering = Answering()

    async def sandboxes(self, labels: Labels, state: str | None) -> builtins.list[SandboxInfo]:
        return await self._perform(messages.ListSandboxes(labels, state))

    async def sweep(self, offers: Mapping[str, Offer], labels: Labels) -> int:
        functions = {name: self._answering.refer("functions", it) for name, it in offers.items()}
        return await self._perform(messages.Sweep(functions, labels))

    async def list(self) -> builtins.list[Snapshot]:
        return [*map(Snapshot._from_json, await self._perform(messages.ListSnapshots()))]

    async def delete(self, reference: str) -> bool:
        return await self._perform(messages.DeleteSnapshot(reference))

    async def export(self, reference: str, path: str | os.PathLike[str]) -> None:
        async with (
            self._session() as peer,
            aclosing(peer.stream(messages.ExportSnapshot(reference))) as pieces,
        ):
            await write_file(pieces, path)

    async def import_(self, path: str | os.PathLike[str], name: str | None = None) -> Snapshot:
        async with self._session() as peer, aclosing(read_file(path)) as pieces:
            return Snapshot._from_json(await peer.perform(messages.ImportSnapshot(pieces, name)))

    async def _perform(self, op: Operation[Reply]) -> Reply:
        async with self._session() as peer:
            return await peer.perform(op)

    @asynccontextmanager
    async def _session(self) -> AsyncIterator[Peer]:
        peer, _ = await connect(self._dial, [self._answering])
        try:
            yield peer
        finally:
            await hang_up(peer)
