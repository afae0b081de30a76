"""Replicas' shared state under faults that a real cluster will not give on demand."""

import asyncio
import copy
import ssl
from contextlib import AsyncExitStack
from dataclasses import replace
from types import SimpleNamespace

import aiohttp
import httpx
import pytest
from aiohttp import web

from fumehood import list_sandboxes
from fumehood.backends.kubernetes.api import Cluster, Refused
from fumehood.cli import serve
from fumehood.errors import BackendUnavailable, ConfigError
from fumehood.options import Options
from fumehood.server import app, listener
from fumehood.server.keys import Key
from fumehood.server.replicas import leases, objects, peers, replica, store
from fumehood.server.service import Service
from fumehood.server.site import Site
from fumehood.store.records import Leftover, Record

SECRET = "e2b_" + "0" * 40


class GaveUp(Exception):
    pass


class Memory(Cluster):
    """`faults` has, for each coming write, None, or an error and whether it lands all the same."""

    def __init__(self):
        self.objects, self.faults, self.revision = {}, [], 0

    async def close(self):
        pass

    async def call(self, method, path, body=None, labelSelector="", **query):
        await asyncio.sleep(0)
        if method == "GET" and "/" not in path:
            owner = labelSelector.partition("fumehood/key=")[2] or None
            items = [it for name, it in self.objects.items() if name.startswith(path)]
            items = [it for it in items if it["metadata"]["labels"].get("fumehood/key") == owner]
            return {"items": copy.deepcopy(items), "metadata": {}}
        fault = self.faults.pop(0) if self.faults and method != "GET" else None
        answer = self._do(method, path, copy.deepcopy(body)) if not fault or fault[1] else None
        if fault:
            raise fault[0]
        return copy.deepcopy(answer)

    def _do(self, method, path, body):
        if method == "POST":
            if (path := f"{path}/{body['metadata']['name']}") in self.objects:
                raise Refused("exists", 409)
        elif path not in self.objects:
            raise Refused("missing", 404)
        elif method == "GET":
            return self.objects[path]
        else:
            expected = (body.get("preconditions") or body["metadata"]).get("resourceVersion")
            if expected not in (None, objects.revision_of(self.objects[path])):
                raise Refused("changed", 409)
            if method == "DELETE":
                return self.objects.pop(path)
        self.revision += 1
        body["metadata"] |= {"resourceVersion": str(self.revision), "namespace": "state"}
        self.objects[path] = body
        return body


@pytest.fixture
def cluster(monkeypatch):
    def give_up(reason):
        raise GaveUp(reason)

    async def connect(options, namespace=None):
        view = copy.copy(memory)
        view.namespace, view.call = namespace or "sandboxes", memory.call
        return view

    memory = Memory()
    monkeypatch.setattr(leases, "give_up", give_up)
    monkeypatch.setattr(store, "give_up", give_up)
    monkeypatch.setattr(store, "_RETRY_SECONDS", 0)
    monkeypatch.setattr(objects, "connect", connect)
    return memory


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1e9)
    monkeypatch.setattr(leases, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


async def joined(cluster):
    one = leases.Leases(cluster, "192.0.2.1:7767")
    await one.join()
    await one.refresh()
    return one


async def loaded(cluster, folder):
    held = await joined(cluster)
    await held.take("team")
    records = store.SharedStore(folder, cluster, cluster, held)
    await records.load("team")
    return records


def record(id, **changes):
    plain = {"owner": "team", "state": "running", "reason": None, "created": 1.0, "started": 1.0}
    plain |= {"backend": "kubernetes", "labels": {"a": "b"}, "extra": {}, "options_json": "{}"}
    return Record(id=id, name=f"box-{id}", storage=f"files{id}", **{**plain, **changes})


async def test_one_of_two_replicas_gets_a_key_and_keeps_it_while_it_renews(cluster, clock):
    first, second = await joined(cluster), await joined(cluster)
    assert await asyncio.gather(first.take("team"), second.take("team")) == [True, False]
    for _ in range(10):
        clock.now += 10
        await first.refresh()
        await second.refresh()
        assert not await second.take("team")


async def test_a_silent_replica_stops_before_another_may_take_its_key(cluster, clock):
    first = await joined(cluster)
    await first.take("team")
    second, began, stopped = await joined(cluster), clock.now, None
    while not await second.take("team"):
        clock.now += 1
        await second.refresh()
        try:
            first.check()
        except GaveUp:
            stopped = stopped or clock.now
    assert stopped - began == 20
    assert leases.SECONDS < clock.now - began < leases.SECONDS + 3


@pytest.mark.parametrize("lost", ["fumehood-key-team", "fumehood-replica"])
async def test_a_replica_whose_lease_is_deleted_gives_up(cluster, lost):
    held = await joined(cluster)
    await held.take("team")
    await held.refresh()
    cluster.objects = {name: it for name, it in cluster.objects.items() if lost not in name}
    with pytest.raises(GaveUp):
        await held.refresh()


async def test_the_next_holder_finds_records_stopped_and_removes_the_old_pod(cluster, tmp_path):
    left = Leftover("storage", "half", "team", "2", "{}")
    await (await loaded(cluster, tmp_path)).commit(add=[record("1")], leave=[left])
    cluster.objects["pods/fumehood-files1"] = {"metadata": {"resourceVersion": "1"}}
    later = await loaded(cluster, tmp_path)
    assert later.list("team") == [record("1", state="stopped", reason=store._ABANDONED)]
    assert later.leftovers() == [left]
    await later.fence(record("1"))
    await later.commit(delete=[record("1")], settle=[left])
    assert [name for name in cluster.objects if not name.startswith("leases")] == []


@pytest.mark.parametrize("lands", [True, False])
async def test_a_write_with_no_answer_is_seen_through(cluster, tmp_path, lands):
    records = await loaded(cluster, tmp_path)
    for step in ({"add": [record("1")]}, {"change": {"1": {"storage": "new"}}}):
        cluster.faults = [(BackendUnavailable("no answer"), lands)]
        await records.commit(**step)
    assert (await loaded(cluster, tmp_path)).by_id("1").storage == "new"


async def test_a_write_that_stays_in_doubt_is_not_reported_as_undone(cluster, tmp_path):
    records = await loaded(cluster, tmp_path)
    cluster.faults = [(BackendUnavailable("no answer"), True)] * 20
    with pytest.raises(GaveUp, match="cannot tell"):
        await records.commit(add=[record("1")])


async def test_a_refused_write_undoes_the_rest_of_its_commit(cluster, tmp_path):
    records = await loaded(cluster, tmp_path)
    cluster.faults = [None, (Refused("exceeded quota", 403), False)]
    with pytest.raises(Refused, match="quota"):
        await records.commit(add=[record("1"), record("2")])
    assert records.list("team") == (await loaded(cluster, tmp_path)).list("team") == []


async def test_newer_and_damaged_objects_are_refused_by_name(cluster, tmp_path):
    await (await loaded(cluster, tmp_path)).commit(add=[record("1")])
    secret = cluster.objects["secrets/fumehood-sandbox-1"]
    secret["data"] = {}
    with pytest.raises(ConfigError, match="state/fumehood-sandbox-1 is damaged"):
        await loaded(cluster, tmp_path)
    for name in ("secrets/fumehood-sandbox-1", "leases/fumehood-key-team"):
        cluster.objects[name]["metadata"]["annotations"]["fumehood/version"] = "2"
        with pytest.raises(ConfigError, match=f"{name.partition('/')[2]} has version 2.*upgrade"):
            await loaded(cluster, tmp_path)


def test_a_change_of_keys_that_loses_a_race_is_made_again(cluster):
    shared = objects.SharedKeys(Options(), "state")
    shared.create(Key(name="one"))
    cluster.faults = [(Refused("changed", 409), False)]
    shared.create(Key(name="two"))
    shared.revoke("one")
    assert [(it.name, it.revoked) for it in shared.read()] == [("one", True), ("two", False)]


@pytest.fixture
async def pair(cluster, tmp_path):
    """Two replicas on loopback, of which the first holds the key. They start no sandbox."""
    defaults = replace(Options(), api_key=SECRET)
    async with AsyncExitStack() as stack:
        found = []
        for _ in range(2):
            front, back = (stack.enter_context(listener.bind("127.0.0.1", 0)) for _ in range(2))
            url, address = f"http://127.0.0.1:{front.getsockname()[1]}", back.getsockname()
            joining = replica.connected(tmp_path, defaults, "state", f"127.0.0.1:{address[1]}")
            one = await stack.enter_async_context(joining)
            service = Service(tmp_path, defaults, Site(), replica=one)
            server = listener.Listener(app.build(service))
            await server.start(front, None)
            stack.push_async_callback(server.drain, 0, asyncio.Event())
            stack.callback((await server.also(back, one.peers.server_context)).close)
            await one.join(service)
            session = aiohttp.ClientSession(headers={"X-API-Key": SECRET})
            get = (await stack.enter_async_context(session)).get
            assert (await get(f"{url}/v1/sandboxes")).status == 200
            found.append(SimpleNamespace(url=url, port=address[1], get=get, replica=one))
        yield found


async def test_the_replicas_port_takes_only_their_own_certificate(pair, cluster, tmp_path):
    holder = pair[0]
    url = f"https://127.0.0.1:{holder.port}/v1/sandboxes"

    def context(identity):
        made = peers._context(ssl.PROTOCOL_TLS_CLIENT, identity, tmp_path)
        made.verify_mode = ssl.CERT_NONE
        return made

    assert (await holder.get(url, ssl=context(await peers.shared_identity(cluster)))).status == 200
    for stranger in (False, context(peers.new_identity())):
        with pytest.raises(aiohttp.ClientError):
            await holder.get(url, ssl=stranger)


async def test_a_key_is_not_sent_to_a_stranger_at_a_replicas_address(pair, tmp_path):
    heard = []

    async def hear(request):
        heard.append(request)
        return web.Response()

    context = peers._context(ssl.PROTOCOL_TLS_SERVER, peers.new_identity(), tmp_path)
    context.verify_mode = ssl.CERT_NONE
    loop = asyncio.get_running_loop()
    async with await loop.create_server(web.Server(hear), "127.0.0.1", 0, ssl=context) as stranger:
        misdirect(pair, stranger.sockets[0].getsockname()[1])
        assert (await pair[1].get(f"{pair[1].url}/v1/sandboxes")).status == 503
    assert heard == []


async def test_a_forwarded_request_is_not_forwarded_again(pair, caplog):
    misdirect(pair, pair[1].port)  # The second now forwards to itself.
    caplog.set_level("INFO", "fumehood.server")
    answer = await pair[1].get(f"{pair[1].url}/v1/sandboxes")
    assert (answer.status, answer.headers["Retry-After"]) == (503, "2")
    assert len([it for it in caplog.records if it.message == "request"]) <= 2


async def test_a_forwarded_call_ends_once_no_replica_is_at_that_address(pair, cluster, monkeypatch):
    monkeypatch.setattr(peers, "CONNECT_SECONDS", -1)
    holder, other = (it.replica for it in pair)
    arrived = asyncio.Event()

    async def never_answer(request, authenticate):
        arrived.set()
        await asyncio.Future()

    holder._following.cancel()
    holder.elsewhere = never_answer
    call = asyncio.ensure_future(pair[1].get(f"{pair[1].url}/v1/sandboxes"))
    await arrived.wait()
    lease = cluster.objects.pop(f"leases/{holder._leases.identity}")
    lease["metadata"]["name"] = "fumehood-replica-restarted"
    cluster.objects["leases/fumehood-replica-restarted"] = lease
    await other._look_again()
    await other._look_again()
    assert not call.done()
    del cluster.objects["leases/fumehood-replica-restarted"]
    answer = await call
    assert (answer.status, "broke off" in await answer.text()) == (503, True)


async def test_a_call_for_a_holder_that_has_just_left_is_served_by_the_next(pair, cluster):
    holder, other = (it.replica for it in pair)
    holder._following.cancel()

    async def leave_and_say_nothing(reader, writer):
        await holder._leases.leave()
        await reader.read()
        writer.close()

    async with await asyncio.start_server(leave_and_say_nothing, "127.0.0.1") as silent:
        misdirect(pair, silent.sockets[0].getsockname()[1])
        # Not aiohttp, which would hide a dropped connection by asking again.
        async with httpx.AsyncClient(headers={"X-API-Key": SECRET}, trust_env=False) as client:
            answer = await client.get(f"{pair[1].url}/v1/sandboxes", timeout=60)
    assert answer.status_code == 200 and other._serving


async def test_a_client_cannot_pass_for_a_replica(pair):
    forged = {"X-Forwarded-Fumehood": "ask https 192.0.2.9"}
    for one in pair:
        answer = await one.get(f"{one.url}/v1/sandboxes", headers=forged)
        assert await answer.json() == {"sandboxes": [], "next": None}


async def test_a_websocket_passes_through_a_replica(pair):
    where = {"backend": "remote", "url": pair[1].url, "api_key": SECRET}
    assert await asyncio.to_thread(list_sandboxes, **where) == []


async def test_a_refused_websocket_keeps_its_reason_through_a_replica(pair):
    handshake = {"Upgrade": "websocket", "Connection": "Upgrade"}
    answers = [await it.get(f"{it.url}/v1/sandboxes/none", headers=handshake) for it in pair]
    assert [it.status for it in answers] == [404, 404]
    assert await answers[0].json() == await answers[1].json()


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--state-namespace state", "give both"),
        ("--state-namespace state --peer-address 0.0.0.0", "own IP address"),
        ("--state-namespace state --peer-address example.com", "own IP address"),
        ("--state-namespace a/b --peer-address 127.0.0.1", "--state-namespace must be"),
        ("--state-namespace state --peer-address [::1]:1 --backend native", "kubernetes back end"),
    ],
)
def test_a_replicas_wrong_flags_are_refused(flags, said):
    with pytest.raises(ConfigError, match=said):
        serve.command.main(flags.split(), standalone_mode=False)


async def test_sandboxes_may_not_run_beside_the_keys(cluster, tmp_path):
    with pytest.raises(ConfigError, match="has the keys"):
        async with replica.connected(tmp_path, Options(), "sandboxes", "127.0.0.1:1"):
            pass


def misdirect(pair, port):
    """Make the second replica take `port` for the holder's."""
    others = pair[1].replica.peers
    forward = others.forward
    others.forward = lambda request, address: forward(request, f"127.0.0.1:{port}")
