"""The options as keywords, for type checkers and editors. `scripts/generate` writes the keys."""

from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from typing import TYPE_CHECKING, Any, TypedDict

if TYPE_CHECKING:
    from fumehood.options.mounts import Mounts
    from fumehood.options.network_credentials import Credential
    from fumehood.options.rate_limiter import RateLimiter
    from fumehood.options.services import Service
    from fumehood.options.tokens import Tokens


class OptionKeywords(TypedDict, total=False):
    """None means "not given", except that it lifts `timeout`."""

    config: str | PathLike[str] | None
    profile: str | None
    resources: str | None
    timeout: float | str | None
    memory: int | str | None
    cpus: float | str | None
    pids: int | str | None
    disk: int | str | None
    max_output: int | str | None
    max_file: int | str | None
    max_processes: int | str | None
    workspace: str | PathLike[str] | None
    workspace_mode: str | None
    withhold: Iterable[str] | None
    mounts: "Mounts | None"
    unsafe_mounts: Iterable[str | PathLike[str]] | None
    file_roots: Iterable[str | PathLike[str]] | None
    allow: Iterable[str] | None
    deny: Iterable[str] | None
    credentials: "Iterable[Credential] | None"
    hosts: Mapping[str, str] | Iterable[str] | None
    trust: Iterable[str | PathLike[str]] | PathLike[str] | None
    max_connections: int | str | None
    max_upload: int | str | None
    image: str | PathLike[str] | None
    image_sha256: str | None
    allowed_images: Iterable[str] | None
    packages: Iterable[str] | None
    toolchains: bool | None
    preload: Iterable[str] | None
    env: Mapping[str, str] | Iterable[str] | None
    setup: Iterable[str] | None
    services: "Iterable[Service | str] | Service | None"
    functions: Mapping[str, Callable[..., object]] | Iterable[Callable[..., object]] | None
    labels: Mapping[str, str] | Iterable[str] | None
    idle_timeout: float | str | None
    hibernate: bool | None
    lifetime: float | str | None
    snapshot: object
    snapshot_expiry: float | str | None
    max_running: int | str | None
    backend: str | None
    isolation: str | None
    runtime: str | None
    sudo: bool | None
    readonly_root: bool | None
    user: str | int | None
    agent_user: str | None
    tokens: "Tokens | None"
    capabilities: Iterable[str] | None
    syscalls: Iterable[str] | None
    spares: int | str | None
    audit: str | PathLike[str] | None
    audit_include: Iterable[str] | None
    hooks: Iterable[Callable[[Any], object]] | Callable[[Any], object] | None
    rate_limiter: "RateLimiter | str | None"
    tenant: str | int | None
    kernel: str | PathLike[str] | None
    accelerator: str | None
    docker: bool | None
    kubeconfig: str | PathLike[str] | None
    kube_context: str | None
    namespace: str | None
    node_selector: Mapping[str, str] | Iterable[str] | None
    tolerations: Iterable[str] | None
    pull_secrets: Iterable[str] | None
    storage_class: str | None
    pod_network: str | None
    url: str | None
    api_key: str | None
