"""Puts the host's files in one sandbox: the monitor opens them, and the builder attaches them."""

from __future__ import annotations

import errno
import os

from . import identity, kernel
from .kernel import NO_DEVICES, NO_EXEC, NO_SETUID, READ_ONLY

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FAILED = "cannot mount"


def open_tree(bind: dict[str, Any], id_map: int | None, executable: bool) -> int:
    """In the monitor. What is returned is what the policy checked, whatever the path is by now."""
    tree = kernel.copy_tree(bind["source"])
    try:
        info = os.fstat(tree)
        if (info.st_dev, info.st_ino) != bind["identity"]:
            raise _failure(bind["source"], "it was replaced since it was checked; try again")
        flags = NO_SETUID | NO_DEVICES
        flags |= (0 if executable else NO_EXEC) if bind["writable"] else READ_ONLY
        try:
            kernel.restrict_tree(tree, flags, id_map)
        except OSError as error:
            if bind["writable"] and id_map is not None:
                cause = (
                    "root cannot keep a file's owner on this file system, or one mounted inside it"
                    " (tmpfs needs Linux 6.3); use another folder, or backend='docker'"
                )
                raise _failure(bind["source"], cause) from error
            kernel.restrict_tree(tree, flags)  # Then the code reads what anyone may.
    except OSError:
        os.close(tree)
        raise
    return tree


def open_folder(path: str, host_id: int | None) -> int:
    """In the monitor: a folder for the sandbox to write in, which is made if it is missing."""
    try:
        os.mkdir(path, 0o700)
    except FileExistsError:
        pass
    info = os.stat(path)
    if host_id is not None and not os.listdir(path):
        os.chown(path, host_id, host_id)
    elif host_id is not None and info.st_uid != host_id:  # Another dedicated uid wrote these.
        tree = kernel.copy_tree(path)
        try:
            kernel.restrict_tree(tree, 0, identity.id_map(info.st_uid, info.st_gid, host_id))
        except OSError as error:
            os.close(tree)
            remedy = f"run `chown -hR {host_id}:{host_id}` on it"
            raise _failure(path, f"it belongs to uid {info.st_uid}; {remedy}") from error
        return tree
    return kernel.copy_tree(path)


def attach(binds: list[dict[str, Any]], trees: list[int], hostile: tuple[str, ...]) -> list[str]:
    """In the sandbox's own mount namespace. Returns where each bind went.

    No link is followed to a target that starts with one of `hostile`.
    """
    places: dict[str, str] = {}
    copies: list[str] = []
    for bind in binds:
        target = holder = bind["target"]
        while holder and holder not in places:
            holder = holder.rpartition("/")[0]
        if holder:  # The mount point is among the user's files, and no link there is followed.
            places[target] = places[holder] + target[len(holder) :]
        else:
            places[target] = os.path.realpath(target)
            if places[target] != target and target.startswith(hostile):
                raise _failure(target, "a link leads to it; use another target")
            _make_mount_point(places[target], bind["folder"], copies)
    for folder in copies:
        kernel.make_read_only(folder)
    for place, tree in zip(places.values(), trees, strict=True):
        point = os.open(place, os.O_PATH)
        if os.readlink(f"/proc/self/fd/{point}") != place:
            raise _failure(place, "a link leads to it; use another target")
        kernel.attach_tree(tree, point)
        os.close(point)
    return list(places.values())


def _make_mount_point(path: str, folder: bool, copies: list[str]) -> None:
    if os.path.exists(path):
        if os.path.isdir(path) != folder:
            raise _failure(path, "a file and a folder cannot cover each other; use another target")
        return
    nearest = path
    while not os.path.exists(nearest):
        nearest = os.path.dirname(nearest)
    if not os.path.isdir(nearest):
        raise _failure(path, f"{nearest!r} is a file; use another target")
    if os.statvfs(nearest).f_flag & os.ST_RDONLY:
        _replace_with_copy(nearest)
        copies.append(nearest)
    os.makedirs(path if folder else os.path.dirname(path), exist_ok=True)
    if not folder:
        os.mknod(path)


def _replace_with_copy(folder: str) -> None:
    """Cover a shared, read-only folder with one of our own that has the same entries."""
    original = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    kernel.mount("tmpfs", folder, NO_SETUID | NO_DEVICES, "mode=755,size=16m")
    copy = "/.." if folder == "/" else folder  # "/" alone still leads to what is covered.
    with os.scandir(original) as entries:
        for entry in entries:
            path = f"{copy}/{entry.name}"
            if entry.is_symlink():
                os.symlink(os.readlink(entry.name, dir_fd=original), path)
            else:
                (os.mkdir if entry.is_dir() else os.mknod)(path)
                kernel.attach_tree(kernel.copy_tree(entry.name, original), path)
    os.close(original)
    if folder == "/":
        kernel.pivot_root(copy)


def _failure(path: str, cause: str) -> OSError:
    return OSError(errno.EINVAL, f"{FAILED} {path!r}: {cause}")
