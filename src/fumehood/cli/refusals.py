"""Says what the firewall refused, and which flag would permit it. The code chose these names."""

import contextlib
import shlex
from collections.abc import Collection, Iterable, Mapping

from fumehood.attempts import Entry
from fumehood.cli.terminal import say
from fumehood.errors import ConfigError
from fumehood.firewall import presets
from fumehood.firewall.policy import Policy
from fumehood.options import Options, network_hosts, network_rules
from fumehood.options.network_hosts import authority
from fumehood.result import Attempt

_MOST_LINES = 5
_LONGEST = 300
_LIMITS = {"max_upload": "--max-upload", "max_connections": "--max-connections"}


def report(
    entries: Iterable[Entry], options: Options, *, failed: bool, declined: Collection[str] = ()
) -> None:
    """A name that was only looked up is no refusal, but may explain a run that `failed`."""
    deny = [rule for rule in options.deny if not rule.startswith("@")]
    refused = {
        entry.rule or entry.reason: entry
        for entry in entries
        if not entry.allowed and (failed or not entry.stand_in) and entry.rule not in declined
    }
    for entry in list(refused.values())[:_MOST_LINES]:
        say(_line(entry, deny, options.env))
    if len(refused) > _MOST_LINES:
        say(f"and {len(refused) - _MOST_LINES} more were refused; --json lists them")


def report_attempts(attempts: Iterable[Attempt], options: Options, name: str | None) -> None:
    """For a sandbox whose log another process has. No flag changes the rules of a named one."""
    entries = [Entry(it.host, it.port, False, it.reason) for it in attempts if not it.allowed]
    for entry in entries if name is None else ():
        if entry.reason == f"no rule allows {authority(entry.host, entry.port or None)}":
            entry.rule = Policy([]).connection(entry.host, entry.port or 443).rule
    report(entries, options, failed=True)
    if entries and name:
        say(f"{name} keeps its rules; make another from a snapshot of it, with --allow")


def flags_for(rules: Iterable[str]) -> str:
    return " ".join(f"--allow {shlex.quote(rule)}" for rule in rules)


def is_plain(rule: str) -> bool:
    """Whether `rule` is short enough to read, and `--allow` would take it for just what it says."""
    if len(rule) > _LONGEST or not rule.isascii() or "*" in rule or rule.startswith(("@", "-")):
        return False
    try:
        return network_rules.split(rule) == [rule] and network_rules.spell(rule) == rule
    except ValueError:
        return False


def closed_kind(rule: str) -> str | None:
    """Such as "a private", if `rule` names addresses that are closed until named."""
    parsed = network_rules.parse(rule)
    if parsed.host == "localhost":
        return "a loopback"
    closed = network_hosts.closed_block(parsed.range.network_address) if parsed.range else None
    return closed[1] if closed else None


def _preset_for(host: str, env: Mapping[str, str]) -> str | None:
    """An index's host alone is too little: its files may be on another, and pip needs a prefix."""
    # Asking npm for its registry starts Node, so only a likely name is worth it.
    for preset in ("@pip", "@npm") if "npm" in host else ("@pip",):
        with contextlib.suppress(ConfigError):
            rules = presets.expand([preset], env).rules
            if host in (network_rules.parse(rule).host for rule in rules):
                return preset
    return None


def _line(entry: Entry, deny: list[str], env: Mapping[str, str]) -> str:
    reason = entry.reason[:_LONGEST] + "..." * (len(entry.reason) > _LONGEST)
    rule = entry.rule
    if entry.stand_in and is_plain(entry.host):
        return f"{reason}: {flags_for([entry.host + ':PORT'])}"
    if not rule or not is_plain(rule):
        flags = [flag for name, flag in _LIMITS.items() if f"the {name} limit" in entry.reason]
        return f"refused: {reason}" + "".join(f"; raise it with {flag}" for flag in flags)
    # A sandbox with no `allow` has no firewall, so nothing has looked at `deny` yet.
    verdict = Policy(["*"], deny).connection(entry.host, entry.port or 443)
    if not verdict.allowed:
        return f"refused: {verdict.reason}"
    what = authority(entry.host, entry.port) if entry.port else entry.host
    if kind := closed_kind(rule):
        return f"refused {what}, {kind} address; if you mean to open it, add {flags_for([rule])}"
    if " " not in rule and (preset := _preset_for(entry.host, env)):
        return f"refused {what}, a package index; to install from it, add {flags_for([preset])}"
    ports = "" if entry.port else " (with :PORT, unless it is 80 or 443)"
    return f"refused {rule if ' ' in rule else what}; to permit it, add {flags_for([rule])}{ports}"
