"""Finds the root for `image=`, and the Python that can run the guest in it.

The zygote is always the host's Python: it builds boundaries, which an image cannot be trusted to
do. So each sandbox starts the image's Python anew, and a spare does that ahead of need.
"""

import asyncio
import hashlib
import os
from collections.abc import Awaitable, Callable
from pathlib import Path

from fumehood import durable
from fumehood.backends import image_settings, launch
from fumehood.backends.base import Boundary
from fumehood.backends.native.confine import CONFINED, INSIDE, scratch_folders
from fumehood.backends.native.recipe import Root
from fumehood.errors import BackendUnavailable, ConfigError
from fumehood.images.cache import Image
from fumehood.options import Options
from fumehood.storage.kinds import GUESTS

_PROBE_SECONDS = 60
_MAX_BUNDLE = 8 << 20
_MAX_ENVIRONMENT = 64 << 10

_known: dict[Root, Root] = {}


async def with_python(
    image: Image, probe: Callable[[Root], Awaitable[Boundary]], *, lent: bool = False
) -> Root:
    """`probe` starts a sandbox in which the image's Python only tells whether it is fit.

    A build needs ours `lent`, since a step may replace the image's, which also leaves caches.
    """
    from fumehood.backends.native import fallback

    root = Root(image.id, str(image.root), tuple(image.env.items()), image.root.stat().st_ctime_ns)
    if lent:
        return root._replace(env=(), fallback=await asyncio.to_thread(fallback.ensure))
    known = _known.get(root)
    if known and os.path.exists(known.bundle or known.fallback):
        return known
    if sum(len(os.fsencode(name + value)) + 16 for name, value in root.env) > _MAX_ENVIRONMENT:
        raise ConfigError("the image's ENV is over 64k; build it with less")
    digest = hashlib.sha256(root.id.encode() + launch.sources(INSIDE)).hexdigest()
    bundle = GUESTS.folder / digest
    if not GUESTS.find(digest):
        _keep(bundle, await _compiled_bundle(await probe(root)))
    if bundle.stat().st_size:
        _known[root] = root._replace(bundle=str(bundle))
    else:
        _known[root] = root._replace(fallback=await asyncio.to_thread(fallback.ensure))
    return _known[root]


def open_search_path(image: Image, options: Options, home: str) -> str | None:
    """Where stored or mounted files could stand in for what the guest loads as it starts."""
    own = tuple(f"{folder}/" for folder in (*scratch_folders(home).values(), "/var/tmp"))
    # The guest's Python is never taken from the sandbox's own folders.
    path = [part for part in image.env.get("PATH", "").split(":") if not f"{part}/".startswith(own)]
    variables = image.env | {"PATH": ":".join(path)}
    return image_settings.open_search_path(variables, options, home, "/var/tmp", start="/")


async def _compiled_bundle(boundary: Boundary) -> bytes:
    """Empty if the Python is unfit. It is the image's word, and only its own sandboxes read it."""
    answer = b""
    try:
        async with asyncio.timeout(_PROBE_SECONDS):
            while len(answer) <= _MAX_BUNDLE and (more := await boundary.stream.read()):
                answer += more
        if not answer.startswith(CONFINED):
            raise BackendUnavailable((await boundary.why_ended()).reason)
    except TimeoutError:
        raise ConfigError(
            f"the image's python3 did not start in {_PROBE_SECONDS} s; use another image"
        ) from None
    finally:
        await boundary.destroy()
    bundle = answer.removeprefix(CONFINED)
    return bundle if bundle[:10] == b"%010d" % (len(bundle) - 10) else b""


def _keep(path: Path, data: bytes) -> None:
    try:
        path.parent.mkdir(exist_ok=True)
        durable.replace(path, data)
    except OSError as error:
        raise ConfigError(
            f"cannot write in {str(path.parent)!r}: {error.strerror};"
            " check its room and rights, or set FUMEHOOD_HOME"
        ) from None
