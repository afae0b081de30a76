"""What a back end provides: a boundary with the guest inside it, and one stream to that guest.

Every feature is written once, above this interface.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from fumehood.errors import BackendUnavailable, ConfigError
from fumehood.options import Options
from fumehood.options.table import DECLARED, select
from fumehood.protections import Protections

if TYPE_CHECKING:
    from fumehood.backends.disk.watch import Watch

WORKSPACE = "/workspace"
SANDBOX_UID = 1000
MONITORED = ("native", "gvisor")
"""The back ends that have the host's own programs, folders and layers."""
LIMITS = frozenset({"profile", "memory", "cpus", "pids", "disk"})
"""A back end honours these by enforcing them, or by saying in `protections` that it cannot."""

_BACK_ENDS_OWN = select(lambda it: it.enforced_by == "backend")


def container_options(options: Options) -> list[str]:
    """The options in use for which `auto` tries a container first."""
    if options.sudo:
        return ["runtime"] if options.runtime else []
    used = [name for name in ("runtime", "user", "capabilities") if getattr(options, name)]
    return used if options.readonly_root else [*used, "readonly_root"]


def has_users(options: Options) -> bool:
    """Whether the sandbox needs a root file system with owners, and users other than its own."""
    return bool(options.user or options.capabilities or not options.readonly_root)


class Stream(Protocol):
    """Bytes to and from the guest. One task reads and one task writes."""

    async def read(self) -> bytes:
        """Return the next bytes, a bounded amount, or b"" once the stream has ended or broken."""

    async def write(self, data: bytes) -> None:
        """Send all of `data`, waiting while the peer is slow. Raise `OSError` if it broke."""


@dataclass(frozen=True)
class Ending:
    """Why a sandbox ended by itself."""

    reason: str
    """A clause for an error message, such as "the container exited with status 1"."""
    limit: str | None = None
    """The option whose limit ended the whole sandbox, if one did."""

    @property
    def remedy(self) -> str:
        if self.limit == "host_disk":
            return "make room there, and start a new one"
        return "start a new one" + (f" with a higher `{self.limit}`" if self.limit else "")


class Usage(NamedTuple):
    """What a sandbox uses now, as the host sees it. None where it cannot tell."""

    cpu_time: float | None = None
    memory: int | None = None
    processes: int | None = None


class Capture(NamedTuple):
    """What a back end has kept for a snapshot, beyond the files that the guest can copy."""

    memory: bool = False
    """Whether it is the whole machine: memory, processes and every file."""
    size: int = 0


class CaptureUnfit(BackendUnavailable):
    """`Options.capture` cannot be used here. Nothing was left, so a start without it may follow."""


class Boundary(ABC):
    """One sandbox's confinement. The guest has been started; its hello may not have come yet."""

    stream: Stream
    protections: Protections
    workdir: str | None = None
    """The image's WORKDIR: where a user's commands run, if there is no `workspace` or `cwd`."""
    variables: Mapping[str, str] = {}
    """What the code's environment has, beyond the guest's own: the `user`'s name and home."""
    leased: bool = False
    """Whether the guest ends unless it hears from the supervisor, as it must across a network."""
    held_still: bool = False
    """True while the back end itself keeps the guest from answering, under its own deadline."""
    pause_keeps_memory: bool = True
    """If not, `pause` is never called: a named sandbox is stopped, and started again."""
    keeps_inodes: bool = False
    """Whether stored files have the same inodes and ctimes at every start."""
    ends_unseen: bool = False
    """Whether nothing on the host could show that `release` has yet to be done."""
    disk: "Watch | None" = None
    """The guard of its folders, where they have no hard cap and the host can see them."""
    secret: bytes = b""
    """The supervisor's own, which is kept with a copy of the memory, and is there again in one."""
    memory_left_out: str | None = None
    """Why it started without the memory that was kept for it, or why `capture` kept none."""

    def limit_hits(self) -> Mapping[str, int] | None:
        """How often `memory` and `pids` were hit so far, or None where only the guest can tell."""
        return None

    async def room(self, disk: int, wanted: int | None = None) -> int | None:
        """How much a file call may write, which `wanted` estimates. None under a hard cap."""
        if self.disk:
            return await self.disk.settle(disk // 2 if wanted is None else wanted)
        claim = self.protections.get("disk")
        return disk if claim and claim.waived else None

    def hides_command(self, name: str) -> bool:
        """Whether the user could expect this command here, because the host has it."""
        return False

    async def usage(self) -> Usage:
        return Usage()

    async def set_limit(self, name: str, old: Any, new: Any) -> bool:
        """Change an option in place, if it can be. Returns whether the kernel has confirmed it."""
        return False

    async def pause(self) -> None:
        """Return once nothing inside runs. It can still be destroyed, and ends with its owner."""
        raise ConfigError(f"the {self.protections.backend} back end cannot pause a sandbox")

    async def resume(self) -> None:
        raise ConfigError(f"the {self.protections.backend} back end cannot pause a sandbox")

    async def capture(self, name: str) -> Capture | None:
        """Keep, under `name`, what the guest cannot copy, such as a writable root.

        None if there is nothing of the kind. `Options.capture` starts a sandbox from it.
        Either way it keeps the image, for `Options.image_holder`, until `remove_capture`.
        """
        return None

    async def write_changes(self, archive: str) -> bool:
        """For a step of a build: write what it changed as a layer's tar archive.

        Returns whether the owners in it are real.
        """
        raise ConfigError(f"the {self.protections.backend} back end cannot run a build")

    async def hibernate(self) -> None:
        """Just before `destroy`: keep the memory for the next start on this `Options.storage`."""
        raise BackendUnavailable(f"the {self.protections.backend} back end cannot keep them")

    async def reopen(self) -> "Boundary | None":
        """After it has died, and before `destroy`: another that takes over its /workspace."""
        return None

    @abstractmethod
    async def why_ended(self) -> Ending:
        """Explain, in bounded time, a stream that ended before `destroy`. Never raises."""

    @abstractmethod
    async def destroy(self) -> None:
        """Kill everything inside and remove all that was made. A second call is harmless.

        What is under `Options.storage` stays, with every write that was acknowledged.
        If this is cancelled, the sandbox must still end.
        """

    async def release(self) -> None:
        """Like `destroy`, but may return early where the rest is certain and cannot be seen."""
        await self.destroy()


class Backend(ABC):
    """Makes boundaries. One instance serves a whole process, from any thread and event loop."""

    name: ClassVar[str]
    honours: ClassVar[frozenset[str]] = frozenset()
    """Of the options that are a back end's to enforce, those that it does. Others are refused."""
    remedies: ClassVar[Mapping[str, str]] = {}
    """For options that it refuses: why, or what to do."""
    keeps_storage: ClassVar[bool] = False
    """Whether it honours `Options.storage`, and so can hold a named sandbox."""
    fixed: ClassVar[tuple[str, ...]] = ("disk",)
    """The limits that its storage is made with."""

    def check_update(self, old: Options, new: Options) -> None:
        """Refuse a change with which a named sandbox's storage could not be started.

        Both have `binds` if the mounts change.
        """
        self.check(new)
        for name in self.fixed:
            if getattr(old, name) != getattr(new, name):
                raise ConfigError(
                    f"the {self.name} back end cannot change a sandbox's `{name}`; make another"
                    " sandbox from a snapshot of this one"
                )

    def check(self, options: Options) -> None:
        """Refuse, by name, an option that it does not honour. This comes before each `create`."""
        used = {
            name: repr(name)
            for name in (*_BACK_ENDS_OWN, *self.remedies)
            if name not in self.honours
            # What is off is not asked for.
            and (getattr(options, name) or None) != (DECLARED[name].default or None)
        }
        if "mounts" not in self.honours and (options.has_mounts or options.binds):
            is_workspace = options.has_mounts and not options.mounts
            shown = f"workspace_mode={options.workspace_mode!r}" if is_workspace else "'mounts'"
            used["mounts"] = shown
        for name, shown in used.items():
            remedy = self.remedies.get(name, "leave it out, or use another back end")
            raise ConfigError(f"the {self.name} back end cannot honour {shown}; {remedy}")

    @abstractmethod
    async def create(self, options: Options) -> Boundary:
        """Build a boundary and start the guest in it. Failure or cancellation leaves nothing.

        Raises `ConfigError` for a value that this back end cannot honour, and
        `BackendUnavailable` if it does not work here. A limit that cannot be enforced is only
        reported, in `protections`: the caller refuses or warns before any code runs.
        """

    async def locate(self, options: Options) -> str | None:
        """Where this process's environment says that sandboxes go, for `Options.engine`."""
        return None

    async def remove_storage(self, options: Options) -> None:
        """Remove all that is kept under `options.storage`. If there is none, that is no error."""
        return

    async def remove_capture(self, options: Options) -> None:
        """Remove `options.capture`. Storage that was started from it must stay whole."""
        return

    @abstractmethod
    async def collect_garbage(self) -> list[str]:
        """Remove what dead owners left, and describe each thing removed."""
