"""The guest's half of `sudo`. Under no-new-privileges, root can come only from who has it already.

The guest starts as root, and takes the code's uid but keeps root's capabilities. Each job gives
those up. For a call of `drivers/sudo.py`, it forks a waiter, which starts the command with the
caller's streams, passes signals on, and reports the end. No limit rests on any of this.

`setup["sudo"]` is from `fumehood.backends.root`. Where the host has only one id to give, all users
are that id: `namespace` is then where it does not look like root, and `filter` closes the way back.
"""

from __future__ import annotations

import _socket
import fcntl
import marshal
import os
import select
import struct
import sys
import termios

from ..shared import linux
from ..shared.linux import signal
from . import job, loop, state, trees

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

_ADDRESS = "\0fumehood-sudo"
_PROGRAM, _USUAL_PLACE = "/usr/local/bin/sudo", "/usr/bin/sudo"
_FROM_A_TERMINAL = (signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP, signal.SIGCONT, signal.SIGWINCH)


def begin() -> None:
    """Call before the guest touches any file."""
    terms = state.setup["sudo"]
    if "namespace" in terms:
        os.set_inheritable(terms["namespace"], False)
    try:
        _install(os.fsencode(f"#!{sys.executable} -IS\n{terms['program']}"))
    except OSError:
        pass  # The disk is full, and the sandbox must start for anyone to make room.
    linux.switch_user(*terms["user"])
    linux.set_capabilities(terms["roots"])


def become(uid: int, gid: int, groups: list[int]) -> None:
    """In a fork of the guest, for good."""
    terms = state.setup["sudo"]
    own = terms["own"] if uid == terms["user"][0] else 0
    if "namespace" in terms and uid:
        linux.checked(linux.libc.setns(terms["namespace"], 0), "leaving root")
        linux.bound_capabilities(own)
    if "filter" in terms:
        linux.load_seccomp(terms["filter"])
    linux.switch_user(uid, gid, groups)
    linux.set_capabilities(own if uid else terms["roots"], ambient=bool(uid))


async def serve() -> NoReturn:
    listener = _socket.socket(_socket.AF_UNIX)
    listener.bind(_ADDRESS)
    listener.listen(128)
    listener.setblocking(False)
    while True:
        await loop.readable(listener.fileno())
        while loop.standstill:
            await loop.standstill.wait()
        try:
            fd, _ = listener._accept()  # type: ignore[attr-defined]
            caller = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, fd)
            try:
                if os.fork() == 0:
                    _wait_on(caller)
            finally:
                caller.close()
        except OSError:
            await loop.sleep(0.01)  # Out of processes, most likely. The caller says so.


def _install(program: bytes) -> None:
    os.makedirs(os.path.dirname(_PROGRAM), exist_ok=True)
    draft = f"{_PROGRAM}.{os.urandom(6).hex()}"
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o755), "wb") as file:
        file.write(program)
    os.rename(draft, _PROGRAM)
    # The real one cannot work, and comes first on PATH where the Python is the system's.
    if os.path.realpath(_USUAL_PLACE) != os.path.realpath(_PROGRAM):
        os.symlink(_PROGRAM, draft := f"{_USUAL_PLACE}.{os.urandom(6).hex()}")
        os.rename(draft, _USUAL_PLACE)


def _wait_on(caller: _socket.socket) -> NoReturn:
    try:
        caller.setblocking(True)
        head, ancillary, _, _ = caller.recvmsg(12, _socket.CMSG_SPACE(16))
        *streams, folder = struct.unpack("4i", ancillary[0][2])
        tag, size = struct.unpack("=QI", head)
        request = marshal.loads(caller.recv(size, _socket.MSG_WAITALL))
        peer = caller.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
        if struct.unpack("3I", peer)[1] not in (0, os.getuid()):
            os.write(streams[2], b"sudo: this user may not run sudo\n")
            caller.send(struct.pack("i", 1 << 8))
            os._exit(1)
        os.fchdir(folder)
        # With the caller's tag, all of this is killed with the caller's job.
        stdin, stdout, stderr = streams
        job.leave_guest((stdin, stdout, stderr, caller.detach()), tag, request["user"])
        _run(request)
    finally:
        os._exit(1)


def _run(request: dict[str, Any]) -> None:
    if request["terminal"]:
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    if (command := os.fork()) == 0:
        os.close(job.CONTROL_FD)
        os.setpgid(0, 0)
        if request["terminal"]:
            os.tcsetpgrp(0, os.getpid())
        signal.signal(signal.SIGTTOU, signal.SIG_DFL)
        for number in request["ignored"]:
            signal.signal(number, signal.SIG_IGN)
        os.umask(request["umask"])
        os.environb.clear()
        os.environb.update(request["env"])
        try:
            os.chdir(request["folder"] or ".")
        except OSError as error:
            if request["needs_folder"]:  # A login goes on without its home, as under sudo.
                os.write(2, os.fsencode(f"sudo: cannot enter {error.filename}: {error.strerror}\n"))
                os._exit(1)
        job.execute([os.fsdecode(word) for word in request["argv"]], "sudo")
    os.closerange(0, 3)  # Or a reader of the command's output would wait for us.

    watched = [woken, job.CONTROL_FD]
    while True:
        ended, status = os.waitpid(command, os.WNOHANG | os.WUNTRACED)
        if ended:
            os.write(job.CONTROL_FD, struct.pack("i", status))
            if not os.WIFSTOPPED(status):
                return
        ready = select.select(watched, [], [])[0]
        if woken in ready:
            os.read(woken, 4096)
        if job.CONTROL_FD in ready:
            if not (numbers := os.read(job.CONTROL_FD, 64)):
                return
            for number in numbers:
                trees.send_signal({-command if number in _FROM_A_TERMINAL else command}, number)
