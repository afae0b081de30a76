"""Every option, declared once. `Option` says what each part of a declaration means.

Flags, variables, TOML keys, help, what is sent and stored, a server's policy and the audit's digest
all follow from here. After a change, `scripts/generate` rewrites `keywords.py` and the manual.
"""

import math
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import TYPE_CHECKING, Any

from fumehood.errors import ConfigError
from fumehood.options import values
from fumehood.options.model import GIB, KIB, MIB, TIB, Internals, Option, declare, lazily

if TYPE_CHECKING:
    from fumehood.options.mounts import Mount
    from fumehood.options.network_credentials import Credential
    from fumehood.options.rate_limiter import Limit, RateLimiter
    from fumehood.options.services import Service
    from fumehood.options.tokens import Tokens

# The sections of `--help` and of the manual, with what their options have in common.
_limit = partial(declare, group="Limits", key="limit")
_files = partial(declare, group="Files", enforced_by="supervisor")
_network = partial(declare, group="Network", enforced_by="supervisor", changes="live")
_software = partial(declare, group="Software", confines=False)
_lifetime = partial(
    declare, group="Lifetime and snapshots", enforced_by="supervisor", confines=False
)
_isolation = partial(declare, group="Isolation", key="grant")
_records = partial(declare, group="Records and rates", enforced_by="supervisor", confines=False)
_microvm = partial(declare, group="MicroVM", enforced_by="microvm")
_kubernetes = partial(declare, group="Kubernetes", enforced_by="kubernetes", confines=False)
_server = partial(
    declare, group="Server", enforced_by="remote", sent_to="nobody", key="ignored", confines=False
)


@dataclass(frozen=True, kw_only=True)
class Options(Internals):
    """One sandbox's options, parsed. Sizes are bytes and times are seconds. `resolve` makes one."""

    profile: str = _limit(
        "default",
        values.choice("default", "strict", "dev"),
        "NAME",
        "A set of options: default, the tighter strict, or dev for work on a project.",
        more="See [profiles](#profiles).",
        key="open",
    )
    resources: str | None = _limit(
        None,
        values.word(r"[\w-]+", "the name of a preset, such as small", lower=True),
        "NAME",
        "A preset of memory, CPUs and disk: small, large, or your own.",
        key="open",
        confines=False,
        enforced_by="supervisor",
    )
    timeout: float | None = _limit(
        30.0,
        values.duration,
        "TIME",
        "Kill the code after this long; none lifts it.",
        more="It counts from the code's start. `spawn` has none unless the call gives one.",
        changes="live",
        enforced_by="supervisor",
    )
    # Python itself needs about 10 MiB.
    memory: int = _limit(
        GIB,
        values.size(16 * MIB, 64 * TIB),
        "SIZE",
        "Memory, with no swap.",
        more="At least 16m.",
        most=8 * GIB,
        changes="start",
    )
    # The scheduler's smallest quota is a hundredth of its period.
    cpus: float = _limit(
        1.0,
        values.number(0.01, 4096),
        "NUMBER",
        "How many cores' worth of CPU time.",
        most=4.0,
        changes="start",
    )
    pids: int = _limit(
        256,
        values.count(1, 1 << 21),
        "COUNT",
        "Processes and threads at once.",
        most=2048,
        changes="start",
    )
    disk: int = _limit(
        512 * MIB,
        values.size(64 * KIB, 1024 * TIB),
        "SIZE",
        "Space for files; by default, half of memory.",
        more="At least 64k. See [disk](limits.md#the-disk-limit).",
        unset="half of `memory`; 10g with a `workspace`, `sudo` or a name",
        most=50 * GIB,
        changes="start",
    )
    max_output: int = _limit(
        MIB,
        values.size(1, 16 * GIB),
        "SIZE",
        "Output kept, for each stream.",
        more="The code runs on past it.",
        most=16 * MIB,
        enforced_by="supervisor",
        changes="live",
    )
    max_file: int = _limit(
        256 * MIB,
        values.size(1, 1024 * TIB),
        "SIZE",
        "The largest file sent in or out.",
        most=256 * MIB,
        enforced_by="supervisor",
        changes="live",
    )
    max_processes: int = _limit(
        16,
        values.count(1, 4096),
        "COUNT",
        "Commands at once in one sandbox.",
        most=64,
        enforced_by="supervisor",
        changes="live",
    )

    workspace: str | None = _files(
        None,
        values.folder,
        "FOLDER",
        "A folder of yours to work in, at /workspace.",
        more="See [the workspace](../guide/workspace.md).",
        accepts="str | PathLike[str]",
        sent_to="daemon",
    )
    """An absolute path on the caller's machine."""
    workspace_mode: str = _files(
        "review",
        values.choice("review", "direct", "readonly"),
        "MODE",
        "review works on a copy; direct and readonly use the folder itself.",
        more="See [a bound workspace](../guide/mounts.md#a-bound-workspace).",
        sent_to="daemon",
    )
    withhold: tuple[str, ...] = _files(
        (),
        values.patterns,
        "PATTERN",
        "Keep more of the workspace out, or with !PATTERN let a secret in.",
        more="Patterns are as in `.gitignore`.",
        sent_to="daemon",
    )
    mounts: "tuple[Mount, ...]" = _files(
        (),
        lazily("mounts", "parse_mounts"),
        "SOURCE:TARGET[:rw]",
        "Show a file or folder of yours inside, read-only unless :rw.",
        more="See [mounts](../guide/mounts.md).",
        accepts="Mounts",
        unordered=True,
        aliases=("--mount",),
        key="grant",
        enforced_by="backend",
        changes="start",
    )
    unsafe_mounts: tuple[str, ...] = _files(
        (),
        lazily("mounts", "parse_sources"),
        "SOURCE",
        "Let a path that is refused, such as a folder of keys, be mounted.",
        accepts="Iterable[str | PathLike[str]]",
        unordered=True,
        aliases=("--unsafe-mount",),
        changes="start",
    )
    file_roots: tuple[str, ...] = _files(
        (),
        values.sandbox_paths,
        "PATH",
        "Let file calls reach this folder of the sandbox too.",
        more="See [files](../guide/files.md).",
        accepts="Iterable[str | PathLike[str]]",
        unordered=True,
        aliases=("--file-root",),
        key="open",
    )

    allow: tuple[str, ...] = _network(
        (),
        lazily("network", "rules"),
        "RULE",
        "Let the code reach this: api.example.com, db.internal:5432, @pip.",
        unordered=True,
        key="open",
    )
    deny: tuple[str, ...] = _network(
        (),
        lazily("network", "rules"),
        "RULE",
        "Refuse this, whatever is allowed.",
        unordered=True,
        key="open",
    )
    credentials: "tuple[Credential, ...]" = _network(
        (),
        lazily("network", "credentials"),
        "FIELDS",
        "Add a secret to requests, outside: host=HOST,header=NAME,from=VARIABLE.",
        accepts="Iterable[Credential]",
        keyword=lazily("network", "credential_objects"),
        unordered=True,
        aliases=("--credential",),
        secret=True,
        key="objects",
    )
    hosts: Mapping[str, str] = _network(
        {},
        lazily("network", "hosts"),
        "NAME=ADDRESS",
        "Pin a name to an address.",
        key="grant",
    )
    trust: tuple[str, ...] = _network(
        (),
        lazily("network", "trust"),
        "FILE",
        "Trust this CA's certificates too.",
        more="They are for the servers that the code reaches; on `remote`, for its server.",
        accepts="Iterable[str | PathLike[str]] | PathLike[str]",
        unordered=True,
        sent_to="daemon",
        key="grant",
    )
    # The guest may have 512 channels, and needs some for other things.
    max_connections: int = _network(
        256,
        values.count(1, 448),
        "COUNT",
        "Connections out at once.",
        more="As many may come in through [ports](../guide/processes.md#ports). "
        "More are reset. At most 448.",
        key="limit",
        most=448,
    )
    max_upload: int | None = _network(
        None,
        lazily("network", "max_upload"),
        "SIZE",
        "All that the sandbox may send out.",
        more='It counts over its life, headers included. `"none"` lifts it.',
        key="limit",
    )

    image: str | None = _software(
        None,
        lazily("images", "image"),
        "IMAGE",
        "The image to run in: a reference, or the path of an archive.",
        more="See [images](../guide/images.md).",
        unset="[the back end's](../guide/images.md#on-each-back-end)",
        accepts="str | PathLike[str]",
        key="grant",
    )
    image_sha256: str | None = _software(
        None,
        lazily("images", "sha256"),
        "DIGEST",
        "The SHA-256 that the image's archive must have.",
        key="open",
    )
    allowed_images: tuple[str, ...] = _software(
        (),
        lazily("images", "allowed"),
        "SOURCE",
        "Allow only images from this registry, or with this digest.",
        more="See [restricting images](../guide/images.md#restricting-images).",
        unset="any",
        unordered=True,
        aliases=("--allowed-image",),
    )
    packages: tuple[str, ...] = _software(
        (),
        lazily("parsers", "parse_packages"),
        "REQUIREMENT",
        "Have this installed, once, with no network for the code: pandas, npm:lodash.",
        more="See [packages](../guide/packages.md).",
        unordered=True,
        aliases=("--package",),
        key="grant",
        enforced_by="supervisor",
    )
    toolchains: bool | None = _software(
        None,
        values.boolean,
        "",
        "Show your own compilers and runtimes, read-only: rustup, nvm, pyenv and others.",
        more="See [toolchains](../guide/root.md#your-toolchains).",
        unset="on with a `workspace`",
        key="grant",
        confines=True,
    )
    preload: tuple[str, ...] = _software(
        (),
        lazily("parsers", "modules"),
        "MODULE",
        "Import a Python module ahead of time.",
        key="grant",
    )
    env: Mapping[str, str] = _software(
        {},
        lazily("parsers", "environment"),
        "NAME[=VALUE]",
        "Set a variable inside, or pass on one of yours.",
        more="Only the flag passes one on, and no `.env` file is read.",
        aliases=("-e",),
        secret=True,
        key="open",
        enforced_by="supervisor",
        changes="live",
    )
    setup: tuple[str, ...] = _software(
        (),
        lazily("services", "setup"),
        "COMMAND",
        "Run this once, when the sandbox is made.",
        more="See [set-up and services](../guide/processes.md#set-up-and-services).",
        key="open",
        enforced_by="supervisor",
    )
    services: "tuple[Service, ...]" = _software(
        (),
        lazily("services", "services"),
        "COMMAND",
        "Keep this running from every start.",
        accepts="Iterable[Service | str] | Service",
        aliases=("--service",),
        key="open",
        enforced_by="supervisor",
    )
    functions: Mapping[str, Callable[..., object]] = _software(
        {},
        lazily("parsers", "host_functions"),
        None,
        "Functions of yours that the code may call.",
        more="A keyword only. See [host functions](../guide/host-functions.md).",
        accepts="Mapping[str, Callable[..., object]] | Iterable[Callable[..., object]]",
        secret=True,
        key="objects",
        changes="opener",
        confines=True,
        enforced_by="supervisor",
    )

    labels: Mapping[str, str] = _lifetime(
        {},
        values.pairs,
        "NAME=VALUE",
        "Label the sandbox.",
        aliases=("--label",),
        key="open",
    )
    idle_timeout: float | None = _lifetime(
        None,
        values.duration,
        "TIME",
        "Stop the sandbox once it has idled this long.",
        more="It idles with no `open`, command, cell, file call or connection to a published"
        " port. One without a name ends.",
        key="limit",
        confines=True,
        changes="live",
    )
    hibernate: bool = _lifetime(
        False,
        values.boolean,
        "",
        "Keep a named sandbox's memory on disk when it stops or idles out. Needs gVisor.",
        more="See [gVisor](gvisor.md#memory).",
        enforced_by="backend",
        key="grant",
        confines=False,
    )
    lifetime: float | None = _lifetime(
        None,
        values.duration,
        "TIME",
        "Stop the sandbox this long after a start or resume.",
        more="`setup` does not count. A run that it ends has the status `timeout`.",
        key="limit",
        confines=True,
        changes="live",
    )
    snapshot: str | None = _lifetime(
        None,
        lazily("parsers", "snapshot_reference"),
        "SNAPSHOT",
        "Start from this snapshot, by name or id.",
        more="The keyword also takes a [`Snapshot`](../guide/snapshots.md).",
        accepts="object",
        key="open",
    )
    snapshot_expiry: float | None = _lifetime(
        30 * 86400.0,
        values.duration,
        "TIME",
        "Remove its snapshots this long after last use.",
        more="`none` [keeps them](../guide/snapshots.md#expiry).",
        key="limit",
    )
    max_running: int = _lifetime(
        256,
        values.count(1, 1 << 20),
        "COUNT",
        "Named sandboxes running at once.",
        more="Paused ones count. One more is `RateLimited`.",
        sent_to="daemon",
        key="ignored",
        changes="opener",
    )

    # The digest has the boundary that this and `isolation` led to.
    backend: str = _isolation(
        "auto",
        values.word(r"[\w.-]+", "a name such as auto, native or docker", lower=True),
        "NAME",
        "What makes the sandbox: auto, native, gvisor, docker, microvm, kubernetes, e2b, daytona,"
        " remote.",
        more="See [what `auto` picks](../guide/boundaries.md#what-auto-picks).",
        sent_to="daemon",
        confines=False,
        enforced_by="supervisor",
    )
    isolation: str = _isolation(
        "process",
        values.choice("process", "gvisor", "vm"),
        "KIND",
        "The weakest boundary that you accept: process, gvisor or vm.",
        more="See [boundaries](../guide/boundaries.md).",
        key="open",
        confines=False,
        enforced_by="supervisor",
    )
    runtime: str | None = _isolation(
        None,
        values.word(r"\w[\w.-]*|(/|~/)[ -~]+", "a runtime's name, or the absolute path of runsc"),
        "NAME",
        "The container runtime: runsc gives gVisor.",
        more="On `gvisor`, the path of runsc. On `kubernetes`, a RuntimeClass.",
        unset="the engine's",
    )
    sudo: bool = _isolation(
        False,
        values.boolean,
        "",
        "Give the code sudo, and a root file system of its own to write.",
        more="See [root inside](../guide/root.md).",
    )
    readonly_root: bool = _isolation(
        True, values.boolean, "", "Keep the root file system read-only."
    )
    user: str | None = _isolation(
        None,
        lazily("parsers", "user"),
        "USER",
        "Run the code as this user.",
        more="A name or a number, with `:GROUP` if wanted.",
        unset="not root",
        accepts="str | int",
    )
    agent_user: str | None = _isolation(
        None,
        lazily("tokens", "agent_user"),
        "USER",
        "Run all code as this user, apart from the guest.",
        more="See [the keeper](../guide/keeper.md).",
    )
    tokens: "Tokens | None" = _isolation(
        None,
        lazily("tokens", "tokens"),
        "FIELDS",
        "Let the code ask for tokens: audience=NAME,from=VARIABLE.",
        more="They [prove which sandbox it is in](../guide/keeper.md#tokens).",
        accepts="Tokens",
        keyword=lazily("tokens", "tokens_object"),
        secret=True,
        key="objects",
        enforced_by="supervisor",
    )
    capabilities: tuple[str, ...] = _isolation(
        (),
        lazily("parsers", "capabilities"),
        "NAME",
        "Grant a Linux capability.",
        unordered=True,
    )
    """Upper case, without `CAP_`."""
    syscalls: tuple[str, ...] = _isolation(
        (),
        values.names(values.word(r"[a-z_]\w*", "names of system calls", lower=True)),
        "NAME",
        "Allow one more system call.",
        more="See [the allowlist](seccomp.md).",
        unordered=True,
    )
    spares: int = _isolation(
        1,
        values.count(0, 64),
        "COUNT",
        "Fresh native or gVisor sandboxes to keep ready.",
        sent_to="daemon",
        key="ignored",
        changes="opener",
        enforced_by="native",
        confines=False,
    )

    audit: str | None = _records(
        None,
        lazily("parsers", "audit"),
        "FILE",
        "Append a record of each event to this log.",
        more="If it cannot be written, runs are refused.",
        accepts="str | PathLike[str]",
    )
    """An absolute path on the caller's machine."""
    audit_include: tuple[str, ...] = _records(
        (),
        values.names(values.choice("code", "output")),
        "WHAT",
        "Put code, output or both in the records too.",
        unordered=True,
    )
    hooks: "tuple[Callable[..., object], ...]" = _records(
        (),
        lazily("parsers", "hooks"),
        "MODULE:FUNCTION",
        "Call this function with each event.",
        more="See [events](../guide/audit.md).",
        accepts="Iterable[Callable[[Any], object]] | Callable[[Any], object]",
        keyword=lazily("parsers", "hook_functions"),
        aliases=("--hook",),
        secret=True,
        key="objects",
        changes="opener",
    )
    rate_limiter: "RateLimiter | Limit | None" = _records(
        None,
        lazily("rate_limiter", "parse_limiter"),
        "FIELDS",
        "Limit each tenant, across commands: rate=10/m,burst=5,max_live=2.",
        more="The keyword also takes a [`RateLimiter`](../guide/rate-limits.md).",
        accepts="RateLimiter | str",
        sent_to="daemon",
        changes="opener",
    )
    tenant: str | None = _records(
        None,
        lazily("parsers", "tenant"),
        "NAME",
        "Whom the sandbox is for, in rate limits and records.",
        accepts="str | int",
        sent_to="daemon",
    )

    kernel: str | None = _microvm(
        None,
        values.file("a file such as /boot/vmlinuz"),
        "FILE",
        "The Linux kernel of a microVM.",
        unset="[found on the host](microvm.md#the-kernel-and-the-accelerator)",
        accepts="str | PathLike[str]",
        confines=False,
    )
    accelerator: str = _microvm(
        "kvm",
        values.choice("kvm", "emulation"),
        "NAME",
        "What runs a microVM: kvm, or the far slower emulation.",
    )
    docker: bool = _microvm(
        False,
        values.boolean,
        "",
        "Give a microVM sudo and a Docker engine of its own.",
        more="See [a private Docker](microvm.md#a-private-docker).",
        key="grant",
        enforced_by="backend",
    )

    kubeconfig: str | None = _kubernetes(
        None,
        values.file("a kubeconfig file"),
        "FILE",
        "The cluster's credentials, if not KUBECONFIG.",
        accepts="str | PathLike[str]",
    )
    kube_context: str | None = _kubernetes(
        None, values.word(r"[!-~]+", "the name of a context"), "NAME", "The kubeconfig's context."
    )
    namespace: str | None = _kubernetes(
        None, lazily("parsers", "namespace"), "NAME", "The namespace for pods."
    )
    node_selector: Mapping[str, str] = _kubernetes(
        {}, values.pairs, "NAME=VALUE", "Run only on nodes with this label."
    )
    tolerations: tuple[str, ...] = _kubernetes(
        (),
        lazily("parsers", "tolerations"),
        "TAINT",
        "Tolerate a taint, such as pool=sandboxes:NoSchedule.",
        aliases=("--toleration",),
    )
    pull_secrets: tuple[str, ...] = _kubernetes(
        (),
        lazily("parsers", "pull_secrets"),
        "NAME",
        "A secret for pulling the image.",
        aliases=("--pull-secret",),
    )
    storage_class: str | None = _kubernetes(
        None, lazily("parsers", "object_name"), "NAME", "The class of a named sandbox's claim."
    )
    pod_network: str = _kubernetes(
        "policy",
        values.choice("policy", "remove"),
        "HOW",
        "Shut a pod's network by a proven policy, or remove its interface.",
        confines=True,
    )

    url: str | None = _server(
        None, lazily("remote", "url"), "URL", "The server, for the remote back end."
    )
    api_key: str | None = _server(
        None,
        lazily("remote", "api_key"),
        "KEY",
        "The server's key. Prefer FUMEHOOD_API_KEY, which ps does not show.",
        secret=True,
    )

    def __post_init__(self) -> None:
        if self.sudo:
            object.__setattr__(self, "readonly_root", False)

    @property
    def has_mounts(self) -> bool:
        """Whether any of the host's own files are in the sandbox."""
        return bool(self.mounts or (self.workspace and self.workspace_mode != "review"))

    @property
    def tainted(self) -> tuple[str, ...]:
        """The host's folders that the code may have written, now or in an earlier run."""
        shared = (str(mount.source) for mount in self.mounts if mount.writable)
        return (*filter(None, [self.workspace]), *shared, *self.built_for)

    @property
    def reads_workspace(self) -> bool:
        """Whether the process that starts the sandbox copies the workspace's folder in."""
        is_reviewed = bool(self.workspace) and self.workspace_mode == "review"
        return is_reviewed and not self.workspace_filled

    @property
    def executable_disk(self) -> bool:
        """Whether files that the sandbox writes may be run."""
        return self.profile != "strict"

    @property
    def stored(self) -> bool:
        """Whether the writable folders live on disk. Otherwise they are a tmpfs."""
        return self.storage is not None or self.disk > self.memory // 2

    @property
    def threads(self) -> int:
        """How many threads numerical libraries should start."""
        return math.ceil(self.cpus)

    def given(self) -> list[str]:
        """The options that were asked for, or are not at their defaults."""
        # `disk` is the one default that is worked out from other options.
        return [
            name
            for name, option in DECLARED.items()
            if name in self.asked or (name != "disk" and getattr(self, name) != option.default)
        ]

    def only(self, names: Collection[str], **internals: Any) -> "Options":
        """These options alone. The rest are unsaid."""
        kept = {name: getattr(self, name) for name in names}
        return Options(**kept, **internals, asked=self.asked.intersection(names))


DECLARED: Mapping[str, Option] = {
    it.name: it.metadata["option"] for it in fields(Options) if it.metadata
}
for _name, _option in DECLARED.items():
    _option.name = _name

OPTIONS: Mapping[str, Option] = {
    name: it for name, it in DECLARED.items() if it.metavar is not None
}
"""Those that can be given as text: by a flag, a variable or the config file."""


def select(test: Callable[[Option], object]) -> tuple[str, ...]:
    """The names of the options whose declarations pass `test`."""
    return tuple(name for name, option in DECLARED.items() if test(option))


# Windows cannot tell it this way.
_MACHINES_MEMORY = (
    os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 8 * GIB
)
PROFILES: Mapping[str, Mapping[str, Any]] = {
    "default": {},
    "strict": {
        "timeout": 10.0,
        "memory": 256 * MIB,
        "cpus": 0.5,
        "pids": 64,
        "disk": 32 * MIB,
        "max_output": 64 * KIB,
        "max_file": 5 * MIB,
        "max_processes": 4,
    },
    "dev": {
        "sudo": True,
        "timeout": None,
        "memory": min(max(_MACHINES_MEMORY // 2 // MIB * MIB, GIB), 8 * GIB),
        "cpus": float(os.cpu_count() or 1),
        "pids": 4096,
        "disk": 50 * GIB,
        # For debuggers, and for fakeroot and whatever else uses message queues.
        "syscalls": (
            *("ptrace", "process_vm_readv", "process_vm_writev", "personality"),
            *("msgget", "msgsnd", "msgrcv", "msgctl"),
        ),
    },
}


ELSEWHERE = {
    **dict.fromkeys(
        ("network", "net", "internet", "allow_internet_access"),
        "name hosts in `allow`, where '*' is the whole public internet",
    ),
    **dict.fromkeys(("volume", "volumes"), "use `mounts`, or `workspace` for a reviewed copy"),
    **dict.fromkeys(("libraries", "requirements"), "list them in `packages`"),
    "env_file": "no .env is read: set variables with `env`, and keys with `credentials`",
}
"""What to use for the options of other tools, whose nearest spelling here would mislead."""


def find_option(name: str, where: str = "") -> Option:
    """The declaration of `name`. `where` says, for an error, where the name was found."""
    if option := OPTIONS.get(name):
        return option
    remedy = ELSEWHERE.get(name) or values.suggestion(name.lower(), OPTIONS)
    remedy = remedy or f"the options are {', '.join(OPTIONS)}"
    raise ConfigError(f"unknown option {values.quoted(name)}{where}; {remedy}")


def parse_option(name: str, value: object) -> Any:
    """Parse one option alone, as for a single call's `timeout` or `env`."""
    return find_option(name).parse(value)
