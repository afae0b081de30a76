"""What an image's Python runs first. By then it is confined as tightly as the code will be.

Standard input holds the bundle, and after it this sandbox's setup. This stays Python 3.8.
"""

from __future__ import annotations

import marshal
import os
import sys

from ...guest import main as guest

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

_NEEDED = ("ctypes", "fcntl", "resource", "select", "signal", "struct", "termios", "_socket")
_OLDEST = (3, 8)


def main(_: object) -> NoReturn:
    setup: dict[str, Any] = marshal.loads(os.read(0, 1 << 20))
    if setup.get("probe"):
        _send_compiled_bundle()
    os.dup2(1, 0)
    if "gvisor" in setup:
        from ...guest import gvisor

        gvisor.enter(setup.pop("gvisor"), setup)
    for fd in setup["join"]:
        os.set_inheritable(fd, False)
    guest.main(setup)


def _send_compiled_bundle() -> NoReturn:
    """Only if this Python is fit. Compiling at every start would cost more than all the rest."""
    from importlib.util import MAGIC_NUMBER

    if sys.version_info < _OLDEST:
        os._exit(1)
    for name in _NEEDED:
        __import__(name)
    magic, modules, *rest = marshal.loads(os.pread(0, int(os.pread(0, 10, 0)), 10))
    for name, (is_package, source, code) in modules.items():
        if magic != MAGIC_NUMBER:
            code = marshal.dumps(compile(source, f"<{name[1:]}>", "exec", dont_inherit=True))
        modules[name] = (is_package, b"", code)
    data = marshal.dumps((MAGIC_NUMBER, modules, *rest))
    with open(1, "wb") as stream:
        stream.write(b"%010d" % len(data) + data)
    os._exit(0)
