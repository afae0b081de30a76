"""An image in which `agent_user` has a name, whether or not the image knew of it."""

import contextlib
import hashlib
from dataclasses import replace

from fumehood.backends import agent, image_settings
from fumehood.backends.docker import mounts, roots
from fumehood.backends.docker.container import Container, owner_labels
from fumehood.backends.docker.engine import Engine, EngineRefused
from fumehood.backends.docker.images import (
    Image,
    User,
    archive_of,
    find_image,
    open_search_path,
    read_file,
    resolve_user,
)
from fumehood.backends.text import one_line
from fumehood.errors import BackendUnavailable, ConfigError, would_need
from fumehood.options import Options

_REPOSITORY = "fumehood-agent"


async def agent_in(engine: Engine, image: Image, options: Options, name: str) -> User:
    """The owner of the writable mounts; or else the image's user of that name; or else uid 1000."""
    if found := open_search_path(image, options):
        raise image_settings.unfit_for_agent(image.name, found)
    user = User()
    with contextlib.suppress(ConfigError):
        user = await resolve_user(engine, image, name)
    owner = mounts.user_for(options.binds, engine.report)
    if any(bind.owner and (bind.writable or owner.uid) for bind in options.binds):
        user = owner
    if user.uid == 0:
        raise ConfigError(
            f"`agent_user` needs a second uid, but {name!r} would be root, as the image's user of "
            "that name or as the owner of a writable mount; choose another name, or another owner"
        )
    return user


async def with_account(
    engine: Engine, image: Image, name: str, user: User, *, as_found: bool = False
) -> Image:
    digest = hashlib.sha256(f"1 {image.id} {name} {user}".encode()).hexdigest()
    derived = f"{_REPOSITORY}:{digest[:24]}"
    if found := await find_image(engine, derived):
        return replace(found, name=image.name)
    before = tuple([await read_file(engine, image, file) for file in ("passwd", "group")])
    shell = "/bin/bash" if ":/bin/bash" in before[0] else "/bin/sh"
    after = agent.accounts(name, user.uid, user.gid, before[0], before[1], shell)
    if after == before:
        return image
    if as_found:
        raise would_need(f"make an image with the account {name}", "docker")
    container = Container(engine)
    try:
        await container.create({"Image": image.id, "Cmd": ["none"], "Labels": owner_labels()})
        for file, text in zip(("passwd", "group"), after, strict=True):
            archive = archive_of(f"etc/{file}", text.encode(), mode=0o644)
            await engine.call("PUT", f"{container.path}/archive", archive, path="/")
        await roots.commit(engine, container.name, derived)
    finally:
        await container.remove()
    if found := await find_image(engine, derived):
        return replace(found, name=image.name)
    raise BackendUnavailable(f"the engine stopped before it had the image {derived}; try again")


async def remove_unused(engine: Engine) -> list[str]:
    """They are made again in a moment, and would keep their base images from being removed."""
    found = await engine.call("GET", "images/json", filters={"reference": [_REPOSITORY]})
    removed = []
    for name in (name for image in found for name in image.get("RepoTags") or ()):
        if name.rpartition("/")[2].startswith(f"{_REPOSITORY}:"):
            with contextlib.suppress(EngineRefused):
                await engine.call("DELETE", f"images/{name}", noprune="1")
                removed.append(f"image {one_line(name)}")
    return removed
