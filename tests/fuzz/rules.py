"""Network rules, and what they decide. The input is lines of `allow`, `deny`, and a host."""

import contextlib
import ipaddress
import socket

from fuzz._inputs import assert_one_line

from fumehood import ConfigError
from fumehood.firewall.policy import Policy
from fumehood.options import network_rules, parse_option
from fumehood.options.network_hosts import address_of, canonical_host, closed_block, destination

COVERS = [f"options.network_{it}" for it in ("rules", "hosts")] + ["firewall.policy"]
SEEDS = [
    b"*.example.com, db.internal:5432 @pip\nbad.example.com\nAPI.Example.com.",
    b"GET|POST api.example.com/v1/*\nDELETE *.example.com/v1/keys\napi.example.com",
    b"https://me@example.com:8443/a?b, ssh://git.example.com\n*:22\nexample.com",
    b"10.0.0.0/8:443, 127.0.0.1:*, localhost:80\n10.1.0.0/16\n0x0a.1",
    b"[fd00::]/64:443, [::ffff:10.0.0.0/104], [::1]:80\n2001:db8::1\n[64:ff9b::a00:1]",
    b"*\n::ffff:192.0.2.1\n2002:7f00:1::",
    "fa\u00df.example\nb\u00fccher.example\n\uff11\uff12\uff17.0.0.1".encode(),
]


def check(data):
    allow, deny, host = [*data.decode(errors="surrogateescape").split("\n", 2), "", ""][:3]
    try:
        allow, deny = _parsed(allow), _parsed(deny)
    except ConfigError as error:
        assert_one_line(error)
        return False
    try:
        host = _canonical(host)
    except ValueError:
        return False
    policy = Policy(allow, deny)
    policy.loopback_targets()
    for port in dict.fromkeys([443, 22, *policy.ports(host)[:3]]):
        _check_connection(allow, deny, host, port)
        if address := address_of(host):
            _check_address(policy, address, port, named=any(it != "*" for it in allow))
    return True


def _parsed(text):
    spelled = parse_option("allow", text)
    assert parse_option("allow", spelled) == parse_option("allow", ",".join(spelled)) == spelled
    return [rule for rule in spelled if rule not in network_rules.PRESETS]


def _canonical(text):
    host = canonical_host(text)
    assert canonical_host(host) == host and host.isascii()
    address = address_of(host)
    # What the C library would dial with no lookup must be an address to us too, and the same one.
    for spelling in (host, text):
        with contextlib.suppress(OSError, ValueError):
            numeric = ipaddress.ip_address(socket.inet_aton(spelling))
            assert numeric == address
    return host


def _check_connection(allow, deny, host, port):
    verdict = Policy(allow, deny).connection(host, port)
    assert verdict.reason.isprintable()
    if verdict.allowed:
        assert Policy(allow).connection(host, port).allowed
    if verdict.rule:
        assert Policy([*allow, verdict.rule], deny).connection(host, port).allowed
    # A rule that allows it denies it too, whatever else is allowed.
    for rule in deny[:8]:
        if not network_rules.parse(rule).is_request_rule:
            assert not (verdict.allowed and Policy([rule]).connection(host, port).allowed)


def _check_address(policy, address, port, named):
    meant = destination(address)
    if meant.is_loopback or meant.is_link_local or meant.is_multicast or not meant.is_global:
        assert closed_block(address)
    if closed_block(address) and not named:
        assert not policy.address(str(address), port, address).allowed
    policy.address("name.example", port, address)
