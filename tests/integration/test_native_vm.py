"""The native back end on cgroup v2, in an emulated machine."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/test-in-vm"


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.skipif(
    not (shutil.which("apt-get") and os.geteuid() == 0 and os.uname().machine == "x86_64"),
    reason="needs root on Debian or Ubuntu, on x86-64",
)
@pytest.mark.parametrize("setting", ["session", "root"])
def test_containment_holds_with_a_delegated_cgroup(setting):
    # Root's own tests would double the time. The script runs them by default.
    command = [SCRIPT, setting, "--", "tests/containment", "--ignore-glob=*/test_root.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
