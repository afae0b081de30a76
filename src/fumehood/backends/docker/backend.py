"""The steps from options to a running container."""

import asyncio
import contextlib
from dataclasses import replace

from fumehood.backends import agent, seccomp
from fumehood.backends.base import LIMITS, Backend, Boundary
from fumehood.backends.docker import accounts, fallback, mounts, roots
from fumehood.backends.docker.boundary import ContainerBoundary, NoPython, identify, unknown_runtime
from fumehood.backends.docker.container import remove_orphans
from fumehood.backends.docker.endpoint import Endpoint, find_endpoint
from fumehood.backends.docker.engine import Engine
from fumehood.backends.docker.images import Image, ensure_image, find_image, resolve_user
from fumehood.backends.docker.plan import Plan
from fumehood.backends.docker.storage import Storage
from fumehood.errors import BackendUnavailable, ConfigError, would_need
from fumehood.options import Options

_SWEEP_SECONDS = 2


class DockerBackend(Backend):
    """Each sandbox has its own connection to the engine, so any event loop can make one."""

    name = "docker"
    keeps_storage = True
    fixed = ()
    honours = LIMITS | {
        "image",
        "preload",
        "agent_user",
        "syscalls",
        "image_sha256",
        "allowed_images",
        "mounts",
        "runtime",
        "user",
        "sudo",
        "capabilities",
        "readonly_root",
    }

    def __init__(self) -> None:
        self._swept: set[Endpoint] = set()

    async def locate(self, options: Options) -> str:
        return find_endpoint().to_json()

    def check_update(self, old: Options, new: Options) -> None:
        super().check_update(old, new)
        mounts.check_update(old, new)

    async def create(self, options: Options) -> Boundary:
        agent.check(options)
        seccomp.checked(options.syscalls)
        # The image's own Python; failing that, the one that we lend; failing that, lend it anew.
        lend = fill = False
        while True:
            engine = await Engine.connect(options.engine, fresh=options.storage is not None)
            boundary = ContainerBoundary(engine)
            try:
                if options.storage is not None:
                    boundary.storage = Storage(engine, options.storage)
                    await boundary.storage.open()
                plan = await self._plan(engine, options, boundary.storage, lend)
                if fill and options.as_found:
                    raise would_need("fill the volume with the fallback Python again", "docker")
                if fill:
                    await fallback.fill(engine)
                await boundary.start(plan)
            except BaseException as error:
                await boundary.destroy()
                if not isinstance(error, NoPython) or fill:
                    raise
                if options.image is None and not plan.has_used_root:
                    raise
                lend, fill = True, plan.uses_fallback
            else:
                return boundary

    async def remove_storage(self, options: Options) -> None:
        if options.storage is not None:
            async with Engine.connected(options.engine, fresh=True) as engine:
                await Storage(engine, options.storage).remove()
            from fumehood.storage.layers import unpin

            unpin(options.storage)

    async def remove_capture(self, options: Options) -> None:
        if options.capture is not None:
            async with Engine.connected(options.engine) as engine:
                await roots.remove_capture(engine, options.capture)

    async def collect_garbage(self) -> list[str]:
        from fumehood.backends.docker import layers

        async with Engine.connected() as engine:
            removed = await remove_orphans(engine) + await fallback.remove_outdated(engine)
            removed += await roots.remove_unnamed(engine) + await accounts.remove_unused(engine)
            return removed + await layers.remove_unused(engine)

    async def _plan(
        self, engine: Engine, options: Options, storage: Storage | None, lend: bool
    ) -> Plan:
        _check_runtime(engine, options.runtime)
        if options.binds:
            mounts.check_engine(options.binds, engine.report)
        if (options.agent_user or options.sudo) and engine.report.product == "Podman":
            # It gives a tmpfs only to the container's own user, who would be root.
            name = "sudo" if options.sudo else "agent_user"
            raise ConfigError(f"the docker back end cannot honour {name!r} on Podman; use Docker")
        mounts.check_sudo(options.binds, options)
        if not options.as_found:
            await self._sweep_once(engine)
        image = await _image_for(engine, options, storage)
        if agents := agent.name_in(options):
            user = await accounts.agent_in(engine, image, options, agents)
            image = await accounts.with_account(
                engine, image, agents, user, as_found=options.as_found
            )
        elif options.user is None:
            user = mounts.user_for(options.binds, engine.report)
        else:
            user = await resolve_user(engine, image, options.user)
        lend = lend or (options.image is not None and fallback.is_needed(image))
        if options.as_found and lend and not await engine.find(f"volumes/{fallback.volume_name()}"):
            raise would_need(f"fill a volume with a Python for {image.name}", "docker")
        report = await identify(engine, options, options.runtime or engine.report.default_runtime)
        return Plan(options, report, image, user, lend)

    async def _sweep_once(self, engine: Engine) -> None:
        """An owner killed between creating a container and starting it leaves that container."""
        if engine.endpoint not in self._swept:
            self._swept.add(engine.endpoint)
            with contextlib.suppress(BackendUnavailable, TimeoutError):
                async with asyncio.timeout(_SWEEP_SECONDS):
                    await remove_orphans(engine)


async def _image_for(engine: Engine, options: Options, storage: Storage | None) -> Image:
    """Storage keeps its first image under a tag of its own, as a name may move or be removed."""
    if options.image or options.image_sha256:
        from fumehood.images.sources import admit

        admit(options)
    if storage and (image := await find_image(engine, storage.root_image)):
        return replace(image, name=options.image or image.name)
    if storage and storage.saved_receipt.exists():
        raise BackendUnavailable(
            f"the image {storage.root_image}, which has this sandbox's installed packages, is gone"
            f" from the engine; to start without them, delete {storage.saved_receipt}"
        )
    if options.capture is not None:
        image = await roots.find_capture(engine, options.capture)
    elif options.image_holder and (had := await roots.find_pinned(engine, options.image_holder)):
        image = replace(had, name=options.image or had.name)
    elif options.image is None:
        image = await ensure_image(engine, None, as_found=options.as_found)
    else:
        from fumehood.backends.engine_images import name_in_engine

        name = await name_in_engine(engine, options)
        image = await ensure_image(engine, name, as_found=options.as_found)
        image = replace(image, name=options.image)
    if storage:
        await roots.tag(engine, image.id, storage.root_image)
    return image


def _check_runtime(engine: Engine, name: str | None) -> None:
    report = engine.report
    if report.product == "Podman" and name not in (None, report.default_runtime):
        raise ConfigError(
            f"Podman's socket cannot choose a runtime; start it with `podman --runtime {name}`"
        )
    # Docker also takes the dotted name of any containerd shim, and does not list those.
    if name is not None and name not in report.runtimes and "." not in name:
        raise unknown_runtime(name, report.runtimes)
