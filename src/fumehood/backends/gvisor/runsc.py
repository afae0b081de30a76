"""Finds gVisor's program, and checks its age."""

import os
import re
import shutil
import subprocess
from functools import lru_cache
from typing import NamedTuple

from fumehood.backends.text import one_line
from fumehood.errors import BackendUnavailable
from fumehood.options import Options

REMEDY = (
    "install runsc from https://gvisor.dev/docs/user_guide/install/ or from Debian 13, and put it"
    " on PATH or give its path in `runtime`"
)
_OLDEST = "20240729"  # The first that was tested. Those of 2023 cannot go on after a checkpoint.
_ANSWER_SECONDS = 20


class Runsc(NamedTuple):
    """One build of it."""

    path: str
    version: str
    size: int


def find(options: Options) -> Runsc:
    """By `runtime`: a path, or a name on PATH. For the daemon, that is its client's PATH."""
    name = os.path.expanduser(options.runtime or "runsc")
    if not (path := shutil.which(name, path=options.python and options.python.search_path)):
        where = "is no program" if "/" in name else "is not on PATH"
        raise BackendUnavailable(f"the gvisor back end cannot start: {name!r} {where}; {REMEDY}")
    info = os.stat(path := os.path.realpath(path))
    return Runsc(path, _version(path, info.st_ino, info.st_ctime_ns), info.st_size)


@lru_cache(maxsize=8)
def _version(path: str, *stamp: int) -> str:
    def unfit(cause: str) -> BackendUnavailable:
        return BackendUnavailable(f"the gvisor back end cannot start: {path!r} {cause}; {REMEDY}")

    try:
        said = subprocess.run(
            [path, "--version"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_ANSWER_SECONDS,
            env={},
        ).stdout.decode(errors="replace")
    except OSError as error:
        raise unfit(f"does not run ({error.strerror})") from None
    except subprocess.TimeoutExpired:
        raise unfit("does not answer") from None
    if not (found := re.match(r"runsc version (\S+)", said)):
        raise unfit("is not gVisor's runsc")
    # A build from source names no date, and is judged by whether it starts.
    if (date := re.search(r"20\d{6}", found[1])) and date[0] < _OLDEST:
        raise unfit(f"is too old ({date[0]}; the least is {_OLDEST})")
    return one_line(found[1])
