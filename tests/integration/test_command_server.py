"""Commands that are handed to the daemon's helper behave as those that run by themselves."""

import contextlib
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import pytest
from attached import daemon_of, stop_daemon
from support import descendants, eventually, is_running

from fumehood import Sandbox

# With this, standard error shows whether the command's own process loaded click.
COMMAND = [sys.executable, "-X", "importtime", "-m", "fumehood"]
EXEC = [*COMMAND, "exec", "--name", "kept"]
WAIT = ["sh", "-c", "echo ready; exec sleep 600"]
pytestmark = pytest.mark.backends("native")


@pytest.fixture(scope="module", autouse=True)
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deep" * 7) / ("deep" * 20)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUMEHOOD_HOME", str(folder))
        yield folder
    stop_daemon(folder)


@pytest.fixture(autouse=True)
def box(home, monkeypatch):
    monkeypatch.setenv("FUMEHOOD_HOME", str(home))
    with Sandbox.open("kept", backend="native") as box:
        yield box


def run(*words, stdin=b"", **keywords):
    """The outcome, and whether the command was handed over."""
    done = subprocess.run(words, input=stdin, capture_output=True, **keywords)
    lines = done.stderr.decode().splitlines()
    said = [it for it in lines if not it.startswith("import time:")]
    was_handed = not any(it.endswith(" click") for it in lines)
    return done.returncode, done.stdout.decode(), said, was_handed


def helpers(home):
    """The command server, and then its forks."""
    found = []
    for pid in descendants(daemon_of(home)):
        with contextlib.suppress(OSError):
            found += [pid] * (b"command_server" in Path(f"/proc/{pid}/cmdline").read_bytes())
    return found


@contextlib.contextmanager
def waiting(home, *before):
    """A command whose code has started, and the fork that runs it."""
    eventually(lambda: len(helpers(home)) < 2)
    streams = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE}
    with subprocess.Popen([*before, *EXEC, *WAIT], **streams, process_group=0) as client:
        try:
            assert client.stdout.readline() == b"ready\n"
            yield client, helpers(home)[1]
        finally:
            client.kill()


def is_stopped(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "T"


def test_a_fork_has_its_own_clients_surroundings_and_no_others(home, tmp_path):
    (tmp_path / "é.txt").write_text("file ")
    script = ["--file", "é.txt", "sh", "-c", "cat é.txt -; echo late >&2; exit 3"]
    given = os.environ | {"MY_COLOUR": "ultramarine"}
    outcome = run(*EXEC, *script, stdin=b"input", cwd=tmp_path, env=given)
    assert outcome == (3, "file input", ["late"], True)

    for pid in (daemon_of(home), helpers(home)[0]):
        assert b"ultramarine" not in Path(f"/proc/{pid}/environ").read_bytes()
    asking = [*EXEC, "--env", "MY_COLOUR", "printenv", "MY_COLOUR"]
    assert "is not set" in run(*asking)[2][0]
    assert not any("is not set" in it for it in run(*asking, env=given)[2])
    timed_out = run(*EXEC, *WAIT, env=os.environ | {"FUMEHOOD_TIMEOUT": "0.1"})
    assert (timed_out[0], timed_out[3]) == (124, True)


@pytest.mark.parametrize(
    "way",
    [
        'exec setpriv --no-new-privs "$@" true',
        'ulimit -f 9999; exec "$@" true',
        'umask 061; exec "$@" true',
        'exec env =nameless "$@" true',
        'exec "$@" --file <(echo 1):one test -s one',
    ],
)
def test_a_command_in_other_circumstances_runs_by_itself(way):
    assert run("bash", "-c", way, "-", *EXEC) == (0, "", [], False)
    assert run("bash", "-c", 'exec "$@" true', "-", *EXEC) == (0, "", [], True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_the_code(home, box, number):
    before = len(box.processes())
    with waiting(home, "env", "--default-signal") as (client, _):
        assert len(box.processes()) == before + 1
        client.send_signal(number)
        assert client.wait() == 128 + number
    eventually(lambda: len(box.processes()) == before)


def test_the_fork_stops_goes_on_and_dies_with_its_client(home):
    with waiting(home, "env", "--default-signal", "--ignore-signal=HUP") as (client, fork):
        client.send_signal(signal.SIGHUP)
        for number, stopped in [(signal.SIGTSTP, True), (signal.SIGCONT, False)] * 2:
            client.send_signal(number)
            eventually(lambda it=stopped: is_stopped(fork) == is_stopped(client.pid) == it)
        client.send_signal(signal.SIGTSTP)
        eventually(lambda: is_stopped(fork))
    eventually(lambda: not is_running(fork))


def test_a_killed_fork_is_a_failure_and_its_command_is_not_run_again(home):
    with waiting(home) as (client, fork):
        os.kill(fork, signal.SIGKILL)
        output, errors = client.communicate()
    assert (client.returncode, output) == (125, b"") and errors.endswith(b"was killed\n")


def test_what_is_typed_reaches_the_code():
    terminal, inner = pty.openpty()
    words = ["setsid", "--ctty", "--wait", *EXEC, "head", "-n1"]
    with subprocess.Popen(words, stdin=inner, stdout=PIPE, stderr=PIPE) as client:
        os.write(terminal, b"typed\n")
        output, errors = client.communicate()
    os.close(terminal), os.close(inner)
    assert output == b"typed\n" and b" click\n" not in errors


@pytest.mark.parametrize(("group", "answer"), [(None, b"y\n"), (0, b"")])
def test_a_fork_takes_no_answer_while_its_client_is_in_the_background(group, answer):
    code = f"""if True:
        import os, subprocess
        from fumehood.cli import terminal
        with subprocess.Popen("cat", stdin=subprocess.PIPE, process_group={group}) as client:
            terminal.client = client.pid
            os.write(1, terminal.read_answer())"""
    terminal, inner = pty.openpty()
    os.write(terminal, b"y\n")
    words = ["setsid", "--ctty", "--wait", sys.executable, "-c", code]
    done = subprocess.run(words, stdin=inner, stdout=PIPE, check=True)
    os.close(terminal), os.close(inner)
    assert done.stdout == answer


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_the_helper_ends_with_the_daemon(home, how):
    assert run(*COMMAND, "ls", "-q") == (0, "kept\n", [], True)
    helper = helpers(home)[0]
    stop_daemon(home, how)
    eventually(lambda: not is_running(helper))
    assert run(*COMMAND, "ls", "-aq") == (0, "kept\n", [], False)


def test_commands_go_on_without_the_helper(home):
    assert run(*EXEC, "true") == (0, "", [], True)
    os.kill(helpers(home)[0], signal.SIGKILL)
    assert run(*EXEC, "echo", "1")[:3] == (0, "1\n", [])
    assert (home / "state/holder/log").read_text() == ""
    stop_daemon(home)  # It starts no other helper.
