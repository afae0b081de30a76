"""The manager of named sandboxes' lives and records. The daemon and each server run one."""

from fumehood.manager.core import Manager
from fumehood.manager.managed import ManagedSandbox

__all__ = ["ManagedSandbox", "Manager"]
