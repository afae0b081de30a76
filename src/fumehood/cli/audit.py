"""`fumehood audit`: filter, show and verify a log. All that is in one is treated as hostile."""

import collections
import dataclasses
import json
import sys
import time
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any

import click

from fumehood import audit
from fumehood.audit import chain
from fumehood.cli.flags import json_flag
from fumehood.cli.terminal import say
from fumehood.options import resolve, values

Record = dict[str, Any]

_TYPES = [kind.type for name in audit.__all__ if hasattr(kind := getattr(audit, name), "type")]
_PLUMBING = ("v", "seq", "prev", "hash", "torn", "time", "type", "sandbox")
_DIGESTS = ("code_sha256", "sha256", "policy")
_LONGEST_SHOWN = 100


@click.command("audit")
@click.argument("words", nargs=-1, metavar="[show|verify] [FILE]")
@click.option("--type", "types", multiple=True, metavar="TYPE", help="Such as run, or denied.")
@click.option("--tenant", metavar="NAME", help="Only this tenant's records.")
@click.option("--sandbox", metavar="ID", help="Only those of a sandbox whose id starts so.")
@click.option("--since", metavar="TIME", help="From this long ago (2h), or this ISO 8601 time.")
@click.option("--until", metavar="TIME", help="Up to then.")
@click.option("--failed", is_flag=True, help="Only denials, and runs and calls that failed.")
@click.option("-n", "--tail", type=click.IntRange(0, 10**9), metavar="N", help="Only the last N.")
@click.option("--full", is_flag=True, help="Shorten no digest or text.")
@click.option("--verify", is_flag=True, help="The same as the word verify.")
@click.option("--head", metavar="HASH", help="Verify, and require this record to be there.")
@click.option("--config", metavar="FILE", help="Find the log's path in this TOML file.")
@json_flag
def command(
    words: tuple[str, ...],
    verify: bool,
    head: str | None,
    config: str | None,
    tail: int | None,
    full: bool,
    as_json: bool,
    **filters: Any,
) -> int:
    """Show the records of FILE, or verify their chain. FILE is by default the `audit` option's.

    verify exits with 1 if a record has been changed, moved, added or removed.
    """
    verb, files = (words[0], words[1:]) if words[:1] in (("show",), ("verify",)) else ("", words)
    if len(files) > 1:
        raise click.UsageError("Give show or verify, and then one file.")
    path = files[0] if files else resolve({"config": config}).audit
    if path is None:
        raise click.UsageError("Name the log's file, or set FUMEHOOD_AUDIT.")
    if verify or verb == "verify" or head is not None:
        if tail is not None or any(filters.values()):
            raise click.UsageError("verify checks the whole log, and takes no filter.")
        return _verify(path, head, as_json)
    records: Iterable[Record] = _matching(_records(path), **filters)
    for record in records if tail is None else collections.deque(records, tail):
        sys.stdout.write((_as_json(record) if as_json else _line(record, full)) + "\n")
    sys.stdout.flush()
    return 0


def _verify(path: str, head: str | None, as_json: bool) -> int:
    verdict = audit.verify(path, head)
    if as_json:
        click.echo(json.dumps({"ok": verdict.ok, **dataclasses.asdict(verdict)}))
    elif not verdict.ok:
        click.echo(f"BROKEN: {verdict.problem} (records that hold: {verdict.records})")
    else:
        if verdict.torn:
            say(f"torn lines, each a record lost: {', '.join(map(str, verdict.torn[:20]))}")
        count = f"{verdict.records} record{'s' * (verdict.records != 1)}"
        click.echo(f"ok: {count}, head {verdict.head or 'none'}")
    return 0 if verdict.ok else 1


def _records(path: str) -> Iterator[Record]:
    first = skipped = 0
    for number, _, record in chain.numbered(path):
        if record:
            yield record
        else:
            first, skipped = first or number, skipped + 1
    if skipped:
        say(f"lines that are not records: {skipped}, from line {first}; see fumehood audit verify")


def _matching(
    records: Iterable[Record],
    types: tuple[str, ...],
    tenant: str | None,
    sandbox: str | None,
    since: str | None,
    until: str | None,
    failed: bool,
) -> Iterator[Record]:
    wanted = [kind for word in ",".join(types).split(",") if word for kind in _types(word)]
    earliest, latest = _moment(since, "--since"), _moment(until, "--until")
    for record in records:
        if (
            (not wanted or record.get("type") in wanted)
            and (tenant is None or record.get("tenant") == tenant)
            and str(record.get("sandbox", "")).startswith((sandbox or "").lower())
            and (earliest is None or _time(record) >= earliest)
            and (latest is None or _time(record) <= latest)
            and (not failed or _has_failed(record))
        ):
            yield record


def _types(word: str) -> list[str]:
    name = word.strip().lower()
    if found := [kind for kind in _TYPES if name in (kind, kind.partition(".")[0])]:
        return found
    raise click.UsageError(f"--type takes {', '.join(_TYPES)}, not {values.quoted(word)}.")


def _moment(text: str | None, flag: str) -> float | None:
    if text is None:
        return None
    try:
        try:
            return datetime.fromisoformat(text.strip().upper()).timestamp()
        except ValueError:
            return time.time() - (values.duration(text) or time.time())
    except (ValueError, OverflowError):
        raise click.UsageError(
            f"{flag} takes a time such as 2h or 2026-01-31T09:00Z, not {values.quoted(text)}."
        ) from None


def _time(record: Record) -> float:
    try:
        return datetime.fromisoformat(record["time"]).timestamp()
    except (KeyError, TypeError, ValueError, OverflowError):
        return 0.0


def _has_failed(record: Record) -> bool:
    return record.get("type") == "denied" or record.get("ok") is False or "failure" in record


def _as_json(value: object) -> str:
    """Printable ASCII only."""
    return json.dumps(value, separators=(",", ":")).replace("\x7f", "\\u007f")


def _line(record: Record, full: bool) -> str:
    when, sandbox = str(record.get("time", "-")), str(record.get("sandbox", "-"))
    if not full:
        when, sandbox = when[:19] + "Z", sandbox[:8]
    words = [_word(when), f"{_word(sandbox):8}", f"{_word(record.get('type')):15}"]
    for name, value in record.items():
        if name in _PLUMBING or (value in ("", []) and not full):
            continue
        if isinstance(value, str) and not full:
            if name in _DIGESTS:
                value = value[:12]
            elif len(value) > _LONGEST_SHOWN:
                value = value[:_LONGEST_SHOWN] + "..."
        words.append(f"{_word(name)}={_word(value)}")
    return " ".join(words)


def _word(value: object) -> str:
    """Text is quoted unless it is plain, so that it can pass for neither a field nor a line."""
    text = _as_json(value)
    is_plain = isinstance(value, str) and value and not set(text[1:-1]) & set(' ="\\')
    return text[1:-1] if is_plain else text
