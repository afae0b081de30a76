"""Nothing lost: a fault at any step leaves the old state or the new one, and no orphan."""

import asyncio
import itertools
import os
import signal
import subprocess
import sys
from contextlib import suppress

import manager_faults
import pytest
from manager_faults import OPERATIONS, attempt, recover

slow = pytest.mark.slow
CHILD = [sys.executable, manager_faults.__file__]
pytestmark = pytest.mark.timeout(900)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """So that every stored file there is this test's."""
    monkeypatch.setenv("FUMEHOOD_HOME", str(tmp_path / "home"))


def check_order(states, *, always_new):
    """The state changes once, and a fault came on each side of that."""
    assert states == sorted(states, reverse=True) and len(states) > 2
    assert set(states) == ({"new"} if always_new else {"old", "new"})


@pytest.mark.parametrize(
    ("engine", "operation"),
    [
        *(pytest.param("native", it, marks=pytest.mark.backends("native")) for it in OPERATIONS),
        pytest.param("docker", "destroy", marks=pytest.mark.backends("docker")),
    ],
)
@slow
def test_a_kill_at_each_step(tmp_path, engine, operation):
    states = []
    for step in itertools.count():
        folder = tmp_path / str(step)
        argv = [*CHILD, "be_killed", folder, engine, operation, str(step)]
        child = subprocess.run(argv, capture_output=True, text=True, timeout=100)
        assert child.returncode in (0, -signal.SIGKILL), child.stderr
        states.append(asyncio.run(recover(folder, engine, operation, child.stdout.split())))
        if child.returncode == 0:
            break
    check_order(states, always_new=operation == "stop")


@slow
@pytest.mark.backends("native")
@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to mount a small file system")
@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_full_disk_at_each_step(tmp_path, operation):
    mount = 'mount -t tmpfs -o size=96m small "$0" && FUMEHOOD_HOME="$0/home" exec "$@"'
    argv = ["unshare", "--mount", "sh", "-c", mount, tmp_path, *CHILD, "fill_the_disk"]
    child = subprocess.run([*argv, tmp_path, operation], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    outcomes = {line for line in child.stdout.splitlines() if line.startswith("state:")}
    if operation in ("stop", "destroy"):  # These are how one makes room.
        assert outcomes == {"state: new True"}
    else:
        assert {"state: old False", "state: new True"} <= outcomes


class Outage:
    """A proxy to the engine. When it is down, streams break and containers end."""

    def __init__(self, engine):
        self.engine, self.is_down, self.writers = engine, False, set()

    async def begin(self):
        self.is_down = True
        for writer in self.writers:
            writer.transport.abort()

    async def serve(self, reader, writer):
        if self.is_down:
            writer.transport.abort()
            return
        engine_reader, engine_writer = await asyncio.open_unix_connection(self.engine)
        self.writers |= {writer, engine_writer}
        await asyncio.gather(self.copy(reader, engine_writer), self.copy(engine_reader, writer))
        self.writers -= {writer, engine_writer}

    async def copy(self, reader, writer):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)
        writer.close()


@slow
@pytest.mark.backends("docker")
@pytest.mark.parametrize("operation", ["stop", "snapshot", "restore", "destroy"])
async def test_an_outage_of_the_engine_at_each_step(tmp_path, monkeypatch, capsys, operation):
    from fumehood.backends.docker.endpoint import find_endpoint

    if not (url := find_endpoint().url).startswith("unix://"):
        pytest.skip("needs an engine on a Unix socket")
    outage, states = Outage(url.removeprefix("unix://")), []
    async with await asyncio.start_unix_server(outage.serve, path := tmp_path / "e"):
        for step in itertools.count():
            folder = tmp_path / str(step)
            with monkeypatch.context() as patch:
                patch.setenv("DOCKER_HOST", f"unix://{path}")
                came, succeeded = await attempt(folder, "docker", operation, step, outage.begin)
            outage.is_down = False
            storages = capsys.readouterr().out.split()
            states.append(await recover(folder, "docker", operation, storages))
            assert states[-1] == "new" or not succeeded
            if not came:
                break
    # A destroy is settled in the store, which needs no engine.
    check_order(states, always_new=operation in ("stop", "destroy"))
