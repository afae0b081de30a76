"""From options to a machine: its hardware, the terms inside it, and what then holds. No I/O."""

import math
import os
import posixpath
from functools import partial
from typing import Any

from fumehood.backends import agent, image_settings, launch, seccomp
from fumehood.backends import root as roots_rights
from fumehood.backends.base import SANDBOX_UID
from fumehood.backends.microvm import disks, host
from fumehood.backends.microvm.disks import MIB
from fumehood.backends.microvm.hardware import Shape
from fumehood.backends.microvm.inside.layout import FALLBACK_PYTHON, HOME
from fumehood.backends.microvm.roots import Root
from fumehood.errors import ConfigError
from fumehood.options import Options
from fumehood.protections import Protection, Protections

# For the kernel, the first process and the guest. The kernel also takes a share of all memory.
_OWN_MEMORY = 192 * MIB
_MEMORY_STEP = 256 * MIB  # So that sandboxes of nearly one size start from one saved machine.
_MOST_CPUS = 64


def check(options: Options) -> None:
    """Refuse options that cannot go together."""
    agent.check(options)
    seccomp.checked(options.syscalls)
    if not options.docker:
        return
    clashes = {
        "agent_user": options.agent_user,
        "capabilities": options.capabilities,
        "profile": options.profile == "strict",
        "readonly_root": options.readonly_root and "readonly_root" in options.asked,
    }
    if clash := next(filter(clashes.get, clashes), None):
        raise ConfigError(f"`docker` gives the code sudo, so `{clash}` cannot hold; leave one out")
    if options.image is None:
        raise ConfigError(
            "`docker` needs an `image` that has an engine and sudo;"
            " on Debian, install docker.io, iptables and sudo in it"
        )


def shape(options: Options) -> Shape:
    memory = options.memory + options.memory // 32 + _OWN_MEMORY
    return Shape(
        accelerator=options.accelerator,
        memory=math.ceil(memory / _MEMORY_STEP) * _MEMORY_STEP,
        cpus=min(options.threads, os.cpu_count() or 1, _MOST_CPUS),
        disk=disks.size_for(options.disk) if _has_disk(options) else 0,
    )


def terms(options: Options) -> dict[str, Any]:
    """What the machine's first process builds the sandbox by. A copy cannot change them."""
    same = ("memory", "cpus", "pids", "disk", "user", "agent_user", "docker", "accelerator")
    return {
        **{name: getattr(options, name) for name in same},
        **({"account": options.account} if options.account and options.sudo else {}),
        "syscalls": sorted(options.syscalls),
        "capabilities": roots_rights.mask(_capabilities(options)),
        "readonly_root": not _writable_root(options),
        "executable": options.executable_disk,
        "has_disk": _has_disk(options),
    }


def environment(options: Options, root: Root) -> dict[str, str]:
    path = [root.env.get("PATH", host.SYSTEM_PATH)]
    path += [posixpath.dirname(FALLBACK_PYTHON)] * bool(root.lender)
    # Last, so that nothing the code wrote can stand in for a program of the image.
    path += [f"{HOME}/.local/bin"]
    # The image's are not meant for a Python that we lend.
    own = {k: v for k, v in root.env.items() if not (root.lender and k.startswith("PYTHON"))}
    own = {name: value for name, value in own.items() if not name.startswith("-")}
    return {**own, **launch.base_environment(HOME, options.threads), "PATH": ":".join(path)}


def workdir(root: Root, options: Options) -> str | None:
    return image_settings.workdir(root.workdir, HOME, options)


def protections(options: Options, root: Root) -> Protections:
    engine = "KVM" if options.accelerator == "kvm" else "emulation, which QEMU does not harden"
    kind = "a copy-on-write root" if _writable_root(options) else "a read-only root"
    user = f"user {options.user}" if options.user else f"uid {SANDBOX_UID}"
    user += ", and root by sudo" * options.sudo
    granted = ", ".join(_capabilities(options)) or "no capabilities"
    extra = f", plus {', '.join(options.syscalls)}" if options.syscalls else ""
    machine = shape(options)
    inside = "cgroup v2 inside" + ", which root can lift" * options.docker
    by = {
        "files": f"a machine with {kind} and no folder of the host's",
        "network": "a machine with no network card",
        "processes": f"a kernel of its own, in a confined QEMU under {engine}",
        "privileges": f"{user}, {granted}, no-new-privileges; QEMU has no privilege",
        "syscalls": f"a kernel of its own, and seccomp allowlist v{seccomp.VERSION}{extra}",
        "memory": f"{inside}; the machine has {machine.memory // MIB}m in all, and no swap",
        "cpus": f"{inside}; the machine has {machine.cpus} in all",
        "pids": f"{inside}; none is a process of the host",
        "disk": "a disk of a fixed size"
        if machine.disk
        else "one tmpfs, capped in bytes and inodes",
    }
    if options.docker:
        by["privileges"] = "root by sudo, of the machine only; QEMU has no privilege"
        by["syscalls"] = "a kernel of its own, with no filter inside; QEMU is under the allowlist"
    items = {name: Protection(True, means) for name, means in by.items()}
    if options.agent_user:
        items["privileges"] = Protection(
            True,
            f"user {options.agent_user}, no capabilities, no-new-privileges; the guest is apart,"
            f" as root with only {granted}; QEMU has no privilege",
        )
    fingerprint = partial(seccomp.fingerprint, options.syscalls, root.id)
    return Protections(items, backend="microvm", isolation="vm", fingerprint=fingerprint)


def sudo(options: Options) -> dict[str, Any] | None:
    return roots_rights.guest_setup(_capabilities(options)) if _has_our_sudo(options) else None


def _has_our_sudo(options: Options) -> bool:
    """With `docker`, the image's own works."""
    return options.sudo and not options.docker


def _writable_root(options: Options) -> bool:
    return options.docker or not options.readonly_root


def _has_disk(options: Options) -> bool:
    return options.stored or _writable_root(options)


def _capabilities(options: Options) -> tuple[str, ...]:
    if options.agent_user:
        return agent.CAPABILITIES
    if _has_our_sudo(options):
        return tuple(dict.fromkeys((*options.capabilities, *roots_rights.CAPABILITIES)))
    is_root = (options.user or "").partition(":")[0] in ("root", "0")
    installs = is_root and _writable_root(options)
    return tuple(
        dict.fromkeys((*options.capabilities, *(roots_rights.INSTALLING if installs else ())))
    )
