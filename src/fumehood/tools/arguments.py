"""Reads a model's call in any vendor's shape, and checks its arguments against a schema."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fumehood.client.commands import LANGUAGE_ALIASES
from fumehood.options.values import quoted, suggestion
from fumehood.tools.reply import Refusal

MAX_JSON = 32 << 20
_MAX_TEXT = {"code": 4 << 20, "command": 100_000}
_MAX_WORD = 4096
_DATA = ("content", "old_string", "new_string", "stdin", "input")  # `max_write_bytes` bounds these.
_MAX_WORDS = 4096
_MAX_NUMBER = 10**12
_MOST_PROBLEMS = 5
_EXPECTED = {
    "string": "a string",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
}


@dataclass(frozen=True)
class Request:
    """A model's call of a tool."""

    name: str | None
    arguments: object
    call_id: str | None = None
    from_responses: bool = False


def read_request(call: object, arguments: object) -> Request:
    """`call` is a name, or a tool call of OpenAI, Anthropic or LangChain, or the JSON of one."""
    if isinstance(call, str):
        if arguments is not None or not call.lstrip().startswith("{"):
            return Request(call, arguments)
        with suppress(Refusal):
            call = _decoded(call)
    function = _field(call, "function") or call
    if arguments is None:
        arguments = _field(function, "arguments", "input", "args", "parameters")
    call_id = _field(call, "call_id", "id")
    name = _field(function, "name")
    return Request(
        name if isinstance(name, str) else None,
        arguments,
        call_id if isinstance(call_id, str) else None,
        from_responses=_field(call, "type") == "function_call",
    )


def checked(given: object, schema: dict[str, Any]) -> dict[str, Any]:
    """The arguments with their defaults, or a `Refusal` that lists what is wrong with them."""
    properties = schema["properties"]
    for _ in range(2):  # Models sometimes encode the JSON twice.
        if isinstance(given, str | bytes):
            try:
                given = _decoded(given) if given.strip() else None
            except Refusal as refusal:
                raise Refusal(f"{refusal} {_usage(schema)}") from None
    if given is None:
        given = {}
    if not isinstance(given, Mapping):
        raise Refusal(f"the arguments must be a JSON object, not {_kind(given)}. {_usage(schema)}")
    problems, found = [], {}
    for name, _value in zip(given, range(len(properties) + _MOST_PROBLEMS), strict=False):
        if name not in properties:
            hint = suggestion(str(name), properties)
            problems.append(f"unknown argument {quoted(name)}{hint and f' ({hint})'}")
    for name, wanted in properties.items():
        if given.get(name) is not None:
            try:
                found[name] = _value_of(name, given[name], wanted)
            except ValueError as error:
                problems.append(f"{name!r} {error}")
        elif name in schema["required"]:
            problems.append(f"the required argument {name!r} is missing")
        elif "default" in wanted:
            found[name] = wanted["default"]
    if problems:
        raise Refusal(f"{'; '.join(problems[:_MOST_PROBLEMS])}. {_usage(schema)}")
    return found


def _field(thing: object, *names: str) -> object:
    for name in names:
        value = thing.get(name) if isinstance(thing, Mapping) else getattr(thing, name, None)
        if value is not None:
            return value
    return None


def _decoded(text: str | bytes) -> object:
    if len(text) > MAX_JSON:
        raise Refusal(f"the arguments are over {MAX_JSON >> 20} MiB.")
    try:
        # Not strict: models put raw line breaks in strings.
        return json.loads(text.lstrip("\ufeff") if isinstance(text, str) else text, strict=False)
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at character {error.pos}"
    except (ValueError, RecursionError):
        problem = "it is too deep, or badly encoded"
    raise Refusal(f"the arguments are not valid JSON ({problem}).")


def _usage(schema: dict[str, Any]) -> str:
    described = [
        f"{name} ({wanted['type']}{', required' if name in schema['required'] else ''})"
        for name, wanted in schema["properties"].items()
    ]
    return f"Call again with a JSON object of: {', '.join(described) or 'no arguments'}."


def _kind(value: object) -> str:
    if isinstance(value, Mapping):
        return "an object"
    return "an array" if isinstance(value, list | tuple) else quoted(value)


def _value_of(name: str, value: object, wanted: dict[str, Any]) -> object:
    kind = wanted["type"]
    if name == "command" and (argv := _argv(value)):
        _text(name, " ".join(argv))
        return argv
    if kind == "string" and isinstance(value, str):
        return _choice(value, wanted["enum"]) if "enum" in wanted else _text(name, value)
    if kind == "boolean" and isinstance(value, bool | str):
        if (spelled := str(value).lower()) in ("true", "false"):
            return spelled == "true"
    elif kind in ("integer", "number") and (number := _number(value)) is not None:
        least, most = wanted.get("minimum", 0), wanted.get("maximum", _MAX_NUMBER)
        if "exclusiveMinimum" in wanted and number <= 0:
            raise ValueError("must be more than 0")
        if not least <= number <= most:
            raise ValueError(f"must be at least {least}" if number < least else f"is over {most}")
        if kind == "number" or number.is_integer():
            return number if kind == "number" else int(number)
    raise ValueError(f"must be {_EXPECTED[kind]}, not {_kind(value)}")


def _argv(value: object) -> list[str] | None:
    """The schema asks for one string, which every API can express, but a list is clear too."""
    if isinstance(value, str) and value.startswith('["'):
        with suppress(Refusal):
            value = _decoded(value)
    if not isinstance(value, list | tuple) or not 0 < len(value) <= _MAX_WORDS:
        return None
    return list(value) if value[0] and all(isinstance(word, str) for word in value) else None


def _number(value: object) -> float | None:
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            return number if math.isfinite(number := float(value)) else None
    return None


def _choice(value: str, choices: list[str]) -> str:
    word = value.strip().lower()
    word = LANGUAGE_ALIASES.get(word, word)
    if word not in choices:
        raise ValueError(f"must be one of {', '.join(choices)}, not {quoted(value)}")
    return word


def _text(name: str, value: str) -> str:
    try:
        size = len(value.encode())
    except UnicodeEncodeError as error:
        raise ValueError(f"has half of a surrogate pair at character {error.start}") from None
    if name not in _DATA:
        if size > (most := _MAX_TEXT.get(name, _MAX_WORD)):
            raise ValueError(f"is over {most:,} bytes")
        if "\0" in value:
            raise ValueError("has a NUL character")
        if name == "command" and not value.strip():
            raise ValueError("is empty")
    return value
