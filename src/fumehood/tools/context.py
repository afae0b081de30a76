"""One sandbox as the tools use it, with what the model has started there."""

import itertools
from typing import TYPE_CHECKING

from fumehood import AsyncSandbox, Sandbox
from fumehood.options import Options
from fumehood.tools.pace import Pace
from fumehood.tools.policy import ToolPolicy

if TYPE_CHECKING:
    from fumehood import AsyncPort, Port
    from fumehood.tools.processes import Followed

# Shared, so that an id from a sandbox that has been replaced names nothing in the next.
process_ids = itertools.count(1)


class ToolContext:
    """What each tool is given, beside its arguments."""

    def __init__(self, box: Sandbox | AsyncSandbox, policy: ToolPolicy) -> None:
        self.box = box
        self.policy = policy
        self.pace = Pace(blocking=isinstance(box, Sandbox))
        self.processes: dict[int, Followed] = {}
        self.ports: dict[int, Port | AsyncPort] = {}

    def timeout(self, asked: float | None = None) -> float | None:
        return timeout_for(self.box.options, self.policy, asked)


def longest_timeout(options: Options, policy: ToolPolicy) -> float | None:
    return policy.max_timeout or options.timeout


def timeout_for(options: Options, policy: ToolPolicy, asked: float | None = None) -> float | None:
    """What was asked for, or else the sandbox's own, but no more than the longest."""
    wanted = options.timeout if asked is None else asked
    limits = [limit for limit in (wanted, longest_timeout(options, policy)) if limit is not None]
    return min(limits, default=None)
