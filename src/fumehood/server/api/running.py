"""Routes that run code, and that list and kill what any front end has spawned."""

from typing import Any

from aiohttp import web

from fumehood.client import commands
from fumehood.client.commands import Script
from fumehood.ops import processes
from fumehood.options.values import quoted
from fumehood.server import answers
from fumehood.server.api import schemas, shapes
from fumehood.server.api.routes import BOX, body_of, route
from fumehood.server.api.schemas import answer, array, given, of, ref
from fumehood.server.gateway import TENANT, entrance_to
from fumehood.server.refusals import Refused
from fumehood.supervisor.entrance import Entrance
from fumehood.supervisor.outcome import SIGKILL

_DATA = ref("Data")
_FILES = of({"type": "object", "additionalProperties": _DATA}, "Files to write first, by path.")
_LANGUAGE = of(str, "python (the default), javascript or bash.", examples=["python"])
_COMMAND = of({"oneOf": [of(str), array(str)]}, "Text for the shell, or argv.")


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
async def run_fresh(request: web.Request) -> web.StreamResponse:
    """Run code in a sandbox of its own."""
    tenant = request[TENANT]
    body = await body_of(request)
    options = tenant.policy.vet(shapes.with_credentials(body.get("options", {})))
    # Check everything before paying for a sandbox.
    launch = commands.prepare(
        Script(body["code"], body.get("language", "python")),
        stdin=shapes.data_of(body.get("stdin", ""), "stdin"),
        timeout=options.timeout,
    )
    files = commands.prepare_files(_files(body), options.max_file)
    async with tenant.fresh(options) as box:
        result = await box._execute_last(launch, files)
    return await answers.send(request, shapes.result_json(result))


@route(
    "POST",
    BOX + "/exec",
    "exec",
    body=given(
        "command",
        command=_COMMAND,
        cwd=str,
        env=dict[str, str],
        stdin=_DATA,
        files=_FILES,
        timeout=schemas.TIME,
    ),
    reply=ref("Result"),
)
async def execute(request: web.Request) -> web.StreamResponse:
    """Run a command to its end."""
    managed = shapes.managed_of(request)
    body = await body_of(request)
    result = (
        await request[TENANT]
        .sandbox(managed)
        .exec(
            body["command"],
            cwd=body.get("cwd"),
            env=body.get("env"),
            stdin=shapes.data_of(body.get("stdin", ""), "stdin"),
            files=_files(body),
            timeout=_timeout(request, body),
        )
    )
    return await answers.send(request, shapes.result_json(result))


@route(
    "POST",
    BOX + "/run",
    "runCell",
    body=given(
        "code", code=str, language=_LANGUAGE, context=str, files=_FILES, timeout=schemas.TIME
    ),
    reply=ref("Result"),
)
async def run_cell(request: web.Request) -> web.StreamResponse:
    """Run a cell in an interpreter that keeps its state."""
    managed = shapes.managed_of(request)
    body = await body_of(request)
    result = (
        await request[TENANT]
        .sandbox(managed)
        .run(
            body["code"],
            language=body.get("language", "python"),
            context=body.get("context"),
            files=_files(body) or None,
            timeout=_timeout(request, body),
        )
    )
    return await answers.send(request, shapes.result_json(result))


@route(
    "GET",
    BOX + "/processes",
    "listProcesses",
    reply=answer(processes=array(answer(pid=int, command=of(str, "Its first 1,000 characters.")))),
)
async def list_processes(request: web.Request) -> web.StreamResponse:
    """List what has been spawned and still runs, oldest first."""
    _, found = await _processes(request)
    shown = [{"pid": it.pid, "command": it.launch.as_typed()[:1000]} for it in found]
    return await answers.send(request, {"processes": shown})


@route("DELETE", BOX + "/processes/{pid}", "killProcess")
async def kill_process(request: web.Request) -> web.Response:
    """Kill a process, and all that it started."""
    (entrance, found), pid = await _processes(request), request.match_info["pid"]
    for process in found:
        if str(process.pid) == pid:
            await entrance.perform(processes.Kill(process.id, SIGKILL))
            return shapes.nothing()
    raise Refused(404, "not_found", f"no process with pid {quoted(pid)} is running; list them")


async def _processes(request: web.Request) -> tuple[Entrance, list[processes.ProcessInfo]]:
    entrance = entrance_to(request, request[TENANT].supervisor(shapes.managed_of(request)))
    return entrance, await entrance.perform(processes.List())


def _files(body: dict[str, Any]) -> dict[str, str | bytes]:
    return {path: shapes.data_of(it, "each of files") for path, it in body.get("files", {}).items()}


def _timeout(request: web.Request, body: dict[str, Any]) -> Any:
    return request[TENANT].policy.timeout(body["timeout"]) if "timeout" in body else ...
