"""What root is inside a sandbox, and what `sudo` means, on every back end that has them."""

import os
from collections.abc import Iterable
from typing import Any

from fumehood.options import parsers

# The guest needs KILL to end, at a timeout, the helpers that run as other users.
INSTALLING = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "SETGID", "SETUID")
CAPABILITIES = (*INSTALLING, "FSETID", "NET_BIND_SERVICE")
"""Enough to install packages, and to start their services."""


def mask(names: Iterable[str]) -> int:
    order = parsers.CAPABILITIES.split()
    return sum({1 << order.index(name) for name in names})


def guest_setup(roots: Iterable[str], own: Iterable[str] = ()) -> dict[str, Any]:
    """For a guest that starts as root with the capabilities `roots`. The code holds only `own`.

    The back end adds `user`: the code's uid, gid and groups.
    """
    path = os.path.join(os.path.dirname(__file__), "../guest/drivers/sudo.py")
    with open(path, encoding="utf-8") as program:
        return {"roots": mask(roots), "own": mask(own), "program": program.read()}
