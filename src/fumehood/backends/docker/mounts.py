"""The host's files in a container: whether the engine has them, and who the code must be."""

import os
import socket
import sys
from collections.abc import Sequence
from typing import Any

from fumehood.backends.docker.engine import EngineReport
from fumehood.backends.docker.images import User
from fumehood.errors import BackendUnavailable, ConfigError
from fumehood.options import Options
from fumehood.options.mounts import Bind


def check_engine(binds: Sequence[Bind], engine: EngineReport) -> None:
    # A socket can be forwarded, or handed to a container whose paths are not the engine's.
    elsewhere = shares_our_kernel(engine) and _short(engine.host) != _short(socket.gethostname())
    if elsewhere or not engine.endpoint.startswith("unix://"):
        raise ConfigError(
            f"cannot mount {binds[0].source!r}: the engine at {engine.endpoint} may be on another "
            "machine, where that path is something else; use a local engine, "
            "workspace_mode='review' or `files.upload`"
        )
    if engine.remapped and any(bind.writable for bind in binds):
        raise ConfigError(
            "this engine remaps users, so new files in a mount would not be yours; "
            "mount it read-only, or use backend='native'"
        )


def check_sudo(binds: Sequence[Bind], options: Options) -> None:
    if options.sudo and any(bind.writable for bind in binds):
        raise ConfigError(
            "on docker, `sudo` could change the owners of the files in a writable mount; use"
            " backend='native', or workspace_mode='review'"
        )


def check_update(old: Options, new: Options) -> None:
    """A named sandbox's files belong to the user that its mounts first made it."""

    def uid(options: Options) -> int:
        owners = [it.owner for it in sorted(options.binds, key=lambda it: not it.writable)]
        return next((owner[0] for owner in owners if owner), User().uid)

    check_sudo(new.binds, new)
    if uid(new) != uid(old) and new.user is None:
        raise ConfigError(
            "on docker, the code runs as the owner of its mounts, and this sandbox's files belong"
            f" to uid {uid(old)}; mount folders of that owner, or make another sandbox"
        )


def shares_our_kernel(engine: EngineReport) -> bool:
    """Otherwise it is in a virtual machine that is given our files under the same paths."""
    return sys.platform == "linux" and not engine.desktop


def user_for(binds: Sequence[Bind], engine: EngineReport) -> User:
    """A container has one identity, so new files are the owner's only if the code is the owner."""
    owners = [bind.owner for bind in binds if bind.owner and bind.writable]
    if len({uid for uid, _ in owners}) > 1:
        raise ConfigError(
            "the writable mounts have different owners, and a container has only one user; "
            "give them one owner, choose one with `user`, or use backend='native'"
        )
    owners = owners or [bind.owner for bind in binds if bind.owner]
    if not owners:
        return User()
    # Such an engine shows the caller's files as root's. Under WSL, Desktop keeps their owners.
    is_linux = sys.platform == "linux" and "microsoft" not in os.uname().release.lower()
    as_root = engine.rootless or (engine.desktop and is_linux)
    return User(0, 0) if as_root else User(*owners[0])


def settings(bind: Bind) -> dict[str, Any]:
    # Engines before Docker 25 leave inner mounts writable. Each of those has a bind of its own.
    return {
        "Type": "bind",
        "Source": bind.source,
        "Target": bind.target,
        "ReadOnly": not bind.writable,
        "BindOptions": {"NonRecursive": True},
    }


def check_unchanged(binds: Sequence[Bind]) -> None:
    """An engine takes only a path. So look again once it has mounted them, before any code runs."""
    for bind in binds:
        try:
            info = os.stat(bind.source)
        except OSError:
            info = None
        if info is None or (info.st_dev, info.st_ino) != bind.identity:
            raise BackendUnavailable(
                f"{bind.source!r} was replaced since it was checked, so no code was run; try again"
            )


def _short(host: str) -> str:
    return host.partition(".")[0].lower()
