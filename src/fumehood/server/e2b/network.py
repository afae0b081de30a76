"""E2B's network settings, as our rules. It does no I/O.

E2B lets everything out by default, and its allow wins over its deny. Here "everything" is the
key's ceiling.
"""

import ipaddress
from collections.abc import Iterator, Mapping
from typing import Any

from fumehood.errors import ConfigError
from fumehood.options import network_rules, parse_option
from fumehood.options.network_credentials import Credential
from fumehood.options.network_hosts import Range
from fumehood.options.values import quoted
from fumehood.server import bodies, policy
from fumehood.server.e2b.access import not_served

_EVERYTHING = "0.0.0.0/0"
_MOST_RULES = 256
_FIELDS: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("allowOut", "denyOut", "dnsServers", "httpsPorts"), list),
    **dict.fromkeys(("allowPublicTraffic", "exposeLocalhostPorts", "allow_internet_access"), bool),
    **dict.fromkeys(("rules", "egressProxy"), dict),
    "maskRequestHost": str,
}
_UNSERVED = {
    "allowPublicTraffic": "a port always needs the traffic token, or a signed preview link",
    "dnsServers": "the server looks names up itself",
    "egressProxy": "the server's firewall is the only way out",
    "httpsPorts": "serve plain HTTP inside",
    "maskRequestHost": "have the program accept any Host",
}


def translate(asked: dict[str, Any], ceiling: tuple[str, ...]) -> dict[str, Any]:
    """`allow`, `deny` and `credentials`, for the key's policy to vet."""
    asked = bodies.check_fields(asked, **_FIELDS)
    for name, remedy in _UNSERVED.items():
        if asked.get(name):
            raise not_served(f"the network setting {name}", f"{remedy}, so leave it out")
    allowed, denied = _rules(asked, "allowOut"), _rules(asked, "denyOut")
    is_shut = asked.get("allow_internet_access") is False or _EVERYTHING in denied
    allow = [] if is_shut else list(ceiling)
    for rule in allowed:
        allow += ceiling if rule == _EVERYTHING else _widened(rule, ceiling)
    spared = [it for rule in allowed if (it := network_rules.parse(rule).range)]
    deny: list[str] = []
    for rule in () if is_shut else denied:
        deny += _without(rule, spared)
        if len(deny) > 2 * _MOST_RULES:
            raise ConfigError(f"allowOut cuts denyOut into too many parts; deny {_EVERYTHING}")
    return {
        "allow": list(dict.fromkeys(allow)),
        "deny": deny,
        "credentials": list(_credentials(asked.get("rules", {}))),
    }


def to_keep(asked: Mapping[str, Any]) -> dict[str, Any]:
    """What `get_info` gives back. A header's value is a secret, and is never stored."""
    kept = ("allowOut", "denyOut", "allow_internet_access")
    return {name: asked[name] for name in kept if asked.get(name) is not None}


def _rules(asked: Mapping[str, Any], name: str) -> list[str]:
    found = asked.get(name, [])
    if len(found) > _MOST_RULES or not all(isinstance(it, str) for it in found):
        raise ConfigError(f"{name} must list up to {_MOST_RULES} addresses, ranges or names")
    spelled = parse_option("allow" if name == "allowOut" else "deny", found)
    if presets := [it for it in spelled if it.startswith("@")]:
        raise ConfigError(f"{name} cannot hold {presets[0]}; give addresses, ranges or names")
    return list(spelled)


def _widened(text: str, ceiling: tuple[str, ...]) -> list[str]:
    """To E2B an address means all of its ports. The key may have only some of them."""
    rule = network_rules.parse(text)
    if rule.port is not None or rule.is_request_rule:
        return [text]
    whole = str(network_rules.Rule(rule.host, network_rules.ANY, range=rule.range))
    if rule.range and policy.fits(whole, ceiling):
        return [whole]
    return [text] if policy.fits(text, ceiling) else _below(whole, ceiling) or [text]


def _below(whole: str, ceiling: tuple[str, ...]) -> list[str]:
    return [it for it in ceiling if not it.startswith("@") and policy.fits(it, [whole])]


def _without(text: str, spared: list[Range]) -> list[str]:
    """A rule of denyOut, less the ranges that allowOut names."""
    rule = network_rules.parse(text)
    if rule.range is None or rule.port is not None:
        return [text]
    left: list[Any] = [rule.range]
    for hole in ipaddress.collapse_addresses(  # type: ignore[type-var]
        it for it in spared if it.version == rule.range.version
    ):
        cut = [it for it in left if it.overlaps(hole)]
        left = [it for it in left if not it.overlaps(hole)]
        left += [rest for it in cut if it.supernet_of(hole) for rest in it.address_exclude(hole)]
        if len(left) > _MOST_RULES:
            raise ConfigError(f"allowOut cuts {text} into too many parts; deny {_EVERYTHING}")
    return list(map(str, left))


def _credentials(transforms: Mapping[str, Any]) -> Iterator[Credential]:
    """E2B's `rules` add headers on the way out, which is what our credentials do."""
    count = 0
    for host, entries in transforms.items():
        if not isinstance(entries, list) or not all(isinstance(it, dict) for it in entries):
            raise ConfigError(f"the rules for {quoted(host)} must be a list of objects")
        for entry in entries:
            transform = bodies.check_fields(entry, transform=dict).get("transform", {})
            headers = bodies.check_fields(transform, headers=dict).get("headers", {})
            for header, value in headers.items():
                if (count := count + 1) > _MOST_RULES or not isinstance(value, str):
                    raise ConfigError(f"rules may set {_MOST_RULES} headers, each to text")
                if "${e2b." in value:
                    raise not_served("E2B's secrets or identities", "give the header's value")
                yield Credential(host, header, value)
