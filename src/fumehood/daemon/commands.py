"""Starts `cli/command_server.py` when a command first asks for it, and again after it was idle."""

import asyncio
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

from fumehood.daemon import sockets

_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:];"
    " from fumehood.cli.command_server import main; main(int(sys.argv[1]))"
)


async def serve(folder: Path) -> None:
    """If this fails, commands run in their own processes, as they do with no daemon."""
    if sys.platform != "linux":
        return
    with suppress(OSError), socket.socket(socket.AF_UNIX) as listener:
        (folder / "commands").unlink(missing_ok=True)
        with sockets.address(folder) as path:
            listener.bind(os.path.join(os.path.dirname(path), "commands"))
        listener.listen(1024)
        while await _serve_until_idle(listener.fileno()) == 0:
            pass


async def _serve_until_idle(listening: int) -> int:
    loop, asked = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(listening, asked.set)
    try:
        await asked.wait()
    finally:
        loop.remove_reader(listening)
    argv = [sys.executable, "-I", "-c", _PROGRAM, str(listening), *sys.path]
    server = await asyncio.create_subprocess_exec(
        *argv, stdin=asyncio.subprocess.PIPE, pass_fds=[listening]
    )
    try:
        return await server.wait()
    finally:
        with suppress(ProcessLookupError):
            server.kill()
        await server.wait()
