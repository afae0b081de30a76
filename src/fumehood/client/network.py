"""`box.network`: the rules of a live sandbox."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, TypedDict, Unpack

from fumehood.client.background import blocking
from fumehood.errors import ConfigError
from fumehood.options import network, parse_option, values

if TYPE_CHECKING:
    from fumehood.client.asynchronous import AsyncSandbox
    from fumehood.options.network_credentials import Credential


class NetworkKeywords(TypedDict, total=False):
    allow: Iterable[str] | None
    deny: Iterable[str] | None
    credentials: "Iterable[Credential] | None"
    hosts: Mapping[str, str] | Iterable[str] | None
    trust: Iterable[str | os.PathLike[str]] | os.PathLike[str] | None
    max_connections: int | str | None
    max_upload: int | str | None


class AsyncNetwork:
    """What a sandbox may reach, as `AsyncSandbox.network`."""

    def __init__(self, sandbox: "AsyncSandbox") -> None:
        self._sandbox = sandbox

    async def update(self, **settings: Unpack[NetworkKeywords]) -> None:
        """Replace each setting given, all at once, and close what is no longer allowed.

        `allow=[]` shuts the network. If a setting is wrong, none is changed.
        """
        changes = {}
        for name, value in settings.items():
            if name not in network.NAMES:
                known = f"it takes {', '.join(network.NAMES)}"
                remedy = values.suggestion(name, network.NAMES) or known
                raise ConfigError(f"network.update cannot change {values.quoted(name)}; {remedy}")
            if value is not None:
                given = network.credential_objects(value) if name == "credentials" else value
                changes[name] = parse_option(name, given)
        await self._sandbox._update_network(changes)


class Network:
    """The blocking twin of `AsyncNetwork`."""

    def __init__(self, network: AsyncNetwork) -> None:
        self._async = network

    update = blocking(AsyncNetwork.update)
