"""A machine's root: a read-only disk, made once from the image or from the host's programs.

It takes programs and their libraries by name, and nothing that is the user's own.
"""

import json
import os
import re
import shlex
import shutil
import stat
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from fumehood.backends.microvm import disks, host
from fumehood.backends.microvm.inside.layout import FALLBACK, FALLBACK_PYTHON
from fumehood.errors import would_need
from fumehood.options import Options
from fumehood.options.python import HostPython, ours
from fumehood.storage.kinds import MICROVM_ROOTS
from fumehood.storage.layers import id_for
from fumehood.tasks import in_thread

if TYPE_CHECKING:
    from fumehood.images import Image


_FACTS = "root.json"
_KINDS = {"file": stat.S_IFREG, "folder": stat.S_IFDIR, "link": stat.S_IFLNK}
# The guest needs 3.8, and the whole standard library, which "minimal" packages lack.
_FIT_PYTHON = re.compile(r"(.*/)?lib(64)?/python3\.([89]|\d\d)t?/ctypes/__init__\.pyc?")

PYTHON = "/usr/local/bin/python3"

_LOADER = "/lib64/ld-linux-x86-64.so.2"
# Busybox stands in for any that the host lacks, and adds many more.
_TOOLS = """
    awk base32 base64 basename bash cat chgrp chmod chown cksum cmp comm cp csplit curl cut date dd
    df diff dirname du echo env expand expr false find flock fmt fold getconf getent grep gzip head
    hostname id install join kill link ln ls md5sum mkdir mkfifo mktemp mv nice nl node nohup nproc
    numfmt od paste patch printenv printf pwd readlink realpath rm rmdir sed seq setsid sh sha1sum
    sha224sum sha256sum sha384sum sha512sum shuf sleep sort split stat stty sum sync tac tail tar
    tee test timeout touch tr true truncate tsort tty uname unexpand uniq unlink wc whoami xargs xz
    yes
"""
_DATA = """
    /etc/ld.so.cache /etc/protocols /etc/services /etc/mime.types /etc/ssl/openssl.cnf
    /etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt /usr/lib/ssl/cert.pem
    /usr/lib/locale/C.utf8 /usr/share/zoneinfo /lib/terminfo /usr/share/terminfo/x
    /usr/lib/x86_64-linux-gnu/libgcc_s.so.1 /usr/lib64/libgcc_s.so.1
    /usr/share/nodejs/acorn /usr/share/nodejs/acorn-walk /usr/share/nodejs/cjs-module-lexer
    /usr/share/nodejs/minimatch /usr/share/nodejs/undici
"""
_FILES = {
    "passwd": "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534::/nonexistent:/bin/false\n",
    "group": "root:x:0:\nnogroup:x:65534:\n",
    "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
}
_LEFT_OUT = shutil.ignore_patterns(
    "test", "idlelib", "*-packages", "sitecustomize*", "config-*", "*.opt-?.pyc"
)


@dataclass(frozen=True)
class Root:
    """The read-only disks of a machine, and how to start Python on them."""

    id: str
    """Of the image, or of the host's programs."""
    disks: tuple[Path, ...]
    """The root, and then the host's programs if it borrows their Python."""
    python: str
    env: Mapping[str, str]
    workdir: str | None = None
    lender: str = ""
    """A script that starts the borrowed Python."""

    def held_open(self, files: ExitStack) -> "Root":
        """The same disks until `files` closes, though their image or snapshot is removed."""
        fds = [files.enter_context(disk.open("rb")).fileno() for disk in self.disks]
        return replace(self, disks=tuple(Path(f"/proc/self/fd/{fd}") for fd in fds))

    def pin(self, folder: Path) -> None:
        """Keep it in `folder`, whatever becomes of the caches. Blocks."""
        for number, disk in enumerate(self.disks):
            place = folder.absolute() / f"root{number}"
            with disk.open("rb") as source:
                try:  # Only with a `dir_fd`, which goes unused, does this follow /proc's links.
                    os.link(disk.absolute(), place, src_dir_fd=source.fileno())
                except OSError:
                    with place.open("wb") as target:
                        disks.copy(source.fileno(), target.fileno())
        self.describe(folder)

    def describe(self, folder: Path) -> None:
        (folder / _FACTS).write_text(json.dumps({**vars(self), "disks": len(self.disks)}))


def read(folder: Path) -> Root:
    facts = json.loads((folder / _FACTS).read_bytes())
    paths = tuple(folder / f"root{number}" for number in range(facts["disks"]))
    return Root(**{**facts, "disks": paths})


async def find(options: Options, held: ExitStack) -> Root:
    """Its disks stay until `held` closes."""
    if options.image is None:
        return replace(await _of_host(options, held), lender="")
    from fumehood.backends.engine_images import ensure_image

    # Storage keeps the disk itself, so it needs no pin on the image.
    image = await ensure_image(replace(options, storage=None))
    try:

        async def make(folder: Path) -> None:
            if options.as_found:
                raise would_need(f"make a root disk from {options.image}", "microvm")
            await in_thread(lambda: _make_from(image, folder))

        layer = await MICROVM_ROOTS.once(id_for(image.id), make, label=image.name, of=image.id)
    finally:
        image.release()
    held.callback(layer.release)
    root = read(layer.path)
    if root.python:
        return root
    fallback = await _of_host(options, held)
    return replace(
        root, disks=(*root.disks, *fallback.disks), python=FALLBACK_PYTHON, lender=fallback.lender
    )


async def _of_host(options: Options, held: ExitStack) -> Root:
    python = options.python or ours()
    name = id_for(recipe(python))

    def make(folder: Path) -> None:
        fill(tree := folder / "tree", python)
        disks.make_root_disk(disk := folder / "root0", tree)
        Root(f"host:{name}", (disk,), PYTHON, {}, lender=lender(tree, python)).describe(folder)
        shutil.rmtree(tree)

    if options.as_found and not (MICROVM_ROOTS.folder / name).exists():
        raise would_need("make a root disk from this machine's programs", "microvm")
    label = "the host's programs"
    layer = await MICROVM_ROOTS.once(name, lambda it: in_thread(lambda: make(it)), label=label)
    held.callback(layer.release)
    return read(layer.path)


def _make_from(image: "Image", folder: Path) -> None:
    disks.make_root_disk(disk := folder / "root0", image.root)
    disks.set_owners(disk, _unlike_the_cache(image))
    places = (f"{it}/python3" for it in image.env.get("PATH", host.SYSTEM_PATH).split(":"))
    names = {path for path, _ in image.walk()}
    python = next((it for it in places if it[0] == "/" and (it[1:] in names or image.read(it))), "")
    fit = any(map(_FIT_PYTHON.fullmatch, names))
    Root(image.id, (disk,), python if fit else "", image.env, image.workdir).describe(folder)


def _unlike_the_cache(image: "Image") -> Iterator[tuple[str, int, int, int]]:
    """The cache keeps no owner and no setuid bit."""
    for path, entry in image.walk():
        if entry.kind in _KINDS:
            cached = os.lstat(image.root / path).st_mode
            mode = cached if entry.kind == "link" else _KINDS[entry.kind] | stat.S_IMODE(entry.mode)
            if entry.uid or entry.gid or mode != cached:
                yield path, entry.uid, entry.gid, mode


def recipe(python: HostPython) -> object:
    """What changes when the root should be made again."""
    sources = [__file__, python.base, host.program("busybox"), *_tools().values()]
    others = (_LOADER, *(path for path in _DATA.split() if path.endswith(".crt")))
    return host.stamp(*sources, *filter(os.path.exists, others))


def fill(root: Path, python: HostPython) -> None:
    for name in ("bin", "sbin", "lib", "lib64"):
        (root / "usr" / name).mkdir(parents=True)
        (root / name).symlink_to(f"usr/{name}")

    def copy(source: str, place: str | None = None) -> None:
        target = root / os.path.normpath(place or source).lstrip("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        if os.path.isdir(source):
            shutil.copytree(
                source, target, ignore=_LEFT_OUT, ignore_dangling_symlinks=True, dirs_exist_ok=True
            )
        elif os.path.exists(source):
            shutil.copy2(source, target)

    tools, busybox = _tools(), host.program("busybox")
    extensions = Path(python.extensions).glob("*.so") if python.extensions else ()
    programs = [python.base, busybox, *tools.values(), *map(str, extensions)]
    libraries = host.libraries_of(*programs)
    for source in (python.base, python.stdlib, *libraries, *_DATA.split()):
        copy(source)
    for name, source in {**tools, "busybox": busybox}.items():
        copy(source, f"/usr/bin/{name}")

    applets = subprocess.run([busybox, "--list"], capture_output=True, text=True).stdout.split()
    links = {f"/usr/bin/{name}": "busybox" for name in applets}
    links |= {PYTHON: python.base, PYTHON[:-1]: python.base, "/var/tmp": "/tmp"}
    links["/usr/lib/ssl/certs"] = "/etc/ssl/certs"
    for place, target in links.items():
        if not os.path.lexists(link := root / place.lstrip("/")):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(target)
    (root / "etc").mkdir(exist_ok=True)
    for name, text in _FILES.items():
        (root / "etc" / name).write_text(text)
    for folder, _, names in os.walk(root):  # Whatever the umask was, and with no setuid bit.
        os.chmod(folder, 0o755)
        for path in (Path(folder, name) for name in names):
            if not path.is_symlink():
                path.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)


def lender(root: Path, python: HostPython) -> str:
    """A script that runs this root's Python from `FALLBACK`, whatever libraries the image has."""
    folders = sorted({path.parent for path in root.rglob("lib*.so*")})
    libraries = ":".join(f"{FALLBACK}/{folder.relative_to(root)}" for folder in folders)
    loader = FALLBACK + _LOADER
    words = shlex.join([loader, "--library-path", libraries, FALLBACK + python.base])
    shell = (
        "/bin/sh" if host.libraries_of(host.program("busybox")) else f"{FALLBACK}/bin/busybox sh"
    )
    return f'#!{shell}\nexec {words} "$@"\n'


def _tools() -> dict[str, str]:
    found = {name: shutil.which(name, path=host.SYSTEM_PATH) for name in _TOOLS.split()}
    return {name: path for name, path in found.items() if path}
