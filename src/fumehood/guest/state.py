"""What the guest's modules share. `main` fills both in before it serves a request."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..wire.channels import Channel, Switch

setup: dict[str, Any] = {}
switch: Switch
mounted: set[tuple[int, int]] = set()
"""The device and inode at the top of each bind. What is under one is the user's, and not ours."""
workspace = "/workspace"
"""With no link in it."""
copies = 0
"""How often this memory has been copied into a new sandbox."""
search_path: list[str] | None = None
"""The code's `sys.path`, where the guest's is shorter."""


def adopt(given: dict[str, Any]) -> None:
    """Take the identity and the home folder that the back end describes, once."""
    global setup
    if setup is given:
        return
    setup = given
    if "user" in setup:
        from ..shared import linux

        uid, gid, bounding = setup["user"]
        linux.bound_capabilities(bounding)
        linux.switch_user(uid, gid, [gid])
        linux.set_capabilities(0)
    if "agent" in setup:
        from . import keeper

        keeper.begin(*setup["agent"])
    if "sudo" in setup:
        from . import sudo

        sudo.begin()
    if "home" in setup:
        import site

        os.environ["HOME"] = setup["home"]
        site.USER_BASE = site.USER_SITE = None
        site.getusersitepackages()


def follow_workspace() -> None:
    """Our Python's own environment may lie in it, and the guest must load nothing from there."""
    global workspace, search_path
    workspace, search_path = os.path.realpath(workspace), sys.path[:]
    sys.path[:] = [it for it in sys.path if not f"{it}/".startswith(f"{workspace}/")]


def under_gvisor() -> bool:
    """Or under another runtime with a kernel of its own, which leaves seccomp to the guest."""
    return "seccomp" in setup


class Refusal(Exception):
    """Ends a request with one of the error codes that the supervisor knows."""

    def __init__(self, code: str, message: str = "") -> None:
        self.code = code
        self.message = message


async def gathered(channel: Channel) -> bytes:
    """All that the supervisor sends before it ends a lane."""
    pieces = []
    while (piece := await channel.receive()) and piece[1]:
        pieces.append(piece[1])
    return b"".join(pieces)


def outside() -> str:
    """The first half of the loopback addresses that stand for other machines."""
    return str(setup.get("outside", "127.77"))


def own_address() -> str:
    """Where peers reach this sandbox."""
    return f"{outside()}.0.3"
