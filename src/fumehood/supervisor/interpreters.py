"""A sandbox's interpreters. A cell is an entry in the process table, with the same deadlines."""

import asyncio
import dataclasses
import os
from functools import cache, partial

from fumehood.ops.processes import Launch
from fumehood.options import Options
from fumehood.result import CellError, Result
from fumehood.supervisor import answers
from fumehood.supervisor.guest_connection import GuestConnection
from fumehood.supervisor.processes import KILL_SECONDS, ProcessTable, Running

GRACE_SECONDS = 1.5
"""How long an interrupted cell has to stop, before its interpreter is killed."""

_DRIVERS = {"python": "python.py", "javascript": "javascript.js", "bash": "bash.sh"}
_DROPPED = (
    "fumehood: some displays were dropped: a cell may show"
    f" {answers.MAX_DISPLAYS}, of {answers.MAX_DISPLAY_BYTES >> 20}m in all,"
    " and each must be what its type says\n"
).encode()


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
        self._answer = answers.Answer(_text_room(options))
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
        return dataclasses.replace(
            result,
            value=answer.value,
            error=self._error(result, ended),
            displays=answer.displays,
            state_lost=self._lost,
            truncated=result.truncated or answer.cut or answer.dropped,
            limit=result.limit or ("max_output" if answer.cut else None),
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
        self._options = options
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
            "text_room": _text_room(self._options) + 1,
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
            program["driver"] = None if language in self._drivers_sent else _driver(language)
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


def _text_room(options: Options) -> int:
    return min(options.max_output, answers.MAX_TEXT)


@cache
def _driver(language: str) -> str:
    package = os.path.dirname(os.path.dirname(__file__))
    with open(os.path.join(package, "guest", "drivers", _DRIVERS[language]), encoding="utf-8") as f:
        return f.read()
