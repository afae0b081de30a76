"""Every option, once. A row gives its keyword, its flag, its variable and its TOML key.

To add one: a field with its default in `Options`, a row here, a key in `OptionKeywords`, and a
line in docs/reference/options.md. A test checks that the four agree.
"""

from collections.abc import Callable, Mapping
from typing import Any

from fumehood.errors import ConfigError
from fumehood.options import network, values
from fumehood.options.model import GIB, KIB, MIB, TIB


class Option:
    """One row. With no `metavar` the flag is a switch; a `repeated` flag gathers a list."""

    def __init__(
        self,
        name: str,
        parser: Callable[[object], Any],
        metavar: str,
        help: str,
        *,
        repeated: bool = False,
        aliases: tuple[str, ...] = (),
    ) -> None:
        self.name = name
        self.parser = parser
        self.metavar = metavar
        self.help = help
        self.repeated = repeated
        self.aliases = aliases
        self.flag = "--" + name.replace("_", "-")
        self.variable = "FUMEHOOD_" + name.upper()

    def parse(self, value: object, called: str | None = None) -> Any:
        """Parse `value`. An error speaks of the option as `called`, the way the user gave it."""
        try:
            return self.parser(value)
        except ValueError as error:
            raise ConfigError(f"{called or self.name} {error}") from None
        except RecursionError:
            raise ConfigError(f"{called or self.name} is nested too deeply; flatten it") from None


def lazily(module: str, name: str) -> Callable[[object], Any]:
    """A parser that loads only when its option is set."""
    return lambda value: getattr(__import__(module, fromlist=[name]), name)(value)


_ROWS = (
    Option(
        "backend",
        values.word(r"[\w.-]+", "a name such as auto, native or docker", lower=True),
        "NAME",
        "What makes the sandbox: auto, native, docker, microvm, kubernetes, e2b, daytona, remote.",
    ),
    Option(
        "profile",
        values.choice("default", "strict"),
        "NAME",
        "A set of limits: default, or the tighter strict.",
    ),
    Option(
        "image",
        lazily("fumehood.options.images", "image"),
        "IMAGE",
        "The image to run in: a reference, or the path of an archive.",
    ),
    Option(
        "runtime",
        values.word(r"\w[\w.-]*", "the name of a container runtime, such as runsc"),
        "NAME",
        "The container runtime: runsc gives gVisor.",
    ),
    Option("timeout", values.duration, "TIME", "Kill the code after this long; none lifts it."),
    # Python itself needs about 10 MiB.
    Option("memory", values.size(16 * MIB, 64 * TIB), "SIZE", "Memory, with no swap."),
    # The scheduler's smallest quota is a hundredth of its period.
    Option("cpus", values.number(0.01, 4096), "NUMBER", "How many cores' worth of CPU time."),
    Option("pids", values.count(1, 1 << 21), "COUNT", "Processes and threads at once."),
    Option(
        "disk",
        values.size(64 * KIB, 1024 * TIB),
        "SIZE",
        "Space for files; by default, half of memory.",
    ),
    Option("max_output", values.size(1, 16 * GIB), "SIZE", "Output kept, for each stream."),
    Option("max_file", values.size(1, 1024 * TIB), "SIZE", "The largest file sent in or out."),
    Option(
        "file_roots",
        values.sandbox_paths,
        "PATH",
        "Let file calls reach this folder of the sandbox too.",
        repeated=True,
        aliases=("--file-root",),
    ),
    Option("max_processes", values.count(1, 4096), "COUNT", "Commands at once in one sandbox."),
    Option(
        "env",
        lazily("fumehood.options.process", "environment"),
        "NAME[=VALUE]",
        "Set a variable inside, or pass on one of yours.",
        repeated=True,
        aliases=("-e",),
    ),
    Option(
        "preload",
        lazily("fumehood.options.process", "modules"),
        "MODULE",
        "Import a Python module ahead of time.",
        repeated=True,
    ),
    Option(
        "packages",
        lazily("fumehood.options.packages", "parse_packages"),
        "REQUIREMENT",
        "Have this installed, once, with no network for the code: pandas, npm:lodash.",
        repeated=True,
        aliases=("--package",),
    ),
    Option(
        "labels",
        values.pairs,
        "NAME=VALUE",
        "Label the sandbox.",
        repeated=True,
        aliases=("--label",),
    ),
    Option(
        "mounts",
        lazily("fumehood.options.mounts", "parse_mounts"),
        "SOURCE:TARGET[:rw]",
        "Show a file or folder of yours inside, read-only unless :rw.",
        repeated=True,
        aliases=("--mount",),
    ),
    Option(
        "unsafe_mounts",
        lazily("fumehood.options.mounts", "parse_sources"),
        "SOURCE",
        "Let a path that is refused, such as a folder of keys, be mounted.",
        repeated=True,
        aliases=("--unsafe-mount",),
    ),
    Option("workspace", values.folder, "FOLDER", "A folder of yours, to appear at /workspace."),
    Option(
        "workspace_mode",
        values.choice("review", "direct", "readonly"),
        "MODE",
        "review works on a copy; direct and readonly use the folder itself.",
    ),
    Option(
        "withhold",
        values.patterns,
        "PATTERN",
        "Keep more of the workspace out, or with !PATTERN let a secret in.",
        repeated=True,
    ),
    Option(
        "allow",
        network.rules,
        "RULE",
        "Let the code reach this: api.example.com, db.internal:5432, @pip.",
        repeated=True,
    ),
    Option("deny", network.rules, "RULE", "Refuse this, whatever is allowed.", repeated=True),
    Option(
        "credentials",
        network.credentials,
        "FIELDS",
        "Add a secret to requests, outside: host=HOST,header=NAME,from=VARIABLE.",
        repeated=True,
        aliases=("--credential",),
    ),
    Option("hosts", network.hosts, "NAME=ADDRESS", "Pin a name to an address.", repeated=True),
    Option("trust", network.trust, "FILE", "Trust this CA's certificates too.", repeated=True),
    # The guest may have 512 channels, and needs some for other things.
    Option("max_connections", values.count(1, 448), "COUNT", "Connections out at once."),
    Option("max_upload", network.max_upload, "SIZE", "All that the sandbox may send out."),
    Option("readonly_root", values.boolean, "", "Keep the root file system read-only."),
    Option(
        "capabilities",
        lazily("fumehood.options.process", "capabilities"),
        "NAME",
        "Grant a Linux capability.",
        repeated=True,
    ),
    Option(
        "syscalls",
        values.names(values.word(r"[a-z_]\w*", "names of system calls", lower=True)),
        "NAME",
        "Allow one more system call.",
        repeated=True,
    ),
    Option(
        "user", lazily("fumehood.options.process", "user"), "USER", "Run the code as this user."
    ),
    Option("spares", values.count(0, 64), "COUNT", "Fresh native sandboxes to keep ready."),
    Option(
        "hooks",
        lazily("fumehood.options.recording", "hooks"),
        "MODULE:FUNCTION",
        "Call this function with each event.",
        repeated=True,
        aliases=("--hook",),
    ),
    Option(
        "audit",
        lazily("fumehood.options.recording", "audit"),
        "FILE",
        "Append a record of each event to this log.",
    ),
    Option(
        "audit_include",
        values.names(values.choice("code", "output")),
        "WHAT",
        "Put code, output or both in the records too.",
        repeated=True,
    ),
    Option(
        "rate_limiter",
        lazily("fumehood.options.rate_limiter", "parse_limiter"),
        "FIELDS",
        "Limit each tenant, across commands: rate=10/m,burst=5,max_live=2.",
    ),
    Option(
        "tenant",
        lazily("fumehood.options.recording", "tenant"),
        "NAME",
        "Whom the sandbox is for, in rate limits and records.",
    ),
    Option(
        "resources",
        values.word(r"[\w-]+", "the name of a preset, such as small", lower=True),
        "NAME",
        "A preset of memory, CPUs and disk: small, large, or your own.",
    ),
    Option(
        "setup",
        lazily("fumehood.options.services", "setup"),
        "COMMAND",
        "Run this once, when the sandbox is made.",
        repeated=True,
    ),
    Option(
        "services",
        lazily("fumehood.options.services", "services"),
        "COMMAND",
        "Keep this running from every start.",
        repeated=True,
        aliases=("--service",),
    ),
    Option(
        "snapshot",
        lazily("fumehood.options.snapshots", "reference"),
        "SNAPSHOT",
        "Start from this snapshot, by name or id.",
    ),
    Option(
        "snapshot_expiry", values.duration, "TIME", "Remove its snapshots this long after last use."
    ),
    Option(
        "idle_timeout", values.duration, "TIME", "Stop the sandbox once it has idled this long."
    ),
    Option(
        "lifetime", values.duration, "TIME", "Stop the sandbox this long after a start or resume."
    ),
    Option("max_running", values.count(1, 1 << 20), "COUNT", "Named sandboxes running at once."),
    Option(
        "agent_user",
        lazily("fumehood.options.tokens", "agent_user"),
        "USER",
        "Run all code as this user, apart from the guest.",
    ),
    Option(
        "tokens",
        lazily("fumehood.options.tokens", "tokens"),
        "FIELDS",
        "Let the code ask for tokens: audience=NAME,from=VARIABLE.",
    ),
    Option(
        "isolation",
        values.choice("process", "gvisor", "vm"),
        "KIND",
        "The weakest boundary that you accept: process, gvisor or vm.",
    ),
    Option(
        "image_sha256",
        lazily("fumehood.options.images", "sha256"),
        "DIGEST",
        "The SHA-256 that the image's archive must have.",
    ),
    Option(
        "allowed_images",
        lazily("fumehood.options.images", "allowed"),
        "SOURCE",
        "Allow only images from this registry, or with this digest.",
        repeated=True,
        aliases=("--allowed-image",),
    ),
    Option(
        "kernel",
        lazily("fumehood.options.machine", "kernel"),
        "FILE",
        "The Linux kernel of a microVM.",
    ),
    Option(
        "accelerator",
        values.choice("kvm", "emulation"),
        "NAME",
        "What runs a microVM: kvm, or the far slower emulation.",
    ),
    Option("docker", values.boolean, "", "Give a microVM sudo and a Docker engine of its own."),
    Option(
        "kubeconfig",
        lazily("fumehood.options.kubernetes", "kubeconfig"),
        "FILE",
        "The cluster's credentials, if not KUBECONFIG.",
    ),
    Option(
        "kube_context",
        values.word(r"[!-~]+", "the name of a context"),
        "NAME",
        "The kubeconfig's context.",
    ),
    Option(
        "namespace",
        lazily("fumehood.options.kubernetes", "namespace"),
        "NAME",
        "The namespace for pods.",
    ),
    Option(
        "node_selector",
        values.pairs,
        "NAME=VALUE",
        "Run only on nodes with this label.",
        repeated=True,
    ),
    Option(
        "tolerations",
        lazily("fumehood.options.kubernetes", "tolerations"),
        "TAINT",
        "Tolerate a taint, such as pool=sandboxes:NoSchedule.",
        repeated=True,
        aliases=("--toleration",),
    ),
    Option(
        "pull_secrets",
        lazily("fumehood.options.kubernetes", "pull_secrets"),
        "NAME",
        "A secret for pulling the image.",
        repeated=True,
        aliases=("--pull-secret",),
    ),
    Option(
        "storage_class",
        lazily("fumehood.options.kubernetes", "object_name"),
        "NAME",
        "The class of a named sandbox's claim.",
    ),
    Option(
        "pod_network",
        values.choice("policy", "remove"),
        "HOW",
        "Shut a pod's network by a proven policy, or remove its interface.",
    ),
    Option(
        "url",
        lazily("fumehood.options.remote", "url"),
        "URL",
        "The server, for the remote back end.",
    ),
    Option(
        "api_key",
        lazily("fumehood.options.remote", "api_key"),
        "KEY",
        "The server's key. Prefer FUMEHOOD_API_KEY, which ps does not show.",
    ),
)

OPTIONS: Mapping[str, Option] = {option.name: option for option in _ROWS}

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
    """The row for `name`. `where` says, for an error, where the name was found."""
    if option := OPTIONS.get(name):
        return option
    remedy = ELSEWHERE.get(name) or values.suggestion(name.lower(), OPTIONS)
    remedy = remedy or f"the options are {', '.join(OPTIONS)}"
    raise ConfigError(f"unknown option {values.quoted(name)}{where}; {remedy}")


def parse_option(name: str, value: object) -> Any:
    """Parse one option alone, as for a single call's `timeout` or `env`."""
    return find_option(name).parse(value)
