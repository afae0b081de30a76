"""Parsers for the kinds of value that options take.

Each accepts text, the natural Python or TOML type, and its own result. It refuses with a
`ValueError` whose message reads on from the option's name.
"""

import math
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager

from fumehood.errors import ConfigError

_SIZE_UNITS = {"t": 1 << 40, "g": 1 << 30, "m": 1 << 20, "k": 1 << 10}
_SECONDS = {
    name: seconds
    for names, seconds in (
        ("ms", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
        ("w week weeks", 604800),
    )
    for name in names.split()
}
_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
# The other surrogates each stand for a byte, in a name that is not UTF-8.
NO_BYTES = "[\ud800-\udc7f\udd00-\udfff]"
_LONGEST_TEXT = 1024
_LONGEST_NUMBER = 64
MOST_ITEMS = 4096
_TEN_YEARS = 3650 * 86400


def quoted(value: object) -> str:
    """A user's value, fit for a one-line message."""
    if isinstance(value, int) and abs(value) >= 10**30:
        return "a number that long"
    try:
        shown = repr(value).replace("\n", " ")
    except (ValueError, RecursionError):  # It holds such a number, or is nested too deeply.
        return "a value that large"
    return shown if len(shown) <= 60 else shown[:57] + "..."


@contextmanager
def called(name: str) -> Iterator[None]:
    """Turn a parser's refusal, in the block, into a `ConfigError` about `name`."""
    try:
        yield
    except ValueError as error:
        raise ConfigError(f"{name} {error}") from None


def suggestion(word: str, known: Iterable[str]) -> str:
    """The clause "did you mean ...?" with the nearest known word, or nothing."""
    import difflib

    near = difflib.get_close_matches(word[:100], list(known), n=1)
    return f"did you mean {near[0]!r}?" if near else ""


def format_size(size: int) -> str:
    """A size as it would be typed, such as `512m`."""
    for unit, factor in _SIZE_UNITS.items():
        if size and size % factor == 0:
            return f"{size // factor}{unit}"
    return str(size)


def _finite(value: object) -> float | None:
    if isinstance(value, bool) or not (isinstance(value, str) or hasattr(value, "__float__")):
        return None
    try:
        found = float(value)
    except (ValueError, TypeError, OverflowError):
        return None
    return found if math.isfinite(found) else None


def _spelling(value: object) -> str:
    """Text that may be a number with a unit, in lower case. Anything else is empty."""
    return value.strip().lower() if isinstance(value, str) and len(value) < _LONGEST_NUMBER else ""


def size(least: int, most: int) -> Callable[[object], int]:
    """Bytes. `k`, `m`, `g` and `t` are powers of 1024, however they are spelled, as in Docker."""

    def parse(value: object) -> int:
        with_unit = re.fullmatch(rf"({_NUMBER})\s*(?:([kmgt])i?b?|b|bytes?)", _spelling(value))
        amount = (
            float(with_unit[1]) * _SIZE_UNITS.get(with_unit[2], 1) if with_unit else _finite(value)
        )
        if amount is None:
            raise ValueError(f"must be a size such as 512m or 1.5g, not {quoted(value)}")
        if amount < least:
            message = f"must be at least {format_size(least)}, not {quoted(value)}"
            if not with_unit and least <= amount * _SIZE_UNITS["m"] <= most:
                message += f", which counts bytes; did you mean '{amount:g}m'?"
            raise ValueError(message)
        if amount > most:
            raise ValueError(f"must be at most {format_size(most)}, not {quoted(value)}")
        return int(amount)

    return parse


def duration(value: object) -> float | None:
    """Seconds, or None for no limit."""
    spelled = _spelling(value)
    if value is None or spelled in ("none", "inf") or (type(value) is float and value == math.inf):
        return None
    seconds = _finite(value.total_seconds() if hasattr(value, "total_seconds") else value)
    if seconds is None and re.fullmatch(rf"(?:{_NUMBER}\s*[a-z]+\s*)+", spelled):
        parts = re.findall(rf"({_NUMBER})\s*([a-z]+)", spelled)
        if all(unit in _SECONDS for _, unit in parts):
            seconds = sum(float(amount) * _SECONDS[unit] for amount, unit in parts)
    if seconds is None:
        raise ValueError(f"must be a time such as 30, 500ms, 2m or none, not {quoted(value)}")
    if not 0 < seconds <= _TEN_YEARS:
        bound = "more than 0" if seconds <= 0 else "at most ten years"
        raise ValueError(f"must be {bound}, not {quoted(value)}; 'none' lifts the limit")
    return seconds


def number(least: float, most: float) -> Callable[[object], float]:
    def parse(value: object) -> float:
        found = _finite(value)
        if found is None or not least <= found <= most:
            raise ValueError(f"must be a number from {least} to {most}, not {quoted(value)}")
        return found

    return parse


def count(least: int, most: int) -> Callable[[object], int]:
    def parse(value: object) -> int:
        found = _finite(value)
        if found is None or not found.is_integer() or not least <= found <= most:
            raise ValueError(f"must be a whole number from {least} to {most}, not {quoted(value)}")
        return int(found)

    return parse


def boolean(value: object) -> bool:
    spelled = str(value).lower() if value is True or value is False else _spelling(value)
    if spelled in ("true", "yes", "on", "1") or (type(value) is int and value == 1):
        return True
    if spelled in ("false", "no", "off", "0") or (type(value) is int and value == 0):
        return False
    raise ValueError(f"must be true or false, not {quoted(value)}")


def word(pattern: str, expected: str, *, lower: bool = False) -> Callable[[object], str]:
    """Text that matches `pattern`, once spaces around it are dropped."""

    def parse(value: object) -> str:
        if isinstance(value, str) and len(value) <= _LONGEST_TEXT:
            found = value.strip().lower() if lower else value.strip()
            if re.fullmatch(pattern, found, re.ASCII):
                return found
        raise ValueError(f"must be {expected}, not {quoted(value)}")

    return parse


def choice(*choices: str) -> Callable[[object], str]:
    return word("|".join(choices), " or ".join(map(repr, choices)), lower=True)


def items(value: object) -> list[object]:
    """The members of a list, a tuple, a set or the like."""
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | Mapping):
        raise ValueError(f"must be a list, not {type(value).__name__}")
    found = [item for item, _ in zip(value, range(MOST_ITEMS + 1), strict=False)]
    check_count(found)
    return found


def check_count(found: Sized) -> None:
    if len(found) > MOST_ITEMS:
        raise ValueError(f"must have at most {MOST_ITEMS} entries")


def names(parse_one: Callable[[object], str]) -> Callable[[object], tuple[str, ...]]:
    """A list of names, without repeats. Commas and spaces separate names too."""

    def parse(value: object) -> tuple[str, ...]:
        found: list[object] = []
        for item in [value] if isinstance(value, str) else items(value):
            found += item.replace(",", " ").split() if isinstance(item, str) else [item]
        return tuple(dict.fromkeys(map(parse_one, items(found))))

    return parse


def folder(value: object) -> str:
    """A path on this machine, made absolute. Whether it exists is checked when it is used."""
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or not path or "\0" in path:
        raise ValueError(f"must be the path of a folder, such as '.', not {quoted(value)}")
    return host_path(path)


def file(expected: str) -> Callable[[object], str]:
    """Like `folder`, for a file."""

    def parse(value: object) -> str:
        path = os.fspath(value) if isinstance(value, os.PathLike) else value
        if not isinstance(path, str) or not path.strip() or "\0" in path:
            raise ValueError(f"must be the path of {expected}, not {quoted(value)}")
        return host_path(path.strip())

    return parse


def host_path(path: str) -> str:
    """`path` made absolute, with `~` expanded."""
    if not path.isascii() and re.search(NO_BYTES, path):
        raise ValueError(f"must be a path in valid Unicode, not {quoted(path)}")
    return os.path.abspath(os.path.expanduser(path))


def sandbox_paths(value: object) -> tuple[str, ...]:
    """Absolute paths inside the sandbox. In one piece of text, commas separate them."""
    if isinstance(value, str):
        value = [path.strip() for path in value.split(",") if path.strip()]
    found = []
    for item in items([value] if isinstance(value, os.PathLike) else value):
        path = os.fspath(item) if isinstance(item, os.PathLike) else item
        text = path if isinstance(path, str) else ""
        if text[:1] != "/" or len(text) > 4096 or re.search(f"\0|{NO_BYTES}", text):
            raise ValueError(f"must list absolute paths such as /tmp, not {quoted(item)}")
        found.append(posixpath.normpath("/" + text.lstrip("/")))
    return tuple(dict.fromkeys(found))


def patterns(value: object) -> tuple[str, ...]:
    """Patterns as in .gitignore, in order. In one piece of text, commas separate them."""
    found = []
    for item in items(value.split(",") if isinstance(value, str) else value):
        item = os.fspath(item) if isinstance(item, os.PathLike) else item
        if not isinstance(item, str) or not item.isprintable() or len(item) > _LONGEST_TEXT:
            raise ValueError(f"must list patterns such as 'secrets/', not {quoted(item)}")
        found.append(item.strip())
    return tuple(filter(None, found))


def pairs(value: object) -> dict[str, str]:
    """A mapping, a list of `NAME=VALUE`, or those joined by commas.

    No message shows a value, which may be a secret.
    """
    if isinstance(value, str):
        value = re.split(r",\s*(?=[^\s,=]+=)", value.lstrip()) if value.strip() else []
    if isinstance(value, Mapping):
        entries = [(name, value[name]) for name in items(value.keys())]
    else:
        entries = [_split_pair(item) for item in items(value)]
    found = {}
    for name, text in entries:
        if not isinstance(name, str) or not re.fullmatch(r"[^\s=]+", name):
            shown = quoted(str(name).partition("=")[0] + "=..." if "=" in str(name) else name)
            raise ValueError(f"cannot have the name {shown}; a name is text with no space or '='")
        if not name.isprintable() or len(name) > _LONGEST_TEXT:
            raise ValueError(f"cannot have the name {quoted(name)}; use short, printable text")
        found[name] = _pair_value(name, text)
    return found


def _split_pair(item: object) -> tuple[str, object]:
    if not isinstance(item, str) or "=" not in item:
        raise ValueError("must be a mapping or NAME=VALUE entries, but one entry has no '='")
    name, _, text = item.partition("=")
    return name, text


def _pair_value(name: str, value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | int | float) and not hasattr(value, "__fspath__"):
        raise ValueError(f"must give {quoted(name)} a text value, not {type(value).__name__}")
    text = str(value)
    if "\0" in text:
        raise ValueError(f"cannot have a NUL byte in {quoted(name)}; encode it, say as base64")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"must give {quoted(name)} valid UTF-8; encode it, say as hex") from None
    return text
