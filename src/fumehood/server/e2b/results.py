"""A cell's result, as the lines of E2B's interpreter. It does no I/O."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from fumehood.errors import FumehoodError
from fumehood.long_json import Base64, Text
from fumehood.result import Display, Result
from fumehood.server import bodies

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
