"""E2B's code interpreter, on our own interpreters."""

import asyncio
import codecs
import time
import uuid
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from aiohttp import web

from fumehood import long_json
from fumehood.client import commands
from fumehood.errors import ConfigError, FumehoodError
from fumehood.long_json import Base64, Text
from fumehood.ops import processes
from fumehood.options.values import quoted
from fumehood.result import Display, Result
from fumehood.server import bodies, gateway
from fumehood.server.bodies import Refused
from fumehood.server.e2b import access, boxes
from fumehood.server.e2b.processes import require_folder
from fumehood.server.gateway import TENANT
from fumehood.supervisor.core import Supervisor
from fumehood.supervisor.entrance import Entrance
from fumehood.supervisor.processes import driver

routes = web.RouteTableDef()

_MOST_CONTEXTS = 64
_QUIET_SECONDS = 5.0
_LINE_SECONDS = 0.05
_LONGEST_LINE = 64 << 10
_STREAMS = ("stdout", "stderr")
_CELL = "cell"

Line = dict[str, Any]
_NAMES = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/javascript": "javascript",
    "application/json": "json",
    "application/x-e2b-data+json": "data",
    "application/x-e2b-chart+json": "chart",
}


@dataclass
class Context:
    """An interpreter, as E2B's SDKs know it."""

    id: str
    language: str
    cwd: str
    name: str
    """The supervisor's for it. Names are used again, as the supervisor never forgets one."""
    is_default: bool
    count: int = 0

    def as_json(self) -> dict[str, str]:
        return {"id": self.id, "language": self.language, "cwd": self.cwd}


class Contexts(dict[str, Context]):
    """A sandbox's, by id. They are in its terms, so that a copy of its memory finds them again."""

    def __init__(self, supervisor: Supervisor) -> None:
        super().__init__()
        self.supervisor = supervisor

    async def add(
        self, box: boxes.Box, language: str, cwd: str, is_default: bool = False
    ) -> Context:
        taken = {context.name for context in self.values()}
        names = (name for at in range(_MOST_CONTEXTS) if (name := f"e2b-{at}") not in taken)
        if not (name := next(names, "")):
            raise Refused(429, "quota", f"a sandbox may have {_MOST_CONTEXTS} contexts; remove one")
        context = Context(str(uuid.uuid4()), language, cwd, name, is_default)
        self[context.id] = context
        await self.store(box)
        return context

    async def store(self, box: boxes.Box) -> None:
        await box.change(contexts=[asdict(replace(it, count=0)) for it in self.values()])

    async def default(self, box: boxes.Box, language: str) -> Context:
        found = [it for it in self.values() if it.is_default and it.language == language]
        return found[0] if found else await self.add(box, language, boxes.HOME, is_default=True)

    def find(self, id: str) -> Context:
        if id not in self:
            raise Refused(404, "not_found", f"there is no context {quoted(id)}; create one")
        return self[id]

    async def reset(self, context: Context) -> None:
        context.count = 0
        language: Any = context.language
        await self.supervisor.perform(processes.ResetContext(context.name, language))


@routes.post("/execute")
async def execute(request: web.Request) -> web.StreamResponse:
    contexts = await _contexts(request)
    body = bodies.check_fields(
        await bodies.read_json(request),
        "code",
        code=str,
        context_id=str,
        language=str,
        env_vars=dict,
    )
    if body.get("context_id") and body.get("language"):
        raise ConfigError("give a context or a language, and not both")
    if body.get("context_id"):
        context = contexts.find(body["context_id"])
    else:
        context = await contexts.default(request[access.BOX], _language(body))
    if context.language == "bash" and "\0" in body["code"]:
        raise ConfigError("Bash code cannot hold a NUL character; send such data as a file")
    launch = commands.prepare(
        commands.Script(body["code"], context.language),
        cwd=context.cwd,
        env={**access.environment(request[access.BOX]), **body.get("env_vars", {})},
        stdin=None,
        timeout=request[TENANT].policy.limits["timeout"],
    )
    if context.language == "python":
        launch = replace(launch, env={**launch.env, "FUMEHOOD_FORMATS": driver("e2b_formats.py")})
    entrance = await access.entrance_of(request)
    cell = processes.StartCell(_CELL, context.name, launch, followable=True)
    response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
    await response.prepare(request)
    async with aclosing(_run(request, entrance, context, cell)) as lines:
        async for line in lines:
            await gateway.write(request, response, long_json.line(line))
    return response


@routes.post("/contexts")
async def create(request: web.Request) -> web.Response:
    contexts = await _contexts(request)
    body = bodies.check_fields(await bodies.read_json(request), language=str, cwd=str)
    language, cwd = _language(body), access.full_path(request, body.get("cwd", ""), "cwd")
    await require_folder(contexts.supervisor.entrance(), cwd)
    return web.json_response((await contexts.add(request[access.BOX], language, cwd)).as_json())


@routes.get("/contexts")
async def list_contexts(request: web.Request) -> web.Response:
    return web.json_response([it.as_json() for it in (await _contexts(request)).values()])


@routes.post("/contexts/{id}/restart")
async def restart(request: web.Request) -> web.Response:
    contexts = await _contexts(request)
    await contexts.reset(contexts.find(request.match_info["id"]))
    return web.Response(status=204)


@routes.delete("/contexts/{id}")
async def remove(request: web.Request) -> web.Response:
    contexts = await _contexts(request)
    context = contexts.find(request.match_info["id"])
    await contexts.reset(context)
    contexts.pop(context.id, None)
    await contexts.store(request[access.BOX])
    return web.Response(status=204)


async def _contexts(request: web.Request) -> Contexts:
    box = request[access.BOX]
    if not (contexts := box.part(await access.supervisor_of(request), Contexts)):
        contexts.update({it["id"]: Context(**it) for it in box.terms.contexts})
        await contexts.default(box, "python")
    return contexts


def _language(body: dict[str, Any]) -> str:
    asked = body.get("language") or "python"
    try:
        return commands.language_name(asked)
    except ConfigError:
        what = f"the language {quoted(asked)}"
        raise access.not_served(what, "use python, javascript or bash") from None


async def _run(
    request: web.Request, entrance: Entrance, context: Context, cell: processes.StartCell
) -> AsyncGenerator[Line, None]:
    """The SDKs take a stream that just ends for a success, so every failure is a line.

    If the client leaves, which is how a timeout shows, the entrance interrupts the cell.
    """
    try:
        await entrance.perform(cell)
        context.count += 1
        yield {"type": "number_of_executions", "execution_count": context.count}
        async with aclosing(_output(entrance)) as output:
            async for line in output:
                yield line
        result = await entrance.perform(processes.Wait(_CELL))
        entrance.tell(processes.Forget(_CELL))
        for line in lines(result):
            yield line
    except FumehoodError as error:
        if access.was_killed(request):
            raise
        yield error_line(type(error).__name__, str(error))
    yield {"type": "end_of_execution"}


async def _output(entrance: Entrance) -> AsyncGenerator[Line, None]:
    """In whole lines where they come soon, as Jupyter gives them: `print` writes twice."""
    decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in _STREAMS]
    held, due, has_ended = ["", ""], 0.0, False
    try:
        while not has_ended:
            if not any(held):
                due = 0.0
            try:
                async with asyncio.timeout(due - time.monotonic() if due else _QUIET_SECONDS):
                    pieces = await entrance.perform(processes.Read(_CELL, "e2b"))
                has_ended = not pieces
            except TimeoutError:
                pieces = []
                if not due:
                    yield {"type": "keepalive"}
            for stream, data, _ in pieces:
                held[stream] += decoders[stream].decode(data)
            due = due or time.monotonic() + _LINE_SECONDS
            is_due = has_ended or time.monotonic() >= due
            for stream, name in enumerate(_STREAMS):
                text = held[stream] + (decoders[stream].decode(b"", True) if has_ended else "")
                if text and (is_due or text.endswith("\n") or len(text) > _LONGEST_LINE):
                    held[stream] = ""
                    yield {"type": name, "text": text, "timestamp": time.time_ns()}
    finally:
        entrance.tell(processes.DropReader(_CELL, "e2b"))


def lines(result: Result) -> Iterator[dict[str, Any]]:
    # A value with rich formats has been displayed, and is the last display with its text.
    texts = [it for it in result.displays if "text/plain" in it.formats]
    same = [it for it in texts if it.formats["text/plain"] == result.value]
    main = same[-1] if same and len(same[-1].formats) > 1 else None
    value = {} if result.value is None else {"text": Text(_unquoted(result.value))}
    for display in result.displays:
        formats = _formats(display) | (value if display is main else {})
        yield {"type": "result", "is_main_result": display is main, **formats}
    if value and not main:
        yield {"type": "result", "is_main_result": True, **value}
    if error := result.error:
        yield error_line(error.name, error.message, error.traceback)
    elif result.exit_code:
        yield error_line("ExitCode", str(result.exit_code), f"ExitCode: {result.exit_code}\n")


def error_line(name: str, value: str, traceback: str = "") -> dict[str, Any]:
    return {"type": "error", "name": name, "value": Text(value), "traceback": Text(traceback)}


def _formats(display: Display) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for mime, data in display.formats.items():
        value: Any = Base64(data) if isinstance(data, bytes) else Text(data)
        with suppress(FumehoodError):  # JSON that is broken, or over our limits, is left out.
            if isinstance(data, str) and mime.endswith(("/json", "+json")):
                value = bodies.parse_json(f'{{"it":{data}}}'.encode())["it"]
            if mime in _NAMES:
                found[_NAMES[mime]] = value
            else:
                found.setdefault("extra", {})[mime] = value
    return found


def _unquoted(text: str) -> str:
    """E2B gives a string's text without its quotes."""
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text
