"""The whole `fumehood` command, as a shell waits for it, beside Python's start and `docker exec`.

The rows that only import are floors: the command cannot do that work without them.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import bare_python, command, race, report, start
from persistent import container, named

FUMEHOOD = Path(sys.executable).with_name("fumehood")
PYTHON = "`python -c`"
QUIET = {"stdin": subprocess.DEVNULL}


def tab(line, expect):
    asking = {"_FUMEHOOD_COMPLETE": "bash_complete", "COMP_WORDS": f"fumehood {line}"}
    variables = os.environ | asking | {"COMP_CWORD": str(len(line.split()))}
    return command(FUMEHOOD, expect=f"plain,{expect}", env=variables, **QUIET)


def beside_python(title, rivals):
    """`rivals` has the call and the target of each."""
    calls = {PYTHON: command(bare_python(), "-c", "print(1)", expect="1", env={})}
    calls |= {name: call for name, (call, _) in rivals.items()}
    report(title, race(calls, 30, 0.05), PYTHON, {name: it for name, (_, it) in rivals.items()})


def importing(modules):
    return {f"only `import {modules}`": (command(sys.executable, "-c", f"import {modules}"), None)}


def alone():
    run = command(FUMEHOOD, "run", "--backend=native", "-c", "print(1)", expect="1", **QUIET)
    rivals = {
        "`run -c`": (run, 5),
        **importing("asyncio, click"),
        "`--help`": (command(FUMEHOOD, "--help"), 3),
        "Tab, for a command": (tab("paus", "pause"), 3),
        "Tab, for a flag": (tab("run --memo", "--memory"), 3),
        **importing("click"),
    }
    beside_python("The command, with no daemon", rivals)


def with_a_daemon():
    with named(), container() as id:
        rivals = {
            "Tab, for a name": (tab("rm bench", "benchmark"), 3),
            "`ls`": (command(FUMEHOOD, "ls", "-q", expect="benchmark", **QUIET), None),
        }
        beside_python("The command, while a daemon runs", rivals)
        peer, ours, cold = "`docker exec`", "`exec --name`", "the same, in its own process"
        words = (FUMEHOOD, "exec", "--name", "benchmark", "--", "true")
        rivals = {
            peer: command("docker", "exec", id, "true", **QUIET),
            ours: command(*words, **QUIET),
            cold: command(*words, umask=0o61, **QUIET),
        }
        report("`true` in a named sandbox", race(rivals, 30, 0.05), peer, {ours: 0.75})


if __name__ == "__main__":
    start()
    with tempfile.TemporaryDirectory(prefix="fumehood-benchmark-") as home:
        os.environ["FUMEHOOD_HOME"] = home
        alone()
        with_a_daemon()
