"""A review of the workspace, from the guest's listings and files to `apply` and `undo`.

A row is ["list", word, ...], which answers for one level of folders, or a record as in `tree`.
"""

import os
from unittest import mock

from fuzz import tree
from fuzz._inputs import assert_one_line, described, fenced, lines, opened, raw, rows

from fumehood import FumehoodError
from fumehood.options import Options
from fumehood.shared.packing import Packer
from fumehood.wire.frames import ProtocolError
from fumehood.wire.tree import FILE, FIRST, FOLDER, LAST, LINK
from fumehood.workspace.apply import apply, undo
from fumehood.workspace.baseline import Baseline
from fumehood.workspace.comparison import Comparison
from fumehood.workspace.patch import patch

COVERS = ["workspace.comparison", "workspace.names"]
_ROOT = [FOLDER, 0, 0o755, 1, "", ""]
SEEDS = [
    lines(
        ["list", "4/a", "d/src", "=/exit", "3/link", "d/new", "?/shut", "9999/large", "."],
        ["list", "2/c", ".", "=/b", "."],
        *(_ROOT, [FILE, 1, 0o755, 1, "a", "new\n"], [LINK, 1, 0o777, 1, "link", "src"]),
        *(
            [FOLDER, 1, 0o755, 1, "new", ""],
            [FIRST, 2, 0o644, 1, "c", "c"],
            [LAST, 0, 0, 1, "", ""],
        ),
    ),
    lines(
        *(["list", "d/exit", "1/src", "d/a", "."], ["list", "!", "1/canary", "."], _ROOT),
        *([FOLDER, 1, 0o755, 1, "exit", ""], [FILE, 2, 0o644, 1, "canary", "x"]),
        [LINK, 1, 0o777, 1, "src", "../.."],
    ),
]


def check(data):
    said = list(rows(data))
    with fenced() as inside, mock.patch.dict(os.environ, FUMEHOOD_HOME=str(inside / "home")):
        (root := inside / "root").mkdir()
        (root / "src").mkdir()
        (root / "a").write_text("old\n")
        (root / "src/b").write_text("old\n")
        (root / "exit").symlink_to("../..")
        accepted = _review(root, said)
        assert set(os.listdir(inside)) <= {"root", "home"}
    return accepted


def _review(root, said):
    before = described(root)
    options = Options(workspace=str(root), max_file=1000, asked=frozenset({"max_file"}))
    baseline = Baseline(options)
    with opened(root) as fd:
        for batch in Packer(1000).batches(fd, baseline.to_copy):
            baseline.record(batch)
    compared = Comparison(baseline, options)
    answers = (row[1:] for row in said if row[:1] == ["list"])
    try:
        while compared.folders:
            words = [word for word in next(answers, []) if isinstance(word, str)]
            compared.listed(b"".join(raw(word) + b"\0" for word in words))
        compared.fetched(tree.batch_of(said))
        changes = compared.result()
        list(patch(changes))
        named = [edit.path for edit in changes.edits if not edit.unread]
        if journal := apply(changes.chosen(named)):
            assert not any(mode & 0o6000 for mode, _ in described(root).values())
            undo(journal)
        accepted = True
    except (ProtocolError, FumehoodError) as error:
        assert_one_line(error)
        accepted = False
    assert described(root) == before
    return accepted
