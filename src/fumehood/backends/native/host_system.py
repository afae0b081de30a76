"""The host's system as the base of a writable root: what its packages put there, and no more.

The program folders are not copied. They lie under empty folders that root inside owns, so their
files keep owners who do not exist in the sandbox, and root can read only what any user may. Of /etc
it gets the files that are still as their packages shipped them, which can hold no secret.
"""

import glob
import hashlib
import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fumehood.backends.native import view
from fumehood.images.tars import Entry

DATABASE = "/var/lib/dpkg/status"
_OTHER_DATABASES = ("/var/lib/rpm/*", "/usr/lib/sysimage/rpm/*", "/var/lib/pacman/local")
_FIRST_PERSON = 1000
# Packages make these as they are set up. None says who or where the host is.
_MADE = """
    /etc/apt/trusted.gpg.d /etc/ca-certificates.conf /etc/debian_version /etc/dpkg/origins
    /etc/pam.d/common-* /etc/shells /var/cache/debconf/templates.dat /var/lib/apt/extended_states
    /var/lib/dpkg/alternatives /var/lib/dpkg/arch /var/lib/dpkg/diversions /var/lib/dpkg/info
    /var/lib/dpkg/status /var/lib/dpkg/triggers /var/lib/pam
"""
_FOLDERS = """
    etc/apt/apt.conf.d etc/apt/sources.list.d home media mnt opt root run srv usr/local/etc
    usr/local/src usr/src var/cache/apt/archives/partial var/lib/apt/lists/partial
    var/lib/dpkg/updates var/log/apt var/mail var/opt
"""
_LINKS = {"var/run": "/run", "var/lock": "/run/lock", "etc/mtab": "/proc/self/mounts"}
# The system's own sources. Others may have a token anywhere in their address.
_SOURCES = ("sources.list", "sources.list.d/debian.sources", "sources.list.d/ubuntu.sources")
# dpkg links to each file that it replaces, which needs a file that root inside owns.
_TAKE_OVER = """#!/bin/sh
while read -r package; do
    dpkg-query -L "$(dpkg-deb -W --showformat '${Package}:${Architecture}' "$package")" 2>/dev/null
done | grep ^/ | tr '\\n' '\\0' | xargs -0r sh -c 'find "$@" -maxdepth 0 -type f ! -user 0 -print0' - 2>/dev/null |
    xargs -0r sh -c 'for it; do cp --preserve=mode,timestamps "$it" "$it~" && mv "$it~" "$it"; done' -
exit 0
"""  # noqa: E501
# The package `sudo` would put the real one, which cannot work, in the place of ours.
_HOOKS = """DPkg::Pre-Install-Pkgs { "/etc/apt/take-over"; };
DPkg::Post-Invoke { "[ ! -e /usr/local/bin/sudo ] || ln -sf /usr/local/bin/sudo /usr/bin/sudo"; };
"""


def stamp() -> str:
    """What changes whenever the host's packages do."""
    paths = [DATABASE, *(path for pattern in _OTHER_DATABASES for path in glob.glob(pattern))]
    facts = [(it.st_size, it.st_mtime_ns) for it in map(os.stat, filter(os.path.exists, paths))]
    return "host:" + hashlib.sha256(repr((facts, view.system_folders())).encode()).hexdigest()[:32]


def accounts() -> tuple[str, str]:
    """Those of the system, without its people."""
    users = [":".join([it[0], "x", *it[2:4], "", *it[5:7]]) for it in _rows("passwd")]
    groups = [f"{it[0]}:x:{it[2]}:" for it in _rows("group")]
    return "\n".join([*users, ""]), "\n".join([*groups, ""])


def texts(passwd: str) -> dict[str, str]:
    """The files that are made up, or filtered."""
    names = [line.partition(":")[0] for line in passwd.splitlines()]
    found = {
        "/etc/shadow": "".join(f"{name}:*:1:0:99999:7:::\n" for name in names),
        "/etc/nsswitch.conf": view.NSSWITCH,
        "/etc/profile": "",
        "/etc/apt/take-over": _TAKE_OVER,
        "/etc/apt/apt.conf.d/00fumehood": _HOOKS,
    }
    for path in (f"/etc/apt/{name}" for name in _SOURCES):
        if _is_public(path):
            found[path] = re.sub(r"(?m)^[ \t]*#.*\n?|[ \t]#.*|(?<=://)[^/\s]*@", "", _text(path))
    return found


def entries() -> Iterator[tuple[str, Entry]]:
    """All but the program folders. Parents may be left out."""
    owned = {
        line for it in glob.glob("/var/lib/dpkg/info/*.list") for line in _text(it).split("\n")
    }
    for path in sorted(it for it in owned if it.startswith(("/etc/", "/var/", "/run/"))):
        if os.path.realpath(path) == path and os.path.isdir(path):
            yield path[1:], _entry(path)
        elif os.path.islink(path) and path[1:] not in _LINKS and _is_public(os.path.dirname(path)):
            yield from _copied(path)
    # The services that are installed find their folders, and none of their data.
    for path in (*glob.glob("/var/l[io][bg]/*"), *glob.glob("/var/cache/*")):
        if (entry := _entry(path)).kind == "folder" and (entry.uid or entry.gid):
            yield from [(path[1:], entry)] * (os.path.realpath(path) == path)
    for path, digest in re.findall(r"(?m)^ (/etc/\S+) ([0-9a-f]{32})$", _text(DATABASE)):
        if _is_public(path) and os.path.isfile(path):
            content = Path(path).read_bytes()
            if hashlib.md5(content, usedforsecurity=False).hexdigest() == digest:
                yield from _copied(path)
    for pattern in (*_MADE.split(), *view.FROM_ETC):
        for path in glob.glob(pattern):
            yield from _copied(path)
    for prefix in view.SYSTEM_PREFIXES:
        for path in filter(os.path.islink, view.programs_of(prefix)):
            yield path[1:], _entry(path)
    yield from ((it, Entry("folder")) for it in _FOLDERS.split())
    yield from ((it[1:], Entry("folder")) for it in view.system_folders())
    yield from ((it, Entry("folder", 0o1777)) for it in ("run/lock", "var/tmp"))
    yield from ((it, Entry("link", target=target)) for it, target in _LINKS.items())


def folders_in(top: str) -> Iterator[tuple[str, Entry]]:
    for folder, names, _ in os.walk(top):
        for name in list(names):
            entry = _entry(path := f"{folder}/{name}")
            if entry.kind == "folder" and entry.mode & 0o005 == 0o005 and not os.path.ismount(path):
                yield path[len(top) + 1 :], entry
            else:
                names.remove(name)


def _copied(path: str) -> Iterator[tuple[str, Entry]]:
    # Through a link, its place inside would be another.
    if os.path.realpath(os.path.dirname(path)) != os.path.dirname(path):
        return
    entry = _entry(path)
    if entry.kind == "link" or _is_public(path):
        yield path[1:], entry
        for name in os.listdir(path) if entry.kind == "folder" else ():
            yield from _copied(f"{path}/{name}")


def _entry(path: str) -> Entry:
    info = os.lstat(path)
    kinds = {stat.S_IFDIR: "folder", stat.S_IFREG: "file", stat.S_IFLNK: "link"}
    kind = kinds.get(stat.S_IFMT(info.st_mode), "fifo")
    uid, gid = (it if it < _FIRST_PERSON else 0 for it in (info.st_uid, info.st_gid))
    target = os.readlink(path) if kind == "link" else ""
    return Entry(
        kind, stat.S_IMODE(info.st_mode), uid, gid, int(info.st_mtime), 0, target, data=path
    )


def _is_public(path: str) -> bool:
    """Whether any user may read it, by every folder on the way."""
    with suppress(OSError):
        real = Path(path).resolve()
        return bool(real.stat().st_mode & 0o004) and all(
            it.stat().st_mode & 1 for it in real.parents
        )
    return False


def _rows(table: str) -> list[list[str]]:
    rows = (line.split(":") for line in _text(f"/etc/{table}").splitlines())
    rows = (it for it in rows if len(it) > 3 and it[2].isdigit())
    return [it for it in rows if int(it[2]) < _FIRST_PERSON or it[2] == "65534"]


def _text(path: str) -> str:
    return os.fsdecode(Path(path).read_bytes()) if _is_public(path) else ""
