"""What every adapter says: to a user who lacks the framework, and to a model that hit a wall."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from fumehood import ConfigError, FumehoodError, PolicyDenied, RateLimited, Result
from fumehood.supervisor.outcome import without_host_note

WORKSPACE = "/workspace"

_MOST_DENIALS = 3
_LIMITS = {
    "timeout": "it ran out of time, and was stopped",
    "memory": "it ran out of memory",
    "pids": "it hit the limit on processes and threads",
    "disk": "the disk is full",
    "host_disk": "the host's disk is nearly full",
}

_log = logging.getLogger("fumehood.integrations")


@contextmanager
def needs(extra: str) -> Iterator[None]:
    """Goes round a framework's imports. One that is too old fails them too."""
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"this adapter's framework is missing or too old ({error});"
            f" run: pip install 'fumehood[{extra}]'",
            name=error.name,
        ) from None


def stderr_of(result: Result) -> str:
    return without_host_note(result.stderr)


def notices(result: Result) -> str:
    """Lines that tell a model which limits and denials lie behind a failure or a cut."""
    lines = ["the output was too long, and its end was dropped"] if result.truncated else []
    if not result.ok:
        if result.limit in _LIMITS:
            lines.append(_LIMITS[result.limit])
        denied = {f"{tried.host}:{tried.port}" for tried in result.network if not tried.allowed}
        lines += [f"the network policy denies {to!r}" for to in sorted(denied)[:_MOST_DENIALS]]
    return "".join(f"\n[sandbox: {line}]" for line in lines)


def for_model(error: FumehoodError) -> str:
    """One line that a model may read. What it cannot act on may name the host, so is logged."""
    if isinstance(error, ConfigError | PolicyDenied | RateLimited):
        return str(error)
    _log.warning("the sandbox failed: %s", error)
    return "the sandbox is not available"


def refusal(error: FumehoodError) -> Result:
    """A command that fumehood could not run, as one that failed. 125 is as on the command line."""
    return Result(exit_code=125, stderr_bytes=for_model(error).encode(errors="replace"))


def within(asked: float | None, ceiling: float | None) -> float | None:
    """The timeout for a call where the model may choose: it can shorten the sandbox's only."""
    return min(filter(None, (asked, ceiling)), default=None)
