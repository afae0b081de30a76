"""The fallback Python: a copy of the host's that runs in any image, even one with no libc."""

import hashlib
import os
import struct
import subprocess
import sys
from pathlib import Path

from fumehood.backends.docker import fallback_copier
from fumehood.backends.native.confine import FALLBACK
from fumehood.errors import ConfigError
from fumehood.storage.kinds import PYTHONS
from fumehood.storage.layers import Layer

_PT_DYNAMIC, _DT_RPATH, _DT_RUNPATH = 2, 15, 29

_held: dict[Path, Layer] = {}
"""For the life of this process, since its zygotes have them mounted."""


def ensure() -> str:
    """The folder to show at `FALLBACK`. Several may make it at once."""
    recipe = f"{os.path.realpath(sys.executable)} {sys.version}"
    name = hashlib.sha256(os.fsencode(recipe)).hexdigest()[:16]
    try:
        if not (layer := PYTHONS.find(name)):
            with PYTHONS.draft() as draft:
                _fill(draft.path)
                layer = draft.publish(name, label=sys.version.split()[0])
    except (OSError, ValueError, LookupError, StopIteration, subprocess.SubprocessError) as error:
        raise ConfigError(
            f"the image has no Python 3.8 or later, and this one cannot be lent to it"
            f" ({str(error)[:200]}); choose an image that has python3, or use backend='docker'"
        ) from None
    _held[layer.path] = layer
    return str(layer.path)


def _fill(draft: Path) -> None:
    fallback_copier.copy(str(draft), FALLBACK)
    for path in (draft, *draft.rglob("*")):
        if not path.is_symlink():
            is_program = path.name == "python3" or ".so" in path.suffixes
            path.chmod(0o755 if is_program or path.is_dir() else 0o644)
            if is_program and path.is_file():
                _inherit_library_path(path)
    if sys.platlibdir != "lib":
        (draft / sys.platlibdir).symlink_to("lib")


def _inherit_library_path(path: Path) -> None:
    """A RUNPATH, as pyenv's builds have, would make the loader ignore the RPATH that we set."""
    program = bytearray(path.read_bytes())
    if not program.startswith(b"\x7fELF"):
        return
    start, size, count = struct.unpack_from("<32xQ14xHH", program)
    for segment in range(start, start + size * count, size):
        kind, offset, length = struct.unpack_from("<I4xQ16xQ", program, segment)
        for place in range(offset, offset + length, 16) if kind == _PT_DYNAMIC else ():
            if struct.unpack_from("<q", program, place)[0] == _DT_RUNPATH:
                struct.pack_into("<q", program, place, _DT_RPATH)  # Ours comes later, and wins.
                path.write_bytes(program)
