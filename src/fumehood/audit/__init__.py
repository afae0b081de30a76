"""The events that `hooks=` get and `audit=` writes, and the reading of a log."""

from fumehood.audit.chain import Verdict, read, verify
from fumehood.audit.events import (
    Connection,
    Denied,
    Event,
    EventsDropped,
    FileChanged,
    FunctionCalled,
    PolicyChanged,
    PortClosed,
    PortOpened,
    RunFinished,
    RunStarted,
    SandboxEnded,
    SandboxPaused,
    SandboxResumed,
    SandboxStarted,
    SnapshotTaken,
)

__all__ = [
    "Connection",
    "Denied",
    "Event",
    "EventsDropped",
    "FileChanged",
    "FunctionCalled",
    "PolicyChanged",
    "PortClosed",
    "PortOpened",
    "RunFinished",
    "RunStarted",
    "SandboxEnded",
    "SandboxPaused",
    "SandboxResumed",
    "SandboxStarted",
    "SnapshotTaken",
    "Verdict",
    "read",
    "verify",
]
