"""A second snapshot after one small change, against the first, in time and in space."""

import argparse
import asyncio
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import harness

from fumehood import AsyncSandbox
from fumehood.client.handle import Handle
from fumehood.options import resolve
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=harness.BACKENDS, default="native")
    parser.add_argument("--mib", type=int, default=1024)
    parser.add_argument("--files", type=int, nargs="+", default=[4096, 1])
    arguments = parser.parse_args()
    harness.start()
    for files in arguments.files:
        keywords = harness.BACKENDS[arguments.backend]
        times, first, second = asyncio.run(measure(keywords, arguments.mib, files))
        title = f"{arguments.mib} MiB in {files} file(s), on {arguments.backend}"
        harness.report(title, times, "first", {"second": TARGET})
        print(f"Of {files} file(s), the second takes {second / first:.4f} of the first's space.")


if __name__ == "__main__":
    main()
