"""Folders that a tool remakes, which a review lists as one line.

No single file marks one, or code could plant that file among its work to fold it all away.
"""

from collections.abc import Collection

REASON = "a tool remakes this folder, so it is copied out only when named"

_NAMES = """node_modules bower_components __pycache__ __pypackages__ .pytest_cache .mypy_cache
    .ruff_cache .hypothesis .ipynb_checkpoints .tox .nox .eggs .pixi .gradle .terraform .turbo
    .parcel-cache .pnpm-store .ccache .zig-cache .dart_tool .stack-work .venv"""
_IN_ENVIRONMENT = """pyvenv.cfg bin lib lib64 include share etc man src .gitignore .lock
    CACHEDIR.TAG"""
_ALWAYS = frozenset(_NAMES.split())
_ENVIRONMENT = frozenset(_IN_ENVIRONMENT.split())


def is_remade(path: str, files: Collection[str], folders: Collection[str]) -> bool:
    """`files` and `folders` are the names in it."""
    name = path.rpartition("/")[2]
    if name == "target":
        return "CACHEDIR.TAG" in files and ".rustc_info.json" in files
    if name in _ALWAYS:
        return True
    is_environment = "pyvenv.cfg" in files and "bin" in folders and "lib" in folders
    return is_environment and _ENVIRONMENT.issuperset((*files, *folders))
