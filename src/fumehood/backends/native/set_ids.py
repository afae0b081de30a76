"""With a writable mount and root, has `chmod` succeed but leave out setuid and setgid bits.

dpkg and rpm stop if that call fails, and the bits have no force inside. A filter cannot change a
call, so the one in `backends/binds.py` holds it, and a process of ours makes it again without them.

That process could let a held call through, so it stays in the zygote's user namespace, where no one
in the sandbox can trace it or take its descriptors. It has the code's uid, mounts and filters, and
no capability. If it is killed, such calls fail. It must import nothing: the code writes the root.
"""

from __future__ import annotations

import errno
import fcntl
import os
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_CALL = struct.Struct("=QI4xi12x6Q")  # Its id, the caller, its number and its arguments.
_AT_CWD, _AT_NO_FOLLOW, _AT_EMPTY_PATH = -100, 0x100, 0x1000
_PATH_MAX = 4096


def serve(names: dict[int, str]) -> NoReturn:
    """Answer the listener on descriptor 0. `names` has the calls that the filter holds."""
    while True:
        try:
            key, pid, number, *arguments = _CALL.unpack(fcntl.ioctl(0, _RECEIVE, bytes(_CALL.size)))
            try:
                failure = _change_mode(b"/proc/%d" % pid, names[number], arguments)
            except OSError as error:
                failure = error.errno or errno.EPERM
            fcntl.ioctl(0, _SEND, struct.pack("=QqiI", key, 0, -failure, 0))
        except (FileNotFoundError, InterruptedError):
            pass  # The caller has been killed, or has taken a signal.


def _change_mode(caller: bytes, name: str, arguments: list[int]) -> int:
    """Returns the call's errno."""
    flags = 0
    if name == "fchmod":
        path, mode = _descriptor(caller, arguments[0]), arguments[1]
    else:
        folder, address, mode, flags = (
            (_AT_CWD, *arguments[:3]) if name == "chmod" else arguments[:4]
        )
        path = _path(caller, folder, address, name == "fchmodat2" and bool(flags & _AT_EMPTY_PATH))
    if name == "fchmodat2" and flags & _AT_NO_FOLLOW and os.path.islink(path):
        return errno.EOPNOTSUPP
    os.chmod(path, mode & 0o1777)
    return 0


def _descriptor(caller: bytes, number: int) -> bytes:
    is_cwd = number & 0xFFFFFFFF == _AT_CWD & 0xFFFFFFFF
    return caller + (b"/cwd" if is_cwd else b"/fd/%d" % (number & 0xFFFFFFFF))


def _path(caller: bytes, folder: int, address: int, may_be_empty: bool) -> bytes:
    """The caller's path, in a form that leads to the same file from here."""
    memory = os.open(caller + b"/mem", os.O_RDONLY)
    try:
        path = os.pread(memory, _PATH_MAX, address & (1 << 62) - 1).partition(b"\0")[0]
    finally:
        os.close(memory)
    if not (path or may_be_empty):
        raise OSError(errno.ENOENT, "")
    if path.startswith(b"/proc/self/"):  # libc's way of following no link.
        return caller + path[len(b"/proc/self") :]
    if path.startswith(b"/"):
        return caller + b"/root" + path
    return _descriptor(caller, folder) + (path and b"/" + path)
