"""What an image's WORKDIR and ENV mean in a sandbox, on every back end. No I/O."""

import posixpath
from collections.abc import Mapping

from fumehood.backends.base import WORKSPACE
from fumehood.backends.text import one_line
from fumehood.errors import ConfigError, PolicyDenied
from fumehood.options import Options

_SEARCH_PATHS = (
    *("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "LD_AUDIT"),
    *("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "PYTHONPYCACHEPREFIX"),
)


def seeded(options: Options) -> list[str]:
    """The sandbox's own folders that start with the image's files, as under `docker run`."""
    if options.image is None or options.readonly_root or options.step_layers is not None:
        return []
    is_new = not (options.workspace or options.snapshot or options.storage_exists)
    return ["/tmp", *[WORKSPACE] * is_new]


def workdir(given: str | None, home: str, options: Options) -> str | None:
    """None where the image says nothing, or names a folder that the sandbox's own ones hide."""
    path = _absolute(given or "", "/")
    own = () if seeded(options) else (WORKSPACE, "/tmp")
    hidden = tuple(f"{folder}/" for folder in (*own, "/dev", home))
    return None if path == "/" or path.startswith(hidden) else path


def variables(options: Options) -> dict[str, str]:
    """What the code's differ in from the guest's: a root that can write its home folder uses it."""
    is_root = (options.user or "").partition(":")[0] in ("root", "0")
    return {"HOME": "/root"} if is_root and not options.readonly_root else {}


def open_search_path(
    variables: Mapping[str, str], options: Options, *writable: str, start: str = WORKSPACE
) -> str | None:
    """Describe a place where the image makes the guest look for code, and the code can write.

    The guest starts in `start`. `writable` adds to the folders that every back end has.
    """
    writable += (WORKSPACE, "/tmp", "/dev/shm")
    writable += tuple(bind.target for bind in options.binds if bind.writable)
    for variable in filter(variables.get, _SEARCH_PATHS):
        entries = variables[variable]
        if variable == "LD_PRELOAD":  # The loader takes these separators too.
            entries = entries.replace(" ", ":")
        elif variable == "LD_LIBRARY_PATH":
            entries = entries.replace(";", ":")
        for entry in entries.split(":"):
            path = _absolute(entry, start)
            if any(f"{path}/".startswith(f"{folder}/") for folder in writable):
                return f"{one_line(path)} in {variable}"
    return None


def unfit_for_agent(name: str, found: str) -> ConfigError:
    """`found` is what `open_search_path` gave."""
    return ConfigError(
        f"`agent_user` cannot go with the image {name}: it has {found}, where the agent "
        "could plant code for the guest; take that out of the image, and give it in `env`"
    )


def require_named_grant(options: Options, backend: str) -> None:
    """For a back end that has its images pulled by others, with logins that we cannot withhold."""
    from fumehood.images import sources

    if sources.admit(options):
        raise PolicyDenied(
            f"on {backend} a key may use only images that its grant names; ask the server's"
            " operator for one (`fumehood keys create --grant image=NAME`)"
        )


def _absolute(path: str, start: str) -> str:
    return "/" + posixpath.normpath(posixpath.join(start, path)).lstrip("/")
