"""`--filter` and `--label`, which choose among named sandboxes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import click

from fumehood.errors import ConfigError
from fumehood.options.values import quoted

if TYPE_CHECKING:
    from fumehood.cli.naming import Site
    from fumehood.rpc.messages import SandboxInfo

_STATES = ("running", "paused", "stopped")
_DOCKER_WORDS = {"status": "state", "exited": "stopped"}


def filter_flags(callback: Callable[..., Any]) -> Callable[..., Any]:
    by_label = click.option(
        "-l", "--label", multiple=True, metavar="NAME[=VALUE]", help="Short for --filter label=..."
    )
    by_anything = click.option(
        "-f",
        "--filter",
        "filters",
        multiple=True,
        metavar="KEY=VALUE",
        help="Only those with this label=NAME[=VALUE], state=, backend= or part of a name=.",
    )
    return by_anything(by_label(callback))


class Filters:
    """As in Docker, every label must match, and one of the values given for each other key."""

    def __init__(self, filters: Iterable[str], labels: Iterable[str]) -> None:
        self.states: set[str] = set()
        self._labels: list[tuple[str, str | None]] = []
        self._names: set[str] = set()
        self._backends: set[str] = set()
        for text in (*filters, *(f"label={label}" for label in labels)):
            self._add(text)

    def chosen(self, site: Site) -> list[SandboxInfo]:
        return list(filter(self._matches, site.sandboxes(dict(self._labels) or None)))

    def _add(self, text: str) -> None:
        key, _, value = text.partition("=")
        key, word = key.strip().lower(), value.strip().lower()
        key = _DOCKER_WORDS.get(key, key)
        if key == "label" and value.partition("=")[0]:
            name, has_value, wanted = value.partition("=")
            self._labels.append((name, wanted if has_value else None))
        elif key == "state" and _DOCKER_WORDS.get(word, word) in _STATES:
            self.states.add(_DOCKER_WORDS.get(word, word))
        elif key == "name" and value:
            self._names.add(value)
        elif key == "backend" and word:
            self._backends.add(word)
        else:
            raise ConfigError(
                f"cannot filter by {quoted(text)}; use label=NAME[=VALUE], name=PART, backend=NAME"
                f" or state={'|'.join(_STATES)}"
            )

    def _matches(self, it: SandboxInfo) -> bool:
        return (
            (not self.states or it.state in self.states)
            and (not self._backends or it.backend in self._backends)
            and (not self._names or any(part in it.name for part in self._names))
            and all(
                name in it.labels and wanted in (None, it.labels[name])
                for name, wanted in self._labels
            )
        )
