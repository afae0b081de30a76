"""Keeps the guest apart from the code, which runs as another user: the agent.

The guest's real and saved uid stay 0, so the agent can neither signal it nor look into it. Its
effective uid is the agent's, so whatever it does to a file, it does with the agent's rights.
"""

from __future__ import annotations

import ctypes
import os
import sys

from ..shared import linux
from . import state

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeVar

    T = TypeVar("T")

_KILL, _SETGID, _SETUID = 1 << 5, 1 << 6, 1 << 7


def begin(name: str, uid: int, gid: int) -> None:
    """Call before the guest touches any file. Whatever else it was started with is dropped."""
    if os.getresuid() != (0, 0, 0) or uid == 0:
        sys.exit("agent_user needs a guest that starts as root, and another uid for the code")
    linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
    os.setgroups([])
    os.setresgid(gid, gid, gid)
    os.setresuid(0, uid, 0)
    linux.set_capabilities(_KILL | _SETGID | _SETUID, effective=_KILL)
    linux.prctl(linux.PR_SET_DUMPABLE, 0)
    _check_python_is_not_the_agents()
    _move_environment()
    os.environ.update(USER=name, LOGNAME=name)


def become_agent(last_as_root: Callable[[], None]) -> None:
    """In a fork, for good. It has a copy of the guest's memory, so it stays closed until exec."""
    uid = state.setup["agent"][1]
    os.seteuid(0)
    last_as_root()
    os.setresuid(uid, uid, uid)
    linux.set_capabilities(0)
    linux.prctl(linux.PR_SET_DUMPABLE, 0)


def with_agents_real_uid(work: Callable[[], T]) -> T:
    """Only where a filter keeps the code's signals from the guest, as the uids then do not."""
    os.setresuid(os.geteuid(), -1, -1)
    try:
        return work()
    finally:
        os.setresuid(0, -1, -1)


def _check_python_is_not_the_agents() -> None:
    """The guest imports as it goes, so whoever can write where it looks can become it."""
    places = (sys.executable, *sys.path)
    for path in {spell(it) for it in places for spell in (os.path.abspath, os.path.realpath)}:
        is_pinned = False  # No one can rename a mount point, even in a folder of their own.
        while path:
            if linux.may(path, os.W_OK) and not is_pinned:
                sys.exit(f"agent_user could change the guest's Python in {path}; make that root's")
            is_pinned = os.path.ismount(path)
            path = os.path.dirname(path) if path != "/" else ""


def _move_environment() -> None:
    """gVisor shows anyone the variables that a process started with, from where they first lay."""
    table = ctypes.POINTER(ctypes.c_void_p).in_dll(linux.libc, "environ")
    places: list[int] = []
    while table[len(places)]:
        places.append(table[len(places)])
    for name, value in os.environb.items():
        os.putenv(name, value)
    moved = ctypes.POINTER(ctypes.c_void_p).in_dll(linux.libc, "environ")
    for number, place in enumerate(places):
        if moved[number] != place:
            ctypes.memset(place, 0, len(ctypes.string_at(place)))
