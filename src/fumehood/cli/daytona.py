"""`fumehood daytona`: prepare a Daytona account for the `daytona` back end."""

import asyncio
import hashlib
import json

import click

from fumehood.backends.providers.daytona import DaytonaMachine, recipe
from fumehood.backends.providers.settings import Settings
from fumehood.cli.flags import json_flag
from fumehood.cli.terminal import say
from fumehood.options import Options, resolve


@click.group("daytona")
def command() -> None:
    """Prepare the account of DAYTONA_API_KEY for the daytona back end."""


@command.command(short_help="Make the small and large snapshots.")
@click.option("--image", metavar="IMAGE", help="An image in a registry, with python3.")
@click.option("--config", metavar="FILE", help="Read the presets from this TOML file.")
@json_flag
def snapshots(image: str | None, config: str | None, as_json: bool) -> None:
    """Make a snapshot for each of the presets small and large, and print the variables to set.

    Snapshots that an earlier call made for the same image and sizes are used again.
    """
    sizes = [
        resolve({"image": image, "config": config, "resources": it}) for it in ("small", "large")
    ]
    variables = asyncio.run(_make(sizes))
    lines = (f"export {variable}={name}" for variable, name in variables.items())
    click.echo(json.dumps(variables) if as_json else "\n".join(lines))


async def _make(sizes: list[Options]) -> dict[str, str]:
    settings, variables = Settings.find("daytona"), {}
    DaytonaMachine.check(settings, sizes[0])
    account = DaytonaMachine(settings)
    try:
        for options in sizes:
            digest = hashlib.sha256(json.dumps(recipe(options)).encode()).hexdigest()[:12]
            name = f"fumehood-{options.resources}-{digest}"
            say(f"making the snapshot {name}")
            await account.make_snapshot(name, options)
            variables[f"DAYTONA_SNAPSHOT_{options.resources}".upper()] = name
    finally:
        await account.api.close()
    return variables
