"""Creating and removing containers so that cancellation, or the owner's death, leaves none."""

import asyncio
import contextlib
import os
import time
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from fumehood.backends import owner
from fumehood.backends.docker.engine import Engine, EngineRefused
from fumehood.backends.owner import machine_id
from fumehood.backends.text import one_line
from fumehood.errors import BackendUnavailable
from fumehood.tasks import uninterrupted

OWNER_LABEL = "fumehood.owner"
MACHINE_LABEL = "fumehood.machine"
SCRATCH_LABEL = "fumehood.scratch"
"""On a volume that is meant to go with its container."""

_MARK_LABEL = "fumehood.mark"
_REMOVAL_SECONDS = 30
_ABANDONED_SECONDS = 24 * 3600

_ATTEMPTS = 30


class Container:
    """Named before it exists, so that it can be removed even if the engine's reply is lost."""

    def __init__(self, engine: Engine, name: str | None = None, *, kept: bool = False) -> None:
        """Another process may want the same `name`. One that is `kept` is only ever stopped."""
        self._mark = os.urandom(8).hex()
        self.name = name or f"fumehood-{self._mark}"
        self.path = f"containers/{self.name}"
        self._engine = engine
        self._kept = kept
        self._is_surely_ours = name is None
        self._may_exist = False

    async def create(self, settings: Mapping[str, Any]) -> list[str]:
        """Create it, and return the engine's warnings."""
        self._may_exist = True
        if not self._is_surely_ours:
            settings = {**settings, "Labels": {**settings["Labels"], _MARK_LABEL: self._mark}}
        # The engine would carry on after a hang-up, and finish after our removal had missed it.
        call = self._engine.call("POST", "containers/create", settings, name=self.name)
        reply = await uninterrupted(call)
        if not self._is_surely_ours:
            self.adopt(reply["Id"])
        return list(reply.get("Warnings") or ())

    def adopt(self, container_id: str) -> None:
        """From now on by its id, since the name passes to another once this one has gone."""
        self.path = f"containers/{container_id}"
        self._is_surely_ours = self._may_exist = True

    async def stop(self) -> None:
        """Kill all that runs in it, paused or not, and return once that is done."""
        await prepare_to_kill(self._engine, self.path)
        with contextlib.suppress(EngineRefused):  # It is not running.
            await self._engine.call("POST", f"{self.path}/kill")
        found = await self._engine.find(f"{self.path}/json")
        if found and is_up(found):
            await self._engine.call("POST", f"{self.path}/wait")

    async def remove(self) -> None:
        """If the engine is out of reach, the hang-up or the next sweep has to do it."""
        if self._may_exist:
            self._may_exist = False
            try:
                await self._try_to_remove()
            except asyncio.CancelledError:
                # Not a shield: a closing event loop cancels every task, then waits for them.
                await self._try_to_remove()
                raise

    async def _try_to_remove(self) -> None:
        with contextlib.suppress(BackendUnavailable):
            if not self._is_surely_ours:
                found = await self._engine.call("GET", f"{self.path}/json")
                if found["Config"]["Labels"].get(_MARK_LABEL) != self._mark:
                    return
                self.path = f"containers/{found['Id']}"
            await (self.stop() if self._kept else remove(self._engine, self.path))


async def prepare_to_kill(engine: Engine, path: str) -> None:
    """A paused gVisor never gets the kill, and the engine's last resort leaves it unstartable."""
    found = await engine.find(f"{path}/json")
    if found and found["State"]["Paused"] and not uses_host_kernel(found["HostConfig"]["Runtime"]):
        with contextlib.suppress(EngineRefused):
            await engine.call("POST", f"{path}/unpause")


def uses_host_kernel(runtime: str) -> bool:
    return not {"runc", "crun"}.isdisjoint(runtime.split("."))


def is_up(container: Mapping[str, Any]) -> bool:
    return bool(container["State"]["Running"] or container["State"]["Paused"])


def owner_labels() -> dict[str, str]:
    return {OWNER_LABEL: owner.owner_id(), MACHINE_LABEL: machine_id()}


async def remove_orphans(engine: Engine) -> list[str]:
    """Remove the containers of dead owners and the volumes of lost ones, and describe each."""
    found = await engine.call("GET", "containers/json", all="1", filters={"label": [OWNER_LABEL]})
    removed = []
    for container in filter(is_orphan, found):
        path = f"containers/{container['Id']}"
        await prepare_to_kill(engine, path)
        await remove(engine, path)
        removed.append(f"container {one_line(container['Names'][0].lstrip('/'))}")
    return removed + await _remove_lost_volumes(engine)


async def _remove_lost_volumes(engine: Engine) -> list[str]:
    """An engine that stops while it makes or removes a container can leave the volumes behind."""
    if engine.report.product == "Podman":
        return []  # Only Docker is known to count a volume as used from the moment it is made.
    filters = {"label": [SCRATCH_LABEL], "dangling": ["true"]}
    removed = []
    for volume in (await engine.call("GET", "volumes", filters=filters)).get("Volumes") or ():
        labels = volume["Labels"]
        if OWNER_LABEL in labels and not (
            labels.get(MACHINE_LABEL) == machine_id() and owner.is_dead(labels[OWNER_LABEL])
        ):
            age = time.time() - datetime.fromisoformat(volume["CreatedAt"]).timestamp()
            if age < _ABANDONED_SECONDS:
                continue  # Its owner is about to bring the work out.
        with contextlib.suppress(EngineRefused):  # It has just gone, with its container.
            await engine.call("DELETE", f"volumes/{volume['Name']}")
            removed.append(f"volume {one_line(volume['Name'])}")
    return removed


def is_orphan(container: Mapping[str, Any]) -> bool:
    # An image committed from a sandbox passes its labels on to containers that are not ours.
    if not any(name.startswith("/fumehood-") for name in container.get("Names") or ()):
        return False
    labels = container["Labels"]
    if labels.get(MACHINE_LABEL) == machine_id():
        return owner.is_dead(labels[OWNER_LABEL])
    # Another machine's, or from before a reboot. One that was started ends by itself.
    age = time.time() - container["Created"]
    return bool(container["State"] == "created" and age > _ABANDONED_SECONDS)


async def remove(engine: Engine, path: str) -> None:
    """Return once it has gone, whoever removed it. A container takes its unnamed volumes along."""
    deadline = time.monotonic() + _REMOVAL_SECONDS
    pause = 0.002
    while True:
        try:
            await engine.call("DELETE", path, force="1", v="1")
            return
        except EngineRefused as error:
            if error.status == 404:
                return
            # Usually the engine's own removal is under way.
            if time.monotonic() > deadline:
                raise BackendUnavailable(
                    f"cannot remove {path}: {error.detail}; check the engine, then `fumehood gc`"
                ) from error
        await asyncio.sleep(pause)
        pause = min(pause * 1.5, 0.5)


async def remove_name(engine: Engine, image: str) -> None:
    """Remove an image by its name. One that a container uses only loses that name."""
    if engine.report.product != "Podman":
        await remove(engine, f"images/{image}")
    elif found := await engine.find(f"images/{image}/json"):
        # By force, Podman would remove those containers too.
        if len(found["RepoTags"]) == 1:
            repository, _, tag = found["RepoTags"][0].rpartition(":")
            await engine.call("POST", f"libpod/images/{image}/untag", repo=repository, tag=tag)
            image = found["Id"]
        with contextlib.suppress(EngineRefused):
            await engine.call("DELETE", f"images/{image}")


def end_container(address: str, container: str, started: str) -> None:
    """`started` tells this run of the container from a later one."""
    asyncio.run(_end(address, container, started))


async def _end(address: str, container: str, started: str) -> None:
    for _ in range(_ATTEMPTS):
        with contextlib.suppress(BackendUnavailable):
            async with Engine.connected(address) as engine:
                found = await engine.find(f"containers/{container}/json")
                if found and found["State"]["StartedAt"] == started and is_up(found):
                    await prepare_to_kill(engine, f"containers/{container}")
                    await engine.call("POST", f"containers/{container}/kill")
                return
        await asyncio.sleep(2)
