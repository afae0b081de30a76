"""What a sandbox may reach. Hosts are canonical here, and paths resolved. It does no I/O."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from fumehood.errors import ConfigError
from fumehood.firewall import paths
from fumehood.options import network_hosts, network_rules
from fumehood.options.network_credentials import Credential
from fumehood.options.network_hosts import Address, address_of, authority
from fumehood.options.network_rules import ANY, Rule

WEB_PORTS = (80, 443)
_USUAL_PORTS = (*WEB_PORTS, 22)  # Where the guest listens when a rule allows every port.
_SHOWN_PATH = 200
_MOST_PORTS = 64  # The guest listens on half as many, and each is judged against every rule.


@dataclass(frozen=True)
class Verdict:
    """Whether something is allowed, and why."""

    allowed: bool
    reason: str
    rule: str | None = None
    """Where nothing forbids it and nothing allows it: the rule that would."""


class Policy:
    """The rules in force. What no rule allows is refused."""

    def __init__(
        self,
        allow: Iterable[str | Rule] = (),
        deny: Iterable[str] = (),
        hosts: Mapping[str, str] | None = None,
        credentials: Iterable[Credential] = (),
    ) -> None:
        self._allow = tuple(it if isinstance(it, Rule) else network_rules.parse(it) for it in allow)
        self._deny = tuple(map(network_rules.parse, deny))
        self.credentials = tuple(credentials)
        self.pins = dict(hosts or {})
        if any(rule.host == "localhost" for rule in self._allow):
            self.pins.setdefault("localhost", "127.0.0.1")
        self._presets = [rule for rule in self._allow if rule.preset]
        self._private_mirrors: set[str] = set()
        """The hosts that only a preset has opened an address for."""
        self._request_rules = [rule for rule in self._allow + self._deny if _narrows(rule)]

    @property
    def opens_tls(self) -> bool:
        return bool(self.credentials or self._request_rules or self._presets)

    def connection(self, host: str, port: int) -> Verdict:
        where = authority(host, port)
        for rule in self._deny:
            if not rule.is_request_rule and _covers(rule, host, port, denying=True):
                return Verdict(False, f"{where} is denied by the rule {rule}")
        rules = self._rules_for(host)
        for rule in rules:
            if _covers_port(rule, port):
                return _allowed_by(rule)
        if any(map(_narrows, rules)):
            return Verdict(False, f"{host} has request rules, and none is for port {port}")
        return Verdict(False, f"no rule allows {where}", _rule_for(host, port))

    def request(self, host: str, port: int, method: str, path: str, sends: bool = False) -> Verdict:
        """It `sends` if it has a body, or opens a WebSocket."""
        verdict = self.connection(host, port)
        if not self.checks_requests(host, port):
            return verdict
        what = f"{method[:20]} {authority(host, port)}{path[:_SHOWN_PATH]}"
        if (readings := paths.Readings(path)).are_ambiguous:
            return Verdict(False, f"{what} has a path that servers read in different ways")
        for rule in self._deny:
            if _covers(rule, host, port, denying=True) and _may_match(rule, method, readings):
                return Verdict(False, f"{what} is denied by the rule {rule}")
        if not verdict.allowed:
            return verdict
        rules = [rule for rule in self._rules_for(host) if _covers_port(rule, port)]
        matching = [rule for rule in rules if _must_match(rule, method, readings)]
        for rule in matching:
            if not (rule.preset and sends and rule.methods != ("POST",)):
                return _allowed_by(rule)
        if matching:
            return Verdict(False, f"{what} sends data, and {matching[0].preset} only downloads")
        return Verdict(False, f"no rule allows {what}", _request_rule_for(host, port, method, path))

    def address(self, host: str, port: int, address: Address) -> Verdict:
        """Whether an allowed `host` may be dialled at `address`."""
        meanings = {address, network_hosts.destination(address)}
        subject = host if address_of(host) else f"{host} is at {address}, which"
        for rule in self._deny:
            applies = not rule.is_request_rule and _covers_port(rule, port, denying=True)
            if applies and rule.range and any(meaning in rule.range for meaning in meanings):
                return Verdict(False, f"{subject} is denied by the rule {rule}")
        closed = network_hosts.closed_block(address)
        if not closed or (self.pins.get(host) == str(address) and self._pin_opens(host, port)):
            return Verdict(True, "")
        block, kind = closed
        # An IPv6 range can hold all of IPv4 in disguise, so there only the address itself counts.
        widest = block.prefixlen if block.version == address.version else address.max_prefixlen
        for rule in self._allow:
            # A range as wide as 0.0.0.0/0 does not name what happens to lie in it.
            named = rule.range and address in rule.range and rule.range.prefixlen >= widest
            # A request rule on an address must not open it, unchecked, to every name.
            applies = address_of(host) is not None or not rule.is_request_rule
            if named and applies and _covers_port(rule, port):
                return Verdict(True, "")
        if any(kind in it.opens and _covers(it, host, port, denying=False) for it in self._presets):
            self._private_mirrors.add(host)
            return Verdict(True, "")
        reason = f"{subject} is {kind} address; a rule or `hosts` must name it"
        return Verdict(False, reason, authority(str(address), port))

    def checks_requests(self, host: str, port: int) -> bool:
        """Whether only HTTP that we can read may pass."""
        if any(_covers(rule, host, port, denying=True) for rule in self._request_rules):
            return True
        return self.is_index(host) and all(
            rule.preset for rule in self._rules_for(host) if _covers_port(rule, port)
        )

    def is_index(self, host: str) -> bool:
        return any(_covers_host(rule, host) for rule in self._presets)

    def has_credential(self, host: str, port: int) -> bool:
        return bool(self.credentials_of(host, port))

    def credentials_of(self, host: str, port: int) -> list[Credential]:
        return [item for item in self.credentials if _covers(item._scope, host, port, denying=True)]

    def credentials_for(self, host: str, port: int, method: str, path: str) -> list[Credential]:
        """Those for one request. Of two for one header, the first is used."""
        found: dict[str, Credential] = {}
        readings = paths.Readings(path)
        for item in self.credentials_of(host, port):
            scope = item._scope
            if (
                _must_match(scope, method, readings)
                and not (scope.path and readings.are_ambiguous)
                and method.upper() != "TRACE"  # Its whole purpose is to echo.
            ):
                found.setdefault(item.header.lower(), item)
        return list(found.values())

    def names(self, host: str, *, asked: bool = False) -> bool:
        """Whether `host` was chosen: by a rule narrower than `*`, or when the owner was asked."""
        return asked or any(rule.host != ANY for rule in self._rules_for(host))

    def ports(
        self, host: str, *, asking: bool = False, most: int | None = _MOST_PORTS
    ) -> list[int]:
        """The ports on which the guest should listen for `host`, of the first `most` named."""
        found = list(_USUAL_PORTS) if asking else []
        for rule in self._rules_for(host):
            usual = _USUAL_PORTS if _covers_port(rule, 22) else WEB_PORTS
            found += [rule.port] if isinstance(rule.port, int) else usual
        verdicts = {port: self.connection(host, port) for port in [*dict.fromkeys(found)][:most]}
        return [port for port, it in verdicts.items() if it.allowed or (asking and it.rule)]

    def loopback_targets(self) -> list[tuple[str, int]]:
        """The places on the host's own loopback that rules name."""
        hosts = {rule: host for rule in self._allow if (host := _loopback_host(rule))}
        # Not the ports of `*`, which would take the sandbox's own for nothing.
        named = Policy(hosts)
        return [
            (host, port)
            for host in dict.fromkeys(hosts.values())
            for port in named.ports(host, most=None)
        ]

    def require_allowed(self, credentials: Iterable[Credential]) -> None:
        for scope in (credential._scope for credential in credentials):
            port = scope.port if isinstance(scope.port, int) else None
            if not any(
                (_covers_host(rule, scope.host) or _covers_host(scope, rule.host))
                and (port is None or _covers_port(rule, port))
                for rule in self._allow
            ):
                raise ConfigError(
                    f"a credential does not open the network, and no rule allows {scope.host};"
                    f" add {_rule_for(scope.host, port or 443)!r} to `allow`"
                )

    def _pin_opens(self, host: str, port: int) -> bool:
        """`*` adds no ports to a private host that has rules of its own."""
        rules = [rule for rule in self._allow if _covers_host(rule, host)]
        for_port = {rule.host for rule in rules if _covers_port(rule, port)}
        return for_port != {ANY} or all(rule.host == ANY for rule in rules)

    def _rules_for(self, host: str) -> list[Rule]:
        """Once a host has a request rule, only such rules count for it.

        One for GET also takes the place of a preset's, which would make it idle.
        """
        rules = [rule for rule in self._allow if _covers_host(rule, host)]
        if narrow := list(filter(_narrows, rules)):
            reads = any(not it.methods or {ANY, "GET"} & set(it.methods) for it in narrow)
            return narrow if reads else narrow + [rule for rule in rules if rule.preset]
        address = address_of(self.pins.get(host, host)) if self.is_index(host) else None
        if host in self._private_mirrors or (address and network_hosts.closed_block(address)):
            return [rule for rule in rules if rule.host != ANY]  # `*` is only the public internet.
        return rules


def _narrows(rule: Rule) -> bool:
    return rule.is_request_rule and not rule.preset


def _allowed_by(rule: Rule) -> Verdict:
    return Verdict(True, f"allowed by the rule {rule.preset or rule}")


def _loopback_host(rule: Rule) -> str | None:
    if not (rule.range and rule.range.is_loopback):
        return rule.host if rule.host == "localhost" else None
    if rule.range.num_addresses == 1:
        return rule.host
    return "127.0.0.1" if _covers_host(rule, "127.0.0.1") else None


def _covers(rule: Rule, host: str, port: int, *, denying: bool) -> bool:
    return _covers_host(rule, host) and _covers_port(rule, port, denying=denying)


def _covers_host(rule: Rule, host: str) -> bool:
    if rule.host in (ANY, host):
        return True
    if rule.range:
        address = None if "/" in host else address_of(host)
        return address is not None and address in rule.range
    return rule.host.startswith("*.") and host.endswith(rule.host[1:])


def _covers_port(rule: Rule, port: int, *, denying: bool = False) -> bool:
    """A rule with no port allows the web's two, and denies them all."""
    if rule.port is None:
        return denying or rule.host == ANY or port in WEB_PORTS
    return rule.port in (ANY, port)


def _patterns(rule: Rule) -> list[str]:
    """A path with no method and no `*` was pasted from a URL, and takes in all below it."""
    if rule.methods or ANY in rule.path:
        return [rule.path or ANY]
    return [rule.path.rstrip("/"), rule.path.rstrip("/") + "/*"]


def _must_match(rule: Rule, method: str, path: paths.Readings) -> bool:
    """Whether every server would take the request for one that `rule` describes."""
    if rule.methods and not {ANY, method} & set(rule.methods):
        return False
    # A star in a repository's name is one segment: deeper paths are pages, which take uploads.
    if rule.preset and method == "POST" and rule.path.count("/") != path.loose[0].count("/"):
        return False
    patterns = _patterns(rule)
    return not rule.path or (
        any(paths.matches(paths.strict(it), path.strict) for it in patterns)
        and any(
            paths.matches(paths.without_parameters(it), path.without_parameters) for it in patterns
        )
    )


def _may_match(rule: Rule, method: str, path: paths.Readings) -> bool:
    """Whether some server could."""
    if rule.methods and not {ANY, method.upper()} & set(rule.methods):
        return False
    if any(paths.matches(paths.strict(it), path.strict) for it in _patterns(rule)):
        return True
    patterns = [paths.loose(pattern) for pattern in _patterns(rule)]
    return any(paths.matches(it, form) for it in patterns for form in path.loose)


def _rule_for(host: str, port: int) -> str:
    return host if port in WEB_PORTS else authority(host, port)


def _request_rule_for(host: str, port: int, method: str, path: str) -> str | None:
    where = authority(host, None if port in WEB_PORTS else port)
    try:
        escaped = path.replace(",", "%2C")
        return None if ANY in path else str(network_rules.parse(f"{method} {where}{escaped}"))
    except ValueError:
        return None


class CappedPolicy(Policy):
    """Lets out only what a ceiling allows too, whatever the rules or an `ask` say."""

    def __init__(
        self,
        ceiling: Iterable[str | Rule],
        allow: Iterable[str | Rule] = (),
        deny: Iterable[str] = (),
        hosts: Mapping[str, str] | None = None,
        credentials: Iterable[Credential] = (),
    ) -> None:
        """Whoever sets the ceiling must have vetted `hosts`: a pin opens its address in both."""
        super().__init__(allow, deny, hosts, credentials)
        self._ceiling = Policy(ceiling, hosts=hosts)

    @property
    def opens_tls(self) -> bool:
        return super().opens_tls or self._ceiling.opens_tls

    def connection(self, host: str, port: int) -> Verdict:
        return _refusal(self._ceiling.connection(host, port)) or super().connection(host, port)

    def request(self, host: str, port: int, method: str, path: str, sends: bool = False) -> Verdict:
        above = self._ceiling.request(host, port, method, path, sends)
        return _refusal(above) or super().request(host, port, method, path, sends)

    def address(self, host: str, port: int, address: Address) -> Verdict:
        above = self._ceiling.address(host, port, address)
        return _refusal(above) or super().address(host, port, address)

    def checks_requests(self, host: str, port: int) -> bool:
        return super().checks_requests(host, port) or self._ceiling.checks_requests(host, port)

    def names(self, host: str, *, asked: bool = False) -> bool:
        return super().names(host, asked=asked) and self._ceiling.names(host)


def _refusal(verdict: Verdict) -> Verdict | None:
    """It suggests no rule, so no one is asked to approve it."""
    return None if verdict.allowed else Verdict(False, f"in the key's ceiling, {verdict.reason}")


class Refusal(Exception):
    """Ends a connection. The reason is shown to the code, so it holds nothing of the host's."""

    def __init__(self, reason: str, status: int = 403, rule: str | None = None) -> None:
        self.reason = reason.encode("ascii", "backslashreplace").decode()
        self.status = status
        self.rule = rule

    @classmethod
    def of(cls, verdict: Verdict) -> "Refusal":
        return cls(verdict.reason, rule=verdict.rule)

    def response(self) -> bytes:
        """The status line has the reason too, since that is all that many clients show."""
        text = f"fumehood: {self.reason}"
        return (
            f"HTTP/1.1 {self.status} {text}\r\nContent-Type: text/plain\r\n"
            f"Content-Length: {len(text) + 1}\r\nConnection: close\r\n\r\n{text}\n"
        ).encode()


class Unreachable(Refusal):
    """It was allowed, and failed."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason, 502)
