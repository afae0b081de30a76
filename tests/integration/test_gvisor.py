"""The gvisor back end: its `runsc`, its jail, and copies of its memory."""

import json
import os
import shutil
import signal
import socket
import stat
import tarfile
from pathlib import Path

import pytest
from network_servers import PINS, Web, host_network_variables, serving
from support import descendants, eventually

import fumehood
from fumehood import BackendUnavailable, ConfigError, Credential, Sandbox
from fumehood.backends.base import Usage
from fumehood.backends.gvisor import memory, plan
from fumehood.backends.native.boundary import Cgroups
from fumehood.firewall.authority import Authority
from fumehood.storage.kinds import MEMORY_IMAGES, PRELOADED
from fumehood.workspace import store

pytestmark = [
    pytest.mark.backends("gvisor"),
    pytest.mark.slow,
    pytest.mark.filterwarnings("error:the snapshot"),
]

API = next(iter(PINS))
ON_DISK = {"disk": "2g"}
SERVER = """
import http.server, threading
class Counting(http.server.BaseHTTPRequestHandler):
    count = 0
    def do_GET(self):
        Counting.count += 1
        self.wfile.write(b"HTTP/1.0 200 OK\\r\\n\\r\\n%d" % Counting.count)
http.server.HTTPServer(("127.0.0.1", 8000), Counting).serve_forever()
"""
COUNT = "curl -s --retry 30 --retry-connrefused --retry-delay 1 localhost:8000"


def images():
    return set(MEMORY_IMAGES.folder.glob("*"))


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def with_its_kernel(**options):
    """A sandbox, and the process on the host that is its kernel."""

    def kernels():
        found = descendants(os.getpid())
        return {it for it in found if read(it, "cmdline").startswith(b"runsc-sandbox")}

    before = kernels()
    box = Sandbox(backend="gvisor", spares=0, **options).start()
    new = kernels() - before
    (kernel,) = (it for it in new if parent_of(it) not in new and parent_of(it) not in before)
    return box, kernel


def parent_of(pid):
    return int(read(pid, "stat").rpartition(b")")[2].split()[1])


def read(pid, name):
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return b""


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "is no program"),
        ("echo runc version 1.2", "is not gVisor's runsc"),
        ("echo runsc version 0.0~20221219.0", r"is too old \(20221219"),
    ],
)
def test_an_unfit_runsc_says_where_to_get_one(tmp_path, text, words):
    runtime = script(tmp_path / "runsc", text) if text else str(tmp_path / "runsc")
    with pytest.raises(BackendUnavailable, match=f"{words}.*gvisor.dev"):
        fumehood.run("", backend="gvisor", runtime=runtime)


def test_runsc_is_found_on_the_path_or_by_runtime(monkeypatch, tmp_path):
    path = shutil.which("runsc")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BackendUnavailable, match=r"'runsc' is not on PATH.*gvisor.dev"):
        fumehood.run("", backend="gvisor")
    with Sandbox(runtime=path) as box:
        assert (box.protections.backend, box.protections.isolation) == ("gvisor", "gvisor")


def test_a_runsc_that_cannot_start_says_why(tmp_path):
    runtime = script(tmp_path / "runsc", "echo runsc version release-20260101.0")
    with pytest.raises(BackendUnavailable, match=r"runsc: it is no static program.*gvisor.dev"):
        fumehood.run("", backend="gvisor", runtime=runtime)


@pytest.mark.skipif(os.getuid() != 0, reason="only root's sandboxes run as another user")
def test_a_start_that_fails_keeps_hibernated_memory(tmp_path):
    shutil.copy(shutil.which("runsc"), runsc := tmp_path / "runsc")
    (ca := tmp_path / "ca.pem").write_bytes(Authority().certificate)
    options = {"runtime": str(runsc), "allow": [API], "trust": [ca]}
    box = Sandbox.open("waiting", hibernate=True, **options)
    try:
        box.run("table = [1]")
        box.stop()
        runsc.chmod(0o700)
        with pytest.raises(BackendUnavailable, match=r"may not run it, so `chmod a\+rx` it"):
            box.start()
        runsc.chmod(0o755)
        ca.rename(away := tmp_path / "away")  # This is found only once the memory is back.
        with pytest.raises(ConfigError, match=r"ca\.pem"):
            box.start()
        away.rename(ca)
        assert box.start().run("table").value == "[1]"
    finally:
        box.destroy()


def test_gvisors_own_processes_see_none_of_the_host(tmp_path):
    (canary := tmp_path / "canary").write_text("canary")
    box, kernel = with_its_kernel(memory="1100m")
    with box:
        runner = parent_of(kernel)
        ours = {runner, *descendants(runner)}
        assert len(ours) > 3 and os.path.exists(f"/proc/self/root{canary}")
        for pid in ours:
            assert not any(Path(f"/proc/{pid}/root{it}{canary}").exists() for it in ("", "/root"))
            assert b"NoNewPrivs:\t1\nSeccomp:\t2" in read(pid, "status")
            assert b"Uid:\t0\t" not in read(pid, "status")
        for kind in ("user", "mnt", "net", "pid", "ipc"):
            assert os.readlink(f"/proc/{runner}/ns/{kind}") != os.readlink(f"/proc/self/ns/{kind}")
        with pytest.raises(OSError, match="Read-only"):
            Path(f"/proc/{runner}/root/root/etc/new").touch()
        assert box.exec("nproc; free -m | awk '/Mem/ {print $2}'").stdout == "1\n1100\n"


def test_a_socket_of_the_hosts_is_closed_even_in_a_mount(tmp_path):
    connect = "import socket; socket.socket(socket.AF_UNIX).connect('/data/socket')"
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(tmp_path / "socket"))
        server.listen()
        (tmp_path / "socket").chmod(0o777)
        mounts = [f"{tmp_path}:/data"]
        assert fumehood.run(connect, backend="native", mounts=mounts).ok
        assert "Refused" in fumehood.run(connect, backend="gvisor", mounts=mounts).stderr


def test_a_memory_kill_takes_the_largest_process_and_no_other():
    with Sandbox(backend="gvisor", memory="200m") as box:
        box.run("small = 1")
        hog = "import time\nheld = []\nwhile True: held.append(b'1' * (2 << 20)); time.sleep(0.01)"
        result = box.exec(fumehood.Script(hog))
        assert (result.status, result.exit_code, result.limit) == ("out_of_memory", 137, "memory")
        assert box.run("small").value == "1"


def test_without_a_cgroup_the_guest_tells_of_memory_and_cpu_time(monkeypatch):
    monkeypatch.setattr(Cgroups, "usage", lambda self: Usage())
    with Sandbox(backend="gvisor") as box:
        before = box.stats()
        box.run("kept = b'x' * (64 << 20); sum(range(5_000_000))")
        after = box.stats()
    assert 48 << 20 < after.memory - before.memory < 128 << 20
    assert after.cpu_time > before.cpu_time


def test_too_many_processes_are_named_though_the_code_has_cleaned_up():
    pool = "import multiprocessing; multiprocessing.Pool({}).terminate()"
    unrelated = "import os; os.read(os.pipe2(os.O_NONBLOCK)[0], 1)"
    with Sandbox(backend="gvisor", pids=8) as box:
        for run in (box.run, lambda code: box.exec(fumehood.Script(code))):
            results = map(run, (pool.format(1), pool.format(30), unrelated))
            expected = [(True, None), (False, "pids"), (False, None)]
            assert [(it.ok, it.limit) for it in results] == expected


def test_work_outlives_the_death_of_gvisor(tmp_path):
    box, kernel = with_its_kernel(workspace=tmp_path)
    with box:
        box.exec("echo 1 > a")
        os.kill(kernel, signal.SIGKILL)
        eventually(lambda: box.changes_id)
    assert [edit.new.read() for edit in store.kept.load(box.changes_id).edits] == [b"1\n"]


@pytest.mark.parametrize("more", [{}, ON_DISK, {"sudo": True}], ids=["memory", "disk", "sudo"])
def test_a_fork_keeps_variables_servers_and_open_files_and_then_goes_its_own_way(more):
    before = images()
    with Sandbox(backend="gvisor", **more) as box:
        box.spawn(fumehood.Script(SERVER))
        box.run(
            "import tempfile; table = [1, 2]; log = open('log', 'w', buffering=1)\n"
            "scratch = tempfile.TemporaryFile(); scratch.write(b'ab'); print('a', file=log)"
        )
        assert box.exec(COUNT).stdout == "1"
        assert box.exec("sudo touch /etc/mine").ok == ("sudo" in more)
        with box.fork() as fork, fork.fork() as grandchild:
            for each in (fork, box, grandchild):
                assert each.exec(COUNT).stdout == "2"
                cell = each.run("table.append(3); print('b', file=log); table, scratch.tell()")
                assert (cell.value, cell.state_lost) == ("([1, 2, 3], 2)", False)
                assert each.files.read("log") == b"a\nb\n"
                assert each.exec("test -e /etc/mine").ok == ("sudo" in more)
    eventually(lambda: images() == before)


def test_a_fork_of_a_named_sandbox_with_a_workspace_keeps_memory_and_changes(tmp_path):
    (tmp_path / "a").write_text("old")
    with Sandbox.open("forked", backend="gvisor", workspace=tmp_path) as box:
        try:
            box.run("table = [1]; open('a', 'w').write('new')")
            with box.fork() as fork:
                assert fork.run("table").value == "[1]"
                assert [it.path for it in fork.changes()] == ["a"]
        finally:
            box.destroy()


def test_each_fork_is_seeded_afresh():
    draw = "random.random(), numpy.random.rand(), ssl.RAND_bytes(8), own.random()"
    with Sandbox(backend="gvisor") as box:
        box.run("import numpy.random, random, ssl; own = random.Random(); ssl.RAND_bytes(8)")
        with box.fork() as one, box.fork() as other:
            draws = [box.run(f"print(*map(repr, ({draw})), sep='\\n')") for box in (one, other)]
    same = [a == b for a, b in zip(*(it.stdout.splitlines() for it in draws), strict=True)]
    assert same == [False, False, False, True]


def test_a_fork_has_its_own_firewall_which_a_loaded_client_still_trusts(tmp_path, monkeypatch):
    for name in host_network_variables():
        monkeypatch.delenv(name)
    with serving(Web) as web:
        (ca := tmp_path / "ca.pem").write_bytes(web.authority.certificate)
        site = f"{API}:{web.port}"

        def rules(key):
            credentials = [Credential(site, "x-api-key", key)]
            return {"allow": [site], "hosts": PINS, "trust": [ca], "credentials": credentials}

        fetch = f"opener.open('https://{site}/').status"
        with Sandbox(backend="gvisor", **rules("key-of-the-first")) as box:
            box.run(
                "import ssl, urllib.request as it\n"
                "opener = it.build_opener(it.HTTPSHandler(context=ssl.create_default_context()))"
            )
            assert box.run(fetch).value == "200"
            snapshot = box.snapshot()
        with Sandbox(snapshot=snapshot, **rules("key-of-the-copy")) as copy:
            assert copy.run(fetch).value == "200"
        with Sandbox(snapshot=snapshot) as closed:
            assert closed.run(fetch).error.name == "URLError"
        keys = [headers["x-api-key"] for _, _, headers, _ in web.seen]
        assert keys == ["key-of-the-first", "key-of-the-copy"]


@pytest.fixture(scope="module")
def snapshot():
    with Sandbox(backend="gvisor", sudo=True) as box:
        box.run("secret = 'only-in-' + 'memory'; open('a', 'w').write('kept')")
        box.exec("sudo touch /etc/mine")
        before = images()
        taken = box.snapshot()
        (image,) = images() - before
        return taken, image


def assert_only_files_came(taken, words, **more):
    with pytest.warns(UserWarning, match=f"memory and processes were left out; .*{words}"):
        box = Sandbox(snapshot=taken, sudo=True, **more).start()
    with box:
        assert box.exec("cat a /etc/mine").stdout == "kept"
        assert box.run("secret").error.name == "NameError"


def test_where_memory_does_not_fit_the_files_and_the_root_still_open(snapshot, monkeypatch):
    with Sandbox(snapshot=snapshot[0], sudo=True) as box:
        assert box.run("secret").value == "'only-in-memory'"
    assert_only_files_came(snapshot[0], "another `pids`", pids=100)
    monkeypatch.setattr(memory, "_processor", lambda: "another")
    assert_only_files_came(snapshot[0], "another processor")


def test_a_damaged_image_is_left_out(snapshot):
    taken, image = snapshot
    path = image / "image/checkpoint.img"
    sound = path.read_bytes()
    try:
        path.write_bytes(sound[: len(sound) // 2])
        assert_only_files_came(taken, "gVisor stopped")
    finally:
        path.write_bytes(sound)


def test_an_image_is_private_and_is_not_exported(snapshot, tmp_path):
    taken, image = snapshot
    assert any(b"only-in-memory" in it.read_bytes() for it in image.glob("image/*"))
    assert stat.S_IMODE((image / "image").stat().st_mode) == 0o700
    taken.export(tmp_path / "archive")
    with tarfile.open(tmp_path / "archive") as archive:
        content = b"".join(archive.extractfile(it).read() for it in archive if it.isfile())
    assert len(content) < 1 << 20 and b"only-in-memory" not in content


def test_a_checkpoint_that_gvisor_refuses_leaves_the_sandbox_and_its_files():
    with Sandbox(backend="gvisor", **ON_DISK) as box:
        box.run("import os; held = open('gone', 'w'); os.unlink('gone'); open('a', 'w').close()")
        with pytest.warns(UserWarning, match="were left out.*a deleted file is open"):
            fork = box.fork()
        with fork:
            assert fork.exec("ls").stdout == "a\n"
        box.run("held.close()")
        with box.fork() as fork:
            assert fork.run("held.closed").value == "True"


@pytest.mark.parametrize("how", ["stop", "pause and stop", "idle"])
def test_a_named_sandbox_hibernates(how):
    before = images()
    box = Sandbox.open("hibernating", backend="gvisor", hibernate=True)
    try:
        box.run("table = [1]; open('/tmp/a', 'w').write('a')")
        if how == "idle":
            box.update(idle_timeout=0.5)
            eventually(lambda: [it.state for it in fumehood.list_sandboxes()] == ["stopped"])
        else:
            box.pause() if "pause" in how else None
            box.stop()
        (image,) = images() - before
        with Sandbox.open("hibernating") as box:
            box.update(idle_timeout=None)
            assert box.run("table, open('/tmp/a').read()").value == "([1], 'a')"
            # Or a crash would bring old memory back over newer files.
            assert image.name not in [json.loads(it.read_text())["id"] for it in pins()]
    finally:
        Sandbox.open("hibernating").destroy()
    eventually(lambda: images() == before)


def pins():
    return MEMORY_IMAGES.pin_path("any").parent.glob("*")


def test_only_gvisor_hibernates():
    with pytest.raises(ConfigError, match="native back end cannot honour 'hibernate'"):
        fumehood.run("", backend="native", hibernate=True)


def test_preload_is_loaded_once_and_then_restored():
    code = "import sys; print(sys.modules['numpy.random'].rand())"
    before = set(PRELOADED.folder.glob("*"))
    runs = [fumehood.run(code, backend="gvisor", preload=["numpy.random"]) for _ in range(2)]
    assert len({float(it.stdout) for it in runs}) == 2
    assert set(PRELOADED.folder.glob("*/image/checkpoint.img")) - before
    with pytest.raises(ConfigError, match="cannot preload 'no_such_module'"):
        fumehood.run("", backend="gvisor", preload=["no_such_module"])


def test_the_host_holds_gvisor_itself_to_memory():
    with Sandbox(backend="gvisor", memory="128m", spares=0) as box:
        most = (128 << 20) + plan.headroom(128 << 20)
        assert f"at {most >> 20}m" in box.protections["memory"].by
        # What an empty file takes is gVisor's own, and so unseen by the guest's poll.
        code = "import os\nfor n in range(3_000_000): os.mknod(f'/tmp/{n:0250}')"
        result = box.exec(fumehood.Script(code), timeout=100)
        assert (result.status, result.limit) == ("out_of_memory", "memory")
