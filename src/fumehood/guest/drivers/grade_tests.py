"""Runs tests whose calls go to a solution in another sandbox. All that it says is hostile.

The last thing on the control socket is a NUL, which no call has, and then the verdict.
"""

import _thread
import builtins
import os
import sys

from .plain_data import EXCEPTIONS, Peer, decode, encode, load, report

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn


class Solution(Peer):
    def __init__(self) -> None:
        super().__init__()
        self.was_called = False
        self._turn = _thread.allocate_lock()

    def functions(self, wanted: "list[str] | None") -> "dict[str, object]":
        names = [it for it in self._reply() if type(it) is str and not it.startswith("__")]
        return {name: self._stub(name) for name in names if wanted is None or name in wanted}

    def conclude(self, verdict: str, why: str = "") -> "NoReturn":
        """It raises nothing, since the tests could catch that and go on to their end."""
        try:
            print(f"fumehood: {why}\n" if why else "", end="", file=sys.__stderr__, flush=True)
            sys.stdout.flush()
            self.say(b"\0" + verdict.encode())
        finally:
            os._exit(verdict != "passed")

    def fail(self, error: BaseException) -> "NoReturn":
        report(error)
        self.conclude("crash" if hasattr(error, "from_solution") else "wrong_answer")

    def _stub(self, name: str) -> object:
        def call(*args: object, **kwargs: object) -> object:
            try:
                request = encode(name, args, kwargs)
            except TypeError as error:
                self.conclude("bad_tests", f"in the arguments of {name}, {error}; pass plain data")
            with self._turn:
                self.was_called = True
                self.say(request)
                reply = self._reply()
            if reply[:1] == ["returned"] and len(reply) == 2:
                return reply[1]
            if reply[:1] == ["unfit"] and type(reply[-1]) is str:
                self.conclude("wrong_answer", f"in what {name} returned, {reply[-1][:200]}")
            raise self._exception(reply)

        call.__name__ = call.__qualname__ = name
        return call

    def _reply(self) -> "list[Any]":
        if not (line := self.hear()):
            self.conclude("lost")
        try:
            return decode(line)
        except Exception:
            self.conclude("crash", "the solution sent something that is no answer")

    def _exception(self, reply: "list[Any]") -> Exception:
        try:
            _, kind, args, where = reply
            error: Exception = {it: getattr(builtins, it) for it in EXCEPTIONS.split()}[kind](*args)
            vars(error).update(__notes__=["" + where[:2000]], from_solution=True)
        except Exception:
            self.conclude("crash", "the solution sent something that is no answer")
        return error


def main(code: bytes, entry_points: "list[str] | None") -> None:
    solution = Solution()
    try:
        names, program = load("__main__", "tests.py", code)
    except (SyntaxError, ValueError) as error:
        report(error)
        solution.conclude("bad_tests")
    for name in set(entry_points or ()).intersection(vars(builtins)):
        if b"solution" not in code:
            solution.conclude("bad_tests", f"{name} is a built-in; import it from `solution`")
    runs = watch_unittest() if b"unittest" in code else []
    if b"threading" in code:
        watch_threads(solution)
    functions = solution.functions(entry_points)
    module = sys.modules["solution"] = type(sys)("solution")
    vars(module).update(functions, __all__=[])  # So that `import *` replaces nothing.
    for name in bound(code) if entry_points is None else ():
        functions.pop(name, None)
    # Behind the tests' own names and the built-ins. Among the globals, a `load_tests` would count.
    names["__builtins__"] = {**functions, **vars(builtins)}
    try:
        exec(program, names)
    except SystemExit as request:
        if request.code not in (0, None):
            solution.conclude("wrong_answer", f"the tests exited with {request.code!r}")
        if not is_at_the_end(request, code, names):
            solution.conclude("bad_tests", "the tests exited early; let them run to their end")
    except BaseException as error:
        solution.fail(error)
    if "threading" in sys.modules:
        sys.modules["threading"]._shutdown()  # Waits for their threads, as Python does.
    if not all(run.wasSuccessful() for run in runs):
        solution.conclude("wrong_answer")
    if not solution.was_called:  # They would pass any solution.
        solution.conclude("bad_tests", "the tests never called the solution; run what they define")
    solution.conclude("passed")


def watch_unittest() -> "list[Any]":
    """The results of its runs, which `unittest.main(exit=False)` would drop."""
    import unittest

    runs: list[Any] = []
    unittest.TestResult.stopTestRun = lambda run: runs.append(run)  # type: ignore
    return runs


def watch_threads(solution: Solution) -> None:
    """Python only prints what ends a thread, and tests that recurse deeply run in one."""
    import threading

    def ended(how: "Any") -> None:
        if not isinstance(how.exc_value, SystemExit) or how.exc_value.code not in (0, None):
            solution.fail(how.exc_value)

    threading.excepthook = ended


def is_at_the_end(request: SystemExit, code: bytes, names: "dict[str, object]") -> bool:
    """Whether the tests' last statement asked for the exit, as `unittest.main()` does."""
    import ast

    lines, trace = [], request.__traceback__
    while trace:
        lines += [trace.tb_lineno] if trace.tb_frame.f_globals is names else []
        trace = trace.tb_next
    last, found = ast.parse(code).body[-1:], False
    for statement in last:
        if isinstance(statement, ast.If):
            last += statement.body[-1:] + statement.orelse[-1:]
        elif isinstance(statement, (ast.Expr, ast.Raise)) and lines[0] >= statement.lineno:
            found |= lines[0] <= (statement.end_lineno or 0)
    return found and len(lines) == 1


def bound(code: bytes) -> "set[str]":
    """The tests' own globals, some of which they may define only if nothing else has."""
    import symtable

    scopes = [symtable.symtable(code, "tests.py", "exec")]  # type: ignore[arg-type]
    symbols = scopes[0].get_symbols()
    for scope in scopes:
        scopes += scope.get_children()
        symbols += [it for it in scope.get_symbols() if it.is_declared_global()]
    return {it.get_name() for it in symbols if it.is_assigned() or it.is_imported()}
