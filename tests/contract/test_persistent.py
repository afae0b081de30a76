"""Named sandboxes, through the public API and the daemon."""

import asyncio
import itertools
import os
import signal
import urllib.request
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from attached import stop_daemon
from support import eventually, python_output, python_process

import fumehood
from fumehood import AsyncSandbox, ConfigError, Sandbox, SandboxGone, SandboxPaused
from fumehood.client.handle import Handle

_names = (f"box-{os.getpid()}-{number}" for number in itertools.count())
native = pytest.mark.backends("native")


@pytest.fixture
def opened(options):
    """Opens sandboxes, by default under one name, and destroys them afterwards."""
    name, boxes = next(_names), []

    def open_one(suffix="", **more):
        boxes.append(Sandbox.open(name + suffix, **options | more))
        return boxes[-1]

    open_one.name = name
    yield open_one
    for box in boxes:
        box.close()
    for listed in fumehood.list_sandboxes():
        if listed.name.startswith(name):
            with _as_it_is(listed.name).as_a(Sandbox) as box:
                box.destroy()


def _as_it_is(name):
    from fumehood.client import background, lifecycle
    from fumehood.options import Options

    return background.call(lifecycle.open_named(name, Options(), start=False))


def test_processes_interpreters_and_ports_survive_a_detach(opened):
    with opened() as box:
        box.files.write("page.txt", "served")
        box.run("kept = 41")
        server = box.spawn(["python3", "-m", "http.server", "8000"])
        echo = box.spawn("cat")
        url = box.expose(8000, wait=True).url
    assert not box.alive
    with pytest.raises(SandboxGone, match="closed"):
        box.exec("true")
    assert urllib.request.urlopen(f"{url}/page.txt", timeout=30).read() == b"served"

    again = opened()
    assert (again.name, again.state) == (opened.name, "running")
    assert again.run("kept + 1").value == "42"
    found = again.processes()
    assert [(it.pid, it.command) for it in found] == [(it.pid, it.command) for it in (server, echo)]
    found[1].write("hello")
    found[1].close_stdin()
    assert found[1].wait().stdout == "hello"
    assert [it.pid for it in again.processes()] == [server.pid]
    port = again.expose(8000)
    assert port.url == url
    port.close()
    with pytest.raises(OSError, match="refused"):
        urllib.request.urlopen(url, timeout=30)


def test_a_handle_follows_every_step_that_another_client_takes(opened):
    box, other = opened(), opened()
    assert box.options.disk == 10 << 30
    box.exec("echo one > file; echo home > ~/file")
    sleeper = box.spawn("sleep 600")

    other.pause()
    other.pause()
    eventually(lambda: box.state == "paused")
    with pytest.raises(SandboxPaused):
        box.exec("true")
    box.resume()
    assert sleeper.running
    assert box.stats().disk is not None

    other.stop()
    other.stop()
    other.pause()
    with pytest.raises(SandboxGone, match="is stopped"):
        box.exec("true")
    assert (box.state, box.alive, sleeper.running) == ("stopped", False, False)
    other.start()
    assert box.exec("cat file ~/file").stdout == "one\nhome\n"
    assert box.processes() == []

    other.destroy()
    with pytest.raises(SandboxGone, match="destroyed"):
        box.exec("true")
    for step in (box.pause, box.stop, box.destroy):
        step()
    assert box.state == "gone"
    assert not opened().files.exists("file")


def test_snapshots_forks_and_restores(opened, tmp_path):
    box, watching = opened(), opened()
    box.files.write("file", "first")
    snapshot = box.snapshot(opened.name)
    box.files.write("file", "second")
    with box.fork(f"{opened.name}-fork") as named, box.fork() as unnamed:
        named.files.write("file", "forked")
        assert (named.name, unnamed.name) == (f"{opened.name}-fork", None)
        assert unnamed.files.read("file") == box.files.read("file") == b"second"
    box.restore(snapshot)
    assert watching.files.read("file") == b"first"
    assert opened("-fork").files.read("file") == b"forked"

    assert snapshot.id in [it.id for it in fumehood.list_snapshots()]
    snapshot.export(tmp_path / "archive")
    snapshot.delete()
    assert snapshot.id not in [it.id for it in fumehood.list_snapshots()]
    imported = fumehood.import_snapshot(tmp_path / "archive")
    assert opened("-imported", snapshot=imported).files.read("file") == b"first"


@native
@pytest.mark.parametrize("where", ["native", "attached"])
def test_an_unnamed_sandbox_pauses_forks_and_restores(where, tmp_path):
    with Sandbox(backend=where) as box:
        box.files.write("file", "first")
        snapshot = box.snapshot()
        box.files.write("file", "second")
        box.pause()
        assert box.state == "paused"
        box.resume()
        with box.fork() as child:
            box.restore(snapshot)
            assert (box.files.read("file"), child.files.read("file")) == (b"first", b"second")
        for step in (box.stop, box.logs):
            with pytest.raises(ConfigError, match="named"):
                step()
        box.destroy()
        assert box.state == "gone"
    snapshot.export(tmp_path / "archive")
    snapshot.delete()
    imported = fumehood.import_snapshot(tmp_path / "archive", backend=where)
    assert imported in fumehood.list_snapshots(backend=where)
    assert fumehood.run("print(open('file').read())", backend=where, snapshot=imported).ok


@native
def test_a_reviewed_workspace_is_still_reviewed_after_a_restore(options, tmp_path):
    (tmp_path / "same").write_text("same")
    with Sandbox(**options, workspace=tmp_path) as box:
        box.files.write("wanted", "")
        snapshot = box.snapshot()
        box.exec("rm same; touch unwanted")
        box.restore(snapshot)
        assert [change.path for change in box.changes()] == ["wanted"]


@pytest.mark.slow
def test_files_survive_the_death_of_the_daemon(opened):
    box = opened()
    box.files.write("file", "acknowledged")
    sleeper = box.spawn("sleep 600")
    stop_daemon(os.environ["FUMEHOOD_HOME"], signal.SIGKILL)
    eventually(lambda: box.state == "stopped")
    assert not sleeper.running
    assert [it.state for it in fumehood.list_sandboxes() if it.name == box.name] == ["stopped"]
    with pytest.raises(SandboxGone, match="is stopped"):
        box.exec("true")
    box.start()
    assert box.files.read("file") == b"acknowledged"
    with pytest.raises(SandboxGone):
        sleeper.wait()


@native
def test_a_killed_client_ends_its_call_and_nothing_else(opened):
    box = opened()
    client = python_process(f"""
        import fumehood
        box = fumehood.Sandbox.open({opened.name!r})
        box.spawn("exec sleep 601")
        box.exec("touch began; exec sleep 602", timeout=None)
    """)

    def sleeping():
        return box.exec(r"cat /proc/[0-9]*/cmdline | tr '\0' ' '").stdout

    try:
        eventually(lambda: "sleep 602" in sleeping(), 60)
    finally:
        client.kill()
        client.communicate()
    eventually(lambda: "sleep 602" not in sleeping())
    assert "sleep 601" in sleeping()


@native
def test_options_that_differ_are_named_and_those_left_out_are_the_stored_ones(opened):
    opened(memory="256m", labels={"team": opened.name}, env={"COLOUR": "red"}).close()
    box = opened()
    assert box.options.memory == 256 << 20
    assert box.exec("echo $COLOUR").stdout == "red\n"
    with pytest.raises(ConfigError, match=r"memory=.*256m.*512m"):
        opened(memory="512m")
    other = opened()
    other.network.update(allow=["api.example.com"])
    eventually(lambda: box.options.allow == ("api.example.com",))
    with pytest.raises(ConfigError, match="allow"):
        opened(allow=[])
    listed = fumehood.list_sandboxes(labels={"team": opened.name})
    assert [(it.name, it.state, it.backend) for it in listed] == [(box.name, "running", "native")]
    box.close()
    box.stop()
    assert box.state == "stopped"
    eventually(lambda: other.state == "stopped")


@native
def test_bad_input_is_refused_and_makes_nothing(opened):
    for name in ("", "../up", "a b", "x" * 64, None):
        with pytest.raises(ConfigError, match="cannot have the name"):
            Sandbox.open(name)
    with pytest.raises(SandboxGone, match="no sandbox named"):
        opened(create=False)
    with pytest.raises(ConfigError, match=r"setup.*broken"):
        opened(setup=["echo broken; false"])
    assert opened.name not in [it.name for it in fumehood.list_sandboxes()]


@native
def test_setup_runs_once_and_can_call_its_owner(opened):
    setup = ["python3 -c 'from host_functions import greet; print(greet())' | tee -a greeted"]
    box = opened(setup=setup, functions={"greet": lambda: "hello"})
    box.stop()
    assert opened(setup=setup).files.read("greeted") == b"hello\n"
    assert ("setup", "hello") in [(it.source, it.text.strip()) for it in box.logs()]


@native
def test_calls_wait_for_an_owner_or_a_sweep(opened):
    from fumehood.supervisor.functions import MOST_WAITING

    opened(functions={"beat": lambda number: "first owner"}).close()
    box = opened()
    waiter = box.spawn(fumehood.Script("import host_functions as f; print(f.beat(1), f.beat(2))"))
    eventually(lambda: fumehood.sweep(functions={"beat": lambda number: f"swept-{number}"}))
    assert fumehood.sweep(functions={"other": print}) == 0
    assert waiter.running
    with opened(functions={"beat": lambda number: f"attached-{number}", "more": lambda: 3}):
        assert waiter.wait().stdout == "swept-1 attached-2\n"
        assert box.run("import host_functions; host_functions.more()").value == "3"

    crowd = f"""if True:
        import host_functions as f
        from concurrent.futures import ThreadPoolExecutor, as_completed
        pool = ThreadPoolExecutor(32)
        calls = [pool.submit(f.beat, 0) for _ in range({MOST_WAITING + 1})]
        print(next(as_completed(calls)).exception(), flush=True)
    """
    crowded = box.spawn(fumehood.Script(crowd))
    assert "no owner is attached" in next(crowded.stream()).text
    assert fumehood.sweep(functions={"beat": lambda number: number}) == MOST_WAITING
    assert crowded.wait().ok


@native
def test_secrets_are_sent_at_attach_and_never_stored(opened):
    from http.server import BaseHTTPRequestHandler, HTTPServer

    secret, seen = os.urandom(12).hex(), []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers["x-key"])
            self.send_response(204)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server, ThreadPoolExecutor(1) as thread:
        thread.submit(server.serve_forever, 0.02)
        host = f"api.example.com:{server.server_port}"
        fetch = f"python3 -c 'import urllib.request as r; r.urlopen(\"http://{host}/\")'"
        keywords = {
            "allow": [host],
            "hosts": {"api.example.com": "127.0.0.1"},
            "credentials": [fumehood.Credential(host, "x-key", lambda: secret, plain_http=True)],
            "env": {"MY_TOKEN": secret},
            "setup": [fetch],
        }
        try:
            opened(**keywords).close()
            box = opened()
            assert box.exec(fetch).ok
            assert seen == [secret, secret]
            stop_daemon(os.environ["FUMEHOOD_HOME"])
            with pytest.warns(fumehood.ProtectionWarning, match="runs without"):
                assert opened().exec(f"{fetch}; echo $MY_TOKEN").stdout == "\n"
            box.stop()
            assert opened(**keywords).exec(f"{fetch}; echo $MY_TOKEN").stdout == f"{secret}\n"
            assert seen[2:] == [None, secret]
        finally:
            server.shutdown()
    stored = [it for it in Path(os.environ["FUMEHOOD_HOME"], "state").rglob("*") if it.is_file()]
    assert stored
    assert [it for it in stored if secret.encode() in it.read_bytes()] == []


@native
def test_hooks_hear_a_sandbox_that_was_running_already(opened):
    other, events = opened(), []
    opened(hooks=[events.append])
    other.exec("true")
    eventually(lambda: "run.finished" in [event.type for event in events])


@native
async def test_the_async_twin(opened, options):
    first, second = await asyncio.gather(*(AsyncSandbox.open(opened.name, **options) for _ in "12"))
    async with first, second:
        await first.files.write("file", "shared")
        assert await second.files.read("file") == b"shared"
        results = await asyncio.gather(*(second.files.exists("file") for _ in range(700)))
        assert all(results)


@native
def test_a_fork_of_the_client_opens_its_own_handle(opened):
    python_output(f"""
        import os, warnings, fumehood
        warnings.filterwarnings("ignore", ".* is multi-threaded")
        box = fumehood.Sandbox.open({opened.name!r}, backend="native")
        if (child := os.fork()) == 0:
            with fumehood.Sandbox.open(box.name) as own:
                own.files.write("child", "")
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        assert box.files.exists("child")
    """)


@native
def test_what_a_snapshot_left_out_is_told_once_to_the_client(opened, tmp_path):
    source = opened()
    source.files.write("data/covered.txt", "x")
    snapshot = source.snapshot()
    with pytest.warns(UserWarning, match="mounts cover"):
        opened("-copy", snapshot=snapshot, mounts=f"{tmp_path}:/workspace/data")
    with warnings.catch_warnings(action="error"):
        again = opened("-copy")
    with pytest.warns(UserWarning, match="mounts cover"):
        again.restore(snapshot)
    snapshot.delete()


@native
def test_a_limit_that_is_asked_for_later_must_hold_too(opened, monkeypatch):
    from fumehood.protections import Protection
    from fumehood.rpc.proxy import Proxy

    def with_a_gap(proxy, described, take=Proxy._take):
        described.protections["pids"] = Protection(False, "no cgroup")
        return take(proxy, described)

    opened(pids=(pids := 99))
    monkeypatch.setattr(Proxy, "_take", with_a_gap)
    with pytest.raises(fumehood.BackendUnavailable, match="cannot enforce `pids`"):
        opened(pids=pids)


def test_an_update_says_when_it_applies_and_is_stored(opened, backend, monkeypatch):
    monkeypatch.delenv("FUMEHOOD_TIMEOUT", raising=False)  # A client's own would come first.
    box, other = opened(env={"OLD": "1"}), opened()
    updated = box.update(env={"NEW": "2"}, max_output=5, max_file=3, memory="600m", timeout=277)
    assert updated == fumehood.Updated(["env", "max_output", "max_file", "timeout"], ["memory"])
    result = other.exec("echo $OLD$NEW-456789")
    assert (result.stdout[:2], result.limit) == ("2-", "max_output")
    with pytest.raises(OSError, match="max_file"):
        other.files.write("a", "1234")
    eventually(lambda: other.options.timeout == 277)
    for wrong in ({"image": "other"}, {"trust": ["/missing.pem"]}):
        with pytest.raises(ConfigError):
            box.update(max_file=9, **wrong)
    box.stop()
    assert box.update(max_output="1m") == fumehood.Updated([], ["max_output"])
    stop_daemon(os.environ["FUMEHOOD_HOME"])
    again = opened()
    assert (again.options.memory, again.options.max_file) == (600 << 20, 3)
    assert again.exec("echo $OLD$NEW-456789").stdout == "2-456789\n"
    with pytest.raises(ConfigError, match=f"fumehood update {opened.name}"):
        opened(memory="1g")


@pytest.mark.backends("native", "docker", "gvisor")
@pytest.mark.parametrize("sudo", [False, True])
def test_mounts_change_at_the_next_start(opened, tmp_path, sudo, backend):
    tmp_path.chmod(0o755)
    (tmp_path / "shown").write_text("here")
    box = opened(sudo=sudo)
    box.exec("echo kept >own")
    with pytest.raises(ConfigError):
        box.update(mounts={tmp_path / "missing": "/data"})
    if backend == "docker" and os.geteuid() != 1000:
        with pytest.raises(ConfigError, match="owner"):
            box.update(mounts=[f"{tmp_path}:/data:rw"])
        if os.geteuid():
            return
        os.chown(tmp_path, 1000, 1000)
    for mounts, shown in (([f"{tmp_path}:/data" + ":rw" * (not sudo)], "here"), ([], "")):
        assert box.update(mounts=mounts, disk="11g").next_start[0] == "mounts"
        assert box.exec("cat /data/shown").stdout != shown
        box.stop()
        box.start()
        assert box.exec("touch own && cat own /data/shown").stdout == f"kept\n{shown}"


@native
def test_a_writable_root_names_the_way_round_a_change_of_owners(opened, tmp_path):
    from fumehood.backends.native import identity

    if not identity.ranges()[0]:
        pytest.skip("a root has only one id here")
    for name in ("data", "empty"):
        (tmp_path / name).mkdir()
    box = opened(sudo=True)
    with pytest.raises(ConfigError, match="mount it read-only"):
        box.update(mounts=[f"{tmp_path}/data:/data:rw"])
    box.destroy()
    box = opened(sudo=True, mounts=[f"{tmp_path}/data:/data:rw"])
    with pytest.raises(ConfigError, match="an empty folder in its place"):
        box.update(mounts=[])
    box.update(mounts=[f"{tmp_path}/empty:/data:rw"])
    box.stop()
    box.start()
    assert box.exec("touch /data/new").ok and (tmp_path / "empty/new").exists()


@native
def test_limits_of_a_cgroup_change_at_once(opened):
    box = opened(memory="64m")
    if "cgroup" not in box.protections["pids"].by or not box.protections["memory"].enforced:
        pytest.skip("there is no cgroup")
    hog = fumehood.Script("b'x' * 100_000_000")
    crowd = fumehood.Script(
        "import subprocess as s\nfor it in [s.Popen('cat', stdin=-1) for _ in range(20)]: it.kill()"
    )
    assert box.exec(hog).limit == "memory"
    assert box.update(memory="256m", cpus=0.5).next_start == []
    assert box.exec(hog).ok
    assert box.update(pids=8, cpus=2).next_start == []
    assert box.exec(crowd).limit == "pids"
    box.update(pids=100)
    assert box.exec(crowd).ok


@native
def test_a_lifetime_can_be_given_to_a_running_sandbox(opened):
    box = opened()
    assert box.update(lifetime=0.5).now == ["lifetime"]
    eventually(lambda: box.state == "stopped")


@native
def test_more_commands_at_once_frees_one_that_waits(opened):
    box = opened(max_processes=1, timeout=200)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(box.exec, "touch began; until [ -e done ]; do sleep 0.05; done")
        eventually(lambda: box.files.exists("began"))
        second = pool.submit(box.exec, "touch done")
        box.update(max_processes=2)
        assert first.result().ok
        assert second.result().ok


@native
def test_a_first_lifetime_counts_from_the_start(options):
    with Sandbox(**options) as box:
        Handle.of(box).started()._began -= 7200
        box.update(lifetime=3600)
        eventually(lambda: not box.alive)


@native
def test_a_later_mount_is_checked_with_the_clients_variables(opened, tmp_path, monkeypatch):
    box = opened()
    (tmp_path / "cluster").write_text("canary")
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "cluster"))
    mounts = {tmp_path / "cluster": "/data"}
    with pytest.raises(ConfigError, match="unsafe"):
        box.update(mounts=mounts)
    assert box.options.mounts == ()
    box.update(unsafe_mounts=[tmp_path / "cluster"])
    assert box.update(mounts=mounts).next_start == ["mounts"]
