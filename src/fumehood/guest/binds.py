"""What the guest does first, in a sandbox that has some of the host's files in it."""

from __future__ import annotations

import os
import sys

from ..shared import linux

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def secure(binds: dict[str, Any]) -> set[tuple[int, int]]:
    """Return the device and inode of each bind. `fumehood.backends.binds` makes the argument."""
    if binds["filter"]:
        linux.load_seccomp(binds["filter"])
    found = set()
    for target, inode in binds["inodes"].items():
        try:
            info = os.stat(target)
        except PermissionError:
            continue  # In a folder that is closed to the code too.
        if inode not in (None, info.st_ino):
            sys.exit(f"the engine did not mount at {target} the file that was checked")
        found.add((info.st_dev, info.st_ino))
    return found
