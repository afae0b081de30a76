"""Brings the user's later edits and commits into a reviewed workspace.

The guest replaces a file only if it is still what the baseline has. Otherwise both sides' edits are
merged. Failing that, both stay as they are, and the baseline too, so the conflict is met again.
"""

import asyncio
import hashlib
import stat
from collections.abc import AsyncGenerator
from contextlib import aclosing

from fumehood.errors import ConfigError, PolicyDenied
from fumehood.ops import Way, files
from fumehood.options.values import quoted
from fumehood.supervisor import inner_git
from fumehood.wire import frames
from fumehood.workspace import merge
from fumehood.workspace.baseline import Baseline
from fumehood.workspace.changes import Edit, Synced
from fumehood.workspace.contents import Spool, Version, same
from fumehood.workspace.host_edits import HostCommits, HostEdits


class Sync:
    """`bring`, and then `record` in the baseline, unless it `is_quiet`."""

    def __init__(self, way: Way, baseline: Baseline) -> None:
        """It blocks."""
        self._way = way
        self._baseline = baseline
        self._files = HostEdits(baseline)
        self._commits = commits = HostCommits(baseline)
        self._has_moved = bool(commits.moved or commits.gone) or commits.branch != baseline.branch
        self._conflicts: set[str] = set()

    @property
    def is_quiet(self) -> bool:
        return self._files.is_quiet and not self._has_moved

    async def bring(self, overwrite: list[str]) -> Synced:
        edits, commits, diverged = self._files.edits, self._commits, []
        if unknown := sorted(set(overwrite) - {edit.path for edit in edits}):
            raise ConfigError(f"{quoted(unknown[0])} has not changed on the host; name a conflict")
        for edit in await self._exchange(edits, set(overwrite)):
            both = await self._merged(edit)
            if both is None or await self._exchange([both], set()):
                self._conflicts.add(edit.path)
        await self._way.perform(files.ConfigureGit(commits.settings))
        if self._has_moved:
            diverged = await inner_git.catch_up(self._way, self._baseline, commits)
        return Synced(
            [edit.change for edit in edits if edit.path not in self._conflicts],
            sorted(commits.moved.keys() - {"HEAD", *diverged}),
            [*sorted(self._conflicts), *diverged],
        )

    def record(self, baseline: Baseline) -> None:
        """Another client may have moved it since it was read."""
        found, commits = self._files, self._commits
        done = [edit for edit in found.edits if edit.path not in self._conflicts]
        fresh = [edit for edit in done if same(baseline.version(edit.path), edit.old)]
        baseline.synced(fresh, commits.refs, commits.branch, commits.bases)
        baseline.seen, baseline.unsynced = found.mark, self._conflicts
        baseline.withheld += tuple(found.withheld)
        baseline.hidden |= {item.path for item in found.withheld}
        baseline.all_links = sorted({*baseline.all_links, *found.links})
        if self._has_moved or any(edit.path.endswith(".gitignore") for edit in done):
            baseline.read_ignored_again()

    async def _exchange(self, edits: list[Edit], overwrite: set[str]) -> list[Edit]:
        """Gives those whose files are in the sandbox neither as `old` nor as `new` has them."""
        refused: list[Edit] = []
        for start in range(0, len(edits), files.MOST_EXCHANGED):
            some = edits[start : start + files.MOST_EXCHANGED]
            async with aclosing(_pieces(some, overwrite)) as pieces:
                numbers = set(await self._way.perform(files.Exchange(pieces)))
            refused += [edit for number, edit in enumerate(some) if number in numbers]
        return refused

    async def _merged(self, edit: Edit) -> Edit | None:
        """From the sandbox's version to one that has the host's edits too."""
        if not (edit.old and edit.new):
            return None
        try:
            entry = await self._way.perform(files.Stat(edit.path, follow=False))
            if entry.kind != "file" or entry.size > merge.MAX_BYTES:
                return None
            data = await self._way.perform(files.Read(edit.path, size=merge.MAX_BYTES))
        except (OSError, PolicyDenied):
            return None
        own = (spool := Spool.temporary()).add(stat.S_IFREG | entry.mode & 0o777, [data])
        both = await asyncio.to_thread(merge.merged, edit.old, own, edit.new, spool)
        return Edit(edit.path, own, both) if both else None


async def _pieces(edits: list[Edit], overwrite: set[str]) -> AsyncGenerator[bytes, None]:
    for path, old, new, *_ in edits:
        head = {"path": path, "old": _print(old), "new": _print(new), "aside": path in overwrite}
        yield frames.encode_message(head | {"mode": new and new.mode, "size": new and new.size})
        for chunk in new.chunks() if new else ():
            yield chunk
        await asyncio.sleep(0)


def _print(version: Version | None) -> str | None:
    """As the guest works it out."""
    if version is None:
        return None
    digest = hashlib.sha256()
    for chunk in version.chunks():
        digest.update(chunk)
    return f"{version.git_mode:o} {digest.hexdigest()}"
