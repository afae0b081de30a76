"""`fumehood ls`, `inspect` and `stats`, and the filters that choose among named sandboxes."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterable
from functools import cache
from typing import TYPE_CHECKING, Any

import click

from fumehood.cli import naming, terminal
from fumehood.cli.flags import completer, json_flag
from fumehood.cli.naming import Site, place_flags, print_json, print_lines
from fumehood.cli.terminal import say, write_all
from fumehood.client.background import call
from fumehood.errors import ConfigError, SandboxGone
from fumehood.ops.sandbox import Stats
from fumehood.options.values import quoted
from fumehood.rpc.messages import Describe, is_missing

if TYPE_CHECKING:
    from fumehood import Sandbox
    from fumehood.rpc.messages import SandboxInfo


_STATES = ("running", "paused", "stopped")
_DOCKER_WORDS = {"status": "state", "exited": "stopped"}

_HEADING = ("NAME", "STATE", "BACKEND", "CREATED", "LABELS")

_STATS_HEADING = ("NAME", "STATE", "CPU", "CPU TIME", "MEMORY", "DISK", "PROCESSES")
_EVERY_SECONDS = 2.0
_APART_SECONDS = 0.5
_MOST_HELD = 16  # A server bounds the sessions of a key.
_CLEAR = b"\x1b[H\x1b[J"

Sample = dict[str, Any]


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


@place_flags
@click.command("ls")
@click.option("-a", "--all", "everything", is_flag=True, help="List the stopped ones too.")
@click.option("-q", "--quiet", is_flag=True, help="Print only their names.")
@filter_flags
@json_flag
def ls(everything: bool, quiet: bool, as_json: bool, **flags: Any) -> None:
    """List the named sandboxes that are running or paused, oldest first.

    \b
      fumehood ls -a --label team=search
      fumehood rm $(fumehood ls -q --filter state=stopped)
    """
    filters = Filters(flags["filters"], flags["label"])
    found = filters.chosen(Site(flags))
    shown = [it for it in found if everything or filters.states or it.state != "stopped"]
    if as_json:
        print_json([it.name if quiet else vars(it) for it in shown])
    elif quiet:
        print_lines(it.name for it in shown)
    else:
        rows = (
            (
                it.name,
                it.state,
                it.backend,
                terminal.when(it.created),
                ",".join(f"{name}={text}" for name, text in it.labels.items()),
            )
            for it in shown
        )
        print_lines(terminal.table(_HEADING, rows))
        if len(shown) < len(found) and os.isatty(1):
            say(f"and {len(found) - len(shown)} stopped; -a lists them")


@naming.place_flags
@click.command("inspect")
@naming.names_argument
@click.option("--json", is_flag=True, expose_value=False, help="It is JSON in any case.")
def inspect(names: tuple[str, ...], **flags: Any) -> int:
    """Print a JSON list, with each sandbox's state, labels and options. No secret is among them."""
    site, found = naming.Site(flags), []

    @cache
    def listed() -> dict[str, dict[str, Any]]:
        return {it.name: vars(it) for it in site.sandboxes()}

    def from_server(name: str) -> dict[str, Any]:
        if name not in listed():
            raise naming.missing(name)
        with site.attach(name) as box:
            from fumehood.client.handle import Handle  # Listing this machine's does without it.

            proxy = Handle.of(box).proxy
            assert proxy
            described = call(proxy.perform(Describe()))
        return listed()[name] | {"options": described.options["options"]}

    def describe(name: str) -> None:
        found.append(from_server(name) if site.is_far else site.record(name).as_json())

    exit_code = naming.each(naming.checked(names), describe)
    naming.print_json(found, indent=2)
    return exit_code


@naming.place_flags
@click.command("stats")
@click.argument("names", nargs=-1, metavar="[NAME]...", shell_complete=completer("sandboxes"))
@click.option("--no-stream", is_flag=True, help="Print once, even on a terminal.")
@filter_flags
@json_flag
def stats(names: tuple[str, ...], no_stream: bool, as_json: bool, **flags: Any) -> int:
    """Show the CPU, memory, disk and processes of each sandbox, or of all that are not stopped.

    On a terminal it is drawn again every two seconds, until Ctrl-C. Watching does not keep a
    sandbox from idling.
    """
    if names and (flags["filters"] or flags["label"]):
        raise click.UsageError("Give names or filters, not both.")
    site, given = naming.Site(flags), naming.checked(names)
    filters = Filters(flags["filters"], flags["label"])
    is_live = os.isatty(1) and not (no_stream or as_json)
    with contextlib.closing(_Meter(site)) as meter:
        while True:
            wanted = given or [it.name for it in filters.chosen(site) if it.state != "stopped"]
            exit_code, samples = meter.read(wanted, must_exist=bool(given))
            if as_json:
                naming.print_json(samples)
                return exit_code
            if samples and not (exit_code or is_live):
                time.sleep(_APART_SECONDS)
                exit_code, samples = meter.read(wanted, must_exist=bool(given))
            if is_live and not exit_code:
                write_all(1, _CLEAR)
            naming.print_lines(terminal.table(_STATS_HEADING, map(meter.row, samples)))
            if exit_code or not is_live:
                return exit_code
            time.sleep(_EVERY_SECONDS)


class _Meter:
    """Stays attached between readings, and works out the share of a core from two of them."""

    def __init__(self, site: naming.Site) -> None:
        self._site = site
        self._held: dict[str, Sandbox] = {}
        self._last: dict[str, tuple[float, float]] = {}
        self._shares: dict[str, float] = {}

    def read(self, names: list[str], *, must_exist: bool) -> tuple[int, list[Sample]]:
        for name in self._held.keys() - set(names):
            self._held.pop(name).close()
        samples = []

        def add(name: str) -> None:
            try:
                samples.append(self._sample(name))
            except SandboxGone as error:
                if must_exist or not is_missing(error):
                    raise

        return naming.each(names, add), samples

    def row(self, sample: Sample) -> tuple[str, ...]:
        share, seconds = self._shares.get(sample["name"]), sample["cpu_time"]
        return (
            sample["name"],
            sample["state"],
            "-" if share is None else f"{share:.0%}",
            "-" if seconds is None else f"{seconds:.2f} s",
            f"{terminal.size(sample['memory'])} / {terminal.size(sample['memory_limit'])}",
            f"{terminal.size(sample['disk'])} / {terminal.size(sample['disk_limit'])}",
            "-" if sample["processes"] is None else str(sample["processes"]),
        )

    def close(self) -> None:
        while self._held:
            self._held.popitem()[1].close()

    def _sample(self, name: str) -> Sample:
        box = self._held.pop(name, None) or self._site.attach(name)
        try:
            stats = Stats()
            with contextlib.suppress(SandboxGone):  # A stopped one uses nothing.
                stats = box.stats()
            self._note(name, stats.cpu_time)
            limits = {"memory_limit": box.options.memory, "disk_limit": box.options.disk}
            return naming.state_of(box) | vars(stats) | limits
        finally:
            if box.state != "gone" and len(self._held) < _MOST_HELD:
                self._held[name] = box
            else:
                box.close()

    def _note(self, name: str, cpu_time: float | None) -> None:
        now, last = time.monotonic(), self._last.pop(name, None)
        self._shares.pop(name, None)
        if cpu_time is not None:
            self._last[name] = (now, cpu_time)
            if last and cpu_time >= last[1]:
                self._shares[name] = (cpu_time - last[1]) / (now - last[0])
