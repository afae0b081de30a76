"""What a container sees of itself before the guest starts: the kernel's word, not the engine's."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

MARK, END = b"+", b"\0.\0"
LONGEST = 64 << 10

_LARGEST_PAGE = 64 << 10  # The kernel rounds a limit on memory down to whole pages.
# The first row is cgroup v2's.
_FILES = (
    *("memory.max", "memory.swap.max", "cpu.max", "pids.max"),
    *("memory/memory.limit_in_bytes", "memory/memory.memsw.limit_in_bytes"),
    *("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us", "pids/pids.max"),
)
# It goes before the bootstrap. Only gVisor lets a process with no capability read a boot log.
_PROGRAM = r"""
import sys
sys.path[:] = filter(None, sys.path)
def look(files, planned, asks_kernel):
    import os
    def read(path):
        try:
            with open(path, "rb") as file:
                return file.read()
        except OSError:
            return b""
    log, strays, kernels = b"", [], (b"/proc/", b"/sys/", b"/dev/")
    if asks_kernel:
        import ctypes
        log = ctypes.create_string_buffer(8192)
        ctypes.CDLL(None).klogctl(3, log, 8191)
        log = log.value[:80]
    if planned:
        planned = set(os.fsencode(os.path.realpath(path)) for path in planned)
        for row in read("/proc/self/mounts").splitlines() or [b"- unknown"]:
            path = row.split(b" ")[1].decode("unicode_escape").encode("latin-1")
            if path not in planned and not (path + b"/").startswith(kernels):
                strays.append(path)
    seen = [os.uname().release.encode(), log, b", ".join(strays)[:200]]
    seen += [read("/sys/fs/cgroup/" + name).strip() for name in files]
    seen = b"+" + b"\0".join(seen) + b"\0.\0"
    while seen:
        seen = seen[os.write(1, seen):]
"""


def program(planned: Iterable[str], *, asks_kernel: bool) -> str:
    """With `planned` mount points, it also looks for others."""
    return f"{_PROGRAM}look({_FILES!a}, {sorted(planned)!a}, {asks_kernel})\n"


@dataclass(frozen=True)
class Sight:
    """It is only as true as the Python that told it."""

    release: str
    is_gvisor: bool
    strays: str
    """The mount points that were not planned."""
    cgroup: Mapping[str, str]

    @classmethod
    def parse(cls, data: bytes) -> "Sight | None":
        fields = data[1:].decode(errors="replace").split("\0")[:-2]
        if not (data.startswith(MARK) and data.endswith(END) and len(fields) == 3 + len(_FILES)):
            return None
        release, log, strays, *numbers = fields
        return cls(
            release, "Starting gVisor" in log, strays, dict(zip(_FILES, numbers, strict=True))
        )

    def limits(self, asked: Mapping[str, int]) -> frozenset[str]:
        """Which of the engine's fields in `asked` its cgroup has. Another value is not its own."""
        memory, swap, cpu, pids, memory_v1, both_v1, quota_v1, period_v1, pids_v1 = (
            self.cgroup.get(name, "") for name in _FILES
        )

        def is_memory(text: str) -> bool:
            return text.isdecimal() and 0 <= asked.get("Memory", 0) - int(text[:30]) < _LARGEST_PAGE

        share = f"{asked.get('CpuQuota')} {asked.get('CpuPeriod')}"
        holds = {
            "memory": is_memory(memory or memory_v1),
            "swap": swap == "0" or is_memory(both_v1),
            "cpus": share in (cpu, f"{quota_v1} {period_v1}"),
            "pids": (pids or pids_v1) == str(asked.get("PidsLimit")),
        }
        return frozenset(filter(holds.get, holds))
