"""Package managers, git and a database client, with verification on and nothing set inside."""

import os
import re
import shutil
import socket
import subprocess

import pytest
import uv
from package_servers import (
    PASSWORD,
    PRIVATE,
    PUBLIC,
    USER,
    add_deb,
    add_npm,
    add_source,
    add_wheel,
    serving_index,
    slow_in_containers,
    use_index,
    wheel,
)
from support import eventually

import fumehood
from fumehood import Credential, Script
from fumehood.firewall import presets

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    with serving_index(tmp_path_factory.mktemp("index")) as server:
        yield server


@pytest.fixture(scope="module")
def shared(rich_options, index):
    mounts = {uv.find_uv_bin(): "/opt/uv"}
    with fumehood.Sandbox(**rich_options, **index.settings, mounts=mounts, timeout=100) as box:
        yield box


@pytest.fixture(params=["public", "private"])
def route(request):
    return request.param


@pytest.fixture
def origin(route, index, monkeypatch):
    """The host's tools point here. The private one refuses all who lack the credential."""
    origin = f"https://{PRIVATE if route == 'private' else PUBLIC}:{index.port}"
    use_index(monkeypatch, origin)
    index.seen.clear()
    return origin


def logins(origin):
    return [Credential.basic(PRIVATE, USER, PASSWORD)] if PRIVATE in origin else []


@pytest.fixture
def box(shared, origin):
    shared.network.update(allow=["@pip", "@npm"], credentials=logins(origin))
    return shared


def output(box, command):
    result = box.exec(command)
    assert result.ok, (result.stdout, result.stderr, result.network)
    return result.stdout


@slow_in_containers
@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("pip install", "plain"),
        ("/opt/uv pip install", "quick"),
        pytest.param("python -m pip install --user", "own", marks=slow),
    ],
)
def test_what_is_installed_can_be_imported_and_run(box, index, route, command, name):
    name += route
    add_wheel(index, name)
    assert "ModuleNotFoundError" in str(box.run(f"kept = 1; import {name}").error)
    output(box, f"{command} {name}")
    assert box.run(f"import {name}; {name}.main(); kept").stdout == f"{name}\n"
    assert output(box, Script(f"import {name}; {name}.main()")) == f"{name}\n"
    assert output(box, f"{name}; python3 -c 'import {name}; {name}.main()'") == f"{name}\n" * 2


@slow_in_containers
def test_npm_installs_scoped_and_unscoped_packages(box, index, route):
    names = [route, f"@scope/{route}"]
    for name in names:
        add_npm(index, name)
    code = f"{names}.map(name => require(name)).join(' ')"
    assert box.run(code, language="javascript").error
    output(box, f"npm install {' '.join(names)}")
    assert " ".join(names) in box.run(code, language="javascript").value
    assert {f"/npm/@scope%2f{route}", f"/npm/@scope/{route}/-/it-1.0.0.tgz"} <= set(index.seen)


@slow
@pytest.mark.parametrize("route", ["public"])
def test_npm_installs_globally(box, index):
    add_npm(index, "everywhere")
    assert "everywhere@1.0.0" in output(box, "npm install -g everywhere && npm list -g")


@slow
@pytest.mark.parametrize("route", ["public"])
@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("bypip", "python -m venv .venv && .venv/bin/pip install bypip"),
        ("byuv", "/opt/uv venv && /opt/uv pip install byuv"),
    ],
    ids=["pip", "uv"],
)
@pytest.mark.backends("native", "docker", "gvisor")
def test_an_environment_of_the_codes_own_gets_the_install(box, index, name, command):
    add_wheel(index, name)
    output(box, f"mkdir own-{name} && cd own-{name} && {command}")
    assert output(box, f"own-{name}/.venv/bin/{name}") == f"{name}\n"
    assert "ModuleNotFoundError" in box.exec(f"python -c 'import {name}'").stderr


@slow
@pytest.mark.parametrize("image", ["default", "busybox"])
@pytest.mark.backends("docker", "runsc")
def test_an_image_without_pip_is_lent_one(options, index, testbed, image):
    add_source(index, "built", "pass")
    chosen = {"image": testbed("BUSYBOX_IMAGE")} if image == "busybox" else {}
    install = (
        "import subprocess, sys; subprocess.run([sys.executable, '-m', 'pip', 'install', 'built'])"
    )
    with fumehood.Sandbox(**options, **chosen, **index.settings, allow="@pip", timeout=100) as box:
        result = box.run(f"{install}\nimport built; built.main()")
        assert result.stdout.endswith("\nbuilt\n"), result


@slow
def test_a_wheel_of_200m_installs_or_names_the_limit(options, index, tmp_path):

    path = tmp_path / "large-1.0-py3-none-any.whl"
    path.write_bytes(wheel("large", more={"large.bin": bytes(200_000_000)}))
    settings = {**options, **index.settings, "allow": "@pip", "timeout": 100}
    with fumehood.Sandbox(**settings) as box:
        box.files.upload(path, path.name)
        assert output(box, f"pip install -q {path.name} && large") == "large\n"
    with fumehood.Sandbox(**settings, disk="64m", mounts={path: f"/opt/{path.name}"}) as box:
        result = box.exec(f"pip install -q /opt/{path.name}")
        assert (result.ok, result.limit) == (False, "disk"), result


@slow_in_containers
def test_git_clones(box, index, origin, route, tmp_path):
    index.git = tmp_path
    (tmp_path / "file").write_text("cloned")
    git = "git -c user.name=Test -c user.email=test@example.com -c commit.gpgsign=false"
    commands = f"git init -q && git add file && {git} commit -qm first"
    subprocess.run(commands, shell=True, cwd=tmp_path, check=True)
    clone = f"git clone -q {origin}/repo.git {route} && cat {route}/file"
    box.network.update(allow=[origin])
    if logins(origin):
        box.network.update(credentials=[])
        assert "403" in box.exec(clone).stderr
        box.network.update(credentials=logins(origin))
    assert output(box, clone) == "cloned"


@slow
@pytest.mark.backends("docker", "runsc")
def test_apt_installs(options, testbed, index, origin, route, tmp_path, monkeypatch):
    add_deb(index, route)
    source = f"deb [trusted=yes] {origin}/{route} /"
    (tmp_path / "sources.list").write_text(source)
    monkeypatch.setattr(presets, "APT_FOLDER", str(tmp_path))
    as_root = {"image": testbed("BASE_IMAGE"), "user": "root", "readonly_root": False}
    network = {**index.settings, "allow": "@apt", "credentials": logins(origin)}
    with fumehood.Sandbox(**options, **as_root, **network, timeout=100) as box:
        output(box, f"rm -f /etc/apt/sources.list.d/*; echo '{source}' >/etc/apt/sources.list")
        output(box, f"apt-get update && apt-get install -y {route}")
        assert output(box, f"cat /opt/{route}") == route


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    """The port of a real server, and a folder with its client and all that the client loads."""
    if not (client := shutil.which("redis-cli")):
        pytest.skip("redis-cli is missing: as root, run scripts/engines start")
    folder = tmp_path_factory.mktemp("redis")
    for path in [client, *re.findall(r"/\S+", subprocess.check_output(["ldd", client], text=True))]:
        shutil.copy(path, folder)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    # One program is the server and this tool, by its name. Only the tool comes with no service.
    program = shutil.which("redis-check-rdb")
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(
        command, executable=program, cwd=folder, stdout=subprocess.PIPE
    ) as server:
        try:
            eventually(lambda: b"Ready to accept" in server.stdout.readline())
            yield port, folder
        finally:
            server.kill()


@slow_in_containers
def test_a_database_client_needs_no_proxy(shared, redis, backend):
    port, folder = redis
    shared.files.upload(folder, "redis")
    (loader,) = (name for name in os.listdir(folder) if name.startswith("ld-"))
    client = f"redis/{loader} --library-path redis redis/redis-cli -h {PUBLIC} -p {port}"
    shared.network.update(allow=[PRIVATE], credentials=[])
    assert "Could not connect" in shared.exec(f"{client} ping").stderr
    shared.network.update(allow=[f"{PUBLIC}:{port}"])
    assert output(shared, f"{client} set key {backend} && {client} get key") == f"OK\n{backend}\n"
