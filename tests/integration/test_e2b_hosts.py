"""E2B's API on other kinds of server: with containers, without root, and with slow clients."""

import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import e2b
import prometheus_client
import pytest
from e2b_code_interpreter import Sandbox
from e2b_sdk import envd, serving_e2b, variables
from network_servers import Web
from network_servers import serving as serving_web
from other_user import as_nobody, installed, needs_root  # noqa: F401
from support import eventually

from fumehood.backends import connect

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


def check_the_essentials(box):
    said = box.commands.run("id -un; id -gn; pwd; echo $HOME; umask; mkdir d").stdout
    assert said.split() == ["user", "user", "/home/user", "/home/user", "0022"]
    watcher = box.files.watch_dir("d")
    box.files.write("d/f", "text")
    assert [it.type.value for it in watcher.get_new_events()] == ["create", "chmod", "write"]
    (entry,) = box.files.list("d")
    assert (entry.owner, entry.group, entry.mode) == ("user", "user", 0o644)
    assert box.run_code("[open('d/f').read()]").results[0].json == ["text"]
    terminal, shown = box.pty.create(e2b.PtySize(rows=30, cols=100)), []
    box.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    terminal.wait(on_pty=shown.append)
    assert b"30 100" in b"".join(shown)
    assert box.get_metrics()[0].disk_total == 10 << 30
    box.pause(mode="filesystem")
    with box.connect().fork()[0] as fork:
        assert fork.commands.run("cat ~/d/f; id -un").stdout == "textuser\n"


@pytest.mark.backends("docker", "runsc")
def test_a_template_names_an_image_of_the_hosts_engine(backend, testbed, tmp_path):
    (config := tmp_path / "config.toml").write_text(f'[templates.a]\nimage = "{testbed("IMAGE")}"')
    flags = [
        "--backend",
        "docker",
        "--config",
        config,
        *["--runtime", "runsc"] * (backend == "runsc"),
    ]
    with serving_e2b(tmp_path, *flags) as server:
        with Sandbox.create("a", api_key=server.new_key("plain")) as box:
            assert box.commands.run("gcc --version").exit_code == 0
            check_the_essentials(box)
        with Sandbox.create() as box:
            assert box.pause() and box.connect().run_code("1 + 1").text == "2"
            assert box.commands.run("command -v gcc || id -un").stdout == "user\n"


@needs_root
@pytest.mark.backends("native")
def test_a_server_that_is_not_root(installed, as_nobody, monkeypatch):  # noqa: F811
    (site,) = installed.glob("venv/lib/*/site-packages")
    shutil.copytree(Path(prometheus_client.__file__).parent, site / "prometheus_client")
    words = [as_nobody.pop("python"), "-m", "fumehood", "serve", "--port", "0"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True, **as_nobody) as process:
        try:
            banner = "".join(process.stdout.readline() for _ in range(3))
            url, key = (re.search(f"E2B_API_{it}=(\\S+)", banner)[1] for it in ("URL", "KEY"))
            for name, value in variables(SimpleNamespace(url=url, key=key)).items():
                monkeypatch.setenv(name, value)
            with Sandbox.create(lifecycle={"on_timeout": "pause"}) as box:
                check_the_essentials(box)
                with pytest.raises(e2b.SandboxException, match="mode='filesystem'"):
                    box.pause()
                box.set_timeout(0)
                eventually(lambda: box.get_info().state == "paused")
                assert box.connect().files.read("d/f") == "text"
        finally:
            process.terminate()


@pytest.mark.backends("native")
def test_a_rules_header_is_added_outside_and_never_stored(tmp_path):
    with serving_web(Web) as web:
        where = f"api.test:{web.port}"
        (trusted := tmp_path / "ca.pem").write_bytes(web.authority.certificate)
        flags = ["--allow", where, "--hosts", "api.test=127.0.0.1", "--trust", trusted]
        flags.append("--no-sudo")  # Which would first copy the host's system.
        rules = {where: [{"transform": {"headers": {"X-Key": "canary-1234"}}}]}
        with serving_e2b(tmp_path, *flags), Sandbox.create(network={"rules": rules}) as box:
            fetch = f"import urllib.request as u; u.urlopen('https://{where}/').status"
            assert box.run_code(fetch).text == "200"
            assert "canary" not in box.commands.run("env").stdout
            stored = [it for it in (tmp_path / "home").rglob("*") if it.is_file()]
            assert stored and not [it for it in stored if b"canary-1234" in it.read_bytes()]
            box.update_network({})
            assert box.run_code(fetch).text == "200"
        assert [it[2].get("x-key") for it in web.seen] == ["canary-1234", None]


@pytest.mark.backends("native")
def test_a_client_that_reads_nothing_holds_its_command_up_and_no_memory(tmp_path):
    script = "head -c 400000000 /dev/zero; touch done"
    start = connect.frame({"process": {"cmd": "sh", "args": ["-c", script]}})
    with serving_e2b(tmp_path, "--no-sudo") as server, Sandbox.create() as box:

        def resident():
            status = Path(f"/proc/{server.process.pid}/status").read_text()
            return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10

        before = resident()
        with envd(server, box).stream("POST", "/process.Process/Start", content=start):
            box.commands.run("head -c 20000000 /dev/zero; sleep 2; ! test -e done")
        eventually(lambda: box.files.exists("done"), 120)
        assert resident() - before < 100 << 20
