"""Routes that run code."""

from typing import Any

from aiohttp import web

from fumehood.client import commands
from fumehood.client.commands import Script
from fumehood.server import answers
from fumehood.server.api import shapes
from fumehood.server.gateway import TENANT

routes = web.RouteTableDef()

_DATA = (str, dict)


@routes.post("/v1/run")
async def run_fresh(request: web.Request) -> web.StreamResponse:
    tenant = request[TENANT]
    body = await shapes.body_of(
        request, "code", code=str, language=str, stdin=_DATA, files=dict, options=dict
    )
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


@routes.post("/v1/sandboxes/{name}/exec")
async def execute(request: web.Request) -> web.StreamResponse:
    managed = shapes.managed_of(request)
    body = await shapes.body_of(
        request,
        "command",
        command=(str, list),
        cwd=str,
        env=dict,
        stdin=_DATA,
        files=dict,
        timeout=shapes.NUMBER_OR_TEXT,
    )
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


@routes.post("/v1/sandboxes/{name}/run")
async def run_cell(request: web.Request) -> web.StreamResponse:
    managed = shapes.managed_of(request)
    body = await shapes.body_of(
        request,
        "code",
        code=str,
        language=str,
        context=str,
        files=dict,
        timeout=shapes.NUMBER_OR_TEXT,
    )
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


def _files(body: dict[str, Any]) -> dict[str, str | bytes]:
    return {path: shapes.data_of(it, "each of files") for path, it in body.get("files", {}).items()}


def _timeout(request: web.Request, body: dict[str, Any]) -> Any:
    return request[TENANT].policy.timeout(body["timeout"]) if "timeout" in body else ...
