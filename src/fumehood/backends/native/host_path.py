"""Where the workspace lies inside: at its path on the host, unless the sandbox needs that place.

Virtual environments, editable installs and compile databases then hold paths that are true on both
sides. /workspace is a link to it.
"""

import os

from fumehood.backends.base import WORKSPACE
from fumehood.backends.native import toolchains, view
from fumehood.backends.native.confine import FALLBACK, HOME
from fumehood.errors import ConfigError
from fumehood.options import Options
from fumehood.options.mounts import PACKAGE_FOLDERS
from fumehood.options.python import ours

_TAKEN = (WORKSPACE, HOME, FALLBACK, "/proc", "/sys", "/dev", *PACKAGE_FOLDERS.values())
_NEEDED = ("/tmp", "/var/tmp", "/run", "/usr/bin", "/usr/lib", "/usr/local/bin")


def of(options: Options) -> str | None:
    """None if it stays at /workspace."""
    if not options.workspace:
        return None
    path = os.path.realpath(options.workspace)
    users = filter(None, (options.agent_user, options.account))
    taken = [*_TAKEN, *(f"/home/{it}" for it in users)]
    taken += [str(it.target) for it in options.mounts if not _holds(WORKSPACE, str(it.target))]
    needed = [*_NEEDED, (options.python or ours()).stdlib]  # The guest loads from that.
    if any(_holds(path, it) for it in (*taken, *needed)) or any(_holds(it, path) for it in taken):
        # Only at its own path does the workspace cover the host's folder, withheld files and all.
        if not options.image and any(_holds(it, path) for it in _program_folders(options)):
            raise ConfigError(
                f"the workspace {path!r} lies among the programs that a sandbox sees, and cannot"
                " keep that path inside; give each mount a target apart from it, or move it"
            )
        return None
    return path


def runs(options: Options, program: str) -> bool:
    """Whether this program of the host's is there inside, and the workspace at its own path."""
    if options.image or not of(options):
        return False
    real, shown = os.path.realpath(program), _program_folders(options)
    shown += toolchains.find("").shown if options.toolchains is not False else ()
    return any(_holds(os.path.realpath(it), real) for it in shown)


def _program_folders(options: Options) -> list[str]:
    tops = (*view.SYSTEM_PREFIXES, *(options.python or ours()).prefixes)
    return [os.path.realpath(it) for top in tops for it in view.programs_of(top)]


def _holds(folder: str, path: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")
