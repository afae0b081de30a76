"""What presets stand for, and which addresses they open. Nothing here touches the network."""

import dataclasses
import os
import sys
import tomllib
from ipaddress import ip_address

import pytest

from fumehood.attempts import AttemptLog
from fumehood.errors import ConfigError
from fumehood.firewall import dial, presets
from fumehood.firewall.gate import Gate
from fumehood.firewall.policy import Policy, Refusal
from fumehood.firewall.route import Route
from fumehood.options import network_rules, resolve
from fumehood.server.policy import fits

URL = "https://me:hunter2@mirror.test/a"
MIRRORS = [
    ("@pip", ".config/pip/pip.conf", f"\ufeff[global]\r\nindex_url = {URL}\r\n"),
    ("@pip", ".config/uv/uv.toml", f'[[index]]\nurl = "{URL}"\ndefault = true'),
    ("@npm", ".npmrc", f"registry={URL}"),
    (
        "@cargo",
        ".cargo/config.toml",
        f'[source.crates-io]\nreplace-with = "m"\n[source.m]\nregistry = "sparse+{URL}"',
    ),
    ("@cargo", ".cargo/config.toml", f'[registries.m]\nindex = "sparse+{URL}"\ntoken = "hunter2"'),
    ("@go", ".config/go/env", f"GOPROXY={URL},direct"),
    (
        "@maven",
        ".m2/settings.xml",
        '<settings xmlns="urn:x"><servers><server><password>hunter2</password></server></servers>'
        f"<mirrors><mirror><mirrorOf>*</mirrorOf><url>{URL}</url></mirror></mirrors></settings>",
    ),
    ("@conda", ".condarc", "channels:\n- bioconda\n\n- https://mirror.test/t/hunter2/a # Ours\n"),
    ("@conda", ".condarc", f"custom_channels:\n  conda-forge: {URL}\nauto_update_conda: false"),
    ("@huggingface", "HF_ENDPOINT", URL),
]


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.upper().startswith(("PIP_", "UV_", "NPM_", "XDG_", "CARGO", "GO", "CONDA", "HF_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(presets, "APT_FOLDER", str(tmp_path))
    return tmp_path


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.fixture
def reaches(monkeypatch):
    async def reaches(host, address, method="GET", port=443, ceiling=None, **options):
        monkeypatch.setattr(dial, "lookup", lambda name: [address])
        gate = Gate(AttemptLog())
        await gate.apply(dataclasses.replace(resolve(options), ceiling=ceiling))
        route = Route(gate)
        route.aim(host, port)
        try:
            await route.admit()
            await route.admit_request(method, "/a")
        except Refusal:
            return False
        return True

    return reaches


@pytest.mark.parametrize(("preset", "place", "text"), MIRRORS)
async def test_a_private_mirror_is_followed_without_its_login(
    home, monkeypatch, reaches, preset, place, text
):
    assert not await reaches("mirror.test", "10.0.0.5", allow=preset)
    monkeypatch.setenv(place, text) if place.isupper() else write(home / place, text)
    for rule in (preset, "@dev"):
        assert await reaches("mirror.test", "10.0.0.5", allow=rule)
        found = presets.expand([rule], {})
        given = str([found.variables, found.files])
        assert "https://mirror.test/a" in given
        assert "hunter2" not in given
    tomllib.loads(found.files.get(".cargo/config.toml", ""))


@pytest.mark.parametrize(
    "url",
    [
        "https://mirror.test/a?token=hunter2",
        "https://mirror.test?token=hunter2",
        "HTTPS://me:hunter2@mirror.test/a",
        "https://me:hunter2/x@mirror.test/a",
        "https://me:hunter2,x@mirror.test/a",
    ],
)
def test_no_odd_url_brings_its_secret_in(url):
    names = "PIP_INDEX_URL PIP_FIND_LINKS npm_config_registry GOPROXY HF_ENDPOINT CONDA_CHANNELS"
    host = dict.fromkeys([*names.split(), "CONDA_CUSTOM_CHANNELS"], url)
    host["CONDA_CUSTOM_CHANNELS"] += " x"
    found = presets.expand(["@dev"], {}, host)
    assert "hunter2" not in str([found.variables, found.files])
    assert "registry.npmjs.org" not in found.rules


async def test_a_preset_opens_only_a_private_address_and_only_to_download(reaches):
    for allow in (["@pip"], ["@pip", "*"]):
        assert await reaches("pypi.org", "10.0.0.5", allow=allow)
        assert not await reaches("pypi.org", "10.0.0.5", "POST", allow=allow)
        assert not await reaches("pypi.org", "10.0.0.5", port=22, allow=allow)
        assert not await reaches("other.test", "10.0.0.5", allow=allow)
        for address in ("169.254.169.254", "169.254.1.1", "127.0.0.1", "0.0.0.0"):
            assert not await reaches("pypi.org", address, allow=allow)
    assert await reaches("sum.golang.org", "10.0.0.5", allow="@go")
    assert not await reaches("sum.golang.org", "127.0.0.1", allow="@go")
    assert await reaches("pypi.org", "8.8.8.8", "POST", allow=["@pip", "*"])
    assert not await reaches("pypi.org", "10.0.0.5", allow="@pip", deny="10.0.0.0/8")
    assert await reaches("any.hf.co", "8.8.8.8", allow="@dev")
    assert not await reaches("any.hf.co", "10.0.0.5", allow="@dev")


@pytest.mark.parametrize("ceiling", [("*",), ("@dev", "*"), ("@dev", "mirror.test")])
async def test_a_clients_env_opens_no_private_address(reaches, monkeypatch, ceiling):
    options = {"allow": "@dev", "env": {"GOPROXY": "https://mirror.test"}}
    assert await reaches("mirror.test", "10.0.0.5", **options)
    assert await reaches("mirror.test", "8.8.8.8", ceiling=ceiling, **options)
    assert not await reaches("mirror.test", "10.0.0.5", ceiling=ceiling, **options)
    monkeypatch.setenv("GOPROXY", "https://mirror.test")
    by_operator = await reaches("mirror.test", "10.0.0.5", ceiling=ceiling, **options)
    assert by_operator == ("@dev" in ceiling)


async def test_nothing_in_a_workspace_names_a_mirror(home, reaches, monkeypatch):
    write(home / "project/.venv/pip.conf", "[global]\nindex-url = https://mirror.test/")
    monkeypatch.setattr(sys, "prefix", str(home / "project/.venv"))
    assert await reaches("mirror.test", "10.0.0.5", allow="@pip")
    assert not await reaches("mirror.test", "10.0.0.5", allow="@pip", workspace=home / "project")


@pytest.mark.parametrize(
    ("preset", "place", "text"),
    [
        ("@pip", ".config/pip/pip.conf", "no section"),
        ("@pip", ".config/uv/uv.toml", "index = 3"),
        ("@cargo", ".cargo/config.toml", "source = 'x'"),
        ("@maven", ".m2/settings.xml", "<settings>"),
    ],
)
def test_odd_settings_shut_only_their_own_part_of_dev(home, preset, place, text):
    assert {it.preset for it in presets.expand(["@dev"], {}).allow} == set(network_rules.DEV)
    write(home / place, text)
    rest = {it.preset for it in presets.expand(["@dev"], {}).allow}
    assert rest == set(network_rules.DEV) - {preset}
    with pytest.raises(ConfigError, match=f"{preset} cannot read"):
        presets.expand([preset], {})


@pytest.mark.parametrize(
    ("request_line", "allowed"),
    [
        ("GET github.com/a/b.git/info/refs", True),
        ("POST github.com/a/b.git/git-upload-pack", True),
        ("GET api.github.com/repos/a/b", True),
        ("POST github.com/a/b.git/git-receive-pack", False),
        ("POST github.com/a/b/upload/main/git-upload-pack", False),
        ("POST github.com/a/b%2Fupload/git-upload-pack", False),
        ("POST api.github.com/a/b/git-upload-pack", False),
        ("DELETE api.github.com/repos/a/b", False),
    ],
)
def test_github_only_reads_unless_a_rule_says_more(request_line, allowed):
    method, place = request_line.split()
    host, _, path = place.partition("/")
    for more, expected in (([], allowed), ([f"{method} {host}/*"], True)):
        policy = Policy(presets.expand(["@github", *more], {}).allow)
        assert policy.request(host, 443, method, f"/{path}", method == "POST").allowed == expected
        assert policy.address(host, 443, ip_address("8.8.8.8")).allowed


def test_dev_fits_a_ceiling_by_its_parts():
    assert fits("@go", ["@dev"])
    assert fits("@dev", network_rules.DEV)
    assert not fits("@dev", ["@pip"])
    assert not fits("@github", ["@dev"])
