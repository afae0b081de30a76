"""Reads a Compose file, and fills in its variables. Every scalar but null stays text."""

import io
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped]
from dotenv import dotenv_values

from fumehood.options.values import quoted

_LARGEST_FILE = 1 << 20
_MOST_VALUES = 100_000  # With aliases counted each time, since a few lines can stand for billions.
_MOST_DEPTH = 32
_VARIABLE = re.compile(
    r"\$(?:(\$)|([A-Za-z_]\w*)|\{([A-Za-z_]\w*)(:?[-+?]|(?=\}))|\{)|\}", re.ASCII
)


class _Loader(yaml.SafeLoader):
    """YAML 1.1 would make a number of `22:22`, and false of `no`."""

    merged = 0

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        self.merged += len(node.value)
        if self.merged > _MOST_VALUES:
            raise ValueError(f"it has over {_MOST_VALUES:,} values; use fewer aliases")


for _kind in ("bool", "int", "float", "timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _Loader.construct_yaml_str)


def read(path: Path, more: Mapping[str, str]) -> tuple[Any, dict[str, str]]:
    """The document, and the variables that it had. Raises `ValueError`."""
    beside = path.with_name(".env")
    variables = {**(read_variables(beside) if beside.is_file() else {}), **os.environ, **more}
    try:
        return filled(yaml.load(_content(path), _Loader), variables), variables
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or getattr(error, "reason", "it is malformed")
        where = f"line {mark.line + 1}" if mark else "it"
        raise ValueError(f"{where} is not YAML ({cause[:200]}); correct it") from None
    except RecursionError:
        raise ValueError(f"it is nested over {_MOST_DEPTH} deep; flatten it") from None


def read_variables(path: Path) -> dict[str, str]:
    try:
        found = dotenv_values(stream=io.StringIO(_content(path).decode("utf-8-sig"), None))
    except UnicodeDecodeError:
        raise ValueError(f"{path.name} is not UTF-8; save it as UTF-8") from None
    return {name: value for name, value in found.items() if value is not None}


def filled(document: object, variables: Mapping[str, str]) -> Any:
    left = _MOST_VALUES

    def fill(value: object, depth: int) -> object:
        nonlocal left
        if (left := left - 1 - (len(value) // 100 if isinstance(value, str) else 0)) < 0:
            raise ValueError(f"it has over {_MOST_VALUES:,} values; use fewer aliases")
        if depth > _MOST_DEPTH:
            raise RecursionError
        if isinstance(value, dict):
            return {str(key): fill(it, depth + 1) for key, it in value.items()}
        if isinstance(value, list):
            return [fill(it, depth + 1) for it in value]
        return None if value is None else _expand(str(value), 0, variables, 0, True)[0]

    return fill(document, 0)


def _expand(
    text: str, at: int, variables: Mapping[str, str], depth: int, counts: bool
) -> tuple[str, int]:
    """Up to the end, or inside braces up to theirs. A branch that is not taken does not `count`."""
    parts = []
    while found := _VARIABLE.search(text, at):
        parts.append(text[at : found.start()])
        at, (dollar, plain, name, operator) = found.end(), found.groups()
        if found[0] == "}" and depth:
            return "".join(parts), at
        if plain:
            parts.append(variables.get(plain, ""))
        elif name:
            value = variables.get(name, "")
            is_set = bool(value) if operator.startswith(":") else name in variables
            is_taken = is_set == operator.endswith("+")
            other, at = _expand(text, at, variables, depth + 1, counts and is_taken)
            if operator.endswith("?") and is_taken and counts:
                raise ValueError(f"it needs the variable {name} ({quoted(other)}); set it")
            parts.append(other if is_taken else value * is_set)
        elif found[0] == "${":
            break
        else:
            parts.append(dollar or "}")
    if found or depth:
        raise ValueError(f"{quoted(text)} has a malformed variable; write $$ for a plain $")
    return "".join(parts) + text[at:], len(text)


def _content(path: Path) -> bytes:
    try:
        with open(path, "rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path.name} ({error.strerror}); check the path") from None
    if len(content) > _LARGEST_FILE:
        raise ValueError(f"{path.name} is over 1m; check that it is the right file")
    return content
