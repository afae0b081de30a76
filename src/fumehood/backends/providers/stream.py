"""The host's end of the carrier: one unbroken stream, over connections that come and go."""

import asyncio
import base64
import json
import os
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from importlib.resources import files

from fumehood.backends import launch
from fumehood.backends.providers import carrier
from fumehood.backends.providers.api import BROKEN, Refused
from fumehood.backends.providers.carrier import Gap, Ledger
from fumehood.backends.providers.machine import Connection, Machine
from fumehood.errors import FumehoodError, RateLimited

SILENCE_SECONDS = 10.0
OUTAGE_SECONDS = 75.0
"""Under the guest's lease."""

_FIRST_LINE_SECONDS = 30.0
_FALSE_STARTS = 3
_UNPACK = "import base64, sys, zlib; exec(zlib.decompress(base64.b64decode(sys.argv.pop())))"
_SCRIPT = """exec 2>&1
python=$(command -v python3) || { echo there is no python3; exit 127; }
if [ "$(id -u)" != 0 ] && sudo -n true 2>/dev/null; then
    exec sudo -n env PATH="$PATH" "$python" "$@"
fi
exec "$python" "$@"
"""


class CarriedStream:
    """The guest's stream. After a break, it sends again what was not confirmed."""

    def __init__(
        self, machine: Machine, variables: Mapping[str, str], on_outage: Callable[[bool], None]
    ) -> None:
        self.ending: str | None = None
        """Why it ended, as a clause."""
        self.refusal: Refused | None = None
        """What kept it from ever starting, if the provider forbade that."""
        self._machine = machine
        self._variables = dict(variables)
        self._on_outage = on_outage
        self._name = os.urandom(8).hex()
        self._ledger = Ledger(carrier.TO_GUEST, carrier.FROM_GUEST)
        self._fresh = bytearray()
        self._changed = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def read(self) -> bytes:
        await self._until(lambda: self._fresh or self.ending)
        data = bytes(self._fresh[: 256 << 10])
        del self._fresh[: len(data)]
        self._notify()
        return data

    async def read_line(self, most: int) -> bytes:
        """Or b"", if the stream ends first or the line is too long."""
        await self._until(lambda: b"\n" in self._fresh or len(self._fresh) > most or self.ending)
        data = bytes(self._fresh[: self._fresh.find(b"\n", 0, most) + 1])
        del self._fresh[: len(data)]
        return data

    async def write(self, data: bytes) -> None:
        await self._until(lambda: len(self._ledger.unconfirmed) < carrier.WINDOW or self.ending)
        if self.ending:
            raise BrokenPipeError
        self._ledger.unconfirmed += data
        self._notify()

    def connect(self) -> None:
        if self._task is None:
            self._task = asyncio.create_task(self._keep_connected())

    async def disconnect(self) -> None:
        """Nothing is lost: `connect` takes it up again."""
        if task := self._task:
            self._task = None
            task.cancel()
            await asyncio.wait([task])

    async def _keep_connected(self) -> None:
        try:
            self.ending = self.ending or await self._carry_to_the_end()
        except Exception as error:
            self.ending = f"its stream failed ({self._machine.api.quote(repr(error))})"
        self._notify()

    async def _carry_to_the_end(self) -> str:
        loop, ledger, machine = asyncio.get_running_loop(), self._ledger, self._machine
        deadline, failures = loop.time() + OUTAGE_SECONDS, 0
        while True:
            heard, wait, cause = ledger.lines_heard, 0.0, "the connection broke"
            self._on_outage(True)
            try:
                async with asyncio.timeout_at(deadline):
                    connection = await machine.run(self._command())
                try:
                    await self._carry(connection)
                finally:
                    await connection.close()
            except FumehoodError as error:
                cause = str(error).partition("; ")[0]
                if isinstance(error, Refused) and error.status in (401, 403) and not heard:
                    self.refusal = error
                    return cause
                wait = error.retry_after if isinstance(error, RateLimited) else 0.0
            except (*BROKEN, Gap):
                pass
            if ledger.last_words is not None:
                return machine.api.quote(ledger.last_words.decode(errors="replace")) or "it ended"
            self._on_outage(True)
            failures += 1
            if ledger.lines_heard > heard:
                deadline, failures = loop.time() + OUTAGE_SECONDS, 0
            elif not heard and ledger.noise and failures >= _FALSE_STARTS:
                said = machine.api.quote(ledger.noise.decode(errors="replace"))
                return f"its machine cannot run the guest ({said})"
            with suppress(FumehoodError, TimeoutError):
                async with asyncio.timeout(SILENCE_SECONDS):
                    if not wait and (reason := await machine.why_gone()):
                        return reason
            wait = max(wait, min(0.05 * 2**failures, 5.0))
            if loop.time() + wait >= deadline:
                return f"its machine stayed out of reach ({cause})"
            await asyncio.sleep(wait)

    async def _carry(self, connection: Connection) -> None:
        ledger = self._ledger
        ledger.rewind()
        await self._hear(connection, _FIRST_LINE_SECONDS)  # Input could be lost before this.
        self._on_outage(False)

        async def listen() -> None:
            while ledger.last_words is None:
                await self._until(lambda: len(self._fresh) < carrier.WINDOW)
                await self._hear(connection, SILENCE_SECONDS)

        tasks = [asyncio.create_task(listen()), asyncio.create_task(self._speak(connection))]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome

    async def _hear(self, connection: Connection, seconds: float) -> None:
        """Wait for a line of the carrier's."""
        heard = self._ledger.lines_heard
        try:
            async with asyncio.timeout(seconds):
                while self._ledger.lines_heard == heard:
                    if not (text := await connection.receive()):
                        raise Gap
                    self._ledger.hear(text, self._fresh)
                    await asyncio.sleep(0)
        finally:
            self._notify()

    async def _speak(self, connection: Connection) -> None:
        ledger = self._ledger
        while True:
            # What the provider took, and the carrier never confirms, was lost between them.
            confirmed = ledger.confirmed
            async with asyncio.timeout(SILENCE_SECONDS if ledger.sent > confirmed else None):
                await self._until(lambda: ledger.has_news or ledger.confirmed > confirmed)  # noqa: B023
            if ledger.has_news:
                await connection.send(ledger.take())

    def _command(self) -> list[str]:
        guest = None if self._ledger.lines_heard else [launch.BOOTSTRAP, self._variables]
        python = ["-I", "-S", "-c", _UNPACK, self._name, json.dumps(guest), _program()]
        return ["/bin/sh", "-c", _SCRIPT, "sh", *python]

    async def _until(self, holds: Callable[[], object]) -> None:
        while not holds():
            await self._changed.wait()

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()


@cache
def _program() -> str:
    source = files(__package__).joinpath("carrier.py").read_bytes()
    return base64.b64encode(zlib.compress(source, 9)).decode()
