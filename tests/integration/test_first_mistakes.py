"""What a new user typically gets wrong is answered with the flag or the keyword that was meant."""

import subprocess
import sys
from pathlib import Path

import pytest
from network_servers import host_network_variables

import fumehood
from fumehood.attempts import Entry
from fumehood.cli import rules
from fumehood.firewall import dial
from fumehood.options import resolve

pytestmark = pytest.mark.backends("native")
INDEX = "index.example.test"


@pytest.fixture(autouse=True)
def in_a_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FUMEHOOD_BACKEND", "native")
    monkeypatch.setenv("PYTHONWARNINGS", "ignore::UserWarning")
    for name in host_network_variables():
        monkeypatch.delenv(name)


def last_line(*words):
    ran = subprocess.run([sys.executable, "-m", "fumehood", *words], input=b"", capture_output=True)
    return "".join(ran.stderr.decode().splitlines()[-1:])


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["run", "print(1)"], "put -c before it"),
        (["run", "sh", "job.sh"], "`fumehood exec` a command"),
        (["ps"], "Did you mean 'ls'?"),
        (["snapshto"], "Did you mean 'snapshot'?"),
        (["run", "--env-file=.env", "-c1"], "no .env is read"),
        (["exec", "ls -l"], "exec uses no shell"),
        (["run", "-c", "open('sales.csv')"], "add --file PATH"),
        (["run", "-c", "import not_installed"], "add --package NAME"),
        (["run", "-c", "def draw(): import matplotlib.pyplot as plt; plt.show()"], "--save-images"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_the_command_says_what_was_meant(words, says):
    line = last_line(*words)
    assert line.startswith("fumehood: ") and says in line


def test_a_sandbox_that_has_the_files_gets_no_hint_about_them():
    Path("sent.csv").touch()
    assert last_line("run", "--file=sent.csv", "-c", "open('x')").startswith("FileNotFoundError")


@pytest.mark.parametrize(
    ("keywords", "says"),
    [
        ({"network": True}, "`allow`"),
        ({"volumes": ["a:/a"]}, "`mounts`"),
        ({"files": {"a.csv": Path("a.csv")}}, r"path\.read_bytes\(\)"),
    ],
)
def test_the_library_says_what_was_meant(keywords, says):
    with pytest.raises(fumehood.ConfigError, match=says):
        fumehood.run("pass", **keywords)


def test_a_refused_index_is_answered_with_its_preset(capfd):
    options = resolve({"env": {"PIP_INDEX_URL": f"https://{INDEX}/simple"}})
    for host, rule in ((INDEX, "@pip"), ("api.example.test", "api.example.test")):
        rules.report_refusals([Entry(host, 443, False, "no rule", rule=host)], options, failed=True)
        assert capfd.readouterr().err.endswith(f"add --allow {rule}\n")


def test_an_index_at_a_closed_address_is_answered_with_its_pin(monkeypatch):
    monkeypatch.setenv("PIP_CONFIG_FILE", "/dev/null")
    for name in ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(dial, "lookup", lambda name: ["127.0.0.1"])
    env = {"PIP_RETRIES": "0"}
    with pytest.raises(fumehood.ConfigError, match=r"--hosts pypi\.org=127.0.0.1$"):
        fumehood.run("pass", packages=["anything"], env=env)
