import asyncio
import inspect
import signal
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import fumehood
from fumehood import AsyncPool, FailedJob, Job, Pool
from fumehood.backends import registry
from fumehood.client import supply
from fumehood.errors import BackendUnavailable, ConfigError, SandboxGone

FIRST_USE = "import os; print(os.path.exists('mark')); open('mark', 'w')"
FOREVER = "import time; time.sleep(600)"
native_only = pytest.mark.backends("native")


class Watched:
    """Counts a real back end's sandboxes, and can make it refuse new ones."""

    def __init__(self, monkeypatch, name):
        self.tries = self.most_live = 0
        self.live = set()
        self.room = 1000
        self._monkeypatch = monkeypatch
        self._create = registry.get(name).create
        monkeypatch.setattr(registry.get(name), "create", self.create)

    async def create(self, options):
        self.tries += 1
        if len(self.live) >= self.room:
            raise BackendUnavailable("the engine is full")
        token = object()
        self.live.add(token)
        self.most_live = max(self.most_live, len(self.live))
        try:
            boundary = await self._create(options)
        except BaseException:
            self.live.remove(token)
            raise
        destroy = boundary.destroy

        async def counted_destroy():
            await destroy()
            self.live.discard(token)

        boundary.destroy = counted_destroy
        return boundary


@pytest.fixture
def watched(monkeypatch, options):
    return Watched(monkeypatch, options["backend"])


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


def test_each_use_is_fresh_and_size_caps_live_sandboxes(options, watched):
    with Pool(2, **options) as pool:
        assert len(watched.live) == 2
        with pool.sandbox() as box:
            twice = [box.exec(fumehood.Script(FIRST_USE)).stdout for _ in range(2)]
        assert twice == ["False\n", "True\n"]
        with pytest.raises(SandboxGone):
            box.exec("true")
        assert [result.stdout for result in pool.map([FIRST_USE] * 3)] == ["False\n"] * 3
    assert (watched.most_live, watched.live) == (2, set())


@native_only
def test_map_keeps_order_and_outlives_every_kind_of_failure(options, capfd):
    jobs = [
        "import time; time.sleep(0.3); print('slow')",
        Job("print(open('a').read(), input())", files={"a": b"file"}, stdin=b"input"),
        {"code": "echo bash", "language": "bash"},
        Job(FOREVER, timeout="200ms"),
        "raise SystemExit(3)",
        Job("1", language="cobol"),
        {"code": "1", "timout": 1},
        {},
        42,
        Job("1", timeout=-1),
        Job("1", files={"../../etc/x": b""}),
        Job(None),
        Job("1", files={"a": "", "a/b": ""}),
        "print('last')",
    ]
    with Pool(3, **options) as pool:
        results = pool.map(jobs)
    assert [result.stdout for result in results[:3]] == ["slow\n", "file input\n", "bash\n"]
    assert (results[3].status, results[4].exit_code) == ("timeout", 3)
    for result in results[5:-1]:
        assert isinstance(result, FailedJob)
        assert (result.ok, result.status, result.exit_code) == (False, "failed", 125)
    assert "did you mean 'timeout'" in str(results[6].failure)
    assert results[-1].stdout == "last\n"
    assert capfd.readouterr().err == ""


@native_only
def test_a_job_has_the_pools_timeout_unless_it_lifts_it(options):
    nap = "import time; time.sleep(0.5)"
    with Pool(2, timeout=0.1, **options) as pool:
        results = pool.map([nap, Job(nap, timeout=None)])
    assert [result.status for result in results] == ["timeout", "exited"]


@native_only
def test_a_generator_runs_in_the_callers_thread_and_is_not_read_ahead(options, watched, capfd):
    def jobs():
        rows = sqlite3.connect(":memory:").execute("values " + ",".join(["(2)"] * 20))
        for index, (factor,) in enumerate(rows):
            assert index <= watched.tries + 2
            yield f"print({index} * {factor})"

    with Pool(2, **options) as pool:
        results = pool.map(jobs(), progress=True)
        assert pool.map([]) == []
        with pytest.raises(ConfigError, match="use run"):
            pool.map("print(1)")
    assert [int(result.stdout) for result in results] == list(range(0, 40, 2))
    assert "20/" in capfd.readouterr().err


@native_only
def test_a_generator_that_raises_stops_its_jobs(options):
    def jobs():
        yield Job(FOREVER, timeout=None)
        raise KeyError("mine")

    with Pool(2, **options) as pool:
        with pytest.raises(KeyError):
            pool.map(jobs())
        with pool.sandbox() as first, pool.sandbox() as second:
            assert first.alive and second.alive


@native_only
def test_ctrl_c_stops_a_batch_and_leaves_the_pool_usable(options):
    def jobs():
        yield Job(FOREVER, timeout=None)
        interrupt = (threading.main_thread().ident, signal.SIGINT)
        threading.Timer(0.1, signal.pthread_kill, interrupt).start()

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with Pool(2, **options) as pool:
            with pytest.raises(KeyboardInterrupt):
                pool.map(jobs())
            with pool.sandbox() as first, pool.sandbox() as second:
                assert first.alive and second.alive
    finally:
        signal.signal(signal.SIGINT, previous)


@native_only
def test_threads_share_a_pool(options, watched):
    with Pool(2, **options) as pool, ThreadPoolExecutor(8) as threads:
        results = list(threads.map(pool.run, [f"print({n})" for n in range(24)]))
    assert [int(result.stdout) for result in results] == list(range(24))
    assert watched.most_live == 2


@pytest.mark.parametrize("keywords", [{"size": 0}, {"memroy": 1}, {"backend": "nowhere"}])
def test_bad_options_fail_at_once(keywords):
    with pytest.raises(ConfigError):
        Pool(**keywords)


@native_only
async def test_calls_past_size_wait_and_cancelling_leaks_nothing(options, watched):
    async def jobs():
        while True:
            yield Job(FOREVER, timeout=None)

    async with AsyncPool(1, **options) as pool:
        async with pool.sandbox():
            first, second = (asyncio.create_task(pool.run("print(1)")) for _ in range(2))
            assert not (await asyncio.wait([first, second], timeout=0.2))[0]
            first.cancel()
        assert (await second).stdout == "1\n"
        for delay in (0, 0.002, 0.01, 0.2):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(pool.map(jobs()), delay)
        assert (await pool.run("print(2)")).stdout == "2\n"
    assert (watched.most_live, watched.live) == (1, set())


@native_only
@pytest.mark.parametrize("delay", [0, 0.005, 0.02, 0.05])
async def test_a_cancelled_start_leaves_nothing(options, watched, delay):
    pool = AsyncPool(8, **options)
    starting = asyncio.create_task(pool.start())
    await asyncio.sleep(delay)
    if starting.cancel():
        await asyncio.wait([starting])
    else:
        await pool.close()
    assert watched.live == set()


@native_only
async def test_closing_ends_running_and_waiting_calls(options, watched):
    async with AsyncPool(1, **options) as pool:
        calls = [pool.run(FOREVER), pool.run("1"), pool.map([FOREVER] * 5)]
        outcomes = asyncio.gather(*calls, return_exceptions=True)
        await asyncio.sleep(0.1)
    assert [type(outcome) for outcome in await outcomes] == [SandboxGone] * 3
    assert watched.live == set()
    with pytest.raises(SandboxGone, match="closed"):
        await pool.run("1")


async def test_a_sandbox_that_dies_on_the_shelf_is_replaced(options, watched):
    async with AsyncPool(1, **options) as pool:
        pool._supply._ready[0].supervisor.guest.abort()
        await until(lambda: watched.tries == 2)
        assert (await pool.run("print(1)")).stdout == "1\n"


@native_only
async def test_an_outage_is_reported_without_a_hot_loop_and_passes(options, watched, monkeypatch):
    monkeypatch.setattr(supply, "_PATIENCE_SECONDS", 0.2)
    async with AsyncPool(1, **options) as pool:
        watched.room = 0
        first, *rest = await pool.map(["print(1)"] * 200)
        assert first.ok
        assert {str(result.failure) for result in rest} == {"the engine is full"}
        assert watched.tries < 12
        watched.room = 1
        await until(lambda: pool._supply._ready)
        assert (await pool.run("print(1)")).ok


@native_only
async def test_an_engine_with_less_room_than_size_runs_every_job(options, watched, monkeypatch):
    monkeypatch.setattr(supply, "_PATIENCE_SECONDS", 0.05)
    watched.room = 1
    async with AsyncPool(3, **options) as pool:
        results = await pool.map(["import time; time.sleep(0.3)"] * 3)
    assert [result.ok for result in results] == [True] * 3


@native_only
def test_a_forked_child_cannot_use_or_close_its_parents_pool(options):
    code = f"""if True:
        import os, fumehood
        with fumehood.Pool(1, **{options}) as pool:
            if os.fork() == 0:
                try:
                    pool.run("1")
                except fumehood.SandboxGone:
                    print("refused", flush=True)
                pool.close()
                os._exit(0)
            os.wait()
            print(pool.run("print(1)").stdout, end="")
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "refused\n1\n"


@native_only
def test_a_pool_left_open_ends_quietly_with_its_program(options):
    code = f"import fumehood; pool = fumehood.Pool(3, **{options}); print(pool.run('1').ok)"
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "True\n", "")


def test_the_twins_take_the_same_arguments():
    def shapes(twin):
        return {
            name: [
                (p.name, p.kind, p.default) for p in inspect.signature(method).parameters.values()
            ]
            for name, method in inspect.getmembers(twin, inspect.isfunction)
            if name == "__init__" or not name.startswith(("_", "start"))
        }

    assert shapes(Pool) == shapes(AsyncPool)


@pytest.mark.slow
@native_only
def test_thousands_of_jobs(options):
    with Pool(4, **options) as pool:
        results = pool.map(Job("print(input())", stdin=str(n)) for n in range(2000))
    assert [int(result.stdout) for result in results] == list(range(2000))
