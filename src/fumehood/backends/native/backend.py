"""The steps from options to a request for the monitor."""

import asyncio
import marshal
import os
import threading
import time
from abc import abstractmethod
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import lru_cache
from typing import TYPE_CHECKING, Any, ClassVar

from fumehood import home
from fumehood.backends import seccomp
from fumehood.backends.base import (
    LIMITS,
    SANDBOX_UID,
    Backend,
    Boundary,
    has_users,
)
from fumehood.backends.native import garbage, messages, monitor_client, remedies, toolchains
from fumehood.backends.native.boundary import NativeBoundary, on_layers
from fumehood.backends.native.confine import scratch_folders
from fumehood.backends.native.monitor_client import Monitor, Ticket
from fumehood.backends.native.recipe import Key, Root, keepers_id
from fumehood.errors import BackendUnavailable, ConfigError
from fumehood.options import Options

if TYPE_CHECKING:
    from fumehood.backends.native.stack import Stack
    from fumehood.images.cache import Image

_STOCK_DELAY = 0.008
_BUSY_SECONDS = 0.025
_MAX_BINDS_BYTES = 100 << 10  # A request is one message, of 128k at most.


class MonitoredBackend(Backend):
    """Asks a monitor for each sandbox, and starts one if none suits the options."""

    keeps_storage = True
    fixed = ()
    honours = LIMITS | {
        "image",
        "preload",
        "agent_user",
        "syscalls",
        "image_sha256",
        "allowed_images",
        "mounts",
        "sudo",
        "toolchains",
        "user",
        "capabilities",
        "readonly_root",
    }
    _last_capture: str | None = None

    def check_update(self, old: Options, new: Options) -> None:
        from fumehood.backends.native import identity

        def shares(options: Options) -> bool:
            is_direct = options.workspace and options.workspace_mode == "direct"
            return bool(is_direct) or any(mount.writable for mount in options.mounts)

        super().check_update(old, new)
        if not old.readonly_root and shares(old) != shares(new) and identity.ranges()[0]:
            raise ConfigError(
                "with a writable root, the last writable mount cannot be removed, since the root's"
                " files would change owners; mount an empty folder in its place"
                if shares(old)
                else "with a writable root, the first writable mount cannot be added, since the"
                " root's files would change owners; mount it read-only and bring results out with"
                " `fumehood cp`, or give the mount to a sandbox with a new name, at its first start"
            )

    def key_for(self, options: Options) -> Key:
        if options.agent_user:
            from fumehood.backends import agent

            agent.check(options)
        key = Key(options.preload, options.threads, options.owner, options.agent_user)
        return key._replace(account=options.account) if options.account else key

    async def create(self, options: Options) -> Boundary:
        key = self.key_for(options)
        if options.image and options.toolchains:
            raise ConfigError("`toolchains` are the host's, and do not run in an `image`; give one")
        if options.image:
            return await self._create_in_image(options, key._replace(preload=()))
        if options.python and not os.path.exists(options.python.executable):
            raise BackendUnavailable(
                f"this sandbox's Python, {options.python.executable!r}, is gone; open it again"
                " from another"
            )
        # A server's own programs are not for its clients, unless their key says so.
        by_default = bool(options.workspace) and not options.owner
        shown = by_default if options.toolchains is None else options.toolchains
        key = key._replace(python=options.python, toolchains=shown)
        if shown and options.workspace and toolchains.is_among(options.workspace):
            key = key._replace(workspace=options.workspace)
        return await self._create_on_storage(options, key)

    async def remove_storage(self, options: Options) -> None:
        from fumehood.backends.native import storage

        if options.storage is not None:
            await storage.remove(storage.folder_of(options.storage))
            await asyncio.to_thread(garbage.let_go, options.storage)

    async def remove_capture(self, options: Options) -> None:
        if options.capture is not None:
            await asyncio.to_thread(garbage.let_go, options.capture)

    async def _create_in_image(self, options: Options, key: Key) -> NativeBoundary:
        from fumehood.backends import image_settings
        from fumehood.backends.engine_images import ensure_image
        from fumehood.backends.native import image

        def probe(root: Root) -> Awaitable[Boundary]:
            plain = Options(spares=0, pids=16, runtime=options.runtime, python=options.python)
            return self.start(plain, key._replace(agent=None, root=root), None, None)

        held = await ensure_image(options)
        try:
            exposed = image.open_search_path(held, options, key.home)
            if exposed and key.agent:
                raise image_settings.unfit_for_agent(held.name, exposed)
            root = await image.with_python(held, probe, lent=options.step_layers is not None)
            boundary = await self._create_on_storage(options, key._replace(root=root), held)
        except BaseException:
            held.release()
            raise
        boundary.image = held
        boundary.workdir = image_settings.workdir(held.workdir, key.home, options)
        if has_users(options) and not options.workspace and held.workdir not in (None, "", "/"):
            boundary.workdir = held.workdir  # Its files in /workspace and /tmp are there.
        if exposed and options.storage and not has_users(options):
            boundary.report_exposure(options, exposed)
        return boundary

    async def _create_on_storage(
        self, options: Options, key: Key, image: "Image | None" = None
    ) -> NativeBoundary:
        stack = None
        if has_users(options):
            from fumehood.backends.native.stack import Stack

            stack = await on_layers(Stack, options, image, key.home)
            key = key._replace(ids=stack.ids)
        if options.storage is None:
            return await self.start(options, key, stack, None)
        from fumehood.backends.native import storage

        folder = storage.folder_of(options.storage)
        if options.storage_exists:
            storage.check_is_there(folder)
        lock = await storage.claim(folder)
        try:
            if stack and not options.readonly_root:
                await on_layers(stack.keep_in, folder / "root")
            return await self.start(options, key, stack, lock, kept=str(folder / "files"))
        finally:
            os.close(lock)

    @abstractmethod
    async def start(
        self, options: Options, key: Key, stack: "Stack | None", lock: int | None, **more: Any
    ) -> NativeBoundary:
        """`take` a sandbox. `lock` is that of its storage, and `more` adds to the request."""

    async def monitor(self, key: Key) -> Monitor:
        return monitor_client.ready_monitor(key) or await _start_monitor(key)

    async def take(
        self,
        options: Options,
        key: Key,
        describe: Callable[[Monitor], dict[str, Any]],
        lock: int | None,
    ) -> tuple[Ticket, dict[str, Any]]:
        """A sandbox, and the request that it fits."""
        # The source of a bind may be replaced while a spare waits. A fork's capture is used once.
        is_new_capture = options.capture not in (None, self._last_capture)
        self._last_capture = options.capture
        spares = 0 if options.binds or options.storage or is_new_capture else options.spares
        failure = ""
        for _ in range(2):  # A monitor can die, or be retired, between our look and our request.
            monitor = await self.monitor(key)
            try:
                request = describe(monitor)
                ticket = monitor_client.take(monitor, request, lock)
            except OSError as error:
                failure = messages.describe(error)
            else:
                # Making a spare slows the run beside it. Unless calls come fast, let that go first.
                calm = time.monotonic() - ticket.ordered > _BUSY_SECONDS
                asyncio.get_running_loop().call_later(
                    _STOCK_DELAY if calm else 0,
                    monitor_client.stock,
                    monitor,
                    request,
                    spares,
                    calm,
                )
                return ticket, request
        raise BackendUnavailable(remedies.cannot_start(failure))


class NativeBackend(MonitoredBackend):
    """The code runs on the host's kernel."""

    name = "native"
    remedies: ClassVar = {"runtime": "use backend='gvisor' or 'docker'"}

    def key_for(self, options: Options) -> Key:
        key = super().key_for(options)
        if key.agent:
            keepers_id()
        return key

    async def start(
        self, options: Options, key: Key, stack: "Stack | None", lock: int | None, **more: Any
    ) -> NativeBoundary:
        def describe(monitor: Monitor) -> dict[str, Any]:
            return request_for(options, monitor, stack) | more

        ticket, _ = await self.take(options, key, describe, lock)
        return NativeBoundary(ticket, options, stack)

    async def collect_garbage(self) -> list[str]:
        return await asyncio.to_thread(garbage.collect)


async def _start_monitor(key: Key) -> Monitor:
    """Not in the loop's executor, which refuses work once the main thread has ended."""
    started: Future[Monitor] = Future()

    def start() -> None:
        if started.set_running_or_notify_cancel():
            try:
                started.set_result(monitor_client.start_monitor(key))
            except OSError as error:
                started.set_exception(
                    BackendUnavailable(remedies.cannot_start(messages.describe(error)))
                )
            except Exception as error:
                started.set_exception(error)

    threading.Thread(target=start, name="fumehood-start", daemon=True).start()
    return await asyncio.wrap_future(started)


@lru_cache(maxsize=16)
def _seccomp_program(extra: tuple[str, ...], stored: bool, faked: tuple[str, ...]) -> bytes:
    return seccomp.program(os.uname().machine, extra, guarded_disk=stored, faked=faked)


def request_for(options: Options, monitor: Monitor, stack: "Stack | None") -> dict[str, Any]:
    pinned = "cpu" not in monitor.report["cgroups"]
    is_stored = options.stored or not options.readonly_root
    faked = ("sched_setaffinity",) * pinned + (stack.faked_calls if stack else ())
    program = _seccomp_program(options.syscalls, is_stored, faked)
    guest: dict[str, Any] = {}
    if stack and options.sudo:
        from fumehood.backends import root

        own = set(options.capabilities) & set(stack.capabilities)
        guest["sudo"] = root.guest_setup(stack.capabilities, own) | {"user": stack.user[1:4]}
        if stack.has_one_id:  # Only the guest may enter the namespace where we are not root.
            guest["sudo"]["filter"] = program
            program = _seccomp_program((*options.syscalls, "setns"), is_stored, faked)
    if "pids" not in monitor.report["cgroups"]:
        guest["max_tasks"] = options.pids
    if "memory" not in monitor.report["cgroups"]:
        guest["watch_memory"] = options.memory
    key = monitor.key
    if key.root:
        guest |= {"home": key.home, "preload": list(options.preload)}
        guest["probe"] = not (key.root.bundle or key.root.fallback)
    if key.agent:
        from fumehood.backends import agent

        guest |= agent.guest_setup(key.agent, SANDBOX_UID, SANDBOX_UID)
    storage = None
    if is_stored:
        storage = home.state_folder() / garbage.SCRATCH_FOLDER
        storage.mkdir(exist_ok=True)
        bound = {bind.target for bind in options.binds}
        stored = [scratch_folders(key.home)[name] for name in ("workspace", "home", "tmp")]
        guest["stored"] = (options.disk, [path for path in stored if path not in bound])
    request: dict[str, Any] = {
        "limits": {"memory": options.memory, "pids": options.pids, "cpus": options.cpus},
        "cores": options.threads if pinned else 0,
        "storage": storage and str(storage),
        "disk": options.disk,
        "sandbox": {
            "uid": SANDBOX_UID,
            "memory": options.memory,
            "seccomp": program,
            "scratch_bytes": options.memory // 4 if is_stored else options.disk,
            "executable": options.executable_disk,
            "guest": guest,
        },
    }
    if stack:
        request["sandbox"]["root"] = stack.request()
    if options.step_layers is not None:
        guest["home"] = "/dev/shm/.home"
    if options.workspace:
        from fumehood.backends.native import host_path

        guest["host_path"] = host_path.of(options)
    if options.binds:
        from fumehood.backends import binds

        # runsc can mount no link, as an engine cannot.
        made = [it for bind in options.binds for it in ((bind,) if key.gvisor else bind.on_native)]
        guest["binds"] = binds.guest_setup(made, machine := os.uname().machine)
        if guest["binds"]["filter"] and stack and stack.has_root and not options.readonly_root:
            guest["binds"]["filter"] = binds.set_id_filter(machine, holds=True)
            request["sandbox"]["held_calls"] = binds.held_calls(machine)
        request["sandbox"]["binds"] = [vars(bind) | {"instead": None} for bind in made]
        if len(marshal.dumps((guest, request["sandbox"]["binds"]))) > _MAX_BINDS_BYTES:
            raise ConfigError(
                "the paths of the mounts and withheld files are over 100k together; "
                "mount or withhold whole folders"
            )
    return request
