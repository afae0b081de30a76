"""A second snapshot after one small change, against the first, in time and in space.

With `--count 10000`, it times snapshots in a store that grows to that many instead.
"""

import argparse
import asyncio
import resource
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import harness

from fumehood import AsyncSandbox
from fumehood.client.handle import Handle
from fumehood.options import resolve
from fumehood.snapshots import SnapshotStore
from fumehood.supervisor.core import Supervisor
from fumehood.supervisor.snapshotting import take

MAKE = """
import os
for number in range({files}):
    os.makedirs(f"{{number // 100}}", exist_ok=True)
    with open(f"{{number // 100}}/{{number}}", "wb") as file:
        for left in range({size}, 0, -1 << 20):
            file.write(os.urandom(min(left, 1 << 20)))
"""
CHANGE = "printf changed | dd of=0/0 conv=notrunc"
TARGET = 0.1


async def measure(keywords, mib, files):
    with tempfile.TemporaryDirectory(prefix="fumehood-benchmark-") as folder:
        options = resolve({**keywords, "disk": f"{2 * mib + 1024}m", "timeout": None, "cpus": 2})
        supervisor = await Supervisor.start(replace(options, snapshot_store=folder))
        box, times, sizes = Handle.around(supervisor).as_a(AsyncSandbox), {}, [0]
        try:
            make = ["python3", "-c", MAKE.format(files=files, size=(mib << 20) // files)]
            for name, command in (("first", make), ("second", CHANGE)):
                assert (await box.exec(command)).ok
                began = time.perf_counter()
                await take(supervisor)
                times[name] = [time.perf_counter() - began]
                sizes.append(sum(it.stat().st_size for it in Path(folder).rglob("*.sqlite*")))
        finally:
            await supervisor.close()
    return times, sizes[1], sizes[2] - sizes[1]


async def many(keywords, count):
    tenth, takes, lists, sizes = count // 10, [], [], []
    with tempfile.TemporaryDirectory(prefix="fumehood-benchmark-") as folder:
        supervisor = await Supervisor.start(replace(resolve(keywords), snapshot_store=folder))
        box = Handle.around(supervisor).as_a(AsyncSandbox)
        try:
            for number in range(1, count + 1):
                await box.files.write("file", str(number))
                began = time.perf_counter()
                await take(supervisor)
                takes.append(time.perf_counter() - began)
                if number in (tenth, count):
                    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
                    stored = sum(it.stat().st_size for it in Path(folder).rglob("*.sqlite*"))
                    sizes.append(f"{number:,} take {stored >> 10} KiB of disk and {peak} MiB here")
                    lists.append([await listing(SnapshotStore(folder)) for _ in range(5)])
        finally:
            await supervisor.close()
    few, all_ = f"among {tenth:,}", f"among {count:,}"
    harness.report("A small snapshot", {few: takes[:tenth], all_: takes[-tenth:]}, few, {all_: 1.5})
    harness.report("Listing snapshots", {few: lists[0], all_: lists[1]}, few, {all_: 12.5})
    print(f"Of small snapshots, {'; '.join(sizes)}.")


async def listing(store):
    began = time.perf_counter()
    await store.list()
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=harness.BACKENDS, default="native")
    parser.add_argument("--mib", type=int, default=1024)
    parser.add_argument("--files", type=int, nargs="+", default=[4096, 1])
    parser.add_argument("--count", type=int)
    arguments = parser.parse_args()
    harness.start()
    keywords = harness.BACKENDS[arguments.backend]
    if arguments.count:
        asyncio.run(many(keywords, arguments.count))
        return
    for files in arguments.files:
        times, first, second = asyncio.run(measure(keywords, arguments.mib, files))
        title = f"{arguments.mib} MiB in {files} file(s), on {arguments.backend}"
        harness.report(title, times, "first", {"second": TARGET})
        print(f"Of {files} file(s), the second takes {second / first:.4f} of the first's space.")


if __name__ == "__main__":
    main()
