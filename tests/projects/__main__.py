"""Runs real projects' own builds and tests inside a sandbox and outside, and compares them."""

import argparse
import os
import subprocess
import sys
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fumehood import FumehoodError
from projects import places, reports

AGREEMENT, TESTS = 0.995, 20_000


def main():
    table = tomllib.loads(Path(__file__).with_name("projects.toml").read_text())
    kinds = table.pop("kinds")
    parser = argparse.ArgumentParser(prog="scripts/test-projects", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(table))
    parser.add_argument("--jobs", type=int, default=2, help="projects at once")
    parser.add_argument("--fresh", action="store_true", help="run outside again too")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(table):
        parser.error(f"no project is called {min(unknown)}; choose from {', '.join(table)}")
    if arguments.jobs < 1:
        parser.error("--jobs is at least 1")
    if os.geteuid():
        parser.error("it installs Debian's packages and changes user; run it as root")

    chosen = {
        it: kinds.get(table[it].get("kind"), {}) | table[it] for it in arguments.names or table
    }
    places.install(sorted({name for it in chosen.values() for name in it["packages"].split()}))
    with ThreadPoolExecutor(arguments.jobs) as pool:
        found = list(pool.map(lambda name: check(name, chosen[name], arguments.fresh), chosen))

    tests = sum(it.tests for it in found)
    agreed = tests - sum(len(it.differences) for it in found)
    print(f"{agreed:,} of {tests:,} tests agree ({agreed / max(tests, 1):.2%})")
    if not arguments.names and (tests < TESTS or agreed < tests * AGREEMENT):
        sys.exit(f"failed: {AGREEMENT:.1%} of at least {TESTS:,} must")
    if failed := [name for name, it in zip(chosen, found, strict=True) if it.faults]:
        sys.exit(f"failed: {', '.join(failed)}; the output of both sides is in {places.CACHE}")


def check(name, project, fresh):
    began = time.monotonic()
    try:
        found = reports.compare(project, *run(project, fresh))
    except (subprocess.SubprocessError, FumehoodError) as error:
        found = reports.Comparison(0, {}, [str(getattr(error, "stderr", "") or error).strip()])
    lines = [f"{name}: {found.tests:,} tests, {len(found.differences)} differ"]
    lines[0] += f" ({time.monotonic() - began:.0f} s)"
    lines += [f"  {test}: {cause}" for test, cause in found.differences.items() if cause]
    lines += [f"  FAULT {fault}" for fault in found.faults[:50]]
    print("\n".join(lines), flush=True)
    return found


def run(project, fresh):
    """The outcomes outside, which are kept for the next time, and inside."""
    folder = places.fetch(project)
    script = f"set -e; {{ {project['build']}\n}} >&2; set +e\n{project['test']}"
    script = f"tests='{project.get('tests', '')}'\n{script}"
    kept = f"outside-{places.digest(script, os.uname().release)}"
    for name, place in ((kept, places.outside), ("inside", places.inside)):
        report = folder / f"{name}.out"
        if name != kept or fresh or not report.exists():
            output, errors = place(folder / "project", script)
            report.with_suffix(".err").write_text(errors)
            report.write_text(output)
        outcomes = reports.read(project["report"], report.read_text())
        if list(outcomes.values()).count(reports.PASSED) < project["passes"]:
            report.rename(report.with_suffix(".failed"))  # So that a bad run is not kept.
        yield outcomes


if __name__ == "__main__":
    main()
