"""HTTP towards one registry: where a request may go, and what login it may carry there."""

import asyncio
import base64
import ipaddress
import json
import os
import re
import socket
import ssl
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
from aiohttp.abc import ResolveResult
from yarl import URL

from fumehood.errors import ConfigError, PolicyDenied
from fumehood.images.work import BadImage, shown
from fumehood.options.images import HUB, canonical_registry
from fumehood.options.network_hosts import closed_block

_HUB_KEY = f"https://index.{HUB}/v1/"
# A keychain may stop to ask for its password.
_HELPER_SECONDS = 120

_MOST_REDIRECTS = 10
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=30, sock_read=60)


@dataclass(frozen=True)
class Login:
    """A password or a token for one registry."""

    username: str = ""
    password: str = field(default="", repr=False)
    identity_token: str = field(default="", repr=False)
    registry_token: str = field(default="", repr=False)
    trouble: str = ""
    """Why there is no login, where one was meant to be. Public images need none."""

    @property
    def basic(self) -> str | None:
        pair = f"{self.username}:{self.password}".encode(errors="replace")
        return f"Basic {base64.b64encode(pair).decode()}" if self.username else None


def config_folder() -> Path:
    return Path(os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker"))


def server_name(registry: str) -> str:
    return _HUB_KEY if registry == HUB else registry


async def find(registry: str) -> Login:
    path = config_folder() / "config.json"
    try:
        config = json.loads(path.read_bytes().strip() or b"{}")
        if helper := _entry(config.get("credHelpers"), registry) or config.get("credsStore"):
            return await _ask(helper, server_name(registry))
        stored = _entry(config.get("auths"), registry) or {}
        pair = base64.b64decode(stored.get("auth") or "").decode()
        username, _, password = pair.partition(":")
        return Login(
            username or str(stored.get("username") or ""),
            password or str(stored.get("password") or ""),
            str(stored.get("identitytoken") or ""),
            str(stored.get("registrytoken") or ""),
        )
    except FileNotFoundError:
        return Login()
    except (OSError, ValueError, AttributeError, TypeError, RecursionError):
        # Not the cause itself, which may quote a secret.
        raise ConfigError(f"cannot read the logins in {path}; mend it, or move it aside") from None


def _entry(table: dict[str, Any] | None, registry: str) -> Any:
    """Keys may be URLs."""
    table = table or {}
    hosts = {canonical_registry(key.split("://")[-1].partition("/")[0]): key for key in table}
    return table.get(server_name(registry)) or table.get(hosts.get(registry, ""))


async def _ask(helper: str, server: str) -> Login:
    if not re.fullmatch(r"[\w.-]+", helper):
        raise ValueError
    program, pipe = f"docker-credential-{helper}", asyncio.subprocess.PIPE
    try:
        process = await asyncio.create_subprocess_exec(
            program, "get", stdin=pipe, stdout=pipe, stderr=pipe
        )
    except OSError as error:
        return Login(trouble=f"{program} could not be run: {error.strerror}")
    try:
        async with asyncio.timeout(_HELPER_SECONDS):
            output, errors = await process.communicate(server.encode())
        if process.returncode:
            said = shown((errors or output).decode(errors="replace"), 80)
            return Login(trouble="" if b"not found" in output else f"{program} failed: {said}")
        answer = json.loads(output)
        username, secret = str(answer["Username"]), str(answer["Secret"])
    except (TimeoutError, ValueError, KeyError, TypeError):
        return Login(trouble=f"{program} gave no answer that could be read")
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    return Login(identity_token=secret) if username == "<token>" else Login(username, secret)


class Transport:
    """With `public_only`, it reaches no private address and uses none of the host's certificates
    for the registry: the name comes from someone who has no right to the host's network."""

    def __init__(self, registry: str, *, public_only: bool) -> None:
        self.is_loopback = is_loopback(parse_url(f"https://{registry}"))
        self._registry = registry
        self._public_only = public_only
        self._resolver = _PublicResolver() if public_only else aiohttp.ThreadedResolver()
        self._tls: ssl.SSLContext | None = None
        self._direct = _session(self._resolver)
        self._proxied = _session(aiohttp.ThreadedResolver())

    async def close(self) -> None:
        await self._direct.close()
        await self._proxied.close()

    async def send(
        self, url: URL, headers: Mapping[str, str], form: Mapping[str, str] | None = None
    ) -> aiohttp.ClientResponse:
        """GET, following redirects; or with `form`, POST, following none."""
        headers = dict(headers)
        for _ in range(_MOST_REDIRECTS + 1):
            response = await self._send_once(url, headers, form)
            location = response.headers.get("Location")
            if form or not location or response.status not in (301, 302, 303, 307, 308):
                return response
            response.release()
            # Signed addresses must keep their exact spelling.
            following = url.join(parse_url(location, encoded=True))
            if not same_origin(following, url):
                headers.pop("Authorization", None)
            url = following
        raise BadImage("the registry redirects without end; tell whoever runs it")

    async def _send_once(
        self, url: URL, headers: Mapping[str, str], form: Mapping[str, str] | None
    ) -> aiohttp.ClientResponse:
        local = is_loopback(url)
        schemes = ("https", "http") if local else ("https",)
        if not url.host or url.scheme not in schemes or (local and not self.is_loopback):
            raise BadImage(
                f"the registry points to {shown(url.scheme)}://{shown(url.host)}, and only HTTPS "
                "is followed, away from this machine; tell whoever runs it"
            )
        proxy = None if local else _proxy_for(url)
        # aiohttp shows the resolver no address, and no name that goes to a proxy.
        if self._public_only and (proxy or ":" in url.host or re.fullmatch(r"[\d.]+", url.host)):
            try:
                await self._resolver.resolve(url.raw_host or "", 0, socket.AF_UNSPEC)
            except OSError:
                raise _not_public(url.host) from None
        return await (self._proxied if proxy else self._direct).request(
            "POST" if form else "GET",
            url.with_user(None),
            headers=headers,
            data=form,
            proxy=proxy,
            ssl=self._context() if url.scheme == "https" else True,
            allow_redirects=False,
        )

    def _context(self) -> ssl.SSLContext:
        if self._tls is None:
            self._tls = ssl.create_default_context()
            places = () if self._public_only else (Path("/etc/docker"), config_folder())
            for folder in (place / "certs.d" / self._registry for place in places):
                try:
                    for authority in folder.glob("*.crt"):
                        self._tls.load_verify_locations(authority)
                    for client in folder.glob("*.cert"):
                        self._tls.load_cert_chain(client, client.with_suffix(".key"), password="")
                except OSError as error:
                    raise BadImage(
                        f"the certificates in {folder} do not load ({error.strerror}); mend them"
                    ) from None
        return self._tls


class _PublicResolver(aiohttp.ThreadedResolver):
    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        found = await super().resolve(host, port, family)
        if any(closed_block(ipaddress.ip_address(result["host"])) for result in found):
            raise _not_public(host)
        return found


def _not_public(host: str) -> PolicyDenied:
    return PolicyDenied(
        f"{shown(host)} is not at a public address, and this key may use only public "
        "registries; ask the server's operator to grant the image"
    )


def is_loopback(url: URL) -> bool:
    try:
        return ipaddress.ip_address(url.host or "").is_loopback
    except ValueError:
        return url.host == "localhost"


def same_origin(one: URL, other: URL) -> bool:
    return (one.scheme, one.host, one.port) == (other.scheme, other.host, other.port)


def parse_url(text: str, *, encoded: bool = False) -> URL:
    try:
        url = URL(text, encoded=encoded)
        _ = url.host, url.port, (url.raw_host or "").encode("idna")  # As a lookup would.
    except ValueError:
        raise BadImage("the registry's address, or one that it gave, is malformed") from None
    return url


def _proxy_for(url: URL) -> str | None:
    proxy = urllib.request.getproxies().get("https")
    if not proxy or urllib.request.proxy_bypass(f"{url.host}:{url.port}"):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _session(resolver: aiohttp.ThreadedResolver) -> aiohttp.ClientSession:
    # Not `trust_env`, which would also send what is in ~/.netrc.
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(resolver=resolver),
        timeout=_TIMEOUT,
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        read_bufsize=1 << 20,
        max_field_size=1 << 16,
        headers={"User-Agent": "fumehood", "Accept-Encoding": "identity"},
    )
