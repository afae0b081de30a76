"""Finds and reaches servers, directly or through the proxy that the host itself uses."""

import asyncio
import base64
import ipaddress
import re
import socket
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urlsplit

import aiohappyeyeballs

from fumehood.firewall.pipes import Pipe, SocketPipe, seen_through
from fumehood.firewall.policy import Unreachable
from fumehood.firewall.tls import TlsPipe, verifying_context
from fumehood.options.network_hosts import Address, address_of, authority, split_authority

_NEXT_ADDRESS_SECONDS = 0.25
_LOOKUP_SECONDS = 30.0
_LOOKUP_THREADS = 4
_LONGEST_PROXY_REPLY = 64 << 10


class Resolver:
    """Has threads of its own, so that one sandbox's slow lookups never hold up another's."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_LOOKUP_THREADS, "fumehood-resolver")
        # The threads' own queue would keep every lookup whose client has left.
        self._free = asyncio.Semaphore(_LOOKUP_THREADS)

    async def resolve(self, name: str) -> list[Address]:
        """Empty for a name that is not found."""
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(_LOOKUP_SECONDS):
                found = await seen_through(
                    self._free, lambda: loop.run_in_executor(self._threads, lookup, name)
                )
        except OSError:
            return []
        return [ipaddress.ip_address(text) for text in dict.fromkeys(found)]


def lookup(name: str) -> list[str]:
    found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    return [str(entry[4][0]).partition("%")[0] for entry in found]


async def connect(addresses: Sequence[Address], port: int) -> Pipe:
    """Reach one of `addresses`. No name is involved, so nothing is looked up again."""
    targets: list[Any] = [
        (socket.AF_INET6, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", (str(address), port, 0, 0))
        if address.version == 6
        else (socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", (str(address), port))
        for address in addresses
    ]
    connected = await aiohappyeyeballs.start_connection(
        targets, happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS
    )
    _, pipe = await asyncio.get_running_loop().create_connection(SocketPipe, sock=connected)
    return pipe


@dataclass(frozen=True)
class Proxy:
    """The proxy that the host's own traffic goes through."""

    host: str
    port: int
    secure: bool
    login: str | None = field(repr=False)
    """The value of Proxy-Authorization."""

    @property
    def is_local(self) -> bool:
        address = address_of(self.host)
        return address.is_loopback if address else self.host == "localhost"

    async def connect(self, trusted: bytes) -> Pipe:
        loop = asyncio.get_running_loop()
        pipe: Pipe = (await loop.create_connection(SocketPipe, self.host, self.port))[1]
        try:
            if self.secure:
                pipe = await TlsPipe.start(pipe, await verifying_context(trusted), self.host)
        except BaseException:
            pipe.abort()
            raise
        return pipe

    async def tunnel(self, pipe: Pipe, host: str, port: int) -> None:
        """Make a pipe from `connect` lead to `host`."""
        where = authority(host, port)
        login = f"Proxy-Authorization: {self.login}\r\n" if self.login else ""
        await pipe.write(f"CONNECT {where} HTTP/1.1\r\nHost: {where}\r\n{login}\r\n".encode())
        reply = b""
        while b"\r\n\r\n" not in reply and len(reply) < _LONGEST_PROXY_REPLY:
            if not (data := await pipe.read()):
                break
            reply += data
        status = re.match(rb"HTTP/1\.[01] ([0-9]{3})", reply)
        _, ended, rest = reply.partition(b"\r\n\r\n")
        if not (ended and status and status[1].startswith(b"2")):
            answer = status[1].decode() if status else "no proper reply"
            raise Unreachable(f"the host's proxy did not connect to {where} ({answer})")
        pipe.unread(rest)


def proxy_for(
    variables: Mapping[str, str], scheme: str, host: str, port: int, addresses: Sequence[Address]
) -> Proxy | None:
    """`variables` are the host's proxy variables, named in lower case."""
    url = variables.get(f"{scheme}_proxy") or variables.get("all_proxy")
    exempt = variables.get("no_proxy", "").lower().replace(",", " ").split()
    if not url or any(_exempts(entry, host, port, addresses) for entry in exempt):
        return None
    loopback = any(address.is_loopback for address in addresses)
    if loopback and (host == "localhost" or address_of(host)):
        return None
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError
        login = None
        if parts.username is not None:
            pair = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
            login = "Basic " + base64.b64encode(pair.encode()).decode()
        secure = parts.scheme == "https"
        proxy = Proxy(parts.hostname, parts.port or (443 if secure else 80), secure, login)
        # Another machine cannot reach this one's loopback.
        return None if loopback and not proxy.is_local else proxy
    except ValueError:
        raise Unreachable(
            f"{host} needs the host's proxy, whose variable is not an http:// or https:// URL"
        ) from None


def _exempts(entry: str, host: str, port: int, addresses: Sequence[Address]) -> bool:
    name, only_port = split_authority(entry)
    if only_port not in (None, str(port)):
        return False
    with suppress(ValueError):
        block = ipaddress.ip_network(name.strip("[]"), strict=False)
        return any(address in block for address in addresses)
    return name == "*" or f".{host}".endswith("." + name.lstrip("*."))
