"""`fumehood shell`: an interactive terminal in a fresh sandbox."""

from __future__ import annotations

import codecs
import contextlib
import os
import re
import signal
import threading
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import click

from fumehood.cli.execution import (
    feed_input,
    limit_line,
    owning,
    prepare,
    sandbox_for,
    session_flags,
    workspace_ending,
)
from fumehood.cli.flags import sandbox_flags
from fumehood.cli.networking import Networking, output_turn
from fumehood.cli.terminal import say, write_all
from fumehood.errors import ConfigError, FumehoodError

if TYPE_CHECKING:
    from fumehood import Process, Result, Sandbox

_DEFAULT = "if command -v bash >/dev/null; then exec bash; else exec sh; fi"

# What full-screen programs need: drawing, modes, keypad and character sets. Left out are strings
# (clipboard, title, file transfer), window operations and printing.
_DRAWING = r"\x1b\[[0-?]{0,64}[ !]?[@-MPSTXZ`a-hlmnp-su]|\x1b[()][0AB]|\x1b[78=>DEHM]"
_STRING = r"\x1b[\]PX^_][^\x07\x1b]{0,4096}"
_ESCAPES = re.compile(
    rf"({_DRAWING})|{_STRING}(?:\x07|\x1b\\)|\x1b\[[0-?]*[ -/]*[@-~]|[\x05\x1b\x80-\x9f]"
)
_UNFINISHED = re.compile(rf"(?:{_STRING}\x1b?|\x1b(?:\[[0-?]{{0,64}}[ !]?|[()])?)\Z")
# First a soft reset, since margins that were left narrow would hide the diff that follows. Then
# colours, cursor, keypad, character set, wrapping, mouse, focus reports and bracketed paste.
_RESET = b"\x1b[!p\x1b[0m\x1b[?25h\x1b>\x1b(B\x0f\x1b[?7h\x1b[?1;1000;1002;1003;1004;1006;2004l"


@sandbox_flags()
@click.command("shell", context_settings={"allow_interspersed_args": False})
@click.argument("argv", nargs=-1, metavar="[[--] COMMAND [ARGS]...]")
@session_flags
def command(argv: tuple[str, ...], **flags: Any) -> int:
    """Open a shell, or COMMAND, on a terminal in a fresh sandbox, or in that of --name.

    The exit code is the shell's. There is no time limit unless --timeout gives one. With
    --workspace, it ends by showing what changed, and asks what to apply.
    """
    if os.name != "posix" or not (os.isatty(0) and os.isatty(1)):
        raise ConfigError("shell needs a POSIX terminal; for pipes and scripts use 'fumehood exec'")
    options = prepare(flags)
    ending, networking = workspace_ending(options, flags), Networking(options, flags)
    with sandbox_for(options, flags["name"]) as box:
        collecting = ending.collecting(box) if ending else contextlib.nullcontext()
        with collecting, networking.serving(box):
            timeout = options.timeout if "timeout" in options.asked else None
            result = interact(box, list(argv) or _DEFAULT, timeout, {})
        if not box.name:
            box.close()
        networking.conclude(box, result, {})
        if result.limit and result.limit != "max_output":
            say(limit_line(result.limit, box))
        if ending:
            ending.conclude(result, {}, may_ask=True)
    return result.exit_code


def interact(
    box: Sandbox, command: str | list[str], timeout: float | None, env: Mapping[str, str]
) -> Result:
    """Run `command` on a terminal that stands for the user's."""
    env = {"TERM": box.options.env.get("TERM", "xterm-256color"), **env}
    with owning(box.spawn(command, tty=True, env=env, timeout=timeout)) as process:
        with _attached(process):
            _show(process)
        return process.wait()


@contextlib.contextmanager
def _attached(process: Process) -> Iterator[None]:
    """Give the process every key and the window's size, and restore the terminal afterwards."""
    import termios
    import tty

    def follow_size(*_: object) -> None:
        columns, rows = os.get_terminal_size(1)
        with contextlib.suppress(FumehoodError):
            process.resize(rows, columns)

    settings = termios.tcgetattr(0)
    # In a thread, since a handler may interrupt a blocking call of our own.
    handler = signal.signal(
        signal.SIGWINCH, lambda *_: threading.Thread(target=follow_size, daemon=True).start()
    )
    try:
        tty.setraw(0, termios.TCSADRAIN)
        follow_size()
        threading.Thread(target=feed_input, args=(process,), daemon=True).start()
        yield
    finally:
        signal.signal(signal.SIGWINCH, handler)
        with contextlib.suppress(OSError, termios.error):
            write_all(1, _RESET)
            # Flushing drops the terminal's answers to the sandbox, which your shell would read.
            termios.tcsetattr(0, termios.TCSAFLUSH, settings)


def _show(process: Process) -> None:
    decoder, held = codecs.getincrementaldecoder("utf-8")("replace"), ""
    for piece in process.stream():
        text, held = held + decoder.decode(piece.data), ""
        if unfinished := _UNFINISHED.search(text):
            text, held = text[: unfinished.start()], unfinished[0]
        with output_turn:
            write_all(1, _ESCAPES.sub(lambda found: found[1] or "", text).encode())
