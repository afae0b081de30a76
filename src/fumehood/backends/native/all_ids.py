"""Works on files that belong to the users inside a sandbox, whom an ordinary account is not."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, TypeVar

from fumehood.backends.native import apparmor, confine, identity

_P = ParamSpec("_P")
_R = TypeVar("_R")

_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import main; main()"


def call(function: Callable[_P, _R], *args: _P.args, **named: _P.kwargs) -> _R:
    """In a process with the rights of a monitor, unless we are root. It blocks."""
    if os.geteuid() == 0:
        return function(*args, **named)
    paths = [str(Path(__file__).parents[3]), *filter(os.path.isabs, sys.path)]
    argv = [*apparmor.prefix(), sys.executable, "-I", "-S", "-c", _PROGRAM, *paths]
    done = subprocess.run(argv, input=pickle.dumps((function, args, named)), capture_output=True)
    if done.returncode:
        raise OSError(0, os.fsdecode(done.stderr).strip().rpartition("\n")[2] or "it was killed")
    failure, answer = pickle.loads(done.stdout)
    if failure:
        raise failure
    result: _R = answer
    return result


def main() -> None:
    try:
        confine.enter_monitor(None, identity.ranges())
        function, args, named = pickle.load(sys.stdin.buffer)
        answer = None, function(*args, **named)
    except Exception as error:
        answer = error, None  # type: ignore[assignment]
    pickle.dump(answer, sys.stdout.buffer)
