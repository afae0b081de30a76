"""The daemon's Unix socket: where it is, and how to connect to it."""

import asyncio
import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fumehood import home
from fumehood.errors import BackendUnavailable, ConfigError
from fumehood.firewall.pipes import SocketPipe

_LONGEST_ADDRESS = 100


def folder() -> Path:
    """It is in the state folder, which only this user can enter."""
    if os.name != "posix":
        raise BackendUnavailable("named sandboxes need Linux or macOS; use WSL, or a server")
    found = home.state_folder() / "holder"
    try:
        found.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise ConfigError(
            f"cannot use {str(found)!r}: {error.strerror}; set FUMEHOOD_HOME to another folder"
        ) from None
    return found


@contextmanager
def address(inside: Path) -> Iterator[str]:
    """A socket's path has little room, so a deep folder is reached through a link."""
    if len(os.fsencode(inside / "socket")) <= _LONGEST_ADDRESS:
        yield str(inside / "socket")
        return
    with tempfile.TemporaryDirectory(prefix="fumehood-", dir="/tmp") as near:
        os.symlink(inside, f"{near}/holder")
        yield f"{near}/holder/socket"


def reach(inside: Path) -> socket.socket | None:
    """A connection to the daemon, if one is listening. `BlockingIOError` if it is swamped."""
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.setblocking(False)
        with address(inside) as path:
            sock.connect(path)
    except OSError as error:
        sock.close()
        if isinstance(error, FileNotFoundError | ConnectionRefusedError):
            return None
        raise
    return sock


async def transport(sock: socket.socket) -> SocketPipe:
    try:
        _, pipe = await asyncio.get_running_loop().create_unix_connection(SocketPipe, sock=sock)
    except BaseException:
        sock.close()
        raise
    return pipe
