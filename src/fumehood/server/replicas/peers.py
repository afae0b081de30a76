"""Traffic between replicas: on a port of its own, with TLS that both ends prove themselves in.

Whatever arrives on that port has been forwarded, and is never forwarded again.
"""

import asyncio
import ssl
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import aiohttp
from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from yarl import URL

from fumehood.backends.kubernetes.api import Cluster
from fumehood.errors import ConfigError
from fumehood.server import proxy
from fumehood.server.bodies import Refused
from fumehood.server.replicas import objects

CONNECT_SECONDS = 5.0

_NAME = "fumehood-peers"
_FILE = "identity.pem"
_FORWARDED = "X-Forwarded-Fumehood"  # A preview's app is sent no X-Forwarded-* that came in.


class Unreached(Exception):
    """Nothing of the request was sent."""


class Peers:
    """The way to the other replicas."""

    def __init__(self, identity: bytes, folder: Path) -> None:
        self.server_context = _context(ssl.PROTOCOL_TLS_SERVER, identity, folder)
        client_context = _context(ssl.PROTOCOL_TLS_CLIENT, identity, folder)
        connector = aiohttp.TCPConnector(ssl=client_context, limit=0)
        self._session = proxy.plain_session(connector, CONNECT_SECONDS)

    async def close(self) -> None:
        await self._session.close()

    async def forward(self, request: web.Request, address: str) -> web.StreamResponse:
        headers = proxy.end_to_end(request.headers)
        headers.update(_about(request, "serve"))
        try:
            return await proxy.carry(request, self._session, _url(request, address), headers)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            raise Unreached from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, ValueError):
            raise broke_off() from None

    async def admits(self, request: web.Request, address: str) -> bool:
        """Whether that replica would let the request in. It sends no body, and runs nothing."""
        url, headers = _url(request, address), _about(request, "ask")
        try:
            async with (
                asyncio.timeout(2 * CONNECT_SECONDS),
                self._session.request(request.method, url, headers=headers) as answer,
            ):
                return answer.status == 204
        except (aiohttp.ClientError, TimeoutError, ValueError):
            return False


def broke_off() -> Refused:
    message = "the replica that has this key broke off; check whether the call was done"
    return Refused(503, "unavailable", message)


def purpose_of(request: web.Request) -> str | None:
    """`serve` or `ask`, if it came from a replica. Only their port asks for a certificate."""
    if not (request.transport and request.transport.get_extra_info("peercert")):
        return None
    return request.headers.get(_FORWARDED, "serve").partition(" ")[0]


def as_sent(request: web.Request) -> web.Request:
    """With the scheme and the address of the client, whose links and origin depend on them."""
    if not purpose_of(request) or len(words := request.headers.get(_FORWARDED, "").split()) != 3:
        return request
    return request.clone(scheme=words[1], remote=words[2])


async def shared_identity(cluster: Cluster) -> bytes:
    """A key and its certificate. The first replica makes them."""
    while not (found := await cluster.find(f"secrets/{_NAME}")):
        made = objects.secret(objects.metadata(_NAME, "peers"), {_FILE: new_identity()})
        await cluster.ensure("secrets", made)
    return objects.file_in(found, _FILE)


def new_identity() -> bytes:
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "fumehood replica")])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=36500))
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return certificate.public_bytes(pem) + private


def _context(side: "ssl._SSLMethod", identity: bytes, folder: Path) -> ssl.SSLContext:
    """It trusts that one certificate, and no authority."""
    context = ssl.SSLContext(side)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    with tempfile.NamedTemporaryFile(dir=folder, buffering=0) as file:  # ssl reads only files.
        file.write(identity)
        try:
            context.load_cert_chain(file.name)
            context.load_verify_locations(file.name)
        except ssl.SSLError:
            raise ConfigError(
                f"the Secret {_NAME} is damaged; delete it, and restart all replicas"
            ) from None
    return context


def _about(request: web.Request, purpose: str) -> dict[str, str]:
    client = f"{request.scheme} {request.remote or '-'}"
    return {"Host": request.headers["Host"], _FORWARDED: f"{purpose} {client}"}


def _url(request: web.Request, address: str) -> URL:
    path = request.rel_url.raw_path_qs
    return URL(f"https://{address}{path if path.startswith('/') else '/'}", encoded=True)
