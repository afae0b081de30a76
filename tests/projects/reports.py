"""What each test did, from a test runner's output, and where two runs differ."""

import re
from collections import Counter
from fnmatch import fnmatchcase
from typing import NamedTuple
from xml.etree import ElementTree

PASSED, FAILED, SKIPPED, MISSING = "passed", "failed", "skipped", "missing"
_LINES = {
    "automake": r"^(?P<word>PASS|FAIL|SKIP|XFAIL|XPASS|ERROR): (?P<name>\S+\.\w+)$",
    "cargo": r"^test (?P<name>.+) \.\.\. (?P<word>ok|FAILED|ignored)",
    "go": r"^\s*--- (?P<word>PASS|FAIL|SKIP): (?P<name>\S+)",
    "redis": r"^\[(?P<word>ok|err|skip|ignore)\]: (?P<name>.+?)(?: \(\d+ ms\)| in tests/\S+)?$",
}
_WORDS = dict.fromkeys(("PASS", "XFAIL", "ok"), PASSED)
_WORDS |= dict.fromkeys(("SKIP", "ignored", "skip", "ignore"), SKIPPED)


def read(form, text):
    """Each test's outcome. Tests that share a name are told apart by their order."""
    tests = _junit(text) if form == "junit" else _tap(text) if form == "tap" else _lines(form, text)
    seen, outcomes = Counter(), {}
    for name, outcome in tests:
        seen[name] += 1
        outcomes[name if seen[name] == 1 else f"{name} #{seen[name]}"] = outcome
    return outcomes


def _lines(form, text):
    for found in re.finditer(_LINES[form], text, re.MULTILINE):
        yield found["name"], _WORDS.get(found["word"], FAILED)


def _tap(text):
    """A test goes by its number, since its text may hold a path or a time."""
    file = ""
    for line in text.splitlines():
        if line.startswith("== "):
            file = line[3:] + " "
        elif found := re.match(r"(not )?ok (\d+)(.*# skip)?", line, re.IGNORECASE):
            yield file + found[2], FAILED if found[1] else SKIPPED if found[3] else PASSED


def _junit(text):
    """There may be several documents, one after another."""
    for case in ElementTree.fromstring(f"<all>{re.sub(r'<[?]xml.*?>', '', text)}</all>").iter(
        "testcase"
    ):
        tags = {child.tag for child in case}
        outcome = (
            FAILED if tags & {"failure", "error"} else SKIPPED if "skipped" in tags else PASSED
        )
        if case.get("name"):  # CPython gives none where a subtest fails. It counts as missing.
            yield ".".join(filter(None, (case.get("classname"), case.get("name")))), outcome


class Comparison(NamedTuple):
    tests: int
    """Those that ran on either side. One that both sides skip shows nothing."""
    differences: dict[str, str]
    faults: list[str]


def compare(project, outside, inside):
    ran = {
        name for side in (outside, inside) for name, outcome in side.items() if outcome != SKIPPED
    }
    differences, faults = {}, []
    for name in sorted(ran):
        there, here = outside.get(name, MISSING), inside.get(name, MISSING)
        if there != here:
            listed = project.get("differences", {}).items()
            cause = next((why for why, names in listed if _among(name, names)), None)
            differences[name] = cause
            if cause is None:
                faults.append(f"{name}: {there} outside, {here} inside")
    # Or a build that fails on both sides would agree.
    if (passed := list(outside.values()).count(PASSED)) < project["passes"]:
        faults.append(f"only {passed} tests pass outside, of the {project['passes']} expected")
    return Comparison(len(ran), differences, faults)


def _among(name, patterns):
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)
