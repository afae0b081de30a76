"""Hands a sandbox to its user: charges the tenant, and starts the record.

It loads only for a sandbox that is limited, audited, hooked or traced.
"""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from fumehood.errors import RateLimited
from fumehood.options import Options

if TYPE_CHECKING:
    from fumehood.audit.recorder import Recorder
    from fumehood.options.rate_limiter import Permit
    from fumehood.supervisor.core import Supervisor


async def admit(
    options: Options, source: "Supervisor | Callable[[], Awaitable[Supervisor]]", *, traced: bool
) -> "Supervisor":
    """What can refuse comes first, so that no sandbox is made, or used up, in vain."""
    recorder = recorder_for(options, traced=traced)
    if recorder:
        recorder.check()
    permit = await charge(options, recorder)
    try:
        supervisor = await source() if callable(source) else source
    except BaseException:
        if permit:
            permit.release()
        raise
    if permit:
        supervisor.release = permit.release
        supervisor.guest.after_end(permit.release)
    try:
        if not supervisor.guest.alive:
            supervisor.release()  # Its clean-ups may have been run already.
        elif recorder:
            from fumehood.supervisor.recording import Recording

            Recording(supervisor, recorder).begin()
    except BaseException:
        await supervisor.close()
        raise
    return supervisor


def recorder_for(options: Options, *, traced: bool = False) -> "Recorder | None":
    if not (options.audit or options.hooks or traced):
        return None
    from fumehood.audit.recorder import Recorder

    return Recorder(options, traced=traced)


async def charge(options: Options, recorder: "Recorder | None") -> "Permit | None":
    if options.rate_limiter is None:
        return None
    from fumehood.options.rate_limiter import RateLimiter

    try:
        if isinstance(options.rate_limiter, RateLimiter):
            return options.rate_limiter.acquire(options.tenant)
        from fumehood.supervisor import shared_limits

        return shared_limits.acquire(options.rate_limiter, options.tenant)
    except RateLimited as error:
        if recorder:
            recorder.denied("rate", None, error)
            await recorder.settle()
        raise
