"""The two back ends. `fumehood gc` loads this for everyone, so the rest loads only at first use."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pkgutil import resolve_name
from typing import TYPE_CHECKING, ClassVar

from fumehood.backends import owner
from fumehood.backends.base import LIMITS, Backend, Boundary
from fumehood.backends.providers.settings import Settings
from fumehood.options import Options, resolve

if TYPE_CHECKING:
    from fumehood.backends.providers.machine import Machine


class ProviderBackend(Backend):
    """Each sandbox has its own connections to the API, so any event loop can make one."""

    keeps_storage = True
    fixed = ("memory", "cpus", "disk")
    honours = LIMITS | {"image", "preload", "agent_user", "syscalls"}
    remedies: ClassVar = {
        "user": "the code has a uid of its own, which `agent_user` gives a name",
        "capabilities": "the code holds none",
        "readonly_root": "keep it on, and put what you need in the image",
        "runtime": "the provider chooses it",
        "mounts": "it has none of your files, so use workspace_mode='review', or files.upload",
        "image_sha256": "the provider fetches the image, so name it by its digest",
        "allowed_images": "the provider fetches the image, where we cannot check it",
        "kernel": "the provider chooses it",
        "docker": "use backend='microvm'",
    }
    _machine: ClassVar[str]

    async def locate(self, options: Options) -> str:
        return Settings.find(self.name, options.engine).to_json()

    async def create(self, options: Options) -> Boundary:
        from fumehood.backends.providers import plan
        from fumehood.backends.providers.boundary import MachineBoundary

        plan.check(self.name, options)
        settings, kind = Settings.find(self.name, options.engine), resolve_name(self._machine)
        kind.check(settings, options)
        boundary = MachineBoundary(kind(settings), options)
        try:
            await boundary.start()
        except BaseException:
            await boundary.destroy()
            raise
        return boundary

    async def remove_storage(self, options: Options) -> None:
        from fumehood.backends.providers.machine import ID

        if options.storage:
            async with self._connected(options) as machine:
                for id in await machine.find({ID: options.storage}):
                    await machine.delete(id)

    async def collect_garbage(self) -> list[str]:
        options = resolve({})
        if options.backend != self.name:
            return []  # A key in the environment may be for something else.
        from fumehood.backends.providers.machine import OWNER, OWNERS_MACHINE

        removed = []
        async with self._connected(options) as machine:
            for id, labels in (await machine.find({OWNERS_MACHINE: owner.machine_id()})).items():
                if owner.is_dead(str(labels.get(OWNER))):
                    await machine.delete(id)
                    removed.append(f"machine {id}")
        return removed

    @asynccontextmanager
    async def _connected(self, options: Options) -> AsyncIterator["Machine"]:
        kind: Callable[[Settings], Machine] = resolve_name(self._machine)
        machine = kind(Settings.find(self.name, options.engine))
        try:
            yield machine
        finally:
            await machine.api.close()


class E2BBackend(ProviderBackend):
    """Rents a machine from E2B for each sandbox."""

    name = "e2b"
    honours = ProviderBackend.honours - {"image"}
    remedies: ClassVar = ProviderBackend.remedies | {
        "image": "build a template from it, and name that in E2B_TEMPLATE_SMALL or"
        " E2B_TEMPLATE_LARGE"
    }
    _machine = "fumehood.backends.providers.e2b:E2BMachine"


class DaytonaBackend(ProviderBackend):
    """Rents a machine from Daytona for each sandbox."""

    name = "daytona"
    _machine = "fumehood.backends.providers.daytona:DaytonaMachine"
