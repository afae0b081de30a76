"""`fumehood diff`: show changes that were kept."""

import dataclasses
import json
import os
import time
from typing import Any

import click

from fumehood.cli import showing
from fumehood.cli.flags import json_flag
from fumehood.cli.terminal import printable, say, write_all
from fumehood.errors import ConfigError
from fumehood.workspace import store
from fumehood.workspace.changes import path_names
from fumehood.workspace.patch import patch


@click.command("diff")
@click.argument("id", required=False)
@click.argument("paths", nargs=-1)
@json_flag
def command(id: str | None, paths: tuple[str, ...], as_json: bool) -> None:
    """Show the changes kept as ID, or those to PATHS. With no ID, list what is kept.

    A terminal gets a coloured diff. A file or a pipe gets a patch that `git apply` takes.
    """
    if id is None:
        _list(as_json)
        return
    changes = store.kept.load(id)
    changes = changes.under(path_names(paths or None, changes.root))
    if as_json:
        listed = [dataclasses.asdict(edit.change) for edit in changes.edits]
        click.echo(json.dumps({"workspace": changes.root, "changes": listed}))
        return
    if os.isatty(1):
        showing.coloured(changes, 1)
        showing.summary(changes, 1)
    else:
        for piece in patch(changes):
            write_all(1, piece.encode())
    showing.say_commits(id)


def _list(as_json: bool) -> None:
    found: dict[str, list[dict[str, Any]]] = {"kept": [], "applied": []}
    for rows, records in zip(found.values(), (store.kept, store.journals), strict=True):
        for id in records.ids():
            try:
                changes, made = records.load(id), records.path(id).stat().st_mtime
            except (ConfigError, OSError) as error:
                say(str(error))
                continue
            rows.append(
                {"id": id, "time": made, "workspace": changes.root, "changes": len(changes.edits)}
            )
    if as_json:
        click.echo(json.dumps(found))
        return
    for state, rows in found.items():
        for row in rows:
            when = time.strftime("%Y-%m-%d %H:%M", time.localtime(row["time"]))
            where = printable(row["workspace"])
            click.echo(f"{row['id']}  {state:7}  {when}  {row['changes']:5} changed  {where}")
    if not any(found.values()):
        click.echo("No changes are kept.")
