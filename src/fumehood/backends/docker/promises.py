"""What holds in a container, given its plan and the limits that the engine kept. No I/O."""

from dataclasses import replace

from fumehood.backends import agent, seccomp
from fumehood.backends.disk import watch
from fumehood.backends.docker.images import open_search_path
from fumehood.backends.docker.plan import Plan
from fumehood.backends.isolation import kernel_of
from fumehood.protections import Protection, Protections

_UNSEEN = Protection(
    False,
    "which only root on the engine's machine can watch",
    "use backend='native' or 'microvm', or with no name keep disk at half of memory or less",
    waived=True,
)


def protections_of(plan: Plan, limits: frozenset[str], *, guarded: bool = False) -> Protections:
    """`guarded` is whether a guard on this machine watches its volumes."""
    options = plan.options
    root = "a read-only root" if options.readonly_root else "a writable root of its own"
    capabilities = ", ".join(plan.capabilities) or "no capabilities"
    host_files = "only the mounts" if options.binds else "no folder"
    if options.sudo:
        capabilities = f"and root by sudo, with {capabilities}"
    elif options.capabilities and plan.user.uid != 0:
        capabilities += " (of use to root only)"
    loader = "the engine" if plan.engine_filters else "the guest"
    kernel = "gVisor's own kernel and " if plan.gvisor else ""
    swap = "no swap" if "swap" in limits else "but the engine cannot limit swap"
    items = {
        "files": Protection(True, f"a container with {root} and {host_files} of the host's"),
        "network": Protection(True, "a network namespace with loopback only"),
        "processes": Protection(True, f"{kernel}PID and IPC namespaces"),
        "privileges": Protection(True, f"uid {plan.user.uid}, {capabilities}, no-new-privileges"),
        "syscalls": Protection(
            True, f"{kernel}seccomp allowlist {seccomp.VERSION}, loaded by {loader}"
        ),
        "memory": Protection(True, f"the container's cgroup, {swap}"),
        "cpus": Protection(True, "the container's cgroup"),
        "pids": Protection(
            True, "the container's cgroup" if plan.on_host_kernel else "RLIMIT_NPROC inside"
        ),
        "disk": _disk_protection(plan, guarded),
    }
    if options.agent_user:
        items["privileges"] = agent.protection(options.agent_user, plan.user.uid)
    if remedy := _why_guest_is_unsure(plan):
        by_guest = {
            "syscalls": not plan.engine_filters,
            "pids": not plan.on_host_kernel,
            "disk": plan.stored and items["disk"].enforced and not plan.engine_filters,
        }
        for name in filter(by_guest.get, by_guest):
            by = f"{items[name].by}, but the code may have changed the guest's Python"
            items[name] = Protection(False, by, remedy)
    stand_ins = {
        "memory": "polled by the guest",
        "cpus": "not limited",
        "pids": "only RLIMIT_NPROC, which does not bind root",
    }
    remedy = "enable that cgroup controller on the engine's machine"
    if plan.engine.rootless:
        remedy = "use cgroup v2, and set Delegate=cpu memory pids for user@.service in systemd"
    for name in stand_ins.keys() - limits:
        by = f"{stand_ins[name]}, since the engine has no cgroup for it"
        items[name] = Protection(False, by, remedy)
    return Protections(
        items,
        backend="docker",
        isolation="gvisor" if plan.gvisor else kernel_of(plan.runtime),
        fingerprint=seccomp.fingerprint(options.syscalls, plan.image.id),
    )


def _why_guest_is_unsure(plan: Plan) -> str | None:
    """The remedy, if what the code writes, now or in an earlier start, may run in the guest."""
    options = plan.options
    if options.agent_user:
        return None
    if not options.readonly_root and (options.sudo or plan.user.uid == 0):
        return "give the code no root, or use backend='native'"
    if plan.has_used_root and (plan.user.uid == 0 or options.image or options.capture):
        return "keep readonly_root on, and start from no snapshot of a writable root"
    found = open_search_path(plan.image, options, at_start=options.storage is not None)
    return f"use an image without {found}" if found else None


def _disk_protection(plan: Plan, guarded: bool) -> Protection:
    options = plan.options
    claim = Protection(True, "")
    if plan.stored:
        claim = watch.protection(options.syscalls) if guarded else _UNSEEN
        by = f"engine volumes, {claim.by}"
    else:
        by = "tmpfs caps: 1/2 for /workspace, 7/16 for /tmp, 1/16 for /dev/shm"
        if options.agent_user:
            by = by.replace("7/16 for /tmp", f"1/4 for {plan.home}, 3/16 for /tmp")
        if plan.gvisor or plan.podman:
            by += "; only memory limits the number of files"
    if (plan.gvisor or plan.podman) and (
        plan.user.uid == 0 or options.capabilities or options.sudo
    ):
        by += "; what root writes to /dev or /sys is not counted"  # They ignore read-only paths.
    if not options.readonly_root:
        by += "; nothing caps the writable root"
        return Protection(False, by, "keep readonly_root on", waived=options.sudo)
    if plan.stored and not options.executable_disk:
        by += ", from which files can be run"
        return Protection(False, by, "keep disk at half of memory or less")
    return replace(claim, by=by)
