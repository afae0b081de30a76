"""The option `packages`, against an index on loopback."""

import asyncio
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from package_servers import (
    PASSWORD,
    PRIVATE,
    PUBLIC,
    USER,
    add_npm,
    add_source,
    add_wheel,
    serving_index,
    slow_in_containers,
    use_index,
)

import fumehood
from fumehood import ConfigError, Script
from fumehood.backends import registry
from fumehood.options import resolve
from fumehood.storage.kinds import PACKAGES

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    with serving_index(tmp_path_factory.mktemp("index")) as server:
        add_wheel(server, "top", requires=["below"], more={"top.bin": bytes(3 << 20)})
        add_wheel(server, "below")
        yield server


@pytest.fixture
def settings(backend, options, index, tmp_path, monkeypatch):
    """With an empty cache."""
    monkeypatch.setenv("FUMEHOOD_HOME", str(tmp_path / "home"))
    index.seen.clear()
    yield {**options, **index.settings}
    shutil.rmtree(PACKAGES.folder, ignore_errors=True)
    if backend not in ("native", "gvisor"):
        collect_garbage()


def collect_garbage():
    return asyncio.run(registry.get("docker").collect_garbage())


def test_requirements_are_read_as_people_write_them():
    def parsed(value):
        return list(resolve({"packages": value}).packages)

    assert parsed("pandas, numpy>=1, <3 a[b, c]") == ["pandas", "numpy>=1, <3", "a[b, c]"]
    assert parsed("\ufeffa\r\nNPM:@b/c@^2,a") == ["a", "npm:@b/c@^2"]
    whole = ["a >= 1; os_name == 'posix' and extra != 'x'", "a @ https://example.com/a.whl"]
    assert parsed(whole) == whole
    for bad in ("--index-url=x", "-r x", "./here", "npm:--global", "a\0", [3], "a" * 2000):
        with pytest.raises(ConfigError, match="packages must list requirements"):
            parsed(bad)
    with pytest.raises(ConfigError, match="login") as error:
        parsed("a @ https://me:hunter2@example.com/a.whl")
    assert "hunter2" not in str(error.value)


@slow_in_containers
def test_an_environment_is_built_once_and_cannot_be_changed(settings, index):
    async def use():
        return await fumehood.arun("import top; top.main()", **settings, packages=["top"])

    async def two_at_once():
        return await asyncio.gather(use(), use())

    assert [result.stdout for result in asyncio.run(two_at_once())] == ["top\n"] * 2
    assert index.seen.count("/simple/top/") == 1

    index.seen.clear()
    # The environment is larger than this disk.
    with fumehood.Sandbox(**settings, packages="top", disk="1m", preload=["below"]) as box:
        assert box.run("import sys; 'below' in sys.modules, 'top' in sys.modules").value == (
            "(True, False)"
        )
        assert box.exec("top; python -c 'import below; below.main()'").stdout == "top\nbelow\n"
        assert not box.exec("chmod u+w /.packages/top.py; echo >>/.packages/top.py").ok
        assert box.exec("echo >>top.py").ok
        result = box.exec(Script(f"import socket; socket.gethostbyname({PUBLIC!r})"))
        assert [attempt.allowed for attempt in result.network][:1] == [False]
    assert index.seen == []
    with pytest.raises(ConfigError, match="cannot preload 'absent'"):
        fumehood.run("pass", **settings, packages="top", preload="absent")


@slow_in_containers
def test_a_set_up_script_gets_nothing_of_the_users(settings, index, tmp_path):
    (data := tmp_path / "data").mkdir()
    (data / "canary").write_text("private")
    script = f"""
import os
os.makedirs("/workspace/python")
seen = [os.path.exists(path) for path in ({str(data)!r}, "/data")], os.environ.get("TOKEN")
open("/workspace/python/seen", "w").write(repr(seen))
os.symlink({str(data)!r}, "/workspace/node_modules")
os.symlink({str(data)!r}, "/workspace/python/outside")
open("/workspace/python/setuid", "w").close()
os.chmod("/workspace/python/setuid", 0o4755)
"""
    add_source(index, "nosy", script)
    mine = {"mounts": {data: "/data"}, "env": {"TOKEN": "secret"}}
    with fumehood.Sandbox(**settings, **mine, packages=["nosy"]) as box:
        assert box.exec("cat /.packages/seen").stdout == "([False, False], None)"
        assert box.exec("nosy; cat /data/canary; echo $TOKEN").stdout == "nosy\nprivatesecret\n"
        assert box.exec("cat /node_modules/canary /.packages/outside/canary").stdout == ""
    kept = {path.name: path for path in PACKAGES.folder.rglob("*")}
    assert not {"node_modules", "outside"} & set(kept)
    assert kept["setuid"].stat().st_mode & 0o7000 == 0


@slow
@pytest.mark.backends("native")
def test_a_set_is_refreshed_and_a_running_sandbox_keeps_its_own(settings, index):
    def command(*words):
        argv = [sys.executable, "-m", "fumehood", "image", *words]
        return subprocess.run(argv, capture_output=True, text=True)

    with fumehood.Sandbox(**settings, packages=["below>=0"]) as box:
        assert "below>=0" in command("ls").stdout
        assert "no package set has 'other'" in command("refresh", "other").stderr
        assert command("refresh", "Below").stdout == "Will install again: below>=0\n"
        index.seen.clear()
        assert fumehood.run("import below", **settings, packages=["below>=0"]).ok
        assert index.seen
        assert box.run("import below").ok
    command("prune", "--all")
    assert list(PACKAGES.folder.iterdir()) == []


@pytest.mark.backends("native")
def test_a_failed_install_gives_pips_reason_and_keeps_nothing(settings, tmp_path):
    with pytest.raises(ConfigError, match=r"^cannot install absent: .*satisfies the requirement"):
        fumehood.run("pass", **settings, packages=["absent"], audit=tmp_path / "audit")
    assert PUBLIC in (tmp_path / "audit").read_text()
    assert list(PACKAGES.folder.iterdir()) == []


@slow
@pytest.mark.backends("native")
def test_a_failed_build_gives_its_own_reason_in_one_line(settings, index):
    add_source(index, "broken", "raise RuntimeError('no \\x1b[2Jcompiler')")
    with pytest.raises(ConfigError, match=r"RuntimeError: no .*compiler") as error:
        fumehood.run("pass", **settings, packages=["broken"])
    assert str(error.value).isprintable()


@slow
@pytest.mark.backends("native")
def test_a_private_index_is_read_with_the_hosts_login(settings, index, monkeypatch):
    use_index(monkeypatch, f"https://{PRIVATE}:{index.port}")
    with pytest.raises(ConfigError, match="cannot install"):
        fumehood.run("pass", **settings, packages=["below"])
    use_index(monkeypatch, f"https://{USER}:{PASSWORD}@{PRIVATE}:{index.port}")
    add_source(index, "curious", f"import os; assert {PASSWORD!r} not in str(os.environ)")
    settings["backend"] = "auto"
    assert fumehood.run("import curious", **settings, packages=["curious"]).ok


@slow
def test_npm_packages_are_found_from_any_folder(settings, rich_options, index):
    add_npm(index, "@scope/kept")
    with fumehood.Sandbox(**settings | rich_options, packages=["npm:@scope/kept"]) as box:
        assert "@scope/kept" in box.run("require('@scope/kept')", language="javascript").value
        module = Script("import it from '@scope/kept'; console.log(it)", language="javascript")
        assert box.exec(module, cwd="/tmp").stdout == "@scope/kept\n"


@slow
@pytest.mark.backends("docker")
def test_an_image_without_npm_says_so(settings):
    with pytest.raises(ConfigError, match="has no npm; choose an `image`"):
        fumehood.run("pass", **settings, packages=["npm:any"])


@slow
@pytest.mark.backends("docker")
def test_gc_removes_an_image_once_its_build_has_gone(settings):
    with fumehood.Sandbox(**settings, packages=["below"]) as box:
        assert box.run("import below").ok
    (build,) = PACKAGES.folder.glob("*/*/")
    assert f"image fumehood-packages:{build.name}" not in collect_garbage()
    shutil.rmtree(build.parent)
    assert f"image fumehood-packages:{build.name}" in collect_garbage()


@slow
@pytest.mark.backends("docker")
def test_an_engine_that_shares_no_files_gets_the_environment(settings, testbed, tmp_path):
    """Over TCP, where a mount is refused. The engine listens in its own network namespace."""
    code = """
import fumehood, package_servers, pathlib, sys
with package_servers.serving_index(pathlib.Path(sys.argv[1])) as index:
    package_servers.add_wheel(index, "far")
    with fumehood.Sandbox(backend="docker", packages="far", **index.settings) as box:
        print(box.exec("far").stdout)
"""
    remote = {
        "DOCKER_HOST": "tcp://127.0.0.1:2376",
        "DOCKER_TLS_VERIFY": "1",
        "DOCKER_CERT_PATH": testbed("ENGINE_CERTS"),
    }
    command = ["nsenter", f"--net={testbed('ENGINE_NETNS')}", sys.executable, "-c", code, tmp_path]
    tests = Path(__file__).parent.parent
    printed = subprocess.check_output(command, env=os.environ | remote, cwd=tests, text=True)
    assert printed.strip() == "far"
