"""Starts one sandbox: gathers its disks, gets a machine running on them, and gives it orders."""

import os
from contextlib import AsyncExitStack, ExitStack
from dataclasses import replace
from pathlib import Path

from fumehood.backends.base import CaptureUnfit
from fumehood.backends.microvm import booting, host, kernels, plan, roots, storage
from fumehood.backends.microvm.boundary import MicroVMBoundary
from fumehood.errors import BackendUnavailable
from fumehood.options import Options


async def start(options: Options) -> MicroVMBoundary:
    plan.check(options)
    host.check_programs()
    kernel = kernels.find(options.kernel)
    if options.accelerator == "kvm":
        await booting.require_kvm(kernel, remember=not options.as_found)

    kept = None if options.storage is None else storage.folder_of("storage", options.storage)
    if kept and options.storage_exists:
        storage.check_is_there(kept)
    if options.capture is None or (kept and kept.exists()):
        return await _start(options, kernel, kept, None)

    capture = storage.folder_of("captures", options.capture)
    storage.check_capture(capture, plan.terms(options))
    try:
        return await _start(options, kernel, kept, capture)
    except (BackendUnavailable, FileNotFoundError) as error:
        if kept:  # It is only a copy of the capture's disk.
            await storage.remove(kept)
        raise CaptureUnfit(str(error)) from None


async def _start(
    options: Options, kernel: kernels.Kernel, kept: Path | None, capture: Path | None
) -> MicroVMBoundary:
    is_old = kept is not None and kept.exists()
    root = await _root(options, kept if is_old else capture)
    if kept and not is_old:
        await storage.create(kept, root, options.disk, capture)
        root = roots.read(kept)

    shape = plan.shape(options)
    async with AsyncExitStack() as lent:
        files = lent.enter_context(ExitStack())  # The boundary's, if it starts.
        root = root.held_open(files)
        disks = [lent.enter_context(path.open("rb")).fileno() for path in root.disks]
        disk = None
        if shape.disk:
            source = storage.claimed(kept) if kept else storage.scratch(options.disk, capture)
            disks.append(await lent.enter_async_context(source))
            # Opened anew, so that the lock ends with QEMU whatever forks of ours there are.
            disk = os.open(f"/proc/self/fd/{disks[-1]}", os.O_RDONLY)
            files.callback(os.close, disk)
            shape = replace(shape, disk=os.fstat(disk).st_size)
        if capture:
            qemu = await booting.resume(capture / storage.STATE, shape, disks)
        else:
            boot = booting.cold if options.as_found else booting.warm
            qemu = await boot(booting.Recipe(options, kernel, root, shape), disks)
        seconds = booting.BOOT_SECONDS[options.accelerator]
        for_engine = 2 * seconds * options.docker
        async with qemu.starting(seconds + for_engine, "check `image` and `memory`"):
            boundary = MicroVMBoundary(qemu, options, root, disk)
            await (boundary.rejoin() if capture else boundary.start(for_engine))
        boundary.open_files = files.pop_all()
    return boundary


async def _root(options: Options, pinned_in: Path | None) -> roots.Root:
    if pinned_in is None:
        return await roots.find(options)
    if options.image is not None:
        from fumehood.images import sources

        sources.admit(options)  # The list of allowed images may have changed since.
    return roots.read(pinned_in)
