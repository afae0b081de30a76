"""Reads `RUN --mount`. No I/O."""

import csv
import posixpath
import re
from collections.abc import Mapping

from fumehood.builds.copying import Source
from fumehood.builds.running import PRIVATE, Mount, Run
from fumehood.builds.words import Refused
from fumehood.images.tars import Entry
from fumehood.images.work import shown
from fumehood.storage.layers import id_for

_ALIASES = {"dst": "target", "destination": "target", "src": "source"}
_ALIASES |= {"ro": "rw", "readonly": "rw", "readwrite": "rw"}
_OWNED = ("id", "mode", "uid", "gid")
_FIELDS = {
    "bind": ("source", "from", "rw"),
    "cache": (*_OWNED, "sharing", "rw"),
    "tmpfs": ("size",),
    "secret": (*_OWNED, "source", "env", "required"),
}


def fields(text: str) -> dict[str, str]:
    found = {"type": "bind"}
    for part in next(csv.reader([text.replace("\n", " ").replace("\r", " ")]), ()):
        name, equals, value = part.partition("=")
        found[_ALIASES.get(name.lower(), name.lower())] = value if equals else "true"
    if (sort := found["type"].lower()) not in _FIELDS:
        raise Refused(f"--mount=type={shown(sort, 40)} is not supported; use {', '.join(_FIELDS)}")
    for name in found.keys() - {"type", "target", *_FIELDS[sort]}:
        raise Refused(f"a {sort} mount with {shown(name, 40)!r} is not supported; leave that out")
    if sort != "secret" and not found.get("target"):
        raise Refused("the mount has no target; add target=PATH")
    return found | {"type": sort}


def add_folder(run: Run, said: Mapping[str, str], source: Source | None, scope: str) -> None:
    """A cache belongs to its `scope`, so that no other Dockerfile can read or poison it."""
    target, cache = posixpath.join(run.cwd, said["target"]), ""
    if said["type"] == "cache":
        cache = id_for("cache", scope, said.get("id") or posixpath.normpath(target))
    like = _entry("folder", said, "1777" if said["type"] == "tmpfs" else "755")
    run.mounts.append(Mount(target, like, source, cache))


def add_secret(run: Run, said: Mapping[str, str], secrets: Mapping[str, bytes]) -> None:
    name = said.get("source") or said.get("id") or posixpath.basename(said.get("target", ""))
    if name not in secrets:
        if said.get("required", "false").lower() not in ("false", "0") or not name:
            raise Refused(f"the secret {shown(name, 60)!r} was not given; give it with --secret")
        return
    run.secrets[name] = secrets[name]
    run.secret_mounts.append(said)
    if "env" in said:
        run.unkeyed[said["env"]] = secrets[name].decode(errors="surrogateescape")
    if "target" in said or "env" not in said:
        target = posixpath.join(run.cwd, said.get("target") or f"/run/secrets/{name}")
        run.given[path := f"{PRIVATE}-{len(run.given)}"] = (
            secrets[name],
            _entry("file", said, "400"),
        )
        run.mounts.append(Mount(target, Entry("link", target=path)))


def _entry(kind: str, said: Mapping[str, str], mode: str) -> Entry:
    mode, uid, gid = said.get("mode", mode), said.get("uid", "0"), said.get("gid", "0")
    if not re.fullmatch(r"0?[0-7]{1,4} [0-9]{1,5} [0-9]{1,5}", f"{mode} {uid} {gid}"):
        raise Refused("a mount's mode is octal, and its uid and gid are numbers; correct them")
    return Entry(kind, int(mode, 8), int(uid), int(gid))
