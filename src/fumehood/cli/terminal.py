"""Writing to the user's terminal, which neither a sandbox nor a file name may drive."""

import codecs
import contextlib
import os
import re
import select
import time
from collections.abc import Iterable, Sequence

# Colours, erasing a line, moving the cursor a little and hiding it: what progress bars need.
# The rest can set the clipboard or the title, or make the terminal type an answer.
_HARMLESS = r"\x1b\[(?:[0-9;:]{0,64}m|[0-9]{0,3}[A-DGK]|\?25[hl])"
_CONTROL = rf"({_HARMLESS})|[\x00-\x06\x0b\x0c\x0e-\x1f\x7f-\x9f]"
_UNFINISHED = r"\x1b(?:\[[0-9;:?]{0,64})?\Z"

_LONGEST_CELL = 120
_SPANS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))

client: int | None = None
"""The process that has the terminal, if this one stands in for it."""


def is_foreground() -> bool:
    """Whether our job may read the terminal. `OSError` if standard input is not that."""
    if client is None or not os.isatty(0):
        return os.tcgetpgrp(0) == os.getpgrp()
    with open(f"/proc/{client}/stat", "rb") as file:
        _, _, group, _, _, foreground = file.read().rpartition(b")")[2].split()[:6]
    return group == foreground


def read_answer() -> bytes:
    """The kernel would not stop a stand-in from taking what is typed for the shell, after `bg`."""
    if client is not None:
        select.select([0], [], [])
        if os.isatty(0) and not is_foreground():
            return b""
    return os.read(0, 256)


def printable(text: str) -> str:
    """`text` as one line, with control characters spelled out."""
    line = " ".join(text.splitlines())
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in line)


def escaped(text: str) -> str:
    """Spell out all that could hide or reorder text: escapes, returns, bidi marks, stray bytes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\t" else ascii(c)[1:-1] for c in text)


def say(message: str) -> None:
    """Tell the user something, in one line on standard error."""
    with contextlib.suppress(OSError):
        write_all(2, f"fumehood: {printable(message)}\n".encode())


def write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            # Node, for one, leaves the pipes that it shares non-blocking.
            select.select([], [descriptor], [])


class Output:
    """Passes one of the code's streams on: exactly to a file or pipe, disarmed to a terminal."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._is_terminal = os.isatty(descriptor)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self._styled = False

    def write(self, data: bytes) -> None:
        write_all(self._descriptor, self._disarm(data) if self._is_terminal else data)

    def finish(self) -> None:
        """Show what was held back, and undo any colour or hidden cursor that the code left."""
        if self._is_terminal:
            reset = b"\x1b[0m\x1b[?25h" if self._styled else b""
            with contextlib.suppress(OSError):
                write_all(self._descriptor, self._disarm(b"", final=True) + reset)

    def _disarm(self, data: bytes, final: bool = False) -> bytes:
        text, self._held = self._held + self._decoder.decode(data, final), ""
        if not final and (unfinished := re.search(_UNFINISHED, text)):
            text, self._held = text[: unfinished.start()], unfinished[0]
        text = re.sub(_CONTROL, lambda found: found[1] or f"\\x{ord(found[0]):02x}", text)
        self._styled |= "\x1b" in text
        return text.encode()


def table(heading: Sequence[str], rows: Iterable[Sequence[str]], shorten: bool = True) -> list[str]:
    cells = [heading, *([*map(_cell if shorten else printable, row)] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def size(count: float | None) -> str:
    if count is None:
        return "-"
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.{0 if unit == 'B' else 1}f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def when(moment: float) -> str:
    """Such as `5m ago` or `in 29d`."""
    ago = time.time() - moment
    span = next((f"{abs(ago) // it:.0f}{unit}" for unit, it in _SPANS if abs(ago) >= it), None)
    return "now" if span is None else f"{span} ago" if ago > 0 else f"in {span}"


def _cell(text: str) -> str:
    shown = printable(text[: _LONGEST_CELL + 1])
    return shown if len(shown) <= _LONGEST_CELL else f"{shown[: _LONGEST_CELL - 3]}..."
