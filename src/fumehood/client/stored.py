"""Calls about all that is stored: listings, snapshots, and the host function calls that wait.

They block. In async code, call them through `asyncio.to_thread`.
"""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypedDict, Unpack

from fumehood import snapshots
from fumehood.client import endpoints
from fumehood.client.background import call
from fumehood.errors import ConfigError
from fumehood.options import Options, resolve
from fumehood.rpc.connection import FarStore
from fumehood.rpc.messages import Labels, SandboxInfo, info_of
from fumehood.store import default_folder, list_records


class Where(TypedDict, total=False):
    """The options that choose between this machine and a server."""

    config: str | os.PathLike[str] | None
    backend: str | None
    url: str | None
    api_key: str | None
    trust: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None


@dataclass(frozen=True, kw_only=True)
class Snapshot(snapshots.Snapshot):
    """A copy of a sandbox's files. Give it, its id or its name to `snapshot=` or `restore`."""

    _store: "snapshots.SnapshotStore | FarStore" = field(repr=False, compare=False)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write it to one file, which `import_snapshot` takes on any machine."""
        call(self._store.export(self.id, path))

    def delete(self) -> None:
        """Sandboxes that were started from it stay whole. A second call is harmless."""
        call(self._store.delete(self.id))


def list_sandboxes(
    *, labels: Labels = None, state: str | None = None, **where: Unpack[Where]
) -> list[SandboxInfo]:
    """The named sandboxes, oldest first. A label whose value is None matches any value."""
    options, labels = resolve(where), _checked(labels)
    if options.backend in endpoints.ELSEWHERE:
        return call(_far(options).sandboxes(labels, state))
    return list(map(info_of, list_records(default_folder(), "", labels, state)))


def list_snapshots(**where: Unpack[Where]) -> list[Snapshot]:
    store = snapshots_of(resolve(where))
    return [Snapshot(**vars(record), _store=store) for record in call(store.list())]


def import_snapshot(
    path: str | os.PathLike[str], name: str | None = None, **where: Unpack[Where]
) -> Snapshot:
    """Add what `Snapshot.export` wrote. A damaged or hostile file is refused, and adds nothing."""
    store = snapshots_of(resolve(where))
    return Snapshot(**vars(call(store.import_(path, name=name))), _store=store)


def sweep(
    *,
    functions: Mapping[str, Callable[..., object]] | Iterable[Callable[..., object]],
    labels: Labels = None,
    **where: Unpack[Where],
) -> int:
    """Answer the host function calls that wait in named sandboxes, and return how many."""
    from fumehood.client.functions import offers

    options, labels = resolve({**where, "functions": functions}), _checked(labels)
    if options.backend not in endpoints.ELSEWHERE:
        from fumehood.daemon import client

        if not client.is_running():
            return 0
    return call(_far(options).sweep(offers(options.functions), labels))


def snapshots_of(options: Options) -> "snapshots.SnapshotStore | FarStore":
    if options.backend in endpoints.ELSEWHERE:
        return _far(options)
    return snapshots.SnapshotStore.of(options)


def _far(options: Options) -> "FarStore":
    return FarStore(endpoints.find(options).dial)


def _checked(labels: object) -> Labels:
    if labels is None:
        return None
    if not isinstance(labels, Mapping) or not all(
        isinstance(name, str) and isinstance(text, str | None) for name, text in labels.items()
    ):
        raise ConfigError("labels must map names to text, as in {'team': 'search'}")
    return labels
