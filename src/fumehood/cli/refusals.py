"""Tells of each host that a named sandbox is denied, as it happens."""

import asyncio
import contextlib
import shlex
from typing import TYPE_CHECKING, Self

from fumehood.attempts import Entry
from fumehood.cli.networking import output_turn
from fumehood.cli.rules import closed_kind, is_plain
from fumehood.cli.terminal import printable, say, write_all
from fumehood.client.background import call
from fumehood.client.handle import Handle
from fumehood.errors import FumehoodError
from fumehood.ops.sandbox import Measure, WatchNetwork

if TYPE_CHECKING:
    from fumehood import Sandbox

_MOST_TOLD = 50
_SAVE_TITLE, _RESTORE_TITLE = b"\x1b[22;2t", b"\x1b[23;2t"


class Refusals:
    """A program that `has_screen` must not be drawn over.

    So the news goes to the window's title and a notification, and is said in full afterwards.
    """

    def __init__(self, box: "Sandbox", *, has_screen: bool) -> None:
        self._box = box
        self._has_screen = has_screen
        self._lines: dict[str, str] = {}

    def __enter__(self) -> Self:
        call(self._begin())
        return self

    def __exit__(self, *exception: object) -> None:
        call(self._end())
        if self._has_screen and self._lines:
            with contextlib.suppress(OSError):
                write_all(1, _RESTORE_TITLE)
            for line in self._lines.values():
                say(line)

    async def _begin(self) -> None:
        self._entries = Handle.of(self._box).way().stream(WatchNetwork())
        await anext(self._entries)
        self._following = asyncio.create_task(self._follow())

    async def _end(self) -> None:
        with contextlib.suppress(FumehoodError):  # What was sent before the answer is then here.
            await Handle.of(self._box).way().perform(Measure())
        self._following.cancel()
        await asyncio.wait([self._following])
        await self._entries.aclose()

    async def _follow(self) -> None:
        with contextlib.suppress(FumehoodError, OSError):
            async for entries in self._entries:
                for entry in entries:
                    if not entry.allowed and len(self._lines) < _MOST_TOLD:
                        self._note(entry)

    def _note(self, entry: Entry) -> None:
        if (key := entry.rule or entry.reason) in self._lines:
            return
        self._lines[key] = line = self._line(entry)
        if not self._has_screen:
            say(line)
            return
        text = f"fumehood: {printable(line)}".encode()
        with output_turn:
            save = _SAVE_TITLE * (len(self._lines) == 1)
            write_all(1, b"%s\x1b]2;%s\x07\x1b]9;%s\x07" % (save, text, text))

    def _line(self, entry: Entry) -> str:
        if not (entry.rule and is_plain(entry.rule)):
            return f"refused: {entry.reason[:300]}"
        kind = closed_kind(entry.rule)
        what = f"{entry.rule}, {kind} address" if kind else entry.rule
        command = f"fumehood update {self._box.name} --add --allow {shlex.quote(entry.rule)}"
        return f"refused {what}; to allow it: {command}"
