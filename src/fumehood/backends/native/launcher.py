"""Starts monitor processes, and sees that none outlives this one.

It imports little, so that the command can start a monitor before it has read its arguments.
"""

import atexit
import os
import select
import socket
import subprocess
import sys

from fumehood.backends.native import apparmor

_PACKAGE_PARENT = os.path.abspath(os.path.join(__file__, "../../../.."))
_PROGRAM = (
    "import sys; sys.path.append(sys.argv[1]);"
    " from fumehood.backends.native.monitor import main; main()"
)
_SYSTEMD = ("/run/systemd/system", "/sys/fs/cgroup/cgroup.controllers", "/usr/bin/systemd-run")
_EXIT_MILLISECONDS = 5000

_Launched = tuple[subprocess.Popen[bytes], socket.socket]

_processes: list[_Launched] = []
_early: list[_Launched] = []


def can_delegate() -> bool:
    """A login shell has no cgroup that it may write. Under systemd, we can ask for one."""
    return all(map(os.path.exists, _SYSTEMD))


def launch_early() -> None:
    """Start the monitor that the first `launch` will return."""
    try:
        _early.append(launch(delegated=can_delegate()))
    except OSError:
        pass  # It comes up again, and is reported, when a sandbox starts.


def launch(*, delegated: bool) -> _Launched:
    """Start a monitor, and return it with the socket on which it waits to be configured."""
    if _early:
        return _early.pop()
    _processes[:] = [each for each in _processes if each[0].poll() is None]
    argv = [*apparmor.prefix(), sys.executable, "-I", "-S", "-c", _PROGRAM, _PACKAGE_PARENT]
    if delegated:
        manager = "--system" if os.geteuid() == 0 else "--user"
        scope = ["--scope", "--quiet", "--collect", "--property=Delegate=yes"]
        argv = [_SYSTEMD[-1], manager, "--no-ask-password", *scope, "--", *argv]
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    try:
        with theirs:
            process = subprocess.Popen(
                argv,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=_environment(),
                start_new_session=True,  # Ctrl-C is the owner's to handle.
            )
    except OSError:
        ours.close()
        raise
    _processes.append((process, ours))
    return process, ours


def _environment() -> dict[str, str]:
    """What systemd-run and the loader need. None of it reaches the zygote."""
    needed = ("XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS", "LD_LIBRARY_PATH")
    # Cron, sudo and system services set none of these, though the user's manager may be running.
    usual = {"XDG_RUNTIME_DIR": f"/run/user/{os.geteuid()}"}
    return usual | {name: os.environ[name] for name in needed if os.environ.get(name)}


@atexit.register
def _stop_all() -> None:
    """The monitors would clean up after we had gone. Waiting means nothing is left when we have."""
    for process, end in _processes:
        end.close()
        if process.poll() is None:
            from fumehood.backends.native.kernel import open_process

            watched = open_process(process.pid)
            process.terminate()
            watcher = select.poll()
            watcher.register(watched, select.POLLIN)
            watcher.poll(_EXIT_MILLISECONDS)
            os.close(watched)
            process.poll()


def _after_fork() -> None:
    _early.clear()
    while _processes:
        process, end = _processes.pop()
        process.returncode = 0  # Not our child: neither wait for it nor warn about it.
        end.close()


os.register_at_fork(after_in_child=_after_fork)
