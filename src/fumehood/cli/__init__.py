"""The `fumehood` command. `app.py` lists its subcommands."""

import os
import sys

__all__ = ["main"]


def main() -> None:
    import gc  # Here, since the module `fumehood.cli.gc` takes that name in this package.

    _fill_standard_streams()
    # Searching newly imported modules for garbage, then and at exit, is a tenth of a short run.
    gc.set_threshold(200_000)
    is_named = any(word.partition("=")[0] == "--name" for word in sys.argv[2:])
    if sys.platform == "linux" and sys.argv[1:2] in (["run"], ["exec"], ["shell"]) and not is_named:
        from fumehood.backends.native.launcher import launch_early

        launch_early()  # It loads while we do, and does nothing unless a native sandbox is wanted.

    from fumehood.cli import app

    app.main()


def _fill_standard_streams() -> None:
    """If one were closed, a later socket would take its number and be passed to the code."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
