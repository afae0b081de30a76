"""Whether a network rule fits under a key's. This only refuses early, and by name.

What a sandbox reaches is decided by `fumehood.firewall.policy`, for each connection.
"""

from collections.abc import Collection

from fumehood.firewall.policy import WEB_PORTS
from fumehood.options import network_hosts, network_rules
from fumehood.options.network_rules import ANY, Rule


def fits(text: str, ceiling: Collection[str]) -> bool:
    """Both are as `network_rules.spell` gives them."""
    if text in ceiling or text.startswith("@"):
        return text in ceiling or ANY in ceiling
    rule = network_rules.parse(text)
    above = [network_rules.parse(it) for it in ceiling if not it.startswith("@")]
    ports = [port for it in above if _holds_host(it, rule) for port in _ports(it)]
    return ANY in ports or set(_ports(rule)) <= set(ports)


def _holds_host(above: Rule, rule: Rule) -> bool:
    if above.host == rule.host:
        return True
    if rule.range is None:
        if above.host == ANY:
            return rule.host != "localhost"
        return above.host.startswith("*.") and rule.host.endswith(above.host[1:])
    closed = network_hosts.closed_block(rule.range.network_address)
    widest = closed[0].prefixlen if closed and rule.range.prefixlen >= closed[0].prefixlen else 0
    if above.range is None:
        return above.host == ANY and not widest
    holds = rule.range[0] in above.range and rule.range[-1] in above.range
    return holds and above.range.prefixlen >= widest


def _ports(rule: Rule) -> tuple[int | str, ...]:
    if rule.port is None:
        return (ANY,) if rule.host == ANY else WEB_PORTS
    return (rule.port,)
