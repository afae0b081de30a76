"""Tells a recorder what happens in one sandbox."""

import asyncio
import hashlib
import os
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from fumehood.audit import events
from fumehood.audit.recorder import Recorder, Traffic, fingerprint
from fumehood.errors import PolicyDenied
from fumehood.ops import Facts, Operation, Reply
from fumehood.ops.files import PutTree
from fumehood.ops.processes import Launch
from fumehood.options import Options
from fumehood.result import Result
from fumehood.supervisor.guest_connection import CLOSED
from fumehood.supervisor.processes import Running

if TYPE_CHECKING:
    from fumehood.supervisor.core import Supervisor

_HASHED_IN_PLACE = 1 << 20


class Recording:
    """The events of one sandbox, from its start to its end."""

    def __init__(self, supervisor: "Supervisor", recorder: Recorder) -> None:
        self.recorder = recorder
        self.settle = recorder.settle
        self._supervisor: Supervisor | None = supervisor
        """None after the end, so that no cycle keeps the sandbox's parts in memory."""
        self._include = supervisor.options.audit_include
        self._policy = fingerprint(supervisor.network.options, supervisor.protections)
        self.traffic = Traffic(recorder)
        self._began = time.monotonic()
        self._runs = 0
        self._reached: set[int] = set()

    def begin(self) -> None:
        supervisor, recorder = self._supervisor, self.recorder
        assert supervisor
        guest, options, protections = supervisor.guest, supervisor.options, supervisor.protections
        recorder.sandbox = os.urandom(8).hex()
        network = supervisor.network
        recorder.secrets_in_use = lambda: network.gate.secrets.spellings if network.gate else ()
        recorder.emit(
            events.SandboxStarted,
            required=True,
            backend=protections.backend,
            isolation=protections.isolation,
            image=options.image,
            policy=self._policy,
            labels=tuple(f"{name}={text}" for name, text in options.labels.items()),
        )
        guest.recording = self
        guest.attempts.watchers.append(self.traffic.watch)
        guest.after_end(lambda: self._end(supervisor))

    async def around(
        self, op: Operation[Reply], perform: Callable[[Operation[Reply]], Awaitable[Reply]]
    ) -> Reply:
        """Perform `op`, and record the events that it declares."""
        kind, outcome = events.BY_TYPE[str(op.event)], None
        subjects = [await _hashed(subject) for subject in op.subjects()]
        try:
            outcome = op.outcome(reply := await perform(op))
            return reply
        except BaseException as error:
            # If one path was denied, nothing was done, and the denial has its own event.
            is_void = isinstance(error, PolicyDenied) and len(subjects) == 1
            if kind is events.FileChanged and (isinstance(op, PutTree) or not is_void):
                outcome = {"failure": _words(error)}
            raise
        finally:
            if outcome is not None:
                for subject in subjects:
                    self.recorder.emit(kind, **subject, **outcome)
            await self.settle()

    def port_reached(self, port: int) -> None:
        """For a port that is listened for elsewhere, its first connection is all that shows."""
        if port not in self._reached:
            self._reached.add(port)
            self.recorder.emit(events.PortOpened, port=port)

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
        shown = launch.as_typed() if "code" in self._include else None
        self.recorder.emit(events.RunStarted, required=True, code=shown, **run)
        began = time.monotonic()

        def finish(outcome: Result | BaseException, was_interrupted: bool = False) -> None:
            self.traffic.flush()
            facts = self._facts(outcome, time.monotonic() - began)
            if was_interrupted and facts["status"] == "exited" and not facts["ok"]:
                facts["failure"] = "interrupted"
            self.recorder.emit(events.RunFinished, **run, **facts)

        def ended(result: asyncio.Task[Result]) -> None:
            try:
                outcome: Result | BaseException = result.result()
            except (Exception, asyncio.CancelledError) as error:
                outcome = error
            finish(outcome, process.was_interrupted)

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
        ending, gate = supervisor.guest.ending or CLOSED, supervisor.network.gate
        self._supervisor = None
        self.recorder.secrets_in_use = lambda: gate.secrets.spellings if gate else ()
        self.traffic.flush()
        duration = round(time.monotonic() - self._began, 6)
        self.recorder.emit(
            events.SandboxEnded, reason=ending.reason, limit=ending.limit, duration=duration
        )


def _code(launch: Launch) -> tuple[str, bytes]:
    """The language, and the bytes to hash. NUL parts the words, since none can hold one."""
    program = launch.program
    if "script" in program:
        script = program["script"]
        return script["language"], b"\0".join((launch.code, *map(_raw, script["args"])))
    if "shell" in program:
        return "shell", _raw(program["shell"])
    return "argv", b"\0".join(map(_raw, program["argv"]))


def _raw(word: str) -> bytes:
    return word.encode(errors="surrogateescape")


def _words(error: BaseException) -> str:
    return str(error) or type(error).__name__


async def _hashed(subject: Facts) -> Facts:
    """An operation gives a file's content where its event has the digest."""
    if (data := subject.get("sha256")) is None:
        return subject
    is_small = len(data) <= _HASHED_IN_PLACE
    digest = hashlib.sha256(data) if is_small else await asyncio.to_thread(hashlib.sha256, data)
    return subject | {"sha256": digest.hexdigest()}
