"""What a manager needs of the place where its records are kept. `Store` is the usual one."""

import builtins
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Protocol

from fumehood.store.records import Leftover, Record


class RecordStore(Protocol):
    folder: Path
    """For the logs."""

    async def open(self) -> None: ...
    async def close(self) -> None: ...
    async def refill_reserve(self) -> None: ...

    def new_id(self, owner: str) -> str: ...
    def find(self, owner: str, name: str) -> Record | None: ...
    def by_id(self, id: str) -> Record | None: ...
    def list(self, owner: str | None) -> builtins.list[Record]: ...
    def leftovers(self) -> builtins.list[Leftover]: ...

    async def fence(self, record: Record) -> None:
        """Before each start: end whatever an earlier writer of the store left running of it."""

    async def commit(
        self,
        *,
        add: Iterable[Record] = (),
        change: Mapping[str, Mapping[str, object]] | None = None,
        delete: Iterable[Record] = (),
        leave: Iterable[Leftover] = (),
        settle: Iterable[Leftover] = (),
        durable: bool = True,
        frees_room: bool = False,
    ) -> None:
        """If it raises, nothing has changed."""
