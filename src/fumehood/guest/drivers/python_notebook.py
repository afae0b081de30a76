"""Makes the sandbox's own IPython a part of `python.py`, which loads this when a cell needs it.

IPython only rewrites cells and supplies the magics. The driver still runs and displays everything.
"""

from __future__ import annotations

import builtins
import os
import sys
from contextlib import suppress

from IPython.core.displaypub import DisplayPublisher
from IPython.core.formatters import DisplayFormatter
from IPython.core.interactiveshell import ExecutionInfo, ExecutionResult, InteractiveShell
from traitlets.config import Config

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def start(interpreter: Any) -> Any:
    screen = interpreter.screen

    class Publisher(DisplayPublisher):
        def publish(self, data: dict[str, Any], *_: object, **__: object) -> None:
            screen.display(data, raw=True)

        def clear_output(self, wait: bool = False) -> None:
            """What has been sent stays sent."""

    class Formatter(DisplayFormatter):
        def format(self, obj: object, include: Any = None, exclude: Any = None) -> tuple[Any, Any]:
            bundle = screen.bundle_of(obj)
            wanted = set(include or bundle).difference(exclude or ())
            return {mime: it for mime, it in bundle.items() if mime in wanted}, {}

        def registered(self, thing: object) -> dict[str, Any]:
            formats = {}
            for mime, formatter in self.formatters.items():
                with suppress(KeyError):
                    if mime != "text/plain" and formatter.lookup(thing):
                        formats[mime] = formatter(thing)
            drawn = {mime: it[0] if isinstance(it, tuple) else it for mime, it in formats.items()}
            return {mime: it for mime, it in drawn.items() if it is not None}

    class Shell(InteractiveShell):
        def init_display_formatter(self) -> None:
            self.display_formatter = Formatter(parent=self)
            self.configurables.append(self.display_formatter)

        def init_virtualenv(self) -> None:
            """It would add the folders of $VIRTUAL_ENV to the path."""

        def init_user_ns(self) -> None:
            super().init_user_ns()
            for name in ("exit", "quit", "open"):  # These would hide the driver's and Python's.
                self.user_ns.pop(name, None)

        def begin_cell(self, source: str) -> None:
            """Extensions such as autoreload work between cells."""
            self.last_execution_result = ExecutionResult(None)
            with suppress(Exception):  # IPython has said so, and one must not fail every cell.
                self.events.trigger("post_execute")
                self.events.trigger("pre_run_cell", ExecutionInfo(source, False, False, True, None))

        def system(self, cmd: str) -> int:
            status: int = interpreter.run_command(self.var_expand(cmd, depth=1))
            return status

        def run_cell(self, raw_cell: str, *_: object, **__: object) -> Any:
            """For magics such as %%capture."""
            outcome = ExecutionResult(None)
            outcome.result = interpreter.evaluate(raw_cell)
            if sys.displayhook is not sys.__displayhook__ and outcome.result is not None:
                sys.displayhook(outcome.result)
            return outcome

        def showtraceback(self, *_: object, **__: object) -> None:
            """A magic has caught the code's error, which must be the cell's."""
            if error := sys.exc_info()[1]:
                raise error

        showsyntaxerror = showtraceback

        def enable_gui(self, gui: object = None) -> None:
            """There are no windows."""

        def enable_matplotlib(self, gui: object = None) -> tuple[object, str]:
            return gui, "inline"

    def page(_: object, data: Any, *__: object, **___: object) -> None:
        print(data.get("text/plain", "") if isinstance(data, dict) else data)

    main = sys.modules["__main__"]
    before = dict(vars(main))
    shell = Shell.instance(
        user_module=main,
        display_pub_class=Publisher,
        ipython_dir=f"{os.environ['HOME']}/.fumehood/ipython",
        config=Config(HistoryManager={"enabled": False}, InteractiveShell={"colors": "nocolor"}),
    )
    screen.registered = shell.display_formatter.registered
    shell.set_hook("show_in_pager", page)
    vars(main).pop("_", None)
    vars(main).update(before)
    vars(builtins)["get_ipython"] = shell.get_ipython
    return shell
