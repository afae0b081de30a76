"""The jailer: a process that confines one QEMU, and ends it when the owner has gone.

Standard input is a leash. The owner sends the orders on it, and later a byte to have QEMU killed.
When QEMU has ended, we send back the last of what it printed, and exit.
"""

from __future__ import annotations

import marshal
import os
import resource
import select
import stat
import time

from ...shared import linux
from ...shared.linux import signal
from .. import seccomp
from ..native import identity, kernel
from ..native.kernel import NO_DEVICES, NO_SETUID, READ_ONLY

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

LAST_WORDS = 8192
FAILED = "cannot confine QEMU: "

_STAGE = "/tmp"
_NOBODY = 65534
_PR_SET_PDEATHSIG = 1
_MOST_THREADS = 1024


def main() -> NoReturn:
    orders = marshal.loads(os.read(0, 1 << 17))
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    try:
        words = _guard(orders)
    except OSError as error:
        words = os.fsencode(f"{FAILED}{error}")
    try:
        os.write(0, words or b"\n")
    finally:
        os._exit(0)


def _guard(orders: dict[str, Any]) -> bytes:
    console, console_end = os.pipe()
    _enter_jail(orders)
    alive, alive_end = os.pipe()
    pid = os.fork() or _become_qemu(orders, console_end, alive, alive_end)
    for fd in (console_end, *orders["descriptors"]):
        os.close(fd)
    process = kernel.open_process(pid)
    os.write(0, b"%d" % pid)

    words, deadline = b"", None
    watcher = select.poll()
    for fd in (0, orders["owner"], console):
        watcher.register(fd, select.POLLIN)
    while deadline is None or time.monotonic() < deadline:
        ready = dict(watcher.poll(None if deadline is None else 50))
        if console in ready:
            if not (more := os.read(console, 65536)):
                break
            words = (words + more)[-LAST_WORDS:]
            time.sleep(0.005)  # A console that floods only holds up its own machine.
        for fd in ready.keys() - {console}:
            watcher.unregister(fd)
            # With its owner gone, a machine has a moment to write what it holds to its disk.
            grace = 0 if fd == 0 and _read_leash() else orders["grace"]
            deadline = time.monotonic() + grace
    kernel.kill_process(process)
    os.waitpid(pid, 0)
    return (words + os.read(console, 65536))[-LAST_WORDS:]


def _read_leash() -> bytes:
    try:
        return os.read(0, 1)
    except OSError:
        return b""


def _enter_jail(orders: dict[str, Any]) -> None:
    """Read it from top to bottom: the order is what makes it safe."""
    os.umask(0o022)
    host_id = identity.dedicated_id()
    if host_id is None:
        kernel.enter_new_user_namespace(os.geteuid(), os.getegid())
    kernel.unshare(kernel.NEW_MOUNT)
    kernel.set_propagation(kernel.PRIVATE)

    # Open the sources while we have the owner's rights, and before the stage hides any of them.
    shown: dict[str, str] = orders["shown"]
    trees = {place: kernel.copy_tree(source) for place, source in shown.items()}
    kinds = {place: os.stat(source) for place, source in shown.items()}
    kernel.mount("tmpfs", _STAGE, NO_SETUID, "mode=755,size=1m")
    for place, tree in trees.items():
        path, kind = _STAGE + place, kinds[place]
        os.makedirs(path if stat.S_ISDIR(kind.st_mode) else os.path.dirname(path), exist_ok=True)
        if place == "/dev/kvm" and host_id is not None:
            os.mknod(path, stat.S_IFCHR | 0o600, kind.st_rdev)  # The host's is closed to that uid.
            os.chown(path, host_id, host_id)
            continue
        if not os.path.exists(path):
            os.mknod(path)
        kernel.restrict_tree(tree, 0 if stat.S_ISCHR(kind.st_mode) else NO_DEVICES)
        kernel.attach_tree(tree, path)
    kernel.restrict_tree(_STAGE, READ_ONLY | NO_SETUID)

    if host_id is not None:
        os.setgroups([])
        os.setresgid(host_id, host_id, host_id)
        os.setresuid(host_id, host_id, host_id)
        linux.prctl(linux.PR_SET_DUMPABLE, 1)  # Or we could not write our own uid map.
    others = kernel.NEW_MOUNT | kernel.NEW_PID | kernel.NEW_NETWORK | kernel.NEW_IPC
    kernel.enter_new_user_namespace(_NOBODY, _NOBODY, also=others | kernel.NEW_UTS)
    kernel.bind(_STAGE, _STAGE)  # A locked mount cannot become the root, but a bind of it can.
    kernel.pivot_root(_STAGE)
    kernel.drop_capabilities()


def _become_qemu(orders: dict[str, Any], console: int, alive: int, alive_end: int) -> NoReturn:
    try:
        os.dup2(console, 1)
        os.dup2(console, 2)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.close(orders["owner"])
        linux.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        os.close(alive_end)
        if select.select([alive], [], [], 0)[0]:
            os._exit(1)  # The jailer was killed before that could take effect.
        limits = {
            resource.RLIMIT_CORE: 1,  # One byte, as 0 would still start the host's crash handler.
            resource.RLIMIT_NPROC: _MOST_THREADS,
            resource.RLIMIT_DATA: orders["memory"],
            resource.RLIMIT_FSIZE: orders["disk"],
        }
        for limit, value in limits.items():
            ceiling = resource.getrlimit(limit)[1]
            resource.setrlimit(limit, (value if ceiling < 0 else min(value, ceiling),) * 2)
        # QEMU's own filter is a list of denials. It leaves keyrings, io_uring, bpf and more.
        linux.load_seccomp(seccomp.program("x86_64"))
        os.execve(orders["argv"][0], orders["argv"], {})
    except OSError as error:
        os.write(2, os.fsencode(f"{FAILED}{error}"))
    finally:
        os._exit(1)
