"""Fixtures with which root runs fumehood as an ordinary user."""

import os
import re
import shutil
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path

import pytest

import fumehood

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as other users")
NOBODY = 65534


def files_required_by(name):
    names = [name]
    for each in names:
        for line in metadata.requires(each) or ():
            required = re.match(r"[\w.-]+", line)[0]
            installed = next(metadata.distributions(name=required), None)
            if "extra" not in line and installed and required not in names:
                names.append(required)
                yield from (
                    file for file in installed.files if not {"..", "__pycache__"} & set(file.parts)
                )


@pytest.fixture(scope="module")
def installed():
    """A virtual environment under /tmp that every user can read, on the system's Python."""
    system = "/usr/bin/python3"
    if subprocess.run([system, "-c", "import tomllib"], capture_output=True).returncode:
        pytest.skip(f"{system} is older than 3.11")
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        subprocess.run([system, "-m", "venv", "--without-pip", f"{folder}/venv"], check=True)
        (site,) = Path(folder).glob("venv/lib/*/site-packages")
        shutil.copytree(Path(fumehood.__file__).parent, site / "fumehood")
        for file in files_required_by("fumehood"):
            (site / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file.locate(), site / file)
        Path(folder, "venv/beside-the-python").write_text("secret")
        yield Path(folder)


SUBORDINATE = 1_800_000_000


def with_subordinate_ids(as_nobody):
    """The same, with a range in an /etc/subuid and /etc/subgid that only this process sees."""
    home = as_nobody["cwd"]
    (home / "subids").write_text(f"nobody:{SUBORDINATE}:65536\n")
    (home / "python").write_text(
        f"""#!/bin/sh
        exec unshare --mount sh -ec '
            for table in subuid subgid; do mount --bind {home}/subids /etc/$table; done
            exec setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups "$0" "$@"
        ' {as_nobody["python"]} "$@"
        """
    )
    (home / "python").chmod(0o755)
    return {"python": str(home / "python"), "cwd": home, "env": as_nobody["env"]}


@pytest.fixture
def as_nobody(installed):
    home = Path(tempfile.mkdtemp(dir=installed))
    os.chown(home, NOBODY, NOBODY)
    return {
        "python": str(installed / "venv/bin/python"),
        "user": NOBODY,
        "group": NOBODY,
        "extra_groups": [],
        "cwd": home,
        "env": {"HOME": str(home), "DOCKER_HOST": f"unix://{home}/no-engine"},
    }
