"""The user's compilers and runtimes, from a fixed table.

Only program folders are shown. Beside them lie tokens (`etc/npmrc`, `conda-meta`, Maven's `conf`)
and sockets, which would work through a read-only mount. Caches go to the sandbox's own home.
"""

import os
from contextlib import suppress
from typing import NamedTuple

from fumehood.backends.native import host_python, view
from fumehood.errors import BackendUnavailable

_CONDAS = "~/miniconda3 ~/anaconda3 ~/miniforge3 ~/mambaforge ~/micromamba ~/.conda /opt/conda"
# Of each of these, the program folders and `_ALSO`.
_PREFIXES = f"""
    ~/.nvm/versions/node/* ~/.pyenv/versions/* ~/.sdkman/candidates/*/* ~/sdk/go* /usr/local/go
    ~/.local/share/uv/python/* ~/.local/share/uv/tools/* ~/.local/share/mise/installs/*/*
    {_CONDAS} {" ".join(f"{it}/envs/*" for it in _CONDAS.split())}
"""
# Applications and private code lie here too, so only those count whose programs are on PATH.
_IF_ON_PATH = "/opt/*"
# What Go, Maven, a JDK and conda keep outside the usual folders, by a file that tells which it is.
_ALSO = {
    "bin/gofmt": "api go.env pkg src VERSION",
    "bin/mvn": "boot conf/logging",
    "bin/java": "conf/security conf/*.properties jmods release",
    "conda-meta": "ssl/cacert.pem ssl/cert.pem *-conda-linux-gnu",
}
# Without `update-hashes`, rustup tries to make it, and runs no tool.
_WHOLE = """
    ~/.cargo/bin ~/.rustup/toolchains ~/.rustup/settings.toml ~/.rustup/update-hashes ~/go/bin
    /usr/local/cargo/bin /usr/local/rustup/toolchains /usr/local/rustup/settings.toml
    /usr/local/rustup/update-hashes
    ~/.pyenv/bin ~/.pyenv/libexec ~/.pyenv/pyenv.d ~/.pyenv/shims ~/.pyenv/version
    ~/.local/bin/uv ~/.local/bin/uvx ~/.local/bin/python3*
"""
_HOMEBREW = "/home/linuxbrew/.linuxbrew"
_NIX_PROFILES = "~/.nix-profile ~/.local/state/nix/profile /nix/var/nix/profiles/default"


class Toolchains(NamedTuple):
    """What to show, and what the code's environment needs to find it."""

    shown: list[str]
    path: list[str]
    variables: dict[str, str]


NONE = Toolchains([], [], {})


def is_among(folder: str) -> bool:
    """Whether it lies in a place that the table has, or holds one."""
    patterns = f"{_PREFIXES} {_IF_ON_PATH} {_WHOLE} {_HOMEBREW}".split()
    return any(_overlap(folder, os.path.expanduser(it.partition("/*")[0])) for it in patterns)


def find(search_path: str, workspace: str = "") -> Toolchains:
    """Of `search_path`, the entries that lead to them go on the code's PATH, in their order.

    Nothing of `workspace` is shown, or its withheld files would be there under their own paths.
    """
    shown = _matches(_WHOLE)
    entries = [os.path.normpath(it) for it in search_path.split(":") if it.startswith("/")]
    chosen = [it for it in _matches(_IF_ON_PATH) if f"{it}/bin" in entries]
    for prefix in (*_matches(_PREFIXES), *chosen):
        if os.path.isdir(f"{prefix}/bin"):
            shown += view.programs_of(prefix)
        for sign, more in _ALSO.items():
            shown += _matches(more, f"{prefix}/") if os.path.exists(f"{prefix}/{sign}") else ()
    shown += _matches(" ".join(("bin", "sbin", "share", *host_python.OF_HOMEBREW)), f"{_HOMEBREW}/")
    if profiles := _matches(_NIX_PROFILES):
        with suppress(BackendUnavailable):  # A broken Nix must not stop every sandbox.
            shown += profiles + host_python.closure(profiles)

    shown = [it for it in shown if not (workspace and _overlap(workspace, it))]
    folders = {it if os.path.isdir(it) else os.path.dirname(it) for it in shown}
    path = [it for it in entries if any(f"{it}/".startswith(f"{top}/") for top in folders)]
    rustup = [os.path.dirname(it) for it in shown if it.endswith("rustup/toolchains")]
    return Toolchains(shown, path, {"RUSTUP_HOME": rustup[0]} if rustup else {})


def _overlap(one: str, other: str) -> bool:
    paths = os.path.realpath(one), os.path.realpath(other)
    return os.path.commonpath(paths) in paths


def _matches(patterns: str, prefix: str = "") -> list[str]:
    import glob

    home = glob.escape(os.path.expanduser("~"))
    whole = (glob.escape(prefix) + it.replace("~", home, 1) for it in patterns.split())
    return [path for it in whole for path in sorted(glob.glob(it)) if os.path.exists(path)]
