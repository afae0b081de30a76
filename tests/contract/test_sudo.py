"""`sudo=True`: the flags, streams, signals and terminals that scripts and people use."""

import itertools
import signal

import pytest
from support import ON_GVISOR

import fumehood
from fumehood import Sandbox

pytestmark = pytest.mark.backends("native", "docker", "gvisor", "runsc", "microvm")
_names = (f"sudo-{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def box(options):
    with Sandbox(**options, sudo=True, timeout=120) as sandbox:
        yield sandbox


@pytest.fixture
def with_users(box):
    if "not real" in box.protections["privileges"].by:
        pytest.skip("this account has no subordinate ids")


def said(box, command):
    result = box.exec(command)
    assert (result.exit_code, result.stderr) == (0, "")
    return result.stdout


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("test $(id -u) != 0 && sudo id -u && /usr/bin/sudo -n -- id -g", "0\n0\n"),
        ("echo piped | sudo tee /etc/piped >/dev/null; cat /etc/piped", "piped\n"),
        ("sudo sh -c 'echo out; echo err >&2' 2>&1 | cat", "out\nerr\n"),
        ("sudo yes | head -n1; sudo true <&-; echo $?", "y\n0\n"),
        ("sudo sh -c 'exit 7'; echo $?", "7\n"),
        ("sudo no-such-command 2>&1; echo $?", "sudo: no-such-command: command not found\n127\n"),
        ("A=1 B=2 sudo C=3 sh -c 'echo $A$B$C $HOME $USER'", "3 /root root\n"),
        ("A=1 B=2 sudo --preserve-env=B sh -c 'echo $A$B'", "2\n"),
        ("A=1 HOME=/x sudo -E sh -c 'echo $A $HOME'", "1 /x\n"),
        ("A=1 HOME=/x sudo -EH sh -c 'echo $A $HOME'", "1 /root\n"),
        ("cd /tmp; sudo pwd; sudo -i pwd; sudo -s echo 'a  b' '$USER'", "/tmp\n/root\na  b root\n"),
        ("sudo echo -u --preserve-env=x; sudo -v; sudo sudo id -u", "-u --preserve-env=x\n0\n"),
        ("sudo -u no-such-user true 2>&1; echo $?", "sudo: unknown user no-such-user\n1\n"),
        ("sudo printf '%s' $(printf '\\377') | od -An -tx1", " ff\n"),
    ],
)
def test_it_behaves_as_sudo_does(box, command, expected):
    assert said(box, command) == expected


def test_other_users_are_real(box, with_users, backend):
    assert (
        said(box, "sudo -u nobody id -un; sudo su -s /bin/sh nobody -c 'id -u'")
        == "nobody\n65534\n"
    )
    if backend not in ON_GVISOR:  # It does not tell who is at the other end of a socket.
        assert "may not run sudo" in box.exec("sudo -u nobody sudo true").stderr
    assert "Permission denied" in box.exec("touch /etc/mine").stderr
    assert (
        said(box, "sudo install -o 42 -m 4750 /bin/true /etc/it; stat -c '%u %a' /etc/it")
        == "42 4750\n"
    )


def test_signals_pass_both_ways(box):
    trap = "trap 'echo caught; exit 3' TERM; touch /tmp/armed; while :; do sleep 0.05; done"
    wait = "until [ -e /tmp/armed ]; do sleep 0.05; done; kill $!; wait $!; echo $?"
    assert said(box, f'sudo sh -c "{trap}" & {wait}') == "caught\n3\n"
    killed = box.exec(["sudo", "sh", "-c", "kill -USR1 $$"])
    assert (killed.status, killed.exit_code) == ("signalled", 128 + signal.SIGUSR1)


def test_a_timeout_ends_what_root_started(box):
    beat = "setsid sh -c 'while echo >>/tmp/beats; do sleep 0.02; done' & sleep 99"
    running = box.spawn(["sudo", "sh", "-c", beat], timeout=5)
    assert running.wait().status == "timeout"
    before, after = said(box, "wc -c </tmp/beats; sleep 0.3; wc -c </tmp/beats").split()
    assert before == after != "0"


def test_a_root_shell_has_a_terminal_with_job_control(box, backend):
    shell = box.spawn("sudo bash --norc; echo back $?", tty=True, timeout=60)
    seen, pieces = [""], shell.stream()

    def read_until(text):
        while text not in seen[0]:
            seen[0] += next(pieces).text
        seen[0] = seen[0].partition(text)[2]

    read_until("# ")
    terminal = "" if backend in ON_GVISOR else ">/dev/tty"  # It has no such device.
    shell.write(f"sh -c 'echo asleep$(id -u) {terminal}; exec sleep 99'\n")
    read_until("asleep0")
    shell.write("\x03")
    read_until("# ")
    shell.write("exit 5\n")
    read_until("back 5")


def test_file_calls_reach_what_root_made(box):
    said(box, "sudo sh -c 'umask 77; mkdir private; echo mine >private/file'")
    assert box.files.read("private/file") == b"mine\n"


def test_without_it_the_result_names_the_option(options):
    with Sandbox(**options) as plain:
        if plain.exec("command -v sudo").ok:
            pytest.skip("this system has a sudo of its own")
        assert "--sudo" in plain.exec("sudo true").stderr
    with pytest.raises(fumehood.ConfigError, match="readonly_root"):
        Sandbox(**options, sudo=True, readonly_root=True)


def test_the_root_outlasts_a_stop_a_snapshot_and_a_fork(options):
    look = "cat /etc/made /usr/local/bin/made; ls /etc/services; stat -c %a /etc/made"
    change = "echo 1 >/etc/made; chmod 604 /etc/made; echo 2 >/usr/local/bin/made; rm /etc/services"
    with Sandbox.open(name := next(_names), **options, sudo=True) as first:
        try:
            assert first.exec("ls /etc/services").ok
            assert first.exec(["sudo", "sh", "-c", change]).ok
            first.stop()
            with Sandbox.open(name) as again:
                assert again.exec(look).stdout == "1\n2\n604\n"
                snapshot = again.snapshot()
                again.exec("sudo rm /etc/made")
        finally:
            first.destroy()
    with Sandbox(**options, sudo=True, snapshot=snapshot) as child:
        snapshot.delete()
        assert child.exec(look).stdout == "1\n2\n604\n"
        assert child.exec("echo 3 | sudo tee -a /etc/made").ok
        with child.fork() as grandchild:
            assert grandchild.exec(look).stdout == "1\n3\n2\n604\n"
