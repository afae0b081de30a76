"""`fumehood doctor`: try each protection on each back end, and say how to close any gap."""

from __future__ import annotations

import dataclasses
import json
from typing import TYPE_CHECKING, Any

import click

from fumehood.cli.doctor.examine import examine_all
from fumehood.cli.flags import json_flag, keywords_from, sandbox_flags
from fumehood.cli.terminal import printable
from fumehood.options import resolve

if TYPE_CHECKING:
    from fumehood.cli.doctor.examine import Report

_STATES = {"holds": ("holds", "green"), "gap": ("GAP", "bold red"), "unproven": ("?", "yellow")}


@sandbox_flags("backend", "runtime", "image", "kernel", "accelerator")
@click.command("doctor")
@json_flag
def command(as_json: bool, **flags: Any) -> int:
    """Start a sandbox on each back end that there is, and try each protection from inside.

    The probes aim only at a file, a process and a loopback port that the doctor makes itself.
    It builds and fetches nothing, and says what a back end would need first.
    The exit code is 1 if there is a gap, or if no back end works.
    """
    reports = []
    for report in examine_all(resolve(keywords_from(flags))):
        reports.append(report)
        if not as_json:
            _show(report)
    working = [report.name for report in reports if report.error is None]
    gaps = [
        f"{name} on {report.name}"
        for report in reports
        for name, check in report.protections.items()
        if check.state == "gap"
    ]
    ok = bool(working) and not gaps
    if as_json:
        click.echo(json.dumps({"ok": ok, "backends": [*map(dataclasses.asdict, reports)]}))
    elif ok:
        states = {check.state for report in reports for check in report.protections.values()}
        caveat = ", but those marked ? are unproven" if "unproven" in states else ""
        click.echo(printable(f"No gap found on {', '.join(working)}{caveat}."))
    else:
        click.echo(printable(f"Gaps: {', '.join(gaps)}." if gaps else "No back end works here."))
    return 0 if ok else 1


def _show(report: Report) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = max(console.width, 160)

    def note(label: str, style: str, text: str) -> None:
        console.print(Text.assemble((printable(label), style), printable(text)), soft_wrap=True)

    facts = [report.engine, report.isolation and f"{report.isolation} isolation"]
    facts += [report.fingerprint and f"fingerprint {report.fingerprint}"]
    facts += [report.error and f"not available: {report.error}"]
    note(f"{report.name}: ", "bold", ", ".join(filter(None, facts)))
    if report.protections:
        table = Table("Protection", "State", "Seen", "By", box=None)
        table.columns[0].no_wrap = table.columns[1].no_wrap = True
        for name, check in report.protections.items():
            table.add_row(
                name, Text(*_STATES[check.state]), printable(check.seen), printable(check.by)
            )
        console.print(table)
    remedies: dict[str, list[str]] = {}
    for name, check in report.protections.items():
        if check.remedy:
            remedies.setdefault(check.remedy, []).append(name)
    for remedy, names in remedies.items():
        note(f"Remedy for {', '.join(names)}: ", "yellow", remedy)
    for line in report.advice:
        note("Warning: ", "yellow", line)
    console.print()
