"""What a call may carry: JSON, bytes and our own records and errors. It does no I/O.

A value is read back only as the type that its receiver names, so nothing else can be made.
"""

import asyncio
import dataclasses
import errno
import json
import math
import struct
from collections.abc import Iterator, Mapping
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from fumehood import errors, long_json
from fumehood.errors import ApplyConflict, ConfigError, FumehoodError, FunctionError, RateLimited
from fumehood.result import Display

HEADER = struct.Struct("!IQ")
"""The lengths of a message's JSON, and of the bytes that follow it."""

_BYTES = "\0"  # The key that stands for bytes. No name that is sent as a key can hold a NUL.
_LONGEST_ERROR = 8192


class Malformed(ConfigError):
    """The other side sent what no honest one would."""

    def __init__(self, what: str) -> None:
        super().__init__(f"a message was malformed ({what}); use a matching version of fumehood")


async def encode(value: object) -> Iterator[bytes]:
    """The pieces of a message. Bytes are passed on as they are, after the JSON."""
    blobs: list[bytes] = []

    def plain(item: Any) -> object:
        if isinstance(item, bytes):
            blobs.append(item)
            return {_BYTES: len(item)}
        if isinstance(item, Display):
            formats = {mime: _long(data) for mime, data in item.formats.items()}
            return {"mime": item.mime, "data": _long(item.data), "formats": formats}
        if dataclasses.is_dataclass(item):
            return vars(item)
        if isinstance(item, Mapping):
            return dict(item)
        raise TypeError(f"{type(item).__name__} is not plain data")

    parts, size = long_json.parts(value, plain), 0
    for piece in long_json.pieces(parts):
        if size:  # The length goes first, so long texts are written twice, and never kept.
            await asyncio.sleep(0)
        size += len(piece)
    return long_json.pieces([HEADER.pack(size, sum(map(len, blobs))), *parts, *blobs])


def _long(data: bytes | str) -> object:
    return long_json.Text(data) if isinstance(data, str) else data


def decode(text: bytes, blobs: memoryview) -> Any:
    taken = 0

    def with_bytes(item: dict[str, Any]) -> object:
        nonlocal taken
        if _BYTES not in item:
            return item
        if type(size := item[_BYTES]) is not int or not 0 <= size <= len(blobs) - taken:
            raise ValueError
        taken += size
        return bytes(blobs[taken - size : taken])

    try:
        return json.loads(text, object_hook=with_bytes, parse_constant=int)
    except (ValueError, RecursionError):
        raise Malformed("it is not JSON") from None


def revive(kind: Any, value: Any) -> Any:
    """`value` as the type `kind`, or `Malformed`."""
    if kind is Any or (type(value) is kind and kind is not float):
        return value
    origin, inner = get_origin(kind), get_args(kind)
    if kind is float:
        if type(value) in (int, float) and abs(value) < 1e300 and math.isfinite(value):
            return value
    elif kind is None or kind is NoneType:
        if value is None:
            return None
    elif origin in (Union, UnionType):
        for choice in inner:
            try:
                return revive(choice, value)
            except Malformed:
                pass
    elif origin is Literal:
        if value in inner:
            return value
    elif isinstance(value, list):
        if origin is list or (origin is tuple and inner[-1] is ...):
            return origin(revive(inner[0], item) for item in value)
        if origin is tuple and len(inner) == len(value):
            return tuple(map(revive, inner, value))
        if hasattr(kind, "_fields") and len(hints(kind)) == len(value):  # A named tuple.
            return kind(*map(revive, hints(kind).values(), value))
    elif isinstance(value, dict):
        if origin in (dict, Mapping):
            return {name: revive(inner[1], item) for name, item in value.items()}
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            # A later version may add fields to a record.
            known = {name: value[name] for name in value.keys() & hints(kind).keys()}
            try:
                return kind(**revive_each(hints(kind), known))
            except TypeError:
                pass
    raise Malformed(f"{type(value).__name__} in the place of {getattr(kind, '__name__', kind)}")


def revive_each(kinds: Mapping[str, Any], values: object) -> dict[str, Any]:
    """The fields of a record or of an operation, each as its own type."""
    if not isinstance(values, dict) or not values.keys() <= kinds.keys():
        raise Malformed("it has an unknown argument")
    return {name: revive(kinds[name], value) for name, value in values.items()}


@cache
def hints(annotated: Any) -> dict[str, Any]:
    return get_type_hints(annotated)


def error_message(error: BaseException) -> dict[str, Any] | None:
    """None for an error that no caller expects, whose words are not the peer's to read."""
    message: dict[str, Any] = {"message": str(error)[:_LONGEST_ERROR]}
    if isinstance(error, FumehoodError | FunctionError):
        kind = next(it for it in type(error).__mro__ if it.__module__ == errors.__name__)
        if isinstance(error, RateLimited):
            message["retry_after"] = error.retry_after
        return {"error": kind.__name__, **message}
    if isinstance(error, OSError) and (code := errno.errorcode.get(error.errno or 0)):
        path = error.filename[:_LONGEST_ERROR] if isinstance(error.filename, str) else None
        return {"error": code, "message": error.strerror, "path": path}
    return {"error": "TimeoutError", **message} if isinstance(error, TimeoutError) else None


def error_of(message: Mapping[str, Any]) -> Exception:
    name, text = str(message["error"]), str(message.get("message"))
    if name.isupper() and isinstance(number := getattr(errno, name, None), int):
        return OSError(number, text, *([str(message["path"])] if message.get("path") else []))
    kind = TimeoutError if name == "TimeoutError" else getattr(errors, name, None)
    if kind is RateLimited:
        return RateLimited(text, revive(float, message.get("retry_after", 0.0)))
    known = (FumehoodError, FunctionError, TimeoutError)
    if isinstance(kind, type) and issubclass(kind, known) and kind is not ApplyConflict:
        return kind(text)
    return FumehoodError(text)
