"""Harbor's `--env fumehood.integrations.harbor:FumehoodEnvironment`. `--ek` gives it options."""

import asyncio
import ipaddress
import warnings
from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing, suppress
from dataclasses import replace
from inspect import signature
from pathlib import Path
from typing import Any

from fumehood import AsyncSandbox, ConfigError, Mount, ProtectionWarning, Result
from fumehood.backends.engine_images import ensure_image
from fumehood.builds import api as builds
from fumehood.builds.settings import DEFAULT_PATH
from fumehood.client import commands
from fumehood.client.handle import Handle
from fumehood.images import Image, sources
from fumehood.images.manifests import expect
from fumehood.integrations._container import start_in
from fumehood.integrations._shared import needs, notices, stderr_of
from fumehood.ops.processes import Launch
from fumehood.options import Options, resolve

with needs("harbor"):
    from harbor.environments import definition
    from harbor.environments.base import BaseEnvironment, ExecResult, SandboxBuildFailedError
    from harbor.environments.capabilities import (
        EnvironmentCapabilities,
        EnvironmentResourceCapabilities,
    )
    from harbor.models.task.config import NetworkMode, NetworkPolicy

__all__ = ["FumehoodEnvironment"]

# For what neither the task nor the user has set. Harbor keeps the time itself.
_DEFAULTS = builds.ROOMY | {"timeout": None, "max_output": "64m", "max_file": "32g"}
_DEFAULTS |= {"max_processes": 256, "backend": "native"}
_FIXED = {"user": "0", "readonly_root": False, "file_roots": ["/"]}
_ONE_ID = (
    "all users are one in this sandbox, so a task's agent has root's rights in it; give your"
    " account subordinate ids, and the trial no writable mount"
)
_STARTED = "fumehood-entrypoint-done"
_ENTRYPOINT_SECONDS = 2
_HEALTH_SECONDS = 0.25


class FumehoodEnvironment(BaseEnvironment):
    """One trial's sandbox. Once it has started, `box` is the `AsyncSandbox`."""

    box: AsyncSandbox

    def __init__(self, *args: Any, **keywords: Any) -> None:
        harbors = signature(BaseEnvironment.__init__).parameters
        self._given = {name: keywords.pop(name) for name in list(keywords) if name not in harbors}
        for name in self._given.keys() & {"image", "sudo", "workspace", *_FIXED}:
            raise ConfigError(f"a Harbor task decides `{name}` itself; leave that option out")
        self._users = resolve(self._given)
        # All that a task can reach, whatever its policy names.
        self._internet = self._users.allow if "allow" in self._users.asked else ("*",)
        super().__init__(*args, **keywords)

    @staticmethod
    def type() -> str:
        return "fumehood"

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(
            cpu_limit=True, memory_limit=True, fractional_cpus=True
        )

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        entries = ["hostnames", "wildcard_hostnames", "ipv4_addresses", "ipv6_addresses"]
        entries += ["ipv4_cidrs", "ipv6_cidrs"]
        return EnvironmentCapabilities(
            disable_internet=True,
            dynamic_network_policy=True,
            network_allowlist=True,
            **{f"network_allowlist_{it}": True for it in entries},
        )

    def _validate_definition(self) -> None:
        if (self.environment_dir / definition.COMPOSE_FILE_NAME).exists():
            raise ConfigError(
                f"{self.environment_name} has a {definition.COMPOSE_FILE_NAME}, which fumehood's"
                " environment does not run; use `--env docker` for this task"
            )
        definition.require_agent_environment_definition(
            self.environment_dir, docker_image=self.task_env_config.docker_image
        )

    async def start(self, force_build: bool) -> None:
        options = await self._with_image(self._options(), force_build)
        self._image: Image = await ensure_image(options)
        self.box = await start_in(self._image, options)
        if "not real" in self.box.protections["privileges"].by:
            warnings.warn(_ONE_ID, ProtectionWarning, stacklevel=1)
        if folder := self.task_env_config.workdir or self._image.workdir:
            await self.box.files.mkdir(folder)
        await self._run_entrypoint()
        await self._wait_until_healthy()
        await self.ensure_dirs(self._mount_targets(writable_only=True))
        await self._upload_environment_dir_after_start()

    async def stop(self, delete: bool) -> None:
        """The image stays in the cache for the next trial, until its room is needed."""
        if hasattr(self, "box"):
            await self.box.close()
            self._image.release()

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        launch = self._launch(["bash", "-c", command], cwd, env, self._resolve_user(user))
        launch = replace(launch, timeout=timeout_sec or self.box.options.timeout)
        if callback := self._output_callback():
            result = await self._followed(launch, callback)
        else:
            result = await Handle.of(self.box).execute(launch, {})
        if result.status == "timeout":
            raise RuntimeError(f"Command timed out after {launch.timeout:g} seconds")
        stderr = stderr_of(result) + notices(result)
        return ExecResult(stdout=result.stdout, stderr=stderr, return_code=result.exit_code)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self.box.files.upload(source_path, target_path)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self.box.files.upload(source_dir, target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        Path(target_path).parent.mkdir(parents=True, exist_ok=True)
        await self.box.files.download(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        Path(target_dir).mkdir(parents=True, exist_ok=True)
        await self.box.files.download(source_dir, target_dir)

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        await self.box.update(allow=self._rules(network_policy))

    def _options(self) -> Options:
        """`--ek` comes first, then the task, then the user's config file."""
        sizes = {"memory": self._effective_memory_mb, "disk": self._effective_storage_mb}
        tasks: dict[str, Any] = {name: size << 20 for name, size in sizes.items() if size}
        tasks |= {"cpus": self._effective_cpus} if self._effective_cpus else {}
        defaults = {name: it for name, it in _DEFAULTS.items() if name not in self._users.asked}
        own = {"allow": self._rules(self.network_policy), **_FIXED}
        own["mounts"] = [*self._users.mounts, *map(_mount, self._host_mounts)]
        options = resolve(defaults | tasks | self._given | own)
        return replace(
            options,
            asked=options.asked - (defaults.keys() - tasks.keys()),
            ceiling=self._internet,
        )

    def _rules(self, policy: NetworkPolicy) -> list[str]:
        if policy.network_mode == NetworkMode.PUBLIC:
            return list(self._internet)
        return [_on_any_port(host) for host in policy.allowed_hosts]

    async def _with_image(self, options: Options, force_build: bool) -> Options:
        name = self.task_env_config.docker_image
        if definition.should_use_prebuilt_docker_image(
            self.environment_dir, docker_image=name, force_build=force_build
        ):
            return replace(options, image=sources.by_name_only(name))
        # As in Docker, the task's own policy and limits do not bind its build.
        given = {
            name: it for name, it in self._given.items() if name in (*builds.OPTIONS, "config")
        }
        given |= {"allow": self._internet}
        try:
            name = await builds.abuild_image(
                self.environment_dir, on_output=self.logger.debug, **given
            )
        except ConfigError as error:
            notes = getattr(error, "__notes__", ())
            raise SandboxBuildFailedError("\n".join([str(error), *notes])) from None
        return replace(options, image=name, allowed_images=())  # Its bases were checked.

    def _launch(
        self,
        argv: list[str],
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | int | None = None,
    ) -> Launch:
        image = self._image
        folder = cwd or self.task_env_config.workdir or image.workdir or "/"
        variables = {"PATH": DEFAULT_PATH, **image.env, **(self._merge_env(env) or {})}
        launch = commands.prepare(argv, cwd=folder, env=variables)
        return replace(launch, user=str(image.user or 0 if user is None else user), bare=True)

    async def _followed(
        self, launch: Launch, callback: Callable[[str, Any], Awaitable[None]]
    ) -> Result:
        process = await Handle.of(self.box).spawn(launch)
        try:
            async for piece in process.stream():
                await callback(piece.text, piece.stream)
            return await process.wait()
        finally:
            if process.running:
                await process.kill()

    async def _run_entrypoint(self) -> None:
        """It may start the task's services. Most then run the command that they are given."""
        if argv := expect(self._image.settings.get("Entrypoint"), list):
            idle = ["sh", "-c", f"echo {_STARTED}; exec sleep infinity"]
            launch = self._launch([*argv, *idle], self._image.workdir or "/")
            self._entrypoint = await Handle.of(self.box).spawn(launch)
            pieces: Any = self._entrypoint.stream()
            with suppress(TimeoutError):
                async with asyncio.timeout(_ENTRYPOINT_SECONDS), aclosing(pieces):
                    async for piece in pieces:
                        if _STARTED in piece.text:
                            break

    async def _wait_until_healthy(self) -> None:
        """For the image's HEALTHCHECK. Harbor runs the task's own, and bounds the whole start."""
        check = expect(self._image.settings.get("Healthcheck"), dict)
        sort, *argv = expect(check.get("Test"), list) or ["NONE"]
        if sort != "NONE":
            launch = self._launch(["sh", "-c", *argv] if sort == "CMD-SHELL" else argv)
            launch = replace(launch, timeout=(expect(check.get("Timeout"), int) or 30e9) / 1e9)
            while not (await Handle.of(self.box).execute(launch, {})).ok:
                await asyncio.sleep(_HEALTH_SECONDS)


def _on_any_port(host: str) -> str:
    with suppress(ValueError):
        if ipaddress.ip_network(host).version == 6:
            return f"[{host}]:*"
    return f"{host}:*"


def _mount(said: Mapping[str, Any]) -> Mount:
    if said["type"] != "bind":
        raise ConfigError(f"fumehood has no mount of type {said['type']!r}; use a bind")
    return Mount(said["source"], said["target"], writable=not said.get("read_only"))
