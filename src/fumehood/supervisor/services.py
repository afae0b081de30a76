"""`setup` and `services`: the owner's own commands, which make a sandbox ready for use."""

from __future__ import annotations

import asyncio
import codecs
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from fumehood.errors import ConfigError, FumehoodError, SandboxPaused
from fumehood.ops.processes import Launch
from fumehood.options.services import Service
from fumehood.options.values import quoted
from fumehood.result import Result
from fumehood.supervisor.processes import SERVICE_PREFIX
from fumehood.tasks import Tasks
from fumehood.wire.channels import ChannelClosed

if TYPE_CHECKING:
    from fumehood.supervisor.core import Supervisor

SETUP_SECONDS = 1800.0
FIRST_RESTART_SECONDS, LAST_RESTART_SECONDS = 1.0, 30.0
_QUOTED = 400
_READ_PAUSE_SECONDS = 0.02  # Gathers small writes.
_BYTES_A_SECOND = 4 << 20  # Bounds what a flood costs the host.

Log = Callable[[str, str], None]
"""Takes a source and its text."""

_keepers = Tasks()


async def bring_up(
    supervisor: Supervisor,
    setup: Iterable[str],
    services: Iterable[Service],
    log: Log | None = None,
) -> None:
    """Run `setup`, then start each service in turn, and wait until it is healthy."""
    log = log or (lambda source, text: None)
    for command in setup:
        log("fumehood", f"setup: {command}\n")
        job = _Job(supervisor, "setup", log)
        result = await job.run(command, SETUP_SECONDS)
        if result.exit_code:
            raise ConfigError(
                f"the setup command {quoted(command)} {_fate(result)}, {job.last_words()}; correct"
                " it, or the options that it needs, such as `allow`"
            )
    for number, service in enumerate(services, 1):
        await _Kept(supervisor, service, service.name or f"service-{number}", log).start()


class _Job:
    """Runs a command, and passes its output to the log."""

    def __init__(self, supervisor: Supervisor, source: str, log: Log) -> None:
        self.started = asyncio.Event()
        self._processes = supervisor.processes
        self._source = source
        self._log = log
        self._last = ""

    async def run(self, command: str, timeout: float | None) -> Result:
        decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in range(2)]
        launch = Launch(program={"shell": command}, timeout=timeout)
        # A microVM that starts from saved memory knows the old services by this prefix.
        process = await self._processes.spawn(launch, SERVICE_PREFIX)
        self.started.set()
        try:
            while pieces := await process.read("log"):
                for stream, data, _ in pieces:
                    text = decoders[stream].decode(data)
                    self._last = (self._last + text)[-_QUOTED:]
                    self._log(self._source, text)
                size = sum(len(data) for _, data, _ in pieces)
                await asyncio.sleep(max(_READ_PAUSE_SECONDS, size / _BYTES_A_SECOND))
            return await process.wait()
        finally:
            process.output.drop_reader("log")

    def last_words(self) -> str:
        last = self._last.strip()
        return f"and its last output was {last!r}" if last else "with no output"


class _Kept:
    def __init__(self, supervisor: Supervisor, service: Service, name: str, log: Log) -> None:
        self._supervisor = supervisor
        self._guest = supervisor.guest
        self._service = service
        self._name = name
        self._log = log
        self._job = _Job(supervisor, name, log)
        self._unmet = "did not start"
        self._failure: asyncio.Future[str] = self._guest.loop.create_future()

    async def start(self) -> None:
        with self._guest.unnoticed():
            keeper = _keepers.start(self._keep())

        def end() -> None:
            keeper.cancel()
            self._fail("ended with the sandbox")

        self._guest.after_end(end)
        timeout = self._service.timeout
        assert not isinstance(timeout, str)
        health = _keepers.start_for_caller(self._until_healthy())
        either: list[asyncio.Future[Any]] = [health, self._failure]
        try:
            await asyncio.wait(either, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        finally:
            health.cancel()
        if not self._guest.alive:
            raise self._guest.gone()
        if self._failure.done():
            problem, remedy = self._failure.result(), "correct its command"
        elif health.done():
            health.result()
            self._log("fumehood", f"{self._name} is up\n")
            return
        else:
            problem = f"{self._unmet} within {timeout:g} s"
            remedy = "correct it or its health check, or raise its timeout"
            self._log("fumehood", f"{self._name} {problem}\n")
        called = self._service.name or self._service.command
        raise ConfigError(
            f"the service {quoted(called)} {problem}, {self._job.last_words()}; {remedy}"
        )

    async def _keep(self) -> None:
        clock, delay = self._guest.clock, FIRST_RESTART_SECONDS
        while True:
            began = clock.time()
            try:
                result = await self._job.run(self._service.command, None)
                if not result.exit_code:  # It may have left a daemon.
                    self._log("fumehood", f"{self._name} has finished\n")
                    return
                fate = _fate(result)
            except SandboxPaused:
                fate = "was due to start during a pause"
            except (FumehoodError, OSError) as error:
                fate = f"could not run ({error})"
            self._fail(fate)
            if not self._guest.alive:
                return
            if clock.time() - began > LAST_RESTART_SECONDS:
                delay = FIRST_RESTART_SECONDS
            self._log("fumehood", f"{self._name} {fate}, and starts again in {delay:g} s\n")
            due = asyncio.Event()
            clock.call_later(delay, due.set)
            await due.wait()
            delay = min(2 * delay, LAST_RESTART_SECONDS)

    def _fail(self, fate: str) -> None:
        if not self._failure.done():
            self._failure.set_result(fate)

    async def _until_healthy(self) -> None:
        service = self._service
        await self._job.started.wait()
        if service.port:
            self._unmet = f"did not listen on port {service.port}"
            await self._supervisor.ports.wait(service.port, None)
        if service.url:
            self._unmet = f"gave no answer at {service.url}"
            await self._supervisor.ports.wait(urlsplit(service.url).port or 80, None)
            while not 200 <= (status := await self._status(service.url)) < 400:
                if status:
                    self._unmet = f"gave only the status {status} at {service.url}"
                await asyncio.sleep(0.1)
        if service.check:
            self._unmet = f"did not pass the check {quoted(service.check)}"
            launch = Launch(program={"shell": service.check})
            while (await self._supervisor.processes.execute(launch)).exit_code:
                await asyncio.sleep(0.2)

    async def _status(self, url: str) -> int:
        """0 if there is none. It goes over the stream, so the image needs no client."""
        parts, head = urlsplit(url), b""
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        request = f"GET {target} HTTP/1.1\r\nHost: {parts.netloc}\r\nConnection: close\r\n\r\n"
        with (
            suppress(ChannelClosed, TimeoutError),
            self._guest.channel("ports.connect", port=parts.port or 80) as channel,
        ):
            async with asyncio.timeout(10):
                await channel.send(request.encode())
                while len(head) < len("HTTP/1.1 200") and (piece := await channel.receive()):
                    head += piece[1]
        found = re.match(rb"HTTP/1\.\d (\d{3})", head)
        return int(found[1]) if found else 0


def _fate(result: Result) -> str:
    if result.status == "timeout":
        return f"did not finish in {SETUP_SECONDS:g} s"
    limit = f" at the limit `{result.limit}`" if result.limit not in (None, "max_output") else ""
    return f"exited with status {result.exit_code}{limit}"
