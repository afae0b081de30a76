"""Finds a kernel for the machine, and those of its modules that the machine needs."""

import gzip
import lzma
import os
import re
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from fumehood.backends.microvm import host
from fumehood.errors import BackendUnavailable, ConfigError, FumehoodError

_BOOT = Path("/boot")
_LEAN = ("cloud", "kvm", "virt")  # Builds for virtual machines start sooner.


@dataclass(frozen=True)
class Kernel:
    """A Linux kernel that is installed on the host."""

    path: Path
    release: str

    def modules(self, names: Iterable[str]) -> dict[str, bytes]:
        """Each after those that it needs. One that is not found is taken to be built in."""
        # Beside the kernel first, as in a package that was only unpacked.
        tops = (self.path.parent.parent, self.path.parent.parent / "usr", Path("/"))
        folders = (top / "lib/modules" / self.release for top in tops)
        folder = next(filter(Path.is_dir, folders), None)
        files = {
            path.name.partition(".")[0].replace("-", "_"): path
            for path in (folder.rglob("*.ko*") if folder else ())
        }
        found: dict[str, bytes] = {}

        def add(name: str) -> None:
            if name in files:
                module = _unpacked(files.pop(name))
                needs = re.search(rb"\0depends=([\w,-]*)\0", module)
                for other in needs[1].decode().replace("-", "_").split(",") if needs else ():
                    add(other)
                found[name] = module

        for name in names:
            add(name)
        return found


def find(path: str | None) -> Kernel:
    """The kernel at `path`, or the best that the distribution has installed."""
    if path is not None:
        return _read(Path(path), ConfigError)
    installed = sorted(_BOOT.glob("vmlinuz-*"), key=_merit, reverse=True)
    if not installed:
        raise BackendUnavailable(
            f"the microvm back end found no kernel in {_BOOT}; install {host.KERNEL_PACKAGE},"
            " or set `kernel`"
        )
    readable = (path for path in installed if os.access(path, os.R_OK))
    return _read(next(readable, installed[0]), BackendUnavailable)


def _merit(path: Path) -> tuple[bool, list[int]]:
    return any(word in path.name for word in _LEAN), [*map(int, re.findall(r"\d+", path.name))]


def _read(path: Path, failure: type[FumehoodError]) -> Kernel:
    """The header is that of Linux's x86 boot protocol."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            header = file.read(1 << 16) or b""
    except OSError as error:
        remedy = "check the path in `kernel`"
        if isinstance(error, PermissionError):
            remedy = "let this user read it, or set `kernel` to a copy"
        raise failure(f"cannot read the kernel {str(path)!r}: {error.strerror}; {remedy}") from None
    release = None
    if header[0x202:0x206] == b"HdrS" and len(header) > 0x238 and header[0x236] & 1:
        release = re.match(
            rb"\d[\w.+~-]*", header[0x200 + struct.unpack_from("<H", header, 0x20E)[0] :]
        )
    if not release:
        raise failure(
            f"{str(path)!r} is not a Linux kernel for x86-64; set `kernel` to a bzImage,"
            " such as /boot/vmlinuz"
        )
    return Kernel(path.resolve(), release[0].decode())


def _unpacked(path: Path) -> bytes:
    data = path.read_bytes()
    if path.suffix == ".zst":
        import zstandard

        return zstandard.ZstdDecompressor().decompressobj().decompress(data)
    if path.suffix == ".xz":
        return lzma.decompress(data)
    return gzip.decompress(data) if path.suffix == ".gz" else data
