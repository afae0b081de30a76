"""The gvisor back end, beside Docker with the same runsc, and a fork beside loading anew."""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path

from fresh import docker_run, ours
from harness import race, report, start

import fumehood
from fumehood.backends import seccomp
from fumehood.storage.collection import listing
from fumehood.storage.kinds import MEMORY_IMAGES

GVISOR = {"backend": "gvisor"}
MAKE = """
import numpy, pandas
pandas.DataFrame(numpy.random.rand(2_500_000, 10).round(4)).to_csv("/data/table.csv", index=False)
"""
LOAD = "import pandas; table = pandas.read_csv('/data/table.csv')"
SIZE = "int(table.memory_usage(index=False).sum()) // 10**6"


def fresh():
    peer = "hardened `docker run --runtime runsc`"
    with tempfile.NamedTemporaryFile("w") as profile:
        json.dump(seccomp.engine_profile(), profile)
        profile.flush()
        hardened = docker_run(profile.name, "--runtime=runsc")
        rivals = {peer: hardened, "cold": ours(**GVISOR, spares=0)}
        report("A fresh sandbox", race(rivals, 12, 0.3), peer, {"cold": 0.5})

        def ahead(name, call):  # One at a time, since a pool's refill would discard the spare.
            times = race({peer: hardened, name: call}, 10, 0.7)
            report("A fresh sandbox, from", times, peer, {name: 0.05})

        ahead("a spare", ours(**GVISOR))
        with fumehood.Pool(size=1, **GVISOR, spares=0) as pool:
            ahead("a pool", ours(run=pool.run))


def preloaded():
    code = "import pandas; print(1)"
    rivals = {
        "no `preload`": ours(code, **GVISOR, spares=0),
        "`preload`": ours(code, **GVISOR, spares=0, preload=["pandas"]),
    }
    report("`import pandas`, with no spare", race(rivals, 4, 0.3), "no `preload`")


def fork():
    with tempfile.TemporaryDirectory() as data:
        subprocess.run([sys.executable, "-c", MAKE.replace("/data", data)], check=True)
        options = GVISOR | {"mounts": [f"{data}:/data"], "memory": "2g", "timeout": 120}
        with fumehood.Sandbox(**options) as box:
            box.run(LOAD)
            snapshot, made = box.snapshot(), []

            def rival(make, cell=""):
                def call():
                    made.append(other := make())
                    assert other.run(f"{cell}\n{SIZE}").value == "200"

                return call

            peer = "loading them again"
            rivals = {
                peer: rival(lambda: fumehood.Sandbox(**options).start(), LOAD),
                "`fork()`": rival(box.fork),
                "from a snapshot": rival(
                    lambda: fumehood.Sandbox(**options, snapshot=snapshot).start()
                ),
                "closing": lambda: [made.pop().close() for _ in range(len(made))],
            }
            times = race(rivals, 4, 0.3)
            del times["closing"]
            targets = dict.fromkeys(times, 0.25)
            report("An interpreter with pandas and a 200 MB table", times, peer, targets)
            snapshot.delete()


def available():
    time.sleep(2)
    return int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) / 1024


def busy_seconds():
    user, nice, system = map(int, Path("/proc/stat").read_text().split()[1:4])
    return (user + nice + system) / 100


async def hundred():
    async with AsyncExitStack() as stack:
        await fumehood.arun("", **GVISOR, spares=0)
        before, began, turns = available(), time.monotonic(), asyncio.Semaphore(4)

        async def one():
            async with turns:
                box = await stack.enter_async_context(fumehood.AsyncSandbox(**GVISOR, spares=0))
                assert (await box.run("1")).value == "1"

        await asyncio.gather(*(one() for _ in range(100)))
        took, each, busy = time.monotonic() - began, (before - available()) / 100, busy_seconds()
        time.sleep(5)
        print(
            f"100 sandboxes, each with an interpreter, start in {took:.0f} s. Idle, each takes"
            f" {each:.0f} MiB of the host's memory, and all {(busy_seconds() - busy) / 5:.2f} of a"
            " core."
        )


def hibernated():
    box = fumehood.Sandbox.open(f"benchmark-{time.time_ns()}", **GVISOR, hibernate=True)
    try:
        box.run("kept = 1")
        began = time.monotonic()
        box.stop()
        stopped = time.monotonic()
        box = fumehood.Sandbox.open(box.name)
        assert box.run("kept").value == "1"
        woken = time.monotonic()
        box.stop()
        size = max(it.size for it in listing() if it.kind is MEMORY_IMAGES) >> 20
        print(
            f"With `hibernate`, an interpreter stops in {stopped - began:.2f} s, takes {size} MiB"
            f" of disk and no memory, and answers {woken - stopped:.2f} s after `open`."
        )
    finally:
        fumehood.Sandbox.open(box.name).destroy()


def idle():
    asyncio.run(hundred())


if __name__ == "__main__":
    start()
    for name in sys.argv[1:] or ("fresh", "preloaded", "fork", "hibernated", "idle"):
        globals()[name]()
