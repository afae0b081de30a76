"""Calls a function once the owner has died, even of `kill -9`.

The watchdog is a process that waits for the end of a pipe whose other end only the owner holds.
"""

import os
import subprocess
import sys
from collections.abc import Callable, Sequence

from fumehood import errors

_pipes: set[int] = set()


class Watchdog:
    """One waiting process. `dismiss` ends it without the call."""

    def __init__(
        self, function: Callable[..., None], *words: str, keep: Sequence[int] = ()
    ) -> None:
        """`function`, of a module's top level, gets `words`, and has the descriptors in `keep`."""
        end, name = len(words) + 1, function.__name__
        start = (
            f"import sys; sys.stdin.read(); sys.path[:] = sys.argv[{end}:]; "
            f"from {function.__module__} import {name}; {name}(*sys.argv[1:{end}])"
        )
        command = [sys.executable, "-I", "-c", start, *words]
        command += _search_path()
        if os.name == "posix":  # A shell waits at a hundredth of the cost.
            command = ["/bin/sh", "-c", 'read -r _; exec "$@"', "fumehood-watchdog", *command]
        theirs, self._pipe = os.pipe()
        try:
            self._process = subprocess.Popen(
                command,
                stdin=theirs,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd=os.path.abspath(os.sep),
                start_new_session=True,
                pass_fds=keep,
            )
        except OSError as error:
            os.close(self._pipe)
            raise errors.BackendUnavailable(
                f"cannot start a watchdog process: {error.strerror}; try again"
            ) from error
        finally:
            os.close(theirs)
        _pipes.add(self._pipe)

    def dismiss(self) -> None:
        if self._pipe in _pipes:
            _pipes.remove(self._pipe)
            self._process.kill()
            self._process.wait()
            os.close(self._pipe)


def _search_path() -> list[str]:
    """Not the script's folder or a project's source, where code in a sandbox may have written."""
    stdlib = os.path.dirname(os.__file__)
    ours = os.path.dirname(os.path.dirname(os.path.abspath(errors.__file__)))
    paths = [os.path.abspath(it) for it in sys.path if it]
    own = [it for it in paths if it.startswith(stdlib) or it.endswith((".zip", "DLLs"))]
    return [*own, *(it for it in paths if it == ours or it.endswith("-packages")), ours]


def _close_pipes() -> None:
    """A fork of the owner must not keep its watchdogs waiting."""
    while _pipes:
        os.close(_pipes.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_pipes)
