"""A sandbox's interpreters. A cell is an entry in the process table, with the same deadlines.

`guest/drivers` describes the lines. They are hostile: what is malformed or over a limit is dropped.
"""

import asyncio
import binascii
import dataclasses
import re
from functools import partial

from fumehood.ops.processes import Launch
from fumehood.options import Options
from fumehood.result import CellError, Display, Result
from fumehood.supervisor.guest_connection import GuestConnection
from fumehood.supervisor.outcome import shows_too_many_tasks
from fumehood.supervisor.processes import KILL_SECONDS, ProcessTable, Running, driver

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
SIGNATURES = {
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

GRACE_SECONDS = 1.5
"""How long an interrupted cell has to stop, before its interpreter is killed."""

_DRIVERS = {"python": "python.py", "javascript": "javascript.js", "bash": "bash.sh"}
_DROPPED = (
    "fumehood: some displays were dropped: a cell may show"
    f" {MAX_DISPLAYS}, of {MAX_DISPLAY_BYTES >> 20}m in all,"
    " and each must be what its type says\n"
).encode()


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
        if len(data) > self._display_room or not re.match(SIGNATURES.get(mime, b""), data):
            return False
        self._display_room -= len(data)
        formats[mime] = data if mime in SIGNATURES else data.decode(errors="replace")
        return True


def _rank(mime: str) -> int:
    if mime in _RICHEST_FIRST:
        return _RICHEST_FIRST.index(mime)
    return len(_RICHEST_FIRST) + (mime == "text/plain")


class Context:
    """One interpreter. Its cells take turns."""

    def __init__(self) -> None:
        self.turn = asyncio.Lock()
        self.has_state = False
        self.untold_loss = False
        """Whether state was lost in a cell whose result no one read."""
        self.cell: Running | None = None


class Cell(Running):
    """One piece of code in an interpreter."""

    _OP = "interpreters.run"
    is_cell = True

    def __init__(
        self,
        context: Context,
        guest: GuestConnection,
        options: Options,
        id: str,
        launch: Launch,
        *,
        followable: bool,
    ) -> None:
        self._context = context
        self._answer = Answer(_text_room(options))
        self._abandoned = self._lost = False
        super().__init__(guest, options, id, launch, followable=followable)
        if followable and launch.timeout is not None:
            # A slow reader would keep the cell from answering its interrupt, and cost its state.
            hurry = guest.clock.call_later(launch.timeout, self.output.drain)
            self.result.add_done_callback(lambda _: hurry.cancel())

    async def kill(self, signal: int) -> None:
        """Stop it as its timeout would. No one will read its result."""
        self._abandoned = True
        if self.result.done():
            self._context.untold_loss |= self._lost
            return
        self.was_interrupted = True
        self.output.drain()
        # A timer and not a wait, so that it holds even if the caller is cancelled again.
        overdue = self._guest.clock.call_later(GRACE_SECONDS + KILL_SECONDS, self._time_is_up)
        self.result.add_done_callback(lambda _: overdue.cancel())
        self._guest.open("interpreters.interrupt", id=self.id)
        if not self._guest.paused:
            await asyncio.wait([self.result])

    def _arm(self, slack: float) -> None:
        super()._arm(slack + GRACE_SECONDS)

    def _hear_control(self, data: bytes) -> None:
        if holding := self.output.holding:
            if holding.has_room(len(data)):
                holding.add(len(data))
            else:
                self._answer.refuse_displays()
        self._answer.feed(data)

    async def _conclude(self) -> Result:
        answer, context = self._answer, self._context
        if answer.dropped:
            await self.output.append(1, _DROPPED)
        result = await super()._conclude()
        report = self._channel.reply or {"ended": True}
        ended = report.get("ended") is True
        was_gone = "error" in report or report.get("fresh") is True
        self._lost = ended or (was_gone and context.has_state) or context.untold_loss
        context.untold_loss = self._lost and self._abandoned
        context.has_state = not ended and "error" not in report
        error, limit = self._error(result, ended), result.limit
        if error and not limit and shows_too_many_tasks(error.traceback):
            limit = "pids"
        return dataclasses.replace(
            result,
            value=answer.value,
            error=error,
            displays=answer.displays,
            state_lost=self._lost,
            truncated=result.truncated or answer.cut or answer.dropped,
            limit=limit or ("max_output" if answer.cut else None),
        )

    def _error(self, result: Result, ended: bool) -> CellError | None:
        raised = self._answer.error
        state = "its state is lost" if ended else "its state is kept"
        if result.status == "timeout":
            message = f"the cell ran past its timeout of {self.launch.timeout or 0:g} s; {state}"
            # Where it was when it was interrupted, without the interrupt's own last line.
            where = "".join(raised.traceback.splitlines(keepends=True)[:-1]) if raised else ""
            return CellError("TimeoutError", message, f"{where}TimeoutError: {message}\n")
        if not ended:
            return raised
        if result.status == "out_of_memory":
            name, message = "MemoryError", f"the interpreter ran out of memory; {state}"
        else:
            name = "InterpreterExit"
            message = f"the interpreter ended with exit code {result.exit_code}; {state}"
        return CellError(name, message, f"{name}: {message}\n")


class Interpreters:
    """The contexts of one sandbox, by language and name."""

    def __init__(self, guest: GuestConnection, options: Options, table: ProcessTable) -> None:
        self._guest = guest
        self.options = options
        self._table = table
        self._contexts: dict[tuple[str, str], Context] = {}
        self._drivers_sent: set[str] = set()

    async def start(self, name: str, launch: Launch, *, followable: bool) -> Running:
        """Start the script of `launch` as a cell, once it is its turn."""
        language = launch.program["script"]["language"]
        context = self._contexts.setdefault((language, name), Context())
        program = {
            **launch.program,
            "context": name,
            "grace": GRACE_SECONDS,
            "text_room": _text_room(self.options) + 1,
        }
        await context.turn.acquire()
        try:
            await self._table.turns.acquire()
        except BaseException:
            context.turn.release()
            raise

        def release(_: object = None) -> None:
            context.cell = None
            self._table.turns.release()
            context.turn.release()

        try:
            program["driver"] = None if language in self._drivers_sent else _driver_for(language)
            launch = dataclasses.replace(launch, program=program)
            cell = self._table.start(launch, followable=followable, kind=partial(Cell, context))
        except BaseException:
            release()
            raise
        self._drivers_sent.add(language)
        context.cell = cell
        cell.result.add_done_callback(release)
        return cell

    async def reset(self, name: str, language: str | None) -> None:
        languages = [language] if language else list(_DRIVERS)
        contexts = [self._contexts[it, name] for it in languages if (it, name) in self._contexts]
        cells = [context.cell for context in contexts if context.cell]
        for context in contexts:
            context.has_state = context.untold_loss = False
        for cell in cells:
            cell.output.drain()
        with self._guest.patience(KILL_SECONDS):
            await self._guest.call("interpreters.reset", context=name, languages=languages)
            if cells:
                await asyncio.wait([cell.result for cell in cells])


def _driver_for(language: str) -> str:
    text = driver(_DRIVERS[language])
    if language == "python":
        text += f"\nInterpreter({driver('python_notebook.py')!r}).serve()"
    return text


def _text_room(options: Options) -> int:
    return min(options.max_output, MAX_TEXT)
