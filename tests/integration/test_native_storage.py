"""Native sandboxes whose files are kept, that are paused, or that belong to different owners."""

import asyncio
import os
import shutil
import signal
from dataclasses import replace

import attached
import pytest
from other_user import as_nobody, installed, needs_root  # noqa: F401
from support import cgroups_of, descendants, eventually, is_running, python_output, python_process

import fumehood
from fumehood.backends import registry
from fumehood.backends.native import monitor_client, storage
from fumehood.client.handle import Handle
from fumehood.options import resolve
from fumehood.supervisor.core import Supervisor

pytestmark = [
    pytest.mark.backends("native"),
    pytest.mark.filterwarnings("ignore::fumehood.ProtectionWarning"),
]
# It ignores SIGSTOP, in effect: the kernel sends it SIGCONT every millisecond.
RESTLESS = """
import ctypes, signal, struct, time
libc, timer = ctypes.CDLL("librt.so.1"), ctypes.c_void_p()
assert not libc.timer_create(1, struct.pack("Pii48x", 0, signal.SIGCONT, 0), ctypes.byref(timer))
assert not libc.timer_settime(timer, 0, struct.pack("4l", 0, 10**6, 0, 10**6), None)
while True:
    open("ticks", "a").write("x")
    time.sleep(0.002)
"""


@pytest.fixture
async def kept():
    options = replace(resolve({"backend": "native", "timeout": 90}), storage=os.urandom(8).hex())
    yield options
    await registry.get("native").remove_storage(options)
    assert not storage.folder_of(options.storage).exists()


def test_code_that_could_wake_itself_is_not_thawed_for_a_snapshot():
    with fumehood.Sandbox(backend="native") as box:
        box.spawn(fumehood.Script(RESTLESS))
        eventually(lambda: box.files.exists("ticks"))
        box.pause()
        with pytest.raises(fumehood.SandboxPaused, match="would run"):
            box.snapshot()
        box.resume()
        assert box.files.exists("ticks")


async def run(options, command):
    supervisor = await Supervisor.start(options)
    try:
        return await Handle.around(supervisor).as_a(fumehood.AsyncSandbox).exec(command)
    finally:
        await supervisor.close()


def needs_freezer(protections):
    if not protections["memory"].enforced:
        pytest.skip("needs a cgroup")


async def test_the_workspace_and_home_outlive_the_boundary_and_gc(kept):
    assert (await run(kept, "echo a >a; echo b >~/b; touch /tmp/c /dev/shm/d; chmod 0 . ~")).ok
    await registry.get("native").collect_garbage()
    assert (await run(kept, "cat a ~/b; find /tmp/c /dev/shm/d")).stdout == "a\nb\n"
    await registry.get("native").remove_storage(kept)
    assert (await run(kept, "ls -A; echo new")).stdout == "new\n"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root has a dedicated uid")
async def test_files_of_an_earlier_dedicated_uid_are_still_the_codes(kept):
    await run(kept, "mkdir -m 700 d; echo a >d/a")
    files = storage.folder_of(kept.storage) / "files"
    for path in (files, *files.rglob("*")):
        os.chown(path, 65533, 65533)
    result = await run(kept, "echo b >>d/a && cp d/a d/b && cat d/b && stat -c %u d/a d/b")
    assert result.stdout == "a\nb\n1000\n1000\n"


async def test_disk_counts_what_is_stored_already(kept):
    kept = replace(kept, disk=4 << 20)
    assert (await run(kept, "head -c 3M /dev/zero >old")).ok
    supervisor = await Supervisor.start(kept)
    try:
        box = Handle.around(supervisor).as_a(fumehood.AsyncSandbox)
        with pytest.raises((OSError, fumehood.FumehoodError), match=r"(?i)space|disk"):
            await box.files.write("new", bytes(2 << 20))
        await box.files.write("small", bytes(1000))
        assert (await box.exec("head -c 2M /dev/zero >new; sleep 60")).limit == "disk"
    finally:
        await supervisor.close()


async def test_lost_storage_never_looks_empty(kept):
    await run(kept, "echo a >a")
    kept = replace(kept, storage_exists=True)
    assert (await run(kept, "cat a")).stdout == "a\n"
    shutil.rmtree(storage.folder_of(kept.storage))
    with pytest.raises(fumehood.BackendUnavailable, match="has this sandbox's files, is gone"):
        await run(kept, "true")


@needs_root
@pytest.mark.slow
def test_an_ordinary_user_keeps_a_named_sandbox(as_nobody):  # noqa: F811
    code = """
        import warnings, fumehood
        warnings.simplefilter("ignore")
        box = fumehood.Sandbox.open("kept", backend="native")
        try:
            box.exec("echo a >a; echo b >~/b; mkdir -p d/e; chmod 0 d/e d")
            try:
                box.pause()
            except fumehood.ConfigError as error:
                print("without a cgroup" in str(error), box.state)
            box.stop()
            box.start()
            print(box.exec("cat a ~/b").stdout.split())
        finally:
            box.destroy()
    """
    home = as_nobody["env"]["FUMEHOOD_HOME"] = str(as_nobody["cwd"] / "fumehood")
    try:
        assert python_output(code, **as_nobody) == "True running\n['a', 'b']\n"
        assert not list(as_nobody["cwd"].rglob("native-storage-v1/*"))
    finally:
        attached.stop_daemon(home)


async def test_a_stored_link_does_not_redirect_a_mount(kept, tmp_path):
    mounted = resolve({"backend": "native", "mounts": [f"{tmp_path}:/workspace/in/data"]})
    mounted = replace(mounted, storage=kept.storage)
    assert (await run(mounted, "test -d in/data")).ok
    assert (await run(kept, "rm -r in; ln -s /usr/lib in")).ok
    with pytest.raises(fumehood.FumehoodError, match="a link leads to it"):
        await run(mounted, "true")


async def test_a_storage_in_use_is_neither_shared_nor_removed(kept, monkeypatch):
    first = await Supervisor.start(kept)
    with monkeypatch.context() as patch:
        patch.setattr(storage, "_WAIT_SECONDS", 0.05)
        for attempt in (Supervisor.start, registry.get("native").remove_storage):
            with pytest.raises(fumehood.BackendUnavailable, match="still uses"):
                await attempt(kept)
    second = asyncio.create_task(run(kept, "true"))
    await first.close()
    assert (await second).ok


async def test_nothing_runs_in_a_pause_and_a_paused_sandbox_can_be_closed(kept):
    ticks = storage.folder_of(kept.storage) / "files/workspace/ticks"
    supervisor = await Supervisor.start(kept)
    try:
        if not supervisor.protections["memory"].enforced:
            with pytest.raises(fumehood.ConfigError, match="without a cgroup"):
                await supervisor.pause()
            return
        await Handle.around(supervisor).as_a(fumehood.AsyncSandbox).spawn(fumehood.Script(RESTLESS))
        await asyncio.to_thread(eventually, ticks.exists)
        await supervisor.pause()
        size, before = ticks.stat().st_size, await supervisor.stats()
        await asyncio.sleep(0.2)
        assert ticks.stat().st_size == size
        assert before.cpu_time > 0
        assert before.memory > 1 << 20
        assert before.processes >= 2
        await supervisor.resume()
        await asyncio.to_thread(eventually, lambda: ticks.stat().st_size > size)
        assert (await supervisor.stats()).cpu_time > before.cpu_time
        await supervisor.pause()
    finally:
        await asyncio.wait_for(supervisor.close(), 30)


@pytest.mark.parametrize("monitor_too", [False, True])
async def test_a_paused_sandbox_has_gone_before_its_killed_owners_files_are_used(kept, monitor_too):
    with fumehood.Sandbox(backend="native") as box:
        needs_freezer(box.protections)
    owner = python_process(f"""
        import asyncio, dataclasses, fumehood
        from fumehood.client.handle import Handle
        from fumehood.options import resolve
        from fumehood.supervisor.core import Supervisor
        async def main():
            options = dataclasses.replace(resolve(dict(backend="native")), storage={kept.storage!r})
            supervisor = await Supervisor.start(options)
            box = Handle.around(supervisor).as_a(fumehood.AsyncSandbox)
            await box.exec("echo a >a; setsid sleep 300 &")
            await supervisor.pause()
            input("paused\\n")
        asyncio.run(main())
    """)
    try:
        assert owner.stdout.readline() == "paused\n"
        monitor, zygote, *_ = descendants(owner.pid)
        inside = descendants(zygote)
        if monitor_too:
            os.kill(monitor, signal.SIGKILL)
    finally:
        owner.kill()
        owner.communicate()
    os.close(await storage.claim(storage.folder_of(kept.storage)))
    assert inside
    assert not any(map(is_running, inside))
    assert (await run(kept, "cat a")).stdout == "a\n"
    if monitor_too:
        await registry.get("native").collect_garbage()
    eventually(lambda: not cgroups_of(owner.pid))


async def test_owners_share_no_zygote_and_sandboxes_outlive_a_retired_one(monkeypatch):
    monkeypatch.setattr(monitor_client, "_MAX_MONITORS", 2)
    options = resolve({"backend": "native"})
    supervisors = [await Supervisor.start(replace(options, owner=owner)) for owner in "aabc"]
    try:
        secret = fumehood.Script("print(hash('a secret of the zygote'))")
        boxes = (Handle.around(it).as_a(fumehood.AsyncSandbox) for it in supervisors)
        first, second, *others = [int((await box.exec(secret)).stdout) for box in boxes]
        assert first == second
        assert len({first, *others}) == 3
        assert "a" not in {key.owner for key in monitor_client._monitors}
    finally:
        for supervisor in supervisors:
            await supervisor.close()
