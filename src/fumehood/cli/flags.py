"""The flags that subcommands share. Those for a sandbox are made from the table of options."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import click

from fumehood.cli.terminal import say
from fumehood.errors import ConfigError
from fumehood.options.model import Option
from fumehood.options.network import secret_warnings
from fumehood.options.table import OPTIONS

_MOST_IN_ONE_LIST = 12

json_flag = click.option("--json", "as_json", is_flag=True, help="Print the outcome as JSON.")


def sandbox_flags(*only: str) -> Callable[[click.Command], click.Command]:
    """Give a command `--config` and a flag for each option, or for those named.

    Put it above `click.command`, and hand the callback's `**flags` to `keywords_from`.
    """

    def add_to(command: click.Command) -> click.Command:
        command.params.append(
            click.Option(["--config"], metavar="FILE", help="Read options from this TOML file.")
        )
        command.params += [_flag(OPTIONS[name]) for name in only or OPTIONS]
        if len(only or OPTIONS) > _MOST_IN_ONE_LIST:
            command.format_options = partial(_in_sections, command)  # type: ignore[method-assign]
        return command

    return add_to


def completer(kind: str) -> Callable[[click.Context, click.Parameter, str], list[Any]]:
    """A function of `completion`, which loads only when the shell asks."""

    def complete(context: click.Context, _: click.Parameter, begun: str) -> list[Any]:
        from fumehood.cli import completion

        return list(getattr(completion, kind)(context, begun))

    return complete


name_flag = click.option(
    "--name",
    metavar="NAME",
    shell_complete=completer("sandboxes"),
    help="Use the sandbox of this name, made or started if need be, and keep it afterwards.",
)


def _in_sections(
    command: click.Command, ctx: click.Context, formatter: click.HelpFormatter
) -> None:
    """The command's own flags come first, and then each group of options."""
    sections: dict[str, list[tuple[str, str]]] = {"Options": []}
    sections |= {option.group: [] for option in OPTIONS.values()}
    for parameter in command.get_params(ctx):
        if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
            option = OPTIONS.get(parameter.name or "")
            sections[option.group if option else "Options"].append(row)
    for title, rows in sections.items():
        if rows:
            with formatter.section(title):
                formatter.write_dl(rows)


def _flag(option: Option) -> click.Option:
    spelling = option.flag if option.metavar else f"{option.flag}/--no-{option.flag[2:]}"
    return click.Option(
        [option.name, spelling, *option.aliases],
        metavar=option.metavar or None,
        multiple=option.repeated,
        default=None,
        help=option.help,
        shell_complete=completer("snapshots") if option.name == "snapshot" else None,
    )


def keywords_from(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The options that were given as flags, parsed here so that an error names the flag."""
    keywords = {"config": flags["config"]}
    for name, option in OPTIONS.items():
        value = flags.get(name)
        if value is not None and value != ():
            if name == "env":
                value = [_with_value(entry) for entry in value]
            keywords[name] = option.parse(value, option.flag)
    for warning in secret_warnings(keywords.get("env", {})):
        say(warning)
    return keywords


def _with_value(entry: str) -> str:
    """Only a flag may name one of the host's variables: a keyword may come from far away."""
    if "=" in entry:
        return entry
    if entry not in os.environ:
        raise ConfigError(f"--env {entry[:60]} names a variable that is not set; use NAME=VALUE")
    return f"{entry}={os.environ[entry]}"
