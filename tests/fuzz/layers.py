"""An image's layers, from tar to a root folder and back.

A row is [flag, name, content, target, mode, owner, mtime, device], ["pax", key, value], or
["layer", compression], which ends a layer.
"""

import hashlib
import io
import os
import stat
import tarfile
from unittest import mock

from fuzz import _tars
from fuzz._inputs import assert_one_line, damaged, fenced, fitting, lines, opened, raw, rows

from fumehood.images import layers, tars
from fumehood.images.tree import flatten
from fumehood.images.work import BadImage, Work

COVERS = ["images.tars", "images.layers", "images.tree"]


def _row(flag, name, content="", target="", mode=0o644):
    return [flag, name, content, target, mode, 0, 1, 0]


_BASE = [
    _row("5", "./", mode=0o755),
    _row("5", "usr/lib/", mode=0o1777),
    _row("0", "usr/lib/a", "text", mode=0o4755),
    _row("1", "usr/b", target="./usr/lib/a"),
    _row("2", "lib", target="/usr/../usr/lib"),
    _row("2", "out", target="../../../canary"),
    _row("3", "dev/null"),
    _row("6", "pipe"),
]
_UPPER = [_row("0", "lib/c", "more"), _row("0", "usr/.wh.b"), _row("0", "dev/.wh..wh..opq")]
_EXTENDED = [
    *(["pax", "SCHILY.xattr.user.a", "b"], _row("0", "a"), ["pax", "mtime", "1.5"], _row("5", "b")),
    *(["pax", "path", "b/c"], _row("0", "c"), ["pax", "size", "2"], _row("0", "d", "ab")),
    *(_row("L", "long", "e/f"), _row("K", "long", "a"), _row("2", "e"), _row("g", "all", "")),
    _row("0", "g/" + "h" * 120),
]
SEEDS = [
    lines(*_BASE, ["layer", "gzip"], *_UPPER, ["layer", "zstd"]),
    lines(*_BASE, ["layer", "none"], ["poke", -1, "\0"]),
    lines(*_UPPER, ["layer", "gzip"], ["poke", 4, "\0"]),
    lines(*_EXTENDED, ["layer", "none"]),
]


def check(data):
    with fenced() as inside, mock.patch.dict(os.environ, FUMEHOOD_HOME=str(inside)):
        try:
            diff_ids = [_add(inside / "blob", *layer) for layer in _layers(data)[:4]]
            tree = flatten(diff_ids)
            tree.write_folder(inside / "root")
        except BadImage as error:
            assert_one_line(error)
            return False
        assert set(os.listdir(inside)) <= {"cache", "blob", "root"}
        with opened(inside / "root") as root:
            for path, entry in tree.walk():
                _check_on_disk(root, path, entry)
        tars.write(tree.walk(), written := io.BytesIO())
        assert _by_us(written.getvalue()) == _by_tarfile(written.getvalue())
        assert [it[0] for it in _by_us(written.getvalue())] == [path for path, _ in tree.walk()]
    return True


def _layers(data):
    """Each as it is packed, and expanded."""
    found, plain = [], b""
    for row in rows(data):
        if fitting(row, str, str, str, str, int, int, int, int):
            plain += _tars.member(row[0], row[1], raw(row[2]), *row[3:])
        elif fitting(row, str, str, str) and row[0] == "pax":
            plain += _tars.extension(*row[1:])
        elif fitting(row, str, str) and row[0] == "layer":
            plain += bytes(1024)
            found.append([_tars.COMPRESSORS.get(row[1], bytes)(plain), plain])
            plain = b""
        elif found:
            was_plain, found[-1][0] = found[-1][0] == found[-1][1], damaged(found[-1][0], row)
            found[-1][1] = found[-1][not was_plain]
    return found


def _add(blob, packed, plain):
    blob.write_bytes(packed)
    diff_id = f"sha256:{hashlib.sha256(plain).hexdigest()}"
    layers.add(blob, diff_id, Work("amd64"), "")
    return diff_id


def _check_on_disk(root, path, entry):
    assert not {"", ".", ".."} & set(path.split("/"))
    if entry.kind not in ("file", "folder", "link"):
        assert not os.access(path, os.F_OK, dir_fd=root, follow_symlinks=False)
        return
    found = os.stat(path, dir_fd=root, follow_symlinks=False)
    kinds = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}
    assert kinds[stat.S_IFMT(found.st_mode)] == entry.kind
    assert not found.st_mode & (stat.S_ISUID | stat.S_ISGID)
    assert entry.kind != "file" or found.st_size == entry.size


def _by_us(archive):
    reader = tars.Reader(tars.Hashed(io.BytesIO(archive), lambda _: None))
    return [
        (name.rstrip("/"), it.target, it.uid, it.mode, b"".join(reader.content(it.size)))
        for name, it in reader
    ]


def _by_tarfile(archive):
    with tarfile.open(fileobj=io.BytesIO(archive), encoding="utf-8") as file:
        return [
            (it.name, it.linkname, it.uid, it.mode, archive[it.offset_data :][: it.size])
            for it in file
        ]
