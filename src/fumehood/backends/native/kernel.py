"""The raw system calls of the native back end. `confine` decides their order."""

from __future__ import annotations

import _socket
import ctypes
import fcntl
import os
import struct

from ...shared.linux import (
    address_of,
    bound_capabilities,
    checked,
    libc,
    set_capabilities,
    write_file,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

NEW_MOUNT = 0x00020000
NEW_CGROUP = 0x02000000
NEW_UTS = 0x04000000
NEW_IPC = 0x08000000
NEW_USER = 0x10000000
NEW_PID = 0x20000000
NEW_NETWORK = 0x40000000

# These four have the same values as flags of mount(2) and as attributes of mount_setattr(2).
READ_ONLY = 1
NO_SETUID = 2
NO_DEVICES = 4
NO_EXEC = 8
PRIVATE = 1 << 18
FOLLOWER = 1 << 19  # Sees the host's later mounts, and shows it none of ours.

CAP_KILL, CAP_SETGID, CAP_SETUID = 1 << 5, 1 << 6, 1 << 7

_BIND, _RECURSIVE, _STRICT_ATIME, _DETACH = 4096, 16384, 1 << 24, 2
_AT_CWD, _AT_NO_FOLLOW, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x100, 0x1000, 0x8000
_CLONE_TREE, _FROM_EMPTY_PATH, _TO_EMPTY_PATH, _ID_MAPPED = 1, 4, 0x40, 0x100000
# Calls from 424 on have one number on every architecture. Older libc has no wrappers for them.
_PIDFD_SEND_SIGNAL, _OPEN_TREE, _MOVE_MOUNT, _PIDFD_OPEN, _MOUNT_SETATTR = 424, 428, 429, 434, 442
_LANDLOCK_CREATE, _LANDLOCK_ADD, _LANDLOCK_RESTRICT = 444, 445, 446
_PIVOT_ROOT = {"x86_64": 155, "aarch64": 41}
_SECCOMP = {"x86_64": 317, "aarch64": 277}
_MEMFD_CREATE, _MEMFD_CLOSE_ON_EXEC = {"x86_64": 319, "aarch64": 279}, 1

_mount, _unshare, _setns = libc.mount, libc.unshare, libc.setns
_mount.argtypes = (*[ctypes.c_char_p] * 3, ctypes.c_ulong, ctypes.c_char_p)
_raw_syscall = libc["syscall"]  # Our own, since the guest calls it with other types.
_raw_syscall.argtypes = [ctypes.c_long] * 6
_id_maps: dict[tuple[int, int, int], int] = {}


def _syscall(what: str, number: int, *arguments: int | bytes) -> int:
    words = [address_of(item) if isinstance(item, bytes) else item for item in arguments]
    return checked(_raw_syscall(number, *words, *[0] * (5 - len(words))), what)


def memory_file(name: bytes) -> int:
    """A Python built for an old libc, as conda's are, has no `os.memfd_create`."""
    number = _MEMFD_CREATE[os.uname().machine]
    return _syscall("making a file in memory", number, name, _MEMFD_CLOSE_ON_EXEC)


def unshare(namespaces: int) -> None:
    checked(_unshare(namespaces), "making namespaces")


def enter_namespace(fd: int) -> None:
    checked(_setns(fd, 0), "entering a namespace")


def enter_new_user_namespace(uid: int, gid: int, also: int = 0) -> None:
    """Become `uid` and `gid` there. No other id of the host exists there."""
    outer_uid, outer_gid = os.geteuid(), os.getegid()
    checked(_unshare(NEW_USER | also), "making a user namespace")
    write_file("/proc/self/setgroups", "deny")
    write_file("/proc/self/uid_map", f"{uid} {outer_uid} 1")
    write_file("/proc/self/gid_map", f"{gid} {outer_gid} 1")


def prepare_user_namespace(uids: str, gids: str, programs: str = "") -> Callable[[int], None]:
    """For tables of several ids, which only a process left outside may write.

    That process has the rights that we have now, or runs newuidmap from the folder `programs`.
    What is returned enters the namespace, and the others that it is given.
    """
    myself = os.readlink("/proc/self")
    entered, tell = os.pipe()
    if (helper := os.fork()) == 0:
        try:
            os.close(tell)
            for kind, table in (("uid", uids), ("gid", gids)) if os.read(entered, 1) else ():
                argv = [f"{programs}/new{kind}map", myself, *table.split()]
                if not programs:
                    write_file(f"/proc/{myself}/{kind}_map", table)
                elif os.spawnv(os.P_WAIT, argv[0], argv):
                    os._exit(1)
            os._exit(0)
        finally:
            os._exit(1)
    os.close(entered)

    def enter(also: int) -> None:
        checked(_unshare(NEW_USER | also), "making a user namespace")
        os.write(tell, b"+")
        os.close(tell)
        if os.waitpid(helper, 0)[1]:
            raise PermissionError(1, "Operation not permitted", "mapping more than one id")

    return enter


def id_map(uid: int, gid: int, host_id: int) -> int:
    """A user namespace that makes a mount show one owner's files as another's. Needs root."""
    key = (uid, gid, host_id)
    if key not in _id_maps:
        made, tell = os.pipe()
        hold, let_go = os.pipe()
        pid = os.fork()
        if pid == 0:
            try:
                os.close(let_go)
                unshare(NEW_USER)
                os.close(tell)
                os.read(hold, 1)
            finally:
                os._exit(0)
        os.close(tell)
        try:
            os.read(made, 1)
            write_file(f"/proc/{pid}/uid_map", f"{uid} {host_id} 1")
            write_file(f"/proc/{pid}/gid_map", f"{gid} {host_id} 1")
            _id_maps[key] = os.open(f"/proc/{pid}/ns/user", os.O_RDONLY)
        finally:
            for fd in (made, hold, let_go):
                os.close(fd)
            os.waitpid(pid, 0)
    return _id_maps[key]


def mount(kind: str, target: str, flags: int, options: str = "") -> None:
    name = kind.encode()
    checked(_mount(name, os.fsencode(target), name, flags, options.encode()), f"mounting {target}")


def mount_proc(target: str) -> None:
    """In a user namespace, it must keep access times in the way that the host's does."""
    found = os.statvfs("/proc").f_flag
    times = found & (os.ST_NOATIME | os.ST_NODIRATIME)  # mount(2) has the same values.
    times |= 0 if found & (os.ST_NOATIME | os.ST_RELATIME) else _STRICT_ATIME
    mount("proc", target, NO_SETUID | NO_DEVICES | NO_EXEC | times)


def bind(source: str, target: str) -> None:
    result = _mount(os.fsencode(source), os.fsencode(target), None, _BIND | _RECURSIVE, None)
    checked(result, f"binding {target}")


def set_propagation(kind: int) -> None:
    checked(_mount(None, b"/", None, kind | _RECURSIVE, None), "parting from the host's mounts")


def copy_tree(path: str, folder: int = _AT_CWD, *, follow: bool = True) -> int:
    """A descriptor for a detached copy of the mounts at and under `path`."""
    flags = _CLONE_TREE | _AT_RECURSIVE | os.O_CLOEXEC | (0 if follow else _AT_NO_FOLLOW)
    return _syscall(f"opening {path}", _OPEN_TREE, folder, os.fsencode(path), flags)


def attach_tree(tree: int, target: int | str) -> None:
    """Mount what `copy_tree` returned, and close the descriptor."""
    fd, path = _named(target)
    flags = _FROM_EMPTY_PATH | (0 if path else _TO_EMPTY_PATH)
    _syscall(f"binding {target}", _MOVE_MOUNT, tree, b"", fd, path, flags)
    os.close(tree)


def restrict_tree(tree: int | str, flags: int, id_map: int | None = None) -> None:
    """Add flags to every mount of a tree, and make it private. `id_map` is a user namespace."""
    flags |= 0 if id_map is None else _ID_MAPPED
    _restrict(tree, _AT_RECURSIVE, struct.pack("4Q", flags, 0, PRIVATE, id_map or 0))


def make_read_only(path: str) -> None:
    """Only the mount at `path`, and none under it."""
    _restrict(path, 0, struct.pack("4Q", READ_ONLY, 0, 0, 0))


def _restrict(mount: int | str, where: int, attributes: bytes) -> None:
    arguments = (*_named(mount), where | _AT_EMPTY_PATH, attributes, len(attributes))
    _syscall("restricting a mount", _MOUNT_SETATTR, *arguments)


def _named(place: int | str) -> tuple[int, bytes]:
    return (place, b"") if isinstance(place, int) else (_AT_CWD, os.fsencode(place))


def pivot_root(root: str) -> None:
    """Make `root` the root, and let go of every mount outside it."""
    os.chdir(root)
    _syscall("pivot_root", _PIVOT_ROOT[os.uname().machine], b".", b".")
    detach(".")
    os.chdir("/")


def detach(path: str) -> None:
    checked(libc.umount2(os.fsencode(path), _DETACH), f"detaching {path}")


def raise_loopback() -> None:
    set_flags, up = 0x8914, 1
    probe = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)
    try:
        fcntl.ioctl(probe, set_flags, struct.pack("16sH22x", b"lo", up))
    finally:
        probe.close()


def drop_capabilities(kept: int = 0) -> None:
    """Leave only the mask `kept` in every set, the bounding set too."""
    bound_capabilities(kept)
    set_capabilities(kept, ambient=bool(kept and os.getuid()))


def load_seccomp_with_listener(program: bytes) -> int:
    """The descriptor through which the calls that `program` holds are answered."""
    set_filter, new_listener = 1, 8
    description = struct.pack("HP", len(program) // 8, address_of(program))
    number = _SECCOMP[os.uname().machine]
    return _syscall("loading a filter", number, set_filter, new_listener, description)


def open_process(pid: int) -> int:
    """A pidfd: readable once the process has ended, and never naming another."""
    return _syscall("pidfd_open", _PIDFD_OPEN, pid)


def kill_process(pidfd: int) -> None:
    try:
        _syscall("killing a sandbox", _PIDFD_SEND_SIGNAL, pidfd, 9)
    except ProcessLookupError:
        pass


def landlock_version() -> int:
    """0 where Landlock is absent, or too old to allow moving a file between folders."""
    try:
        version = _syscall("Landlock", _LANDLOCK_CREATE, 0, 0, 1)
    except OSError:
        return 0
    return version if version >= 2 else 0


def landlock(version: int, folders: list[str], files_under: list[str]) -> None:
    """Allow changes only in `folders`, and writes to existing files also under `files_under`."""
    write = 0x2 | (0x4000 if version >= 3 else 0)  # WRITE_FILE, TRUNCATE
    change = write | 0x3FF0  # REMOVE_*, MAKE_*, REFER
    scopes = 0x3 if version >= 6 else 0  # Abstract sockets and signals stay inside.
    attributes = struct.pack("3Q", change, 0, scopes)
    rules = _syscall("Landlock", _LANDLOCK_CREATE, attributes, len(attributes))
    for paths, rights in ((folders, change), (files_under, write)):
        for path in paths:
            fd = os.open(path, os.O_PATH)
            _syscall(f"Landlock on {path}", _LANDLOCK_ADD, rules, 1, struct.pack("=Qi", rights, fd))
            os.close(fd)
    _syscall("Landlock", _LANDLOCK_RESTRICT, rules)
    os.close(rules)
