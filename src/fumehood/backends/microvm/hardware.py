"""What a machine is made of, and the command line that has QEMU build it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fumehood.backends.microvm import host

_SECCOMP = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"
_CPUS = {
    "kvm": ("kvm", "host"),
    # What common wheels need. Wider vectors are slower to emulate than to do without.
    "emulation": ("tcg,tb-size=256", "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+aes,+rdrand"),
}


@dataclass(frozen=True)
class Shape:
    """The hardware. A saved machine runs again only on the same."""

    accelerator: str
    memory: int
    cpus: int
    disk: int
    """The size of the data disk, or 0 for none."""


@dataclass(frozen=True)
class Boot:
    """The files that a machine starts from."""

    kernel: Path
    initramfs: Path | None


def shown(shape: Shape, boot: Boot | None) -> dict[str, str]:
    """All that QEMU can see of the host, by its place in the jail."""
    paths = [*host.qemu_files(), "/dev/null", "/dev/urandom"]
    places = {path: path for path in paths + ["/dev/kvm"] * (shape.accelerator == "kvm")}
    if boot:
        places["/kernel"] = str(boot.kernel)
    if boot and boot.initramfs:
        places["/initramfs"] = str(boot.initramfs)
    return places


def command(
    shape: Shape, boot: Boot | None, fds: dict[str, int], disks: Sequence[int]
) -> list[str]:
    accelerator, cpu = _CPUS[shape.accelerator]
    words = f"""
        -machine microvm,rtc=on,pcie=off,usb=off -accel {accelerator} -cpu {cpu}
        -smp {shape.cpus} -m {shape.memory >> 20} -sandbox {_SECCOMP}
        -nodefaults -no-user-config -display none -nic none -no-reboot -serial stdio
        -chardev socket,id=monitor,fd={fds["monitor"]} -mon monitor,mode=control
        -global virtio-mmio.force-legacy=false
    """
    for number, fd in enumerate(disks):
        writable = shape.disk and fd == disks[-1]
        access = "read-only=off,discard=unmap" if writable else "read-only=on"
        source = f"file.driver=file,file.locking=off,file.filename=/dev/fdset/{number}"
        words += f" -add-fd fd={fd},set={number}"
        words += f" -blockdev raw,node-name=d{number},{access},{source}"
        words += f" -device virtio-blk-device,drive=d{number}"
    words += " -device virtio-serial-device,max_ports=3"
    for number, name in enumerate(("control", "stream"), 1):
        words += f" -chardev socket,id={name},fd={fds[name]}"
        words += f" -device virtserialport,chardev={name},nr={number}"
    argv = [host.program("qemu"), *words.split()]
    if boot is None:
        return [*argv, "-incoming", f"fd:{fds['incoming']}"]
    argv += ["-kernel", "/kernel", "-append", _kernel_options(shape)]
    return argv + ["-initrd", "/initramfs"] * bool(boot.initramfs)


def _kernel_options(shape: Shape) -> str:
    options = "console=ttyS0 quiet panic=-1 oops=panic reboot=t no_timer_check cryptomgr.notests"
    if shape.accelerator == "emulation":
        # An emulated CPU does not speculate. On a busy host the kernel fails to measure its
        # clock, and hangs; it is the host's clock.
        options += f" mitigations=off tsc=reliable tsc_early_khz={host.clock_khz()}"
    return options
