"""A policy under a ceiling: only what both allow is let out, whatever the rules or an `ask` say."""

import asyncio
from collections.abc import Iterable, Mapping

from fumehood.firewall.policy import Policy, Verdict
from fumehood.options.network_credentials import Credential
from fumehood.options.network_hosts import Address
from fumehood.options.network_rules import Rule


class CappedPolicy(Policy):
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


async def expanded(ceiling: tuple[str, ...]) -> Iterable[str | Rule]:
    """With presets as the host knows them. The sandbox's `env` has no say here."""
    if not any(rule.startswith("@") for rule in ceiling):
        return ceiling
    from fumehood.firewall import presets

    return (await asyncio.to_thread(presets.expand, ceiling, {})).allow


def _refusal(verdict: Verdict) -> Verdict | None:
    """It suggests no rule, so no one is asked to approve it."""
    return None if verdict.allowed else Verdict(False, f"in the key's ceiling, {verdict.reason}")
