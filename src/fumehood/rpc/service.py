"""The serving side: takes connections, and keeps each client's session until it has gone."""

import asyncio
import os
import secrets
from contextlib import suppress
from typing import Any

from fumehood.errors import BackendUnavailable, FumehoodError, RateLimited, SandboxGone
from fumehood.manager import ManagedSandbox, Manager
from fumehood.rpc import line, plain
from fumehood.rpc.line import Transport
from fumehood.rpc.policy import SessionPolicy
from fumehood.rpc.session import Session
from fumehood.tasks import Tasks
from fumehood.wire.frames import ProtocolError

_GREETING_SECONDS = 30.0


class Service:
    """The sessions of one daemon or server."""

    def __init__(self, manager: Manager) -> None:
        self.manager = manager
        self.sessions: dict[str, Session] = {}
        self._expiries: dict[str, asyncio.TimerHandle] = {}
        self._connections: dict[str, Transport] = {}
        self._ending = Tasks()
        manager.on_change.append(self._announce)

    def _announce(self, managed: ManagedSandbox) -> None:
        for session in self.attached(managed.record.owner, managed.record.name):
            session.announce()

    @property
    def idle(self) -> bool:
        return not (self.sessions or self._ending)

    def attached(self, owner: str, name: str) -> "list[Session]":
        return [it for it in self.sessions.values() if (it.policy.owner, it.name) == (owner, name)]

    async def serve(self, transport: Transport, policy: SessionPolicy) -> None:
        """Serve one connection until it ends, and close it. Its client has been authenticated."""
        try:
            with suppress(OSError, ProtocolError):
                async with asyncio.timeout(_GREETING_SECONDS):
                    greeting, early = await line.hear_greeting(transport)
                    try:
                        token = self._admit(greeting, policy)
                    except FumehoodError as error:
                        await line.greet(transport, **self.refusal(error))
                        return
                await self._carry(token, transport, greeting.get("received"), early)
        finally:
            transport.close()

    def refusal(self, error: FumehoodError) -> dict[str, Any]:
        return plain.error_message(error) or {}

    def end_sessions(self, owner: str | None = None) -> None:
        """End those of `owner`, or all, with their unnamed sandboxes."""
        for token, session in list(self.sessions.items()):
            if owner in (None, session.policy.owner):
                self._end(token)

    async def shutdown(self) -> None:
        self.end_sessions()
        if self._ending:
            await asyncio.wait(self._ending)

    def _admit(self, greeting: dict[str, Any], policy: SessionPolicy) -> str:
        if greeting.get("protocol") != line.PROTOCOL:
            which = "" if policy.owner else f" (process {os.getpid()})"
            raise BackendUnavailable(
                f"the fumehood that runs the sandboxes{which} speaks version {line.PROTOCOL} of"
                " the protocol, and this one does not; use the same fumehood on both sides"
            )
        if (token := greeting.get("session")) is not None:
            session = self.sessions.get(token) if isinstance(token, str) else None
            if session is None or session.policy.owner != policy.owner:
                raise SandboxGone("the session has ended; open the sandbox again")
            return str(token)
        own = sum(it.policy.owner == policy.owner for it in self.sessions.values())
        if own >= policy.most_sessions:
            raise RateLimited(f"{own} clients are attached already; close a sandbox first", 1.0)
        self.sessions[token := secrets.token_hex(16)] = Session(self, policy)
        return token

    async def _carry(self, token: str, transport: Transport, received: Any, early: bytes) -> None:
        session = self.sessions[token]
        policy, carried = session.policy, session.peer.line
        self._connections[token] = transport
        if expiry := self._expiries.pop(token, None):
            expiry.cancel()
        carried.drop()
        try:
            async with asyncio.timeout(_GREETING_SECONDS):
                await line.greet(
                    transport,
                    session=token,
                    received=carried.received,
                    grace=policy.grace,
                    silence=policy.silence,
                    listens=policy.listens,
                )
            if self._connections.get(token) is transport:
                await carried.carry(transport, received, early, policy.silence)
        finally:
            if self._connections.get(token) is transport:
                if carried.ended or not policy.grace:
                    self._end(token)
                else:
                    loop = asyncio.get_running_loop()
                    self._expiries[token] = loop.call_later(policy.grace, self._end, token)

    def _end(self, token: str) -> None:
        self._connections.pop(token, None)
        if expiry := self._expiries.pop(token, None):
            expiry.cancel()
        session = self.sessions.pop(token)
        session.peer.end()
        self._ending.start(session.leave())
