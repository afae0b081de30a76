"""Joins sockets to channels, and the host's published ports to the code's servers."""

from __future__ import annotations

import _socket
import errno
import os
import struct

from ..wire.channels import ChannelClosed
from . import loop, state

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..wire.channels import Channel


_READ_SIZE = 96 << 10  # One frame, on a channel with the smaller window.
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)

_LISTENING = "0A"
_LOOPBACK = ((_socket.AF_INET, "127.0.0.1"), (_socket.AF_INET6, "::1"))


async def pump(sock: _socket.socket, channel: Channel) -> None:
    """Copy both ways until both have ended, then close both. It takes over `channel.on_close`.

    An end passes as an end, and a break as a break: a reset here, an "error" in the reply.
    """
    fd = sock.fileno()
    finished = loop.Event()
    open_ways = 2
    broken = False

    def finish_way() -> None:
        nonlocal open_ways
        open_ways -= 1
        if not open_ways:
            finished.set()

    def break_off() -> None:
        nonlocal broken
        broken = True
        finished.set()

    async def send() -> None:
        try:
            while data := await _read(fd):
                await channel.send(data)
            channel.end()
        except ChannelClosed:
            pass
        except OSError:
            return break_off()
        return finish_way()

    async def deliver() -> None:
        try:
            while piece := await channel.receive():
                if piece[1]:
                    await loop.write(fd, piece[1])
                else:
                    sock.shutdown(_socket.SHUT_WR)
                    finish_way()
        except OSError:
            break_off()
        finished.set()

    def closed() -> None:
        if channel.reply != {}:
            break_off()

    sock.setblocking(False)
    channel.on_close = closed
    tasks = [loop.Task(send()), loop.Task(deliver())]
    try:
        _set(sock, _socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
        await finished.wait()
    finally:
        for task in tasks:
            task.cancel()
        channel.close({"error": "ECONNRESET"} if broken else None)
        if broken:
            _set(sock, _socket.SOL_SOCKET, _socket.SO_LINGER, _RESET_ON_CLOSE)
        sock.close()


async def _read(fd: int) -> bytes:
    """Unlike `loop.read`, it tells a break from an end."""
    while True:
        await loop.readable(fd)
        try:
            return os.read(fd, _READ_SIZE)
        except BlockingIOError:
            continue


def _set(sock: _socket.socket, level: int, option: int, value: int | bytes) -> None:
    try:
        sock.setsockopt(level, option, value)
    except OSError:
        pass  # The socket is not TCP's, or is dead already.


async def connect(channel: Channel, request: dict[str, Any]) -> None:
    if request.get("from_peer"):
        # As over a network, it misses a server on 127.0.0.1, and is not taken for a local client.
        own, source = state.own_address(), f"{state.outside()}.0.2"
        await pump(await _dial_address(_socket.AF_INET, own, request["port"], source), channel)
    else:
        await pump(await _dial(request["port"]), channel)


async def served(channel: Channel, request: dict[str, Any]) -> dict[str, Any]:
    """The lowest ports on which a peer would find a server."""
    return {"ports": sorted(_served_on(_as_listed(_socket.AF_INET, state.own_address())))[:256]}


async def listening(channel: Channel, request: dict[str, Any]) -> dict[str, Any]:
    """The lowest ports on which `connect` would find a server of the code's."""
    from .network import loopback_ports

    found = _served_on(*(_as_listed(*it) for it in _LOOPBACK))
    return {"ports": sorted(found - loopback_ports())[:256]}


def _as_listed(family: int, address: str) -> str:
    words = struct.iter_unpack("=I", _socket.inet_pton(family, address))
    return "".join(f"{word:08X}" for (word,) in words)


def _served_on(*addresses: str) -> set[int]:
    """With the ports that are served on every address."""
    ports = set()
    for table in filter(os.path.exists, ("/proc/net/tcp", "/proc/net/tcp6")):
        with open(table) as rows:
            for _, local, _, status, *_ in map(str.split, rows):
                address, _, port = local.partition(":")
                if status == _LISTENING and (address.endswith(addresses) or not int(address, 16)):
                    ports.add(int(port, 16))
    return ports


async def probe(channel: Channel, request: dict[str, Any]) -> None:
    """Return once a server takes a connection. The host closes the channel when it gives up."""
    pause = 0.005
    while True:
        try:
            (await _dial(request["port"])).close()
            return
        except OSError:
            await loop.sleep(pause)
            pause = min(pause * 1.5, 0.1)


async def _dial(port: int) -> _socket.socket:
    for family, address in _LOOPBACK:
        try:
            return await _dial_address(family, address, port)
        except OSError:
            continue
    raise ConnectionRefusedError(errno.ECONNREFUSED, "nothing listens")


async def _dial_address(family: int, address: str, port: int, source: str = "") -> _socket.socket:
    sock = _socket.socket(family)
    try:
        sock.setblocking(False)
        if source:
            sock.bind((source, 0))
        failure = sock.connect_ex((address, port))
        if failure == errno.EINPROGRESS:
            await loop.writable(sock.fileno())
            failure = sock.getsockopt(_socket.SOL_SOCKET, _socket.SO_ERROR)
        if not failure and not source and sock.getsockname()[1] == port:
            failure = errno.ECONNREFUSED  # The kernel chose that very port, and joined us to us.
        if failure:
            raise OSError(failure, os.strerror(failure))
    except BaseException:
        sock.close()
        raise
    return sock
