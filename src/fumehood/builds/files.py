"""Paths in a context or a stage. Links are followed only here, in memory, and never above the top.

A path has no slash at either end, and the top is "".
"""

import posixpath
from collections.abc import Iterator
from typing import Protocol

from fumehood.builds import ignore
from fumehood.builds.words import Refused
from fumehood.images.tars import Entry
from fumehood.images.tree import DEEPEST
from fumehood.images.work import shown

_MAX_LINK_HOPS = 40


class Entries(Protocol):
    """It takes a path that has no link before its last name."""

    def get(self, path: str) -> Entry | None: ...


class Files(Entries, Protocol):
    """Those that can also be listed."""

    def names(self, path: str) -> list[str]: ...


def join(*paths: str) -> str:
    return "/".join(filter(None, paths))


def clean(*paths: str) -> str:
    """An absolute one starts again from the top."""
    return posixpath.normpath(posixpath.join("/", *paths)).lstrip("/")


def is_within(path: str, folder: str) -> bool:
    return not folder or f"{path}/".startswith(f"{folder}/")


def is_folder(entry: Entry | None) -> bool:
    return entry is not None and entry.kind == "folder"


def resolve(files: Entries, path: str) -> str:
    """Where `path` leads, whether or not anything is there."""
    here: list[str] = []
    rest, hops = path.split("/")[::-1], 0
    while rest:
        if (part := rest.pop()) == "..":
            del here[-1:]
        elif part not in ("", "."):
            here.append(part)
            if len(here) > DEEPEST or hops > _MAX_LINK_HOPS:
                raise Refused(f"{shown(path, 60)!r} is too deep, or its links loop; mend that")
            if (entry := files.get("/".join(here))) and entry.kind == "link":
                del here[0 if entry.target.startswith("/") else -1 :]
                rest, hops = rest + entry.target.split("/")[::-1], hops + 1
    return "/".join(here)


def walk(files: Files, top: str, below: str = "") -> Iterator[tuple[str, Entry]]:
    """All that is under `top`, by its path from there. Parents come first."""
    if below.count("/") >= DEEPEST:
        raise Refused(f"{shown(top or '.', 60)!r} has folders over {DEEPEST} deep; remove them")
    for name in files.names(join(top, below)):
        if entry := files.get(join(top, path := join(below, name))):
            yield path, entry
            if entry.kind == "folder":
                yield from walk(files, top, path)


def matching(files: Files, wanted: str) -> list[str]:
    """The paths that a source names, with its wildcards."""
    if not any(mark in wanted for mark in "*?["):
        return [clean(wanted)]
    found = [""]
    for part in clean(wanted).split("/"):
        pattern = ignore.pattern(part)
        # A link back to the top would multiply these at each part.
        folders = {resolve(files, path): path for path in found}
        found = [
            join(path, name)
            for real, path in folders.items()
            for name in files.names(real)
            if pattern.match(name)
        ]
    return found
