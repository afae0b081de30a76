"""From options to a container's settings, and the check that the engine kept them. No I/O."""

import json
import math
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fumehood.backends import agent, binds, image_settings, launch, root, seccomp
from fumehood.backends.base import WORKSPACE
from fumehood.backends.docker import fallback, mounts, sight
from fumehood.backends.docker.container import SCRATCH_LABEL, owner_labels, uses_host_kernel
from fumehood.backends.docker.engine import EngineReport
from fumehood.backends.docker.images import Image, User, open_search_path
from fumehood.backends.docker.storage import volume_name
from fumehood.backends.text import one_line
from fumehood.errors import BackendUnavailable
from fumehood.options import Options

HOME = "/tmp/.home"

_NO_HOME = "/nonexistent"
_PAGE = 4096
_CPU_PERIOD = 100_000  # Microseconds.
_MOST_PIDS = 1 << 22  # The kernel refuses more.
_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# The engine cannot share one tmpfs between folders, so each gets some sixteenths of `disk`.
_SHARES = {WORKSPACE: 8, "/tmp": 7, "/dev/shm": 1}
_HOME_SHARE = 4  # Out of that of /tmp, where the home folder is not inside it.
# Giving this list replaces the engine's own, which is the first row. The second row is the
# file systems that a runtime adds, outside `disk`, and that root could write to.
_READONLY_PATHS = (
    *("/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"),
    *("/dev", "/dev/mqueue", "/sys/fs/cgroup"),
)
# What Podman mounts in every container, none of it with the host's data.
_PODMANS_MOUNTS = (
    *("/", "/run/.containerenv", "/etc/crypto-policies/back-ends", "/etc/crypto-policies/config"),
    *(f"/etc/{it}" for it in ("hosts", "hostname", "resolv.conf", "passwd", "group", "localtime")),
)
_LIMIT_FIELDS = {"memory": "Memory", "swap": "MemorySwap", "cpus": "CpuQuota", "pids": "PidsLimit"}
# How engines begin a warning that they dropped a limit.
_LIMIT_WARNINGS = {
    "memory": "support memory limit",
    "swap": "support swap limit",
    "cpus": "support cpu cfs",
    "pids": "support pids limit",
}


@dataclass(frozen=True)
class Plan:
    """One container, as we mean it to be."""

    options: Options
    engine: EngineReport
    image: Image
    user: User
    uses_fallback: bool = False
    lasting_volume: str | None = None
    """The name of a /workspace that the container's death leaves behind."""

    @property
    def tests_python(self) -> bool:
        """Whether the container starts by saying if the image's Python can run the guest."""
        return (self.options.image is not None or self.has_used_root) and not self.uses_fallback

    @property
    def keeps_root(self) -> bool:
        return self.options.storage is not None and not self.options.readonly_root

    @property
    def has_used_root(self) -> bool:
        """Whether earlier code may have written to the root."""
        return self.keeps_root or self.options.capture is not None

    @property
    def may_run_earlier_code(self) -> bool:
        """Whether the container's first program could be one that earlier code left."""
        is_open = self.options.storage and open_search_path(self.image, self.options)
        return self.has_used_root or bool(is_open)

    @property
    def home(self) -> str:
        return agent.home(name) if (name := agent.name_in(self.options)) else HOME

    @property
    def _hides_home(self) -> bool:
        """Python would run what earlier code left in the home folder, before it ran the guest."""
        return bool(self.options.storage) or self.home != HOME

    @property
    def steps_down(self) -> bool:
        """Whether the guest starts as root only so that its stream is root's.

        gVisor lets a stream's owner open it through /proc. A Python that we cannot vouch for gets
        no root where it could leave a setuid file on the host.
        """
        options = self.options
        is_unsure = options.image or self.may_run_earlier_code
        if is_unsure and any(bind.writable for bind in options.binds):
            return False
        return self.gvisor and self.user.uid != 0 and not (options.agent_user or options.sudo)

    @property
    def _first_capabilities(self) -> tuple[str, ...]:
        more = ("SETGID", "SETUID", "SETPCAP") if self.steps_down else ()
        return tuple(dict.fromkeys((*self.capabilities, *more)))

    @property
    def _first_user(self) -> str:
        starts_as_root = self.options.agent_user or self.options.sudo or self.steps_down
        return "0:0" if starts_as_root else f"{self.user.uid}:{self.user.gid}"

    @property
    def capabilities(self) -> tuple[str, ...]:
        options = self.options
        if options.agent_user:
            return agent.CAPABILITIES
        if options.sudo:
            return tuple(dict.fromkeys((*options.capabilities, *root.CAPABILITIES)))
        # Not for a root that only stands in for the owner of a mount.
        installs = options.user is not None and self.user.uid == 0 and not options.readonly_root
        return tuple(dict.fromkeys((*options.capabilities, *(root.INSTALLING if installs else ()))))

    @property
    def runtime(self) -> str:
        return self.options.runtime or self.engine.default_runtime

    @property
    def gvisor(self) -> bool:
        return self.runtime in self.engine.gvisor_runtimes or "runsc" in self.runtime.split(".")

    @property
    def podman(self) -> bool:
        return self.engine.product == "Podman"

    @property
    def on_host_kernel(self) -> bool:
        """Whether the runtime is known to apply cgroups and seccomp to the code itself."""
        if self.runtime in self.engine.runtimes:
            return self.runtime in self.engine.runc_runtimes
        return not self.gvisor and uses_host_kernel(self.runtime)

    @property
    def engine_filters(self) -> bool:
        # Podman takes a profile only as a file on its own machine.
        return self.on_host_kernel and self.engine.seccomp and not self.podman

    @cached_property
    def _security_options(self) -> list[str]:
        options, found = self.options, ["no-new-privileges"]
        if self.engine_filters:
            profile = seccomp.engine_profile(options.syscalls, guarded_disk=self.stored)
            found.append(f"seccomp={json.dumps(profile)}")
        if options.binds and self.engine.selinux:
            # SELinux keeps a container from the user's files, unless they are relabelled for good.
            found.append("label=disable")
        return found

    @property
    def _program(self) -> str:
        # Podman mounts what its mounts.conf lists, and does not say so.
        planned = [*_PODMANS_MOUNTS, *self._tmpfs(), *(it["Target"] for it in self._mounts())]
        is_known = self.gvisor or self.on_host_kernel
        look = sight.program(planned if self.podman else (), asks_kernel=not is_known)
        return (fallback.FITNESS_TEST if self.tests_python else "") + look + launch.BOOTSTRAP

    def settings(self, labels: Mapping[str, str]) -> dict[str, Any]:
        """The body of the call that creates the container."""
        options = self.options
        environment = launch.base_environment(
            _NO_HOME if self._hides_home else HOME, options.threads
        )
        # Last, so that nothing the code wrote can stand in for the guest's python3.
        environment["PATH"] = f"{self.image.path or _DEFAULT_PATH}:{self.home}/.local/bin"
        if self.uses_fallback:
            environment["PATH"] += f":{fallback.FOLDER}/bin"
        if options.binds and options.user is None:
            environment["USER"] = "sandbox"  # The image may have no name for the folder's owner.
        # Podman leaves the image's resolver in place. With none named, clients ask loopback.
        masks = ["mask=/etc/resolv.conf"] if self.podman else []
        return {
            "Image": self.image.id,
            # The image's PYTHONHOME and PYTHONPATH are not meant for a Python that we lend.
            "Entrypoint": [fallback.PYTHON, "-E"] if self.uses_fallback else ["python3"],
            "Cmd": ["-c", self._program],
            "Healthcheck": {"Test": ["NONE"]},
            "Env": [f"{name}={value}" for name, value in environment.items()],
            "User": self._first_user,
            "WorkingDir": WORKSPACE,
            "Hostname": "sandbox",
            "Labels": {**options.labels, **labels},
            # With these, a hang-up ends the guest's input, then the guest, then the container.
            "OpenStdin": True,
            "StdinOnce": True,
            "AttachStdin": True,
            "AttachStdout": True,
            "AttachStderr": True,
            "Tty": False,
            "HostConfig": {
                "AutoRemove": not self.keeps_root,
                "Runtime": self.runtime,
                "Init": False,
                # Any other driver would write the whole stream to the engine's disk.
                "LogConfig": {"Type": "none"},
                "NetworkMode": "none",
                "Dns": ["127.0.0.1"],
                "DnsSearch": ["."],
                "ExtraHosts": ["sandbox:127.0.0.1"],
                "Sysctls": {"net.ipv4.ip_unprivileged_port_start": "0"},
                "IpcMode": "private",
                "CgroupnsMode": "private",
                "Privileged": False,
                "CapDrop": ["ALL"],
                "CapAdd": list(self._first_capabilities),
                "SecurityOpt": self._security_options + masks,
                "ReadonlyRootfs": options.readonly_root,
                "ReadonlyPaths": list(_READONLY_PATHS),
                "Tmpfs": self._tmpfs(),
                "Mounts": self._mounts(),
                **self._limits(),
            },
        }

    def check(self, container: Mapping[str, Any], warnings: list[str]) -> frozenset[str]:
        """Compare the created container with the plan, and return the limits that it kept.

        An engine, or a proxy before it, may drop or change a setting and still report success.
        """
        host, options = container["HostConfig"], self.options
        writable = {
            mount["Destination"]: mount.get("RW", True)
            for mount in container.get("Mounts") or ()
            if mount["Type"] != "tmpfs"
        }
        planned = {mount["Target"]: not mount.get("ReadOnly") for mount in self._mounts()}
        security = set(host.get("SecurityOpt") or ())
        added = {name.removeprefix("CAP_") for name in host.get("CapAdd") or ()}
        dropped = host.get("CapDrop") or ()
        others = security - set(self._security_options)
        modes = (host.get("PidMode") or "", host.get("IpcMode") or "")
        kept = {
            "network": host.get("NetworkMode") == "none",
            "privileges": not host.get("Privileged"),
            # Podman spells out what ALL stands for.
            "capabilities": ("ALL" in dropped or (self.podman and dropped))
            and added <= set(self._first_capabilities),
            "devices": not (host.get("Devices") or host.get("DeviceRequests")),
            "user": container["Config"].get("User") == self._first_user,
            "namespaces": not any(mode.startswith(("host", "container:")) for mode in modes),
            "security options": security >= set(self._security_options),
            # Of two profiles, the engine takes the later.
            "seccomp": not (self.engine_filters and any(it.startswith("seccomp") for it in others)),
            "read-only root": host.get("ReadonlyRootfs") or not options.readonly_root,
            "mounts": writable == planned,
            "kept root": not (self.keeps_root and host.get("AutoRemove")),
            "tmpfs": set(host.get("Tmpfs") or ()) == set(self._tmpfs()),
            "log driver": (host.get("LogConfig") or {}).get("Type") == "none",
            "runtime": host.get("Runtime") == self.runtime or self.podman,
        }
        if lost := [name for name, holds in kept.items() if not holds]:
            raise BackendUnavailable(
                f"the container engine changed the sandbox's settings ({', '.join(lost)}), so no "
                "code was run; check its configuration and plug-ins, or use another engine"
            )
        limits, warned = self._limits(), " ".join(warnings).lower()
        return frozenset(
            name
            for name, field in _LIMIT_FIELDS.items()
            if field in limits
            and host.get(field) == limits[field]
            and _LIMIT_WARNINGS[name] not in warned
        )

    def confirm(self, kept: frozenset[str], seen: sight.Sight) -> frozenset[str]:
        """Of the limits that the engine says it kept, those that the container has."""
        if seen.strays:
            raise BackendUnavailable(
                f"Podman mounted {one_line(seen.strays)} in the sandbox unasked, so no code was "
                "run; take that out of its mounts.conf, or use another engine"
            )
        # Another kernel hides the host's cgroup.
        return kept & seen.limits(self._limits()) if self.on_host_kernel else kept

    def guest_setup(self, limits: frozenset[str]) -> dict[str, object]:
        """What the guest must do because the engine does not."""
        options = self.options
        setup: dict[str, object] = {"preload": list(options.preload)}
        if self._hides_home:
            setup["home"] = self.home
        if options.agent_user:
            setup |= agent.guest_setup(options.agent_user, self.user.uid, self.user.gid)
        if options.sudo:
            ids = (self.user.uid, self.user.gid)
            setup["sudo"] = root.guest_setup(self.capabilities) | {"user": (*ids, [])}
        if self.steps_down:
            setup["user"] = (self.user.uid, self.user.gid, root.mask(self.capabilities))
        if not self.engine_filters:
            setup["seccomp"] = seccomp.program(
                self.engine.architecture, options.syscalls, guarded_disk=self.stored
            )
        if self.on_host_kernel and limits:
            setup["read_cgroup"] = True
        if not self.on_host_kernel or "pids" not in limits:
            setup["max_tasks"] = options.pids
        if "memory" not in limits:
            setup["watch_memory"] = options.memory
        if self.stored:
            setup["stored"] = (options.disk, list(self.volumes))
        if options.binds:
            # Other kernels number the inodes in their own way.
            verify = self.on_host_kernel and mounts.shares_our_kernel(self.engine)
            machine = self.engine.architecture
            setup["binds"] = binds.guest_setup(options.binds, machine, verify=verify)
        return setup

    @property
    def stored(self) -> bool:
        """The engine copies an image's files into a volume, but not into a tmpfs."""
        return self.options.stored or bool(image_settings.seeded(self.options))

    @property
    def volumes(self) -> tuple[str, ...]:
        folders = [WORKSPACE, "/tmp"] if self.stored else []
        if self.options.stored and self._hides_home:
            folders.append(self.home)
        return tuple(folder for folder in folders if not self._is_bound(folder))

    def _is_bound(self, path: str) -> bool:
        return any(f"{path}/".startswith(f"{bind.target}/") for bind in self.options.binds)

    def _mounts(self) -> list[dict[str, Any]]:
        volume = {"Type": "volume", "VolumeOptions": {"NoCopy": True}}
        found: list[dict[str, Any]] = [{**volume, "Target": folder} for folder in self.volumes]
        parts = {WORKSPACE: "workspace", self.home: "home"} | (
            {"/tmp": "tmp"} if self.keeps_root else {}
        )
        for mount in found:
            copying = {"NoCopy": mount["Target"] not in image_settings.seeded(self.options)}
            mount["VolumeOptions"] = copying
            if self.options.storage and mount["Target"] in parts:
                mount["Source"] = volume_name(self.options.storage, parts[mount["Target"]])
                continue
            labels = {SCRATCH_LABEL: "1"}
            if self.lasting_volume and mount["Target"] == WORKSPACE:
                mount["Source"], labels = self.lasting_volume, labels | owner_labels()
            mount["VolumeOptions"] = {**copying, "Labels": labels}
        if self.uses_fallback:
            name = fallback.volume_name()
            found.append({**volume, "Source": name, "Target": fallback.FOLDER, "ReadOnly": True})
        return found + [mounts.settings(bind) for bind in self.options.binds]

    @property
    def _shares(self) -> dict[str, int]:
        if self.home == HOME:
            return _SHARES
        return {**_SHARES, "/tmp": _SHARES["/tmp"] - _HOME_SHARE, self.home: _HOME_SHARE}

    def mode_of(self, folder: str) -> int:
        return 0o755 if folder in (WORKSPACE, self.home) else 0o1777

    def _pages(self, folder: str) -> int:
        total = min(self.options.disk, self.options.memory // 2)
        return max(1, total * self._shares[folder] // 16 // _PAGE)  # To a tmpfs, 0 means no limit.

    def _tmpfs(self) -> dict[str, str]:
        options = self.options
        # The engine would give each VOLUME of the image a writable folder with no cap.
        tmpfs = {posixpath.normpath(f"/{path.lstrip('/')}"): "ro" for path in self.image.volumes}
        if self.podman:  # Or it puts the host's subscription keys there.
            tmpfs["/run/secrets"] = "ro,notmpcopyup"
        for path in tmpfs:
            if any(bind.target.startswith(f"{path}/") for bind in options.binds):
                tmpfs[path] = "size=4k,nr_inodes=128,mode=755"  # Room only for mount points.
        if self.podman and options.readonly_root:
            # It adds these two with no cap, and must itself make mount points in the first.
            tmpfs |= {"/run": "size=16k,mode=755,notmpcopyup", "/var/tmp": "ro,notmpcopyup"}
        for folder in self._shares:
            pages = self._pages(folder)
            flags = [
                "rw,nosuid,nodev",
                "exec" if options.executable_disk else "noexec",
                f"size={pages * _PAGE}",
                f"mode={self.mode_of(folder):o}",
            ]
            # runc may copy the mode of the image's folder, so the user must own the tmpfs.
            if self.podman:
                flags += ["U", "notmpcopyup"]
            else:
                flags += [f"uid={self.user.uid}", f"gid={self.user.gid}"]
                # An empty file takes no page, but about 1 KiB of the kernel's memory.
                flags += [f"nr_inodes={max(pages, 64)}"]
            tmpfs[folder] = ",".join(flags)
        return {
            path: flags
            for path, flags in tmpfs.items()
            if path not in self.volumes and not self._is_bound(path)
        }

    def _limits(self) -> dict[str, int]:
        options = self.options
        tasks = options.pids + 1  # The guest is one.
        if not self.on_host_kernel:
            # The cgroup counts the runtime's own threads, and reaching it ends the whole sandbox.
            tasks = 8 * tasks + 512
        wanted = {
            "memory": {"Memory": options.memory},
            "swap": {"MemorySwap": options.memory},
            "cpus": {"CpuPeriod": _CPU_PERIOD, "CpuQuota": math.ceil(options.cpus * _CPU_PERIOD)},
            "pids": {"PidsLimit": min(tasks, _MOST_PIDS)},
        }
        if "memory" not in self.engine.limits:
            del wanted["swap"]
        return {
            field: value
            for name in wanted
            if name in self.engine.limits
            for field, value in wanted[name].items()
        }
