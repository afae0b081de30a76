"""Runs one operation of a manager with a fault at one of its steps, and checks what is left.

The steps are found by wrapping all that changes anything outside the process: a fault comes just
before, or just after, each call. As a program, it is the child that the tests kill or starve.
"""

import asyncio
import itertools
import os
import shutil
import signal
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

from docker_engine import docker
from managers import destroy_all, manager_in, output, said

from fumehood import FumehoodError
from fumehood.backends import registry
from fumehood.home import state_folder
from fumehood.manager import managed as managed_module
from fumehood.snapshots import SnapshotStore
from fumehood.store import Store
from fumehood.supervisor import snapshotting
from fumehood.supervisor.core import Supervisor

BEFORE = {"a": "now", "snapshot base": "then"}
# For each operation: how to do it, and what there is afterwards.
OPERATIONS = {
    "create": (
        lambda manager, a: manager.open(
            "b", said(backend=a.record.backend, setup="echo new > file")
        ),
        {**BEFORE, "b": "new"},
    ),
    "stop": (lambda manager, a: a.stop(), BEFORE),
    "snapshot": (lambda manager, a: a.snapshot("new"), {**BEFORE, "snapshot new": "now"}),
    "fork": (lambda manager, a: a.forks(["b", "c"]), {**BEFORE, "b": "now", "c": "now"}),
    "restore": (lambda manager, a: a.restore("base"), {**BEFORE, "a": "then"}),
    "destroy": (lambda manager, a: a.destroy(), {"snapshot base": "then"}),
}


@contextmanager
def fault_at(step, fault, backend):
    """Yields a list that is not empty once the fault has come. Prints the names of storage."""
    count, came = itertools.count(), []

    async def reach():
        if next(count) == step:
            came.append(step)
            await fault()

    def wrapped(function):
        async def call(*arguments, **keywords):
            for leftover in keywords.get("leave", ()):
                print(leftover.name, flush=True)
            await reach()
            result = await function(*arguments, **keywords)
            await reach()
            return result

        return call

    with ExitStack() as patches:
        for owner, name in [
            (Store, "commit"),
            (Supervisor, "start"),
            (Supervisor, "close"),
            (snapshotting, "take"),
            (managed_module, "bring_up"),
            (SnapshotStore, "pin"),
            (SnapshotStore, "delete"),
            (registry.get(backend), "remove_storage"),
        ]:
            patches.enter_context(patch.object(owner, name, wrapped(getattr(owner, name))))
        yield came


async def attempt(folder, backend, operation, step, fault):
    """Whether the fault came, and whether the operation said that it had succeeded."""
    async with manager_in(folder) as manager:
        a = await manager.open("a", said(backend=backend, setup="echo then > file"))
        await a.snapshot("base")
        await output(a, "echo now > file")
        succeeded = False
        with fault_at(step, fault, backend) as came, suppress(FumehoodError):
            await OPERATIONS[operation][0](manager, a)
            succeeded = True
        return bool(came), succeeded


async def recover(folder, backend, operation, storages):
    """Check a manager that has been started again, and say which state it is in."""
    async with manager_in(folder) as manager:
        records, snapshots = manager.list(""), manager.snapshots_of("")
        assert {record.state for record in records} <= {"stopped"}
        assert manager.store.leftovers() == []
        own = {record.storage for record in records}
        assert kept(backend, {*storages, *own}) == own
        logged = {path.name.partition(".")[0] for path in (folder / "store/logs").iterdir()}
        assert logged <= {record.id for record in records}

        for snapshot in await snapshots.list():
            await manager.open(
                f"snapshot.{snapshot.name}", said(backend=backend, snapshot=snapshot)
            )
        found = {}
        for record in manager.list(""):
            managed = await manager.open(record.name, said())
            found[record.name.replace(".", " ")] = await output(managed, "cat file")
        await destroy_all(manager)
    after = OPERATIONS[operation][1]
    assert found in (BEFORE, after)
    return "new" if found == after else "old"


def kept(backend, storages):
    if backend == "native":
        return {path.name for path in (state_folder() / "native-storage-v1").glob("*")}
    listing = docker("volume", "ls", "--quiet") + docker("ps", "--all", "--format={{.Names}}")
    return {storage for storage in storages if storage in listing}


async def be_killed(folder, backend, operation, step):
    async def die():
        os.kill(os.getpid(), signal.SIGKILL)

    assert await attempt(Path(folder), backend, operation, int(step), die) == (False, True)


async def fill_the_disk(disk, operation):
    """`disk` is a small file system that holds everything. Prints the state after each fault."""
    filler = Path(disk, "filler")

    async def fill():
        with suppress(OSError), open(filler, "wb", buffering=0) as file:
            while file.write(bytes(1 << 20)):
                pass

    for step in itertools.count():
        folder = Path(disk, str(step))
        came, succeeded = await attempt(folder, "native", operation, step, fill)
        filler.unlink(missing_ok=True)
        state = await recover(folder, "native", operation, ())
        assert state == "new" or not succeeded
        print("state:", state, succeeded, flush=True)
        await asyncio.to_thread(shutil.rmtree, folder)
        if not came:
            return


if __name__ == "__main__":
    asyncio.run(globals()[sys.argv[1]](*sys.argv[2:]))
