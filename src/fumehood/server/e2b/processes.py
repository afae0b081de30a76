"""envd's process service: commands and terminals. A process outlives the stream that started it."""

import asyncio
import signal
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import replace

from aiohttp import web

from fumehood.backends import connect
from fumehood.client import commands
from fumehood.errors import ConfigError
from fumehood.ops import files, processes
from fumehood.ops.processes import ProcessInfo
from fumehood.options.values import quoted
from fumehood.result import Result
from fumehood.server.bodies import Refused
from fumehood.server.e2b import access, boxes, rpc
from fumehood.server.e2b.rpc import Message, field
from fumehood.server.gateway import TENANT
from fumehood.supervisor.core import Supervisor
from fumehood.supervisor.entrance import Entrance

routes = rpc.Calls("process.Process")

_SIGNALS = {"SIGNAL_SIGKILL": 9, "SIGNAL_SIGTERM": 15, "9": 9, "15": 15}
_LARGEST_INPUT = 4 << 20
_LONGEST_TAG = 256
_STARTED = "started"


class Notes(dict[str, Message]):
    """The `config` and `tag` that commands were started with here, by their keys in the table."""

    def __init__(self, supervisor: Supervisor) -> None:
        super().__init__()


class Commands:
    """One request's view of a sandbox's commands, whichever front end started them."""

    def __init__(self, entrance: Entrance, notes: Notes) -> None:
        self.entrance = entrance
        self.notes = notes

    async def all(self) -> list[ProcessInfo]:
        """It holds none of them."""
        found = await self._held()
        for it in found:
            self.entrance.tell(processes.Forget(it.id))
        return found

    async def find(self, message: Message) -> ProcessInfo:
        """It holds that one alone."""
        selector = field(message, "process", dict)
        pid, tag, chosen = field(selector, "pid", int), field(selector, "tag", str), None
        for it in await self._held():
            is_tagged = tag and self.notes.get(it.key, {}).get("tag") == tag
            if not chosen and (it.pid == pid or is_tagged):
                chosen = it
            else:
                self.entrance.tell(processes.Forget(it.id))
        if chosen is None:
            which = f"tag {quoted(tag)}" if tag else f"pid {pid}"
            raise Refused(404, "not_found", f"no process with {which} is running; list them")
        return chosen

    async def _held(self) -> list[ProcessInfo]:
        found = [it for it in await self.entrance.perform(processes.List()) if it.running]
        for key in self.notes.keys() - {it.key for it in found}:
            del self.notes[key]
        return found


@routes.streaming("Start")
async def start(request: web.Request, message: Message) -> AsyncGenerator[Message, None]:
    table, quiet = await _commands(request), rpc.quiet_seconds(request)
    config, tag = field(message, "process", dict), field(message, "tag", str)
    if len(tag) > _LONGEST_TAG:
        raise ConfigError(f"the tag is over {_LONGEST_TAG} characters; shorten it")
    cmd, cwd = field(config, "cmd", str), field(config, "cwd", str)
    args, envs = field(config, "args", list), field(config, "envs", dict)
    caller, folder = request[access.CALLER], access.full_path(request, cwd, "cwd")
    launch = commands.prepare(
        access.as_user(caller.name, folder, [cmd, *args]) if caller.owner else [cmd, *args],
        cwd="/" if caller.owner else folder,
        env={**access.environment(request[access.BOX]), **envs},
        stdin=None if field(message, "stdin", bool, True) else b"",
        timeout=_timeout(request),
    )
    if message.get("pty") is not None:
        launch = replace(launch, tty=_size(message), stdin=None)
    if folder != boxes.HOME:
        await require_folder(table.entrance, folder)
    shown = {"cmd": cmd, "args": args, "envs": dict(envs), **({"cwd": cwd} if cwd else {})}
    await table.all()  # Which drops the notes of those that have ended.
    # This API cannot claim a result later, so one that was kept would use up the key's memory.
    pid, key = await table.entrance.perform(processes.Spawn(_STARTED, launch, keep=False))
    table.notes[key] = {"config": shown, **({"tag": tag} if tag else {})}
    process = ProcessInfo(_STARTED, key, pid, launch, True, launch.stdin is None, (0, 0))
    async with aclosing(_events(table.entrance, process, quiet)) as events:
        async for event in events:
            yield {"event": event}


@routes.streaming("Connect")
async def follow(request: web.Request, message: Message) -> AsyncGenerator[Message, None]:
    entrance, process = await _find(request, message)
    async with aclosing(_events(entrance, process, rpc.quiet_seconds(request))) as events:
        async for event in events:
            yield {"event": event}


@routes.unary("List")
async def list_processes(request: web.Request, message: Message) -> Message:
    table = await _commands(request)
    return {
        "processes": [
            {"pid": it.pid, **(table.notes.get(it.key) or {"config": _config(it)})}
            for it in await table.all()
        ]
    }


@routes.unary("SendInput")
async def send_input(request: web.Request, message: Message) -> Message:
    await _write(*await _find(request, message), message)
    return {}


async def stream_input(request: web.Request) -> AsyncGenerator[Message, None]:
    table, process = await _commands(request), None
    async for message in rpc.messages(request, _LARGEST_INPUT):
        if "start" in message:
            process = await table.find(field(message, "start", dict))
        elif "data" in message:
            if not process:
                raise ConfigError("the input is for no process; send `start` first")
            await _write(table.entrance, process, field(message, "data", dict))
    yield {}


routes.add_stream("StreamInput", stream_input)


@routes.unary("CloseStdin")
async def close_stdin(request: web.Request, message: Message) -> Message:
    entrance, process = await _find(request, message)
    if process.launch.tty:
        raise ConfigError("a terminal's input cannot be closed; send it Ctrl-D (0x04)")
    await entrance.perform(processes.Write(process.id, b"", last=True))
    return {}


@routes.unary("SendSignal")
async def send_signal(request: web.Request, message: Message) -> Message:
    entrance, process = await _find(request, message)
    if not (number := _SIGNALS.get(str(message.get("signal")))):
        raise ConfigError("the signal is unknown; use SIGNAL_SIGKILL or SIGNAL_SIGTERM")
    await entrance.perform(processes.Kill(process.id, number))
    return {}


@routes.unary("Update")
async def resize(request: web.Request, message: Message) -> Message:
    entrance, process = await _find(request, message)
    if message.get("pty") is not None:
        if not process.launch.tty:
            raise ConfigError("the process has no terminal to resize; start it with one")
        await entrance.perform(processes.Resize(process.id, *_size(message)))
    return {}


async def require_folder(entrance: Entrance, path: str) -> None:
    with suppress(FileNotFoundError, NotADirectoryError):
        if (await entrance.perform(files.Stat(path))).is_dir:
            return
    raise ConfigError(f"the cwd {quoted(path)} does not exist, or is no folder; make it first")


async def _commands(request: web.Request) -> Commands:
    notes = request[access.BOX].part(await access.supervisor_of(request), Notes)
    return Commands(await access.entrance_of(request), notes)


async def _find(request: web.Request, message: Message) -> tuple[Entrance, ProcessInfo]:
    table = await _commands(request)
    return table.entrance, await table.find(message)


def _config(process: ProcessInfo) -> Message:
    """That of a command which another front end started."""
    program = process.launch.program
    if script := program.get("script"):
        words = [script["language"], script["name"], *script["args"]]
    else:
        words = program.get("argv") or ["sh", "-c", program["shell"]]
    cmd, *args = (word.encode(errors="replace").decode() for word in words)
    return {"cmd": cmd, "args": args, "envs": {}}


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


async def _write(entrance: Entrance, process: ProcessInfo, message: Message) -> None:
    given, lane = field(message, "input", dict), "pty" if process.launch.tty else "stdin"
    if lane not in given:
        raise ConfigError(f"this process takes its input as `{lane}`; send it so")
    if not process.takes_input:
        raise ConfigError("the process's stdin is not open; start it with stdin=True")
    if not entrance.is_running(process.id):
        raise Refused(404, "not_found", "the process has ended, and takes no more input")
    await entrance.perform(processes.Write(process.id, connect.to_bytes(field(given, lane, str))))


async def _events(
    entrance: Entrance, process: ProcessInfo, quiet: int
) -> AsyncGenerator[Message, None]:
    """What it had written before is left out."""
    names, past = ("pty", "pty") if process.launch.tty else ("stdout", "stderr"), [*process.written]
    yield {"start": {"pid": process.pid}}
    while True:
        try:
            async with asyncio.timeout(quiet):
                pieces = await entrance.perform(processes.Read(process.id, "e2b"))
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
    yield {"end": _end(await entrance.perform(processes.Wait(process.id)))}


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
