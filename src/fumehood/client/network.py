"""`box.network` and `box.expose`: what a live sandbox may reach, and what may reach it."""

import ipaddress
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Self, TypedDict, Unpack

from fumehood.client.background import blocking
from fumehood.client.handle import Handle
from fumehood.client.process import check_loop
from fumehood.errors import ConfigError
from fumehood.ops import Way, seconds
from fumehood.ops.sandbox import AwaitPort, Expose, Unexpose
from fumehood.options import changes, network
from fumehood.options.network_hosts import authority
from fumehood.options.values import quoted

if TYPE_CHECKING:
    from fumehood.options.network_credentials import Credential
_WAIT_SECONDS = 30
REACHED_BY = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class NetworkKeywords(TypedDict, total=False):
    """The options that can change on a live sandbox."""

    allow: Iterable[str] | None
    deny: Iterable[str] | None
    credentials: "Iterable[Credential] | None"
    hosts: Mapping[str, str] | Iterable[str] | None
    trust: Iterable[str | os.PathLike[str]] | os.PathLike[str] | None
    max_connections: int | str | None
    max_upload: int | str | None


class AsyncNetwork:
    """What a sandbox may reach, as `AsyncSandbox.network`."""

    def __init__(self, sandbox: Handle) -> None:
        self._sandbox = sandbox

    async def update(self, **settings: Unpack[NetworkKeywords]) -> None:
        """Replace each setting given, all at once, and close what is no longer allowed.

        `allow=[]` shuts the network. If a setting is wrong, none is changed.
        """
        changes.check_names(settings, network.NAMES, "network.update")
        await self._sandbox.update(changes.parsed(settings))


class Network:
    """The blocking twin of `AsyncNetwork`."""

    def __init__(self, network: AsyncNetwork) -> None:
        self._async = network

    update = blocking(AsyncNetwork.update)


class AsyncPort:
    """A published port. It lasts until `close()`, or until the sandbox ends."""

    def __init__(self, sandbox: Handle, way: Way, inside: int, host: str, port: int) -> None:
        self._sandbox = sandbox
        self._way = way
        self.host = host
        """The host's address that it listens on."""
        self.port = port
        """The host's port."""
        self.sandbox_port = inside
        self.url = f"http://{authority(REACHED_BY.get(host, host), port)}"
        """Where this machine reaches it, if it speaks HTTP. No slash ends it."""
        self._closed = False

    @property
    def closed(self) -> bool:
        self._closed = self._closed or not self._way.is_exposed(self.host, self.port)
        return self._closed

    async def wait(self, timeout: float | str | None = _WAIT_SECONDS) -> None:
        """Wait until a server inside takes a connection, or raise `TimeoutError`."""
        await self._sandbox.way().perform(AwaitPort(self.sandbox_port, seconds(timeout)))

    async def close(self) -> None:
        """Stop listening, and break its connections. A second call is harmless."""
        if not self.closed:
            check_loop(self._sandbox.held().guest.loop)
            if self._sandbox.alive:  # After a detach, it is no longer this client's to close.
                await self._way.perform(Unexpose(self.host, self.port))
            self._closed = True

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"<port {self.sandbox_port} of a sandbox, {'closed' if self.closed else self.url}>"


class Port:
    """A published port. It lasts until `close()`, or until the sandbox ends."""

    def __init__(self, port: AsyncPort) -> None:
        self._async = port
        self.host, self.port, self.url = port.host, port.port, port.url
        self.sandbox_port = port.sandbox_port

    @property
    def closed(self) -> bool:
        return self._async.closed

    wait = blocking(AsyncPort.wait)
    close = blocking(AsyncPort.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return repr(self._async)


async def expose(
    sandbox: Handle, port: object, host: object, host_port: object, wait: bool | float | str
) -> AsyncPort:
    inside, address = port_number(port, "`port`"), host_address(host, "`host`")
    outside = 0 if host_port is None else port_number(host_port, "`host_port`", lowest=0)
    way = sandbox.way()
    exposed = AsyncPort(sandbox, way, inside, *await way.perform(Expose(inside, address, outside)))
    try:
        if wait:
            await exposed.wait(_WAIT_SECONDS if wait is True else wait)
    except BaseException:
        await exposed.close()
        raise
    return exposed


def port_number(value: object, name: str, lowest: int = 1) -> int:
    if isinstance(value, str) and value.strip().isdecimal() and len(value) < 20:
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int) or not lowest <= value <= 65535:
        raise ConfigError(f"{name} cannot be {quoted(value)}; give a port from {lowest} to 65535")
    return value


def host_address(value: object, name: str) -> str:
    text = value.strip().lower() if isinstance(value, str) else ""
    try:
        return str(ipaddress.ip_address("127.0.0.1" if text == "localhost" else text.strip("[]")))
    except ValueError:
        raise ConfigError(
            f"{name} cannot be {quoted(value)}; give an address of this machine, such as"
            " 127.0.0.1, or 0.0.0.0 for all of them"
        ) from None
