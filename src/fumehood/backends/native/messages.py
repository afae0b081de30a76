"""Messages with descriptors, between the owner, the monitor and a sandbox that is being built.

They are marshalled, which is safe only among trusted parties. A sandbox closes its end before it
runs any code, and the zygote sends nothing but plain text once it has imported `preload`.
"""

from __future__ import annotations

import _socket
import marshal
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

_MAX_BYTES = 128 * 1024
_MAX_DESCRIPTORS = 128


def pair() -> tuple[_socket.socket, _socket.socket]:
    return _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)


def adopt(fd: int) -> _socket.socket:
    return _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET, 0, fd)


def send(channel: _socket.socket, message: Any, descriptors: Sequence[int] = ()) -> None:
    rights = struct.pack(f"{len(descriptors)}i", *descriptors)
    extra = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)] if descriptors else []
    channel.sendmsg([marshal.dumps(message)], extra, _socket.MSG_NOSIGNAL)


def receive(channel: _socket.socket) -> tuple[Any, list[int]]:
    """The next message and its descriptors, or None once the peer has gone."""
    room = _socket.CMSG_SPACE(4 * _MAX_DESCRIPTORS)
    try:
        data, extra, _, _ = channel.recvmsg(_MAX_BYTES, room, _socket.MSG_CMSG_CLOEXEC)
    except ConnectionError:
        return None, []
    descriptors = [fd for _, _, rights in extra for (fd,) in struct.iter_unpack("i", rights)]
    return marshal.loads(data) if data else None, descriptors


def describe(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return f"{type(error).__name__}: {error}"
