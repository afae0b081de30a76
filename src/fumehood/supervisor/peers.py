"""Another sandbox, as one that may reach it by name sees it. No port of the host is involved."""

import asyncio
from contextlib import suppress

from fumehood.errors import FumehoodError
from fumehood.firewall.pipes import ChannelPipe, Pipe
from fumehood.supervisor.guest_connection import GuestConnection
from fumehood.supervisor.ports import ports_in

_MOST_PORTS = 32  # As many as a guest stands in for.
_ANSWER_SECONDS = 4.0  # A resolver gives up after five.


class Peer:
    """Its guest is hostile too, and can only mislead about its own ports."""

    def __init__(self, guest: GuestConnection) -> None:
        self.guest = guest
        self._asking = asyncio.Lock()

    async def ports(self) -> list[int]:
        """Those on which it serves others just now."""
        with suppress(FumehoodError, OSError):
            async with asyncio.timeout(_ANSWER_SECONDS), self._asking:
                return ports_in(await self.guest.call("ports.served"), _MOST_PORTS)
        return []

    def connect(self, port: int) -> Pipe:
        try:
            return ChannelPipe(self.guest.open("ports.connect", port=port, from_peer=True))
        except FumehoodError:
            raise ConnectionRefusedError from None
