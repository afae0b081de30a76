"""`fumehood diff`, `apply` and `sync`: work that goes between a sandbox and the user's folder."""

import dataclasses
import json
import os
import time
from typing import Any

import click

from fumehood.cli import naming, showing
from fumehood.cli.flags import json_flag, keywords_from, sandbox_flags
from fumehood.cli.terminal import printable, say, write_all
from fumehood.errors import ConfigError
from fumehood.options import resolve
from fumehood.supervisor.admission import recorder_for
from fumehood.workspace import apply, store
from fumehood.workspace.changes import paired, path_names
from fumehood.workspace.commits import Commits
from fumehood.workspace.patch import patch
from fumehood.workspace.stored_baseline import baseline_of


@click.command("diff")
@click.argument("id", required=False)
@click.argument("paths", nargs=-1)
@json_flag
def diff(id: str | None, paths: tuple[str, ...], as_json: bool) -> None:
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


@sandbox_flags("audit", "hooks", "tenant")
@click.command("apply")
@click.argument("id")
@click.argument("paths", nargs=-1)
@click.option("--undo", is_flag=True, help="Take back the apply that printed this ID.")
@click.option("--discard", is_flag=True, help="Delete the kept changes, and write nothing.")
@click.option(
    "--branch", metavar="NAME", help="Put the commits on this new branch, and write no file."
)
@json_flag
def apply_(
    id: str,
    paths: tuple[str, ...],
    undo: bool,
    discard: bool,
    branch: str | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Write the changes kept as ID, or those to PATHS, to the folder that they came from.

    A risky change is left out unless it is named. Your own edits to other parts of a text file
    stay. After a conflict, nothing is written. `fumehood diff` lists the ids.
    """
    if undo + discard + bool(paths) + (branch is not None) > 1:
        raise click.UsageError("Give only one of PATHS, --branch, --undo and --discard.")
    recorder = recorder_for(resolve(keywords_from(flags)))
    report: dict[str, object]
    if undo:
        with baseline_of(store.journals.load(id)) as baseline:
            back = (recorder or apply).undo(id)
            if baseline:
                baseline.undone(back.edits, id)
        say(f"took back {showing.counted(back.having(paired(back.edits)))} in {back.root}")
        report = {"undone": [edit.path for edit in back.edits]}
    elif branch is not None:
        root = store.kept.load(id).root
        if not (bundle := store.bundle_of(id)):
            raise ConfigError(f"no commits are kept as {id}; leave out --branch to apply its files")
        touched = (commits := Commits(root, bundle)).changes()
        commits.put_on(branch, recorder)
        showing.commits(commits, touched)
        say(f"the commits are on the branch {branch}")
        report = {"branch": branch, "commits": list(commits.subjects)}
        report["changes"] = [dataclasses.asdict(it) for it in touched]
    elif discard:
        if not store.kept.path(id).exists():
            raise click.UsageError(f"Nothing is kept as {id}.")
        store.kept.remove(id)
        report = {"discarded": id}
    else:
        changes = store.kept.load(id)
        names = path_names(paths or None, changes.root)
        chosen = changes.chosen(names)
        journal = showing.apply_and_say(chosen, recorder)
        if (left := changes.under(names).without(chosen)).edits:
            naming = f" as risky; to apply one, name it: fumehood apply {id} PATH"
            say(f"left out{naming if left.has_work else ':'}")
            showing.summary(left, 2)
        showing.say_commits(id)
        report = {
            "applied": [edit.path for edit in chosen.edits],
            "left_out": [edit.path for edit in left.edits],
            "undo_id": journal,
        }
    if as_json:
        click.echo(json.dumps(report))


@naming.starting_flags
@click.command("sync")
@naming.name_argument
@click.option(
    "--overwrite",
    multiple=True,
    metavar="PATH",
    help="Settle this conflict: yours goes in, and the sandbox's becomes PATH.sandbox.",
)
@json_flag
def sync(name: str, overwrite: tuple[str, ...], as_json: bool, **flags: Any) -> int:
    """Bring your later edits and commits into the workspace of the sandbox NAME.

    Edits to different parts of a text file are merged. In a conflict each side keeps what it has,
    and the exit code is 1. A sandbox that is stopped is started.
    """
    with naming.Site(flags).attach(name) as box:
        done = box.start().sync(overwrite)
    if as_json:
        naming.print_json(dataclasses.asdict(done))
    else:
        showing.synced(done, name)
    return naming.SOME_FAILED if done.conflicts else 0
