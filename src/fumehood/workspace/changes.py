"""What changed: as the caller sees it, and with the contents that a diff or an apply needs.

To apply only the deletion would take the file from the user, so the two go together.
"""

import hashlib
import os
import posixpath
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, TypeAlias

from fumehood.errors import ConfigError
from fumehood.options.values import quoted
from fumehood.workspace.contents import Version
from fumehood.workspace.folder import is_within, parents
from fumehood.workspace.names import REMADE

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


@dataclass(frozen=True)
class Change:
    """A file, a link or a remade folder that differs from what the sandbox was given."""

    path: str
    """Relative to the workspace. The sandbox chose it, so escape it before you show it."""
    kind: Literal["added", "modified", "deleted"]
    risky: bool = False
    """Whether `apply` leaves it out unless it is named."""
    reason: str | None = None
    """Why it is risky."""
    ignored: bool = False
    """Whether git ignores it, and so will neither show this change nor take it back."""
    moved_from: str | None = None
    """The deleted file whose contents this one now has."""
    moved_to: str | None = None
    """For a deleted file, where its contents now are. Both halves are applied, or neither."""


@dataclass(frozen=True)
class Synced:
    """What `sync` brought into the sandbox, and what it could not."""

    changes: list[Change]
    refs: list[str]
    """The branches and tags that moved, by their whole names."""
    conflicts: list[str]
    """The files, and then the refs, that both sides have changed. Each side keeps its own."""


class Edit(NamedTuple):
    """One path's change. A side is None where there is no file."""

    path: str
    old: Version | None
    new: Version | None
    risk: str | None = None
    unread: bool = False
    """The new contents could not be brought out, so `new` is empty and is never written."""
    ignored: bool = False
    remade: str | None = None
    """The remade folder that it lies in. If that is `path`, it stands for all of the folder."""
    moved: str | None = None
    """The path of the other half, if it is half of a move."""
    waits: str | None = None
    """Why it is left out for the other half's sake."""
    base: Version | None = None
    """In a journal, if both sides' edits were merged: the version that both began from."""

    @property
    def change(self) -> Change:
        reason = self.risk or self.waits
        return Change(
            self.path,
            "added" if self.old is None else "deleted" if self.new is None else "modified",
            risky=reason is not None,
            reason=reason,
            ignored=self.ignored,
            moved_from=self.moved if self.new else None,
            moved_to=None if self.new else self.moved,
        )

    @property
    def is_folded(self) -> bool:
        return self.remade == self.path


@dataclass(frozen=True)
class ChangeSet:
    """Edits to the folder `root`, in order of path."""

    root: str
    edits: list[Edit]
    folders: frozenset[str] = field(default_factory=frozenset)
    """Folders that stay, even if the edits leave them empty."""
    object_format: str = "sha1"
    origin: str | None = None
    """The key of the named sandbox's baseline that they were made against."""

    @property
    def has_work(self) -> bool:
        """Whether there is more in it than a tool could remake."""
        return not all(edit.is_folded for edit in self.edits)

    def having(self, edits: Iterable[Edit]) -> "ChangeSet":
        return replace(self, edits=list(edits))

    def without(self, done: "ChangeSet") -> "ChangeSet":
        paths = {edit.path for edit in done.edits}
        return self.having(edit for edit in self.edits if edit.path not in paths)

    def under(self, names: list[str] | None) -> "ChangeSet":
        """The edits to the files and in the folders named, or all of them."""
        if names is None:
            return self
        wanted, matched, edits = set(names), {""}, []
        for edit in self.edits:
            if found := wanted.intersection((edit.path, *parents(edit.path))):
                matched |= found
                edits.append(edit)
        if unknown := sorted(wanted - matched):
            raise ConfigError(
                f"{quoted(unknown[0])} has no change as last listed; list the changes, and name one"
            )
        return self.having(edits)

    def chosen(self, names: list[str] | None) -> "ChangeSet":
        """What to apply. A risky edit must be named itself, and a move is taken whole."""
        exact = set(names or ())

        def is_allowed(edit: Edit) -> bool:
            if edit.risk is None or edit.path in exact:
                return True
            places = exact.intersection(parents(edit.path)) if edit.remade else ()
            return edit.risk == REMADE and any(is_within(it, str(edit.remade)) for it in places)

        asked = self.under(names).edits
        paths = {it.path for it in asked if is_allowed(it) and (not it.waits or it.path in exact)}
        by_path = {edit.path: edit for edit in self.edits}
        moves = [(it, by_path[it.moved]) for it in self.edits if not it.new and it.moved in by_path]
        paths |= {to.path for source, to in moves if source.path in paths and is_allowed(to)}
        for source, to in moves:
            if to.path in paths and is_allowed(source):
                paths.add(source.path)
            elif to.path not in paths and source.path in exact:
                raise ConfigError(
                    f"{quoted(source.path)} moved to {quoted(to.path)}, which is risky; name both"
                )
        return self.having(edit for edit in self.edits if edit.path in paths)


def path_names(paths: Paths | None, root: str) -> list[str] | None:
    """The paths that a caller named, spelled as changes spell them."""
    if paths is None:
        return None
    names = []
    several = isinstance(paths, Iterable) and not isinstance(paths, str | bytes)
    for path in paths if several and isinstance(paths, Iterable) else [paths]:
        name = os.fspath(path) if isinstance(path, os.PathLike) else path
        if not isinstance(name, str):
            remedy = "give its `.path`" if isinstance(path, Change) else "give a list of them"
            raise ConfigError(f"a path must be text, not {type(path).__name__}; {remedy}")
        name = posixpath.normpath(name)
        if name.startswith("/"):
            folder, last = posixpath.split(name)
            on_host = posixpath.join(os.path.realpath(folder), last)
            if is_within(on_host, root):
                name = posixpath.relpath(on_host, root)
            elif is_within(name, "/workspace"):
                name = posixpath.relpath(name, "/workspace")
        names.append("" if name == "." else name)
    return names


def paired(edits: list[Edit]) -> list[Edit]:
    """The same edits, with `moved` and `waits` filled in. An empty file has nothing to lose."""
    edits = _guarding_reused_names(edits)
    sources = [(edit, edit.old) for edit in edits if edit.old and not edit.new and edit.old.size]
    sizes = {old.size for _, old in sources}
    places: defaultdict[bytes, list[Edit]] = defaultdict(list)
    for edit in edits:
        if edit.new and edit.new.size in sizes and not edit.unread:
            places[_digest(edit.new)].append(edit)
    sizes = {edit.new.size for found in places.values() for edit in found if edit.new}
    origins: defaultdict[bytes, list[Edit]] = defaultdict(list)
    for edit, old in sources:
        if old.size in sizes:
            origins[_digest(old)].append(edit)

    halves: dict[str, Edit] = {}
    for digest in origins.keys() & places.keys():
        # A copy that is applied anyway saves the contents, whatever becomes of a risky one.
        found = [edit for edit in places[digest] if not edit.risk] or places[digest]
        # A folder that moves keeps the order of its files, so equal ones pair up rightly.
        unused = deque(found)
        for source in origins[digest]:
            place = unused.popleft() if unused else found[0]
            halves[source.path] = _half(source, place, "to")
            halves.setdefault(place.path, _half(place, source, "from"))
    return [halves.get(edit.path, edit) for edit in edits]


def _guarding_reused_names(edits: list[Edit]) -> list[Edit]:
    """A file that moved to a risky name is no more to be overwritten than deleted."""
    ends = [
        (it.path, it.new) for it in edits if it.new and it.risk and not (it.unread or it.remade)
    ]
    sizes = {it.old.size for it in edits if it.old and it.new and not it.risk}
    sizes &= {new.size for _, new in ends} - {0}
    waiting = {_digest(new): path for path, new in ends if new.size in sizes}
    for edit in edits:
        if edit.new and not edit.risk and edit.new.size in sizes:
            waiting.pop(_digest(edit.new), None)

    def guarded(edit: Edit) -> Edit:
        is_suspect = edit.new and not edit.risk and edit.old and edit.old.size in sizes
        if is_suspect and edit.old and (end := waiting.get(_digest(edit.old))):
            return edit._replace(risk=f"its old contents are now in {end!r}, which is risky")
        return edit

    return list(map(guarded, edits))


def _half(edit: Edit, other: Edit, way: str) -> Edit:
    waits = f"it moved {way} {other.path!r}, which is risky" if other.risk else None
    return edit._replace(moved=other.path, waits=waits)


def _digest(version: Version) -> bytes:
    digest = hashlib.sha256(b"link" if version.is_link else b"file")
    for chunk in version.chunks():
        digest.update(chunk)
    return digest.digest()
