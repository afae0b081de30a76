"""`fumehood stats`: what named sandboxes use."""

from __future__ import annotations

import contextlib
import os
import time
from typing import Any

import click

from fumehood import Sandbox
from fumehood.cli import naming, terminal
from fumehood.cli.filters import Filters, filter_flags
from fumehood.cli.flags import completer, json_flag
from fumehood.cli.terminal import write_all
from fumehood.errors import SandboxGone
from fumehood.ops.sandbox import Stats

_HEADING = ("NAME", "STATE", "CPU", "CPU TIME", "MEMORY", "DISK", "PROCESSES")
_EVERY_SECONDS = 2.0
_APART_SECONDS = 0.5
_MOST_HELD = 16  # A server bounds the sessions of a key.
_CLEAR = b"\x1b[H\x1b[J"

Sample = dict[str, Any]


@naming.place_flags
@click.command("stats")
@click.argument("names", nargs=-1, metavar="[NAME]...", shell_complete=completer("sandboxes"))
@click.option("--no-stream", is_flag=True, help="Print once, even on a terminal.")
@filter_flags
@json_flag
def command(names: tuple[str, ...], no_stream: bool, as_json: bool, **flags: Any) -> int:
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
            naming.print_lines(terminal.table(_HEADING, map(meter.row, samples)))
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
                if must_exist or not naming.is_missing(error):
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
