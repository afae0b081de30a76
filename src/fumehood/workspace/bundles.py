"""Git's bundles: a line for each ref, and then a pack. One from a sandbox is hostile."""

import re
from collections.abc import Iterable, Mapping

from fumehood.workspace.host_git import GitFailed, Scratch, lines

SIGNATURES = (b"# v2 git bundle\n", b"# v3 git bundle\n")

_REF = re.compile(rb"(?m)^([0-9a-f]{40}|[0-9a-f]{64}) (HEAD|refs/(?:heads|tags)/[^\0-\x20\x7f]+)$")
_MOST_REFS = 1000


def take_in(scratch: Scratch, bundle: bytes) -> dict[str, str]:
    """Put its objects in `scratch`, once `git fsck` would pass them, and give its refs."""
    head, _, pack = bundle.partition(b"\n\n")
    refs = {name.decode(errors="replace"): id.decode() for id, name in _REF.findall(head)}
    if not (head.startswith(SIGNATURES) and 0 < len(refs) <= _MOST_REFS):
        raise GitFailed(f"the sandbox's bundle must have 1 to {_MOST_REFS:,} refs; use the diff")
    scratch.git("index-pack", "--stdin", "--fix-thin", "--fsck-objects", stdin=pack, bounded=True)
    return refs


def make(scratch: Scratch, refs: Mapping[str, str], known: Iterable[str]) -> bytes:
    scratch.write("HEAD", lines([refs.get("HEAD", "ref: refs/heads/none")]))
    named = (f"update {name} {id}" for name, id in refs.items() if name != "HEAD")
    scratch.git("update-ref", "--stdin", stdin=lines(named))
    asked = lines([*refs, *(f"^{it}" for it in known)])
    return scratch.git("bundle", "create", "--quiet", "-", "--stdin", stdin=asked, bounded=True)
