"""E2B's own SDKs against our server: the control plane, and the table of what works."""

import inspect
import json
import os
import re
import shutil
import signal
import socket
import subprocess
from datetime import UTC, datetime, timedelta
from pathlib import Path

import e2b
import e2b_code_interpreter
import pytest
from e2b import Sandbox, SandboxQuery, SandboxState
from e2b_sdk import serving_e2b, variables
from network_servers import Web
from network_servers import serving as serving_web
from server_process import ok
from support import eventually

pytestmark = [
    pytest.mark.backends("native"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]

HERE = Path(__file__).parent
CONFIG = """
[templates.Small]
memory = "256m"
env = { FROM = "template" }
setup = ["echo ran >> ~/setup"]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("e2b")
    (folder / "config.toml").write_text(CONFIG)
    with serving_e2b(folder, "--config", folder / "config.toml") as server:
        yield server


def seconds_left(box):
    return (box.get_info().end_at - datetime.now(UTC)).total_seconds()


def stored(server):
    return {it["id"]: it["state"] for it in ok(server.client().get("/v1/sandboxes"))["sandboxes"]}


def test_create_connect_and_kill(server):
    box = Sandbox.create("small", timeout=1000, metadata={"a": "b"}, cpu_count=2)
    info = box.get_info()
    assert (info.template_id, info.memory_mb, info.cpu_count) == ("small", 256, 2)
    assert (info.state, info.metadata, info.allow_internet_access) == ("running", {"a": "b"}, False)
    again = Sandbox.connect(box.sandbox_id, timeout=100)
    assert again.commands.run("echo $FROM; cat setup").stdout == "template\nran\n"
    assert 800 < seconds_left(box) <= 1000
    box.connect(timeout=2000)
    assert seconds_left(box) > 1800
    box.set_timeout(500)
    assert seconds_left(box) <= 500

    (sample,) = box.get_metrics()
    assert 0 < sample.mem_used < sample.mem_total == 256 << 20 and sample.disk_total == 10 << 30
    assert box.get_metrics(end=datetime.now(UTC) - timedelta(hours=1)) == []

    waiting = box.commands.run("sleep 600", background=True)
    assert box.is_running() and box.kill() and not box.kill() and not box.is_running()
    for call in (waiting.wait, lambda: box.commands.run("true"), lambda: box.files.read("setup")):
        with pytest.raises(e2b.TimeoutException):
            call()
    with pytest.raises(e2b.SandboxNotFoundException):
        box.connect()
    with pytest.raises(e2b.SandboxException, match="'smal' was not found; did you mean"):
        Sandbox.create("smal")
    with pytest.raises(e2b.AuthenticationException):
        Sandbox.create(api_key="e2b_00")
    first, second = (Sandbox.create(idempotency_key="once") for _ in range(2))
    assert first.sandbox_id == second.sandbox_id and first.kill()


def test_listing_filters_and_pages(server):
    mark = {"a b&=%41": "é +%20"}
    boxes = [Sandbox.create(metadata={**mark, "n": str(n)}) for n in range(3)]
    ids = [it.sandbox_id for it in boxes]
    boxes[1].pause()

    def listed(order=None, **query):
        pages, found = Sandbox.list(SandboxQuery(**{"metadata": mark, **query}), 2, order=order), []
        while pages.has_next:
            found.append([ids.index(it.sandbox_id) for it in pages.next_items()])
        assert pages.next_token is None
        return found

    assert listed() == [[2, 1], [0]] and listed("asc") == [[0, 1], [2]]
    assert listed(state=[SandboxState.PAUSED]) == listed(metadata={"n": "1"}) == [[1]]
    assert listed(started_after=boxes[1].get_info().started_at) == [[2, 1]]
    assert listed(template="small") == [[]]
    assert all(it.kill() for it in boxes)


def test_a_pause_keeps_processes_unless_it_is_told_not_to(server):
    with Sandbox.create() as box:
        box.files.write("f", "kept")
        sleeper = box.commands.run("sleep 600", background=True, timeout=0)
        assert box.pause() and not box.beta_pause() and not box.is_running()
        with pytest.raises(e2b.TimeoutException, match="paused"):
            box.commands.run("true")
        assert [it.pid for it in box.connect().commands.list()] == [sleeper.pid]
        box.pause(mode="filesystem")
        assert box.get_info().state == "paused"
        assert box.connect().commands.list() == [] and box.files.read("f") == "kept"


def test_a_timeout_kills_or_pauses(server):
    doomed = Sandbox.create(timeout=1)
    box = Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    box.set_timeout(0)
    eventually(lambda: stored(server)[box.sandbox_id] == "paused")
    assert box.commands.run("echo woken").stdout == "woken\n" and seconds_left(box) > 100
    box.pause()
    box.set_paused_retention(3600)
    assert box.get_info().lifecycle["paused_retention"] == 3600
    box.set_paused_retention(1)
    eventually(lambda: not {doomed.sandbox_id, box.sandbox_id} & stored(server).keys())


def test_a_sandbox_that_our_own_api_resumes_is_not_taken_for_overdue(server):
    with Sandbox.create() as box:
        box.pause()
        listed = ok(server.client().get("/v1/sandboxes"))["sandboxes"]
        name = next(it["name"] for it in listed if it["id"] == box.sandbox_id)
        ok(server.client().post(f"/v1/sandboxes/{name}/resume"))
        box.set_paused_retention(3600)
        assert box.commands.run("sleep 0.2; echo here").stdout == "here\n"


def test_snapshots_and_forks(server):
    with Sandbox.create("small") as box:
        box.files.write("f", "1")
        first, older = box.create_snapshot(), box.create_snapshot("named")
        box.files.write("f", "2")
        named = box.create_snapshot("named")
        pages = box.list_snapshots(limit=1)
        assert [pages.next_items(), pages.next_items()] == [[named], [first]] and not pages.has_next
        assert Sandbox.list_snapshots(name="named").next_items() == [named] != [older]
        with pytest.raises(e2b.SandboxException, match=r"501.*memory"):
            box.create_snapshot(mode="full")
        a, b = box.fork(count=2)
        a.files.write("f", "3")
        assert [it.files.read("f") for it in (box, a, b)] == ["2", "3", "2"]
        assert a._envd_access_token != b._envd_access_token and a.kill() and b.kill()
    for reference, text in ((first.snapshot_id, "1"), ("named", "2")):
        with Sandbox.create(reference) as copy:
            assert copy.commands.run("cat f setup; echo $FROM").stdout == f"{text}ran\ntemplate\n"
        assert Sandbox.delete_snapshot(reference) and not Sandbox.delete_snapshot(reference)


def test_network_rules_hold_under_the_keys_ceiling(server):
    with serving_web(Web) as web, serving_web(Web) as beyond:
        key = server.new_key("net", "--allow", f"127.0.0.1:{web.port}")

        def reaches(box, where=web):
            fetch = f"import urllib.request as u; u.urlopen('http://127.0.0.1:{where.port}/')"
            return "yes" in box.commands.run(f'python3 -c "{fetch}" && echo yes; true').stdout

        with Sandbox.create(api_key=key) as box:
            assert reaches(box) and not reaches(box, beyond)
            for rules, expected in (
                ({"deny_out": ["127.0.0.0/8"]}, False),
                ({"deny_out": ["127.0.0.0/8"], "allow_out": ["127.0.0.1"]}, True),
                ({"allow_internet_access": False}, False),
                ({"deny_out": [e2b.ALL_TRAFFIC], "allow_out": ["127.0.0.1"]}, True),
            ):
                box.update_network(rules)
                assert reaches(box) == expected, rules
            assert not reaches(box, beyond) and beyond.seen == []
            assert box.get_info().network["allow_out"] == ["127.0.0.1"]
            with pytest.raises(e2b.SandboxException, match="beyond this key"):
                box.update_network({"allow_out": [f"127.0.0.1:{beyond.port}"]})
        with Sandbox.create(api_key=key, allow_internet_access=False) as box:
            assert not reaches(box)
        with Sandbox.create() as box:  # The server's own key has no network.
            assert not reaches(box)


def test_sandboxes_and_their_deadlines_outlive_the_server(server):
    running, paused, doomed = (Sandbox.create(envs={"A": "kept"}) for _ in range(3))
    for box in (running, paused):
        box.files.write("f", "kept")
    paused.pause()
    doomed.set_timeout(2)
    server.stop(signal.SIGKILL)
    server.start()
    eventually(lambda: doomed.sandbox_id not in stored(server))
    assert [it.get_info().state for it in (running, paused)] == ["running", "paused"]
    for box in (running, paused.connect()):
        assert box.commands.run("cat f; echo $A").stdout == "keptkept\n" and box.kill()


def test_bad_requests_are_refused_and_make_nothing(server):
    api, before = server.client(), stored(server)
    odd = [True, -1, 1.5, 10**30, "\0\ud800", [[]], {"\0=": 1}, {"\0=": "\ud800" * 70_000}]
    names = "templateID timeout cpuCount memoryMB metadata envVars network pausedRetentionSeconds"
    bodies = [{name: it} for name in names.split() for it in odd]
    bodies += [{"network": {name: it}} for name in ("allowOut", "denyOut", "rules") for it in odd]
    bodies += [{"network": {"allowOut": [it]}} for it in (*odd, "1.2.3.4/99", "@pip")]
    for body in bodies:
        answer = api.post("/v2/sandboxes", content=json.dumps(body))
        assert 400 <= answer.status_code == answer.json()["code"] < 500, str(body)[:200]
    for name in ("state", "order", "limit", "nextToken", "startedAfter"):
        assert api.get("/v2/sandboxes", params={name: "é"}).status_code == 400
    assert stored(server) == before


def table():
    """{"Class.method": "yes", "partly" or "501"}, from the docs."""
    text = (HERE.parent.parent / "docs/reference/e2b-api.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| (`.*?) \| (yes|partly|501) \|", text, re.M)
    return {f"{a}.{it}": c for a, b, c in rows for it in re.findall(r"`(\w+)`", b)}


def test_the_table_has_every_method_of_the_sdks(server):
    with e2b_code_interpreter.Sandbox.create() as box:
        classes = [type(it) for it in (box, box.commands, box.pty, box.files, box.git)]
    classes += [e2b.CommandHandle, e2b.WatchHandle, e2b.SandboxPaginator, e2b.SnapshotPaginator]
    classes += [e2b.Template, e2b.Volume, e2b.Secret]
    methods = {
        f"{kind.__name__}.{name}"
        for kind in classes
        for name in dir(kind)
        if name[0] != "_" and inspect.isroutine(getattr(kind, name))
    }
    # These only build a description, and send nothing.
    methods -= {
        "Secret.fill",
        "Secret.iam_token",
        *(f"Template.{it}" for it in dir(e2b.TemplateBase)),
    }
    assert methods == set(table())
    tests = "".join(it.read_text() for it in HERE.glob("test_e2b_*.py"))
    works = [name for name, verdict in table().items() if verdict != "501"]
    assert [it for it in works if f".{it.partition('.')[2]}(" not in tests] == []


def test_what_is_not_served_says_so(server):
    for asked in (
        {"mcp": {"example": {}}, "template": "base"},
        {"volume_mounts": {"/data": "name"}},
        {"network": {"allow_public_traffic": True}},
    ):
        with pytest.raises(e2b.SandboxException, match="501: fumehood does not serve"):
            Sandbox.create(**asked)
    with pytest.raises(Exception, match="fumehood does not serve"):
        e2b.Template.delete("base")
    volume = e2b.Volume("id", "name", token=server.key)
    given = {
        "template": e2b.Template().from_base_image(),
        "build_info": e2b.BuildInfo("id", "build", "name", "name"),
    }
    for name in (it for it, verdict in table().items() if verdict == "501"):
        kind, method = name.split(".")
        if kind == "Sandbox":  # Those of MCP, which only a sandbox made with it has.
            continue
        call = getattr(volume if kind == "Volume" else getattr(e2b, kind), method)
        needed = [
            given.get(it.name, "name")
            for it in inspect.signature(call).parameters.values()
            if it.kind == it.POSITIONAL_OR_KEYWORD and (it.default is it.empty or it.name == "name")
        ]
        with pytest.raises(Exception, match="fumehood does not serve"):
            call(*needed).next_items()


@pytest.mark.slow
def test_the_javascript_sdks(server, tmp_path):
    if not shutil.which("npm"):
        assert not os.environ.get("FUMEHOOD_TEST_REQUIRE_ENGINES"), "npm is missing"
        pytest.skip("needs npm")
    version = subprocess.check_output(["node", "-p", "process.versions.node"], text=True)
    # The newest that this Node can run.
    is_new = tuple(map(int, version.split(".")[:2])) >= (22, 19)
    core, interpreter = ("2.62.1", "2.9.1") if is_new else ("2.52.0", "2.8.0")
    install = ["npm", "install", "--prefix=.", "--ignore-scripts", "--no-audit", "--no-fund"]
    packages = [f"e2b@{core}", f"@e2b/code-interpreter@{interpreter}"]
    subprocess.run([*install, *packages], cwd=tmp_path, check=True, timeout=600)
    script = shutil.copy(HERE / "e2b_sdk.mjs", tmp_path)
    env = {"PATH": os.environ["PATH"], **variables(server)}
    done = subprocess.run(["node", script], env=env, capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stdout) == (0, "all passed\n"), done.stderr


@pytest.mark.backends("native", "docker", "gvisor")
@pytest.mark.slow("docker", "gvisor")
def test_an_upload_that_a_kill_cut_short_leaves_nothing(options, tmp_path):
    flags = [word for name, it in options.items() for word in (f"--{name}", it)]
    with serving_e2b(tmp_path, *flags) as server:
        box = Sandbox.create()
        find = "find ~ /workspace -name '.fumehood-partial-*' -type f"
        with socket.create_connection(("127.0.0.1", server.port)) as client:
            client.sendall(
                "POST /files?path=/workspace/deep/a HTTP/1.1\r\nHost: localhost\r\n"
                f"E2b-Sandbox-Id: {box.sandbox_id}\r\nX-Access-Token: {box._envd_access_token}\r\n"
                "Content-Length: 100\r\n\r\nthe start".encode()
            )
            eventually(lambda: box.commands.run(find).stdout)
            server.stop(signal.SIGKILL)
        server.start()
        assert (
            Sandbox.connect(box.sandbox_id).commands.run(find.removesuffix("-type f")).stdout == ""
        )
        box.kill()
