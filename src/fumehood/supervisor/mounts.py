"""Makes a sandbox that has some of the host's files in it, and says what that gives up."""

from __future__ import annotations

import asyncio
import os
from dataclasses import replace
from typing import TYPE_CHECKING

from fumehood.backends import registry
from fumehood.backends.base import WORKSPACE
from fumehood.errors import ConfigError
from fumehood.options import Options
from fumehood.protections import Protection, Protections
from fumehood.workspace.binds import BindPlan

if TYPE_CHECKING:
    from fumehood.supervisor.core import Supervisor


async def create_with_mounts(kind: type[Supervisor], options: Options) -> Supervisor:
    """A supervisor whose guest has not been greeted yet."""
    if os.name != "posix":
        raise ConfigError(
            "mounts and a bound workspace need Linux or macOS; use WSL, or workspace_mode='review'"
        )
    plan = await _plan(options)
    try:
        targets = (str(mount.target) for mount in options.mounts)
        binds = (*options.binds, *plan.binds)
        options = replace(options, binds=binds, file_roots=(*options.file_roots, *targets))
        boundary = await registry.create(options)
    except BaseException:
        plan.close()
        raise
    boundary.protections = _with_mounts(boundary.protections, options)
    supervisor = kind(boundary, options)
    supervisor.guest.after_end(plan.close)
    supervisor.withheld, supervisor.git_settings = plan.withheld, plan.git_settings
    return supervisor


async def _plan(options: Options) -> BindPlan:
    """In a thread, since a workspace is walked. A cancelled call must still undo its work."""
    planning = asyncio.get_running_loop().run_in_executor(None, BindPlan, options)
    try:
        return await asyncio.shield(planning)
    except asyncio.CancelledError:
        planning.add_done_callback(_discard)
        raise


def _discard(planning: asyncio.Future[BindPlan]) -> None:
    if planning.exception() is None:
        planning.result().close()


def _with_mounts(below: Protections, options: Options) -> Protections:
    shown = {str(mount.target): mount.writable for mount in options.mounts}
    if options.workspace and options.workspace_mode != "review":
        shown[WORKSPACE] = options.workspace_mode == "direct"
    listed = (f"{target} ({'writable' if shown[target] else 'read-only'})" for target in shown)
    mounts = f"only {', '.join(listed)}"
    if below.backend != "gvisor":
        mounts += "; a socket or pipe there can be used even if it is read-only"
    if options.workspace and options.workspace_mode != "review":
        mounts += "; a file that the host adds or replaces later is neither withheld nor guarded"
    items = dict(below)
    if any(shown.values()):
        mounts += (
            "; a filter keeps out new setuid and setgid bits, but a file that has one is exposed"
        )
        uncounted = f"{below['disk'].by}; what is written to a mount is not counted"
        items["disk"] = replace(below["disk"], by=uncounted)
    items["mounts"] = Protection(True, mounts)
    return Protections(
        items, backend=below.backend, isolation=below.isolation, fingerprint=below.fingerprint
    )
