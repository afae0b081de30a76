"""Runs Python cells in `__main__`. It is one file, since it may have to be started by exec.

The host adds a last line, which starts an `Interpreter` with the text of `python_notebook.py`.
It imports little that the guest has not, since a sandbox's first cell would wait for that.
"""

from __future__ import annotations

import _ast
import builtins
import ctypes
import fcntl
import io
import os
import re
import site
import sys
from _frozen_importlib_external import PathFinder
from _thread import RLock, get_ident
from binascii import b2a_base64

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any, NoReturn
else:
    import _signal as signal

_IS_COROUTINE = 0x80
_FUTURE_ANNOTATIONS = sys.modules["__future__"].annotations.compiler_flag
_REPRS = {
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
    "image/svg+xml": "_repr_svg_",
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "text/latex": "_repr_latex_",
    "application/json": "_repr_json_",
    "application/pdf": "_repr_pdf_",
    "application/javascript": "_repr_javascript_",
}
_BINARY = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")
_FOR_IPYTHON = r"(?m)^\s*([%!?]|>>> |In \[)|\?\s*$|=\s*[%!]"  # In a cell that Python refuses.
_BARE_MAGICS = ("cat", "cd", "cp", "env", "ls", "mkdir", "mv", "pip", "pwd", "rm", "who", "whos")
_OURS = r"^<(fumehood|guest)\b|/IPython/(core|utils)/"


class Control:
    """The socket. An interrupt never tears a line, and a fork or a late thread says nothing."""

    def __init__(self) -> None:
        self._fd = fcntl.fcntl(3, fcntl.F_DUPFD_CLOEXEC, 100)  # Out of the code's way.
        os.close(3)
        self._reader = open(self._fd, "rb", closefd=False)  # noqa: SIM115
        self._lock = RLock()
        self._pid, self._thread = os.getpid(), get_ident()
        self._in_cell = self._sending = self._interrupted = False
        self.interruptible = False
        self.room = 0

    @property
    def in_fork(self) -> bool:
        return os.getpid() != self._pid

    def next_cell(self) -> str:
        header = self._reader.readline()
        if not header:
            os._exit(0)
        words = header.split()
        length, self.room = map(int, words[:2])
        if words[-1].startswith(b"!"):
            exec(bytes.fromhex(words.pop()[1:].decode()), {})
        for word in words[2:]:
            name, is_set, value = bytes.fromhex(word.decode()).partition(b"=")
            os.environb.pop(name, None)
            if is_set:
                os.environb[name] = value
        if words[2:] and hasattr(sys.modules.get("urllib.request"), "install_opener"):
            sys.modules["urllib.request"].install_opener(None)  # It holds proxies and certificates.
        self._in_cell = True
        return self._reader.read(length).decode(errors="replace")

    def on_interrupt(self, *_: object) -> None:
        if self._sending:
            self._interrupted = True
        elif self.interruptible:
            raise KeyboardInterrupt

    def send(self, lines: bytes, *, last: bool = False) -> None:
        with self._lock:
            rest = memoryview(lines if self._in_cell else b"")
            self._in_cell &= not last
            self._sending = get_ident() == self._thread
            try:
                while rest:
                    rest = rest[os.write(self._fd, rest) :]
            finally:
                self._sending = False
        if self._interrupted:
            self._interrupted = False
            self.on_interrupt()

    def text(self, key: str, content: str) -> bytes:
        return _line("text", key, content[: self.room])


def _line(kind: str, name: str, data: str | bytes) -> bytes:
    data = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    return f"{kind} {name} ".encode() + b2a_base64(data)


def _imported(name: str) -> Any:
    __import__(name)
    return sys.modules[name]


class Screen:
    """Turns objects into displays."""

    def __init__(self, control: Control) -> None:
        self._control = control
        self._shown_figures: list[object] = []
        self.registered: Callable[[object], dict[str, Any]] = lambda thing: {}
        """The formats that libraries have told IPython of."""
        # A front end may add formats, with source that defines `more_formats(thing)`.
        self._extension: dict[str, Any] = {"more_formats": lambda thing: {}}
        if source := os.environ.pop("FUMEHOOD_FORMATS", None):
            exec(compile(source, "<fumehood>", "exec"), self._extension)

    def display(self, *things: object, raw: bool = False) -> None:
        """Show each object in its richest format. With `raw`, each maps MIME types to data."""
        for thing in things:
            if self._control.in_fork:
                print(repr(thing))
            elif raw and isinstance(thing, dict):
                self.send(thing)
            else:
                self.send(self.bundle_of(thing))

    def bundle_of(self, thing: object) -> dict[str, Any]:
        if self.shows_itself(thing):
            return {}
        return {"text/plain": repr(thing), **self.formats_of(thing)}

    def shows_itself(self, thing: Any) -> bool:
        """Let it, if it has a way of its own. That of plotly depends on finding a browser."""
        if isinstance(thing, getattr(sys.modules.get("plotly.basedatatypes"), "BaseFigure", ())):
            self._show_plotly(thing)
        elif "IPython" in sys.modules and hasattr(type(thing), "_ipython_display_"):
            thing._ipython_display_()
        else:
            return False
        return True

    def _show_plotly(self, figure: Any, *_: object, **__: object) -> None:
        plotly = _imported("plotly.io")
        page = plotly.to_html(figure, include_plotlyjs="cdn", full_html=False)
        data = {"text/html": page, "application/vnd.plotly.v1+json": plotly.to_json(figure)}
        self.send({"text/plain": "<plotly figure>", **data})

    def send(self, formats: dict[str, Any]) -> None:
        lines: list[bytes] = []
        for mime, data in formats.items():
            if mime in _BINARY and isinstance(data, str):
                data = _imported("base64").b64decode(data)
            elif not isinstance(data, (str, bytes)):
                data = _imported("json").dumps(data, default=repr)
            lines.append(_line("also" if lines else "display", "".join(mime.split()), data))
        self._control.send(b"".join(lines))

    def formats_of(self, thing: Any) -> dict[str, Any]:
        own = {**self._own_formats(thing), **self.registered(thing)}
        return {**own, **self._extension["more_formats"](thing)}

    def _own_formats(self, thing: Any) -> dict[str, Any]:
        figures: Any = getattr(sys.modules.get("matplotlib.figure"), "Figure", ())
        if issubclass(type(thing), figures):
            self._shown_figures.append(thing)
            image = io.BytesIO()
            thing.savefig(image, format="png", bbox_inches="tight")
            return {"image/png": image.getvalue()}
        bundle = _ask(thing, "_repr_mimebundle_", include=None, exclude=None)
        formats = dict(bundle) if isinstance(bundle, dict) else {}
        for mime, method in _REPRS.items():
            if mime in formats or (mime == "image/jpeg" and "image/png" in formats):
                continue
            if (data := _ask(thing, method)) is not None:
                formats[mime] = data
        return formats

    def show_figures(self, *_: object, **__: object) -> None:
        """Display pyplot's open figures, and close them so that the next chart starts afresh."""
        pyplot = sys.modules.get("matplotlib.pyplot")
        try:
            for number in pyplot.get_fignums() if pyplot else ():
                figure = pyplot and pyplot.figure(number)
                # One that was changed since it was displayed is not shown twice either.
                if figure and figure not in self._shown_figures and figure.get_children()[1:]:
                    self.display(figure)
        finally:
            self.close_figures()

    def close_figures(self) -> None:
        self._shown_figures.clear()
        if hasattr(sys.modules.get("matplotlib.pyplot"), "close"):
            sys.modules["matplotlib.pyplot"].close("all")

    def adapt(self, module: Any) -> None:
        """Make a library work in a cell: what it shows ends here, and not at a window."""
        if module.__name__ == "matplotlib.pyplot":
            module.show = lambda *_, **__: self.show_figures()
            module.Figure.show = lambda figure, *_, **__: self.display(figure)
        elif module.__name__ == "plotly.io":
            module.show = self._show_plotly
        elif module.__name__ == "multiprocessing":
            # Only a fork has the cells' functions, and from 3.14 a pool would wait for ever.
            # `set_start_method` would keep the code from choosing another.
            module.context._default_context._default_context = module.get_context("fork")
        else:
            module.Image.show = lambda image, *_, **__: self.display(image)


def _ask(thing: object, method: str, **keywords: object) -> object:
    # On the type, since some objects claim to have every attribute, and classes have no `self`.
    if not hasattr(type(thing), method):
        return None
    try:
        answer = getattr(thing, method)(**keywords)
    except NotImplementedError:
        return None
    except Exception as error:
        print(f"{type(thing).__name__}.{method} failed: {error!r}", file=sys.stderr)
        return None
    return answer[0] if isinstance(answer, tuple) and answer else answer  # (data, metadata)


class Adapter:
    """An import hook that hands over the libraries which must know of cells, once they load."""

    _DRAWING = ("matplotlib.pyplot", "PIL.Image", "plotly.io")
    _MODULES = (*_DRAWING, "linecache", "multiprocessing", "IPython")

    def __init__(self, adapt: Callable[[Any], None]) -> None:
        self._adapt = adapt
        for name in self._MODULES:
            if name in sys.modules:
                adapt(sys.modules[name])

    def find_spec(self, name: str, path: Any = None, target: object = None) -> Any:
        spec: Any = PathFinder.find_spec(name, path) if name in self._MODULES else None
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_adapt(module: ModuleType) -> None:
                load(module)
                if module.__name__ == name:
                    self._adapt(module)

            spec.loader.exec_module = load_and_adapt
        return spec


class Newcomers:
    """The last import hook. It finds what was written or installed while we were running."""

    def __init__(self) -> None:
        self._folder = site.getusersitepackages()
        self._changed_at = 0
        self._looked = False

    def refresh(self) -> bool:
        """Take in the user's site folder if it has changed, and say whether it had."""
        self._looked = False
        try:
            changed_at = os.stat(self._folder).st_mtime_ns
        except OSError:
            return False
        if changed_at == self._changed_at:
            return False
        self._changed_at = changed_at
        if self._folder not in sys.path:  # Ahead of the system's packages, as Python puts it.
            theirs = [at for at, entry in enumerate(sys.path) if entry.endswith("-packages")]
            sys.path.insert(min(theirs, default=len(sys.path)), self._folder)
        _forget_listings()
        site.addsitedir(self._folder)
        return True

    def find_spec(self, name: str, path: Any = None, target: object = None) -> Any:
        looked = self._looked
        if path is not None:
            return None
        # Libraries try many imports that fail, so look again only once in a cell.
        if not self.refresh() and not looked:
            _forget_listings()
        self._looked = True
        return PathFinder.find_spec(name)


def _forget_listings() -> None:
    """Not `importlib.invalidate_caches`, which imports modules: one of them may be half loaded."""
    for entry, finder in list(sys.path_importer_cache.items()):
        if finder is None:
            del sys.path_importer_cache[entry]
        elif hasattr(finder, "invalidate_caches"):
            finder.invalidate_caches()


class Interpreter:
    """Takes cells from the guest, and runs them one at a time."""

    def __init__(self, notebook: str) -> None:
        self._notebook = notebook
        self._ipython: Any = None
        self._control = Control()
        self.screen = Screen(self._control)
        self._newcomers = Newcomers()
        self._names = vars(sys.modules["__main__"])
        self._flags = _ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        self._flush_c_streams = ctypes.CDLL(None).fflush
        self._count = 0
        self._sources: dict[str, Any] = {}
        """The cache of `linecache`, or what is to go there once that is loaded."""
        self._loop: Any = None
        sys.argv = [""]
        vars(builtins).update(display=self.screen.display, __shell__=self._shell)
        sys.meta_path[:] = [Adapter(self._adapt), *sys.meta_path, self._newcomers]

    def _adapt(self, module: Any) -> None:
        if module.__name__ == "IPython":
            self._start_ipython()
        elif module.__name__ != "linecache":
            self.screen.adapt(module)
        elif hasattr(module, "cache"):  # The code may have a file of that name.
            module.cache.update(self._sources)
            self._sources = module.cache

    def _start_ipython(self) -> None:
        names: dict[str, Any] = {"__name__": "_notebook"}
        try:
            exec(compile(self._notebook, "<fumehood>", "exec"), names)
            self._ipython = names["start"](self)
        except Exception as error:  # The code's own import must still succeed.
            print(f"fumehood: this IPython cannot serve cells: {error!r}", file=sys.stderr)

    def _has_ipython(self) -> bool:
        try:
            return bool(_imported("IPython") and self._ipython)
        except ImportError:
            return False

    def serve(self) -> NoReturn:
        control = self._control
        while True:
            signal.signal(signal.SIGINT, control.on_interrupt)
            source = control.next_cell()
            try:
                try:
                    control.interruptible = True
                    code, lines = self._run(source)
                finally:
                    control.interruptible = False
            except BaseException as error:
                code, lines = self._describe(error)
            for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
                try:
                    stream.flush()  # type: ignore[union-attr]
                except Exception:
                    pass
            self._flush_c_streams(None)
            if control.in_fork:
                os._exit(code)
            control.send(b"%s= %d\n" % (lines, code), last=True)

    def _run(self, source: str) -> tuple[int, bytes]:
        _reopen_closed_streams()
        self._newcomers.refresh()
        if self._ipython:
            self._ipython.begin_cell(source)
        try:
            answer = self._present(self.evaluate(source))
        except BaseException:
            self.screen.close_figures()  # Half a chart must not end up in the next one.
            raise
        self.screen.show_figures()
        return answer

    def evaluate(self, source: str) -> object:
        """Run a cell, and return the value of its last expression."""
        self._count += 1
        name = f"<cell {self._count}>"
        tree = self._tree_of(io.StringIO(source, newline=None).readlines(), name)
        last = tree.body[-1] if tree.body else None
        parts: list[tuple[Any, str]] = [(tree, "exec")]
        if isinstance(last, _ast.Expr) and not source.rstrip().endswith(";"):
            tree.body.pop()
            parts.append((_ast.Expression(last.value), "eval"))
        programs = []
        for part, mode in parts:  # All of it, so that a cell which cannot compile does nothing.
            programs.append(compile(part, name, mode, self._flags, dont_inherit=True))
            self._flags |= programs[0].co_flags & _FUTURE_ANNOTATIONS
        for program in programs:
            value = eval(program, self._names)
            if program.co_flags & _IS_COROUTINE:
                value = self._await(value)
        return value

    def _tree_of(self, lines: list[str], name: str) -> _ast.Module:
        code = next((it for it in lines if it.strip() and it.lstrip()[0] != "#"), "")
        if indent := code[: len(code) - len(code.lstrip())]:
            lines = [it[len(indent) :] if it.startswith(indent) else it for it in lines]
        source = "".join(lines)
        ended = [line.rstrip("\n") + "\n" for line in lines]  # Or a caret is a column off.
        self._sources[name] = (len(source), None, ended, name)
        if _passes_for_python(source, self._names) and self._has_ipython():
            return self._transformed(source, name)
        try:
            return _parse(list(lines), name)
        except SyntaxError as error:
            if not re.search(_FOR_IPYTHON, source):
                raise
            if not self._has_ipython():
                if re.search(_FOR_IPYTHON, error.text or ""):
                    error.msg = (
                        "that syntax needs IPython; install it, as with `%pip install ipython`"
                    )
                raise
        return self._transformed(source, name)

    def _transformed(self, source: str, name: str) -> _ast.Module:
        blank = source[: len(source) - len(source.lstrip())].count("\n")  # Which IPython drops.
        python: str = self._ipython.transform_cell(source)
        return _syntax_tree("\n" * blank + python, name)

    def _present(self, value: object) -> tuple[int, bytes]:
        if isinstance(value, _ShellStatus):
            return value, b""
        if value is None or self._control.in_fork:
            return 0, b""
        vars(builtins)["_"] = value
        if self.screen.shows_itself(value):
            return 0, b""
        text = repr(value)
        if formats := self.screen.formats_of(value):
            self.screen.send({"text/plain": text[: self._control.room], **formats})
        return 0, self._control.text("value", text)

    def _await(self, coroutine: Any) -> object:
        """On a loop that lasts, but runs only meanwhile: other cells can use `asyncio.run`."""
        import asyncio

        if self._loop is None or self._loop.is_closed():
            self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        earlier = asyncio.all_tasks(self._loop)
        task = self._loop.create_task(coroutine)
        try:
            return self._loop.run_until_complete(task)
        except KeyboardInterrupt:
            if started := asyncio.all_tasks(self._loop) - earlier:
                for unfinished in started:
                    unfinished.cancel()
                self._loop.run_until_complete(asyncio.gather(*started, return_exceptions=True))
            raise

    def _shell(self, command: str) -> _ShellStatus:
        return self.run_command(_filled(command, {**self._names, **sys._getframe(1).f_locals}))

    def run_command(self, command: str) -> _ShellStatus:
        import subprocess

        sys.stdout.flush()
        shell = "/bin/bash" if os.access("/bin/bash", os.X_OK) else "/bin/sh"
        status = subprocess.call([shell, "-c", command])
        self._newcomers.refresh()
        return _ShellStatus(128 - status if status < 0 else status)

    def _describe(self, error: BaseException) -> tuple[int, bytes]:
        code = 1
        if isinstance(error, SystemExit) and isinstance(error.code or 0, int):
            code = int(error.code or 0) & 0xFF
            if code == 0:
                return 0, b""
        try:
            message = str(error)
        except BaseException:
            message = "(its message could not be made)"
        try:
            trace = _traceback(error)
        except BaseException:
            trace = ""  # As when memory is short. The state is worth more.
        parts = {"name": type(error).__name__, "message": message, "traceback": trace}
        return code, b"".join(self._control.text(*part) for part in parts.items())


class _ShellStatus(int):
    """How a `!command` ended. On a cell's last line it is the exit code, and no value."""


def _filled(command: str, names: dict[str, Any]) -> str:
    """With `{expression}` and `$name` filled in. As in IPython, one that fails leaves them all."""
    from string import Formatter

    def named(found: re.Match[str]) -> str:
        if found[1] is None:  # It is in single quotes.
            return found[0]
        return found[1] if found[1][0] == "$" else str(eval(found[1], names))

    try:
        parts = []
        for text, field, form, conversion in Formatter().parse(command):
            parts.append(re.sub(r"'[^']*'|\$(\$?[\w.]+)", named, text))
            if field is not None:
                value = eval(f"{field}:{form}" if form else field, names)  # A colon is a slice's.
                parts.append(str(Formatter().convert_field(value, conversion)))
        return "".join(parts)
    except Exception:
        return command


def _passes_for_python(source: str, names: dict[str, Any]) -> bool:
    """Whether it is meant for IPython, though Python might compile it: `cd /tmp` is a division."""
    word, _, rest = source.strip().partition(" ")
    if word in _BARE_MAGICS and word not in names:
        return "\n" not in rest and not rest.lstrip().startswith(("=", ",", ":"))
    return "get_ipython()" in source or source.startswith("In [")


def _reopen_closed_streams() -> None:
    """`exit()` closes standard input, and a stray `with` can close the others."""
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(getattr(sys, name), "closed", False) is True:
            mode = "w" if fd else "r"
            stream = open(fd, mode, 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
            setattr(sys, name, stream)


def _syntax_tree(source: str, name: str) -> _ast.Module:
    tree = compile(source, name, "exec", _ast.PyCF_ONLY_AST, dont_inherit=True)
    assert isinstance(tree, _ast.Module)
    return tree


def _parse(lines: list[str], name: str) -> _ast.Module:
    """Only a line that Python refuses is taken for a command, so strings stay as they are."""
    while True:
        try:
            return _syntax_tree("".join(lines), name)
        except SyntaxError as error:
            first = last = (error.lineno or 0) - 1
            line = lines[first].lstrip() if 0 <= first < len(lines) else ""
            if not line.startswith(("!", "%pip ", "%matplotlib")) or line.startswith("!!"):
                error.__traceback__ = None
                raise
        indent = lines[first][: -len(line)]
        while line.endswith("\\\n") and last + 1 < len(lines):
            last += 1
            line += lines[last]
        if line.startswith("%pip"):
            line = f"!'{sys.executable}' -m {line[1:]}"
        call = f"__shell__({line[1:]!r})" if line[0] == "!" else "pass"
        lines[first : last + 1] = [f"{indent}{call}\n", *["\n"] * (last - first)]


def _traceback(error: BaseException) -> str:
    """From the first frame of a cell on, and with none of ours."""
    import traceback

    report = traceback.TracebackException.from_exception(error)
    while report.stack and not report.stack[0].filename.startswith("<cell "):
        del report.stack[0]
    linked: list[Any] = [report]
    for part in linked:
        part.stack[:] = [frame for frame in part.stack if not re.search(_OURS, frame.filename)]
        others = (part.__cause__, part.__context__, *(getattr(part, "exceptions", None) or ()))
        linked += [other for other in others if other is not None]
    return "".join(report.format())
