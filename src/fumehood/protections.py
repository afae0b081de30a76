"""What holds in one sandbox, and by what."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Protection:
    """One promise, as it stands in one sandbox."""

    enforced: bool
    by: str
    """The means that enforces it; where it is not enforced, what stands in for it or why not."""
    remedy: str = ""
    """How to close the gap, where there is one."""
    waived: bool = False
    """Whether the gap gives only a warning, even if its option was given. That is so for a `disk`
    that the host cannot watch, since the option also says how much room to provide."""


class Protections(Mapping[str, Protection]):
    """Each `Protection` by name.

    The names are files, network, processes, privileges, syscalls, memory, cpus, pids, disk,
    timeout and max_output; and mounts, where there are any.
    """

    def __init__(
        self,
        items: Mapping[str, Protection],
        *,
        backend: str,
        isolation: str,
        fingerprint: str | Callable[[], str],
        pause_keeps_memory: bool = True,
    ) -> None:
        self._items = dict(items)
        self.backend = backend
        """The back end that made the sandbox."""
        self.isolation = isolation
        """`"process"` where the host's kernel is shared, `"gvisor"` or `"vm"`."""
        self.pause_keeps_memory = pause_keeps_memory
        """If not, a pause keeps only a named sandbox's files, and any other cannot be paused."""
        self._fingerprint = fingerprint

    @property
    def fingerprint(self) -> str:
        """A digest of the seccomp profile and the image together."""
        if not isinstance(self._fingerprint, str):
            self._fingerprint = self._fingerprint()  # Most sandboxes are never asked.
        return self._fingerprint

    def __getitem__(self, name: str) -> Protection:
        return self._items[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        lines = [f"{self.backend} sandbox ({self.isolation}), fingerprint {self.fingerprint}"]
        for name, item in self._items.items():
            lines.append(f"  {name}: {'' if item.enforced else 'NOT ENFORCED: '}{item.by}")
        return "\n".join(lines)
