"""`ToolPolicy`: what a model is offered, and how much of it."""

import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fumehood.errors import ConfigError
from fumehood.options import values
from fumehood.tools.reply import Forbidden, Refusal

TOOL_NAMES = (
    "execute_code",
    "exec_command",
    "read_file",
    "write_file",
    "edit_file",
    "list_files",
    "search_files",
    "start_process",
    "read_process",
    "write_process",
    "stop_process",
    "list_processes",
    "expose_port",
    "close_port",
)

_INTERPRETERS = {
    "python": {"python", "python3"},
    "javascript": {"node", "nodejs"},
    "bash": {"bash", "sh"},
}
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)
_SHELL_SYNTAX = re.compile(r"[;&|<>()`$\n]")


@dataclass(frozen=True, kw_only=True)
class ToolPolicy:
    """Limits on a model's calls. They steer the model: the sandbox is the boundary."""

    tools: Sequence[str] | None = None
    """The names of the tools to offer. None offers all that the rest of the policy permits."""
    allowed_commands: Sequence[str] | None = None
    """Programs, with any first arguments, as in "git status". If given, there is no shell."""
    max_timeout: float | None = None
    """The most seconds that a call may ask for. None means the sandbox's `timeout`."""
    max_read_bytes: int = 1 << 20
    max_read_lines: int = 2000
    max_write_bytes: int = 1 << 20
    max_output: int = 8000
    """Characters in one result."""
    max_calls: int | None = None
    approve: Callable[[str, dict[str, Any]], object] | None = None
    """Given a tool's name and arguments. True lets the call run; text is a reason for refusing."""

    def __post_init__(self) -> None:
        for name in _PARSERS:
            value = getattr(self, name)
            if value is not None or getattr(ToolPolicy, name) is not None:
                object.__setattr__(self, name, parse_field(name, value, f"`{name}`"))
        if self.approve is not None and not callable(self.approve):
            raise ConfigError("`approve` must be a function of a tool's name and its arguments")


def parse_field(name: str, value: object, called: str) -> Any:
    with values.called(called):
        return _PARSERS[name](value)


def languages(policy: ToolPolicy) -> list[str]:
    """Code can start any program, so a list of commands closes the languages that it leaves out."""
    if policy.allowed_commands is None:
        return list(_INTERPRETERS)
    allowed = {entry.rpartition("/")[2] for entry in policy.allowed_commands if " " not in entry}
    if "execute_code" in (policy.tools or ()):
        allowed |= {"python", "node"}
    return [language for language, programs in _INTERPRETERS.items() if programs & allowed]


def checked_command(policy: ToolPolicy, command: str | list[str]) -> str | list[str]:
    """The command as it is to be run: under `allowed_commands`, always as argv."""
    if policy.allowed_commands is None:
        return command
    argv = _words(command) if isinstance(command, str) else command
    for entry in map(shlex.split, policy.allowed_commands):
        if argv[: len(entry)] == entry:
            return argv
    raise Forbidden(
        "allowed_commands",
        f"the command {values.quoted(shlex.join(argv))} is not allowed. A command must begin with"
        f" exactly one of: {', '.join(policy.allowed_commands)}.",
    )


def _words(command: str) -> list[str]:
    try:
        words = shlex.split(command)
    except ValueError:
        raise Refusal("the command has an unfinished quote or escape. Close it.") from None
    # Without a shell these would be plain arguments, which is harmless but not what was meant.
    if found := _SHELL_SYNTAX.search(_QUOTED.sub("", command.strip())):
        raise Forbidden(
            "allowed_commands",
            f"{found[0]!r} is not allowed: commands run without a shell. Send one command in each"
            " call, and quote the character if it is part of an argument.",
        )
    return words


def _tool_name(value: object) -> str:
    name = str(value).lower()
    if name not in TOOL_NAMES:
        remedy = values.suggestion(name, TOOL_NAMES) or f"choose from {', '.join(TOOL_NAMES)}"
        raise ValueError(f"has the unknown tool {values.quoted(value)}; {remedy}")
    return name


def _commands(value: object) -> tuple[str, ...]:
    entries = []
    for entry in value.split(",") if isinstance(value, str) else values.items(value):
        try:
            words = _words(entry) if isinstance(entry, str) else []
        except Refusal:
            words = []
        if not words or "*" in words or "," in words[0]:
            raise ValueError(
                f"cannot have {values.quoted(entry)}; give a program and any first arguments in"
                " each entry, such as 'ls' or 'git status'"
            )
        entries.append(shlex.join(words))
    return tuple(dict.fromkeys(entries))


_PARSERS: dict[str, Callable[[object], object]] = {
    "tools": values.names(_tool_name),
    "allowed_commands": _commands,
    "max_timeout": values.duration,
    "max_read_bytes": values.size(1, 1 << 30),
    "max_read_lines": values.count(1, 10**9),
    "max_write_bytes": values.size(0, 1 << 30),
    "max_output": values.count(100, 10**8),
    "max_calls": values.count(0, 10**12),
}
