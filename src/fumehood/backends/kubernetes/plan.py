"""From options to a pod's manifest, and to what holds in that pod. No I/O."""

import hashlib
import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any

from fumehood.backends import agent, image_settings, launch, seccomp
from fumehood.backends.base import WORKSPACE
from fumehood.backends.kubernetes import programs
from fumehood.backends.text import one_line
from fumehood.errors import BackendUnavailable, ConfigError
from fumehood.options import Options, images
from fumehood.protections import Protection, Protections

ROLE = "fumehood/role"
OWNER = "fumehood/owner"
MACHINE = "fumehood/machine"
ATTEMPT = "fumehood/attempt"
LEASE_SECONDS = 90

_DEFAULT_IMAGE = "python:3.13-slim"
_ACCOUNTS = ("passwd", "group")
_PAGE = 4096
_DAY = 86400
_LONGEST_DEADLINE = 2**31 - 1
_OURS = 32 << 20  # The guest and the carrier share the container's memory with the code.
_FIRST_UID, _UIDS = 1 << 20, 1 << 29
# An autoscaler would end a sandbox to empty its node.
_STAY = {
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
}
_UNITS = {
    **{unit: Decimal(1000) ** power for power, unit in enumerate(("m", "", *"kMGTPE"), -1)},
    **{f"{unit}i": Decimal(1024) ** power for power, unit in enumerate("KMGTPE", 1)},
}


@dataclass(frozen=True)
class Facts:
    """What the carrier found in the pod, before any code ran."""

    interfaces: int
    carrier: int
    machine: str
    disks: list[str]
    """The writable folders that are mounted, and are not in memory."""
    variables: dict[str, str]

    @classmethod
    def parse(cls, line: bytes) -> "Facts | None":
        with suppress(ValueError, RecursionError):
            match json.loads(line):
                case [int(up), int(pid), str(machine), list(disks), dict(variables)]:
                    if all(isinstance(it, str) for it in (*disks, *variables.values())):
                        return cls(up, pid, one_line(machine, 20), disks, variables)
        return None


def check(options: Options) -> None:
    agent.check(options)
    seccomp.checked(options.syscalls)
    if options.image and options.image.startswith("/"):
        raise ConfigError("the kubernetes back end cannot load an archive; push it to a registry")
    image_settings.require_named_grant(options, "kubernetes")


def claim_name(storage: str) -> str:
    return f"fumehood-{storage}"


def claim(options: Options) -> dict[str, Any]:
    assert options.storage is not None
    spec: dict[str, Any] = {
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": str(options.disk)}},
    }
    if options.storage_class:
        spec["storageClassName"] = options.storage_class
    metadata = {"name": claim_name(options.storage), "labels": {ROLE: "storage"}}
    return {"metadata": metadata, "spec": spec}


def canary(options: Options, name: str) -> dict[str, Any]:
    limits = {"memory": "64Mi", "cpu": "500m"}
    container = _container(options, "canary", programs.python(programs.CANARY), _FIRST_UID - 1)
    container["resources"] = {"limits": limits, "requests": {**limits, "cpu": "10m"}}
    spec = {**_pod(options), "containers": [container], "activeDeadlineSeconds": _DAY}
    return {"metadata": {"name": name, "labels": {ROLE: "canary"}}, "spec": spec}


@dataclass(frozen=True)
class Plan:
    """One pod: its manifest, its guest's setup, and what it then enforces."""

    options: Options
    name: str

    @cached_property
    def uid(self) -> int:
        """The kernel counts tasks by uid across the whole node, so sandboxes must not share one."""
        return _FIRST_UID + int(hashlib.sha256(self.name.encode()).hexdigest(), 16) % _UIDS

    @property
    def _user(self) -> str:
        return self.options.agent_user or "sandbox"

    def manifest(
        self, annotations: dict[str, str], policy: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        """`policy` owns the pod, which then goes with it. EKS shuts only pods that have owners."""
        options, uid, user = self.options, self.uid, self._user
        others = "root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false"
        accounts = agent.accounts(user, uid, uid, others, "root:x:0:\nnogroup:x:65534:", "/bin/sh")
        notes = {f"fumehood/{name}": it for name, it in zip(_ACCOUNTS, accounts, strict=True)}
        # A label's spelling is limited, and an annotation's value is not.
        notes["fumehood/labels"] = "\n".join(f"{k}={v}" for k, v in options.labels.items())
        deadline = max(30 * _DAY if options.storage else _DAY, (options.lifetime or 0) + 600)
        spec = {
            **_pod(options),
            "hostname": "sandbox",
            "hostAliases": [{"ip": "127.0.0.1", "hostnames": ["sandbox"]}],
            "dnsPolicy": "None",
            "dnsConfig": {"nameservers": ["127.0.0.1"]},
            "activeDeadlineSeconds": math.ceil(min(deadline, _LONGEST_DEADLINE)),
            "containers": [self._sandbox()],
            "volumes": self._volumes(),
        }
        low_ports = {"name": "net.ipv4.ip_unprivileged_port_start", "value": "0"}
        spec["securityContext"]["sysctls"] = [low_ports]
        if options.storage:
            spec["securityContext"] |= {"fsGroup": uid, "fsGroupChangePolicy": "OnRootMismatch"}
        if options.runtime:
            spec["runtimeClassName"] = options.runtime
        if options.pod_network == "remove":
            unplug = _container(options, "unplug", programs.python(programs.UNPLUG), 0)
            unplug["securityContext"]["capabilities"]["add"] = ["NET_ADMIN"]
            spec["initContainers"] = [{**unplug, "resources": self._resources()}]
        metadata: dict[str, Any] = {"name": self.name, "labels": {ROLE: "sandbox"}}
        if policy:
            kind = {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy"}
            named = {key: policy["metadata"][key] for key in ("name", "uid")}
            metadata["ownerReferences"] = [kind | named]
        return {"metadata": {**metadata, "annotations": notes | _STAY | annotations}, "spec": spec}

    def check_kept(self, wanted: dict[str, Any], pod: dict[str, Any]) -> None:
        """A webhook may have changed the pod, such as by adding a token or a sidecar."""

        def essentials(spec: dict[str, Any]) -> dict[str, object]:
            containers = [*spec["containers"], *spec.get("initContainers", ())]
            shared = ("hostNetwork", "hostPID", "hostIPC", "shareProcessNamespace")
            return {
                "containers": [(it["name"], it.get("command")) for it in containers],
                "security": [it.get("securityContext") for it in containers],
                "seccomp": spec.get("securityContext", {}).get("seccompProfile"),
                "mounts": [
                    (it["mountPath"], it["name"]) for it in containers[0].get("volumeMounts", ())
                ],
                "volumes": [sorted(it) for it in spec.get("volumes", ())],
                "namespaces": [name for name in shared if spec.get(name)],
                "runtime": self.options.runtime and spec.get("runtimeClassName"),
            }

        before, after = essentials(wanted["spec"]), essentials(pod["spec"])
        if changed := [name for name in before if before[name] != after[name]]:
            raise BackendUnavailable(
                f"the cluster changed the pod's settings ({', '.join(changed)}), so no code was"
                f" run; exempt pods with the label {ROLE} from its webhooks"
            )

    def check_facts(self, facts: Facts) -> None:
        options = self.options
        if facts.interfaces and options.pod_network == "remove":
            raise BackendUnavailable(
                "the pod still has a network interface after its init container, so no code was"
                " run; use pod_network='policy' with this runtime"
            )
        # Refused and not reported, since at the next start the report would be the code's own.
        if found := self._open_search_path(facts.variables):
            if options.agent_user:
                raise image_settings.unfit_for_agent(_image(options), found)
            if options.storage:
                raise ConfigError(
                    f"a named sandbox cannot have the image {_image(options)}: it has {found},"
                    " where code could plant a Python that skips our checks at the next start;"
                    " take that out of the image, and give it in `env`"
                )

    def guest_setup(self, facts: Facts) -> dict[str, object]:
        options = self.options
        setup: dict[str, object] = {
            "preload": list(options.preload),
            "home": self._home,
            "seccomp": seccomp.program(facts.machine, options.syscalls),
            "max_tasks": options.pids,
            "read_cgroup": True,
            "lease": LEASE_SECONDS,
        }
        if options.stored or options.runtime:  # Another kernel may not heed a tmpfs's size.
            setup["stored"] = (options.disk, [WORKSPACE, "/tmp", self._home])
        if options.agent_user:
            setup |= agent.guest_setup(self._user, self.uid, self.uid)
        else:
            setup["carrier"] = facts.carrier
        return setup

    def protections(self, isolation: str, pod: dict[str, Any], facts: Facts) -> Protections:
        options = self.options
        network = "its interface was removed, which was checked from inside"
        if options.pod_network == "policy":
            network = "a NetworkPolicy, checked against a canary; it may still reach its own node"
        disk = Protection(True, "one tmpfs; only memory limits the number of files")
        if options.stored:
            by = "volumes, which the kubelet checks only now and then, and a claim's not at all"
            disk = Protection(
                False, by, "use no name, and keep disk at half of memory or less", waived=True
            )
        elif options.runtime:
            by = "a tmpfs whose size another kernel may not heed; `memory` still bounds it"
            disk = Protection(False, by, "rely on `memory`, or leave `runtime` out", waived=True)
        if others := sorted(set(facts.disks) - {WORKSPACE, self._home, "/tmp"}):
            by = f"nothing caps {one_line(others[0], 80)}, which is on the node's disk"
            disk = Protection(False, by, "use an image with no VOLUME")
        if not options.executable_disk:
            remedy = "set the limits one by one, without profile='strict'"
            disk = Protection(False, "files on a pod's volumes can be run", remedy)
        privileges = Protection(True, f"uid {self.uid}, no capabilities, no-new-privileges")
        if options.agent_user:
            privileges = agent.protection(self._user, self.uid)
        items = {
            "files": Protection(True, "a pod with a read-only root, and no token or host folder"),
            "network": Protection(True, network),
            "processes": Protection(True, "the pod's PID and IPC namespaces"),
            "privileges": privileges,
            "syscalls": Protection(
                True, f"seccomp allowlist {seccomp.VERSION}, loaded by the guest"
            ),
            "memory": self._limit(pod, "memory"),
            "cpus": self._limit(pod, "cpu"),
            "pids": Protection(True, "RLIMIT_NPROC, on a uid of its own"),
            "disk": disk,
        }
        if found := self._open_search_path({**facts.variables, "PATH": ""}):
            by = "the guest, which is outside our filter, may import what the code has written"
            gap = Protection(False, by, f"use an image without {found}")
            items |= dict.fromkeys(("syscalls", "pids"), gap)
        image_id = pod["status"]["containerStatuses"][0]["imageID"]
        fingerprint = seccomp.fingerprint(options.syscalls, image_id)
        return Protections(
            items, backend="kubernetes", isolation=isolation, fingerprint=fingerprint
        )

    @property
    def _home(self) -> str:
        return agent.home(self._user)

    def _open_search_path(self, variables: dict[str, str]) -> str | None:
        return image_settings.open_search_path(variables, self.options, self._home)

    def _limit(self, pod: dict[str, Any], name: str) -> Protection:
        """A managed cluster may round a limit up to a size that it sells."""
        given = pod["spec"]["containers"][0].get("resources", {}).get("limits", {}).get(name)
        if given and _amount(given) <= _amount(self._resources()["limits"][name]):
            return Protection(True, "the container's cgroup")
        remedy = f"ask for that much, or exempt pods with the label {ROLE} from its webhooks"
        return Protection(False, f"the cluster changed the limit to {given or 'none'}", remedy)

    def _sandbox(self) -> dict[str, Any]:
        options = self.options
        # Not -I, which would pass to the forks that run the code. HOME keeps its files out.
        argv = ["python3", "-c", programs.FIRST, str(options.disk)]
        container = _container(options, "sandbox", argv, 0 if options.agent_user else self.uid)
        if options.agent_user:
            container["securityContext"]["capabilities"]["add"] = list(agent.CAPABILITIES)
        environment = {
            **launch.base_environment("/nonexistent", options.threads),
            "USER": self._user,
            # The kubelet's folders are root's, which git distrusts.
            "GIT_CONFIG_COUNT": "1",
            "GIT_CONFIG_KEY_0": "safe.directory",
            "GIT_CONFIG_VALUE_0": WORKSPACE,
        }
        kept = "kept" if options.storage else "disk" if options.stored else "memory"
        places = {
            WORKSPACE: (kept, "workspace"),
            self._home: (kept, "home"),
            "/tmp": ("disk" if options.stored else "memory", "tmp"),
            "/dev/shm": ("memory", "shm"),
            **{f"/etc/{name}": ("accounts", name) for name in _ACCOUNTS},
        }
        return container | {
            "workingDir": WORKSPACE,
            "env": [{"name": name, "value": value} for name, value in environment.items()],
            "resources": self._resources(),
            "volumeMounts": [
                {"mountPath": path, "name": volume, "subPath": part}
                for path, (volume, part) in places.items()
            ],
        }

    def _resources(self) -> dict[str, dict[str, str]]:
        options = self.options
        limits = {"memory": str(options.memory + _OURS), "cpu": f"{round(options.cpus * 1000)}m"}
        # Sandboxes mostly wait, so CPU is shared out. Memory cannot be.
        requests = {**limits, "cpu": f"{math.ceil(options.cpus * 100)}m"}
        return {"limits": limits, "requests": requests}

    def _volumes(self) -> list[dict[str, Any]]:
        options = self.options
        in_memory = options.memory // 4 if options.stored else options.disk
        size = max(in_memory // _PAGE, 1) * _PAGE
        accounts = [
            {"path": name, "fieldRef": {"fieldPath": f"metadata.annotations['fumehood/{name}']"}}
            for name in _ACCOUNTS
        ]
        volumes: list[dict[str, Any]] = [
            {"name": "memory", "emptyDir": {"medium": "Memory", "sizeLimit": str(size)}},
            {"name": "accounts", "downwardAPI": {"items": accounts}},
        ]
        if options.stored:
            volumes.append({"name": "disk", "emptyDir": {"sizeLimit": str(options.disk)}})
        if options.storage:
            source = {"claimName": claim_name(options.storage)}
            volumes.append({"name": "kept", "persistentVolumeClaim": source})
        return volumes


def _amount(quantity: str) -> Decimal:
    number, unit = re.split(r"(?<=\d)(?=[A-Za-z]*$)", quantity)
    return Decimal(number) * _UNITS[unit]


def _image(options: Options) -> str:
    """A vetted name is spelled out: a runtime may look for a short one in other registries."""
    is_vetted = options.allowed_images or options.owner
    if is_vetted and options.image and not images.is_digest(options.image):
        with suppress(ValueError):  # The node says what is wrong with it.
            registry, repository, tag, digest = images.reference(options.image)
            return f"{registry}/{repository}" + (f"@{digest}" if digest else f":{tag or 'latest'}")
    return options.image or _DEFAULT_IMAGE


def _pod(options: Options) -> dict[str, Any]:
    return {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
        "nodeSelector": {"kubernetes.io/os": "linux", **options.node_selector},
        "tolerations": [_toleration(taint) for taint in options.tolerations],
        "imagePullSecrets": [{"name": name} for name in options.pull_secrets],
    }


def _toleration(taint: str) -> dict[str, str]:
    pair, _, effect = taint.partition(":")
    key, has_value, value = pair.partition("=")
    operator = "Equal" if has_value else "Exists"
    return {"key": key, "operator": operator, "value": value, "effect": effect}


def _container(options: Options, name: str, argv: list[str], uid: int) -> dict[str, Any]:
    return {
        "name": name,
        "image": _image(options),
        "imagePullPolicy": "IfNotPresent",
        "command": argv,
        # Anyone may write to this file of the node's, so put it where only root can go.
        "terminationMessagePath": "/root/termination-log",
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "runAsNonRoot": uid != 0,
            "runAsUser": uid,
            "runAsGroup": uid,
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
