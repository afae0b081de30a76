"""What fumehood raises when it cannot do its job. The code's own failure is a `Result`."""


class FumehoodError(Exception):
    """The root of fumehood's errors. The message is one line: the cause, then the remedy."""


class ConfigError(FumehoodError, ValueError):
    """An option or argument is wrong. Nothing was changed, and a live sandbox is still usable."""


class BackendUnavailable(FumehoodError):
    """This machine or engine cannot make the sandbox that was asked for. No code ran."""


class SandboxGone(FumehoodError):
    """The sandbox has ended, and every further call on it fails. Make a new one."""


class SandboxPaused(FumehoodError):
    """The sandbox is paused, so the call was not made. Resume it, and call again."""


class PolicyDenied(FumehoodError):
    """The sandbox's policy refuses this call. The sandbox is still usable."""


class ApplyConflict(FumehoodError):
    """`paths` are no longer as they were when reviewed or copied. Nothing was written."""

    def __init__(self, message: str, paths: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.paths = paths


class RateLimited(FumehoodError):
    """Too much was asked for at once. Try again after `retry_after` seconds."""

    def __init__(self, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class FunctionError(Exception):
    """Raise it in a host function to send the code a message. No other error's text gets in."""


class AuditError(FumehoodError):
    """The audit log cannot be written, or read. The code was not run; a sandbox is still usable."""


class ProtectionWarning(UserWarning):
    """A default protection cannot be enforced here. `Sandbox.protections` says what holds."""


def would_need(work: str, backend: str) -> BackendUnavailable:
    """For `fumehood doctor`, which changes nothing."""
    return BackendUnavailable(
        f"it would first have to {work}; run one sandbox with --backend {backend} and the same"
        " options, which does that"
    )
