"""A shell over a WebSocket. It is the page's own, and no part of the API.

A sandbox has one such shell, in its table of processes. It outlasts a page, and the next takes it
over: a page that had gone to sleep would otherwise hold up the output for both.

Binary messages are the terminal's bytes, both ways. The page also sends three texts: "end",
"ROWS COLUMNS", and "shown" for each message that it has drawn, since a browser reads on however far
behind it is. The server sends "live" after what was written before the page came. Its only other
text is the last message, and says why the connection ends.
"""

import asyncio
import re
from contextlib import suppress
from weakref import WeakKeyDictionary

from aiohttp import WSMsgType, web

from fumehood.client import commands
from fumehood.client.process import AsyncProcess
from fumehood.errors import ConfigError, FumehoodError, SandboxPaused
from fumehood.ops import processes
from fumehood.server.gateway import SERVICE, TENANT, entrance_to, key_in
from fumehood.server.tenant import Tenant
from fumehood.supervisor.core import Supervisor
from fumehood.tasks import discard

PROTOCOL = "fumehood.terminal"
KEY_PREFIX = "fumehood.key."
"""Then the key, in hex. The list of protocols is the only header that a page may set."""
MAX_MESSAGE = 16 << 10
MAX_UNREAD = 256
"""Messages of input that wait for the shell."""
MAX_UNSHOWN = 16
MAX_REPLAYED = 256 << 10
"""Bytes of earlier output that a page is shown as it joins."""

routes = web.RouteTableDef()

_SHELL = "if command -v bash >/dev/null; then exec bash; else exec sh; fi"
_ENV = {"TERM": "xterm-256color", "COLORTERM": "truecolor"}
_SIZE = re.compile(r"([1-9][0-9]{0,3}) ([1-9][0-9]{0,3})")
_KILLED = "the shell was ended"
_PACE_SECONDS = 0.001  # Keystrokes are slowed, where requests would be refused.
_USE_SECONDS = 0.5

_taken_over: WeakKeyDictionary[Supervisor, asyncio.Event] = WeakKeyDictionary()
"""What tells the page that has a sandbox's shell to give way."""


def authenticate(request: web.Request) -> Tenant:
    secret = key_in(request)
    for word in _protocols(request):
        if word.startswith(KEY_PREFIX):
            with suppress(ValueError):
                secret = bytes.fromhex(word.removeprefix(KEY_PREFIX)).decode()
    return request.app[SERVICE].authenticate(secret)


@routes.get("/console/terminal/{name}", allow_head=False)
async def attach(request: web.Request) -> web.StreamResponse:
    tenant = request[TENANT]
    supervisor = tenant.supervisor(tenant.get(request.match_info["name"]))
    socket = web.WebSocketResponse(
        protocols=[PROTOCOL], max_msg_size=MAX_MESSAGE + 1, compress=False, heartbeat=60
    )
    # Asked first, since aiohttp logs a list of protocols that it cannot serve, key and all.
    if PROTOCOL not in _protocols(request) or not socket.can_prepare(request):
        raise ConfigError("this is the WebSocket of the console's terminal; open /console/")
    process, written = await _join(request, supervisor)
    await socket.prepare(request)
    ending = await _Terminal(socket, supervisor, process, written).run()
    await socket.send_str(ending)
    await socket.close()
    return socket


async def _join(request: web.Request, supervisor: Supervisor) -> tuple[AsyncProcess, int]:
    """The sandbox's shell, or else a new one, and the bytes that it has written."""
    entrance, shell = entrance_to(request, supervisor), None
    timeout = request[TENANT].policy.limits.get("timeout")
    launch = commands.prepare(_SHELL, env=_ENV, stdin=None, timeout=timeout, tty=True)
    for found in await entrance.perform(processes.List()):
        if not shell and found.launch.tty and found.launch.program == launch.program:
            shell = found
        else:
            entrance.tell(processes.Forget(found.id))
    if shell:
        return AsyncProcess(supervisor, entrance, shell.id, shell.pid, _SHELL), shell.written[0]
    with supervisor.guest.unnoticed():  # Or a forgotten shell would keep it from ever idling.
        pid, _ = await entrance.perform(processes.Spawn("shell", launch, keep=False))
    return AsyncProcess(supervisor, entrance, "shell", pid, _SHELL), 0


class _Terminal:
    def __init__(
        self,
        socket: web.WebSocketResponse,
        supervisor: Supervisor,
        process: AsyncProcess,
        written: int,
    ) -> None:
        self._socket = socket
        self._supervisor = supervisor
        self._process = process
        self._earlier = written
        self._is_killed = False
        self._room = asyncio.BoundedSemaphore(MAX_UNSHOWN)
        # Apart from the socket, or a shell that reads nothing would hold up each "shown".
        self._unread: asyncio.Queue[bytes] = asyncio.Queue(MAX_UNREAD)

    async def run(self) -> str:
        """Until either side ends. Returns why."""
        jobs = (self._show, self._listen, self._type, self._keep_awake, self._take_over)
        tasks = [asyncio.create_task(it()) for it in jobs]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return done.pop().result()
        except FumehoodError as error:
            return str(error)
        finally:
            for task in tasks:
                discard(task)

    async def _show(self) -> str:
        unsent, at = max(self._earlier - MAX_REPLAYED, 0), 0
        if is_live := not self._earlier:
            await self._socket.send_str("live")
        async for piece in self._process.stream():
            data = piece.data[max(unsent - at - piece.skipped, 0) :]
            at += piece.skipped + len(piece.data)
            if data:
                await self._room.acquire()
                await self._socket.send_bytes(data)
            if not is_live and (is_live := at >= self._earlier):
                await self._socket.send_str("live")
        result = await self._process.wait()
        if result.status == "timeout":
            return "the shell reached this key's `timeout`"
        return _KILLED if self._is_killed else f"the shell ended with code {result.exit_code}"

    async def _listen(self) -> str:
        async for message in self._socket:
            try:
                if message.type == WSMsgType.BINARY:
                    self._unread.put_nowait(message.data)
                elif message.data == "shown":
                    self._room.release()
                    continue
                elif message.data == "end":
                    self._is_killed = True
                    await self._process.kill()
                    return _KILLED
                elif message.type == WSMsgType.TEXT and (size := _SIZE.fullmatch(message.data)):
                    with suppress(SandboxPaused, OSError):
                        await self._process.resize(int(size[1]), int(size[2]))
                else:
                    break
            except asyncio.QueueFull:
                return "too much input is unread; upload it as a file"
            except ValueError:
                break
            await asyncio.sleep(_PACE_SECONDS)
        return "a message made no sense; reload the page"

    async def _type(self) -> str:
        while True:
            data = await self._unread.get()
            with suppress(SandboxPaused, OSError):
                await self._process.write(data)

    async def _keep_awake(self) -> str:
        while True:
            self._supervisor.guest.note_use()
            await asyncio.sleep(_USE_SECONDS)

    async def _take_over(self) -> str:
        if earlier := _taken_over.get(self._supervisor):
            earlier.set()
        _taken_over[self._supervisor] = own = asyncio.Event()
        await own.wait()
        return "another page has taken over the shell"


def _protocols(request: web.Request) -> list[str]:
    return [it.strip() for it in request.headers.get("Sec-WebSocket-Protocol", "").split(",")]
