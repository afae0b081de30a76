"""A fresh sandbox that runs a line of Python, beside no sandbox and beside the peers.

bubblewrap, llm-sandbox and sandlock are optional: each is measured if it is installed. forkbox is
not among them: its package is only the client of a daemon, which is published only as Rust source.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

from harness import BACKENDS, bare_python, command, race, report, start

import fumehood
from fumehood.backends import seccomp

CODE = "print(1)"
BARE = "no sandbox: `python -c`"
SETTLE = 0.05  # Lets a spare be made, and the last sandbox be removed, outside the clock.


def ours(code=CODE, run=fumehood.run, **options):
    def call():
        result = run(code, **options)
        assert result.stdout == "1\n", result

    return call


def bare(code=CODE, python=None):
    return command(python or bare_python(), "-c", code, expect="1", env={})


def peers():
    python = bare_python()
    readable = ["/usr", "/lib", "/lib64", "/bin", sys.base_prefix, str(python.parent.parent)]
    readable = [path for path in readable if Path(path).exists()]
    if shutil.which("bwrap"):
        binds = [word for path in readable for word in ("--ro-bind", path, path)]
        isolation = ["--unshare-all", "--die-with-parent", "--proc", "/proc", "--dev", "/dev"]
        argv = ["bwrap", *isolation, *binds, python, "-c", CODE]
        yield "bubblewrap, with no limits or seccomp", command(*argv, expect="1", env={})
    if find_spec("llm_sandbox") and shutil.which("bwrap"):
        from llm_sandbox import SandboxSession

        def llm_sandbox():
            with SandboxSession(backend="bubblewrap", skip_environment_setup=True) as session:
                assert session.run(CODE).stdout.strip() == "1"

        yield "llm-sandbox on bubblewrap", llm_sandbox
    if find_spec("sandlock"):
        import sandlock

        def locked():
            sandbox = sandlock.Sandbox(fs_readable=readable, max_memory="1G", max_processes=256)
            assert sandbox.run([str(python), "-c", CODE]).stdout.strip() == b"1"

        yield "sandlock", locked


def native():
    rivals = {BARE: bare(), "fumehood": ours(backend="native"), **dict(peers())}
    # Apart, since it forks this process, whose every page then faults in its next rival's turn.
    apart = {name: rivals.pop(name) for name in rivals.keys() & {"sandlock"}}
    times = race(rivals, 200, SETTLE) | race(apart, 200, SETTLE)
    report("One run on native", times, BARE, {"fumehood": 0.2})
    # Apart, since a run that wants no spare would use up the one made for its rival.
    rivals = {BARE: bare(), "fumehood, `spares=0`": ours(backend="native", spares=0)}
    report("One run on native, with no spare", race(rivals, 200, SETTLE), BARE)


def shell():
    peer, code = "no sandbox: `bash -c`", "echo 1"
    rivals = {
        peer: command("/bin/bash", "-c", code, expect="1", env={}),
        "fumehood": ours(code, backend="native", language="bash"),
    }
    report("A shell command on native", race(rivals, 200, SETTLE), peer)


def first_cell():
    def in_a_sandbox(code, **options):
        with fumehood.Sandbox(**options) as box:
            return box.run(code)

    peer, cell = "`fumehood.run`", "start, one cell, close"
    rivals = {peer: ours(backend="native"), cell: ours(run=in_a_sandbox, backend="native")}
    report("A new sandbox's first cell", race(rivals, 200, SETTLE), peer, {cell: 2})


def back_to_back():
    def thousand(call, then=lambda: None):
        def all_of_them():
            for _ in range(1000):
                call()
            then()

        return all_of_them

    def wait_for_teardown():
        fumehood.Sandbox(backend="native").close()  # The monitor removes sandboxes in order.

    rivals = {
        BARE: thousand(bare()),
        "fumehood": thousand(ours(backend="native"), wait_for_teardown),
    }
    report("1,000 runs back to back on native", race(rivals, 1), BARE, {"fumehood": 1})


def preloaded():
    code = "import pandas; print(1)"
    rivals = {
        BARE: bare(code, sys.executable),
        "fumehood, `preload`": ours(code, backend="native", preload=["pandas"]),
    }
    report("`import pandas`", race(rivals, 20, SETTLE), BARE, {"fumehood, `preload`": 0.1})


def docker_run(profile, *more):
    with fumehood.Sandbox(backend="docker", labels={"benchmark": profile}):
        listing = ["docker", "ps", "--format={{.Image}}", f"--filter=label=benchmark={profile}"]
        image = subprocess.check_output(listing, text=True).split()[0]
    hardening = f"""
        --network=none --cap-drop=ALL --security-opt=no-new-privileges --read-only --user=1000:1000
        --security-opt=seccomp={profile} --memory=1g --memory-swap=1g --cpus=1 --pids-limit=2568
        --tmpfs=/workspace:size=256m --tmpfs=/tmp:size=224m --shm-size=32m --log-driver=none
    """
    argv = ["docker", "run", "--rm", *hardening.split(), *more, image, "python3", "-c", CODE]
    return command(*argv, expect="1")


def docker():
    peer = "hardened `docker run --rm`"
    with tempfile.NamedTemporaryFile("w") as profile:
        json.dump(seccomp.engine_profile(), profile)
        profile.flush()
        hardened = docker_run(profile.name)
        rivals = {peer: hardened, "docker, cold": ours(backend="docker")}
        report("Beside Docker", race(rivals, 20, 0.3), peer, {"docker, cold": 0.8})
        # Apart, since the pool refills on both cores after each run.
        with fumehood.Pool(size=2, backend="docker") as pool:
            rivals = {peer: hardened, "from a pool": ours(run=pool.run)}
            report("A pool on Docker", race(rivals, 12, 0.8), peer, {"from a pool": 0.05})
        rivals = {
            peer: docker_run(profile.name, "--runtime=runsc"),
            "runsc, cold": ours(**BACKENDS["runsc"]),
        }
        report("Beside Docker with gVisor", race(rivals, 10, 0.5), peer)


if __name__ == "__main__":
    start()
    parts = ("native", "shell", "first_cell", "back_to_back", "preloaded", "docker")
    for name in sys.argv[1:] or parts:
        globals()[name]()
        time.sleep(1)
