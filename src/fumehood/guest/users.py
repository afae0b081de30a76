"""Runs one job as another user, in a sandbox whose code is root."""

from __future__ import annotations

import os

from ..shared import accounts
from . import state

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..wire.channels import Channel


def become(wanted: str) -> None:
    """In a job, with no more rights than the code has. Leaving root drops its capabilities."""
    uid, gid, groups, os.environ["HOME"] = accounts.find(wanted, _table("passwd"), _table("group"))
    for name in ("USER", "LOGNAME"):
        os.environ.pop(name, None)
    try:
        for stream in range(3) if uid else ():
            os.fchown(stream, uid, gid)  # Or it could not open /dev/stdout.
        os.setgroups(groups)
        os.setresgid(gid, gid, gid)
        os.setresuid(uid, uid, uid)
    except OSError as error:
        raise LookupError(f"cannot become the user {wanted!r}: {error.strerror}") from None


async def give_file(channel: Channel, request: dict[str, Any]) -> None:
    """Write what follows to a new file, with an owner and a mode."""
    data = await state.gathered(channel)
    with open(request["path"], "xb") as file:
        file.write(data)
        os.fchown(file.fileno(), *request["owner"])
        os.fchmod(file.fileno(), request["mode"])


def _table(name: str) -> str:
    """Not through libc, which may be the fallback Python's and not the image's."""
    try:
        with open(f"/etc/{name}", "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""
