"""An image with a build of `packages` on top.

The files travel through the API, so a remote engine works. An image appears whole or not at all,
and no container can change it.
"""

import asyncio
import contextlib
import hashlib
import os
import socket
import tarfile
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO

from fumehood.backends.docker.container import Container, owner_labels
from fumehood.backends.docker.engine import Engine, EngineRefused
from fumehood.backends.docker.images import ensure_image
from fumehood.backends.docker.roots import commit
from fumehood.backends.engine_images import name_in_engine
from fumehood.backends.text import one_line
from fumehood.options import Options
from fumehood.options.images import allowed
from fumehood.storage.kinds import PACKAGES

_REPOSITORY = "fumehood-packages"
_CACHE_LABEL = "fumehood.cache"


def name_of(build: Path) -> str:
    return f"{_REPOSITORY}:{build.name}"


async def with_image_in_engine(options: Options) -> Options:
    """`options`, with their image admitted, and named as the engine knows it."""
    async with Engine.connected(options.engine) as engine:
        name = await name_in_engine(engine, options)
    return with_our_image(options, name) if name else options


def with_our_image(options: Options, name: str) -> Options:
    """`name` is made from an image that was admitted, so the rules on images do not apply again."""
    granted = allowed([name])
    return replace(
        options, image=name, image_sha256=None, allowed_images=(), granted_images=granted
    )


async def image_id(name: str | None, address: str | None = None) -> str:
    async with Engine.connected(address) as engine:
        return (await ensure_image(engine, name)).id


async def exists(build: Path, address: str | None = None) -> bool:
    async with Engine.connected(address) as engine:
        return await engine.find(f"images/{name_of(build)}/json") is not None


async def add(
    base: str, build: Path, parts: Mapping[str, Path], address: str | None = None
) -> None:
    """Copy each folder of `parts` to its place, in a container that never starts."""
    labels = {**owner_labels(), _CACHE_LABEL: _cache_id()}
    async with Engine.connected(address) as engine:
        container = Container(engine)
        try:
            await container.create({"Image": base, "Cmd": ["none"], "Labels": labels})
            with tempfile.TemporaryFile(dir=PACKAGES.folder) as archive:
                await asyncio.to_thread(_pack, parts, archive)
                # `follow`, since a large environment outlasts the deadline of `call`.
                async for _ in engine.follow("PUT", f"{container.path}/archive", archive, path="/"):
                    pass
            await commit(engine, container.name, name_of(build))
        finally:
            await container.remove()


async def remove_unused(engine: Engine) -> list[str]:
    """Remove the images whose build has left our cache, unless a container uses them."""
    filters = {"label": [f"{_CACHE_LABEL}={_cache_id()}"]}
    found = await engine.call("GET", "images/json", filters=filters)
    kept = set(map(name_of, PACKAGES.folder.glob("*/*")))
    removed = []
    for name in (name for image in found for name in image.get("RepoTags") or ()):
        name = name.rpartition("/")[2]  # Podman puts a registry in front.
        if name.startswith(f"{_REPOSITORY}:") and name not in kept:
            with contextlib.suppress(EngineRefused):
                await engine.call("DELETE", f"images/{name}", noprune="1")
                removed.append(f"image {one_line(name)}")
    return removed


def _cache_id() -> str:
    """Other users and machines may share the engine."""
    place = f"{socket.gethostname()} {PACKAGES.folder}"
    return hashlib.sha256(os.fsencode(place)).hexdigest()[:16]


def _pack(parts: Mapping[str, Path], file: IO[bytes]) -> None:
    with tarfile.open(fileobj=file, mode="w") as archive:
        for place, folder in parts.items():
            archive.add(folder, place.lstrip("/"), filter=_for_anyone)
    file.seek(0)


def _for_anyone(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    if entry.name.rpartition("/")[2].startswith(".wh."):
        return None  # In a layer, that name is an instruction to the engine.
    entry.mode = 0o755 if entry.isdir() or entry.mode & 0o100 else 0o644
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    entry.mtime = int(entry.mtime)  # Bytecode is matched to its source by whole seconds.
    return entry
