"""Which of the host's files and folders may be mounted."""

import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache

from fumehood import home
from fumehood.errors import BackendUnavailable, ConfigError
from fumehood.options.layers import user_config_path
from fumehood.workspace import exact
from fumehood.workspace.folder import KEYS_IN_HOME, is_within

_KERNEL = "the kernel's own files"
_KEYS = "keys or credentials"
_ENGINE = "a container engine's socket or data"
_OURS = "fumehood's own state or settings"

_KERNEL_FILE_SYSTEMS = frozenset(("proc", "sysfs", "devtmpfs", "devpts", "cgroup", "cgroup2"))
# Wherever they are, since other users and backups have them too.
_KEY_FOLDER_NAMES = frozenset((".ssh", ".gnupg", ".aws", ".azure", ".kube"))
_SYSTEM = {
    _KERNEL: "/proc /sys /dev",
    _KEYS: "/etc/shadow /etc/ssh /etc/ssl/private /etc/kubernetes /run/secrets",
    _ENGINE: """
        /run/docker.sock /run/docker /run/containerd /run/podman /run/crio /run/k3s /run/buildkit
        /var/lib/docker /var/lib/containerd /var/lib/containers
    """,
}
_VARIABLES = {
    _KEYS: """
        AWS_CONFIG_FILE AWS_SHARED_CREDENTIALS_FILE AZURE_CONFIG_DIR CLOUDSDK_CONFIG KUBECONFIG
        DOCKER_CERT_PATH DOCKER_CONFIG GNUPGHOME GOOGLE_APPLICATION_CREDENTIALS SSH_AUTH_SOCK
    """,
    _OURS: "FUMEHOOD_CONFIG",
}
_FIRST_PERSON_UID = 1000  # Accounts below it are services, whose homes are ordinary data.


class MountPolicy:
    """The host as it is now. Paths are compared by name and by inode, which sees through binds."""

    def __init__(self, unsafe: Sequence[str]) -> None:
        self.mount_points = _mount_points()
        self._unsafe = {os.path.realpath(path) for path in unsafe}
        self._identity = cache(_identity)
        self._lineages: dict[str, frozenset[tuple[int, int]]] = {}
        self._protected = [(os.path.realpath(path), what) for path, what in _protected()]
        self._protected += [
            (path, _KERNEL)
            for path, kind in self.mount_points.items()
            if kind in _KERNEL_FILE_SYSTEMS
        ]

    def checked(self, path: str, called: str = "mount") -> tuple[str, os.stat_result]:
        """What `path` leads to, unless it may not be mounted."""
        source = os.path.realpath(path)
        try:
            info = exact.look(source)
        except OSError as error:
            raise ConfigError(
                f"cannot {called} {path!r}: {error.strerror}; name a file or folder that you have"
            ) from None
        if source not in self._unsafe and (reason := self._objection(source, info)):
            leads = "" if source == path else f"leads to {source!r}, which "
            raise ConfigError(
                f"refusing to {called} {path!r}, which {leads}{reason}; "
                "name a narrower path, or list this one in `unsafe_mounts`"
            )
        return source, info

    def _objection(self, source: str, info: os.stat_result) -> str | None:
        if source == "/":
            return "is the whole file system"
        for folder in _homes(info.st_uid):
            if self._holds(source, folder):
                verb = "is" if self._holds(folder, source) else "holds"
                return f"{verb} the home folder {folder!r}"
        inner = [point for point in self.mount_points if is_within(point, source)]
        for path, what in self._protected:
            if self._holds(path, source):
                return f"is among {what} ({path!r})"
            if any(self._holds(part, path) for part in (source, *inner)):
                return f"holds {what} ({path!r})"
        if not _KEY_FOLDER_NAMES.isdisjoint(source.lower().split("/")):
            return f"is among {_KEYS}"
        if not stat.S_ISDIR(info.st_mode) and not stat.S_ISREG(info.st_mode):
            return "is a socket, a pipe or a device"
        return None

    def _holds(self, outer: str, inner: str) -> bool:
        return is_within(inner, outer) or self._identity(outer) in self._lineage(inner)

    def _lineage(self, path: str) -> frozenset[tuple[int, int]]:
        """The inodes of `path` and of the folders above it, as far as they exist."""
        if path not in self._lineages:
            above = frozenset() if path == "/" else self._lineage(os.path.dirname(path))
            own = self._identity(path)
            self._lineages[path] = above | {own} if own else above
        return self._lineages[path]


def _protected() -> Iterator[tuple[str, str]]:
    from fumehood.backends.docker.endpoint import find_endpoint, well_known_sockets

    for what, paths in _SYSTEM.items():
        yield from ((path, what) for path in paths.split())
    for folder in _homes():
        yield from ((os.path.join(folder, name), _KEYS) for name in KEYS_IN_HOME.split())
    for what, names in _VARIABLES.items():
        for name in names.split():
            yield from ((path, what) for path in os.environ.get(name, "").split(":") if path)
    yield from ((path, _ENGINE) for path in well_known_sockets())
    with suppress(BackendUnavailable):
        if (url := find_endpoint().url).startswith("unix://"):
            yield url.removeprefix("unix://"), _ENGINE
    yield str(home.state_folder()), _OURS
    yield str(home.cache_folder()), _OURS
    if config := user_config_path():
        yield os.path.dirname(config), _OURS


def _homes(*uids: int) -> list[str]:
    """The caller's, by HOME and by account, and those of root and of any person among `uids`."""
    import pwd

    folders = [os.path.expanduser("~")]
    for uid in (os.geteuid(), 0, *(uid for uid in uids if uid >= _FIRST_PERSON_UID)):
        with suppress(KeyError):
            folders.append(pwd.getpwuid(uid).pw_dir)
    return list(dict.fromkeys(os.path.realpath(path) for path in folders if os.path.isabs(path)))


def _identity(path: str) -> tuple[int, int] | None:
    try:
        info = os.stat(path)
    except OSError:
        return None
    return info.st_dev, info.st_ino


def _mount_points() -> dict[str, str]:
    """The kind of file system at each one. Only Linux tells."""
    try:
        with open("/proc/self/mounts", "rb") as table:
            rows = [line.split(b" ") for line in table]
    except OSError:
        return {}
    return {
        os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), row[1])): (
            os.fsdecode(row[2])
        )
        for row in rows
    }
