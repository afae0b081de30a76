"""`build_image` and `abuild_image`."""

import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Unpack

from fumehood.builds.context import Context
from fumehood.builds.dockerfile import Failed
from fumehood.builds.ignore import Rules
from fumehood.builds.stages import Build
from fumehood.builds.steps import Steps
from fumehood.builds.words import Refused
from fumehood.errors import BackendUnavailable, ConfigError
from fumehood.images import Image, cache, sources
from fumehood.images.work import BadImage, Work
from fumehood.options import OptionKeywords, Options, resolve, values
from fumehood.options.model import GIB
from fumehood.options.table import DECLARED, PROFILES

OPTIONS = (
    *("resources", "timeout", "memory", "cpus", "pids", "disk"),
    *("allow", "deny", "credentials", "hosts", "trust", "max_connections", "max_upload"),
    *("allowed_images", "env", "labels", "backend", "isolation", "syscalls"),
    *("audit", "audit_include", "hooks", "tenant"),
)
"""Those that mean something to a build."""

# A step may compile for a long time, on every core.
ROOMY: dict[str, Any] = {name: PROFILES["dev"][name] for name in ("memory", "cpus", "pids")}
ROOMY |= {"timeout": 3600.0, "disk": 32 * GIB}
_LARGEST_SECRET = 500 << 10  # As in Docker.

Path = str | os.PathLike[str]


async def abuild_image(
    folder: Path,
    tag: str | None = None,
    *,
    file: Path | None = None,
    build_args: Mapping[str, str] | None = None,
    target: str | None = None,
    secrets: Mapping[str, str | bytes] | None = None,
    no_cache: bool = False,
    on_output: Callable[[str], object] | None = None,
    **options: Unpack[OptionKeywords],
) -> str:
    """Build the Dockerfile in `folder`, or `file`, and return a name that works as `image`.

    Each RUN is a sandbox with these options, so it has no network but what `allow` gives.
    `on_output` gets a line for each step, and each line that one prints. If a step fails, the
    `ConfigError` names its line, and has the end of its output as a note.
    """
    with values.called("build_args"):
        arguments = values.pairs(build_args or {})
    given = for_steps(options)
    show = on_output or (lambda _: None)
    image = await build(folder, tag, file, arguments, target, secrets or {}, no_cache, show, given)
    image.release()
    return image.name


def build_image(
    folder: Path,
    tag: str | None = None,
    *,
    file: Path | None = None,
    build_args: Mapping[str, str] | None = None,
    target: str | None = None,
    secrets: Mapping[str, str | bytes] | None = None,
    no_cache: bool = False,
    on_output: Callable[[str], object] | None = None,
    **options: Unpack[OptionKeywords],
) -> str:
    """The blocking twin of `abuild_image`. `on_output` is called on another thread."""
    from fumehood.client.background import call

    own: dict[str, Any] = {"file": file, "build_args": build_args, "target": target}
    own |= {"secrets": secrets, "no_cache": no_cache, "on_output": on_output}
    return call(abuild_image(folder, tag, **own, **options))


def for_steps(keywords: Mapping[str, object]) -> Options:
    """The options of each step's sandbox. Others, in the config file, are meant for other work."""
    given = resolve(keywords)
    for name in keywords.keys() & DECLARED.keys() - set(OPTIONS):
        if keywords[name] is not None:
            raise ConfigError(
                f"a build takes no `{name}`; give it to the sandbox that uses the image"
            )
    if sys.platform != "linux":
        raise BackendUnavailable(
            "a build needs Linux; here, run `docker build -t NAME`, and give that name as `image`"
        )
    if (
        given.backend not in ("auto", "native", "docker")
        or given.isolation != "process"
        or given.runtime
    ):
        raise ConfigError(
            "a build runs on the native back end, which may be a weaker boundary than the one"
            " asked for; give it backend='native' and isolation='process'"
        )
    roomy = {name: it for name, it in ROOMY.items() if name not in given.asked}
    kept = given.only(OPTIONS)
    return replace(kept, backend="native", user="0", readonly_root=False, spares=0, **roomy)


async def build(
    folder: Path,
    tag: str | None,
    file: Path | None,
    arguments: Mapping[str, str],
    target: str | None,
    secrets: Mapping[str, str | bytes],
    no_cache: bool,
    show: Callable[[str], object],
    options: Options,
) -> Image:
    name = None if tag is None else sources.tag(tag)
    with values.called("the folder to build"):
        top = os.path.realpath(values.folder(folder))
    if not os.path.isdir(top):
        raise ConfigError(f"cannot build {os.fspath(folder)}: it is no folder; check its path")
    path = os.fspath(file) if file else os.path.join(folder, "Dockerfile")
    work = Work(sources.architecture_of())
    try:
        with cache.changing():
            text, rules = await work.in_thread(_read, folder, path, work)
            steps = Steps(work, no_cache=no_cache)
            job = Build(
                Context(top, work, rules), arguments, _secrets(secrets), options, steps, show
            )
            return await job.run(text, target, name)
    except (Failed, Refused, BadImage) as failure:
        error = ConfigError(
            f"cannot build {path}{',' if isinstance(failure, Failed) else ':'} {failure}"
        )
        if output := getattr(failure, "output", ""):
            error.add_note(output)
        raise error from None
    finally:
        while work.held:
            work.held.pop().release()


def _read(folder: Path, path: str, work: Work) -> tuple[str, Rules]:
    """A link among the context's files leads nowhere else, even if it stands for one of these."""
    context = holder = Context(os.path.realpath(folder), work)
    name = os.path.relpath(path, folder)
    if name.startswith("../"):
        outside, name = os.path.split(os.path.realpath(path))
        holder = Context(outside, work)
        if not os.path.isdir(outside):
            raise Refused("that is no file; check its path")
    text = holder.text(name)
    if text is None and name == "Dockerfile":
        text = holder.text(name := name.lower())
    if text is None:
        raise Refused("that is no file, or is a link out of its folder; name it with --file")
    own = holder.text(f"{name}.dockerignore")
    return text, Rules(context.text(".dockerignore") or "" if own is None else own)


def _secrets(given: Mapping[str, str | bytes]) -> dict[str, bytes]:
    if not isinstance(given, Mapping) or not all(
        isinstance(it, str | bytes) for it in given.values()
    ):
        raise ConfigError("secrets must map ids to text or bytes, as in {'token': value}")
    found = {name: os.fsencode(value) for name, value in given.items()}
    for name in (name for name, value in found.items() if len(value) > _LARGEST_SECRET):
        raise ConfigError(f"the secret {name!r} is over 500k; check that it is the right one")
    return found
