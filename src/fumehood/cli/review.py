"""How `run` and `exec` end when they had a workspace to review."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from fumehood.cli import showing
from fumehood.cli.execution import say_withheld
from fumehood.cli.terminal import escaped, is_foreground, read_answer, say, write_all
from fumehood.client.background import call
from fumehood.client.handle import Handle
from fumehood.errors import ConfigError, FumehoodError, SandboxGone
from fumehood.supervisor.guest_connection import kept_as
from fumehood.workspace import store
from fumehood.workspace.changes import ChangeSet, path_names
from fumehood.workspace.folder import parents

if TYPE_CHECKING:
    from fumehood import Result, Sandbox
    from fumehood.audit.recorder import Recorder

_MOST_LINES = 5000


class Ending:
    """The changes are kept before anything is asked or written, so no failure can lose them."""

    def __init__(self, *, apply: bool, patch: str | None, copy_out: tuple[str, ...]) -> None:
        self._copy_out = copy_out
        self._apply = apply
        self._patch = patch
        self._changes: ChangeSet | None = None
        self._id: str | None = None
        self._has_commits = False
        self._recorder: Recorder | None = None
        self._failure: Exception | None = None
        self._withheld: list[dict[str, str]] = []

    @contextlib.contextmanager
    def collecting(self, box: "Sandbox") -> Iterator[None]:
        """Report what is withheld, let the command run, and then keep what it changed."""
        options = box.options
        is_review = options.workspace and options.workspace_mode == "review"
        if (self._apply or self._patch is not None or self._copy_out) and not is_review:
            raise ConfigError(
                f"the sandbox {box.name!r} has no workspace to review; --apply and --patch need one"
                " that was made with --workspace"
            )
        self._withheld = [{"path": item.path, "reason": item.reason} for item in box.withheld]
        say_withheld(box)
        if review := Handle.of(box).held().review:
            review.copy_out, review.is_quiet = self._copy_out, True
        try:
            yield
        except BaseException:  # Such as Ctrl-C, a terminal that hung up, or output to a full disk.
            with contextlib.suppress(FumehoodError, OSError):
                self._collect(box)
                self._say_kept()
            raise
        try:
            self._collect(box)
        except (FumehoodError, OSError) as error:
            self._failure = error  # The command's own result is reported first.

    def conclude(self, result: "Result", report: dict[str, Any], *, may_ask: bool) -> None:
        """Write and apply as the flags or the user say. `report` is filled in even on failure."""
        report["withheld"] = self._withheld
        if self._failure:
            raise self._failure
        if (changes := self._changes) is None:
            return
        report["changes"] = [dataclasses.asdict(edit.change) for edit in changes.edits]
        report["applied"], report["undo_id"] = [], None
        try:
            if self._patch is not None:
                _write_patch(changes, self._patch)
            chosen = self._choose(changes, result, may_ask)
            self._offer_commits(changes.root, may_ask)
            if chosen.edits:
                report["undo_id"] = showing.apply_and_say(chosen, self._recorder)
                report["applied"] = [edit.path for edit in chosen.edits]
            self._changes = changes.without(chosen)
            if not (self._changes.has_work or self._has_commits):
                self._discard()
        finally:
            report["changes_id"], report["bundle"] = self._id, self._bundle_path()
            self._say_kept()

    def _choose(self, changes: ChangeSet, result: "Result", may_ask: bool) -> ChangeSet:
        if not changes.edits:
            say("no files changed")
        elif may_ask and changes.has_work and not (self._apply or self._patch) and _is_attended():
            return self._ask(changes)
        else:
            showing.summary(changes, 2)
            if self._apply and result.status == "exited":
                return self._safe(changes)
            if self._apply:
                say("the command was cut short, so nothing was applied")
        return changes.having(())

    def _offer_commits(self, root: str, may_ask: bool) -> None:
        from fumehood.workspace.commits import Commits

        if not (bundle := store.bundle_of(self._id)):
            return
        try:
            commits = Commits(root, bundle)
            showing.commits(commits, commits.changes())
        except FumehoodError as error:
            say(f"cannot list the commits made inside: {error}")
            return
        is_asked = may_ask and not (self._apply or self._patch) and _is_attended()
        while commits.subjects and is_asked:
            if not (
                branch := _line("Put the commits on a new branch? Its name, or Enter for not now: ")
            ):
                return
            try:
                commits.put_on(branch, self._recorder)
            except FumehoodError as error:
                say(str(error))
            else:
                say(f"the commits are on the branch {branch}")
                break
        if is_asked or not (commits.subjects or commits.has_others):
            self._has_commits = commits.has_others

    def _safe(self, changes: ChangeSet) -> ChangeSet:
        named = path_names(self._copy_out, changes.root) or ()
        places = {place for edit in changes.edits for place in (edit.path, *parents(edit.path))}
        for name in set(named) - places:
            say(f"--copy-out {escaped(name)}: nothing there has changed")
        return changes.chosen(["", *(name for name in named if name in places)])

    def _collect(self, box: "Sandbox") -> None:
        if box.options.workspace_mode != "review":
            return
        if box.name and not box.alive:
            say("the sandbox has stopped, and keeps its changes until the next command")
            return

        review = Handle.of(box).held().review
        assert review
        self._recorder = review.recorder()
        try:
            self._changes, self._id, self._has_commits, trouble = call(review.keep())
        except SandboxGone:
            trouble = ["the sandbox ended abruptly, and its changes could not be brought out"]
        for line in trouble:
            say(line)

    def _ask(self, changes: ChangeSet) -> ChangeSet:
        if not showing.coloured(changes, 2, _MOST_LINES):
            say(f"the diff goes on; read all of it with: fumehood diff {self._id}")
        showing.summary(changes, 2)
        safe = self._safe(changes)
        but = ", leaving out the risky ones" * changes.without(safe).has_work
        question = f"Apply {showing.counted(safe)}{but}? [y]es, [c]hoose, [N]ot now, [d]iscard: "
        answer = _answer(question, ("yes", "choose", "not now", "discard"))
        if answer == "yes":
            return safe
        if answer == "discard":
            self._discard()
        paths: set[str | None] = set()
        by_path = {edit.path: edit for edit in changes.edits}
        for edit in showing.one_for_each_move(changes) if answer == "choose" else ():
            halves = [edit] if edit.new or not edit.moved else [edit, by_path[edit.moved]]
            risks = [half.risk for half in halves if half.risk]
            if not (edit.is_folded or any(risk.startswith("never applied") for risk in risks)):
                risk = f" (RISKY: {escaped(risks[-1])})" if risks else ""
                line = f"{' '.join(showing.described(edit))}{risk} [y/N]: "
                if _answer(line, ("yes", "no")) == "yes":
                    paths.update(half.path for half in halves)
        return changes.having(edit for edit in changes.edits if edit.path in paths)

    def _discard(self) -> None:
        if self._id:
            store.kept.remove(self._id)
        self._id = None

    def _bundle_path(self) -> str | None:
        return (
            str(store.kept.path(self._id) / store.BUNDLE)
            if self._id and self._has_commits
            else None
        )

    def _say_kept(self) -> None:
        if self._changes and self._changes.has_work and (line := kept_as(self._id)):
            say(line)
        if self._id and self._has_commits:
            showing.say_commits(self._id)


def _write_patch(changes: ChangeSet, path: str) -> None:
    from fumehood.workspace.patch import patch

    try:
        with open(path, "w", encoding="utf-8", newline="") as file:
            file.writelines(patch(changes))
    except OSError as error:
        raise ConfigError(f"cannot write {path!r}: {error.strerror}; check --patch") from None


def _is_attended() -> bool:
    try:
        return os.isatty(2) and is_foreground()
    except OSError:
        return False


def _answer(question: str, choices: tuple[str, ...]) -> str | None:
    """The choice that was typed, or None for an empty line or the end of input."""
    while typed := _line(question).lower():
        for choice in choices:
            if choice.startswith(typed):
                return choice
    return None


def _line(question: str) -> str:
    import termios

    termios.tcflush(0, termios.TCIFLUSH)  # What was typed for the command is no answer.
    write_all(2, question.encode())
    return read_answer().decode(errors="replace").strip()
