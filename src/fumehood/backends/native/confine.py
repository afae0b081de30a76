"""The privileged sequence. Read it from top to bottom: the order is what makes it safe.

    step  process          what it does
    1     monitor          takes the right to mount
    2     monitor's fork   builds the read-only root, leaves the host, and becomes the zygote
    3     zygote           with an image, makes that its root
    4     monitor          for each sandbox, opens its cgroups and its folders of the host
    5     zygote           forks into a new PID namespace
    6     zygote's fork    builds the sandbox, and gives up every right
    7     zygote's fork    with an image, starts that image's Python

For gVisor, step 8 takes the place of the second half of 6, and of 7: it builds a jail for `runsc`.

`kernel` has the system calls, `view` the host's folders that are shown, and `cgroups` the limits.
Three user namespaces nest, and each one takes power away:

    the monitor's    builds the read-only root (for root, this is the host's own namespace)
    the zygote's  can mount, but the root's flags are locked to it; owns all other namespaces
    the sandbox's   owns nothing, and holds no capability (but a few, for `agent_user` or root)
"""

from __future__ import annotations

import errno
import marshal
import os
import resource
import sys

from ...shared import linux
from . import folders, identity, kernel, set_ids, sizes
from .kernel import NO_DEVICES, NO_EXEC, NO_SETUID, READ_ONLY

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from .cgroups import Hierarchy
    from .view import View

HOME = "/home/sandbox"
FALLBACK = "/.fumehood"
IMAGE = "/.image"
"""Where a zygote finds the image, until it makes that its root."""
DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
INSIDE = "backends.native.inside"
CONFINED = b"+"
"""What a probe of an image's Python sends before that Python starts."""
JAILED_ROOT, JAILED_RUNSC, JAILED_IMAGE, JAILED_PAGES = "/root", "/runsc", "/image", "/pages"
_JAILED_HELPERS = "/gvisor-bin"  # Since 2026, gVisor's kernel is a program in there, beside runsc.
MOUNT_FAILED = "cannot mount"
_GUEST_TASKS = 16
_KEPT = ("workspace", "home")
# These describe the host, or list the keys of the user who owns the sandbox.
_MASKED: tuple[str, ...] = ("/proc/keys", "/proc/cmdline", "/proc/interrupts", "/proc/timer_list")
_MASKED += ("/proc/sched_debug",)  # Until Linux 5.13, it lists the host's processes.
_STAGE = "/tmp"
# Masks of capabilities.
_BUILDING = 1 << 21 | 1 << 12  # SYS_ADMIN and NET_ADMIN.
_SWITCHING = kernel.CAP_SETGID | kernel.CAP_SETUID
# An overlay copies files with its mounter's rights: CHOWN, DAC_OVERRIDE, FOWNER and FSETID. Only
# with SETFCAP can a namespace be given our uid 0.
_STACKING = 1 << 0 | 1 << 1 | 1 << 3 | 1 << 4 | 1 << 31


def scratch_folders(home: str) -> dict[str, str]:
    # /tmp comes last: the volume is first mounted there, and then hidden by its own subfolder.
    return {"workspace": "/workspace", "home": home, "shm": "/dev/shm", "tmp": "/tmp"}


def part_of(folder: str) -> str:
    """The name, in a layer, of what belongs to the overlay on `folder`."""
    return "root" + folder.rstrip("/").replace("/", "-")


# 1. The monitor


def enter_monitor(host_id: int | None, ranges: tuple[int, int]) -> None:
    """Root can mount as it is. Anyone else needs namespaces, in which each id keeps its number."""
    if host_id is not None:
        return
    own = (os.geteuid(), os.getegid())
    if ranges[0]:
        rows = (
            f"{it} {it} 1 {first} {first} {identity.RANGE}"
            for it, first in zip(own, ranges, strict=True)
        )
        kernel.prepare_user_namespace(*rows, programs=identity.ID_PROGRAMS)(kernel.NEW_MOUNT)  # type: ignore[misc]
    else:
        kernel.enter_new_user_namespace(*own, also=kernel.NEW_MOUNT)
    kernel.set_propagation(kernel.FOLLOWER)


# 2. The zygote


def enter_zygote(view: View, host_id: int | None, config: dict[str, Any]) -> None:
    """In a fork of the monitor. Returns in a new process that sees nothing but `view`.

    `ids` is for sandboxes with a root that has users: see `bases.Ids`.
    """
    keepers_id, ids = config["keepers_id"], config["ids"]
    kernel.unshare(kernel.NEW_MOUNT)
    kernel.set_propagation(kernel.PRIVATE)

    # Open the sources while we have the owner's rights, and before the stage hides any of them.
    trees = _open_view(view, host_id)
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

    enter_with_more_ids = None
    if keepers_id is not None:
        both = f"{view.uid} {host_id} 1\n{view.uid + 1} {keepers_id} 1"
        enter_with_more_ids = kernel.prepare_user_namespace(both, both)
    elif ids and ids[2]:
        uids = identity.table(ids[0], host_id or os.geteuid(), ids[2])
        gids = identity.table(ids[1], host_id or os.getegid(), ids[3])
        enter_with_more_ids = kernel.prepare_user_namespace(uids, gids)
    if host_id is not None:
        # Root's uid owns too much to lend, even without capabilities.
        os.setgroups([])
        os.setresgid(host_id, host_id, host_id)
        os.setresuid(host_id, host_id, host_id)
        linux.prctl(linux.PR_SET_DUMPABLE, 1)  # Or we could not write our own uid map.

    # Mounts that pass into a lesser user namespace are locked: no one there can make them writable.
    also = kernel.NEW_MOUNT | kernel.NEW_PID | kernel.NEW_NETWORK | kernel.NEW_IPC | kernel.NEW_UTS
    if enter_with_more_ids:
        enter_with_more_ids(also)
    else:
        kernel.enter_new_user_namespace(0 if ids else view.uid, 0 if ids else view.uid, also)
    if os.fork():
        os._exit(0)  # Only a child is inside the new PID namespace.

    _change_root(_STAGE)
    linux.checked(linux.libc.sethostname(b"sandbox", 7), "naming the host")
    # Without `ids`, our uid is not 0, on purpose: the kernel gives a namespace's root the /proc
    # files of undumpable processes. So exec would drop every capability, and these are asked for.
    more = _SWITCHING if enter_with_more_ids else 0
    more |= _STACKING if ids or config["gvisor"] else 0
    linux.set_capabilities(_BUILDING | more, ambient=True)
    linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)


def exec_zygote(python: str, program: str, environment: dict[str, str]) -> NoReturn:
    """Python starts anew from the read-only root, so that /proc/self/exe leads only there."""
    os.execve(python, [python, "-c", program], environment)


def _open_view(view: View, host_id: int | None) -> dict[str, int]:
    trees = {}
    for path in view.binds:
        trees[path] = kernel.copy_tree(path)
        info = os.stat(path)
        # Root's umask may have kept a Python from all other users, and so from ours.
        is_system = path.startswith(("/usr/", "/etc/", "/lib", "/bin", "/sbin"))
        closed = host_id is not None and not info.st_mode & 0o004 and not is_system
        id_map = kernel.id_map(info.st_uid, info.st_gid, host_id or 0) if closed else None
        kernel.restrict_tree(trees[path], NO_DEVICES, id_map)
    for path in (*(f"/dev/{name}" for name in DEVICES), *view.marks):
        for root in ("", IMAGE) if view.image else ("",):
            trees[root + path] = kernel.copy_tree(path)
    if view.fallback:
        trees[IMAGE + FALLBACK] = kernel.copy_tree(view.fallback)
    return trees


def _change_root(root: str) -> None:
    kernel.bind(root, root)  # A locked mount cannot become the root, but a bind of it can.
    kernel.mount_proc(f"{root}/proc")  # Allowed only while another is in view.
    kernel.pivot_root(root)


# 3. The image


def enter_image() -> None:
    """In the zygote, once it has loaded all that it needs from the host."""
    sys.meta_path.clear()  # From here on, an import would run the image's files with our power.
    _change_root(IMAGE)


# 4. What a sandbox gets from the host


def open_for_sandbox(
    request: dict[str, Any],
    hierarchies: list[Hierarchy],
    host_id: int | None,
    opened: dict[str, list[int]],
) -> None:
    """In the monitor, as the zygote can no longer see these. The caller closes `opened`."""
    for hierarchy in hierarchies:
        guest, code = hierarchy.create(request["name"], request["limits"])
        opened["guest_cgroups"].append(os.open(guest, os.O_WRONLY))
        if code:
            opened["code_cgroups"].append(os.open(code, os.O_WRONLY))
        if code and hierarchy.shown_at is not None:
            opened["limits"].append(tree := kernel.copy_tree(os.path.dirname(code)))
            kernel.restrict_tree(tree, READ_ONLY | NO_SETUID | NO_DEVICES | NO_EXEC)
    if request["folder"]:
        opened["stored"].append(open_folder(request["folder"], host_id))
    if kept := request.get("kept"):
        opened["kept"] = [open_folder(kept, host_id)]
    if root := request["sandbox"].get("root"):
        for layer in root["layers"]:
            opened.setdefault("layers", []).append(tree := kernel.copy_tree(layer))
            kernel.restrict_tree(tree, READ_ONLY | NO_SETUID | NO_DEVICES)
        if root["writable"]:
            opened["volume"] = [open_folder(root["volume"] or f"{request['folder']}/root", host_id)]
    if "runsc" in request:
        opened["runsc"] = [kernel.copy_tree(request["runsc"])]
        if os.path.isdir(helpers := os.path.dirname(request["runsc"]) + _JAILED_HELPERS):
            opened["helpers"] = [kernel.copy_tree(helpers)]
        if request["folder"]:
            opened["pages"] = [open_folder(f"{request['folder']}/pages", host_id)]
        for part in ("image", "files") if request["saved"] else ():
            if os.path.exists(path := f"{request['saved']}/{part}"):
                opened[f"saved_{part}"] = [open_folder(path, host_id)]
        for name in opened.keys() & {"runsc", "helpers", "saved_image", "saved_files"}:
            kernel.restrict_tree(opened[name][0], READ_ONLY | NO_SETUID | NO_DEVICES)
    for bind in request["sandbox"].get("binds", ()):
        id_map = None
        if host_id is not None and bind["owner"]:
            id_map = kernel.id_map(bind["owner"][0], bind["owner"][1], host_id)
        tree = _open_bind(bind, id_map, request["sandbox"]["executable"])
        opened.setdefault("trees", []).append(tree)


def _open_bind(bind: dict[str, Any], id_map: int | None, executable: bool) -> int:
    """What is returned is what the policy checked, whatever the path is by now."""
    tree = kernel.copy_tree(bind["source"], follow=False)
    try:
        info = os.fstat(tree)
        if (info.st_dev, info.st_ino) != bind["identity"]:
            raise _failure(bind["source"], "it was replaced since it was checked; try again")
        flags = NO_SETUID | NO_DEVICES
        flags |= (0 if executable else NO_EXEC) if bind["writable"] else READ_ONLY
        try:
            kernel.restrict_tree(tree, flags, id_map)
        except OSError as error:
            if bind["writable"] and id_map is not None:
                cause = (
                    "root cannot keep a file's owner on this file system, or one mounted inside it"
                    " (tmpfs needs Linux 6.3); use another folder, or backend='docker'"
                )
                raise _failure(bind["source"], cause) from error
            kernel.restrict_tree(tree, flags)  # Then the code reads what anyone may.
    except OSError:
        os.close(tree)
        raise
    return tree


def open_folder(path: str, host_id: int | None) -> int:
    """A folder for the sandbox to write in, which is made if it is missing."""
    try:
        os.mkdir(path, 0o700)
    except FileExistsError:
        pass
    info = os.stat(path)
    if host_id is not None and not os.listdir(path):
        os.chown(path, host_id, host_id)
    elif host_id is not None and info.st_uid != host_id:  # Another dedicated uid wrote these.
        tree = kernel.copy_tree(path)
        try:
            kernel.restrict_tree(tree, 0, kernel.id_map(info.st_uid, info.st_gid, host_id))
        except OSError as error:
            os.close(tree)
            remedy = f"run `chown -hR {host_id}:{host_id}` on it"
            raise _failure(path, f"it belongs to uid {info.st_uid}; {remedy}") from error
        return tree
    return kernel.copy_tree(path)


# 5. The fork


def fork_sandbox(own_namespace: int) -> bool:
    """In the zygote. True in the child, which is the first process of a new PID namespace."""
    kernel.unshare(kernel.NEW_PID)  # Applies to the next child only, until we undo it.
    is_child = False
    try:
        is_child = os.fork() == 0
    finally:
        if is_child:
            os.close(own_namespace)
        else:
            kernel.enter_namespace(own_namespace)
    return is_child


# 6. The sandbox


def enter_sandbox(request: dict[str, Any], shared: dict[str, Any]) -> None:
    """In that child. What runs after this, the guest included, is inside the boundary."""
    changed, files, _ = _build(request, shared)

    # A user namespace of its own leaves the sandbox no power over those above, and gives it its
    # own count of processes.
    uid, held = request["uid"], 0
    if root := request.get("root"):
        _enter_with_users(root, request["guest"])
        held = root["capabilities"]
    elif "agent" in request["guest"]:
        both = f"0 {uid + 1} 1\n{uid} {uid} 1"
        kernel.prepare_user_namespace(both, both)(0)
        os.setresgid(0, 0, 0)
        os.setresuid(0, 0, 0)
        held = kernel.CAP_KILL | _SWITCHING
    else:
        kernel.enter_new_user_namespace(uid, uid)
    if shared["landlock"]:
        kernel.landlock(shared["landlock"], changed, files)
    kernel.drop_capabilities(held)
    linux.load_seccomp(request["seccomp"])


def _build(
    request: dict[str, Any], shared: dict[str, Any]
) -> tuple[list[str], list[str], list[str]]:
    """Returns the folders that may change, the files that may be written, and each bind's place."""
    # First, so that all that follows is charged to the sandbox.
    for cgroup in request["guest_cgroups"]:
        os.write(cgroup, b"0")
        os.close(cgroup)
    if request["cores"]:  # With no cgroup. The filter keeps the code from choosing others.
        os.sched_setaffinity(0, request["cores"])
    kernel.unshare(
        kernel.NEW_MOUNT | kernel.NEW_NETWORK | kernel.NEW_IPC | kernel.NEW_UTS | kernel.NEW_CGROUP
    )

    kernel.mount_proc("/proc")
    kernel.raise_loopback()
    linux.write_file("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")
    kernel.bind("/proc/sys", "/proc/sys")
    kernel.restrict_tree("/proc/sys", READ_ONLY)
    for path in _MASKED:
        if os.access(path, os.F_OK):
            kernel.bind("/dev/null", path)
    kernel.bind(sizes.CPUINFO, "/proc/cpuinfo")
    for place, tree in zip(shared["limits"], request["limits"], strict=True):
        kernel.attach_tree(tree, sizes.CGROUP + place)
    kernel.mount("devpts", "/dev/pts", NO_SETUID | NO_EXEC, "newinstance,ptmxmode=666,max=64")
    mount_scratch(request, shared)
    scratch = shared["scratch"]
    for saved in request.get("saved_files", ()):
        for name in _KEPT:
            source = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=saved)
            folders.Copier(1 << 62).copy(source, scratch[name])
        os.close(saved)
    places: list[str] = []
    changed, files = list(scratch.values()), ["/dev", "/proc"]  # Where Landlock allows writes.
    if root := request.get("root"):
        _stack_root(request, shared)
        os.chmod("/dev/shm", 0o1777)  # Other users need it too.
        if root["is_step"]:
            scratch, changed = {"workspace": "/"}, ["/dev/shm"]
        changed += ["/"] * root["writable"]
    if binds := request.get("binds"):
        # Earlier code may have left links in what is kept, and an image can have them anywhere.
        is_any = shared["image"] or root
        hostile = ("/",) if is_any else tuple(f"{scratch[name]}/" for name in _KEPT)
        places = _attach(binds, request["trees"], hostile)
        for bind, place in zip(binds, places, strict=True):
            if bind["writable"]:
                (changed if bind["folder"] else files).append(place)
    if host_path := request["guest"].get("host_path"):
        _move_workspace(scratch["workspace"], host_path)
    os.chdir(scratch["workspace"])
    os.setsid()
    if "held_calls" in request:
        _hold_set_ids(request, request["guest"])
    return changed, files, places


def _stack_root(request: dict[str, Any], shared: dict[str, Any]) -> None:
    """Leave the zygote's root for overlays, and take along what was mounted for the sandbox."""
    root, beside = request["root"], shared["beside"]
    kept = ("/proc", "/sys", "/dev", *(it for it in shared["scratch"].values() if it != "/dev/shm"))
    kept = kept[:3] if root["is_step"] else kept  # All that a build writes goes in its layer.
    trees = {path: kernel.copy_tree(path) for path in (*kept, *beside["binds"])}
    kernel.mount("tmpfs", _STAGE, NO_SETUID | NO_DEVICES, "mode=755,size=16m")
    os.chdir(_STAGE)
    for name, tree in (
        *enumerate(request["layers"]),
        *zip("v", request.get("volume", ()), strict=False),
    ):
        os.mkdir(str(name))
        kernel.attach_tree(tree, str(name))

    # Each of the host's folders has an overlay of its own, so that nothing beside it can show.
    for folder in ("/", *root["folders"]):
        part = part_of(folder)
        lower = [f"{it}/{part}" for it in range(len(request["layers"]))]
        lower = [*filter(os.path.isdir, lower), *[folder] * (folder != "/")]
        if not os.path.isdir(upper := f"v/upper/{part}"):
            os.makedirs(f"v/work/{part}", exist_ok=True)
            os.makedirs(upper)
            os.chown(upper, 0, 0)
        # With userxattr, the kernel follows no redirect that a layer names.
        layers = f"userxattr,lowerdir={':'.join(lower)},upperdir={upper},workdir=v/work/{part}"
        layers += "" if root["volume"] else ",volatile"  # Or its end would flush the whole disk.
        os.mkdir(part)
        try:
            kernel.mount("overlay", part, NO_SETUID | NO_DEVICES, layers)
        except OSError as error:
            remedy = "set FUMEHOOD_HOME to a folder on ext4, XFS or Btrfs, or use backend='docker'"
            raise _failure(folder, f"no overlay fits there ({error.strerror}); {remedy}") from error
    system = {folder: kernel.copy_tree(part_of(folder)) for folder in root["folders"]}
    kernel.pivot_root(part_of("/"))

    # From here on, a link that earlier code left can lead only to another place in this root.
    workspace = shared["scratch"]["workspace"]
    is_odd = os.path.islink(workspace) or os.path.isdir(workspace) != os.path.exists(workspace)
    if is_odd and workspace in kept:
        os.unlink(workspace)  # Our link to its host path, or what the code put in its place.
    seeds = {path: os.open(path, os.O_RDONLY | os.O_DIRECTORY) for path in root["seeded"]}
    for path, tree in (system | trees).items():
        _make_mount_point(
            path, os.path.isdir(f"/proc/self/fd/{tree}") or path in (*kept, *system), []
        )
        kernel.attach_tree(tree, path)
    for path, target in beside["links"].items():
        if not os.path.lexists(path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            os.symlink(target, path)
    for path, seed in seeds.items():
        if os.listdir(path):
            os.close(seed)
            continue
        try:
            folders.Copier(root["room"]).copy(seed, path)
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            raise _failure(path, "the image's files there do not fit; raise `disk`") from error
    for folder in () if root["writable"] else ("/", *system):
        kernel.make_read_only(folder)


def _hold_set_ids(request: dict[str, Any], guest: dict[str, Any]) -> None:
    """Load the filter against setuid files, and leave behind the process that answers it."""
    listener = kernel.load_seccomp_with_listener(guest["binds"]["filter"])
    allowlist = request["seccomp"]
    if (pid := os.fork()) == 0:
        try:
            os.dup2(listener, 0)
            os.closerange(1, 1 << 20)
            linux.set_capabilities(0)
            linux.load_seccomp(allowlist)
            set_ids.serve(request["held_calls"])
        finally:
            os._exit(1)
    os.close(listener)
    guest["bystander"], guest["binds"]["filter"] = pid, b""


def _enter_with_users(root: dict[str, Any], guest: dict[str, Any]) -> None:
    """Become the code's user, or root if the guest is to serve `sudo`."""
    uid, gid, groups = (0, 0, []) if "sudo" in guest else root["user"]
    if not root["has_range"]:
        kernel.enter_new_user_namespace(uid, gid)
        if "sudo" in guest and (user := root["user"])[0]:
            guest["sudo"]["namespace"] = kernel.id_map(user[0], user[1], 0)
            os.set_inheritable(guest["sudo"]["namespace"], True)
    else:
        same = [identity.table(it, it, 0) for it in root["own"]]
        if "max_tasks" in guest:
            # Each uid has its own count. A namespace's maker's limit bounds all of them together.
            kernel.prepare_user_namespace(same[0], same[1])(0)
            linux.lower_limit(resource.RLIMIT_NPROC, guest["max_tasks"] + _GUEST_TASKS)
        kernel.prepare_user_namespace(same[0], same[1])(0)
        linux.switch_user(uid, gid, groups)
        linux.set_capabilities((1 << 38) - 1)  # Which a change of uid has put out of effect.
    _hold_the_guest(guest)


def _hold_the_guest(setup: dict[str, Any]) -> None:
    """For a guest that may be subverted, do now what it would do to protect the host."""
    if program := setup.get("binds", {}).get("filter"):
        linux.load_seccomp(program)
        setup["binds"]["filter"] = b""
    linux.lower_limit(resource.RLIMIT_CORE, 1)
    if "max_tasks" in setup:
        linux.lower_limit(resource.RLIMIT_NPROC, setup["max_tasks"] + _GUEST_TASKS)
    if "stored" in setup:
        linux.lower_limit(resource.RLIMIT_FSIZE, max(setup["stored"][0], 16 << 20))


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
    if "memory" in request:
        with open("/tmp/meminfo", "xb", buffering=0) as file:
            file.write(sizes.meminfo(request["memory"]).encode())
        kernel.bind("/tmp/meminfo", "/proc/meminfo")
        kernel.make_read_only("/proc/meminfo")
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
        os.mkdir(f"/tmp/{name}")
        os.chmod(f"/tmp/{name}", 0o755)  # Or it would inherit a setgid bit of the state folder's.
    except FileExistsError:  # Earlier code may have closed it, even to us.
        os.chmod(f"/tmp/{name}", os.stat(f"/tmp/{name}").st_mode & 0o7777 | 0o700)
    kernel.bind(f"/tmp/{name}", path)


def _attach(binds: list[dict[str, Any]], trees: list[int], hostile: tuple[str, ...]) -> list[str]:
    """Returns where each bind went.

    No link is followed to a target that starts with one of `hostile`.
    """
    places: dict[str, str] = {}
    copies: list[str] = []
    for bind in binds:
        target = holder = bind["target"]
        while holder and holder not in places:
            holder = holder.rpartition("/")[0]
        if holder:  # The mount point is among the user's files, and no link there is followed.
            places[target] = places[holder] + target[len(holder) :]
        else:
            places[target] = os.path.realpath(target)
            if places[target] != target and target.startswith(hostile):
                raise _failure(target, "a link leads to it; use another target")
            _make_mount_point(places[target], bind["folder"], copies)
    for folder in copies:
        kernel.make_read_only(folder)
    for place, tree in zip(places.values(), trees, strict=True):
        point = os.open(place, os.O_PATH)
        if os.readlink(f"/proc/self/fd/{point}") != place:
            raise _failure(place, "a link leads to it; use another target")
        kernel.attach_tree(tree, point)
        os.close(point)
    return list(places.values())


def _move_workspace(old: str, new: str) -> None:
    """Leave a link, and not a second mount, so that a file can be renamed by either path."""
    copies: list[str] = []
    if new.startswith("/var/tmp/") and os.path.realpath("/var/tmp") == "/tmp":
        _make_writable("/var", copies)
        os.unlink("/var/tmp")
        os.mkdir("/var/tmp")
        kernel.bind("/tmp", "/var/tmp")
    if os.path.realpath(new) == new:  # A link of the image's, or of earlier code, is not followed.
        _make_mount_point(new, True, copies)
        kernel.attach_tree(kernel.copy_tree(old), new)
        _make_writable("/", copies)
        while os.path.ismount(old):  # A bound workspace lies over the sandbox's own.
            kernel.detach(old)
        if os.listdir(old):  # The image's own files.
            kernel.bind(new, old)
        else:
            os.rmdir(old)
            os.symlink(new, old)
    for folder in copies:
        kernel.make_read_only(folder)


def _make_mount_point(path: str, folder: bool, copies: list[str]) -> None:
    if os.path.exists(path):
        if os.path.isdir(path) != folder:
            raise _failure(path, "a file and a folder cannot cover each other; use another target")
        return
    nearest = path
    while not os.path.exists(nearest):
        nearest = os.path.dirname(nearest)
    if not os.path.isdir(nearest):
        raise _failure(path, f"{nearest!r} is a file; use another target")
    _make_writable(nearest, copies)
    os.makedirs(path if folder else os.path.dirname(path), exist_ok=True)
    if not folder:
        os.mknod(path)


def _make_writable(folder: str, copies: list[str]) -> None:
    """Cover a shared, read-only folder with one of our own that has the same entries."""
    if not os.statvfs(folder).f_flag & os.ST_RDONLY:
        return
    copies.append(folder)
    original = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    kernel.mount("tmpfs", folder, NO_SETUID | NO_DEVICES, "mode=755,size=16m")
    copy = "/.." if folder == "/" else folder  # "/" alone still leads to what is covered.
    with os.scandir(original) as entries:
        for entry in entries:
            path = f"{copy}/{entry.name}"
            if entry.is_symlink():
                os.symlink(os.readlink(entry.name, dir_fd=original), path)
            else:
                (os.mkdir if entry.is_dir() else os.mknod)(path)
                kernel.attach_tree(kernel.copy_tree(entry.name, original), path)
    os.close(original)
    if folder == "/":
        kernel.pivot_root(copy)


def _failure(path: str, cause: str) -> OSError:
    return OSError(errno.EINVAL, f"{MOUNT_FAILED} {path!r}: {cause}")


# 7. The image's Python


def exec_in_image(image: dict[str, Any], stream: int, setup: dict[str, Any]) -> NoReturn:
    _hold_the_guest(setup)
    os.dup2(_bundle(image, setup), 0)
    os.dup2(stream, 1)
    for fd in setup["join"]:
        os.set_inheritable(fd, True)
    if setup.get("probe"):
        os.write(stream, CONFINED)
    os.chdir("/")  # Or a relative PYTHONPATH would lead to the code's files.
    for python in image["pythons"]:
        try:
            os.execve(python, [python, *image["arguments"]], image["environment"])
        except OSError as error:
            failure = error
    raise failure


def _bundle(image: dict[str, Any], setup: dict[str, Any]) -> int:
    bundle = kernel.memory_file(b"guest")
    os.write(bundle, image["bundle"] + marshal.dumps(setup, 4))
    os.lseek(bundle, 0, os.SEEK_SET)
    return bundle


# 8. The jail of runsc


def enter_jail(
    request: dict[str, Any], shared: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any], int]:
    """In the child of step 5. Returns the first arguments of `gvisor.runner.serve`.

    runsc needs to mount, so it is root in a user namespace, where our mounts' flags are locked.
    """
    terms, setup = request["gvisor"], {**request["guest"], "spare": request["spare"]}
    places = _build({**request, "guest": setup}, shared)[2]
    for cgroup in request["code_cgroups"]:
        os.write(cgroup, b"0")
        os.close(cgroup)
    terms["mounts"] = terms["guest"]["mounts"] = _own_mounts(request, shared, places)
    setup.pop("bystander", None)
    setup["gvisor"], guest = terms["guest"], dict(shared["gvisor"])
    guest["python"] = next(filter(os.path.exists, guest["pythons"]), guest["pythons"][0])
    if setup.get("host_path") and guest["python"].startswith(f"{setup['host_path']}/"):
        # The workspace covers our virtual environment, and the guest must load nothing from that.
        guest["python"] = os.path.realpath(sys._base_executable)  # type: ignore[attr-defined]
        names = ("executable", "prefix", "exec_prefix", "path")
        terms["guest"]["sys"] = {name: getattr(sys, name) for name in names}
    if setup.get("probe"):
        os.write(request["stream"][0], CONFINED)

    trees = {JAILED_ROOT: kernel.copy_tree("/"), "/dev": kernel.copy_tree("/dev")}
    given = {"runsc": JAILED_RUNSC, "saved_image": JAILED_IMAGE, "pages": JAILED_PAGES}
    given["helpers"] = _JAILED_HELPERS
    trees |= {place: request[name][0] for name, place in given.items() if name in request}
    kernel.mount("tmpfs", _STAGE, NO_SETUID | NO_DEVICES, "mode=1777,size=16m")
    for place in ("/tmp", "/run", "/proc", "/whole-proc", *trees):
        (os.mknod if place == JAILED_RUNSC else os.mkdir)(_STAGE + place)
    for place, tree in trees.items():
        kernel.attach_tree(tree, _STAGE + place)
    os.mknod(closed := f"{_STAGE}/closed", 0)
    for place in (_STAGE + JAILED_ROOT + it for it, _ in terms["mounts"]):
        # runsc opens each mount point. It can open ours, which the code can read no more than this.
        if os.path.isfile(place) and not os.access(place, os.R_OK, effective_ids=True):
            kernel.bind(closed, place)
            kernel.make_read_only(place)
    for place in ("/proc", "/sys"):  # gVisor has its own.
        kernel.mount("tmpfs", _STAGE + JAILED_ROOT + place, READ_ONLY, "size=4k")
    # runsc may mount a /proc only while one is whole. It takes its size from the other.
    kernel.mount_proc(f"{_STAGE}/whole-proc")
    kernel.bind("/proc", f"{_STAGE}/proc")
    kernel.pivot_root(_STAGE)

    if terms["guest"]["has_range"]:
        same = [identity.table(it, it, 0) for it in request["root"]["own"]]
        kernel.prepare_user_namespace(same[0], same[1])(kernel.NEW_MOUNT)
        linux.switch_user(0, 0, [])
    else:
        kernel.enter_new_user_namespace(0, 0, kernel.NEW_MOUNT)
    linux.lower_limit(resource.RLIMIT_CORE, 1)
    if not request["code_cgroups"]:
        linux.lower_limit(resource.RLIMIT_NPROC, terms["tasks"])
    linux.load_seccomp(terms["filter"])
    return terms, guest, _bundle(guest, setup)


def _own_mounts(
    request: dict[str, Any], shared: dict[str, Any], places: list[str]
) -> list[tuple[str, bool]]:
    """What gVisor mounts apart from the root, outermost first, and whether each is writable."""
    own = dict(request["gvisor"]["guest"]["folders"])
    kept = (shared["scratch"][name] for name in _KEPT)
    found = {os.path.realpath(place): True for place in kept if place not in own}
    found |= {place: False for place in shared["covered"] if os.path.exists(place)}
    # All of them: from its own mount namespace, gVisor could rename one that it did not know of.
    for bind, place in zip(request.get("binds", ()), places, strict=True):
        found[os.path.realpath(place)] = bind["writable"]
    return sorted(found.items())
