"""envd's process service: commands and terminals. A process outlives the stream that started it."""

import asyncio
import itertools
import signal
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace

from aiohttp import web

from fumehood.backends import connect
from fumehood.client import commands
from fumehood.errors import ConfigError
from fumehood.options.values import quoted
from fumehood.result import Result
from fumehood.server.e2b import access, rpc, terms
from fumehood.server.e2b.rpc import Message, field
from fumehood.server.gateway import TENANT
from fumehood.server.refusals import Refused
from fumehood.supervisor.core import Supervisor
from fumehood.supervisor.processes import Launch, Running

routes = rpc.Calls("process.Process")

_SIGNALS = {"SIGNAL_SIGKILL": 9, "SIGNAL_SIGTERM": 15, "9": 9, "15": 15}
_LARGEST_INPUT = 4 << 20
_LONGEST_TAG = 256
_ids = itertools.count()


@dataclass
class Process:
    running: Running
    config: Message
    tag: str
    takes_input: bool


class Table(dict[str, Process]):
    """The processes that were started here, and have not ended."""

    def __init__(self, supervisor: Supervisor) -> None:
        super().__init__()
        self.supervisor = supervisor

    async def start(self, launch: Launch, config: Message, tag: str) -> Process:
        id, table = f"e2b-{next(_ids)}", self.supervisor.processes
        running = table.start_as(Running, id, launch, followable=True)
        table.forget(id)
        process = self[id] = Process(running, config, tag, launch.stdin is None)
        running.result.add_done_callback(lambda _: self.pop(id))
        try:
            with self.supervisor.link.patience():
                await running.started.wait()
        except asyncio.CancelledError:  # No one has been told of it.
            self.supervisor.link.tell("processes.kill", id=id, signal=signal.SIGKILL)
            raise
        return process

    def find(self, message: Message) -> Process:
        selector = field(message, "process", dict)
        pid, tag = field(selector, "pid", int), field(selector, "tag", str)
        for process in self.values():
            if (pid and process.running.pid == pid) or (tag and process.tag == tag):
                return process
        which = f"tag {quoted(tag)}" if tag else f"pid {pid}"
        raise Refused(404, "not_found", f"no process with {which} is running; list them")


@routes.streaming("Start")
async def start(request: web.Request, message: Message) -> AsyncGenerator[Message, None]:
    table, quiet = await _table(request), rpc.quiet_seconds(request)
    config, tag = field(message, "process", dict), field(message, "tag", str)
    if len(tag) > _LONGEST_TAG:
        raise ConfigError(f"the tag is over {_LONGEST_TAG} characters; shorten it")
    cmd, cwd = field(config, "cmd", str), field(config, "cwd", str)
    args, envs = field(config, "args", list), field(config, "envs", dict)
    launch = commands.prepare(
        [cmd, *args],
        cwd=access.full_path(cwd, "cwd"),
        env={**access.environment(request[access.BOX]), **envs},
        stdin=None if field(message, "stdin", bool, True) else b"",
        timeout=_timeout(request),
    )
    if message.get("pty") is not None:
        launch = replace(launch, tty=_size(message), stdin=None)
    if launch.cwd != terms.HOME:
        await require_folder(table.supervisor, launch.cwd)
    shown = {"cmd": cmd, "args": args, "envs": dict(envs), **({"cwd": cwd} if cwd else {})}
    process = await table.start(launch, shown, tag)
    async with aclosing(_events(process.running, [0, 0], quiet)) as events:
        async for event in events:
            yield {"event": event}


@routes.streaming("Connect")
async def follow(request: web.Request, message: Message) -> AsyncGenerator[Message, None]:
    running = (await _table(request)).find(message).running
    past = [running.output.stdout.total, running.output.stderr.total]
    async with aclosing(_events(running, past, rpc.quiet_seconds(request))) as events:
        async for event in events:
            yield {"event": event}


@routes.unary("List")
async def list_processes(request: web.Request, message: Message) -> Message:
    return {
        "processes": [
            {"pid": it.running.pid, "config": it.config, **({"tag": it.tag} if it.tag else {})}
            for it in (await _table(request)).values()
            if it.running.pid
        ]
    }


@routes.unary("SendInput")
async def send_input(request: web.Request, message: Message) -> Message:
    await _write((await _table(request)).find(message), message)
    return {}


async def stream_input(request: web.Request) -> AsyncGenerator[Message, None]:
    table, process = await _table(request), None
    async for message in rpc.messages(request, _LARGEST_INPUT):
        if "start" in message:
            process = table.find(field(message, "start", dict))
        elif "data" in message:
            if not process:
                raise ConfigError("the input is for no process; send `start` first")
            await _write(process, field(message, "data", dict))
    yield {}


routes.add_stream("StreamInput", stream_input)


@routes.unary("CloseStdin")
async def close_stdin(request: web.Request, message: Message) -> Message:
    process = (await _table(request)).find(message)
    if process.running.launch.tty:
        raise ConfigError("a terminal's input cannot be closed; send it Ctrl-D (0x04)")
    process.takes_input = False
    await process.running.write(b"", last=True)
    return {}


@routes.unary("SendSignal")
async def send_signal(request: web.Request, message: Message) -> Message:
    process = (await _table(request)).find(message)
    if not (number := _SIGNALS.get(str(message.get("signal")))):
        raise ConfigError("the signal is unknown; use SIGNAL_SIGKILL or SIGNAL_SIGTERM")
    await process.running.kill(number)
    return {}


@routes.unary("Update")
async def resize(request: web.Request, message: Message) -> Message:
    table = await _table(request)
    running = table.find(message).running
    if message.get("pty") is not None:
        if not running.launch.tty:
            raise ConfigError("the process has no terminal to resize; start it with one")
        await table.supervisor.processes.resize(running.id, *_size(message))
    return {}


async def require_folder(supervisor: Supervisor, path: str) -> None:
    with suppress(FileNotFoundError, NotADirectoryError):
        if (await supervisor.files.stat(path, follow=True))[1] == "folder":
            return
    raise ConfigError(f"the cwd {quoted(path)} does not exist, or is no folder; make it first")


async def _table(request: web.Request) -> Table:
    return request[access.BOX].part(await access.supervisor_of(request), Table)


def _timeout(request: web.Request) -> float | None:
    """The SDKs ask for a minute by default, so the key's limit shortens it and does not refuse."""
    asked = rpc.header_number(request, "Connect-Timeout-Ms") / 1000
    return min(filter(None, (asked, request[TENANT].policy.limits["timeout"])), default=None)


def _size(message: Message) -> tuple[int, int]:
    size = field(field(message, "pty", dict), "size", dict)
    rows, columns = field(size, "rows", int), field(size, "cols", int)
    if not (0 <= rows <= 65535 and 0 <= columns <= 65535):
        raise ConfigError("a terminal's rows and cols must be from 0 to 65535")
    return rows or 24, columns or 80


async def _write(process: Process, message: Message) -> None:
    given, lane = field(message, "input", dict), "pty" if process.running.launch.tty else "stdin"
    if lane not in given:
        raise ConfigError(f"this process takes its input as `{lane}`; send it so")
    if not process.takes_input:
        raise ConfigError("the process's stdin is not open; start it with stdin=True")
    if process.running.result.done():
        raise Refused(404, "not_found", "the process has ended, and takes no more input")
    await process.running.write(connect.to_bytes(field(given, lane, str)))


async def _events(running: Running, past: list[int], quiet: int) -> AsyncGenerator[Message, None]:
    """`past` is how many bytes of each stream to leave out."""
    reader = f"e2b-{next(_ids)}"
    names = ("pty", "pty") if running.launch.tty else ("stdout", "stderr")
    try:
        yield {"start": {"pid": running.pid}}
        while True:
            try:
                async with asyncio.timeout(quiet):
                    pieces = await running.output.read(reader)
            except TimeoutError:
                yield {"keepalive": {}}
                continue
            if not pieces:
                break
            for stream, data, skipped in pieces:
                old = max(past[stream] - skipped, 0)
                past[stream] = max(old - len(data), 0)
                if data := data[old:]:
                    yield {"data": {names[stream]: connect.to_text(data)}}
    finally:
        running.output.drop_reader(reader)
    yield {"end": _end(await asyncio.shield(running.result))}


def _end(result: Result) -> Message:
    if result.status == "timeout":
        raise Refused(408, "timeout", "the command ran past its timeout, and was killed")
    if result.status == "exited":
        status = f"exit status {result.exit_code}"
        error = {"error": status} if result.exit_code else {}
        return {"exitCode": result.exit_code, "exited": True, "status": status, **error}
    cause = signal.strsignal(result.exit_code - 128) or "unknown"
    status = f"signal: {cause.lower()}{' (out of memory)' * (result.status == 'out_of_memory')}"
    return {"exitCode": -1, "exited": False, "status": status, "error": status}
