"""A shell over a WebSocket. It is the page's own, and no part of the API.

Binary messages are the terminal's bytes, both ways. The page also sends two texts: "ROWS COLUMNS",
and "shown" for each message that it has drawn, since a browser reads on however far behind it is.
The server's one text is the last message, and says how the shell ended.
"""

import asyncio
import re
from contextlib import suppress

from aiohttp import WSMsgType, web

from fumehood.client.process import AsyncProcess
from fumehood.errors import ConfigError, FumehoodError, SandboxPaused
from fumehood.server.gateway import SERVICE, TENANT, key_in
from fumehood.server.tenant import Tenant
from fumehood.tasks import Tasks, discard

PROTOCOL = "fumehood.terminal"
KEY_PREFIX = "fumehood.key."
"""Then the key, in hex. The list of protocols is the only header that a page may set."""
MAX_MESSAGE = 16 << 10
MAX_UNREAD = 256
"""Messages of input that wait for the shell."""
MAX_UNSHOWN = 16

routes = web.RouteTableDef()

_SHELL = "if command -v bash >/dev/null; then exec bash; else exec sh; fi"
_SIZE = re.compile(r"([1-9][0-9]{0,3}) ([1-9][0-9]{0,3})")
_PACE_SECONDS = 0.001  # Keystrokes are slowed, where requests would be refused.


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
    box = tenant.sandbox(tenant.get(request.match_info["name"]))
    socket = web.WebSocketResponse(
        protocols=[PROTOCOL], max_msg_size=MAX_MESSAGE + 1, compress=False, heartbeat=60
    )
    # Asked first, since aiohttp logs a list of protocols that it cannot serve, key and all.
    if PROTOCOL not in _protocols(request) or not socket.can_prepare(request):
        raise ConfigError("this is the WebSocket of the console's terminal; open /console/")
    process = await box.spawn(
        _SHELL,
        tty=True,
        env={"TERM": "xterm-256color", "COLORTERM": "truecolor"},
        timeout=tenant.policy.limits.get("timeout"),
    )
    try:
        await socket.prepare(request)
        ending = await _Terminal(socket, process).run()
    finally:
        # In a pause the kill waits for the resume, which this request must not.
        _killings.start(_kill(process))
    await socket.send_str(ending)
    await socket.close()
    return socket


class _Terminal:
    def __init__(self, socket: web.WebSocketResponse, process: AsyncProcess) -> None:
        self._socket = socket
        self._process = process
        self._room = asyncio.BoundedSemaphore(MAX_UNSHOWN)
        # Apart from the socket, or a shell that reads nothing would hold up each "shown".
        self._unread: asyncio.Queue[bytes] = asyncio.Queue(MAX_UNREAD)

    async def run(self) -> str:
        """Until either side ends. Returns why."""
        tasks = [asyncio.create_task(it()) for it in (self._show, self._listen, self._type)]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return done.pop().result()
        except FumehoodError as error:
            return str(error)
        finally:
            for task in tasks:
                discard(task)

    async def _show(self) -> str:
        async for piece in self._process.stream():
            await self._room.acquire()
            await self._socket.send_bytes(piece.data)
        result = await self._process.wait()
        if result.status == "timeout":
            return "the shell reached this key's `timeout`"
        return f"the shell ended with code {result.exit_code}"

    async def _listen(self) -> str:
        async for message in self._socket:
            try:
                if message.type == WSMsgType.BINARY:
                    self._unread.put_nowait(message.data)
                elif message.data == "shown":
                    self._room.release()
                    continue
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


_killings = Tasks()


async def _kill(process: AsyncProcess) -> None:
    with suppress(FumehoodError, OSError):
        await process.kill()


def _protocols(request: web.Request) -> list[str]:
    return [it.strip() for it in request.headers.get("Sec-WebSocket-Protocol", "").split(",")]
