"""What the routes of the JSON API share: reading arguments, and writing answers."""

import base64
import binascii
from collections.abc import Mapping
from typing import Any

from aiohttp import web

from fumehood.errors import ConfigError
from fumehood.long_json import Base64, Items, Text, is_utf8
from fumehood.manager import ManagedSandbox
from fumehood.options import values
from fumehood.options.network_credentials import Credential
from fumehood.result import Result
from fumehood.server.api.schemas import NAMED
from fumehood.server.bodies import check_fields
from fumehood.server.gateway import TENANT
from fumehood.store import Record


def managed_of(request: web.Request) -> ManagedSandbox:
    return request[TENANT].get(request.match_info["name"])


def count_in(given: Mapping[str, Any], name: str, default: int, least: int, most: int) -> int:
    try:
        return values.count(least, most)(given.get(name, default))
    except ValueError as error:
        raise ConfigError(f"{name} {error}") from None


def flag_in(given: Mapping[str, Any], name: str) -> bool:
    try:
        return values.boolean(given[name])
    except ValueError as error:
        raise ConfigError(f"{name} {error}") from None


def data_of(value: object, called: str) -> str | bytes:
    """Text, or {"base64": TEXT}."""
    if isinstance(value, str):
        return value
    try:
        if isinstance(value, dict) and list(value) == ["base64"]:
            return base64.b64decode("".join(value["base64"].split()), validate=True)
    except (binascii.Error, ValueError, AttributeError):
        pass
    raise ConfigError(f'{called} must be text, or {{"base64": "..."}} with valid base64')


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
    return Credential(**check_fields(entry, **texts, methods=(str, list), plain_http=bool))


def picked(source: object, schema: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes that a schema lists, and no others."""
    return {name: getattr(source, name) for name in schema["properties"]}


def record_json(record: Record) -> dict[str, Any]:
    """With no options: the server's are among them, and may name its paths."""
    return picked(record, NAMED["Summary"]) | {"labels": dict(record.labels)}


def result_json(result: Result) -> dict[str, Any]:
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


def nothing() -> web.Response:
    return web.Response(status=204)
