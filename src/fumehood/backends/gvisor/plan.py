"""From a request for a native sandbox to one for gVisor, and what then holds in it. No I/O."""

import os
from dataclasses import replace
from typing import Any

from fumehood.backends import agent, binds, image_settings, root, seccomp
from fumehood.backends.base import SANDBOX_UID, WORKSPACE
from fumehood.backends.native.recipe import Key
from fumehood.options import Options
from fumehood.protections import Protection, Protections

_MOST_PIDS = 1 << 22  # The kernel refuses more.
_DISK_SLACK = 512 << 20  # So that the guard stops a writer, as it does in the other folders.
_OF_OWNERS = ("chown", "fchown", "lchown", "fchownat")


def headroom(memory: int) -> int:
    """For gVisor's own memory, and for what the code takes between two looks at `memory`."""
    return (160 << 20) + memory // 8


def adapt(
    request: dict[str, Any], options: Options, key: Key, runsc: str, saved: str | None
) -> dict[str, Any]:
    """The same mounts, layers and guard, with gVisor as the kernel. `saved` is a memory image."""
    sandbox, machine = request["sandbox"], os.uname().machine
    guest, stacked = sandbox["guest"], sandbox.get("root", {})
    is_stored, has_range = bool(request["storage"]), stacked.get("has_range", False)

    # What is stored outlives gVisor. But it can save an open, deleted file only in its own tmpfs.
    folders = [("/tmp", 0o1777)]
    if not is_stored:
        folders += [(WORKSPACE, 0o755), (key.home, 0o755), ("/dev/shm", 0o1777)]
    bound = {bind.target for bind in options.binds}
    sandbox["gvisor"] = {
        "volume_bytes": options.disk + _DISK_SLACK * is_stored,
        "volume_on_disk": is_stored,
        "restores": bool(saved),
        # The sentry and the gofer inherit this, so it holds even if the code takes gVisor over.
        "filter": seccomp.faking(machine, () if has_range else _OF_OWNERS),
        "guest": {
            "folders": [(place, mode) for place, mode in folders if place not in bound],
            "seeded": image_settings.seeded(options),
            "shm_bytes": sandbox["scratch_bytes"] * is_stored,
            "executable": options.executable_disk,
            "writable_root": not options.readonly_root,
            "user": stacked.get("user", (SANDBOX_UID, SANDBOX_UID, [])),
            "has_range": has_range,
            "has_users": bool(stacked or key.agent),
            "capabilities": root.mask(agent.CAPABILITIES)
            if key.agent
            else stacked.get("capabilities", 0),
            "seccomp": seccomp.program(machine, options.syscalls, guarded_disk=is_stored),
        },
    }
    if "held_calls" not in sandbox and any(bind.writable for bind in options.binds):
        sandbox["gvisor"]["filter"] += binds.set_id_filter(machine)
    else:
        sandbox["gvisor"]["filter"] += seccomp.ALLOW_THE_REST

    guest.pop("watch_memory", None)
    guest.get("sudo", {}).pop("filter", None)
    guest |= {"home": key.home, "preload": list(options.preload), "max_tasks": options.pids}
    guest |= {"seccomp": seccomp.ALLOW_THE_REST, "owns_memory": True}
    # Each process costs the host several threads, and at this limit the whole sandbox would end.
    tasks = min(8 * options.pids + 512, _MOST_PIDS - 16)
    sandbox["gvisor"]["tasks"] = tasks
    request["limits"] |= {"memory": options.memory + headroom(options.memory), "pids": tasks}
    return request | {"runsc": runsc, "threads": options.threads, "saved": saved}


def protections(native: Protections, options: Options, version: str) -> Protections:
    """`native` is what would hold for code that ran where gVisor does."""

    def said(name: str, by: str) -> Protection:
        return replace(native[name], by=by)

    extra = f", plus {', '.join(options.syscalls)}" if options.syscalls else ""
    most = (options.memory + headroom(options.memory)) >> 20
    files = native["files"].by.removesuffix(", Landlock")
    items = {
        "files": said("files", f"gVisor {version}, itself in a {files}"),
        "network": said("network", "gVisor's own loopback, in a network namespace with no other"),
        "processes": said("processes", "gVisor's own kernel"),
        "syscalls": said(
            "syscalls", f"gVisor's own kernel and seccomp allowlist v{seccomp.VERSION}{extra}"
        ),
        "pids": Protection(True, "a cgroup in gVisor's own kernel"),
    }
    if native["memory"].enforced:
        by = f"polled by the guest; {native['memory'].by} ends gVisor and all in it at {most}m"
        items["memory"] = said("memory", by)
    if "tmpfs" in native["disk"].by:
        by = "one tmpfs, capped in bytes; only memory limits the number of files"
    else:
        by = f"{native['disk'].by}; only memory limits the number of files in /tmp"
    items["disk"] = said("disk", by)
    return Protections(
        {**native, **items},
        backend="gvisor",
        isolation="gvisor",
        fingerprint=lambda: native.fingerprint,
    )
