"""Turns the guest's report, and what the host saw for itself, into a `Result`. It does no I/O."""

import re
from collections.abc import Callable, Collection
from typing import Any

from fumehood.result import Result, Status

SIGKILL = 9
TIMEOUT_EXIT_CODE = 124
KILLED_EXIT_CODE = 128 + SIGKILL
_NOT_FOUND_EXIT_CODE = 127
_TOO_LARGE_EXIT_CODE = 128 + 25  # SIGXFSZ.
_TOO_LARGE = b"File too large"
_LIMITS = ("memory", "pids", "disk", "host_disk", "shm")

# The kernel keeps no count of these. The words can only suggest `limit`, never change `status`.
_SYMPTOMS = {
    "pids": (b"can't start new thread", b"fork: Resource temporarily unavailable"),
    "disk": (b"No space left on device", b"no space left on device", _TOO_LARGE),
}


def build(
    report: dict[str, Any],
    *,
    stdout: bytes,
    stderr: bytes,
    truncated: bool,
    elapsed: float,
    hit: Collection[str],
    alone: bool,
    stored: bool = False,
    guarded: bool = False,
) -> Result:
    """`hit` are limits that the host saw hit; unless `alone`, perhaps by another process.

    `stored` is whether /dev/shm is apart from `disk`. A `guarded` disk kills, and is never full.
    """
    signal = int(_bounded(report.get("signal"), 64))
    exit_code = 128 + signal if signal else int(_bounded(report.get("code"), 255))
    status: Status = "signalled" if signal else "exited"
    killed_for = report.get("killed_for")
    claimed = report["hit"] if isinstance(report.get("hit"), list) else []

    if guarded:
        claimed = ["host_disk" if it == "disk" else it for it in claimed]
    elif not stored:
        claimed = ["disk" if it == "shm" else it for it in claimed]
    symptoms = {**_SYMPTOMS, "disk": (_TOO_LARGE,)} if guarded or "shm" in claimed else _SYMPTOMS

    def was_hit(limit: str) -> bool:
        if limit == killed_for or (
            limit == "disk" and stored and exit_code == _TOO_LARGE_EXIT_CODE
        ):
            return True
        if limit in hit or limit in claimed:
            return alone or (exit_code == KILLED_EXIT_CODE if limit == "memory" else exit_code != 0)
        return exit_code != 0 and any(words in stderr[-4096:] for words in symptoms.get(limit, ()))

    limit = next(filter(was_hit, _LIMITS), "max_output" if truncated else None)
    if killed_for in ("timeout", "lifetime"):
        status, exit_code, limit = "timeout", TIMEOUT_EXIT_CODE, killed_for
    elif limit == "memory" and exit_code != 0:
        status, exit_code = "out_of_memory", KILLED_EXIT_CODE
    elif limit == "shm":  # Its size is a share of that. Nothing was killed.
        limit = "memory"
    return Result(
        stdout_bytes=stdout,
        stderr_bytes=stderr,
        exit_code=exit_code,
        status=status,
        limit=limit,
        truncated=truncated,
        duration=_bounded(report.get("duration", elapsed), elapsed),
        cpu_time=_bounded(report.get("cpu_time"), 1e9),
        peak_memory=int(_bounded(report.get("peak_memory"), 1 << 60)),
    )


def hidden_command_note(
    report: dict[str, Any], command: str, stderr: bytes, is_hidden: Callable[[str], bool]
) -> bytes:
    """Explain a command that was not found, if the host has it.

    Only names in the caller's own `command` are looked up, so code cannot probe the host this way.
    """
    if report.get("code") != _NOT_FOUND_EXIT_CODE:
        return b""
    missing = re.findall(
        rb"([^\s:]{1,255}): (?:command not found|not found|No such)", stderr[-512:]
    )
    words = set(re.split(r"[\s;&|()`'\"]+", command))
    for name in (found.decode(errors="replace") for found in missing):
        if name in words and "/" not in name and is_hidden(name):
            return (
                f"fumehood: the host has {name!r}, but in a folder that the sandbox cannot see;"
                " install it under /usr or /usr/local, or use an image that has it\n"
            ).encode()
    return b""


def without_host_note(output: str) -> str:
    """That note is for the sandbox's owner. To a model it would tell what the host has."""
    return re.sub(r"fumehood: the host has '.{1,300}, or use an image that has it\n", "", output)


def _bounded(value: object, most: float) -> float:
    return float(min(max(value, 0), most)) if isinstance(value, int | float) else 0.0
