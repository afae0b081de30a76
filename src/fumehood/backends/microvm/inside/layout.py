"""The file systems and cgroups of the machine, and the root that the sandbox gets."""

from __future__ import annotations

import fcntl
import os
import resource
import stat
import struct
from _socket import AF_INET, SOCK_DGRAM, inet_aton, socket

from ....shared import linux
from ...native import folders, kernel
from ...native.kernel import NO_DEVICES, NO_EXEC, NO_SETUID, READ_ONLY

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

HOME = "/home/sandbox"
CGROUP = "/sys/fs/cgroup/sandbox"
ROOT = "/dev/.root"
FALLBACK = "/.fumehood/host"
FALLBACK_PYTHON = "/.fumehood/bin/python3"
# With an engine inside, the guest's listeners need addresses that a container can reach, so not
# 127.*. This range is reserved for tests of networks.
OUTSIDE = "198.18"
INERT = NO_SETUID | NO_DEVICES | NO_EXEC

_VOLUME = "/dev/.volume"
_BIND, _REMOUNT = 4096, 32
_DEVICES = {"null": (1, 3), "zero": (1, 5), "full": (1, 7), "random": (1, 8), "urandom": (1, 9)}
_DEVICE_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}
_SETTINGS = {
    "kernel/hostname": "sandbox",
    "kernel/dmesg_restrict": "1",
    "fs/protected_hardlinks": "1",
    "fs/protected_symlinks": "1",
    "net/ipv4/ip_unprivileged_port_start": "0",
    # So that a flush to disk is never long.
    "vm/dirty_bytes": str(64 << 20),
    "vm/dirty_background_bytes": str(16 << 20),
}
_GUEST_MEMORY = 32 << 20
_GUEST_TASKS = 16
_BLOCKS_TO_START = 128  # For the guest's certificates, and a script that makes room.
_CPU_PERIOD = 100_000  # Microseconds.


def prepare_machine(docker: bool) -> None:
    """All that is the same for every sandbox. Our own root is the image under a layer in memory."""
    os.umask(0o022)
    resource.setrlimit(resource.RLIMIT_NOFILE, (65536, 1 << 20))
    resource.setrlimit(resource.RLIMIT_NPROC, (-1, -1))
    for name, value in _SETTINGS.items():
        linux.write_file(f"/proc/sys/{name}", value)
    kernel.raise_loopback()
    if docker:
        _add_to_loopback(f"{OUTSIDE}.0.1", "255.255.0.0")

    kernel.mount("sysfs", "/sys", INERT)
    try:  # Without this option, each job waits some 20 ms to enter its cgroup.
        kernel.mount("cgroup2", "/sys/fs/cgroup", INERT, "favordynmods")
    except OSError:
        kernel.mount("cgroup2", "/sys/fs/cgroup", INERT)
    for folder in ("", "/guest", "/code"):
        os.mkdir(CGROUP + folder)
    for folder in ("/sys/fs/cgroup", CGROUP):
        hand_down_controllers(folder)

    for folder in ("/workspace", HOME, "/tmp", "/etc", "/run", "/var", ROOT, _VOLUME, "/dev/.own"):
        os.makedirs(folder, exist_ok=True)
    replace_file("/etc/hostname", "sandbox\n")
    replace_file("/etc/hosts", "127.0.0.1 localhost sandbox\n::1 localhost\n")
    replace_file("/etc/resolv.conf", f"nameserver {f'{OUTSIDE}.0.1' if docker else '127.0.0.1'}\n")
    _make_devices("/dev/.own")
    for folder in ("/tmp", HOME):  # Some libraries write a cache as they load.
        kernel.mount("tmpfs", folder, NO_SETUID | NO_DEVICES, "size=64m")


def build_root(terms: dict[str, Any], user: tuple[int, int], home: str) -> None:
    """Put every writable folder on one volume, so that one cap covers them all."""
    flags = NO_SETUID | NO_DEVICES | (0 if terms["executable"] else NO_EXEC)
    os.makedirs(home, exist_ok=True)
    if not terms["has_disk"]:
        kernel.mount("tmpfs", _VOLUME, flags, _capped(terms["disk"]))
        _assemble(terms, user, home, flags)
        return
    disk = max(name for name in os.listdir("/dev") if name.startswith("vd"))[:3]
    _mount(f"/dev/{disk}", _VOLUME, "ext4", 0, "noinit_itable,discard")
    # A sandbox that has filled its disk must start again, so we borrow the file system's reserve.
    reserve = int(linux.read_file(setting := f"/sys/fs/ext4/{disk}/reserved_clusters"))
    linux.write_file(setting, "0")
    folders.remove(f"{_VOLUME}/tmp")
    _assemble(terms, user, home, flags)
    spare = max(0, os.statvfs(_VOLUME).f_bavail - _BLOCKS_TO_START)
    linux.write_file(setting, str(min(reserve, spare)))


def _assemble(terms: dict[str, Any], user: tuple[int, int], home: str, flags: int) -> None:
    if terms["readonly_root"]:
        show("/", ROOT, READ_ONLY | NO_SETUID | NO_DEVICES)
    else:
        layers = f"lowerdir=/,upperdir={kept('root')},workdir={kept('work')}"
        kernel.mount("overlay", ROOT, 0 if terms["docker"] else NO_SETUID | NO_DEVICES, layers)

    show("/dev/.own", f"{ROOT}/dev")
    if os.path.ismount(FALLBACK):
        show(FALLBACK, ROOT + FALLBACK)
    for path in terms["seeded"]:
        if not os.listdir(own := kept(path[1:], user)):
            folders.Copier(terms["disk"]).copy(ROOT + path, own)
    show(kept("workspace", user), f"{ROOT}/workspace", flags)
    show(kept("home", user), ROOT + home, flags)
    show(kept("tmp"), f"{ROOT}/tmp", flags)
    if terms["has_disk"]:
        kernel.mount("tmpfs", f"{ROOT}/dev/shm", flags, _capped(terms["memory"] // 4))
    else:
        show(kept("shm"), f"{ROOT}/dev/shm", flags)
    for path in ("/tmp", "/dev/shm"):
        os.chmod(ROOT + path, 0o1777)
    if terms["docker"]:  # What an engine left here at its last run would keep it from starting.
        kernel.mount("tmpfs", f"{ROOT}/run", NO_SETUID | NO_DEVICES, "mode=755,size=64m")


def kept(name: str, owner: tuple[int, int] = (0, 0)) -> str:
    """A folder of the volume, made if it is missing."""
    path = f"{_VOLUME}/{name}"
    if not os.path.lexists(path):
        os.mkdir(path, 0o755)
        os.chown(path, *owner)
    return path


def show(source: str, target: str, flags: int = 0) -> None:
    """Bind one mount, without those under it."""
    _mount(source, target, "", _BIND)
    if flags:
        _mount("", target, "", _BIND | _REMOUNT | flags)


def make_cgroups(terms: dict[str, Any]) -> tuple[str, str]:
    """Set the limits. Return the files through which the guest, and then the code, enter."""
    for folder, memory, tasks in ((CGROUP, _GUEST_MEMORY, _GUEST_TASKS), (f"{CGROUP}/code", 0, 0)):
        linux.write_file(f"{folder}/memory.max", str(terms["memory"] + memory))
        linux.write_file(f"{folder}/pids.max", str(terms["pids"] + tasks))
    if terms["cpus"] < (os.cpu_count() or 1):
        quota = max(1000, round(terms["cpus"] * _CPU_PERIOD))
        linux.write_file(f"{CGROUP}/cpu.max", f"{quota} {_CPU_PERIOD}")
    return f"{CGROUP}/guest/cgroup.procs", f"{CGROUP}/code/cgroup.procs"


def hand_down_controllers(folder: str) -> None:
    linux.write_file(f"{folder}/cgroup.subtree_control", "+memory +pids +cpu")


def replace_file(path: str, text: str, mode: int = 0o644) -> None:
    if os.path.lexists(path):
        os.unlink(path)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
        file.write(text.encode())


def _capped(size: int) -> str:
    return f"mode=755,size={size},nr_inodes={max(size // 8192, 1024)}"


def _mount(source: str, target: str, kind: str, flags: int, options: str = "") -> None:
    names = map(os.fsencode, (source, target, kind))
    linux.checked(linux.libc.mount(*names, flags, options.encode()), f"mounting {target}")


def _make_devices(folder: str) -> None:
    """The sandbox's /dev, which has no disk and no port."""
    kernel.mount("tmpfs", folder, NO_SETUID | NO_EXEC, "mode=755,size=64k")
    for name, numbers in {**_DEVICES, "tty": (5, 0)}.items():
        os.mknod(f"{folder}/{name}", stat.S_IFCHR, os.makedev(*numbers))
        os.chmod(f"{folder}/{name}", 0o666)
    for name, target in _DEVICE_LINKS.items():
        os.symlink(target, f"{folder}/{name}")
    for name in ("pts", "shm"):
        os.mkdir(f"{folder}/{name}")
    _mount("", folder, "", _BIND | _REMOUNT | READ_ONLY | NO_SETUID | NO_EXEC)


def _add_to_loopback(address: str, mask: str) -> None:
    """On loopback, this makes every address under the mask the machine's own."""
    probe = socket(AF_INET, SOCK_DGRAM)
    for request, value in ((0x8916, address), (0x891C, mask)):
        fcntl.ioctl(probe, request, struct.pack("16sH2x4s16x", b"lo:1", AF_INET, inet_aton(value)))
    probe.close()
