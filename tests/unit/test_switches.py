"""The table of scripts/switch-off still fits the source and the tests."""

import tomllib
from pathlib import Path

TESTS = Path(__file__).parent.parent
GROUPS = tomllib.loads((TESTS / "switches.toml").read_text())
SWITCHES = {f"{group}.{name}": it for group in GROUPS for name, it in GROUPS[group].items()}


def test_each_switch_changes_one_place():
    counts = {
        name: (TESTS.parent / "src/fumehood" / it["file"]).read_text().count(it["text"])
        for name, it in SWITCHES.items()
    }
    assert len(counts) > 100
    assert {name: count for name, count in counts.items() if count != 1} == {}


def test_the_manual_lists_each_file_of_a_boundary_that_has_a_switch():
    page = (TESTS.parent / "docs/internals/architecture.md").read_text()
    parts = ("backends/", "firewall/", "guest/", "shared/", "wire/")
    files = {it["file"] for it in SWITCHES.values() if it["file"].startswith(parts)}
    # These guard a provider's key, and a snapshot's consistency.
    others = {"backends/providers/api.py", "backends/providers/settings.py", "guest/standstill.py"}
    assert {it for it in files if f"| `{it}` |" not in page} == others


def test_each_switch_names_a_test():
    def exists(test):
        file, _, name = test.partition("[")[0].partition("::")
        return f"def {name}(" in (TESTS / file).read_text()

    assert [name for name, it in SWITCHES.items() if not exists(it["test"])] == []
