"""A client's functions, as the serving side calls them: host functions, credentials and hooks."""

import asyncio
import json
import threading
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakSet

from fumehood.audit.events import Event, EventsDropped
from fumehood.audit.hooks import Relay
from fumehood.audit.recorder import Recorder
from fumehood.errors import FumehoodError, FunctionError
from fumehood.options import Options
from fumehood.rpc.messages import CallFunction, EventPart, FetchSecret
from fumehood.rpc.peer import Peer
from fumehood.supervisor.core import Supervisor
from fumehood.supervisor.functions import MOST_RESULT_BYTES, Call, Offer
from fumehood.supervisor.recording import Recording

_MOST_UNSENT_EVENTS = 4 << 20
_EVENT_PART = 100_000  # Quoted again, it still fits in a frame.
_FIRST_FETCH_SECONDS = 30.0


class Callbacks:
    """Those of one client."""

    def __init__(self, peer: Peer, hook: Callable[[], "Audience"]) -> None:
        self.wants_events = False
        self._dropped = 0
        self._peer = peer
        self._hook = hook
        self._offers: WeakSet[Offer] = WeakSet()

    def resolve(self, kind: str, reference: str) -> Callable[..., Any]:
        if kind == "credentials":
            return _Secret(self._peer, reference).fetch
        if kind == "hooks":
            self.wants_events = True
            return self._hook()
        self._offers.add(offer := Offer(partial(self._invoke, reference)))
        return offer

    def withdraw(self) -> None:
        self.wants_events = False
        for offer in self._offers:
            offer.withdrawn = True

    def tell(self, event: Event) -> None:
        """As notices, so that the client has it before the reply to the call that caused it."""
        if not self.wants_events:
            return
        if self._peer.unsent > _MOST_UNSENT_EVENTS:
            self._dropped += 1
            return
        if count := self._dropped:
            self._dropped = 0
            self.tell(EventsDropped(time=event.time, count=count, reason="the client fell behind"))
        text = json.dumps({"type": event.type, **vars(event)})
        for start in range(0, len(text), _EVENT_PART):
            end = start + _EVENT_PART
            self._peer.tell(EventPart(text[start:end], last=end >= len(text)))

    async def _invoke(self, reference: str, call: Call) -> object:
        arguments = json.dumps([call.args, call.kwargs]).encode()
        try:
            answer = await self._peer.perform(CallFunction(reference, call.name, arguments))
            return json.loads(answer[:MOST_RESULT_BYTES])["result"]
        except (FumehoodError, OSError, ValueError, LookupError, TypeError, RecursionError):
            raise FunctionError(
                f"the owner left before {call.name} returned, so it may or may not have run"
            ) from None


class _Secret:
    """A credential's function. Once its client has left, the last value stands in for it."""

    def __init__(self, peer: Peer, reference: str) -> None:
        self._peer = peer
        self._reference = reference
        self._last: str | None = None

    async def fetch(self) -> str:
        try:
            self._last = await self._peer.perform(FetchSecret(self._reference))
        except FumehoodError:
            if self._last is None or not self._peer.ended:
                raise
        return self._last


async def fetch_secrets(options: Options) -> None:
    """So that each has a value when its client has left. A failure shows at the first request."""
    fetches: list[Awaitable[object]] = [
        secret.fetch()
        for credential in options.credentials
        if isinstance(secret := getattr(credential._secret, "__self__", None), _Secret)
    ]
    if fetches:
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_FETCH_SECONDS):
                await asyncio.gather(*fetches, return_exceptions=True)


class Audience(Relay):
    """The one hook of a sandbox. It passes each event to the clients that have hooks."""

    def __init__(self, key: object, clients: Callable[[], Iterable[Callbacks]]) -> None:
        self.key = key
        self._clients = clients
        self._loop = asyncio.get_running_loop()
        self._thread = threading.current_thread()

    def __call__(self, event: Event) -> None:
        if threading.current_thread() is self._thread:
            for client in self._clients():
                client.tell(event)
        else:
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self, event)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Audience) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def join(self, supervisor: Supervisor) -> None:
        """Hear a sandbox that may have been started without hooks."""
        if not supervisor.network.options.hooks:
            supervisor.network.options = replace(supervisor.network.options, hooks=(self,))
        if recording := supervisor.guest.recording:
            if self not in (hooks := recording.recorder.hooks):
                # A fork starts with its parent's.
                recording.recorder.hooks = (*(h for h in hooks if type(h) is not Audience), self)
            return
        Recording(supervisor, Recorder(replace(supervisor.network.options, hooks=(self,)))).begin()
