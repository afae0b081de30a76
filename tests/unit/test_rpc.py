"""The protocol between a client and a serving side, over connections that the test can break."""

import asyncio
import os
import random
import socket
from dataclasses import replace

import pytest
from attached import call

import fumehood
from fumehood import AsyncSandbox, ConfigError, PolicyDenied, SandboxGone
from fumehood.client import endpoints
from fumehood.client.handle import Handle
from fumehood.daemon import peers, sockets
from fumehood.manager import Manager, codec
from fumehood.ops.files import Write
from fumehood.options import Options
from fumehood.rpc import line, plain
from fumehood.rpc.connection import connect, hang_up
from fumehood.rpc.policy import SessionPolicy
from fumehood.rpc.proxy import Endpoint
from fumehood.rpc.service import Service

pytestmark = pytest.mark.backends("native")


class Network:
    """A service in this process, and the connections to it."""

    def __init__(self, service):
        self.service = service
        self.policy = SessionPolicy(owner="tenant", grace=60)
        self.is_up = True
        self.ends = []
        self.serving = set()

    async def dial(self):
        if not self.is_up:
            raise ConnectionRefusedError
        near, far = [await sockets.transport(end) for end in socket.socketpair()]
        self.serving.add(asyncio.create_task(self.service.serve(far, self.policy)))
        self.ends.append((near, far))
        return near

    def cut(self):
        for end in self.ends[-1]:
            end.abort()

    def supervisor(self):
        [session] = self.service.sessions.values()
        return session._supervisor


@pytest.fixture
async def network(tmp_path, monkeypatch):
    manager = Manager(tmp_path / "store", snapshot_store=str(tmp_path / "snapshots"))
    await manager.start()
    made = Network(Service(manager))
    place = Endpoint(made.dial, lambda options: replace(options, backend="native"))
    monkeypatch.setitem(endpoints.ELSEWHERE, "far", "")
    monkeypatch.setattr(endpoints, "find", lambda options: place)
    yield made
    await made.service.shutdown()
    for member in manager.live():
        await member.destroy()
    await manager.shutdown()
    await asyncio.gather(*made.serving)


async def until(check):
    async with asyncio.timeout(60):
        while not check():
            await asyncio.sleep(0.01)


async def test_dropped_connections_lose_nothing_and_run_nothing_twice(network):
    data, chance = os.urandom(6 << 20), random.Random(1)

    async def keep_cutting():
        while True:
            before = len(network.ends)
            await asyncio.sleep(chance.uniform(0.002, 0.03))
            network.cut()
            await until(lambda: len(network.ends) > before)  # noqa: B023

    async with AsyncSandbox(backend="far") as box:
        cutting = asyncio.create_task(keep_cutting())
        count = 0
        while count < 10 or len(network.ends) < 8:
            assert (await box.exec(f"echo {count} >> runs; sleep 0.01")).ok
            count += 1
        await box.files.write("data", data)
        assert await box.files.read("data") == data
        cutting.cancel()
        assert (await box.files.read_text("runs")).split() == list(map(str, range(count)))
    await until(lambda: network.service.idle)


async def test_a_vanished_client_leaks_no_sandbox_and_a_named_one_is_found_again(network):
    network.policy = replace(network.policy, grace=0.3)
    box = await AsyncSandbox(backend="far").start()
    supervisor = network.supervisor()
    waiting = asyncio.create_task(box.exec("sleep 600"))
    network.is_up = False
    network.cut()
    with pytest.raises(SandboxGone, match="lost"):
        await waiting
    await until(lambda: network.service.idle)
    assert (supervisor.guest.alive, box.state) == (False, "gone")

    network.is_up = True
    async with await AsyncSandbox.open("kept", backend="far") as named:
        await named.run("kept = 1")
        network.is_up = False
        network.cut()
        await until(lambda: network.service.idle and not named.alive)
        network.is_up = True
        assert (await named.run("kept")).value == "1"
        assert named.state == "running"


@pytest.mark.slow
async def test_a_client_that_goes_silent_is_given_up_and_holds_little(network):
    network.policy = replace(network.policy, grace=0.1, silence=3)
    box = await AsyncSandbox(backend="far").start()
    [session] = network.service.sessions.values()
    supervisor = network.supervisor()
    await box.exec("head -c 20M /dev/zero > large")
    network.is_up = False
    near, _ = network.ends[-1]
    reads = [asyncio.create_task(box.files.read("large")) for _ in range(40)]
    begun = []
    read = supervisor.files._contents
    supervisor.files._contents = lambda *arguments: begun.append(1) or read(*arguments)
    near.data_received = lambda data: None
    await until(lambda: begun)
    near.write = lambda data: asyncio.sleep(0)
    await until(lambda: network.service.idle)
    assert len(begun) <= 4
    assert len(session.peer.line._unconfirmed) < 8 << 20
    assert not supervisor.guest.alive
    outcomes = await asyncio.gather(*reads, return_exceptions=True)
    assert {type(outcome) for outcome in outcomes} == {SandboxGone}


async def test_ports_listen_on_the_clients_side_unless_the_terms_say_otherwise(network):
    async with AsyncSandbox(backend="far") as box:
        await box.files.write("page", data := os.urandom(3 << 20))
        await box.spawn("python3 -m http.server 8000")
        port = await box.expose(8000, wait=True)
        assert list(network.supervisor().ports) == []
        reader, writer = await asyncio.open_connection("127.0.0.1", port.port)
        writer.write(b"GET /page HTTP/1.0\r\n\r\n")
        network.cut()
        assert (await reader.read()).endswith(data)
        writer.close()
        with pytest.raises(PolicyDenied):
            await call(
                await Handle.of(box).proxy.peer(),
                "ports.listen",
                inside=8000,
                host="127.0.0.1",
                port=0,
            )
    assert port.closed


async def test_the_terms_vet_options_and_updates_and_bound_requests(network):
    class Strict(SessionPolicy):
        def vet(self, options):
            if options.allow:
                raise PolicyDenied("no network")
            return replace(options, max_output=10)

        def vet_update(self, options, changes):
            self.vet(replace(options, **changes))
            return changes

    network.policy = Strict(room=1 << 20)
    with pytest.raises(PolicyDenied):
        await AsyncSandbox(backend="far", allow=["api.example.com"]).start()
    async with AsyncSandbox(backend="far") as box:
        assert box.options.max_output == len((await box.exec("seq 100")).stdout) == 10
        with pytest.raises(PolicyDenied):
            await box.network.update(allow=["api.example.com"])
        await box.network.update(deny=["api.example.com"])
        assert (box.options.allow, box.options.deny) == ((), ("api.example.com",))
        with pytest.raises(ConfigError, match="at most 1m"):
            await box.files.write("large", bytes(2 << 20))
        await asyncio.gather(*(box.files.write(f"{it}", bytes(600 << 10)) for it in range(5)))


async def test_a_pool_works_but_refuses_a_tenant_for_one_job(network):
    async with fumehood.AsyncPool(1, backend="far") as pool:
        assert (await pool.run("print(1)")).stdout == "1\n"
        with pytest.raises(ConfigError, match="tenant"):
            await pool.run("print(1)", tenant="someone")


async def test_owners_share_nothing(network):
    async with await AsyncSandbox.open("same", backend="far") as first:
        await first.files.write("file", "")
        snapshot = await first.snapshot()
        [token] = network.service.sessions
        network.policy = SessionPolicy(owner="other")
        async with await AsyncSandbox.open("same", backend="far") as second:
            assert not await second.files.exists("file")
            with pytest.raises(ConfigError, match="snapshot"):
                await second.restore(snapshot)
            assert await call(await Handle.of(second).proxy.peer(), "snapshots.list") == []
            assert (
                len(
                    await call(
                        await Handle.of(second).proxy.peer(), "list", labels=None, state=None
                    )
                )
                == 1
            )
        transport = await network.dial()
        await line.greet(transport, session=token, received=0)
        assert (await line.hear_greeting(transport))[0]["error"] == "SandboxGone"
        transport.close()
        await first.restore(snapshot)


async def test_malformed_calls_are_refused_and_the_session_goes_on(network, caplog):
    peer, _ = await connect(network.dial)
    with pytest.raises(SandboxGone):
        await call(peer, "stats")
    await call(peer, "open", options=codec.to_wire(Options(backend="native")))
    shell = {"program": {"shell": "true"}}
    for op, arguments in [
        ("nothing", {}),
        ("open", {"options": {}}),
        ("stats", {"extra": 1}),
        ("stats", {"return": None}),
        ("processes.execute", {}),
        ("processes.execute", {"launch": 1}),
        ("processes.execute", {"launch": {"program": {"shell": "true", "room": 1}}}),
        ("processes.execute", {"launch": {"program": {"argv": [1]}}}),
        ("processes.execute", {"launch": {"program": {"script": {"language": "perl"}}}}),
        ("processes.execute", {"launch": {**shell, "timeout": -1}}),
        ("processes.execute", {"launch": {**shell, "tty": [0, 1]}}),
        ("processes.execute", {"launch": {**shell, "stdin": {"\0": 5}}}),
        ("interpreters.start", {"id": "1", "context": "a", "launch": shell, "followable": False}),
        ("files.read", {"path": "/workspace", "offset": -1, "size": None}),
        ("files.mkdir", {"path": "/tmp/x", "roots": ["/"]}),
        ("files.put_tree", {"path": "/workspace", "pieces": []}),
        ("network.update", {"changes": {"allow": ["example.com"]}}),
        ("envd.describe", {"path": "/workspace"}),
        ("update", {"changes": {"memory": 1}}),
        ("stop", {}),
    ]:
        with pytest.raises(ConfigError):
            await call(peer, op, **arguments)
    assert (await call(peer, "processes.execute", launch=shell))["exit_code"] == 0
    assert caplog.records == []
    await hang_up(peer)
    await until(lambda: network.service.idle)


@pytest.mark.parametrize(
    "sent",
    [
        b"x" * 5000,
        b"[]\n",
        b'{"protocol": 1}\n',
        b'{"protocol": 2, "received": 7}\n',
        b'{"protocol": 2, "received": 0}\n' + b"\xff" * 64,
        b'{"protocol": 2, "received": 0}\n' + bytes(12) + b"\x10" + b"\xff" * 16,
    ],
    ids=range(6),
)
async def test_nonsense_ends_the_connection_and_keeps_no_session(network, sent):
    transport = await network.dial()
    await transport.write(sent)
    async with asyncio.timeout(60):
        await asyncio.gather(*network.serving)
    assert not network.service.sessions
    transport.close()


async def test_records_and_errors_come_back_as_they_went():
    display = fumehood.Display("image/png", b"\x89", {"image/png": b"\x89", "text/plain": "\udc80"})
    error = fumehood.CellError("E", "m", "t")
    result = fumehood.Result(stdout_bytes=b"\0\xff", displays=[display], error=error)
    message = b"".join(await plain.encode(result))
    value = plain.decode(message[plain.HEADER.size : -4], memoryview(message)[-4:])
    assert plain.revive(fumehood.Result, value) == result

    for sent in (FileNotFoundError(2, "No", "/a"), fumehood.RateLimited("x", 2.5), TimeoutError()):
        back = plain.error_of(plain.error_message(sent))
        assert (type(back), str(back), vars(back)) == (type(sent), str(sent), vars(sent))
    assert plain.error_message(KeyError("a secret")) is None
    assert type(plain.error_of({"error": "__builtins__"})) is fumehood.FumehoodError


def test_a_write_is_checked_as_it_is_made_like_any_other_path():
    assert Write({"a": b"1"}).files == {"/workspace/a": b"1"}
    for path in ("", "a\0b"):
        with pytest.raises(fumehood.ConfigError, match="a path"):
            Write({path: b""})


def test_only_this_users_process_is_ours(monkeypatch):
    near, far = socket.socketpair()
    with near, far:
        assert peers.is_ours(near)
        other = os.geteuid() + 1
        monkeypatch.setattr(os, "geteuid", lambda: other)
        assert not peers.is_ours(near)
