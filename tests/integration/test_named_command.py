"""The commands on named sandboxes, run as a user runs them."""

import contextlib
import json
import os
import pty
import signal
import socket
import subprocess
import sys
import urllib.request
from subprocess import PIPE

import pytest
from attached import daemon_of, stop_daemon
from server_process import serving
from support import eventually

from fumehood import Sandbox, list_sandboxes
from fumehood.cli import logs
from fumehood.store import LogEntry

COMMAND = [sys.executable, "-m", "fumehood"]
HOSTILE = "\x1b]52;c;aGk=\x07\u202e"
native = pytest.mark.backends("native")
slow = pytest.mark.slow
pytestmark = pytest.mark.timeout(600)  # Some start dozens of commands.


def attempt(*words, stdin=b"", **keywords):
    words = [*COMMAND, *map(str, words)]
    return subprocess.run(words, input=stdin, capture_output=True, **keywords)


def output(*words, **keywords):
    ran = attempt(*words, **keywords)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout.decode()


def parsed(*words):
    return json.loads(output(*words, "--json"))


def refused(*words, code=125):
    ran = attempt(*words)
    line = ran.stderr.decode().removesuffix("\n")
    assert ran.returncode == code and line.startswith("fumehood: ") and line.isprintable(), ran
    return line


def states():
    return {it.name: it.state for it in list_sandboxes()}


def get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as page:
        return page.read()


@contextlib.contextmanager
def started(*words):
    with subprocess.Popen([*COMMAND, *words], stdin=PIPE, stdout=PIPE, stderr=PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FUMEHOOD_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PYTHONWARNINGS", "ignore::UserWarning")
    yield tmp_path / "home"
    try:
        if names := list(states()):
            output("rm", "-f", *names)
    finally:
        stop_daemon(tmp_path / "home")


def a_whole_life(*making):
    """The same on any back end, and against a server."""
    assert output("create", "a", *making, "--label=team=x", "--setup=echo hi | tee f") == "a\n"
    assert output("run", "--name=a", "-c", "print(open('f').read(), end='')") == "hi\n"
    assert "setup    | hi\n" in output("logs", "a")
    assert parsed("inspect", "a")[0]["options"]["labels"] == {"team": "x"}
    assert parsed("stats")[0]["memory"] > 0
    taken = parsed("snapshot", "a", "first")
    assert output("snapshot", "ls", "-q") == f"{taken['id']}\n"
    assert output("fork", "a", "b") == "b\n"
    output("exec", "--name", "a", "rm", "f")
    assert parsed("pause", "b") == [{"name": "b", "state": "paused"}]
    assert "--force" in refused("rm", "b", code=1)
    assert parsed("resume", "b") == [{"name": "b", "state": "running"}]
    assert output("stop", "a", "b") == "a\nb\n"
    assert output("ls", "-q") == ""
    assert output("ls", "-aq", "--label", "team=x") == "a\nb\n"
    output("snapshot", "restore", "a", "first")
    assert parsed("start", "a") == [{"name": "a", "state": "running"}]
    output("cp", "a:f", "got")
    with open("got") as got:
        assert got.read() == "hi\n"
    output("snapshot", "export", "first", "archive")
    output("snapshot", "rm", "first")
    assert parsed("snapshot", "import", "archive")["name"] == "first"
    assert output("rm", "-f", "a", "b") == "a\nb\n"
    output("snapshot", "rm", "first")
    assert parsed("ls", "-a") == []


@native
def test_a_whole_life():
    a_whole_life("--backend=native")


@slow
@pytest.mark.backends("docker")
def test_a_whole_life_on_docker(options):
    a_whole_life(*(f"--{name}={value}" for name, value in options.items()))


@slow
@native
def test_the_same_commands_work_on_a_server(tmp_path, monkeypatch, home):
    (tmp_path / "server").mkdir()
    with serving(tmp_path / "server") as server, monkeypatch.context() as patch:
        patch.setenv("FUMEHOOD_BACKEND", "remote")
        patch.setenv("FUMEHOOD_URL", server.url)
        patch.setenv("FUMEHOOD_API_KEY", server.key)
        a_whole_life()
        assert "--publish" in refused("create", "-p8000")
        assert "--learn" in refused("run", "--learn", "-c1")
        ran = attempt("run", "-c", "import socket; socket.gethostbyname('a.example.com')")
        assert b"add --allow a.example.com" in ran.stderr
        a_review_in_steps(tmp_path / "project")
    assert daemon_of(home) is None and states() == {}


def a_review_in_steps(folder):
    folder.mkdir()
    output("exec", "--workspace", folder, "--apply", "touch", "fresh")
    output("create", "w", "--workspace", folder)
    assert attempt("exec", "--name=w", "sh", "-c", "echo 1 > f").stderr == b""
    assert os.listdir(folder) == ["fresh"]
    with Sandbox.open("w") as box:
        other = box.spawn(["sleep", "999"], timeout=None)
        for step, text, applied in [
            ("true", "1", ["f"]),
            ("echo 2 > f", "2", ["f"]),
            (":", "2", []),
        ]:
            report = json.loads(output("exec", "--name=w", "--apply", "--json", "sh", "-c", step))
            assert (report["applied"], (folder / "f").read_text()) == (applied, f"{text}\n")
            assert bool(report["undo_id"]) == bool(applied)
        assert other.running


@slow
@native
def test_a_named_workspace_is_reviewed_when_asked_and_applied_once(tmp_path):
    a_review_in_steps(tmp_path / "project")


@native
def test_listing_is_harmless_filters_and_starts_no_daemon(home):
    Sandbox.open("one", labels={"note": HOSTILE, "team": "x"}, setup=[f"echo '{HOSTILE}'"]).stop()
    Sandbox.open("two", labels={"team": "y"}).stop()
    stop_daemon(home)
    for words in (["ls", "-a"], ["inspect", "one"], ["logs", "-t", "one"], ["ls", "-a", "--json"]):
        shown = output(*words)
        assert "52;c" in shown and shown.replace("\n", "").isprintable()
    assert output("ls", "-q", "-f", "status=exited", "-f", "label=note") == "one\n"
    assert output("ls", "-aq", "-f", "name=tw", "-f", "name=zz", "-l", "team") == "two\n"
    assert output("ls", "-aq", "-l", "team=x", "-l", "team=y") == ""
    assert output("logs", "--tail=1", "two") == "fumehood | stopped: it was stopped\n"
    completing = {"_FUMEHOOD_COMPLETE": "bash_complete", "COMP_WORDS": "fumehood rm one "}
    assert output(env={**os.environ, **completing, "COMP_CWORD": "3"}) == "plain,two\n"
    assert daemon_of(home) is None


@slow
@native
def test_one_failure_spares_the_rest_and_what_is_gone_is_no_error():
    Sandbox.open("idle").stop()
    Sandbox.open("busy", memory="300m").close()
    assert "cannot have the name" in refused("rm", "idle", "../x")
    assert "--backend remote" in refused("rm", "idle", "--url", "http://127.0.0.1:1")
    assert "busy" in refused("create", "busy")
    assert "memory" in refused("exec", "--name=busy", "--memory=1g", "true")
    assert "no workspace" in refused("exec", "--name=busy", "--apply", "touch", "f")
    ran = attempt("rm", "busy", "idle")
    assert (ran.returncode, ran.stdout, states()) == (1, b"idle\n", {"busy": "running"})
    for step in ("pause", "stop", "rm"):
        assert "nothing to do" in refused(step, "idle", code=0)
    for step in ("start", "inspect", "logs", "stats", "snapshot", "fork"):
        assert "no sandbox named 'idle'" in refused(step, "idle", code=1)


@pytest.mark.parametrize(
    ("words", "says"),
    [
        ("update a", "Give an option to change"),
        ("exec --name= true", "cannot have the name"),
        ("create a -p 99999", "--publish"),
        ("ls -f colour=red", "cannot filter"),
        ("logs a --tail=-1", "--tail"),
        ("cp a:f b:f", "NAME:PATH"),
        ("snapshot export s .", "not a plain file"),
    ],
)
def test_misuse_is_one_line_and_makes_nothing(words, says):
    assert says in refused(*words.split())
    assert states() == {}


@slow
@native
def test_cp_follows_dockers_rules_and_a_folder_cannot_pose_as_a_file(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a:b").write_text("1")
    (tmp_path / "out").mkdir()
    with Sandbox.open("a") as box:
        for source, destination in [("data", "a:"), ("data/.", "a:flat"), ("./data/a:b", "a:g")]:
            output("cp", source, destination)
        assert sorted(box.files.glob("**/*")) == ["data", "data/a:b", "flat", "flat/a:b", "g"]
        box.exec("mkdir report.txt; touch report.txt/.bashrc; ln -s /etc report.txt/$'\\e'x")
        box.stop()
    ran = attempt("cp", "a:report.txt", "out")
    assert b"started a" in ran.stderr and b"left out" in ran.stderr and b"\x1b" not in ran.stderr
    assert parsed("cp", "a:data/.", "out") == {"files": 1, "size": 1, "skipped": []}
    found = {str(it.relative_to(tmp_path / "out")) for it in (tmp_path / "out").rglob("*")}
    assert found == {"report.txt", "report.txt/.bashrc", "a:b"}
    assert "missing" in refused("cp", "a:missing", "out", code=1)


@slow
@native
def test_follow_shows_each_line_once_and_ends_at_a_stop():
    service = "echo before; until [ -e go ]; do sleep 0.1; done; echo after; sleep 999"
    with Sandbox.open("a", services=[service]) as box:
        eventually(lambda: any("before" in entry.text for entry in box.logs()))
        with started("logs", "-f", "--json", "a") as process:
            texts = (json.loads(line)["text"] for line in process.stdout)
            assert "before" in texts
            box.files.write("go", "")
            assert "after" in texts
            box.stop()
            assert list(texts) == ["stopped: it was stopped"]
            assert process.wait() == 0


def test_log_lines_are_joined_and_cannot_forge_their_source():
    entries = [
        LogEntry(1, "web", "a\nb"),
        LogEntry(2, "db", "x\n"),
        LogEntry(3, "web", "c\rfumehood | d\n\n"),
    ]
    shown = [logs._for_a_person(line, False) for line in logs._lines(entries)]
    assert shown == ["web      | a", "web      | bc\\rfumehood | d", "db       | x", "web      | "]
    assert logs._after(LogEntry(2.5, "web", "dropped"), entries) == entries[2:]


@native
def test_ctrl_c_ends_only_its_own_command():
    with Sandbox.open("a") as box:
        other = box.spawn(["sleep", "999"])
        with started("exec", "--name=a", "sh", "-c", "echo up; sleep 999") as process:
            assert process.stdout.readline() == b"up\n"
            assert len(box.processes()) == 2
            process.send_signal(signal.SIGINT)
            assert process.wait() == 130
        assert [it.pid for it in box.processes()] == [other.pid]


@slow
@native
def test_the_ports_of_create_last_and_those_of_exec_do_not(tmp_path):
    (tmp_path / "page").write_text("hello")
    service = "python3 -m http.server 8000"
    url = parsed("create", "a", "-f", "page", "--service", service, "-p8000")["ports"][0]["url"]
    with Sandbox.open("a") as box:
        box.expose(8000, wait=True)
    with started("exec", "--name=a", "-p8000", "-p127.0.0.2:0:8000", "cat") as process:
        shared, own = (process.stderr.readline().split()[-1].decode() for _ in range(2))
        assert (shared, get(f"{own}/page")) == (url, b"hello")
        process.stdin.close()
        assert process.wait() == 0
    assert get(f"{url}/page") == b"hello"
    with pytest.raises(OSError, match="refused"):
        get(own)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refused("create", "b", f"-p{taken.getsockname()[1]}:8000")
    assert list(states()) == ["a"]


@slow
@native
def test_cells_files_refusals_and_the_terminal_work_by_name(tmp_path):
    (tmp_path / "f").write_text("6")
    output("run", "--name=a", "--save-images=shown", "-f", "f", "-c", "x = int(open('f').read())")
    assert output("run", "--name=a", "--save-images=shown", "-c", "print(x * 7)") == "42\n"
    ran = attempt("run", "--name=a", "-c", "import socket; socket.gethostbyname('a.example.com')")
    assert b"run: fumehood update a --add --allow a.example.com" in ran.stderr
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0), open(theirs, "wb") as terminal:
        words = [*COMMAND, "shell", "--name=a", "sh", "-c", "test -t 0 && exit $(cat f)"]
        assert subprocess.run(words, stdin=terminal, stdout=terminal).returncode == 6
    assert states() == {"a": "running"}


@slow
@native
@pytest.mark.parametrize(
    ("flags", "says"), [([], b"--lifetime"), (["--name=a"], b"files are kept")]
)
def test_the_end_of_a_lifetime_has_its_line(flags, says):
    ran = attempt("exec", *flags, "--lifetime=5s", "--timeout=none", "sleep", "999")
    assert ran.returncode == 124 and b"lifetime of 5s was over" in ran.stderr and says in ran.stderr


@slow
@native
def test_a_snapshot_goes_through_pipes_and_a_damaged_one_adds_nothing():
    with Sandbox.open("a") as box:
        box.files.write("f", "kept")
        box.snapshot("first")
    archive = attempt("snapshot", "export", "first").stdout
    assert attempt("snapshot", "import", "-", "bad", stdin=archive[:600]).returncode == 1
    output("snapshot", "import", "-", "second", stdin=archive)
    assert [line.split()[1] for line in output("snapshot", "ls").splitlines()[1:]] == [
        "first",
        "second",
    ]
    assert output("exec", "--snapshot=second", "cat", "f") == "kept"


@slow
@native
async def test_mcp_shares_keeps_and_restarts_a_named_sandbox():
    from mcp import Client, StdioServerParameters
    from mcp.client.stdio import stdio_client

    def connected():
        words = [*COMMAND[1:], "mcp", "--name", "a"]
        server = StdioServerParameters(command=COMMAND[0], args=words, env=os.environ)
        return Client(stdio_client(server, errlog=sys.__stderr__))

    async def read(client):
        return (await client.call_tool("read_file", {"path": "f"})).content[0].text

    output("create", "a", "--backend=native", "--memory=300m", "--setup=echo mine > f")
    async with connected() as client:
        assert "300 MiB" in str((await client.list_tools()).tools)
        assert "mine" in await read(client)
        output("stop", "a")
        after = await read(client)
        assert "mine" in after and "had stopped" in after
    assert states() == {"a": "running"}
    async with connected() as client:
        output("rm", "-f", "a")
        assert "has been removed" in await read(client)
    assert states() == {}


def test_help_is_in_sections_and_bash_takes_the_completion_script():
    shown = output("create", "--help")
    assert shown.index("--publish") < shown.index("Limits:") < shown.index("--memory")
    assert shown.index("Network:") < shown.index("--allow RULE") < shown.index("Kubernetes:")
    script = output("completion", "bash") + "\ncomplete -p fumehood"
    assert b"_fumehood_completion" in subprocess.check_output(["bash", "-c", script])
