import asyncio
import datetime
import os
import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fumehood.audit.recorder import fingerprint
from fumehood.backends import registry
from fumehood.errors import ConfigError
from fumehood.options import OptionKeywords, Options, parse_option, resolve
from fumehood.options.layers import user_config_path
from fumehood.options.table import OPTIONS, select
from fumehood.protections import Protections

MIB = 1 << 20


@pytest.fixture(autouse=True)
def user_config(monkeypatch, tmp_path):
    for name in ("FUMEHOOD_CONFIG", *(option.variable for option in OPTIONS.values())):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    path = Path(user_config_path())
    path.parent.mkdir(parents=True)
    return path


def test_what_is_generated_from_the_declarations_is_current():
    generate = runpy.run_path(str(Path(__file__).parents[2] / "scripts/generate"))
    stale = [str(path) for path, text in generate["files"]().items() if path.read_text() != text]
    assert stale == [], "run scripts/generate"
    assert set(Options.__annotations__) == set(OptionKeywords.__annotations__) - {"config"}


@pytest.mark.parametrize("name", ["native", "docker", "microvm", "kubernetes", "e2b", "daytona"])
def test_a_back_end_refuses_an_option_until_it_lists_it(name, monkeypatch):
    backend, options = registry.get(name), Options(syscalls=("ptrace",))
    assert backend.honours <= set(select(lambda it: it.enforced_by == "backend"))
    backend.check(options)
    monkeypatch.setattr(backend, "honours", backend.honours - {"syscalls"})
    with pytest.raises(ConfigError, match=f"the {name} back end cannot honour 'syscalls'"):
        asyncio.run(registry.create(replace(options, backend=name)))


def test_the_policy_digest_follows_each_option_that_confines_and_no_other():
    protections = Protections({}, backend="native", isolation="process", fingerprint="")

    def digest(**keywords):
        return fingerprint(resolve(keywords), protections)

    confining = {"agent_user": "agent", "docker": True, "lifetime": 9, "allow": "example.com"}
    assert len({digest(), *(digest(**{name: it}) for name, it in confining.items())}) == 5
    assert digest(labels={"a": "b"}, env={"TOKEN": "x"}, tenant="t") == digest()


def test_nothing_given_means_the_defaults_and_nothing_asked():
    assert resolve({}) == Options()


@pytest.mark.parametrize(
    ("name", "spellings", "expected"),
    [
        ("memory", ["512m", "512M", "512MiB", " 512 mb ", "512Mi", ".5g", "536870912"], 512 * MIB),
        ("max_output", [10, "10b", "10 bytes", 1e1], 10),
        ("timeout", [90, "90", "90s", "1.5M", "1m 30s", datetime.timedelta(seconds=90)], 90.0),
        ("timeout", ["500ms", 0.5], 0.5),
        ("timeout", [None, "none", "None", float("inf")], None),
        ("pids", [8, "8", 8.0], 8),
        ("readonly_root", [False, "no", "FALSE", "0", 0, "off"], False),
        ("readonly_root", [True, "Yes", 1], True),
        ("backend", ["Docker ", "docker"], "docker"),
        ("preload", ["a.b, c", ["a.b", "c", "c"], ("a.b c",)], ("a.b", "c")),
        ("capabilities", ["cap_chown", ["CHOWN"]], ("CHOWN",)),
        ("env", [{"A": "x,y", "B": 2}, ["A=x,y", "B=2"], "A=x,y, B=2"], {"A": "x,y", "B": "2"}),
        ("env", [["A=b=c,D=e"]], {"A": "b=c,D=e"}),
        ("user", [1000, "1000"], "1000"),
    ],
)
def test_spellings_of_one_value(name, spellings, expected):
    for spelling in (*spellings, expected):
        assert parse_option(name, spelling) == expected


@pytest.mark.parametrize(
    ("name", "value", "says"),
    [
        ("memory", 512, "did you mean '512m'"),
        ("memory", "1,5g", "a size such as"),
        ("memory", True, "a size such as"),
        ("memory", "9999t", "at most"),
        ("disk", 0, "at least"),
        ("timeout", 0, "'none' lifts"),
        ("timeout", -1, "more than 0"),
        ("timeout", float("nan"), "a time such as"),
        ("timeout", "3 fortnights", "a time such as"),
        ("cpus", "nan", "a number from"),
        ("pids", 1.5, "whole number"),
        ("pids", True, "whole number"),
        ("profile", "loose", "'strict'"),
        ("readonly_root", "maybe", "true or false"),
        ("env", {"A": "x\0"}, "NUL"),
        ("env", {"A\0": "x"}, "printable"),
        ("env", {"": "x"}, "cannot have the name"),
        ("env", {"A": None}, "text value"),
        ("env", {"A": "x" * 200_000}, "as a file"),
        ("env", ["HOME"], "no '='"),
        ("preload", "scikit-learn", "as they are imported"),
        ("capabilities", "NET_ADMN", "did you mean 'NET_ADMIN'"),
        ("capabilities", "ALL", "Linux capabilities"),
        ("image", "a b\nc", "an image name"),
        ("memroy", "1g", "did you mean 'memory'"),
        ("asked", [], "unknown option"),
    ],
)
def test_bad_values_get_one_line_with_a_remedy(name, value, says):
    with pytest.raises(ConfigError) as raised:
        resolve({name: value})
    message = str(raised.value)
    assert says in message and name in message and "\n" not in message


@pytest.mark.parametrize("env", [{"K": "hunter2\0"}, ["hunter2"], {"K=hunter2": ""}, b"K=hunter2"])
def test_errors_do_not_show_a_variables_value(env):
    with pytest.raises(ConfigError) as raised:
        resolve({"env": env})
    assert "hunter2" not in str(raised.value)


@given(
    st.sampled_from(list(OPTIONS)),
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text() | st.integers(), inner),
        max_leaves=4,
    ),
)
def test_any_value_is_refused_in_one_line_or_parses_to_a_fixed_point(name, value):
    try:
        parsed = parse_option(name, value)
    except ConfigError as error:
        assert str(error).isprintable()
    else:
        assert parse_option(name, parsed) == parsed


def test_keyword_beats_variable_beats_file_beats_profile(monkeypatch, user_config):
    user_config.write_text('profile = "strict"\npids = 1\nspares = 1\nmax-processes = 1\n')
    monkeypatch.setenv("FUMEHOOD_PIDS", "2")
    monkeypatch.setenv("FUMEHOOD_SPARES", "2")
    monkeypatch.setenv("FUMEHOOD_CPUS", "")
    monkeypatch.setenv("FUMEHOOD_NOT_AN_OPTION", "1")
    options = resolve({"pids": 3, "spares": None})
    assert (options.pids, options.spares, options.max_processes, options.cpus) == (3, 2, 1, 0.5)
    assert {"pids", "spares", "memory", "cpus"} <= options.asked
    assert "user" not in options.asked


def test_none_lifts_a_timeout_from_a_lower_source(monkeypatch):
    monkeypatch.setenv("FUMEHOOD_TIMEOUT", "5")
    assert (resolve({}).timeout, resolve({"timeout": None}).timeout) == (5, None)


def test_disk_follows_memory_unless_given():
    derived = resolve({"memory": "200m"})
    assert (derived.disk, derived.asked) == (100 * MIB, {"memory"})
    assert resolve({"memory": "200m", "disk": "1g"}).disk == 1024 * MIB
    assert resolve({"profile": "strict"}).disk == 32 * MIB
    assert resolve({"profile": "strict", "memory": "40m"}).disk == 20 * MIB


def test_an_error_names_the_variable(monkeypatch):
    monkeypatch.setenv("FUMEHOOD_MEMORY", "lots")
    with pytest.raises(ConfigError, match=r"^FUMEHOOD_MEMORY must be a size"):
        resolve({})


def test_a_named_file_replaces_the_users(monkeypatch, tmp_path, user_config):
    user_config.write_text("pids = 1\nspares = 5")
    for count in (2, 3):
        (tmp_path / f"{count}.toml").write_text(f"pids = {count}")
    monkeypatch.setenv("FUMEHOOD_CONFIG", str(tmp_path / "2.toml"))
    assert (resolve({}).pids, resolve({}).spares) == (2, 1)
    assert resolve({"config": tmp_path / "3.toml"}).pids == 3


def test_the_working_folder_is_never_read(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "fumehood").mkdir()
    for name in ("fumehood.toml", "config.toml", "fumehood/config.toml"):
        (tmp_path / name).write_text("pids = 7")
    for folder in ("", "."):
        monkeypatch.setenv("XDG_CONFIG_HOME", folder)
        assert resolve({}).pids == 256
    assert resolve({"config": "fumehood.toml"}).pids == 7


def test_a_changed_file_is_read_again(user_config):
    for count in (1, 22, 333):
        user_config.write_text(f"pids = {count}")
        assert resolve({}).pids == count
    user_config.unlink()
    assert resolve({}).pids == 256


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_from_other_editors(user_config, encoding, newline):
    text = newline.join(["version = 1", 'Memory = "64M"', "[env]", 'Name = "Zoë"'])
    user_config.write_bytes(text.encode(encoding))
    options = resolve({})
    assert (options.memory, options.env) == (64 * MIB, {"Name": "Zoë"})


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (b"version = 2\nfuture = 1", "upgrade fumehood"),
        (b"version = true", "must be 1"),
        (b"memory = 512m", "line 1"),
        (b"memory = 512", "did you mean '512m'"),
        (b"timout = 5", "did you mean 'timeout'"),
        (b"max-file = 1\nmax_file = 2", "set twice"),
        (b'user = "\xe9"', "not UTF-8"),
        pytest.param(b"env = " + b"[" * 5000, "nested too deeply", id="deep"),
        pytest.param(b"#" * (2 * MIB), "over 1m", id="huge"),
    ],
)
def test_bad_files_are_named(user_config, content, says):
    user_config.write_bytes(content)
    with pytest.raises(ConfigError) as raised:
        resolve({})
    assert says in str(raised.value) and str(user_config) in str(raised.value)


@pytest.mark.parametrize("name", ["missing.toml", ".", "nul\0"])
def test_a_named_file_must_be_readable(tmp_path, name):
    with pytest.raises(ConfigError, match="cannot read the config file"):
        resolve({"config": os.path.join(tmp_path, name)})


def test_resolving_with_no_file_imports_no_parser():
    code = "import sys, fumehood.options as o; o.resolve({}); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "fumehood.options" in loaded
    assert not {"tomllib", "difflib"} & set(loaded)
