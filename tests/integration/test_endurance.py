"""A short soak, and the faults that the long one has shown. See docs/internals/testing.md."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import python_output

TESTS = Path(__file__).parent.parent


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.backends("native", "docker")
@pytest.mark.skipif(os.geteuid() != 0, reason="it needs cgroups, and an engine of its own")
def test_a_short_soak(backend):
    runs = {"native": 0, "docker": 0} | {backend: 100 if backend == "native" else 6}
    flags = [f"--{name}={count}" for name, count in runs.items()]
    done = subprocess.run(
        [sys.executable, "-m", "soak", *flags, "--at-once=3", "--plain"],
        env={**os.environ, "PYTHONPATH": str(TESTS)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"{backend}: {runs[backend]} runs" in done.stdout


@pytest.mark.backends("native")
def test_a_run_is_freed_without_the_cycle_collector(tmp_path):
    """The collector counts objects and not bytes, so it would let a server hold gigabytes."""
    output = python_output(f"""
        import asyncio, gc, warnings, fumehood
        warnings.simplefilter("ignore")
        gc.disable()
        def held():
            kinds = {{type(it).__name__ for it in gc.get_objects()}}
            return sorted(kinds & {{"GuestConnection", "Output", "Recorder"}})

        async def main():
            options = {{"backend": "native", "audit": "{tmp_path}/log"}}
            await fumehood.arun("print(1)", **options)
            async with fumehood.AsyncSandbox(**options) as box:
                process = await box.spawn("cat", timeout=100)
                await process.close_stdin()
                await process.wait()
                await box.run("1")
                print(held())
            del box, process
            while len(asyncio.all_tasks()) > 1:
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.01)
            print(held())
        asyncio.run(main())
    """)
    assert output == "['GuestConnection', 'Output', 'Recorder']\n[]\n"
