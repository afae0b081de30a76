"""`grade`: a solution and its tests, each in a sandbox of its own.

    tests    -- control socket -->  host  -- standard input -->  solution
             <-- standard input --        <-- control socket --

The host passes bytes on and parses none. Only the tests' sandbox can give the verdict "passed",
and no code of the solution's runs there. The two drivers are in `guest/drivers`.
"""

import asyncio
import marshal
import re
from collections.abc import Awaitable, Iterable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import MAGIC_NUMBER
from typing import Any, Literal, NamedTuple, Unpack, cast

from fumehood.client.background import call
from fumehood.client.commands import Script, prepare
from fumehood.client.handle import Handle
from fumehood.errors import ConfigError, FumehoodError, SandboxGone
from fumehood.ops import Way
from fumehood.ops.processes import Launch, Listen, Spawn, Wait, Write
from fumehood.options import OptionKeywords, Options, resolve
from fumehood.options.values import quoted
from fumehood.result import Result
from fumehood.supervisor.outcome import KILLED_EXIT_CODE
from fumehood.supervisor.processes import driver
from fumehood.tasks import discard

Reason = Literal["passed", "wrong_answer", "timeout", "out_of_memory", "crash", "bad_tests"]

_MOST_CODE = 3 << 20  # As a literal in its driver, it may take four times that.
_LONGEST_VERDICT = 20
_ID = "graded"


@dataclass(frozen=True)
class Grade:
    """What the tests made of a solution."""

    reason: Reason
    result: Result
    """The run of the tests; or that of the solution, if it ended while they waited for it."""

    @property
    def passed(self) -> bool:
        """Whether the tests ran to their end."""
        return self.reason == "passed"

    def __bool__(self) -> bool:
        return self.passed


class Pair(NamedTuple):
    """What to start in each sandbox."""

    solution: Launch
    tests: Launch


def grade(
    solution: str | bytes,
    tests: str | bytes,
    entry_points: Iterable[str] | None = None,
    **options: Unpack[OptionKeywords],
) -> Grade:
    """Run Python `tests` against a `solution` that can neither read nor tamper with them.

    The tests call its top-level functions by name, or only `entry_points`, with plain data. Each
    side has a sandbox with `options`.
    """
    return call(agrade(solution, tests, entry_points, **options))


async def agrade(
    solution: str | bytes,
    tests: str | bytes,
    entry_points: Iterable[str] | None = None,
    **options: Unpack[OptionKeywords],
) -> Grade:
    """`grade`, for asyncio."""
    resolved = resolve(options)
    resolved = replace(resolved, spares=2 * resolved.spares)
    pair = prepare_pair(solution, tests, entry_points, resolved, resolved.timeout)
    boxes = Handle(resolved), Handle(resolved)
    async with AsyncExitStack() as stack:
        for box in boxes:
            stack.push_async_callback(box.discard)
        await _both(*(box.start() for box in boxes))
        return await judge(pair, *boxes)


def prepare_pair(
    solution: str | bytes,
    tests: str | bytes,
    entry_points: Iterable[str] | None,
    options: Options,
    timeout: float | str | None,
) -> Pair:
    """Check everything before a sandbox is paid for."""
    if options.workspace or options.mounts:
        raise ConfigError(
            "a grade takes no `workspace` or `mounts`, which could show the tests to the solution;"
            " put shared files in an `image` or a `snapshot`"
        )

    def launch(side: str, given: str | bytes, *more: object) -> Launch:
        if not isinstance(given, str | bytes):
            raise ConfigError(f"the {side} must be Python code, not {type(given).__name__}")
        if len(given) > _MOST_CODE or len(code := prepare(Script(given)).code) > _MOST_CODE:
            raise ConfigError(f"the {side} may be {_MOST_CODE >> 20}m of code; make data in a loop")
        if side == "tests" and not code.strip():
            raise ConfigError("the tests are empty, and would pass any solution; give their code")
        script = Script(
            f"given = {(code, *more)!r}\n{_driver(side)}\nmain(*given)", name="grader.py"
        )
        return replace(prepare(script, stdin=None, timeout=timeout), control=True)

    return Pair(launch("solution", solution), launch("tests", tests, _names(entry_points)))


async def judge(pair: Pair, solution_box: Handle, tests_box: Handle) -> Grade:
    """Both sandboxes are fresh, and the caller destroys them next."""
    solution, tests = solution_box.way(), tests_box.way()
    await _both(
        solution.perform(Spawn(_ID, solution_box.as_its_last(pair.solution), keep=False)),
        tests.perform(Spawn(_ID, tests_box.as_its_last(pair.tests), keep=False)),
    )
    # From the start, since much output stalls a process for which no one waits.
    works = solution.perform(Wait(_ID)), tests.perform(Wait(_ID)), _answer(solution, tests)
    tasks: list[asyncio.Task[Any]] = [asyncio.create_task(it) for it in works]
    solution_ended, tests_ended, _ = tasks
    try:
        verdict = await _ask(tests, solution)
        result: Result = await tests_ended
        if verdict == b"lost":
            try:
                result = await solution_ended
            except SandboxGone as error:  # Its code may have done that, to stop a whole batch.
                note = f"fumehood: {error}\n".encode(errors="replace")
                result = Result(status="signalled", exit_code=KILLED_EXIT_CODE, stderr_bytes=note)
    finally:
        for task in tasks:
            discard(task)
    if verdict in (b"wrong_answer", b"crash", b"bad_tests") or (verdict == b"passed" and result.ok):
        return Grade(cast(Reason, verdict.decode()), result)
    return Grade(_cause(result), result)


async def _both(*works: Awaitable[object]) -> None:
    """Neither is still under way when this raises."""
    for outcome in await asyncio.gather(*works, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome


async def _ask(tests: Way, solution: Way) -> bytes:
    """Pass on the tests' calls until they end, and return their verdict."""
    ending = b""
    while data := await tests.perform(Listen(_ID)):
        calls, mark, rest = (ending + data).partition(b"\0")
        ending = mark + rest[:_LONGEST_VERDICT]
        if calls:
            with suppress(SandboxGone):
                await solution.perform(Write(_ID, calls))
    return ending[1:]


async def _answer(solution: Way, tests: Way) -> None:
    """Pass on the solution's answers until it ends, and tell the tests of that."""
    with suppress(FumehoodError):  # Whoever waits for the results hears of it.
        with suppress(FumehoodError):
            while data := await solution.perform(Listen(_ID)):
                await tests.perform(Write(_ID, data))
        await tests.perform(Write(_ID, b"", last=True))


def _cause(result: Result) -> Reason:
    """Why a process ended before its time."""
    if result.status in ("timeout", "out_of_memory"):
        return cast(Reason, result.status)
    # The kernel refuses at once what is far too large, and kills nothing.
    was_refused = re.search(rb"MemoryError\b.*\s*\Z", result.stderr_bytes[-500:])
    return "out_of_memory" if was_refused else "crash"


def _names(entry_points: object) -> list[str] | None:
    if entry_points is None:
        return None
    is_many = isinstance(entry_points, Iterable) and not isinstance(entry_points, str | bytes)
    names = list(cast(Iterable[str], entry_points)) if is_many else [cast(str, entry_points)]
    for name in names:
        if not (isinstance(name, str) and name.isidentifier()):
            raise ConfigError(f"entry_points has {quoted(name)}; list the names of functions")
    return list(map(str, names))


@cache
def _driver(side: str) -> str:
    """One script, since a sandbox has nothing of ours to import."""
    head, _, rest = driver(f"grade_{side}.py").partition("from .plain_data import")
    source = head + driver("plain_data.py") + rest.partition("\n")[2]
    # As with the guest, bytecode saves compiling it where the version is ours.
    code = marshal.dumps(compile(source, "<fumehood>", "exec", dont_inherit=True, optimize=2))
    return (
        "import marshal, _frozen_importlib_external as pyc\n"
        f"exec(marshal.loads({code!r}) if pyc.MAGIC_NUMBER == {MAGIC_NUMBER!r} else {source!r})"
    )
