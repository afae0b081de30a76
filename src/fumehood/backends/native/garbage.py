"""Only a monitor that was itself killed, or a machine that lost power, leaves anything."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from fumehood import home
from fumehood.backends import owner
from fumehood.backends.native import cgroups, folders
from fumehood.errors import ConfigError

if TYPE_CHECKING:
    from pathlib import Path

SCRATCH_FOLDER = "scratch-v1"
_DYING_SECONDS = 60


def collect() -> list[str]:
    return remove_cgroups() + _remove_folders(_has_dead_owner)


def let_go(holder: str | None = None) -> None:
    """Unpin the layers of a named sandbox or a snapshot, and remove all that nothing needs."""
    from fumehood.images.cache import unpin
    from fumehood.storage.collection import tidy

    if holder:
        unpin(holder)
    with suppress(ConfigError):  # A wrong size is reported when something is added.
        tidy(remove_folder)


def remove_folder(folder: "Path") -> None:
    """One that a sandbox has written, perhaps as several users."""
    try:
        folders.remove(str(folder))
    except PermissionError:
        from fumehood.backends.native import all_ids

        all_ids.call(folders.remove, str(folder))


def remove_cgroups() -> list[str]:
    left = _cgroups(_has_dead_owner)
    _thaw(left)
    return [f"cgroup {path}" for path in left if cgroups.remove(path)]


def collect_after_monitor(monitor: str) -> None:
    """For an owner that has outlived this monitor. What cannot be removed is left to `collect`."""
    left = _cgroups(lambda name: name == monitor)
    if not left:
        return  # Only empty cgroups show that no code can still write to the folders.
    _thaw(left)
    deadline = time.monotonic() + _DYING_SECONDS
    while left := [path for path in left if not cgroups.remove(path)]:
        if time.monotonic() > deadline:
            return
        time.sleep(0.05)
    try:
        _remove_folders(lambda name: name.startswith(f"{monitor}-"))
    except (OSError, ConfigError):
        pass


def _has_dead_owner(name: str) -> bool:
    return owner.is_dead(name.partition("-")[0])


def _cgroups(is_garbage: Callable[[str], bool]) -> list[str]:
    return [
        f"{parent}/{name}"
        for _, mount_point, _, _ in cgroups.mounts()
        for parent, names, _ in os.walk(mount_point)
        for name in names
        if name.startswith(cgroups.PREFIX) and is_garbage(name.removeprefix(cgroups.PREFIX))
    ]


def _thaw(paths: list[str]) -> None:
    for path in paths:
        for folder, _, _ in os.walk(path):
            cgroups.let_die(folder)


def _remove_folders(is_garbage: Callable[[str], bool]) -> list[str]:
    removed = []
    for folder in (home.state_folder() / SCRATCH_FOLDER).glob("*"):
        if is_garbage(folder.name):
            try:
                remove_folder(folder)
            except FileNotFoundError:
                continue  # Its monitor is removing it too.
            removed.append(f"folder {folder}")
    return removed
