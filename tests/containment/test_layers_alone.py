"""Each layer of the boundary, read from inside. In an attack, one would cover for another.

Nothing here relies on a layer to be harmless, so scripts/switch-off can run it with one off.
"""

import os
from pathlib import Path

import pytest
from support import cgroups_of, eventually, python_output

import fumehood
from fumehood import Script
from fumehood.shared.linux import read_file

native = pytest.mark.backends("native")
SCRATCH = {"/workspace", "/tmp", "/dev/shm", "/home/sandbox"}
MEMORY = ("memory.max", "memory.limit_in_bytes")
SWAP = ("memory.swap.max", "memory.memsw.limit_in_bytes")
CPU = ("cpu.max", "cpu.cfs_quota_us")
# A process can be under 16 sets of rules, so the room that is left tells how many it has.
LANDLOCK_ROOM = """
import ctypes, struct
libc, room = ctypes.CDLL(None), 0
libc.prctl(38, 1, 0, 0, 0)
rules = libc.syscall(444, struct.pack("Q", 1), ctypes.c_long(8), 0)
while room < 99 and libc.syscall(446, rules, 0) == 0:
    room += 1
print(room)
"""


@pytest.fixture(scope="module")
def box(options):
    with fumehood.Sandbox(**options) as sandbox:
        yield sandbox


@pytest.mark.backends("native", "docker")
def test_no_namespace_is_shared_with_the_host_or_a_neighbour(box, options, backend):
    kinds = ["cgroup", "ipc", "mnt", "net", "pid", "uts", *["user"] * (backend == "native")]
    paths = [f"/proc/self/ns/{kind}" for kind in kinds]
    with fumehood.Sandbox(**options) as neighbour:
        found = [
            name for it in (box, neighbour) for name in it.exec(["readlink", *paths]).stdout.split()
        ]
    assert len({*found, *map(os.readlink, paths)}) == 3 * len(kinds)


@pytest.mark.backends("native", "docker", "gvisor", "runsc")
def test_the_filter_is_ours(box, options):
    """An engine's own filter allows ptrace. No process has this id."""
    code = """if 1:
        import ctypes, errno
        ctypes.CDLL(None, use_errno=True).ptrace(2, 0x3FFFFFFF, None, None)
        print(errno.errorcode[ctypes.get_errno()])
    """
    assert box.exec(Script(code)).stdout == "EPERM\n"
    assert fumehood.run(code, **options, syscalls=["ptrace"]).stdout == "ESRCH\n"


@pytest.mark.backends("native", "docker", "gvisor")
def test_a_crash_cannot_start_the_hosts_core_handler(box):
    code = "import resource; print(max(resource.getrlimit(resource.RLIMIT_CORE)))"
    assert box.exec(Script(code)).stdout in ("0\n", "1\n")


@native
def test_no_mount_honours_setuid_and_only_scratch_takes_files(box):
    rows = (line.split() for line in box.exec("cat /proc/self/mountinfo").stdout.splitlines())
    flags = {row[4]: set(row[5].split(",")) for row in rows}
    assert {path for path in flags if "rw" in flags[path]} == {*SCRATCH, "/proc", "/dev/pts"}
    assert [path for path in flags if "nosuid" not in flags[path]] == []
    assert [path for path in SCRATCH if "nodev" not in flags[path]] == []


@native
def test_landlock_is_on_where_it_is_claimed(box):
    inside, outside = int(box.exec(Script(LANDLOCK_ROOM)).stdout), int(python_output(LANDLOCK_ROOM))
    assert outside - inside == ("Landlock" in box.protections["files"].by)


@native
def test_the_cgroups_hold_the_limits_that_were_asked_for(box, options):
    if not ("affinity" not in box.protections["cpus"].by and box.protections["memory"].enforced):
        pytest.skip("this user has no cgroups")

    def limits(**given):
        """Of the cgroups that a new sandbox's code is in, by the file's name."""
        with fumehood.Sandbox(**options, **given) as sandbox:
            sandbox.spawn(["sleep", mark := f"600.{os.getpid()}"])
            found = {}
            for folder in eventually(lambda: cgroups_running(f"sleep\0{mark}\0".encode())):
                for name in (*MEMORY, *SWAP, *CPU):
                    # The code's own cgroup may leave a limit to the sandbox's, above it.
                    words = (read_file(f"{it}/{name}").split() for it in (folder, folder.parent))
                    if numbers := [int(it[0]) for it in words if it and it[0].isdigit()]:
                        found[name] = min(numbers)
            return found

    for cpus, memory in ((0.37, 77 << 20), (0.61, 99 << 20)):
        found = limits(cpus=cpus, memory=memory)
        assert [found[name] for name in CPU if name in found] == [round(cpus * 100_000)]
        assert [found[name] for name in MEMORY if name in found] == [memory]
        swap = [found[name] for name in SWAP if name in found]
        # Only a kernel that keeps no account of swap may set no limit on it.
        accounts = any(Path(it, name).exists() for it in cgroups_of(os.getpid()) for name in SWAP)
        assert swap == ([0 if SWAP[0] in found else memory] if accounts else [])


def cgroups_running(command):
    return [
        Path(folder)
        for folder in cgroups_of(os.getpid())
        for pid in read_file(f"{folder}/cgroup.procs").decode().split()
        if read_file(f"/proc/{pid}/cmdline") == command
    ]
