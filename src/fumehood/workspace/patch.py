"""Edits as a patch in git's format. It is always valid UTF-8: other bytes go as binary hunks."""

import base64
import difflib
import hashlib
import os
import string
import zlib
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator

from fumehood.workspace import names
from fumehood.workspace.changes import ChangeSet, Edit
from fumehood.workspace.contents import Version, same_bytes

MAX_TEXT = 8 << 20

_LINE_BYTES = 52
_LENGTHS = string.ascii_uppercase + string.ascii_lowercase
_ESCAPES = {9: "\\t", 10: "\\n", 13: "\\r", 34: '\\"', 92: "\\\\"}

_CONTEXT = 3
_LARGEST_GAP = 200 * 200
_PASSES = 8

Span = tuple[int, int, int, int]  # Start and end in the old lines, then in the new.


def patch(changes: ChangeSet) -> Iterator[str]:
    """Pieces of the patch. Risks, and edits that git would refuse, come first as comments."""
    for edit in changes.edits:
        if (reason := edit.risk or edit.waits) and not edit.is_folded:
            yield f"# risky: {quote(edit.path)}: {_storable(reason)}\n"
        if _git_refuses(edit):
            for piece in readable(edit):
                yield from (f"# {line}\n" for line in _storable(piece).split("\n")[:-1])
    taken = [edit for edit in changes.edits if not _git_refuses(edit)]
    for pieces in _with_renames(taken, changes.object_format):
        yield from pieces


def readable(edit: Edit) -> Iterator[str]:
    """One edit for a person: a stray byte does not turn a script into base85. Not yet escaped."""
    if not edit.unread:
        yield from _edit(edit, None)


def all_readable(changes: ChangeSet) -> Iterator[Iterator[str]]:
    """The same for each edit, or pair of them that is a move."""
    return _with_renames([edit for edit in changes.edits if not edit.unread], None)


def _with_renames(edits: list[Edit], object_format: str | None) -> Iterator[Iterator[str]]:
    gone = {edit.path: edit.old for edit in edits if edit.old and not edit.new}
    # A rename does not tell git that a link goes, so it would refuse what is added in its place.
    links = {path for path, old in gone.items() if old.git_mode == 0o120000}
    for path in (edit.path for edit in edits if edit.new and links):
        while path := path.rpartition("/")[0]:
            if path in links:
                gone.pop(path, None)
    renames = {it.path: it.moved for it in edits if not it.old and it.moved in gone}
    sources = set(renames.values())
    for edit in edits:
        if edit.new and (source := renames.get(edit.path)):
            yield _rename(source, gone[source], edit.path, edit.new)
        elif edit.path not in sources:
            yield _edit(edit, object_format)


def _rename(source: str, old: Version, path: str, new: Version) -> Iterator[str]:
    yield f"diff --git {quote(f'a/{source}')} {quote(f'b/{path}')}\n"
    if old.git_mode != new.git_mode:
        yield f"old mode {old.git_mode:o}\nnew mode {new.git_mode:o}\n"
    yield f"similarity index 100%\nrename from {quote(source)}\nrename to {quote(path)}\n"


def quote(path: str) -> str:
    raw = os.fsencode(path)
    spelled = "".join(
        _ESCAPES.get(byte) or (chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}") for byte in raw
    )
    # Git cannot find the end of a bare name that has a space before a slash.
    return spelled if len(spelled) == len(raw) and " /" not in path else f'"{spelled}"'


def _git_refuses(edit: Edit) -> bool:
    """One such path would make `git apply` refuse the whole patch."""
    is_link = any(version and version.is_link for version in (edit.old, edit.new))
    if is_link and any(
        part.startswith((".gitmodules", "gitmod~", "gi7eba")) for part in _parts(edit)
    ):
        return True
    return edit.unread or names.in_git(edit.path) or names.refusal(edit.path) is not None


def _parts(edit: Edit) -> list[str]:
    return names.folded(edit.path).split("/")


def _storable(text: str) -> str:
    # A bare CR would start a line of its own, with no "#", once the patch is read as text.
    return text.encode(errors="backslashreplace").decode().replace("\r", "\\r")


def _edit(edit: Edit, object_format: str | None) -> Iterator[str]:
    if edit.old and edit.new and edit.old.is_link != edit.new.is_link:
        yield from _file(edit.path, edit.old, None, object_format)
        yield from _file(edit.path, None, edit.new, object_format)
    else:
        yield from _file(edit.path, edit.old, edit.new, object_format)


def _file(
    path: str, old: Version | None, new: Version | None, object_format: str | None
) -> Iterator[str]:
    """With no `object_format`, this is for reading and not for git."""
    before, after = quote(f"a/{path}"), quote(f"b/{path}")
    yield f"diff --git {before} {after}\n"
    mode = ""
    if old and new:
        if old.git_mode == new.git_mode:
            mode = f" {new.git_mode:o}"
        else:
            yield f"old mode {old.git_mode:o}\n"
            yield f"new mode {new.git_mode:o}\n"
        if same_bytes(old, new):
            return
    elif either := old or new:
        yield f"{'new' if new else 'deleted'} file mode {either.git_mode:o}\n"
    if object_format:
        yield f"index {_object_id(old, object_format)}..{_object_id(new, object_format)}{mode}\n"

    errors = "strict" if object_format else "surrogateescape"
    old_lines, new_lines = _lines(old, errors), _lines(new, errors)
    if old_lines is None or new_lines is None:
        if object_format:
            yield "GIT binary patch\n"
            yield from _literal(new)
            yield from _literal(old)
        else:
            yield f"Binary or large: {old.size if old else 0} bytes, now {new.size if new else 0}\n"
    elif old_lines or new_lines:
        end = "\t\n" if " " in path else "\n"  # The tab shows where such a name ends.
        yield f"--- {before}{end}" if old else "--- /dev/null\n"
        yield f"+++ {after}{end}" if new else "+++ /dev/null\n"
        yield from hunks(old_lines, new_lines)


def _lines(version: Version | None, errors: str) -> list[str] | None:
    if version is None:
        return []
    if version.size > MAX_TEXT or b"\0" in (data := version.read()):
        return None
    try:
        *whole, last = data.decode(errors=errors).split("\n")
    except UnicodeDecodeError:
        return None
    return [f"{line}\n" for line in whole] + ([last] if last else [])


def _object_id(version: Version | None, object_format: str) -> str:
    digest = hashlib.new(object_format, usedforsecurity=False)
    if version is None:
        return "00" * digest.digest_size
    digest.update(b"blob %d\0" % version.size)
    for chunk in version.chunks():
        digest.update(chunk)
    return digest.hexdigest()


def _literal(version: Version | None) -> Iterator[str]:
    yield f"literal {version.size if version else 0}\n"
    compressor, held = zlib.compressobj(1), b""
    for chunk in version.chunks() if version else ():
        held += compressor.compress(chunk)
        whole = len(held) - len(held) % _LINE_BYTES
        yield _base85(held[:whole])
        held = held[whole:]
    yield _base85(held + compressor.flush()) + "\n"


def _base85(data: bytes) -> str:
    lines = (data[start : start + _LINE_BYTES] for start in range(0, len(data), _LINE_BYTES))
    return "".join(
        f"{_LENGTHS[len(line) - 1]}{base64.b85encode(line, pad=True).decode()}\n" for line in lines
    )


# difflib alone is cubic at worst, which hostile input could use. So lines that occur once on each
# side anchor the comparison, as in a patience diff, and difflib gets only the small gaps between
# them, while its budget lasts.


def hunks(old: list[str], new: list[str]) -> Iterator[str]:
    """The lines of the hunks. Every line given ends in a newline, except perhaps the last."""
    groups: list[list[Span]] = []
    for span in sorted(_differences(old, new)):
        if groups and span[0] - groups[-1][-1][1] <= 2 * _CONTEXT:
            groups[-1].append(span)
        else:
            groups.append([span])
    for group in groups:
        before = min(_CONTEXT, group[0][0])
        after = min(_CONTEXT, len(old) - group[-1][1])
        position, end = group[0][0] - before, group[-1][1] + after
        new_range = _range(group[0][2] - before, group[-1][3] + after)
        yield f"@@ -{_range(position, end)} +{new_range} @@\n"
        for old_start, old_end, new_start, new_end in group:
            yield from _marked(" ", old[position:old_start])
            yield from _marked("-", old[old_start:old_end])
            yield from _marked("+", new[new_start:new_end])
            position = old_end
        yield from _marked(" ", old[position:end])


def _range(start: int, end: int) -> str:
    return str(end) if end - start == 1 else f"{start + (end > start)},{end - start}"


def _marked(sign: str, lines: list[str]) -> Iterator[str]:
    for line in lines:
        yield sign + line if line[-1] == "\n" else f"{sign}{line}\n\\ No newline at end of file\n"


def _differences(old: list[str], new: list[str]) -> Iterator[Span]:
    queue = [(0, len(old), 0, len(new), _PASSES)]
    budget = 2 * _LARGEST_GAP + 10 * (len(old) + len(new))
    while queue:
        a, a_end, b, b_end, passes = queue.pop()
        while a < a_end and b < b_end and old[a] == new[b]:
            a, b = a + 1, b + 1
        while a < a_end and b < b_end and old[a_end - 1] == new[b_end - 1]:
            a_end, b_end = a_end - 1, b_end - 1
        area = (a_end - a) * (b_end - b)
        if area > 1 and passes and (anchors := _anchors(old[a:a_end], new[b:b_end])):
            ends = [*((a + i, b + j) for i, j in anchors), (a_end, b_end)]
            for i, j in ends:
                if a < i or b < j:
                    queue.append((a, i, b, j, passes - 1))
                a, b = i + 1, j + 1
        elif 1 < area <= min(_LARGEST_GAP, budget):
            budget -= area
            matcher = difflib.SequenceMatcher(None, old[a:a_end], new[b:b_end], autojunk=False)
            for tag, i, i_end, j, j_end in matcher.get_opcodes():
                if tag != "equal":
                    yield a + i, a + i_end, b + j, b + j_end
        elif a < a_end or b < b_end:
            yield a, a_end, b, b_end


def _anchors(old: list[str], new: list[str]) -> list[tuple[int, int]]:
    """The longest run, in order on both sides, of lines that each side has once."""
    in_old, in_new = Counter(old), Counter(new)
    places = {line: j for j, line in enumerate(new) if in_new[line] == 1 == in_old[line]}
    pairs = [(i, places[line]) for i, line in enumerate(old) if line in places]
    tops: list[int] = []
    previous: dict[int, int | None] = {}
    for _, j in pairs:
        pile = bisect_left(tops, j)
        previous[j] = tops[pile - 1] if pile else None
        tops[pile : pile + 1] = [j]
    run = set()
    last = tops[-1] if tops else None
    while last is not None:
        run.add(last)
        last = previous[last]
    return [pair for pair in pairs if pair[1] in run]
