"""What a container keeps between starts, and what pauses and captures do, on a real engine."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace

import pytest
from docker_engine import Mark, docker, wait_until

from fumehood import AsyncSandbox, BackendUnavailable, Tokens, home
from fumehood.backends import registry
from fumehood.backends.docker import roots, storage
from fumehood.backends.docker.images import our_image
from fumehood.client.handle import Handle
from fumehood.options import resolve
from fumehood.supervisor.core import Supervisor

pytestmark = [
    pytest.mark.backends("docker", "runsc"),
    pytest.mark.filterwarnings("ignore::fumehood.ProtectionWarning"),
]
only_runc = pytest.mark.backends("docker")
slow = pytest.mark.slow

AS_ROOT = {"user": "root", "readonly_root": False}
OWNER = """
import asyncio, dataclasses, json, sys, fumehood, fumehood.options, fumehood.supervisor.core as core
from fumehood.client.handle import Handle
async def main(keywords, storage):
    options = dataclasses.replace(fumehood.options.resolve(json.loads(keywords)), storage=storage)
    supervisor = await core.Supervisor.start(options)
    await Handle.around(supervisor).as_a(fumehood.AsyncSandbox).exec("echo kept | tee a ~/a /opt/a")
    await supervisor.pause()
    print(flush=True)
    await asyncio.sleep(100)
asyncio.run(main(*sys.argv[1:]))
"""


@pytest.fixture
async def stored(options):
    """Makes options with new storage, and checks that removal leaves nothing of it."""
    made = []

    def make(**more):
        made.append(replace(resolve({**options, **more}), storage=uuid.uuid4().hex))
        return made[-1]

    yield make
    for each in made:
        for _ in range(2):
            await registry.get("docker").remove_storage(each)
        left = docker("ps", "-a") + docker("volume", "ls") + docker("images")
        assert each.storage not in left + str(list(home.state_folder().rglob("*")))


@asynccontextmanager
async def running(options):
    supervisor = await Supervisor.start(options)
    try:
        yield Handle.around(supervisor).as_a(AsyncSandbox), supervisor
    finally:
        await supervisor.close()


async def output(options, command):
    async with running(options) as (box, _):
        return (await box.exec(command)).stdout


async def test_the_workspace_and_the_home_folder_outlive_the_container(stored):
    options = stored()
    await output(options, "echo 1 >a; echo 2 >~/a; echo 3 >/tmp/a; chmod 0 /workspace")
    assert await output(options, "cat a ~/a /tmp/a") == "1\n2\n"


@slow
async def test_a_writable_root_is_kept_even_when_the_settings_change(stored):
    options = stored(**AS_ROOT)
    await output(options, "echo 1 >/opt/a; rm /usr/bin/tac")
    async with running(options) as (box, _):
        await asyncio.sleep(1.5)  # Long enough for the last run's end to be taken for this one's.
        assert (await box.exec("echo 2 >>/opt/a")).ok
    changed = replace(options, memory=256 << 20)
    assert await output(changed, "cat /opt/a; command -v tac") == "1\n2\n"
    found = json.loads(docker("inspect", f"fumehood.root.{options.storage}"))[0]
    assert (found["HostConfig"]["Memory"], found["State"]["Running"]) == (256 << 20, False)


@slow
@pytest.mark.parametrize("more", [{}, AS_ROOT], ids=["readonly", "root"])
async def test_a_paused_container_ends_with_its_owner_and_its_files_stay(stored, options, more):
    mark = Mark()
    keywords = {**options, **more, "labels": mark.labels}
    kept = stored(**keywords)
    command = [sys.executable, "-W", "ignore", "-c", OWNER, json.dumps(keywords), kept.storage]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as owner:
        try:
            assert owner.stdout.readline()
            assert mark.inspect()["State"]["Paused"]
        finally:
            owner.kill()
    wait_until(lambda: not docker("ps", "-q", "--filter", f"label=test={mark.labels['test']}"))
    assert await output(kept, "cat a ~/a /opt/a") == "kept\n" * (3 if more else 2)


async def test_a_pause_freezes_the_code_and_a_paused_container_can_be_destroyed(options):
    mark = Mark()
    async with running(resolve({**options, "labels": mark.labels})) as (box, supervisor):
        await box.run("x = bytearray(b'1') * (64 << 20)")
        await box.spawn("while :; do :; done")
        await supervisor.pause()
        before = await supervisor.stats()
        await asyncio.sleep(0.5)
        assert (await supervisor.stats()).cpu_time - before.cpu_time < 0.1
        assert before.memory > 64 << 20
        await supervisor.resume()
        async with asyncio.timeout(60):
            while (await supervisor.stats()).cpu_time < before.cpu_time + 0.2:
                await asyncio.sleep(0.1)
        assert (await box.run("len(x) >> 20")).value == "64"
        await supervisor.pause()
    assert mark.containers() == []


@only_runc
@pytest.mark.parametrize("more", [{}, pytest.param(AS_ROOT, marks=slow)], ids=["readonly", "root"])
async def test_storage_has_one_container_at_a_time(stored, monkeypatch, more):
    monkeypatch.setattr(storage, "_PATIENCE_SECONDS", 0.2)
    options = stored(**more)
    async with running(options) as (box, _):
        with monkeypatch.context() as another_process:
            another_process.setattr(storage, "_held", set())
            another_process.setattr(storage.owner, "owner_id", lambda: "1.2.3")
            for attempt in (Supervisor.start, registry.get("docker").remove_storage):
                with pytest.raises(BackendUnavailable, match="in use by the container"):
                    await attempt(options)
        with pytest.raises(BackendUnavailable, match="in use by the container"):
            await Supervisor.start(options)
        assert (await box.exec("touch a")).ok


@only_runc
@slow
async def test_lost_storage_never_looks_empty(stored):
    options = stored(**AS_ROOT)
    await output(options, "echo 1 >a")
    receipt = home.state_folder() / "docker-storage-v1" / options.storage
    docker("rm", "-v", f"fumehood.root.{options.storage}")
    receipt.with_suffix(".root").touch()  # As after a kill, which leaves the root unsaved.
    with pytest.raises(BackendUnavailable, match=r"installed packages, is gone.*\.root$"):
        await Supervisor.start(options)
    docker("rmi", f"fumehood-root:{options.storage}")
    with pytest.raises(BackendUnavailable, match=r"installed packages, is gone.*\.saved$"):
        await Supervisor.start(options)
    docker("volume", "rm", f"fumehood-{options.storage}-workspace")
    with pytest.raises(BackendUnavailable, match=r"-workspace, which has .* is gone"):
        await Supervisor.start(options)
    signed = receipt.read_text()
    receipt.write_text(json.dumps({"url": "unix:///other.sock", "id": "other"}))
    for attempt in (Supervisor.start, registry.get("docker").remove_storage):
        with pytest.raises(BackendUnavailable, match=r"was at unix:///other\.sock"):
            await attempt(options)
    receipt.write_text(signed)


@only_runc
@slow
async def test_the_engine_travels_in_the_options(stored, monkeypatch, tmp_path):
    options = replace(stored(), engine=await registry.get("docker").locate(resolve({})))
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
        assert await output(options, "echo 1") == "1\n"
        with pytest.raises(BackendUnavailable, match="cannot reach"):
            await Supervisor.start(replace(options, engine=None))


@only_runc
@slow
async def test_disk_counts_what_is_stored_already(stored):
    options = stored(disk="16m", memory="128m")
    await output(options, "head -c 10000000 /dev/zero >~/a")
    async with running(options) as (box, _):
        with pytest.raises(OSError, match="disk of 16m is full"):
            await box.files.write("b", bytes(10_000_000))
        await box.exec("rm ~/a")
        await box.files.write("b", bytes(10_000_000))


@slow
async def test_what_the_code_left_in_its_home_does_not_run_in_the_next_guest(stored):
    options = stored()
    plant = (
        'folder=$(python3 -m site --user-site); mkdir -p "$folder"; '
        'echo "import os; os.mkdir(f\'/workspace/{os.getpid()}\')" >"$folder/a.pth"'
    )
    await output(options, plant)
    ran_in = (await output(options, "python3 -c pass; echo *")).split()
    assert all(pid.isdigit() and pid != "1" for pid in ran_in) and ran_in


@slow
@pytest.mark.parametrize("layers", [100, 1], ids=["layer", "flattened"])
async def test_a_capture_starts_copies_that_outlive_it(stored, monkeypatch, testbed, layers):
    monkeypatch.setattr(roots, "MOST_LAYERS", layers)
    name, secret = uuid.uuid4().hex, os.urandom(8).hex()
    image = {"image": testbed("BUSYBOX_IMAGE")} if layers == 1 else {}
    source = stored(**AS_ROOT, **image, env={"KEY": secret}, labels={"note": "the source's"})
    copy = replace(stored(**AS_ROOT, **image), capture=name)
    # The start that finds an image to lack Python saves the root too, with labels of its own.
    await output(stored(**image), "true")
    try:
        async with running(source) as (box, supervisor):
            path = (await box.exec("echo 1 >/etc/a; echo $PATH")).stdout
            assert (await supervisor.guest.boundary.capture(name)).size >= 2
            await box.exec("echo 2 >/etc/a")
        described = docker("inspect", f"fumehood-capture:{name}")
        assert secret not in described
        assert not any(json.loads(described)[0]["Config"]["Labels"].values())
        assert await output(copy, "cat /etc/a; echo 3 >/etc/b; echo $PATH") == f"1\n{path}"
    finally:
        await registry.get("docker").remove_capture(copy)
    assert name not in docker("images")
    assert await output(copy, "cat /etc/a /etc/b") == "1\n3\n"
    with pytest.raises(BackendUnavailable, match="snapshot's root"):
        await Supervisor.start(replace(copy, storage=None))


@only_runc
@slow
async def test_host_functions_work_again_on_a_kept_home(stored):
    options = stored(agent_user="agent", tokens=Tokens("s" * 32, audience="example.com"))
    ask = "echo 1 >>~/a; cat ~/a; python3 -c 'print(sandbox_token()[:2])'"
    assert [await output(options, ask) for _ in range(2)] == ["1\ney\n", "1\n1\ney\n"]


@contextmanager
def own_engine(folder):
    """A second engine, apart from the one that the other tests share."""
    config = {
        "hosts": [f"unix://{folder}/docker.sock"],
        "data-root": f"{folder}/data",
        "exec-root": f"{folder}/run",
        "pidfile": f"{folder}/pid",
        "exec-opts": ["native.cgroupdriver=cgroupfs"],
        "bridge": "none",
        "iptables": False,
    }
    with open(f"{folder}/daemon.json", "w") as file:
        json.dump(config, file)
    script = 'mount -t tmpfs tmpfs /run/containerd; exec dockerd --config-file "$0"/daemon.json'
    command = ["unshare", "--net", "--mount", "--propagation", "slave", "sh", "-ec", script, folder]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as daemon:
        try:
            ask = ["docker", "-H", config["hosts"][0], "version"]
            wait_until(lambda: subprocess.run(ask, capture_output=True).returncode == 0, 120)
            yield
        finally:
            daemon.terminate()


@slow
@only_runc
@pytest.mark.timeout(600)
@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("dockerd"), reason="it starts an engine")
async def test_storage_outlives_gc_a_prune_and_a_restart_of_the_engine(options, monkeypatch):
    await output(resolve(options), "true")  # Which builds the default image.
    # Not under tmp_path, which is too long for the engine's sockets.
    with tempfile.TemporaryDirectory() as folder, monkeypatch.context() as patch:
        docker("save", "-o", f"{folder}/image.tar", our_image())
        patch.setenv("DOCKER_HOST", f"unix://{folder}/docker.sock")
        both = [
            replace(resolve({**options, **more}), storage=uuid.uuid4().hex)
            for more in ({}, AS_ROOT)
        ]
        with own_engine(folder):
            docker("load", "-i", f"{folder}/image.tar")
            supervisors = [await Supervisor.start(each) for each in both]
            for supervisor in supervisors:
                await Handle.around(supervisor).as_a(AsyncSandbox).exec("echo 1 | tee a ~/a /opt/a")
            await supervisors[1].pause()
        for supervisor in supervisors:
            await supervisor.close()
        with pytest.raises(BackendUnavailable, match="cannot reach"):
            await Supervisor.start(both[0])
        with own_engine(folder):
            await registry.get("docker").collect_garbage()
            kept = [await output(each, "cat a ~/a /opt/a") for each in both]
            assert kept == ["1\n" * 2, "1\n" * 3]
            async with running(both[1]) as (box, supervisor):
                await box.exec("echo 2 >/tmp/a")
                await supervisor.guest.boundary.capture("pruned")
            own = ["-H", f"unix://{folder}/docker.sock"]
            assert "fumehood.root." in docker(*own, "ps", "-a")
            docker(*own, "system", "prune", "--force")
            assert "fumehood.root." not in docker(*own, "ps", "-a")
            copy = replace(both[1], storage=uuid.uuid4().hex, capture="pruned")
            kept = [await output(each, "cat a ~/a /opt/a /tmp/a") for each in (*both, copy)]
            # Root's home is part of its root, and so of the capture.
            assert kept == ["1\n" * 2, "1\n" * 3 + "2\n", "1\n" * 2]
    with pytest.raises(BackendUnavailable, match="is another"):
        await Supervisor.start(both[0])
