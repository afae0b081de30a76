"""Published ports: listeners on the host, each of whose connections is a channel to the guest."""

import asyncio
import errno
import os
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from typing import Any

from fumehood.errors import ConfigError, SandboxGone
from fumehood.firewall.pipes import ChannelPipe, Pipe, SocketPipe, splice
from fumehood.supervisor.guest_connection import GuestConnection
from fumehood.wire.channels import Channel

MOST_PORTS = 64

_REMEDIES = {
    errno.EADDRINUSE: "choose another port of the host, or none to get a free one",
    errno.EACCES: "choose a port of the host from 1024 up",
}


Dial = Callable[[int], Awaitable[Channel]]
"""Opens a connection to a port inside."""


class Listeners:
    """Ports of this machine that lead into one sandbox, wherever that runs."""

    def __init__(self, dial: Dial, max_connections: Callable[[], int]) -> None:
        self._dial = dial
        self._max_connections = max_connections
        self._listeners: set[Listener] = set()

    def __iter__(self) -> "Iterator[Listener]":
        return (listener for listener in self._listeners if not listener.closed)

    async def listen(self, inside: int, host: str, port: int) -> "Listener":
        """Lead `port` of the host's address `host`, or a free one for 0, to the port `inside`."""
        self._listeners = set(self)
        if len(self._listeners) >= MOST_PORTS:
            raise ConfigError(f"a sandbox can publish {MOST_PORTS} ports at once; close one first")
        listener = Listener(self._dial, inside, _bind(host, port), self._has_room)
        self._listeners.add(listener)
        await listener.start()
        return listener

    def close_all(self) -> None:
        for listener in self._listeners:
            listener.close()

    def _has_room(self) -> bool:
        return sum(len(each.connections) for each in self._listeners) < self._max_connections()


class Ports(Listeners):
    """Those of a sandbox that this process runs. They close when it ends."""

    def __init__(self, guest: GuestConnection, max_connections: Callable[[], int]) -> None:
        async def dial(inside: int) -> Channel:
            return guest.open("ports.connect", port=inside)

        super().__init__(dial, max_connections)
        self._guest = guest
        guest.after_end(self.close_all)

    async def listen(self, inside: int, host: str, port: int) -> "Listener":
        listener = await super().listen(inside, host, port)
        if not self._guest.alive:
            listener.close()
            raise self._guest.gone()
        return listener

    async def listening(self) -> list[int]:
        with self._guest.unnoticed():
            return ports_in(await self._guest.call("ports.listening"), MOST_PORTS)

    async def wait(self, inside: int, timeout: float | None) -> None:
        with self._guest.channel("ports.probe", port=inside) as channel:
            try:
                async with asyncio.timeout(timeout):
                    while await channel.receive():
                        await asyncio.sleep(0)
            except TimeoutError:
                raise TimeoutError(
                    f"nothing in the sandbox listened on port {inside} within {timeout:g} s;"
                    " check the server's output, or wait longer"
                ) from None
            await self._guest.reply(channel)


class Listener:
    """One port of this machine, and its connections."""

    def __init__(
        self, dial: Dial, inside: int, sock: socket.socket, has_room: Callable[[], bool]
    ) -> None:
        self.inside = inside
        self.host: str = sock.getsockname()[0]
        self.port: int = sock.getsockname()[1]
        self.closed = False
        self.connections: dict[SocketPipe, asyncio.Task[None]] = {}
        self._dial = dial
        self._sock = sock
        self._has_room = has_room
        self._server: asyncio.Server | None = None

    async def start(self) -> None:
        try:
            # In two steps, so that there is a server to close wherever this is interrupted.
            self._server = await asyncio.get_running_loop().create_server(
                lambda: SocketPipe(self._accept), sock=self._sock, backlog=256, start_serving=False
            )
            await self._server.start_serving()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.closed = True
        (self._server or self._sock).close()
        for client, task in self.connections.items():
            client.abort()
            task.cancel()

    def _accept(self, client: SocketPipe) -> None:
        if self.closed or not self._has_room():
            client.abort()
            return
        self.connections[client] = task = asyncio.create_task(
            carry(client, self._dial, self.inside)
        )
        task.add_done_callback(lambda _: self.connections.pop(client))


def ports_in(reply: dict[str, Any], most: int) -> list[int]:
    """A guest's list of them is hostile."""
    listed = reply.get("ports")
    found = listed[:most] if isinstance(listed, list) else []
    return [it for it in found if type(it) is int and 0 < it < 65536]


async def carry(client: Pipe, dial: Dial, inside: int) -> None:
    """Join `client` to the port `inside` until both have ended, and close it."""
    whole = False
    with suppress(OSError, SandboxGone):
        server = None
        try:
            server = ChannelPipe(await dial(inside))
            await splice(client, server)
            whole = True
        finally:
            for pipe in filter(None, (client, server)):
                (pipe.close if whole else pipe.abort)()


def _bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        number = error.errno or errno.EIO
        remedy = _REMEDIES.get(number, "give an address that this machine has")
        raise ConfigError(
            f"cannot listen on port {port} of {host}: {os.strerror(number)}; {remedy}"
        ) from None
