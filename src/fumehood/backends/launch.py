"""How the guest gets into a sandbox: as a bundle of modules, read by a short bootstrap."""

from __future__ import annotations

import _imp
import marshal
import os

# `importlib.util` has the same, but would add 10 ms to the start of a monitor.
from _frozen_importlib_external import MAGIC_NUMBER, SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

GUEST_PACKAGES = ("wire", "shared", "guest")
_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))

# Run as `python -c BOOTSTRAP`, with `payload()` on standard input. It reads not a byte more, since
# the stream follows. The modules go under `_fumehood`, leaving `import fumehood` to the code.
BOOTSTRAP = """\
import sys
sys.path[:] = filter(None, sys.path)
import marshal, os, _frozen_importlib as machinery, _frozen_importlib_external as pyc
def read(size, data=b""):
    while len(data) < size:
        data += os.read(0, size - len(data)) or sys.exit(1)
    return data
magic, modules, entry, setup = marshal.loads(read(int(read(10))))
class Bundle:
    def find_spec(name, path=None, target=None):
        if name in modules:
            return machinery.ModuleSpec(name, Bundle, is_package=modules[name][0])
    def create_module(spec):
        pass
    def exec_module(module):
        _, source, code = modules.pop(module.__name__)
        usable = code and magic == pyc.MAGIC_NUMBER
        exec(marshal.loads(code) if usable else compile(source, "<guest>", "exec"), vars(module))
sys.meta_path.insert(0, Bundle)
__import__(entry, fromlist=["main"]).main(setup)
"""

_bundled: dict[str, tuple[bool, bytes, bytes]] = {}


def payload(
    setup: Mapping[str, object], entry: str = "guest.main", more_modules: Iterable[str] = ()
) -> bytes:
    """The bytes that make `BOOTSTRAP` call `main(setup)` of the module `entry`.

    `fumehood.guest.main` lists the keys of `setup`.
    """
    modules = {"_fumehood": (True, b"", b"")}
    for name in (*_guests_modules(), *more_modules):
        if name not in _bundled:
            _bundled[name] = _bundle(name)
        modules[f"_fumehood.{name}"] = _bundled[name]
        parent = name
        while parent := parent.rpartition(".")[0]:
            modules[f"_fumehood.{parent}"] = (True, b"", b"")
    data = marshal.dumps((MAGIC_NUMBER, modules, f"_fumehood.{entry}", dict(setup)), 4)
    return b"%010d" % len(data) + data


def base_environment(home: str, threads: int) -> dict[str, str]:
    """The variables that the guest starts with, and so every process in the sandbox."""
    # Numerical libraries would start a thread for each of the host's cores, and hit `pids`.
    pools = ("OMP", "OPENBLAS", "MKL", "NUMEXPR", "RAYON")
    return {
        "HOME": home,
        "LANG": "C.UTF-8",
        "MPLBACKEND": "Agg",
        # Output written before a kill must not be lost in a buffer.
        "PYTHONUNBUFFERED": "1",
        "POLARS_MAX_THREADS": str(threads),
        **{f"{pool}_NUM_THREADS": str(threads) for pool in pools},
    }


def preload_failure(module: object, message: object) -> str:
    """The error for a module that the guest could not import. Both came from the sandbox."""
    return (
        f"cannot preload {str(module)[:100]!r}: {str(message)[:300]!r};"
        " install it where the sandbox's Python is, or take it out of `preload`"
    )


def sources(*more_modules: str) -> bytes:
    """What a payload is made from, to key a cache."""
    payload({}, more_modules=more_modules)
    return b"".join(_bundled[name][1] for name in (*_guests_modules(), *more_modules))


def _guests_modules() -> list[str]:
    return ["guest.drivers.python"] + [
        f"{package}.{file[:-3]}"
        for package in GUEST_PACKAGES
        for file in sorted(os.listdir(os.path.join(_PACKAGE_FOLDER, package)))
        if file.endswith(".py") and file[0] != "_"
    ]


def _bundle(name: str) -> tuple[bool, bytes, bytes]:
    """Source for any Python, and bytecode that saves compiling where the version is ours."""
    path = os.path.join(_PACKAGE_FOLDER, *name.split(".")) + ".py"
    loader = SourceFileLoader(name, path)
    code = loader.get_code(name)
    assert code is not None
    # The host's paths are not for the sandbox. This is how importlib renames a moved file.
    _imp._fix_co_filename(code, f"<fumehood.{name}>")  # type: ignore[attr-defined]
    return False, loader.get_data(path), marshal.dumps(code)
