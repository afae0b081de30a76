"""Tasks in Harbor's format, and a way to run its command on them. The benchmark uses both."""

import json
import os
import subprocess
from pathlib import Path

OURS = "fumehood.integrations.harbor:FumehoodEnvironment"


def write_task(folder, dockerfile, solution="true", check="true", settings="", files=None):
    """`check` is a script that exits with 0 if the task is solved."""
    base = os.environ["FUMEHOOD_TEST_BASE_IMAGE"]
    scored = f"(set -ex\n{check}\n)\necho $(($? == 0)) >/logs/verifier/reward.txt"
    texts = {
        "instruction.md": "Do what the solution does.",
        "task.toml": f'version = "1.0"\n{settings}'.replace("BOOKWORM", base),
        "solution/solve.sh": f"#!/bin/bash\nset -e\n{solution}",
        "tests/test.sh": f"#!/bin/bash\n{scored}",
        **({"environment/Dockerfile": dockerfile.replace("BOOKWORM", base)} if dockerfile else {}),
        **{f"environment/{name}": text for name, text in (files or {}).items()},
    }
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    return folder


def trials(tasks, environment, agent, jobs, *flags):
    """What Harbor recorded of each trial, with its `folder`."""
    name = os.urandom(6).hex()
    argv = ["harbor", "run", "-p", tasks, "--env", environment, "-a", agent, "-y", "-q", *flags]
    argv += ["-o", jobs, "--job-name", name]
    if environment == "docker":  # The test engine has no bridge, which also saves Docker time.
        offline = Path(jobs, "offline.yaml")
        build = ", build: {network: none}" if any(Path(tasks).rglob("Dockerfile")) else ""
        offline.write_text(
            f"services: {{main: {{network_mode: none, stop_grace_period: 0s{build}}}}}"
        )
        argv += ["--extra-docker-compose", offline]
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True)
    found = sorted(Path(jobs, name).glob("*/result.json"))
    assert found, done.stdout + done.stderr
    return [json.loads(it.read_text()) | {"folder": it.parent} for it in found]


def reward(trial):
    """Or the error, if it has none."""
    result = trial["verifier_result"]
    return result["rewards"]["reward"] if result else trial["exception_info"]
