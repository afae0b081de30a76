"""The Connect protocol with its JSON codec, for either end. It does no I/O.

A unary call is bare JSON both ways. In a stream, each message is a flag byte, a length of four
bytes, and JSON. The last one of an answer has the flag END, and holds the error if there was one.
"""

import base64
import json
import struct
from collections.abc import Mapping
from typing import Any

from fumehood.errors import FumehoodError

STREAM_TYPE = "application/connect+json"
MESSAGE, END = 0, 2
STATUSES = {
    "invalid_argument": 400,
    "failed_precondition": 400,
    "unauthenticated": 401,
    "permission_denied": 403,
    "not_found": 404,
    "already_exists": 409,
    "resource_exhausted": 429,
    "internal": 500,
    "unimplemented": 501,
    "unavailable": 503,
    "deadline_exceeded": 504,
}
"""The HTTP status that goes with each code, in a unary call."""

_HEADER = struct.Struct(">BI")


class ConnectError(FumehoodError):
    """A failed call, with one of the codes of `STATUSES`."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code

    def as_json(self) -> dict[str, str]:
        return {"code": self.code, "message": str(self)}


def frame(message: Mapping[str, Any], flag: int = MESSAGE) -> bytes:
    data = json.dumps(message, separators=(",", ":")).encode()
    return _HEADER.pack(flag, len(data)) + data


def end_frame(error: ConnectError | None = None) -> bytes:
    return frame({"error": error.as_json()} if error else {}, END)


class Deframer:
    """Cuts a stream into messages of at most `most` bytes. The caller parses them."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._held = bytearray()

    def feed(self, data: bytes) -> list[tuple[int, bytes]]:
        """The flag and the JSON of each message that is now whole."""
        self._held += data
        found, at = [], 0
        while len(self._held) - at >= _HEADER.size:
            flag, size = _HEADER.unpack_from(self._held, at)
            if flag not in (MESSAGE, END):
                raise ConnectError("invalid_argument", "a message is compressed, or is not framed")
            if size > self._most:
                problem = f"a message is over {self._most} bytes; send it in pieces"
                raise ConnectError("resource_exhausted", problem)
            if (end := at + _HEADER.size + size) > len(self._held):
                break
            found.append((flag, bytes(self._held[end - size : end])))
            at = end
        del self._held[:at]
        return found

    def finish(self) -> None:
        if self._held:
            raise ConnectError("invalid_argument", "the stream ended inside a message")


def to_text(data: bytes) -> str:
    """A field of bytes."""
    return base64.b64encode(data).decode()


def to_bytes(text: str) -> bytes:
    """Either alphabet will do, with or without padding."""
    usual = text.replace("-", "+").replace("_", "/")
    try:
        return base64.b64decode(usual + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise ConnectError("invalid_argument", "a field of bytes is not base64") from None
