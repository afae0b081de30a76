"""`fumehood image`: fill, list and empty the store of images, package sets and layers."""

from __future__ import annotations

import asyncio
import json
import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click

from fumehood import durable
from fumehood.backends.engine_images import forget
from fumehood.builds import api as builds
from fumehood.cli import terminal
from fumehood.cli.flags import json_flag, keywords_from, sandbox_flags
from fumehood.cli.terminal import printable, say
from fumehood.errors import ConfigError
from fumehood.images import Image, cache, sources, upkeep
from fumehood.images.cache import Record
from fumehood.images.sources import architecture_of
from fumehood.images.upkeep import Removed
from fumehood.images.work import Work
from fumehood.options import values
from fumehood.options.images import is_archive
from fumehood.options.layers import resolve
from fumehood.options.table import OPTIONS
from fumehood.storage import collection, kinds

_config = click.option("--config", metavar="FILE", help="Read allowed_images from this TOML file.")


@click.group("image")
def command() -> None:
    """Manage the images that sandboxes run in. None of this needs a container engine."""
    cache.check_system()


@command.command(short_help="Fetch an image from its registry.")
@click.argument("name")
@_config
@json_flag
def pull(name: str, config: str | None, as_json: bool) -> None:
    """Fetch NAME from its registry, or bring a cached tag up to date."""
    if is_archive(name := _admitted(name, config)):
        raise ConfigError(f"{name} is a path; use `fumehood image load`")
    with _working() as work:
        image = asyncio.run(sources.pull(sources.canonical(name), work))
    _print_images([image], as_json)


@sandbox_flags(*builds.OPTIONS)
@command.command(short_help="Build a Dockerfile, in sandboxes.")
@click.argument("folder", default=".")
@click.option("-t", "--tag", metavar="NAME", help="The image's name.  [default: made from its id]")
@click.option("-f", "--file", metavar="FILE", help="[default: FOLDER/Dockerfile]")
@click.option("--build-arg", multiple=True, metavar="NAME=VALUE", help="Set an ARG. Repeatable.")
@click.option("--target", metavar="STAGE", help="Stop at this stage.")
@click.option(
    "--secret",
    multiple=True,
    metavar="FIELDS",
    help="For RUN --mount=type=secret: id=NAME,src=FILE or id=NAME,env=VARIABLE.",
)
@click.option("--no-cache", is_flag=True, help="Run every step again.")
@json_flag
def build(
    folder: str,
    tag: str | None,
    file: str | None,
    build_arg: tuple[str, ...],
    target: str | None,
    secret: tuple[str, ...],
    no_cache: bool,
    as_json: bool,
    **flags: Any,
) -> None:
    """Build the Dockerfile in FOLDER with no engine, and cache the image.

    Each RUN is a sandbox with root. It has no network but what --allow gives. Unless you set
    them, it has an hour and 32g of disk.
    """
    with values.called("--build-arg"):
        arguments = values.pairs(build_arg)
    secrets, options = dict(map(_secret, secret)), builds.for_steps(keywords_from(flags))
    show = partial(click.echo, err=True)
    job = builds.build(folder, tag, file, arguments, target, secrets, no_cache, show, options)
    _print_images([asyncio.run(job)], as_json)


@command.command(short_help="Write an image as an archive.")
@click.argument("name")
@click.option("-o", "--output", required=True, type=Path, metavar="FILE", help="The archive.")
def save(name: str, output: Path) -> None:
    """Write the cached image NAME as an OCI archive, which `docker load` and `image=` take."""
    from fumehood.images import archives

    image = upkeep.find(name)
    tag = None if is_archive(image.name) or "@" in image.name else image.name
    try:
        with durable.drafted(output.absolute()) as draft, draft.open("w+b") as file:
            archives.save(image, tag, file)
    except OSError as error:
        raise ConfigError(f"cannot write {output}: {error.strerror}; check its folder") from None


@command.command(short_help="Cache the image in an archive.")
@click.argument("archive")
@click.option("-t", "--tag", multiple=True, metavar="NAME", help="[default: the archive's names]")
@click.option("--sha256", metavar="DIGEST", help="The SHA-256 that the archive must have.")
@_config
@json_flag
def load(
    archive: str, tag: tuple[str, ...], sha256: str | None, config: str | None, as_json: bool
) -> None:
    """Cache the image in ARCHIVE (OCI, or from `docker save`). `-` is standard input."""
    if sha256 is not None:
        sha256 = OPTIONS["image_sha256"].parse(sha256, "--sha256")
    path = _admitted(Path(archive), config, sha256)
    with _working() as work:
        file = sys.stdin.buffer if archive == "-" else sources.open_archive(path)
        with file:
            images = asyncio.run(sources.load_as(file, list(tag), work, sha256))
    _print_images(images, as_json)


@command.command(short_help="Show what takes the space.")
@json_flag
def ls(as_json: bool) -> None:
    """List the images, and then the package sets, bases and snapshots' layers.

    Images that have a layer in common store it once, so the total can be less than the sum.
    """
    from fumehood.snapshots.store import room_taken

    with cache.changing():
        rows, found = upkeep.listing(), collection.listing()
        used, snapshots = collection.in_use(found), room_taken()
    named = {record.id for record, _ in rows}
    total = snapshots + sum(it.size for it in found)
    sizes = {it.id: it.size for it in found}
    parts = {id for it in found if it.kind in (kinds.IMAGES, kinds.BUILD_STEPS) for id in it.needs}
    others = [
        {
            "kind": it.kind.name,
            "id": it.id,
            "label": it.label,
            "size": it.size + sum(sizes.get(id, 0) for id in it.needs if id in parts),
            "in_use": it.id in used,
            "used": _when(it.used),
        }
        for it in found
        if it.id not in named and it.id not in parts
    ]
    if as_json:
        images = [_described(*row) for row in rows]
        listed = {"images": images, "layers": others, "snapshots": snapshots, "total": total}
        click.echo(json.dumps(listed))
        return
    heading = ("NAME", "ID", "SIZE", "SOURCE", "ADDED")
    click.echo("\n".join(terminal.table(heading, (_row(*it) for it in rows), shorten=False)))
    if others:
        heading = ("KIND", "ID", "SIZE", "USED", "OF")
        click.echo("\n" + "\n".join(terminal.table(heading, map(_other_row, others))))
    click.echo(f"\n{_size(total)} in all, with {_size(snapshots)} of snapshots' files.")


@command.command(short_help="Have package sets installed anew.")
@click.argument("packages", nargs=-1)
@json_flag
def refresh(packages: tuple[str, ...], as_json: bool) -> None:
    """Have the package sets that name one of PACKAGES, or all, installed anew at their next use.

    A set's id will also do. Sandboxes that are running keep what they have.
    """
    with cache.changing():
        sets = [it for it in collection.listing() if it.kind is kinds.PACKAGES]
        for wanted in packages:
            if not any(_is_named(it, wanted) for it in sets):
                raise ConfigError(f"no package set has {wanted!r}; see `fumehood image ls`")
        chosen = [it for it in sets if not packages or any(_is_named(it, p) for p in packages)]
        for it in chosen:
            kinds.PACKAGES.remove(it.id)
    if as_json:
        click.echo(json.dumps({"refreshed": [it.id for it in chosen]}))
        return
    for it in chosen:
        click.echo(printable(f"Will install again: {it.label or it.id[:12]}"))


@command.command(short_help="Remove images from the cache.")
@click.argument("images", nargs=-1, required=True)
@json_flag
def rm(images: tuple[str, ...], as_json: bool) -> None:
    """Remove IMAGES, given by name or id. One that a sandbox or a snapshot uses is refused."""
    from fumehood.cli.gc import remover

    _finish_removal(upkeep.remove(images, remover()), as_json)


@command.command(short_help="Remove what nothing uses.")
@click.option(
    "-a", "--all", "everything", is_flag=True, help="Also named images, and package sets."
)
@json_flag
def prune(everything: bool, as_json: bool) -> None:
    """Remove images that have no name and no sandbox, builds' steps, and what pulls left."""
    from fumehood.cli.gc import remover

    _finish_removal(upkeep.prune(everything=everything, remover=remover()), as_json)


def _is_named(packages: collection.Stored, wanted: str) -> bool:
    """A name matches whatever its version, and is spelled as pip would take it."""

    def name(requirement: str) -> str:
        bare = re.split(r"[<>=!~;\[]|(?<=.)@", requirement.removeprefix("npm:"))[0]
        return re.sub(r"[-_.]+", "-", bare.lower())

    is_id = len(wanted) >= 6 and packages.id.startswith(wanted)
    return is_id or name(wanted) in map(name, packages.label.split())


def _secret(text: str) -> tuple[str, bytes]:
    fields = dict(part.strip().partition("=")[::2] for part in text.split(","))
    name, path = fields.get("id"), fields.get("src") or fields.get("source")
    if not name or fields.keys() - {"id", "src", "source", "env"}:
        raise ConfigError("--secret must be id=NAME,src=FILE or id=NAME,env=VARIABLE")
    try:
        if not path:
            return name, os.fsencode(os.environ[fields.get("env") or name])
        with open(os.path.expanduser(path), "rb") as file:
            return name, file.read(1 << 20)
    except KeyError as error:
        raise ConfigError(
            f"--secret names the variable {error}, which is not set; set it"
        ) from None
    except OSError as error:
        raise ConfigError(f"cannot read the secret {path}: {error.strerror}; check it") from None


def _admitted(image: str | Path, config: str | None, sha256: str | None = None) -> str:
    options = replace(resolve({"image": image, "config": config}), image_sha256=sha256)
    sources.admit(options)
    return str(options.image)


@contextmanager
def _working() -> Iterator[Work]:
    """Bars on a terminal, and elsewhere a line for each step."""
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    columns = (bars.BarColumn(), bars.DownloadColumn(binary_units=True), bars.TransferSpeedColumn())
    display = bars.Progress(
        "{task.description:<24}", *columns, console=console, disable=not console.is_terminal
    )
    tasks: dict[str, tuple[bars.TaskID, str]] = {}
    lock = threading.Lock()

    def report(thing: str, step: str, done: int, total: int | None) -> None:
        with lock:
            task, last = tasks.get(thing) or (display.add_task("", total=total), "")
            tasks[thing] = (task, step)
            display.update(task, description=f"{thing} {step}", completed=done, total=total)
            if step != last and not console.is_terminal:
                say(f"{thing}: {step}")

    with display if console.is_terminal else nullcontext():
        yield Work(architecture_of(), progress=report)


def _print_images(images: list[Image], as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps({"images": [_described(one.record, one.size) for one in images]}))
        return
    for image in images:
        digest = "".join(f", {digest}" for digest in image.record.digests[:1])
        click.echo(printable(f"{image.name}: {image.id[:12]}, {_size(image.size)}{digest}"))


def _finish_removal(removed: Removed, as_json: bool) -> None:
    if removed.images:
        asyncio.run(forget(removed.images))
    if as_json:
        click.echo(json.dumps(removed._asdict()))
        return
    for name in removed.names:
        click.echo(printable(f"Removed {name}"))
    click.echo(f"Freed {_size(removed.freed)}.")


def _described(record: Record, size: int) -> dict[str, object]:
    return {
        "name": record.name,
        "id": record.id,
        "digest": record.digests[0] if record.digests else None,
        "size": size,
        "source": record.source,
        "architecture": record.architecture,
        "owner": record.owner or None,
        "added": _when(record.added),
    }


def _row(record: Record, size: int) -> tuple[str, ...]:
    source = record.source + (f" (key {record.owner})" if record.owner else "")
    return record.name, record.id[:12], _size(size), source, str(_described(record, size)["added"])


def _other_row(it: dict[str, Any]) -> tuple[str, ...]:
    used = "in use" if it["in_use"] else it["used"]
    return it["kind"], it["id"][:12], _size(it["size"]), used, it["label"] or "-"


def _when(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def _size(size: int) -> str:
    return f"{size / (1 << 20):.1f} MiB" if size < 1 << 30 else f"{size / (1 << 30):.1f} GiB"
