"""What a native sandbox sees of the host: a fixed list of folders, and a made-up /etc and /dev."""

from __future__ import annotations

import os

from .confine import DEVICES, FALLBACK, IMAGE, scratch_folders

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


_PROGRAM_FOLDERS = ("bin", "sbin", "share", "include")  # And every lib*.
# What programs need from /etc. None of it is secret, or says who or where the host is.
_FROM_ETC = (
    "alternatives",
    "ld.so.cache",
    "fonts",
    "matplotlibrc",
    "mime.types",
    "os-release",
    "protocols",
    "services",
    "terminfo",
    "ssl/certs",
    "ssl/cert.pem",
    "ssl/openssl.cnf",
    "ca-certificates/extracted",
    "crypto-policies",
    "pki/ca-trust/extracted",
    "pki/tls/certs",
    "pki/tls/cert.pem",
    "pki/tls/openssl.cnf",
)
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
            "/etc/hostname": "sandbox\n",
            "/etc/hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n",
            "/etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
            "/etc/resolv.conf": "nameserver 127.0.0.1\n",
            **config["files"],
        }
        for prefix in ("/", "/usr", "/usr/local", *config["prefixes"]):
            self._show_programs_of(prefix)
        for name in _FROM_ETC:
            self._show(f"/etc/{name}")
        for name in _names_in("/etc"):
            if name.startswith("java-") and name.endswith("-openjdk"):
                self._show(f"/etc/{name}")
        self._show(config["python"])
        for path in config["shown"]:
            self._show(path)
        self.binds = {path for path in self.binds if not self._inside_a_bind(path)}
        self.links = {path: to for path, to in self.links.items() if not self._inside_a_bind(path)}
        self._bound_folders = set(filter(os.path.isdir, self.binds))

    def covered(self) -> list[str]:
        """The folders in view that a sandbox's own writable folders would hide."""
        return sorted(
            {
                f"{folder}/{path[len(folder) + 1 :].partition('/')[0]}"
                for folder in self.scratch.values()
                for path in self.binds
                if path.startswith(f"{folder}/")
            }
        )

    def lay_out(self, root: str) -> None:
        """Make the files, links and mount points under `root`."""
        self._lay_out(root, self._bound_folders, self.binds - self._bound_folders, self.links)
        if self.image:
            self._lay_out(root + IMAGE, {FALLBACK} if self.fallback else set(), set(), {})

    def _lay_out(
        self, root: str, bound_folders: set[str], bound_files: set[str], links: dict[str, str]
    ) -> None:
        folders = {"/proc", "/dev/pts", *self.scratch.values()} | bound_folders
        files = {f"/dev/{name}": "" for name in DEVICES} | self.files
        files |= dict.fromkeys(bound_files, "")
        for folder in folders:
            os.makedirs(root + folder, exist_ok=True)
        for path, text in files.items():
            os.makedirs(os.path.dirname(root + path), exist_ok=True)
            with open(root + path, "wb") as file:
                file.write(os.fsencode(text))
        # Links come last, so that nothing above is made through one, outside `root`.
        for path, target in (_LINKS | links).items():
            os.makedirs(os.path.dirname(root + path), exist_ok=True)
            if not os.path.lexists(root + path):
                os.symlink(target, root + path)

    def _show_programs_of(self, prefix: str) -> None:
        for name in _names_in(prefix):
            path = os.path.join(prefix, name)
            if path.endswith("/.local/share"):
                continue  # A Python may be installed there, but this is every program's data.
            if name == "pyvenv.cfg" or (_holds_programs(name) and os.path.isdir(path)):
                self._show(path)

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
