"""`fumehood agent`, with an agent from the config file and with the real ones."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest
from attached import stop_daemon
from mock_model import DONE, KEY, serving_model
from network_servers import Web, serving
from support import eventually
from terminals import on_a_terminal
from workspaces import git, make, repository

from fumehood import ConfigError, list_sandboxes
from fumehood.options import agents

COMMAND = [sys.executable, "-m", "fumehood"]
HOST = "api.example.test"
CONFIG = """
[agents.mine]
command = ["mine", "-ec"]
install = "mkdir -p ~/.local/bin; ln -s /bin/sh ~/.local/bin/mine; echo once >>~/installs"
apis = [{ url = "https://example.com", url_from = "MY_URL", from = "MY_KEY", header = "x-api-key" }]
"""
PROJECT = {
    "sums.py": b"def add(a, b):\n    return a - b\n",
    "test_sums.py": b"import six, sums\n\nassert sums.add(1, 2) == 3\nprint('passed', six.PY3)\n",
    ".gitignore": b".venv\n__pycache__\n",
}
pytestmark = [pytest.mark.backends("native"), pytest.mark.timeout(900)]


@pytest.fixture(autouse=True)
def root(monkeypatch, tmp_path):
    monkeypatch.setenv("FUMEHOOD_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("FUMEHOOD_CONFIG", str(tmp_path / "config.toml"))
    for table in agents.BUILT_IN.values():  # No test may send a real key anywhere.
        for api in table["apis"]:
            monkeypatch.delenv(api["from"], raising=False)
            monkeypatch.delenv(api.get("url_from", "MY_URL"), raising=False)
    (tmp_path / "config.toml").write_text(CONFIG)
    monkeypatch.chdir(repository(tmp_path / "project", PROJECT))
    yield tmp_path / "project"
    try:
        for each in list_sandboxes():
            fumehood("rm", "-f", each.name)
    finally:
        stop_daemon(tmp_path / "state")


def fumehood(*words, code=0):
    done = subprocess.run([*COMMAND, *words], input="", capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    return done


def reaching(server, folder):
    (folder / "ca.pem").write_bytes(server.authority.certificate)
    return [f"--hosts={HOST}=127.0.0.1", f"--trust={folder}/ca.pem"]


def test_the_next_time_it_has_its_installs_and_the_users_edits(root, tmp_path, monkeypatch):
    with serving(Web) as server:
        monkeypatch.setenv("MY_URL", f"https://{HOST}:{server.port}")
        monkeypatch.setenv("MY_KEY", KEY)
        call = 'curl -sS -H "x-api-key: $MY_KEY" $MY_URL/echo >/dev/null; env'
        steps = f"{call}; echo 1 >new; git add new; git commit -qm Inside; sleep 999 & exit 3"
        first = fumehood("agent", "mine", *reaching(server, tmp_path), "--", steps, code=3)
        assert KEY not in first.stdout and server.seen[-1][2]["x-api-key"] == KEY
        assert "added    new" in first.stderr and re.search(r"commit +\w+ Inside", first.stderr)
        assert not (root / "new").exists()
        assert [it.state for it in list_sandboxes()] == ["stopped"]

        id = re.search(r"--branch NAME (\w+)", first.stderr)[1]
        report = json.loads(fumehood("apply", "--branch", "theirs", id, "--json").stdout)
        assert report["commits"] == git(root, "rev-parse", "theirs").split()
        make(root, {"later": b"mine\n"})
        monkeypatch.setenv("MY_KEY", f"{KEY}-new")
        second = fumehood("agent", "Mine", "--apply", "--", f"({call}) >&2; cat later ~/installs")
    assert second.stdout == "mine\nonce\n" and server.seen[-1][2]["x-api-key"] == f"{KEY}-new"
    assert "warning" not in second.stderr and "Inside" not in second.stderr
    assert (root / "new").read_text() == "1\n"


def test_several_work_on_one_project_and_each_project_has_its_own(root, monkeypatch, tmp_path):
    fumehood("agent", "mine", "--", "touch one")
    assert "one" not in fumehood("agent", "mine", "--name=second", "--", "ls").stdout
    monkeypatch.chdir(make(tmp_path / "other/project", {"theirs": b""}))
    assert fumehood("agent", "mine", "--", "ls").stdout == "theirs\n"
    assert "workspace" in fumehood("agent", "mine", "--name=second", code=125).stderr
    assert len(list_sandboxes(labels={"agent": "mine"})) == 3

    make(root, {"one": b"mine"})
    monkeypatch.chdir(root)
    name = re.search(r"fumehood sync (\S+)", fumehood("agent", "mine", "--", "true").stderr)[1]
    assert json.loads(fumehood("sync", name, "--json", code=1).stdout)["conflicts"] == ["one"]
    fumehood("sync", name, "--overwrite=one")
    assert fumehood("exec", f"--name={name}", "cat", "one", "one.sandbox").stdout == "mine"


def test_the_sandbox_stops_with_its_last_command_even_if_that_is_killed():
    words = [*COMMAND, "agent", "mine", "--", "echo started; sleep 999"]
    with subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as first:
        try:
            assert first.stdout.readline() == b"started\n"
            fumehood("agent", "mine", "--", "true")
            assert [it.state for it in list_sandboxes()] == ["running"]
        finally:
            first.kill()
    eventually(lambda: [it.state for it in list_sandboxes()] == ["stopped"], 120)


def test_a_denied_host_is_told_off_screen_with_a_command_that_allows_it(root, tmp_path):
    with serving(Web) as server:
        fetch = f"curl -s https://{HOST}:{server.port}/"
        steps = f"{fetch} || echo denied; read x; echo 1 >a; git add a; git commit -qm A; echo end"
        dialogue = [
            (b"\x1b]9;", b"\n"),
            (b"[d]iscard: ", b"\n"),
            (b"not now: ", b"main\n"),
            (b"not now: ", b"fix\n"),
        ]
        words = ["agent", "mine", *reaching(server, tmp_path), "--", steps]
        screen, _, afterwards = on_a_terminal(words, dialogue).partition("end\r\n")
        assert "refused" not in re.sub("\x1b].*?\x07", "", screen) and not server.seen
        assert git(root, "log", "-1", "--format=%s", "fix") == "A\n" and not (root / "a").exists()
        fumehood(*shlex.split(re.search("to allow it: fumehood (.*)", afterwards)[1]))
        assert fumehood("agent", "mine", "--", fetch).stdout == "hello"


def test_it_reaches_only_the_apis_that_it_has_keys_for_or_else_a_login(monkeypatch):
    assert agents.find("claude", None).rules()[:2] == ["api.anthropic.com", "claude.ai"]
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    for name in ("claude", "aider"):
        assert agents.find(name, None).rules() == ["api.anthropic.com"]
    monkeypatch.setenv("ANTHROPIC_BASE_URL", f"https://me:{KEY}@example.com")
    with pytest.raises(ConfigError, match="ANTHROPIC_BASE_URL must be a URL with no login"):
        agents.find("claude", None).rules()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[agents.mind]\ncommand = 'x'", "no agent called 'mine'; did you mean"),
        ("[agents.mine]\ninstall = 'x'", "needs a command"),
        ('[agents.mine]\ncommand = "\'x"', "every quote closed"),
        ("[agents.mine]\ncommand = 1", "must be text"),
        ("[agents.mine]\ncommand = 'x'\nkey = 'x'", "cannot set 'key'"),
        ("[agents.mine]\ncommand = 'x'\napis = ['x']", "must list tables"),
        ("[agents.mine]\ncommand = 'x'\nallow = ['a b c']", "allow in"),
        ("[agents]\nmine = 'x'", "must be a table"),
    ],
)
def test_a_wrong_description_is_refused(tmp_path, text, words):
    (tmp_path / "config.toml").write_text(text)
    with pytest.raises(ConfigError, match=f"(?i){words}"):
        agents.find("mine", None)


STEPS = [
    "sed -i 's/a - b/a + b/' sums.py",
    "python3 -m venv .venv && .venv/bin/pip install --quiet six",
    ".venv/bin/python test_sums.py; env",
]
# Its key's variable, its URL's, the path of the API, and its arguments.
REAL = {
    "claude": ("ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "", ["-p", "Fix it"]),
    "codex": ("OPENAI_API_KEY", "OPENAI_BASE_URL", "/v1", ["exec", "-m", "gpt-5.1", "Fix it"]),
    "gemini": (
        "GEMINI_API_KEY",
        "GOOGLE_GEMINI_BASE_URL",
        "",
        ["-m", "gemini-2.5-pro", "-p", "Fix it"],
    ),
    "opencode": (
        *("ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "/v1"),
        ["run", "-m", "anthropic/claude-sonnet-4-5", "Fix it"],
    ),
}


def run_real(name, key, url, path, arguments, model, folder, *flags):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(key, KEY)
        patch.setenv(url, f"https://{HOST}:{model.port}{path}")
        return fumehood(
            "agent", name, *reaching(model, folder), *flags, "--apply", "--", *arguments
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
def test_a_real_agent_edits_installs_and_tests(root, tmp_path, name):
    with serving_model(STEPS) as model:
        done = run_real(name, *REAL[name], model, tmp_path)
    assert DONE in done.stdout and "passed True" in model.bodies[-1], done.stderr
    assert not any(KEY in body for body in model.bodies)
    assert "a + b" in (root / "sums.py").read_text() and not (root / ".venv").exists()


@pytest.mark.slow
def test_the_real_aider_edits(root, tmp_path):
    edit = "sums.py\n```\ndef add(a, b):\n    return a + b\n```\n"
    arguments = ["--model=openai/mock", "--edit-format=whole", "--message=Fix it", "sums.py"]
    with serving_model(text=edit) as model:
        run_real("aider", "OPENAI_API_KEY", "OPENAI_BASE_URL", "/v1", arguments, model, tmp_path)
    assert "a + b" in (root / "sums.py").read_text()


@pytest.mark.slow
def test_the_real_claude_works_in_a_container(root, tmp_path):
    flags = ["--backend=docker", f"--image={os.environ['FUMEHOOD_TEST_IMAGE']}"]
    with serving_model(STEPS[:1]) as model:
        run_real("claude", *REAL["claude"], model, tmp_path, *flags)
    assert "a + b" in (root / "sums.py").read_text()
