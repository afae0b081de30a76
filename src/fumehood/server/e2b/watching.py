"""Watching a folder: as a stream, or as a watcher that its client polls."""

import asyncio
import json
import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from aiohttp import web

from fumehood.errors import ConfigError, FumehoodError
from fumehood.ops import envd, files
from fumehood.options.values import quoted
from fumehood.server.bodies import Refused
from fumehood.server.e2b import access, rpc
from fumehood.server.e2b.files import entry_json, path_in
from fumehood.server.e2b.rpc import Message, field
from fumehood.supervisor.core import Supervisor

routes = rpc.Calls("filesystem.Filesystem")

_MOST_WATCHERS = 32
_MOST_HELD = 1 << 20
"""Bytes of unread events. Past it they wait in the sandbox's kernel, until that overflows."""
_SETTLE_SECONDS = 5.0
_EVENTS = ("CREATE", "WRITE", "REMOVE", "RENAME", "CHMOD")


class Watcher:
    """The events of one folder, until its client takes them."""

    def __init__(self, supervisor: Supervisor, path: str, message: Message) -> None:
        recursive, entries = (field(message, it, bool) for it in ("recursive", "includeEntry"))
        self._rows = supervisor.entrance().stream(
            envd.Watch(path, recursive, entries, self._asks())
        )
        self._events: list[Message] = []
        self._held = 0
        self._changed = asyncio.Event()
        self._probes = 0
        self._unsent: asyncio.Queue[bytes] = asyncio.Queue(1)
        self._is_ready = False
        self._failure: Exception | None = None
        self._task = asyncio.create_task(self._listen())
        self._task.add_done_callback(lambda _: self._changed.set())

    @property
    def has_ended(self) -> bool:
        return self._task.done()

    async def wait_until_ready(self) -> None:
        while not (self._is_ready or self.has_ended):
            await self._change()
        if self._failure:
            raise self._failure

    async def settle(self) -> None:
        """Wait to hear of all that has happened so far."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_SETTLE_SECONDS):
                if self.has_ended:
                    return
                await self._unsent.put(b"?")
                self._probes += 1
                while self._probes and self._held < _MOST_HELD and not self.has_ended:
                    await self._change()

    async def wait(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not (self._events or self.has_ended):
                    await self._change()

    def take(self) -> list[Message]:
        if self._failure and not self._events:
            raise self._failure
        events, self._events, self._held = self._events, [], 0
        self._changed.set()
        return events

    def close(self, failure: Exception | None = None) -> None:
        self._failure = self._failure or failure
        self._task.cancel()

    async def _listen(self) -> None:
        try:
            async with aclosing(self._rows) as rows:
                async for kind, name, entry in rows:
                    self._is_ready = True
                    self._hear(kind, name, entry)
                    while self._held >= _MOST_HELD:
                        await self._change()
        except (FumehoodError, OSError) as error:
            self._failure = error

    async def _asks(self) -> AsyncGenerator[bytes, None]:
        while True:
            yield await self._unsent.get()

    def _hear(self, kind: str, name: str, entry: list[object]) -> None:
        if kind == "OVERFLOW":
            message = "events were lost, as too many went unread; watch again, and read sooner"
            raise Refused(413, "too_large", message)
        if kind == "SETTLED" and self._probes:
            self._probes -= 1
        elif kind in _EVENTS:
            event: Message = {"name": name.encode(errors="replace").decode()}
            event["type"] = f"EVENT_TYPE_{kind}"
            if entry:
                event["entry"] = entry_json(entry)
            self._events.append(event)
            self._held += len(json.dumps(event))
        self._changed.set()

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()


class Watchers(dict[str, Watcher]):
    """Those of one run of a sandbox, by id."""

    def __init__(self, supervisor: Supervisor) -> None:
        super().__init__()
        self._supervisor = supervisor
        supervisor.guest.after_end(self._close_all)

    async def add(self, path: str, message: Message) -> str:
        if not (await self._supervisor.perform(files.Stat(path))).is_dir:
            raise ConfigError(f"{path!r} is not a folder; watch the one that it is in")
        if len(self) >= _MOST_WATCHERS:
            raise Refused(429, "quota", f"a sandbox may have {_MOST_WATCHERS} watchers; stop one")
        id = secrets.token_hex(8)
        watcher = self[id] = Watcher(self._supervisor, path, message)
        try:
            with self._supervisor.guest.patience():
                await watcher.wait_until_ready()
        except BaseException:
            self.pop(id).close()
            raise
        return id

    def find(self, message: Message) -> str:
        if (id := field(message, "watcherId", str)) not in self:
            raise Refused(404, "not_found", f"there is no watcher {quoted(id)}; watch again")
        return id

    def _close_all(self) -> None:
        for watcher in self.values():
            watcher.close(self._supervisor.guest.gone())


@routes.unary("CreateWatcher")
async def create(request: web.Request, message: Message) -> Message:
    watchers = await _watchers(request)
    return {"watcherId": await watchers.add(path_in(request, message), message)}


@routes.unary("GetWatcherEvents")
async def poll(request: web.Request, message: Message) -> Message:
    watchers = await _watchers(request)
    watcher = watchers[watchers.find(message)]
    await watcher.settle()
    return {"events": watcher.take()}


@routes.unary("RemoveWatcher")
async def remove(request: web.Request, message: Message) -> Message:
    watchers = await _watchers(request)
    watchers.pop(watchers.find(message)).close()
    return {}


@routes.streaming("WatchDir")
async def stream(request: web.Request, message: Message) -> AsyncGenerator[Message, None]:
    watchers, quiet = await _watchers(request), rpc.quiet_seconds(request)
    id = await watchers.add(path_in(request, message), message)
    watcher = watchers[id]
    try:
        yield {"start": {}}
        while True:
            await watcher.wait(quiet)
            if not (events := watcher.take()):
                if watcher.has_ended:
                    return
                yield {"keepalive": {}}
            for event in events:
                yield {"filesystem": event}
    finally:
        watchers.pop(id).close()


async def _watchers(request: web.Request) -> Watchers:
    return request[access.BOX].part(await access.supervisor_of(request), Watchers)
