"""Options that reach beyond a sandbox, and so need the operator's leave: NAME, or NAME=VALUE."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from fumehood.errors import ConfigError
from fumehood.options import Options, images, parse_option, values
from fumehood.options.table import select

GRANTED = select(lambda it: it.key == "grant")
CREDENTIALS = "credentials"
"""Not a client's own, which need no grant: those that the server was started with."""

_WHOLE = (*select(lambda it: it.key == "grant" and it.metavar == ""), CREDENTIALS)
_PATTERNED = ("image", "packages", "preload")
_UNSET = Options()


def parse(text: str) -> list[str]:
    """The grants in `text`, each in its one spelling."""
    name, has_value, value = text.strip().partition("=")
    name, known = name.strip().lower().replace("-", "_"), (*GRANTED, CREDENTIALS)
    name = {"mount": "mounts", "capability": "capabilities", "syscall": "syscalls"}.get(name, name)
    if name not in known:
        remedy = values.suggestion(name, known) or f"the grants are {', '.join(known)}"
        raise ConfigError(f"there is no grant named {values.quoted(name)}; {remedy}")
    if not has_value:
        return [name]
    if name in _WHOLE:
        raise ConfigError(f"the grant {name} takes no value; give its name alone")
    if name in _PATTERNED and "*" in value:
        return [f"{name}={value.strip()}"]
    if not (found := _items(name, parse_option(name, value))):
        raise ConfigError(f"the grant {name}= has no value; give one, or the name alone for any")
    return [f"{name}={item}" for item in found]


def missing(name: str, value: Any, grants: Iterable[str], defaults: Options) -> list[str]:
    """The parts of a parsed option that neither a grant nor the server's own options hold."""
    if value == getattr(defaults, name) or (name in _WHOLE and value == getattr(_UNSET, name)):
        return []
    held = _items(name, getattr(defaults, name))
    for grant in grants:
        if grant == name:
            return []
        if grant.startswith(f"{name}="):
            held.append(grant.partition("=")[2])
    return [item for item in _items(name, value) if not any(_holds(name, it, item) for it in held)]


def exact_images(named: Iterable[str]) -> tuple[str, ...]:
    """For `Options.granted_images`: these very images, and no other tag of theirs."""
    found = []
    for image in named:
        if images.is_archive(image) or images.is_digest(image):
            found.append(image)
            continue
        with suppress(ValueError):  # The back end says what is wrong with it.
            registry, repository, tag, digest = images.reference(image)
            found.append(digest or f"{registry}/{repository}:{tag or 'latest'}")
    return tuple(found)


def _items(name: str, value: Any) -> list[str]:
    if name == "mounts":
        return [f"{mount.source}:{'rw' if mount.writable else 'ro'}" for mount in value]
    if isinstance(value, Mapping):
        return [f"{host}={address}" for host, address in value.items()]
    return list(value) if isinstance(value, tuple) else [] if value is None else [str(value)]


def _holds(name: str, held: str, item: str) -> bool:
    if name == "mounts":
        # The very path, and none below it: a sandbox that can write there could plant a link.
        return held in (item, item.removesuffix(":ro") + ":rw" if item.endswith(":ro") else item)
    if name in _PATTERNED and "*" in held:
        # A star stands for no slash, so it cannot lead to a file, a URL or another registry.
        return bool(re.fullmatch(r"[\w.=<>~+-]*".join(map(re.escape, held.split("*"))), item))
    return held == item
