"""The comparison behind scripts/test-projects can fail."""

import pytest
from projects import reports

JUNIT = """<?xml version="1.0"?><testsuite><testcase name="a"/></testsuite>
<?xml version="1.0"?><testsuite><testcase name="b"><error/></testcase>
<testcase name="c"><skipped/></testcase></testsuite>"""
TEXTS = {
    "automake": "PASS: a.sh\nFAIL: b.sh\nSKIP: c.sh\n",
    "cargo": "test a ... ok\ntest b ... FAILED\ntest c ... ignored\ntest result: ok.\n",
    "go": "--- PASS: a (0.0s)\n    --- FAIL: a/b (0.0s)\n--- SKIP: c (0.0s)\n",
    "junit": JUNIT,
    "redis": "[ok]: a (3 ms)\n[err]: b in tests/b.tcl\n[ignore]: c\n",
    "tap": "== x\nok 1 a\nnot ok 2 b\n== y\nok 1 # SKIP c\n",
}


@pytest.mark.parametrize("form", TEXTS)
def test_each_form_of_report_is_read(form):
    assert list(reports.read(form, TEXTS[form]).values()) == ["passed", "failed", "skipped"]


def test_a_difference_is_a_fault_unless_a_protection_is_listed_for_it():
    outside = dict.fromkeys(("same", "listed", "broken", "lost"), "passed") | {"idle": "skipped"}
    inside = {"same": "passed", "listed": "failed", "broken": "skipped", "idle": "skipped"}
    found = reports.compare({"passes": 4, "differences": {"why": ["list*"]}}, outside, inside)
    assert (found.tests, found.differences) == (4, {"listed": "why", "broken": None, "lost": None})
    assert [fault.partition(":")[0] for fault in found.faults] == ["broken", "lost"]


def test_a_build_that_fails_on_both_sides_is_a_fault():
    assert reports.compare({"passes": 1}, {}, {}).faults
