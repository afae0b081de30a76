"""Builds beside Docker's BuildKit, and Harbor's trials beside its Docker environment.

scripts/test-builds benchmark [builds] [harbor] [TRIALS]
"""

import os
import subprocess
import sys
import tempfile
from datetime import datetime
from functools import partial
from pathlib import Path

from harness import command, race, report, start

import fumehood

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/peers"))
from harbor_tasks import OURS, reward, trials, write_task

AT_ONCE = 4  # Harbor's default.
TEN_STEPS = """\
FROM {base}
WORKDIR /app
COPY data data
RUN date >made
RUN useradd -m agent
RUN mkdir -p out/a out/b && cp data/* out/a
COPY --chown=agent script.sh .
RUN sh script.sh >out/result
RUN tar -cf out.tar out
RUN chown -R agent out
RUN rm -r data && sha256sum out.tar >sum
"""


def builds(folder: Path) -> None:
    (folder / "data").mkdir(parents=True)
    for number in range(20):
        (folder / f"data/{number}").write_bytes(os.urandom(4096))
    (folder / "script.sh").write_text("seq 1000\n")
    base, tag = os.environ["FUMEHOOD_TEST_BASE_IMAGE"], f"fumehood-benchmark-{os.getpid()}"
    (folder / "Dockerfile").write_text(TEN_STEPS.format(base=base))
    made = set()

    def docker(*flags: str) -> None:
        argv = ["docker", "buildx", "build", "--network=none", "-q", "-t", tag, *flags, folder]
        made.add(subprocess.run(argv, check=True, capture_output=True, text=True).stdout.strip())

    try:
        for title, flags, rounds, most in (
            ("A cold build of ten small steps", ["--no-cache"], 3, 0.5),
            ("A build with every step cached", [], 10, 0.25),
        ):
            rivals = {
                "build_image": partial(fumehood.build_image, folder, tag, no_cache=bool(flags)),
                "the command": command("fumehood", "image", "build", "-t", tag, *flags, folder),
                "docker build": partial(docker, *flags),
            }
            report(title, race(rivals, rounds), "docker build", dict.fromkeys(rivals, most))
    finally:
        subprocess.run(["docker", "rmi", "-f", *made], capture_output=True)


def harbor(folder: Path, count: int) -> None:
    """From the first trial's start to the last one's end, so without Harbor's own start."""

    def seconds(*spans: dict) -> float:
        began = min(datetime.fromisoformat(it["started_at"]) for it in spans)
        ended = max(datetime.fromisoformat(it["finished_at"]) for it in spans)
        return (ended - began).total_seconds()

    dockerfile = "FROM BOOKWORM\nWORKDIR /app\nRUN seq 10 >numbers"
    task = write_task(folder / "task", dockerfile, "tac numbers >back", "grep -q 10 back")
    times = {}
    for name, environment in {"fumehood": OURS, "its Docker environment": "docker"}.items():
        trials(task, environment, "oracle", folder)  # Each then has the image.
        done = trials(task, environment, "oracle", folder, "-k", count, "-n", AT_ONCE)
        assert list(map(reward, done)) == [1] * count, done
        agents = sum(seconds(it["agent_execution"]) for it in done)
        times[name] = [seconds(*done) - agents / AT_ONCE]
    title = f"{count} Harbor trials, less the agent's time"
    report(title, times, "its Docker environment", {"fumehood": 0.2})


if __name__ == "__main__":
    start()
    parts = [it for it in sys.argv[1:] if not it.isdigit()] or ["builds", "harbor"]
    with tempfile.TemporaryDirectory(prefix="fumehood-benchmark-") as scratch:
        os.environ["FUMEHOOD_HOME"] = f"{scratch}/home"
        if "builds" in parts:
            builds(Path(scratch, "context"))
        if "harbor" in parts:
            harbor(Path(scratch), next((int(it) for it in sys.argv[1:] if it.isdigit()), 50))
