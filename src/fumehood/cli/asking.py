"""`--ask`: let the user decide, at the terminal, what no rule allows or denies.

The code shares that terminal. It can print a question of its own, and connect just as the user
types "y". So a yes is a number that the code cannot know, and while a question is open the code's
output waits and its input is cut off.
"""

import asyncio
import contextlib
import os
import secrets
import select
import threading
from collections.abc import Callable, Iterator, Sequence

from fumehood.attempts import Entry
from fumehood.cli.refusals import closed_kind, flags_for, is_plain
from fumehood.cli.terminal import printable, say, write_all
from fumehood.errors import ConfigError

_MOST_QUESTIONS = 200
_POLL_SECONDS = 0.05
# The code may have hidden the text or the cursor, or moved up among its own lines.
_CLEAN_LINE = "\x1b[0m\x1b[?25h\r\n\x1b[J"


class Asker:
    """Puts the firewall's questions to the user."""

    def __init__(self, turns: Sequence[threading.Lock]) -> None:
        """`turns` are held by whoever passes the code's input or output."""
        self.is_wanted: Callable[[], bool] = lambda: True
        """Whether an answer can still matter."""
        self.approved: list[str] = []
        self.declined: set[str] = set()
        self._turns = turns
        self._terminal = _open_terminal()
        self._answers: dict[str, asyncio.Task[bool]] = {}
        self._queue = asyncio.Lock()
        self._in_use = threading.Lock()
        self._stopped = False

    async def allow(self, entry: Entry) -> bool:
        rule = entry.rule
        # A yes would not open a private address.
        if not rule or not is_plain(rule) or closed_kind(rule):
            return False
        if rule not in self._answers:
            if len(self._answers) >= _MOST_QUESTIONS:
                return False
            self._answers[rule] = asyncio.create_task(self._ask_in_turn(rule))
        # Other connections may wait for the same answer.
        return await asyncio.shield(self._answers[rule])

    def close(self) -> None:
        self._stopped = True
        with self._in_use:
            os.close(self._terminal)

    def report(self) -> None:
        if self.approved:
            say(f"to allow the same without questions, add {flags_for(self.approved)}")

    async def _ask_in_turn(self, rule: str) -> bool:
        async with self._queue:
            return await asyncio.to_thread(self._ask, rule)

    def _ask(self, rule: str) -> bool:
        import termios

        with (
            self._in_use,
            contextlib.suppress(OSError, EOFError, termios.error),
            self._terminal_to_ourselves(),
        ):
            termios.tcflush(self._terminal, termios.TCIFLUSH)
            try:
                return self._converse(rule)
            except EOFError:
                self._write("\r\n")
                raise
            finally:
                # Half an answer must reach neither the code nor the user's shell.
                termios.tcflush(self._terminal, termios.TCIFLUSH)
        return False

    def _converse(self, rule: str) -> bool:
        number = str(100 + secrets.randbelow(900))
        self._write(f"{_CLEAN_LINE}fumehood: the code wants to reach {printable(rule)}\r\n")
        while True:
            self._write(f"fumehood: type {number} to allow it, n to refuse, q to refuse all: ")
            answer = self._read_line().strip().lower()
            if answer == number:
                self.approved.append(rule)
                return True
            if answer in ("n", "no", "q", "quit"):
                self._stopped |= answer.startswith("q")
                self.declined.add(rule)
                return False

    @contextlib.contextmanager
    def _terminal_to_ourselves(self) -> Iterator[None]:
        with contextlib.ExitStack() as held:
            for turn in self._turns:
                while not turn.acquire(timeout=_POLL_SECONDS):
                    self._check_wanted()
                held.callback(turn.release)
            self._check_wanted()
            yield

    def _check_wanted(self) -> None:
        # Reading the terminal from a background job would stop the whole process.
        if self._stopped or not self.is_wanted() or os.tcgetpgrp(self._terminal) != os.getpgrp():
            raise EOFError

    def _read_line(self) -> str:
        line = b""
        while not line.endswith((b"\n", b"\r")):
            self._check_wanted()
            if select.select([self._terminal], [], [], _POLL_SECONDS)[0]:
                with contextlib.suppress(BlockingIOError):
                    if not (data := os.read(self._terminal, 4096)):
                        raise EOFError
                    line = line[-4096:] + data
        return line.decode(errors="replace")

    def _write(self, text: str) -> None:
        write_all(self._terminal, text.encode())


def _open_terminal() -> int:
    with contextlib.suppress(OSError, AttributeError):
        terminal = os.open("/dev/tty", os.O_RDWR | os.O_NONBLOCK)
        if os.tcgetpgrp(terminal) == os.getpgrp():
            return terminal
        os.close(terminal)
    raise ConfigError(
        "--ask needs a terminal, with this command in its foreground; name the hosts with --allow,"
        " or find those of a trusted job with --learn"
    )
