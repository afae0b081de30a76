"""Finds, builds or pulls the image of a sandbox, and looks up users in it."""

import asyncio
import base64
import contextlib
import hashlib
import io
import os
import posixpath
import re
import sys
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fumehood.backends import agent, image_settings
from fumehood.backends.base import SANDBOX_UID
from fumehood.backends.docker.container import Container, owner_labels
from fumehood.backends.docker.endpoint import build_proxies
from fumehood.backends.docker.engine import Engine, EngineRefused
from fumehood.backends.text import one_line
from fumehood.errors import BackendUnavailable, ConfigError, would_need
from fumehood.options import Options

_DOCKERFILE = Path(__file__).with_name("Dockerfile")
_PROGRESS_SECONDS = 2

_fetching: dict[str, threading.Lock] = {}
_accounts: dict[tuple[str, str], dict[str, list[str]]] = {}
# Another thread may hold one of the locks, and that thread does not exist in the child.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_fetching.clear)


@dataclass(frozen=True)
class Image:
    """An image as the engine has it."""

    name: str
    id: str
    path: str = ""
    """Its PATH variable."""
    volumes: tuple[str, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    workdir: str = ""


@dataclass(frozen=True)
class User:
    """Whom the code runs as, by number."""

    uid: int = SANDBOX_UID
    gid: int = SANDBOX_UID


def our_image() -> str:
    """The name of the default image, which changes with the Dockerfile and the base."""
    recipe = _DOCKERFILE.read_bytes() + os.fsencode(_base())
    return f"fumehood:{hashlib.sha256(recipe).hexdigest()[:12]}"


async def ensure_image(engine: Engine, name: str | None, *, as_found: bool = False) -> Image:
    """The image `name`, pulled if it is missing; or, for None, our own, built if it is missing."""
    wanted = name or our_image()
    if {"", ".", ".."} & set(wanted.split("/")):  # It goes into the path of a URL.
        raise ConfigError(f"{wanted!r} is not an image name; write one such as python:3.12-slim")
    if image := await find_image(engine, wanted):
        return image
    if as_found:
        base = _base() or "its Debian base"
        raise would_need(f"pull {name}" if name else f"build {wanted} from {base}", "docker")
    async with _alone(wanted):
        if image := await find_image(engine, wanted):
            return image
        await (_pull(engine, wanted) if name else _build(engine, wanted))
    if image := await find_image(engine, wanted):
        return image
    raise BackendUnavailable(f"the engine stopped before it had the image {wanted}; try again")


async def resolve_user(engine: Engine, image: Image, user: str) -> User:
    """The numbers for `USER[:GROUP]`, which a tmpfs needs before the container exists."""
    name, _, group = user.partition(":")
    if any(part.isdecimal() and (len(part) > 10 or int(part) >= 1 << 31) for part in (name, group)):
        raise ConfigError("user: that number is too large; give one such as 1000")
    if name == "root" or name.isdecimal():
        uid = gid = 0 if name == "root" else int(name)
    else:
        uid, gid = await _look_up(engine, image, "passwd", name, 2)
    if group == "root" or group.isdecimal():
        gid = 0 if group == "root" else int(group)
    elif group:
        (gid,) = await _look_up(engine, image, "group", group, 1)
    return User(uid, gid)


def open_search_path(image: Image, options: Options, *, at_start: bool = True) -> str | None:
    """Describe a place where the image makes the guest look for code, and the code can write."""
    writable = [agent.home(name)] if (name := agent.name_in(options)) else []
    writable += [] if options.readonly_root else ["/var/tmp"]
    # The guest imports as it goes, but is found on the PATH only as it starts.
    variables = image.variables if at_start else {**image.variables, "PATH": ""}
    return image_settings.open_search_path(variables, options, *writable)


def archive_of(name: str, data: bytes | None = None, **fields: int) -> bytes:
    """A tar archive of one file, or with no data, of one folder."""
    import tarfile

    entry = tarfile.TarInfo(name)
    entry.type = tarfile.DIRTYPE if data is None else tarfile.REGTYPE
    entry.size, entry.mtime = len(data or b""), int(time.time())
    for key, value in fields.items():
        setattr(entry, key, value)
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        archive.addfile(entry, io.BytesIO(data or b""))
    return buffer.getvalue()


def _base() -> str:
    return os.environ.get("FUMEHOOD_BASE_IMAGE", "").strip()


async def find_image(engine: Engine, name: str) -> Image | None:
    try:
        found = await engine.call("GET", f"images/{name}/json")
    except EngineRefused as error:
        if error.status == 404:
            return None
        raise ConfigError(f"cannot use the image {name}: {error.detail}; check its name") from error
    config = found.get("Config") or {}
    variables = dict(item.partition("=")[::2] for item in config.get("Env") or ())
    volumes = tuple(config.get("Volumes") or ())
    workdir = config.get("WorkingDir") or ""
    return Image(name, found["Id"], variables.get("PATH", ""), volumes, variables, workdir)


@contextlib.asynccontextmanager
async def _alone(name: str) -> AsyncIterator[None]:
    """Makes a pool's sandboxes wait for one build. They may be on different event loops."""
    lock = _fetching.setdefault(name, threading.Lock())
    while not lock.acquire(blocking=False):
        await asyncio.sleep(0.1)
    try:
        yield
    finally:
        lock.release()


async def _pull(engine: Engine, name: str) -> None:
    # With no tag, the engine would pull every one.
    tagged = name if ":" in posixpath.basename(name) else f"{name}:latest"
    headers = {"X-Registry-Auth": base64.urlsafe_b64encode(b"{}").decode()}
    steps = engine.follow("POST", "images/create", None, headers, fromImage=tagged)
    if failure := await _show(f"pulling {tagged}", steps):
        raise ConfigError(
            f"cannot pull the image {name}: {failure}; "
            "check its name, or if it needs a login, fetch it with `docker pull`"
        )


async def _build(engine: Engine, name: str) -> None:
    context = archive_of("Dockerfile", _DOCKERFILE.read_bytes())
    arguments = build_proxies(engine.endpoint) | ({"BASE": _base()} if _base() else {})
    steps = engine.follow("POST", "build", context, t=name, forcerm="1", buildargs=arguments)
    if failure := await _show(f"building {name}, which is needed only once", steps):
        raise BackendUnavailable(
            f"cannot build fumehood's image: {failure}; check `proxies` in Docker's config.json, "
            "set FUMEHOOD_BASE_IMAGE to a Debian image that the engine can get, or choose an "
            "image that has python3"
        )


async def _show(title: str, steps: AsyncGenerator[dict[str, Any], None]) -> str | None:
    """Print the engine's progress on standard error, and return its error if it had one."""
    layers: dict[str, tuple[int, int]] = {}
    shown = time.monotonic()
    announced, printed = False, ""
    try:
        async with contextlib.aclosing(steps):
            async for step in steps:
                if failure := step.get("error") or (step.get("errorDetail") or {}).get("message"):
                    # A failed step's error only repeats its command. What it printed says why.
                    is_step = re.search("non-zero code|while running runtime", failure)
                    return one_line(printed if is_step and printed else failure)
                if not announced:  # Not sooner, so that a wrong name gives only its error.
                    announced = True
                    _say(title)
                text = step.get("stream") or step.get("status") or ""
                if (words := one_line(text)) and not words.startswith(("-->", "---", "Removing")):
                    printed = f"{printed} {words}"[-300:] if words[:4].upper() != "STEP" else ""
                if text == "Downloading" and (detail := step.get("progressDetail")):
                    layers[step["id"]] = (detail.get("current", 0), detail.get("total", 0))
                    done, total = (sum(sizes) >> 20 for sizes in zip(*layers.values(), strict=True))
                    text = f"downloaded {done} of {total} MiB"
                is_due = time.monotonic() - shown > _PROGRESS_SECONDS
                if text.strip() and (is_due or text.startswith(("Step", "STEP", "Status"))):
                    shown = time.monotonic()
                    _say(f"  {one_line(text, 100)}")
    except EngineRefused as error:
        return error.detail
    return None


def _say(text: str) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):  # Closed, or None.
        sys.stderr.write(f"fumehood: {text}\n")
        sys.stderr.flush()


async def _look_up(engine: Engine, image: Image, file: str, name: str, count: int) -> list[int]:
    """The first `count` numbers of an entry in the image's /etc/passwd or /etc/group."""
    if (image.id, file) not in _accounts:
        rows = (line.split(":") for line in (await read_file(engine, image, file)).splitlines())
        _accounts[image.id, file] = {row[0]: row[2:4] for row in rows}
    numbers = _accounts[image.id, file].get(name, [])[:count]
    if len(numbers) < count or not all(n.isdecimal() and len(n) <= 10 for n in numbers):
        raise ConfigError(
            f"user: {name!r} is not in /etc/{file} of the image {image.name}; "
            "give a number, such as 1000"
        )
    return [int(number) for number in numbers]


async def read_file(engine: Engine, image: Image, file: str) -> str:
    """A file in the image's /etc, through a container that never starts."""
    import tarfile

    container = Container(engine)
    try:
        await container.create({"Image": image.id, "Cmd": ["none"], "Labels": owner_labels()})
        data = await engine.call("GET", f"{container.path}/archive", path=f"/etc/{file}")
    except EngineRefused as error:
        if error.status != 404:
            raise
        return ""
    finally:
        await container.remove()
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
        entry = archive.next()
        content = archive.extractfile(entry) if entry and entry.isfile() else None
        return content.read().decode(errors="replace") if content else ""
