"""Where fumehood keeps things on the host. `FUMEHOOD_HOME` moves all state and caches."""

from __future__ import annotations

import os

from fumehood.errors import ConfigError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pathlib import Path


def state_folder() -> Path:
    """The folder for what must not be lost. It is made on demand, private to this user."""
    return _private_folder("state")


def cache_folder() -> Path:
    """The folder for what can be made again. It is made on demand, private to this user."""
    return _private_folder("cache")


def _private_folder(kind: str) -> Path:
    from pathlib import Path

    if home := os.environ.get("FUMEHOOD_HOME"):
        folder = Path(os.path.abspath(os.path.expanduser(home)), kind)
    else:
        from platformdirs import PlatformDirs

        folders = PlatformDirs("fumehood", appauthor=False)
        folder = folders.user_state_path if kind == "state" else folders.user_cache_path
    remedy = "set FUMEHOOD_HOME to a folder of your own"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        found = folder.stat()
        if os.name == "posix":
            # Whoever can write here could plant an image or a policy.
            if found.st_uid != os.geteuid():
                raise ConfigError(f"{str(folder)!r} belongs to another user; {remedy}")
            if found.st_mode & 0o077:
                folder.chmod(0o700)
    except OSError as error:
        raise ConfigError(
            f"cannot use {str(folder)!r} as the {kind} folder: {error.strerror}; {remedy}"
        ) from error
    return folder
