"""Lets the native back end's helpers load on another core while this process imports asyncio."""

import sys

from fumehood.backends.base import container_options
from fumehood.options import Options


def give_head_start(options: Options) -> None:
    """Call it at most once, just before the process's first sandbox is made with `options`."""
    if sys.platform != "linux" or options.backend not in ("auto", "native"):
        return
    may_be_elsewhere = container_options(options) or options.docker or options.snapshot
    has_own_template = options.image or options.packages or options.agent_user
    if options.isolation == "process" and not (may_be_elsewhere or has_own_template):
        from fumehood.backends.native.monitor_client import start_ahead

        start_ahead((options.preload, options.threads))
