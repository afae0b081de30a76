"""Patterns as in .gitignore, and what git ignores by the rules as they were at the start.

The rules can be hostile, and a regular expression that backtracks would hold up the whole program.
So they are translated here, and not by a library: each wildcard but the last keeps its first match.
"""

import copy
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, Self

from fumehood.workspace import gitfiles
from fumehood.workspace.folder import join, parents, read_start

_TOKEN = re.compile(r"\\.|\[[!^]?+.[^]]*]|\*+|.", re.DOTALL)
_IN_SET = re.compile(r"\\?(.)(?:-\\?(.))?", re.DOTALL)

MOST_BYTES = 1 << 20


class _Rule(NamedTuple):
    regex: re.Pattern[str]
    matches: bool
    folders_only: bool
    whole_path: bool


class Patterns:
    """One list of patterns. A line that git would pass over is passed over."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._rules: list[_Rule] = []
        for line in lines:
            with suppress(ValueError, re.error):
                if line.strip() and not line.startswith("#"):
                    self._rules.append(_rule(line))
        self._rules.reverse()

    def verdict(self, path: str, *, folder: bool = False) -> bool | None:
        """True if `path` itself is matched, False if a `!` pattern takes it back, else None."""
        path, name = f"{path}/", f"{path.rpartition('/')[2]}/"
        for regex, matches, folders_only, whole_path in self._rules:
            if (folder or not folders_only) and regex.fullmatch(path if whole_path else name):
                return matches
        return None


def _rule(line: str) -> _Rule:
    line = line if line.endswith("\\ ") else line.rstrip(" ")
    body = line.removeprefix("!").removesuffix("/")
    names = body.removeprefix("/").split("/")
    if names[-1] == "**":
        names.append("*")
    runs = [""]
    for name in names:
        if name == "**":
            runs.append("")
        else:
            runs[-1] += f"{_name(name)}/"
    regex = re.compile(_joined(runs, "(?:[^/]+/)*"))
    return _Rule(regex, not line.startswith("!"), line.endswith("/"), "/" in body)


def _name(pattern: str) -> str:
    runs = [""]
    # One at a time: each [ that is never closed costs a search to the end of the line.
    for token in (found[0] for found in _TOKEN.finditer(pattern)):
        if token in ("[", "\\"):
            raise ValueError("the pattern is unfinished")
        if token[0] == "*":
            runs.append("")
        elif token[0] == "[":
            negated = token[1] in "!^"
            spans = _IN_SET.findall(token[1 + negated : -1])
            inside = "".join(f"{re.escape(a)}-{re.escape(max(a, b))}" for a, b in spans)
            runs[-1] += f"(?!/)[{'^' * negated}{inside}]"
        else:
            runs[-1] += "[^/]" if token == "?" else re.escape(token[-1])
    return _joined(runs, "[^/]*")


def _joined(runs: list[str], wildcard: str) -> str:
    middle = "".join(f"(?>{wildcard}?{run})" for run in runs[1:-1])
    return f"{runs[0]}{middle}{wildcard}{runs[-1]}" if runs[1:] else runs[0]


class Ignored:
    """Reads the rules while the folder is copied, and parses them only when they are needed."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._texts: dict[str, bytes] = {}
        self._patterns: dict[str, Patterns] = {}
        self._folders = {"": False}
        self._repositories: set[str] = set()
        # Each index with its object format, the prefix to take off its paths and the one to add.
        self._indexes: list[tuple[bytes, str, str, str]] = []
        self.object_format = "sha1"
        # The workspace may be a part of a repository. That one's rules could ignore all of it.
        if (top := gitfiles.top_above(root)) != root:
            self._read_repository(top, f"{os.path.relpath(root, top)}/", "")

    def as_json(self) -> dict[str, Any]:
        return {
            "rules": {folder: os.fsdecode(text) for folder, text in self._texts.items()},
            "repositories": sorted(self._repositories),
            "tracked": self._tracked_files,
            "object_format": self.object_format,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """It reads nothing of the folder, and can `learn` no more."""
        self = cls.__new__(cls)
        self._texts = {folder: os.fsencode(text) for folder, text in stored["rules"].items()}
        self._patterns, self._folders = {}, {"": False}
        self._repositories = set(stored["repositories"])
        self._tracked_files = list(stored["tracked"])
        self.object_format = stored["object_format"]
        return self

    def learn(self, folder: str, names: Iterable[str]) -> None:
        """Take note of the rules in `folder`, which holds `names`. Parents come first."""
        for name in sorted({".git", ".gitignore"}.intersection(names)):
            path = os.path.join(self._root, folder)
            if name == ".gitignore":
                self._add_rules(folder, read_start(os.path.join(path, name), MOST_BYTES))
            elif not self._excludes_folder(folder):
                self._repositories.add(folder)
                if git := self._read_repository(path, "", join(folder, "")):
                    self._texts[folder] = gitfiles.read(git, "info/exclude")

    def with_rules(self, texts: Mapping[str, bytes]) -> "Ignored":
        """As git would see it with these rules added, by folder."""
        later = copy.copy(self)
        later._texts, later._patterns, later._folders = dict(self._texts), {}, {"": False}
        for folder, text in texts.items():
            later._add_rules(folder, text)
        return later

    def file(self, path: str) -> bool:
        excluded = self._excludes_folder(path.rpartition("/")[0]) or self._matches(path, False)
        return excluded and not self.tracks(path)

    def folder(self, path: str) -> bool:
        """Whether all that could be in this folder is ignored."""
        return self._excludes_folder(path) and not self.tracks(path)

    def tracks(self, path: str) -> bool:
        """Whether git tracks this file, or a file in this folder."""
        return path in self._tracked

    def tracked_under(self, places: set[str]) -> list[str]:
        """The tracked files that are among `places`, or in them."""
        places = places & self._tracked
        files = self._tracked_files if places else ()
        return [path for path in files if not places.isdisjoint((path, *parents(path)))]

    @cached_property
    def _tracked(self) -> set[str]:
        folders = {path.rpartition("/")[0] for path in self._tracked_files}
        return set(self._tracked_files).union(*(parents(f"{folder}/") for folder in folders))

    @cached_property
    def _tracked_files(self) -> list[str]:
        paths: set[str] = set()
        for index, object_format, outer, inner in self._indexes:
            # To take a tracked file for an ignored one only makes its change more often risky.
            with suppress(ValueError):
                found = gitfiles.tracked_paths(index, object_format)
                paths.update(inner + path[len(outer) :] for path in found if path.startswith(outer))
        return sorted(paths)

    def _add_rules(self, folder: str, text: bytes) -> None:
        before = self._texts.get(folder, b"")
        self._texts[folder] = before + b"\n" + text.removeprefix(b"\xef\xbb\xbf")

    def _read_repository(self, top: str, outer: str, inner: str) -> str | None:
        if git := gitfiles.git_folder(top):
            object_format = gitfiles.object_format(gitfiles.read(git, "config"))
            if not inner:
                self.object_format = object_format
            room = gitfiles.INDEX_BYTES - sum(len(it[0]) for it in self._indexes)
            for index in gitfiles.read_indexes(git, room):
                self._indexes.append((index, object_format, outer, inner))
        return git

    def _excludes_folder(self, path: str) -> bool:
        if path not in self._folders:
            above = self._excludes_folder(path.rpartition("/")[0])
            self._folders[path] = above or self._matches(path, True)
        return self._folders[path]

    def _matches(self, path: str, is_folder: bool) -> bool:
        for folder in parents(path):
            if folder in self._texts:
                if folder not in self._patterns:
                    text = os.fsdecode(self._texts[folder]).replace("\r\n", "\n")
                    self._patterns[folder] = Patterns(text.split("\n"))
                relative = path[len(join(folder, "")) :]
                if (
                    verdict := self._patterns[folder].verdict(relative, folder=is_folder)
                ) is not None:
                    return verdict
            if folder in self._repositories:
                break
        return False
