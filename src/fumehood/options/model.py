"""The options of one sandbox, parsed and with every default filled in."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fumehood.options.mounts import Bind, Mount
    from fumehood.options.network_credentials import Credential
    from fumehood.options.python import HostPython
    from fumehood.options.rate_limiter import Limit, RateLimiter
    from fumehood.options.services import Service
    from fumehood.options.tokens import Tokens

KIB, MIB, GIB, TIB = 1 << 10, 1 << 20, 1 << 30, 1 << 40


# Never made by itself, and each generated method costs every process a compilation.
@dataclass(frozen=True, kw_only=True, init=False, repr=False, eq=False)
class Internals:
    """What the layers pass down beside the options. No user sets these, and none is public."""

    asked: frozenset[str] = frozenset()
    """Options set by the user or the profile. One of these that cannot hold is an error."""

    binds: "tuple[Bind, ...]" = field(default=(), repr=False)
    """For a back end: `mounts` and a bound workspace, once the supervisor has checked them."""
    storage: str | None = field(default=None, repr=False)
    """For a back end: lower-case hex that names files which outlive the boundary. They are made if
    they are missing: the workspace, the home folder, and the root if it is writable."""
    storage_exists: bool = field(default=False, repr=False)
    """For a back end: whether `storage` has been used, so that its absence is an error."""
    capture: str | None = field(default=None, repr=False)
    """For a back end: the name of its `Capture` that a new sandbox, or new storage, starts from."""
    engine: str | None = field(default=None, repr=False)
    """For a back end: where sandboxes go, as its `locate` found in the client's environment."""
    python: "HostPython | None" = field(default=None, repr=False)
    """For a back end: the Python of the daemon's client. None stands for this process's."""
    as_found: bool = field(default=False, repr=False)
    """For a back end: fetch, build and remove nothing, and refuse if that would be needed."""
    provider_keys: Mapping[str, str] = field(default_factory=dict, repr=False)
    """For the daemon: the client's keys, by their API's address. They are never stored."""
    ceiling: tuple[str, ...] | None = field(default=None, repr=False)
    """On a server, the key's own rules. The firewall lets out only what these allow too."""
    process_ceiling: float | None = field(default=None, repr=False)
    """On a server, the key's `max_processes`. It counts every command, however it was started."""
    granted_images: tuple[str, ...] = field(default=(), repr=False)
    """On a server, the images that the key may get by the host's engine, files and logins."""
    identity: tuple[str, str] | None = field(default=None, repr=False)
    """The id and the name of a stored sandbox, which its tokens give."""
    account: str | None = field(default=None, repr=False)
    """For `native` without `agent_user`: the name of the code's user, and so of its home folder."""
    snapshot_store: str | None = field(default=None, repr=False)
    """The folder that snapshots are kept in, if not the user's own. A server has one of its own."""
    owner: str = field(default="", repr=False)
    """On a server, the key's id. Nothing is shared between owners, not even a template."""


@dataclass(frozen=True, kw_only=True)
class Options(Internals):
    """Sizes are bytes and times are seconds. `fumehood.options.resolve` makes one."""

    backend: str = "auto"
    profile: str = "default"
    image: str | None = None
    runtime: str | None = None
    timeout: float | None = 30.0
    memory: int = 1024 * MIB
    cpus: float = 1.0
    pids: int = 256
    disk: int = 512 * MIB
    max_output: int = MIB
    max_file: int = 256 * MIB
    file_roots: tuple[str, ...] = ()
    """Absolute paths in the sandbox, besides /workspace, that file calls may reach."""
    max_processes: int = 16
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    preload: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()
    labels: Mapping[str, str] = field(default_factory=dict)
    mounts: "tuple[Mount, ...]" = ()
    unsafe_mounts: tuple[str, ...] = ()
    workspace: str | None = None
    """An absolute path on the caller's machine."""
    workspace_mode: str = "review"
    withhold: tuple[str, ...] = ()
    """Patterns as in .gitignore, on top of the built-in rules."""
    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    credentials: "tuple[Credential, ...]" = ()
    hosts: Mapping[str, str] = field(default_factory=dict)
    trust: tuple[str, ...] = ()
    max_connections: int = 256
    max_upload: int | None = None
    readonly_root: bool = True
    capabilities: tuple[str, ...] = ()
    """Upper case, without `CAP_`."""
    syscalls: tuple[str, ...] = ()
    user: str | None = None
    spares: int = 1
    """How many fresh native sandboxes to keep ready."""
    hooks: "tuple[Callable[..., object], ...]" = field(default=(), repr=False)
    audit: str | None = None
    """An absolute path on the caller's machine."""
    audit_include: tuple[str, ...] = ()
    rate_limiter: "RateLimiter | Limit | None" = None
    tenant: str | None = None

    resources: str | None = None
    setup: tuple[str, ...] = ()
    services: "tuple[Service, ...]" = ()
    snapshot: str | None = None
    snapshot_expiry: float | None = 30 * 86400.0
    idle_timeout: float | None = None
    lifetime: float | None = None
    max_running: int = 256
    agent_user: str | None = None
    tokens: "Tokens | None" = field(default=None, repr=False)

    isolation: str = "process"
    image_sha256: str | None = None
    allowed_images: tuple[str, ...] = ()
    kernel: str | None = None
    accelerator: str = "kvm"
    docker: bool = False

    kubeconfig: str | None = None
    kube_context: str | None = None
    namespace: str | None = None
    node_selector: Mapping[str, str] = field(default_factory=dict)
    tolerations: tuple[str, ...] = ()
    pull_secrets: tuple[str, ...] = ()
    storage_class: str | None = None
    pod_network: str = "policy"

    url: str | None = None
    api_key: str | None = field(default=None, repr=False)

    functions: Mapping[str, Callable[..., object]] = field(default_factory=dict, repr=False)
    """The caller's own objects: a keyword only, with no row in the table."""

    @property
    def has_mounts(self) -> bool:
        """Whether any of the host's own files are in the sandbox."""
        return bool(self.mounts or (self.workspace and self.workspace_mode != "review"))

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
