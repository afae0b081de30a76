"""The native back end, whatever path its Python was started by."""

import os
import sys

import pytest
from support import python_process

pytestmark = pytest.mark.backends("native")


def test_a_python_started_through_a_parent_folder_works(tmp_path):
    code = "import fumehood; print(fumehood.run('print(42)', backend='native').stdout, end='')"
    python = os.path.relpath(sys.executable, tmp_path.resolve())
    # From 3.14, Python itself warns of such a path.
    assert python_process(code, python=python, cwd=tmp_path).communicate()[0] == "42\n"
