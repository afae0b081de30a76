"""The steps from options to a request for the monitor."""

import asyncio
import marshal
import os
import threading
import time
from collections.abc import Awaitable
from concurrent.futures import Future
from functools import lru_cache
from typing import Any, ClassVar

from fumehood import home
from fumehood.backends import seccomp
from fumehood.backends.base import (
    LIMITS,
    SANDBOX_UID,
    Backend,
    Boundary,
)
from fumehood.backends.native import garbage, messages, monitor_client, remedies
from fumehood.backends.native.boundary import NativeBoundary
from fumehood.backends.native.confine import scratch_folders
from fumehood.backends.native.monitor_client import Monitor
from fumehood.backends.native.recipe import Key, Root, keepers_id
from fumehood.errors import BackendUnavailable, ConfigError
from fumehood.options import Options

_STOCK_DELAY = 0.008
_BUSY_SECONDS = 0.025
_MAX_BINDS_BYTES = 100 << 10  # A request is one message, of 128k at most.


class NativeBackend(Backend):
    """Asks a monitor for each sandbox, and starts one if none suits the options."""

    name = "native"
    keeps_storage = True
    honours = LIMITS | {
        "image",
        "preload",
        "agent_user",
        "syscalls",
        "image_sha256",
        "allowed_images",
        "mounts",
    }
    remedies: ClassVar = dict.fromkeys(
        ("runtime", "user", "capabilities", "readonly_root"), "use backend='docker'"
    )

    async def create(self, options: Options) -> Boundary:
        if options.agent_user:
            from fumehood.backends import agent

            agent.check(options)
            keepers_id()
        key = Key(options.preload, options.threads, options.owner, options.agent_user)
        if options.account:
            key = key._replace(account=options.account)
        if options.image:
            return await self._create_in_image(options, key._replace(preload=()))
        if options.python and not os.path.exists(options.python.executable):
            raise BackendUnavailable(
                f"this sandbox's Python, {options.python.executable!r}, is gone; open it again"
                " from another"
            )
        return await self._create_on_storage(options, key._replace(python=options.python))

    async def remove_storage(self, options: Options) -> None:
        from fumehood.backends.native import storage

        if options.storage is None:
            return
        await storage.remove(storage.folder_of(options.storage))
        if options.image:
            from fumehood import images

            images.unpin(options.storage)

    async def _create_in_image(self, options: Options, key: Key) -> NativeBoundary:
        from fumehood.backends import image_settings
        from fumehood.backends.engine_images import ensure_image
        from fumehood.backends.native import image

        def probe(root: Root) -> Awaitable[Boundary]:
            return self._create(Options(spares=0, pids=16), key._replace(agent=None, root=root))

        held = await ensure_image(options)
        try:
            exposed = image.open_search_path(held, options, key.home)
            if exposed and key.agent:
                raise image_settings.unfit_for_agent(held.name, exposed)
            root = await image.with_python(held, probe)
            boundary = await self._create_on_storage(options, key._replace(root=root))
        except BaseException:
            held.release()
            raise
        boundary.let_go_of_image = held.release
        boundary.workdir = image_settings.workdir(held.workdir, key.home)
        if exposed and options.storage:
            boundary.report_exposure(options, exposed)
        return boundary

    async def _create_on_storage(self, options: Options, key: Key) -> NativeBoundary:
        if options.storage is None:
            return await self._create(options, key)
        from fumehood.backends.native import storage

        folder = storage.folder_of(options.storage)
        if options.storage_exists:
            storage.check_is_there(folder)
        lock = await storage.claim(folder)
        try:
            return await self._create(options, key, {"kept": str(folder / "files")}, lock)
        finally:
            os.close(lock)

    async def _create(
        self,
        options: Options,
        key: Key,
        more: dict[str, Any] | None = None,
        lock: int | None = None,
    ) -> NativeBoundary:
        # The source of a bind may be replaced while a spare waits.
        spares = 0 if options.binds or options.storage else options.spares
        failure = ""
        for _ in range(2):  # A monitor can die, or be retired, between our look and our request.
            monitor = monitor_client.ready_monitor(key) or await _start_monitor(key)
            try:
                request = _request(options, monitor) | (more or {})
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
                return NativeBoundary(ticket, options)
        raise BackendUnavailable(remedies.cannot_start(failure))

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
def _seccomp_program(extra: tuple[str, ...], stored: bool, pinned: bool) -> bytes:
    return seccomp.program(os.uname().machine, extra, guarded_disk=stored, pinned=pinned)


def _request(options: Options, monitor: Monitor) -> dict[str, Any]:
    pinned = "cpu" not in monitor.report["cgroups"]
    guest: dict[str, Any] = {}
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
    if options.stored:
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
            "seccomp": _seccomp_program(options.syscalls, options.stored, pinned),
            "scratch_bytes": options.memory // 4 if options.stored else options.disk,
            "executable": options.executable_disk,
            "guest": guest,
        },
    }
    if options.binds:
        from fumehood.backends import binds

        guest["binds"] = binds.guest_setup(options.binds, os.uname().machine)
        request["sandbox"]["binds"] = [vars(bind) for bind in options.binds]
        if len(marshal.dumps((guest, request["sandbox"]["binds"]))) > _MAX_BINDS_BYTES:
            raise ConfigError(
                "the paths of the mounts and withheld files are over 100k together; "
                "mount or withhold whole folders"
            )
    return request
