"""Joins the edits that both sides have made to one text file, where they do not touch."""

import tempfile
from pathlib import Path

from fumehood.workspace.contents import Spool, Version
from fumehood.workspace.host_git import GitFailed, git

MAX_BYTES = 8 << 20


def merged(
    base: Version | None, ours: Version | None, theirs: Version | None, spool: Spool
) -> Version | None:
    """None for a conflict. Git's own merge of lines is used, and no driver of a repository's."""
    if not (base and ours and theirs):
        return None
    if any(it.is_link or it.size > MAX_BYTES for it in (base, ours, theirs)):
        return None
    with tempfile.TemporaryDirectory() as folder:
        paths = [f"{folder}/{name}" for name in ("ours", "base", "theirs")]
        for path, version in zip(paths, (ours, base, theirs), strict=True):
            Path(path).write_bytes(version.read())
        try:
            text = git(None, "merge-file", "--stdout", "--quiet", *paths, bounded=True)
        except GitFailed:
            return None
    return spool.add((ours if theirs.git_mode == base.git_mode else theirs).mode, [text])
