"""One connection from the sandbox, from its channel's opening to its close.

It comes from a listener that stands for a host and port, or from the proxy's, where the client says
which. Then the client's first bytes decide:

    TLS     the server name must be the host's; a tunnel, unless a rule or a credential opens it
    HTTP    relayed, request by request; HTTP/2 only where it must be read, and each stream apart
    other   a tunnel, except on the web's ports and to a host with request rules
"""

import asyncio
import logging
import re
import ssl
from contextlib import suppress
from typing import TYPE_CHECKING, Literal

from fumehood.firewall import relay
from fumehood.firewall.pipes import TURN, ChannelPipe, Filter, Pipe, splice
from fumehood.firewall.policy import WEB_PORTS, Refusal
from fumehood.firewall.route import Route
from fumehood.firewall.tls import TlsPipe
from fumehood.options.network_hosts import address_of, authority, canonical_host
from fumehood.wire.channels import Channel

if TYPE_CHECKING:
    from fumehood.firewall.gate import Gate
    from fumehood.firewall.http2 import ClientStream, Link

_CLIENT_FIRST_SECONDS = 0.05  # After this, the server is given its chance to speak first.
_OPENING_SECONDS = 0.25  # For the rest of an opening that could be HTTP's, and may not be.
_LINGER_SECONDS = 2.0
_DRAIN_SECONDS = 10.0

Protocol = Literal["tls", "http", "other"]

LONGEST_OPENING = 64 << 10
ACCESS_DENIED = b"\x15\x03\x03\x00\x02\x02\x31"  # A fatal TLS alert.

_SURELY_HTTP = 2048  # A line that has looked like a request for this long is taken for one.
_HANDSHAKE = 0x16
_CLIENT_HELLO = 1
_SERVER_NAME = 0
_HTTP2_PREFACE = b"PRI * HTTP/2.0"
_ENDS_LIKE_HTTP = re.compile(rb"(?i)\sHTTP/[0-9.]+\s*$")
_STARTS_LIKE_HTTP = re.compile(rb"[A-Z]{0,20}|[A-Z]{3,20} ([/*h][ -~]*\r?)?")


class Connection:
    """Finds out what a client speaks, and has it decided on and carried."""

    def __init__(self, gate: "Gate", client: Pipe, place: tuple[str, int] | None) -> None:
        self._gate = gate
        self._client = client
        self._route = Route(gate)
        self._relay: relay.Relay | None = None
        self._link: Link | None = None
        self._tunnelled = False
        self._timer: asyncio.TimerHandle | None = None
        if place:
            self._route.aim(*place)
        self.task = asyncio.create_task(self._run())
        self.task.add_done_callback(self._clean_up)

    @classmethod
    def of(cls, gate: "Gate", channel: Channel, place: tuple[str, int] | None) -> "Connection":
        connection = cls(gate, ChannelPipe(channel), place)
        channel.on_close = lambda: connection._client_left(properly=channel.reply == {})
        return connection

    @property
    def has_streams(self) -> bool:
        """Then they count in its place."""
        return bool(self._link and self._link.streams)

    def review(self) -> None:
        """Cut it, if the policy now in force would not allow it."""
        if refusal := self._route.objection():
            self._route.log_refusal(refusal)
            self.cut()

    def cut(self) -> None:
        self._client.abort()
        if self._route.upstream:
            self._route.reusable = False
            self._route.upstream.abort()
        self._route.close()
        self.task.cancel()

    def _client_left(self, *, properly: bool) -> None:
        """What it sent before a proper close is still delivered, for a while."""
        if properly:
            self._timer = asyncio.get_running_loop().call_later(_DRAIN_SECONDS, self.cut)
        else:
            self.cut()

    def _clean_up(self, task: asyncio.Task[None]) -> None:
        if self._timer:
            self._timer.cancel()
        self._client.abort()
        self._route.close()
        if not task.cancelled() and (error := task.exception()):
            # Only its kind: the text could quote a header.
            logging.getLogger("fumehood").error("a connection failed: %s", type(error).__name__)

    async def _run(self) -> None:
        with suppress(OSError):
            try:
                await self._serve()
            except Refusal as refusal:
                self._route.log_refusal(refusal)
                self._route.close()
                if not await self._tell(refusal):
                    return
            self._route.close()
            await self._client.end()
            # Closing on a client that is still sending would lose it our last words.
            with suppress(TimeoutError):
                async with asyncio.timeout(_LINGER_SECONDS):
                    while await self._client.read():
                        pass
            self._client.close()

    async def _serve(self) -> None:
        route = self._route
        if route.host:
            await route.admit()
        else:
            self._relay = relay.Relay(route, self._client)
            if not (place := await self._relay.run()):
                return
            route.aim(*place)
            await route.admit()
            if not self._must_open_tls():
                await route.open("bytes")  # Now, while a failure can still be put in words.
            await self._client.write(b"HTTP/1.1 200 Connected\r\n\r\n")
            self._relay = None

        if route.is_peer and not self._must_open_tls():
            # The checks below keep one name from standing for another, and a peer has no others.
            route.tunnel = "other"
            await route.open("bytes")
            await self._tunnel(None)
            return
        protocol = await self._protocol()
        if protocol == "other":
            if self._must_open_tls() and await self._opens_with_preface():
                await self._relay_streams(secure=False)
            else:
                await self._tunnel_other()
        elif protocol == "http":
            await self._relay_requests(secure=False)
        else:
            await self._check_server_name()
            if self._must_open_tls():
                is_h2 = await self._open_tls() == "h2"
                await (self._relay_streams if is_h2 else self._relay_requests)(secure=True)
            else:
                route.tunnel = "tls"
                await route.open("bytes")
                await self._tunnel(None)

    def _must_open_tls(self) -> bool:
        policy, host, port = self._gate.policy, self._route.host, self._route.port
        return policy.checks_requests(host, port) or policy.has_credential(host, port)

    async def _protocol(self) -> Protocol:
        route, client = self._route, self._client
        only_web = self._gate.policy.checks_requests(route.host, route.port)
        # On 80 no server speaks first, and the host's proxy may refuse a tunnel there.
        if not only_web and route.port != 80 and not await self._client_speaks_first():
            return "other"
        opening, protocol = b"", None
        patient = only_web or route.port in WEB_PORTS
        with suppress(TimeoutError):
            async with asyncio.timeout(relay.HEAD_SECONDS if patient else _OPENING_SECONDS):
                while protocol is None and (data := await client.read()):
                    opening += data
                    await self._gate.turns.take()
                    protocol = protocol_of(opening)
        client.unread(opening)
        return protocol or "other"

    async def _opens_with_preface(self) -> bool:
        """By now its opening has been read, unless the server spoke first."""
        return not self._client.quiet and (await self._client.peek()).startswith(_HTTP2_PREFACE)

    async def _client_speaks_first(self) -> bool:
        route = self._route
        if not route.upstream:
            with suppress(TimeoutError):
                async with asyncio.timeout(_CLIENT_FIRST_SECONDS):
                    await self._client.peek()
                    return True
            await route.open("bytes")
        assert route.upstream
        waits = [asyncio.create_task(pipe.peek()) for pipe in (self._client, route.upstream)]
        try:
            done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()
            await asyncio.gather(*waits, return_exceptions=True)
        return waits[0] in done

    async def _check_server_name(self) -> None:
        host, hello, name = self._route.host, Hello(), None
        try:
            async with asyncio.timeout(relay.HEAD_SECONDS):
                while name is None:
                    if not (data := await self._client.read()):
                        raise ValueError
                    await self._gate.turns.take(len(data))
                    name = hello.feed(data)
            name = name and canonical_host(name)
        except (ValueError, TimeoutError):
            raise Refusal(f"the TLS hello for {host} is malformed or incomplete") from None
        finally:
            self._client.unread(bytes(hello.opening))
        await self._route.follow_alias(name or "127.0.0.1")  # A hello names no address.
        host = self._route.host
        if name != host and (name or not address_of(host)):
            raise Refusal(f"the TLS hello names {name or 'no server'}, on a connection to {host}")

    async def _open_tls(self) -> str | None:
        """Returns the protocol that was agreed."""
        host, policy = self._route.host, self._gate.policy
        # Downloads from an index are quicker without the translation.
        is_index = policy.is_index(host) and not policy.has_credential(host, self._route.port)
        await self._gate.turns.take(TURN // 4)
        context = self._gate.authority.context_for(
            host, ("http/1.1", "h2") if is_index else ("h2", "http/1.1")
        )
        try:
            async with asyncio.timeout(relay.HEAD_SECONDS):
                self._client = opened = await TlsPipe.start(self._client, context)
                return opened.protocol
        except (ssl.SSLError, ConnectionResetError, TimeoutError):
            raise Refusal(
                f"the client gave up TLS with {host}, whose requests the firewall reads; it must"
                " trust the certificates in $SSL_CERT_FILE"
            ) from None

    async def _relay_requests(self, *, secure: bool) -> None:
        self._relay = relay.Relay(self._route, self._client, secure=secure)
        await self._relay.run()

    async def _relay_streams(self, *, secure: bool) -> None:
        from fumehood.firewall import http2

        gate, place = self._gate, (self._route.host, self._route.port)
        self._route.hang_up()
        self._tunnelled = True  # A refusal cannot be put in words.
        self._link = http2.Link(self._client, gate.turns, to_client=True)
        await self._link.run(
            lambda stream: gate.enlist(place, lambda: Stream(gate, stream, place, secure)),
            relay.HEAD_SECONDS,
        )

    async def _tunnel_other(self) -> None:
        route = self._route
        where = authority(route.host, route.port)
        if self._gate.policy.checks_requests(route.host, route.port):
            raise Refusal(f"{where} has request rules, so only HTTP may be sent to it")
        route.tunnel = "other"
        watch, unchecked = LateOpening(), route.port in WEB_PORTS

        def check(data: bytes) -> bytes:
            nonlocal unchecked
            # Git servers offer SSH on 443, for networks that allow nothing else.
            if unchecked and not data.startswith(b"SSH-2.0-"):
                raise Refusal(f"only HTTP, TLS and SSH may be sent to {where}")
            unchecked = False
            if watch.turns_out_web(data):
                raise Refusal(f"HTTP or TLS for {where} began too oddly to be checked")
            return route.spend(data)

        await route.open("bytes")
        await self._tunnel(check)

    async def _tunnel(self, check: Filter | None) -> None:
        route = self._route
        assert route.upstream
        route.log_allowed()
        self._tunnelled = True
        await splice(self._client, route.upstream, outward=check or route.spend)

    async def _tell(self, refusal: Refusal) -> bool:
        """Refuse in the client's own protocol, if there is a way to."""
        if self._tunnelled or (self._relay and self._relay.replying):
            return False
        protocol: Protocol | None = "http"
        if not self._relay:
            async with asyncio.timeout(_OPENING_SECONDS):
                opening = await self._client.peek()
            protocol = protocol_of(opening) if opening else None
        if protocol in ("http", "tls"):
            words = refusal.response() if protocol == "http" else ACCESS_DENIED
            async with asyncio.timeout(_LINGER_SECONDS):
                await self._client.write(words)
        return protocol in ("http", "tls")


class Stream(Connection):
    """One request of an HTTP/2 client, which is decided and counted as a connection is."""

    def __init__(
        self, gate: "Gate", client: "ClientStream", place: tuple[str, int], secure: bool
    ) -> None:
        super().__init__(gate, client, place)
        self._route.prefers_h2 = True
        self._relay = relay.Relay(self._route, client, secure=secure)
        client.on_break = self.cut

    async def _serve(self) -> None:
        assert self._relay
        await self._route.admit()
        await self._relay.run(once=True)


def protocol_of(opening: bytes) -> Protocol | None:
    """None where more bytes are needed to tell."""
    if opening[0] == _HANDSHAKE:
        return None if len(opening) < 2 else "tls" if opening[1] == 3 else "other"
    line, ended, _ = opening.lstrip().partition(b"\n")
    if ended:
        is_http = _ENDS_LIKE_HTTP.search(_ending(line))
        return "http" if is_http and not line.startswith(_HTTP2_PREFACE) else "other"
    if not _STARTS_LIKE_HTTP.fullmatch(line):
        return "other"
    return None if len(opening) < _SURELY_HTTP else "http"


def _ending(line: bytes) -> bytes:
    """The last bytes of `line`. Servers accept a padded version, so padding is cut short."""
    bare = line.rstrip()
    stem = bare.rstrip(b"0123456789.")
    return stem[-16:] + bare[len(stem) :][:3] + line[len(bare) :][:1]


class LateOpening:
    """Watches a stream taken for neither, in case its opening was only slow to come."""

    def __init__(self) -> None:
        self._seen: bytes | None = b""

    def turns_out_web(self, data: bytes) -> bool:
        if self._seen is None:
            return False
        seen = self._seen + data
        if protocol_of(seen) in ("tls", "http"):
            return True
        # A request line shows at its end, so the middle of a long one need not be kept.
        line = seen.lstrip()
        self._seen = None if b"\n" in line else line[:32] + _ending(line[32:])
        return False


class Hello:
    """Reads a ClientHello, which may be cut across any number of records. The time is linear."""

    def __init__(self) -> None:
        self.opening = bytearray()
        """All that it was fed."""
        self._message = bytearray()
        self._start = 0

    def feed(self, data: bytes) -> str | None:
        """The server's name: "" if it has none, and None if more bytes are needed.

        Raises `ValueError` for a hello that is malformed, or that servers could read in two ways.
        """
        self.opening += data
        opening, message = self.opening, self._message
        while len(message) < (size := 4 + int.from_bytes(message[1:4])):
            head = opening[self._start : self._start + 5]
            end = self._start + 5 + int.from_bytes(head[3:])
            if end > LONGEST_OPENING or (head and head[0] != _HANDSHAKE):
                raise ValueError("that is not a hello")
            if end > len(opening):
                return None
            message += opening[self._start + 5 : end]
            self._start = end
        if message[0] != _CLIENT_HELLO:
            raise ValueError("that is not a hello")
        return _server_name(memoryview(message[4:size]))


def _server_name(hello: memoryview) -> str:
    rest = hello[34:]  # After the version and the random bytes.
    for width in (1, 2, 1):  # The session, the ciphers and the compression methods.
        _, rest = _vector(rest, width)
    extensions, rest = _vector(rest, 2) if rest else (rest, rest)
    names, is_ambiguous = [], bool(rest)
    while extensions:
        kind = int.from_bytes(extensions[:2])
        body, extensions = _vector(extensions[2:], 2)
        if kind == _SERVER_NAME:
            entries, more = _vector(body, 2)
            name, others = _vector(entries[1:], 2)
            is_ambiguous |= bool(more or others or entries[0])
            names.append(str(name, "ascii"))
    if is_ambiguous or len(names) > 1:
        raise ValueError("the hello is ambiguous")
    return names[0] if names else ""


def _vector(data: memoryview, width: int) -> tuple[memoryview, memoryview]:
    end = width + int.from_bytes(data[:width])
    if end > len(data):
        raise ValueError("the hello is cut short")
    return data[width:end], data[end:]
