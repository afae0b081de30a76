"""The option `mounts`: what the user asks for, and what a back end is told to bind."""

import os
import posixpath
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

from fumehood.options import values

MAX_MOUNTS = 64
# Where the parts of `packages` appear. Node looks in the second from any folder, unasked.
PACKAGE_FOLDERS = {"python": "/.packages", "node_modules": "/node_modules"}

_LONGEST_PATH = 1024
_MODES = {"ro": False, "readonly": False, "rw": True}
_FORMS = "SOURCE:TARGET or SOURCE:TARGET:rw"
# The sandbox cannot work without these. The first kind may hold a mount, and the second may not.
_NEEDED = """
    / /bin /etc /home /home/sandbox /lib /lib64 /sbin /tmp /usr /usr/bin /usr/lib /usr/lib64
    /usr/local /usr/sbin /var /var/tmp
"""
_CLOSED = ("/dev", "/proc", "/sys", "/.fumehood", "/.packages", "/tmp/.home")


@dataclass(frozen=True)
class Mount:
    """A file or folder of the host's, to appear at `target` in the sandbox.

    A relative target starts at /workspace. With none, the path is the same as on the host.
    """

    source: str | os.PathLike[str]
    target: str | os.PathLike[str] | None = None
    _: KW_ONLY
    writable: bool = False


_Entry: TypeAlias = Mount | str | os.PathLike[str] | Mapping[Any, Any]
Mounts: TypeAlias = _Entry | Iterable[_Entry | tuple[str | os.PathLike[str], ...]]


@dataclass(frozen=True)
class Bind:
    """One mount that has passed the policy. Neither path has a link in it."""

    source: str
    target: str
    writable: bool
    folder: bool
    identity: tuple[int, int]
    """The device and inode that were checked. Nothing else may be bound in their place."""
    owner: tuple[int, int] | None
    """The host's uid and gid that the code acts as there. With None, it has anyone's rights."""
    instead: "tuple[Bind, ...] | None" = None
    """What `native` mounts in its place. Only there can a source be a link."""

    @property
    def on_native(self) -> "tuple[Bind, ...]":
        return (self,) if self.instead is None else self.instead


def parse_mounts(value: object) -> tuple[Mount, ...]:
    """Mounts with absolute paths. In one piece of text, commas separate them."""
    entries: list[object]
    if isinstance(value, str):
        entries = [part.strip() for part in value.split(",") if part.strip()]
    elif isinstance(value, Mount | os.PathLike) or _is_record(value):
        entries = [value]
    elif isinstance(value, Mapping):
        entries = [_from_pair(source, value[source]) for source in values.items(value.keys())]
    else:
        entries = values.items(value)
    by_target: dict[object, Mount] = {}
    for mount in map(_parse_one, entries):
        if by_target.setdefault(mount.target, mount) != mount:
            raise ValueError(f"has the target {values.quoted(mount.target)} twice; remove one")
    if len(by_target) > MAX_MOUNTS:
        raise ValueError(f"must have at most {MAX_MOUNTS} entries; mount a folder that holds them")
    return tuple(by_target.values())


def parse_sources(value: object) -> tuple[str, ...]:
    if isinstance(value, str):
        value = [part.strip() for part in value.split(",") if part.strip()]
    return tuple(map(_source, [value] if isinstance(value, os.PathLike) else values.items(value)))


def _is_record(value: object) -> bool:
    """A `Mount` as TOML or JSON would write it."""
    return isinstance(value, Mapping) and "source" in value and "target" in value


def _parse_one(entry: object) -> Mount:
    if isinstance(entry, str):
        entry = _from_words(entry.split(":"), entry)
    elif isinstance(entry, os.PathLike):
        entry = Mount(entry)
    elif isinstance(entry, tuple | list):
        entry = _from_words(list(entry), entry)
    elif isinstance(entry, Mapping):
        if "source" not in entry or not set(entry) <= {"source", "target", "writable"}:
            raise ValueError(f"takes the keys source, target and writable, not {_keys(entry)}")
        entry = Mount(**entry)
    if not isinstance(entry, Mount):
        raise ValueError(f"must list {_FORMS}, not {values.quoted(entry)}")
    source = _source(entry.source)
    target = _target(source if entry.target is None else entry.target)
    try:
        return Mount(source, target, writable=values.boolean(entry.writable))
    except ValueError as error:
        raise ValueError(f"has a `writable` that {error}") from None


def _keys(entry: Mapping[object, object]) -> str:
    return values.quoted(list(entry))


def _from_pair(source: object, target: object) -> Mount:
    words = target.split(":") if isinstance(target, str) else [target]
    return _from_words([source, *words], {source: target})


def _from_words(words: list[object] | list[str], given: object) -> Mount:
    rest: list[object] = list(words)
    mode = rest[-1].strip().lower() if len(rest) > 1 and isinstance(rest[-1], str) else ""
    if mode in _MODES:
        rest.pop()
    if len(rest) not in (1, 2):
        raise ValueError(
            f"must list {_FORMS}, not {values.quoted(given)}; "
            "for a path with a colon in it, use fumehood.Mount"
        )
    source, *target = map(_path, rest)
    return Mount(source, *target, writable=_MODES.get(mode, False))


def _path(value: object) -> str:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or not path or len(path) > _LONGEST_PATH:
        raise ValueError(
            f"must have paths of 1 to {_LONGEST_PATH} characters, not {values.quoted(value)}"
        )
    if "\0" in path:
        raise ValueError(f"cannot have a NUL in the path {values.quoted(value)}; remove it")
    return path


def _source(value: object) -> str:
    return values.folder(_path(value))


def _target(value: object) -> str:
    path = _path(value)
    if path.startswith("~") or not path.isprintable():
        raise ValueError(f"cannot have the target {values.quoted(path)}; use one such as /data")
    target = "/" + posixpath.normpath(posixpath.join("/workspace", path)).lstrip("/")
    if target in _NEEDED.split() or any(f"{target}/".startswith(f"{top}/") for top in _CLOSED):
        raise ValueError(
            f"cannot have the target {values.quoted(target)}, which the sandbox needs; "
            "use one such as /data"
        )
    return target
