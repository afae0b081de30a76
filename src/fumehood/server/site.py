"""The names that a server answers to. A page elsewhere can neither call it nor rebind to it."""

import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from aiohttp import web

from fumehood.options.network_hosts import address_of, canonical_host, split_authority
from fumehood.server.bodies import Refused

_PREVIEW = re.compile(r"([1-9][0-9]{0,4})-([a-z0-9]{1,56})")


@dataclass(frozen=True)
class Site:
    """The names under which the server and its previews are reached."""

    public_url: str | None = None
    """Where clients reach it, if that is through a proxy or by a name."""
    hosts: tuple[str, ...] = ()
    preview_domain: str = "localhost"

    def preview_of(self, request: web.Request) -> tuple[str, int] | None:
        """The sandbox's id and its port, if the request is for a preview."""
        label, _, domain = _host(request).partition(".")
        found = _PREVIEW.fullmatch(label) if domain == self.preview_domain else None
        return (found[2], int(found[1])) if found else None

    def check(self, request: web.Request) -> None:
        host = _host(request)
        # An address cannot be rebound, so any will do.
        if not (host in ("localhost", self._public_host, *self.hosts) or address_of(host)):
            raise Refused(
                421, "wrong_host", "this server has no such name; start it with --allowed-host NAME"
            )
        origin = request.headers.get("Origin")
        if origin is not None and origin.lower() != self.origin(request):
            raise Refused(403, "wrong_origin", "a page of another origin may not call this server")

    def origin(self, request: web.Request) -> str:
        """As a browser that sent the request would spell it."""
        host = _host(request)
        is_public = host == self._public_host or host.endswith(f".{self.preview_domain}")
        scheme = urlsplit(self.public_url).scheme if self.public_url and is_public else None
        return f"{scheme or request.scheme}://{request.host.lower()}"

    def preview_origin(self, request: web.Request, id: str, port: int) -> str:
        """A sandbox's port, by the scheme and the port at which the server is reached."""
        ours = urlsplit(self.public_url or self.origin(request))
        _, our_port = split_authority(ours.netloc)
        return f"{ours.scheme}://{port}-{id}.{self.preview_domain}{f':{our_port}' * bool(our_port)}"

    @property
    def _public_host(self) -> str | None:
        return urlsplit(self.public_url).hostname if self.public_url else None


def _host(request: web.Request) -> str:
    name, port = split_authority(request.headers.get("Host", ""))
    try:
        if port is None or re.fullmatch("[0-9]{1,5}", port):
            return canonical_host(name)
    except ValueError:
        pass
    raise Refused(400, "wrong_host", "the Host header is missing, or is not a host; send one")
