"""Makes a fork of the guest behave as `python script.py` does, from its start to its exit."""

from __future__ import annotations

import _io
import atexit
import builtins
import gc
import os
import site
import sys
from _frozen_importlib_external import SourceFileLoader
from _weakref import ref

from ..shared import linux
from ..shared.linux import signal
from . import state

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType, ModuleType
    from typing import Any, NoReturn

_FLUSH_FAILED = 120  # What Python itself exits with.
_Module = type(sys)
_LOADED_BY_GUEST = ("json", "select", "resource", "types", "operator", "keyword")
_STREAMS = ("stdin", "stdout", "stderr")
_WRAPPERS = ("gzip", "bz2", "lzma", "zipfile")


class _Marker:
    """Sits among a module's globals, and lives exactly as long as they do."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.names = names
        names["__fumehood_marker__"] = self


# A fork of the guest, or a copy of the sandbox's memory, would repeat the original's secrets.
RESEED = """\
import os, sys
for name in sys.modules.keys() & {"random", "numpy.random", "torch"}:
    sys.modules[name].seed()
if "multiprocessing.process" in sys.modules:
    sys.modules["multiprocessing.process"].current_process().authkey = os.urandom(32)
if "_ssl" in sys.modules:
    sys.modules["_ssl"].RAND_add(os.urandom(32), 32)
"""
_RESEED = compile(RESEED, "<fumehood>", "exec", dont_inherit=True)


def run(path: str, code: bytes, arguments: list[str], *, is_own: bool, last: bool) -> NoReturn:
    names = vars(start_afresh([path, *arguments]))
    working_folder = sys.path[0]
    if is_own and (folder := os.path.dirname(os.path.realpath(path))) != working_folder:
        sys.path.insert(0, folder)
    names.update(__file__=path, __loader__=SourceFileLoader("__main__", path))
    if sys.version_info < (3, 15):
        names["__cached__"] = None
    inherited = set(sys.modules) - {"__main__"}
    own_folders = (working_folder + "/", os.path.dirname(path) + "/")

    pid, status = os.getpid(), 0
    try:
        exec(compile(code, path, "exec", dont_inherit=True), names)
    except SystemExit as request:
        status = _status_of(request)
    except BaseException as error:
        status = _report(error)
    del names

    # Python's own shutdown takes apart every inherited module, and costs more than most runs.
    # This does the part that code can observe, in the same order.
    try:
        if "threading" in sys.modules:
            sys.modules["threading"]._shutdown()
        atexit._run_exitfuncs()
        _finalise([name for name in set(sys.modules) - inherited if _is_own(name, own_folders)])
    finally:
        _exit(status, last and os.getpid() == pid)


def rehearse(code: bytes) -> None:
    """Touch what `run` will, and change nothing."""
    for fd in range(3):
        _open_standard_stream(fd)
    os.access(f"{os.getcwd()}/.py", os.F_OK)
    os.path.isdir(site.USER_SITE or "/")
    signal.signal(signal.SIGINT, signal.getsignal(signal.SIGINT))
    names = vars(_Module("__main__"))
    names.update(__loader__=SourceFileLoader("__main__", ""))
    exec(compile(code, "", "exec", dont_inherit=True), names)
    with _io.open(os.devnull, "w", 1, "utf-8") as null:
        print(len(set(sys.modules)), _is_own("os", ()), file=null)
    _finalise([])
    linux.flush_c_streams(None)


def start_afresh(argv: list[str]) -> ModuleType:
    """Undo what being a fork shows, and return a new, empty `__main__`."""
    sys.argv = argv
    sys.orig_argv = [sys.executable, *argv]
    sys.meta_path[:] = [finder for finder in sys.meta_path if finder.__module__ != "__main__"]
    if state.search_path and state.search_path != sys.path:
        own, sys.path[:] = set(state.search_path) - set(sys.path), state.search_path
        sys.path_importer_cache.clear()
        for folder in sorted(it for it in own if it.endswith("-packages")):
            site.addsitedir(folder)  # At the start, what its editable installs name was not there.
    sys.path.insert(0, os.getcwd())
    for name in _LOADED_BY_GUEST:  # The code's own file of that name would have come first.
        if os.access(f"{name}.py", os.F_OK):
            sys.modules.pop(name, None)
    if site.ENABLE_USER_SITE and site.USER_SITE and os.path.isdir(site.USER_SITE):
        site.addsitedir(site.USER_SITE)
    for fd, name in enumerate(_STREAMS):
        setattr(sys, name, _open_standard_stream(fd))
        setattr(sys, f"__{name}__", getattr(sys, name))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    exec(_RESEED, {})

    frame: FrameType | None = sys._getframe(1)
    while frame:  # Our frames must not eat into the code's recursion limit.
        sys.setrecursionlimit(sys.getrecursionlimit() + 1)
        frame = frame.f_back

    main = sys.modules["__main__"] = _Module("__main__")
    vars(main)["__builtins__"] = builtins
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    return main


def _open_standard_stream(fd: int) -> object:
    # Line by line, so that a kill loses no line that was printed.
    mode, errors = "w" if fd else "r", "backslashreplace" if fd == 2 else "surrogateescape"
    stream: Any = _io.open(fd, mode, 1 if fd else -1, "utf-8", errors, "\n", closefd=False)
    stream.buffer.raw.name = f"<{_STREAMS[fd]}>"
    return stream


def _status_of(request: SystemExit) -> int:
    if request.code is None:
        return 0
    if isinstance(request.code, int):
        return request.code & 0xFF
    try:
        print(request.code, file=sys.stderr)
    except Exception:
        pass
    return 1


def _report(error: BaseException) -> int:
    """Print the traceback without our frame. A negative status is a signal to die of."""
    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
    try:
        sys.excepthook(type(error), error, error.__traceback__)
    except SystemExit as request:
        return _status_of(request)
    except BaseException:
        sys.__excepthook__(type(error), error, error.__traceback__)
    return -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1


def _is_own(name: str, folders: tuple[str, ...]) -> bool:
    module = sys.modules.get(name)
    if type(module) is not _Module:
        return False
    return name == "__main__" or str(vars(module).get("__file__")).startswith(folders)


def _finalise(modules: list[str]) -> None:
    # First, as the collector may close a descriptor before the buffer above it.
    _finish_files(close=False)
    markers = [ref(_Marker(vars(sys.modules.pop(name)))) for name in modules]
    gc.collect()  # Finalisers run with their globals whole.
    # A library may still hold one of the code's functions. A daemon thread would fail aloud.
    if len(sys._current_frames()) == 1:
        for marker in filter(None, [marker() for marker in markers]):
            for name in reversed(list(marker.names)):
                value = marker.names.get(name)
                if not isinstance(value, (type, _Module, type(run))) and name != "__builtins__":
                    del value
                    marker.names.pop(name, None)
    _finish_files(close=True)


def _finish_files(*, close: bool) -> None:
    """Flush every file. With `close`, also close those that write an ending, such as gzip's."""
    archive = getattr(sys.modules.get("zipfile"), "ZipFile", _io._IOBase)
    kinds = (_io._IOBase, archive)
    files: list[Any] = [item for item in gc.get_objects() if issubclass(type(item), kinds)]
    wrappers = [file for file in files if close and type(file).__module__ in _WRAPPERS]
    for group, action in ((files, "flush"), (wrappers, "close"), (wrappers and files, "flush")):
        for file in group:
            try:
                if type(file) is archive or file.writable():
                    getattr(file, action)()
            except Exception:
                pass


def _exit(status: int, last: bool) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        try:
            if stream and not getattr(stream, "closed", False):
                stream.flush()
        except Exception:
            status = status or _FLUSH_FAILED
    linux.flush_c_streams(None)
    if status < 0:
        signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    if last:
        linux.leave_memory_behind()
    os._exit(status & 0xFF)
