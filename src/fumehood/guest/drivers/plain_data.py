"""What crosses between a solution and its tests: one line of JSON for each message.

Whatever `decode` returns is made here from built-in types, so it compares as they do.
"""

import json
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

CONTROL_FD = 3
MOST_BYTES = 16 << 20
MOST_DEPTH = 200
# Not StopIteration, which would quietly end the tests' loop, nor any that ends a process.
EXCEPTIONS = """
    Exception ArithmeticError AssertionError AttributeError EOFError FileExistsError
    FileNotFoundError ImportError IndexError IsADirectoryError KeyError LookupError NameError
    NotADirectoryError NotImplementedError OSError OverflowError PermissionError RecursionError
    RuntimeError SyntaxError TimeoutError TypeError UnicodeDecodeError UnicodeEncodeError
    UnicodeError ValueError ZeroDivisionError
"""
_BUILDERS: "dict[str, Any]" = {
    "int": lambda digits: int(digits, 16),
    "complex": lambda parts: complex(*parts),
    "bytes": bytes.fromhex,
    "bytearray": bytearray.fromhex,
    "Decimal": lambda digits: __import__("decimal").Decimal(digits),
    "Fraction": lambda parts: __import__("fractions").Fraction(*parts),
    **{kind.__name__: kind for kind in (tuple, set, frozenset, dict)},
}


def encode(*parts: object) -> bytes:
    """Raises `TypeError` for what is not plain data."""
    text = json.dumps([_tagged(it, -2) for it in parts], ensure_ascii=False, check_circular=False)
    line = text.encode(errors="surrogatepass") + b"\n"
    if len(line) > MOST_BYTES:
        raise TypeError(f"over {MOST_BYTES >> 20}m of data cannot cross at once")
    return line


def decode(line: bytes) -> "list[Any]":
    return list(json.loads(line.decode(errors="surrogatepass"), object_hook=_built))


def _built(tagged: "dict[str, object]") -> object:
    ((kind, content),) = tagged.items()
    return _BUILDERS[kind](content)


def _tagged(value: "Any", depth: int) -> object:
    if depth > MOST_DEPTH:
        raise TypeError(f"data that is nested over {MOST_DEPTH} deep cannot cross")
    if value is None or isinstance(value, (bool, float, str)):
        return value
    if isinstance(value, int):  # Python refuses to read or write a long one in decimal.
        return value if value.bit_length() < 1000 else {"int": hex(value)}
    if isinstance(value, list):
        return [_tagged(it, depth + 1) for it in value]
    if isinstance(value, dict):
        return {"dict": [[_tagged(k, depth + 1), _tagged(v, depth + 1)] for k, v in value.items()]}
    for kind in (tuple, set, frozenset):
        if isinstance(value, kind):
            return {kind.__name__: [_tagged(it, depth + 1) for it in value]}
    if isinstance(value, (bytes, bytearray)):
        return {"bytes" if isinstance(value, bytes) else "bytearray": value.hex()}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if _is_a(value, "decimal", "Decimal"):
        return {"Decimal": str(value)}
    if _is_a(value, "fractions", "Fraction"):
        return {"Fraction": _tagged(list(value.as_integer_ratio()), depth)}
    if _is_a(value, "numpy", "generic"):
        return _tagged(value.item(), depth + 1)
    raise TypeError(f"a {type(value).__name__} is not plain data, and cannot cross")


def _is_a(value: object, module: str, kind: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), kind, ()))


class Peer:
    """The other sandbox. The code gets neither end as one of its standard streams."""

    def __init__(self) -> None:
        self._input = open(os.dup(0), "rb")  # noqa: SIM115
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.set_inheritable(CONTROL_FD, False)

    def say(self, data: bytes) -> None:
        while data:
            data = data[os.write(CONTROL_FD, data) :]

    def hear(self) -> bytes:
        """Empty once the other has ended."""
        return self._input.readline(MOST_BYTES)


def load(name: str, file: str, code: bytes) -> "tuple[dict[str, Any], Any]":
    """A new module's globals, and its code. It has a file, for tracebacks to quote."""
    sys.argv[:] = [path := f"/tmp/{file}"]
    with open(path, "wb") as saved:
        saved.write(code)
    module = sys.modules[name] = type(sys)(name)
    module.__file__ = path
    # An image may set PYTHONOPTIMIZE, which would drop each `assert`.
    return vars(module), compile(code, path, "exec", dont_inherit=True, optimize=0)


def report(error: BaseException) -> None:
    """Print the traceback without the driver's frames."""
    kept, trace = [], error.__traceback__
    while trace:
        kept += [trace] if trace.tb_frame.f_globals is not globals() else []
        trace = trace.tb_next
    for outer in reversed(kept):
        outer.tb_next, trace = trace, outer
    sys.__excepthook__(type(error), error.with_traceback(trace), trace)
