"""A live sandbox: commands against the engine's own exec, and large files against the raw stream.

Arguments name the back ends.
"""

import os
import resource
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aiodocker
import harness

import fumehood
from fumehood.client.background import call

SIZE = 256 << 20
LABELS = {"benchmark": str(os.getpid())}


def container_id():
    listing = ["docker", "ps", "--quiet", f"--filter=label=benchmark={os.getpid()}"]
    return subprocess.check_output(listing, text=True).strip()


def commands(name, box):
    async def connect():
        engine = aiodocker.Docker()
        return engine, await engine.containers.get(container_id())

    async def engine_exec():
        async with (await container.exec(["true"])).start() as output:
            while await output.read_out():
                pass

    def ours():
        assert box.exec(["true"]).ok

    engine, container = call(connect())
    rivals = {"the Engine API's exec": lambda: call(engine_exec()), "`exec`": ours}
    rounds = 100 if name == "docker" else 30
    times = {label: [] for label in rivals}
    for _ in range(rounds // 10):  # Ten in a row, so that what each leaves undone is paid for.
        for label, rival in rivals.items():
            time.sleep(0.05)
            times[label] += harness.race({label: rival}, 10)[label]
    harness.report(f"`true`, {name}", times, next(iter(rivals)), {"`exec`": 0.05})
    call(engine.close())


def raw_stream(name, folder, *, up):
    """What carries the stream, with no protocol: a socket pair or the engine, and `cat`."""
    through = [] if name == "native" else ["docker", "exec", "-i", container_id()]
    script = f"cat {'>' * up} {folder if name == 'native' else '/workspace'}/raw"

    def transfer():
        ours, theirs = socket.socketpair()
        with ours, subprocess.Popen([*through, "sh", "-c", script], stdin=theirs, stdout=theirs):
            theirs.close()
            for _ in range(SIZE >> 18 if up else 0):
                ours.sendall(bytes(1 << 18))
            ours.shutdown(socket.SHUT_WR)
            with open(folder / "received", "wb") as file:
                while data := ours.recv(1 << 18):
                    file.write(data)

    return transfer


def transfers(name, box, folder):
    memory_before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    ours = {
        "up": lambda: box.files.upload(folder / "big"),
        "down": lambda: box.files.download("big", folder / "back"),
    }
    for way, transfer in ours.items():
        rivals = {"raw": raw_stream(name, folder, up=way == "up"), "fumehood": transfer}
        times = harness.race(rivals, 3 if name == "native" else 1)
        harness.report(f"256 MiB {way}, {name}", times, "raw", {"fumehood": 2})
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory_before) >> 10

    slowest = 0
    with ThreadPoolExecutor(1) as thread:
        moving = thread.submit(lambda: [transfer() for transfer in ours.values()])
        while not moving.done():
            began = time.perf_counter()
            box.files.exists("big")
            slowest = max(slowest, time.perf_counter() - began)
            time.sleep(0.02)
        moving.result()
    print(
        f"On {box.options.runtime or box.protections.backend}, the host's peak grew {grown} MiB,"
        f" and the slowest call meanwhile took {slowest:.3f} s."
    )


if __name__ == "__main__":
    harness.start()
    with tempfile.TemporaryDirectory() as temporary:
        with open(Path(temporary, "big"), "wb") as big:
            for _ in range(SIZE >> 20):
                big.write(os.urandom(1 << 20))
        for name in sys.argv[1:] or harness.BACKENDS:
            if name != "native":
                with fumehood.Sandbox(**harness.BACKENDS[name], labels=LABELS) as box:
                    commands(name, box)
            with fumehood.Sandbox(**harness.BACKENDS[name], disk="4g", labels=LABELS) as box:
                transfers(name, box, Path(temporary))
