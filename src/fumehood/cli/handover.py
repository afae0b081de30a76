"""Hands a command to the daemon's command server, which has loaded all that it needs.

Imports are most of a short command's time, so this module has only built-in ones.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import marshal
import os
import sys

from fumehood.cli.contents import SECTIONS
from fumehood.daemon import peers

_GREETING_SECONDS = 5.0
_FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGTSTP")
# What only this process can open.
_OWN = ("/fd/", "/dev/tty", "--ask")
_RIGHTS = (b"Umask", b"Uid", b"Gid", b"Groups", b"Cap", b"NoNewPrivs", b"Seccomp")


def circumstances() -> bytes:
    """What a command and the fork that stands in for it must have in common."""
    package = os.path.dirname(os.path.dirname(__file__))
    facts = (
        (sys.prefix, sys.version, package, os.stat(package).st_mtime_ns),
        (sys.getfilesystemencoding(), sys.stdout.encoding),
        [it for it in _lines("status") if it.startswith(_RIGHTS)],
        [it for it in _lines("limits") if b"open files" not in it],  # The daemon raises that.
        _lines("attr/current"),
        [os.readlink(f"/proc/self/ns/{it}") for it in ("mnt", "net", "pid", "user")],
        os.stat("/")[1:3],
    )
    return ascii(facts).encode()


def is_named() -> bool:
    return any(word.partition("=")[0] == "--name" for word in sys.argv[2:])


def hand_over() -> None:
    """Exit as the command does. Return, with nothing done, if this process must run it."""
    if not _is_suitable():
        return None
    server = _socket.socket(_socket.AF_UNIX)
    try:
        folder = os.open(".", os.O_PATH)
        fork = _meet(server)
    except (OSError, AttributeError, ValueError):
        fork = None
    if not fork:
        return server.close()
    _forward_signals(fork)
    lifeline, _ = os.pipe()  # The kernel kills the fork when our end closes, however we die.
    try:
        _send_request(server, [0, 1, 2, folder, lifeline])
        exit_code = server.recv(1)
    except OSError:
        exit_code = b""
    if not exit_code:
        os.write(2, b"fumehood: the daemon's process for this command was killed\n")
    os._exit(exit_code[0] if exit_code else 125)


def _is_suitable() -> bool:
    if "" in os.environ:  # The fork could not set it.
        return False
    command = "".join(sys.argv[1:2])
    settings = [value for name, value in os.environ.items() if name.startswith("FUMEHOOD_")]
    return (
        "_FUMEHOOD_COMPLETE" in os.environ
        or command in SECTIONS["Named sandboxes"]
        or (command in ("run", "exec") and is_named())
    ) and not any(it in word for word in (*sys.argv[1:], *settings) for it in _OWN)


def _meet(server: _socket.socket) -> int | None:
    """The process id of a fork that can stand in for us."""
    if os.isatty(0) and os.tcgetpgrp(0) != os.getpgrp():
        return None
    # A guess is enough, since the fork finds the state folder and its daemon as we would.
    usual = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    home = os.environ.get("FUMEHOOD_HOME")
    state = os.path.expanduser(f"{home}/state" if home else f"{usual}/fumehood")
    folder = os.open(f"{state}/holder", os.O_PATH)
    server.settimeout(_GREETING_SECONDS)
    try:
        server.connect(f"/proc/self/fd/{folder}/commands")  # A socket's path has little room.
    finally:
        os.close(folder)
    if not peers.is_ours(server):
        return None
    ours = circumstances()
    pid, _, theirs = server.recv(1 << 16).partition(b" ")
    server.settimeout(None)
    return int(pid) if theirs == ours else None


def _send_request(server: _socket.socket, descriptors: list[int]) -> None:
    user_site = getattr(sys.modules.get("site"), "USER_SITE", None)
    python = (sys.executable, sys.path, user_site, sys.warnoptions)
    rights = b"".join(it.to_bytes(4, sys.byteorder) for it in descriptors)
    server.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)])
    server.sendall(marshal.dumps((os.getpid(), sys.argv, dict(os.environ), python)))


def _forward_signals(fork: int) -> None:
    def forward(number: int, _: object) -> None:
        if number == _signal.SIGTSTP:
            send(_signal.SIGSTOP)
            _signal.signal(number, _signal.SIG_DFL)
            os.kill(os.getpid(), number)  # It returns when the job goes on.
            _signal.signal(number, forward)
            number = _signal.SIGCONT
        send(number)

    def send(number: int) -> None:
        try:  # noqa: SIM105
            os.kill(fork, number)
        except ProcessLookupError:
            pass

    for number in (getattr(_signal, it) for it in _FORWARDED):
        if _signal.getsignal(number) != _signal.SIG_IGN:  # As under nohup.
            _signal.signal(number, forward)


def _lines(name: str) -> list[bytes]:
    try:
        with open(f"/proc/self/{name}", "rb", buffering=0) as file:
            return file.readall().splitlines()
    except OSError:  # Only a security module gives `attr/current`.
        return []
