import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import python_process

from fumehood import ConfigError, FumehoodError, RateLimited, RateLimiter
from fumehood.options import parse_option, rate_limiter, resolve
from fumehood.supervisor import shared_limits


class Clock:
    now = 1000.0

    def monotonic(self):
        return self.now

    time = monotonic


@pytest.fixture
def clock(monkeypatch, tmp_path):
    monkeypatch.setenv("FUMEHOOD_HOME", str(tmp_path))
    monkeypatch.setattr(rate_limiter, "time", clock := Clock())
    monkeypatch.setattr(shared_limits, "time", clock)
    return clock


@pytest.fixture(params=["in memory", "shared"])
def make(request, clock):
    def acquirer(**numbers):
        if request.param == "in memory":
            return RateLimiter(**numbers).acquire
        limit = parse_option("rate_limiter", numbers)
        return lambda tenant=None: shared_limits.acquire(limit, tenant)

    return acquirer


def refusal(acquire, tenant=None):
    try:
        acquire(tenant).release()
    except RateLimited as error:
        return error
    return None


def test_a_burst_passes_and_then_the_rate_holds(make, clock):
    acquire = make(rate=0.1, burst=3)
    assert [refusal(acquire, "a") for _ in range(3)] == [None] * 3
    assert refusal(acquire, "a").retry_after == pytest.approx(10, abs=0.01)
    assert refusal(acquire, "b") is None
    clock.now += 9
    clock.now += refusal(acquire, "a").retry_after
    assert refusal(acquire, "a") is None
    assert refusal(acquire, "a")
    clock.now += 1e5
    assert [bool(refusal(acquire, "a")) for _ in range(4)] == [False, False, False, True]


def test_max_live_takes_no_token_and_frees_a_place_once(make):
    acquire = make(rate="1/h", burst=3, max_live=2)
    first, _ = acquire("a"), acquire("a")
    for _ in range(5):
        error = refusal(acquire, "a")
        assert "max_live" in str(error) and error.retry_after > 0
    assert refusal(acquire, "b") is None
    first.release()
    first.release()
    acquire("a")
    assert "max_live" in str(refusal(acquire, "a"))


def test_threads_get_exactly_the_burst(make):
    acquire = make(rate="1/d", burst=20)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda _: refusal(acquire), range(60))).count(None) == 20


def test_a_killed_process_loses_its_shared_place(clock):
    limit = parse_option("rate_limiter", "max_live=1")
    with python_process("""
        from fumehood.options import parse_option
        from fumehood.supervisor.shared_limits import acquire
        acquire(parse_option("rate_limiter", "max_live=1"), None)
        print(flush=True); input()
    """) as daemon:
        daemon.stdout.readline()
        with pytest.raises(RateLimited):
            shared_limits.acquire(limit, None)
        daemon.kill()
    shared_limits.acquire(limit, None).release()


def test_a_damaged_shared_count_refuses(clock, tmp_path):
    (tmp_path / "state").mkdir()
    (tmp_path / "state/rate-limits-1.sqlite").write_text("not a database " * 100)
    with pytest.raises(FumehoodError, match="delete the file"):
        shared_limits.acquire(parse_option("rate_limiter", "rate=1"), None)


def test_a_crowd_of_tenants_is_bounded_and_frees_no_heavy_user(clock, monkeypatch):
    monkeypatch.setattr(rate_limiter, "MOST_TENANTS", 100)
    limiter = RateLimiter("1/h", 2, 5)
    assert [bool(refusal(limiter.acquire, "heavy")) for _ in range(3)] == [False, False, True]
    assert not any(refusal(limiter.acquire, number) for number in range(2000))
    assert len(limiter._full_at) <= 100 and not limiter._live
    assert refusal(limiter.acquire, "heavy")


@pytest.mark.slow
def test_memory_is_bounded_over_a_million_tenants():
    limiter = RateLimiter("1/h", 5, 2)
    for number in range(900_000):
        limiter.acquire(f"tenant-{number}").release()
    tracemalloc.start()
    try:
        for number in range(900_000, 1_000_000):
            limiter.acquire(f"tenant-{number}").release()
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
    assert len(limiter._full_at) <= rate_limiter.MOST_TENANTS


@pytest.mark.parametrize("rate", [2, "2", "2/s", "120/m", "120 / Minute", "20/10s", "7200/h"])
def test_spellings_of_a_rate(rate):
    assert repr(RateLimiter(rate)) == "RateLimiter(rate=2.0, burst=2, max_live=None)"


@pytest.mark.parametrize(
    "numbers",
    [(), (0,), (-1,), (float("nan"),), (True,), ("1/x",), ("1/0s",), (1, 0), (1, 1.5), (1, 1, 0)],
)
def test_wrong_numbers_are_refused(numbers):
    with pytest.raises(ConfigError, match=r"RateLimiter .*(rate|burst|max_live)"):
        RateLimiter(*numbers)


@pytest.mark.parametrize(
    "keywords",
    [
        *({"tenant": tenant} for tenant in ("", "a\nb", "x" * 257, b"a", True)),
        *({"rate_limiter": it} for it in (5, "fast", "speed=1", "burst=2")),
        *({"hooks": hooks} for hooks in ("os:getpid", ["os:getpid"], [1], [print] * 33)),
        *({"audit": path} for path in ("", True, "a\0b")),
        {"audit_include": "secrets"},
    ],
)
def test_wrong_options_get_one_line(keywords):
    with pytest.raises(ConfigError, match=f"^{next(iter(keywords))} [^\n]*$"):
        resolve(keywords)
