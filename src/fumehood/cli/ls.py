"""`fumehood ls`: list named sandboxes."""

import os
from typing import Any

import click

from fumehood.cli import terminal
from fumehood.cli.filters import Filters, filter_flags
from fumehood.cli.flags import json_flag
from fumehood.cli.naming import Site, place_flags, print_json, print_lines
from fumehood.cli.terminal import say

_HEADING = ("NAME", "STATE", "BACKEND", "CREATED", "LABELS")


@place_flags
@click.command("ls")
@click.option("-a", "--all", "everything", is_flag=True, help="List the stopped ones too.")
@click.option("-q", "--quiet", is_flag=True, help="Print only their names.")
@filter_flags
@json_flag
def command(everything: bool, quiet: bool, as_json: bool, **flags: Any) -> None:
    """List the named sandboxes that are running or paused, oldest first.

    \b
      fumehood ls -a --label team=search
      fumehood rm $(fumehood ls -q --filter state=stopped)
    """
    filters = Filters(flags["filters"], flags["label"])
    found = filters.chosen(Site(flags))
    shown = [it for it in found if everything or filters.states or it.state != "stopped"]
    if as_json:
        print_json([it.name if quiet else vars(it) for it in shown])
    elif quiet:
        print_lines(it.name for it in shown)
    else:
        rows = (
            (
                it.name,
                it.state,
                it.backend,
                terminal.when(it.created),
                ",".join(f"{name}={text}" for name, text in it.labels.items()),
            )
            for it in shown
        )
        print_lines(terminal.table(_HEADING, rows))
        if len(shown) < len(found) and os.isatty(1):
            say(f"and {len(found) - len(shown)} stopped; -a lists them")
