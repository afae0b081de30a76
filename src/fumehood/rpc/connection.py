"""The client's end of a session: it dials, dials again after a break, and answers calls back."""

import asyncio
import builtins
import json
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from fumehood.errors import BackendUnavailable, FumehoodError, FunctionError
from fumehood.ops import Operation, Reply
from fumehood.rpc import line, messages, plain
from fumehood.rpc.line import Transport
from fumehood.rpc.messages import Labels, SandboxInfo
from fumehood.rpc.peer import Peer
from fumehood.snapshots import Snapshot
from fumehood.snapshots.database import snapshot_of
from fumehood.snapshots.store import read_file, write_file
from fumehood.supervisor.functions import Call, Offer, encode_result
from fumehood.wire import frames
from fumehood.wire.frames import ProtocolError

Dial = Callable[[], Awaitable[Transport]]
"""Raises `OSError` if another try may succeed, and `FumehoodError` if none will."""

_GREETING_SECONDS = 30.0
_FIRST_TRIES = 5  # A daemon may be on its way out.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0

_LOST = "the connection to the sandbox was lost, and calls under way with it"

_carrying: dict[Peer, asyncio.Task[None]] = {}


class NotNow(OSError):
    """From a `Dial`. A session that has begun tries again, and one that has not raises `error`."""

    def __init__(self, error: FumehoodError) -> None:
        self.error = error


@dataclass(frozen=True)
class Welcome:
    """The serving side's greeting."""

    session: str
    received: int
    grace: float
    """Seconds for which the session waits for its client to come back."""
    silence: float | None
    listens: bool
    """Whether ports are published on the serving side."""


async def connect(
    dial: Dial, answerers: Iterable[object] = (), on_end: Callable[[], object] = lambda: None
) -> tuple[Peer, Welcome]:
    """Begin a session. It lasts until `peer.end()`, or until it cannot be reached any more."""
    for tries_left in reversed(range(_FIRST_TRIES)):
        try:
            transport, welcome, early = await _shake_hands(dial, None, 0)
            break
        except NotNow as refusal:
            raise refusal.error from None
        except OSError as error:
            if not tries_left or isinstance(error, TimeoutError):
                cause = error.strerror or type(error).__name__
                raise BackendUnavailable(
                    f"cannot reach the process that runs the sandboxes ({cause}); try again"
                ) from None
            await asyncio.sleep(_SHORTEST_PAUSE)
    peer = Peer(serving=False)
    for answerer in answerers:
        peer.serve(answerer)

    def ended(task: asyncio.Task[None]) -> None:
        del _carrying[peer]
        transport.close()
        peer.end(_LOST)
        on_end()

    task = _carrying[peer] = asyncio.create_task(_keep_up(dial, peer, transport, welcome, early))
    task.add_done_callback(ended)
    return peer, welcome


async def hang_up(peer: Peer) -> None:
    """End a session, and wait a little for the goodbye to go out, which spares it the grace."""
    peer.end()
    if task := _carrying.get(peer):
        await asyncio.wait([task], timeout=_LONGEST_PAUSE)
        task.cancel()


async def _keep_up(
    dial: Dial, peer: Peer, transport: Transport, welcome: Welcome, early: bytes
) -> None:
    try:
        while True:
            await peer.line.carry(transport, welcome.received, early, welcome.silence)
            pause = _SHORTEST_PAUSE
            async with asyncio.timeout(welcome.grace):
                while True:
                    if peer.line.ended or not welcome.grace:
                        return
                    with suppress(OSError):
                        again = _shake_hands(dial, welcome.session, peer.line.received)
                        transport, welcome, early = await again
                        break
                    await asyncio.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
    except TimeoutError:
        peer.end(f"{_LOST}: the server was away for {welcome.grace:g} s; check it, and try again")
    except FumehoodError as error:
        peer.end(f"{_LOST}: {error}")


async def _shake_hands(
    dial: Dial, session: str | None, received: int
) -> tuple[Transport, Welcome, bytes]:
    transport = await dial()
    try:
        async with asyncio.timeout(_GREETING_SECONDS):
            await line.greet(transport, session=session, received=received)
            greeting, early = await line.hear_greeting(transport)
        return transport, _welcome(greeting), early
    except BaseException as error:
        transport.close()
        if isinstance(error, ProtocolError):
            raise BackendUnavailable("what answered is not fumehood; check the address") from None
        raise


def _welcome(greeting: dict[str, Any]) -> Welcome:
    if greeting.get("leaving") is True:
        raise ConnectionResetError
    if "error" in greeting:
        raise plain.error_of(greeting)
    if greeting.get("protocol") != line.PROTOCOL:
        raise BackendUnavailable(
            "the fumehood that runs the sandboxes speaks another version of the protocol; upgrade"
            " the older of the two"
        )
    welcome: Welcome = plain.revive(Welcome, greeting)
    return welcome


class Answering:
    """The functions that one client has offered."""

    def __init__(self, hooks: Sequence[Callable[..., object]] = ()) -> None:
        self._hooks = hooks
        self._parts: list[str] = []
        self._known: dict[str, Callable[..., Any]] = {}

    def refer(self, kind: str, function: Callable[..., Any]) -> str:
        self._known[reference := f"{kind}-{id(function):x}"] = function
        return reference

    async def settle(self) -> None:
        """Let quick hooks catch up, before a call returns to the user."""
        if self._hooks:
            from fumehood.audit import hooks

            await hooks.settle(self._hooks)

    def _find(self, kind: str, reference: str) -> Callable[..., Any]:
        if not reference.startswith(kind) or reference not in self._known:
            raise plain.Malformed("it names a function that was never offered")
        return self._known[reference]

    async def _function(self, op: messages.CallFunction) -> bytes:
        kinds = tuple[list[Any], dict[str, Any] | None]
        args, kwargs = plain.revive(kinds, json.loads(op.arguments))
        result = await self._find("functions", op.reference)(Call(op.name, args, kwargs))
        return encode_result(op.name, result)

    async def _credential(self, op: messages.FetchSecret) -> str:
        from fumehood.firewall.gate import _call

        function = self._find("credentials", op.reference)
        try:
            value = await _call(function)
        except Exception as error:
            # Only its kind: the text could hold a secret.
            raise FunctionError(type(error).__name__) from None
        return value if isinstance(value, str) else ""

    def _event(self, op: messages.EventPart) -> None:
        from fumehood.audit import events, hooks

        self._parts.append(op.part)
        if not op.last:
            return
        text, self._parts = "".join(self._parts), []
        fields = frames.decode_message(text.encode())
        if kind := events.BY_TYPE.get(str(fields.pop("type", ""))):
            hooks.deliver(self._hooks, plain.revive(kind, fields))


class FarStore:
    """Its calls on snapshots are those of `SnapshotStore`."""

    def __init__(self, dial: Dial) -> None:
        self._dial = dial
        self._answering = Answering()

    async def sandboxes(self, labels: Labels, state: str | None) -> builtins.list[SandboxInfo]:
        return await self._perform(messages.ListSandboxes(labels, state))

    async def sweep(self, offers: Mapping[str, Offer], labels: Labels) -> int:
        functions = {name: self._answering.refer("functions", it) for name, it in offers.items()}
        return await self._perform(messages.Sweep(functions, labels))

    async def list(self) -> builtins.list[Snapshot]:
        return [*map(snapshot_of, await self._perform(messages.ListSnapshots()))]

    async def delete(self, reference: str) -> bool:
        return await self._perform(messages.DeleteSnapshot(reference))

    async def export(self, reference: str, path: str | os.PathLike[str]) -> None:
        async with (
            self._session() as peer,
            aclosing(peer.stream(messages.ExportSnapshot(reference))) as pieces,
        ):
            await write_file(pieces, path)

    async def import_(self, path: str | os.PathLike[str], name: str | None = None) -> Snapshot:
        async with self._session() as peer, aclosing(read_file(path)) as pieces:
            return snapshot_of(await peer.perform(messages.ImportSnapshot(pieces, name)))

    async def _perform(self, op: Operation[Reply]) -> Reply:
        async with self._session() as peer:
            return await peer.perform(op)

    @asynccontextmanager
    async def _session(self) -> AsyncIterator[Peer]:
        peer, _ = await connect(self._dial, [self._answering])
        try:
            yield peer
        finally:
            await hang_up(peer)
