"""Finds the image that options name: pinned, cached, in an archive, an engine or a registry."""

from __future__ import annotations

import os
import stat
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Protocol

from fumehood.errors import BackendUnavailable, ConfigError, PolicyDenied, would_need
from fumehood.images import cache
from fumehood.images.cache import Image, held, pinned
from fumehood.images.work import BadImage, Progress, Work
from fumehood.options import Options
from fumehood.options.images import Reference, is_archive, is_digest, matches, reference
from fumehood.options.values import format_size
from fumehood.storage.collection import size_setting
from fumehood.storage.kinds import DOWNLOADS, IMAGES, UNTAGGED

if TYPE_CHECKING:
    from fumehood.images.archives import Loaded

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}

_VARIABLE = "FUMEHOOD_IMAGE_QUOTA"
_DEFAULT = "20g"
_BLOCK = 4096  # Charged for each entry, so that empty files and folders count too.


class LocalEngine(Protocol):
    """What is needed of a container engine to take images from it."""

    async def identify(self, name: str) -> str | None:
        """The engine's id for an image. None if it has none, or if there is no engine."""

    async def save(self, id: str, path: Path, work: Work) -> None:
        """Write the image as `docker save` does."""


def architecture_of(machine: str | None = None) -> str:
    machine = machine or os.uname().machine
    return _ARCHITECTURES.get(machine, machine)


def admit(options: Options) -> str:
    """Refuse what the options forbid. Returns the owner to fetch for: "" is the host's own user,
    and any other gets only what a public registry gives to anyone."""
    name = options.image
    if options.image_sha256 and not (name and is_archive(name)):
        raise ConfigError(
            "image_sha256 is for an archive; pin a registry's image as NAME@sha256:DIGEST"
        )
    if name is None:
        return ""
    if options.allowed_images and not matches(options.allowed_images, name, options.image_sha256):
        pin = "with image_sha256" if is_archive(name) else "as NAME@sha256:DIGEST"
        raise PolicyDenied(
            f"the image {name} is not in allowed_images; use one that is, "
            f"and if a digest is what is listed, give that digest {pin}"
        )
    # No digest grants an archive, or the owner could have any of the host's files read.
    if not options.owner or matches(options.granted_images, name):
        return ""
    if is_archive(name) or is_digest(name):
        raise PolicyDenied("this key may use only images from a public registry; name one of those")
    return options.owner


async def ensure(
    options: Options,
    engine: LocalEngine | None = None,
    architecture: str | None = None,
    progress: Progress | None = None,
) -> Image:
    """A named sandbox, or one from a snapshot, gets the image that it had, not the name's."""
    owner = admit(options)
    assert options.image is not None
    name = canonical(options.image)
    architecture = architecture or architecture_of()
    holder = options.storage if pinned(options.storage) else options.image_holder
    had = pinned(holder)
    if had and (had.name, had.owner) == (name, owner) and _has(had, options.image_sha256):
        if not (image := held(had)):
            again = (
                f"{name.partition('@')[0]}@{had.digests[0]}" if had.source == "registry" else name
            )
            found = await _by_name(canonical(again), owner, options, engine, architecture, progress)
            if not (image := held(had)):
                found.release()
                raise BackendUnavailable(
                    f"the image {had.id[:12]} has left the cache, and {name} is now another; load"
                    f" it again, or to take the new one, delete {IMAGES.pin_path(str(holder))}"
                )
    else:
        image = await _by_name(name, owner, options, engine, architecture, progress)
    if options.storage:
        image.pin(options.storage)
    return image


async def _by_name(
    name: str,
    owner: str,
    options: Options,
    engine: LocalEngine | None,
    architecture: str,
    progress: Progress | None,
) -> Image:
    sha256 = options.image_sha256
    image = held(cache.read_record(cache.name_path(name, architecture, owner)))
    is_stale = is_archive(name) and not (
        image and image.record.stamp == _stamp(name) and _has(image.record, sha256)
    )
    if options.as_found:
        if not image or is_stale:
            raise would_need(f"fetch and unpack the image {name}", options.backend)
    elif is_archive(name):
        if not image or is_stale:
            image = await load(name, Work(architecture, "", progress), sha256)
    elif not image or image.record.source == "engine":
        engine = None if owner else engine
        id = await engine.identify(name) if engine else None
        if engine and id and not (image and image.record.stamp == id):
            image = await copy(engine, id, name, Work(architecture, "", progress or _once(name)))
        elif not image:
            work = Work(architecture, owner, progress or _once(name))
            image = _by_digest(name, work) or await pull(name, work)
    return image


def canonical(name: str) -> str:
    return name if is_archive(name) or is_digest(name) else str(_reference(name))


def by_name_only(name: str) -> str:
    """For a name that a stranger gave. A path could be any archive of the host's."""
    return str(_reference(name))


async def pull(name: str, work: Work) -> Image:
    from fumehood.images import registry

    if is_digest(name):
        raise ConfigError(f"no local engine has the image {name}; write NAME@{name} to pull it")
    async with _adding(name, work), _under_quota(work):
        id, digests = await registry.pull(_reference(name), work)
        return _record(name, id, "registry", work, digests)


async def load(path: str, work: Work, sha256: str | None = None) -> Image:
    async with _adding(path, work):
        stamp = _stamp(path)
        with open_archive(path) as file:
            loaded = await _load(file, work, sha256)
        return _record(path, loaded.id, "archive", work, (loaded.digest,), stamp)


async def load_as(file: IO[bytes], names: list[str], work: Work, sha256: str | None) -> list[Image]:
    """Keep an archive's image under `names`, or else under those that the archive gives."""
    names = [tag(name) for name in names]
    async with _adding("in the archive", work):
        loaded = await _load(file, work, sha256)
        if not (names := names or [tag(name) for name in loaded.names]):
            raise ConfigError("the archive does not name its image; give a name with --tag")
        return [_record(name, loaded.id, "archive", work, (loaded.digest,)) for name in names]


async def copy(engine: LocalEngine, id: str, name: str, work: Work) -> Image:
    async with _adding(name, work), IMAGES.turn(cache.key("engine", id)) as draft:
        for record in cache.records():
            if (record.stamp, record.architecture) == (id, work.architecture) and (
                image := held(record)
            ):
                return _record(name, image.id, "engine", work, stamp=id)
        await engine.save(id, draft.path / "saved", work)
        with (draft.path / "saved").open("rb", buffering=0) as file:
            loaded = await _load(file, work, None)
        return _record(name, loaded.id, "engine", work, stamp=id)


async def keep_built(document: bytes, name: str | None, base: str, work: Work) -> Image:
    """The image of this configuration, whose layers are held. `base` names what it began as."""
    from fumehood.images import manifests

    count = len(manifests.parse(document)["rootfs"]["diff_ids"])
    config = manifests.read_config(document, work.architecture, count)
    name = name or f"{UNTAGGED}:{config.id[:32]}"
    record = cache.read_record(cache.name_path(name, work.architecture, ""))
    if record and (record.id, record.source) == (config.id, "build") and (image := held(record)):
        return image
    from fumehood.images.tree import lay_out

    await lay_out(config, work)
    return _record(name, config.id, "build", work, stamp=base)


def base_of(image: Image) -> Image | None:
    """The image that a built one began as, if the cache still has that under its name."""
    record = image.record
    path = cache.name_path(record.stamp, record.architecture, "")
    base = held(cache.read_record(path)) if record.source == "build" else None
    return base if base and base.layers == image.layers[: len(base.layers)] else None


def is_built(name: str, architecture: str) -> bool:
    """Whether only the cache has it, and no engine or registry."""
    with suppress(ConfigError):
        record = cache.read_record(cache.name_path(canonical(name), architecture, ""))
        return record is not None and record.source == "build"
    return False


def open_archive(path: str) -> IO[bytes]:
    _stamp(path)
    try:
        return open(path, "rb", buffering=0)
    except OSError as error:
        raise _unreadable(path, error) from None


async def _load(file: IO[bytes], work: Work, sha256: str | None) -> Loaded:
    from fumehood.images import archives

    return await archives.load(file, work, sha256)


@asynccontextmanager
async def _adding(name: str, work: Work) -> AsyncIterator[None]:
    try:
        with cache.changing():
            yield
    except BadImage as error:
        raise ConfigError(f"cannot use the image {name}: {error}") from None
    finally:
        while work.held:
            work.held.pop().release()


def _record(
    name: str, id: str, source: str, work: Work, digests: tuple[str, ...] = (), stamp: str = ""
) -> Image:
    record = cache.Record(
        name, id, source, work.architecture, work.owner, digests, stamp, time.time()
    )
    image = held(record)
    assert image is not None  # The work holds it.
    cache.write_record(record)
    return image


def _by_digest(name: str, work: Work) -> Image | None:
    """What was pulled by its tag is there under its digest too."""
    repository, _, digest = name.partition("@")
    for record in cache.records() if digest else ():
        if (
            (record.source, record.owner, record.architecture)
            == ("registry", work.owner, work.architecture)
            and digest in record.digests
            and _reference(record.name)[:2] == _reference(repository)[:2]
            and (image := held(record._replace(name=name)))
        ):
            cache.write_record(image.record)
            return image
    return None


def _reference(name: str) -> Reference:
    try:
        return reference(name)
    except ValueError as error:
        raise ConfigError(str(error)) from None


def tag(name: str) -> str:
    if (parsed := _reference(name)).digest:
        raise ConfigError("a name with a digest can only be pulled; give NAME:TAG with --tag")
    return str(parsed)


def _has(record: cache.Record, sha256: str | None) -> bool:
    return not sha256 or f"sha256:{sha256}" in record.digests


def _stamp(path: str) -> str:
    try:
        found = os.stat(path)
    except OSError as error:
        raise _unreadable(path, error) from None
    if not stat.S_ISREG(found.st_mode):
        raise ConfigError(
            f"the image {path} is not a file; pack an OCI folder with `tar -C DIR -c .`"
        )
    return f"{found.st_ino} {found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"


def _unreadable(path: str, error: OSError) -> ConfigError:
    return ConfigError(f"cannot read the image archive {path}: {error.strerror}; check its path")


def _once(name: str) -> Progress:
    """Says why the first run is slow, but only once there is something to fetch."""
    unsaid = [f"fumehood: fetching {name}, which is needed only once\n"]

    def progress(*_: object) -> None:
        with suppress(IndexError, OSError, ValueError, AttributeError):  # Said, closed, or None.
            sys.stderr.write(unsaid.pop())

    return progress


@asynccontextmanager
async def _under_quota(work: Work) -> AsyncIterator[None]:
    """An owner's pulls take turns, and each gets the room that is left. The host's user has all."""
    if not work.owner:
        yield
        return
    quota = size_setting(_VARIABLE, _DEFAULT)
    async with IMAGES.turn(cache.key("owner", work.owner)):
        work.narrow(
            quota - await work.in_thread(_used_by, work.owner),
            f"it would take this key's images past {format_size(quota)}; ask the server's "
            f"operator to run `fumehood image prune --all`, or to raise {_VARIABLE}",
        )
        yield


def _used_by(owner: str) -> int:
    """Each image counts whole, as a back end may copy it. So does what failed pulls left."""
    from fumehood.images import layers  # It loads zstandard, which a cached image does without.

    records = {record.id: record for record in cache.records() if record.owner == owner}
    images = [image for record in records.values() if (image := held(record))]
    in_images = [diff_id for image in images for diff_id in image.layers]
    strays = layers.brought_by(owner).difference(in_images)
    downloads = DOWNLOADS.folder.glob(f"{cache.key(owner)}-*")
    return (
        sum(layers.cost_of(diff_id)[0] for diff_id in in_images)
        + sum(image.entries * _BLOCK for image in images)
        + sum(size + entries * _BLOCK for size, entries in map(layers.cost_of, strays))
        + sum(path.stat().st_size + _BLOCK for path in downloads)
    )
