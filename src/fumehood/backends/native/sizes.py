"""Made-up files of /sys and /proc, by which programs that size themselves find the limits."""

from __future__ import annotations

import os

from ...shared.linux import read_file

CPUINFO = "/sys/devices/system/cpu/cpuinfo"
FOR_NODE = "/sys/devices/system/cpu/cores.cjs"
CGROUP = "/sys/fs/cgroup"
FOLDERS = (f"{CGROUP}/memory", f"{CGROUP}/cpu", "/sys/class/power_supply")
# On version 2, /proc/self/cgroup puts the code beside the guest, in "/../code".
LINKS = {"/sys/fs/code": "cgroup"}
_MEMORY = ("MemTotal", "MemFree", "MemAvailable")
_NONE = "Buffers Cached SwapCached Active Inactive SwapTotal SwapFree Shmem Slab SReclaimable"
# Node counts by its CPU affinity and /proc/stat, which are the host's so that it can use any core.
_NODE = """\
const os = require("os"), { availableParallelism, cpus } = os;
if (availableParallelism) os.availableParallelism = () => Math.min(availableParallelism(), CORES);
os.cpus = () => cpus().slice(0, CORES);
"""


def variables(cores: int) -> dict[str, str]:
    """For the runtimes that ask only for their CPU affinity."""
    if cores >= len(os.sched_getaffinity(0)):
        return {}
    counts = dict.fromkeys(("GOMAXPROCS", "PYTHON_CPU_COUNT"), str(cores))
    return counts | {"NODE_OPTIONS": f"--require {FOR_NODE}"}


def cpu_files(cores: int) -> dict[str, str]:
    """The code runs on any core, so what is `possible` stays true: programs index by that."""
    folder, cores = os.path.dirname(CPUINFO), min(cores, len(os.sched_getaffinity(0)))
    online = f"0-{cores - 1}\n" if cores > 1 else "0\n"
    text, one_package = "", {b"physical id": 0, b"siblings": cores, b"cpu cores": cores}
    with open("/proc/cpuinfo", "rb") as table:
        while text.count("\n\n") < cores and (line := table.readline()):
            name = line.partition(b":")[0]
            if name.strip() in one_package:
                line = b"%s: %d\n" % (name, one_package[name.strip()])
            text += line.decode(errors="replace")
    files = {
        "online": online,
        "present": online,
        "possible": read_file(f"{folder}/possible").decode() or online,
        "cpuinfo": text,
        os.path.basename(FOR_NODE): _NODE.replace("CORES", str(cores)),
    }
    return {f"{folder}/{name}": text for name, text in files.items()}


def cgroup_marks() -> list[str]:
    """On version 1, the JVM reads no limit unless these hierarchies are mounted too."""
    paths = (f"{CGROUP}/{name}/cgroup.clone_children" for name in ("cpuset", "cpuacct"))
    return [path for path in paths if os.path.exists(path) and os.path.realpath(path) == path]


def meminfo(memory: int) -> str:
    sizes = dict.fromkeys(_MEMORY, memory >> 10) | dict.fromkeys(_NONE.split(), 0)
    return "".join(f"{name + ':':<15} {size:>8} kB\n" for name, size in sizes.items())
