"""Runs in our image: copies its Python to a folder, from which it can run in any other image.

The copy is told where its loader and libraries are. So `sys.executable` is a real program, and no
variable such as LD_LIBRARY_PATH reaches the image's own programs.
"""

import glob
import os
import re
import shutil
import struct
import subprocess
import sys
import sysconfig
import tempfile

_PT_DYNAMIC, _PT_INTERP = 2, 3
_DT_STRTAB, _DT_RPATH, _DT_DEBUG = 5, 15, 21
# The name of a weak symbol that only profilers define. The library path takes its place.
_SPARE_TEXT = b"__gmon_start__\0"


def fill(folder: str) -> None:
    draft = tempfile.mkdtemp(dir=folder)
    try:
        copy(draft, folder)
        # `bin` comes last, so that a Python which can be started is whole.
        for name in ("lib", "bin"):
            try:
                os.rename(f"{draft}/{name}", f"{folder}/{name}")
            except OSError:
                if not os.path.isdir(f"{folder}/{name}"):
                    raise
    finally:
        shutil.rmtree(draft)


def copy(draft: str, folder: str) -> None:
    stdlib = sysconfig.get_path("stdlib")
    left_out = shutil.ignore_patterns("test", "site-packages", "sitecustomize*", "config-*")
    shutil.copytree(stdlib, f"{draft}/lib/{os.path.basename(stdlib)}", ignore=left_out)
    programs = [sys.executable, *glob.glob(f"{stdlib}/lib-dynload/*.so")]
    needs = subprocess.run(["ldd", *programs], capture_output=True, text=True, check=True).stdout
    libraries = set(re.findall(r"=> (/\S+)", needs))
    libraries.update(glob.glob("/usr/lib/*/libgcc_s.so.1"))  # libc loads it when a thread exits.
    for library in libraries:
        shutil.copy(library, f"{draft}/lib")

    with open(sys.executable, "rb") as file:
        program = bytearray(file.read())
    loader = _relocate(program, f"{folder}/lib/ld.so".encode(), f"{folder}/lib".encode())
    shutil.copy(loader, f"{draft}/lib/ld.so")
    os.mkdir(f"{draft}/bin")
    with open(os.open(f"{draft}/bin/python3", os.O_WRONLY | os.O_CREAT, 0o755), "wb") as file:
        file.write(program)
    os.symlink("python3", f"{draft}/bin/python")


def _relocate(program: bytearray, loader: bytes, libraries: bytes) -> str:
    """Edit a 64-bit, little-endian ELF file in place. Returns the loader that it named."""
    start, size, count = struct.unpack_from("<32xQ14xHH", program)
    # Each is a type, an offset in the file, an address and a length.
    segments = [struct.unpack_from("<I4xQQ8xQ", program, start + size * n) for n in range(count)]

    def replace(offset: int, room: int, text: bytes) -> None:
        if len(text) >= room:
            raise ValueError(f"its Python has no room for the path {text.decode()}")
        program[offset : offset + room] = text.ljust(room, b"\0")

    _, offset, _, length = next(each for each in segments if each[0] == _PT_INTERP)
    named = program[offset : offset + length].rstrip(b"\0").decode()
    replace(offset, length, loader)

    _, offset, _, length = next(each for each in segments if each[0] == _PT_DYNAMIC)
    entries = {
        struct.unpack_from("<q", program, place)[0]: place
        for place in range(offset, offset + length, 16)
    }
    (address,) = struct.unpack_from("<Q", program, entries[_DT_STRTAB] + 8)
    strings = next(
        address - begins + at for _, at, begins, span in segments if 0 <= address - begins < span
    )
    spare = program.index(_SPARE_TEXT, strings)
    replace(spare, len(_SPARE_TEXT), libraries)
    # Only debuggers read the entry that this takes.
    struct.pack_into("<qQ", program, entries[_DT_DEBUG], _DT_RPATH, spare - strings)
    return named


if __name__ == "__main__":
    fill(sys.argv[1])
