"""The client's end of a session: it dials, and after a break it dials again."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fumehood.errors import BackendUnavailable, FumehoodError
from fumehood.rpc import line, plain
from fumehood.rpc.line import Transport
from fumehood.rpc.peer import Peer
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
