"""Changes on a terminal. Their paths and contents are the sandbox's, so all of it is escaped."""

import os
import shlex
from typing import TYPE_CHECKING

from fumehood.cli.terminal import escaped, say, write_all
from fumehood.workspace import store
from fumehood.workspace.changes import Change, ChangeSet, Edit, Synced

if TYPE_CHECKING:
    from fumehood.audit.recorder import Recorder
    from fumehood.workspace.commits import Commits

_COLOURS = {"+": "32", "-": "31", "@": "36"}
_KINDS = {"added": "32", "modified": "33", "deleted": "31", "moved": "36"}
_MOST_LISTED = 200
_MOST_FOLDERS = 5


def counted(changes: ChangeSet) -> str:
    count = len(one_for_each_move(changes))
    return f"{count} change{'s' * (count != 1)}"


def one_for_each_move(changes: ChangeSet) -> list[Edit]:
    """A deletion stands for the addition that it moved to."""
    ends = {edit.moved for edit in changes.edits if not edit.new}
    return [edit for edit in changes.edits if edit.old or edit.path not in ends]


def described(edit: Edit) -> tuple[str, str]:
    """Its kind and its paths."""
    if edit.moved and not edit.new:
        return "moved", escaped(f"{edit.path} -> {edit.moved}")
    return edit.change.kind, escaped(edit.path)


def coloured(changes: ChangeSet, descriptor: int, most_lines: int | None = None) -> bool:
    """Write the diff for a person. False if it was cut at `most_lines`."""
    from fumehood.workspace.patch import all_readable

    count = 0
    for pieces in all_readable(changes):
        in_header = True
        for piece in pieces:
            for line in piece.split("\n")[:-1]:
                in_header = in_header and line[0] != "@"
                colour = "1" if in_header else _COLOURS.get(line[0])
                write_all(descriptor, f"{_paint(escaped(line), colour, descriptor)}\n".encode())
                count += 1
                if count == most_lines:
                    return False
    return True


def summary(changes: ChangeSet, descriptor: int) -> None:
    """A line for each change. The risky ones come last, and only ignored ones are left off."""
    by_path = {edit.path: edit for edit in changes.edits}
    safe: list[str] = []
    ignored: list[str] = []
    risky: list[str] = []
    for edit in one_for_each_move(changes):
        if edit.is_folded:
            continue
        kind, paths = described(edit)
        end = by_path.get(edit.moved or "", edit) if kind == "moved" else edit
        line = f"  {_paint(f'{kind:8}', _KINDS[kind], descriptor)} {paths}"
        if reason := end.risk or edit.change.reason:
            line += _paint(f"  RISKY: {escaped(reason)}", "1;31", descriptor)
            (ignored if edit.ignored else risky).append(line)
        else:
            safe.append(line + "  (ignored by git)" * end.ignored)
    lines = [*_at_most(safe), *_at_most(ignored), *risky]
    if folders := [f"{escaped(edit.path)}/" for edit in changes.edits if edit.is_folded]:
        more = len(folders) - _MOST_FOLDERS
        folders.sort(key=lambda path: path.endswith(("__pycache__/", "_cache/")))
        named = ", ".join(folders[:_MOST_FOLDERS]) + f" and {more} more" * (more > 0)
        lines.append(f"  remade   {named}  (left inside, unless --copy-out names one)")
    write_all(descriptor, "".join(f"{line}\n" for line in lines).encode())


def _at_most(lines: list[str]) -> list[str]:
    more = len(lines) - _MOST_LISTED
    return lines[:_MOST_LISTED] + [f"  and {more} more"] * (more > 0)


def apply_and_say(changes: ChangeSet, recorder: "Recorder | None") -> str | None:
    """Returns the id that undoes it. A named sandbox then no longer offers these changes."""
    from fumehood.workspace.apply import apply
    from fumehood.workspace.stored_baseline import baseline_of

    with baseline_of(changes) as baseline:
        rebased = baseline.rebased(changes) if baseline else changes
        journal = (recorder.apply if recorder else apply)(rebased)
        if baseline:
            baseline.applied(changes.edits, journal)
    if journal:
        say(f"applied {counted(changes)}; to take that back: fumehood apply --undo {journal}")
    else:
        say(f"nothing to write in {changes.root}")
    return journal


def say_commits(id: str) -> None:
    if (bundle := store.kept.path(id) / store.BUNDLE).exists():
        say(f"to put the commits made inside on a branch: fumehood apply --branch NAME {id}")
        say(f"or fetch all their refs from {shlex.quote(str(bundle))}")


def commits(found: "Commits", changes: list[Change]) -> None:
    """Their subjects, and the risky files in them."""
    lines = [f"  commit   {id[:10]} {escaped(text)}" for id, text in found.subjects.items()]
    risky = [
        f"  in them  {escaped(it.path)}" + _paint(f"  RISKY: {it.reason}", "1;31", 2)
        for it in changes
        if it.risky
    ]
    write_all(2, "".join(f"{line}\n" for line in (*_at_most(lines), *risky)).encode())


def synced(done: Synced, name: str) -> None:
    if done.changes or done.refs:
        counts = ((len(done.changes), "file"), (len(done.refs), "ref"))
        parts = (f"{count} {word}{'s' * (count != 1)}" for count, word in counts if count)
        say(f"brought in your changes to {' and '.join(parts)}")
    for it in done.conflicts[:_MOST_LISTED]:
        if it == "HEAD" or it.startswith(("refs/heads/", "refs/tags/")):
            own = it.split("/", 2)[-1]
            say(f"conflict: both sides have moved {own}; yours is host/{own} in the sandbox")
        else:
            remedy = f"to put yours in: fumehood sync {name} --overwrite {shlex.quote(it)}"
            say(f"conflict: both sides have changed {it}, and keep their own; {remedy}")
    if (more := len(done.conflicts) - _MOST_LISTED) > 0:
        say(f"and {more} more conflicts; `fumehood sync --json {name}` lists them")


def _paint(text: str, colour: str | None, descriptor: int) -> str:
    if colour and not os.environ.get("NO_COLOR") and os.isatty(descriptor):
        return f"\x1b[{colour}m{text}\x1b[0m"
    return text
