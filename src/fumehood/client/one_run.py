"""`run`. It imports the core only when called, so that a sandbox can be starting meanwhile."""

import sys
import threading
from collections.abc import Mapping
from typing import Unpack

from fumehood.backends.head_start import give_head_start
from fumehood.client import Data
from fumehood.options import OptionKeywords, resolve
from fumehood.result import Result

_first_call = threading.Lock()  # Taken once, and never released.


def run(
    code: str | bytes,
    *,
    language: str = "python",
    stdin: Data | None = None,
    files: Mapping[str, Data] | None = None,
    **options: Unpack[OptionKeywords],
) -> Result:
    """Run code in a sandbox of its own, and leave nothing behind.

    `files` maps paths under /workspace to their contents. The code's failure is in the result.
    """
    resolved = resolve(options)
    if "fumehood.supervisor.core" not in sys.modules and _first_call.acquire(blocking=False):
        give_head_start(resolved)

    from fumehood.client.asynchronous import run_resolved
    from fumehood.client.background import call

    return call(run_resolved(resolved, code, language, stdin, files))
