"""Runs on the provider's machine: confines the guest as far as that allows, and says how far.

As root it makes namespaces, which part the code from the provider's own agent and network card.
Without that right there is only the machine's own wall, and our seccomp filter.
"""

from __future__ import annotations

import _socket
import json
import os
import resource
import sys

from ...guest import main as guest
from ...shared import linux
from ..native import confine, folders, kernel
from ..native.kernel import NO_DEVICES, NO_EXEC, NO_SETUID, READ_ONLY

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

_VOLUME = "/var/lib/fumehood"
_INERT = NO_SETUID | NO_DEVICES | NO_EXEC
_NAMESPACES = (
    kernel.NEW_MOUNT | kernel.NEW_NETWORK | kernel.NEW_PID | kernel.NEW_IPC | kernel.NEW_UTS
)
_PR_SET_SECUREBITS, _NO_SETUID_FIXUP = 28, 4


def main(terms: dict[str, Any]) -> NoReturn:
    try:
        setup, facts = _confine(terms)
    except OSError as error:
        sys.exit(f"the guest could not be confined: {error.strerror} ({error.filename})")
    os.write(1, json.dumps(facts).encode() + b"\n")
    if terms["agent"] and not facts["root"]:
        os._exit(0)
    guest.main(setup)


def _confine(terms: dict[str, Any]) -> tuple[dict[str, Any], dict[str, bool]]:
    setup, own_home = terms["guest"], os.environ.pop("OWN_HOME")
    if (seccomp := terms["seccomp"].get(os.uname().machine)) is None:
        sys.exit("there is no seccomp filter for this machine's architecture")
    status = linux.read_file("/proc/self/status")
    is_root = os.geteuid() == 0
    os.umask(0o022)
    if is_root:
        for folder in ("/workspace", setup["home"]):
            os.makedirs(folder, exist_ok=True)
    elif not os.access("/workspace", os.W_OK):
        sys.exit("the machine's user is not root, has no sudo, and cannot write to /workspace")

    has_namespaces = is_root and _enter_namespaces()
    if has_namespaces:
        _lay_out(terms)
    else:
        seccomp = linux.refusing_signals_to(os.getpid()) + seccomp
    if not is_root:
        setup["home"], os.environ["USER"] = own_home, os.path.basename(own_home)
        setup["max_tasks"] += _tasks_of(os.getuid()) - 1  # The kernel counts them against it.
    if terms["stored"] or not has_namespaces:
        setup["stored"] = (terms["disk"], ["/workspace", "/tmp", setup["home"]])
    os.chdir("/workspace")
    os.setsid()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    if is_root:
        _give_up_root(terms)
    linux.load_seccomp(seccomp)
    return setup, {
        "root": is_root,
        "namespaces": has_namespaces,
        "readonly": bool(os.statvfs("/").f_flag & os.ST_RDONLY),
        "unplugged": [name for _, name in _socket.if_nameindex()] == ["lo"],
        "filtered": all(linux.counter_in(status, it) for it in (b"Seccomp:", b"NoNewPrivs:")),
    }


def _enter_namespaces() -> bool:
    """If it can, this returns in their first process."""
    try:
        kernel.unshare(_NAMESPACES)
    except OSError:
        return False
    if child := os.fork():
        status = os.waitpid(child, 0)[1]
        os._exit(os.WEXITSTATUS(status) if os.WIFEXITED(status) else 128 + os.WTERMSIG(status))
    return True


def _lay_out(terms: dict[str, Any]) -> None:
    kernel.set_propagation(kernel.PRIVATE)
    kernel.mount("proc", "/proc", _INERT)
    kernel.raise_loopback()
    linux.write_file("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")
    linux.checked(linux.libc.sethostname(b"sandbox", 7), "naming the host")
    os.makedirs("/run", exist_ok=True)
    kernel.mount("tmpfs", "/run", _INERT, "mode=755,size=4m")  # It hides the daemons' sockets.

    name, uid, home = terms["user"], terms["uid"], terms["guest"]["home"]
    shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
    for table, row in (("passwd", f"{uid}:{uid}::{home}:{shell}"), ("group", f"{uid}:")):
        rows = os.fsdecode(linux.read_file(f"/etc/{table}")).splitlines()
        others = [it for it in rows if not it.startswith(f"{name}:")]
        _cover(table, "\n".join([f"{name}:x:{row}", *others, ""]))
    _cover("hosts", "127.0.0.1 localhost sandbox\n::1 localhost\n")
    _cover("resolv.conf", "nameserver 127.0.0.1\n")

    volume = None
    if terms["stored"]:
        os.makedirs(_VOLUME, 0o700, exist_ok=True)
        folders.remove(f"{_VOLUME}/tmp")
        volume = kernel.copy_tree(_VOLUME)
    kernel.restrict_tree("/", READ_ONLY | NO_SETUID)
    kernel.mount("proc", "/proc", _INERT)  # The guest writes to its children's files there.
    kernel.bind("/proc/sys", "/proc/sys")
    kernel.restrict_tree("/proc/sys", READ_ONLY)
    kernel.mount("devpts", "/dev/pts", NO_SETUID | NO_EXEC, "newinstance,ptmxmode=666,max=64")
    request = {"executable": terms["executable"], "scratch_bytes": terms["tmpfs"], "stored": volume}
    confine.mount_scratch(request, {"scratch": confine.scratch_folders(home), "covered": ()})
    os.chmod("/dev/shm", 0o1777)


def _cover(name: str, text: str) -> None:
    """Show other text in a file of /etc, in our namespace only."""
    target = os.path.realpath(f"/etc/{name}")
    if not os.path.exists(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.close(os.open(target, os.O_CREAT, 0o644))
    with open(f"/run/.{name}", "wb") as file:
        file.write(os.fsencode(text))
    kernel.bind(f"/run/.{name}", target)


def _give_up_root(terms: dict[str, Any]) -> None:
    uid = terms["uid"]
    for folder in ("/workspace", terms["guest"]["home"]):
        os.chown(folder, uid, uid, follow_symlinks=False)
    if terms["agent"]:
        kernel.drop_capabilities(kernel.CAP_KILL | kernel.CAP_SETGID | kernel.CAP_SETUID)
        return
    os.setgroups([])
    os.setresgid(uid, uid, uid)
    # The capabilities must outlast the change of uid, as one is needed to drop them for good.
    linux.prctl(_PR_SET_SECUREBITS, _NO_SETUID_FIXUP)
    os.setresuid(uid, uid, uid)
    linux.prctl(_PR_SET_SECUREBITS, 0)
    kernel.drop_capabilities()


def _tasks_of(uid: int) -> int:
    pids = filter(str.isdigit, os.listdir("/proc"))
    tables = (linux.read_file(f"/proc/{pid}/status") for pid in pids)
    own = (it for it in tables if it and linux.counter_in(it, b"Uid:") == uid)
    return sum(linux.counter_in(it, b"Threads:") for it in own)
