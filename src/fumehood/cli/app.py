"""Finds the subcommand, and turns every way that it can end into one line and an exit code."""

import gc
import importlib
import os
import signal
import sys
import warnings
from typing import Any, NoReturn

import click

from fumehood.cli.contents import SUBCOMMANDS, overview
from fumehood.cli.terminal import say
from fumehood.errors import FumehoodError

# A subcommand is in the module of its name, or else in this. That is imported only when it is run.
_SHARED = {
    "exec": "run",
    **dict.fromkeys(("create", "pause", "resume", "stop", "start", "fork", "rm"), "steps"),
    **dict.fromkeys(("ls", "inspect", "stats"), "listing"),
    **dict.fromkeys(("diff", "apply", "sync"), "changes"),
}
_HABITS = {"list": "ls", "ps": "ls", "kill": "stop", "delete": "rm", "version": "--version"}

OWN_FAILURE = 125
INTERRUPTED = 130
BROKEN_PIPE = 141


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(SUBCOMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in SUBCOMMANDS:
            return None
        module = importlib.import_module(f"fumehood.cli.{_SHARED.get(cmd_name, cmd_name)}")
        commands = (it for it in vars(module).values() if isinstance(it, click.Command))
        return next(it for it in commands if it.name == cmd_name)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if not (args[0] in SUBCOMMANDS or args[0].startswith("-") or ctx.resilient_parsing):
            ctx.fail(f"No such command {args[0][:100]!r}.{_meant(args[0])}")
        return super().resolve_command(ctx, args)

    def get_help(self, ctx: click.Context) -> str:
        return overview()

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[Any]:
        from click.shell_completion import CompletionItem

        names = [name for name in SUBCOMMANDS if name.startswith(incomplete)]
        found = [CompletionItem(name, help=SUBCOMMANDS[name]) for name in names]
        return found + click.Command.shell_complete(self, ctx, incomplete)


@click.group(
    cls=_LazyGroup,
    invoke_without_command=True,
    no_args_is_help=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="fumehood", message="fumehood %(version)s")
@click.pass_context
def group(context: click.Context) -> None:
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


def main() -> NoReturn:
    if asked := os.environ.get("_FUMEHOOD_COMPLETE"):
        from click.shell_completion import shell_complete

        sys.exit(shell_complete(group, {}, "fumehood", "_FUMEHOOD_COMPLETE", asked))
    warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
    for name in ("SIGTERM", "SIGHUP"):
        # Unwinding removes the sandbox now, and not at the next `gc`. nohup is respected.
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, name), lambda number, _: sys.exit(128 + number))
    exit_code = _exit_code(sys.argv[1:])
    gc.freeze()
    sys.exit(exit_code)


def _exit_code(arguments: list[str]) -> int:
    # Not `group.main`, which gives a broken pipe and Ctrl-C the exit code 1.
    try:
        with group.make_context("fumehood", arguments) as context:
            return int(group.invoke(context) or 0)
    except click.exceptions.Exit as stop:
        return stop.exit_code
    except (KeyboardInterrupt, click.Abort):
        return INTERRUPTED
    except BrokenPipeError:
        # Otherwise Python complains as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return BROKEN_PIPE
    except click.UsageError as error:
        say(_usage_line(error))
    except (FumehoodError, OSError, click.ClickException) as error:
        say(str(error))
    except Exception as error:
        if os.environ.get("FUMEHOOD_DEBUG"):
            raise
        say(f"internal error: {error!r}; set FUMEHOOD_DEBUG=1 for a traceback to report")
    return OWN_FAILURE


def _meant(word: str) -> str:
    import difflib

    if os.path.isfile(word):
        return " To run that file, use 'fumehood run FILE'."
    near = [_HABITS[word]] if word in _HABITS else difflib.get_close_matches(word, SUBCOMMANDS, 1)
    return f" Did you mean {near[0]!r}?" if near and word != "help" else ""


def _usage_line(error: click.UsageError) -> str:
    path = error.ctx.command_path if error.ctx else "fumehood"
    message = error.format_message().rstrip()
    if isinstance(error, click.NoSuchOption):
        from fumehood.options.table import ELSEWHERE

        if remedy := ELSEWHERE.get(error.option_name.lstrip("-").replace("-", "_")):
            message = f"No such option {error.option_name!r}; {remedy}."
        elif path == "fumehood run":
            message += " Arguments for the code go after '--'."
    return f"{message} See '{path} --help'."
