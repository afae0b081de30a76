"""A writable root on native: a fresh one beside `docker run`, and snapshots beside `cp -a`.

As an ordinary account, which has no engine: scripts/test-accounts -- benchmarks/native_root.py
`--large` gives only the growth of time and memory from a layer of 1 GiB to 10, and needs 25 GiB.
"""

import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

from harness import command, race, report, start

import fumehood

DOCKER, COPY = "`docker run --rm`", "`cp -a` of the 1 GiB"
FILL = "mkdir {0}; for n in $(seq 64); do head -c 16M /dev/urandom >{0}/$n; done"
SOURCE = "".join(f"int f{n}(int x) {{ return x * {n} / (x + {n}); }}\n" for n in range(1500))


def fresh(image):
    def ours(**options):
        def call():
            settings = {"image": image, "user": "root", "readonly_root": False}
            with fumehood.Sandbox(backend="native", **settings, **options) as box:
                assert box.exec(argv).stdout == "1\n"

        return call

    argv = ["sh", "-c", "echo 1 | tee /etc/written"]
    peer = command("docker", "run", "--rm", "--network=none", image, *argv, expect="1")
    times = race({DOCKER: peer, "fumehood": ours()}, 7, 0.3)
    report("A fresh writable root, with an image", times, DOCKER, {"fumehood": 0.15})


def snapshots(folder, place, target):
    """`place` holds the data inside. Starting includes a command, and leaves out the closing."""
    copies, boxes = iter(range(99)), []

    def copy():
        subprocess.run(["cp", "-a", folder / "data", folder / str(next(copies))], check=True)

    def change():
        assert box.exec(f"sudo sh -c 'head -c 1M /dev/urandom >{place}/new'").ok

    def begin():
        boxes.append(fumehood.Sandbox(backend="native", sudo=True, snapshot=first))
        assert boxes[-1].exec(f"test -s {place}/64").ok

    with fumehood.Sandbox(backend="native", sudo=True, timeout=None) as box:
        assert box.exec(["sudo", "sh", "-c", FILL.format(place)]).ok
        first = box.snapshot()
        taking, starting = "a snapshot after 1 MiB more", "a sandbox from one"
        times = race({COPY: copy, starting: begin}, 2)
        os.sync()
        times[taking] = race({"": change, taking: lambda: boxes.append(box.snapshot())}, 5)[taking]
    report(f"1 GiB in `{place}`", times, COPY, {taking: 0.05, starting: target})
    print(f"A sandbox from that snapshot takes {boxes[0].stats().disk >> 10} KiB of disk.")
    for it in (first, *boxes):
        it.delete() if isinstance(it, fumehood.Snapshot) else it.close()
    for made in folder.glob("[0-9]"):
        shutil.rmtree(made)


def compiling(folder):
    (folder / "a.c").write_text(SOURCE)
    argv = ["gcc", "-O2", "-c", "a.c"]
    with fumehood.Sandbox(backend="native", profile="dev") as box:
        box.files.write("a.c", SOURCE)

        def inside():
            assert box.exec(argv).ok

        rivals = {"outside": command(*argv, cwd=folder), "inside": inside}
        report("A compile", race(rivals, 5), "outside", {"inside": 1.05})


def at_scale(gibibytes):
    options = {"backend": "native", "sudo": True, "disk": "12g", "timeout": None}
    fill = FILL.format("/srv/data").replace("seq 64", f"seq {64 * gibibytes}")
    with fumehood.Sandbox(**options) as box:
        assert box.exec(["sudo", "sh", "-c", fill]).ok
        os.sync()
        began = time.perf_counter()
        snapshot = box.snapshot()
        taking = time.perf_counter() - began
    try:
        began = time.perf_counter()
        with fumehood.Sandbox(**options, snapshot=snapshot) as box:
            assert box.exec(f"test -s /srv/data/{64 * gibibytes}").ok
            starting = time.perf_counter() - began
    finally:
        snapshot.delete()
    whose = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    peak = max(resource.getrusage(it).ru_maxrss for it in whose)
    print(
        f"A layer of {gibibytes} GiB takes {taking:.1f} s to make, and a sandbox on it"
        f" {starting:.2f} s. The host's peak is {peak >> 10} MiB."
    )


if __name__ == "__main__":
    start()
    warnings.simplefilter("ignore", fumehood.ProtectionWarning)
    if "--large" in sys.argv:
        at_scale(1)
        at_scale(10)
        sys.exit()
    if "FUMEHOOD_TEST_BASE_IMAGE" in os.environ:
        fresh(os.environ["FUMEHOOD_TEST_BASE_IMAGE"])
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        subprocess.run(FILL.format(f"{name}/data"), shell=True, check=True)
        snapshots(Path(name), "/srv/data", 0.05)
        snapshots(Path(name), "/workspace/data", 1)
        compiling(Path(name))
