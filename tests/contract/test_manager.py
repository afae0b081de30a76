"""The lifecycle of named sandboxes, in the core that the daemon and the server share."""

import asyncio
import os
import uuid
from dataclasses import replace

import pytest
from managers import box, destroy_all, manager_in, output, said, until
from network_servers import Web, serving

from fumehood import ConfigError, Credential, RateLimited, SandboxGone
from fumehood.backends import registry
from fumehood.backends.base import Ending
from fumehood.options.services import Service
from fumehood.store import list_records

NATIVE = {"backend": "native"}
native = pytest.mark.backends("native")


@pytest.fixture
async def manager(tmp_path):
    async with manager_in(tmp_path) as manager:
        yield manager
    async with manager_in(tmp_path) as again:
        await destroy_all(again)
        assert again.store.leftovers() == []
        assert list((again.store.folder / "logs").iterdir()) == []


@pytest.fixture
def web():
    with serving(Web) as server:
        yield server.server_address[1]


def log_of(managed, source):
    return "".join(entry.text for entry in managed.logs() if entry.source == source)


@pytest.mark.slow("docker")
async def test_a_sandbox_from_its_creation_to_its_end(manager, options):
    asked = said(options, setup="echo once | tee -a setups ~/kept", services="echo up >> starts")
    managed = await manager.open("work", asked)
    assert managed.options.disk == 10 << 30
    await output(managed, "until test -s starts; do sleep 0.05; done")
    sleeper = await box(managed).spawn("sleep 600")
    for _ in range(2):
        await managed.pause()
    assert [record.state for record in list_records(manager.store.folder)] == ["paused"]
    assert await manager.open("work", said()) is managed
    await output(managed, f"kill -0 {sleeper.pid}")

    for _ in range(2):
        await managed.stop()
        await managed.pause()
    assert (managed.state, managed.supervisor, manager.running) == ("stopped", None, 0)
    await manager.open("work", asked)
    await output(managed, "until test $(wc -l < starts) = 2; do sleep 0.05; done")
    assert await output(managed, "cat setups ~/kept") == "once\nonce"
    assert log_of(managed, "setup") == "once\n"
    assert "stopped: it was stopped\nstarted\n" in log_of(managed, "fumehood")

    for step in (managed.destroy, managed.destroy, managed.stop, managed.pause):
        await step()
    assert (managed.state, manager.get("", "work"), manager.list("")) == ("gone", None, [])
    with pytest.raises(SandboxGone):
        await managed.start()
    assert await output(await manager.open("work", said(options)), "ls") == ""


@pytest.mark.slow("docker")
async def test_forks_and_restores_are_independent_copies(manager, options):
    managed = await manager.open("source", said(options, setup="echo once >> setups"))
    await output(managed, "echo 1 > file")
    snapshot = await managed.snapshot("first")
    await output(managed, "echo 2 > file; touch later")
    one, two = await managed.forks(["one", None])
    await output(one, "echo 3 > file")
    await managed.restore("first")
    found = [
        await output(each, "cat file setups; test -e later && echo later; true")
        for each in (managed, one, two)
    ]
    assert found == ["1\nonce", "3\nonce\nlater", "2\nonce\nlater"]
    assert [it.id for it in await manager.snapshots_of("").list()] == [snapshot.id]


@native
async def test_a_snapshot_fork_or_restore_leaves_a_stopped_sandbox_stopped(manager):
    managed = await manager.open("source", said(NATIVE))
    await output(managed, "echo 1 > file")
    await managed.pause()
    snapshot = await managed.snapshot()
    assert managed.supervisor.paused
    await managed.resume()
    await output(managed, "echo 2 > file")
    await managed.stop()
    assert await output(await managed.fork(), "cat file") == "2"
    await managed.restore(snapshot)
    assert (managed.state, manager.running) == ("stopped", 1)
    await managed.start()
    assert await output(managed, "cat file") == "1"


@native
async def test_a_restore_or_fork_that_is_refused_changes_nothing(manager):
    managed = await manager.open("a", said(NATIVE, max_running=2))
    supervisor = managed.supervisor
    with pytest.raises(ConfigError, match="nowhere"):
        await managed.restore("nowhere")
    with pytest.raises(ConfigError, match="already"):
        await managed.forks(["b", "a"])
    with pytest.raises(RateLimited):
        await managed.forks(["b", "c"])
    assert managed.supervisor is supervisor and supervisor.guest.alive
    assert ([it.name for it in manager.list("")], manager.store.leftovers()) == (["a"], [])
    assert (await managed.fork("b")).state == "running"


@native
async def test_those_who_open_one_name_at_once_get_one_sandbox(manager):
    asked = said(NATIVE, setup="echo x >> setups")
    sandboxes = await asyncio.gather(*(manager.open("one", asked) for _ in range(5)))
    assert len(set(sandboxes)) == 1
    assert await output(sandboxes[0], "cat setups") == "x"
    other = await manager.open("one", said(NATIVE, owner="another"))
    assert await output(other, "ls") == ""
    assert manager.by_id(other.record.id) is other


@native
async def test_a_failed_or_cancelled_creation_leaves_nothing(manager):
    with pytest.raises(ConfigError, match=r"status 3.*'no luck'"):
        await manager.open("a", said(NATIVE, setup="touch half; echo no luck >&2; exit 3"))
    began = asyncio.Event()

    async def populate(supervisor):
        began.set()

    slow = said(NATIVE, setup="touch half; sleep 600")
    opening = asyncio.create_task(manager.open("a", slow, populate=populate))
    await began.wait()
    waiting = asyncio.create_task(manager.open("a", said(NATIVE)))
    await asyncio.sleep(0)
    assert manager.list("") == [] and manager.get("", "a") is None
    opening.cancel()
    assert await output(await waiting, "ls") == ""
    assert (manager.store.leftovers(), manager.running) == ([], 1)


@native
async def test_options_that_differ_are_named(manager):
    own = said(memory="256m", allow=["a.example.com", "b.example.com"], env={"A": "private"})
    managed = await manager.open("a", own)
    await managed.stop()
    assert managed.record.backend in ("native", "docker")
    for keywords, words in [
        ({"memory": "128m"}, "memory='256m', not '128m'"),
        ({"allow": []}, r"allow=\['a.example.com', 'b.example.com'\], not \[\]"),
        ({"profile": "strict"}, "profile='default', not 'strict'"),
        ({"isolation": "vm"}, "isolation="),
        ({"audit": "/tmp/a.jsonl"}, "audit=None"),
        ({"env": {"A": "other"}}, r"env with another value, or none, for \['A'\];"),
    ]:
        with pytest.raises(ConfigError, match=words):
            await manager.open("a", said(**keywords))
        assert managed.state == "stopped"
    await manager.open("a", said(backend="auto", allow="b.example.com a.example.com", timeout=1))
    assert managed.supervisor.options.memory == 256 << 20


@native
async def test_a_restart_keeps_the_network_as_it_was_updated(tmp_path, manager, web):
    credential = Credential(f"web.example.com:{web}", "x-key", "secret", plain_http=True)
    network = {"hosts": {"web.example.com": "127.0.0.1"}, "credentials": [credential]}
    asked = said(NATIVE, allow=[f"web.example.com:{web}"], **network)
    fetch = f"import urllib.request; urllib.request.urlopen('http://web.example.com:{web}/')"
    managed = await manager.open("a", asked)
    await managed.stop()
    await managed.start()
    assert (await box(managed).exec(["python3", "-c", fetch])).ok
    await box(managed).network.update(allow=[])
    await manager.shutdown()
    async with manager_in(tmp_path) as again:
        with pytest.raises(ConfigError, match=r"allow=\[\], not.*fumehood update a"):
            await again.open("a", asked)
        managed = await again.open("a", said(**network))
        assert not (await box(managed).exec(["python3", "-c", fetch])).ok
        assert not (await box(await managed.fork()).exec(["python3", "-c", fetch])).ok


@native
async def test_no_secret_is_stored_and_a_start_without_one_says_so(tmp_path, manager):
    secret = uuid.uuid4().hex
    secrets = {
        "credentials": [Credential("api.example.com", "x-key", secret)],
        "env": {"API_KEY": secret},
    }
    asked = said(NATIVE, allow="api.example.com", setup="echo $API_KEY", **secrets)
    managed = await manager.open("a", replace(asked, env={**asked.env, "COLOUR": "red"}))
    assert (managed.warnings, log_of(managed, "setup")) == ((), "[redacted]\n")
    await manager.shutdown()
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"api.example.com" in stored and secret.encode() not in stored

    async with manager_in(tmp_path) as again:
        managed = await again.open("a", said())
        assert await output(managed, "echo $COLOUR $API_KEY") == "red"
        credential, variable = managed.warnings
        assert "api.example.com" in credential and "API_KEY" in variable
        await again.open("a", said(**secrets))
        assert managed.warnings == (variable,)
        await managed.stop()
        await managed.start()
        assert (await output(managed, "echo $API_KEY"), managed.warnings) == (secret, ())


@native
@pytest.mark.parametrize("limit", ["idle_timeout", "lifetime"])
async def test_expiry_stops_a_sandbox_with_a_service_and_keeps_its_files(manager, limit):
    services = "while echo tick; do sleep 0.1; done"
    managed = await manager.open("a", said(NATIVE, services=services, **{limit: 1.5}))
    await until(lambda: managed.record.state == "stopped")
    assert limit[:4] in manager.list("")[0].reason
    assert "tick" in log_of(managed, "service-1")


@native
async def test_a_sandbox_that_dies_is_stopped_and_frees_its_place(manager):
    managed = await manager.open("a", said(NATIVE))
    await output(managed, "echo kept > file")
    with pytest.raises(RateLimited, match="max_running"):
        await manager.open("b", said(NATIVE, max_running=1))
    states = []
    manager.on_change.append(lambda managed: states.append(managed.state))
    managed.supervisor.guest.abort(Ending("its guest broke the protocol"))
    assert managed.state == "stopped"
    await until(lambda: not manager.running)
    assert (states, managed.record.reason) == (["stopped"], "its guest broke the protocol")
    await manager.open("b", said(NATIVE, max_running=1))
    with pytest.raises(RateLimited):
        await manager.open("a", said(max_running=1))
    assert await output(await manager.open("a", said(max_running=2)), "cat file") == "kept"


@native
async def test_a_service_that_breaks_does_not_lock_its_owner_out(manager):
    service = Service("test ! -e broken && touch /tmp/up && sleep 600", check="test -e /tmp/up")
    managed = await manager.open("a", said(NATIVE, services=service))
    await output(managed, "touch broken")
    await managed.stop()
    with pytest.raises(ConfigError, match=r"status 1.*runs on"):
        await managed.start()
    await output(await manager.open("a", said()), "rm broken; until test -e /tmp/up; do :; done")


@native
async def test_a_stop_does_not_wait_for_a_service_to_be_healthy(manager):
    service = Service("sleep 600", check="test ! -e broken", timeout=None)
    managed = await manager.open("a", said(NATIVE, services=service))
    await output(managed, "touch broken")
    await managed.stop()
    starting = asyncio.create_task(managed.start())
    await until(lambda: managed._awaits_services)
    await managed.stop()
    with pytest.raises(SandboxGone):
        await starting
    assert managed.record.reason == "it was stopped"


@native
async def test_what_a_back_end_cannot_do(manager, monkeypatch):
    managed = await manager.open("a", said(NATIVE))
    managed.supervisor.guest.boundary.pause_keeps_memory = False
    await managed.pause()
    assert managed.state == "stopped"
    monkeypatch.setattr(type(registry.get("native")), "keeps_storage", False)
    with pytest.raises(ConfigError, match="cannot keep"):
        await manager.open("b", said(NATIVE))


@pytest.mark.slow
@pytest.mark.backends("docker")
async def test_a_sandbox_stays_with_the_engine_that_made_it(tmp_path, manager, monkeypatch):
    await output(await manager.open("a", said(backend="docker")), "echo kept > file")
    await manager.shutdown()
    with monkeypatch.context() as patch:
        patch.setitem(os.environ, "DOCKER_HOST", f"unix://{tmp_path}/none.sock")
        async with manager_in(tmp_path) as again:
            assert await output(await again.open("a", said()), "cat file") == "kept"


@native
async def test_a_lifetime_is_the_prepared_one_and_starts_after_setup(tmp_path):
    async with manager_in(tmp_path, prepare=lambda _, it: replace(it, lifetime=0.3)) as manager:
        managed = await manager.open("capped", said(NATIVE, lifetime="1h", setup="sleep 0.6"))
        await until(lambda: managed.record.state == "stopped")
        assert "lifetime of 0.3 s" in managed.record.reason
        await managed.destroy()


@native
async def test_the_log_has_all_of_a_burst(manager):
    managed = await manager.open("loud", said(NATIVE, setup="seq 40000"))
    assert log_of(managed, "setup").split() == [str(number + 1) for number in range(40_000)]


@native
@pytest.mark.parametrize("kind", ["mounts", "workspace"])
async def test_files_can_be_saved_after_a_folder_of_the_hosts_has_gone(manager, tmp_path, kind):
    (folder := tmp_path / "lent").mkdir()
    lent = {"workspace_mode": "readonly", "workspace": folder}
    asked = said(NATIVE, **lent if kind == "workspace" else {"mounts": f"{folder}:/lent"})
    managed = await manager.open("bereft", replace(asked, setup=("echo work > ~/kept",)))
    await managed.stop()
    folder.rmdir()
    with pytest.raises(ConfigError, match="lent"):
        await managed.start()
    heir = await manager.open("heir", said(NATIVE, snapshot=await managed.snapshot()))
    assert await output(heir, "cat ~/kept") == "work"


@native
async def test_a_restore_mends_a_home_that_keeps_it_from_starting(manager):
    managed = await manager.open("spoilt", said(NATIVE, functions={"beat": lambda: 1}))
    await output(managed, "echo work > kept; chmod -R a-w ~")
    await managed.stop()
    with pytest.raises(ConfigError, match="snapshot take spoilt"):
        await managed.start()
    await managed.restore(await managed.snapshot())
    await managed.start()
    assert await output(managed, "cat kept") == "work"


@native
async def test_opening_is_use(manager):
    link = (await manager.open("idle", said(NATIVE, idle_timeout="1h"))).supervisor.guest
    await until(lambda: link.idle_for() > 0.05)
    before = link.clock.time()
    await manager.open("idle", said())
    assert link.idle_for() <= link.clock.time() - before + 0.01
