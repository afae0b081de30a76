"""The privileged sequence. Read it from top to bottom: the order is what makes it safe.

Three user namespaces nest, and each one takes power away:

    the monitor's    builds the read-only root (for root, this is the host's own namespace)
    the zygote's  can mount, but the root's flags are locked to it; owns all other namespaces
    the sandbox's   owns nothing, and holds no capability (but three, for `agent_user`)
"""

from __future__ import annotations

import os

from ...guest import linux
from . import kernel, mounts
from .kernel import NO_DEVICES, NO_EXEC, NO_SETUID, READ_ONLY

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .view import View

HOME = "/home/sandbox"
LENT = "/.fumehood"
IMAGE = "/.image"
"""Where a zygote finds the image, until it makes that its root."""
_KEPT = ("workspace", "home")
# These describe the host, or list the keys of the user who owns the sandbox.
_MASKED: tuple[str, ...] = ("/proc/keys", "/proc/cmdline", "/proc/interrupts", "/proc/timer_list")
_MASKED += ("/proc/sched_debug",)  # Until Linux 5.13, it lists the host's processes.
_STAGE = "/tmp"
_INERT = NO_SETUID | NO_DEVICES | NO_EXEC
_SWITCHING = (kernel.CAP_SETUID, kernel.CAP_SETGID)


def scratch_folders(home: str) -> dict[str, str]:
    # /tmp comes last: the volume is first mounted there, and then hidden by its own subfolder.
    return {"workspace": "/workspace", "home": home, "shm": "/dev/shm", "tmp": "/tmp"}


def enter_zygote(view: View, host_id: int | None, keepers_id: int | None) -> None:
    """In a fork of the monitor. Returns in a new process that sees nothing but `view`."""
    kernel.unshare(kernel.NEW_MOUNT)
    kernel.set_propagation(kernel.PRIVATE)

    # Open the sources while we have the owner's rights, and before the stage hides any of them.
    trees = view.open_trees(host_id)
    image = view.image and os.open(view.image, os.O_PATH | os.O_DIRECTORY)
    kernel.mount("tmpfs", _STAGE, NO_SETUID | NO_DEVICES, "mode=755,size=16m")
    view.lay_out(_STAGE)
    if image:
        # What we lay out hides what the image has there, so none of its links redirects a mount.
        layers = f"lowerdir={_STAGE}{IMAGE}:/proc/self/fd/{image}"
        kernel.mount("overlay", _STAGE + IMAGE, READ_ONLY | NO_SETUID | NO_DEVICES, layers)
    for path, tree in trees.items():
        kernel.attach_tree(tree, _STAGE + path)
    kernel.restrict_tree(_STAGE, READ_ONLY | NO_SETUID)

    enter_with_two_ids = None
    if host_id is not None and keepers_id is not None:
        ids = {view.uid: host_id, view.uid + 1: keepers_id}
        enter_with_two_ids = kernel.prepare_user_namespace(ids)
    if host_id is not None:
        # Root's uid owns too much to lend, even without capabilities.
        os.setgroups([])
        os.setresgid(host_id, host_id, host_id)
        os.setresuid(host_id, host_id, host_id)
        linux.prctl(linux.PR_SET_DUMPABLE, 1)  # Or we could not write our own uid map.

    # Mounts that pass into a lesser user namespace are locked: no one there can make them writable.
    also = kernel.NEW_MOUNT | kernel.NEW_PID | kernel.NEW_NETWORK | kernel.NEW_IPC | kernel.NEW_UTS
    if enter_with_two_ids:
        enter_with_two_ids(also)
    else:
        kernel.enter_new_user_namespace(view.uid, view.uid, also)
    if os.fork():
        os._exit(0)  # Only a child is inside the new PID namespace.

    change_root(_STAGE)
    linux.checked(linux.libc.sethostname(b"sandbox", 7), "naming the host")
    # Our uid is not 0 here, on purpose: the kernel gives a namespace's root the /proc files of
    # undumpable processes. So exec would drop every capability, and these two must be asked for.
    switching = _SWITCHING if enter_with_two_ids else ()
    kernel.keep_across_exec(kernel.CAP_SYS_ADMIN, kernel.CAP_NET_ADMIN, *switching)
    linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
    # The caller now execs Python from the read-only root, so /proc/self/exe leads only there.


def change_root(root: str) -> None:
    kernel.bind(root, root)  # A locked mount cannot become the root, but a bind of it can.
    kernel.mount("proc", f"{root}/proc", _INERT)  # Allowed only while another is in view.
    kernel.pivot_root(root)


def enter_sandbox(request: dict[str, Any], shared: dict[str, Any]) -> None:
    """In a fork of the zygote that is the first process of a new PID namespace."""
    # First, so that all that follows is charged to the sandbox.
    for cgroup in request["guest_cgroups"]:
        os.write(cgroup, b"0")
        os.close(cgroup)
    kernel.unshare(
        kernel.NEW_MOUNT | kernel.NEW_NETWORK | kernel.NEW_IPC | kernel.NEW_UTS | kernel.NEW_CGROUP
    )

    kernel.mount("proc", "/proc", _INERT)
    kernel.raise_loopback()
    linux.write_file("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")
    kernel.bind("/proc/sys", "/proc/sys")
    kernel.restrict_tree("/proc/sys", READ_ONLY)
    for path in _MASKED:
        if os.access(path, os.F_OK):
            kernel.bind("/dev/null", path)
    kernel.mount("devpts", "/dev/pts", NO_SETUID | NO_EXEC, "newinstance,ptmxmode=666,max=64")
    mount_scratch(request, shared)
    scratch = shared["scratch"]
    folders, files = list(scratch.values()), ["/dev", "/proc"]  # Where Landlock allows writes.
    if binds := request.get("binds"):
        # Earlier code may have left links in what is kept, and an image can have them anywhere.
        hostile = ("/",) if shared["image"] else tuple(f"{scratch[name]}/" for name in _KEPT)
        for bind, place in zip(binds, mounts.attach(binds, request["trees"], hostile), strict=True):
            if bind["writable"]:
                (folders if bind["folder"] else files).append(place)
    os.chdir(scratch["workspace"])
    os.setsid()

    # A user namespace of its own leaves the sandbox no power over those above, and gives it its
    # own count of processes.
    uid = request["uid"]
    if "agent" in request["guest"]:
        kernel.prepare_user_namespace({0: uid + 1, uid: uid})(0)
        os.setresgid(0, 0, 0)
        os.setresuid(0, 0, 0)
    else:
        kernel.enter_new_user_namespace(uid, uid)
    if shared["landlock"]:
        kernel.landlock(shared["landlock"], folders, files)
    kernel.drop_capabilities(*(kernel.CAP_KILL, *_SWITCHING) if "agent" in request["guest"] else ())
    linux.load_seccomp(request["seccomp"])


def mount_scratch(request: dict[str, Any], shared: dict[str, Any]) -> None:
    """Put every writable folder on one volume, so that one cap covers them all."""
    # A virtual environment under /tmp, say, must stay in view.
    kept = {path: kernel.copy_tree(path) for path in shared["covered"]}

    flags = NO_SETUID | NO_DEVICES | (0 if request["executable"] else NO_EXEC)
    size = request["scratch_bytes"]
    options = f"mode=755,size={size},nr_inodes={max(size // 8192, 1024)}"
    places = dict(shared["scratch"])
    for tree in request.get("kept", ()):
        kernel.attach_tree(tree, "/tmp")
        kernel.restrict_tree("/tmp", flags)
        for name in _KEPT:
            _bind_subfolder(name, places.pop(name))
    if request.get("stored") is None:
        kernel.mount("tmpfs", "/tmp", flags, options)
    else:
        kernel.attach_tree(request["stored"], "/tmp")
        kernel.restrict_tree("/tmp", flags)
    for name, path in places.items():
        if name == "shm" and request.get("stored") is not None:
            kernel.mount("tmpfs", path, flags, options)
        else:
            _bind_subfolder(name, path)
    os.chmod("/tmp", 0o1777)

    for path, tree in kept.items():
        if not os.access(path, os.F_OK):
            os.mkdir(path)
        kernel.attach_tree(tree, path)


def _bind_subfolder(name: str, path: str) -> None:
    try:
        os.mkdir(f"/tmp/{name}", 0o755)
    except FileExistsError:  # Earlier code may have closed it, even to us.
        os.chmod(f"/tmp/{name}", os.stat(f"/tmp/{name}").st_mode & 0o7777 | 0o700)
    kernel.bind(f"/tmp/{name}", path)
