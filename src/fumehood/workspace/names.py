"""Which paths may be written on the host, allowing for file systems that fold names together."""

import re
import unicodedata
from collections.abc import Collection

SCRATCH_NAME = ".fumehood-apply.tmp"
MAX_NAME = 255
MAX_PATH = 3072

# HFS+ passes over these letters. NTFS drops a stream's name, and dots and spaces at the end.
_UNSEEN = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")
_GIT = re.compile(r"(?:^|/)(?:\.git|git~\d+)(?:/|\Z)")
_GIT_SETTING = re.compile(r"config|hooks/[^/]+")

REMADE = "a tool remakes this folder, so it is copied out only when named"

_NAMES = """node_modules bower_components __pycache__ __pypackages__ .pytest_cache .mypy_cache
    .ruff_cache .hypothesis .ipynb_checkpoints .tox .nox .eggs .pixi .gradle .terraform .turbo
    .parcel-cache .pnpm-store .ccache .zig-cache .dart_tool .stack-work .venv
    .aider.tags.cache.v4"""
_IN_ENVIRONMENT = """pyvenv.cfg bin lib lib64 include share etc man src .gitignore .lock
    CACHEDIR.TAG"""
_ALWAYS = frozenset(_NAMES.split())
_ENVIRONMENT = frozenset(_IN_ENVIRONMENT.split())


def folded(path: str) -> str:
    """One spelling for all that macOS or Windows could take for the same path."""
    if not path.isascii():
        path = unicodedata.normalize("NFKC", _UNSEEN.sub("", path))
    parts = path.casefold().replace("\\", "/").split("/")
    return "/".join(part.partition(":")[0].rstrip(". ") for part in parts)


def in_git(path: str) -> bool:
    """Whether `path` is, or is in, a .git under any spelling."""
    return _GIT.search(folded(path)) is not None


def inside_git(path: str) -> str | None:
    """What follows the first folder spelled exactly .git, if there is one."""
    _, found, rest = f"/{path}".partition("/.git/")
    return rest if found else None


def is_git_setting(path: str) -> bool:
    """Whether `path` is a repository's config or one of its hooks: all of .git that can change."""
    rest = inside_git(path)
    if rest is None or not _GIT_SETTING.fullmatch(rest) or "\\" in rest:
        return False
    return not in_git(path.removesuffix(f".git/{rest}")) and not rest.endswith(".sample")


def is_name(name: str) -> bool:
    return name not in ("", ".", "..") and "/" not in name and "\0" not in name


def refusal(path: str) -> str | None:
    """Why `path` is never written, even when named."""
    parts = path.replace("\\", "/").split("/")
    if ".." in parts or not all(map(is_name, path.split("/"))):
        return "it could lead out of the folder"
    if in_git(path) and not is_git_setting(path):
        return "it is one of git's own files"
    if SCRATCH_NAME in folded(path).split("/"):
        return "fumehood uses that name"
    return None


# Folders that a tool remakes, which a review lists as one line.
#
# No single file marks one, or code could plant that file among its work to fold it all away.


def is_remade(path: str, files: Collection[str], folders: Collection[str]) -> bool:
    """`files` and `folders` are the names in it."""
    name = path.rpartition("/")[2]
    if name == "target":
        return "CACHEDIR.TAG" in files and ".rustc_info.json" in files
    if name in _ALWAYS:
        return True
    is_environment = "pyvenv.cfg" in files and "bin" in folders and "lib" in folders
    return is_environment and _ENVIRONMENT.issuperset((*files, *folders))
