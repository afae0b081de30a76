"""Helpers for tests that watch the host from outside a sandbox."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

ON_GVISOR = ("gvisor", "runsc")


def eventually(check, seconds=30):
    """Wait until `check()` is true, and return what it gave."""
    deadline = time.monotonic() + seconds
    while not (value := check()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s: {check}"
        time.sleep(0.02)
    return value


def python_process(code, python=sys.executable, **keywords):
    """Another owner of sandboxes, with text pipes."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([python, "-c", textwrap.dedent(code)], text=True, **pipes, **keywords)


def python_output(code, **keywords):
    """What `code` prints in a new process. It must succeed, with nothing on standard error."""
    process = python_process(code, **keywords)
    stdout, stderr = process.communicate(timeout=100)
    assert (process.returncode, stderr) == (0, ""), stdout + stderr
    return stdout


def descendants(pid):
    """The live processes below `pid`."""
    parents = {int(path.name): _stat(path.name) for path in Path("/proc").glob("[0-9]*")}
    found = [pid]
    for parent in found:
        found += [child for child, stat in parents.items() if stat and int(stat[1]) == parent]
    return [child for child in found[1:] if is_running(child)]


def is_running(pid):
    stat = _stat(pid)
    return bool(stat) and stat[0] != "Z"


def cgroups_of(owner_pid):
    """The native back end's cgroups that one process owns, with those below them."""
    found = []
    for folder, _, _ in os.walk("/sys/fs/cgroup"):
        if "/fumehood-" in folder and f".{owner_pid}." in folder:
            found.append(folder)
    return found


def _stat(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None


def succeeded(*statements):
    """Code that prints those of the statements which raise no OSError."""
    return f"""if 1:
        import os, resource, signal, socket, sys
        for statement in {statements!r}:
            try:
                exec(statement)
                print(statement)
            except OSError:
                pass
    """
