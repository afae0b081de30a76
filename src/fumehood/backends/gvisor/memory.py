"""Memory images: layers that hold a checkpoint, for a snapshot or a stopped sandbox.

    image/    what runsc wrote. gVisor may have been taken over, so only another jailed one reads it
    files/    /workspace and the home folder, where those are on disk and no name keeps them
    secret    `Boundary.secret`
    layer.json has the `terms` on which it can be restored

A pin in its holder's name keeps it, and it is never exported.
"""

import hashlib
import json
import os
import shutil
from pathlib import Path
from typing import Any

from fumehood import durable
from fumehood.backends import launch
from fumehood.backends.disk import reserve
from fumehood.backends.gvisor.runsc import Runsc
from fumehood.backends.native import all_ids, folders, garbage, host_system
from fumehood.backends.native.recipe import Key
from fumehood.options import Options
from fumehood.options.mounts import PACKAGE_FOLDERS
from fumehood.options.python import ours
from fumehood.storage.kinds import MEMORY_IMAGES
from fumehood.storage.layers import Layer, id_for

VERSION = 1
_PACKAGES = PACKAGE_FOLDERS.values()
_OPTIONS = (
    *("memory", "cpus", "pids", "disk", "syscalls", "capabilities", "preload", "profile"),
    *("sudo", "readonly_root", "user", "agent_user", "account", "owner"),
)


def terms(options: Options, key: Key, runsc: Runsc, request: dict[str, Any]) -> dict[str, Any]:
    """What a running kernel cannot change, each under the words for a difference in it."""
    sandbox = request["sandbox"]
    found = {
        "format of memory image": VERSION,
        "runsc": runsc[1:],
        "processor": _processor(),
        **{f"`{name}`": getattr(options, name) for name in _OPTIONS},
        "set of mounts": [(it["target"], it["writable"]) for it in sandbox.get("binds", ())],
        "set of `packages`": [it.source for it in options.binds if it.target in _PACKAGES],
        "`workspace`": sandbox["guest"].get("host_path"),
        "kind of storage": bool(request["storage"]),
        "range of ids": key.ids,
        # A restore maps each library again by its path.
        "system": key.root.id if key.root else _host_programs(key),
        "version of fumehood": _guest(),
    }
    return dict(json.loads(json.dumps(found)))


def saved_for(options: Options) -> Layer | None:
    """That of a named sandbox's last stop, or of the snapshot that it starts from."""
    holder = options.storage if options.storage_exists else options.capture
    if not holder or not (id := MEMORY_IMAGES.pinned(holder).get("id")):
        return None
    saved = MEMORY_IMAGES.find(id)
    if options.storage_exists:  # The files move on from here, so it must never be used again.
        (pin := MEMORY_IMAGES.pin_path(holder)).unlink()
        durable.sync(pin.parent)
    return saved


def put_back(saved: Layer, options: Options) -> None:
    """Undo `saved_for`, after a start in which no code ran."""
    if options.storage and options.storage_exists:
        MEMORY_IMAGES.pin(options.storage, saved.id)
    saved.release()


def let_go(saved: Layer) -> None:
    """It blocks."""
    is_pinned = MEMORY_IMAGES.pinned(saved.facts.get("label", "")).get("id") == saved.id
    saved.release()
    if saved.path.parent == MEMORY_IMAGES.folder and not is_pinned:
        garbage.let_go()


def misfit(layer: Layer, wanted: dict[str, Any]) -> str | None:
    theirs = layer.facts.get("terms", {})
    other = next((name for name in wanted if theirs.get(name) != wanted[name]), None)
    return other and f"they were saved with another {other}"


def room_in(folder: Path) -> int:
    space = shutil.disk_usage(folder)
    return space.free - reserve(space.total)


def copy_folders(source: str, draft: Path, room: int) -> None:
    """It blocks. The code stands still."""
    try:
        _copy(source, str(draft / "files"), room)
    except PermissionError:
        all_ids.call(folders.remove, str(draft / "files"))
        all_ids.call(_copy, source, str(draft / "files"), room)


def _copy(source: str, target: str, room: int) -> None:
    copier, info = folders.Copier(room), os.stat(source)
    os.mkdir(target, 0o700)
    for name in ("workspace", "home"):
        os.mkdir(f"{target}/{name}")
        os.chown(f"{target}/{name}", info.st_uid, info.st_gid)
        copier.copy(f"{source}/{name}", f"{target}/{name}")
    os.chown(target, info.st_uid, info.st_gid)


def _processor() -> str:
    with open("/proc/cpuinfo") as table:
        return id_for(next((it for it in table if it.startswith(("flags", "Features"))), ""))


def _host_programs(key: Key) -> str:
    python = key.python or ours()
    places = filter(os.path.exists, (python.base, *python.sites.split(":")))
    return id_for(host_system.stamp(), key.toolchains, {it: os.stat(it).st_mtime for it in places})


def _guest() -> str:
    return hashlib.sha256(launch.sources()).hexdigest()
