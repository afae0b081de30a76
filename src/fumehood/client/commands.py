"""Checks what a caller asks a sandbox to run, and turns it into a `Launch`."""

import os
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, TypeAlias

from fumehood.backends.base import WORKSPACE
from fumehood.client import Data as Data
from fumehood.errors import ConfigError
from fumehood.ops import seconds
from fumehood.ops.processes import Launch
from fumehood.options import parse_option

MAX_CODE = 16 << 20
_MAX_ARGUMENT = 32 << 10  # A longer shell command goes as a script: exec has limits of its own.
_TERMINAL_SIZE = (24, 80)
_BOM = b"\xef\xbb\xbf"

_FILE_NAMES = {"python": "main.py", "javascript": "main.js", "bash": "main.sh"}
LANGUAGE_ALIASES = {
    **dict.fromkeys(("py", "python3"), "python"),
    **dict.fromkeys(("js", "node", "nodejs"), "javascript"),
    **dict.fromkeys(("sh", "shell"), "bash"),
}


@dataclass(frozen=True)
class Script:
    """Code to run as a program of its own, wherever a command is taken."""

    code: str | bytes = field(repr=False)
    language: str = "python"
    _: KW_ONLY
    name: str | None = None
    """The file name that tracebacks show. If it leads to this very code, it runs from there."""
    args: Sequence[str] = ()


Command: TypeAlias = str | Sequence[str | os.PathLike[str]] | Script


def language_name(language: object) -> str:
    name = str(language).strip().lower()
    name = LANGUAGE_ALIASES.get(name, name)
    if name not in _FILE_NAMES:
        raise ConfigError(f"unknown language {language!r}; use python, javascript or bash")
    return name


def as_bytes(value: object, called: str) -> bytes:
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, os.PathLike):
        raise ConfigError(f"{called} must be text or bytes, not a path; give path.read_bytes()")
    if not isinstance(value, str):
        raise ConfigError(f"{called} must be text or bytes, not {type(value).__name__}")
    try:
        return value.encode(errors="surrogateescape")
    except UnicodeEncodeError as error:
        raise ConfigError(
            f"{called} has half of a surrogate pair at position {error.start}; remove it"
        ) from None


def as_word(value: object, called: str) -> str:
    """Text that can be an argument or a path."""
    if hasattr(value, "as_posix"):  # On Windows, a `Path` would have backslashes.
        value = value.as_posix()
    word = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(word, str):
        raise ConfigError(f"{called} must be text, not {type(value).__name__}")
    if b"\0" in as_bytes(word, called):
        raise ConfigError(f"{called} has a NUL character; send such data as input or as a file")
    return word


def prepare(
    command: Command,
    *,
    cwd: str | os.PathLike[str] | None = None,
    env: Mapping[str, str] | None = None,
    stdin: Data | None = b"",
    timeout: float | str | None = None,
    tty: bool = False,
) -> Launch:
    if isinstance(command, str) and len(command) > _MAX_ARGUMENT:
        command = Script(command, "bash")
    program: dict[str, Any]
    code = b""
    if isinstance(command, Script):
        program, code = _script(command)
    elif isinstance(command, str):
        program = {"shell": as_word(command, "the command")}
    elif isinstance(command, Sequence) and not isinstance(command, bytes | bytearray):
        program = {"argv": [as_word(word, "each word of the command") for word in command]}
        if not program["argv"] or not program["argv"][0]:
            raise ConfigError("the command is empty; give a program and its arguments")
    else:
        raise ConfigError(f"a command is a str, a list or a Script, not {type(command).__name__}")
    return Launch(
        program=program,
        code=code,
        cwd="" if cwd is None else posixpath.join(WORKSPACE, as_word(cwd, "cwd")),
        env={} if env is None else parse_option("env", env),
        stdin=None if stdin is None else as_bytes(stdin, "stdin"),
        timeout=seconds(timeout),
        tty=_TERMINAL_SIZE if tty else None,
    )


def command_of(launch: Launch) -> Command:
    """As it would have been given to `prepare`."""
    if script := launch.program.get("script"):
        return Script(launch.code.decode(errors="replace"), **script)
    command: Command = launch.program.get("shell", launch.program.get("argv", ""))
    return command


def prepare_files(files: Mapping[str, Data] | None, max_file: int) -> dict[str, bytes]:
    """The contents of `files=` by absolute path."""
    if files is not None and not isinstance(files, Mapping):
        raise ConfigError("files must map names to contents, as in {'a.csv': data}")
    prepared = {}
    for name, content in (files or {}).items():
        path = posixpath.join(WORKSPACE, as_word(name, "each name in files"))
        prepared[path] = as_bytes(content, f"the content of {name!r}")
        if len(prepared[path]) > max_file:
            raise ConfigError(f"{name!r} is larger than {max_file} bytes; raise `max_file`")
    return prepared


def beside(files: Mapping[str, bytes], launch: Launch) -> Launch:
    """What is given files starts where they go, and not in the image's WORKDIR."""
    return replace(launch, cwd=WORKSPACE) if files and not launch.cwd else launch


def _script(script: Script) -> tuple[dict[str, Any], bytes]:
    language = language_name(script.language)
    code = as_bytes(script.code, "the code")
    if len(code) > MAX_CODE:
        raise ConfigError(f"the code is larger than {MAX_CODE >> 20}m; send its data as a file")
    if code.startswith((b"\xff\xfe", b"\xfe\xff")):  # What Windows PowerShell saves.
        code = code.decode("utf-16", errors="replace").encode()
    code = code.removeprefix(_BOM)
    if language == "bash" and code.partition(b"\n")[0].endswith(b"\r"):
        code = code.replace(b"\r\n", b"\n")
    name = as_word(script.name or "", "the script's name")
    if isinstance(script.args, str):
        raise ConfigError("args must be a list of words, not one str")
    described = {
        "language": language,
        "name": name if posixpath.basename(name).strip(".") else _FILE_NAMES[language],
        "args": [as_word(word, "each of args") for word in script.args],
    }
    return {"script": described}, code
