"""Finds a back end by name, and picks one for `auto`."""

import importlib
import sys
import time

from fumehood.backends.base import MONITORED, Backend, Boundary, container_options
from fumehood.errors import BackendUnavailable, ConfigError, FumehoodError
from fumehood.options import Options

ENTRY_POINT_GROUP = "fumehood.backends"

_BUILT_IN = {
    "native": "fumehood.backends.native.backend:NativeBackend",
    "gvisor": "fumehood.backends.gvisor.backend:GVisorBackend",
    "docker": "fumehood.backends.docker.backend:DockerBackend",
    "microvm": "fumehood.backends.microvm.backend:MicroVMBackend",
    "kubernetes": "fumehood.backends.kubernetes.backend:KubernetesBackend",
    "e2b": "fumehood.backends.providers.backend:E2BBackend",
    "daytona": "fumehood.backends.providers.backend:DaytonaBackend",
}
_RETRY_SECONDS = 60

_loaded: dict[str, Backend] = {}
_failed: dict[str, tuple[float, str]] = {}


def names() -> list[str]:
    return [*_BUILT_IN, *(name for name in _plugins() if name not in _BUILT_IN)]


def get(name: str) -> Backend:
    if name not in _loaded:
        if name in MONITORED and sys.platform != "linux":
            raise BackendUnavailable(f"the {name} back end needs Linux; use backend='docker'")
        target = _BUILT_IN.get(name) or _plugins().get(name)
        if target is None:
            raise ConfigError(f"unknown back end {name!r}; use auto, {', '.join(names())}")
        module, _, attribute = target.partition(":")
        _loaded[name] = getattr(importlib.import_module(module), attribute)()
    return _loaded[name]


async def create_on(name: str, options: Options) -> Boundary:
    """The one way to a back end's `create`."""
    backend = get(name)
    backend.check(options)
    return await backend.create(options)


async def create(options: Options) -> Boundary:
    if options.docker or options.isolation != "process":
        from fumehood.backends import isolation

        return await isolation.create(options, create_on)
    if options.backend != "auto":
        return await create_on(options.backend, options)
    if options.hibernate or "/" in (options.runtime or ""):
        return await create_on("gvisor", options)
    if container_options(options):
        try:
            return await create_on("docker", options)
        except BackendUnavailable as no_docker:
            try:
                return await create_on("native", options)
            except FumehoodError:
                raise no_docker from None

    try:
        native = await _try("native", options)
    except ConfigError as refusal:
        if not (options.image or options.agent_user):
            raise
        try:  # An engine may have the second uid, or the Python to lend, that we lack.
            return await create_on("docker", options)
        except BackendUnavailable:
            raise refusal from None
    except BackendUnavailable as no_native:
        try:
            return await create_on("docker", options)
        except BackendUnavailable as no_docker:
            raise BackendUnavailable(
                f"no back end works here: {no_native}. And {no_docker}"
            ) from None
    if not _gaps(native):
        return native

    # Without cgroups of our own, an engine may still be able to enforce the limits.
    try:
        docker = await _try("docker", options)
    except FumehoodError:
        return native
    except BaseException:
        await native.release()
        raise
    if _gaps(docker) < _gaps(native):
        await native.release()
        return docker
    _failed["docker"] = (time.monotonic(), "the engine enforces no more than the native back end")
    await docker.release()
    return native


async def _try(name: str, options: Options) -> Boundary:
    """Remember a failure for a while, so that not every sandbox pays for finding it."""
    when, reason = _failed.get(name, (None, ""))
    if when is not None and time.monotonic() - when < _RETRY_SECONDS:
        raise BackendUnavailable(reason)
    try:
        return await create_on(name, options)
    except BackendUnavailable as error:
        if not (options.image or options.storage):  # Those may fail where others would not.
            _failed[name] = (time.monotonic(), str(error))
        raise


def _gaps(boundary: Boundary) -> int:
    return sum(not protection.enforced for protection in boundary.protections.values())


def _plugins() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)}
