"""The shapes of the JSON API, as JSON Schema. They check requests, and make its document."""

import dataclasses
from collections.abc import Mapping
from types import NoneType, UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints

from fumehood.ops.files import FileEntry
from fumehood.options import changes, network
from fumehood.options.table import DECLARED, PROFILES, select

Schema = dict[str, Any]

_WORDS = {str: "string", int: "integer", float: "number", bool: "boolean", NoneType: "null"}
_NAME = "[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$"


def ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def of(kind: Any, description: str = "", **keywords: object) -> Schema:
    """That of a Python type. A schema stands for itself."""
    origin, inner = get_origin(kind), get_args(kind)
    if isinstance(kind, dict):
        schema = kind
    elif origin is UnionType:
        schema = {"type": [_WORDS[it] for it in inner]}
    elif origin is Literal:
        schema = one_of(*inner)
    elif origin is list:
        schema = array(inner[0])
    elif origin is dict:
        schema = {"type": "object", "additionalProperties": of(inner[1])}
    elif kind is FileEntry:
        schema = ref("Entry")
    elif dataclasses.is_dataclass(kind):
        schema = answer(**get_type_hints(kind))
    else:
        schema = {"type": _WORDS[kind]}
    return schema | keywords | ({"description": description} if description else {})


def one_of(*words: str) -> Schema:
    return {"type": "string", "enum": list(words)}


def array(item: Any, description: str = "", **keywords: object) -> Schema:
    return of({"type": "array", "items": of(item)}, description, **keywords)


def count(least: int, most: int, default: int | None = None, description: str = "") -> Schema:
    given = {} if default is None else {"default": default}
    return of(int, description, minimum=least, maximum=most, **given)


def answer(optional: str = "", /, **fields: Any) -> Schema:
    """An object that has all its fields, but for the `optional` ones."""
    required = [name for name in fields if name not in optional.split()]
    return _object(fields) | ({"required": required} if required else {})


def given(required: str = "", /, **fields: Any) -> Schema:
    """An object that a client sends. It has the `required` fields, and none that is unknown."""
    needed = {"required": required.split()} if required else {}
    return _object(fields) | needed | {"additionalProperties": False}


def types_of(schema: Schema) -> tuple[type, ...]:
    """The Python types that its JSON may have."""
    if "$ref" in schema:
        return types_of(NAMED[schema["$ref"].rpartition("/")[2]])
    if "oneOf" in schema:
        return tuple(kind for choice in schema["oneOf"] for kind in types_of(choice))
    kinds: dict[str, tuple[type, ...]] = {word: (kind,) for kind, word in _WORDS.items()}
    kinds |= {"number": (int, float), "array": (list,), "object": (dict,)}
    words = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
    return tuple(kind for word in words for kind in kinds[word])


def _object(fields: dict[str, Any]) -> Schema:
    return {"type": "object", "properties": {name: of(kind) for name, kind in fields.items()}}


NAME = of(str, pattern=f"^{_NAME}")
PATH = of(str, "A relative one starts at /workspace.")
TIME = of(float | str, 'Seconds, a time such as "2m", or "none".')
SIZE = of(int | str, 'Bytes, or a size such as "512m".')
BYTES = of(str, format="binary")
LIMITS = of(dict[str, float | None])
PARAMETERS = {
    "name": of(str, "A sandbox's name, or id:ID.", pattern=f"^(id:)?{_NAME}"),
    "snapshot": NAME,
    "port": count(1, 65535),
    "pid": count(1, (1 << 32) - 1),
}
"""Those in a route's path."""

_SERVICE = given("command", command=str, name=str, port=int, url=str, check=str, timeout=TIME)
_BY_METAVAR = {"TIME": TIME, "SIZE": SIZE, "NUMBER": of(float), "COUNT": of(int, minimum=1)}
_OPTIONS = {
    **{
        name: _BY_METAVAR[str(DECLARED[name].metavar)]
        for name in select(lambda it: it.key == "limit")
    },
    **dict.fromkeys(("file_roots", "setup", "deny"), array(str)),
    **dict.fromkeys(("env", "labels"), of(dict[str, str])),
    "resources": of(str, "A preset, such as small."),
    "profile": one_of(*PROFILES),
    "isolation": one_of("process", "gvisor", "vm"),
    "services": array({"oneOf": [of(str), _SERVICE]}),
    "snapshot": of(str, "A snapshot's name or id."),
    "allow": array(str, "Rules, within the key's own."),
    "credentials": array(ref("Credential")),
}
CHANGES = _object({name: it for name, it in _OPTIONS.items() if name in changes.NAMES})
NETWORK_CHANGES = _object({name: it for name, it in _OPTIONS.items() if name in network.NAMES})
_NOT_UTF8 = of(str, "Only where it is not UTF-8.")

NAMED: dict[str, Schema] = {
    "Error": answer(
        code=of(int, "The HTTP status."),
        error=of(str, "A word to match, such as not_found, denied or ENOENT."),
        message=of(str, "The cause and the remedy."),
    ),
    "Data": of({"oneOf": [of(str), given("base64", base64=str)]}, "Text, or bytes in base64."),
    "Credential": given(
        "host header value",
        **dict.fromkeys(("host", "header", "value", "env", "path"), str),
        methods=list[str],
        plain_http=bool,
    ),
    "Options": of(
        _object(_OPTIONS),
        "The library's options. Those not listed, such as image and mounts, need a grant or are"
        " the server's alone.",
    ),
    "Result": answer(
        "stdout_base64 stderr_base64",
        ok=bool,
        status=one_of("exited", "signalled", "timeout", "out_of_memory"),
        exit_code=int,
        limit=of(str | None, "The option that was hit."),
        truncated=bool,
        duration=float,
        cpu_time=float,
        peak_memory=int,
        value=of(str | None, "A cell's last expression."),
        stdout=str,
        stderr=str,
        stdout_base64=_NOT_UTF8,
        stderr_base64=_NOT_UTF8,
        error=answer(name=str, message=str, traceback=str) | {"type": ["object", "null"]},
        state_lost=bool,
        network=array(answer(host=str, port=int, allowed=bool, reason=str)),
        displays=array(answer("data base64", mime=str, data=str, base64=str)),
    ),
    "Line": of(
        answer(
            "output result error",
            output=answer(
                "base64",
                stream=one_of("stdout", "stderr"),
                text=str,
                base64=of(str, "The exact bytes, where they are not those of `text`."),
            ),
            result=ref("Result"),
            error=ref("Error"),
        ),
        "Each line has one of these. The last has `result` or `error`.",
    ),
    "Summary": answer(
        id=str,
        name=str,
        state=one_of("running", "paused", "stopped", "gone"),
        reason=of(str | None, "Why it stopped."),
        created=of(float, "Seconds since the epoch."),
        started=float | None,
        backend=str,
        labels=dict[str, str],
    ),
    "Sandbox": {
        "allOf": [ref("Summary"), answer(limits=LIMITS, isolation=str | None, warnings=list[str])]
    },
    "Snapshot": answer(
        id=str, name=str | None, source=str | None, created=float, expires=float | None, size=int
    ),
    "Change": answer(
        path=of(str, "Relative to the workspace."),
        kind=one_of("added", "modified", "deleted"),
        risky=bool,
        reason=of(str | None, "What would run a file of this name unasked."),
        patch=of(str | None, "For reading. Null for a file over 1 MiB, or past 8 MiB in all."),
    ),
    "Entry": answer(**get_type_hints(FileEntry)),
    "Network": answer(
        allow=list[str],
        deny=list[str],
        max_connections=int,
        max_upload=int | None,
        credentials=array(answer(host=str, header=str)),
    ),
    "Attempts": answer(
        target=of(str, "HOST:PORT, METHOD HOST:PORT/PATH, or for a lookup HOST alone."),
        allowed=bool,
        reason=str,
        count=int,
        first=of(float, "Seconds since the epoch."),
        last=float,
        rule=of(str | None, "What to add to `allow` to permit it, where that would."),
        within_ceiling=of(bool, "Whether this key may add that rule."),
    ),
    "Link": answer(
        port=int,
        url=of(str, "Open this in a browser."),
        origin=str,
        token=of(str, "For the header X-Fumehood-Preview."),
        expires=of(int, "Seconds since the epoch."),
    ),
}


def picked(source: object, schema: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes that a schema lists, and no others."""
    return {name: getattr(source, name) for name in schema["properties"]}
