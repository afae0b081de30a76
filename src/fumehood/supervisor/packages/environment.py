"""Turns `packages` into options that a back end knows: read-only binds, or an image."""

from __future__ import annotations

import asyncio
import hashlib
import os
import stat
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from fumehood.backends import agent, registry
from fumehood.backends.base import container_options
from fumehood.errors import ConfigError
from fumehood.options import Options
from fumehood.options.mounts import PACKAGE_FOLDERS, Bind
from fumehood.options.python import ours
from fumehood.supervisor.packages.builder import Builder
from fumehood.supervisor.packages.cache import Entry

if TYPE_CHECKING:
    from fumehood.supervisor.core import Supervisor


async def with_environment(kind: type[Supervisor], options: Options) -> Options:
    """The result has no `preload`: `Installing` sees to that, once the packages can be found."""
    if os.name != "posix":
        raise ConfigError("`packages` needs Linux or macOS; use WSL, or an image that has them")
    modules = PACKAGE_FOLDERS["node_modules"]
    if any(f"{mount.target}/".startswith(f"{modules}/") for mount in options.mounts):
        raise ConfigError(f"cannot mount in {modules}, which `packages` uses; use another target")
    agent.check(options)  # While they still have `preload`.
    options = replace(options, preload=())
    options = replace(options, backend=await _backend_of(options))
    if options.backend == "docker":
        from fumehood.backends.docker import layers

        options = await layers.with_image_in_engine(options)
    builder = await asyncio.to_thread(Builder, options)
    try:
        if options.backend == "native":
            host = (None if options.image else options.python) or ours()
            python = f"{host.executable} {host.version} {os.uname().machine}"
            if options.image:
                from fumehood.backends.engine_images import ensure_image

                python += f" {(await ensure_image(options)).id}"
            build = await _find_or_build(kind, builder, _entry(python, builder))
            return replace(options, binds=tuple(map(_bind, _parts(build).items())))

        base = await layers.image_id(options.image, options.engine)
        entry = _entry(base, builder)
        build = await _find_or_build(kind, builder, entry)
        if not await layers.exists(build, options.engine):
            async with entry.locked():
                if not await layers.exists(build, options.engine):
                    await layers.add(base, build, _parts(build), options.engine)
        return layers.with_our_image(options, layers.name_of(build))
    except OSError as error:
        path = str(error.filename or "")[:200]
        raise ConfigError(
            f"cannot keep the packages in the cache: {error.strerror} ({path!r});"
            " check its room and rights, or set FUMEHOOD_HOME"
        ) from None


async def _backend_of(options: Options) -> str:
    name = options.backend
    if name == "auto" and container_options(options):
        name = "docker"
    elif name == "auto":  # Only trying tells which it would be.
        boundary = await registry.create(options)
        name = boundary.protections.backend
        await boundary.release()
    registry.get(name)
    if name not in ("native", "docker"):
        raise ConfigError(f"the {name} back end cannot honour 'packages'; use an image with them")
    return name


def _entry(platform: str, builder: Builder) -> Entry:
    return Entry(hashlib.sha256(os.fsencode(f"{platform}\n{builder.recipe}")).hexdigest()[:32])


async def _find_or_build(kind: type[Supervisor], builder: Builder, entry: Entry) -> Path:
    while (build := entry.build()) is None:
        async with entry.locked():
            if entry.build() is None:
                async with entry.drafting() as target:
                    await builder.build(kind, target)
    return build


def _parts(build: Path) -> dict[str, Path]:
    """The folders to show, by their place in a sandbox. A link that stands for one is left out."""
    parts = {}
    for name, place in PACKAGE_FOLDERS.items():
        with suppress(FileNotFoundError, NotADirectoryError):
            if stat.S_ISDIR((build / name).lstat().st_mode):
                parts[place] = build / name
    return parts


def _bind(part: tuple[str, Path]) -> Bind:
    place, folder = part
    info = folder.lstat()
    identity, owner = (info.st_dev, info.st_ino), (info.st_uid, info.st_gid)
    return Bind(os.path.realpath(folder), place, False, True, identity, owner)
