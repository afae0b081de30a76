"""Routes that run code, list and kill what any front end has spawned, and move files."""

import base64
import binascii
import errno
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from aiohttp import web

from fumehood import long_json
from fumehood.client import commands
from fumehood.client.commands import Script
from fumehood.client.files import file_path
from fumehood.client.process import Piece
from fumehood.errors import ConfigError, FumehoodError
from fumehood.long_json import Base64, Items, Text, is_utf8
from fumehood.manager import ManagedSandbox
from fumehood.ops import files, processes
from fumehood.options.values import format_size, quoted
from fumehood.result import Result
from fumehood.server import bodies, gateway
from fumehood.server.api import schemas
from fumehood.server.api.routes import BOX, route, with_credentials
from fumehood.server.api.schemas import answer, array, count, given, of, ref
from fumehood.server.bodies import Refused
from fumehood.server.gateway import HELD, TENANT, entrance_to
from fumehood.server.tenant import Tenant
from fumehood.supervisor.outcome import SIGKILL

_DATA = ref("Data")
_FILES = of({"type": "object", "additionalProperties": _DATA}, "Files to write first, by path.")
_LANGUAGE = of(str, "python (the default), javascript or bash.", examples=["python"])
_COMMAND = of({"oneOf": [of(str), array(str)]}, "Text for the shell, or argv.")
_EXEC = given(
    "command",
    command=_COMMAND,
    cwd=str,
    env=dict[str, str],
    stdin=_DATA,
    files=_FILES,
    timeout=schemas.TIME,
)
_CELL = given("code", code=str, language=_LANGUAGE, context=str, files=_FILES, timeout=schemas.TIME)
_LINES = "application/x-ndjson"

_PIECE = 1 << 20
_LARGEST = 1 << 53

OnOutput = Callable[[Piece], Awaitable[None]]


@route(
    "POST",
    "/v1/run",
    "runFresh",
    body=given(
        "code",
        code=of(str, examples=["print(6 * 7)"]),
        language=_LANGUAGE,
        stdin=_DATA,
        files=_FILES,
        options=ref("Options"),
    ),
    reply=ref("Result"),
)
async def run_fresh(tenant: Tenant, body: dict[str, Any]) -> object:
    """Run code in a sandbox of its own."""
    options = tenant.policy.vet(with_credentials(body.get("options", {})))
    # Check everything before paying for a sandbox.
    launch = commands.prepare(
        Script(body["code"], body.get("language", "python")),
        stdin=_data(body.get("stdin", ""), "stdin"),
        timeout=options.timeout,
    )
    files = commands.prepare_files(_files(body), options.max_file)
    async with tenant.fresh(options) as box:
        return _shown(await box.execute(box.as_its_last(launch), files))


@route("POST", BOX + "/exec", "exec", body=_EXEC, reply=ref("Result"))
async def execute(tenant: Tenant, managed: ManagedSandbox, body: dict[str, Any]) -> object:
    """Run a command to its end."""
    return _shown(await tenant.sandbox(managed).exec(**_command(tenant, body)))


@route("POST", BOX + "/exec/stream", "streamExec", body=_EXEC, reply=ref("Line"), media=_LINES)
async def stream_command(
    request: web.Request, tenant: Tenant, managed: ManagedSandbox, body: dict[str, Any]
) -> object:
    """Run a command to its end, and send its output as it comes."""
    box, asked = tenant.sandbox(managed), _command(tenant, body)
    if asked["timeout"] is ...:
        asked["timeout"] = box.options.timeout

    async def run(on_output: OnOutput) -> Result:
        process = await box.spawn(**asked)
        try:
            async for piece in process.stream():
                await on_output(piece)
            return await process.wait()
        finally:
            if process.running:
                with suppress(FumehoodError, OSError):
                    await process.kill()

    return await _streamed(request, run)


@route("POST", BOX + "/run", "runCell", body=_CELL, reply=ref("Result"))
async def run_cell(tenant: Tenant, managed: ManagedSandbox, body: dict[str, Any]) -> object:
    """Run a cell in an interpreter that keeps its state."""
    return _shown(await tenant.sandbox(managed).run(**_cell(tenant, body)))


@route("POST", BOX + "/run/stream", "streamCell", body=_CELL, reply=ref("Line"), media=_LINES)
async def stream_cell(
    request: web.Request, tenant: Tenant, managed: ManagedSandbox, body: dict[str, Any]
) -> object:
    """Run a cell, and send its output as it comes."""
    box, asked = tenant.sandbox(managed), _cell(tenant, body)
    return await _streamed(request, lambda on_output: box.run(**asked, on_output=on_output))


async def _streamed(
    request: web.Request, run: Callable[[OnOutput], Awaitable[Result]]
) -> web.StreamResponse:
    """The head waits for the first line, so that a refusal still has its status."""
    # nginx would otherwise hold the lines back.
    response = web.StreamResponse(headers={"Content-Type": _LINES, "X-Accel-Buffering": "no"})

    async def send(**line: object) -> None:
        await response.prepare(request)
        await gateway.write(request, response, long_json.line(line))

    async def send_output(piece: Piece) -> None:
        exact = {} if piece.text.encode() == piece.data else {"base64": Base64(piece.data)}
        await send(output={"stream": piece.stream, "text": Text(piece.text), **exact})

    try:
        result = _shown(await run(send_output))
        gateway.hold(request, long_json.size_of(long_json.parts(result)))
    except FumehoodError as error:
        if not (response.prepared and (refused := bodies.refusal_for(error))):
            raise
        await send(error=bodies.document_of(refused))
    else:
        await send(result=result)
    return response


@route(
    "GET",
    BOX + "/processes",
    "listProcesses",
    reply=answer(processes=array(answer(pid=int, command=of(str, "Its first 1,000 characters.")))),
)
async def list_processes(request: web.Request, managed: ManagedSandbox) -> object:
    """List what has been spawned and still runs, oldest first."""
    found = await entrance_to(request, request[TENANT].supervisor(managed)).perform(
        processes.List()
    )
    return {"processes": [{"pid": it.pid, "command": it.launch.as_typed()[:1000]} for it in found]}


@route("DELETE", BOX + "/processes/{pid}", "killProcess")
async def kill_process(request: web.Request, tenant: Tenant, managed: ManagedSandbox) -> None:
    """Kill a process, and all that it started."""
    entrance, pid = entrance_to(request, tenant.supervisor(managed)), request.match_info["pid"]
    for process in await entrance.perform(processes.List()):
        if str(process.pid) == pid:
            return await entrance.perform(processes.Kill(process.id, SIGKILL))
    raise Refused(404, "not_found", f"no process with pid {quoted(pid)} is running; list them")


def _command(tenant: Tenant, body: dict[str, Any]) -> dict[str, Any]:
    stdin = _data(body.get("stdin", ""), "stdin")
    return body | {"stdin": stdin, "files": _files(body), "timeout": _timeout(tenant, body)}


def _cell(tenant: Tenant, body: dict[str, Any]) -> dict[str, Any]:
    return body | {"files": _files(body) or None, "timeout": _timeout(tenant, body)}


def _files(body: dict[str, Any]) -> dict[str, str | bytes]:
    return {path: _data(it, "each of files") for path, it in body.get("files", {}).items()}


def _timeout(tenant: Tenant, body: dict[str, Any]) -> Any:
    return tenant.policy.timeout(body["timeout"]) if "timeout" in body else ...


def _data(value: object, called: str) -> str | bytes:
    """Text, or {"base64": TEXT}."""
    if isinstance(value, str):
        return value
    try:
        if isinstance(value, dict) and list(value) == ["base64"]:
            return base64.b64decode("".join(value["base64"].split()), validate=True)
    except (binascii.Error, ValueError, AttributeError):
        pass
    raise ConfigError(f'{called} must be text, or {{"base64": "..."}} with valid base64')


def _shown(result: Result) -> dict[str, Any]:
    plain = ("ok", "status", "exit_code", "limit", "truncated", "duration", "cpu_time")
    report = {name: getattr(result, name) for name in (*plain, "peak_memory")}
    report["value"] = result.value and Text(result.value)
    for stream, data in (("stdout", result.stdout_bytes), ("stderr", result.stderr_bytes)):
        report[stream] = Text(data)
        if not is_utf8(data):
            report[f"{stream}_base64"] = Base64(data)
    report["error"] = result.error and {name: Text(it) for name, it in vars(result.error).items()}
    report["state_lost"] = result.state_lost
    report["network"] = Items(map(vars, result.network))
    report["displays"] = [
        {"mime": shown.mime, "data": Text(shown.data)}
        if isinstance(shown.data, str)
        else {"mime": shown.mime, "base64": Base64(shown.data)}
        for shown in result.displays
    ]
    return report


@route(
    "GET",
    BOX + "/files",
    "readFile",
    query={
        "path": schemas.PATH,
        "offset": count(0, _LARGEST, 0),
        "size": count(0, _LARGEST, _LARGEST),
    },
    required=("path",),
    reply=schemas.BYTES,
)
async def read(
    request: web.Request, managed: ManagedSandbox, path: str, offset: int, size: int
) -> object:
    """Read a file.

    A piece at a time, so that a slow reader holds one piece.
    """
    box = request[TENANT].sandbox(managed)
    size = min(size, max((await box.files.stat(path)).size - offset, 0))
    if size > box.options.max_file:
        most = format_size(box.options.max_file)
        raise OSError(errno.EFBIG, f"File is larger than {most}; read it in parts", path)
    request[bodies.SHARE].take(2 * min(size, _PIECE))  # The piece, and the socket's copy of it.
    data = await box.files.read(path, offset=offset, size=min(size, _PIECE))
    response = web.StreamResponse(headers={"Content-Disposition": "attachment"})
    response.content_type = "application/octet-stream"
    await response.prepare(request)
    while data and request.method != "HEAD":
        await response.write(data)
        offset, size = offset + len(data), size - len(data)
        data = await box.files.read(path, offset=offset, size=min(size, _PIECE)) if size else b""
    return response


@route(
    "PUT",
    BOX + "/files",
    "writeFile",
    query={
        "path": schemas.PATH,
        "replace": of(bool, "If false, a name that is taken gets EEXIST.", default=True),
    },
    required=("path",),
    body=schemas.BYTES,
)
async def write(request: web.Request, managed: ManagedSandbox, path: str, replace: bool) -> None:
    """Make or replace a file, all at once."""
    supervisor = request[TENANT].supervisor(managed)
    data = await bodies.read_bytes(request, min(supervisor.options.max_file, bodies.MAX_HELD // 2))
    await supervisor.perform(files.Write({file_path(path): data}, replace))


@route(
    "GET",
    BOX + "/files/list",
    "listFolder",
    query={"path": of(str, default="."), "limit": count(1, 10_000, 1000)},
    reply=answer(entries=array(ref("Entry")), truncated=bool),
)
async def list_folder(
    request: web.Request, managed: ManagedSandbox, path: str, limit: int
) -> object:
    """List a folder."""
    entrance = entrance_to(request, request[TENANT].supervisor(managed))
    rows, more = await entrance.perform(files.List(path, limit), request[HELD])
    return {"entries": Items(vars(files.entry_of(row)) for row in sorted(rows)), "truncated": more}
