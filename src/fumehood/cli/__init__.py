"""The `fumehood` command. `contents.py` lists its subcommands."""

import os
import sys

__all__ = ["main"]


def main() -> None:
    import gc  # Here, since the module `fumehood.cli.gc` takes that name in this package.

    _fill_standard_streams()
    # Searching newly imported modules for garbage, then and at exit, is a tenth of a short run.
    gc.set_threshold(200_000)
    if sys.argv[1:] in (["-h"], ["--help"]) and _showed_overview():
        return
    if sys.platform == "linux":
        from fumehood.cli.handover import hand_over, is_named

        hand_over()
        if sys.argv[1:2] in (["run"], ["exec"], ["shell"]) and not is_named():
            from fumehood.backends.native.launcher import launch_early

            launch_early()  # It loads while we do, and is idle unless a native sandbox is wanted.

    from fumehood.cli import app

    app.main()


def _showed_overview() -> bool:
    from fumehood.cli.contents import overview

    try:
        return bool(os.write(1, f"{overview()}\n".encode()))
    except OSError:
        return False  # `app` meets the same fault, and reports it.


def _fill_standard_streams() -> None:
    """If one were closed, a later socket would take its number and be passed to the code."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
