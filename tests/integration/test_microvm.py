"""What only a microVM has: its QEMU, its kernel, saved machines, its disk and its memory."""

import os
import signal
import time
from dataclasses import replace
from pathlib import Path

import on_microvm
import pytest
from on_microvm import started
from registries import Made, entry, folder, link, tar
from support import descendants, eventually, is_running, python_process

import fumehood
from fumehood import BackendUnavailable, ConfigError, Script, home
from fumehood.backends import registry
from fumehood.backends.microvm import booting, hardware, host, kernels
from fumehood.backends.microvm.boundary import MicroVMBoundary
from fumehood.backends.microvm.qemu import Qemu
from fumehood.backends.microvm.roots import Root
from fumehood.options import resolve
from fumehood.snapshots.store import capture_name
from fumehood.supervisor.snapshotting import take

pytestmark = [pytest.mark.backends("microvm"), pytest.mark.timeout(900)]
slow = pytest.mark.slow
STORED = {"disk": "600m"}
RANDOM_AND_TIME = """
import os, random, time
print(os.urandom(16).hex(), random.random(), time.time())
"""


@pytest.fixture
def machine():
    return on_microvm.keywords()


def qemus(owner=None):
    found = descendants(owner or os.getpid())
    return [pid for pid in found if _read(f"/proc/{pid}/comm").startswith("qemu")]


def _read(path):
    try:
        return Path(path).read_text()
    except OSError:
        return ""


async def output(box, command):
    result = await box.exec(command, timeout=120)
    assert result.ok, result
    return result.stdout


def test_code_runs_on_a_kernel_of_its_own_in_a_confined_qemu(machine, tmp_path):
    (canary := tmp_path / "canary").touch()
    others = qemus()
    with fumehood.Sandbox(**machine, isolation="vm") as box:
        assert box.protections.isolation == "vm"
        code = "import os; print(os.uname().release, os.getuid(), os.listdir('/sys/class/net'))"
        release = kernels.find(machine["kernel"]).release
        assert box.exec(Script(code), timeout=120).stdout == f"{release} 1000 ['lo']\n"

        (pid,) = set(qemus()) - set(others)
        status = dict(line.split(":\t") for line in _read(f"/proc/{pid}/status").splitlines())
        assert "0" not in status["Uid"].split()
        assert {int(status[f"Cap{kind}"], 16) for kind in ("Prm", "Eff", "Bnd")} == {0}
        assert (status["Seccomp"], status["NoNewPrivs"]) == ("2", "1")
        ours = _read("/proc/self/status").partition("Seccomp_filters:")[2].split()[0]
        assert int(status["Seccomp_filters"]) == int(ours) + 2  # The allowlist, and its own.
        assert status["NSpid"].split()[-1] == "1"
        assert [line.split()[0] for line in _read(f"/proc/{pid}/net/dev").splitlines()[2:]] == [
            "lo:"
        ]
        assert not Path(f"/proc/{pid}/root{canary}").exists()
        assert set(os.listdir(f"/proc/{pid}/root")) <= {"dev", "etc", "lib", "lib64", "usr"}
        assert os.listdir(f"/proc/{pid}/root/etc") == ["ld.so.cache"]
        assert all(" ro," in line for line in _read(f"/proc/{pid}/mountinfo").splitlines())
        assert _read(f"/proc/{pid}/environ") == ""
    assert not is_running(pid)


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"mounts": {"/data": "."}}, "cannot honour 'mounts'"),
        ({"workspace": ".", "workspace_mode": "direct"}, "cannot honour workspace_mode='direct'"),
        ({"runtime": "runsc"}, "cannot honour 'runtime'"),
        ({"kernel": "missing"}, "cannot read the kernel .* check the path"),
        ({"kernel": "text"}, "is not a Linux kernel for x86-64"),
        ({"kernel": "pipe"}, "is not a Linux kernel for x86-64"),
        ({"kernel": "."}, "cannot read the kernel"),
        ({"kernel": 7}, "kernel must be the path of a file"),
        ({"docker": True}, "`docker` needs an `image`"),
        ({"docker": True, "profile": "strict"}, "`profile` cannot hold"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(machine, more, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text").write_text("no kernel\n" * 1000)
    if more.get("kernel") == "pipe":
        os.mkfifo("pipe")
    if "mounts" in more:
        more = {"mounts": [f"{tmp_path}:/data"]}
    with pytest.raises(ConfigError, match=words):
        fumehood.run("", **machine | more)


def test_what_is_missing_is_named_with_its_package(machine, monkeypatch, tmp_path):
    monkeypatch.setattr(kernels, "_BOOT", tmp_path)
    with pytest.raises(BackendUnavailable, match="install linux-image-cloud-amd64"):
        fumehood.run("", **machine | {"kernel": None})
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(host, "SYSTEM_PATH", str(tmp_path))
    with pytest.raises(
        BackendUnavailable, match="install qemu-system-x86 e2fsprogs busybox-static"
    ):
        fumehood.run("", **machine)


@slow
async def test_the_probe_tells_a_kernel_that_boots_from_one_that_is_late(machine, monkeypatch):
    kernel = kernels.find(machine["kernel"])
    monkeypatch.setattr(booting, "PROBE_SECONDS", 200)
    assert await booting._why_not(kernel, "emulation") == ""
    monkeypatch.setattr(booting, "PROBE_SECONDS", 0.2)
    assert await booting._why_not(kernel, "emulation") == "a kernel did not boot in 0.2 s"


def test_kvm_that_does_not_work_is_an_error_and_is_probed_once(machine, monkeypatch):
    probes = []

    async def fail(kernel, accelerator):
        probes.append(accelerator)
        return "as this test says"

    monkeypatch.setattr(booting, "_why_not", fail)
    monkeypatch.setattr(booting.os, "access", lambda path, mode, **more: True)
    for _ in range(2):
        with pytest.raises(BackendUnavailable, match=r"as this test says.*accelerator='emulation'"):
            fumehood.run("", **machine | {"accelerator": None})
    assert probes == ["kvm"]


@slow
def test_a_kernel_that_panics_or_never_boots_is_explained(machine, monkeypatch, tmp_path):
    before = qemus()
    ends_at_once = entry("usr/bin/python3", b"#!/bin/missing\n", mode=0o755)
    image = Made(tar(ends_at_once, entry("usr/lib/python3.11/ctypes/__init__.py")))
    with pytest.raises(BackendUnavailable, match=r"did not start: .*python3.*Kernel panic"):
        fumehood.run("", **machine, image=str(image.archive(tmp_path / "image.tar")))

    # A true header, and then code that loops for ever.
    header = Path(machine["kernel"]).read_bytes()[: 1 << 16]
    (looping := tmp_path / "vmlinuz").write_bytes(header[:0x200] + b"\xeb\xfe" + header[0x202:])
    monkeypatch.setitem(booting.BOOT_SECONDS, "emulation", 2)
    with pytest.raises(BackendUnavailable, match=r"did not start \(in 2 s\): its console"):
        fumehood.run("", **machine | {"kernel": looping})
    assert set(qemus()) <= set(before)


@slow
def test_an_image_keeps_its_owners_and_modes_and_is_lent_a_python(machine, tmp_path):
    layer = tar(
        entry("bin/busybox", Path(host.program("busybox")).read_bytes(), mode=0o755),
        *(link(f"bin/{name}", "busybox") for name in ("sh", "stat", "id")),
        folder("app", 0o750, uid=1000, gid=7),
        entry("app/set id", mode=0o4751, uid=5, gid=6),
        entry('app/a"b\nrm bin', mode=0o4755, uid=5),
    )
    image = Made(layer, Env=["GREETING=it's $HOME"], WorkingDir="/app", Cmd=["false"])
    with fumehood.Sandbox(**machine, image=str(image.archive(tmp_path / "image.tar"))) as box:
        result = box.exec('echo "$GREETING" $PWD; stat -c "%a %u %g" . set* a*', timeout=120)
        assert result.stdout == "it's $HOME /app\n750 1000 7\n4751 5 6\n755 0 0\n"
        again = "import subprocess, sys; subprocess.run([sys.executable, '-c', 'print(42)'])"
        assert box.exec(Script(again), timeout=120).stdout == "42\n"


@slow
async def test_each_copy_has_its_own_randomness_and_the_right_time(machine):
    seen = []
    for wait in (0, 4):
        time.sleep(wait)
        async with started(machine) as (supervisor, box):
            for paused in (0, 4):
                if paused:
                    await supervisor.pause()
                    used = (await supervisor.stats()).cpu_time
                    time.sleep(paused)
                    assert (await supervisor.stats()).cpu_time - used < 0.5
                    await supervisor.resume()
                before = time.time()
                *random, now = (await output(box, Script(RANDOM_AND_TIME))).split()
                assert before - 2 < float(now) < time.time()
                seen += random
            stats = await supervisor.stats()
            assert min(stats.cpu_time, stats.memory, stats.processes) > 0
    assert len(set(seen)) == 8


@slow
async def test_a_saved_machine_serves_one_owner_and_is_made_again_if_damaged(machine):
    async def booted_at(**internal):
        async with started(machine, **internal) as (_, box):
            return await output(box, Script("print(id(None), hash('a'))"))

    first = await booted_at()
    assert await booted_at() == first
    assert await booted_at(owner="another") != first
    for state in home.cache_folder().glob("microvm-v1/saved/*/state"):
        os.truncate(state, 1 << 20)
    assert await booted_at() != first


@slow
@pytest.mark.parametrize("victim", ["owner", "qemu"])
async def test_an_acknowledged_write_survives_a_kill(machine, victim):
    name = os.urandom(8).hex()
    owner = python_process(f"""
        import asyncio, dataclasses, fumehood
        from fumehood.client.handle import Handle
        from fumehood.options import resolve
        from fumehood.supervisor.core import Supervisor
        async def main():
            options = dataclasses.replace(resolve({machine | STORED!r}), storage={name!r})
            box = Handle.around(await Supervisor.start(options)).as_a(fumehood.AsyncSandbox)
            await box.exec("echo by a command > ~/b", timeout=120)
            await box.files.write("a", "by a call ")
            print("written", flush=True)
            input()
        asyncio.run(main())
    """)
    with owner:
        assert owner.stdout.readline() == "written\n", owner.stderr.read()
        (pid,), helpers = qemus(owner.pid), descendants(owner.pid)
        if victim == "qemu":
            os.kill(pid, signal.SIGKILL)
        owner.kill()
    async with started(machine | STORED, storage=name) as (_, box):
        assert not is_running(pid)
        assert await output(box, "cat a ~/b") == "by a call by a command\n"
    eventually(lambda: not any(map(is_running, helpers)))
    await registry.get("microvm").remove_storage(replace(resolve(machine), storage=name))
    assert not list(home.state_folder().glob(f"microvm-v1/storage/{name}"))


async def test_a_lost_disk_does_not_pass_for_an_empty_one(machine):
    with pytest.raises(BackendUnavailable, match=r"this sandbox's files, is gone; put it back"):
        async with started(machine, storage="1057", storage_exists=True):
            pass
    assert not list(home.state_folder().glob("microvm-v1/storage/1057"))


async def test_what_a_machine_says_is_bounded_and_printable(machine, monkeypatch):
    words = ["/bin/busybox", "printf", r"cannot confine QEMU: \033[2Jforged"]
    shown = hardware.shown
    monkeypatch.setattr(hardware, "command", lambda *_: words)
    monkeypatch.setattr(
        hardware, "shown", lambda *given: shown(*given) | {words[0]: host.program("busybox")}
    )
    qemu = Qemu(hardware.Shape("emulation", 256 << 20, 1, 0), None)
    with pytest.raises(BackendUnavailable, match=r"QEMU: \[2Jforged"):
        async with qemu.starting(60, ""):
            await qemu.control.receive()

    async def boast(request):
        return {"memory": 10**400, "processes": 3}

    qemu.control.ask = boast
    root = Root("any", (), "python3", {})
    usage = await MicroVMBoundary(qemu, resolve(machine), root, None).usage()
    assert (usage.memory, usage.processes) == (None, 3)


@slow
def test_a_paused_machine_ends_with_its_owner(machine):
    code = f"""
        import fumehood
        with fumehood.Sandbox(**{machine!r}) as box:
            box.pause()
            input("paused\\n")
    """
    with python_process(code) as owner:
        assert owner.stdout.readline() == "paused\n", owner.stderr.read()
        helpers = descendants(owner.pid)
        assert qemus(owner.pid)
        owner.kill()
    eventually(lambda: not any(map(is_running, helpers)))


@slow
async def test_a_disk_has_a_hard_cap_and_root_can_write_its_own_root(machine):
    keywords = machine | {"disk": "40m", "user": "root", "readonly_root": False}
    async with started(keywords) as (_, box):
        await output(box, "echo x > /etc/new; head -c 30000000 /dev/zero > a")
        result = await box.exec("head -c 15000000 /dev/zero > /usr/b", timeout=120)
        assert result.limit == "disk"
        assert not (await box.exec("echo 1 > /proc/sys/kernel/panic")).ok
    async with started(keywords) as (_, box):
        assert not (await box.exec("test -e /etc/new")).ok


@slow
async def test_a_sandbox_that_has_filled_its_disk_starts_again(machine):
    keywords = machine | {"disk": "40m", "user": "root", "readonly_root": False}
    async with started(keywords, storage="f111") as (_, box):
        fill = "echo work > mine; cat /dev/zero > a; sync; while mkdir d$((n+=1)); do :; done"
        await box.exec(fill, timeout=120)
    async with started(keywords | {"allow": ["example.com"]}, storage="f111") as (_, box):
        assert await output(box, "rm a; echo x > /etc/new; cat mine") == "work\n"
    await registry.get("microvm").remove_storage(replace(resolve(machine), storage="f111"))


@slow
@pytest.mark.parametrize("more", [{}, STORED], ids=["in memory", "on a disk"])
async def test_a_snapshot_keeps_processes_and_interpreters(machine, more):
    keywords = machine | more | {"timeout": 120}
    async with started(keywords) as (supervisor, box):
        await box.run("kept = 41; open('file', 'w').write('before')")
        await box.spawn("while :; do echo chatter; echo >> /tmp/beats; sleep 0.1; done")
        snapshot = await take(supervisor)
        await box.run("kept = 0; open('file', 'w').write('after')")
    seen = set()
    for _ in range(2):
        async with started(keywords | {"snapshot": snapshot.id}) as (supervisor, copy):
            assert (
                await copy.run("kept += 1; kept, open('file').read()")
            ).value == "(42, 'before')"
            await output(copy, "rm /tmp/beats; until [ -e /tmp/beats ]; do sleep 0.1; done")
            before = time.time()
            random, _, now = (await output(copy, Script(RANDOM_AND_TIME))).split()
            assert before - 2 < float(now) < time.time()
            seen.add(random)
    assert len(seen) == 2


@slow
def test_a_fork_can_be_forked_once_its_snapshot_has_gone(machine):
    with fumehood.Sandbox(**machine, timeout=120) as box:
        box.run("kept = 42")
        child = box.fork()
    with child:
        grandchild = child.fork()
    with grandchild:
        assert grandchild.run("kept").value == "42"


@slow
async def test_a_snapshot_whose_machine_cannot_run_still_gives_its_files(machine):
    keywords = machine | STORED
    async with started(keywords) as (supervisor, box):
        await box.files.write("file", "work")
        snapshot = await take(supervisor)
    state = home.state_folder() / "microvm-v1/captures" / capture_name(snapshot.id) / "state"
    os.truncate(state, 1 << 20)
    with pytest.warns(UserWarning, match="memory and processes were left out; .* the QEMU"):
        async with started(keywords | {"snapshot": snapshot.id}, storage="57a1e") as (_, copy):
            assert await output(copy, "cat file") == "work"
    await registry.get("microvm").remove_storage(replace(resolve(machine), storage="57a1e"))
