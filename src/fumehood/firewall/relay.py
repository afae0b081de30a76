"""Carries HTTP one request at a time: checks it, adds credentials, and masks the reply.

Every message is parsed and written anew, so the server reads exactly what was checked. Bodies pass
piece by piece, and both ways at once.
"""

import asyncio
from contextlib import AsyncExitStack

import h11

from fumehood.firewall import messages, paths
from fumehood.firewall.masking import FrameMasker
from fumehood.firewall.messages import Headers, Target, value_of
from fumehood.firewall.pipes import TURN, PacedPipe, Pipe, splice
from fumehood.firewall.policy import Refusal, Unreachable
from fumehood.firewall.reply import PIECE, Reply
from fumehood.firewall.route import Route
from fumehood.options.network_hosts import authority

HEAD_SECONDS = 60.0
"""How long a client may take over a request's head, or stay idle before it."""
_BOTH_DONE = {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}


class Relay:
    """With a `route` that has no host yet, it is a proxy, and each request names its own."""

    def __init__(self, route: Route, client: Pipe, *, secure: bool = False) -> None:
        self.replying = False
        """Whether a reply has begun, so that a refusal can no longer be sent in its place."""
        self._route = route
        self._client = client
        self._secure = secure
        self._is_proxy = not route.host
        self._inner = h11.Connection(h11.SERVER, messages.LONGEST_HEAD)
        self._outer = h11.Connection(h11.CLIENT)
        self._upload_failure: Exception | None = None

    async def run(self, *, once: bool = False) -> tuple[str, int] | None:
        """Serve requests to the end, or to a CONNECT, whose host and port are returned."""
        while request := await self._next_request():
            target = messages.target_of(request)
            if request.method == b"CONNECT":
                if not self._is_proxy:
                    raise Refusal(f"{self._route.host} may not be used as a proxy")
                self._client.unread(self._inner.trailing_data[0])
                return target.place
            await self._exchange(request, target)
            self._route.request = None
            if once or self._inner.states != _BOTH_DONE:
                break
            self._inner.start_next_cycle()
            self.replying = False
        return None

    async def _next_request(self) -> h11.Request | None:
        try:
            async with asyncio.timeout(HEAD_SECONDS):
                event = await self._from_client()
        except TimeoutError:
            if self._inner.trailing_data[0]:
                raise Refusal("the request did not arrive in time", 408) from None
            return None
        return event if isinstance(event, h11.Request) else None

    async def _from_client(self) -> object:
        await self._take_turn(self._inner)
        try:
            while (event := self._inner.next_event()) is h11.NEED_DATA:
                self._inner.receive_data(await self._client.read())
                await self._take_turn(self._inner)
        except h11.RemoteProtocolError as error:
            if error.error_status_hint == 431:
                raise Refusal("the request's header is over 64k", 431) from None
            raise Refusal("the request is not well-formed HTTP", 400) from None
        return event

    async def _take_turn(self, parser: h11.Connection) -> None:
        """A head is parsed all at once, so it costs by its size."""
        awaits_head = parser.their_state in (h11.IDLE, h11.SEND_RESPONSE)
        await self._route.gate.turns.take(len(parser.trailing_data[0]) if awaits_head else 0)

    async def _exchange(self, request: h11.Request, target: Target) -> None:
        route, gate = self._route, self._route.gate
        method, resolved = request.method.decode(), paths.resolve(target.path)
        has_body = bool(
            value_of(request, b"transfer-encoding")
            or value_of(request, b"content-length").strip(b"0")
        )
        route.request = (method, resolved)
        route.sends = has_body or value_of(request, b"upgrade").lower() == b"websocket"
        await self._check_place(request, target)
        await route.admit_request(method, resolved)

        secure = target.secure if self._is_proxy else self._secure
        is_new = await route.open("https" if secure else "http")
        if is_new:
            self._outer = h11.Connection(h11.CLIENT, 2 * messages.LONGEST_HEAD)
        added, note = await gate.headers_for(route.host, route.port, method, resolved, secure)
        route.has_credential = bool(added)
        masked = gate.policy.has_credential(route.host, route.port)
        guarded = masked or gate.policy.checks_requests(route.host, route.port)
        line = (resolved if guarded else target.path) + target.query
        if proxy := route.forwarding_proxy:
            line = f"http://{authority(route.host, route.port)}{line}"
            if proxy.login:
                added.append((b"Proxy-Authorization", proxy.login.encode()))
                gate.secrets.remember(proxy.login)
                masked = True
        headers = self._request_headers(request, added, guarded, masked, has_body)
        head = self._outer.send(h11.Request(method=request.method, target=line, headers=headers))
        route.spend(head)
        route.log_allowed(note)

        reply = Reply(self._inner, route.host, gate.secrets.spellings if masked else frozenset())
        reply.has_trailers = route.prefers_h2 or b"trailers" in value_of(request, b"te").lower()
        await self._carry(head, has_body, reply, is_new)
        if self._outer.their_state is h11.SWITCHED_PROTOCOL:
            await self._carry_upgraded(request, reply)
        elif self._outer.states == _BOTH_DONE and not self._outer.trailing_data[0]:
            self._outer.start_next_cycle()
            route.reusable = True
        else:
            route.hang_up()

    async def _check_place(self, request: h11.Request, target: Target) -> None:
        route = self._route
        if self._is_proxy and target.place != (route.host, route.port):
            if target.place is None:
                raise Refusal("a request to the proxy needs a whole URL", 400)
            route.aim(*target.place)
            await route.admit()
        header = value_of(request, b"host").decode("latin-1")
        named = messages.host_and_port(header, route.port) if header else None
        if named and not (self._is_proxy or self._secure):
            await route.follow_alias(named[0])
        for place in (target.place, named):
            if place and place != (route.host, route.port):
                raise Refusal(
                    f"the request names {authority(*place)}, on a connection to"
                    f" {authority(route.host, route.port)}"
                )

    def _request_headers(
        self, request: h11.Request, added: Headers, guarded: bool, masked: bool, has_body: bool
    ) -> Headers:
        route = self._route
        host = value_of(request, b"host") or authority(route.host, route.port).encode()
        dropped = {b"host", *(messages.OVERRIDES if guarded else ())}
        if masked:
            # A secret in what is compressed may cost the reply, and its size would tell of one.
            added = [*added, (b"Accept-Encoding", b"identity")]
            dropped.add(b"sec-websocket-extensions")
            if value_of(request, b"grpc-accept-encoding"):
                added.append((b"grpc-accept-encoding", b"identity,deflate,gzip"))
        upgrade = value_of(request, b"upgrade")
        if has_body and request.method not in messages.EXPECT_A_BODY:
            # A server that ignores such a body would read it as the next request.
            added = [*added, (b"Connection", b"close")]
        elif upgrade.lower() == b"websocket" or (
            # After any other upgrade, requests could follow that we would not see.
            upgrade and not (guarded or masked) and b"h2" not in upgrade.lower()
        ):
            added = [*added, (b"Connection", b"Upgrade"), (b"Upgrade", upgrade)]
        dropped.update(messages.plain_name(name) for name, _ in added)
        return [(b"Host", host), *messages.passed_on(request.headers.raw_items(), dropped), *added]

    async def _carry(self, head: bytes, has_body: bool, reply: Reply, is_new: bool) -> None:
        upstream = self._route.upstream
        assert upstream
        uploading = None
        try:
            if has_body:
                uploading = asyncio.create_task(self._upload(upstream, head))
            else:
                await self._from_client()
                await upstream.write(head + self._outer.send(h11.EndOfMessage()))
            async with AsyncExitStack() as places:
                await self._download(upstream, reply, places)
        except (OSError, h11.ProtocolError):
            if self._upload_failure:
                raise self._upload_failure from None
            if self.replying or not is_new:
                # A server may drop an idle connection at any time. Clients know to try again.
                raise ConnectionResetError from None
            raise Unreachable(f"{self._route.host} sent no well-formed HTTP reply") from None
        finally:
            if uploading:
                uploading.cancel()
                await asyncio.wait([uploading])

    async def _upload(self, upstream: Pipe, data: bytes) -> None:
        while True:
            try:
                await upstream.write(data)
            except OSError:
                return  # The server may have replied already.
            if self._outer.our_state is not h11.SEND_BODY:
                return
            try:
                event = await self._from_client()
                # Trailers are dropped: they could carry what the head may not.
                sent = event if isinstance(event, h11.Data) else h11.EndOfMessage()
                data = self._route.spend(self._outer.send(sent))
            except (Refusal, OSError, h11.ProtocolError) as failure:
                self._upload_failure = failure
                upstream.abort()
                return

    async def _download(self, upstream: Pipe, reply: Reply, places: AsyncExitStack) -> None:
        gate = self._route.gate
        ready: list[bytes] = []
        size = 0
        while True:
            await self._take_turn(self._outer)
            event = self._outer.next_event()
            for count, piece in enumerate(reply.translate(event)):
                ready += [piece] if piece else []
                size += len(piece)
                if size >= PIECE:
                    await self._send(ready)
                    size = 0
                if count > 1:  # It is being decoded, and may be a thousand times its size.
                    await gate.turns.take(TURN // 4)
            if event is h11.NEED_DATA:
                await self._send(ready)
                size = 0
                await self._release_if_quiet(upstream, reply)
                self._outer.receive_data(await upstream.read())
            elif event is h11.PAUSED or isinstance(event, h11.EndOfMessage):
                return await self._send(ready)
            elif isinstance(event, h11.ConnectionClosed):
                raise ConnectionResetError
            elif isinstance(event, h11.Response) and reply.takes_much_memory:
                await places.enter_async_context(gate.decoding)

    async def _release_if_quiet(self, upstream: Pipe, reply: Reply) -> None:
        if (patience := reply.patience) is not None:
            try:
                async with asyncio.timeout(patience):
                    await upstream.peek()
            except TimeoutError:
                await self._send([reply.pause()])

    async def _send(self, pieces: list[bytes]) -> None:
        if data := b"".join(pieces):
            self.replying = self._inner.our_state is not h11.SEND_RESPONSE
            await self._client.write(data)
        pieces.clear()

    async def _carry_upgraded(self, request: h11.Request, reply: Reply) -> None:
        upstream = self._route.upstream
        assert upstream
        self._client.unread(self._inner.trailing_data[0])
        upstream.unread(self._outer.trailing_data[0])
        if value_of(request, b"upgrade").lower() != b"websocket":
            self._route.tunnel = "other"  # So that a new request rule closes it.
        inward = FrameMasker(reply.secrets).feed if reply.secrets else None
        if inward:  # Frames can be three bytes long, and each is masked.
            upstream = PacedPipe(upstream, self._route.gate.turns)
        await splice(self._client, upstream, outward=self._route.spend, inward=inward)
