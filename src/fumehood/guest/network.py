"""Loopback listeners that stand for the outside. Each connection becomes a channel to the host.

Nothing here protects anything: the host decides every connection. A listener keeps the code's own
servers from binding 0.0.0.0 on its port, so one opens only when its name is looked up.

A name that may be reached gets a loopback address of its own.
"""

from __future__ import annotations

import _socket
import os

from ..shared.new_file import replace
from ..wire.channels import ChannelClosed
from . import loop, state

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..wire.channels import Channel


_MOST_NAMES = 256
_MOST_PORTS = 32  # For one name.
_NOTE = "Written by fumehood, for your mirror. Remove this line to keep your own changes."
_SETTINGS = {
    ".cargo/config.toml": f"# {_NOTE}\n",
    ".condarc": f"# {_NOTE}\n",
    ".m2/settings.xml": f"<!-- {_NOTE} -->\n",
}

_proxy: Listener | None = None
_names: dict[str, tuple[str, dict[int, Listener]]] = {}
_named = 0
_loopback: dict[tuple[str, int], Listener] = {}

_HEADER = 12
_LONGEST_LABEL = 63  # A larger length is a pointer, and a question has nothing to point at.
_ADDRESS_QUERY = b"\0\1\0\1"  # Type A, class IN.
_NO_ERROR, _TRY_AGAIN, _NO_SUCH_NAME = 0, 2, 3
# It points at the question's name, and must not be cached: each lookup renews the listeners.
_ANSWER = b"\xc0\x0c" + _ADDRESS_QUERY + b"\0\0\0\0" + b"\0\4"


class Listener:
    """Stands for `host` on the same port. With no `host`, clients say where they want to go."""

    def __init__(self, address: str, port: int, host: str | None) -> None:
        self._family = _socket.AF_INET6 if ":" in address else _socket.AF_INET
        self._sock = sock = _socket.socket(self._family)
        try:
            sock.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
            if address.startswith(f"{state.outside()}."):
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
            from .ports import pump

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
        _names[name] = (f"{state.outside()}.{1 + _named // 254 % 254}.{1 + _named % 254}", {})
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
    certificates = await state.gathered(channel)
    _proxy = _proxy or Listener(f"{state.outside()}.0.1", 0, None)
    _listen_on_loopback([(host, port) for host, port in request["loopback"]])
    folder = f"{os.environ['HOME']}/.fumehood"
    from . import trust

    has_roots = trust.install(folder, certificates, request["in_system"])
    for name, note in _SETTINGS.items():
        _write_settings(f"{os.environ['HOME']}/{name}", note, request["files"].get(name))
    return {
        "proxy": f"{state.outside()}.0.1:{_proxy.port}",
        "folder": folder,
        "roots": has_roots,
        "java": os.environ.get("JAVA_TOOL_OPTIONS", ""),
    }


def loopback_ports() -> set[int]:
    """Those that stand for the host's own."""
    return {port for _, port in _loopback}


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


def _write_settings(path: str, note: str, text: str | None) -> None:
    """A file that does not start with `note` is the code's own, and stays."""
    try:
        if os.path.lexists(path):
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as file:
                if file.read(len(note)) != note.encode():
                    return
            os.unlink(path)
        if text:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            replace(path, (note + text).encode())
    except OSError:
        pass  # The tool is refused its usual host, or reaches that; the sandbox must still start.


async def serve_names(sock: _socket.socket) -> None:
    """One query at a time, so that a flood waits in the socket's own bounded queue."""
    while True:
        await loop.readable(sock.fileno())
        try:
            query, sender = sock.recvfrom(1024)
            sock.sendto(await _answer(query), sender)
        except (OSError, ValueError, IndexError):
            pass  # It was no query, or its sender has gone.


async def _answer(query: bytes) -> bytes:
    labels, position = [], _HEADER
    while length := query[position]:
        labels.append(query[position + 1 : position + 1 + length].decode("ascii"))
        if length > _LONGEST_LABEL or "." in labels[-1]:
            raise ValueError
        position += 1 + length
    question = query[_HEADER : position + 5]
    if query[2] & 0xF8 or len(query) < position + 5:
        raise ValueError
    code, answer = _NO_ERROR, b""
    if question.endswith(_ADDRESS_QUERY):
        try:
            address = await _address_of(".".join(labels).lower())
            code = _NO_ERROR if address else _NO_SUCH_NAME
            answer = _ANSWER + _socket.inet_aton(address) if address else b""
        except ChannelClosed:
            code = _TRY_AGAIN
    flags_and_counts = bytes([0x84 | query[2] & 1, 0x80 | code, 0, 1, 0, bool(answer), 0, 0, 0, 0])
    return query[:2] + flags_and_counts + question + answer


async def _address_of(name: str) -> str | None:
    if name == "localhost" or name.endswith(".localhost"):
        return "127.0.0.1"
    channel = state.switch.open("network.lookup", name=name)
    while await channel.receive():
        pass
    reply = channel.reply or {}
    if reply.get("own"):
        return state.own_address()
    if not (reply.get("ports") or reply.get("peer")):
        return None
    address = stand_in_for(name, reply["ports"])
    # If the code's own servers have all of a peer's ports, they would answer in its place.
    is_taken = reply.get("peer") and reply["ports"] and not _names[name][1]
    return None if is_taken else address
