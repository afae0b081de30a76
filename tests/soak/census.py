"""Counts what the soak's own processes hold, and nothing of the machine's other users."""

import ctypes
import gc
import os
import re
import sys
from pathlib import Path

from fumehood.storage import collection, kinds, layers
from soak import family

SLACK = {"memory KiB": 16 << 10, "Python blocks": 5000}
"""Allocators keep freed pages, and caches fill. All else must return exactly."""


class Census:
    def __init__(self, folder, engine, owners, is_layered):
        self.folder, self.engine, self._owners = folder, engine, owners
        self._is_layered = is_layered

    def take(self):
        sys._clear_type_cache()  # It holds up to 4,096 names.
        gc.collect()
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # Only glibc has it.
        everyone = family.below(os.getppid())
        engine = self.engine.processes() if self.engine else []
        ours = [pid for pid in everyone if pid not in engine]
        counts = {
            "descriptors": sum(len(_listed(f"/proc/{pid}/fd")) for pid in ours),
            "threads": sum(len(_listed(f"/proc/{pid}/task")) for pid in ours),
            "memory KiB": sum(map(memory_of, ours)),
            "Python blocks": sys.getallocatedblocks(),
            "processes": len(ours),
            "cgroups": len(self.cgroups()),
            "mounts": self._mounts(everyone),
            "files": len(self.files()),
        }
        if self._is_layered:
            counts["layers"] = len(self.layers())
            counts["layers in use"] = len(collection.in_use(collection.listing()))
        return counts | self._in_engine()

    def layers(self):
        """With their drafts and pins."""
        folders = (layers.pins_folder(), *(kind.folder for kind in kinds.ALL))
        return [str(path) for folder in folders for path in folder.glob("[!.]*")]

    def cgroups(self):
        """A native sandbox's have their owner's pid in their name."""
        names = [rf"/fumehood-\d+\.({'|'.join(map(str, self._owners))})\."]
        names += [f"/{self.engine.cgroup}/"] if self.engine else []
        ours = re.compile("|".join(names))
        return [path for path, _, _ in os.walk("/sys/fs/cgroup") if ours.search(path)]

    def _mounts(self, pids):
        """All in the namespaces that we made, and in the machine's own, those in our folder."""
        tables = {_namespace(pid): family.read(pid, "mountinfo").splitlines() for pid in pids}
        shared = tables.pop(_namespace("self"))
        return sum(map(len, tables.values())) + sum(str(self.folder) in line for line in shared)

    def files(self):
        return [
            f"{parent}/{name}"
            for top in ("tmp", "state/scratch-v1")
            for parent, folders, files in os.walk(self.folder / top)
            for name in folders + files
        ]

    def _in_engine(self):
        if not self.engine:
            return {}
        return {
            "containers": len(self.engine.docker("ps", "--all", "--quiet").split()),
            "volumes": len(self.engine.docker("volume", "ls", "--quiet").split()),
        }


def leaks(before, after):
    return {name for name in before if after[name] > before[name] + SLACK.get(name, 0)}


def _listed(folder):
    try:
        return os.listdir(folder)
    except OSError:
        return []


def memory_of(pid):
    found = re.search(r"RssAnon:\s+(\d+)", family.read(pid, "status"))
    return int(found[1]) if found else 0


def _namespace(pid):
    try:
        return Path(f"/proc/{pid}/ns/mnt").readlink()
    except OSError:
        return None
