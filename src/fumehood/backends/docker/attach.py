"""The stream to a container's guest: the connection of an `attach` call, once it is upgraded."""

import asyncio
import contextlib
import socket
import struct
from typing import TYPE_CHECKING

from fumehood.wire.frames import MAX_PAYLOAD

if TYPE_CHECKING:
    from aiohttp import ClientResponse

_HEADER = struct.Struct(">BxxxL")  # Which output a piece is from, and its length.
_STDOUT = 1
_STDERR_TAIL = 2048


class AttachStream(asyncio.StreamReaderProtocol):
    """The guest's standard input and output. Only the end of its standard error is kept.

    Make it before the container starts, so that nothing has come after the response's headers.
    """

    def __init__(self, response: "ClientResponse") -> None:
        transport = response.connection and response.connection.transport
        if not transport:
            response.close()
            raise ValueError(f"it did not upgrade the connection (status {response.status})")
        self._output = asyncio.StreamReader(MAX_PAYLOAD)
        super().__init__(self._output)
        self._response, self._connection, self._http = response, transport, transport.get_protocol()
        transport.set_protocol(self)
        self.connection_made(transport)
        self._input = asyncio.StreamWriter(transport, self, None, asyncio.get_running_loop())
        if end := transport.get_extra_info("socket"):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._source = self._left = 0
        self._is_closed = False
        self.stderr_tail = b""

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._http.connection_lost(None)  # Its session waits for that as it closes.

    async def read(self) -> bytes:
        with contextlib.suppress(OSError, asyncio.IncompleteReadError):
            while not self._is_closed:
                if not self._left:
                    header = await self._output.readexactly(_HEADER.size)
                    self._source, self._left = _HEADER.unpack(header)
                    continue
                data = await self._output.read(self._left)
                self._left -= len(data)
                if self._source == _STDOUT or not data:
                    return data
                self.stderr_tail = (self.stderr_tail + data)[-_STDERR_TAIL:]
        return b""

    async def write(self, data: bytes) -> None:
        if self._connection.is_closing():
            raise BrokenPipeError("the container's input is closed")
        self._input.write(data)
        await self._input.drain()

    def queue(self, data: bytes) -> None:
        """Like `write`, without waiting."""
        self._input.write(data)

    def abort(self) -> None:
        """What has come can still be read."""
        self._connection.abort()

    def close(self) -> None:
        self._is_closed = True
        self.abort()  # A gentle close would wait for ever to send what a stuck guest does not read.
        self._response.close()
