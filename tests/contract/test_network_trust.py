"""Each runtime on this machine trusts our CA and those of `trust`, and uses the mirror."""

import glob
import os
import shutil
import subprocess

import pytest
from network_servers import PINS, Web, host_network_variables, serving

import fumehood
from fumehood import Credential
from fumehood.firewall import dial
from fumehood.firewall.authority import Authority
from fumehood.guest import trust

API, CDN, _ = PINS
pytestmark = pytest.mark.backends("native")

FILES = {
    "Get.java": """class Get { public static void main(String[] them) throws Exception {
        for (var it : them) new java.net.URL(it).openStream().transferTo(System.out); } }""",
    "get.go": """package main
        import ("io"; "net/http"; "os")
        func main() { for _, it := range os.Args[1:] {
            if reply, err := http.Get(it); err == nil { io.Copy(os.Stdout, reply.Body) } } }""",
    "get.py": """import sys, urllib.request
for it in sys.argv[1:]: print(urllib.request.urlopen(it).read().decode())""",
    "get.js": "process.argv.slice(2).map(it => fetch(it).then(it => it.text()).then(console.log))",
}
CLIENTS = {
    "curl": "curl -s",
    "wget": "wget -qO-",
    "python3": "python3 get.py",
    "node": "node get.js",
    "java": "java Get.java",
}


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, serving(Web) as server:
        for name in host_network_variables():
            patch.delenv(name)
        server.ca = tmp_path_factory.mktemp("ca") / "ca.pem"
        server.ca.write_bytes(server.authority.certificate)
        server.urls = f"https://{API}:{server.port}/ https://{CDN}:{server.port}/"
        yield server


def sandbox(options, web, **more):
    """API's TLS is opened, under our CA. CDN is a tunnel, to a server that `trust` names."""
    box = fumehood.Sandbox(
        **options,
        allow=[f"{API}:{web.port}", f"{CDN}:{web.port}"],
        credentials=[Credential(API, "x-api-key", "sk-test")],
        hosts=PINS,
        trust=[web.ca],
        timeout=200,
        **more,
    ).start()
    for name, text in FILES.items():
        box.files.write(name, text)
    return box


@pytest.mark.parametrize("program", [*CLIENTS, pytest.param("go", marks=pytest.mark.slow)])
def test_a_runtime_trusts_both_and_verifies(rich_options, web, program):
    if not shutil.which(program, path="/usr/bin:/usr/local/bin"):
        pytest.skip(f"there is no {program}")
    client = CLIENTS.get(program, "go run get.go")
    with sandbox(rich_options, web, env={"JAVA_TOOL_OPTIONS": "-Xshare:auto"}) as box:
        result = box.exec(f"{client} {web.urls}")
        assert result.stdout.count("hello") == 2, result
        box.update(trust=[])
        assert "hello" not in box.exec(f"{client} https://{CDN}:{web.port}/").stdout


def test_a_writable_root_has_them_for_programs_with_no_environment(options, web):
    found = [it for name, it in CLIENTS.items() if shutil.which(name, path="/usr/bin")]
    clients = [it for it in found if not it.startswith("node")]  # It may bring its own roots.
    with sandbox(options, web, sudo=True) as box:
        bare = "sudo env -i PATH=/usr/bin"
        for client in clients:
            result = box.exec(f"{bare} {client} {web.urls}")
            assert result.stdout.count("hello") == 2, (client, result)
        box.update(trust=[])
        assert box.exec(f"{bare} curl -s https://{CDN}:{web.port}/").exit_code == 60


@pytest.mark.skipif(not shutil.which("keytool"), reason="there is no keytool")
def test_javas_own_certificates_stay_and_ours_go(tmp_path, monkeypatch):
    root, own, first, second = (Authority().certificate for _ in range(4))
    roots, store = tmp_path / "roots", tmp_path / "cacerts"
    roots.write_bytes(root)
    keytool = ["keytool", "-keystore", store, "-storepass", "changeit", "-noprompt"]
    subprocess.run([*keytool, "-importcert", "-storetype", "JKS"], input=own, check=True)
    places = {"_ROOTS": [roots], "_JAVA_STORES": [store], "_ANCHORS": [], "_BROWSERS": []}
    for name, value in (places | {"_RECORD": str(tmp_path / "record")}).items():
        monkeypatch.setattr(trust, name, value)
    for extra in (first, b"", first, second):
        trust.install(str(tmp_path), extra, in_system=True)
    assert roots.read_bytes() == root + second
    listed = subprocess.check_output([*keytool, "-list", "-rfc"])
    assert sorted(trust._certificates(listed)) == sorted(trust._certificates(root + own + second))


def test_a_withdrawn_ca_leaves_no_store_for_java(tmp_path):
    for extra in (Authority().certificate, b""):
        trust.install(str(tmp_path), extra, in_system=False)
        assert (tmp_path / "java.p12").exists() == bool(extra)


MIRRORED = {
    "cargo": (
        ".cargo/config.toml",
        '[source.crates-io]\nreplace-with = "m"\n[source.m]\nregistry = "sparse+URL/"',
        "cargo init -q --name a && echo 'b = \"1\"' >>Cargo.toml && cargo fetch",
    ),
    "go": (".config/go/env", "GOPROXY=URL", "go mod download example.com/b@v1.0.0"),
    "mvn": (
        ".m2/settings.xml",
        "<settings><mirrors><mirror><mirrorOf>*</mirrorOf><url>URL</url></mirror></mirrors></settings>",
        "mvn -B a:b:1:c",
    ),
    "micromamba": (".condarc", "channel_alias: URL\nchannels: [a]", "micromamba search b"),
}


@pytest.mark.slow
@pytest.mark.parametrize("program", MIRRORED)
def test_a_tool_uses_the_hosts_private_mirror(options, web, program, tmp_path, monkeypatch):
    toolchains = sorted(glob.glob(os.path.expanduser("~/.rustup/toolchains/*/bin")))
    if not (
        found := shutil.which(program, path=":".join([*toolchains, "/usr/bin:/usr/local/bin"]))
    ):
        pytest.skip(f"there is no {program}")
    if program == "cargo" and int(subprocess.check_output([found, "-V"]).split(b".")[1]) < 68:
        pytest.skip("before 1.68, cargo cannot read an index over HTTP")
    name, text, command = MIRRORED[program]
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text(text.replace("URL", f"https://{CDN}:{web.port}/{program}"))
    monkeypatch.setattr(dial, "lookup", lambda name: ["127.0.0.1"] * (name == CDN))
    with fumehood.Sandbox(**options, toolchains=True, trust=[web.ca], timeout=200) as box:
        for variable in ("CARGO_HOME", "XDG_CONFIG_HOME", "GOPROXY", "GOENV"):
            monkeypatch.delenv(variable, raising=False)
        monkeypatch.setenv("HOME", str(tmp_path))
        box.update(allow="@dev")
        result = box.exec(f"PATH={os.path.dirname(found)}:$PATH; {command}")
    assert any(path.startswith(f"/{program}/") for _, path, _, _ in web.seen), result
