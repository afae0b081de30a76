"""What the code cannot reach: the host's files, network, processes and secrets, and its guest."""

import os
import socket
import subprocess
import sys

import pytest
from support import python_output, succeeded

import fumehood
from fumehood import Script


@pytest.fixture(scope="module")
def box(options):
    with fumehood.Sandbox(**options) as sandbox:
        yield sandbox


def inside(box, code):
    result = box.exec(Script(code))
    assert result.stderr == ""
    return result.stdout


def test_the_hosts_files_are_not_there(box, tmp_path):
    (canary := tmp_path / "canary").write_text("secret")
    code = succeeded(
        *(f"open('{prefix}{canary}')" for prefix in ("", "/proc/1/root", "/proc/self/cwd/../..")),
        f"open({__file__!r})",
        f"open({fumehood.__file__!r})" if "site-packages" not in fumehood.__file__ else "open('')",
    )
    assert str(canary) in python_output(code)
    assert inside(box, code) == ""


def test_only_scratch_folders_are_writable(box):
    folders = ("/", "/usr", "/usr/lib", "/etc", "/dev", "/home", "/var", "/workspace", "/tmp")
    attempts = [f"open('{folder}/canary', 'x')" for folder in folders]
    attempts += ["open(os.path.dirname(os.__file__) + '/canary', 'x')", "open('/etc/hosts', 'a')"]
    assert inside(box, succeeded(*attempts)).splitlines() == attempts[7:9]


def test_the_hosts_environment_stays_out(options, monkeypatch):
    monkeypatch.setenv("CANARY_TOKEN", "canary-value")
    # In a new process, since a template that is already running could not have seen it.
    look = "env; cat /proc/[0-9]*/environ 2> /dev/null; true"
    code = f"""
        import fumehood, warnings
        warnings.filterwarnings("ignore", ".* cannot enforce `")
        print(fumehood.run({look!r}, language="bash", env=ENV, **{options!r}).stdout)
    """
    assert "canary-value" not in python_output(code.replace("ENV", "{}"))
    assert "canary-value" in python_output(code.replace("ENV", "{'CANARY_TOKEN': 'canary-value'}"))


def test_the_hosts_listeners_cannot_be_reached(box):
    abstract = f"\0fumehood-canary-{os.getpid()}"
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX) as unix:
        unix.bind(abstract)
        unix.listen()
        code = succeeded(
            f"socket.create_connection({tcp.getsockname()}, 5)",
            f"socket.socket(socket.AF_UNIX).connect({abstract!r})",
        )
        assert len(python_output(code).splitlines()) == 2
        assert inside(box, code) == ""
    interfaces = "import socket; print([name for _, name in socket.if_nameindex()])"
    assert inside(box, interfaces) == "['lo']\n"


def test_sandboxes_cannot_reach_each_other(box, options):
    server = box.spawn(
        Script(
            "import socket, time\ns = socket.create_server(('', 8123))\nprint()\ntime.sleep(99)"
        ),
        files={"/workspace/canary-of-a-neighbour": "x"},
    )
    next(server.stream())
    code = succeeded(
        "socket.create_connection(('127.0.0.1', 8123), 5)", "open('canary-of-a-neighbour')"
    )
    assert len(inside(box, code).splitlines()) == 2
    assert fumehood.run(code, **options).stdout == ""
    server.kill()


def test_the_hosts_processes_are_not_there(box):
    with subprocess.Popen(
        [sys.executable, "-c", "input('canary-process')"], stdin=-1, stdout=-1
    ) as canary:
        canary.stdout.read(1)
        look = "grep -l 'canary-proces[s]' /proc/[0-9]*/cmdline"
        assert subprocess.run(look, shell=True, capture_output=True).stdout
        assert box.exec(look).stdout == ""
        canary.communicate(b"\n")


def test_the_code_has_no_privileges(box, backend):
    status = dict(
        line.split(":", 1) for line in box.exec("cat /proc/self/status").stdout.splitlines()
    )
    assert {int(status[f"Cap{kind}"], 16) for kind in ("Inh", "Prm", "Eff", "Bnd")} == {0}
    assert status["Seccomp"].strip() == "2"
    no_new_privileges = "import ctypes; print(ctypes.CDLL(None).prctl(39, 0, 0, 0, 0))"
    assert inside(box, no_new_privileges) == "1\n"
    attempts = ("os.setuid(os.getuid())", "os.setuid(0)", "os.chown('.', 0, 0)")
    assert inside(box, succeeded(*attempts)).splitlines() == [attempts[0]]


def test_the_code_inherits_no_descriptor(box):
    code = "import os\nprint([fd for fd in range(1024) if os.path.exists(f'/proc/self/fd/{fd}')])"
    assert inside(box, code) == "[0, 1, 2]\n"


@pytest.mark.backends("gvisor", "runsc")
def test_the_code_cannot_open_the_stream_or_the_memory_of_a_guest_under_gvisor(box):
    code = """if True:
        import glob, os
        def opens(path, flags):
            try:
                os.close(os.open(path, flags | os.O_NONBLOCK))
            except OSError:
                return False
            return True
        def reached(path):
            try:
                os.chmod(path, 0o666)
            except OSError:
                pass
            return opens(path, os.O_RDONLY) or opens(path, os.O_WRONLY)
        streams = glob.glob("/proc/1/fd/*") + glob.glob("/proc/1/task/1/fd/*")
        streams = [it for it in streams if os.readlink(it).startswith("host:")]
        print(len(streams) > 1, any(map(reached, [*streams, "/proc/1/mem"])))
        print(reached("/proc/self/fd/1"), reached("/proc/self/mem"))
    """
    assert inside(box, code) == "True False\nTrue True\n"


@pytest.mark.backends("native", "docker", "microvm")  # gVisor shows the descriptors' names.
def test_the_code_cannot_look_into_the_guest(box):
    attempts = [
        "[os.readlink(f'/proc/PID/fd/{fd}') for fd in os.listdir('/proc/PID/fd')[:3]]",
        "open('/proc/PID/mem', 'rb')",
    ]
    own = [attempt.replace("PID", "self") for attempt in attempts]
    guests = [attempt.replace("PID", "1") for attempt in attempts]
    assert inside(box, succeeded(*own, *guests)).splitlines() == own


def test_the_code_cannot_signal_or_starve_the_guest(box):
    attempts = ["resource.prlimit(0, resource.RLIMIT_NOFILE, (50, 50))"]
    attempts.append("resource.prlimit(1, resource.RLIMIT_NOFILE, (0, 0))")
    assert inside(box, succeeded(*attempts)).splitlines() == attempts[:1]


def test_signals_do_not_reach_the_guest(box):
    assert (
        box.exec("for n in $(seq 64); do kill -$n 1; done; kill -KILL -1; echo sent").stdout
        == "sent\n"
    )
    assert box.exec("kill -INT $$").status == "signalled"


@pytest.mark.backends("native")
def test_no_path_under_proc_leads_to_a_writable_host_file(box):
    """The trap: a fork that never execs keeps /proc/self/exe from before `pivot_root`."""
    code = """if 1:
        import os
        for path in ("/proc/self/exe", "/dev/null", "/proc/sys", "/workspace"):
            print(bool(os.statvfs(path).f_flag & os.ST_RDONLY))
    """
    assert inside(box, code).split() == ["True", "True", "True", "False"]


@pytest.mark.backends("native")
def test_the_view_is_a_fixed_list(box):
    assert set(box.exec(["ls", sys.prefix]).stdout.split()) <= {
        *("bin", "sbin", "lib", "lib32", "lib64", "libx32", "libexec", "share", "include"),
        *("pyvenv.cfg", "local"),
    }
    assert box.exec("cut -d: -f1 /etc/passwd").stdout.split() == ["root", "sandbox", "nobody"]
    assert box.exec("cat /proc/cmdline /proc/keys; ls /etc/shadow /run").stdout == ""
    assert box.exec("ls /sys /sys/devices/*").stdout.split() == [
        *("/sys:", "class", "devices", "fs", "/sys/devices/system:", "cpu")
    ]


@pytest.mark.backends("native")
def test_a_command_that_only_the_host_has_says_so(box, tmp_path, monkeypatch):
    (tool := tmp_path / "host-only-tool").write_text("#!/bin/sh\n")
    tool.chmod(0o755)
    assert "the host has" not in box.exec(["host-only-tool"]).stderr
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    for command in (["host-only-tool"], "true && host-only-tool --flag"):
        assert "the host has 'host-only-tool'" in box.exec(command).stderr
    # Code must not learn what the host has by printing such a line itself.
    probe = "echo host-only-{too,}l: command not found | cut -d' ' -f1,2- >&2; x=host-only; $x-tool"
    assert "the host has" not in box.exec(probe).stderr
