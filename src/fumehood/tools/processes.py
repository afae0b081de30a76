"""The tools for background processes and ports."""

import asyncio
import logging
import shlex
import time
from collections.abc import Callable

from fumehood import AsyncProcess, Result, SandboxGone, Script
from fumehood.options.values import quoted
from fumehood.tasks import Tasks
from fumehood.tools.reply import Refusal, Reply, cut_mark
from fumehood.tools.running import ToolContext, cleaned, longest_timeout, process_ids, trouble

MOST_PORTS = 8
_MOST_ENDED = 32
_LONGEST_WAIT = 600.0
_WRITE_SECONDS = 2.0
_STOP_SECONDS = 2.0
_FLOOD_PAUSE = 0.02

_POLL_SECONDS = 0.02
_ROOM_FOR_NOTES = 200

log = logging.getLogger("fumehood.tools")

_tasks = Tasks()


class Followed:
    """A background process, and the head and tail of what it has written since the last look."""

    def __init__(self, context: ToolContext, process: AsyncProcess, *, is_own: bool) -> None:
        self.process = process
        self.is_own = is_own
        self.is_followed = False
        """Another client's is followed only once the model asks for it."""
        self.result: Result | None = None
        self.ended = False
        self.writing = False
        self.input_closed = False
        self._half = max(context.policy.max_output - _ROOM_FOR_NOTES, 20) // 2
        self._unread, self._cut = "", 0

    @property
    def command(self) -> str:
        command = self.process.command
        if isinstance(command, Script):
            return f"{command.language} {command.name}"
        return command if isinstance(command, str) else shlex.join(map(str, command))

    def begin(self) -> None:
        if not self.is_followed:
            self.is_followed = True
            _tasks.start(self._follow())

    async def _follow(self) -> None:
        try:
            async for piece in self.process.stream():
                self._unread = text = self._unread + cleaned(piece.text)
                if (extra := len(text) - 2 * self._half) > 0:
                    self._unread = text[: self._half] + text[-self._half :]
                    self._cut += extra
                    await asyncio.sleep(_FLOOD_PAUSE)  # A flood must not keep the host busy.
            self.result = await self.process.wait()
        except SandboxGone:
            pass  # The next call says so.
        except Exception:
            log.exception("lost a background process")
        finally:
            self.ended = True

    async def write(self, text: str, close: bool) -> None:
        try:
            await self.process.write(text)
            if close:
                await self.process.close_stdin()
        except SandboxGone:
            pass
        finally:
            self.writing = False

    def take(self) -> str:
        text, cut, self._unread, self._cut = self._unread, self._cut, "", 0
        return text[: self._half] + cut_mark(cut) + text[self._half :] if cut else text

    @property
    def state(self) -> str:
        if not self.ended:
            return "is running"
        return f"ended with exit code {self.result.exit_code}" if self.result else "has ended"


async def start_process(
    context: ToolContext, command: str | list[str], wait: float, cwd: str | None = None
) -> Reply:
    async with context.turn:
        ended = [id for id, followed in context.processes.items() if followed.ended]
        own = sum(it.is_own and not it.ended for it in context.processes.values())
        if own >= (most := context.box.options.max_processes):
            raise Refusal(f"the limit of {most} background processes is reached. Stop one first.")
        for id in ended[:-_MOST_ENDED]:
            del context.processes[id]
        process = await context.box.spawn(command, cwd=cwd or ".")
        context.processes[id := next(process_ids)] = Followed(context, process, is_own=True)
    return await read_process(context, id, wait)


async def read_process(context: ToolContext, process_id: int, wait: float) -> Reply:
    followed, options = _find(context, process_id), context.box.options
    seconds = min(wait, longest_timeout(options, context.policy) or _LONGEST_WAIT)
    await _until(lambda: followed.ended, seconds)
    # Before the output is taken, or its last part could be missed.
    state, result = followed.state, followed.result if followed.ended else None
    reply = Reply(followed.take(), [f"Process {process_id} {state}."])
    if result:
        reply.notes += trouble(result, options)
        reply.is_error = not result.ok
    return reply


async def write_process(
    context: ToolContext, process_id: int, input: str, close: bool, wait: float
) -> Reply:
    followed = _find(context, process_id)
    async with context.turn:
        if followed.ended:
            raise Refusal(f"process {process_id} {followed.state}, and takes no input.")
        if followed.input_closed:
            raise Refusal(f"the input of process {process_id} has been closed.")
        if followed.writing:
            raise Refusal(f"process {process_id} has not read its earlier input. Try later.")
        followed.writing, followed.input_closed = True, close
    # In the background, since a process that does not read would hold the call for ever.
    _tasks.start(followed.write(input, close))
    await _until(lambda: not followed.writing, _WRITE_SECONDS)
    return await read_process(context, process_id, wait)


async def stop_process(context: ToolContext, process_id: int) -> Reply:
    followed = _find(context, process_id)
    if not followed.ended:
        await followed.process.kill("TERM")
        await _until(lambda: followed.ended, _STOP_SECONDS)
    await followed.process.kill()
    reply = await read_process(context, process_id, _LONGEST_WAIT)
    reply.is_error = False
    return reply


async def list_processes(context: ToolContext) -> Reply:
    """With those that other clients have started, which the model may then read and stop."""
    async with context.turn:
        listed, known = await context.box.processes(), context.processes
        for id, followed in list(known.items()):
            if not (followed.is_followed or followed.process.running):
                del known[id]
        pids = {it.process.pid for it in known.values() if not it.ended}
        for process in listed:
            if process.pid not in pids and process.running:
                known[next(process_ids)] = Followed(context, process, is_own=False)
    rows = [
        f"Process {id} {followed.state}: {quoted(followed.command)}"
        for id, followed in list(context.processes.items())
    ]
    rows += [
        f"Port {port} is exposed at {found.url}" for port, found in list(context.ports.items())
    ]
    return Reply("\n".join(rows), [] if rows else ["No background processes."])


async def expose_port(context: ToolContext, port: int) -> Reply:
    async with context.turn:
        if port not in context.ports:
            if len(context.ports) >= MOST_PORTS:
                raise Refusal(f"the limit of {MOST_PORTS} ports is reached. Close one first.")
            context.ports[port] = await context.box.expose(port)
        return Reply(f"The user can reach port {port} at {context.ports[port].url}")


async def close_port(context: ToolContext, port: int) -> Reply:
    async with context.turn:
        if port not in context.ports:
            raise Refusal(f"port {port} is not exposed. These are: {list(context.ports)}.")
        await context.ports.pop(port).close()
    return Reply(f"Closed port {port}.")


def _find(context: ToolContext, process_id: int) -> Followed:
    if followed := context.processes.get(process_id):
        followed.begin()
        return followed
    raise Refusal(f"there is no process {process_id}. The known ids are {list(context.processes)}.")


async def _until(check: Callable[[], object], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not check() and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_SECONDS)
