"""A download's tree stream. A row is [kind, depth, mode, mtime, name, payload]."""

import contextlib
import os
import stat

from fuzz._inputs import (
    damaged,
    described,
    fenced,
    fitting,
    lines,
    opened,
    raw,
    rows,
    signed,
    unsigned,
)

from fumehood.shared.packing import Packer
from fumehood.shared.unpacking import Unpacker
from fumehood.wire import tree
from fumehood.wire.frames import ProtocolError

COVERS = ["wire.tree", "shared.unpacking", "shared.new_file", "shared.packing"]
_MOST_BYTES, _MOST_ENTRIES = 1000, 12
_FOLDER = [
    [tree.FOLDER, 0, 0o755, 1, "", ""],
    [tree.FILE, 1, 0o4755, 1, "canary", "text"],
    [tree.FOLDER, 1, 0o700, 1, "old", ""],
    [tree.LINK, 2, 0o777, 1, "up", ".."],
    [tree.FIRST, 2, 0o644, 1, "large", "a"],
    [tree.MIDDLE, 0, 0, 1, "", "b"],
    [tree.LAST, 0, 0, 1, "", ""],
    [tree.LINK, 1, 0o777, 1, "out", "../canary"],
    [tree.LINK, 1, 0o777, 1, "in", "old/up"],
    [tree.SKIPPED, 1, 0, 1, "pipe", ""],
]
_FILE = [tree.FILE, 0, 0o644, 1, "", "text"]
SEEDS = [lines(*_FOLDER), lines(["merge"], *_FOLDER), lines(_FILE), lines(["merge"], _FILE)]
SEEDS += [lines(*_FOLDER, ["poke", 1, "\0"])]


def batch_of(said):
    batch = b""
    for row in said:
        if fitting(row, int, int, int, int, str, str):
            kind, depth, mode, mtime = row[:4]
            name, payload = raw(row[4])[:2000], raw(row[5])
            numbers = (kind % 256, depth % 256, unsigned(mode, 16), len(name), signed(mtime, 64))
            batch += tree.HEADER.pack(*numbers, len(payload)) + name + payload
        batch = damaged(batch, row)
    return batch


def check(data):
    batch, merge = batch_of(rows(data)), ["merge"] in rows(data)
    with fenced() as inside:
        root = inside / "root"
        if merge:  # With ways out that the user had there already.
            (root / "old").mkdir(parents=True)
            (root / "canary").symlink_to("../../canary")
            (root / "exit").symlink_to("../..")
        theirs = described(root) if merge else {}
        try:
            _unpack([batch], inside, "root")
            accepted = True
        except (ProtocolError, OSError):
            accepted = False
        assert set(os.listdir(inside)) <= {"root"}
        if root.is_dir():
            found = described(root)
            _check_entries(root, {it: found[it] for it in found if found[it] != theirs.get(it)})
            if accepted and not merge and all(mode & 0o400 for mode, _ in found.values()):
                with opened(root) as fd:
                    _unpack(Packer(_MOST_BYTES).batches(fd), inside, "copy")
                assert described(inside / "copy") == found
    return accepted


def _check_entries(root, made):
    assert len(made) <= _MOST_ENTRIES
    assert sum(len(it) for mode, it in made.values() if stat.S_ISREG(mode)) <= _MOST_BYTES
    for path, (mode, content) in made.items():
        assert stat.S_IFMT(mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)
        assert not mode & 0o7000
        if stat.S_ISLNK(mode) and not os.path.islink(root / "exit"):
            assert os.path.commonpath([root, os.path.realpath(root / path)]) == str(root), content


def _unpack(batches, parent, name):
    limits = {"max_file": 500, "max_bytes": _MOST_BYTES, "max_entries": _MOST_ENTRIES}
    with opened(parent) as fd:
        unpacker = Unpacker(fd, name, file_name="file", outside_links=False, **limits)
        with contextlib.closing(unpacker):
            for batch in batches:
                unpacker.feed(batch)
            unpacker.finish()
