"""Ordinary programs, of the kind agents write, work under the default hardening.

Each file in corpus/ is one program. Its `prints:` comments give its whole output.
"""

import re
from pathlib import Path

import pytest

import fumehood

PROGRAMS = sorted(path for path in Path(__file__).with_name("corpus").iterdir() if path.is_file())
LANGUAGES = {".py": "python", ".js": "javascript", ".sh": "bash"}


@pytest.fixture(scope="module")
def box(rich_options):
    with fumehood.Sandbox(**rich_options) as box:
        yield box


def check(box, path):
    code = path.read_text(encoding="utf-8")
    expected = re.findall(r"^(?:#|//) prints: (.*)$", code, re.MULTILINE)
    assert expected, f"{path.name} does not say what it prints"
    if path.suffix == ".sh":
        code = f"set -eo pipefail; {code}"
    assert box.exec("find /workspace -mindepth 1 -delete").ok
    result = box.exec(fumehood.Script(code, language=LANGUAGES[path.suffix]), timeout=100)
    assert (result.exit_code, result.stdout.splitlines()) == (0, expected), result.stderr


@pytest.mark.backends("native", "docker", "gvisor")
@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.name)
def test_program(box, path):
    check(box, path)


@pytest.mark.slow
@pytest.mark.backends("gvisor")
@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.name)
def test_program_under_gvisor(box, path):
    check(box, path)


def test_the_corpus_is_large_and_covers_each_language():
    assert len(PROGRAMS) >= 60
    assert {path.suffix for path in PROGRAMS} == LANGUAGES.keys()
