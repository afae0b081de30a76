"""Builds a Dockerfile on an engine, and brings the result into the image cache."""

import asyncio
import base64
import json
import re
import tempfile
from collections.abc import Callable, Mapping
from contextlib import aclosing, suppress
from pathlib import Path

from fumehood.backends.docker.engine import Engine, EngineRefused, one_line
from fumehood.backends.engine_images import LocalEngine
from fumehood.errors import ConfigError
from fumehood.images import Image, context, sources, transport
from fumehood.images.work import Work
from fumehood.options.images import reference


async def build(
    folder: Path,
    dockerfile: Path,
    name: str,
    arguments: Mapping[str, str],
    target: str | None,
    work: Work,
    show: Callable[[str], None],
) -> Image:
    name = sources.tag(name)
    query = {"t": name, "dockerfile": context.DOCKERFILE, "forcerm": "1", "target": target or ""}
    async with Engine.connected() as engine:
        with tempfile.TemporaryFile() as file:
            try:
                recipe = dockerfile.read_text("utf-8-sig", "replace")
                await asyncio.to_thread(context.pack, folder, dockerfile, file)
            except OSError as error:
                raise ConfigError(
                    f"cannot read {error.filename or folder}: {error.strerror}; "
                    "check the folder and --file, or list it in .dockerignore"
                ) from None
            file.seek(0)
            headers = {"X-Registry-Config": await _logins_for(recipe, arguments)}
            steps = engine.follow("POST", "build", file, headers, buildargs=arguments, **query)
            try:
                async with aclosing(steps):
                    async for step in steps:
                        if failure := step.get("error"):
                            raise EngineRefused(500, str(failure))
                        for line in str(step.get("stream") or "").splitlines():
                            show(one_line(line))
            except EngineRefused as error:
                raise ConfigError(
                    f"cannot build {name}: {error.detail}; see {dockerfile}"
                ) from None
        built = await engine.call("GET", f"images/{name}/json")
    return await sources.copy(LocalEngine(), built["Id"], name, work)


async def _logins_for(recipe: str, arguments: Mapping[str, str]) -> str:
    """Only for the registries that the Dockerfile's bases may be in."""
    named = re.findall(
        r"(?im)^[ \t]*(?:FROM[ \t]+(?:--\S+[ \t]+)*|ARG[ \t]+\w+=\"?)([^\s\"]+)", recipe
    )
    registries = set()
    for text in (*named, *arguments.values()):
        with suppress(ValueError):
            registries.add(reference(text).registry)
    found = {}
    for registry in registries:
        login = await transport.find(registry)
        if login.username or login.identity_token:
            found[transport.server_name(registry)] = {
                "username": login.username,
                "password": login.password,
                "identitytoken": login.identity_token,
            }
    return base64.urlsafe_b64encode(json.dumps(found).encode()).decode()
