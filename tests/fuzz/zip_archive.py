"""A folder as a zip file, from a tree stream. Rows are as in `tree`."""

import io
import re
import stat
import zipfile
from collections import Counter
from contextlib import closing

from fuzz import tree
from fuzz._inputs import lines, rows

from fumehood.server.api.archives import Archive
from fumehood.server.bodies import Share
from fumehood.wire.frames import ProtocolError
from fumehood.wire.tree import FILE, FOLDER

COVERS = ["server.api.archives"]
_ODD = [[FILE, 1, 0o644, -1, name, "x"] for name in ("a:b", "a_b", "...", "c\\d", "\xff", "\xfe")]
SEEDS = [tree.SEEDS[0], lines([FOLDER, 0, 0o755, 1 << 62, "", ""], *_ODD)]


def check(data):
    with closing(Archive("/workspace", Share(Counter(), "key"))) as archive:
        try:
            written = archive.feed(tree.batch_of(rows(data))) + archive.finish()
        except (ProtocolError, OSError):
            return False
    with zipfile.ZipFile(io.BytesIO(written)) as result:
        paths = [name.rstrip("/") for name in result.namelist()]
        assert result.testzip() is None and len(set(paths)) == len(paths)
        for path, info in zip(paths, result.infolist(), strict=True):
            top, *names = re.split(r"[/\\:]", path)
            assert top == "workspace" and all(name.rstrip(". ") for name in names)
            mode = info.external_attr >> 16
            assert (stat.S_ISREG(mode) or stat.S_ISDIR(mode)) and not mode & 0o7022
    return True
