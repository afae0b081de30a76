"""A container ends, and says why, whatever happens to it or to its owner."""

import asyncio
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from docker_engine import Mark, docker, wait_until

from fumehood.backends import launch
from fumehood.backends.docker import container
from fumehood.backends.docker.backend import DockerBackend
from fumehood.backends.docker.engine import Engine
from fumehood.backends.docker.plan import Plan
from fumehood.errors import BackendUnavailable, ConfigError
from fumehood.options import Options

pytestmark = pytest.mark.backends("docker")

# Prints a line once it has a container: a started one, or with "created", one that never starts.
OWNER = """
import asyncio, sys
from fumehood.backends.docker import container, engine
from fumehood.backends.docker.backend import DockerBackend
from fumehood.options import Options

async def hold(*_):
    print(flush=True)
    await asyncio.sleep(100)

async def main(label, runtime, stage):
    if stage == "created":
        engine.Engine.attach, container.machine_id = hold, lambda: label
    boundary = await DockerBackend().create(Options(labels={"test": label}, runtime=runtime))
    await boundary.stream.read()
    await hold()

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.fixture
def mark():
    mark = Mark()
    yield mark
    assert mark.containers() == []


async def started(mark, **options):
    boundary = await DockerBackend().create(Options(labels=mark.labels, **options))
    assert await boundary.stream.read(), await boundary.why_ended()
    return boundary


def start_owner(mark, stage, runtime="runc"):
    command = [sys.executable, "-c", OWNER, mark.labels["test"], runtime, stage]
    owner = subprocess.Popen(command, stdout=subprocess.PIPE)
    assert owner.stdout.readline()
    return owner


async def test_destroy_removes_the_container_and_its_volumes(mark):
    boundary = await started(mark, disk=4 << 30)
    volumes = {mount["Name"] for mount in mark.inspect()["Mounts"]}
    assert len(volumes) == 2
    await boundary.destroy()
    assert mark.containers() == []
    assert not volumes & set(docker("volume", "ls", "-q").split())
    await boundary.destroy()
    assert await boundary.stream.read() == b""
    with pytest.raises(OSError):
        await boundary.stream.write(b"late")


async def test_gc_removes_volumes_that_lost_their_container_and_no_others(mark, monkeypatch):
    settings = Plan.settings

    def kept_at_exit(*given):
        found = settings(*given)
        found["HostConfig"]["AutoRemove"] = False
        return found

    async def volumes_after_gc():
        await DockerBackend().collect_garbage()
        return volumes & set(docker("volume", "ls", "-q").split())

    monkeypatch.setattr(Plan, "settings", kept_at_exit)
    boundary = await started(mark, disk=4 << 30)
    volumes = {mount["Name"] for mount in mark.inspect()["Mounts"]}
    assert len(await volumes_after_gc()) == 2
    docker("rm", "--force", *mark.containers())  # Without --volumes, as a crash leaves it.
    await boundary.destroy()
    assert not await volumes_after_gc()


async def test_destroy_wakes_a_reader_and_outlasts_its_own_cancellation(mark):
    boundary = await started(mark)
    docker("pause", *mark.containers())
    reader = asyncio.create_task(boundary.stream.read())
    writer = asyncio.create_task(boundary.stream.write(bytes(32 << 20)))
    destroying = asyncio.create_task(boundary.destroy())
    await asyncio.sleep(0)
    destroying.cancel()
    with pytest.raises(asyncio.CancelledError):
        await destroying
    assert await reader == b""
    await asyncio.gather(writer, return_exceptions=True)


def test_a_release_is_finished_by_a_closing_loop_in_any_thread(mark):
    async def use():
        await (await started(mark)).release()

    with ThreadPoolExecutor(2) as threads:
        for job in [threads.submit(asyncio.run, use()) for _ in range(2)]:
            job.result()


@pytest.mark.skipif(sys.platform != "linux", reason="it counts descriptors in /proc")
@pytest.mark.parametrize("step", ["passwd", "create", "json", "archive", "attach", "start"])
@pytest.mark.parametrize("fault", ["cancelled", "lost"])
async def test_a_fault_at_any_step_leaves_nothing(mark, monkeypatch, step, fault):
    request = Engine._request
    names = set()

    async def strike(call):
        if fault == "cancelled":
            creating.cancel()
            return await call
        (await call).close()
        raise ConnectionResetError("the reply was lost")

    def faulty_request(self, method, path, body, query, *more, **named):
        names.add(query.get("name"))
        call = request(self, method, path, body, query, *more, **named)
        hit = path.startswith("containers/") and path.endswith(step) and path != "containers/json"
        return strike(call) if hit or query.get("path") == f"/etc/{step}" else call

    monkeypatch.setattr(Engine, "_request", faulty_request)
    options = Options(labels=mark.labels, disk=4 << 30, user="nobody" if step == "passwd" else None)
    monkeypatch.setattr("fumehood.backends.docker.images._accounts", {})
    before = open_sockets()
    creating = asyncio.create_task(DockerBackend().create(options))
    with pytest.raises((asyncio.CancelledError, BackendUnavailable, ConnectionResetError)):
        await creating
    await asyncio.sleep(0)
    assert open_sockets() <= before
    assert names - {None}
    assert not names & set(docker("ps", "-a", "--format", "{{.Names}}").split())


def open_sockets():
    links = (os.path.realpath(entry) for entry in os.scandir("/proc/self/fd"))
    return {link for link in links if "socket:" in link}


@pytest.mark.backends("docker", "runsc")
def test_the_container_ends_with_its_owner(mark, options):
    with start_owner(mark, "started", options.get("runtime", "runc")) as owner:
        assert len(mark.containers()) == 1
        owner.kill()
    wait_until(lambda: not mark.containers())


@pytest.mark.parametrize("by", ["gc", "the next sandbox"])
async def test_a_container_that_never_started_is_collected(mark, monkeypatch, by):
    # As a machine of its own, so that the sweeps of other tests pass it by.
    monkeypatch.setattr(container, "machine_id", lambda: mark.labels["test"])
    with start_owner(mark, "created") as owner:
        name = mark.inspect()["Name"][1:]
        assert f"container {name}" not in await DockerBackend().collect_garbage()
        owner.kill()
    assert len(mark.containers()) == 1
    if by == "gc":
        assert f"container {name}" in await DockerBackend().collect_garbage()
    else:
        await (await started(mark)).destroy()


@pytest.mark.backends("docker", "runsc")
async def test_a_memory_kill_of_the_whole_container_names_the_limit(mark, options, monkeypatch):
    hog = "sys.stdin.buffer.read(1); print(1); b'x' * (512 << 20)"
    monkeypatch.setattr(launch, "BOOTSTRAP", hog)
    boundary = await started(mark, memory=128 << 20, disk=1 << 20, runtime=options.get("runtime"))
    while await boundary.stream.read():
        pass
    wait_until(lambda: not mark.containers())
    assert (await boundary.why_ended()).limit == "memory"
    await boundary.destroy()


async def test_a_kill_from_outside_is_not_blamed_on_memory(mark):
    boundary = await started(mark)
    docker("kill", *mark.containers())
    assert await boundary.stream.read() == b""
    ending = await boundary.why_ended()
    await boundary.destroy()
    assert (ending.limit, ending.reason) == (None, "the container was stopped from outside")


async def test_a_guest_that_fails_leaves_its_status_and_last_words(mark, monkeypatch):
    monkeypatch.setattr(launch, "BOOTSTRAP", r"raise SystemExit('x' * 999_999 + '\n\alast words')")
    boundary = await DockerBackend().create(Options(labels=mark.labels))
    assert await boundary.stream.read() == b""
    ending = await boundary.why_ended()
    await boundary.destroy()
    assert ending.reason == "the container exited with status 1 (last words)"
    assert len(boundary.stream.stderr_tail) < 10_000


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"runtime": "nonesuch"}, r"no runtime 'nonesuch'.*choose from"),
        ({"user": "nonesuch"}, r"not in /etc/passwd.*give a number"),
        ({"user": "1:nonesuch"}, r"not in /etc/group"),
        ({"user": "9" * 30}, r"user: .*too large"),
        ({"image": "a/../../info"}, r"not an image name"),
        ({"image": "Capitals"}, r"check its name"),
        ({"syscalls": ("nonesuch",)}, r"not a known system call"),
    ],
    ids=str,
)
async def test_a_wrong_option_gives_one_line(mark, wrong, message):
    with pytest.raises((ConfigError, BackendUnavailable), match=rf"^.*{message}.*\Z"):
        await started(mark, **wrong)
