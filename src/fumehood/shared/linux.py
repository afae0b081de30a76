"""The few calls of Linux that the standard library lacks."""

from __future__ import annotations

import ctypes
import os
import resource
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal as signal
else:
    import _signal as signal  # The enums of `signal` cost every fork its time.

libc = ctypes.CDLL(None, use_errno=True)
libc.prctl.argtypes = (ctypes.c_int, *[ctypes.c_ulong] * 4)
flush_c_streams = libc.fflush
_syscall, _clone, _pause = libc["syscall"], libc["clone"], libc["pause"]
_SLEEPERS_STACK = ctypes.create_string_buffer(16 << 10)

PR_SET_DUMPABLE = 4
PR_SET_KEEPCAPS = 8
PR_SET_SECCOMP = 22
PR_CAPBSET_DROP = 24
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38
_PR_CAP_AMBIENT, _AMBIENT_RAISE = 47, 2
_CAPSET, _CAPABILITY_VERSION = {"x86_64": 126, "aarch64": 91}, 0x20080522
_SECCOMP_MODE_FILTER = 2
_PIDFD_SEND_SIGNAL = 424
_CLOSE_RANGE = 436
# kill, tkill, tgkill, rt_sigqueueinfo and rt_tgsigqueueinfo; then fcntl.
_SIGNAL_CALLS = {"x86_64": (62, 200, 234, 129, 297, 72), "aarch64": (129, 130, 131, 138, 240, 25)}
# ext4, XFS, Btrfs, ZFS and F2FS. Elsewhere, as on tmpfs, a write through mmap may change no time.
_TIMES_EVERY_WRITE = {0xEF53, 0x58465342, 0x9123683E, 0x2FC12FC1, 0xF2F52010}


def checked(result: int, what: str) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), what)
    return result


def address_of(data: bytes) -> int:
    """Where the bytes are. The caller keeps `data` alive for as long as the address is used."""
    return ctypes.c_void_p.from_buffer(ctypes.c_char_p(data)).value or 0


def times_every_write(path: bytes) -> bool:
    answer = (ctypes.c_uint * 64)()
    return not libc.statfs(path, answer) and answer[0] in _TIMES_EVERY_WRITE


def prctl(option: int, value: int, extra: int = 0) -> None:
    checked(libc.prctl(option, value, extra, 0, 0), f"prctl {option}")


def set_capabilities(mask: int, *, effective: int | None = None, ambient: bool = False) -> None:
    """Hold only these. The `ambient` ones outlast an exec, which otherwise only root's do."""
    sets = (mask if effective is None else effective, mask, mask if ambient else 0)
    words = struct.pack("6I", *(it & 0xFFFFFFFF for it in sets), *(it >> 32 for it in sets))
    header = struct.pack("Ii", _CAPABILITY_VERSION, 0)
    checked(_syscall(_CAPSET[os.uname().machine], header, words), "setting capabilities")
    for capability in range(mask.bit_length() if ambient else 0):
        if mask >> capability & 1:
            prctl(_PR_CAP_AMBIENT, _AMBIENT_RAISE, capability)


def bound_capabilities(mask: int) -> None:
    """No exec can bring back any but these."""
    capability = 0
    while mask >> capability & 1 or libc.prctl(PR_CAPBSET_DROP, capability, 0, 0, 0) == 0:
        capability += 1
    if capability < 38:  # Every kernel that we run on has at least these.
        checked(-1, "emptying the capability bounding set")


def switch_user(uid: int, gid: int, groups: list[int]) -> None:
    """The capabilities stay permitted. Follow this with `set_capabilities`."""
    prctl(PR_SET_KEEPCAPS, 1)
    os.setgroups(groups)
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)
    prctl(PR_SET_KEEPCAPS, 0)


def load_seccomp(program: bytes) -> None:
    """Put this process, and all that it starts, under a BPF program for good."""
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    description = struct.pack("HP", len(program) // 8, address_of(program))
    prctl(PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, address_of(description))


def refusing_signals_to(pid: int) -> bytes:
    """BPF to put in front of a seccomp program.

    It refuses F_SETSIG and pidfd_send_signal outright, since it cannot see whom they would reach.
    """
    *senders, fcntl = _SIGNAL_CALLS[os.uname().machine]
    load, if_equal, answer, eperm, set_signal = 0x20, 0x15, 0x06, 0x50001, 10
    # Each row: operation, rows to skip if so, rows to skip if not, operand.
    rows = [(load, 0, 0, 0), (if_equal, len(senders) + 5, 0, _PIDFD_SEND_SIGNAL)]
    rows += [(if_equal, len(senders) - place + 2, 0, call) for place, call in enumerate(senders)]
    rows += [(if_equal, 0, 5, fcntl), (load, 0, 0, 24), (if_equal, 2, 3, set_signal)]
    rows += [(load, 0, 0, 16), (if_equal, 0, 1, pid), (answer, 0, 0, eperm)]
    return b"".join(struct.pack("HBBI", *row) for row in rows)


def lower_limit(limit: int, value: int) -> None:
    """For good, and never upward."""
    ceiling = resource.getrlimit(limit)[1]
    value = value if ceiling == resource.RLIM_INFINITY else min(value, ceiling)
    resource.setrlimit(limit, (value, value))


def close_above(last: int) -> None:
    """Close every descriptor after `last`."""
    if _syscall(_CLOSE_RANGE, last + 1, 0x7FFFFFFF, 0) < 0:
        # Before Linux 5.9, and under gVisor. Trying every possible number would take too long.
        for name in os.listdir("/proc/self/fd"):
            if int(name) > last:
                os.closerange(int(name), int(name) + 1)


def leave_memory_behind() -> None:
    """Start a sleeper that shares our memory, so that our exit need not wait for its unmapping."""
    # That ends with the newest pid. With other tasks, the sleeper might be one more than `pids`.
    if not read_file("/proc/loadavg").endswith(b" %d\n" % os.getpid()):
        return
    shared_memory = 0x100
    top = (ctypes.addressof(_SLEEPERS_STACK) + len(_SLEEPERS_STACK)) & ~15
    _clone(_pause, ctypes.c_void_p(top), shared_memory | signal.SIGCHLD, None)


def may(path: str | bytes, mode: int, dir_fd: int | None = None) -> bool:
    """`os.access`, for the code's user: under the keeper, the guest's real uid is not that."""
    return os.access(path, mode, dir_fd=dir_fd, effective_ids=os.getuid() != os.geteuid())


def write_file(path: str, text: str) -> None:
    """Set a file of the kernel's in one write."""
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, text.encode())
    except OSError as error:
        error.filename = path
        raise
    finally:
        os.close(fd)


def read_file(path: str) -> bytes:
    """A small file of the kernel's, or b"" if it has gone."""
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            return os.read(fd, 65536)
        finally:
            os.close(fd)
    except OSError:
        return b""


def read_counter(path: str, key: bytes) -> int:
    return counter_in(read_file(path), key)


def counter_in(table: bytes, key: bytes) -> int:
    """The number after `key` in one of the kernel's tables, or 0."""
    words = table.split()
    return int(words[words.index(key) + 1]) if key in words else 0
