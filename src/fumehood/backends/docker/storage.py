"""What a sandbox keeps on the engine between its containers, and who may use it now.

The workspace and the home folder are volumes. A writable root is a container that is saved as
an image at each stop. An engine makes a missing volume without a word, so receipts on our side say
what must be there.
"""

import asyncio
import json
import re
import time
from datetime import datetime
from pathlib import Path
from typing import Any

from fumehood import durable, home
from fumehood.backends import owner
from fumehood.backends.docker import container as containers
from fumehood.backends.docker.container import MACHINE_LABEL, OWNER_LABEL, Container, owner_labels
from fumehood.backends.docker.engine import Engine, EngineRefused
from fumehood.errors import BackendUnavailable, ConfigError
from fumehood.tasks import uninterrupted

_PARTS = ("workspace", "home")
_RECEIPTS = "docker-storage-v1"
_PATIENCE_SECONDS = 10  # For a container whose owner has hung up to end by itself.
_STARTING_SECONDS = 120

_held: set[str] = set()


def volume_name(storage: str, part: str) -> str:
    return f"fumehood-{storage}-{part}"


class Storage:
    """A named sandbox's files on the engine, which one container at a time may use."""

    def __init__(self, engine: Engine, name: str) -> None:
        if not re.fullmatch(r"[0-9a-f]{1,64}", name):
            raise ConfigError("the name of a sandbox's storage must be lower-case hex")
        self._engine = engine
        self._name = name
        self.claim = Container(engine, f"fumehood-{name}")
        """An engine gives a name to one container at a time. Whoever has this one has the storage:
        it is the sandbox itself, or, beside a kept root, a container that never starts."""
        self.root_name = f"fumehood.root.{name}"
        self.root_image = f"fumehood-root:{name}"
        self.receipt = home.state_folder() / _RECEIPTS / name
        self.root_receipt = self.receipt.with_suffix(".root")
        """There while the container may have changes that the image lacks."""
        self.saved_receipt = self.receipt.with_suffix(".saved")
        self._holds = False

    async def open(self) -> None:
        """Make the volumes, or make sure that they are still there."""
        engine, names = self._engine, [volume_name(self._name, part) for part in _PARTS]
        if not (made_on := self._read_receipt()):
            for name in names:
                body = {"Name": name, "Labels": {"fumehood.storage": self._name}}
                await engine.call("POST", "volumes/create", body)
            await self.sign(self.receipt)
            return
        for name in names:
            if not await engine.find(f"volumes/{name}"):
                self._check_engine(made_on)
                raise BackendUnavailable(
                    f"the volume {name}, which has this sandbox's files, is gone from the engine "
                    f"at {engine.endpoint.url}; put it back, restore a snapshot, or destroy the "
                    "sandbox"
                )

    async def take(self, settings: dict[str, Any]) -> list[str]:
        """Create the claim, once its last holder has gone. Returns the engine's warnings."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            if self._name not in _held:
                _held.add(self._name)
                self._holds = True
                try:
                    return await self.claim.create(settings)
                except EngineRefused as error:
                    # Podman answers 500.
                    if error.status != 409 and "already in use" not in error.detail:
                        raise
                    evicted = await self._evict()
                self.let_go()
                if evicted:
                    continue
            if time.monotonic() > deadline:
                raise self._in_use()
            await asyncio.sleep(0.1)

    async def take_beside_root(self, image: str) -> None:
        await self.take({"Image": image, "Cmd": ["none"], "Labels": owner_labels()})

    def let_go(self) -> None:
        if self._holds:
            self._holds = False
            _held.discard(self._name)

    async def remove(self) -> None:
        """The receipts go last, so that half of a storage is never taken for all of it."""
        engine, names = self._engine, [volume_name(self._name, part) for part in _PARTS]
        made_on = self._read_receipt()
        if made_on and not await engine.find(f"volumes/{names[0]}"):
            self._check_engine(made_on)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self._name in _held or not await self._evict():
            if time.monotonic() > deadline:
                raise self._in_use()
            await asyncio.sleep(0.1)
        await containers.prepare_to_kill(engine, f"containers/{self.root_name}")
        await containers.remove(engine, f"containers/{self.root_name}")
        for name in (*names, volume_name(self._name, "tmp")):
            await containers.remove(engine, f"volumes/{name}")
        await containers.remove_name(engine, self.root_image)
        for receipt in (self.root_receipt, self.saved_receipt, self.receipt):
            receipt.unlink(missing_ok=True)

    async def sign(self, receipt: Path) -> None:
        text = json.dumps({"url": self._engine.endpoint.url, "id": self._engine.report.id})
        try:
            await uninterrupted(asyncio.to_thread(_write_durably, receipt, text))
        except OSError as error:
            raise ConfigError(
                f"cannot write {receipt}: {error.strerror}; make room there, or set FUMEHOOD_HOME"
            ) from error

    def _read_receipt(self) -> dict[str, str] | None:
        try:
            found = json.loads(self.receipt.read_bytes())
            return {"url": str(found["url"]), "id": str(found["id"])}
        except FileNotFoundError:
            return None
        except (OSError, ValueError, LookupError, TypeError):
            return {"url": "an unknown address", "id": "unknown"}  # It still says that files exist.

    def _check_engine(self, made_on: dict[str, str]) -> None:
        engine = self._engine
        same_place = made_on["url"] == engine.endpoint.url
        if not (made_on["id"] == engine.report.id and (made_on["id"] or same_place)):
            raise BackendUnavailable(
                f"this sandbox's files are on the engine that was at {made_on['url']}, and the one "
                f"at {engine.endpoint.url} is another; bring that engine back, or give the files "
                f"up by deleting {self.receipt}"
            )

    async def _evict(self) -> bool:
        """Remove a claim that no one is using, and say whether the name is free."""
        claim = await self._engine.find(f"containers/{self.claim.name}/json")
        if claim is None:
            return True
        labels = claim["Config"]["Labels"]
        holder = labels.get(OWNER_LABEL, "")
        # Ours would be in `_held`: this one was left while the engine was away.
        abandoned = labels.get(MACHINE_LABEL) == owner.machine_id() and (
            holder == owner.owner_id() or owner.is_dead(holder)
        )
        if not abandoned:
            root = await self._engine.find(f"containers/{self.root_name}/json")
            age = time.time() - datetime.fromisoformat(claim["Created"]).timestamp()
            is_starting = claim["State"]["Status"] == "created" and age < _STARTING_SECONDS
            if is_starting or any(it and containers.is_up(it) for it in (claim, root)):
                return False
        await containers.prepare_to_kill(self._engine, f"containers/{claim['Id']}")
        await containers.remove(self._engine, f"containers/{claim['Id']}")
        return True

    def _in_use(self) -> BackendUnavailable:
        return BackendUnavailable(
            f"this sandbox's files are in use by the container {self.claim.name}; stop the program "
            "that runs it, or if that has gone, remove the container with `docker rm -f`"
        )


def _write_durably(path: Path, text: str) -> None:
    path.parent.mkdir(exist_ok=True)
    durable.replace(path, text.encode())
