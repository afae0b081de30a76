"""`fumehood gc`: remove what dead owners left."""

import asyncio
import json

import click

from fumehood.backends import registry
from fumehood.cli.flags import json_flag
from fumehood.cli.terminal import printable, say
from fumehood.errors import BackendUnavailable
from fumehood.snapshots import collect_all


@click.command("gc")
@json_flag
def command(as_json: bool) -> None:
    """Remove the containers, cgroups and folders of sandboxes whose owner has died.

    The sandboxes of live processes are left alone.
    """
    removed: dict[str, list[str]] = {}
    skipped: dict[str, str] = {}
    for name in registry.names():
        try:
            removed[name] = asyncio.run(registry.get(name).collect_garbage())
        except BackendUnavailable as error:
            skipped[name] = str(error)
    if snapshots := asyncio.run(collect_all()):
        removed["snapshots"] = snapshots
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
