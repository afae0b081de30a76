"""The process that cleans up after an owner that was killed."""

import subprocess
import sys

OWNER = """
import os, sys
from fumehood.backends.watchdog import Watchdog
from fumehood.workspace import git_traces
for name in ("contextlib", "msvcrt", "fumehood"):
    with open(f"{name}.py", "w") as planted:
        planted.write(f"open({os.path.abspath('ran')!r}, 'w')")
Watchdog(git_traces.tidy, os.getcwd(), keep=[os.dup(1)])
os._exit(0)
"""


def test_it_imports_nothing_from_the_owners_project(tmp_path):
    (tmp_path / "owner.py").write_text(OWNER)
    (left := tmp_path / "fumehood-config-0").touch()
    # The watchdog holds the output open, so this waits for it too.
    subprocess.run([sys.executable, "owner.py"], cwd=tmp_path, stdout=subprocess.PIPE, check=True)
    assert not (tmp_path / "ran").exists()
    assert not left.exists()
