"""The rules of `.dockerignore`. No I/O.

A path is matched one name at a time, since one regular expression for a hostile pattern could
take for ever.
"""

import posixpath
import re
from fnmatch import translate
from typing import NamedTuple

from fumehood.builds.words import Refused

_MOST_PARTS = 2000

Pattern = re.Pattern[str]
Begun = frozenset[tuple[int, int]]


def pattern(name: str) -> Pattern:
    """For one name, with Go's wildcards."""

    def rewritten(found: re.Match[str]) -> str:
        if found[1]:
            return f"[{found[1]}]" if found[1] in "*?[" else found[1]
        return "[!"

    return re.compile(translate(re.sub(r"\\(.)|\[\^", rewritten, name)))


class Place(NamedTuple):
    """How the rules stand at one path."""

    rule: int
    """The last that matches it or a folder above. -1 for none."""
    begun: Begun
    """Each rule that may yet match below, and how many of its parts have matched."""


class Rules:
    """A later rule overrides an earlier one."""

    def __init__(self, text: str) -> None:
        self._keeps: list[bool] = []
        self._shared: dict[Begun, Begun] = {}
        self._parts: list[list[Pattern | None]] = []
        if (
            len(re.findall(r"(?m)^[^#\n]|/", text)) > _MOST_PARTS
            or max(map(len, text.split("\n"))) > 4096
        ):
            raise Refused(
                f".dockerignore has over {_MOST_PARTS:,} names, or a line over 4k; cut it"
            )
        for line in text.split("\n"):
            if line.startswith("#") or not (path := line.strip().removeprefix("!").strip()):
                continue
            # `**.log` is every name that ends so, and `logs/**` is not `logs` itself.
            path = re.sub(r"^\*\*(?=[^/*])", "**/*", posixpath.normpath(path).lstrip("/"))
            parts = re.sub(r"(^|/)\*\*$", r"\1*", path).split("/")
            self._keeps.append(line.strip().startswith("!"))
            self._parts.append([None if it == "**" else pattern(it) for it in parts])
        self.top = Place(-1, self._closed({(rule, 0) for rule in range(len(self._parts))}))

    def below(self, place: Place, name: str) -> Place:
        last, begun = place.rule, set()
        for rule, at in place.begun:
            if (part := self._parts[rule][at]) is None:
                begun.add((rule, at))
            elif part.match(name):
                if at + 1 < len(self._parts[rule]):
                    begun.add((rule, at + 1))
                else:
                    last = max(last, rule)
        return Place(last, self._closed({it for it in begun if it[0] > last}))

    def keeps(self, place: Place) -> bool:
        return place.rule < 0 or self._keeps[place.rule]

    def may_keep_below(self, place: Place) -> bool:
        return any(self._keeps[rule] for rule, _ in place.begun)

    def _closed(self, begun: set[tuple[int, int]]) -> Begun:
        """`**` also matches no name at all."""
        for rule, at in list(begun):
            while self._parts[rule][at] is None and (rule, at := at + 1) not in begun:
                begun.add((rule, at))
        return self._shared.setdefault(frozenset(begun), frozenset(begun))
