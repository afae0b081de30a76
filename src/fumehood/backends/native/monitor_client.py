"""The owner's side of the monitors: starting them, keeping spares, and replacing them in time."""

import atexit
import os
import select
import socket
import threading
import time
import weakref
from dataclasses import dataclass, field
from typing import Any

from fumehood.backends import launch, owner
from fumehood.backends.native import kernel, launcher, messages, remedies
from fumehood.backends.native.recipe import Key, config
from fumehood.errors import BackendUnavailable, ConfigError

_START_SECONDS = 120  # Long enough for the heaviest `preload` on a cold disk.
_MAX_MONITORS = 64
_MAX_MONITORS_OF_ONE_OWNER = 4
# Forks of one zygote share an address layout and a hash secret, which code could learn.
_MAX_FORKS = 1000
_MAX_AGE_SECONDS = 600


@dataclass
class Ticket:
    """A sandbox that a monitor has been asked for. Closing the leash removes it."""

    monitor: "Monitor"
    name: str
    stream: socket.socket
    leash: socket.socket
    guard: socket.socket | None = None
    folder: str | None = None
    ordered: float = field(default_factory=time.monotonic)

    def close(self) -> None:
        for end in (self.stream, self.leash):
            hang_up(end)
            end.close()
        if self.guard:
            self.guard.close()


class Monitor:
    """One monitor process, and so one zygote. It starts in the background."""

    def __init__(self, key: Key) -> None:
        self.name = f"{owner.owner_id()}-{os.urandom(4).hex()}"
        self.report: dict[str, Any] = {}
        self.key = key
        self._forks = 0
        self._born = time.monotonic()
        self._spares: list[tuple[dict[str, Any], Ticket]] = []
        self._launch(delegated=launcher.can_delegate())

    def wait_until_ready(self) -> None:
        self.report = messages.receive(self._socket)[0] or {}
        if not self.report and self._delegated:  # systemd gave no scope.
            self._socket.close()
            self._launch(delegated=False)
            self.report = messages.receive(self._socket)[0] or {}
        if "cgroups" not in self.report:
            self.retire()
            raise _start_error(self.report)

    @property
    def worn(self) -> bool:
        old = time.monotonic() - self._born > _MAX_AGE_SECONDS
        return old or self._forks >= _MAX_FORKS or hung_up(self._socket)

    def take(self, request: dict[str, Any], lock: int | None) -> Ticket:
        """A sandbox for `request`: a spare if one fits. `lock` is that of its storage."""
        if lock is not None:
            return self._order(request, lock)
        fitting = []
        for made_for, spare in self._spares:
            if made_for == request and not any(
                it and hung_up(it) for it in (spare.stream, spare.guard)
            ):
                fitting.append((made_for, spare))
            else:
                spare.close()
        self._spares = fitting
        return self._spares.pop(0)[1] if self._spares else self._order(request)

    def stock(self, request: dict[str, Any], spares: int, at_leisure: bool) -> None:
        """Spares that are made `at_leisure` do more ahead, at some cost in CPU."""
        try:
            # Many programs make only one sandbox, and a spare would only slow them.
            while len(self._spares) < spares and self._forks > 1:
                self._spares.append((request, self._order(request, spare=at_leisure)))
        except OSError:
            pass  # The next call meets the same fault, and has no sandbox to lose by it.

    def retire(self) -> None:
        """Let its live sandboxes run on. It exits after the last of them."""
        while self._spares:
            self._spares.pop()[1].close()
        hang_up(self._socket)
        self._socket.close()
        _retired.append(self)

    def disown(self) -> None:
        """In a fork of the owner: close our copies, and leave the parent's sandboxes alone."""
        for _, spare in self._spares:
            spare.stream.close()
            spare.leash.close()
            if spare.guard:
                spare.guard.close()

    def _order(self, request: dict[str, Any], *locks: int, spare: bool = False) -> Ticket:
        self._forks += 1
        name = str(self._forks)
        folder = request["storage"] and f"{request['storage']}/{self.name}-{name}"
        ends: list[socket.socket] = []
        try:
            ends += socket.socketpair()
            ends += socket.socketpair(type=socket.SOCK_SEQPACKET)
            ends += socket.socketpair(type=socket.SOCK_SEQPACKET) if folder else ()
            stream, leash, *guard = ends[::2]
            order = {**request, "name": name, "folder": folder, "spare": spare}
            messages.send(self._socket, order, [*(end.fileno() for end in ends[1::2]), *locks])
            del ends[::2]
        finally:
            for end in ends:
                end.close()
        stream.setblocking(False)
        leash.setblocking(False)
        return Ticket(self, name, stream, leash, next(iter(guard), None), folder)

    def _launch(self, *, delegated: bool) -> None:
        self._delegated = delegated
        self.process, self._socket = launcher.launch(delegated=delegated)
        self._socket.settimeout(_START_SECONDS)
        myself = kernel.open_process(os.getpid())
        try:
            messages.send(self._socket, config(self.name, self.key, delegated), [myself])
        except ConnectionError:
            pass  # It has died already, which `wait_until_ready` finds.
        finally:
            os.close(myself)


_lock = threading.Lock()
_starting: weakref.WeakValueDictionary[Key, threading.Lock] = weakref.WeakValueDictionary()
_monitors: dict[Key, Monitor] = {}
_ahead: dict[Key, Monitor] = {}
_retired: list[Monitor] = []


def ready_monitor(key: Key) -> Monitor | None:
    """The monitor for `key`, unless one has to be started."""
    with _lock:
        if _retired:
            _reap_retired()
        monitor = _monitors.pop(key, None)
        if monitor and monitor.worn:
            monitor.retire()
            return None
        if monitor:
            _monitors[key] = monitor  # The last in the table is the most recently used.
        return monitor


def _reap_retired() -> None:
    """`gc` spares what a live owner has, so what a killed monitor left is ours to remove."""
    for monitor in [monitor for monitor in _retired if monitor.process.poll() is not None]:
        _retired.remove(monitor)
        if monitor.process.returncode < 0:
            from fumehood.backends.native import garbage

            remove = garbage.collect_after_monitor
            threading.Thread(target=remove, args=[monitor.name], daemon=True).start()


def start_ahead(key: tuple[tuple[str, ...], int]) -> None:
    """Let a monitor start while the caller does other work. `start_monitor` takes it over."""
    try:
        _ahead[Key(*key)] = Monitor(Key(*key))
    except OSError:
        pass  # It comes up again, and is reported, when a sandbox starts.


def start_monitor(key: Key) -> Monitor:
    with _lock:  # One lock to a key, so that nobody waits for another's `preload`.
        starting = _starting.setdefault(key, threading.Lock())
    with starting:
        if monitor := ready_monitor(key):
            return monitor
        monitor = _ahead.pop(key, None) or Monitor(key)
        monitor.wait_until_ready()
        with _lock:
            _monitors[key] = monitor
            _retire_surplus(key)
        return monitor


def _retire_surplus(newest: Key) -> None:
    owners = [key for key in _monitors if key.owner == newest.owner]
    worn = [key for key, monitor in _monitors.items() if key != newest and monitor.worn]
    for key in {*worn, *owners[:-_MAX_MONITORS_OF_ONE_OWNER]}:
        _monitors.pop(key).retire()
    while len(_monitors) > _MAX_MONITORS:
        _monitors.pop(next(iter(_monitors))).retire()


def take(monitor: Monitor, request: dict[str, Any], lock: int | None) -> Ticket:
    with _lock:
        return monitor.take(request, lock)


def stock(monitor: Monitor, request: dict[str, Any], spares: int, at_leisure: bool) -> None:
    with _lock:
        monitor.stock(request, spares, at_leisure)


def hang_up(end: socket.socket, how: int = socket.SHUT_RDWR) -> None:
    """Unlike `close`, this is seen even while a fork of the owner holds a copy."""
    try:
        end.shutdown(how)
    except OSError:
        pass


def _start_error(report: dict[str, Any]) -> Exception:
    if "preload_failed" in report:
        module, _, message = report["preload_failed"].partition(" ")
        return ConfigError(launch.preload_failure(module, message))
    return BackendUnavailable(remedies.cannot_start(report.get("error", "its helper process died")))


def hung_up(end: socket.socket) -> bool:
    watcher = select.poll()
    watcher.register(end, select.POLLHUP)
    return bool(watcher.poll(0))


@atexit.register
def _retire_all() -> None:
    while _monitors:
        _monitors.popitem()[1].retire()


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    _starting.clear()
    _retired.clear()
    for table in (_monitors, _ahead):
        while table:
            table.popitem()[1].disown()


os.register_at_fork(after_in_child=_after_fork)
