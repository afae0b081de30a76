"""A sandbox's network, as its supervisor sees it. The firewall loads only once it is needed."""

import asyncio
import dataclasses
import os
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from fumehood.attempts import Entry
from fumehood.errors import ConfigError
from fumehood.options import Options, network
from fumehood.protections import Protection
from fumehood.supervisor.guest_connection import GuestConnection
from fumehood.tasks import Tasks
from fumehood.wire.channels import Channel

if TYPE_CHECKING:
    from fumehood.firewall.gate import Ask, Gate
    from fumehood.supervisor.packages.installing import Installing
    from fumehood.supervisor.peers import Peer

_BUNDLE_VARIABLES = (
    "SSL_CERT_FILE",  # OpenSSL, and so Python, httpx and Ruby; also uv, Go and rustls.
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "CONDA_SSL_VERIFY",
    "MAMBA_SSL_VERIFY",
    "DENO_CERT",
    "PERL_LWP_SSL_CA_FILE",
    "HTTPLIB2_CA_CERTS",
    "NIX_SSL_CERT_FILE",
    "HEX_CACERTS_PATH",
    "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE",
)
_JAVA = "JAVA_TOOL_OPTIONS"
_SHOWN_RULES = 8
_MOST_UNREAD = 1000
_OWN_SERVERS = "localhost,127.0.0.1,::1,0.0.0.0,sandbox,.localhost"


class Network:
    """The rules in force, and what the guest has been told of them."""

    def __init__(self, guest: GuestConnection, options: Options) -> None:
        self.options = options
        """With the latest `update` in them."""
        self.log = guest.attempts
        self.variables: dict[str, str] = {}
        """What tools need in their environment to find the proxy and the certificates."""
        self._guest = guest
        self.gate: Gate | None = None
        self._peers: dict[str, Peer] = {}
        self._lookups = Tasks()
        self._questions: dict[str, asyncio.Future[bool]] = {}
        self._updating = asyncio.Lock()
        self._telling = asyncio.Lock()
        self._told: object = None
        self._guest_variables: dict[str, str] = {}
        guest.services["network.lookup"] = self._look_up
        guest.environment = self.environment
        self._watching: set[Callable[[None], None]] = set()
        guest.after_end(self._end_watches)

    @cached_property
    def installing(self) -> "Installing":
        from fumehood.supervisor.packages.installing import Installing

        return Installing(self._guest, bool(self.options.packages))

    async def start(self) -> None:
        if self.options.allow or self.options.credentials:
            self._open_gate()
            await self.update({})

    async def update(
        self, changes: Mapping[str, Any], then: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        """Replace these options, which are parsed already. `then` comes before the next update."""
        async with self._updating:
            options = dataclasses.replace(self.options, **changes) if changes else self.options
            is_ours = not changes.keys().isdisjoint(network.NAMES)
            gate = self._open_gate() if is_ours else self.gate
            if gate:
                await gate.apply(options)
            self.options = options
            if self._guest.recording:
                self._guest.recording.policy_changed(options)
            if then:
                await then()
        if not gate:
            return
        # Apart, so that shutting the network never waits for the guest, even behind another update.
        async with self._telling:
            await self._tell_guest(gate)
            self.variables = self._guest_variables | gate.variables
            if {"@pip", "@dev"} & set(options.allow) and options.step_layers is None:
                await self.installing.prepare(pip=True)

    async def join(self, peers: Mapping[str, GuestConnection]) -> None:
        """Let the code reach these sandboxes by name, on any port. Its own may be among them."""
        from fumehood.supervisor.peers import Peer

        self._peers = {name: Peer(guest) for name, guest in peers.items()}
        self._open_gate().peers = {name: it.connect for name, it in self._peers.items()}
        await self.update({})

    async def set_ask(self, ask: "Ask | None") -> None:
        """Have `ask` decide what no rule allows or denies. It cannot open a private address."""
        self._open_gate().ask = ask
        await self.update({})

    async def watch(self, asks: bool = False) -> AsyncGenerator[list[Entry], None]:
        """No entry, and then each one until the sandbox ends. A slow reader misses some."""
        waiting: asyncio.Queue[Entry | None] = asyncio.Queue()

        def note(entry: Entry | None) -> None:
            if entry is None or waiting.qsize() < _MOST_UNREAD:
                waiting.put_nowait(entry)

        async def ask(question: Entry) -> bool:
            assert question.rule
            if question.rule not in self._questions:
                if len(self._questions) >= _MOST_UNREAD:
                    return False
                self._questions[question.rule] = self._guest.loop.create_future()
                waiting.put_nowait(question)
            return await asyncio.shield(self._questions[question.rule])

        if asks and self.gate and self.gate.ask:
            raise ConfigError("another client answers for this sandbox's network; end it first")
        self.log.watchers.append(note)
        self._watching.add(note)
        try:
            if asks:
                await self.set_ask(ask)
            yield []
            while self._guest.alive and (entry := await waiting.get()):
                yield [entry]
        finally:
            self.log.watchers.remove(note)
            self._watching.remove(note)
            if self.gate and self.gate.ask is ask:
                self.gate.ask = None
                for rule in list(self._questions):
                    self.answer(rule, False)
                self.gate.review()

    def answer(self, rule: str, allows: bool) -> None:
        if question := self._questions.pop(rule, None):
            question.set_result(allows)

    def _end_watches(self) -> None:
        for note in self._watching:
            note(None)

    def protection(self, shut: Protection) -> Protection:
        """The back end's `shut`, with what the rules now in force open."""
        allow, openings = self.options.allow, []
        if allow:
            more = len(allow) - _SHOWN_RULES
            openings.append(
                ", ".join(allow[:_SHOWN_RULES]) + (f" and {more} more" if more > 0 else "")
            )
        if self._peers:
            openings.append(f"the sandboxes {', '.join(list(self._peers)[:_SHOWN_RULES])}")
        if self.gate and self.gate.ask:
            openings.append("what is approved when asked")
        if not openings:
            return shut
        by = f"{shut.by}; the host's firewall lets out {', and '.join(openings)}"
        return dataclasses.replace(shut, by=by)

    def environment(self, own: Mapping[str, str]) -> dict[str, str]:
        """`own` with our variables added. Tools read either case, so one of `own` replaces both."""
        if not self.variables:
            return {**self._guest.boundary.variables, **own}
        taken = {name.lower() for name in own}
        ours = {name: it for name, it in self.variables.items() if name.lower() not in taken}
        if _JAVA in own and _JAVA in self.variables:  # Of two settings, Java takes the later.
            own = {**own, _JAVA: f"{self.variables[_JAVA]} {own[_JAVA]}".strip()}
        return {**self._guest.boundary.variables, **ours, **own}

    def _open_gate(self) -> "Gate":
        if self.gate is None:
            from fumehood.firewall.gate import Gate

            # Programs in a copy of the memory have loaded its authority, and must find the same.
            boundary = self._guest.boundary
            boundary.secret = boundary.secret or os.urandom(32)
            self.gate = Gate(self.log, boundary.secret)
            self._guest.services["network.connect"] = self.gate.accept
        return self.gate

    def _look_up(self, channel: Channel, request: dict[str, Any]) -> None:
        name, ports = request.get("name"), []
        if isinstance(name, str) and re.fullmatch(r"[a-z0-9_.-]{1,253}", name):
            if name in self._peers:
                channel.on_close = self._lookups.start(self._look_up_peer(channel, name)).cancel
                return
            if self.gate:
                ports = self.gate.look_up(name)
            else:
                self.log.add(Entry(name, 0, False, f"no rule allows {name}", rule=name))
        channel.close({"ports": ports})

    async def _look_up_peer(self, channel: Channel, name: str) -> None:
        """A guest cannot listen on every port, so it is told those that are in use just now."""
        if (peer := self._peers[name]).guest is self._guest:
            channel.close({"own": True})
        else:
            channel.close({"ports": await peer.ports(), "peer": True})

    async def _tell_guest(self, gate: "Gate") -> None:
        request = {
            "loopback": gate.policy.loopback_targets(),
            "files": gate.files,
            # What a step of a build writes to its root is kept.
            "in_system": not self.options.readonly_root and self.options.step_layers is None,
        }
        news = (request, certificates := gate.certificates)
        if news == self._told:
            return
        reply = await self._configure(request, certificates)
        if not reply.get("roots"):
            from fumehood.firewall import tls

            roots = await asyncio.to_thread(tls.system_roots)
            reply = await self._configure(request, roots + certificates)
        self._told = news
        # The guest's words go only back to the guest.
        proxy, folder = (str(reply.get(key))[:1024] for key in ("proxy", "folder"))
        proxies = {"http_proxy": f"http://{proxy}", "https_proxy": f"http://{proxy}"}
        proxies["no_proxy"] = _OWN_SERVERS
        self._guest_variables = {
            **proxies,
            **{name.upper(): value for name, value in proxies.items()},
            **dict.fromkeys(_BUNDLE_VARIABLES, f"{folder}/bundle.pem"),
            "NODE_EXTRA_CA_CERTS": f"{folder}/extra.pem",  # Bun's too. It adds to their roots.
            "APT_CONFIG": f"{folder}/apt.conf",
            "SYSTEM_WGETRC": f"{folder}/wgetrc",
        }
        if certificates:  # Only then, since every JVM announces this variable.
            store = f"-Djavax.net.ssl.trustStore={folder}/java.p12"
            self._guest_variables[_JAVA] = f"{store} {str(reply.get('java'))[:4096]}".strip()

    async def _configure(self, request: dict[str, Any], certificates: bytes) -> dict[str, Any]:
        try:
            return await self._guest.send("network.configure", certificates, **request)
        except OSError as error:
            raise ConfigError(
                "the network's rules are in force, but the sandbox could not store its"
                f" certificates ({error.strerror}); make room in its home, or raise `disk`"
            ) from None
