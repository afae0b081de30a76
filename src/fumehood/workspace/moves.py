"""Finds moves: a deletion, and an edit that puts the same bytes under another name.

To apply only the deletion would take the file from the user, so the two go together.
"""

import hashlib
from collections import defaultdict, deque

from fumehood.workspace.changes import Edit
from fumehood.workspace.contents import Version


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
