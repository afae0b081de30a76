"""The supervisor's end of the stream, and the life of the boundary behind it.

All that arrives is hostile. A guest that breaks the protocol, or stops answering, is destroyed.
"""

import asyncio
import errno
import os
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

from fumehood.attempts import AttemptLog
from fumehood.backends import launch
from fumehood.backends.base import Boundary, Ending
from fumehood.backends.text import one_line
from fumehood.errors import (
    BackendUnavailable,
    ConfigError,
    FumehoodError,
    PolicyDenied,
    SandboxGone,
    SandboxPaused,
)
from fumehood.supervisor.clock import Clock
from fumehood.tasks import Tasks
from fumehood.wire import frames
from fumehood.wire.channels import Channel, ChannelClosed, Switch

if TYPE_CHECKING:
    from fumehood.supervisor.recording import Recording

HELLO_SECONDS = 120.0  # A cold container may have a heavy `preload` to import.
REPLY_SECONDS = 60.0
HEARTBEAT_SECONDS = 10.0
_MISSED_HEARTBEATS = 3
_FLOOD_FRAMES = 1000
_HOLD_SECONDS = 5.0
# In a pause these wait for the resume. Any other request is refused.
_KEPT_FOR_RESUME = {"standstill.go", "processes.kill", "interpreters.interrupt", "ports.connect"}
_KEPT_FOR_RESUME |= {"standstill.halt"}
# What brings work out of a sandbox that is winding down, or ends something in it.
_LAST_CALLS = {"workspace.look", "transfers.get", "files.read", "processes.kill", "main.ping"}
_NOT_USE = {"main.ping", "watching.watch", "envd.watch"}

CLOSED = Ending("it was closed")

Service = Callable[[Channel, dict[str, Any]], None]
Saving = Callable[[], Coroutine[Any, Any, None]]

_T = TypeVar("_T")
_tasks = Tasks()
_unnoticed = ContextVar("unnoticed", default=False)


class GuestConnection:
    """The host's end of one guest's stream. The boundary lives for as long as it does."""

    def __init__(self, boundary: Boundary) -> None:
        self.boundary = boundary
        self.loop = asyncio.get_running_loop()
        self.clock = Clock(self.loop)
        self.ending: Ending | None = None
        self.before_end: Saving | None = None
        """Saves the sandbox's work if it ends by anything but `close`."""
        self.kept: str | None = None
        """The id that the work was saved under."""
        self.remains: asyncio.Task[GuestConnection | None] | None = None
        """After a sudden end, a sandbox that has its files, and lasts until they are saved."""
        self.hibernates = False
        """Whether its memory is to be kept, if it ends by `close` or by idling."""
        self.untouched = True
        """Whether nothing has been asked of the guest yet."""
        self.services: dict[str, Service] = {}
        """What the guest may ask of us, by op. A service owns the channel, and must not block."""
        self.attempts = AttemptLog()
        self.recording: Recording | None = None
        self.environment: Callable[[dict[str, str]], dict[str, str]] = dict
        """Adds, to a process's own variables, those that the network needs."""
        self._switch = Switch(host=True, new_event=asyncio.Event, on_open=self._serve)
        self._switch.on_forget = self._note_end
        self._in_use: set[Channel] = set()
        self._last_used = self.clock.time()
        self._pausing = asyncio.Lock()
        self._standing_still = self._code_is_stopped = False
        self._greeted = asyncio.Event()
        self._stopping = asyncio.Event()
        self._hurry = False
        self._winding_down: Ending | None = None
        self._saving: asyncio.Task[None] | None = None
        self._clean_ups: list[Callable[[], object]] = []
        self._silent_beats = 0
        self._heartbeat = self.loop.call_later(HEARTBEAT_SECONDS, self._beat)
        self._life = _tasks.start(self._live())

    @property
    def alive(self) -> bool:
        return not self._stopping.is_set()

    @property
    def paused(self) -> bool:
        return self.clock.stopped and self.alive and not self._standing_still

    async def pause(self) -> bool:
        """Freeze all that runs, even if the call is cancelled. False if it was paused already."""
        return await self.see_through(self._pause())

    async def resume(self) -> bool:
        return await self.see_through(self._resume())

    async def halt(self) -> None:
        """Stop the code for good, and leave the guest serving, even after a pause."""
        with self.channel("standstill.halt") as channel:
            await self.resume()
            await self.reply(channel)

    @asynccontextmanager
    async def standstill(self) -> AsyncIterator[None]:
        """For a snapshot: even in a pause the guest runs, but no code or deadline. Pauses wait."""
        async with self._pausing:
            was_paused = self.paused
            if was_paused and not self._code_is_stopped:
                raise SandboxPaused("the paused code would run if its files were read; resume it")
            self._standing_still = not was_paused
            self.clock.stop()
            try:
                if was_paused:
                    await self.boundary.resume()
                yield
            finally:
                self._standing_still = False
                if not was_paused:
                    self.clock.go()
                elif self.alive:
                    await self.see_through(self.boundary.pause())

    def note_use(self) -> None:
        self._last_used = self.clock.time()

    def idle_for(self) -> float:
        return 0.0 if self._in_use else self.clock.time() - self._last_used

    @contextmanager
    def unnoticed(self) -> Iterator[None]:
        """What this block, or a task that it starts, asks of the guest leaves the sandbox idle."""
        token = _unnoticed.set(True)
        try:
            yield
        finally:
            _unnoticed.reset(token)

    async def greet(self) -> None:
        """Wait for the guest's hello."""
        late = Ending(f"its guest did not answer in {HELLO_SECONDS:g} s")
        timer = self.loop.call_later(HELLO_SECONDS, self.abort, late)
        try:
            await self._greeted.wait()
        finally:
            timer.cancel()
        hello = self._switch.hello
        if hello is None:
            ending = self.ending or CLOSED
            remedy = f"; raise `{ending.limit}`" if ending.limit else ""
            raise BackendUnavailable(f"the sandbox did not start: {ending.reason}{remedy}")
        if hello.get("version") != frames.VERSION:
            raise BackendUnavailable("the sandbox's guest speaks another version of the protocol")
        if isinstance(refusal := hello.get("refusal"), str):
            raise ConfigError(one_line(refusal))
        if isinstance(failed := hello.get("preload_failed"), dict):
            raise ConfigError(launch.preload_failure(failed.get("module"), failed.get("message")))
        if disk := self.boundary.disk:
            disk.on_end = lambda it: self.wind_down(it) if it.limit else self.abort(it)
            disk.on_hit = lambda limit: self.tell("processes.stop_all", limit=limit)
            await disk.settle()  # No code runs before its guard does.
            if disk.ending:
                raise BackendUnavailable(f"the sandbox did not start: {disk.ending.reason}")

    def limit_hits(self) -> dict[str, int]:
        disk = self.boundary.disk
        return {**(self.boundary.limit_hits() or {}), **(disk.hits if disk else {})}

    def open(self, op: str, **arguments: object) -> Channel:
        if self.paused and op not in _KEPT_FOR_RESUME and op != "snapshots.send":
            raise SandboxPaused("the sandbox is paused; resume it first")
        if self._winding_down and not _is_last_call(op, arguments):
            raise self.gone()
        try:
            channel = self._switch.open(op, **arguments)
        except ChannelClosed:
            raise self.gone() from None
        except frames.TooLarge as error:
            raise ConfigError(f"{error}; send large data as input or as a file") from None
        self.untouched = False
        if op not in _NOT_USE and not _unnoticed.get():
            self._in_use.add(channel)
        return channel

    def tell(self, op: str, **arguments: object) -> None:
        """Make a request whose reply is of no interest. A guest that gives none is destroyed."""

        async def call_quietly() -> None:
            with suppress(FumehoodError, OSError):
                await self.call(op, **arguments)

        _tasks.start(call_quietly())

    @contextmanager
    def channel(self, op: str, **arguments: object) -> Iterator[Channel]:
        """A channel that is closed on the way out, which cancels the guest's work on it."""
        channel = self.open(op, **arguments)
        try:
            yield channel
        finally:
            channel.close()

    async def call(self, op: str, **arguments: object) -> dict[str, Any]:
        """Make a request that carries no data, and return the guest's reply."""
        with self.channel(op, **arguments) as channel:
            return await self.reply(channel)

    async def send(self, op: str, data: bytes, **arguments: object) -> dict[str, Any]:
        """Make a request that carries `data`, and return the guest's reply."""
        with self.channel(op, **arguments) as channel:
            with suppress(ChannelClosed), self.patience():
                await channel.send(data)
            channel.end()
            return await self.reply(channel)

    async def reply(
        self, channel: Channel, path: str | None = None, seconds: float | None = None
    ) -> dict[str, Any]:
        """Wait for the guest to close `channel`. An error becomes an exception about `path`."""
        with self.patience(seconds):
            while await channel.receive():
                pass
        if channel.reply is None:
            raise self.gone()
        if "error" in channel.reply:
            raise guest_error(channel.reply, path)
        return channel.reply

    @contextmanager
    def patience(self, seconds: float | None = None) -> Iterator[None]:
        """Destroy the sandbox if the block takes too long. That wakes whatever waits in it."""
        seconds = seconds or REPLY_SECONDS
        timer = self.clock.call_later(
            seconds, self.abort, Ending(f"it did not answer in {seconds:g} s")
        )
        try:
            yield
        finally:
            timer.cancel()

    def gone(self) -> SandboxGone:
        return ended(self.ending or self._winding_down or CLOSED, self.kept)

    def wind_down(self, ending: Ending = CLOSED) -> None:
        """Like `abort`, but first stop the code and let `before_end` bring its work out."""
        if self.before_end is None:
            self.abort(ending)
        elif self.alive and not self._winding_down:
            self._winding_down = ending
            _tasks.start(self._save_and_abort(self.before_end, ending))

    def abort(self, ending: Ending = CLOSED) -> None:
        """Fail every call now, and start to destroy the sandbox."""
        self.ending = self.ending or ending
        self._stopping.set()
        self._switch.end()
        self._greeted.set()

    async def close(self, *, hurry: bool = False) -> None:
        """Destroy the sandbox. With `hurry`, do not wait for clean-up that cannot be seen."""
        self.begin_to_close(hurry=hurry)
        await asyncio.shield(self._life)

    async def saved(self) -> None:
        """Wait for the work of a sandbox that has died. `close` cannot: that work may need it."""
        if self._saving:
            await asyncio.wait([self._saving])

    def begin_to_close(self, *, hurry: bool) -> None:
        if not self._winding_down:
            self._hurry = hurry and self.alive
            self.abort()

    def after_end(self, clean_up: Callable[[], object]) -> None:
        """Call `clean_up` once the boundary has gone, and before `close` returns."""
        self._clean_ups.append(clean_up)

    async def _save_and_abort(self, save: Saving, ending: Ending) -> None:
        try:
            with suppress(FumehoodError, OSError):
                await self.halt()
            await save()
        finally:
            self.abort(ending)

    async def _reopen(self) -> "GuestConnection | None":
        with suppress(FumehoodError):
            if boundary := await self.boundary.reopen():
                guest = GuestConnection(boundary)
                guest._winding_down = self.ending
                with suppress(FumehoodError):  # Its calls then fail.
                    await guest.greet()
                return guest
        return None

    async def _save_remains(self, save: Saving) -> None:
        try:
            await save()
        finally:
            if self.remains and (guest := await self.remains):
                guest.abort()
                await guest.close()

    async def see_through(self, change: Coroutine[Any, Any, _T]) -> _T:
        return await asyncio.shield(_tasks.start(change))

    async def _pause(self) -> bool:
        async with self._pausing:
            if self.paused:
                return False
            # The guest stops its deadlines and the code. It is frozen whether or not it does so.
            with self.channel("standstill.hold") as channel:
                self.clock.stop()
                with suppress(TimeoutError):
                    async with asyncio.timeout(_HOLD_SECONDS):
                        await channel.receive()
                self._code_is_stopped = channel.reply == {}
            try:
                await self.boundary.pause()
            except BaseException:
                self._go_on()
                raise
            return True

    async def _resume(self) -> bool:
        async with self._pausing:
            if not self.alive:
                raise self.gone()
            if was_paused := self.paused:
                await self.boundary.resume()
                self._go_on()
            return was_paused

    def _go_on(self) -> None:
        self.clock.go()
        self._silent_beats = 0
        self.tell("standstill.go")

    def _note_end(self, channel: Channel) -> None:
        if channel in self._in_use:
            self._in_use.remove(channel)
            self.note_use()

    async def _live(self) -> None:
        pumps = [self.loop.create_task(self._read()), self.loop.create_task(self._write())]
        try:
            await self._stopping.wait()
            self.ending = self.ending or await self.boundary.why_ended()
        except asyncio.CancelledError:
            pass  # The loop is shutting down. It waits for the clean-up below.
        self.abort()
        if self.before_end and self.ending is not CLOSED:
            if not self._winding_down:
                self.remains = self.loop.create_task(self._reopen())
            self._saving = _tasks.start(self._save_remains(self.before_end))
        self._heartbeat.cancel()
        for pump in pumps:
            pump.cancel()
        try:
            await asyncio.wait([*pumps, *filter(None, [self.remains])])
        finally:
            try:
                await self._hibernate()
                await (self.boundary.release() if self._hurry else self.boundary.destroy())
            finally:
                for clean_up in self._clean_ups:
                    clean_up()
                self._drop_callbacks()

    async def _hibernate(self) -> None:
        ending = self.ending or CLOSED
        if self.hibernates and (ending is CLOSED or ending.limit == "idle_timeout"):
            try:
                await self.boundary.hibernate()
            except FumehoodError as error:
                self.boundary.memory_left_out = str(error)
            else:
                self.boundary.memory_left_out = None

    def _drop_callbacks(self) -> None:
        """Each leads back here, and the collector lets such cycles pile up by the thousand."""
        self._clean_ups.clear()
        self.services.clear()
        self.environment, self.before_end = dict, None
        self._switch.on_forget = None
        self._switch.on_open = lambda channel, _: channel.close()

    async def _read(self) -> None:
        try:
            while data := await self.boundary.stream.read():
                self._silent_beats = 0
                await self._take_in(data)
        except frames.ProtocolError as error:
            self.abort(Ending(f"its guest broke the protocol ({error})"))
        finally:
            self._stopping.set()

    async def _take_in(self, data: bytes) -> None:
        """A flood of frames gets at most a fifth of the loop's time, which sandboxes share."""
        began = self.loop.time()
        count = self._switch.feed(data)
        if self._switch.hello is not None:
            self._greeted.set()
        await asyncio.sleep(4 * (self.loop.time() - began) if count > _FLOOD_FRAMES else 0)

    async def _write(self) -> None:
        try:
            while True:
                await self._switch.pending.wait()
                await self.boundary.stream.write(self._switch.take())
        except OSError:
            await asyncio.sleep(1)  # Let the reader take the guest's last words first.
            self._stopping.set()

    def _serve(self, channel: Channel, request: dict[str, Any]) -> None:
        op = request.get("op")
        if isinstance(op, str) and op in self.services:
            self.services[op](channel, request)
        else:
            channel.close({"error": "denied"})

    def _beat(self) -> None:
        """Count beats and not seconds, so that a suspended laptop does not look like silence."""
        self._heartbeat = self.loop.call_later(HEARTBEAT_SECONDS, self._beat)
        leased = self.boundary.leased
        if not (self._switch.channels or leased) or self._switch.hello is None or self.paused:
            return
        if self.boundary.held_still:
            self._silent_beats = 0
        self._silent_beats += 1
        if self._silent_beats > _MISSED_HEARTBEATS:
            self.abort(Ending("it stopped answering"))
        elif leased or self._silent_beats == 2:
            self.tell("main.ping")


def _is_last_call(op: str, arguments: dict[str, Any]) -> bool:
    is_bundling = list(arguments.get("argv", ()))[:2] == ["git", "bundle"]
    return op in _LAST_CALLS or op.startswith("standstill.") or is_bundling


def ended(ending: Ending, kept: str | None) -> SandboxGone:
    work = f"; {kept_as(kept)}" if kept else ""
    return SandboxGone(f"the sandbox has ended: {ending.reason}; {ending.remedy}{work}")


def kept_as(id: str | None) -> str | None:
    return id and f"changes kept as {id}: fumehood diff {id}, fumehood apply {id}"


def guest_error(reply: dict[str, Any], path: str | None = None) -> Exception:
    """Map the guest's error code through a fixed table. Its words are only ever quoted."""
    code = reply["error"]
    if code == "denied":
        return PolicyDenied(
            f"{path!r} is outside /workspace and `file_roots`; add its folder to `file_roots`"
        )
    number = getattr(errno, code, None) if isinstance(code, str) and code.isupper() else None
    if isinstance(number, int):
        return OSError(number, os.strerror(number), *([path] if path else []))
    return OSError(errno.EIO, f"the sandbox failed: {str(reply.get('message'))[:200]!r}", path)
