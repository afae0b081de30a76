"""`fumehood logs`: a named sandbox's starts and stops, and what its set-up and services wrote."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import re
import time
from collections.abc import Callable, Iterator
from typing import Any

import click

from fumehood.cli import naming
from fumehood.cli.terminal import escaped, printable, write_all
from fumehood.errors import ConfigError, SandboxGone
from fumehood.options import values
from fumehood.store import LogEntry, default_folder, read_log

Look = Callable[[], tuple[bool, list[LogEntry]]]
"""Whether more may come, and all of the log. They are read in that order, so none is missed."""

_POLL_SECONDS = 0.25
_SERVER_POLL_SECONDS = 1.0
_COLOUR = re.compile(r"\x1b\[[0-9;:]{0,64}m")


@naming.place_flags
@click.command("logs")
@naming.name_argument
@click.option("-f", "--follow", is_flag=True, help="Go on until the sandbox stops.")
@click.option("-n", "--tail", default="all", metavar="N", help="Begin with the last N lines.")
@click.option("-t", "--timestamps", is_flag=True, help="Show when each line was written, in UTC.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object for each line.")
def command(
    name: str, follow: bool, tail: str, timestamps: bool, as_json: bool, **flags: Any
) -> int:
    """Show the starts and stops of NAME, and the output of its --setup and --service commands.

    The output of `run`, `exec` and `shell` goes to their caller, and is not kept.
    """
    try:
        count = None if tail.strip().lower() == "all" else values.count(0, 1 << 40)(tail)
    except ValueError:
        raise ConfigError(f"--tail must be a count or all, not {values.quoted(tail)}") from None
    site = naming.Site(flags)

    def show(lines: list[LogEntry]) -> None:
        texts = (json.dumps(vars(it)) if as_json else _for_a_person(it, timestamps) for it in lines)
        write_all(1, "".join(f"{text}\n" for text in texts).encode())

    def read(name: str) -> None:
        with _looking(site, name) as look:
            is_live, entries = look()
            lines = _lines(entries)
            show(lines if count is None else lines[max(0, len(lines) - count) :])
            last = entries[-1] if entries else None
            while follow and is_live:
                time.sleep(_SERVER_POLL_SECONDS if site.is_far else _POLL_SECONDS)
                is_live, entries = look()
                if new := _after(last, entries):
                    show(_lines(new))
                    last = new[-1]

    return naming.each(naming.checked([name]), read)


@contextlib.contextmanager
def _looking(site: naming.Site, name: str) -> Iterator[Look]:
    if site.is_far:
        with site.attach(name) as box:
            yield lambda: (box.alive, box.logs())
        return
    id = site.record(name).id

    def look() -> tuple[bool, list[LogEntry]]:
        try:
            record = site.record(name)
        except SandboxGone:
            return False, []
        return record.id == id and record.state != "stopped", read_log(default_folder(), id)

    yield look


def _after(last: LogEntry | None, entries: list[LogEntry]) -> list[LogEntry]:
    """By place if it can be, since a clock may be set back. A full log drops its older half."""
    for index in reversed(range(len(entries))):
        if entries[index] == last:
            return entries[index + 1 :]
    return [entry for entry in entries if last is None or entry.time > last.time]


def _lines(entries: list[LogEntry]) -> list[LogEntry]:
    """An entry for each line, with no line end. A line that came in parts is joined."""
    lines: list[LogEntry] = []
    unfinished: dict[str, int] = {}
    for entry in entries:
        *whole, rest = entry.text.split("\n")
        for text in (*whole, rest) if rest else whole:
            if (index := unfinished.pop(entry.source, None)) is None:
                index = len(lines)
                lines.append(dataclasses.replace(entry, text=text))
            else:
                lines[index] = dataclasses.replace(lines[index], text=lines[index].text + text)
        if rest:
            assert index is not None
            unfinished[entry.source] = index
    return lines


def _for_a_person(line: LogEntry, timestamps: bool) -> str:
    """No control character is left, so a service cannot write over the name of its source."""
    text = escaped(_COLOUR.sub("", line.text).removesuffix("\r"))
    moment = time.strftime("%Y-%m-%dT%H:%M:%SZ ", time.gmtime(line.time)) if timestamps else ""
    return f"{moment}{printable(line.source):8} | {text}"
