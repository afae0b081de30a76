"""Runs many sandboxes at once, breaks things meanwhile, and checks that nothing is left."""

import argparse
import asyncio
import functools
import math
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from fumehood.backends.docker.images import our_image
from soak import family, trial
from soak.crowd import Crowd
from soak.engine import Engine


def main():
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("--native", type=int, default=20_000, metavar="RUNS")
    parser.add_argument("--docker", type=int, default=500, metavar="RUNS")
    parser.add_argument("--at-once", type=int, default=12, metavar="JOBS")
    parser.add_argument("--minutes", type=float, default=math.inf, help="end each part early")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--plain", action="store_true", help="no sudo, layers or gVisor on native")
    arguments = parser.parse_args()
    if min(arguments.native, arguments.docker, arguments.at_once - 1) < 0:
        parser.error("runs cannot be negative, and --at-once is at least 1")
    if arguments.docker and not _can_start_an_engine():
        parser.error(
            "the Docker part needs root, dockerd, and an engine that has fumehood's image; "
            "run `scripts/engines start` as root, or give --docker 0"
        )
    if arguments.native and not (arguments.plain or (shutil.which("runsc") and _has_our_image())):
        parser.error(
            "layers and gVisor need runsc, and an engine that has fumehood's image; "
            "run `scripts/engines start` as root, or give --plain"
        )
    statuses = []
    for backend in ("native", "docker"):
        if getattr(arguments, backend):
            folder = Path(tempfile.mkdtemp(prefix="soak-", dir="/var/tmp"))
            status = family.run_adopting(functools.partial(_soak, backend, arguments, folder))
            statuses.append(status)
            shutil.rmtree(folder, ignore_errors=True)
    return int(any(statuses))


def _can_start_an_engine():
    if os.geteuid() or not shutil.which("dockerd", path=f"{os.environ['PATH']}:/usr/sbin:/sbin"):
        return False
    return _has_our_image()


def _has_our_image():
    look = ["docker", "image", "inspect", our_image()]
    return shutil.which("docker") and subprocess.run(look, capture_output=True).returncode == 0


def _soak(backend, arguments, folder):
    with ExitStack() as stack:
        engine, is_layered = None, backend == "native" and not arguments.plain
        if is_layered:
            subprocess.run(["docker", "save", "-o", folder / "image.tar", our_image()], check=True)
        if backend == "docker":
            engine = stack.enter_context(Engine(folder))
            engine.copy_in(our_image())
        _keep_to(folder, engine)
        runs = getattr(arguments, backend)
        crowd = Crowd(backend, arguments.seed, arguments.at_once, is_layered)
        work = trial.soak(crowd, runs, arguments.minutes, folder, engine)
        return 0 if asyncio.run(work) else 1


def _keep_to(folder, engine):
    """Away from the user's own settings, state and engine."""
    for name in list(os.environ):
        if name.startswith(("FUMEHOOD_", "DOCKER_")) and name != "FUMEHOOD_BASE_IMAGE":
            del os.environ[name]
    for name in ("tmp", "jobs"):
        (folder / name).mkdir()
    tempfile.tempdir = os.environ["TMPDIR"] = str(folder / "tmp")
    os.environ["FUMEHOOD_HOME"] = os.environ["XDG_CONFIG_HOME"] = str(folder)
    if engine:
        os.environ["DOCKER_HOST"] = engine.host


sys.exit(main())
