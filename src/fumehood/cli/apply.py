"""`fumehood apply`: write kept changes to their folder, or take an apply back."""

import json
from typing import Any

import click

from fumehood.audit.recorder import Recorder
from fumehood.cli import showing
from fumehood.cli.flags import json_flag, keywords_from, sandbox_flags
from fumehood.cli.terminal import say
from fumehood.options import resolve
from fumehood.workspace import apply, store
from fumehood.workspace.changes import path_names
from fumehood.workspace.moves import paired
from fumehood.workspace.stored_baseline import baseline_of


@sandbox_flags("audit", "hooks", "tenant")
@click.command("apply")
@click.argument("id")
@click.argument("paths", nargs=-1)
@click.option("--undo", is_flag=True, help="Take back the apply that printed this ID.")
@click.option("--discard", is_flag=True, help="Delete the kept changes, and write nothing.")
@json_flag
def command(
    id: str, paths: tuple[str, ...], undo: bool, discard: bool, as_json: bool, **flags: Any
) -> None:
    """Write the changes kept as ID, or those to PATHS, to the folder that they came from.

    A risky change is left out unless it is named. If a file has also changed in the folder,
    nothing is written. `fumehood diff` lists the ids.
    """
    if undo + discard + bool(paths) > 1:
        raise click.UsageError("Give only one of PATHS, --undo and --discard.")
    options, recorder = resolve(keywords_from(flags)), None
    if options.audit or options.hooks:
        recorder = Recorder(options)
    report: dict[str, object]
    if undo:
        with baseline_of(store.journals.load(id)) as baseline:
            back = (recorder or apply).undo(id)
            if baseline:
                baseline.undone(back.edits, id)
        say(f"took back {showing.counted(back.having(paired(back.edits)))} in {back.root}")
        report = {"undone": [edit.path for edit in back.edits]}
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
