"""What is read of a workspace's git files. The input is taken for each kind in turn."""

import contextlib
import fnmatch
import os
import re
import struct

from fumehood.workspace import gitfiles
from fumehood.workspace.ignored import Patterns

COVERS = ["workspace.gitfiles", "workspace.ignored"]
_ENTRY = bytes(62)
SEEDS = [
    struct.pack("!4sII", b"DIRC", 2, 2) + _ENTRY + b"a\0" + _ENTRY + b"b\0",
    struct.pack("!4sII", b"DIRC", 4, 2) + _ENTRY + b"\0a/b\0" + _ENTRY + b"\1c\0",
    b'[core]\n\thooksPath = "a" ; b\n[include]\npath=c\n[extensions]\nobjectformat = sha256',
    b"*.txt\n!/a/**/[!b-d]?\\ \n# note\nbuild/\na/**",
    b"a*b?c*",
]


def check(data):
    with contextlib.suppress(ValueError):
        assert all(len(path) <= 4096 for path in gitfiles.tracked_paths(data, "sha1"))
    assert gitfiles.object_format(data) in ("sha1", "sha256")
    assert all(b"\0" not in path for _, path in gitfiles.named_paths(data))
    text = os.fsdecode(data)
    patterns = Patterns(text.split("\n"))
    for path in ("a/b/c.txt", "a" * 200, re.sub("[*?]", "a", text[:200]), text[1:200]):
        verdict = patterns.verdict(path)
        if re.fullmatch(r"[\w.*?]{1,40}", text) and path and "/" not in path:
            assert bool(verdict) == fnmatch.fnmatchcase(path, text)
    return True
