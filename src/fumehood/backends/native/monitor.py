"""The monitor: a helper process that starts one zygote, and builds and removes its sandboxes.

It keeps the owner's view of the host, which the zygote has given up. It outlives the owner just
long enough to clean up, so that even `kill -9` leaves nothing. It never reads from running code.

The owner sends each request with two sockets: the guest's end of the stream, and a leash. When
the owner's end of the leash closes, the sandbox is removed; ours closes once that is done.
A sandbox with folders on the disk comes with a socket for their guard, which is a fork of ours.
One with storage comes with its lock too, which we hold until it is removed.
"""

from __future__ import annotations

import fcntl
import os
import resource
import select

from ...shared import linux
from ...shared.linux import signal
from .. import launch
from . import cgroups, confine, folders, identity, kernel, messages
from .view import View

TYPE_CHECKING = False
if TYPE_CHECKING:
    import _socket
    from collections.abc import Callable
    from typing import Any, NoReturn

_ZYGOTE_MODULES = [
    f"backends.native.{it}"
    for it in ("zygote", "confine", "folders", "identity", "kernel", "messages", "set_ids", "sizes")
]
_RETRY_SECONDS = 0.002
_THAW_SECONDS = 0.2
_MAX_RETRIES = 5000
_BATCH = 128  # As many descriptors as `messages.receive` takes.


class Sandbox:
    """One sandbox, from the owner's request until all that was made for it is removed."""

    def __init__(
        self,
        monitor: Monitor,
        request: dict[str, Any],
        stream: int,
        leash: int,
        guard: int | None = None,
        lock: int | None = None,
    ) -> None:
        self._monitor = monitor
        self._request = request
        self._guard = guard
        self._guards_pid = 0
        self._lock = lock
        self._name: str = request["name"]
        self._folder: str | None = request["folder"]
        self._leash = messages.adopt(leash)
        self._builder: _socket.socket | None = None
        self._process: int | None = None
        self._unwanted = False
        self._retries = 0
        monitor.watch(leash, self._hear_leash)
        opened = {
            "stream": [stream],
            "guest_cgroups": [],
            "code_cgroups": [],
            "limits": [],
            "stored": [],
        }
        try:
            confine.open_for_sandbox(request, monitor.hierarchies, monitor.host_id, opened)
            self._ask_zygote(request, opened)
        except OSError as error:
            self._tell(messages.describe(error))
            self._close_guard()
        finally:
            for descriptors in opened.values():
                for fd in descriptors:
                    os.close(fd)

    def end(self) -> None:
        if not self._unwanted:
            self._unwanted = True
            self._monitor.forget(self._leash.fileno())
            if self._process is not None:
                kernel.kill_process(self._process)
            if self._monitor.freezer:
                self._monitor.dying.add(self)
                self.thaw()
            self.remove()

    def thaw(self) -> None:
        cgroups.let_die(f"{self._monitor.freezer}/{self._name}")

    def remove(self) -> None:
        """Go on with the removal, if the sandbox is unwanted and all its processes have gone."""
        if not self._unwanted or self not in self._monitor.sandboxes:
            return
        if self._builder or self._process is not None:
            return
        self._monitor.dying.discard(self)
        if self._lock is not None:
            fcntl.flock(self._lock, fcntl.LOCK_UN)  # A fork of the owner may have a copy.
            os.close(self._lock)
            self._lock = None
        gone = [each.remove(self._name) for each in self._monitor.hierarchies]
        self._retries += 1
        if not all(gone) and self._retries < _MAX_RETRIES:
            self._monitor.retry.add(self)
            return
        if self._folder:
            self._remove_folder(self._folder)
        self._leash.close()
        self._monitor.sandboxes.remove(self)

    def _hear_leash(self) -> None:
        """Its end, or an order for a first process that takes any, with a folder to work in."""
        if (order := messages.receive(self._leash)[0]) is None or not self._builder:
            self.end()
            return
        words, path = order
        trees: list[int] = []
        try:
            trees += [confine.open_folder(path, self._monitor.host_id)] if path else ()
            messages.send(self._builder, words, trees)
        except OSError as error:
            self._tell(messages.describe(error))
        for tree in trees:
            os.close(tree)

    def _ask_zygote(self, request: dict[str, Any], opened: dict[str, list[int]]) -> None:
        descriptors = [fd for group in opened.values() for fd in group]
        places = {key: [descriptors.index(fd) for fd in group] for key, group in opened.items()}
        ours, theirs = messages.pair()
        try:
            order = {**request["sandbox"], "descriptors": places, "count": len(descriptors)}
            order["spare"] = request["spare"]
            order["cores"] = self._monitor.next_cores(request["cores"])
            if "gvisor" in order:
                counted = order["cores"] or self._monitor.next_cores(request["threads"])
                order["gvisor"]["cores"] = counted
            for first in range(0, len(descriptors), _BATCH):
                messages.send(ours, None if first else order, descriptors[first : first + _BATCH])
            messages.send(self._monitor.zygote, None, [theirs.fileno()])
        except OSError:
            ours.close()
            raise
        finally:
            theirs.close()
        self._builder = ours
        self._monitor.watch(ours.fileno(), self._hear_builder)

    def _hear_builder(self) -> None:
        assert self._builder is not None
        message, descriptors = messages.receive(self._builder)
        if descriptors:
            self._process = descriptors[0]
            self._monitor.watch(self._process, self._process_ended)
            if self._lock is not None:
                self._sign_lock(self._lock, self._process)
            if self._unwanted:
                kernel.kill_process(self._process)
            elif self._guard is not None:
                self._start_guard(self._guard, self._process)
        elif message is not None:
            self._tell(message)
        else:
            self._monitor.forget(self._builder.fileno())
            self._builder.close()
            self._builder = None
            self._close_guard()
            self.remove()

    def _start_guard(self, owner: int, process: int) -> None:
        """As a fork of ours, it may look into folders that the code has closed."""
        from ..disk.guard import Guard

        freezers = (it.path for it in self._monitor.hierarchies if "freezer" in it.controllers)
        root = self._request["sandbox"].get("root", {})
        terms = {
            "cap": self._request["disk"],
            "cpus": self._request["limits"]["cpus"],
            "folders": [
                *filter(None, (self._folder, self._request.get("kept"), root.get("volume")))
            ],
            "stacked": bool(root),
            "freezer": next((f"{path}/{self._name}" for path in freezers), None),
            "pid": linux.read_counter(f"/proc/self/fdinfo/{process}", b"Pid:"),
            "sees_code": "gvisor" not in self._request["sandbox"],
            "host_path": self._request["sandbox"]["guest"].get("host_path"),
        }
        try:
            self._guards_pid = self._monitor.fork()
            if self._guards_pid == 0:
                try:
                    signal.set_wakeup_fd(-1)
                    os.dup2(owner, 0)
                    os.dup2(process, 1)
                    linux.close_above(2)
                    Guard(terms, 0, 1).run()
                finally:
                    os._exit(0)
        except OSError:
            pass  # The owner sees the socket close, and runs no code.
        self._close_guard()

    def _close_guard(self) -> None:
        if self._guard is not None:
            os.close(self._guard)
            self._guard = None

    def _sign_lock(self, lock: int, process: int) -> None:
        try:
            os.ftruncate(lock, os.pwrite(lock, identity.mark_of(process), 0))
        except OSError:
            pass  # The disk is full, and the sandbox must start for anyone to make room.

    def _process_ended(self) -> None:
        assert self._process is not None
        self._monitor.forget(self._process)
        os.close(self._process)
        self._process = None
        try:
            if self._guards_pid:  # It ends by itself now, unless it has been stopped.
                os.kill(self._guards_pid, signal.SIGCONT)
        except OSError:
            pass
        self.remove()

    def _tell(self, failure: str) -> None:
        try:
            messages.send(self._leash, failure)
        except OSError:
            pass

    def _remove_folder(self, folder: str) -> None:
        """In a child, since it can take long. The child holds the leash until it is done."""
        try:
            if self._monitor.fork() == 0:
                try:
                    os.dup2(self._leash.fileno(), 0)
                    linux.close_above(2)
                    folders.remove(folder)
                finally:
                    os._exit(0)
        except OSError:
            pass  # `fumehood gc` finds it.


class Monitor:
    """The event loop of this process, with its zygote and its sandboxes."""

    zygote: _socket.socket

    def __init__(self, owner: _socket.socket) -> None:
        self.hierarchies: list[cgroups.Hierarchy] = []
        self.sandboxes: set[Sandbox] = set()
        self.retry: set[Sandbox] = set()
        self.dying: set[Sandbox] = set()
        self.freezer: str | None = None
        """Our cgroup in the freezer of version 1."""
        self.host_id: int | None = None
        self._owner: _socket.socket | None = owner
        self._zygote_process: int | None = None
        self._poll = select.epoll()  # `poll` would visit every live sandbox at each event.
        self._handlers: dict[int, Callable[[], None]] = {}
        self._turn = linux.libc.sched_getcpu()  # The kernel put us on a core that had room.

    def start(self, config: dict[str, Any], stops: list[int]) -> dict[str, Any]:
        """Start the zygote, and report to the owner. Input on any of `stops` ends our work."""
        linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)
        self.host_id = identity.dedicated_id()
        name = f"{cgroups.PREFIX}{config['name']}"
        self.hierarchies = cgroups.set_up(name, delegated=config["delegated"])
        for each in self.hierarchies:
            if each.version == 1 and "freezer" in each.controllers:
                self.freezer = each.path
        confine.enter_monitor(self.host_id, config["ids"][2:] if config["ids"] else (0, 0))

        view = View(config)
        landlock = kernel.landlock_version()
        shared = {
            "preload": config["preload"],
            "scratch": view.scratch,
            "covered": [] if view.image else view.covered(),
            "beside": config["ids"] and view.beside_the_system(),
            "limits": [it.shown_at for it in self.hierarchies if it.shown_at is not None],
            "landlock": landlock,
            "image": config["image"] and _for_zygote(config["image"]),
            "gvisor": config["gvisor"] and _for_zygote(config["image"] or _host_python(config)),
        }
        if failure := self._start_zygote(config, view, shared, stops):
            return failure
        # Each sandbox costs us descriptors. Only now, so that the code does not inherit this.
        resource.setrlimit(
            resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2
        )
        assert self._owner is not None
        self.watch(self._owner.fileno(), self._hear_owner)
        for fd in stops:
            self.watch(fd, self.stop)
        self.watch(self.zygote.fileno(), self._retire)
        return {
            "cgroups": {
                name: each.version for each in self.hierarchies for name in each.controllers
            },
            "folders": {name: each.path for each in self.hierarchies for name in each.controllers},
            "counters": [each.counters() for each in self.hierarchies],
            "landlock": landlock,
            "host_id": self.host_id,
            "visible": sorted(view.binds),
        }

    def serve(self) -> None:
        while self._owner or self.sandboxes:
            waits = _RETRY_SECONDS if self.retry else _THAW_SECONDS if self.dying else None
            events = self._poll.poll(waits)
            for sandbox in () if events else self.dying:
                sandbox.thaw()  # The owner may have frozen it just as we killed it.
            for fd, handler in [(fd, self._handlers[fd]) for fd, _ in events]:
                # An earlier handler may have closed this descriptor, or reused its number.
                if self._handlers.get(fd) is handler:
                    handler()
            retry, self.retry = self.retry, set()
            for sandbox in retry:
                sandbox.remove()
            _reap(os.WNOHANG)

    def stop(self) -> None:
        self._retire()
        for fd, handler in list(self._handlers.items()):
            if handler == self.stop:
                self.forget(fd)
        for sandbox in list(self.sandboxes):
            sandbox.end()

    def next_cores(self, count: int) -> list[int]:
        """In turn, so that sandboxes which are kept to some cores spread over all of them."""
        cores = sorted(os.sched_getaffinity(0)) if count else []
        self._turn += count
        return [cores[(self._turn - count + step) % len(cores)] for step in range(count)]

    def end_zygote(self) -> None:
        if self._zygote_process is not None:
            kernel.kill_process(self._zygote_process)

    def fork(self) -> int:
        """The child's end wakes the loop, or it would stay a zombie until the next sandbox."""

        def ended() -> None:
            self.forget(child)
            os.close(child)

        if pid := os.fork():
            try:
                self.watch(child := kernel.open_process(pid), ended)
            except OSError:
                pass  # Out of descriptors. It is reaped later.
        return pid

    def watch(self, fd: int, handler: Callable[[], None]) -> None:
        self._handlers[fd] = handler
        self._poll.register(fd, select.EPOLLIN)

    def forget(self, fd: int) -> None:
        if self._handlers.pop(fd, None):
            self._poll.unregister(fd)

    def _retire(self) -> None:
        """Take no more requests, and leave once the last sandbox has."""
        self.forget(self.zygote.fileno())
        if self._owner:
            self.forget(self._owner.fileno())
            self._owner.close()
            self._owner = None

    def _hear_owner(self) -> None:
        assert self._owner is not None
        request, descriptors = messages.receive(self._owner)
        if request is None:
            self._retire()
        elif len(descriptors) == 2 + bool(request["folder"]) + bool(request.get("kept")):
            self.sandboxes.add(Sandbox(self, request, *descriptors))
        else:  # We are out of descriptors. The owner sees the stream end.
            for fd in descriptors:
                os.close(fd)

    def _start_zygote(
        self, config: dict[str, Any], view: View, shared: dict[str, Any], stops: list[int]
    ) -> dict[str, Any] | None:
        self.zygote, theirs = messages.pair()
        log, log_end = os.pipe()
        bundle, bundle_end = os.pipe()
        if os.fork() == 0:
            try:
                for number, fd in enumerate((bundle, theirs.fileno(), log_end)):
                    os.dup2(fd, number)
                signal.set_wakeup_fd(-1)
                linux.close_above(2)
                confine.enter_zygote(view, self.host_id, config)
                messages.send(to_monitor := messages.adopt(1), None, [kernel.open_process(1)])
                to_monitor.detach()
                confine.exec_zygote(config["python"], launch.BOOTSTRAP, config["environment"])
            except Exception as error:
                os.write(2, os.fsencode(messages.describe(error)))
            finally:
                os._exit(1)
        theirs.close()
        os.close(log_end)
        os.close(bundle)
        try:
            with open(bundle_end, "wb") as pipe:
                modules = _ZYGOTE_MODULES + ["backends.gvisor.runner"] * config["gvisor"]
                pipe.write(launch.payload(shared, "backends.native.zygote", modules))
        except BrokenPipeError:
            pass  # Its log says why.
        self._zygote_process = next(iter(messages.receive(self.zygote)[1]), None)

        last_words = b""
        while True:
            ready = select.select([log, self.zygote.fileno(), *stops], [], [])[0]
            if set(stops) & set(ready):
                return {"error": "the owner has gone"}
            if log in ready and (more := os.read(log, 65536)):
                last_words = (last_words + more)[-1000:]
                continue
            answer = self.zygote.recv(1000).decode(errors="replace")
            os.close(log)
            if answer == "ready":
                return None
            if answer:
                return {"preload_failed": answer}
            lines = last_words.decode(errors="replace").strip().splitlines()
            return {"error": lines[-1] if lines else "the zygote died as it started"}


def _host_python(config: dict[str, Any]) -> dict[str, Any]:
    """As an image's is described. It must load nothing from the code's home folder."""
    return {
        "bundle": "",
        "pythons": [config["python"]],
        "arguments": ["-c", launch.BOOTSTRAP],
        "environment": config["environment"] | {"HOME": "/nonexistent"},
    }


def _for_zygote(image: dict[str, Any]) -> dict[str, Any]:
    if image["bundle"]:
        with open(image["bundle"], "rb") as file:
            bundle = file.read()
    else:
        bundle = launch.payload({}, confine.INSIDE, [confine.INSIDE])
    return {"bundle": bundle} | {key: image[key] for key in ("pythons", "arguments", "environment")}


def main() -> NoReturn:
    owner = messages.adopt(os.dup(0))
    os.dup2(1, 0)
    os.umask(0o022)
    os.chdir("/")
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in range(1, 32):  # What the owner ignored, the code would ignore too.
        if number != signal.SIGPIPE and signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    if not select.select([owner], [], [], 0)[0]:
        launch.payload({}, more_modules=_ZYGOTE_MODULES)  # Use the wait: this fills a cache.
    config, descriptors = messages.receive(owner)
    if config is None:
        os._exit(0)
    monitor = Monitor(owner)
    # Before anything is made, so that no request to stop can cut the clean-up short.
    signalled = _catch_stop_signals()
    try:
        try:
            report = monitor.start(config, [descriptors[0], signalled])
        except Exception as error:
            report = {"error": messages.describe(error)}
        messages.send(owner, report)
        if "cgroups" in report:
            monitor.serve()
    finally:
        monitor.end_zygote()
        _reap(0)
        for hierarchy in monitor.hierarchies:
            cgroups.remove(hierarchy.path)
        os._exit(0)


def _catch_stop_signals() -> int:
    """A descriptor that becomes readable when one arrives."""
    signalled, signal_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(signal_end, warn_on_full_buffer=False)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    return signalled


def _reap(flags: int) -> None:
    try:
        while os.waitpid(-1, flags)[0]:
            pass
    except ChildProcessError:
        pass
