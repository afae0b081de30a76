"""Gets a machine to where its first process awaits orders: by a boot, or from a saved one.

A machine is saved before it has had any order, file or secret of a sandbox's, or any disk that
one has written. Even so, owners never share one: its copies have one kernel layout.
"""

import os
import shutil
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fumehood.backends import launch
from fumehood.backends.microvm import host, initramfs, plan
from fumehood.backends.microvm.hardware import Boot, Shape
from fumehood.backends.microvm.kernels import Kernel
from fumehood.backends.microvm.qemu import Qemu
from fumehood.backends.microvm.roots import Root
from fumehood.errors import BackendUnavailable
from fumehood.options import Options
from fumehood.storage.kinds import MICROVM_PROBES, MICROVM_SAVED
from fumehood.storage.layers import FACTS, Kind, id_for, read_json
from fumehood.tasks import in_thread

BOOT_SECONDS = {"kvm": 60.0, "emulation": 240.0}
PROBE_SECONDS = 10.0
SAVED_SECONDS = 3600

_RETRY_KVM_SECONDS = 600
_PACKAGE = Path(__file__).parents[2]
_MODULES = (
    *(f"backends.microvm.inside.{name}" for name in ("init", "layout", "confine", "engine")),
    *(f"backends.native.{name}" for name in ("kernel", "folders")),
)
_CHECK_KERNEL = "check `kernel` and `image`"


@dataclass(frozen=True)
class Recipe:
    """All that decides what a machine is like once it has booted."""

    options: Options
    kernel: Kernel
    root: Root
    shape: Shape


async def cold(recipe: Recipe, disks: Sequence[int]) -> Qemu:
    options, root = recipe.options, recipe.root
    environment = plan.environment(options, root)
    archive = await in_thread(
        lambda: initramfs.build(recipe.kernel, root, environment, options.docker)
    )
    setup = {"preload": list(options.preload), "docker": options.docker}
    with MICROVM_SAVED.draft() as draft:
        qemu = Qemu(recipe.shape, _lay_out(draft.path, recipe.kernel, archive), disks)
        async with qemu.starting(BOOT_SECONDS[options.accelerator], _CHECK_KERNEL):
            await qemu.control.receive()  # Its port is open.
            await qemu.control.send(launch.payload(setup, _MODULES[0], _MODULES))
            await qemu.control.receive()
    return qemu


async def warm(recipe: Recipe, disks: Sequence[int]) -> Qemu:
    """From the saved machine, which is made first if there is none."""
    name = _name_of(recipe, disks[: len(recipe.root.disks)])

    async def save(folder: Path) -> None:
        with tempfile.TemporaryFile(dir=folder) as blank, (folder / "state").open("wb") as file:
            blank.truncate(recipe.shape.disk)
            qemu = await cold(recipe, [*disks[:-1], blank.fileno()] if recipe.shape.disk else disks)
            async with qemu.starting(BOOT_SECONDS[recipe.shape.accelerator], _CHECK_KERNEL):
                await qemu.command("stop")
                await qemu.save(file)
            await qemu.kill()

    async def start() -> Qemu:
        layer = await MICROVM_SAVED.once(name, save)
        try:
            return await resume(layer.path / "state", recipe.shape, disks)
        finally:
            layer.release()

    _expire(MICROVM_SAVED, name, SAVED_SECONDS)
    was_there = (MICROVM_SAVED.folder / name).exists()
    try:
        return await start()
    except (BackendUnavailable, FileNotFoundError):
        MICROVM_SAVED.remove(name)
        if not was_there:
            raise
    # It was damaged, or removed just now. Nothing has run, so the disks are as they were.
    return await start()


def _expire(kind: Kind, name: str, seconds: float) -> None:
    """By its age, however much it has been used."""
    place = kind.folder / name
    if place.exists() and not 0 <= time.time() - read_json(place / FACTS).get("made", 0) < seconds:
        kind.remove(name)


async def resume(state: Path, shape: Shape, disks: Sequence[int]) -> Qemu:
    with state.open("rb") as file:
        qemu = Qemu(shape, None, disks)
        remedy = "a saved machine runs again only on the QEMU and the CPU that saved it"
        async with qemu.starting(BOOT_SECONDS[shape.accelerator], remedy):
            await qemu.load(file)
    return qemu


async def require_kvm(kernel: Kernel, *, remember: bool = True) -> None:
    """/dev/kvm can be there and not work, as in many virtual machines. So boot a kernel on it."""
    remedy = "run on a machine with KVM, or set accelerator='emulation', which is far slower"
    if not os.access("/dev/kvm", os.R_OK | os.W_OK):
        if os.path.exists("/dev/kvm"):
            raise BackendUnavailable(
                "this user may not open /dev/kvm; join the kvm group, or set"
                " accelerator='emulation', which is far slower"
            )
        raise BackendUnavailable(f"there is no /dev/kvm; {remedy}")

    async def probe(folder: Path) -> None:
        (folder / "failure").write_text(await _why_not(kernel, "kvm"))

    this_boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    name = id_for(this_boot, host.stamp(host.program("qemu"), kernel.path))
    if remember:
        path = MICROVM_PROBES.folder / name / "failure"
        if path.exists() and path.stat().st_size:
            _expire(MICROVM_PROBES, name, _RETRY_KVM_SECONDS)
        probed = await MICROVM_PROBES.once(name, probe)
        failure = (probed.path / "failure").read_text()
    else:
        failure = await _why_not(kernel, "kvm")
    if failure:
        raise BackendUnavailable(f"KVM does not work here ({failure}); {remedy}")


async def _why_not(kernel: Kernel, accelerator: str) -> str:
    """With no disk, a kernel that runs gets as far as to look for one, and then ends."""
    with MICROVM_SAVED.draft() as draft:
        qemu = Qemu(Shape(accelerator, 256 << 20, 1, 0), _lay_out(draft.path, kernel, None))
        try:
            async with qemu.starting(PROBE_SECONDS, ""):
                await qemu.ended()
        except BackendUnavailable:
            return f"a kernel did not boot in {PROBE_SECONDS:g} s"
        await qemu.kill()
    booted = any("Unable to mount root" in line for line in qemu.console)
    return "" if booted else f"a kernel did not boot, and {qemu.last_lines()}"


def _lay_out(folder: Path, kernel: Kernel, archive: bytes | None) -> Boot:
    """Copies that QEMU's user can read."""
    shutil.copyfile(kernel.path, folder / "kernel")
    (folder / "initramfs").write_bytes(archive or b"")
    for path in folder.iterdir():
        path.chmod(0o444)
    return Boot(folder / "kernel", folder / "initramfs" if archive else None)


def _name_of(recipe: Recipe, roots: Sequence[int]) -> str:
    options = recipe.options
    folders = (*launch.GUEST_PACKAGES, "guest/drivers", "backends/microvm/inside")
    code = sorted(path for folder in folders for path in (_PACKAGE / folder).glob("*.py"))
    code += [_PACKAGE / f"backends/microvm/{name}.py" for name in ("initramfs", "hardware")]
    return id_for(
        options.owner,
        options.preload,
        options.docker,
        vars(recipe.shape),
        plan.environment(options, recipe.root),
        # What it has cached of a disk suits no other, even one made from the same image.
        [(info.st_dev, info.st_ino, info.st_mtime_ns) for info in map(os.fstat, roots)],
        host.stamp(recipe.kernel.path, host.program("qemu"), *code),
    )
