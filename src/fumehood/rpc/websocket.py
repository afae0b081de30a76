"""A WebSocket as a line's connection, for either side."""

from collections.abc import Callable
from typing import Any

from aiohttp import WSMsgType

PATH = "/v1/attach"
LONGEST_MESSAGE = 1 << 20


class WebSocketTransport:
    """A message that is not binary ends the connection."""

    def __init__(self, websocket: Any, close: Callable[[], object]) -> None:
        self._websocket = websocket
        self._close = close

    async def read(self) -> bytes:
        message = await self._websocket.receive()
        return bytes(message.data) if message.type is WSMsgType.BINARY else b""

    async def write(self, data: bytes) -> None:
        await self._websocket.send_bytes(data)

    def close(self) -> None:
        self._close()
