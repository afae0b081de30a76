"""Inspect's `sandbox="fumehood"`, with a Dockerfile, a compose file or a file of options.

An entry point loads this.
"""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, overload

from fumehood import AsyncSandbox, ConfigError, PolicyDenied, SandboxGone
from fumehood.integrations._container import Container, NoSuchUser
from fumehood.integrations._shared import for_model, needs, notices, refusal, stderr_of

with needs("inspect"):
    from inspect_ai.util import (
        ComposeConfig,
        ExecResult,
        OutputLimitExceededError,
        SandboxEnvironment,
        SandboxEnvironmentLimits,
        SandboxTimeoutError,
        SandboxUnavailableError,
        SandboxUserUnsupportedError,
        sandboxenv,
    )

    from fumehood.integrations.compose import project, reading, services

__all__ = ["FumehoodEnvironment"]

_SANDBOXES_AT_ONCE = 16
_FOUND_BY_NAME = "compose.yaml compose.yml docker-compose.yaml docker-compose.yml Dockerfile"

_images: dict[object, project.Images] = {}
"""By config, while its tasks run."""


@sandboxenv(name="fumehood")
class FumehoodEnvironment(SandboxEnvironment):
    """One sample's sandbox. `sandbox().as_type(FumehoodEnvironment).box` is the `AsyncSandbox`."""

    def __init__(self, box: AsyncSandbox | Container) -> None:
        super().__init__()
        self._container = box if isinstance(box, Container) else Container(box)
        self.box = self._container.box

    @classmethod
    def default_concurrency(cls) -> int:
        return _SANDBOXES_AT_ONCE

    @classmethod
    def config_files(cls) -> list[str]:
        return _FOUND_BY_NAME.split()

    @classmethod
    async def task_init(cls, task_name: str, config: object) -> None:
        _images[config] = project.Images()

    @classmethod
    async def task_cleanup(cls, task_name: str, config: object, cleanup: bool) -> None:
        _images.pop(config, None)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: object, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        if wanted := _services(config, metadata):
            first = _default_of(wanted)
            started = await project.start(wanted, _images.get(config) or project.Images())
            return {name: cls(started[name]) for name in dict.fromkeys([first, *started])}
        options: dict[str, Any] = {"config": config}
        # Inspect's tools and setup scripts keep files outside the working folder.
        if not AsyncSandbox(**options).options.file_roots:
            options["file_roots"] = ["/"]
        return {"default": cls(await AsyncSandbox(**options).start())}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: object,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        await project.stop(it.as_type(cls)._container for it in environments.values())

    def default_polling_interval(self) -> float:
        return 0.2

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        seconds = timeout or self.box.options.timeout
        with _translated():
            try:
                result = await self._container.exec(
                    cmd, user=user, cwd=cwd, env=env, stdin=input, timeout=seconds
                )
            except ConfigError as error:
                result = refusal(error)
        stdout, stderr = result.stdout, stderr_of(result)
        if result.status == "timeout":
            message = f"the command was stopped after {seconds} s"
            raise SandboxTimeoutError(message, stdout + stderr, reason="command")
        if result.truncated:
            raise OutputLimitExceededError(f"{self.box.options.max_output} bytes", stdout + stderr)
        if result.exit_code == 126 and stderr in (
            f"{by}: {cmd[0]}: Permission denied\n" for by in ("fumehood", "sudo")
        ):
            raise PermissionError(errno.EACCES, "Permission denied", cmd[0])
        return ExecResult(result.ok, result.exit_code, stdout, stderr + notices(result))

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        with _translated(file):
            await self._container.write(file, contents, user)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        most = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        with _translated(file):
            try:
                content = await self._container.read(file, most + 1, user)
            except OSError as error:
                if error.errno != errno.EFBIG:
                    raise
                raise OutputLimitExceededError(f"{self.box.options.max_file} bytes", None) from None
        if len(content) > most:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return content.decode() if text else content


def _services(config: object, metadata: dict[str, str]) -> list[services.Service]:
    """Empty for a plain sandbox."""
    try:
        if isinstance(config, ComposeConfig):
            document = config.model_dump(mode="json", by_alias=True, exclude_none=True)
            document = reading.filled(document, os.environ)
            return services.of_document(document, Path.cwd(), os.environ)
        if isinstance(config, str):
            path = Path(config).absolute()
            if path.suffix.lower() in (".yaml", ".yml"):
                more = {
                    f"SAMPLE_METADATA_{name.replace(' ', '_').upper()}": str(value)
                    for name, value in metadata.items()
                }
                document, variables = reading.read(path, more)
                return services.of_document(document, path.parent, variables)
            is_one = "dockerfile" in path.name.lower().split(".")
            return services.of_dockerfile(path) if is_one and path.suffix != ".toml" else []
    except ValueError as error:
        name = config if isinstance(config, str) else "the ComposeConfig"
        raise ConfigError(f"cannot use {name}: {error}") from None
    if config is not None:
        raise ConfigError('give options as a file, as in sandbox=("fumehood", "options.toml")')
    return []


def _default_of(wanted: list[services.Service]) -> str:
    marked = [it.name for it in wanted if it.is_default]
    if not (
        found := marked or [it.name for it in wanted if it.name == "default" or len(wanted) < 2]
    ):
        raise ConfigError(
            "no service is the default; call one `default`, or mark it `x-default: true`"
        )
    return found[0]


@contextmanager
def _translated(file: str | None = None) -> Iterator[None]:
    """Raises fumehood's errors as the types that Inspect hands to the model."""
    try:
        yield
    except NoSuchUser as error:
        raise SandboxUserUnsupportedError(str(error)) from None
    except SandboxGone as error:
        raise SandboxUnavailableError(for_model(error)) from error
    except PolicyDenied as error:
        raise PermissionError(errno.EACCES, str(error), file) from error
    except ConfigError as error:
        raise FileNotFoundError(errno.ENOENT, str(error), file) from error
    except OSError as error:
        if error.errno != errno.EROFS:
            raise
        raise PermissionError(errno.EROFS, error.strerror, file) from error
