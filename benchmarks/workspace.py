"""A reviewed workspace, from the start to `changes()`, against `cp -a` of the same folder.

Usage: python benchmarks/workspace.py [--large] [BACKEND]...
The first back end also gets ten times the files, once, and a second look: in a named sandbox that
has stopped, and in a live one against `git status`. Removing a copy is outside the time.
`--large` gives only the growth of time and memory from 50,000 files to 500,000, and needs 10 GiB.
"""

import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import harness

import fumehood
from fumehood.home import state_folder

FILES = 20_000
EDITED = "package0/part0/module0.py"
GIT = ["git", "-c", "user.name=A", "-c", "user.email=a@example.com", "-c", "gc.auto=0"]


def make_project(root: Path, count: int) -> None:
    """Source-like files of 0.1 to 8 KiB, twenty to a folder."""
    line = b"def function(argument):  # and a comment\n"
    for number in range(count):
        folder = root / f"package{number // 1000}" / f"part{number // 20}"
        if number % 20 == 0:
            folder.mkdir(parents=True)
        (folder / f"module{number}.py").write_bytes(line * (2 + number * 37 % 200))
    (root / ".gitignore").write_text("__pycache__/\n*.log\n/build\n")


@contextmanager
def project(count: int) -> Iterator[Path]:
    # On the file system where a native sandbox keeps its copy.
    with tempfile.TemporaryDirectory(dir=state_folder()) as folder:
        make_project(root := Path(folder, "project"), count)
        yield root


def commit_all(root: Path) -> None:
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Begin"]):
        subprocess.run([*GIT, *words], cwd=root, check=True)


def edit_and_look(box: fumehood.Sandbox) -> None:
    box.files.write(EDITED, f"{time.time()}\n")
    assert [change.path for change in box.changes()] == [EDITED]


def copy(root: Path) -> float:
    began = time.perf_counter()
    subprocess.run(["cp", "-a", root, root.with_name("copy")], check=True)
    seconds = time.perf_counter() - began
    shutil.rmtree(root.with_name("copy"))
    return seconds


def review(root: Path, keywords: dict[str, str]) -> float:
    began = time.perf_counter()
    with fumehood.Sandbox(workspace=root, **keywords) as box:
        edit_and_look(box)
        return time.perf_counter() - began


def measure(count: int, backends: list[str], rounds: int, warm_ups: int) -> dict[str, list[float]]:
    times = {name: [] for name in ("cp -a", *backends)}
    with project(count) as root:
        for _ in range(warm_ups + rounds):
            for name, samples in times.items():
                os.sync()
                samples.append(
                    review(root, harness.BACKENDS[name]) if name in backends else copy(root)
                )
    times = {name: samples[warm_ups:] for name, samples in times.items()}
    harness.report(f"Review of {count:,} files", times, "cp -a", dict.fromkeys(backends, 1.0))
    return times


def again(root: Path, backend: str) -> None:
    """A named sandbox keeps its copy, and `sync` brings that up to date."""
    name, ours = f"benchmark-{os.getpid()}", f"`open` and `sync`, {backend}"
    times = {"cp -a": [], ours: []}
    time.sleep(2)  # Until then, `sync` reads a new file again.
    box = fumehood.Sandbox.open(name, workspace=root, **harness.BACKENDS[backend])
    try:
        for _ in range(5):
            box.stop()
            os.sync()
            began = time.perf_counter()
            box = fumehood.Sandbox.open(name)
            box.sync()
            edit_and_look(box)
            times[ours].append(time.perf_counter() - began)
            times["cp -a"].append(copy(root))
    finally:
        box.destroy()
    harness.report(f"The same {FILES:,} files again", times, "cp -a", {ours: 0.25})


def one_more_edit(root: Path, backend: str) -> None:
    commit_all(root)
    with fumehood.Sandbox(workspace=root, **harness.BACKENDS[backend]) as box:
        status = harness.command(*GIT, "status", cwd=root)
        times = harness.race({"git status": status, backend: lambda: edit_and_look(box)}, 30)
    title = f"`changes()` after one more edit, of {FILES:,} files"
    harness.report(title, times, "git status", {backend: 1.5})


def at_scale(backend: str) -> None:
    keywords = harness.BACKENDS[backend] | {"disk": "8g"}
    with project(20) as root:
        review(root, keywords)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for count in (50_000, 500_000):
        with project(count) as root:
            os.sync()
            ours, peer = review(root, keywords), copy(root)
        grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
        print(
            f"{count:,} files take {ours:.1f} s, and `cp -a` {peer:.1f}."
            f" The host's peak grew {grown >> 10} MiB."
        )


def main(backends: list[str]) -> None:
    small = measure(FILES, backends, rounds=3, warm_ups=1)
    large = measure(10 * FILES, backends[:1], rounds=1, warm_ups=0)
    growth = (f"{name} {large[name][0] / statistics.median(small[name]):.1f}" for name in large)
    print(f"\nTimes as long, for ten times the files: {', '.join(growth)}.")
    with project(FILES) as root:
        again(root, backends[0])
        one_more_edit(root, backends[0])


if __name__ == "__main__":
    harness.start()
    chosen = [word for word in sys.argv[1:] if word != "--large"] or ["native", "docker"]
    if "--large" in sys.argv:
        at_scale(chosen[0])
    else:
        main(chosen)
