"""A second snapshot after one small change, against the first, in time and in space.

With `--count 10000`, it times a store with that many snapshots, against one with a tenth.
"""

import argparse
import asyncio
import resource
import tempfile
import time
from contextlib import ExitStack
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


def many(keywords, count):
    """Two stores are filled, and then take turns."""
    takes, lists, sizes = {}, {}, []
    with ExitStack() as stack:
        run = stack.enter_context(asyncio.Runner()).run
        for size in (count // 10, count):
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="fumehood-benchmark-"))
            supervisor = run(Supervisor.start(replace(resolve(keywords), snapshot_store=folder)))
            stack.callback(lambda it=supervisor: run(it.close()))
            box = Handle.around(supervisor).as_a(AsyncSandbox)
            for number in range(size):
                run(box.files.write("file", str(number)))
                run(take(supervisor))
            takes[f"among {size:,}"] = lambda it=supervisor: run(take(it))
            lists[f"among {size:,}"] = lambda it=folder: run(SnapshotStore(it).list())
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
            stored = sum(it.stat().st_size for it in Path(folder).rglob("*.sqlite*"))
            sizes.append(f"{size:,} take {stored >> 10} KiB of disk, and the caller {peak} MiB")
        few, most = takes
        harness.report("Listing snapshots", harness.race(lists, 9), few, {most: 12.5})
        harness.report("A small snapshot", harness.race(takes, 100), few, {most: 1.5})
    print(f"Of small snapshots, {'; '.join(sizes)}.")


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
        many(keywords, arguments.count)
        return
    for files in arguments.files:
        times, first, second = asyncio.run(measure(keywords, arguments.mib, files))
        title = f"{arguments.mib} MiB in {files} file(s), on {arguments.backend}"
        harness.report(title, times, "first", {"second": TARGET})
        print(f"Of {files} file(s), the second takes {second / first:.4f} of the first's space.")


if __name__ == "__main__":
    main()
