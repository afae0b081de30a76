"""Gives the code a Python that pip and uv can install into, with a read-only root.

`~/.local` becomes a virtual environment that also sees all that our own Python does. Its site
folder is Python's user site folder, so an interpreter that is running finds what lands there. No
variable redirects pip, so an environment that the code makes for itself works as anywhere else.
"""

from __future__ import annotations

import os
import site
import sys
from _frozen_importlib_external import PathFinder

from . import children, main, state

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..wire.channels import Channel

_VERSION = "{}.{}".format(*sys.version_info)
_PREFIX = f"{os.environ['HOME']}/.local"
_SITE = f"{_PREFIX}/lib/python{_VERSION}/site-packages"
_PYTHON = f"{_PREFIX}/bin/python"
_LENT_PIP = f"{_PREFIX}/lib/pip.zip"
_REAL_PYTHON = os.path.realpath(sys.executable)
_PIP_COMMAND = f"""\
#!{_PYTHON}
import runpy
runpy.run_module("pip", run_name="__main__", alter_sys=True)
"""


async def prepare(channel: Channel, request: dict[str, Any]) -> dict[str, Any]:
    """`sites` and `commands` are read-only folders, to search before the system's own."""
    theirs = [folder for folder in sys.path if folder.endswith("-packages")]
    _make_environment([*request["sites"], *theirs])

    # Every process is a fork of this one. The keeper's all exec, and it imports nothing of theirs.
    if "agent" not in state.setup:
        place = sys.path.index(theirs[0]) if theirs else len(sys.path)
        sys.path[place:place] = [_SITE, *request["sites"]]
    site.ENABLE_USER_SITE, site.USER_SITE = True, _SITE
    sys.executable = _PYTHON
    commands = [f"{_PREFIX}/bin", *request["commands"], *os.environ["PATH"].split(":")]
    os.environ["PATH"] = ":".join(dict.fromkeys(commands))
    children.discard_ready()
    return {
        "has_pip": PathFinder.find_spec("pip", [*sys.path, _SITE, *request["sites"]]) is not None
    }


async def add_pip(channel: Channel, request: dict[str, Any]) -> None:
    """The supervisor sends a zip of pip, or nothing if there is one here."""
    if archive := await state.gathered(channel):
        _write(_LENT_PIP, archive)
        _write(f"{_SITE}/_fumehood_pip.pth", os.fsencode(f"{_LENT_PIP}\n"))
    for name in ("pip", "pip3", f"pip{_VERSION}"):
        _write(f"{_PREFIX}/bin/{name}", os.fsencode(_PIP_COMMAND), 0o755)


async def preload(channel: Channel, request: dict[str, Any]) -> dict[str, Any]:
    for folder in request["sites"]:
        site.addsitedir(folder)
    failed = main.prepare(request["modules"])
    children.discard_ready()
    return {"failed": failed}


def _make_environment(inherited: list[str]) -> None:
    for folder in (_SITE, f"{_PREFIX}/bin"):
        os.makedirs(folder, exist_ok=True)
    for name in ("python", "python3", f"python{_VERSION}"):
        if not os.path.lexists(f"{_PREFIX}/bin/{name}"):
            os.symlink(_REAL_PYTHON, f"{_PREFIX}/bin/{name}")
    # To Python, all but "true" is false. pip refuses --user only for "false" itself.
    settings = (
        f"home = {os.path.dirname(_REAL_PYTHON)}\n"
        f"version = {sys.version.split()[0]}\n"
        "include-system-site-packages = no\n"
    )
    _write(f"{_PREFIX}/pyvenv.cfg", os.fsencode(settings))
    # The bare paths let pip hide these folders from a build. `addsitedir` reads their .pth files.
    lines = [*inherited, "import site; site.ENABLE_USER_SITE = True"]
    lines += [f"import site; site.addsitedir({folder!a})" for folder in inherited]
    _write(f"{_SITE}/_fumehood.pth", os.fsencode("\n".join(lines) + "\n"))


def _write(path: str, data: bytes, mode: int = 0o644) -> None:
    # The code may have put a pipe there, and opening that must not stop the guest.
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NONBLOCK
    with open(os.open(path, flags, mode), "wb") as file:
        file.write(data)
