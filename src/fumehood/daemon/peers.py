"""Who is at the other end of a Unix socket. Its imports are built in, for `cli/handover.py`."""

import _socket
import os
import sys


def is_ours(sock: _socket.socket) -> bool:
    """Whether the process at the other end is this user's."""
    if sys.platform == "linux":
        credentials = sock.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
    else:
        credentials = sock.getsockopt(0, 1, 76)  # SOL_LOCAL, LOCAL_PEERCRED
    # The uid is the second word of both structures.
    return int.from_bytes(credentials[4:8], sys.byteorder) == os.geteuid()
