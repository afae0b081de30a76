"""What a native sandbox sees of the host: a fixed list of folders, and a made-up /etc and /dev."""

from __future__ import annotations

import os

from . import sizes
from .confine import DEVICES, FALLBACK, IMAGE, scratch_folders

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


_PROGRAM_FOLDERS = ("bin", "sbin", "share", "include")  # And every lib*.
SYSTEM_PREFIXES = ("/", "/usr", "/usr/local")
# What programs need from /etc. Files in which people put secrets are left out: Maven's
# settings.xml, git's config, R's site files and the shells' profiles.
FROM_ETC = [
    f"/etc/{name}"
    for name in """
        alternatives ld.so.cache ld.so.conf ld.so.conf.d os-release debian_version lsb-release
        protocols services rpc gai.conf mime.types magic magic.mime terminfo inputrc locale.alias
        ssl/certs ssl/cert.pem ssl/openssl.cnf ca-certificates/extracted crypto-policies
        pki/ca-trust/extracted pki/tls/certs pki/tls/cert.pem pki/tls/openssl.cnf ssh/ssh_config
        fonts matplotlibrc papersize ghostscript groff manpath.config texmf xml sgml libreoffice
        chromium/master_preferences chromium.d/README chromium.d/default-flags gdb/gdbinit
        tmux.conf vim/vimrc nanorc R/Makeconf R/Renviron R/ldpaths R/repositories
        maven/m2.conf maven/m2-debian.conf maven/settings-debian.xml maven/fake-poms.conf
        maven/logging java-*-openjdk ImageMagick-*
    """.split()  # noqa: SIM905
]
NAMES = {
    "/etc/hostname": "sandbox\n",
    "/etc/hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n",
    "/etc/resolv.conf": "nameserver 127.0.0.1\n",
}
NSSWITCH = "passwd: files\ngroup: files\nhosts: files dns\n"
_LINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
    "/dev/ptmx": "pts/ptmx",
    "/etc/mtab": "/proc/self/mounts",
    "/var/tmp": "/tmp",
}
_MAX_LINK_HOPS = 40


class View:
    """With an image, the host's folders are only the zygote's, and it sheds them once loaded."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.uid = uid = config["uid"]
        user, home = config["user"], config["home"]
        self.scratch = scratch_folders(home)
        self.image: str = config["image"].get("folder", "")
        self.fallback: str = config["image"].get("fallback", "")
        self.binds: set[str] = set()
        self.links: dict[str, str] = {}
        self.files = {
            "/etc/passwd": "root:x:0:0:root:/root:/usr/sbin/nologin\n"
            f"{user}:x:{uid}:{uid}:{user}:{home}:/bin/{'sh' if self.image else 'bash'}\n"
            "nobody:x:65534:65534:nobody:/nonexistent:/usr/sbin/nologin\n",
            "/etc/group": f"root:x:0:\n{user}:x:{uid}:\nnogroup:x:65534:\n",
            "/etc/nsswitch.conf": NSSWITCH,
            "/sys/class/net/lo/mtu": "65536\n",
            **NAMES,
            **sizes.cpu_files(config["threads"]),
            **config["files"],
        }
        for prefix in (*SYSTEM_PREFIXES, *config["prefixes"]):
            for path in programs_of(prefix):
                self._show(path)
        in_etc = [f"/etc/{name}" for name in _names_in("/etc")]
        for pattern in FROM_ETC:
            start, star, end = pattern.partition("*")
            for path in in_etc if star else (pattern,):
                if path.startswith(start) and path.endswith(end) and os.path.lexists(path):
                    self._show(path)
        self._show(config["python"])
        for path in config["shown"]:
            self._show(path)
        self.binds = {path for path in self.binds if not self._inside_a_bind(path)}
        self.links = {path: to for path, to in self.links.items() if not self._inside_a_bind(path)}
        # Those in the workspace or the home folder would stand in the way of the code's own.
        taken = tuple(f"{it}/" for it in (*self.binds, *self.links, "/workspace", home))
        self._empty = {path for path in config["empty"] if not f"{path}/".startswith(taken)}
        self.marks = sizes.cgroup_marks()
        self._bound_folders = set(filter(os.path.isdir, self.binds))

    def covered(self) -> list[str]:
        """The folders in view that a sandbox's own writable folders would hide."""
        return sorted(
            {
                f"{folder}/{path[len(folder) + 1 :].partition('/')[0]}"
                for folder in self.scratch.values()
                for path in self.binds | self._empty
                if path.startswith(f"{folder}/")
            }
        )

    def beside_the_system(self) -> dict[str, Any]:
        """What a root that is stacked on the system's folders takes over from this one."""
        if self.image:
            return {"binds": [FALLBACK] * bool(self.fallback), "links": {}}
        own = tuple(f"{it}/" for it in (*system_folders(), *self.scratch.values(), "/etc"))
        binds = [
            path for path in sorted(self.binds | self._empty) if not f"{path}/".startswith(own)
        ]
        return {
            "binds": binds + [path for path in self.files if path.startswith("/etc/fumehood/")],
            "links": {path: to for path, to in self.links.items() if not path.startswith(own)},
        }

    def lay_out(self, root: str) -> None:
        """Make the files, links and mount points under `root`."""
        folders = self._bound_folders | self._empty
        self._lay_out(root, folders, self.binds - folders, self.links)
        if self.image:
            self._lay_out(root + IMAGE, {FALLBACK} if self.fallback else set(), set(), {})

    def _lay_out(
        self, root: str, bound_folders: set[str], bound_files: set[str], links: dict[str, str]
    ) -> None:
        folders = {"/proc", "/dev/pts", *sizes.FOLDERS, *self.scratch.values()} | bound_folders
        files = {f"/dev/{name}": "" for name in DEVICES} | self.files
        files |= dict.fromkeys((*bound_files, *self.marks), "")
        for folder in folders:
            os.makedirs(root + folder, exist_ok=True)
        for path, text in files.items():
            os.makedirs(os.path.dirname(root + path), exist_ok=True)
            with open(root + path, "wb") as file:
                file.write(os.fsencode(text))
        # Links come last, so that nothing above is made through one, outside `root`.
        for path, target in (_LINKS | sizes.LINKS | links).items():
            os.makedirs(os.path.dirname(root + path), exist_ok=True)
            if not os.path.lexists(root + path):
                os.symlink(target, root + path)

    def _show(self, path: str) -> None:
        """Bind what `path` leads to, and repeat each link on the way there."""
        here, rest = "/", path.split("/")
        for _ in range(_MAX_LINK_HOPS):
            while rest and not os.path.islink(step := os.path.join(here, rest[0])):
                here = os.path.normpath(step)
                del rest[0]
            if not rest:
                # A link could lead to a whole prefix or a home folder, which are never shown.
                if os.path.exists(here) and not _too_wide(here):
                    self.binds.add(here)
                return
            self.links[step] = target = os.readlink(step)
            here = "/" if target.startswith("/") else here
            rest[:1] = target.split("/")

    def _inside_a_bind(self, path: str) -> bool:
        return any(path.startswith(f"{bind}/") for bind in self.binds)


def programs_of(prefix: str) -> list[str]:
    paths = (os.path.join(prefix, name) for name in sorted(_names_in(prefix)))
    return [
        path
        for path in paths
        if path.endswith("/pyvenv.cfg")
        or (_holds_programs(os.path.basename(path)) and os.path.isdir(path))
        # A Python may be installed there, but this is every program's data.
        if not path.endswith("/.local/share")
    ]


def system_folders() -> list[str]:
    """The system's program folders, but for those that a link leads to."""
    found = (path for prefix in SYSTEM_PREFIXES for path in programs_of(prefix))
    return [path for path in found if os.path.realpath(path) == path and os.path.isdir(path)]


def _holds_programs(name: str) -> bool:
    """Not every name that starts with "lib": a project's own `library` is none of the code's."""
    return name in _PROGRAM_FOLDERS or name in ("lib", "lib32", "lib64", "libx32", "libexec")


def _too_wide(path: str) -> bool:
    return path in ("/", "/home", "/root", "/etc", "/var", "/tmp") or (
        os.path.dirname(path) == "/home"
    )


def _names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
