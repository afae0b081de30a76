"""Reads what an interpreter says about a cell: its value, error and displays. It does no I/O.

`guest/drivers` describes the lines. They are hostile: what is malformed or over a limit is dropped.
"""

import binascii
import re

from fumehood.result import CellError, Display

MAX_DISPLAYS = 100
MAX_DISPLAY_BYTES = 32 << 20
"""All of one cell's displays together, in every format."""
MAX_TEXT = 1 << 20
"""Characters of a value or a traceback, where `max_output` is higher still."""
_MAX_FORMATS = 16
_MAX_LINES = 100_000
_MAX_LINE = MAX_DISPLAY_BYTES * 4 // 3 + 1024
_MAX_NAME = 200

_MIME = re.compile(r"[a-z]{1,20}/[a-z0-9][a-z0-9.+_-]{0,100}")
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
    "application/pdf": rb"%PDF-",
}
_RICHEST_FIRST = (
    *("image/png", "image/jpeg", "image/gif", "image/webp", "image/svg+xml"),
    *("text/html", "text/markdown", "text/latex", "application/json"),
)


class Answer:
    """What one cell has said so far."""

    def __init__(self, text_room: int) -> None:
        self.cut = False
        """Whether a text was longer than `text_room`."""
        self.dropped = False
        """Whether a display was malformed or over a limit."""
        self._text_room = text_room
        self._texts: dict[str, str] = {}
        self._displays: list[dict[str, bytes | str]] = []
        self._current: dict[str, bytes | str] | None = None
        self._display_room = MAX_DISPLAY_BYTES
        self._lines_left = _MAX_LINES
        self._line = bytearray()
        self._longest_line = _MAX_LINE

    @property
    def value(self) -> str | None:
        return self._texts.get("value")

    @property
    def error(self) -> CellError | None:
        if "name" not in self._texts:
            return None
        message, traceback = (self._texts.get(key, "") for key in ("message", "traceback"))
        return CellError(self._texts["name"][:_MAX_NAME], message, traceback)

    @property
    def displays(self) -> list[Display]:
        chosen = [(min(formats, key=_rank), formats) for formats in self._displays if formats]
        return [Display(mime, formats[mime], formats) for mime, formats in chosen]

    def refuse_displays(self) -> None:
        """From now on, keep only what a value or an error needs."""
        self._display_room = 0
        self._longest_line = 6 * self._text_room + 1024

    def feed(self, data: bytes) -> None:
        if self._lines_left <= 0:
            self.dropped = True
            return
        *endings, rest = data.split(b"\n", self._lines_left)
        self._lines_left -= len(endings)
        for ending in endings:
            self._hold(ending)
            self._take(self._line)
            self._line = bytearray()
        self._hold(rest)

    def _hold(self, data: bytes) -> None:
        self._line += data[: max(self._longest_line - len(self._line), 0)]

    def _take(self, line: bytearray) -> None:
        words = line[:256].split(b" ", 2)
        if len(words) < 3:
            return
        kind, name = words[0].decode("latin-1"), words[1].decode("latin-1").lower()
        encoded = memoryview(line)[len(kind) + len(name) + 2 :]
        if kind == "display":
            self._current = {} if len(self._displays) < MAX_DISPLAYS else None
            if self._current is not None:
                self._displays.append(self._current)
        try:
            if kind == "text" and name in ("value", "name", "message", "traceback"):
                text = binascii.a2b_base64(encoded).decode(errors="replace")
                self.cut |= len(text) > self._text_room
                self._texts[name] = text[: self._text_room]
            elif kind in ("display", "also") and not self._add_format(name, encoded):
                self.dropped = True
        except binascii.Error:
            self.dropped = True

    def _add_format(self, mime: str, encoded: memoryview) -> bool:
        formats = self._current
        if formats is None or len(formats) >= _MAX_FORMATS or not _MIME.fullmatch(mime):
            return False
        if len(encoded) // 4 * 3 - 2 > self._display_room:
            return False
        data = binascii.a2b_base64(encoded)
        if len(data) > self._display_room or not re.match(_SIGNATURES.get(mime, b""), data):
            return False
        self._display_room -= len(data)
        formats[mime] = data if mime in _SIGNATURES else data.decode(errors="replace")
        return True


def _rank(mime: str) -> int:
    if mime in _RICHEST_FIRST:
        return _RICHEST_FIRST.index(mime)
    return len(_RICHEST_FIRST) + (mime == "text/plain")
