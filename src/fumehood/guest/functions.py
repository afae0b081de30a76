"""Leads the code's calls to the host's functions. The host checks each one: nothing here does."""

from __future__ import annotations

import _socket
import os
import sys

from ..shared.new_file import replace
from ..wire.channels import ChannelClosed
from . import loop, state

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..wire.channels import Channel

_MOST_CHANNELS = 32  # More callers wait in the socket's queue, and leave channels for the network.

_callers: set[_socket.socket] = set()
_caller_left = loop.Event()
_listening = False


async def serve(channel: Channel, request: dict[str, Any]) -> dict[str, Any]:
    """Write the clients' files, and listen for them."""
    global _listening
    folder = f"{os.environ['HOME']}/.fumehood"
    for name, text in request["files"].items():
        os.makedirs(os.path.dirname(f"{folder}/{name}"), exist_ok=True)
        replace(f"{folder}/{name}", text.encode())
    if not _listening:
        address = f"{folder}/functions.socket"
        if os.path.lexists(address):
            os.unlink(address)  # A kept home has the last start's.
        listener = _socket.socket(_socket.AF_UNIX)
        listener.bind(address)
        listener.listen(1024)
        listener.setblocking(False)
        loop.Task(_accept(listener))
        _listening = True
    return {"folder": folder}


def offer(folder: str, *, here: bool) -> None:
    """In a job's fork: have each Python and Node load its client, and with `here` this one."""
    preload = f"{folder}/node_modules/host_functions/globals.js"
    if not (os.path.exists(preload) and os.path.exists(f"{folder}/python/host_functions.py")):
        return  # The code has cleared its home, and Node would refuse to start.
    for name, ours, separator in (
        ("PYTHONPATH", f"{folder}/python", ":"),
        ("NODE_PATH", f"{folder}/node_modules", ":"),
        ("NODE_OPTIONS", f'--require "{preload}"', " "),
    ):
        os.environ[name] = separator.join(filter(None, (ours, os.environ.get(name))))
    if here:
        sys.path.insert(0, f"{folder}/python")
        __import__("host_functions")


async def _accept(listener: _socket.socket) -> None:
    while True:
        while len(_callers) >= _MOST_CHANNELS:
            _caller_left.clear()
            await _caller_left.wait()
        await loop.readable(listener.fileno())
        try:
            fd, _ = listener._accept()  # type: ignore[attr-defined]
        except OSError:
            await loop.sleep(0.05)  # Out of descriptors, most likely.
        else:
            _callers.add(caller := _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, fd))
            loop.Task(_carry(caller))


async def _carry(caller: _socket.socket) -> None:
    from .ports import pump

    try:
        await pump(caller, state.switch.open("functions.call"))
    except ChannelClosed:
        caller.close()
    finally:
        _callers.remove(caller)
        _caller_left.set()
