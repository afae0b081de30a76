"""Writes edits to the user's folder, and takes them back.

First every edit is checked against the folder, and merged with the user's own. One conflict stops
them all. Then the journal, with both versions of each file, is flushed to disk, and room is
reserved for writing them and for putting them back. Then each file is replaced in one step. An edit
that is already there is passed over, so after a crash either `apply` or `undo` can finish.
"""

import os
import stat
from dataclasses import replace
from typing import NamedTuple

from fumehood.errors import ApplyConflict, FumehoodError, PolicyDenied
from fumehood.workspace import names
from fumehood.workspace.changes import ChangeSet, Edit
from fumehood.workspace.contents import Spool, Version, same
from fumehood.workspace.folder import parents
from fumehood.workspace.merge import merged
from fumehood.workspace.store import journals
from fumehood.workspace.target import Room, Target


class _Step(NamedTuple):
    edit: Edit
    """Its old version is the one found in the folder, with that one's exact mode."""
    found: os.stat_result | None


def apply(changes: ChangeSet) -> str | None:
    """Write all of `changes` or none. Returns the journal's id, unless nothing had to be done."""
    _check_paths(changes)
    with Target(changes.root) as target:
        steps, conflicts = _plan(target, changes, merging=True)
        if conflicts:
            raise conflict(
                conflicts,
                "also changed on the host in the same place, or something there is in the way",
                "apply the other paths by name, and merge the rest from the diff",
            )
        if not steps:
            return None
        existing = _folders_above(target, steps)
        id = journals.save(replace(changes, edits=[it.edit for it in steps], folders=existing))
        _all_or_nothing(target, changes, steps, id, is_undo=False)
        return id


def undo(id: str) -> ChangeSet:
    """Take back the apply whose journal is `id`, and return the edits that did so."""
    back = _reversed(journals.load(id))
    _check_paths(back)
    with Target(back.root) as target:
        steps, conflicts = _plan(target, back, merging=False)
        if conflicts:
            raise conflict(conflicts, "changed after the apply", "take that change back first")
        _all_or_nothing(target, back, steps, id, is_undo=True)
        journals.remove(id)
    return back


def conflict(paths: list[str], cause: str, remedy: str) -> ApplyConflict:
    return ApplyConflict(f"{_few(paths)} {cause}, so nothing was written; {remedy}", tuple(paths))


def _few(paths: list[str], most: int = 5) -> str:
    more = len(paths) - most
    return ", ".join(map(repr, paths[:most])) + f" and {more} more" * (more > 0)


def _check_paths(changes: ChangeSet) -> None:
    for edit in changes.edits:
        if edit.is_folded:
            raise PolicyDenied(
                f"{edit.path!r} was not copied out of the sandbox; remake it with its tool, or run"
                " again with --copy-out"
            )
        if cause := (edit.risk if edit.unread else names.refusal(edit.path)):
            raise PolicyDenied(f"cannot apply {edit.path!r} ({cause}); leave it out")


def _reversed(journal: ChangeSet) -> ChangeSet:
    return journal.having(Edit(it.path, it.new, it.old, base=it.base) for it in journal.edits)


def _is_folder(status: os.stat_result | None) -> bool:
    return status is not None and stat.S_ISDIR(status.st_mode)


def _plan(target: Target, changes: ChangeSet, *, merging: bool) -> tuple[list[_Step], list[str]]:
    """The steps that are still to do, deletions first, and the paths that are in conflict."""
    spool = Spool.temporary()
    going = {edit.path for edit in changes.edits if edit.new is None}
    steps, conflicts = [], []
    for edit in changes.edits:
        found, current = target.status(edit.path), None
        if found is None:
            clear = all(
                folder in going or (status := target.status(folder)) is None or _is_folder(status)
                for folder in filter(None, parents(edit.path))
            )
        elif _is_folder(found):
            found = None
            clear = edit.new is None or all(
                is_folder or path in going or path.endswith(f"/{names.SCRATCH_NAME}")
                for path, is_folder in target.contents(edit.path)
            )
        elif stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode):
            current, clear = target.read(edit.path, found, spool), True
        else:
            conflicts.append(edit.path)
            continue
        if same(current, edit.new):
            continue
        if clear and same(current, edit.old):
            steps.append(_Step(Edit(edit.path, current, edit.new), found))
        elif not (merging and (both := merged(edit.old, current, edit.new, spool))):
            conflicts.append(edit.path)
        elif not same(current, both):
            steps.append(_Step(Edit(edit.path, current, both, base=edit.old), found))
    return sorted(steps, key=lambda step: step.edit.new is not None), conflicts


def _folders_above(target: Target, steps: list[_Step]) -> frozenset[str]:
    above = {folder for step in steps for folder in parents(step.edit.path) if folder}
    return frozenset(folder for folder in above if _is_folder(target.status(folder)))


def _all_or_nothing(
    target: Target, changes: ChangeSet, steps: list[_Step], journal: str, *, is_undo: bool
) -> None:
    existing = _folders_above(target, steps)
    folders = {folder for edit in changes.edits for folder in parents(edit.path)}
    back: list[_Step] = []
    with Room(changes.root) as room:
        try:
            room.reserve(sum(_space(edit.old) + _space(edit.new) for edit, _ in steps))
            for folder in folders:
                target.sweep(folder)
            for step in steps:
                _take(target, step, room, exact=is_undo)
                path, old, new = step.edit[:3]
                back.append(_Step(Edit(path, new, old), target.status(path) if new else None))
        except BaseException as error:
            stuck = _roll_back(target, back, room)
            _tidy(target, [edit.path for edit, _ in steps if edit.new], existing, folders)
            if stuck:
                cause = error.strerror if isinstance(error, OSError) else repr(error)
                raise FumehoodError(
                    f"writing to {changes.root!r} failed ({cause}), and {_few(stuck, 50)} could not"
                    f" be put back; mend that, then run: fumehood apply --undo {journal}"
                ) from error
            if not is_undo:
                journals.remove(journal)
            raise
    _tidy(target, [edit.path for edit in changes.edits if not edit.new], changes.folders, folders)


def _roll_back(target: Target, back: list[_Step], room: Room) -> list[str]:
    """Returns the paths that are not as they were. One that fails does not stop the rest."""
    stuck = []
    for step in reversed(back):
        try:
            _take(target, step, room, exact=True)
        except (OSError, ApplyConflict):
            stuck.append(step.edit.path)
    return sorted(stuck)


def _take(target: Target, step: _Step, room: Room, *, exact: bool) -> None:
    path, new, found = step.edit.path, step.edit.new, step.found
    try:
        now = target.status(path)
        if _is_folder(now) and found is None:
            for inner, is_folder in (*target.contents(path), (path, True)):
                if is_folder:
                    target.remove(inner, is_folder=True)
        elif _identity(now) != _identity(found):
            raise conflict([path], "changed on the host during the apply", "try again")
        if new is None:
            target.remove(path)
        else:
            room.release(_space(new))
            target.write(path, new, found, exact=exact)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.path.join(room.root, path)) from None


def _tidy(target: Target, gone: list[str], staying: frozenset[str], folders: set[str]) -> None:
    for path in {path.rpartition("/")[0]: path for path in gone}.values():
        target.prune(path, staying)
    for folder in folders:
        target.flush(folder)


def _space(version: Version | None) -> int:
    """With a block for the file's end."""
    return version.size + 4096 if version else 0


def _identity(status: os.stat_result | None) -> tuple[int, ...] | None:
    # Not ctime, which our own replacing of another name of the same file would move.
    return status and (status.st_ino, status.st_mode, status.st_size, status.st_mtime_ns)
