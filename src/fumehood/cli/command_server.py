"""The daemon's helper that has the command loaded, and forks for each one that is handed over.

A fork takes the streams, folder and variables of its client, and runs the same code as the client
would. So neither this process nor the daemon ever holds a client's variables.
"""

import atexit
import dataclasses
import fcntl
import gc
import importlib
import marshal
import os
import select
import signal
import site
import socket
import sys
import time
import warnings
from contextlib import suppress
from typing import NoReturn

from fumehood.cli import handover
from fumehood.daemon import peers

IDLE_SECONDS = 300
_LOADED = """backends.docker.endpoint cli.listing cli.steps client.blocking client.lifecycle
    daemon.client ops.files options.images options.mounts rpc.review"""


class _Client:
    """In a fork, the command that it stands in for."""

    connection: socket.socket | None = None
    exit_code = 125


def main(listening: int) -> None:
    """Until it has been idle for a while, or the daemon closes standard input."""
    atexit.register(_report)  # The first to be added is the last to run.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    circumstances = handover.circumstances()
    _load()
    listener = socket.socket(fileno=listening)
    waiting = select.poll()
    for source in (0, listener):
        waiting.register(source, select.POLLIN)
    while dict(waiting.poll(1000 * IDLE_SECONDS)).keys() == {listening}:
        with suppress(OSError):  # The client then runs the command itself.
            connection, _ = listener.accept()
            if peers.is_ours(connection) and os.fork() == 0:
                break
            connection.close()
    else:
        return
    listener.close()
    os.dup2(1, 0)  # The daemon waits for that pipe to close.
    _stand_in(connection, circumstances)


def _load() -> None:
    """Nothing here may read a file or a variable of the user's, or start a thread."""
    for name in _LOADED.split():
        importlib.import_module(f"fumehood.{name}")
    from fumehood.cli import app, run
    from fumehood.manager import codec
    from fumehood.options import Options
    from fumehood.result import Result
    from fumehood.rpc import messages, plain

    # These fill caches, such as those of compiled patterns.
    for command in (app.group, run.command, run.exec_):
        command.make_context("fumehood", [])
    codec.from_stored(codec.to_stored(Options()))
    for kind in filter(dataclasses.is_dataclass, (Result, *vars(messages).values())):
        plain.hints(kind)
    gc.set_threshold(200_000)
    gc.freeze()


def _stand_in(connection: socket.socket, circumstances: bytes) -> NoReturn:
    from fumehood.cli import app, terminal

    try:
        connection.sendall(b"%d %s" % (os.getpid(), circumstances))
        _, (*streams, folder, lifeline), _, _ = socket.recv_fds(connection, 1, 5)
        with connection.makefile("rb") as request:
            terminal.client, sys.argv, variables, python = marshal.load(request)
    except (OSError, ValueError, EOFError):  # It has gone, or runs the command itself.
        os._exit(0)
    _die_with(lifeline)
    os.fchdir(folder)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    for descriptor in (*streams, folder):
        os.close(descriptor)
    os.environ.clear()
    os.environ.update(variables)
    time.tzset()
    sys.executable, sys.path[:], site.USER_SITE, sys.warnoptions[:] = python
    if sys.warnoptions:
        importlib.reload(warnings)  # It reads them as it loads.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _Client.connection = connection
    try:
        app.main()
    except SystemExit as stop:
        _Client.exit_code = int(stop.code or 0)
        raise


def _die_with(lifeline: int) -> None:
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([lifeline], [], [], 0)[0]:
        os._exit(0)


def _report() -> None:
    if _Client.connection:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):
                stream.flush()
        os.closerange(0, 3)  # Or whoever reads them would wait for our memory to be freed.
        with suppress(OSError):
            _Client.connection.send(bytes([_Client.exit_code & 255]))
        os._exit(0)
