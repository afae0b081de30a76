"""Freezes a live sandbox, and reads what it uses, through its cgroups."""

import asyncio
import time
from functools import cached_property
from typing import Any

from fumehood.backends.base import Usage
from fumehood.backends.disk.suspect import Freezer
from fumehood.backends.native import remedies
from fumehood.errors import BackendUnavailable, ConfigError
from fumehood.shared.linux import read_counter, read_file

_FREEZE_SECONDS = 20


class Cgroups:
    def __init__(self, report: dict[str, Any], name: str) -> None:
        self._folders = {key: f"{folder}/{name}" for key, folder in report["folders"].items()}
        self._versions: dict[str, int] = report["cgroups"]
        self._wanted_frozen = False

    async def freeze(self) -> None:
        if "freezer" not in self._folders:
            # Stop signals would not do: code can set a timer that sends it SIGCONT.
            raise ConfigError(
                f"the native back end cannot pause a sandbox without a cgroup; {remedies.NO_CGROUP}"
            )
        began = time.monotonic()
        self._wanted_frozen = True
        try:
            # Asked each time, since version 1 misses a process that is just going to sleep.
            while self._wanted_frozen and self._set(frozen=True) and not self._freezer.is_frozen():
                waited = time.monotonic() - began
                if waited > _FREEZE_SECONDS:
                    raise BackendUnavailable(
                        f"the sandbox did not freeze in {_FREEZE_SECONDS} s, and runs on; try again"
                    )
                await asyncio.sleep(0 if waited < 0.001 else min(waited / 4, 0.05))
        except BaseException:
            self.thaw()
            raise

    def thaw(self) -> None:
        if self._wanted_frozen:
            self._wanted_frozen = False
            self._set(frozen=False)

    def usage(self) -> Usage:
        seconds: float | None
        if self._versions.get("cpuacct") == 2:
            seconds = read_counter(f"{self._folders['cpuacct']}/cpu.stat", b"usage_usec") / 1e6
        else:
            nanoseconds = self._number("cpuacct", "cpuacct.usage")
            seconds = None if nanoseconds is None else nanoseconds / 1e9
        is_v2 = self._versions.get("memory") == 2
        memory = self._number("memory", "memory.current" if is_v2 else "memory.usage_in_bytes")
        if memory is not None:  # As `docker stats` does, leave out the cache that can be dropped.
            idle = b"inactive_file" if is_v2 else b"total_inactive_file"
            memory = max(0, memory - read_counter(f"{self._folders['memory']}/memory.stat", idle))
        return Usage(seconds, memory, self._number("pids", "pids.current"))

    def _number(self, controller: str, file: str) -> int | None:
        text = controller in self._folders and read_file(f"{self._folders[controller]}/{file}")
        return int(text) if text else None

    def _set(self, *, frozen: bool) -> bool:
        try:
            return self._freezer.set(frozen=frozen)
        except OSError as error:
            raise BackendUnavailable(f"cannot write {error.filename}: {error.strerror}") from None

    @cached_property
    def _freezer(self) -> Freezer:
        return Freezer(self._folders["freezer"])
