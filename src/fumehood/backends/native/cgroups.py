"""Control groups for native sandboxes, on version 2, version 1 or a mix of both.

fumehood-OWNER-N/       one monitor's
  SANDBOX/              the limits, plus room for the guest
    guest/              on version 2 only, where a cgroup with children holds no processes
    code/               the limits themselves, so that the code cannot starve the guest
"""

from __future__ import annotations

import errno
import os

from ...shared.linux import read_file, write_file

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

PREFIX = "fumehood-"
CONTROLLERS = ("memory", "pids", "cpu")
# These set no limit. Version 2 has them in every cgroup; version 1 makes controllers of them.
_BUILT_IN = ("freezer", "cpuacct")

_GUEST_MEMORY = 32 << 20
_GUEST_TASKS = 16  # So that a command can still start, and clean up, when `pids` is used up.
_CPU_PERIOD = 100_000  # Microseconds; the kernel's default.


class Hierarchy:
    """A monitor's cgroup in one hierarchy, and the controllers that it can use there."""

    def __init__(self, path: str, version: int, controllers: list[str]) -> None:
        self.path, self.version, self.controllers = path, version, controllers
        sizing = [name for name in controllers if name in ("memory", "cpu")]
        self.shown_at = None if not sizing else f"/{sizing[0]}" if version == 1 else ""
        """Where, below /sys/fs/cgroup, the code may read its own limits."""

    def counters(self) -> dict[str, tuple[str, str, bytes]]:
        """For each limit: this folder, the file under a sandbox's that counts hits, and its key."""
        memory = "memory.events" if self.version == 2 else "memory.oom_control"
        known = {"memory": (memory, b"oom_kill"), "pids": ("pids.events", b"max")}
        return {name: (self.path, *known[name]) for name in self.controllers if name in known}

    def create(self, name: str, limits: dict[str, Any]) -> tuple[str, str | None]:
        """Return the files through which the guest, and then the code, enter their cgroups."""
        outer = f"{self.path}/{name}"
        os.mkdir(outer)
        if self.version == 1 and set(self.controllers) <= set(_BUILT_IN):
            return f"{outer}/tasks", None
        self._limit(outer, limits["memory"] + _GUEST_MEMORY, limits["pids"] + _GUEST_TASKS)
        self._limit_cpu(outer, limits["cpus"])
        if self.version == 2:
            _enable(outer, [name for name in self.controllers if name in CONTROLLERS])
            os.mkdir(f"{outer}/guest")
            guest, code = f"{outer}/guest/cgroup.procs", f"{outer}/code/cgroup.procs"
        else:
            # Unlike cgroup.procs, this takes no machine-wide lock, which can cost 20 ms.
            guest, code = f"{outer}/tasks", f"{outer}/code/tasks"
        os.mkdir(f"{outer}/code")
        self._limit(f"{outer}/code", limits["memory"], limits["pids"])
        self._limit_cpu(f"{outer}/code", limits["cpus"])  # Only for programs to read.
        return guest, code

    def remove(self, name: str) -> bool:
        """Undo `create`, without listing each cgroup's many files. False if a process is left."""
        for below in ("/guest", "/code", "")[self.version == 1 :]:
            try:
                os.rmdir(f"{self.path}/{name}{below}")
            except FileNotFoundError:
                pass
            except OSError:
                return remove(f"{self.path}/{name}")
        return True

    def _limit(self, path: str, memory: int, tasks: int) -> None:
        if "pids" in self.controllers:
            write_file(f"{path}/pids.max", str(tasks))
        if "memory" in self.controllers and self.version == 2:
            write_file(f"{path}/memory.max", str(memory))
            _write_if_present(f"{path}/memory.swap.max", "0")
        elif "memory" in self.controllers:
            write_file(f"{path}/memory.limit_in_bytes", str(memory))
            _write_if_present(f"{path}/memory.memsw.limit_in_bytes", str(memory))

    def _limit_cpu(self, path: str, cpus: float) -> None:
        if "cpu" not in self.controllers:
            return
        quota = max(1000, round(cpus * _CPU_PERIOD))
        if self.version == 2:
            write_file(f"{path}/cpu.max", f"{quota} {_CPU_PERIOD}")
            return
        try:
            write_file(f"{path}/cpu.cfs_quota_us", str(quota))
        except OSError as error:
            if error.errno != errno.EINVAL:  # That means a cgroup above allows even less.
                raise


def change(outer: str, version: int, name: str, old: float, new: float) -> bool:
    """Set one limit of a live sandbox. Returns whether the kernel then shows it."""
    if name == "cpus":
        quota = str(max(1000, round(new * _CPU_PERIOD)))
        files = ["cpu.max" if version == 2 else "cpu.cfs_quota_us"]
        values = [quota, quota]
    elif name == "pids":
        files, values = ["pids.max"], [str(new + _GUEST_TASKS), str(new)]
    elif new > old:  # With less memory, the kernel would kill what is running.
        swap = [it for it in ["memory.memsw.limit_in_bytes"] if os.path.exists(f"{outer}/{it}")]
        files = ["memory.max"] if version == 2 else [*swap, "memory.limit_in_bytes"]
        new -= new % os.sysconf("SC_PAGE_SIZE")
        values = [str(new + _GUEST_MEMORY), str(new)]
    else:
        return False
    # Version 1 lets no cgroup have more than the one above it.
    steps = [(outer, values[0]), (f"{outer}/code", values[1])][:: 1 if new > old else -1]
    try:
        for path, value in ((f"{folder}/{it}", value) for folder, value in steps for it in files):
            write_file(path, value)
            if read_file(path).split()[:1] != [value.encode()]:
                return False
    except OSError:
        return False
    return True


def set_up(name: str, *, delegated: bool) -> list[Hierarchy]:
    """Make a cgroup called `name` wherever we may. `delegated`: ours was made for us alone."""
    made = []
    for version, mount, own, controllers in of_process("self"):
        try:
            parent = own if version == 1 else _parent_with_controllers(mount, own, delegated)
            if parent is None or not (
                version == 2 or set(controllers) & {*CONTROLLERS, *_BUILT_IN}
            ):
                continue
            path = f"{parent}/{name}"
            os.mkdir(path)
        except OSError:
            continue
        try:
            made.append(Hierarchy(path, version, _usable(path, version, controllers)))
        except OSError:
            remove(path)
    return made


def remove(path: str) -> bool:
    """Remove a cgroup and those below it. False if a process is still leaving."""
    try:
        with os.scandir(path) as entries:
            below = [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
        if all([remove(child) for child in below]):  # noqa: C419 - try every one
            os.rmdir(path)
            return True
    except FileNotFoundError:
        return True
    except OSError:
        pass
    return False


def let_die(path: str) -> None:
    """Version 1 delivers no signal to a frozen process, not even SIGKILL."""
    try:
        write_file(f"{path}/freezer.state", "THAWED")
    except OSError:
        pass


def mounts() -> list[tuple[int, str, str, list[str]]]:
    """Each mounted hierarchy: version, mount point, the cgroup at its top, and its options."""
    found = []
    with open("/proc/self/mountinfo", "rb") as table:
        for line in table:
            before, _, after = os.fsdecode(line).partition(" - ")
            if after.startswith(("cgroup ", "cgroup2 ")):
                top, point = before.split()[3:5]
                version = 2 if after.startswith("cgroup2") else 1
                found.append((version, point, top, after.split()[2].split(",")))
    return found


def of_process(pid: int | str) -> list[tuple[int, str, str, list[str]]]:
    """Each of its cgroups: version, mount point, folder and controllers."""
    found = []
    mounted = mounts()
    for line in os.fsdecode(read_file(f"/proc/{pid}/cgroup")).splitlines():
        _, names, path = line.split(":", 2)
        for version, point, top, options in mounted:
            same = version == 1 and names.split(",")[0] in options if names else version == 2
            if same and f"{path}/".startswith(f"{top.rstrip('/')}/"):
                own = os.path.normpath(f"{point}/{path[len(top) :]}")
                found.append((version, point, own, names.split(",")))
                break
    return found


def _parent_with_controllers(mount: str, own: str, delegated: bool) -> str | None:
    """Version 2 gives controllers only to the children of a cgroup that holds no process."""
    if delegated and read_file(f"{own}/cgroup.procs").split() == [b"%d" % os.getpid()]:
        os.mkdir(f"{own}/monitor")
        write_file(f"{own}/monitor/cgroup.procs", "0")
        _enable(own, _listed(f"{own}/cgroup.controllers"))
    while own.startswith(mount):
        if _listed(f"{own}/cgroup.subtree_control") and os.access(f"{own}/cgroup.procs", os.W_OK):
            return own
        own = os.path.dirname(own)
    # With no init system that does it, no controller is on yet. Only the machine's root cgroup,
    # which has no type, may both hold processes and hand controllers down.
    if not os.path.exists(f"{mount}/cgroup.type"):
        for name in _listed(f"{mount}/cgroup.controllers"):
            try:
                _enable(mount, [name])
            except OSError:
                pass  # We are not root, or real-time processes rule out `cpu`.
        if _listed(f"{mount}/cgroup.subtree_control"):
            return mount
    return None


def _usable(path: str, version: int, controllers: list[str]) -> list[str]:
    if version == 2:
        controllers = _listed(f"{path}/cgroup.controllers")
        _enable(path, controllers)
        controllers += _BUILT_IN
    elif "memory" in controllers:
        write_file(f"{path}/memory.swappiness", "0")
        write_file(f"{path}/memory.oom_control", "0")  # Else inherited: a hog would hang, not die.
    can_limit_cpu = any(os.path.exists(f"{path}/cpu.{file}") for file in ("max", "cfs_quota_us"))
    return [
        name
        for name in (*CONTROLLERS, *_BUILT_IN)
        if name in controllers and (name != "cpu" or can_limit_cpu)
    ]


def _listed(path: str) -> list[str]:
    return [name for name in read_file(path).decode().split() if name in CONTROLLERS]


def _enable(path: str, controllers: list[str]) -> None:
    if controllers:
        write_file(f"{path}/cgroup.subtree_control", " ".join(f"+{name}" for name in controllers))


def _write_if_present(path: str, text: str) -> None:
    try:
        write_file(path, text)
    except FileNotFoundError:
        pass  # The kernel does not account swap.
