"""On the gvisor back end, what the guest does first: it lays out its folders, and gives up root.

The host confines gVisor as a whole. This is what must hold between the code and its own kernel.
`fumehood.backends.gvisor.plan` makes the terms.
"""

from __future__ import annotations

import ctypes
import os
import sys

from ..shared import linux

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_VOLUME = "/dev/shm"
_READ_ONLY, _NO_SETUID, _NO_DEVICES, _NO_EXEC = 1, 2, 4, 8
_REMOUNT, _BIND, _RECURSIVE, _DETACH = 32, 4096, 16384, 2
_SETPCAP = 1 << 8
_NEW_USER = 0x10000000
_NOBODY, _MOST_IDS = 65534, 65536


def enter(terms: dict[str, Any], setup: dict[str, Any]) -> None:
    setup["news"] = os.dup(2)
    setup["join"] = [_count_tasks(setup["max_tasks"])]
    _lay_out(terms)
    os.chdir("/workspace")
    vars(sys).update(terms.get("sys", ()))
    uid, gid, groups = terms["user"]
    if not terms["has_range"]:
        _own_the_hosts_files(uid, gid, terms["has_users"])
    if terms["has_users"]:
        is_root_first = "sudo" in setup or "agent" in setup
        linux.switch_user(*((0, 0, []) if is_root_first else (uid, gid, groups)))
        linux.set_capabilities(terms["capabilities"] | _SETPCAP)
    linux.bound_capabilities(terms["capabilities"])
    linux.set_capabilities(terms["capabilities"], ambient=bool(os.getuid()))
    linux.load_seccomp(terms["seccomp"])


def _count_tasks(most: int) -> int:
    """A cgroup of gVisor's own, since RLIMIT_NPROC counts each user apart. Returns its door."""
    _mount("cgroup", "/sys/fs/cgroup", "cgroup", 0, "pids")
    os.mkdir("/sys/fs/cgroup/code")
    linux.write_file("/sys/fs/cgroup/code/pids.max", str(most))
    door = os.open("/sys/fs/cgroup/code/cgroup.procs", os.O_WRONLY)
    linux.checked(linux.libc.umount2(b"/sys/fs/cgroup", _DETACH), "detaching the cgroup")
    return door


def _lay_out(terms: dict[str, Any]) -> None:
    """Put each of `folders` on the one volume, and take along the mounts that lie in it."""
    flags = _NO_SETUID | _NO_DEVICES | (0 if terms["executable"] else _NO_EXEC)
    owner = terms["user"][:2] if terms["has_range"] else (0, 0)
    mounted = [place for place, _ in terms["mounts"]]
    folders = {os.path.realpath(place): mode for place, mode in terms["folders"]}
    # The innermost first, but the volume's own place last.
    for number, place in enumerate(sorted(folders, key=lambda it: (it == _VOLUME, -len(it)))):
        os.mkdir(own := f"{_VOLUME}/{number}")
        os.chown(own, *owner)
        os.chmod(own, folders[place])
        if place in terms["seeded"] and os.listdir(place):
            os.mkdir(work := f"{own}-work")
            os.mkdir(merged := f"{own}-merged")
            layers = f"lowerdir={place},upperdir={own},workdir={work}"
            _mount("overlay", merged, "overlay", 0, layers)
            own = merged
        inside = [it for it in mounted if it.startswith(f"{place}/")]
        for inner in inside:
            if not any(inner.startswith(f"{it}/") for it in inside):
                _make_like(inner, own + inner[len(place) :], owner)
                _mount(inner, own + inner[len(place) :], None, _BIND | _RECURSIVE)
        _mount(own, place, None, _BIND | _RECURSIVE)
        _mount(None, place, None, _REMOUNT | _BIND | flags)
        mounted.append(place)
    if terms["shm_bytes"]:
        _mount("tmpfs", _VOLUME, "tmpfs", flags, f"size={terms['shm_bytes']}")
    for place in ("/dev", "/dev/net"):  # Were it read-only, gVisor would not open /dev/null.
        os.chown(place, _NOBODY, _NOBODY)
    for place in ("/sys",) if terms["writable_root"] else ("/sys", "/"):
        _mount(None, place, None, _REMOUNT | _BIND | _READ_ONLY)


def _make_like(original: str, path: str, owner: tuple[int, int]) -> None:
    if not os.path.exists(path):
        _make_like(os.path.dirname(original), os.path.dirname(path), owner)
        (os.mkdir if os.path.isdir(original) else os.mknod)(path)
        os.chown(path, *owner)


def _own_the_hosts_files(uid: int, gid: int, has_users: bool) -> None:
    """The host has one id for us, which gVisor takes for root's. Give it the code's number."""

    def table(own: int) -> str:
        rows = [(own, 0, 1)]
        if has_users:  # Root gets the id that this leaves free.
            rows += [
                (0, own, min(own, 1)),
                (1, 1, own - 1),
                (own + 1, own + 1, _MOST_IDS - own - 1),
            ]
        return "".join(f"{inner} {outer} {count}\n" for inner, outer, count in rows if count > 0)

    def write(pid: int) -> None:
        linux.write_file(f"/proc/{pid}/uid_map", table(uid))
        linux.write_file(f"/proc/{pid}/gid_map", table(gid))

    if not has_users:
        linux.checked(linux.libc.unshare(_NEW_USER), "making a user namespace")
        write(os.getpid())
        return
    # Only a process left outside may write a table of several ids.
    entered, tell = os.pipe()
    if (helper := os.fork()) == 0:
        try:
            os.read(entered, 1)
            write(os.getppid())
        finally:
            os._exit(0)
    linux.checked(linux.libc.unshare(_NEW_USER), "making a user namespace")
    os.write(tell, b"+")
    os.waitpid(helper, 0)
    os.close(entered)
    os.close(tell)


def _mount(source: str | None, target: str, kind: str | None, flags: int, data: str = "") -> None:
    names = (it and os.fsencode(it) for it in (source, target, kind))
    result = linux.libc.mount(*names, ctypes.c_ulong(flags), os.fsencode(data))
    linux.checked(result, f"mounting {target}")
