"""Loads a solution, names its functions, and answers calls. Nothing rests on what it does."""

import builtins
import sys

from .plain_data import EXCEPTIONS, Peer, decode, encode, load, report

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def main(code: bytes) -> None:
    tests = Peer()
    try:
        names, program = load("solution", "solution.py", code)
        exec(program, names)
        tests.say(encode(*[name for name, it in names.items() if callable(it)]))
        while line := tests.hear():
            tests.say(answer(names, *decode(line)))
    except Exception as error:
        report(error)
        sys.exit(1)


def answer(names: "dict[str, Any]", name: str, args: "Any", kwargs: "Any") -> bytes:
    try:
        value = names[name](*args, **kwargs)
    except MemoryError:
        raise
    except Exception as error:
        return raised(error)
    try:
        return encode("returned", value)
    except TypeError as error:
        return encode("unfit", str(error))


def raised(error: Exception) -> bytes:
    places, trace = [], error.__traceback__
    while trace := trace and trace.tb_next:
        code = trace.tb_frame.f_code
        places.append(f'  File "{code.co_filename}", line {trace.tb_lineno}, in {code.co_name}')
    where = "\n".join([f"{type(error).__name__} was raised in the solution:", *places[-8:]])
    table = [getattr(builtins, name) for name in EXCEPTIONS.split()]
    kind = next(it for it in type(error).__mro__ if it in table)
    try:
        args = error.args if kind is type(error) else [str(error)]
        return encode("raised", kind.__name__, args, where)
    except TypeError:
        return encode("raised", kind.__name__, [str(error)], where)
