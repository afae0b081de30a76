"""The daemon's own life: its start, its exit, and what it takes from the client that starts it."""

import os
import shutil
import signal
import stat
import sys
import venv
from contextlib import ExitStack
from pathlib import Path

import pytest
from attached import daemon_of, stop_daemon
from support import eventually, is_running, python_output, python_process

import fumehood
from fumehood import BackendUnavailable, Sandbox
from fumehood.rpc import line

pytestmark = pytest.mark.backends("native")


@pytest.fixture
def home(tmp_path, monkeypatch):
    """Too deep for a socket's path."""
    folder = tmp_path / ("deep " * 30)
    monkeypatch.setenv("FUMEHOOD_HOME", str(folder))
    monkeypatch.setenv("FUMEHOOD_BACKEND", "native")
    yield folder
    stop_daemon(folder)


def test_racing_clients_get_one_daemon_and_one_sandbox(home, tmp_path):
    code = """
        import fumehood
        with fumehood.Sandbox.open("shared", setup=["echo once >> made"]) as box:
            box.exec("echo . >> opened")
    """
    secrets = {"MY_SECRET": "hunter2", "https_proxy": "http://user:hunter2@proxy.example.com"}
    clients = [python_process(code, cwd=tmp_path, env=os.environ | secrets) for _ in range(3)]
    # They would hang here if the daemon had kept their pipes.
    assert [client.communicate(timeout=100) for client in clients] == [("", "")] * 3

    pid = daemon_of(home)
    assert b"hunter2" not in Path(f"/proc/{pid}/environ").read_bytes()
    assert os.readlink(f"/proc/{pid}/cwd") == "/"
    assert os.getsid(pid) != os.getsid(0)
    assert stat.S_IMODE((home / "state/holder").stat().st_mode) == 0o700
    with Sandbox.open("shared") as box:
        assert box.exec("cat made opened").stdout == "once\n.\n.\n.\n"
        assert daemon_of(home) == pid
        box.stop()
    eventually(lambda: not is_running(pid))
    assert fumehood.sweep(functions={"beat": print}) == 0
    assert [it.state for it in fumehood.list_sandboxes()] == ["stopped"]
    assert daemon_of(home) is None
    assert (home / "state/holder/log").read_text() == ""


def test_each_sandbox_follows_the_index_of_its_own_client(home, monkeypatch):
    with ExitStack() as stack:
        for name in ("first", "second"):  # The first keeps the daemon, which it started, alive.
            monkeypatch.setenv("PIP_INDEX_URL", index := f"https://{name}.example.com/simple")
            box = stack.enter_context(Sandbox.open(name, allow=["@pip"]))
            assert box.exec("echo $PIP_INDEX_URL").stdout == f"{index}\n"


@pytest.mark.slow
def test_a_client_that_comes_as_the_daemon_goes_gets_the_next(home):
    for turn, how in enumerate([signal.SIGTERM, signal.SIGKILL] * 3):
        with Sandbox.open("kept") as box:
            assert box.exec("echo . >> turns; wc -l < turns").stdout == f"{turn + 1}\n"
        pid = daemon_of(home)
        os.kill(pid, how)
        eventually(lambda: daemon_of(home) != pid or not (home / "state/holder/socket").exists())  # noqa: B023


@pytest.mark.slow
def test_a_daemon_of_another_version_says_how_to_go_on(home, monkeypatch):
    Sandbox.open("kept").close()
    monkeypatch.setattr(line, "PROTOCOL", line.PROTOCOL + 1)
    with pytest.raises(BackendUnavailable, match=f"version 2 .*kill {daemon_of(home)}"):
        Sandbox.open("kept")


@pytest.mark.slow
def test_the_daemon_leaves_when_its_folder_is_removed(home):
    Sandbox.open("kept").close()
    pid = daemon_of(home)
    (home / "state/holder/socket").unlink()
    eventually(lambda: not is_running(pid))


def test_mounts_are_judged_in_the_clients_own_environment(home, tmp_path):
    (tmp_path / "data").mkdir()
    mount = f"{tmp_path}/data:/data"
    Sandbox.open("first", mounts=[mount]).close()
    refusal = python_output(
        f"""
        import fumehood
        try:
            fumehood.Sandbox.open("second", mounts=[{mount!r}])
        except fumehood.FumehoodError as error:
            print(error)
        """,
        env=os.environ | {"GNUPGHOME": f"{tmp_path}/data"},
    )
    assert "unsafe_mounts" in refusal


def test_a_daemon_that_cannot_start_says_why(home):
    from fumehood.store import default_folder

    Path(default_folder()).write_text("not a folder")
    with pytest.raises(BackendUnavailable, match=r"^[^\n]*$") as raised:
        Sandbox.open("any")
    assert "ended as it started" not in str(raised.value)


def test_a_proxy_that_the_daemon_is_not_given_is_named(home, monkeypatch):
    monkeypatch.setenv("https_proxy", "http://user:hunter2@127.0.0.1:1")
    with pytest.warns(fumehood.ProtectionWarning, match="https_proxy") as warned:
        Sandbox.open("proxied", allow="api.example.test").close()
    assert "hunter2" not in str([str(it.message) for it in warned])


def test_results_wait_for_the_next_client(home):
    with Sandbox.open("jobs", max_processes=32) as box:
        for number in range(18):
            box.spawn(f"until [ -e go ]; do sleep 0.2; done; echo {number}")
    with Sandbox.open("jobs") as box:
        box.exec("touch go; while grep -qs 'unti[l]' /proc/*/cmdline; do sleep 0.1; done; sleep 1")
        ended = box.processes(ended=True)
        assert len(ended) == 16 and not any(it.running for it in ended)
        assert all(it.command.endswith(f" {it.wait().stdout.strip()}") for it in ended)
        assert box.processes() == []


def test_a_named_sandbox_runs_on_its_own_clients_python(home, tmp_path):
    def project(name):
        venv.create(tmp_path / name, symlinks=True)
        (site,) = (tmp_path / name).glob("lib/*/site-packages")
        (site / f"only_in_{name}.py").touch()
        # The client needs fumehood. These folders are not shown to a sandbox.
        (site / "client.pth").write_text(
            "\n".join([str(Path(fumehood.__file__).parents[1]), *sys.path])
        )
        return str(tmp_path / name / "bin/python")

    def seen(python, name, then="close"):
        look = "import glob, sys; print(*glob.glob(sys.prefix + '/../*/lib/*/*/only_in_*.py'))"
        code = f"""
            import fumehood
            box = fumehood.Sandbox.open({name!r})
            print(box.exec(fumehood.Script({look!r})).stdout)
            box.{then}()
        """
        return [Path(it).stem for it in python_output(code, python=python).split()]

    first, second = project("first"), project("second")
    assert seen(first, "one") == ["only_in_first"]
    daemon = daemon_of(home)
    assert seen(second, "two", then="stop") == ["only_in_second"]
    assert daemon_of(home) == daemon
    stop_daemon(home)
    assert seen(first, "two", then="stop") == ["only_in_second"]
    shutil.rmtree(tmp_path / "second")
    assert seen(first, "two") == ["only_in_first"]
