"""`backend="remote"` against a real `fumehood serve`: the way there, and a key's terms."""

import asyncio
import os
import signal
import socket
import socketserver
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler

import attached
import network_servers
import pytest
from server_process import serving
from support import eventually, python_output

import fumehood
from fumehood import (
    BackendUnavailable,
    ConfigError,
    PolicyDenied,
    RateLimited,
    Sandbox,
    SandboxGone,
)
from fumehood.client.handle import Handle
from fumehood.manager import codec
from fumehood.options import Options, resolve
from fumehood.rpc import line, remote
from fumehood.rpc.connection import connect, hang_up

pytestmark = pytest.mark.backends("native")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with serving(folder, "--memory", "2g", "--audit", folder / "audit.jsonl") as server:
        yield server


def at(server, key=None):
    return {"backend": "remote", "url": server.url, "api_key": key or server.key}


def running(server):
    lines = server.client(None).get("/metrics").text.splitlines()
    return sum(float(it.split()[-1]) for it in lines if it.startswith("fumehood_running"))


class Relay(socketserver.BaseRequestHandler):
    """Leads to `server.target`, speaking TLS if asked, and cuts after `server.quota` bytes."""

    def handle(self):
        server, near = self.server, self.request
        if server.is_tls:
            near = server.context.wrap_socket(near, server_side=True)
        if server.is_down:
            return
        with near, socket.create_connection(("127.0.0.1", server.target)) as far:
            server.seen.append(near)
            asyncio.run(self.carry(near, far))

    async def carry(self, near, far):
        left, ended = [self.server.quota], asyncio.Event()

        def ready(source, sink):
            with suppress(OSError):
                if data := source.recv(1 << 16)[: left[0]]:
                    sink.sendall(data)
                    left[0] -= len(data)
                    if left[0]:
                        return
            ended.set()

        for source, sink in ((near, far), (far, near)):
            asyncio.get_running_loop().add_reader(source, ready, source, sink)
        await ended.wait()


@pytest.fixture
def relay(server):
    with network_servers.serving(Relay) as relay:
        relay.target, relay.quota, relay.is_tls, relay.is_down = server.port, 1 << 60, False, False
        relay.where = at(server) | {"url": f"http://127.0.0.1:{relay.port}"}
        yield relay


def test_functions_hooks_and_ports_are_the_clients(server, monkeypatch):
    for name, value in at(server).items():
        monkeypatch.setenv(f"FUMEHOOD_{name.upper()}", value)
    heard = []
    with Sandbox(functions={"whose": os.getpid}, hooks=[heard.append]) as box:
        assert (box.options.memory, box.options.audit, box.options.engine) == (2 << 30, None, None)
        assert box.run("whose()").value == str(os.getpid())
        box.files.write("page", "served")
        box.spawn(["python3", "-m", "http.server", "8000"])
        url = box.expose(8000, wait=True).url
        assert urllib.request.urlopen(f"{url}/page", timeout=60).read() == b"served"
        eventually(lambda: "run.finished" in [event.type for event in heard])
    assert "run.finished" in (server.folder / "audit.jsonl").read_text()
    with fumehood.Pool(2) as pool:
        assert [pool.run(f"print({it})").stdout for it in range(3)] == ["0\n", "1\n", "2\n"]


def test_named_sandboxes_snapshots_and_sweep(server, tmp_path):
    where = at(server, server.new_key("named"))
    with Sandbox.open("box", memory="256m", functions={"beat": lambda: 0}, **where) as box:
        box.files.write("file", "first")
        box.snapshot("first").export(tmp_path / "archive")
        box.files.write("file", "second")
        box.stop()
    with pytest.raises(ConfigError, match="memory"):
        Sandbox.open("box", memory="128m", **where)
    with Sandbox.open("box", **where) as box:
        assert (box.options.memory, box.files.read_text("file")) == (256 << 20, "second")
        with box.fork("twin") as twin:
            twin.restore("first")
            assert twin.files.read_text("file") == "first"
        with ThreadPoolExecutor(1) as thread:
            call = thread.submit(box.run, "beat()")
            eventually(lambda: fumehood.sweep(functions={"beat": lambda: 7}, **where))
            assert call.result().value == "7"
    assert [it.name for it in fumehood.list_sandboxes(**where)] == ["box", "twin"]
    imported = fumehood.import_snapshot(tmp_path / "archive", "again", **where)
    assert (
        fumehood.run("print(open('file').read())", snapshot=imported, **where).stdout == "first\n"
    )
    for handle in (box, twin):
        handle.destroy()
    assert fumehood.list_sandboxes(**where) == []


def test_cut_connections_run_nothing_twice(relay):
    relay.quota = 9000
    with Sandbox(**relay.where) as box:
        for count in range(40):
            assert box.exec(f"echo {count} >> runs; echo {count}").stdout == f"{count}\n"
        assert len(relay.seen) > 3
        assert box.files.read_text("runs").split() == list(map(str, range(40)))
        relay.quota, data = 700_000, os.urandom(2 << 20)
        box.files.write("data", data)
        assert box.files.read("data") == data


def test_tls_is_checked(relay, tmp_path):
    relay.is_tls = True
    (tmp_path / "ca.pem").write_bytes(relay.authority.certificate)
    where = relay.where | {"url": f"https://localhost:{relay.port}"}
    with pytest.raises(BackendUnavailable, match=r"not trusted.*`trust`"):
        fumehood.run("1", **where)
    assert relay.seen == []
    assert fumehood.run("print(1)", trust=tmp_path / "ca.pem", **where).stdout == "1\n"


def test_plain_http_is_only_for_loopback_unless_it_is_asked_for(server):
    def place(url):  # It dials nothing.
        return remote.endpoint(resolve({"url": url, "api_key": "key"}))

    for host in ("example.com", "192.0.2.1", "localhost.example.com", "[2001:db8::1]"):
        with pytest.raises(ConfigError, match="unencrypted"):
            place(f"http://{host}")
        assert place(f"http+insecure://{host}") and place(f"https://{host}")
    for start in ("http+insecure://127.0.0.1", "http://localhost"):
        assert fumehood.list_snapshots(**at(server) | {"url": f"{start}:{server.port}"}) == []


def test_the_key_follows_no_redirect():
    class Redirecting(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.seen.append(self.path)
            self.send_response(307)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    with network_servers.serving(Redirecting) as web:
        with pytest.raises(BackendUnavailable, match="redirect"):
            Sandbox(backend="remote", url=f"http://127.0.0.1:{web.port}", api_key="key").start()
        assert web.seen == ["/v1/attach"]


def test_each_failure_to_connect_is_one_line(server, monkeypatch):
    def said(kind, **changed):
        with pytest.raises(kind) as raised:
            fumehood.run("1", **at(server) | changed)
        assert "\n" not in str(raised.value) and server.key not in str(raised.value)
        return str(raised.value)

    assert "FUMEHOOD_API_KEY" in said(PolicyDenied, api_key="wrong")
    assert "FUMEHOOD_API_KEY" in said(ConfigError, api_key=None)
    assert "FUMEHOOD_URL" in said(ConfigError, url=None)
    assert "404" in said(BackendUnavailable, url=f"{server.url}/nothing")
    with monkeypatch.context() as patch:
        patch.setattr(line, "PROTOCOL", 0)
        assert "same fumehood" in said(BackendUnavailable)
    with socket.socket() as mute:
        mute.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{mute.getsockname()[1]}"
        assert "refused" in said(BackendUnavailable, url=url)
        mute.listen()
        monkeypatch.setattr(remote, "DIAL_SECONDS", 0.2)
        assert "no answer" in said(BackendUnavailable, url=url)


def test_a_key_can_only_tighten(server, tmp_path):
    where = at(server, server.new_key("tight", "--allow", "api.example.test", "--timeout", 60))
    for name, value in {
        "allow": "*",
        "memory": "4g",
        "mounts": f"{tmp_path}:/data",
        "hosts": {"api.example.test": "127.0.0.1"},
        "capabilities": "CHOWN",
        "kubeconfig": tmp_path,
        "audit": tmp_path / "log",
    }.items():
        with pytest.raises((PolicyDenied, ConfigError), match=rf"`{name}`|beyond this key"):
            Sandbox(**where, **{name: value}).start()
    with pytest.raises(ConfigError, match="workspace_mode"):
        Sandbox(workspace=tmp_path, workspace_mode="direct", **where).start()
    with Sandbox(**where) as box:
        box.network.update(allow="api.example.test")
        for change in ({"allow": "*"}, {"hosts": {"api.example.test": "127.0.0.1"}}):
            with pytest.raises(PolicyDenied):
                box.network.update(**change)
        assert box.options.allow == ("api.example.test",)
        for call in (box.exec, box.spawn, box.run):
            with pytest.raises(PolicyDenied, match="timeout"):
                call("1", timeout=61)
        assert box.exec("true", timeout=60).ok


async def test_the_server_refuses_what_our_client_would_not_send(server, tmp_path):
    for own in ({"audit": f"{tmp_path}/log"}, {"workspace": str(tmp_path)}, {"trust": ("/x",)}):
        peer, _ = await connect(remote.endpoint(resolve(at(server))).dial)
        with pytest.raises(PolicyDenied, match=next(iter(own))):
            await attached.call(peer, "open", options=codec.to_wire(Options(**own)), populate=True)
        await hang_up(peer)
    peer, _ = await connect(remote.endpoint(resolve(at(server))).dial)
    await attached.call(peer, "open", options=codec.to_wire(Options()))
    with pytest.raises(PolicyDenied):
        await attached.call(peer, "ports.listen", inside=80, host="127.0.0.1", port=0)
    await hang_up(peer)


def test_quotas_hold(server, tmp_path):
    quotas = ["--max-running", 2, "--max-sandboxes", 1, "--max-snapshot-space", "20m"]
    where = at(server, server.new_key("small", *quotas))
    with Sandbox.open("one", **where) as box:
        with Sandbox(**where), pytest.raises(RateLimited, match="may run 2"):
            Sandbox(**where).start()
        for another in (lambda: Sandbox.open("two", **where), lambda: box.fork("two")):
            with pytest.raises(RateLimited, match="store 1 sandboxes"):
                another()
        box.exec("yes | head -c 12000000 > data")
        first = box.snapshot()
        first.export(tmp_path / "archive")
        with pytest.raises(RateLimited, match="20m"):
            box.snapshot()
        with pytest.raises(ConfigError):
            fumehood.import_snapshot(tmp_path / "archive", **where)
        assert [it.id for it in fumehood.list_snapshots(**where)] == [first.id]
        first.delete()
        fumehood.import_snapshot(tmp_path / "archive", **where)
        box.destroy()


def test_a_snapshots_root_counts_towards_the_quota_with_all_that_it_shares(server):
    key = server.new_key("root", "--grant", "sudo", "--max-snapshot-space", "20m")
    with Sandbox(**at(server, key), sudo=True) as box:
        assert box.exec("yes | head -c 12000000 | sudo dd of=/etc/data").ok
        first = box.snapshot()
        with Sandbox(**at(server, key), sudo=True, snapshot=first) as copy:
            for one in (box, copy):
                with pytest.raises(RateLimited, match="20m"):
                    one.snapshot()
        first.delete()
        box.snapshot().delete()


def test_calls_keep_to_the_keys_rate(server):
    with Sandbox(**at(server, server.new_key("slow", "--rate", 10, "--burst", 2))) as box:
        began = time.monotonic()
        for _ in range(12):
            box.files.exists("file")
        assert time.monotonic() - began > 0.9


async def test_no_call_reaches_another_keys_things(server):
    from fumehood.manager import Manager
    from fumehood.rpc.policy import SessionPolicy
    from fumehood.rpc.service import Service
    from fumehood.rpc.session import Session

    where = at(server, server.new_key("victim"))
    dial = remote.endpoint(resolve(at(server, server.new_key("other")))).dial
    own, welcome = await connect(remote.endpoint(resolve(where)).dial)
    box = await fumehood.AsyncSandbox.open("box", functions={"beat": int}, **where)
    process, snapshot = await box.spawn("cat"), await box.snapshot("kept")
    await box.close()
    box = await fumehood.AsyncSandbox.open("box", **where)
    waiting = asyncio.create_task(box.run("beat()"))
    plain, launch = codec.to_wire(Options()), {"program": {"shell": "true"}}
    id, path, look = {"id": process._id}, {"path": "/workspace"}, {"words": b"", "since": 0}
    cell = {"program": {"script": {"language": "bash", "name": "a", "args": []}}}
    refused = {
        "open": {"options": plain, "name": "box", "id": Handle.of(box).proxy.id, "start": False},
        **{op: {} for op in "describe start stop resume halt destroy stats logs".split()},  # noqa: SIM905
        "snapshot": {"name": None},
        "restore": {"snapshot": snapshot.id},
        "fork": {"name": "stolen"},
        "update": {"changes": {}},
        "snapshots.export": {"reference": snapshot.id},
        "processes.execute": {"launch": launch},
        "processes.spawn": {**id, "launch": launch},
        "processes.list": {},
        "processes.write": {**id, "data": b"x", "last": True},
        "processes.read": {**id, "reader": "r"},
        "processes.listen": id,
        "processes.wait": id,
        "processes.kill": {**id, "signal": 9},
        "processes.resize": {**id, "rows": 1, "columns": 1},
        "interpreters.start": {**id, "context": "a", "launch": cell, "followable": False},
        "interpreters.reset": {"context": "a", "language": None},
        "files.write": {"files": {"f": b""}},
        "files.read": {**path, "offset": 0, "size": None},
        "files.stat": {**path, "follow": True},
        "files.mkdir": path,
        "files.remove": path,
        "files.chmod": {**path, "mode": 0},
        "files.move": {**path, "destination": "a"},
        "files.entries": {**path, "limit": 1},
        "files.search": {**path, "limit": 1, "timeout": None, "glob": "*"},
        "files.watch": {**path, "recursive": True},
        "files.put_tree": {**path, "file_name": ""},
        "files.get_tree": {**path, "only": None, "max_file": None},
        "files.survey": {**look, "question": "look", "run": ""},
        "files.exchange": {},
        "files.configure_git": {"files": {}},
        "network.watch": {},
        "ports.listen": {"inside": 80, "host": "127.0.0.1", "port": 0},
        "ports.listening": {},
        "ports.wait": {"inside": 80, "timeout": 1},
        "ports.close": {"host": "127.0.0.1", "port": 80},
        "ports.connect": {"port": 80},
    }
    empty = {
        "list": {"labels": None, "state": None},
        "sweep": {"functions": {"beat": "functions-1"}, "labels": None},
        "snapshots.list": {},
        "snapshots.delete": {"reference": snapshot.id},
        "processes.abandon": id,
        "pause": {},
        "close": {},
    }
    notices = {"broken": {"how": ""}, "processes.forget": id, "cancel": {"number": 1}}
    notices["processes.unread"] = {**id, "reader": "r"}
    notices["network.answer"] = {"rule": "example.com", "allows": True}
    served = Session(Service(Manager(server.folder / "unused")), SessionPolicy()).peer.handlers
    assert served.keys() == {*refused, *empty, *notices, "snapshots.import"}

    peer, _ = await connect(dial)
    for op, arguments in refused.items():
        with pytest.raises((SandboxGone, ConfigError, PolicyDenied)) as raised:
            await attached.call(peer, op, **arguments)
        assert "wrong arguments" not in str(raised.value), op
    for op, arguments in notices.items():
        peer._open(op, **arguments).close()
    for op, arguments in empty.items():
        assert not await attached.call(peer, op, **arguments), op
    await hang_up(peer)
    peer, _ = await connect(dial)
    with pytest.raises(ConfigError, match="snapshot"):
        await attached.call(peer, "open", options=codec.to_wire(Options(snapshot=snapshot.id)))
    await hang_up(peer)
    transport = await dial()
    await line.greet(transport, session=welcome.session, received=0)
    assert (await line.hear_greeting(transport))[0]["error"] == "SandboxGone"
    transport.close()

    # The control: all is as it was, and its own key does find it.
    assert [it["id"] for it in await attached.call(own, "snapshots.list")] == [snapshot.id]
    assert (await attached.call(own, "open", **refused["open"]))["id"] == Handle.of(box).proxy.id
    assert [it.pid for it in await box.processes()] == [process.pid] and not waiting.done()
    waiting.cancel()
    await hang_up(own)
    await box.destroy()
    await box.close()


def test_revoking_a_key_ends_even_a_session_that_is_away(server, relay):
    key, before = server.new_key("leaving"), running(server)
    with Sandbox(**at(server, key)) as box, Sandbox(**relay.where | {"api_key": key}) as away:
        relay.is_down = True
        relay.seen[-1].shutdown(socket.SHUT_RDWR)
        assert running(server) == before + 2
        server.command("keys", "revoke", "leaving")
        eventually(lambda: running(server) == before, 20)  # Less than the grace.
        relay.is_down = False
        for handle in (box, away):
            with pytest.raises(SandboxGone):
                handle.exec("true")


@pytest.mark.slow
def test_a_drain_lets_a_command_finish_and_a_named_sandbox_is_found_again(tmp_path):
    with serving(tmp_path, "--drain", 600) as server, Sandbox.open("box", **at(server)) as box:
        waiter, began = box.spawn("sleep 600"), threading.Event()
        with ThreadPoolExecutor(1) as thread:
            code = f"echo; tail --pid={waiter.pid} -s 0.1 -f /dev/null; echo done | tee file"
            call = thread.submit(box.run, code, language="bash", on_output=lambda _: began.set())
            assert began.wait(60)
            server.process.send_signal(signal.SIGTERM)
            eventually(lambda: server.client(None).get("/healthz").status_code == 503)
            with pytest.raises(BackendUnavailable, match="shutting down"):
                box.exec("true")
            waiter.kill()
            assert call.result().stdout == "\ndone\n"
        server.process.wait(60)
        server.stop()
        server.start()
        assert box.start().files.read_text("file") == "done\n"


@pytest.mark.slow
def test_a_killed_client_leaks_no_sandbox(server):
    before = running(server)
    python_output(
        f"import fumehood, os; box = fumehood.Sandbox(**{at(server)}).start(); os._exit(0)"
    )
    assert running(server) == before + 1
    eventually(lambda: running(server) == before, 120)
