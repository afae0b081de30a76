"""Takes the machine's powers from the guest, as a second wall inside the first."""

from __future__ import annotations

import os

from ....shared import linux
from ....shared.linux import signal
from ...native import kernel
from ...native.kernel import NO_EXEC, NO_SETUID, READ_ONLY
from . import layout
from .layout import CGROUP, HOME, INERT, ROOT

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SANDBOX = (1000, 1000)


class Refused(Exception):
    """An option cannot be honoured in this image."""


def find_user(wanted: str | None) -> tuple[int, int]:
    """The uid and gid of `user`, or of our own user, who gets a name if the image has none."""
    if wanted is None:
        if not _row("passwd", str(_SANDBOX[0])):
            _add_user("sandbox", _SANDBOX, HOME)
        return _SANDBOX
    name, _, group = wanted.partition(":")
    row = _row("passwd", name) or (["", "", "0", "0"] if name == "root" else None)
    group_row = _row("group", group) if group else None
    if not (row or name.isdigit()) or not (group_row or not group or group.isdigit()):
        raise Refused(f"the image has no user {wanted!r}; give a number, or another `user`")
    uid, gid = (row[2], row[3]) if row else (name, name)
    return int(uid), int(group_row[2] if group_row else group or gid)


def add_agent(name: str) -> tuple[int, int]:
    """The image's user of that name, or a new one."""
    if (row := _row("passwd", name)) and row[2] != "0":
        return int(row[2]), int(row[3])
    free = next(number for number in range(1000, 60000) if not _row("passwd", str(number)))
    _add_user(name, (free, free), f"/home/{name}")
    return free, free


def enter_sandbox(
    terms: dict[str, Any], user: tuple[int, int], seccomp: bytes, sudo: dict[str, Any] | None
) -> dict[str, Any]:
    """In the first process of a new PID namespace. Returns more of the guest's `setup`."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    kernel.unshare(kernel.NEW_MOUNT)
    kernel.mount("proc", f"{ROOT}/proc", INERT)
    kernel.mount("devpts", f"{ROOT}/dev/pts", NO_SETUID | NO_EXEC, "ptmxmode=666,max=64")
    kernel.mount("sysfs", f"{ROOT}/sys", INERT | READ_ONLY)
    layout.show(f"{CGROUP}/code", f"{ROOT}/sys/fs/cgroup", INERT | READ_ONLY)
    if (user[0] == 0 or sudo) and not terms["docker"]:  # Root could write these with no capability.
        for name in ("sys", "sysrq-trigger", "irq"):
            if os.path.exists(path := f"{ROOT}/proc/{name}"):
                layout.show(path, path, INERT | READ_ONLY)
    kernel.pivot_root(ROOT)
    os.chdir("/workspace")
    os.setsid()

    if terms["docker"]:
        # No filter and a full bounding set, for sudo. The guest must be able to kill what it ran.
        linux.switch_user(*user, [])
        linux.set_capabilities(kernel.CAP_KILL)
        return {"outside": layout.OUTSIDE}
    linux.bound_capabilities(granted := terms["capabilities"])
    first = (0, 0) if terms["agent_user"] or sudo else user
    linux.switch_user(*first, [])
    linux.set_capabilities(granted if first[0] == 0 else 0)
    linux.load_seccomp(seccomp)
    if sudo:
        return {"sudo": {**sudo, "user": (*user, [])}}
    return {"agent": (terms["agent_user"], *user)} if terms["agent_user"] else {}


def _row(table: str, key: str) -> list[str] | None:
    """The row of /etc/passwd or /etc/group with this name or number."""
    for line in os.fsdecode(linux.read_file(f"/etc/{table}")).splitlines():
        row = line.split(":")
        if len(row) > 3 and key in (row[0], row[2]) and row[2].isdigit():
            return row
    return None


def _add_user(name: str, ids: tuple[int, int], home: str) -> None:
    # With "*" for a password, sudo looks for no row in /etc/shadow.
    rows = {"passwd": f"{name}:*:{ids[0]}:{ids[1]}::{home}:/bin/bash"}
    if not _row("group", str(ids[1])):
        rows["group"] = f"{name}:*:{ids[1]}:"
    for table, row in rows.items():
        with open(f"/etc/{table}", "ab") as file:
            file.write(f"{row}\n".encode())
