"""`--learn`: let a trusted job reach the public internet, and work out the rules that it needed."""

from fumehood.attempts import Entry
from fumehood.cli.refusals import closed_kind, flags_for, is_plain
from fumehood.cli.terminal import say
from fumehood.firewall import presets
from fumehood.firewall.policy import WEB_PORTS, Policy
from fumehood.options import Options, network_rules
from fumehood.options.network_hosts import address_of, authority

_MOST_KEPT = 1000


class Learner:
    """`allow` decides for the firewall, and `note` watches its log."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._presets = [rule for rule in options.allow if rule.startswith("@")]
        self._given = [rule for rule in options.allow if rule not in self._presets]
        self._by_presets = Policy(presets.expand(self._presets, options.env).allow)
        self._by_name = Policy(rule for rule in self._given if rule != network_rules.ANY)
        self._request_rules = {
            rule: Policy([rule])
            for rule in self._given
            if network_rules.parse(rule).is_request_rule
        }
        self._places: set[tuple[str, int]] = set()
        self._requests: set[str] = set()
        self._is_whole = True

    async def allow(self, entry: Entry) -> bool:
        if entry.rule and " " in entry.rule:  # A request's, with its method.
            if is_plain(entry.rule) and self._has_room():
                self._requests.add(entry.rule)
            else:
                self._is_whole = False
        return True

    def note(self, entry: Entry) -> None:
        if not entry.allowed or not entry.port:
            return
        host, port = entry.host, entry.port
        own = {rule: it for rule, it in self._request_rules.items() if it.names(host)}
        for rule, policy in own.items():
            if policy.request(host, port, entry.method or "", entry.path or "").allowed:
                self._requests.add(rule)
        if own or (host, port) in self._places:
            return
        if is_plain(authority(host, port)) and self._has_room():
            self._places.add((host, port))
        else:
            self._is_whole = False

    def rules(self) -> list[str]:
        """A preset that was given stays, since it sets variables too."""
        places = {
            it
            for it in self._places
            # A preset only downloads, so a rule for one of its hosts may have been needed too.
            if self._by_name.connection(*it).allowed or not self._by_presets.connection(*it).allowed
        }
        found = set(self._requests)
        for host, port in places:
            both = port in WEB_PORTS and all((host, web) in places for web in WEB_PORTS)
            found.add(host if both else authority(host, port))
        # The log does not say where a name led, so a rule that may have opened the way stays.
        unpinned = [it for it in self._places if it[0] not in self._options.hosts]
        if self._requests or any(not address_of(host) for host, _ in unpinned):
            found.update(rule for rule in self._given if closed_kind(rule))
        # A credential is refused without a rule for its host, even if the job did not use it.
        for credential in self._options.credentials:
            if not Policy(found).names(credential._scope.host):
                found.update(it for it in self._given if Policy([it]).names(credential._scope.host))
        return [*self._presets, *sorted(found)]

    def report(self) -> list[str]:
        rules = self.rules()
        say(f"this run needs: {flags_for(rules)}" if rules else "this run needs no --allow")
        if not self._is_whole:
            say("some of what it reached is left out: too many rules, or ones too odd to show")
        return rules

    def _has_room(self) -> bool:
        return len(self._places) + len(self._requests) < _MOST_KEPT
