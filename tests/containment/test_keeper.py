"""With `agent_user`, the code and the guest are two users, and the code can never act as root."""

import json
import os
import sys
import tempfile
import uuid
import venv

import pytest
from docker_engine import docker
from support import python_output, python_process

import fumehood
from fumehood.backends.docker.images import our_image

GUEST = """
import os
guest = os.getpid()
while int(open(f"/proc/{guest}/stat").read().rpartition(")")[2].split()[1]) and (
    "Uid:\\t0" not in open(f"/proc/{guest}/status").read()
):
    guest = int(open(f"/proc/{guest}/stat").read().rpartition(")")[2].split()[1])
"""
IDENTITY = """
import json, os, pwd, grp
status = dict(line.split(":", 1) for line in open("/proc/self/status"))
print(json.dumps([
    os.getresuid(), os.getresgid(), sorted(set(os.getgroups()) - {os.getgid()}),
    [int(status[name], 16) for name in ("CapInh", "CapPrm", "CapEff")],
    pwd.getpwuid(os.getuid()).pw_name, grp.getgrgid(os.getgid()).gr_name,
    os.environ["HOME"], os.environ["USER"],
]))
"""
REACH = """
import signal, subprocess
def outcome(action):
    try:
        action()
    except (PermissionError, ValueError):
        return "refused"
    except OSError as error:
        return "refused" if error.errno == 6 else "failed"  # A socket cannot be opened.
    return "done"
def reach(pid):
    return [
        outcome(lambda: os.kill(pid, signal.SIGCONT if pid != guest else signal.SIGSTOP)),
        outcome(lambda: open(f"/proc/{pid}/mem", "rb").close()),
        outcome(lambda: open(f"/proc/{pid}/environ", "rb").read().index(b"PATH=")),
        outcome(lambda: open(f"/proc/{pid}/fd/2", "wb").close()),
    ]
"""


@pytest.fixture(scope="module")
def box(options, backend):
    if backend == "native" and os.geteuid() != 0:
        pytest.skip("only root has a second uid on native")
    with fumehood.Sandbox(**options, agent_user="user", file_roots=["/"]) as box:
        yield box


def test_all_code_is_the_agent_with_no_capability(box):
    box.files.write("who.py", IDENTITY)
    terminal = box.spawn("python3 who.py", tty=True)
    answers = [
        box.exec(["python3", "who.py"]).stdout,
        box.exec("python3 who.py").stdout,
        box.exec(fumehood.Script(IDENTITY)).stdout,
        box.run(IDENTITY).stdout,
        box.run("python3 who.py", language="bash").stdout,
        terminal.wait().stdout,
    ]
    agent = [[1000] * 3, [1000] * 3, [], [0, 0, 0], "user", "user", "/home/user", "user"]
    assert [json.loads(answer) for answer in answers] == [agent] * len(answers)
    assert box.run("import os; os.setuid(0)").error.name == "PermissionError"
    assert "the guest is apart" in box.protections["privileges"].by


def test_the_guest_has_only_three_capabilities(box):
    status = box.run(GUEST + "print(open(f'/proc/{guest}/status').read())").stdout
    fields = {
        name: text.split() for name, _, text in (it.partition(":") for it in status.splitlines())
    }
    assert fields["Uid"][:3] == ["0", "1000", "0"]
    assert int(fields["CapPrm"][0], 16) == 0b11100000
    assert box.run("import ctypes; ctypes.CDLL(None).prctl(39, 0, 0, 0, 0)").value == "1"


def test_the_agent_cannot_signal_the_guest_or_look_into_it(box):
    box.run(GUEST + REACH + "own = subprocess.Popen(['sleep', '100'], stderr=open('log', 'w'))")
    assert box.run("set(reach(own.pid))").value == "{'done'}"
    assert box.run("set(reach(guest))").value == "{'refused'}"


def test_python_has_no_copy_of_the_guests_memory(box):
    look = "import sys; print(any(name.startswith('_fumehood') for name in sys.modules))"
    assert box.exec(fumehood.Script(look)).stdout == box.run(look).stdout == "False\n"


def test_file_calls_have_the_agents_rights_and_no_more(box):
    box.files.write("made/by-call", "1")
    box.exec("echo 2 >made/by-code; echo 3 >~/closed; chmod 0 ~/closed; chmod 600 made/by-code")
    listed = box.exec("find made made/by-call ~ -prune -printf '%u %g %m\\n'").stdout
    assert listed == "user user 755\nuser user 644\nuser user 755\n"
    assert box.files.read("made/by-code") == b"2\n"
    assert [match.path for match in box.files.grep("2", "made")] == ["made/by-code"]
    guest = box.run(GUEST + "guest").value
    for path in ("/home/user/closed", f"/proc/{guest}/mem", f"/proc/{guest}/fd/3"):
        with pytest.raises((OSError, fumehood.PolicyDenied)):
            box.files.read(path)


def test_the_guest_can_end_one_job_of_the_agents_and_spare_the_rest(box):
    box.exec("setsid sleep 1001 >/dev/null 2>&1 &")
    assert box.exec("setsid sh -c 'sleep 1002 &'; sleep 1002", timeout=1).status == "timeout"
    running = box.exec("cat /proc/[0-9]*/cmdline").stdout
    assert "1001" in running and "1002" not in running


@pytest.mark.backends("docker")
@pytest.mark.filterwarnings("ignore::fumehood.ProtectionWarning")
def test_a_file_that_only_root_may_use_is_closed_to_file_calls(options):
    more = {"agent_user": "agent", "readonly_root": False, "file_roots": ["/"]}
    with fumehood.Sandbox(**options, **more) as box:
        assert box.files.read("/etc/passwd").startswith(b"agent:x:1000:1000::/home/agent:")
        box.files.write("/var/tmp/open", "1")
        for call in (lambda: box.files.read("/etc/shadow"), lambda: box.files.write("/etc/a", "1")):
            with pytest.raises(PermissionError):
                call()


@pytest.mark.backends("docker")
@pytest.mark.slow
def test_the_agent_needs_no_account_and_no_python_in_the_image(options, testbed):
    with fumehood.Sandbox(**options, image=testbed("BUSYBOX_IMAGE"), agent_user="agent") as box:
        assert box.exec("id -un; cd; pwd").stdout == "agent\n/home/agent\n"
        assert box.run("import os; os.getresuid()").value == "(1000, 1000, 1000)"


@pytest.mark.backends("docker")
@pytest.mark.parametrize(
    "more", [{"user": "root"}, {"capabilities": ["CHOWN"]}, {"preload": ["json"]}], ids=str
)
def test_an_option_that_would_undo_it_is_refused(options, more):
    with pytest.raises(fumehood.ConfigError, match=f"`agent_user` cannot go with `{min(more)}`"):
        fumehood.Sandbox(**options, agent_user="agent", **more).exec("true")


@pytest.mark.slow
@pytest.mark.backends("docker")
@pytest.mark.filterwarnings("ignore::fumehood.ProtectionWarning")
@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("ENV PYTHONPATH=/workspace/src", "/workspace/src in PYTHONPATH"),
        ("RUN chown 1000 /usr/lib/python3*", "could change the guest's Python"),
        ("RUN echo agent:x:0:0::/:/bin/sh >>/etc/passwd", "needs a second uid"),
    ],
)
def test_an_image_that_would_give_the_agent_root_is_refused(options, step, message):
    fumehood.run("", **options)  # Which builds the default image.
    name = f"fumehood-test:{uuid.uuid4().hex}"
    recipe = f"FROM {our_image()}\nUSER 0\n{step}\n"
    docker("build", "--network=none", "-t", name, "-", stdin=recipe)
    try:
        assert fumehood.run("print(1)", image=name, readonly_root=False).ok
        with pytest.raises(fumehood.FumehoodError, match=message):
            fumehood.run("print(1)", image=name, readonly_root=False, agent_user="agent")
    finally:
        docker("rmi", "-f", name)


@pytest.mark.backends("native")
@pytest.mark.skipif(os.geteuid() != 0, reason="only root has a second uid")
def test_a_python_under_tmp_is_out_of_the_agents_reach():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        venv.create(folder, symlinks=True)
        code = f"""
            import sys
            sys.path += {sys.path!r}
            import fumehood
            with fumehood.Sandbox(backend="native", agent_user="agent") as box:
                for command in ("mkdir /tmp/own", "mv {folder} /tmp/moved", "mkdir {folder}/lib/x"):
                    print(box.exec(command).ok)
        """
        assert python_output(code, python=f"{folder}/bin/python").split() == [
            "True",
            "False",
            "False",
        ]


@pytest.mark.backends("native")
@pytest.mark.skipif(os.geteuid() != 0, reason="only root has a second uid")
def test_a_python_that_imports_from_the_agents_home_is_refused_with_that_reason(tmp_path):
    venv.create(tmp_path, symlinks=True)
    (site,) = tmp_path.glob("lib/*/site-packages")
    (site / "project.pth").write_text("/home/agent\n")
    code = f"""
        import sys
        sys.path += {sys.path!r}
        import fumehood
        print(fumehood.run("", backend="native", agent_user="other").ok)
        try:
            fumehood.run("", backend="native", agent_user="agent")
        except fumehood.ConfigError as error:
            print(error)
    """
    # From 3.15, Python itself complains that this machine has no such folder.
    said, _ = python_process(code, python=f"{tmp_path}/bin/python").communicate()
    assert said.startswith("True\nagent_user could change the guest's Python in /home/agent")
