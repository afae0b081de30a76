"""`fumehood run` and `exec`: run code, or a command, in a fresh sandbox or a named one."""

import codecs
import os
import re
from typing import Any

import click

from fumehood.backends.base import WORKSPACE
from fumehood.cli.execution import (
    execute,
    file_flag,
    name_inside,
    prepare,
    read_limited,
    session_flags,
)
from fumehood.cli.flags import json_flag, sandbox_flags
from fumehood.cli.networking import ask_flag, learn_flag
from fumehood.errors import ConfigError
from fumehood.options import Options
from fumehood.options.values import quoted

_BY_EXTENSION = {
    ".py": "python",
    ".js": "javascript",
    ".cjs": "javascript",
    ".mjs": "javascript",
    ".sh": "bash",
    ".bash": "bash",
}
_BY_SHEBANG = {rb"python": "python", rb"\bnode": "javascript", rb"\b(ba|da)?sh\b": "bash"}


@sandbox_flags()
@click.command("run")
@click.argument("words", nargs=-1, metavar="[FILE | -c CODE | -] [--] [ARGS]...")
@click.option("-c", "--code", metavar="CODE", help="The code to run, instead of a file.")
@click.option(
    "-l",
    "--language",
    metavar="NAME",
    help="python, javascript or bash. By default, from the file's extension or #! line.",
)
@click.option(
    "--save-images",
    "images",
    metavar="FOLDER",
    help="Run the code as a notebook's cell, with no input, and save its charts and images here.",
)
@file_flag
@session_flags
@learn_flag
@ask_flag
@json_flag
def command(
    words: tuple[str, ...],
    code: str | bytes | None,
    language: str | None,
    images: str | None,
    files: tuple[str, ...],
    as_json: bool,
    **flags: Any,
) -> int:
    """Run FILE, CODE or standard input (-) in a fresh sandbox, or in that of --name.

    Input, output and the exit code are passed through. The exit code is 124 on timeout, 137 when
    memory runs out, and 125 if fumehood itself fails.

    \b
      fumehood run -c 'print(6 * 7)'
      fumehood run report.py --file sales.csv --memory 2g -- --year 2025
    """
    options = prepare(flags)

    from fumehood.client.commands import MAX_CODE, Script, language_name

    name = None
    if code is None:
        if not words and os.isatty(0):
            raise click.UsageError("Give a FILE to run, or -c CODE.")
        path, words = (words[0], words[1:]) if words else ("-", ())
        _refuse_what_is_no_file(path)
        code = read_limited(0 if path == "-" else path, MAX_CODE, "send data with --file")
        name = None if path == "-" else os.path.basename(path)
        language = language or _language_of(name or "", code)
        if name and os.path.isfile(path):
            name = _place_inside(path, options) or name
            # Among the files that it is given, it goes in as one of them.
            if files and not (options.workspace or options.mounts or flags["name"]):
                files += (path,) * (name_inside(path) not in map(name_inside, files))
                name = f"{WORKSPACE}/{name_inside(path)}"
    script = Script(code, language_name(language or "python"), name=name, args=words)
    return execute(script, options, flags, files=files, as_json=as_json, images=images)


def _place_inside(path: str, options: Options) -> str | None:
    """Where the sandbox would have this file. A stored workspace is most often this folder."""
    shared = [(str(mount.source), str(mount.target)) for mount in options.mounts]
    folder, name = os.path.split(os.path.abspath(path))
    path = os.path.join(os.path.realpath(folder), name)
    for source, target in (*shared, (options.workspace or ".", WORKSPACE)):
        if path.startswith(os.path.join(source := os.path.realpath(source), "")) or path == source:
            return target + path.removeprefix(source).replace(os.sep, "/")
    return None


def _refuse_what_is_no_file(path: str) -> None:
    if path == "-" or os.path.lexists(path):
        return
    import shutil

    if shutil.which(path):
        raise ConfigError(
            f"there is no file {path!r} here; `run` takes a script, and `fumehood exec` a command"
        )
    if "(" in path and not path.lower().endswith(tuple(_BY_EXTENSION)):
        raise ConfigError(f"there is no file {quoted(path)}; to run it as code, put -c before it")


def _language_of(name: str, data: bytes) -> str:
    extension = os.path.splitext(name)[1].lower()
    if extension in _BY_EXTENSION:
        return _BY_EXTENSION[extension]
    first_line = data[:256].removeprefix(codecs.BOM_UTF8).partition(b"\n")[0]
    if first_line.startswith(b"#!"):
        for pattern, language in _BY_SHEBANG.items():
            if re.search(pattern, first_line):
                return language
    elif not extension:
        return "python"
    raise ConfigError(
        f"cannot tell the language of {name or 'standard input'!r}; "
        "give --language python, javascript or bash"
    )


@sandbox_flags()
@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.argument("argv", nargs=-1, metavar="[--] COMMAND [ARGS]...")
@file_flag
@session_flags
@learn_flag
@ask_flag
@json_flag
def exec_(argv: tuple[str, ...], files: tuple[str, ...], as_json: bool, **flags: Any) -> int:
    """Run COMMAND in a fresh sandbox, or in that of --name. No shell is involved.

    Input, output and the exit code are passed through. The exit code is 124 on timeout, 137 when
    memory runs out, and 125 if fumehood itself fails.

    \b
      fumehood exec --file data.zip -- python3 -m zipfile -l data.zip
      fumehood exec --timeout 5 -- sh -c 'ls /usr/bin | wc -l'
    """
    if not argv:
        raise click.UsageError("Give a command, as in 'fumehood exec -- ls -l'.")
    return execute(list(argv), prepare(flags), flags, files=files, as_json=as_json)
