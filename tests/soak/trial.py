"""The soak of one back end: warm up, count, try the detectors, run the jobs, and count again."""

import asyncio
import logging
import os
import sys
import time
import warnings
from collections import Counter

import fumehood
from fumehood.client import background
from soak import canaries, census, family, jobs
from soak.faults import Faults

_SETTLE_SECONDS = 60


async def soak(crowd, runs, minutes, folder, engine):
    """Print a report, and return whether all was well."""
    faults = Faults(crowd, engine)
    counter = census.Census(folder, engine, faults.owners, crowd.is_layered)
    _fail_on_noise(crowd)
    os.environ["canary_of_the_host"] = "1"  # noqa: SIM112 - the probe looks for this prefix

    await _warm_up(crowd)
    before = await _count_at_rest(crowd, counter)
    await _prove_the_detectors(crowd, counter, before)

    began = time.monotonic()
    crowd.outcomes.clear()
    crowd.deadline = began + minutes * 60
    progress = asyncio.create_task(_show_progress(crowd, runs))
    # While the engine is down, jobs would fail as fast as they could be started.
    work = crowd.work(crowd.mix(runs), pause=faults.engine_is_up.wait)
    await asyncio.gather(faults.strike_during(runs), work)
    progress.cancel()
    seconds = time.monotonic() - began
    if engine:
        await faults.next_owner()
    # A snapshot is meant to outlast an owner that is killed, or a call that is cancelled.
    orphans = await asyncio.to_thread(_delete_snapshots) if crowd.is_layered else 0

    after = await _look_for_leaks(crowd, counter, before)
    _report(crowd, faults, seconds, before, after)
    if engine:
        print(f"The engine forgot {len(engine.strays)} half-started containers as it stopped.")
    if orphans:
        print(f"Kills and cancellations left {orphans} snapshots, which were deleted.")
    return not crowd.failures


def _delete_snapshots():
    left = fumehood.list_snapshots()
    for snapshot in left:
        snapshot.delete()
    return len(left)


def _fail_on_noise(crowd):
    """An exception that nobody retrieved, or a socket that nobody closed, is a fault too."""

    class Handler(logging.Handler):
        def emit(self, record):
            crowd.fail(f"logged: {self.format(record)}")

    logging.getLogger().addHandler(Handler(logging.WARNING))
    sys.unraisablehook = lambda it: crowd.fail(f"unraisable: {it.exc_value!r} in {it.object!r}")
    warnings.simplefilter("always", ResourceWarning)
    warnings.simplefilter("ignore", fumehood.ProtectionWarning)
    warnings.showwarning = lambda message, *_: crowd.fail(f"warned: {message}")


async def _warm_up(crowd):
    """So that what is loaded only once is in the first count, as are both loops' idle threads."""

    async def fill_executor():
        await asyncio.gather(*(asyncio.to_thread(time.sleep, 0.2) for _ in range(32)))

    await asyncio.gather(fill_executor(), asyncio.to_thread(background.call, fill_executor()))
    await crowd.work([jobs.every_layer] * crowd.is_layered)
    await crowd.work([jobs.every_step, *crowd.shares])


async def _count_at_rest(crowd, counter, before=None):
    """Removal goes on after a call has returned, so wait for `before`, or for no more change."""
    deadline = time.monotonic() + _SETTLE_SECONDS
    last = None
    for options in jobs.layered_options() * crowd.is_layered:  # Each with its zygote, and no spare.
        await fumehood.arun("", **crowd.options | options, pids=99, spares=0)
    while True:
        if counter.engine:
            counter.engine.remove_strays()
        else:  # This leaves one monitor and one zygote, and no spare.
            await fumehood.arun("", **crowd.options, pids=99, spares=0)
        await asyncio.sleep(0.5)
        now = counter.take()
        if before:
            is_still = not census.leaks(before, now)
        else:
            is_still = last and not (census.leaks(last, now) or census.leaks(now, last))
            is_still = is_still and not now.get("containers")
        if is_still or time.monotonic() > deadline:
            return now
        last = now


async def _look_for_leaks(crowd, counter, before):
    after = await _count_at_rest(crowd, counter, before)
    if leaks := census.leaks(before, after):
        grown = {name: after[name] - before[name] for name in sorted(leaks)}
        left = [family.read(pid, "stat")[:40] for pid in family.below(os.getppid())]
        crowd.fail(
            f"leaked {grown}; processes {left}; cgroups {counter.cgroups()[:20]};"
            f" files {counter.files()[:20]}; layers {counter.layers()[:40]}"
        )
    return after


async def _prove_the_detectors(crowd, counter, before):
    """Hold a sandbox of each sort and some memory, as a leak would: every counter must object."""
    sorts = [it for it in jobs.layered_options() if it["sudo"]] if crowd.is_layered else [{}]
    for options in sorts:
        async with fumehood.AsyncSandbox(**crowd.options | options, disk="2g", spares=0) as box:
            await canaries.prove_the_probe_sees(box)
            held = [b"x" * (32 << 20), *([] for _ in range(10_000))]
            (stray := counter.folder / "tmp/stray").touch()
            snapshot = await box.snapshot() if options else None
            blind = before.keys() - census.leaks(before, counter.take())
            assert not blind, f"a leak of {blind} would go unnoticed, with {options}"
            stray.unlink()
            del held
        if snapshot:
            await asyncio.to_thread(snapshot.delete)
            await _look_for_leaks(crowd, counter, before)


async def _show_progress(crowd, runs):
    while True:
        await asyncio.sleep(60)
        memory = census.memory_of("self") >> 10
        print(f"{crowd.backend}: {crowd.outcomes.total()} of {runs}, {memory} MiB", file=sys.stderr)


def _report(crowd, faults, seconds, before, after):
    print(f"\n## {crowd.backend}: {crowd.outcomes.total()} runs in {seconds:.0f} s\n")
    print(f"Seed {crowd.seed}, {crowd.width} at once. Faults: {dict(Counter(faults.struck))}.\n")
    endings = ["right", "SandboxGone", "BackendUnavailable", "failed"]
    rows = {
        kind.__name__: [crowd.outcomes[kind.__name__, ending] for ending in endings]
        for kind in crowd.shares
    }
    _table(["Job", *endings], rows | {"all": list(map(sum, zip(*rows.values(), strict=True)))})
    _table(["Count", "before", "after"], {name: [before[name], after[name]] for name in before})
    print(f"{len(crowd.failures)} failures.", flush=True)


def _table(head, rows):
    lines = [head, ["---"] * len(head), *([name, *row] for name, row in rows.items())]
    print("".join(f"| {' | '.join(map(str, line))} |\n" for line in lines))
