"""Takes the code's calls of host functions, and holds them to their limits.

A call is a channel: a line of JSON each way. If the caller hangs up first, the call is cancelled.
While no owner offers its function, it waits.
"""

import asyncio
import itertools
import json
import math
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fumehood.errors import ConfigError, FunctionError, PolicyDenied
from fumehood.firewall.pipes import ChannelPipe
from fumehood.options.tokens import Tokens, sign, verify_token
from fumehood.supervisor.guest_connection import GuestConnection
from fumehood.supervisor.processes import driver
from fumehood.tasks import Tasks, discard
from fumehood.wire.channels import Channel

MOST_ARGUMENT_BYTES = 1 << 20
MOST_RESULT_BYTES = 8 << 20
MOST_DEPTH = 64
MOST_AT_ONCE = 16
MOST_WAITING = 24  # The guest opens 32, and the rest stay free for calls that can be answered.
_MOST_NAMES = 512
_MOST_OPEN = 64  # Twice what an honest guest opens.
_LONGEST_ERROR = 2000
_SMALL_CALL = 16 << 10

_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_STEPS = {**dict.fromkeys(b"[{", 1), **dict.fromkeys(b"]}", -1)}
_GLOBALS_JS = """\
for (const [name, value] of Object.entries(require("./index.js")))
  if (name !== "FunctionError")
    Object.defineProperty(globalThis, name, { value, writable: true, configurable: true });
"""


@dataclass(frozen=True)
class Call:
    """One call by the code. Its arguments are hostile."""

    name: str
    args: list[Any]
    kwargs: dict[str, Any] | None
    """None from JavaScript, which has no keywords."""


Invoke = Callable[[Call], Awaitable[object]]
"""Raises only `FunctionError`."""


class Offer:
    """An owner's function, as a value of `Options.functions`. Any other value is only a name."""

    def __init__(self, invoke: Invoke) -> None:
        self.invoke = invoke
        self.withdrawn = False
        """Set once its owner has detached."""

    def __call__(self, call: Call) -> Awaitable[object]:
        return self.invoke(call)


@dataclass(eq=False)
class _Waiting:
    name: str
    offer: "asyncio.Future[Offer]"
    answering: "asyncio.Task[Any] | None"


class FunctionCalls:
    """The host functions of one sandbox, and the calls that are under way."""

    def __init__(self, guest: GuestConnection) -> None:
        self._guest = guest
        self._names: list[str] = []
        self._built_in: dict[str, Invoke] = {}
        self._offers: dict[str, list[Offer]] = {}
        self._waiting: list[_Waiting] = []
        self._declaring = asyncio.Lock()
        self._decoding = asyncio.Lock()
        self._slots = asyncio.Semaphore(MOST_AT_ONCE)
        self._open = Tasks()
        guest.services["functions.call"] = self._accept

    async def provide(self, functions: Mapping[str, Invoke]) -> None:
        """Serve functions of the supervisor's own, which need no owner."""
        self._built_in |= functions
        await self._declare(functions)

    async def offer(self, functions: Mapping[str, object]) -> None:
        """Serve an owner's functions. A call goes to the latest `Offer`, or waits for one."""
        if taken := functions.keys() & self._built_in.keys():
            raise ConfigError(f"functions cannot have the name {min(taken)!r}; choose another")
        for name, offer in functions.items():
            if isinstance(offer, Offer):
                others = [it for it in self._offers.get(name, ()) if not it.withdrawn]
                self._offers[name] = others if offer in others else [*others, offer]
        self.relay(functions)
        await self._declare(functions)

    def relay(self, functions: Mapping[str, object]) -> "list[asyncio.Task[Any]]":
        """Have `functions` answer the calls that wait for them, and return those calls."""
        calls = []
        for waiting in self._waiting:
            offer = functions.get(waiting.name)
            if isinstance(offer, Offer) and not offer.withdrawn and not waiting.offer.done():
                waiting.offer.set_result(offer)
                calls += [waiting.answering] if waiting.answering else []
        return calls

    async def _declare(self, names: Iterable[str]) -> None:
        async with self._declaring:
            names = list(dict.fromkeys([*self._names, *names]))
            if names == self._names:
                return
            if len(names) > _MOST_NAMES:
                raise ConfigError(f"a sandbox can have {_MOST_NAMES} functions; offer fewer")
            guest = self._guest
            try:
                reply = await guest.call("functions.serve", files=_client_files(names))
            except OSError as error:
                raise ConfigError(
                    f"the sandbox could not set up `functions` ({error.strerror}); it needs a home"
                    " folder that it can write in, so check `mounts` and `disk`"
                ) from None
            if not self._names:
                # The guest's words go only back to the guest.
                ours = {"FUMEHOOD_FUNCTIONS_FOLDER": str(reply.get("folder"))[:1024]}
                others = guest.environment
                guest.environment = lambda own: others(own) | ours
            self._names = names

    def _accept(self, channel: Channel, request: dict[str, Any]) -> None:
        if len(self._open) >= _MOST_OPEN:
            channel.close({"error": "denied"})
            return
        channel.on_close = self._open.start(self._serve(ChannelPipe(channel))).cancel

    async def _serve(self, caller: ChannelPipe) -> None:
        try:
            with suppress(OSError):
                try:
                    call = await self._decode_in_turn(await _read_line(caller))
                    reply = await self._unless_abandoned(call, caller)
                except FunctionError as error:
                    reply = json.dumps({"error": str(error)[:_LONGEST_ERROR]}).encode() + b"\n"
                await caller.write(reply)
                await caller.end()
        finally:
            caller.close()

    async def _decode_in_turn(self, line: bytes) -> Call:
        """A flood of large calls gets at most a fifth of the loop's time, which sandboxes share."""
        if len(line) < _SMALL_CALL:
            return _decode(line, self._names)
        loop = self._guest.loop
        await self._decoding.acquire()
        began = loop.time()
        try:
            return _decode(line, self._names)
        finally:
            loop.call_later(4 * (loop.time() - began), self._decoding.release)

    async def _unless_abandoned(self, call: Call, caller: ChannelPipe) -> bytes:
        running = asyncio.create_task(self._run(call))
        hanging_up = asyncio.create_task(caller.read())
        try:
            await asyncio.wait([running, hanging_up], return_when=asyncio.FIRST_COMPLETED)
            if not running.done():
                raise ConnectionResetError
            return running.result()
        finally:
            discard(running)
            discard(hanging_up)

    async def _run(self, call: Call) -> bytes:
        while True:
            offer = None if call.name in self._built_in else await self._offer_for(call.name)
            async with self._slots:
                if not (offer and offer.withdrawn):
                    invoke = offer or self._built_in[call.name]
                    if recording := self._guest.recording:
                        recording.traffic.function_called(call.name)
                    return encode_result(call.name, await invoke(call))

    async def _offer_for(self, name: str) -> Offer:
        for offer in reversed(self._offers.get(name, ())):
            if not offer.withdrawn:
                return offer
        if len(self._waiting) >= MOST_WAITING:
            raise FunctionError(
                f"no owner is attached, and {MOST_WAITING} calls wait for one already; try later"
            )
        waiting = _Waiting(name, self._guest.loop.create_future(), asyncio.current_task())
        self._waiting.append(waiting)
        try:
            return await waiting.offer
        finally:
            self._waiting.remove(waiting)


async def _read_line(caller: ChannelPipe) -> bytes:
    line = bytearray()
    while not line.endswith(b"\n"):
        if not (data := await caller.read()):
            raise ConnectionResetError
        line += data
        if len(line) > MOST_ARGUMENT_BYTES:
            raise FunctionError(f"the arguments are over {MOST_ARGUMENT_BYTES} bytes; send less")
    return bytes(line)


def _decode(line: bytes, names: Sequence[str]) -> Call:
    if _is_deeper(line, MOST_DEPTH + 2):
        raise FunctionError(f"an argument is nested over {MOST_DEPTH} deep; flatten it")
    try:
        message = json.loads(line.decode(), parse_constant=_finite, parse_float=_finite)
        call = Call(message["name"], message["args"], message.get("kwargs"))
        if not (isinstance(call.args, list) and isinstance(call.kwargs, dict | None)):
            raise ValueError
    except (ValueError, LookupError, TypeError):
        raise FunctionError("the call is not valid JSON, or a number in it is too large") from None
    if call.name not in names:
        raise FunctionError(f"the host has no such function; it has {', '.join(names)}")
    return call


def encode_result(name: str, result: object) -> bytes:
    try:
        text = json.dumps({"result": result}, allow_nan=False, ensure_ascii=False)
    except Exception:
        raise FunctionError(f"{name} ran, but what it returned is not JSON") from None
    line = text.encode(errors="backslashreplace") + b"\n"
    if len(line) > MOST_RESULT_BYTES:
        raise FunctionError(
            f"{name} ran, but returned over {MOST_RESULT_BYTES} bytes; ask for less"
        )
    if _is_deeper(line, MOST_DEPTH + 1):
        raise FunctionError(f"{name} ran, but its result is nested over {MOST_DEPTH} deep")
    return line


def _is_deeper(text: bytes, most: int) -> bool:
    """Judged without the parser, which recurses."""
    outside_strings = text.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2]
    brackets = b"".join(outside_strings).translate(None, _NOT_BRACKETS)
    return most + 1 in itertools.accumulate(map(_STEPS.__getitem__, brackets))


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError
    return number


def _client_files(names: Sequence[str]) -> dict[str, str]:
    """By their paths in the guest's own folder, where a script's `import` finds node_modules."""
    # Line by line, since that is how Node finds the names that a module may import.
    exports = "".join(f'exports.{it} = stub("{it}", {MOST_ARGUMENT_BYTES});\n' for it in names)
    define = f"\n\n_define({list(names)!r}, {MOST_ARGUMENT_BYTES})\n"
    return {
        "python/host_functions.py": driver("host_functions.py") + define,
        "python/sitecustomize.py": driver("host_functions_site.py"),
        "node_modules/host_functions/index.js": driver("host_functions.js") + exports,
        "node_modules/host_functions/globals.js": _GLOBALS_JS,
    }


def token_functions(settings: Tokens, identity: tuple[str, str] | None) -> dict[str, Invoke]:
    sandbox_id, name = identity or (os.urandom(16).hex(), None)

    async def sandbox_token(call: Call) -> str:
        if call.args or call.kwargs:
            raise FunctionError("sandbox_token takes no arguments: the owner sets what it says")
        return sign(settings, sandbox_id, name)

    async def check_sandbox_token(call: Call) -> object:
        keywords = call.kwargs or {}
        given = [*call.args, *keywords.values()]
        if len(given) != 1 or keywords.keys() - {"token"}:
            raise FunctionError("check_sandbox_token takes one argument, the token")
        try:
            return verify_token(given[0], secret=settings._secret, audience=settings.audience)
        except PolicyDenied as error:
            raise FunctionError(str(error)) from None

    return {"sandbox_token": sandbox_token, "check_sandbox_token": check_sandbox_token}
