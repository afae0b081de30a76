"""What the console needs of the server: its files, terminal, streams, zip files and the diff."""

import base64
import io
import json
import zipfile
from contextlib import asynccontextmanager, closing

import aiohttp
import pytest
from server_process import ok, serving
from support import eventually

from fumehood.server import bodies
from fumehood.server.api import archives
from fumehood.server.console import terminal
from fumehood.wire import tree
from fumehood.wire.frames import ProtocolError

pytestmark = pytest.mark.backends("native")

BOX = "/v1/sandboxes/work"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("server")) as server:
        ok(server.client().post("/v1/sandboxes", json={"name": "work"}))
        yield server
    log = (server.folder / "log").read_text()
    assert server.key not in log and server.key.encode().hex() not in log


def shell(api, command):
    result = ok(api.post(f"{BOX}/exec", json={"command": command}))
    assert result["ok"], result
    return result["stdout"]


@asynccontextmanager
async def attached(server, key, protocol=terminal.PROTOCOL, name="work", **keywords):
    protocols = [protocol, terminal.KEY_PREFIX + key.encode().hex()]
    url = f"{server.url}/console/terminal/{name}"
    async with (
        aiohttp.ClientSession() as session,
        session.ws_connect(url, protocols=protocols, **keywords) as socket,
    ):
        yield socket


async def read_until(socket, wanted):
    seen = b""
    while wanted not in seen:
        if (data := (await socket.receive(timeout=60)).data) != "live":
            seen += data
            await socket.send_str("shown")
    return seen


async def ending_of(socket):
    return [it.data async for it in socket if type(it.data) is str and it.data != "live"]


def test_the_page_is_served_under_a_strict_policy(server):
    assert server.process.stdout.readline() == f"# The console is at {server.url}/console/\n"
    nobody = server.client(None)
    page = nobody.get("/", follow_redirects=True)
    assert page.url.path == "/console/" and 'src="app.js"' in page.text
    policy = page.headers["Content-Security-Policy"].split("; ")
    assert {"default-src 'none'", "script-src 'self'", "frame-ancestors 'none'"} <= set(policy)
    script = nobody.get("/console/vendor/xterm.mjs")
    assert script.headers["Content-Type"].startswith("text/javascript")
    assert "Permission is hereby granted" in nobody.get("/console/vendor/xterm.LICENSE").text
    for path in ("..%2fterminal.py", "vendor", "nosuch.js"):
        assert nobody.get(f"/console/{path}").status_code == 404
    assert nobody.get("/console/", headers={"Host": "example.com"}).status_code == 421


async def test_the_terminal_wants_its_key_origin_and_host(server):
    for status, key, keywords in (
        (401, "wrong", {}),
        (404, server.new_key("other"), {}),
        (403, server.key, {"origin": "http://example.com"}),
        (403, server.key, {"origin": "null"}),
        (421, server.key, {"headers": {"Host": "example.com"}}),
        (400, server.key, {"protocol": "unknown"}),
    ):
        with pytest.raises(aiohttp.WSServerHandshakeError) as refused:
            async with attached(server, key, **keywords):
                pass
        assert refused.value.status == status
    async with attached(server, server.key, origin=server.url) as socket:
        assert socket.protocol == terminal.PROTOCOL
        await socket.send_str("31 97")
        await socket.send_bytes(b"stty size\n")
        await read_until(socket, b"31 97")
        await socket.send_bytes(b"exit 3\n")
        assert await ending_of(socket) == ["the shell ended with code 3"]


async def test_output_waits_for_the_page_and_the_shell_outlasts_it(server):
    api, count = server.client(), "cat /proc/[0-9]*/comm 2>/dev/null | grep -cx yes || true"
    async with attached(server, server.key) as socket:
        await socket.send_bytes(b"yes\n")
        await read_until(socket, b"y\r\ny\r\n")
        for _ in range(terminal.MAX_UNSHOWN):
            await socket.receive_bytes(timeout=60)
        with pytest.raises(TimeoutError):
            await socket.receive_bytes(timeout=0.5)
        await socket.send_str("shown")
        await socket.receive_bytes(timeout=60)

    async with attached(server, server.key) as asleep:
        await read_until(asleep, b"y\r\ny\r\n")
        async with attached(server, server.key) as socket:
            assert await ending_of(asleep) == ["another page has taken over the shell"]

    async with attached(server, server.key) as socket:
        assert shell(api, count) == "1\n"
        await socket.send_str("end")
        assert await ending_of(socket) == ["the shell was ended"]
    assert shell(api, count) == "0\n"

    async with attached(server, server.key) as socket:
        await socket.send_str("0 -1")
        assert await ending_of(socket) == ["a message made no sense; reload the page"]


@pytest.mark.timing
async def test_a_page_is_shown_the_latest_output_and_only_it_keeps_a_sandbox_awake(server):
    api, box = server.client(), "/v1/sandboxes/idle"
    ok(api.post("/v1/sandboxes", json={"name": "idle"}))
    async with attached(server, server.key, name="idle") as socket:
        await socket.send_bytes(b"seq 100000; echo $((6 * 7))th\n")
        await read_until(socket, b"42th")
    async with attached(server, server.key, name="idle") as socket:
        seen = await read_until(socket, b"42th")
        assert terminal.MAX_REPLAYED - 1000 < len(seen) < terminal.MAX_REPLAYED + 1000
        ok(api.patch(box, json={"idle_timeout": 2}))
        await socket.send_bytes(b"sleep 2.5; echo $((7 * 7))th\n")
        await read_until(socket, b"49th")
    eventually(lambda: "idle for" in str(ok(api.get(box))["reason"]))


@pytest.mark.parametrize("route", ["exec", "run"])
def test_output_is_streamed_and_a_hang_up_stops_the_code(server, route):
    api = server.client()

    def streaming(script, **more):
        asked = {"command": script} if route == "exec" else {"code": script, "language": "bash"}
        return api.stream("POST", f"{BOX}/{route}/stream", json=asked | more)

    script = r"echo one; until rm go 2>/dev/null; do sleep 0.05; done; printf '\377' >&2; false"
    with streaming(script, timeout="2m") as response:
        lines = map(json.loads, response.iter_lines())
        assert response.headers["Content-Type"] == "application/x-ndjson"
        assert next(lines) == {"output": {"stream": "stdout", "text": "one\n"}}
        shell(api, "touch go")
        second, last = lines
    assert second["output"]["stream"] == "stderr"
    assert base64.b64decode(second["output"]["base64"]) == b"\xff"
    assert (last["result"]["exit_code"], last["result"]["stdout"]) == (1, "one\n")

    with streaming("sleep 999", timeout=0.2) as response:
        assert json.loads(response.read().splitlines()[-1])["result"]["status"] == "timeout"
    with streaming("true", timeout="soon") as response:
        assert response.status_code == 400

    count = "cat /proc/[0-9]*/comm 2>/dev/null | grep -cx tail || true"
    with streaming("tail -f /etc/passwd", timeout="5m") as response:
        next(lines := response.iter_lines())
        assert shell(api, count) == "1\n"
    eventually(lambda: shell(api, count) == "0\n")

    with streaming("echo up; sleep 999", timeout="5m") as response:
        next(lines := map(json.loads, response.iter_lines()))
        ok(api.post(f"{BOX}/stop"))
        assert [it["error"]["error"] for it in lines] == ["not_running"]
    ok(api.post(f"{BOX}/start"))


def test_a_streamed_command_takes_what_exec_does_and_has_no_cap(server):
    asked = {"command": "cat - given; echo $A $PWD; seq 300000", "stdin": "in\n", "cwd": "in"}
    asked |= {"files": {"in/given": "file\n"}, "env": {"A": "a"}}
    response = server.client().post(f"{BOX}/exec/stream", json=asked)
    *pieces, last = map(json.loads, response.iter_lines())
    numbers = "".join(f"{it + 1}\n" for it in range(300_000))
    assert "".join(it["output"]["text"] for it in pieces) == f"in\nfile\na /workspace/in\n{numbers}"
    assert last["result"]["ok"] and last["result"]["truncated"]
    shell(server.client(), "rm -r in")


def test_a_zip_file_has_no_link_and_no_name_that_leads_out(server):
    api = server.client()
    shell(
        api,
        r"mkdir -p d/empty; cd d; seq 200000 >large; ln -s /etc/passwd link; mkfifo pipe;"
        "chmod +x large;"
        r"echo a >'..\up'; echo b >'.._up'; echo c >'.. '; echo d >$(printf 'x\377')",
    )
    archive = zipfile.ZipFile(io.BytesIO(api.get(f"{BOX}/files/zip?path=d").content))
    names = sorted(it.partition("~")[0] for it in archive.namelist())
    assert names == [
        f"d/{it}" for it in ("", ".._", ".._up", ".._up", "empty/", "large", "link", "x\ufffd")
    ]
    assert archive.read("d/large").decode() == "".join(f"{it + 1}\n" for it in range(200_000))
    assert archive.read("d/link") == b"/etc/passwd"
    modes = [archive.getinfo(f"d/{it}").external_attr >> 16 for it in ("large", "link")]
    assert modes == [0o100755, 0o100644]
    for path, error in (("d/large", "ENOTDIR"), ("nosuch", "ENOENT"), ("/etc", "denied")):
        assert api.get(f"{BOX}/files/zip", params={"path": path}).json()["error"] == error
    shell(api, "rm -r d")


def test_a_zip_file_is_bounded_whatever_the_guest_sends(monkeypatch):
    def record(kind, depth, name=b"a", payload=b""):
        return tree.HEADER.pack(kind, depth, 0, len(name), -1, len(payload)) + name + payload

    monkeypatch.setattr(archives, "MAX_BYTES", 10)
    monkeypatch.setattr(archives, "MAX_ENTRIES", 9)
    for batch, problem in {
        record(tree.FILE, 1, payload=b"x" * 11): "Folder has over",
        record(tree.FILE, 1) * 9: "Folder has over",
        b"".join(record(tree.FOLDER, it, b"a" * 1000) for it in range(1, 6)): "too long",
        record(tree.FILE, 2): "in no folder",
        record(tree.FOLDER, 0): "in no folder",
        record(tree.LAST, 0): "out of order",
        record(tree.FIRST, 1): "cut short",
    }.items():
        with (
            bodies.Budget().share("") as share,
            closing(archives.Archive("/d", share)) as archive,
            pytest.raises((OSError, ProtocolError), match=problem),
        ):
            archive.feed(record(tree.FOLDER, 0) + batch)
            archive.finish()


def test_stats_come_in_one_call(server):
    ((name, use),) = ok(server.client().get("/v1/stats"))["stats"].items()
    assert name == "work" and use["memory"] > 0 and use["processes"] > 0


def test_the_diff_is_against_a_snapshot_or_nothing(server):
    api = server.client()

    def diff(**asked):
        found = ok(api.post(f"{BOX}/diff", json=asked))
        assert found["total"] == len(found["changes"])
        return {it["path"]: it for it in found["changes"]}

    shell(
        api,
        "mkdir a .git; for f in a/edit a.same gone mode .git/index ~/home; do echo old >$f; done;"
        "truncate -s 2M large; truncate -s 9000 hole",
    )
    assert list(diff()) == ["a/edit", "a.same", "gone", "hole", "large", "mode"]
    mark = ok(api.post(f"{BOX}/snapshots"))["id"]
    assert diff(snapshot=mark) == {}

    shell(
        api,
        "for f in a/edit .git/index .git/config ~/home; do echo new >$f; done; touch a.same;"
        "rm gone; chmod +x mode; ln -s /etc link; ln a/edit twin; printf x 1<>large;"
        "head -c 9000 /dev/zero >hole; printf '\\377\\n' >$(printf 'b\\377')",
    )
    ok(api.post(f"{BOX}/stop"))
    found = diff(snapshot=mark)
    assert {path: it["kind"] for path, it in found.items()} == {
        **dict.fromkeys(("a/edit", "large", "mode"), "modified"),
        **dict.fromkeys((".git/config", "b\\xff", "link", "twin"), "added"),
        "gone": "deleted",
    }
    assert found["a/edit"]["patch"].endswith("@@ -1 +1 @@\n-old\n+new\n")
    assert found["twin"]["patch"].endswith("+new\n") and "+/etc" in found["link"]["patch"]
    assert "new mode 100755" in found["mode"]["patch"] and found["large"]["patch"] is None
    assert [path for path in found if found[path]["risky"]] == [".git/config"]
    assert found.keys() - diff(snapshot=mark, exclude=["a/", "l*"]) == {"a/edit", "large", "link"}

    ok(api.post(f"{BOX}/start"))
    shell(api, "mkdir many; cd many; seq 1100 | xargs touch")
    cut = ok(api.post(f"{BOX}/diff", json={"snapshot": mark}))
    assert (len(cut["changes"]), cut["total"]) == (1000, 1100 + len(found))
    assert [it["id"] for it in ok(api.get("/v1/snapshots"))["snapshots"]] == [mark]
    assert api.post(f"{BOX}/diff", json={"exclude": [1]}).status_code == 400

    other = server.client(server.new_key("stranger"))
    ok(other.post("/v1/sandboxes", json={"name": "work"}))
    assert other.post(f"{BOX}/diff", json={"snapshot": mark}).status_code == 404
    assert ok(other.post(f"{BOX}/diff"))["total"] == 0
