"""Each route of the JSON API is declared once. Its checks and its documentation follow from that.

An operation that has a `Route` needs nothing here. Any other route has `@route` on its handler,
whose docstring's first line is its summary. A handler is given what its parameters name: `request`,
`tenant`, `managed`, the checked `body`, or a part of the query. It returns its answer's document.
"""

import dataclasses
import inspect
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from types import NoneType
from typing import Any

from aiohttp import web

from fumehood.errors import ConfigError
from fumehood.manager import ManagedSandbox
from fumehood.ops import Operation, Within
from fumehood.ops.files import absolute
from fumehood.ops.sandbox import Measure
from fumehood.options import values
from fumehood.options.network_credentials import Credential
from fumehood.server import bodies, gateway
from fumehood.server.api import schemas
from fumehood.server.api.schemas import Schema
from fumehood.server.gateway import HELD, TENANT
from fumehood.server.tenant import Tenant

BOX = "/v1/sandboxes/{name}"

Handler = Callable[..., Awaitable[object]]


@dataclasses.dataclass(frozen=True)
class Declared:
    """One route. With no `reply`, it answers 204."""

    method: str
    path: str
    id: str
    summary: str
    query: Mapping[str, Schema] = dataclasses.field(default_factory=dict)
    required: tuple[str, ...] = ()
    """Of `query`."""
    body: Schema | None = None
    reply: Schema | None = None
    status: int = 200
    media: str = "application/json"
    security: list[Any] | None = None


DECLARED: list[Declared] = []
ROUTES: list[web.RouteDef] = []


def route(method: str, path: str, id: str, **details: Any) -> Callable[[Handler], Handler]:
    """`details` are fields of `Declared`."""

    def add(handler: Handler) -> Handler:
        declared = Declared(method, path, id, **{"summary": _summary(handler), **details})
        wanted = inspect.signature(handler).parameters

        async def handle(request: web.Request) -> web.StreamResponse:
            given: dict[str, Any] = {"request": request, "tenant": request[TENANT]}
            if path.startswith(BOX):
                given["managed"] = request[TENANT].get(request.match_info["name"])
            given["query"] = {name: _query(request, declared, name) for name in declared.query}
            if declared.body and "body" in wanted:
                given["body"] = await _body(request, declared.body)
            answer = await handler(**{name: (given["query"] | given)[name] for name in wanted})
            if isinstance(answer, web.StreamResponse):
                return answer
            if declared.reply is None:
                return web.Response(status=204)
            return await gateway.send(request, answer, declared.status)

        DECLARED.append(declared)
        ROUTES.append(web.route(method, path, handle))
        return handler

    return add


def add_operation(kind: type[Operation[Any]]) -> None:
    assert kind.route
    method, path, id, fields = kind.route
    query = {name: _schema_of(kind, field) for name, field in fields.items()}
    required = tuple(name for name, field in fields.items() if field not in kind.defaults)
    reply = None if kind.reply in (None, NoneType) else schemas.of(kind.reply)

    async def perform(
        request: web.Request, tenant: Tenant, managed: ManagedSandbox, query: dict[str, Any]
    ) -> object:
        # What a sandbox uses can be read in a pause too.
        supervisor = (managed.supervisor if kind is Measure else None) or tenant.supervisor(managed)
        op = kind(**{fields[name]: it for name, it in query.items() if name in request.query})
        answer = await tenant.entrance(supervisor).perform(op, request[HELD])
        return dataclasses.asdict(answer) if reply else None

    details = {"summary": _summary(kind), "query": query, "required": required, "reply": reply}
    route(method, f"{BOX}/{path}", id, **details)(perform)


def _query(request: web.Request, declared: Declared, name: str) -> Any:
    schema = declared.query[name]
    if schema["type"] == "array":
        return request.query.getall(name, [])
    if (text := request.query.get(name)) is None:
        if name in declared.required:
            example = "notes.txt" if schema["type"] == "string" else "1"
            raise ConfigError(f"the query has no {name!r}; add one, as in ?{name}={example}")
        return schema.get("default")
    with values.called(name):
        if schema["type"] == "integer":
            return values.count(schema["minimum"], schema["maximum"])(text)
        if text not in schema.get("enum", [text]):
            raise ValueError(f"must be one of {', '.join(schema['enum'])}")
        return values.boolean(text) if schema["type"] == "boolean" else text


async def _body(request: web.Request, schema: Schema) -> dict[str, Any]:
    """Without its nulls, once it has the fields that its route declares."""
    types = {name: schemas.types_of(it) for name, it in schema["properties"].items()}
    (required,) = schema.get("required", [""])
    return bodies.check_fields(await bodies.read_json(request), required, **types)


def document(routes: Iterable[Declared]) -> dict[str, Any]:
    """In OpenAPI 3.1."""
    paths: dict[str, dict[str, Any]] = {}
    for it in routes:
        shared = [_reference("parameters", name) for name in re.findall(r"{(\w+)}", it.path)]
        methods = paths.setdefault(it.path, {"parameters": shared} if shared else {})
        methods[it.method.lower()] = _described(it)
    parameters = {name: _parameter(name, it, "path") for name, it in schemas.PARAMETERS.items()}
    parameters["path"] = _parameter("path", schemas.PATH, "query")
    refused = {
        "description": "The request was refused."
        " The code's own failure is a result, with status 200.",
        "headers": {
            "Retry-After": {"description": "Seconds, with 429 and 503.", "schema": schemas.of(int)}
        },
        **_content(schemas.ref("Error")),
    }
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "fumehood",
            "version": "1",
            "description": "Sandboxes for code that nobody has read. A JSON body is at most"
            f" {bodies.MAX_JSON >> 20} MiB, {bodies.MAX_DEPTH} levels deep, and"
            f" {bodies.MAX_ITEMS:,} items to a level.",
        },
        "security": [{"key": []}],
        "paths": paths,
        "components": {
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
            "parameters": parameters,
            "responses": {"Refused": refused},
            "schemas": schemas.NAMED,
        },
    }


def _described(route: Declared) -> dict[str, Any]:
    described: dict[str, Any] = {"operationId": route.id, "summary": route.summary}
    if route.query:
        described["parameters"] = [
            _reference("parameters", name)
            if name == "path" and name in route.required
            else _parameter(name, schema, "query", required=name in route.required)
            for name, schema in route.query.items()
        ]
    if route.body:
        needed = {"required": True} if "required" in route.body else {}
        described["requestBody"] = needed | _content(route.body)
    done = {"description": "Done."} | (_content(route.reply, route.media) if route.reply else {})
    status = str(route.status if route.reply else 204)
    described["responses"] = {status: done, "default": _reference("responses", "Refused")}
    return described | ({"security": route.security} if route.security else {})


def _schema_of(kind: type[Operation[Any]], field: str) -> Schema:
    check = kind.checks.get(field)
    if isinstance(check, Within):
        return schemas.count(check.least, check.most)
    return schemas.PATH if check is absolute else schemas.of(kind.fields[field])


def _parameter(name: str, schema: Schema, where: str, required: bool = True) -> dict[str, Any]:
    return {"name": name, "in": where, "schema": schema} | ({"required": True} if required else {})


def _content(schema: Schema, media: str = "application/json") -> dict[str, Any]:
    media = "application/octet-stream" if schema == schemas.BYTES else media
    return {"content": {media: {"schema": schema}}}


def _reference(kind: str, name: str) -> dict[str, str]:
    return {"$ref": f"#/components/{kind}/{name}"}


def _summary(documented: object) -> str:
    return (documented.__doc__ or "").partition("\n")[0]


def with_credentials(given: dict[str, Any]) -> dict[str, Any]:
    """JSON gives each secret itself, and cannot name a variable."""
    if (entries := given.get("credentials")) is None:
        return given
    if not isinstance(entries, list) or len(entries) > 64:
        raise ConfigError("credentials must be a list of up to 64 objects")
    return {**given, "credentials": list(map(_credential, entries))}


def _credential(entry: Any) -> Credential:
    if not isinstance(entry, dict) or not all(map(entry.get, ("host", "header", "value"))):
        raise ConfigError("each of credentials must have a host, a header and a value")
    texts = dict.fromkeys(("host", "header", "value", "env", "path"), str)
    return Credential(**bodies.check_fields(entry, **texts, methods=(str, list), plain_http=bool))
