"""What a zygote is made from, as the owner tells it to a monitor."""

import os
from typing import Any, NamedTuple

from fumehood.backends import launch
from fumehood.backends.base import SANDBOX_UID
from fumehood.backends.native import host_python, identity, sizes, toolchains
from fumehood.backends.native.confine import FALLBACK, HOME, scratch_folders
from fumehood.errors import ConfigError
from fumehood.options.python import HostPython, ours

_SYSTEM_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")


class Root(NamedTuple):
    """An unpacked image."""

    id: str
    folder: str
    env: tuple[tuple[str, str], ...]
    made: int
    """When the folder was. An image that is removed and pulled again has the same id and path."""
    bundle: str = ""
    """The file in which its own Python has compiled the guest."""
    fallback: str = ""
    """The folder of the Python that we lend it instead."""


class Key(NamedTuple):
    """Sandboxes share a zygote only if all of this is the same."""

    preload: tuple[str, ...]
    threads: int
    owner: str = ""
    agent: str | None = None
    root: Root | None = None
    account: str | None = None
    python: HostPython | None = None
    toolchains: bool = False
    workspace: str = ""
    """Only if it lies among the toolchains."""
    ids: tuple[int, ...] | None = None
    gvisor: bool = False

    @property
    def home(self) -> str:
        return f"/home/{name}" if (name := self.agent or self.account) else HOME


def config(name: str, key: Key, delegated: bool) -> dict[str, Any]:
    python = key.python or ours()
    user = key.agent or key.account or "sandbox"
    common = launch.base_environment(key.home, key.threads) | {"USER": user}
    common |= {} if key.gvisor else sizes.variables(key.threads)
    tools = (
        toolchains.find(python.search_path, key.workspace) if key.toolchains else toolchains.NONE
    )
    # The sandbox's Python comes first, but the system's programs beside it must hide no toolchain.
    own = os.path.dirname(python.executable)
    ahead = [it for it in tools.path if own in _SYSTEM_PATH and not os.path.exists(f"{it}/python3")]
    path = dict.fromkeys([*ahead, own, f"{key.home}/.local/bin", *tools.path, *_SYSTEM_PATH])
    environment = common | {"PATH": ":".join(path)}
    environment |= host_python.environment(python) | tools.variables
    return {
        "name": name,
        "python": python.executable,
        "prefixes": list(python.prefixes),
        "shown": [*host_python.folders(python), *tools.shown],
        "empty": host_python.empty_folders(python),
        "files": host_python.files(python),
        "threads": key.threads,
        "preload": list(key.preload),
        "environment": environment,
        "uid": SANDBOX_UID,
        "user": user,
        "home": key.home,
        "keepers_id": keepers_id() if key.agent and not key.gvisor else None,
        "ids": key.ids and tuple(key.ids),
        "image": _image(key.root, key, common) if key.root else {},
        "gvisor": key.gvisor,
        "delegated": delegated,
    }


def keepers_id() -> int:
    if (found := identity.keepers_id(identity.dedicated_id())) is None:
        raise ConfigError(
            "the native back end cannot honour 'agent_user' here, since only root has a second"
            " uid to give; run as root, or use backend='docker'"
        )
    return found


def _image(root: Root, key: Key, common: dict[str, str]) -> dict[str, Any]:
    own = {name: value for name, value in root.env if name and "\0" not in name + value}
    if root.fallback:
        own.pop("PYTHONHOME", None)  # With it, the code could not start the fallback Python again.
    path = own.get("PATH", ":".join(_SYSTEM_PATH)).split(":")
    # Nothing that earlier code stored may stand in for the guest's Python, or be loaded by it.
    writable = tuple(f"{folder}/" for folder in (*scratch_folders(key.home).values(), "/var/tmp"))
    pythons = [os.path.normpath(f"{folder}/python3") for folder in path if folder.startswith("/")]
    pythons = [python for python in pythons if not python.startswith(writable)]
    path += [f"{key.home}/.local/bin", *([f"{FALLBACK}/bin"] if root.fallback else [])]
    # The image's PYTHONPATH is not meant for a Python that we lend.
    flags = ["-Iu"] if key.agent else ["-Eu"] if root.fallback else []
    return {
        "folder": root.folder,
        "bundle": root.bundle,
        "fallback": root.fallback,
        "pythons": [f"{FALLBACK}/bin/python3"]
        if root.fallback
        else pythons or ["/usr/bin/python3"],
        "arguments": [*flags, "-c", launch.BOOTSTRAP],
        "environment": common | own | {"PATH": ":".join(path), "HOME": "/nonexistent"},
    }
