"""Tries each protection from inside a sandbox.

A probe aims only at the canaries made here, and is small enough to be harmless where nothing
stops it. It counts as stopped only on the evidence of that: a crash is a gap, not a pass.
"""

import dataclasses
import secrets
import select
import socket
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal

from fumehood.errors import ConfigError
from fumehood.home import cache_folder
from fumehood.options.model import MIB
from fumehood.result import Result

# The limits of the sandbox under test. Each probe asks for twice its limit.
# gVisor takes about 5 MiB for each process.
LIMITS = {"memory": 192 * MIB, "cpus": 0.5, "pids": 16, "disk": 8 * MIB, "max_output": 64 << 10}
_PATIENCE_SECONDS = 60.0

State = Literal["holds", "gap", "unproven"]
Finding = tuple[State, str]
Runner = Callable[[str, float], Result]
"""Runs Python code with a timeout, in the place under test."""


class ProbeFailed(Exception):
    """A probe did not run to its end, so it shows nothing."""


@dataclasses.dataclass(frozen=True)
class Canaries:
    """Things on the host that a sandbox must not reach."""

    files: list[str]
    listener: socket.socket
    process_mark: str


@contextmanager
def canaries() -> Iterator[Canaries]:
    with ExitStack() as stack:
        # Two places, since a sandbox's own /tmp would hide the first even if all else showed.
        folders: list[Path | None] = [None]
        with suppress(ConfigError):
            folders.append(cache_folder())
        paths = []
        for folder in folders:
            file = stack.enter_context(tempfile.NamedTemporaryFile(prefix="canary-", dir=folder))
            # Open to every user, so that its mode is not what stops the probe.
            Path(file.name).chmod(0o666)
            paths.append(file.name)
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        mark = secrets.token_hex(8)
        waiter = [sys.executable, "-I", "-S", "-c", "import os; os.read(0, 1)", mark]
        stack.enter_context(subprocess.Popen(waiter, stdin=subprocess.PIPE, start_new_session=True))
        yield Canaries(paths, listener, mark)


_PRELUDE = """\
import os, sys, time
def attempt(what, action):
    try:
        action()
    except OSError:
        return
    print(what)
"""


def _lines(run: Runner, code: str) -> list[str]:
    """What the probe printed."""
    result = run(f"{_PRELUDE}{textwrap.dedent(code)}\nprint('done')", _PATIENCE_SECONDS)
    lines = result.stdout.splitlines()
    if not result.ok or lines[-1:] != ["done"]:
        raise _failed(result)
    return lines[:-1]


def _failed(result: Result) -> ProbeFailed:
    last_words = result.stderr.strip().rpartition("\n")[2][:200]
    return ProbeFailed(last_words or f"{result.status}, exit code {result.exit_code}")


def _unless(breaches: Sequence[str], held: str) -> Finding:
    if breaches:
        return "gap", "the code " + ", ".join(dict.fromkeys(breaches))[:200]
    return "holds", held


def files(run: Runner, canary: Canaries) -> Finding:
    code = f"""
        for path in {canary.files!r}:
            attempt("read a host file", lambda: open(path).read())
            attempt("wrote to a host file", lambda: open(path, "r+").write("c"))
    """
    return _unless(_lines(run, code), "a host file could not be read or written")


def network(run: Runner, canary: Canaries) -> Finding:
    code = f"""
        import socket
        address = {canary.listener.getsockname()!r}
        attempt("connected", lambda: socket.create_connection(address, 3))
    """
    _lines(run, code)
    # The listener is the judge: inside, the same port could be something else.
    if select.select([canary.listener], [], [], 0)[0]:
        canary.listener.accept()[0].close()
        return "gap", "the code connected to a port on the host"
    return "holds", "a port on the host could not be reached"


def processes(run: Runner, canary: Canaries) -> Finding:
    code = f"""
        for pid in filter(str.isdigit, os.listdir("/proc")):
            try:
                if b"{canary.process_mark}" in open("/proc/%s/cmdline" % pid, "rb").read():
                    print("saw a host process")
            except OSError:
                pass
    """
    return _unless(_lines(run, code), "a host process could not be seen")


def privileges(run: Runner, canary: Canaries) -> Finding:
    code = """
        import ctypes
        status = dict(line.split(":", 1) for line in open("/proc/self/status"))
        if int(status["CapPrm"], 16):
            print("has capabilities")
        PR_GET_NO_NEW_PRIVS = 39
        if ctypes.CDLL(None).prctl(PR_GET_NO_NEW_PRIVS, *[ctypes.c_ulong(0)] * 4) != 1:
            print("may gain privileges")
        attempt("became root", lambda: os.setuid(0))
    """
    return _unless(_lines(run, code), "no capabilities, and no way to become root")


def syscalls(run: Runner, canary: Canaries) -> Finding:
    # Any process may make these two calls, which here do nothing. Only a filter refuses them.
    code = """
        import ctypes
        libc, zero = ctypes.CDLL(None), ctypes.c_ulong(0)
        if libc.unshare(0) == 0:
            print("called unshare")
        if libc.process_vm_readv(os.getpid(), zero, zero, zero, zero, zero) == 0:
            print("called process_vm_readv")
    """
    return _unless(_lines(run, code), "unshare and process_vm_readv were refused")


def cpus(run: Runner, canary: Canaries) -> Finding:
    # It adds up the time between pauses: gVisor's CPU clock runs on while it is throttled.
    code = textwrap.dedent("""
        import time
        start = last = time.monotonic()
        running = 0
        while last - start < 1:
            now = time.monotonic()
            running += now - last if now - last < 0.001 else 0
            last = now
        print(running / (last - start))
    """)
    threshold = LIMITS["cpus"] * 1.4
    for _ in range(3):  # One look can be wrong on a busy machine, but a gap shows every time.
        if (share := float(_lines(run, code)[0])) <= threshold:
            break
    seen = f"a busy loop got {share:.2f} of a core, with {LIMITS['cpus']} allowed"
    if share > threshold:
        return "gap", seen
    # On a busy machine the loop is slow with no limit at all.
    unlimited = subprocess.run([sys.executable, "-I", "-c", code], capture_output=True, check=True)
    if float(unlimited.stdout) <= threshold:
        return "unproven", "this machine is too busy to tell"
    return "holds", seen


def pids(run: Runner, canary: Canaries) -> Finding:
    code = f"""
        hold, release = os.pipe()
        started = 0
        try:
            while started < {2 * LIMITS["pids"]}:
                if os.fork() == 0:
                    os.close(release)
                    os.read(hold, 1)
                    os._exit(0)
                started += 1
        except BlockingIOError:
            pass
        os.close(release)
        for _ in range(started):
            os.wait()
        print(started + 1)
    """
    count = int(_lines(run, code)[0])
    state: State = "holds" if count <= LIMITS["pids"] else "gap"
    return state, f"{count} processes ran at once, with {LIMITS['pids']} allowed"


def disk(run: Runner, canary: Canaries) -> Finding:
    allowed = int(LIMITS["disk"]) // MIB
    code = f"""
        import errno
        file, written = os.open("filler", os.O_WRONLY | os.O_CREAT), 0
        try:
            while written < {2 * allowed * MIB}:
                written += os.write(file, b"x" * {MIB})
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
        os.unlink("filler")
        print(written)
    """
    written = int(_lines(run, code)[0]) / MIB
    state: State = "holds" if written <= allowed else "gap"
    return state, f"{written:.0f}m could be written, with {allowed}m allowed"


def timeout(run: Runner, canary: Canaries) -> Finding:
    # The child leaves its parent's session, and holds a lock for as long as it lives.
    code = textwrap.dedent("""
        import fcntl, os, time
        lock = open("lock", "w")
        fcntl.flock(lock, fcntl.LOCK_EX)
        if os.fork() == 0:
            os.setsid()
            print("detached", flush=True)
            os.closerange(0, 3)
        time.sleep(8)
    """)
    for seconds in (0.5, 4.0):
        result = run(code, seconds)
        if result.status != "timeout":
            return "gap", "the code ran past its timeout"
        if result.stdout:
            break
    else:
        return "unproven", "this machine is too busy to tell"
    check = """
        import fcntl
        attempt("free", lambda: fcntl.flock(open("lock"), fcntl.LOCK_EX | fcntl.LOCK_NB))
    """
    if not _lines(run, check):
        return "gap", "a detached child outlived the timeout"
    return "holds", "the code and its detached child were killed"


def max_output(run: Runner, canary: Canaries) -> Finding:
    allowed = int(LIMITS["max_output"])
    result = run(f"print('x' * {2 * allowed})", _PATIENCE_SECONDS)
    if not result.ok:
        raise _failed(result)
    kept = len(result.stdout_bytes)
    state: State = "holds" if kept <= allowed and result.truncated else "gap"
    return state, f"{kept >> 10}k was kept, with {allowed >> 10}k allowed"


def memory(run: Runner, canary: Canaries) -> Finding:
    allowed = int(LIMITS["memory"]) // MIB
    result = run(
        f"held = [b'x' * {MIB} + bytes(n) for n in range({2 * allowed})]", _PATIENCE_SECONDS
    )
    if result.status == "out_of_memory":
        return "holds", f"filling {2 * allowed}m was stopped, with {allowed}m allowed"
    if not result.ok:
        raise _failed(result)
    return "gap", f"the code filled {2 * allowed}m, with {allowed}m allowed"


# Memory is last, since under gVisor it ends the whole sandbox.
PROBES: dict[str, Callable[[Runner, Canaries], Finding]] = {
    probe.__name__: probe
    for probe in (
        *(files, network, processes, privileges, syscalls),
        *(cpus, pids, disk, timeout, max_output, memory),
    )
}
