"""Reads a Dockerfile into instructions, and refuses what cannot be built. No I/O.

Of the parsers on PyPI, one knows no heredocs, and the other is a Go library that is no longer kept.
"""

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from fumehood.builds import words
from fumehood.builds.words import Refused
from fumehood.images.work import BadImage, shown

LARGEST = 1 << 20
_MOST_INSTRUCTIONS = 2000
_FLAGS = {
    "FROM": ("platform",),
    "RUN": ("mount", "network"),
    "COPY": ("from", "chown", "chmod", "link"),
    "ADD": ("chown", "chmod", "link", "checksum"),
    "HEALTHCHECK": ("interval", "timeout", "start-period", "start-interval", "retries"),
    **dict.fromkeys(("ARG", "ENV", "WORKDIR", "USER", "SHELL", "CMD", "ENTRYPOINT"), ()),
    **dict.fromkeys(("LABEL", "MAINTAINER", "EXPOSE", "VOLUME", "STOPSIGNAL", "ONBUILD"), ()),
}
_DIRECTIVE = re.compile(r"#\s*(syntax|escape|check)\s*=\s*(\S.*)", re.IGNORECASE)
_OWN_SYNTAX = re.compile(r"(docker\.io/)?docker/dockerfile(-upstream)?([:@].*)?")
_HEREDOC = re.compile(r"\d*<<(-?)([^<]+)")


class Heredoc(NamedTuple):
    """A file that is written in the Dockerfile."""

    name: str
    expands: bool
    text: str
    source: str
    """As it was written, with its last line, for a shell to read."""


class Instruction(NamedTuple):
    """One step. Nothing in it has been expanded."""

    line: int
    word: str
    flags: list[tuple[str, str]]
    rest: str
    heredocs: dict[str, Heredoc]
    """By the word that opened each."""
    escape: str

    def __str__(self) -> str:
        flags = (f"--{name}={value}".removesuffix("=") for name, value in self.flags)
        # A URL may have a login or a token in it.
        rest = re.sub(r"(?<=://)[^/\s]*@|(?<=\S)\?\S+=\S+", "", self.rest[:1000])
        return shown(" ".join([self.word, *flags, rest]), 100)

    def flag(self, name: str) -> str:
        return dict(self.flags).get(name, "")

    def as_list(self) -> list[str] | None:
        """Its arguments, if they are written in JSON."""
        with suppress(ValueError, RecursionError):
            if isinstance(found := json.loads(self.rest), list):
                if not all(isinstance(it, str) for it in found):
                    raise Refused("a JSON list takes only strings; put each in double quotes")
                if re.search("[\0\ud800-\udfff]", "".join(found)):
                    raise Refused("its JSON has a NUL, or text that is not UTF-8; remove that")
                return found
        return None


class Failed(Exception):
    """`Refused`, with the line at which it happened, and what the step printed."""

    def __init__(self, line: int, cause: object, output: str = "") -> None:
        super().__init__(f"line {line}: {cause}")
        self.output = output


@contextmanager
def at_line(line: int) -> Iterator[None]:
    try:
        yield
    except (Refused, BadImage) as error:
        raise Failed(line, error, "\n".join(getattr(error, "__notes__", ()))) from None


def decoded(data: bytes) -> str:
    """Windows tools write UTF-16, a BOM and CRLF."""
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode(*(("utf-16", "replace") if is_wide else ("utf-8-sig", "surrogateescape")))
    return text.replace("\r\n" if "\n" in text else "\r", "\n")


def parse(text: str) -> list[Instruction]:
    lines = text.split("\n")
    escape = _escape(lines)
    numbered = enumerate(lines, 1)
    found: list[Instruction] = []
    for number, line in numbered:
        if _is_empty(line):
            continue
        with at_line(number):
            if len(found) >= _MOST_INSTRUCTIONS:
                raise Refused(f"it has over {_MOST_INSTRUCTIONS} instructions; join some")
            found.append(_instruction(number, _joined(line, numbered, escape), numbered, escape))
    return found


def _escape(lines: list[str]) -> str:
    escape = "\\"
    for number, line in enumerate(lines, 1):
        if not (directive := _DIRECTIVE.fullmatch(line.strip())):
            break
        name, value = directive[1].lower(), directive[2]
        if name == "syntax" and not _OWN_SYNTAX.fullmatch(value):
            raise Failed(number, f"the syntax {shown(value)} is not supported; remove the line")
        if name == "escape" and (escape := value) not in ("\\", "`"):
            raise Failed(number, "escape must be \\ or `")
    return escape


def _is_empty(line: str) -> bool:
    return line.lstrip()[:1] in ("", "#")


def _joined(line: str, lines: Iterator[tuple[int, str]], escape: str) -> str:
    parts = []
    while (bare := line.rstrip(" \t")).endswith(escape) and not bare.endswith(escape * 2):
        parts.append(bare[:-1])
        line = next((it for _, it in lines if not _is_empty(it)), "")
    return "".join([*parts, line]).strip()


def _instruction(
    number: int, text: str, lines: Iterator[tuple[int, str]], escape: str
) -> Instruction:
    if "\0" in text or len(text) > words.LONGEST:
        raise Refused("it has a NUL, or is over 128k; check that this is a Dockerfile")
    first, rest = (*text.split(None, 1), "", "")[:2]
    if (word := first.upper()) not in _FLAGS:
        raise Refused(f"{shown(first, 40)!r} is no instruction; check it, and the line before")
    flags = []
    for flag in words.split(rest, escape) if rest.startswith("--") else ():
        if not flag.startswith("--"):
            break
        name, _, value = flag[2:].partition("=")
        if name.lower() not in _FLAGS[word]:
            raise Refused(f"{word} --{shown(name, 40)} is not supported; leave it out")
        flags.append((name.lower(), value))
        rest = rest[len(flag) :].lstrip()
    if not rest:
        raise Refused(f"{word} has no argument; give one")
    found = Instruction(number, word, flags, rest, {}, escape)
    if word in ("RUN", "COPY", "ADD", "ONBUILD") and "<<" in rest and found.as_list() is None:
        for opener in _openers(rest):
            found.heredocs[opener] = _heredoc(opener, lines)
    return found


def _openers(text: str) -> Iterator[str]:
    """A space may follow the `<<`."""
    parts = iter(words.split(text, "\\"))
    for part in parts:
        whole = part + next(parts, "") if re.fullmatch(r"\d*<<-?", part) else part
        if _HEREDOC.fullmatch(whole):
            yield whole


def _heredoc(opener: str, lines: Iterator[tuple[int, str]]) -> Heredoc:
    written = opener.partition("<<")[2]
    strips, name = written.startswith("-"), re.sub(r"""["'\\]""", "", written.removeprefix("-"))
    source, kept = [], list[str]()
    for _, line in lines:
        source.append(line)
        if (line := line.lstrip("\t") if strips else line) == name:
            return Heredoc(
                name, written.removeprefix("-") == name, "".join(kept), "\n".join(source)
            )
        kept.append(f"{line}\n")
    raise Refused(f"the heredoc has no end; add a line with only {shown(name, 40)}")
