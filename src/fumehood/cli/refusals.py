"""Tells of each host that a named sandbox is denied, as it happens."""

import contextlib
import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING

from fumehood.attempts import Entry
from fumehood.cli.networking import output_turn
from fumehood.cli.rules import closed_kind, is_plain, watching
from fumehood.cli.terminal import printable, say, write_all
from fumehood.client.handle import Handle

if TYPE_CHECKING:
    from fumehood import Sandbox

_MOST_TOLD = 50
_SAVE_TITLE, _RESTORE_TITLE = b"\x1b[22;2t", b"\x1b[23;2t"


@contextlib.contextmanager
def told(box: "Sandbox", *, has_screen: bool) -> Iterator[None]:
    """A program that `has_screen` must not be drawn over.

    So the news goes to the window's title and a notification, and is said in full afterwards.
    """
    lines: dict[str, str] = {}

    def note(entry: Entry) -> None:
        key = entry.rule or entry.reason
        if entry.allowed or key in lines or len(lines) >= _MOST_TOLD:
            return
        lines[key] = line = _line(entry, box.name)
        if not has_screen:
            say(line)
            return
        text = f"fumehood: {printable(line)}".encode()
        with output_turn:
            save = _SAVE_TITLE * (len(lines) == 1)
            write_all(1, b"%s\x1b]2;%s\x07\x1b]9;%s\x07" % (save, text, text))

    try:
        with watching(Handle.of(box), note):
            yield
    finally:
        if has_screen and lines:
            with contextlib.suppress(OSError):
                write_all(1, _RESTORE_TITLE)
            for line in lines.values():
                say(line)


def _line(entry: Entry, name: str | None) -> str:
    if not (entry.rule and is_plain(entry.rule)):
        return f"refused: {entry.reason[:300]}"
    kind = closed_kind(entry.rule)
    what = f"{entry.rule}, {kind} address" if kind else entry.rule
    command = f"fumehood update {name} --add --allow {shlex.quote(entry.rule)}"
    return f"refused {what}; to allow it: {command}"
