"""Who holds what. Each replica renews one Lease of its own, and a key's Lease names a replica.

A key is free once its replica's Lease has gone. Another replica deletes that after seeing it
unchanged for its whole duration, on its own clock, and by then its owner has ended itself.
"""

import asyncio
import os
import secrets
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import NoReturn

from fumehood.backends.kubernetes.api import Cluster, Object, Refused
from fumehood.backends.kubernetes.plan import ROLE
from fumehood.errors import FumehoodError
from fumehood.server.replicas import objects
from fumehood.server.service import log

SECONDS = 30
_TRUSTED_SECONDS = 20.0
_RENEWAL_SECONDS = 1.5
_ADDRESS = "fumehood/address"
_KEY = "fumehood-key-"


def give_up(reason: str) -> NoReturn:
    """End as a crash does. Any clean-up could undo the work of the replica that takes over."""
    log.critical("this replica cannot go on", extra={"fields": {"reason": reason}})
    os._exit(1)


class Leases:
    """Which replica has which key, as far as this one knows."""

    def __init__(self, cluster: Cluster, address: str) -> None:
        self.identity = f"fumehood-replica-{secrets.token_hex(8)}"
        self.peers: dict[str, str] = {}
        """The address of each other replica, by its identity."""
        self._cluster = cluster
        self._address = address
        self._held: set[str] = set()
        self._keys: dict[str, Object] = {}
        self._seen: dict[str, tuple[str, float]] = {}
        self._renewed = 0.0
        self._alarm: asyncio.TimerHandle | None = None

    async def join(self) -> None:
        for lease in await self._list():
            objects.check_version(lease)
        metadata = objects.metadata(self.identity, "replica")
        metadata["annotations"][_ADDRESS] = self._address
        await self._renew(metadata)

    async def leave(self) -> None:
        """Frees all of its keys at once. Their sandboxes must have been stopped."""
        if self._alarm:
            self._alarm.cancel()
            with suppress(FumehoodError):  # Then it runs out.
                await self._cluster.remove(f"leases/{self.identity}")

    def check(self) -> None:
        """After a stall, work that was waiting may run before the alarm does."""
        if self._alarm and time.monotonic() - self._renewed >= _TRUSTED_SECONDS:
            self._lapse()

    def holder(self, owner: str) -> str | None:
        """The identity of the live replica that has the key, as last seen."""
        if owner in self._held:
            return self.identity
        named = _named_by(self._keys.get(owner))
        return named if named == self.identity or named in self.peers else None

    async def refresh(self) -> None:
        held = set(self._held)  # One that is taken meanwhile may not be in the list.
        found = {lease["metadata"]["name"]: lease for lease in await self._list()}
        self.check()
        keys = {name.removeprefix(_KEY): it for name, it in found.items() if name.startswith(_KEY)}
        if self.identity not in found:
            give_up("its Lease was deleted")
        if any(_named_by(keys.get(owner)) != self.identity for owner in held):
            give_up("the Lease of one of its keys was taken from it")
        own = found.pop(self.identity)
        others = {name: it for name, it in found.items() if not name.startswith(_KEY)}
        self._keys = keys
        self.peers = {
            name: it["metadata"].get("annotations", {}).get(_ADDRESS, "")
            for name, it in others.items()
        }
        if time.monotonic() - self._renewed > _RENEWAL_SECONDS:
            await self._renew(own["metadata"])
        await self._reap(others)

    async def take(self, owner: str) -> bool:
        """False if another replica has it."""
        if self.holder(owner) is None:
            metadata = objects.metadata(f"{_KEY}{owner}", "key")
            if old := self._keys.get(owner):
                objects.check_version(old)
                metadata = old["metadata"]
            spec = {"holderIdentity": self.identity, "acquireTime": _now()}
            try:
                await objects.write(self._cluster, "leases", {"metadata": metadata, "spec": spec})
            except Refused as error:
                if error.status != 409:
                    raise
                return False
        elif self.holder(owner) != self.identity:
            return False
        self._held.add(owner)
        return True

    async def _list(self) -> list[Object]:
        return await self._cluster.select("leases", f"{ROLE} in (replica, key)")

    async def _renew(self, metadata: Object) -> None:
        """The uid in `metadata` keeps this from making a deleted Lease anew."""
        sent = time.monotonic()
        spec = {"holderIdentity": self.identity, "leaseDurationSeconds": SECONDS}
        body = {"metadata": metadata, "spec": {**spec, "renewTime": _now()}}
        await objects.write(self._cluster, "leases", body)
        self.check()
        self._renewed = sent
        if self._alarm:
            self._alarm.cancel()
        self._alarm = asyncio.get_running_loop().call_at(sent + _TRUSTED_SECONDS, self._lapse)

    async def _reap(self, others: dict[str, Object]) -> None:
        now, before = time.monotonic(), self._seen
        self._seen = {}
        for name, revision in ((name, objects.revision_of(it)) for name, it in others.items()):
            is_same = name in before and before[name][0] == revision
            self._seen[name] = before[name] if is_same else (revision, now)
        for name, (revision, since) in self._seen.items():
            if now - since > others[name]["spec"].get("leaseDurationSeconds", SECONDS):
                with suppress(Refused):  # It has renewed after all, or another was first.
                    await objects.delete(self._cluster, f"leases/{name}", revision)
                    log.warning("replica lost", extra={"fields": {"replica": name}})

    def _lapse(self) -> NoReturn:
        give_up(f"it has not renewed its Lease for {_TRUSTED_SECONDS:g} s")


def _named_by(lease: Object | None) -> str | None:
    return lease.get("spec", {}).get("holderIdentity") if lease else None


def _now() -> str:
    """For people to read. No replica relies on another's clock."""
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
