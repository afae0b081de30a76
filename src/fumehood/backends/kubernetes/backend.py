"""The steps from options to a running pod."""

import asyncio
import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, ClassVar

from fumehood.backends.base import LIMITS, Backend, Boundary
from fumehood.backends.kubernetes import plan
from fumehood.errors import BackendUnavailable, FumehoodError
from fumehood.options import Options

if TYPE_CHECKING:
    from fumehood.backends.kubernetes.api import Cluster

_SWEEP_EVERY_SECONDS = 600
_SWEEP_SECONDS = 5


class KubernetesBackend(Backend):
    """Each sandbox has its own connection to the API, so any event loop can make one."""

    name = "kubernetes"
    keeps_storage = True
    honours = LIMITS | {"image", "preload", "agent_user", "syscalls", "allowed_images", "runtime"}
    remedies: ClassVar = {
        "user": "each sandbox has a uid of its own",
        "capabilities": "its pods hold none",
        "readonly_root": "keep it on",
        "mounts": "a node has none of your files, so use workspace_mode='review', or files.upload",
        "image_sha256": "the node pulls the image, so name it by its digest",
        "kernel": "the node has its own",
        "docker": "use backend='microvm'",
    }

    def __init__(self) -> None:
        self._swept: dict[tuple[str, str], float] = {}

    async def locate(self, options: Options) -> str:
        async with _connected(options) as cluster:
            return json.dumps([_paths(options), cluster.context, cluster.namespace])

    async def create(self, options: Options) -> Boundary:
        plan.check(options)
        cluster = await _connect(options)
        from fumehood.backends.kubernetes.boundary import PodBoundary

        name = f"fumehood-{options.storage or os.urandom(10).hex()}"
        boundary = PodBoundary(cluster, plan.Plan(options, name))
        try:
            await self._sweep(cluster)
            if options.storage:
                await _find_or_make_claim(cluster, options)
            await boundary.start()
        except BaseException:
            await boundary.destroy()
            raise
        return boundary

    async def remove_storage(self, options: Options) -> None:
        if options.storage:
            async with _connected(options) as cluster:
                # A claim outlasts its deletion for as long as a pod names it.
                await cluster.remove(f"pods/fumehood-{options.storage}")
                await cluster.remove(f"persistentvolumeclaims/{plan.claim_name(options.storage)}")

    async def collect_garbage(self) -> list[str]:
        from fumehood.options import resolve

        options = resolve({})
        if options.backend != self.name:
            return []  # A kubeconfig may lead to a cluster that has nothing to do with us.
        async with _connected(options) as cluster:
            from fumehood.backends.kubernetes import pods

            return await pods.remove_orphans(cluster)

    async def _sweep(self, cluster: "Cluster") -> None:
        from fumehood.backends.kubernetes import pods

        place, now = (cluster.server, cluster.namespace), asyncio.get_running_loop().time()
        if place not in self._swept or now - self._swept[place] > _SWEEP_EVERY_SECONDS:
            self._swept[place] = now
            with suppress(FumehoodError, TimeoutError):
                async with asyncio.timeout(_SWEEP_SECONDS):
                    await pods.remove_orphans(cluster)


async def _find_or_make_claim(cluster: "Cluster", options: Options) -> None:
    claim = plan.claim(options)
    name = claim["metadata"]["name"]
    if not options.storage_exists:
        await cluster.ensure("persistentvolumeclaims", claim)
    elif await cluster.find(f"persistentvolumeclaims/{name}") is None:
        raise BackendUnavailable(
            f"the claim {name} with this sandbox's files is not in {cluster.namespace!r} at"
            f" {cluster.server}; restore it, or destroy the sandbox"
        )


def _paths(options: Options) -> str:
    """Where the credentials are. Empty for a pod's own."""
    paths = options.kubeconfig or os.environ.get("KUBECONFIG")
    if not paths and "KUBERNETES_SERVICE_HOST" in os.environ:
        return ""
    found = (paths or "~/.kube/config").split(os.pathsep)
    return os.pathsep.join(os.path.abspath(os.path.expanduser(path)) for path in found if path)


async def _connect(options: Options) -> "Cluster":
    try:
        from fumehood.backends.kubernetes.api import Cluster
    except ModuleNotFoundError:
        raise BackendUnavailable(
            "the kubernetes back end lacks a library; install fumehood's `kubernetes` extra"
        ) from None
    if options.engine:
        return await Cluster.connect(*json.loads(options.engine))
    return await Cluster.connect(_paths(options), options.kube_context, options.namespace)


@asynccontextmanager
async def _connected(options: Options) -> AsyncIterator["Cluster"]:
    cluster = await _connect(options)
    try:
        yield cluster
    finally:
        await cluster.close()
