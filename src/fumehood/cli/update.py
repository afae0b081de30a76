"""`fumehood update`: change a named sandbox."""

from contextlib import closing
from dataclasses import asdict
from typing import Any

import click

from fumehood.cli import naming
from fumehood.cli.flags import json_flag, keywords_from, sandbox_flags
from fumehood.client.background import call
from fumehood.client.handle import Handle
from fumehood.options import changes
from fumehood.options.table import OPTIONS

_LISTS = [name for name in changes.NAMES if OPTIONS[name].repeated]


@sandbox_flags(*dict.fromkeys((*changes.NAMES, *naming.PLACE)))
@click.command("update")
@naming.name_argument
@click.option("--add", is_flag=True, help="Add to each list given, and keep what it has.")
@click.option(
    "--clear",
    multiple=True,
    metavar="OPTION",
    type=click.Choice(_LISTS),
    help="Empty a list, such as allow or mounts.",
)
@json_flag
def command(name: str, add: bool, clear: tuple[str, ...], as_json: bool, **flags: Any) -> int:
    """Change the rules, credentials, limits, variables or mounts of the sandbox NAME.

    Each option given replaces the old value. It says which apply now, and which at the next start.

    \b
      fumehood update work --add --allow api.example.com
      fumehood update work --memory 4g --clear mounts
    """
    site = naming.Site({it: flags[it] for it in ("config", *naming.PLACE)})
    # Only flags count: variables and the config file describe new sandboxes.
    given = {key: it for key, it in keywords_from(flags).items() if key in changes.NAMES}
    if site.is_far:
        given.pop("trust", None)  # It is for reaching the server.
    if add and clear:
        raise click.UsageError("Give --add or --clear, not both.")
    if not (given := {it: OPTIONS[it].default for it in clear} | given):
        raise click.UsageError("Give an option to change, such as --allow or --memory.")
    with closing(site.attach(name)) as box:
        updated = call(Handle.of(box).update(given, add=add))
        restart = f" (fumehood stop {name}; fumehood start {name})" if box.alive else ""
    if as_json:
        naming.print_json({"name": name, **asdict(updated)})
        return 0
    if updated.now:
        naming.print_lines([f"changed now: {', '.join(updated.now)}"])
    if updated.next_start:
        naming.print_lines([f"changes at the next start{restart}: {', '.join(updated.next_start)}"])
    return 0
