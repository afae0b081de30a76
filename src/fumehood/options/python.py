"""Which of the host's Pythons a sandbox with no image runs on."""

import os
import site
import sys
from typing import Any, NamedTuple


class HostPython(NamedTuple):
    """Where one Python of the host is installed."""

    executable: str
    version: str
    prefixes: tuple[str, ...]
    library_path: str
    """What LD_LIBRARY_PATH must have for it to start."""
    base: str
    """The real program, outside any virtual environment."""
    stdlib: str
    extensions: str
    sites: str
    """Every folder of installed packages that it searches, joined with colons."""
    python_path: str
    """Those of them that PYTHONPATH names."""
    user_site: str
    """The one that `pip install --user` fills."""
    search_path: str
    """Its user's PATH, which says which of their toolchains come first."""


def ours() -> HostPython:
    executable = sys.executable
    if "/../" in executable:  # Its path passes through a folder that a sandbox will not see.
        folder, name = os.path.split(executable)
        executable = os.path.join(os.path.realpath(folder), name)
    libraries = f"{sys.base_prefix}/lib"
    sites = [it for it in sys.path if it.endswith(("/site-packages", "/dist-packages"))]
    named = [os.path.abspath(it) for it in os.environ.get("PYTHONPATH", "").split(":")]
    return HostPython(
        executable,
        sys.version,
        tuple(sorted({sys.prefix, sys.exec_prefix, sys.base_prefix, sys.base_exec_prefix})),
        libraries if libraries in os.environ.get("LD_LIBRARY_PATH", "").split(":") else "",
        os.path.realpath(getattr(sys, "_base_executable", sys.executable)),
        os.path.dirname(os.__file__),
        next((path for path in sys.path if path.endswith("/lib-dynload")), ""),
        ":".join(sites),
        ":".join(it for it in sites if it in named),
        next((it for it in sites if it == site.USER_SITE), ""),
        os.environ.get("PATH", ""),
    )


def from_json(found: Any) -> HostPython | None:
    """None unless it has the right form."""
    if not isinstance(found, dict) or set(found) != set(HostPython._fields):
        return None
    prefixes, rest = found["prefixes"], [found[name] for name in found if name != "prefixes"]
    if not isinstance(prefixes, list) or not all(isinstance(it, str) for it in (*prefixes, *rest)):
        return None
    return HostPython(**{**found, "prefixes": tuple(prefixes)})
