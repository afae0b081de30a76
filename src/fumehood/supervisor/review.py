"""A workspace in `review` mode: the copy going in, and the changes coming out.

Work on the host's disk is done in threads, so that other sandboxes are served meanwhile.
"""

import asyncio
import contextvars
import errno
import logging
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Collection, Iterable
from contextlib import AbstractContextManager, aclosing, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeVar

from fumehood.backends.base import WORKSPACE
from fumehood.errors import ConfigError, FumehoodError
from fumehood.ops import Way, files
from fumehood.ops.sandbox import Halt
from fumehood.options import Options
from fumehood.options.values import format_size
from fumehood.supervisor import host_trees, inner_git
from fumehood.supervisor.guest_connection import kept_as
from fumehood.tasks import uninterrupted
from fumehood.wire.frames import ProtocolError
from fumehood.workspace import repository, store
from fumehood.workspace.baseline import Baseline, Mark, too_large
from fumehood.workspace.changes import Change, ChangeSet, Paths, Synced, paired, path_names
from fumehood.workspace.comparison import MAX_LISTING, Comparison
from fumehood.workspace.contents import Version, same
from fumehood.workspace.excerpt import Excerpt
from fumehood.workspace.folder import parents
from fumehood.workspace.host_git import lines

if TYPE_CHECKING:
    from fumehood.audit.recorder import Recorder
    from fumehood.supervisor.core import Supervisor

_R = TypeVar("_R")

MAX_DIFF = 256 << 20

_ANY_SIZE = 1 << 60  # The host applies the limits, so that one large file does not stop the rest.
_LOOK_SECONDS = 3600.0

_log = logging.getLogger("fumehood")


class Life(Protocol):
    """What a review needs to know of its sandbox's end."""

    kept: str | None

    @property
    def alive(self) -> bool: ...


class Kept(NamedTuple):
    """Changes that outlive their sandbox, under `id` unless there was nothing to keep."""

    changes: ChangeSet
    id: str | None
    has_commits: bool
    trouble: list[str]
    """A line for each part that could not be kept."""


class BaseReview(ABC):
    """All of a review but the place of its baseline and its recorder."""

    def __init__(self, way: Way, life: Life) -> None:
        self.copy_out: tuple[str, ...] = ()
        """The remade folders that `keep` takes whole."""
        self.is_quiet = False
        """Whether the caller will itself report what `rescue` keeps."""
        self._way = way
        self._life = life
        self._rescuing: asyncio.Task[Kept | None] | None = None
        self._last: ChangeSet | None = None
        """What the sandbox held at its end."""
        self._turn = asyncio.Lock()
        self._reviewed: ChangeSet | None = None
        """What the caller last saw, less what has been applied."""
        self._spent = False
        """Whether `apply` has been called on that with no paths."""
        self._in_diffs: dict[str, Version | None] = {}
        self._journals: list[tuple[str, ChangeSet | None]] = []
        """Each of this handle's applies: its journal, and the review that it drew on."""

    @property
    @abstractmethod
    def _options(self) -> Options: ...
    @abstractmethod
    def _load(self) -> Baseline: ...
    @abstractmethod
    def recorder(self) -> "Recorder | None": ...
    def _changing(self) -> AbstractContextManager[Baseline]:
        return nullcontext(self._load())

    def _patience(self) -> AbstractContextManager[None]:
        return nullcontext()

    async def _turn_to_remains(self) -> None:
        """For a sandbox in another process, that process does it."""
        return

    async def baseline(self) -> Baseline:
        return await _in_thread(self._load)

    async def copy_of_baseline(self) -> Baseline:
        async with self._turn:
            return await _to_the_end(lambda: self._load().copy())

    async def copy_in(self) -> None:
        baseline = self._load()
        try:
            async with aclosing(_recorded(baseline)) as batches:
                await self._way.perform(files.PutTree(batches, WORKSPACE))
            stand_ins = baseline.record_stand_ins()
            placed = {f"{WORKSPACE}/{path}": data for path, data in stand_ins.items()}
            await self._way.perform(files.Write(placed))
            await inner_git.set_up(self._way, baseline)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EFBIG) and _is_inside(error.filename):
                raise too_large(baseline.root, self._options) from None
            raise ConfigError(
                f"cannot copy {error.filename or baseline.root!r} to the sandbox: {error.strerror};"
                " mend that, or leave it out with `withhold`"
            ) from None
        baseline.to_copy.clear()
        folders = list(baseline.files)
        answer, reply = await self._ask("mark", folders, Mark(), lambda size: None)
        try:
            inodes = dict(zip(folders, map(int, answer.split(b"\0")[:-1]), strict=True))
            baseline.mark = Mark(int(reply["since"]), inodes, str(reply["run"]))
        except (ValueError, TypeError, KeyError, OverflowError):
            raise self._way.broken("a mark had the wrong shape") from None

    async def changes(self) -> list[Change]:
        return [edit.change for edit in (await self.take()).edits]

    async def take(self, names: list[str] | None = None) -> ChangeSet:
        """The changes as they are now, which become the ones that `apply` writes."""
        await self.rescued()
        async with self._turn:
            self._reviewed, self._spent = await self._compare(names or ()), False
            return self._reviewed

    async def diff(self, paths: Paths | None) -> str:
        names = path_names(paths, (await self.baseline()).root)
        shown = (await self.take(names)).under(names)
        text = await _in_thread(_whole_patch, shown)
        if names is None:
            self._in_diffs.clear()
        self._in_diffs.update((edit.path, edit.new) for edit in shown.edits)
        return text

    async def apply(self, paths: Paths | None) -> list[Change]:
        names = path_names(paths, (await self.baseline()).root)
        await self.rescued()
        async with self._turn:
            changes = self._reviewed
            if changes is None or (self._spent and not _has_all(changes, names)):
                changes = await self._compare(names or ())
            elif names and (folded := _folded_among(changes, names)):
                inside = [it for it in (await self._compare(folded)).edits if it.remade in folded]
                rest = [it for it in changes.edits if it.remade not in folded]
                edits = await _in_thread(paired, sorted(rest + inside, key=lambda it: it.path))
                self._reviewed = changes = changes.having(edits)
            chosen = changes.chosen(names)
            await _to_the_end(lambda: self._write(changes, chosen))
            self._spent |= names is None
            return [edit.change for edit in chosen.edits]

    async def undo(self) -> list[Change]:
        async with self._turn:
            return await _to_the_end(self._take_back)

    async def keep(self) -> Kept:
        """Store the changes and the commits, for `fumehood diff` and `fumehood apply`."""
        return await self.rescued() or await self._keep()

    async def rescue(self) -> None:
        """Keep the work of a sandbox that ends without its user's word, and say so. Once."""
        self._rescuing = self._rescuing or asyncio.create_task(self._rescue())
        await self.rescued()

    async def rescued(self) -> Kept | None:
        """Wait for a rescue, if one has begun."""
        return await asyncio.shield(self._rescuing) if self._rescuing else None

    async def _rescue(self) -> Kept | None:
        try:
            with suppress(FumehoodError, OSError):
                await self._way.perform(Halt())
            await self._turn_to_remains()
            kept = await self._keep()
        except (FumehoodError, OSError) as error:
            if not self.is_quiet:
                _log.warning("fumehood: could not keep the workspace's changes: %s", error)
            return None
        self._life.kept, self._last = kept.id, kept.changes
        for line in () if self.is_quiet else (*kept.trouble, *filter(None, [kept_as(kept.id)])):
            _log.warning("fumehood: %s", line)
        return kept

    async def _keep(self) -> Kept:
        bundle, id, trouble = None, None, []
        names = path_names(self.copy_out, (await self.baseline()).root) or ()
        try:
            async with self._turn:
                changes = await self._compare(names)
        except (FumehoodError, OSError) as error:
            if self._reviewed is None:
                raise
            changes = self._reviewed
            trouble.append(f"the changes are those last looked at, since {error}")
        else:
            try:
                bundle = await self.bundle()
            except (FumehoodError, OSError) as error:
                trouble.append(f"could not bring the commits back: {error}")
        try:
            if changes.has_work or bundle:
                id = await _to_the_end(lambda: store.kept.save(changes, bundle))
        except OSError as error:  # They can still be applied.
            trouble.append(f"could not keep the changes: {error.strerror}; check FUMEHOOD_HOME")
        return Kept(changes, id, bool(id and bundle), trouble)

    async def bundle(self) -> bytes | None:
        baseline = await self.baseline()
        async with self._turn:
            data = await inner_git.bundle(self._way, baseline.commits)
        return await _in_thread(_put_back, baseline, data) if data and baseline.bases else data

    async def fetch_commits(self, branch: str) -> list[Change]:
        from fumehood.workspace.commits import Commits

        kept = await self.rescued()
        bundle = store.bundle_of(kept.id) if kept else await self.bundle()
        if bundle is None:
            raise ConfigError("the sandbox has made no commits; commit there first, or use apply()")
        commits = await _in_thread(Commits, (await self.baseline()).root, bundle)
        changes = await _in_thread(commits.changes)
        await _to_the_end(lambda: commits.put_on(branch, self.recorder()))
        return changes

    async def hide_withheld(self) -> None:
        """For a git that has been installed since the copy went in."""
        await inner_git.hide_withheld(self._way, await self.baseline())

    async def sync(self, overwrite: Paths | None) -> Synced:
        from fumehood.supervisor.sync import Sync

        async with self._turn:
            baseline = await self.baseline()
            sync = await _in_thread(Sync, self._way, baseline)
            synced = await sync.bring(path_names(overwrite, baseline.root) or [])

            def record() -> Baseline:
                with self._changing() as latest:
                    sync.record(latest)
                return latest

            if not sync.is_quiet:
                await inner_git.hide_withheld(self._way, await _to_the_end(record))
            return synced

    async def forget_syncs_since(self, when: float) -> None:
        def forget() -> None:
            with self._changing() as baseline:
                baseline.forget_syncs_since(when)

        async with self._turn:
            await _to_the_end(forget)

    async def _compare(self, named: Collection[str]) -> ChangeSet:
        baseline = await self.baseline()
        if self._last is not None and not self._life.alive:
            left = (it for it in self._last.edits if not same(baseline.version(it.path), it.new))
            return await _in_thread(self._last.having, left)
        comparison, mark = Comparison(baseline, self._options, named), baseline.mark
        count = comparison.count_listing
        try:
            with self._patience():
                while comparison.folders:
                    words = (f"{mark.inodes.get(path, -1)}/{path}" for path in comparison.folders)
                    answer, _ = await self._ask("look", words, mark, count)
                    await _in_thread(comparison.listed, answer)
                if comparison.wanted:
                    wanted = files.GetTree(WORKSPACE, lines(comparison.wanted, "\0"), _ANY_SIZE)
                    async with aclosing(self._way.stream(wanted)) as batches:
                        async for batch in batches:
                            await _in_thread(comparison.fetched, batch)
            return await _in_thread(comparison.result)
        except ProtocolError as error:
            raise self._way.broken(error) from None

    async def _ask(
        self,
        question: Literal["mark", "look"],
        words: Iterable[str],
        mark: Mark,
        count: Callable[[int], None],
    ) -> tuple[bytes, dict[str, Any]]:
        answer, reply = bytearray(), {}
        since = min(max(mark.since, 0), 1 << 64)
        survey = files.Survey(question, lines(words, "\0"), since, mark.run)
        async with aclosing(self._way.stream(survey)) as pieces:
            async for piece in pieces:
                if isinstance(piece, dict):
                    reply = piece
                    continue
                count(len(piece))
                answer += piece
                if len(answer) > MAX_LISTING:
                    raise self._way.broken("an answer was too long")
        return bytes(answer), reply

    def _write(self, changes: ChangeSet, chosen: ChangeSet) -> None:
        from fumehood.workspace.apply import apply, conflict

        if unseen := [
            edit.path
            for edit in chosen.edits
            if not same(self._in_diffs.get(edit.path, edit.new), edit.new)
        ]:
            raise conflict(unseen, "changed in the sandbox after diff()", "read diff() again")
        recorder = self.recorder()
        with self._changing() as baseline:
            if journal := (recorder.apply if recorder else apply)(baseline.rebased(chosen)):
                self._journals.append((journal, changes if changes is self._reviewed else None))
            baseline.applied(chosen.edits, journal)
        for edit in chosen.edits:
            self._in_diffs.pop(edit.path, None)
        self._reviewed = changes.without(chosen) if changes is self._reviewed else None

    def _take_back(self) -> list[Change]:
        from fumehood.workspace.apply import undo

        recorder = self.recorder()
        with self._changing() as baseline:
            # One may have expired, or been taken back by the command.
            baseline.journals = [it for it in baseline.journals if store.journals.path(it).exists()]
            if not baseline.journals:
                raise ConfigError("there is nothing to undo; undo() takes back an apply()")
            journal = baseline.journals[-1]
            back = (recorder.undo if recorder else undo)(journal)
            self._reviewed, self._spent = dict(self._journals).get(journal), False
            self._journals = [it for it in self._journals if it[0] != journal]
            baseline.undone(back.edits, journal)
        return [edit.change for edit in back.edits]


class Review(BaseReview):
    """In a sandbox that this process runs."""

    def __init__(self, supervisor: "Supervisor", options: Options, baseline: Baseline) -> None:
        super().__init__(supervisor.entrance(), supervisor.guest)
        supervisor.guest.before_end = self.rescue
        self._supervisor = supervisor
        self._guest = supervisor.guest
        self._given = options
        self._baseline = baseline

    @property
    def _options(self) -> Options:
        return self._given

    def _load(self) -> Baseline:
        return self._baseline

    def recorder(self) -> "Recorder | None":
        return self._guest.recording.recorder if self._guest.recording else None

    def _patience(self) -> AbstractContextManager[None]:
        return self._guest.patience(_LOOK_SECONDS)

    async def _turn_to_remains(self) -> None:
        if remains := await self._supervisor.remains():
            self._way, self._guest = remains.entrance(), remains.guest


async def _recorded(baseline: Baseline) -> AsyncGenerator[bytes, None]:
    packed = host_trees.pack(baseline.root, baseline.to_copy, max_file=_ANY_SIZE)
    async with aclosing(packed) as batches:
        async for batch in batches:
            yield batch
            await _in_thread(baseline.record, batch)


async def _in_thread(work: Callable[..., _R], *arguments: object) -> _R:
    """Work is also rescued as Python exits, when no thread can be had."""
    try:
        running = asyncio.get_running_loop().run_in_executor(
            None, partial(contextvars.copy_context().run, work, *arguments)
        )
    except RuntimeError:
        return work(*arguments)
    return await running


async def _to_the_end(work: Callable[[], _R]) -> _R:
    """A thread cannot be cancelled, so the next call must not have its turn until it is done."""
    return await uninterrupted(_in_thread(work))


def _folded_among(changes: ChangeSet, names: list[str]) -> set[str]:
    places = {place for name in names for place in (name, *parents(name))}
    return {edit.path for edit in changes.edits if edit.is_folded and edit.path in places}


def _has_all(changes: ChangeSet, names: list[str] | None) -> bool:
    return names is not None and {edit.path for edit in changes.edits}.issuperset(names)


def _is_inside(path: object) -> bool:
    return isinstance(path, str) and WORKSPACE in (path, *parents(path))


def _put_back(baseline: Baseline, bundle: bytes) -> bytes | None:
    """A subfolder's commits, as commits of the whole repository."""
    return Excerpt(repository.required(baseline.root), baseline.root, baseline.bases).put_back(
        bundle
    )


def _whole_patch(changes: ChangeSet) -> str:
    from fumehood.workspace.patch import patch

    text = bytearray()
    for piece in patch(changes):
        text += piece.encode()
        if len(text) > MAX_DIFF:
            raise ConfigError(f"the diff is over {format_size(MAX_DIFF)}; name some of the paths")
    return text.decode()
