"""What root is inside a sandbox, and what `sudo` means, on every back end that has them."""

import os
from collections.abc import Iterable
from typing import Any

CAPABILITIES = (
    *("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID"),
    *("KILL", "NET_BIND_SERVICE", "SETGID", "SETUID"),
)
"""Enough to install packages, and to start their services."""

_IN_THE_KERNELS_ORDER = """
    CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP LINUX_IMMUTABLE
    NET_BIND_SERVICE NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER SYS_MODULE SYS_RAWIO
    SYS_CHROOT SYS_PTRACE SYS_PACCT SYS_ADMIN SYS_BOOT SYS_NICE SYS_RESOURCE SYS_TIME
    SYS_TTY_CONFIG MKNOD LEASE AUDIT_WRITE AUDIT_CONTROL SETFCAP MAC_OVERRIDE MAC_ADMIN SYSLOG
    WAKE_ALARM BLOCK_SUSPEND AUDIT_READ PERFMON BPF CHECKPOINT_RESTORE
"""


def mask(names: Iterable[str]) -> int:
    order = _IN_THE_KERNELS_ORDER.split()
    return sum({1 << order.index(name) for name in names})


def guest_setup(
    user: tuple[int, int, list[int]], *, roots: Iterable[str], own: Iterable[str] = ()
) -> dict[str, Any]:
    """For a guest that starts as root with the capabilities `roots`. `user` holds only `own`."""
    path = os.path.join(os.path.dirname(__file__), "../guest/drivers/sudo.py")
    with open(path, "rb") as program:
        return {"user": user, "roots": mask(roots), "own": mask(own), "program": program.read()}
