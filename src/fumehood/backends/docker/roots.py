"""Writable roots that outlive a run: kept for a named sandbox, or captured for a snapshot."""

import contextlib
import hashlib
import json
import re
import tempfile
from typing import Any

from fumehood import home
from fumehood.backends.docker import container as containers
from fumehood.backends.docker.container import Container, owner_labels
from fumehood.backends.docker.endpoint import Endpoint
from fumehood.backends.docker.engine import Engine, EngineRefused
from fumehood.backends.docker.images import Image, ensure_image, find_image
from fumehood.backends.docker.storage import Storage
from fumehood.backends.text import one_line
from fumehood.errors import BackendUnavailable, ConfigError
from fumehood.tasks import uninterrupted

MOST_LAYERS = 100  # Engines stop at 125.

_SETTINGS_LABEL = "fumehood.settings"
_SAVED_LABEL = "fumehood.saved-root"
_UNNAMED_AGE = "10m"

_writing_through: set[tuple[Endpoint, str]] = set()


def capture_image(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9_.-]{0,100}", name):
        raise ConfigError("the name of a captured root must be lower-case letters and digits")
    return f"fumehood-capture:{name}"


async def find_capture(engine: Engine, name: str) -> Image:
    if image := await find_image(engine, capture_image(name)):
        return image
    raise BackendUnavailable(
        f"the snapshot's root, {capture_image(name)}, is not on the engine at "
        f"{engine.endpoint.url}; use the engine that took it, or export and import the snapshot "
        "to start from its files alone"
    )


async def remove_capture(engine: Engine, name: str) -> None:
    await containers.remove_name(engine, capture_image(name))  # A kept root has a tag of its own.
    await containers.remove_name(engine, _pin(name))


async def pin(engine: Engine, image: Image, name: str) -> None:
    """Keep the image of the snapshot `name`, whose root is read-only, though its own tag moves."""
    await tag(engine, image.id, _pin(name))


async def find_pinned(engine: Engine, name: str) -> Image | None:
    return await find_image(engine, _pin(name))


def _pin(name: str) -> str:
    return f"{capture_image(name)}-image"


async def remove_unnamed(engine: Engine) -> list[str]:
    """Remove the saved roots that lost their names while they were in use."""
    filters = {"dangling": ["true"], "label": [_SAVED_LABEL], "until": [_UNNAMED_AGE]}
    reply = await engine.call("POST", "images/prune", filters=filters)
    removed = (entry.get("Deleted") for entry in reply.get("ImagesDeleted") or ())
    return [f"image {one_line(name)[:19]}" for name in removed if name]


async def tag(engine: Engine, image: str, name: str) -> None:
    repository, _, version = name.rpartition(":")
    await engine.call("POST", f"images/{image}/tag", repo=repository, tag=version)


async def kept(
    engine: Engine, storage: Storage, image: Image, settings: dict[str, Any]
) -> tuple[Container, list[str]]:
    """The stopped container with the storage's root, and any warnings. Hold the claim first."""
    root = Container(engine, storage.root_name, kept=True)
    if found := await engine.find(f"{root.path}/json"):
        root.adopt(found["Id"])
        await root.stop()
        # A container's settings are fixed, and ours change, as in an upgrade.
        is_current = found["Config"]["Labels"].get(_SETTINGS_LABEL) == _digest(settings)
        warnings: list[str] = []
        if not is_current:
            root, warnings = await put_away(engine, storage, image, settings)
    elif storage.root_receipt.exists():
        raise BackendUnavailable(
            f"the container {root.name}, which has this sandbox's latest installed packages, is "
            f"gone from the engine; to start without them, delete {storage.root_receipt}"
        )
    else:
        await tag(engine, image.id, storage.root_image)
        root, warnings = await _create(engine, storage, settings)
    await storage.sign(storage.root_receipt)
    return root, warnings


async def put_away(
    engine: Engine, storage: Storage, image: Image, settings: dict[str, Any]
) -> tuple[Container, list[str]]:
    """Save the stopped root as its image, since `docker system prune` removes stopped containers.

    The new container that takes its place keeps `docker image prune --all` off that image.
    """
    path = f"containers/{storage.root_name}"
    await save(engine, path, image, storage.root_image)
    await storage.sign(storage.saved_receipt)
    storage.root_receipt.unlink(missing_ok=True)
    await containers.remove(engine, path)
    return await _create(engine, storage, settings)


async def _create(
    engine: Engine, storage: Storage, settings: dict[str, Any]
) -> tuple[Container, list[str]]:
    root = Container(engine, storage.root_name, kept=True)
    labels = {**settings["Labels"], _SETTINGS_LABEL: _digest(settings)}
    return root, await root.create({**settings, "Image": storage.root_image, "Labels": labels})


def _digest(settings: dict[str, Any]) -> str:
    described = json.dumps({**settings, "Image": None}, sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()


async def save(engine: Engine, path: str, base: Image, name: str) -> int:
    """Make the image `name` of the root of the container at `path`, and return what it adds."""
    # Not by the sizes of images, which containerd's store gives compressed.
    found = await engine.call("GET", f"{path}/json", size="1")
    parent = await engine.call("GET", f"images/{found['Image']}/json")
    # An engine merges the container's settings in, so each that is not to pass on is overridden.
    variables = [item for item in found["Config"]["Env"] if not item.startswith("PATH=")]
    config = {
        "Env": [*variables, f"PATH={base.path}"],
        "Labels": {**dict.fromkeys(found["Config"]["Labels"], ""), _SAVED_LABEL: ""},
        "Volumes": {volume: {} for volume in base.volumes},
        "Entrypoint": ["none"],
        "WorkingDir": base.workdir or "/",
    }
    if len(parent["RootFS"]["Layers"]) < MOST_LAYERS:
        await commit(engine, found["Id"], name, config)
        return int(found.get("SizeRw") or 0)
    await _flatten(engine, found, name, config)
    return int(found.get("SizeRootFs") or 0)


async def commit(engine: Engine, container: str, name: str, config: object = None) -> None:
    """The engine freezes a running container meanwhile."""
    repository, _, version = name.rpartition(":")
    names = {"container": container, "repo": repository, "tag": version}
    async for _ in engine.follow("POST", "commit", config, None, **names):  # With no deadline.
        pass


async def check_runtime(engine: Engine, runtime: str) -> None:
    """Since 2023, gVisor by default keeps what is written to the root where no engine sees it."""
    if (engine.endpoint, runtime) in _writing_through:
        return
    settings = {
        "Image": (await ensure_image(engine, None)).id,
        "Entrypoint": ["/bin/sh", "-c", ": >/written"],
        "User": "0:0",
        "Labels": owner_labels(),
        "HostConfig": {"Runtime": runtime, "NetworkMode": "none", "CapDrop": ["ALL"]},
    }
    probe = Container(engine)
    try:
        await probe.create(settings)
        await uninterrupted(engine.call("POST", f"{probe.path}/start"))
        await engine.call("POST", f"{probe.path}/wait")
        seen = await engine.find(f"{probe.path}/archive", path="/written")
    finally:
        await probe.remove()
    if not seen:
        raise BackendUnavailable(
            f"the runtime {runtime} forgets what is written to the root, so `readonly_root=False` "
            "cannot be kept; for gVisor, add --overlay2=none to its runtimeArgs"
        )
    _writing_through.add((engine.endpoint, runtime))


async def _flatten(
    engine: Engine, found: dict[str, Any], name: str, config: dict[str, Any]
) -> None:
    """As `commit`, but on a single layer. The name appears only once the image is whole."""
    flat, carrier = f"fumehood-flat:{name.rpartition(':')[2]}", Container(engine)
    try:
        with tempfile.TemporaryFile(dir=home.cache_folder()) as archive:
            await engine.download(f"containers/{found['Id']}/export", archive)
            archive.seek(0)
            async for step in engine.follow(
                "POST", "images/create", archive, fromSrc="-", repo=flat
            ):
                if "error" in step:
                    raise EngineRefused(500, step["error"])
        await carrier.create({"Image": flat, "Cmd": ["none"], "Labels": owner_labels()})
        labels = {**dict.fromkeys(owner_labels(), ""), **config["Labels"]}  # The carrier's too.
        await commit(engine, carrier.name, name, {**config, "Labels": labels})
    finally:
        await carrier.remove()
        with contextlib.suppress(BackendUnavailable):
            await engine.call("DELETE", f"images/{flat}")
