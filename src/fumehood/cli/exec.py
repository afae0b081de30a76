"""`fumehood exec`: run a command in a fresh sandbox."""

from typing import Any

import click

from fumehood.cli.execution import (
    apply_flag,
    copy_out_flag,
    execute,
    file_flag,
    patch_flag,
    prepare,
)
from fumehood.cli.flags import json_flag, name_flag, sandbox_flags
from fumehood.cli.networking import ask_flag, learn_flag, publish_flag


@sandbox_flags()
@click.command(
    "exec",
    context_settings={"allow_interspersed_args": False},
)
@click.argument("argv", nargs=-1, metavar="[--] COMMAND [ARGS]...")
@name_flag
@file_flag
@apply_flag
@patch_flag
@copy_out_flag
@publish_flag
@learn_flag
@ask_flag
@json_flag
def command(argv: tuple[str, ...], files: tuple[str, ...], as_json: bool, **flags: Any) -> int:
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
