"""Tells a recorder what happens in one sandbox."""

import asyncio
import hashlib
import os
import shlex
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

from fumehood.audit import events
from fumehood.audit.fingerprint import fingerprint
from fumehood.audit.recorder import Recorder
from fumehood.audit.traffic import Traffic
from fumehood.errors import PolicyDenied
from fumehood.options import Options
from fumehood.result import Result
from fumehood.supervisor.files import FileCalls, Transfer
from fumehood.supervisor.link import CLOSED, Link
from fumehood.supervisor.processes import Launch, Running

if TYPE_CHECKING:
    from fumehood.supervisor.core import Supervisor

_HASHED_IN_PLACE = 1 << 20


class Recording:
    def __init__(self, supervisor: "Supervisor", recorder: Recorder) -> None:
        self.recorder = recorder
        self.settle = recorder.settle
        self._supervisor: Supervisor | None = supervisor
        """None after the end, so that no cycle keeps the sandbox's parts in memory."""
        self._include = supervisor.options.audit_include
        self._policy = fingerprint(supervisor.network.options, supervisor.protections)
        self._traffic = Traffic(recorder)
        self._began = time.monotonic()
        self._runs = 0

    def begin(self) -> None:
        supervisor, recorder = self._supervisor, self.recorder
        assert supervisor
        link, options, protections = supervisor.link, supervisor.options, supervisor.protections
        recorder.sandbox = os.urandom(8).hex()
        network = supervisor.network
        recorder.secrets_in_use = lambda: network._gate.secrets.spellings if network._gate else ()
        recorder.emit(
            events.SandboxStarted,
            required=True,
            backend=protections.backend,
            isolation=protections.isolation,
            image=options.image,
            policy=self._policy,
            labels=tuple(f"{name}={text}" for name, text in options.labels.items()),
        )
        link.recording = self
        link.attempts.watchers.append(self._traffic.watch)
        link.after_end(lambda: self._end(supervisor))
        supervisor.files = _RecordedFileCalls(link, options, recorder)

    def policy_changed(self, options: Options) -> None:
        self.recorder.learn(options)
        if self._supervisor is None:
            return
        before, self._policy = self._policy, fingerprint(options, self._supervisor.protections)
        if self._policy != before:
            self.recorder.emit(
                events.PolicyChanged, policy=self._policy, allow=options.allow, deny=options.deny
            )

    def run(self, start: Callable[[], Running], launch: Launch, followable: bool) -> Running:
        """Call `start`, but only once the log has the record of it."""
        language, code = _code(launch)
        self.recorder.scrubber.learn_environment(launch.env)
        self._runs += 1
        run: dict[str, Any] = {
            "run": self._runs,
            "kind": "cell" if "context" in launch.program else "spawn" if followable else "exec",
            "language": language,
            "code_sha256": hashlib.sha256(code).hexdigest(),
            "policy": self._policy,
        }
        shown = _as_typed(launch) if "code" in self._include else None
        self.recorder.emit(events.RunStarted, required=True, code=shown, **run)
        began = time.monotonic()

        def finish(outcome: Result | BaseException) -> None:
            self._traffic.flush()
            facts = self._facts(outcome, time.monotonic() - began)
            self.recorder.emit(events.RunFinished, **run, **facts)

        def ended(result: asyncio.Task[Result]) -> None:
            try:
                outcome: Result | BaseException = result.result()
            except (Exception, asyncio.CancelledError) as error:
                outcome = error
            finish(outcome)

        try:
            process = start()
        except Exception as error:
            finish(error)
            raise
        # Added before anyone can wait for the result, and so run before they are woken.
        process.result.add_done_callback(ended)
        return process

    def _facts(self, outcome: Result | BaseException, elapsed: float) -> dict[str, Any]:
        if isinstance(outcome, BaseException):
            failure = _words(outcome)
            return {"status": "failed", "ok": False, "duration": elapsed, "failure": failure}
        facts: dict[str, Any] = {
            "status": outcome.status,
            "ok": outcome.ok,
            "exit_code": outcome.exit_code,
            "limit": outcome.limit,
            "duration": round(outcome.duration, 6),
            "cpu_time": round(outcome.cpu_time, 6),
            "peak_memory": outcome.peak_memory,
        }
        if "output" in self._include:
            facts |= {"stdout": outcome.stdout, "stderr": outcome.stderr, "value": outcome.value}
            facts["error"] = outcome.error and str(outcome.error)
        return facts

    def _end(self, supervisor: "Supervisor") -> None:
        ending, gate = supervisor.link.ending or CLOSED, supervisor.network._gate
        self._supervisor = None
        self.recorder.secrets_in_use = lambda: gate.secrets.spellings if gate else ()
        self._traffic.flush()
        duration = round(time.monotonic() - self._began, 6)
        self.recorder.emit(
            events.SandboxEnded, reason=ending.reason, limit=ending.limit, duration=duration
        )


class _RecordedFileCalls(FileCalls):
    def __init__(self, link: Link, options: Options, recorder: Recorder) -> None:
        super().__init__(link, options)
        self._recorder = recorder

    async def write(self, files: Mapping[str, bytes], replace: bool = True) -> None:
        changes = [
            {"path": path, "size": len(data), "sha256": await _sha256(data)}
            for path, data in files.items()
        ]
        async with self._recorded("write", changes):
            await super().write(files, replace)

    async def change(self, action: str, path: str, **arguments: object) -> None:
        change = {"path": path, "destination": arguments.get("destination")}
        async with self._recorded(action, [change]):
            await super().change(action, path, **arguments)

    async def put_tree(
        self, path: str, batches: AsyncIterable[bytes], file_name: str = ""
    ) -> Transfer:
        change: dict[str, Any] = {"path": path}
        async with self._recorded("upload", [change]):
            copied = await super().put_tree(path, batches, file_name)
            change["size"] = min(max(copied.size, 0), 1 << 60)
        return copied

    async def _reply(self, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        try:
            return await super()._reply(*arguments, **keywords)
        except PolicyDenied:
            await self._recorder.settle()
            raise

    def _error(self, reply: dict[str, Any], path: str) -> Exception:
        error = super()._error(reply, path)
        if isinstance(error, PolicyDenied):
            self._recorder.denied("file", path, error)
        return error

    @asynccontextmanager
    async def _recorded(self, action: str, changes: list[dict[str, Any]]) -> AsyncIterator[None]:
        failure = None
        try:
            yield
        except BaseException as error:
            failure = _words(error)
            if isinstance(error, PolicyDenied) and len(changes) == 1 and action != "upload":
                changes = []  # Nothing was done, and the denial has its own event.
            raise
        finally:
            for change in changes:
                self._recorder.emit(events.FileChanged, action=action, failure=failure, **change)
            await self._recorder.settle()


def _code(launch: Launch) -> tuple[str, bytes]:
    """The language, and the bytes to hash. NUL parts the words, since none can hold one."""
    program = launch.program
    if "script" in program:
        script = program["script"]
        return script["language"], b"\0".join((launch.code, *map(_raw, script["args"])))
    if "shell" in program:
        return "shell", _raw(program["shell"])
    return "argv", b"\0".join(map(_raw, program["argv"]))


def _as_typed(launch: Launch) -> str:
    if "argv" in launch.program:
        return shlex.join(launch.program["argv"])
    return str(launch.program.get("shell") or launch.code.decode(errors="replace"))


def _raw(word: str) -> bytes:
    return word.encode(errors="surrogateescape")


def _words(error: BaseException) -> str:
    return str(error) or type(error).__name__


async def _sha256(data: bytes) -> str:
    if len(data) <= _HASHED_IN_PLACE:
        return hashlib.sha256(data).hexdigest()
    return (await asyncio.to_thread(hashlib.sha256, data)).hexdigest()
