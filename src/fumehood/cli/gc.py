"""`fumehood gc`: remove what dead owners left, and what the store need not keep."""

import asyncio
import json
import os
import sys

import click

from fumehood.backends import registry
from fumehood.backends.engine_images import forget
from fumehood.cli.flags import json_flag
from fumehood.cli.terminal import printable, say
from fumehood.errors import BackendUnavailable
from fumehood.images import cache
from fumehood.snapshots import collect_all
from fumehood.storage import collection, kinds, layers


@click.command("gc")
@json_flag
def command(as_json: bool) -> None:
    """Remove the containers, cgroups and folders of sandboxes whose owner has died.

    The sandboxes of live processes are left alone. Expired snapshots go too, and the images,
    package sets and layers that nothing uses, if they are stale or past FUMEHOOD_CACHE_SIZE.
    """
    removed: dict[str, list[str]] = {}
    skipped: dict[str, str] = {}
    if snapshots := asyncio.run(collect_all()):
        removed["snapshots"] = snapshots
    # Before the back ends, which remove their copies of what has gone.
    if os.name == "posix" and (gone := _collect_layers()):
        removed["layers"] = gone
    for name in registry.names():
        try:
            removed[name] = asyncio.run(registry.get(name).collect_garbage())
        except BackendUnavailable as error:
            skipped[name] = str(error)
    if as_json:
        click.echo(json.dumps({"removed": removed, "skipped": skipped}))
        return
    for name, reason in skipped.items():
        say(f"skipped {name}: {reason}")
    for name, things in removed.items():
        for thing in things:
            click.echo(printable(f"{name}: removed {thing}"))
    if not any(removed.values()):
        click.echo("Nothing to remove.")


def remover() -> layers.Remover:
    """One that can remove what a sandbox's users own."""
    if sys.platform != "linux":
        return layers.remove_tree
    from fumehood.backends.native import garbage

    return garbage.remove_folder


def _collect_layers() -> list[str]:
    with cache.changing():
        gone = collection.collect(remove=remover())
    if images := [it.id for it in gone if it.kind is kinds.IMAGES]:
        asyncio.run(forget(images))
    return [f"{it.kind.name} {it.id[:12]} {it.label}".rstrip() for it in gone]
