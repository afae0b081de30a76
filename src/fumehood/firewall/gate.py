"""One sandbox's firewall: the policy in force, its caps, and the connections that are open.

What only a connection needs (h11, cryptography) loads at the first one, not as the sandbox starts.
"""

import asyncio
import inspect
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from fumehood.attempts import AttemptLog, Entry
from fumehood.firewall.pipes import IdleConnections, Pipe, Turns, seen_through
from fumehood.firewall.policy import CappedPolicy, Policy, Unreachable
from fumehood.options import Options
from fumehood.options.network_credentials import Credential
from fumehood.options.network_hosts import address_of, canonical_host
from fumehood.options.network_rules import Rule
from fumehood.wire.channels import Channel

if TYPE_CHECKING:
    from fumehood.firewall.authority import Authority
    from fumehood.firewall.connection import Connection
    from fumehood.firewall.dial import Resolver
    from fumehood.firewall.masking import Secrets

Ask = Callable[[Entry], Awaitable[bool]]

PLACEHOLDER = "fumehood-placeholder"
_SECRET_SECONDS = 30.0
_LARGE_DECODERS = 4
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")


class Gate:
    """Takes each of a sandbox's connections, and holds what they share."""

    def __init__(self, log: AttemptLog, seed: bytes = b"") -> None:
        self._seed = seed
        self.log = log
        self.policy = Policy()
        self.ask: Ask | None = None
        self.peers: Mapping[str, Callable[[int], Pipe]] = {}
        """How to reach a port of each sandbox that has a name here. `apply` allows them."""
        self.certificates = b""
        """All that the sandbox should trust beyond its own roots."""
        self.variables: dict[str, str] = {}
        """What credentials and presets want set in the sandbox."""
        self.files: dict[str, str] = {}
        """What presets want written in its home."""
        self.max_upload: int | None = None
        self.uploaded = 0
        self.idle = IdleConnections()
        self.without_http1: set[tuple[str, int]] = set()
        """The servers that did not agree to HTTP/1.1 when it was offered alone."""
        self.turns = Turns()
        self.decoding = asyncio.Semaphore(_LARGE_DECODERS)
        """Held for each reply whose decoder takes megabytes."""
        self.proxy_variables = _proxy_variables(os.environ)
        self._trusted = self._trusted_for_indexes = b""
        self._max_connections = 0
        self._connections: set[Connection] = set()
        self._fetching: dict[Credential, asyncio.Lock] = {}

    @cached_property
    def authority(self) -> "Authority":
        from fumehood.firewall.authority import Authority

        return Authority(self._seed)

    @cached_property
    def resolver(self) -> "Resolver":
        from fumehood.firewall.dial import Resolver

        return Resolver()

    @cached_property
    def secrets(self) -> "Secrets":
        from fumehood.firewall.masking import Secrets

        return Secrets()

    async def apply(self, options: Options) -> None:
        """Put the network options in force all at once, or raise `ConfigError` and change none."""
        allow: Iterable[str | Rule] = options.allow
        host = os.environ if options.routing is None else options.routing
        deny, variables, files, extra_files = options.deny, {}, {}, []
        if any(rule.startswith("@") for rule in options.allow + deny):
            from fumehood.firewall import presets

            expand = partial(presets.expand, env=options.env, host=host, unread=options.tainted)
            allowed = await asyncio.to_thread(expand, options.allow)
            denied = await asyncio.to_thread(expand, deny)
            allow, deny, files = allowed.allow, tuple(denied.rules), allowed.files
            variables, extra_files = allowed.variables, allowed.certificate_files
        allow = [*allow, *(f"{name}:*" for name in self.peers)]
        if options.ceiling is None:
            policy = Policy(allow, deny, options.hosts, options.credentials)
        else:
            ceiling = await _expanded(options.ceiling)
            policy = CappedPolicy(ceiling, allow, deny, options.hosts, options.credentials)
        # Only the new ones, so that `allow=[]` can shut a sandbox that has credentials.
        policy.require_allowed(it for it in policy.credentials if it not in self.policy.credentials)
        trusted = certificates = b""
        if options.trust or extra_files:
            from fumehood.firewall import tls

            trusted = tls.read(options.trust)
            certificates = trusted + b"".join(map(tls.read_if_sound, dict.fromkeys(extra_files)))
        own = self.authority.certificate if policy.opens_tls else b""

        self.policy, self.certificates = policy, certificates + own
        self.proxy_variables, self.files = _proxy_variables(host), files
        self._trusted, self._trusted_for_indexes = trusted, certificates
        self.variables = variables | {it.env: PLACEHOLDER for it in policy.credentials if it.env}
        self.max_upload, self._max_connections = options.max_upload, options.max_connections
        self._fetching = {it: self._fetching.get(it, asyncio.Lock()) for it in policy.credentials}
        self.review()

    def review(self) -> None:
        """Close what is no longer allowed."""
        for connection in list(self._connections):
            connection.review()
        self.idle.clear()

    def trusted_for(self, host: str) -> bytes:
        """The certificates of `trust`, and for an index those that the host's tools trust."""
        return self._trusted_for_indexes if self.policy.is_index(host) else self._trusted

    def look_up(self, name: str) -> list[int]:
        """The ports on which the guest should stand in for `name`. Nothing leaves the machine."""
        try:
            host = canonical_host(name)
        except ValueError:
            return []
        ports = [] if address_of(host) else self.policy.ports(host, asking=bool(self.ask))
        if ports:
            # A connection to a port with no listener is never seen. This entry stands for one,
            # and is dropped once a connection that we do see follows it.
            reason = (
                f"{host} was looked up, but no connection came on a port that is open for it"
                f" ({', '.join(map(str, ports[:8]))}); another port needs a rule of its own"
            )
            self.log.add(Entry(host, 0, False, reason, stand_in=True), decided=False)
        else:
            verdict = self.policy.connection(host, 443)
            reason = verdict.reason.replace(f"{host}:443", host, 1)
            self.log.add(Entry(host, 0, False, reason, rule=verdict.rule))
        return ports

    def accept(self, channel: Channel, request: dict[str, Any]) -> None:
        """Take over a connection that the guest has accepted."""
        from fumehood.firewall.connection import Connection

        try:
            place = _place(request)
        except ValueError:
            channel.close({"error": "denied"})
            return
        if not self.enlist(place, lambda: Connection.of(self, channel, place)):
            channel.close({"error": "denied"})

    def enlist(self, place: tuple[str, int] | None, begin: "Callable[[], Connection]") -> bool:
        """Begin a connection, or one stream of HTTP/2, if there is room for it."""
        live, most = self._connections, self._max_connections
        if len(live) >= most and sum(not it.has_streams for it in live) >= most:
            reason = f"the max_connections limit of {most} was reached"
            self.log.add(Entry(*(place or ("proxy", 0)), False, reason))
            return False
        self._connections.add(connection := begin())
        connection.task.add_done_callback(lambda _: self._connections.discard(connection))
        return True

    async def headers_for(
        self, host: str, port: int, method: str, path: str, secure: bool
    ) -> tuple[list[tuple[bytes, bytes]], str]:
        """The credentials to add to a request, and a note for its entry in the log."""
        if host in self.peers:  # It is another sandbox, whatever its name.
            return [], ""
        while True:
            policy, headers, note = self.policy, [], ""
            # A request out of a credential's scope may bring its secret back all the same.
            for credential in policy.credentials_of(host, port):
                if not callable(credential._secret):
                    await self._value(credential)
            for credential in policy.credentials_for(host, port, method, path):
                if secure or credential.plain_http:
                    value = await self._value(credential)
                    headers.append((credential.header.encode(), value.encode()))
                    note = ", with a credential"
                else:
                    note = note or ", without its credential, which needs TLS"
            if policy is self.policy:  # Or a credential may have been withdrawn meanwhile.
                return headers, note

    async def _value(self, credential: Credential) -> str:
        secret: object = credential._secret
        try:
            if callable(secret):
                # One call at a time, so that a function which renews a token need not lock.
                turn = self._fetching.get(credential, asyncio.Lock())
                async with asyncio.timeout(_SECRET_SECONDS):
                    secret = await seen_through(turn, partial(_call, secret))
            value = credential._header_value(secret)
        except Exception as error:
            # Only its kind: the text could hold a secret.
            raise Unreachable(
                f"the function for the credential of {credential.host} gave no value"
                f" ({type(error).__name__})"
            ) from None
        self.secrets.remember(str(secret).strip())
        self.secrets.remember(value)
        return value


async def _call(function: Callable[[], object]) -> object:
    def call() -> object:
        try:
            return function()
        except (StopIteration, SystemExit):  # One would never wake us, the other end the loop.
            raise RuntimeError from None

    value = call() if inspect.iscoroutinefunction(function) else await asyncio.to_thread(call)
    async with asyncio.timeout(_SECRET_SECONDS):
        return await value if inspect.isawaitable(value) else value


def _place(request: dict[str, Any]) -> tuple[str, int] | None:
    """None for the proxy's listener."""
    host, port = request.get("host"), request.get("port")
    if host is None:
        return None
    if not isinstance(host, str) or type(port) is not int or not 0 < port < 65536:
        raise ValueError
    return canonical_host(host), port


def _proxy_variables(host: Mapping[str, str]) -> dict[str, str]:
    return {name: host.get(name, host.get(name.upper(), "")).strip() for name in _PROXY_VARIABLES}


async def _expanded(ceiling: tuple[str, ...]) -> Iterable[str | Rule]:
    """With presets as the host knows them. The sandbox's `env` has no say here."""
    if not any(rule.startswith("@") for rule in ceiling):
        return ceiling
    from fumehood.firewall import presets

    return (await asyncio.to_thread(presets.expand, ceiling, {})).allow
