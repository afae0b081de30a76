"""A Dockerfile's quotes and variables. No I/O."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase

LONGEST = 128 << 10  # The most that exec takes in one argument or variable.
_LONGEST_TRIMMED = 1024
_DEEPEST = 32
_NAME = re.compile(r"\d+|[@*#?$!-]|\w+")
_OPERATOR = re.compile(r":?[-+?]|##?|%%?|//?")


class Refused(Exception):
    """The Dockerfile cannot be built. The message reads on from its name and line."""


def split(text: str, escape: str) -> list[str]:
    """At spaces outside quotes. Each word keeps its quotes."""
    mark = re.escape(escape)
    part = rf"""{mark}.|'[^']*+'?|"(?:{mark}.|[^"])*+"?|\S"""
    return re.findall(rf"(?:{part})++", text, re.DOTALL)


def expand(text: str, variables: Mapping[str, str], escape: str, *, quotes: bool = True) -> str:
    """Without `quotes`, as in a heredoc, those are text like any other."""
    return _Reader(text, variables, escape, quotes).until("", 0)


class _Reader:
    def __init__(self, text: str, variables: Mapping[str, str], escape: str, quotes: bool) -> None:
        self._text, self._variables, self._escape, self._quotes = text, variables, escape, quotes
        self._at = self._added = 0

    def until(self, ends: str, depth: int) -> str:
        """Reads past the first of `ends`."""
        if depth > _DEEPEST:
            raise Refused(f"variables are nested more than {_DEEPEST} deep; use several ARGs")
        parts = []
        while (char := self._take()) and char not in ends:
            if char == "$":
                parts.append(value := self._variable(depth))
                self._added += len(value)
                if self._added > LONGEST:
                    raise Refused("its variables expand past 128k; keep such data in a file")
            elif char == self._escape:
                kept = ends == '"' and self._text[self._at : self._at + 1] not in f'"${char}'
                parts.append(char if kept else self._take())
            elif char == '"' and self._quotes:
                parts.append(self.until('"', depth + 1))
            elif char == "'" and self._quotes and ends != '"':
                if (end := self._text.find("'", self._at)) < 0:
                    raise Refused("a ' is not closed; close it")
                parts.append(self._text[self._at : end])
                self._at = end + 1
            else:
                parts.append(char)
        if ends and not char:
            raise Refused(f"a {ends[-1]} is missing; add it")
        return "".join(parts)

    def _variable(self, depth: int) -> str:
        if not self._text.startswith("{", self._at):
            name = self._match(_NAME)
            return self._variables.get(name, "") if name else "$"
        self._at += 1
        name, operator = self._match(_NAME), self._match(_OPERATOR)
        value = self._variables.get(name, "")
        if not name or not (operator or self._take() == "}"):
            raise Refused("this ${...} is not valid; write ${NAME} or ${NAME:-DEFAULT}")
        if not operator:
            return value
        word = self.until("/}" if operator[0] == "/" else "}", depth + 1)
        if operator[0] == "/":
            new = self.until("}", depth + 1) if self._text[self._at - 1] == "/" else ""
            if not word or "*" in word or "?" in word or value.count(word) * len(new) > LONGEST:
                raise Refused("${NAME/OLD/NEW} takes only short, plain text; do that in a RUN")
            return value.replace(word, new, -1 if operator == "//" else 1)
        if operator[0] in "#%":
            return _trimmed(value, operator, word)
        is_set = bool(value) if operator[0] == ":" else name in self._variables
        if operator[-1] == "?" and not is_set:
            raise Refused(f"{name} is not set ({word[:200] or 'it is required'}); give it a value")
        if operator[-1] == "+":
            return word if is_set else ""
        return value if is_set else word

    def _take(self) -> str:
        self._at += 1
        return self._text[self._at - 1 : self._at]

    def _match(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self._text, self._at)
        self._at = found.end() if found else self._at
        return found[0] if found else ""


def _trimmed(value: str, operator: str, pattern: str) -> str:
    if len(value + pattern) > _LONGEST_TRIMMED:
        raise Refused(f"${{NAME{operator}...}} takes at most 1k; do that in a RUN")
    pattern, cuts = pattern.replace("[", "[[]"), range(len(value) + 1)
    for cut in cuts if operator in ("#", "%%") else reversed(cuts):
        head, tail = value[:cut], value[cut:]
        if fnmatchcase(head if operator[0] == "#" else tail, pattern):
            return tail if operator[0] == "#" else head
    return value
