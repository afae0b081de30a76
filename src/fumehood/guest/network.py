"""Loopback listeners that stand for the outside. Each connection becomes a channel to the host.

Nothing here protects anything: the host decides every connection. A listener keeps the code's own
servers from binding 0.0.0.0 on its port, so one opens only when its name is looked up.
"""

from __future__ import annotations

import _socket
import os

from ..wire.channels import ChannelClosed
from . import loop, state

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..wire.channels import Channel

_MOST_NAMES = 256
_MOST_PORTS = 32  # For one name.
_ROOTS = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/cert.pem",
    "/etc/ssl/ca-bundle.pem",
)

_proxy: Listener | None = None
_names: dict[str, tuple[str, dict[int, Listener]]] = {}
_named = 0
_loopback: dict[tuple[str, int], Listener] = {}


class Listener:
    """Stands for `host` on the same port. With no `host`, clients say where they want to go."""

    def __init__(self, address: str, port: int, host: str | None) -> None:
        self._family = _socket.AF_INET6 if ":" in address else _socket.AF_INET
        self._sock = sock = _socket.socket(self._family)
        try:
            sock.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
            if address.startswith(f"{_outside()}."):
                # This lets a server that sets it too have the same port on 0.0.0.0.
                sock.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEPORT, 1)
            sock.bind((address, port))
            sock.listen(1024)
        except OSError:
            sock.close()
            raise
        sock.setblocking(False)
        self.port: int = sock.getsockname()[1]
        self._host = host
        self._task = loop.Task(self._accept())

    def close(self) -> None:
        self._task.cancel()
        try:
            # A new fork may still hold a copy, which would keep the port from the next listener.
            self._sock.shutdown(_socket.SHUT_RDWR)
        except OSError:
            pass
        self._sock.close()

    async def _accept(self) -> None:
        while True:
            await loop.readable(self._sock.fileno())
            from .pump import pump

            try:
                fd, _ = self._sock._accept()  # type: ignore[attr-defined]
            except BlockingIOError:
                continue
            except OSError:
                await loop.sleep(0.05)  # Out of descriptors, most likely.
                continue
            client = _socket.socket(self._family, _socket.SOCK_STREAM, 0, fd)
            try:
                channel = state.switch.open("network.connect", host=self._host, port=self.port)
            except ChannelClosed:
                client.close()
            else:
                loop.Task(pump(client, channel))


def stand_in_for(name: str, ports: list[int]) -> str:
    """Listen for `name`, and return its address. The name used least lately makes room."""
    global _named
    if name not in _names:
        _named += 1
        # Addresses come round again only after 64,000 names, long after any client has forgotten.
        _names[name] = (f"{_outside()}.{1 + _named // 254 % 254}.{1 + _named % 254}", {})
    address, listeners = _names[name] = _names.pop(name)
    if len(_names) > _MOST_NAMES:
        for listener in _names.pop(next(iter(_names)))[1].values():
            listener.close()
    for port in ports[:_MOST_PORTS]:
        if port not in listeners:
            try:
                listeners[port] = Listener(address, port, name)
            except OSError:
                pass  # The code's own server has that port on every address.
    return address


async def configure(channel: Channel, request: dict[str, Any]) -> dict[str, Any]:
    """Open the proxy and the listeners for `loopback`, and trust the certificates that follow."""
    global _proxy
    pieces = []
    while (piece := await channel.receive()) and piece[1]:
        pieces.append(piece[1])
    _proxy = _proxy or Listener(f"{_outside()}.0.1", 0, None)
    _listen_on_loopback([(host, port) for host, port in request["loopback"]])
    folder = f"{os.environ['HOME']}/.fumehood"
    roots = next((it for it in _ROOTS if os.path.isfile(it) and os.path.getsize(it)), None)
    _write_certificates(folder, roots, b"".join(pieces))
    return {"proxy": f"{_outside()}.0.1:{_proxy.port}", "folder": folder, "roots": bool(roots)}


def _outside() -> str:
    return str(state.setup.get("outside", "127.77"))


def _listen_on_loopback(places: list[tuple[str, int]]) -> None:
    for place in set(_loopback) - set(places):
        _loopback.pop(place).close()
    for host, port in places:
        if (host, port) not in _loopback:
            try:
                address = "127.0.0.1" if host == "localhost" else host
                _loopback[host, port] = Listener(address, port, host)
            except OSError:
                pass  # The code's own server is there.


def _write_certificates(folder: str, roots: str | None, extra: bytes) -> None:
    """Most tools take one file that replaces their roots. Node takes one that adds to them."""
    os.makedirs(folder, exist_ok=True)
    _replace(f"{folder}/extra.pem", extra)
    _replace(f"{folder}/apt.conf", os.fsencode(f'Acquire::https::CAInfo "{folder}/bundle.pem";\n'))
    if roots and not extra:
        _replace(f"{folder}/bundle.pem", link=roots)
    elif roots:
        with open(roots, "rb") as file:
            _replace(f"{folder}/bundle.pem", file.read() + b"\n" + extra)
    else:
        _replace(f"{folder}/bundle.pem", extra)


def _replace(path: str, data: bytes = b"", link: str | None = None) -> None:
    # The name is new, so the code cannot have left a FIFO there to stall us.
    draft = f"{path}.{os.urandom(6).hex()}"
    try:
        if link:
            os.symlink(link, draft)
        else:
            with open(draft, "xb") as file:
                file.write(data)
        os.rename(draft, path)
    except OSError:
        if os.path.lexists(draft):
            os.unlink(draft)
        raise
