"""Many native sandboxes at once, and what work costs inside one.

`density.py ten_times` goes on to 5,000 live sandboxes, or as many as fit in half of the memory.
"""

import asyncio
import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fresh import BARE, bare, ours
from harness import race, report, start

import fumehood
from fumehood import home
from fumehood.shared.linux import read_counter

LIVE = 500
RUNS = 300
MOST_MIB = 8

CPU_BOUND = "sum(number * number % 7 for number in range(3_000_000))"
FILE_HEAVY = """
for folder in map(str, range(40)):
    os.mkdir(folder)
    for name in (f"{folder}/{number}" for number in range(100)):
        with open(name, "wb") as file:
            file.write(bytes(4096))
    for entry in os.scandir(folder):
        with open(entry.path, "rb") as file:
            assert len(file.read()) == entry.stat().st_size
    shutil.rmtree(folder)
"""
TIMED = (
    "import os, shutil, time\nbegan = time.perf_counter()\n{}\nprint(time.perf_counter() - began)"
)


def throughput():
    def many(call, then=lambda: None):
        def all_of_them():
            with ThreadPoolExecutor(2 * os.cpu_count()) as threads:
                list(threads.map(lambda _: call(), range(RUNS)))
            then()

        return all_of_them

    def wait_for_teardown():
        fumehood.Sandbox(backend="native").close()  # The monitor removes sandboxes in order.

    rivals = {BARE: many(bare()), "fumehood": many(ours(backend="native"), wait_for_teardown)}
    times = race(rivals, 3, 1)
    report(f"{RUNS} runs on every core", times, BARE, {"fumehood": round(1 / 1.5, 3)})


def descendants(pid):
    for task in Path(f"/proc/{pid}/task").iterdir():
        for child in (task / "children").read_text().split():
            yield child
            yield from descendants(child)


def mib_in_use():
    """The PSS of this process and all below it, the monitor and the zygote too."""
    pids = ("self", *descendants("self"))
    return sum(read_counter(f"/proc/{pid}/smaps_rollup", b"Pss:") for pid in pids) / 1024


async def crowd():
    await fumehood.arun("", backend="native")
    await asyncio.sleep(1)
    before = mib_in_use()
    boxes, times = [], []
    try:
        for _ in range(LIVE):
            await asyncio.sleep(0.03)
            began = time.perf_counter()
            boxes.append(await fumehood.AsyncSandbox(backend="native", spares=0).start())
            times.append(time.perf_counter() - began)
        await asyncio.sleep(1)
        unused = (mib_in_use() - before) / LIVE
        answered = 0
        for _ in range(2):  # From its second command on, a sandbox keeps a fork ready.
            for number, box in enumerate(boxes):
                answered += (await box.exec(["echo", str(number)])).stdout == f"{number}\n"
        await asyncio.sleep(1)
        used = (mib_in_use() - before) / LIVE
    finally:
        await asyncio.gather(*(box.close() for box in boxes))
    first, last = "the first 100", "the last 100"
    report(
        f"Starting {LIVE} live sandboxes",
        {first: times[:100], last: times[-100:]},
        first,
        {last: 1.5},
    )
    verdict = "met" if max(unused, used) <= MOST_MIB else "MISSED"
    print(
        f"\n{answered} of {2 * LIVE} commands were answered. Each idle sandbox adds"
        f" {unused:.1f} MiB of PSS when new, and {used:.1f} after two commands"
        f" ({MOST_MIB}, {verdict})."
    )


def machines_mib(key):
    return read_counter("/proc/meminfo", key) / 1024


async def throng():
    """In steps. The memory is the whole machine's, so it has the kernel's share too."""
    await fumehood.arun("", backend="native")
    boxes, starts, commands, sizes = [], [], [], []
    try:
        while len(boxes) < 10 * LIVE:
            free = machines_mib(b"MemAvailable:")
            if free - LIVE * max(sizes, default=MOST_MIB) < machines_mib(b"MemTotal:") / 2:
                break
            for _ in range(LIVE):
                began = time.perf_counter()
                boxes.append(await fumehood.AsyncSandbox(backend="native", spares=0).start())
                starts.append(time.perf_counter() - began)
            await asyncio.sleep(1)
            sizes.append((free - machines_mib(b"MemAvailable:")) / LIVE)
            for box in boxes[-100:]:
                began = time.perf_counter()
                assert (await box.exec(["true"])).ok
                commands.append(time.perf_counter() - began)
    finally:
        closes = []
        for box in reversed(boxes):
            began = time.perf_counter()
            await box.close()
            closes.insert(0, time.perf_counter() - began)
    few, many = f"among {LIVE}", f"among {len(boxes):,}"
    for title, times in (("A start", starts), ("A command", commands), ("A close", closes)):
        step = len(times) // len(sizes)
        report(title, {few: times[:step], many: times[-step:]}, few, {many: 1.5})
    each = ", ".join(f"{it:.1f}" for it in sizes)
    print(f"The machine's MiB for a live sandbox, in each step of {LIVE}: {each}.")


def live(work=crowd):
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    asyncio.run(work())


def ten_times():
    live(throng)


def overhead():
    in_memory, on_disk = ("/dev/shm", {}), (home.state_folder(), {"disk": "10g"})
    for title, work, (parent, options), target in (
        ("CPU-bound work", CPU_BOUND, in_memory, 1.05),
        ("4,000 files written, read and removed, in memory", FILE_HEAVY, in_memory, 1.15),
        ("The same on disk", FILE_HEAVY, on_disk, 1.15),
    ):
        code = TIMED.format(work)
        times = {"outside": [], "inside": []}
        for _ in range(21):
            with tempfile.TemporaryDirectory(dir=parent) as folder:
                printed = subprocess.check_output([sys.executable, "-c", code], cwd=folder)
            times["outside"].append(float(printed))
            times["inside"].append(float(fumehood.run(code, backend="native", **options).stdout))
            time.sleep(0.05)
        report(title, times, "outside", {"inside": target})


if __name__ == "__main__":
    start()
    for name in sys.argv[1:] or ("throughput", "live", "overhead"):
        globals()[name]()
