"""Where one client's connection leads: each decision on the way, and its entry in the log."""

import asyncio
import os
import ssl
from typing import TYPE_CHECKING, Literal

from fumehood.attempts import Entry
from fumehood.firewall import dial
from fumehood.firewall.pipes import Pipe
from fumehood.firewall.policy import Refusal, Unreachable, Verdict
from fumehood.firewall.tls import TlsPipe, verifying_context
from fumehood.options.network_hosts import Address, address_of, authority
from fumehood.options.values import format_size

if TYPE_CHECKING:
    from fumehood.firewall.gate import Gate

Carriage = Literal["bytes", "http", "https"]

CONNECT_SECONDS = 30.0
_LOGGED_PATH = 512
_MOST_REMEMBERED = 256
_ALIASES = {"localhost", "127.0.0.1"}


class Route:
    """The server that one connection asks for, and whether it may have it."""

    def __init__(self, gate: "Gate") -> None:
        self.gate = gate
        self.host = ""
        self.port = 0
        self.upstream: Pipe | None = None
        self.forwarding_proxy: dial.Proxy | None = None
        """Set where `upstream` is a proxy that takes whole URLs, and not the server."""
        self.tunnel: Literal["tls", "other"] | None = None
        """Set once bytes pass unread."""
        self.request: tuple[str, str] | None = None
        """The method and path of the request in flight."""
        self.has_credential = False
        """Whether that request was given one."""
        self.sends = False
        """Whether that request has a body, or opens a WebSocket."""
        self.prefers_h2 = False
        """Whether the client speaks HTTP/2. Without TLS, the server then must too."""
        self.reusable = False
        """Whether `upstream` is between two requests, and so fit for another client."""
        self._verdict = Verdict(False, "")
        self._asked = False
        self._addresses: list[Address] = []
        self._pin: str | None = None
        self._carriage: Carriage = "bytes"
        self._trusted: bytes | None = None
        """What `upstream` is verified with, from the start of its handshake."""
        self._undecided: Entry | None = None

    @property
    def is_peer(self) -> bool:
        return self.host in self.gate.peers

    def aim(self, host: str, port: int, entry: Entry | None = None) -> None:
        """Log the attempt at once, since the code may end before anything else is known."""
        self.close()
        self.host, self.port = host, port
        self._addresses, self._asked = [], False
        self._pin = self.gate.policy.pins.get(host)
        self._verdict = verdict = self.gate.policy.connection(host, port)
        if entry is None:
            entry = Entry(host, port, verdict.allowed, verdict.reason, rule=verdict.rule)
            self.gate.log.add(entry, decided=False)
        entry.host, self._undecided = host, entry

    async def admit(self) -> None:
        """Decide the connection, and only then look its name up."""
        self._verdict = await self._settled(self.gate.policy.connection(self.host, self.port))
        self._asked = self._verdict is _APPROVED
        self.spend(b"")
        if self.is_peer:
            return
        if known := address_of(self._pin or self.host):
            found = [known]
        else:
            found = await self.gate.resolver.resolve(self.host)
        verdicts = {it: self.gate.policy.address(self.host, self.port, it) for it in found}
        self._addresses = [address for address in found if verdicts[address].allowed]
        if found and not self._addresses:
            raise Refusal.of(verdicts[found[0]])

    async def follow_alias(self, host: str) -> None:
        """Inside, localhost and 127.0.0.1 are one listener. Decide for the one that is meant."""
        if {self.host, host} == _ALIASES:
            entry, self._undecided = self._undecided, None
            self.aim(host, self.port, entry)
            await self.admit()

    async def admit_request(self, method: str, path: str) -> None:
        self.request, self.has_credential = (method, path), False
        verdict = self.gate.policy.request(self.host, self.port, method, path, self.sends)
        self._verdict = _APPROVED if self._asked and verdict.rule else await self._settled(verdict)

    async def open(self, carriage: Carriage) -> bool:
        """Make `upstream` ready. Return whether it is new to this client."""
        self.reusable = False
        if self.upstream and self._carriage == carriage and self.upstream.quiet:
            return False
        if self._carriage != "bytes":
            self.hang_up()
        if carriage == "https" and not self.upstream:
            self._trusted = self.gate.trusted_for(self.host)
            self.upstream = self.gate.idle.take(self._identity())
            if self.upstream:
                self._carriage = carriage
                return True
        where = authority(self.host, self.port)
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                if carriage == "https":
                    await self._open_tls()
                elif carriage == "http" and self.prefers_h2:
                    self._speak_h2(await self._dial("bytes"), secure=False)
                elif not self.upstream:
                    await self._dial(carriage)
        except ssl.SSLCertVerificationError as error:
            raise Refusal(
                f"the certificate for {where} did not verify ({error.verify_message}), so nothing"
                " was sent; add its CA to `trust` if it is yours",
                502,
            ) from None
        except OSError as error:
            raise Unreachable(f"{where} is allowed, but {_failure(error)}") from None
        self._carriage = carriage
        return True

    def spend(self, data: bytes) -> bytes:
        """Count `data` as uploaded, or refuse to send it."""
        gate = self.gate
        if gate.max_upload is not None and gate.uploaded + max(len(data), 1) > gate.max_upload:
            raise Refusal(
                f"sending to {authority(self.host, self.port)} would pass the max_upload limit"
                f" of {format_size(gate.max_upload)}"
            )
        gate.uploaded += len(data)
        return data

    def objection(self) -> Refusal | None:
        """Why the policy now in force would not let this go on."""
        policy, host, port = self.gate.policy, self.host, self.port
        if not host:
            return None
        # First, since a private address narrows what a preset's host may be asked.
        places = [policy.address(host, port, address) for address in self._addresses]
        verdicts = [policy.connection(host, port)]
        if self.request:
            verdicts.append(policy.request(host, port, *self.request, self.sends))
        if self.gate.ask:
            verdicts = [verdict for verdict in verdicts if not verdict.rule]
        for verdict in verdicts + places:
            if not verdict.allowed:
                return Refusal(f"closed by a change of rules: {verdict.reason}")
        request = self.request if self.has_credential else None
        if request and not policy.credentials_for(host, port, *request):
            return Refusal(f"closed, since the credential for {host} was withdrawn")
        must_read = policy.checks_requests(host, port) or (
            self.tunnel == "tls" and policy.has_credential(host, port)
        )
        if (
            (self.tunnel and must_read)
            or self._pin != policy.pins.get(host)
            or self._trusted not in (None, self.gate.trusted_for(host))
        ):
            return Refusal(f"closed by a change of rules for {host}; connect again")
        return None

    def log_allowed(self, note: str = "") -> None:
        self._log(True, self._verdict.reason + note)

    def log_refusal(self, refusal: Refusal) -> None:
        self._log(isinstance(refusal, Unreachable), refusal.reason, refusal.rule)

    def hang_up(self) -> None:
        if self.upstream and self.reusable and self._carriage == "https":
            self.gate.idle.keep(self._identity(), self.upstream)
        elif self.upstream:
            self.upstream.close()
        self.reusable = False
        self.upstream = self.forwarding_proxy = self._trusted = None
        self._carriage = "bytes"

    def close(self) -> None:
        self.hang_up()
        if self._undecided:
            self._log(self._verdict.allowed, self._verdict.reason, self._verdict.rule)
        self.host = ""

    def _identity(self) -> tuple[object, ...]:
        """All that was checked in making `upstream`."""
        return self.host, self.port, frozenset(self._addresses), self._trusted, self.prefers_h2

    async def _open_tls(self) -> None:
        """A client of HTTP/1.1, which is quicker here, gets HTTP/2 only where it must."""
        place, known = (self.host, self.port), self.gate.without_http1
        offers_h2 = self.prefers_h2 or place in known
        while True:
            inner = self.upstream or await self._dial("https")
            self._trusted = self.gate.trusted_for(self.host)
            context = await verifying_context(self._trusted, offers_h2)
            try:
                self.upstream = pipe = await TlsPipe.start(inner, context, self.host)
                if pipe.protocol or offers_h2:
                    break
            except ssl.SSLError as error:
                if offers_h2 or "no application protocol" not in str(error):
                    raise
            self.hang_up()
            offers_h2 = True
            if len(known) < _MOST_REMEMBERED:
                known.add(place)
        if pipe.protocol == "h2":
            self._speak_h2(pipe, secure=True)

    def _speak_h2(self, pipe: Pipe, *, secure: bool) -> None:
        from fumehood.firewall.http2 import ServerPipe

        self.upstream = ServerPipe(pipe, self.gate.turns, secure=secure)

    async def _settled(self, verdict: Verdict) -> Verdict:
        """`verdict` if it allows, or else the owner's yes."""
        if verdict.allowed:
            return verdict
        if verdict.rule and self.gate.ask:
            method, path = self.request or (None, None)
            question = Entry(
                self.host, self.port, False, verdict.reason, method, path, verdict.rule, asking=True
            )
            if await self.gate.ask(question):
                return _APPROVED
        raise Refusal.of(verdict)

    async def _dial(self, carriage: Carriage) -> Pipe:
        host, port, addresses = self.host, self.port, self._addresses
        if self.is_peer:
            self.upstream = self.gate.peers[host](port)
            return self.upstream
        scheme = "http" if carriage == "http" else "https"
        proxy = dial.proxy_for(self.gate.proxy_variables, scheme, host, port, addresses)
        # A proxy looks a name up for itself, so it gets only names that the owner chose.
        by_name = proxy and not self._pin and self.gate.policy.names(host, asked=self._asked)
        if not addresses and not by_name:
            raise Unreachable(f"{host} is allowed, but its name was not found")
        if proxy is None:
            self.upstream = await dial.connect(addresses, port)
            return self.upstream
        self.upstream = await proxy.connect(self.gate.trusted_for(host))
        if by_name and carriage == "http":
            self.forwarding_proxy = proxy
        else:
            await proxy.tunnel(self.upstream, host if by_name else str(addresses[0]), port)
        return self.upstream

    def _log(self, allowed: bool, reason: str, rule: str | None = None) -> None:
        if not self.host:
            return
        entry, self._undecided = self._undecided, None
        if entry is None:
            entry = Entry(self.host, self.port, allowed, reason)
            self.gate.log.add(entry, decided=False)
        entry.allowed, entry.reason, entry.rule = allowed, reason, rule
        if self.request:
            entry.method, entry.path = self.request[0][:32], self.request[1][:_LOGGED_PATH]
        self.gate.log.announce(entry)


_APPROVED = Verdict(True, "allowed when asked")


def _failure(error: OSError) -> str:
    """In our words, since the error's own may name the host's proxy."""
    if isinstance(error, ssl.SSLError):
        return f"TLS with it failed ({error.reason})"
    if isinstance(error, TimeoutError):
        return "it did not answer"
    return f"connecting failed ({os.strerror(error.errno) if error.errno else 'no reply'})"
