"""An installed fumehood works far from the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

CHECKOUT = Path(__file__).parents[2]
THIRD_PARTY = """
from fumehood.backends.native.backend import NativeBackend
from fumehood.errors import ConfigError

class B(NativeBackend):
    async def create(self, options):
        if options.idle_timeout:
            raise ConfigError("the other back end cannot honour 'idle_timeout'")
        return await super().create(options)
"""


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a new repository, so that changes not yet committed are tested too."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("src", "tests"):
        shutil.copytree(CHECKOUT / name, folder / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        run(*git, *arguments, cwd=folder)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.backends("native", "docker")
def test_an_install_runs_code_on_each_back_end(source, repository, tmp_path):
    pip = [sys.executable, "-m", "pip"]
    requirement = f"git+{repository.as_uri()}"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", repository, cwd=tmp_path)
        (requirement,) = tmp_path.glob("fumehood-*-py3-none-any.whl")
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    run(*pip, "--python", "venv/bin/python", "install", requirement, cwd=tmp_path)

    (package,) = tmp_path.glob("venv/lib/*/site-packages/fumehood")
    assert (package / "py.typed").exists()
    assert (package / "server/console/static/vendor/xterm.mjs").exists()
    assert list(package.parent.glob("fumehood-*.dist-info/licenses/LICENSE"))
    for backend in ("native", "docker"):
        command = ["venv/bin/fumehood", "run", "--backend", backend, "-c", "print(6 * 7)"]
        assert run(*command, cwd=tmp_path) == "42\n"


@pytest.mark.backends("native")
def test_a_third_partys_back_end_runs_the_shipped_suite(repository, tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    pip = [sys.executable, "-m", "pip", "--python", "venv/bin/python"]
    run(*pip, "install", f"{repository}[suite]", cwd=tmp_path)
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    (site / "other.py").write_text(THIRD_PARTY)
    (site / "other-1.dist-info").mkdir()
    (site / "other-1.dist-info/METADATA").write_text("Name: other\nVersion: 1\n")
    (site / "other-1.dist-info/entry_points.txt").write_text("[fumehood.backends]\nother=other:B")
    check = ["venv/bin/fumehood", "check", "--backend", "other", "--suite"]
    printed = run(*check, "--", "-k", "test_processes or test_expiry", cwd=tmp_path)
    assert re.search(r"\b\d\d passed", printed), printed
    assert printed.count("back end cannot honour") == 1
