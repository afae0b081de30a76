"""`setup`, `services` and `resources`, as users type them."""

import pytest

from fumehood import ConfigError
from fumehood.options import parse_option, resolve
from fumehood.options.layers import read_table
from fumehood.options.services import Service

MIB, GIB = 1 << 20, 1 << 30


@pytest.fixture
def config(tmp_path):
    def write(text):
        (tmp_path / "config.toml").write_text(text)
        return tmp_path / "config.toml"

    return write


@pytest.mark.parametrize(
    ("text", "service"),
    [
        ("serve --on a,b", Service("serve --on a,b")),
        ("port=80 serve", Service("port=80 serve")),
        ("run --set a,command=b", Service("run --set a,command=b")),
        (
            "name=web,port=80, command=serve a,port=1",
            Service("serve a,port=1", name="web", port=80),
        ),
        ("check=test -e a,timeout=2m,command=x", Service("x", check="test -e a", timeout=120)),
    ],
)
def test_a_service_as_text(text, service, monkeypatch):
    monkeypatch.setenv("FUMEHOOD_SERVICES", text)
    assert resolve({}).services == parse_option("services", [text]) == (service,)


def test_the_config_file_takes_setup_and_services(config):
    path = config('setup = "a, b"\n[[services]]\ncommand = "serve"\nurl = "http://localhost/ok"')
    options = resolve({"config": path})
    assert options.setup == ("a, b",)
    assert options.services == (Service("serve", url="http://localhost/ok"),)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"setup": [""]}, "text for the shell"),
        ({"setup": [["ls"]]}, "text for the shell"),
        ({"setup": "x" * 200_000}, "put it in a script"),
        ({"services": {"port": 80}}, "with a command"),
        ({"services": "port=0,command=x"}, "port must be"),
        ({"services": "url=http://example.com/,command=x"}, "inside the sandbox"),
        ({"services": "url=http://localhost:x/,command=x"}, "inside the sandbox"),
        ({"services": ["name=a,command=x", "name=a,command=y"]}, "twice"),
        ({"services": "name=fumehood,command=x"}, "the log has its own use"),
        ({"resources": "smal"}, "did you mean 'small'"),
    ],
)
def test_bad_input_is_refused(keywords, words):
    with pytest.raises(ConfigError, match=words):
        resolve(keywords)


def test_a_preset_is_asked_for_and_yields_to_an_option():
    options = resolve({"resources": "Large", "cpus": 2})
    assert (options.memory, options.cpus, options.disk) == (8 * GIB, 2, 50 * GIB)
    assert {"memory", "disk", "pids"} <= options.asked


def test_the_config_file_changes_and_adds_presets(config):
    path = config('memory = "3g"\n[presets.small]\ncpus = 2\n[presets.Tiny]\nMemory = "64M"')
    small, tiny = (resolve({"config": path, "resources": name}) for name in ("small", "tiny"))
    assert (small.memory, small.cpus) == (512 * MIB, 2)
    assert (tiny.memory, tiny.disk) == (64 * MIB, 32 * MIB)
    assert resolve({"config": config('resources = "small"\nmemory = "3g"')}).memory == 3 * GIB


@pytest.mark.parametrize(
    "text", ['[presets.small]\nallow = ["*"]', "presets = 1", "[presets]\nsmall = 1"]
)
def test_a_preset_holds_only_sizes(config, text):
    with pytest.raises(ConfigError, match="presets"):
        resolve({"config": config(text), "resources": "small"})


def test_other_code_can_read_its_table(config):
    path = config("pids = 9\n[server]\nport = 1")
    assert (read_table(path, "server"), read_table(path, "templates")) == ({"port": 1}, {})
    assert resolve({"config": path}).pids == 9
