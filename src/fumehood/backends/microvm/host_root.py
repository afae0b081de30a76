"""The root of a machine with no `image`: copies of the host's Python, Node, Bash and common tools.

It takes programs and their libraries by name, and nothing that is the user's own.
"""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from fumehood.backends.microvm import host
from fumehood.backends.microvm.inside.layout import FALLBACK
from fumehood.options.python import HostPython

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
