"""A server in this process, so that its caps can be made small, and its steps held at a point."""

import asyncio
import gc
import json
import ssl
import time
import tracemalloc
from contextlib import AsyncExitStack
from types import SimpleNamespace

import httpx
import pytest
from server_process import PATIENCE, ok

from fumehood import AsyncSandbox, RateLimited, SandboxGone, Script, import_snapshot
from fumehood.backends import connect
from fumehood.manager import booting
from fumehood.ops.processes import Launch
from fumehood.options import resolve
from fumehood.server import app, bodies, listener, tenant
from fumehood.server.e2b.boxes import BOXES
from fumehood.server.keys import Key
from fumehood.server.service import Service
from fumehood.server.site import Site
from fumehood.supervisor import outcome, snapshotting

pytestmark = pytest.mark.backends("native")

BOX = "/v1/sandboxes/box"


@pytest.fixture
async def here(tmp_path):
    service = Service(tmp_path, resolve({"backend": "native", "spares": 0}), Site())
    gateway, sock = app.build(service), listener.bind("127.0.0.1", 0)
    server, port = listener.Listener(gateway), sock.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    async with AsyncExitStack() as stack:
        stack.push_async_callback(service.close)
        await service.start()
        await server.start(sock, None)
        stack.push_async_callback(server.drain, 0, asyncio.Event())

        def client(name="a", **terms):
            secret = service.keys.create(Key(name=name, **{"rate": 1e6, "burst": 10**6} | terms))
            api = httpx.AsyncClient(
                base_url=url, headers={"X-API-Key": secret}, timeout=PATIENCE, trust_env=False
            )
            api.remote = {"backend": "remote", "url": url, "api_key": secret}
            api.tenant = service.authenticate(secret)
            stack.push_async_callback(api.aclose)
            return api

        async def connect(port=port):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            stack.callback(writer.close)
            return reader, writer

        async def unfinished(api, sent=1):
            """A request that has sent only so much of its body."""
            _, writer = await connect()
            head = f"POST /v1/run HTTP/1.1\r\nHost: localhost\r\nContent-Length: {sent + 1}\r\n"
            writer.write(f"{head}X-API-Key: {api.headers['X-API-Key']}\r\n\r\n".encode())
            writer.write(b" " * sent)
            return writer

        yield SimpleNamespace(**locals())
        for record in service.manager.list(None):
            await service.manager.by_id(record.id).destroy()


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.01)


def hold(monkeypatch, module, name):
    """Have a function wait, once it is `reached`, until it may `go`."""
    gate, real = SimpleNamespace(reached=asyncio.Event(), go=asyncio.Event()), getattr(module, name)

    async def held(*arguments, **keywords):
        gate.reached.set()
        await gate.go.wait()
        return await real(*arguments, **keywords)

    monkeypatch.setattr(module, name, held)
    return gate


async def test_connections_are_capped_from_before_their_handshake(here, monkeypatch):
    monkeypatch.setattr(listener, "MAX_CONNECTIONS", 2)
    sock = listener.bind("127.0.0.1", 0)
    port = sock.getsockname()[1]
    door = await here.server.also(sock, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
    here.stack.callback(door.close)
    mute = [await here.connect(port) for _ in range(2)]
    reader, _ = await here.connect(port)
    assert await asyncio.wait_for(reader.read(), listener.FIRST_REQUEST_SECONDS / 2) == b""
    reader, _ = await here.connect()
    assert b"503 Service Unavailable\r\nRetry-After: 1" in await reader.read(200)
    for _, writer in mute:
        writer.close()
    await until(lambda: not here.server._silent)
    ok(await here.client().get("/v1/key"))


async def test_silent_clients_are_hung_up_on(here, monkeypatch):
    monkeypatch.setattr(listener, "FIRST_REQUEST_SECONDS", 0.5)
    monkeypatch.setattr(bodies, "SILENCE_SECONDS", 0.1)
    key = here.client().headers["X-API-Key"]
    (mute, begun), (stalled, writer) = await here.connect(), await here.connect()
    begun.write(b"GET /healthz HTTP/1.1\r\n")
    head = f"POST /v1/run HTTP/1.1\r\nHost: localhost\r\nX-API-Key: {key}\r\nContent-Length: 9"
    writer.write(f"{head}\r\n\r\n{{".encode())
    async with asyncio.timeout(15):
        assert b" 408 " in await stalled.read(100)
        assert await mute.read() == b""


async def test_one_key_cannot_take_all_the_open_calls(here, monkeypatch):
    monkeypatch.setattr(tenant, "MAX_CALLS", 2)
    api, other = here.client(), here.client("b")
    writers = [await here.unfinished(api) for _ in range(2)]
    await until(lambda: len(here.gateway.calls) == 2)
    assert (await api.get("/v1/key")).status_code == 429
    ok(await other.get("/v1/key"))
    writers[0].close()
    await until(lambda: len(here.gateway.calls) == 1)
    ok(await api.get("/v1/key"))


async def test_bodies_in_memory_are_bounded_as_sent_and_as_parsed(here, monkeypatch):
    monkeypatch.setattr(bodies, "MAX_HELD", 20_000)
    a, b, c = map(here.client, "abc")

    async def status(api, body=b" " * 2000):
        return (await api.post("/v1/run", content=body)).status_code

    assert await status(a, b'{"code": [%s0]}' % (b"0," * 200)) == 429
    writers = [await here.unfinished(api, 9500) for api in (a, b)]
    await until(lambda: here.service.budget._held.total() == 19_000)
    assert (await status(a), await status(c)) == (429, 503)
    writers[0].close()
    await until(lambda: here.service.budget._held.total() == 9500)
    assert (await status(a), await status(c)) == (400, 400)


async def e2b_box(api):
    """Its path in our own API. `api` can then make envd's calls."""
    made = ok(await api.post("/v2/sandboxes"))
    api.headers["E2b-Sandbox-Id"] = made["sandboxID"]
    api.headers["X-Access-Token"] = made["envdAccessToken"]
    return f"/v1/sandboxes/id:{made['sandboxID']}"


async def e2b_start(api, *argv):
    """The first message of a command's stream, which is then hung up on."""
    body = connect.frame({"process": {"cmd": argv[0], "args": argv[1:]}})
    async with api.stream("POST", "/process.Process/Start", content=body) as response:
        deframer = connect.Deframer(1 << 20)
        async for data in response.aiter_bytes():
            for _, text in deframer.feed(data):
                return json.loads(text)
    raise EOFError


async def test_max_processes_holds_on_every_api(here):
    api = here.client(limits={"max_processes": 2})
    box = await e2b_box(api)
    answers = await asyncio.gather(*(e2b_start(api, "sleep", "600") for _ in range(4)))
    refused = [it["error"]["code"] for it in answers if "error" in it]
    assert refused == ["resource_exhausted"] * 2
    assert (await api.post(f"{box}/exec", json={"command": "true"})).status_code == 429
    assert (await api.post(f"{box}/run", json={"code": "1"})).status_code == 429
    async with AsyncSandbox(**api.remote, services=[{"command": "sleep 600"}]) as remote:
        first, _ = [await remote.spawn("sleep 600") for _ in range(2)]
        with pytest.raises(RateLimited, match="max_processes"):
            await remote.spawn("true")
        await first.kill()
        assert (await remote.exec("true")).ok


async def test_a_command_that_e2bs_client_has_left_holds_nothing_once_it_ends(here):
    api = here.client()
    box = await e2b_box(api)
    await e2b_start(api, "sh", "-c", "read go; echo done")
    table = api.tenant.get(box.rpartition("/")[2]).supervisor.processes
    await until(lambda: not here.gateway.calls)
    assert outcome._held[api.tenant.owner] > 0
    await table.listed[0].write(b"\n")
    await until(lambda: (gc.collect(), outcome._held[api.tenant.owner])[1] == 0)


async def test_output_that_no_one_reads_is_throttled(here, monkeypatch):
    monkeypatch.setattr(outcome, "UNREAD_RATE", 1)
    api = here.client(limits={"max_output": 1024})
    box = await e2b_box(api)
    await e2b_start(api, "sh", "-c", "read go; head -c 40000000 /dev/zero")
    (running,) = api.tenant.get(box.rpartition("/")[2]).supervisor.processes._live
    await until(lambda: not here.gateway.calls)
    await running.write(b"\n")
    await until(lambda: api.tenant.owner in outcome._throttled_until)
    ok(await api.post(f"{box}/exec", json={"command": "head -c 100000000 /dev/zero | wc"}))
    assert running.output.stdout.total < 2 << 20
    while await running.output.read("a reader"):
        pass
    assert running.output.stdout.total == 40_000_000


async def test_unread_answers_are_held_as_they_were_printed(here, monkeypatch):
    """In JSON a zero byte takes six, so each of these answers has 96 MB."""
    monkeypatch.setattr(bodies, "MAX_HELD", 100 << 20)
    api = here.client()
    ok(await api.post("/v1/sandboxes", json={"name": "box", "options": {"max_output": "16m"}}))
    body = {"command": "head -c 8000000 /dev/zero; head -c 8000000 /dev/zero >&2"}
    async with AsyncExitStack() as unread:
        tracemalloc.start()
        unread.callback(tracemalloc.stop)
        answers = [
            await unread.enter_async_context(api.stream("POST", f"{BOX}/exec", json=body))
            for _ in range(4)
        ]
        assert [it.status_code for it in answers] == [200, 200, 200, 409]
        assert tracemalloc.get_traced_memory()[1] < 96 << 20
        tracemalloc.stop()
        result = json.loads(await answers[0].aread())
        assert result["stdout"] == result["stderr"] == "\0" * 8_000_000


async def test_displays_past_a_keys_share_are_dropped(here, monkeypatch):
    api = here.client()
    ok(await api.post("/v1/sandboxes", json={"name": "box"}))
    code = "class A:\n  def _repr_html_(self): return '\\0' * 3_000_000\ndisplay(A()); 42"
    async with AsyncSandbox(**api.remote) as remote:
        assert (await remote.run(code)).displays[0].data == "\0" * 3_000_000
    monkeypatch.setattr(outcome, "MOST", 1 << 20)
    result = ok(await api.post(f"{BOX}/run", json={"code": code}))
    assert (result["value"], result["truncated"]) == ("42", True)
    assert "text/html" not in [it["mime"] for it in result["displays"]]


async def test_the_snapshot_of_a_killed_diff_is_no_baseline(here):
    api = here.client()
    ok(await api.post("/v1/sandboxes", json={"name": "box"}))
    await api.tenant.get("box").snapshot(api.tenant.scratch_snapshot)
    assert ok(await api.get("/v1/snapshots"))["snapshots"] == []
    ok(await api.post(f"{BOX}/diff"))
    assert await api.tenant.snapshots.list() == []


async def test_an_id_means_one_sandbox_and_an_upload_can_spare_a_file(here):
    api, other = here.client(), here.client("b")
    old = "id:" + ok(await api.post("/v1/sandboxes", json={"name": "box"}))["id"]
    assert (await other.get(f"/v1/sandboxes/{old}")).status_code == 404
    ok(await api.delete(f"/v1/sandboxes/{old}"))
    new = "id:" + ok(await api.post("/v1/sandboxes", json={"name": "box"}))["id"]
    assert (await api.delete(f"/v1/sandboxes/{old}")).status_code == 404
    for named, starts in ((new, 1), ("box", 2)):
        records = ok(await api.get("/v1/audit", params={"sandbox": named}))["records"]
        assert [it["type"] for it in records].count("sandbox.started") == starts

    ok(await api.put(f"{BOX}/files?path=a&replace=false", content=b"first"))
    refusal = await api.put(f"{BOX}/files?path=a&replace=false", content=b"second")
    assert (refusal.status_code, refusal.json()["error"]) == (409, "EEXIST")
    assert (
        ok(await api.post(f"{BOX}/exec", json={"command": "ls -A; cat a"}))["stdout"] == "a\nfirst"
    )
    ok(await api.put(f"{BOX}/files?path=a", content=b"third"))
    assert (await api.get(f"{BOX}/files?path=a")).content == b"third"


@pytest.mark.parametrize("front", ["json", "e2b"])
async def test_a_download_that_is_not_read_counts_against_its_key(here, monkeypatch, front):
    monkeypatch.setattr(bodies, "MAX_HELD", 6 << 20)
    api = here.client()
    box = await e2b_box(api)
    ok(await api.post(f"{box}/exec", json={"command": "truncate -s 64M /workspace/f"}))
    url = f"{box if front == 'json' else ''}/files?path=/workspace/f"
    async with api.stream("GET", url) as unread, api.stream("GET", url) as second:
        assert (unread.status_code, second.status_code) == (200, 429)
    await until(lambda: not here.gateway.calls)
    async with api.stream("GET", url) as later:
        assert later.status_code == 200


FLOODS_A_SOCKET = r"""
import socket
client, _ = socket.create_server(("", 8000)).accept()
client.recv(65536)
client.sendall(b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\n")
client.sendall(b"\x82\x7f" + (64 << 20).to_bytes(8, "big"))
client.settimeout(2)
try:
    for _ in range(64): client.sendall(bytes(1 << 20))
except TimeoutError:
    open("held-up", "w")
"""


async def test_a_previews_websocket_passes_in_pieces_and_waits_for_its_reader(here):
    api = here.client()
    ok(await api.post("/v1/sandboxes", json={"name": "box"}))
    link = ok(await api.post(f"{BOX}/ports", json={"port": 8000}))
    box = api.tenant.sandbox(api.tenant.get("box"))
    app = await box.spawn(Script(FLOODS_A_SOCKET))
    await box.exec("until grep -q :1F40 /proc/net/tcp; do sleep 0.05; done")
    reader, writer = await here.connect()
    head = f"GET /?fumehood_preview={link['token']} HTTP/1.1\r\nHost: {link['origin'][7:]}\r\n"
    writer.write(f"{head}Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n".encode())
    assert b" 101 " in await reader.readuntil(b"\r\n\r\n")
    assert await reader.readexactly(2) == b"\x82\x7f"  # Long before the message has ended.
    await app.wait()
    assert await box.files.exists("held-up")


async def test_a_key_does_not_learn_what_the_server_has_installed(here, monkeypatch):
    (here.tmp_path / "host-only-tool").touch(0o755)
    monkeypatch.setenv("PATH", str(here.tmp_path), prepend=":")
    for where, is_told in (({"backend": "native"}, True), (here.client().remote, False)):
        async with AsyncSandbox(**where) as box:
            assert ("the host has" in (await box.exec(["host-only-tool"])).stderr) == is_told


async def test_an_imported_snapshot_expires_as_its_key_says(here):
    brief, plain = here.client(limits={"snapshot_expiry": 600}), here.client("b")
    async with AsyncSandbox(**plain.remote) as box:
        await plain.tenant.snapshots.export((await box.snapshot()).id, path := here.tmp_path / "s")
    for api, is_soon in ((brief, True), (plain, False)):
        await asyncio.to_thread(import_snapshot, path, "copy", **api.remote)
        expires = (await api.tenant.snapshots.find("copy")).expires
        assert (expires <= time.time() + 600) == is_soon


async def test_a_keys_commands_hold_bounded_memory(here, monkeypatch):
    monkeypatch.setattr(outcome, "MOST", 500_000)
    monkeypatch.setattr(outcome, "_COLLECT_SECONDS", 0)
    api, other, loud = here.client(), here.client("b"), "head -c 300000 /dev/zero"
    async with AsyncSandbox(**api.remote) as box:
        for _ in range(3):
            assert not (await box.exec(loud)).truncated
        kept = await box.spawn("sleep 600", stdin=bytes(300_000))
        assert (await box.exec(loud)).limit == "max_output"
        with pytest.raises(RateLimited, match="input and output"):
            await box.exec("true", stdin=bytes(300_000))
        theirs = await other.post("/v1/run", json={"code": loud, "language": "bash"})
        assert not ok(theirs)["truncated"]
        await kept.kill()
    await until(lambda: (gc.collect(), outcome._held[api.tenant.owner])[1] == 0)


@pytest.mark.parametrize("front", ["json", "attach"])
async def test_leaving_early_does_not_pass_the_snapshot_quota(here, monkeypatch, front):
    api, gate = here.client(max_snapshots=1), hold(monkeypatch, snapshotting, "take")
    async with await AsyncSandbox.open("box", **api.remote) as box:
        first = box.snapshot() if front == "attach" else api.post(f"{BOX}/snapshots")
        leaving = asyncio.ensure_future(first)
        await gate.reached.wait()
        leaving.cancel()
        await asyncio.wait([leaving])
        await until(lambda: len(here.gateway.calls) == 1)
        async with asyncio.timeout(20):
            assert (await api.post(f"{BOX}/snapshots")).json()["error"] == "quota"
        gate.go.set()
    ok(await api.post(f"{BOX}/stop"))
    assert len(ok(await api.get("/v1/snapshots"))["snapshots"]) == 1


async def test_a_sandbox_that_is_starting_does_not_outlive_its_key(here, monkeypatch):
    api = here.client()
    ok(await api.post("/v1/sandboxes", json={"name": "box"}))
    ok(await api.post(f"{BOX}/stop"))
    box, gate = api.tenant.get("box"), hold(monkeypatch, booting.Supervisor, "_start")
    starting = asyncio.create_task(box.start())
    await gate.reached.wait()
    here.service.keys.revoke("a")
    assert (await api.get(BOX)).status_code == 401
    gate.go.set()
    await starting
    await until(lambda: box.record.reason == "its key was withdrawn")


async def test_a_step_that_drags_on_does_not_put_off_a_revocation(here, monkeypatch):
    async def endless(supervisor, **_):
        await supervisor.processes.execute(Launch(program={"shell": "sleep 600"}))

    monkeypatch.setattr(snapshotting, "take", endless)
    monkeypatch.setattr("fumehood.server.service._STOP_SECONDS", 0.1)
    api = here.client()
    ok(await api.post("/v1/sandboxes", json={"name": "box"}))
    box = api.tenant.get("box")
    taking = asyncio.create_task(box.snapshot())
    here.service.keys.revoke("a")
    await until(lambda: box.record.reason == "its key was withdrawn")
    with pytest.raises(SandboxGone):
        await taking


async def test_a_full_audit_log_stops_only_its_key_until_it_is_rotated(here, monkeypatch):
    api, other = here.client(), here.client("b")
    ok(await api.post("/v1/sandboxes", json={"name": "box"}))
    monkeypatch.setattr(tenant, "MAX_AUDIT", 1)
    await until(lambda: api.tenant.get("box").state == "stopped")
    refused = await api.post(f"{BOX}/start")
    assert refused.status_code == 503 and "audit log is full" in refused.text
    assert (await other.post("/v1/sandboxes")).status_code == 201
    api.tenant.audit_path.rename(here.tmp_path / "older.jsonl")
    ok(await api.post(f"{BOX}/start"))


async def test_e2bs_lesser_tokens_are_bounded(here):
    from e2b.sandbox.signature import get_signature

    api = here.client(rate=0.001, burst=4)
    made = ok(await api.post("/v2/sandboxes"))
    signed = get_signature("f", "write", None, made["envdAccessToken"])["signature"]
    query = {"path": "f", "signature": signed}
    answers = [await api.post("/files", params=query, content=b"x") for _ in range(5)]
    assert [it.status_code for it in answers] == [200, 200, 200, 200, 429]

    id, token = made["sandboxID"], made["trafficAccessToken"]
    traffic = {"E2b-Sandbox-Id": id, "E2B-Traffic-Access-Token": token}
    assert (await api.post("/execute", headers=traffic, json={"code": "1"})).status_code == 401
    ok(await api.get("/contexts", headers=traffic))

    # Once it is paused, no timer would ever notice that it has gone.
    ok(await api.post(f"/sandboxes/{id}/pause"))
    ok(await api.delete(f"/v1/sandboxes/{api.tenant.by_id(id).record.name}"))
    assert not here.gateway.app[BOXES].known
