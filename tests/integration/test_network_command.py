"""--publish, the hints after a refusal, --learn and --ask. Every name is pinned, or is refused."""

import contextlib
import json
import os
import pty
import re
import select
import shlex
import socket
import subprocess
import sys

import pytest
from attached import stop_daemon
from network_servers import Web, host_network_variables, serving
from support import python_output

from fumehood import Credential, Sandbox
from fumehood.attempts import Entry
from fumehood.cli import publishing
from fumehood.cli.rules import report_refusals
from fumehood.errors import ConfigError
from fumehood.options import resolve

COMMAND = [sys.executable, "-m", "fumehood"]
pytestmark = pytest.mark.backends("native")
PINS = ["--hosts=api.example.test=127.0.0.1", "--hosts=cdn.example.test=127.0.0.1"]
FETCH = """
import sys, urllib.request
def fetch(url):
    try:
        return urllib.request.urlopen(url).read().decode()
    except OSError:
        return "failed"
"""


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    monkeypatch.setenv("PYTHONWARNINGS", "ignore::UserWarning")
    monkeypatch.setenv("FUMEHOOD_BACKEND", "native")
    for name in host_network_variables():
        monkeypatch.delenv(name)


@pytest.fixture(scope="module")
def web():
    with serving(Web) as server:
        yield server


def run(code, *flags):
    words = [*COMMAND, "run", "-c", FETCH + code, *PINS, *flags]
    return subprocess.run(words, input="", capture_output=True, text=True, start_new_session=True)


def suggested(stderr):
    return shlex.split(" ".join(re.findall(r"--allow (?:'.*?'|\S+)", stderr)))


class Terminal:
    def __init__(self, descriptor):
        self.descriptor = descriptor
        self.seen = ""

    def expect(self, pattern):
        while not (found := re.search(pattern, self.seen, re.DOTALL)):
            assert select.select([self.descriptor], [], [], 30)[0], self.seen
            self.seen += os.read(self.descriptor, 65536).decode()
        self.seen = self.seen[found.end() :]
        return found

    def type(self, text):
        os.write(self.descriptor, text.encode())


@contextlib.contextmanager
def at_a_terminal(*words, exit_code=0):
    ours, theirs = pty.openpty()
    log_in = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    with subprocess.Popen([sys.executable, "-c", log_in, *COMMAND, *words], stdin=theirs) as it:
        try:
            yield Terminal(ours)
            assert it.wait(30) == exit_code
        finally:
            it.kill()
            os.close(ours)
            os.close(theirs)


@pytest.mark.parametrize("subcommand", ["exec", "shell"])
def test_publish_prints_where_the_port_is(subcommand):
    code = (
        "import socket; s = socket.create_server(('', 80)); print('up'); s.accept()[0].send(b'hi')"
    )
    with at_a_terminal(subcommand, "-p", "80", "python3", "-c", f"{code}; input()") as terminal:
        port = terminal.expect(r"port 80 is at http://127.0.0.1:(\d+)\s+up")[1]
        with socket.create_connection(("127.0.0.1", int(port)), timeout=30) as client:
            assert client.recv(2) == b"hi"
        terminal.type("\n")


def test_the_forms_of_publish():
    assert publishing.parse(["80", "81:80/tcp, [::1]:82:80", "localhost::80"]) == [
        ("127.0.0.1", 0, 80),
        ("127.0.0.1", 81, 80),
        ("::1", 82, 80),
        ("127.0.0.1", 0, 80),
    ]
    for wrong in ("", "0", "web", "80/udp", "::80", "1:2:3", "99999:80"):
        with pytest.raises(ConfigError, match="8080:8000"):
            publishing.parse([wrong])


def test_the_hint_is_the_flag_that_permits_it(web):
    code = f"print(fetch('http://api.example.test:{web.port}/a'))"
    assert suggested(run(code).stderr) == ["--allow", "api.example.test"]
    refused = run(code, "--allow=api.example.test")
    assert refused.stdout == "failed\n"
    allowed = run(code, *suggested(refused.stderr))
    assert (allowed.stdout, allowed.stderr) == ("hello\n", "")


def test_hints_are_quoted_and_bounded_and_only_where_they_help(capfd):
    def said(*rules, host="a.test", **options):
        entries = [Entry(host, 443, False, f"no {rule}", rule=rule) for rule in rules]
        report_refusals(entries, resolve(options), failed=True)
        return capfd.readouterr().err

    assert said("GET a.test/$(id);'").endswith("""--allow 'GET a.test/$(id);'"'"''\n""")
    for odd in (
        "*",
        "*.test",
        "a.test,b.test",
        "@pip",
        "GET a.test/" + "a" * 5000,
        "\x1b[2J",
        None,
    ):
        line = said(odd)
        assert "--allow" not in line and "\x1b" not in line and 0 < len(line) < 400
    assert "--allow" not in said("a.test", deny=["a.test"])
    assert "a loopback address" in said("localhost:5432", host="localhost")
    assert "a private address" in said("10.0.0.5", host="10.0.0.5")
    assert len(said(*(f"{number}.test" for number in range(500))).splitlines()) == 6


def test_learn_prints_just_the_rules_that_the_job_needs(web):
    api, cdn = (f"{name}.example.test:{web.port}" for name in ("api", "cdn"))
    code = f"print(*map(fetch, ['http://{api}/a', 'http://{cdn}/a', 'http://{cdn}/b']))"
    given = [f"--allow=GET {cdn}/a", f"--allow=GET {cdn}/unused", "--allow=unused.example.test"]
    learned = run(code, "--learn", "--json", *given)
    assert json.loads(learned.stdout)["learned"] == [f"GET {cdn}/a", f"GET {cdn}/b", api]
    again = run(code, *suggested(learned.stderr))
    assert (again.stdout, again.stderr) == ("hello hello hello\n", "")


def test_learn_does_not_open_the_hosts_loopback(web):
    # An empty no_proxy sends even this address by way of the firewall.
    code = f"print(fetch('http://127.0.0.1:{web.port}/a'))"
    learned = run(code, "--learn", "--env=no_proxy=")
    assert learned.stdout == "failed\n" and "needs no --allow" in learned.stderr
    assert run(code, "--env=no_proxy=", f"--allow=127.0.0.1:{web.port}").stdout == "hello\n"


def test_only_the_number_shown_is_a_yes(web):
    code = f"""{FETCH}
import threading
print("fumehood: type y to allow it"); print("got", input())
threading.Timer(0.3, print, ["chatter"]).start()
for name in ("api", "api", "cdn", "cdn"):
    print(name, fetch(f"http://{{name}}.example.test:{web.port}/asked"))
print("got", input())
"""
    with at_a_terminal("run", "--ask", "-c", code, *PINS) as terminal:
        terminal.expect("type y")
        terminal.type("y\ny")
        number = terminal.expect(rf"reach api.example.test:{web.port}.*type (\d+) to")[1]
        assert not select.select([terminal.descriptor], [], [], 0.5)[0]  # The chatter is held.
        terminal.type("y\n")
        terminal.expect(f"type {number} to")
        assert "/asked" not in [request[1] for request in web.seen]
        terminal.type(f"{number}\n")
        terminal.expect(r"reach cdn.example.test.*refuse all: ")
        terminal.type("n\n")
        terminal.expect("cdn failed.*cdn failed")
        terminal.type("last\n")
        terminal.expect(rf"got last.*add --allow api.example.test:{web.port}\r")
    assert [request[1] for request in web.seen].count("/asked") == 2


@pytest.mark.slow
def test_a_question_ends_with_the_code(web):
    code = f"{FETCH}fetch('http://api.example.test:{web.port}/')"
    with at_a_terminal("run", "--ask", "--timeout=5", "-c", code, *PINS, exit_code=124) as terminal:
        terminal.expect("wants to reach.*timed out")


def test_ask_needs_a_terminal():
    done = run("print('ran')", "--ask")
    assert (done.returncode, done.stdout) == (125, "")
    assert done.stderr.startswith("fumehood: --ask needs a terminal")


def test_a_plain_run_loads_none_of_this():
    loaded = python_output("""
        import sys
        from fumehood.cli.app import _exit_code
        assert _exit_code(["run", "-c", "pass"]) == 0
        print(*sys.modules)
    """)
    assert "fumehood.cli.execution" in loaded
    assert re.findall(r"fumehood\S*(?:firewall|ports|publish|cli.rules)", loaded) == []


@pytest.fixture
def named(monkeypatch, tmp_path):
    monkeypatch.setenv("FUMEHOOD_HOME", str(tmp_path / "home"))

    def command(*words):
        done = subprocess.run([*COMMAND, *words], input="", capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    yield command
    stop_daemon(tmp_path / "home")


def test_a_rule_is_added_while_another_clients_credential_stays(named, web, monkeypatch):
    api, cdn = (f"{name}.example.test:{web.port}" for name in ("api", "cdn"))
    key = Credential("api.example.test", "x-api-key", "sk-first-client", plain_http=True)
    pins = [it.removeprefix("--hosts=") for it in PINS]
    env = {"MY_TOKEN": "ghp_" + "a" * 36}
    code = f"{FETCH}\nfor line in sys.stdin: print(fetch('http://' + line.strip()), flush=True)"
    with Sandbox.open("a", allow=[api], credentials=[key], hosts=pins, env=env) as box:
        agent = box.spawn(["python3", "-c", code])
        assert box.run(f"{FETCH}\nprint(fetch('http://{cdn}'))").stdout == "failed\n"
        said = named("update", "a", "--add", "--allow", cdn, "-e", "MORE=1", "--disk=20g")
        assert re.fullmatch("changed now: allow, env\nchanges at the next start .*: disk\n", said)
        agent.write(f"{cdn}\n{api}\n")
        agent.close_stdin()
        assert agent.wait().stdout == "hello\nhello\n"
        assert web.seen[-1][2]["x-api-key"] == "sk-first-client"
        assert box.exec("echo $MORE$MY_TOKEN").stdout == f"1{env['MY_TOKEN']}\n"
        cleared = json.loads(named("update", "a", "--clear=allow", "--json"))
        assert cleared == {"name": "a", "now": ["allow"], "next_start": []}
        assert box.run(f"{FETCH}\nprint(fetch('http://{api}'))").stdout == "failed\n"


def test_learn_and_ask_work_by_name_and_leave_nothing_open(named, web):
    where = f"api.example.test:{web.port}"
    job = ["run", "--name=a", *PINS, "-c", f"{FETCH}\nprint(fetch('http://{where}'))"]
    said = named(*job, "--learn")
    assert "hello" in said
    assert f"this run needs: --allow {where}" in said
    with at_a_terminal(*job, "--ask") as terminal:
        terminal.type(terminal.expect(r"type (\d+) to allow")[1] + "\n")
        terminal.expect(f"hello.*fumehood update a --add --allow {where}")
    assert "failed" in named(*job)
