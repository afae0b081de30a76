"""Snapshots of real sandboxes: what they keep, what they share, and what they leave alone."""

import asyncio
import json
import sqlite3
from contextlib import asynccontextmanager, closing
from dataclasses import replace

import pytest

from fumehood import AsyncSandbox, ConfigError, FumehoodError, Sandbox
from fumehood.client.handle import Handle
from fumehood.options import resolve
from fumehood.snapshots import SnapshotStore
from fumehood.snapshots.draft import Draft
from fumehood.supervisor.core import Supervisor
from fumehood.supervisor.snapshotting import take

AWKWARD = r"""
import os
os.makedirs("a/closed/inner"); os.makedirs("empty"); os.mkdir("sticky"); os.chmod("sticky", 0o1777)
for name in (b"a/closed/inner/x", b"a.b", b"\xff\n -odd", b"n" * 255, b"secret"):
    open(name, "wb").write(name)
open("large", "wb").write(os.urandom(700_000) + bytes(300_000))
open("nothing", "w").close()
with open("sparse", "wb") as file:
    file.seek(100_000_001); file.write(b"middle"); file.truncate(300 << 20)
os.link("a/closed/inner/x", "z-hard"); os.symlink("/etc/passwd", "out"); os.symlink("no", "broken")
open(os.path.expanduser("~/.rc"), "w").write("home")
os.symlink(os.path.expanduser("~/.rc"), "to-home")
os.chmod("large", 0o751); os.chmod("secret", 0); os.utime("a.b", ns=(1, 1234567891234567891))
os.chmod("a/closed", 0)
"""
DESCRIBE = r"""
import hashlib, json, os, stat
found = {}
def look(path):
    info = os.lstat(path)
    found[path] = row = [info.st_mode, info.st_mtime_ns]
    if stat.S_ISLNK(info.st_mode):
        row.append(os.readlink(path).replace(os.environ["HOME"], "~"))
        return
    os.chmod(path, 0o700)
    if stat.S_ISDIR(info.st_mode):
        for name in sorted(os.listdir(path)):
            look(f"{path}/{name}")
    else:
        with open(path, "rb") as file:
            file.seek(100_000_000 if path == "sparse" else 0)
            row += [info.st_size, info.st_nlink, hashlib.md5(file.read(2 << 20)).hexdigest()]
for name in sorted(os.listdir()):
    look(name)
print(json.dumps([found, open("to-home").read()]))
"""
STORED = {"memory": "256m", "disk": "1g"}


@pytest.fixture
def store(tmp_path):
    return SnapshotStore(tmp_path / "store")


@pytest.fixture
def start(tmp_path):
    @asynccontextmanager
    async def start(keywords, **more):
        options = replace(resolve({**keywords, **more}), snapshot_store=str(tmp_path / "store"))
        supervisor = await Supervisor.start(options)
        try:
            yield supervisor, Handle.around(supervisor).as_a(AsyncSandbox)
        finally:
            await supervisor.close()

    return start


@pytest.fixture
def sent(monkeypatch):
    """The sizes of the pages that guests send."""
    sizes, add = [], Draft.add

    def counting(self, pages, chunks=()):
        sizes.extend(map(len, pages))
        add(self, pages, chunks)

    monkeypatch.setattr(Draft, "add", counting)
    return sizes


async def sh(box, command):
    result = await box.exec(command, timeout=120)
    assert result.ok, result
    return result.stdout


async def python(box, code):
    return await sh(box, ["python3", "-c", code])


async def test_awkward_files_move_to_another_back_end_through_an_archive(
    backend, options, start, store, tmp_path
):
    async with start(options) as (supervisor, box):
        await python(box, AWKWARD)
        snapshot = await take(supervisor, name="first")
        before = json.loads(await python(box, DESCRIBE))
    assert before[0]["secret"][0] & 0o777 == 0
    assert snapshot.size < 1 << 20
    await store.export("first", tmp_path / "first.tar")
    await store.delete(snapshot)
    await store.import_(tmp_path / "first.tar")
    for target in (options, *([{"backend": "native"}] if backend != "native" else [])):
        async with start(target, snapshot="first", disk="32m") as (_, copy):
            assert json.loads(await python(copy, DESCRIBE)) == before


@pytest.mark.parametrize("kind", [{}, STORED], ids=["tmpfs", "stored"])
@pytest.mark.slow("docker")
async def test_only_changes_are_sent_and_none_is_missed(options, start, sent, kind):
    change = """
import mmap, os
times = os.stat("same")
open("same", "w").write("new")
os.utime("same", ns=(times.st_atime_ns, times.st_mtime_ns))
with open("mapped", "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
    memory[0] += 1
"""
    hold = "import mmap; f = open('held', 'r+b'); m = mmap.mmap(f.fileno(), 0); m[0] = 49"
    async with start(options, **kind) as (supervisor, box):
        await sh(
            box, "head -c 4000000 /dev/urandom >big; printf old >same; printf 1 | tee mapped held"
        )
        assert (await box.run(hold)).ok
        first = await take(supervisor)
        assert sum(sent) > 4_000_000
        await python(box, change)
        assert (await box.run("m[0] = 51")).ok
        sent.clear()
        second = await take(supervisor)
        assert sum(sent) < 20_000
        checksum = await sh(box, "cksum big")
    for snapshot, expected in ((first, "old11"), (second, "new23")):
        async with start(options, snapshot=snapshot) as (_, copy):
            assert await sh(copy, "cat same mapped held; cksum big") == expected + checksum


async def test_a_copy_is_of_one_moment_and_the_processes_go_on(options, start):
    counter = """
import itertools, os
first, last = (os.open(name, os.O_RDWR | os.O_CREAT) for name in "az")
for count in itertools.count():
    for fd in (first, last):
        os.pwrite(fd, b"%20d" % count, 0)
"""
    watcher = """
import os, time
if not (child := os.fork()):
    time.sleep(600)
open("watching", "w").close()
os.waitpid(child, os.WUNTRACED)
open("saw-a-stop", "w").close()
"""
    async with start(options) as (supervisor, box):
        await sh(box, "head -c 8000000 /dev/urandom >middle")
        await box.spawn(["python3", "-c", counter])
        await box.spawn(["python3", "-c", watcher])
        await box.spawn("while :; do /bin/true; done")
        await box.spawn("echo $$ >stopped; kill -STOP $$; touch woken")
        await sh(box, "until test -s z -a -e watching -a -s stopped; do sleep 0.05; done")
        await sh(box, "until grep -q 'State:.T' /proc/$(cat stopped)/status; do sleep 0.05; done")
        snapshot, _, meanwhile = await asyncio.gather(
            take(supervisor), take(supervisor), sh(box, "echo served")
        )
        assert meanwhile == "served\n"
        await sh(box, 'was=$(cat z); while test "$was" = "$(cat z)"; do sleep 0.05; done')
        await sh(box, "test ! -e woken -a ! -e saw-a-stop")
        await sh(box, "kill -CONT $(cat stopped); until test -e woken; do sleep 0.05; done")
    # On gvisor, the counter would go on in the copy.
    target = {"backend": "native"} if options["backend"] == "gvisor" else options
    async with start(target, snapshot=snapshot) as (_, copy):
        first, last = map(int, (await sh(copy, "cat a z")).split())
    assert first - last in (0, 1)


@pytest.mark.slow("docker")
async def test_a_failure_leaves_the_sandbox_running_and_the_store_empty(
    options, start, store, sent
):
    async with start(options) as (supervisor, box):
        waiting = await box.spawn("until test -e go; do sleep 0.05; done")
        await sh(box, "mkdir -p " + "d/" * 130)
        with pytest.raises(FumehoodError, match="Nested more than 128 deep"):
            await take(supervisor)
        await sh(box, "rm -r d; head -c 20000000 /dev/urandom >big")
        sent.clear()
        taking = asyncio.create_task(take(supervisor))
        while not sent and not taking.done():
            await asyncio.sleep(0.001)
        taking.cancel()
        await asyncio.wait([taking])
        await sh(box, "touch go")
        assert (await waiting.wait()).ok
        assert await store.list() == []
        snapshot = await take(supervisor)
    with pytest.raises(ConfigError, match="raise `disk`"):
        async with start(options, snapshot=snapshot, disk="8m"):
            pass


async def test_a_paused_sandbox_runs_nothing_while_its_files_are_read(options, start):
    async with start(options) as (supervisor, box):
        await box.files.write("a", "kept")
        await sh(
            box, "(while :; do echo >>ticks; done) >/dev/null 2>&1 & until [ -s ticks ]; do :; done"
        )
        await supervisor.pause()
        size, *later = [(await take(supervisor)).size for _ in range(4)]
        assert later == [size] * 3 and size > 4 and supervisor.paused
        await supervisor.resume()
        await sh(box, f"until [ $(wc -c <ticks) -gt {size} ]; do sleep 0.01; done")
        assert (await box.exec("sleep 60", timeout=0.2)).status == "timeout"


@pytest.mark.slow("docker")
async def test_mounts_and_the_firewalls_files_are_not_copied(options, start, tmp_path):
    (shown := tmp_path / "shown").mkdir(mode=0o755)
    (shown / "theirs").write_text("the host's")
    mounts = [f"{shown}:/workspace/in/data"]
    async with start(options, mounts=mounts, allow=["example.com"]) as (supervisor, box):
        await sh(box, "test -e in/data/theirs -a -e ~/.fumehood/extra.pem && echo own >own")
        snapshot = await take(supervisor)
    async with start(options, snapshot=snapshot) as (supervisor, copy):
        await sh(copy, "test -e own -a ! -e in/data -a ! -e ~/.fumehood/extra.pem")
        await sh(copy, "mkdir in/data; touch in/data/covered")
        snapshot = await take(supervisor)
    with pytest.warns(UserWarning, match="mounts cover.*in/data"):
        async with start(options, snapshot=snapshot, mounts=mounts) as (_, copy):
            assert await sh(copy, "echo in/data/*; cat own") == "in/data/theirs\nown\n"


@pytest.mark.backends("docker")
@pytest.mark.slow
async def test_a_writable_root_is_kept_on_its_own_back_end(options, start, store):
    writable = {**options, "readonly_root": False, "user": "root"}
    async with start(writable) as (supervisor, box):
        await sh(box, "echo root >/opt/mark; echo work >mark")
        snapshot = await take(supervisor)
    try:
        async with start(writable, snapshot=snapshot) as (_, copy):
            assert await sh(copy, "cat /opt/mark mark") == "root\nwork\n"
        with pytest.warns(UserWarning, match="root file system were left out"):
            async with start({"backend": "native"}, snapshot=snapshot) as (_, copy):
                assert await sh(copy, "test ! -e /opt/mark && cat mark") == "work\n"
    finally:
        await store.delete(snapshot)


@pytest.mark.backends("native")
@pytest.mark.slow
async def test_tiny_files_cannot_fill_more_than_disk(options, start):
    scatter = "import os; fd = os.open('a', os.O_RDWR | os.O_CREAT)\n"
    scatter += "for n in range(200): os.pwrite(fd, b'x', n * 124 << 10)\n"
    scatter += "for n in range(9000): open(f'empty{n}', 'w').close()"
    async with start({"backend": "native"}, **STORED) as (supervisor, box):
        await python(box, scatter)
        snapshot = await take(supervisor)
    assert snapshot.size == 200
    with pytest.raises(ConfigError, match="raise `disk`"):
        async with start(options, snapshot=snapshot, memory="64m", disk="33m"):
            pass
    async with start(options, snapshot=snapshot, memory="64m", disk="48m") as (_, copy):
        await sh(copy, "test -e empty8999")


@pytest.mark.backends("native")
async def test_a_damaged_earlier_snapshot_is_not_built_on(options, start, store, tmp_path):
    async with start(options) as (supervisor, box):
        await box.files.write("a", "kept")
        first = await take(supervisor)
        with closing(sqlite3.connect(*tmp_path.glob("store/*/*.sqlite"))) as database, database:
            database.execute("UPDATE pages SET data = x'00'")
        with pytest.raises(FumehoodError, match=f"{first.id} is damaged"):
            await take(supervisor)
        await store.delete(first)
        assert (await take(supervisor)).size == 4


@pytest.mark.backends("docker", "runsc")
@pytest.mark.slow
async def test_with_an_agent_user(options, start):
    async with start(options, agent_user="agent") as (supervisor, box):
        await box.spawn("sleep 600")
        await python(box, AWKWARD)
        snapshot = await take(supervisor)
        before = json.loads(await python(box, DESCRIBE))
    async with start(options, agent_user="agent", snapshot=snapshot) as (_, copy):
        assert json.loads(await python(copy, DESCRIBE)) == before


@pytest.mark.backends("native", "docker", "attached", "microvm", "remote")
@pytest.mark.slow("docker")
@pytest.mark.filterwarnings("error:the snapshot's")
def test_a_reviewed_workspace_takes_the_place_of_a_snapshots(backend, options, tmp_path):
    (tmp_path / "mine").write_text("host\n")
    options = {**options, "disk": "64m"}  # The same with a workspace, so a microVM keeps memory.
    with Sandbox(**options) as box:
        assert box.exec("echo installed >~/tool; mkdir old; echo old | tee old/a mine").ok
        snapshot = box.snapshot()
    names = [None, "on-a-snapshot"] if backend == "native" else [None]
    for name in names:
        given = {**options, "snapshot": snapshot, "workspace": tmp_path}
        with Sandbox.open(name, **given) if name else Sandbox(**given) as box:
            assert box.exec("cat ~/tool mine; ls").stdout == "installed\nhost\nmine\n"
            assert box.changes() == []
            box.files.write("mine", "edited\n")
            if backend == "native":
                with box.fork() as fork:
                    assert "-host\n+edited\n" in fork.diff()
            assert [change.path for change in box.changes()] == ["mine"]
            if name:
                box.destroy()
    if backend == "native":
        with Sandbox(**options, snapshot=snapshot) as box:
            assert box.exec("cat old/a mine").stdout == "old\nold\n"
    snapshot.delete()
