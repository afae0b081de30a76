"""What the benchmarks share: timing rivals in turn, and rows of ratios."""

import os
import platform
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path

BACKENDS = {
    "native": {"backend": "native"},
    "docker": {"backend": "docker"},
    "runsc": {"backend": "docker", "runtime": "runsc"},
}


def race(
    rivals: Mapping[str, Callable[[], object]], rounds: int, pause: float = 0.0
) -> dict[str, list[float]]:
    """Seconds for each call of each rival. They take turns, so that all meet the same machine.

    One round warms up and is not counted. `pause` lets background work settle before each call.
    """
    times = {name: [] for name in rivals}
    for _ in range(rounds + 1):
        for name, call in rivals.items():
            time.sleep(pause)
            began = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - began)
    return {name: samples[1:] for name, samples in times.items()}


def report(
    title: str,
    times: Mapping[str, list[float]],
    peer: str,
    targets: Mapping[str, float] | None = None,
) -> None:
    """Print a row for each rival of `peer`. `targets` give the most that its ratio should be."""
    base = statistics.median(times[peer])
    for name, samples in times.items():
        median = statistics.median(samples)
        slowest = f" ({sorted(samples)[int(len(samples) * 0.99)] * 1000:.1f})"
        most = (targets or {}).get(name)
        verdict = "" if most is None else f"{most:g}{'' if median / base <= most else ', missed'}"
        if name != peer or len(times) == 1:
            print(
                f"| {title} | {name} | {median * 1000:.1f}{slowest * (len(samples) >= 100)}"
                f" | {peer} | {base * 1000:.1f} | {median / base:.3f} | {verdict} |",
                flush=True,
            )


def command(*argv: object, expect: str | None = None, **keywords) -> Callable[[], None]:
    """A rival that runs a command, and fails unless it prints `expect`."""

    def call():
        done = subprocess.run(list(map(str, argv)), capture_output=True, check=True, **keywords)
        assert expect is None or done.stdout.decode().strip() == expect, done

    return call


@cache
def bare_python() -> Path:
    """This Python in an empty virtual environment."""
    folder = tempfile.TemporaryDirectory(prefix="fumehood-benchmark-")
    bare_python.folder = folder  # It is removed at exit.
    venv.create(folder.name, symlinks=True)
    return Path(folder.name, "bin/python")


def start() -> None:
    """Find the engine that scripts/engines started, and say what the figures were measured on."""
    if "DOCKER_HOST" not in os.environ:
        script = Path(__file__).parent.parent / "scripts/engines"
        exports = subprocess.run([script, "env"], capture_output=True, text=True).stdout
        os.environ.update(word.split("=", 1) for word in shlex.split(exports) if "=" in word)
    print(
        f"{os.cpu_count()} cores, {platform.machine()}, Linux {platform.release().split('-')[0]},"
        f" Python {sys.version.split()[0]}, load {os.getloadavg()[0]:.1f}"
    )
