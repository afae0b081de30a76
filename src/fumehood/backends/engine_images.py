"""Joins the image cache to a Docker engine, in both directions."""

from __future__ import annotations

import asyncio
import json
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fumehood.errors import BackendUnavailable, ConfigError, would_need
from fumehood.images import Image, sources
from fumehood.images.work import Work, shown
from fumehood.options import Options
from fumehood.options.images import is_archive

if TYPE_CHECKING:
    from fumehood.backends.docker.engine import Engine

_LOADED = "fumehood-image"
# A name that came from an engine may have been built again since. It is asked about this often.
_RECHECK_SECONDS = 2
_ANSWER_SECONDS = 20

_identified: dict[tuple[str | None, str], tuple[float, str | None]] = {}


async def ensure_image(options: Options) -> Image:
    """The image that `options.image` names, fetched if the cache lacks it."""
    return await sources.ensure(options, LocalEngine(options.engine))


async def name_in_engine(engine: Engine, options: Options) -> str | None:
    """What `engine` calls the image of `options`. What it may not get itself is loaded into it."""
    architecture = sources.architecture_of(engine.report.architecture)
    given = options.image
    is_ours = given and (is_archive(given) or sources.is_built(given, architecture))
    if not sources.admit(options) and not is_ours:
        # With its tag spelled out, a name that was let through cannot be taken for an image's id.
        is_restricted = options.allowed_images or options.owner
        return (
            sources.canonical(options.image) if options.image and is_restricted else options.image
        )
    # No pin for storage, which keeps the engine's copy.
    image = await sources.ensure(
        replace(options, storage=None, image_holder=None), None, architecture
    )
    # The archive's own names are left out: they would replace those of the engine's user.
    name = f"{_LOADED}:{image.id}"
    if not await engine.find(f"images/{name}/json"):
        if options.as_found:
            raise would_need(f"load {image.name} into the engine", "docker")
        await _load(engine, image, name)
    return name


async def forget(ids: list[str]) -> None:
    """Remove the engine's copies of images that have left the cache, unless it is using them."""
    from fumehood.backends.docker.engine import Engine

    with suppress(BackendUnavailable):
        async with Engine.connected() as engine:
            for id in ids:
                with suppress(BackendUnavailable):
                    await engine.call("DELETE", f"images/{_LOADED}:{id}")


class LocalEngine:
    """A Docker engine, as a source of images for the cache."""

    def __init__(self, endpoint: str | None = None) -> None:
        self._endpoint = endpoint

    async def identify(self, name: str) -> str | None:
        asked, id = _identified.get((self._endpoint, name), (None, None))
        if asked is None or time.monotonic() - asked > _RECHECK_SECONDS:
            try:
                async with asyncio.timeout(_ANSWER_SECONDS):
                    id = str((await self._inspect(name))["Id"])
            except (BackendUnavailable, OSError, ValueError, KeyError, TypeError):
                id = None
            _identified[self._endpoint, name] = (time.monotonic(), id)
        return id

    async def save(self, id: str, path: Path, work: Work) -> None:
        from fumehood.backends.docker.engine import Engine

        work.progress("engine", "copying", 0, None)
        async with Engine.connected(self._endpoint) as engine:
            with path.open("wb") as file:
                await engine.download(f"images/{id}/get", file)
        work.progress("engine", "done", size := path.stat().st_size, size)

    async def _inspect(self, name: str) -> Any:
        from fumehood.backends.docker.endpoint import Endpoint, find_endpoint

        url = (Endpoint.from_json(self._endpoint) if self._endpoint else find_endpoint()).url
        if url.startswith("unix://"):
            # By hand, since importing the engine's client takes longer than a whole native run.
            reader, writer = await asyncio.open_unix_connection(url.removeprefix("unix://"))
            try:
                writer.write(f"GET /images/{name}/json HTTP/1.0\r\n\r\n".encode())
                return json.loads((await reader.read()).partition(b"\r\n\r\n")[2])
            finally:
                writer.close()
        from fumehood.backends.docker.engine import Engine

        async with Engine.connected(self._endpoint) as engine:
            return await engine.find(f"images/{name}/json")


async def _load(engine: Engine, image: Image, name: str) -> None:
    import tempfile

    from fumehood.images import cache
    from fumehood.images.archives import save

    with ExitStack() as stack:
        with cache.changing():
            file = stack.enter_context(tempfile.TemporaryFile(dir=cache.folder()))
            await asyncio.to_thread(save, image, name, file)
        file.seek(0)
        async for step in engine.follow("POST", "images/load", file, quiet="1"):
            if failure := step.get("error"):
                raise ConfigError(
                    f"the engine cannot load {image.name}: {shown(failure)}; see its log"
                )
