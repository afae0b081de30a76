"""`fumehood completion`, and the answers that a shell gets at Tab."""

import contextlib
import re
import threading
from collections.abc import Callable, Iterable

import click
from click.shell_completion import CompletionItem, get_completion_class

from fumehood.cli.naming import PLACE, Site

VARIABLE = "_FUMEHOOD_COMPLETE"
_PATIENCE_SECONDS = 5.0


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"], case_sensitive=False))
@click.pass_context
def command(context: click.Context, shell: str) -> None:
    """Print the script that completes commands, flags and the names of sandboxes and snapshots.

    \b
      ~/.bashrc:                  eval "$(fumehood completion bash)"
      ~/.zshrc, after compinit:   eval "$(fumehood completion zsh)"
      ~/.config/fish/config.fish: fumehood completion fish | source
    """
    kind = get_completion_class(shell)
    assert kind
    click.echo(kind(context.find_root().command, {}, "fumehood", VARIABLE).source())


def sandboxes(context: click.Context, begun: str) -> list[CompletionItem]:
    return _offer(context, begun, lambda site: [it.name for it in site.sandboxes()])


def snapshots(context: click.Context, begun: str) -> list[CompletionItem]:
    from fumehood.cli.snapshot import listed

    return _offer(context, begun, lambda site: [it.name or it.id for it in listed(site)])


def paths(context: click.Context, begun: str) -> list[CompletionItem]:
    """A shell offers our words or its own files, never both."""
    names = sandboxes(context, begun) if re.fullmatch(r"\w[\w.-]*", begun) else []
    return [CompletionItem(f"{it.value}:") for it in names] or [CompletionItem(begun, type="file")]


def _offer(
    context: click.Context, begun: str, find: Callable[[Site], Iterable[str]]
) -> list[CompletionItem]:
    """A fault or a silent server gives no words: neither may spoil the line being typed."""
    flags = {name: context.params.get(name) for name in ("config", *PLACE)}
    found: list[str] = []

    def look() -> None:
        with contextlib.suppress(Exception):
            found.extend(find(Site(flags)))

    looking = threading.Thread(target=look, daemon=True)
    looking.start()
    looking.join(_PATIENCE_SECONDS)
    taken = context.params.get("names") or context.params.get("snapshots") or ()
    # The shell puts a word on the line as it is, and a server could send any.
    plain = (it for it in found if re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*", it))
    return [CompletionItem(it) for it in plain if it.startswith(begun) and it not in taken]
