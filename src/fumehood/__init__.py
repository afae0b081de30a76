"""Run untrusted code so that it cannot harm the machine, its files, its secrets or its network."""

# Names load at first use: helper processes start through this file, and must do so quickly.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from fumehood.builds.api import abuild_image as abuild_image
    from fumehood.builds.api import build_image as build_image
    from fumehood.client.asynchronous import AsyncSandbox as AsyncSandbox
    from fumehood.client.asynchronous import arun as arun
    from fumehood.client.blocking import Sandbox as Sandbox
    from fumehood.client.commands import Script as Script
    from fumehood.client.files import AsyncFiles as AsyncFiles
    from fumehood.client.files import AsyncWatcher as AsyncWatcher
    from fumehood.client.files import FileEvent as FileEvent
    from fumehood.client.files import FileMatch as FileMatch
    from fumehood.client.files import Files as Files
    from fumehood.client.files import Listing as Listing
    from fumehood.client.files import Watcher as Watcher
    from fumehood.client.grading import Grade as Grade
    from fumehood.client.grading import agrade as agrade
    from fumehood.client.grading import grade as grade
    from fumehood.client.network import AsyncNetwork as AsyncNetwork
    from fumehood.client.network import AsyncPort as AsyncPort
    from fumehood.client.network import Network as Network
    from fumehood.client.network import Port as Port
    from fumehood.client.one_run import run as run
    from fumehood.client.pool import AsyncPool as AsyncPool
    from fumehood.client.pool import FailedJob as FailedJob
    from fumehood.client.pool import Job as Job
    from fumehood.client.pool import Pool as Pool
    from fumehood.client.process import AsyncProcess as AsyncProcess
    from fumehood.client.process import Piece as Piece
    from fumehood.client.process import Process as Process
    from fumehood.client.stored import Snapshot as Snapshot
    from fumehood.client.stored import import_snapshot as import_snapshot
    from fumehood.client.stored import list_sandboxes as list_sandboxes
    from fumehood.client.stored import list_snapshots as list_snapshots
    from fumehood.client.stored import sweep as sweep
    from fumehood.errors import ApplyConflict as ApplyConflict
    from fumehood.errors import AuditError as AuditError
    from fumehood.errors import BackendUnavailable as BackendUnavailable
    from fumehood.errors import ConfigError as ConfigError
    from fumehood.errors import FumehoodError as FumehoodError
    from fumehood.errors import FunctionError as FunctionError
    from fumehood.errors import PolicyDenied as PolicyDenied
    from fumehood.errors import ProtectionWarning as ProtectionWarning
    from fumehood.errors import RateLimited as RateLimited
    from fumehood.errors import SandboxGone as SandboxGone
    from fumehood.errors import SandboxPaused as SandboxPaused
    from fumehood.ops.files import FileEntry as FileEntry
    from fumehood.ops.files import Transfer as Transfer
    from fumehood.ops.sandbox import Stats as Stats
    from fumehood.ops.sandbox import Updated as Updated
    from fumehood.options.mounts import Mount as Mount
    from fumehood.options.network_credentials import Credential as Credential
    from fumehood.options.rate_limiter import Permit as Permit
    from fumehood.options.rate_limiter import RateLimiter as RateLimiter
    from fumehood.options.services import Service as Service
    from fumehood.options.tokens import Tokens as Tokens
    from fumehood.options.tokens import verify_token as verify_token
    from fumehood.protections import Protection as Protection
    from fumehood.protections import Protections as Protections
    from fumehood.result import Attempt as Attempt
    from fumehood.result import CellError as CellError
    from fumehood.result import Display as Display
    from fumehood.result import Result as Result
    from fumehood.rpc.messages import SandboxInfo as SandboxInfo
    from fumehood.store.records import LogEntry as LogEntry
    from fumehood.workspace.changes import Change as Change
    from fumehood.workspace.changes import Synced as Synced
    from fumehood.workspace.withheld import Withheld as Withheld

_NAMES = {
    "builds.api": "abuild_image build_image",
    "client.asynchronous": "AsyncSandbox arun",
    "client.blocking": "Sandbox",
    "client.commands": "Script",
    "client.files": "AsyncFiles AsyncWatcher FileEvent FileMatch Files Listing Watcher",
    "client.grading": "Grade agrade grade",
    "client.network": "AsyncNetwork AsyncPort Network Port",
    "client.one_run": "run",
    "client.pool": "AsyncPool FailedJob Job Pool",
    "client.process": "AsyncProcess Piece Process",
    "client.stored": "Snapshot import_snapshot list_sandboxes list_snapshots sweep",
    "errors": "ApplyConflict AuditError BackendUnavailable ConfigError FumehoodError"
    " FunctionError PolicyDenied ProtectionWarning RateLimited SandboxGone SandboxPaused",
    "ops.files": "FileEntry Transfer",
    "ops.sandbox": "Stats Updated",
    "options.mounts": "Mount",
    "options.network_credentials": "Credential",
    "options.rate_limiter": "Permit RateLimiter",
    "options.services": "Service",
    "options.tokens": "Tokens verify_token",
    "protections": "Protection Protections",
    "result": "Attempt CellError Display Result",
    "rpc.messages": "SandboxInfo",
    "store.records": "LogEntry",
    "workspace.changes": "Change Synced",
    "workspace.withheld": "Withheld",
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULES)

    def __getattr__(name):
        if name == "__version__":
            from importlib.metadata import version

            return version("fumehood")
        if name in ("audit", "tools"):
            return __import__(f"fumehood.{name}", fromlist=["__name__"])
        if name not in _MODULES:
            raise AttributeError(f"module 'fumehood' has no attribute {name!r}")
        value = globals()[name] = getattr(
            __import__(f"fumehood.{_MODULES[name]}", fromlist=[name]), name
        )
        return value

    def __dir__():
        return __all__
