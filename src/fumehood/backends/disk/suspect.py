"""A sandbox's processes, from the host."""

from __future__ import annotations

import os
import stat
from contextlib import suppress

from ...shared import linux
from ...shared.linux import read_counter, read_file, signal, write_file
from ...shared.sizes import charge

# As the sandbox names them. The rest of what it can write is memory, or the user's own folders.
_STORED = (b"/workspace/", b"/tmp/", b"/var/tmp/", b"/home/")


class Freezer:
    """A cgroup of either version."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._is_v1 = os.path.exists(f"{folder}/freezer.state")

    def set(self, *, frozen: bool) -> bool:
        """False if the sandbox has gone."""
        try:
            if self._is_v1:
                write_file(f"{self._folder}/freezer.state", "FROZEN" if frozen else "THAWED")
            else:
                write_file(f"{self._folder}/cgroup.freeze", str(int(frozen)))
        except FileNotFoundError:
            return False
        return True

    def is_frozen(self) -> bool:
        if self._is_v1:
            return read_file(f"{self._folder}/freezer.state") == b"FROZEN\n"
        return bool(read_counter(f"{self._folder}/cgroup.events", b"frozen"))


class Stopper:
    """Stands in where there is no cgroup. Code can wake itself, but not unnoticed."""

    def __init__(self, first: int) -> None:
        self._first = first
        self._stopped: dict[int, None] = {}
        self._turns: dict[str, list[bytes]] | None = None

    def set(self, *, frozen: bool) -> bool:
        # Parents stop first and go on last, so that a shell does not see its job stopped.
        self._turns = None
        if not frozen:
            while self._stopped:
                _signal(self._stopped.popitem()[0], signal.SIGCONT)
            return True
        for pid in _family_of(self._first):
            if any(_status(it)[:1] not in ([b"T"], [b"Z"]) for it in _names(f"/proc/{pid}/task")):
                self._stopped[pid] = None
                _signal(pid, signal.SIGSTOP)
        self._turns = {}
        return True

    def is_frozen(self) -> bool:
        """Whether no thread has run since this was first found true."""
        if self._turns is None:
            return False
        turns = {}
        for pid in _family_of(self._first):
            for thread in _names(f"/proc/{pid}/task"):
                if _status(thread)[:1] in ([b"R"], [b"S"]):
                    return False
                turns[thread] = (
                    read_file(f"/proc/{thread}/status").partition(b"\nvoluntary_")[2].split()[:4]
                )
        self._turns = self._turns or turns
        return self._turns == turns


class Suspect:
    """The processes of the sandbox that a guard watches, to look into and to hold still."""

    def __init__(self, first: int, freezer: str | None, workspace: str | None = None) -> None:
        self.first = first
        self._stored = (*_STORED, os.fsencode(f"{workspace}/")) if workspace else _STORED
        self.freezer = Freezer(freezer) if freezer else Stopper(first)
        self._cgroup = freezer
        self._killed: set[int] = set()
        self._dying: set[int] = set()

    def processes(self) -> set[int]:
        """Without those that we have killed: what they hold is about to be freed."""
        found = _in_cgroup(self._cgroup) if self._cgroup else set(_family_of(self.first))
        self._killed &= found
        return found - self._killed

    def kill(self, *, spare_first: bool) -> None:
        for _ in range(100):  # If they are not frozen, they fork meanwhile.
            if not (found := self.processes() - {self.first if spare_first else 0}):
                return
            self._killed |= found
            self._dying |= found
            for pid in found:
                _signal(pid, signal.SIGKILL)

    def is_dying(self) -> bool:
        """Until its parent can reap it, which is well after it has left its cgroup."""
        self._dying = {pid for pid in self._dying if _status(pid)[:1] not in ([], [b"Z"])}
        return bool(self._dying)

    def ticks(self) -> int:
        """The processor time that they have had."""
        return sum(sum(map(int, _status(pid)[11:13])) for pid in self.processes())

    def deleted_files(self, devices: set[int] | None) -> tuple[int, bool]:
        """The bytes in files that they keep alive with no name, and whether that is all of them.

        An overlay's files have devices of their own. So with None, all count but those in memory.
        """
        in_memory = _memory_devices(self.first) if devices is None else None
        sizes: dict[int, int] = {}
        unread: set[int] = set()
        is_all = True
        for pid in self.processes():
            # Each thread may have descriptors of its own. The first may have ended.
            threads = [it for it in _names(f"/proc/{pid}/task") if _has_memory(it)]
            for thread in threads:
                try:
                    links = dict.fromkeys(("exe", "cwd"), 0)
                    links |= {f"fd/{fd}": 0 for fd in _names(f"/proc/{thread}/fd")}
                    if thread == threads[0]:
                        links |= _deleted_maps(thread, self._stored, in_memory)
                except PermissionError:
                    # Any process can close itself to all but root. The guest always does, and
                    # keeps no deleted file unless one has been sent to it.
                    is_all &= pid == self.first and not _is_sent_files(thread)
                    continue
                for link, inode in links.items():
                    try:
                        info = os.stat(f"/proc/{thread}/{link}")
                    except PermissionError:  # Only root may follow a mapping.
                        unread.add(inode)
                        continue
                    except (FileNotFoundError, ProcessLookupError):
                        continue
                    is_stored = (
                        info.st_dev in devices if devices else info.st_dev not in (in_memory or ())
                    )
                    if is_stored and not info.st_nlink:
                        sizes[info.st_ino] = charge(info)
                    elif stat.S_ISSOCK(info.st_mode):
                        is_all &= not _is_sent_files(thread, link.removeprefix("fd/"))
        return sum(sizes.values()), is_all and unread <= sizes.keys()


def _in_cgroup(top: str) -> set[int]:
    found: set[int] = set()
    for folder, _, _ in os.walk(top):
        with suppress(OSError), open(f"{folder}/cgroup.procs", "rb") as table:
            found.update(map(int, table))
    return found - {0}


def _family_of(first: int) -> list[int]:
    """Parents come before their children. Orphans pass to the first process of a namespace."""
    children: dict[int, list[int]] = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        if status := _status(pid):
            children.setdefault(int(status[1]), []).append(pid)
    found = [first]
    for pid in found:
        found += children.pop(pid, ())
    return found


def _signal(pid: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, number)


def _status(pid: int | str) -> list[bytes]:
    return read_file(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def _names(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, ProcessLookupError):
        return []


def _is_sent_files(thread: str, *descriptors: str) -> bool:
    """Nothing shows which files are on their way through a socket, but only that some are."""
    with suppress(PermissionError):  # Before Linux 5.14.
        descriptors = descriptors or tuple(_names(f"/proc/{thread}/fdinfo"))
    return any(read_counter(f"/proc/{thread}/fdinfo/{it}", b"scm_fds:") for it in descriptors)


def _has_memory(thread: int | str) -> bool:
    return _status(thread)[20:21] not in ([], [b"0"])


def _memory_devices(first: int) -> set[int]:
    found = set()
    with suppress(OSError):
        with open(linux.libc.memfd_create(b"", 0), "rb") as file:
            found.add(os.fstat(file.fileno()).st_dev)
        found.add(os.stat(f"/proc/{first}/root/dev/shm").st_dev)
    return found


def _deleted_maps(
    thread: str, stored: tuple[bytes, ...], in_memory: set[int] | None
) -> dict[str, int]:
    """The inode of each, by its link."""
    found = {}
    try:
        with open(f"/proc/{thread}/maps", "rb") as table:
            rows = [line.split(None, 5) for line in table if line.endswith(b" (deleted)\n")]
    except (FileNotFoundError, ProcessLookupError):
        return {}
    for span, _, _, device, inode, path in rows:
        number = os.makedev(*(int(it, 16) for it in device.split(b":")))
        if path.startswith(stored) if in_memory is None else number not in in_memory:
            start, end = (int(address, 16) for address in span.split(b"-"))
            found[f"map_files/{start:x}-{end:x}"] = int(inode)
    return found
