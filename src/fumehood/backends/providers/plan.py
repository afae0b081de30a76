"""From options to what the guest is told, and from what was found to what holds. No I/O."""

import hashlib
import json
from dataclasses import dataclass, fields

from fumehood.backends import agent, launch, seccomp
from fumehood.backends.providers.machine import Machine, Report
from fumehood.errors import BackendUnavailable, ConfigError
from fumehood.options import Options
from fumehood.options.values import format_size
from fumehood.protections import Protection, Protections

LEASE_SECONDS = 90
WHOLE_CORES = "ask for a whole number of cores"
WHOLE_MACHINE = "ask for that much, the nearest size that there is"

_OF_NATIVE = ("kernel", "confine", "folders", "identity", "set_ids", "sizes")
_MODULES = (*(f"backends.native.{name}" for name in _OF_NATIVE), "backends.providers.inside")
# Within the 65,536 that a container with a user namespace has.
_FIRST_UID, _UIDS = 20000, 40000
_SMALL = ("small", 512 << 20)  # That preset means the provider's smallest machine.
_USE_ROOT = "use a template or image whose root, or user with sudo, may make namespaces"


@dataclass(frozen=True)
class Facts:
    """What inside.py found, before any code ran."""

    root: bool
    namespaces: bool
    readonly: bool
    unplugged: bool
    filtered: bool
    """Whether the provider has put all of its user's processes under a seccomp filter."""

    @classmethod
    def parse(cls, line: bytes) -> "Facts | None":
        try:
            found = json.loads(line)
            return cls(*(found[it.name] is True for it in fields(cls)))
        except (ValueError, TypeError, KeyError, RecursionError):
            return None


def check(name: str, options: Options) -> None:
    agent.check(options)
    seccomp.checked(options.syscalls)
    if taken := [label for label in options.labels if label.startswith("fumehood-")]:
        raise _cannot(name, "labels", f"names such as {taken[0][:40]!r} are ours; use another")


@dataclass(frozen=True)
class Plan:
    """One rented machine: its guest's setup, and what it then enforces."""

    options: Options
    id: str

    @property
    def uid(self) -> int:
        """The kernel counts tasks by uid, and a provider's containers may share a kernel."""
        return _FIRST_UID + int(hashlib.sha256(self.id.encode()).hexdigest(), 16) % _UIDS

    @property
    def variables(self) -> dict[str, str]:
        return {**launch.base_environment("/nonexistent", self.options.threads), "USER": self._user}

    @property
    def _user(self) -> str:
        return self.options.agent_user or "sandbox"

    def payload(self, report: Report) -> bytes:
        options = self.options
        setup: dict[str, object] = {
            "preload": list(options.preload),
            "home": agent.home(self._user),
            "max_tasks": options.pids,
            # The poll must act before the machine runs out, or the kill would have no name.
            "watch_memory": min(options.memory, report.memory * 7 // 8),
            "lease": LEASE_SECONDS,
        }
        if options.agent_user:
            setup |= agent.guest_setup(self._user, self.uid, self.uid)
        terms = {
            "guest": setup,
            "seccomp": {it: seccomp.program(it, options.syscalls) for it in ("x86_64", "aarch64")},
            "user": self._user,
            "uid": self.uid,
            "agent": bool(options.agent_user),
            "stored": options.stored,
            "disk": options.disk,
            "tmpfs": options.memory // 4 if options.stored else options.disk,
            "executable": options.executable_disk,
        }
        return launch.payload(terms, _MODULES[-1], _MODULES)

    def check_machine(self, name: str, report: Report) -> None:
        for holds, what in (
            (report.is_shut, "network is shut"),
            (report.is_private, "ports are private"),
        ):
            if not holds:
                raise BackendUnavailable(
                    f"{name} does not confirm that the machine's {what}, so no code was run; use"
                    " an account that may set its sandboxes' network"
                )

    def check_facts(self, name: str, facts: Facts) -> None:
        if self.options.agent_user and not facts.root:
            raise _cannot(name, "agent_user", f"this machine has no second uid for us; {_USE_ROOT}")
        if "readonly_root" in self.options.asked and not facts.readonly:
            raise _cannot(name, "readonly_root", f"this machine does not allow it; {_USE_ROOT}")

    def protections(self, machine: Machine, report: Report, facts: Facts) -> Protections:
        root = "read-only" if facts.readonly else "writable where the code's user may write"
        network = f"shut by {machine.name}, as its API confirms"
        if facts.namespaces or facts.unplugged:
            network += ", and the code has no interface but loopback"
        processes = "PID and IPC namespaces, in a machine of its own"
        if not facts.namespaces:
            processes = "a machine of its own, in which the code can end its own sandbox"
        items = {
            "files": Protection(True, f"a machine with none of your files; its root is {root}"),
            "network": Protection(True, network),
            "processes": Protection(True, processes),
            **self._powers(machine, facts),
            "memory": self._memory(machine, report),
            "cpus": self._cpus(report),
            "disk": self._disk(facts),
        }
        if not facts.namespaces and machine.has_open_agent:
            cause = f"the code can have {machine.name}'s agent run commands outside our limits"
            gap = Protection(False, cause, _USE_ROOT)
            items |= dict.fromkeys(("privileges", "syscalls", "pids", "disk"), gap)
        fingerprint = seccomp.fingerprint(self.options.syscalls, f"{machine.name} {report.source}")
        return Protections(
            items, backend=machine.name, isolation=machine.isolation, fingerprint=fingerprint
        )

    def _powers(self, machine: Machine, facts: Facts) -> dict[str, Protection]:
        who = f"uid {self.uid}" if facts.root else f"{machine.name}'s own user"
        found = {
            "privileges": Protection(True, f"{who}, no capabilities, no-new-privileges"),
            "syscalls": Protection(True, f"seccomp allowlist {seccomp.VERSION}"),
            "pids": Protection(True, "RLIMIT_NPROC"),
        }
        if self.options.agent_user:
            found["privileges"] = agent.protection(self._user, self.uid)
        if not (facts.root or facts.filtered):
            cause = "the code shares its uid with processes that are not confined"
            return dict.fromkeys(found, Protection(False, cause, _USE_ROOT))
        return found

    def _memory(self, machine: Machine, report: Report) -> Protection:
        size = format_size(report.memory)
        if report.memory <= self.options.memory:
            return Protection(True, f"the machine has only {size}, and the guest keeps an eighth")
        by = (
            f"polled by the guest, which misses shared memory; the hard cap is the machine's {size}"
        )
        if report.memory <= machine.memory_for(self.options):
            if (self.options.resources, self.options.memory) == _SMALL:
                return Protection(True, f"the preset's machine has {size}; less is only polled")
            return Protection(False, by, WHOLE_MACHINE)
        return Protection(False, by, "ask for that much, or use a smaller template or snapshot")

    def _cpus(self, report: Report) -> Protection:
        by = f"the machine has {report.cpus:g} of them"
        if report.cpus <= self.options.cpus:
            return Protection(True, by)
        if self.options.cpus % 1:
            return Protection(False, f"{by}, and no part of one can be had", WHOLE_CORES)
        return Protection(False, by, "ask for that many, or use a smaller template or snapshot")

    def _disk(self, facts: Facts) -> Protection:
        if facts.namespaces and not self.options.stored:
            return Protection(True, "one tmpfs")
        if not (facts.namespaces or self.options.executable_disk):
            return Protection(False, "files that the code writes can be run", _USE_ROOT)
        remedy = (
            "use no name, and keep disk at half of memory or less"
            if facts.namespaces
            else _USE_ROOT
        )
        return Protection(
            False, "only the size of the machine's own disk bounds it", remedy, waived=True
        )


def _cannot(name: str, option: str, reason: str) -> ConfigError:
    return ConfigError(f"the {name} back end cannot honour {option!r}: {reason}")
