"""The second `fumehood agent` on a large project, up to the agent's start, against `git status`.

The command's own start is the same command's on an empty project. The agent is `echo`.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness
from workspace import EDITED, GIT, commit_all, make_project

from fumehood.home import state_folder

FILES = 50_000
ROUNDS = 5
COMMAND = [sys.executable, "-m", "fumehood"]


def until_it_starts(root: Path) -> float:
    time.sleep(3)  # For the daemon to exit. Until then, an edit is also looked at again.
    began = time.perf_counter()
    words = [*COMMAND, "agent", "echo", f"--name=benchmark-{root.name}"]
    quiet = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(words, cwd=root, stdout=subprocess.PIPE, **quiet) as process:
        assert process.stdout.readline() == b"started\n"
        return time.perf_counter() - began


def status(root: Path) -> float:
    began = time.perf_counter()
    subprocess.run([*GIT, "status"], cwd=root, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


if __name__ == "__main__":
    harness.start()
    times = {
        "git status": [],
        "its own start": [],
        "beyond that, with no edit": [],
        "beyond that, after one edit": [],
    }
    with tempfile.TemporaryDirectory(dir=state_folder().parent) as folder:
        large, empty, config = (Path(folder, it) for it in ("large", "empty", "config.toml"))
        config.write_text('[agents.echo]\ncommand = "echo started"\n')
        os.environ["FUMEHOOD_CONFIG"] = str(config)
        make_project(large, FILES)
        empty.mkdir()
        commit_all(large)
        try:
            for round in range(2 + ROUNDS):
                times["git status"].append(status(large))
                own = until_it_starts(empty)
                times["its own start"].append(own)
                times["beyond that, with no edit"].append(until_it_starts(large) - own)
                (large / EDITED).write_text(f"{round}\n")
                times["beyond that, after one edit"].append(until_it_starts(large) - own)
        finally:
            names = ("benchmark-large", "benchmark-empty")
            subprocess.run([*COMMAND, "rm", "-f", *names], check=True, stdout=subprocess.DEVNULL)
    times = {name: samples[2:] for name, samples in times.items()}
    targets = dict.fromkeys(("beyond that, with no edit", "beyond that, after one edit"), 3.0)
    harness.report(f"An agent's start on {FILES:,} files", times, "git status", targets)
