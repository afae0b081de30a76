"""TLS over any pipe, and the certificates and contexts that verify servers."""

import asyncio
import functools
import glob
import os
import re
import ssl
import stat
from collections.abc import Iterable
from contextlib import suppress

import certifi

from fumehood.errors import ConfigError
from fumehood.firewall.pipes import Pipe

_LARGEST_FILE = 4 << 20
_USUAL_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/cert.pem",
)
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")

_RECORD = 16 << 10


def read(paths: Iterable[str]) -> bytes:
    """The certificates in these files, as PEM. A key beside them is left behind."""
    found = []
    for path in paths:
        try:
            info = os.stat(path)
            if not stat.S_ISREG(info.st_mode) or info.st_size > _LARGEST_FILE:
                raise ConfigError(f"cannot trust {path!r}: name a PEM file of at most 4m")
            found.append(_certificates(path, (info.st_ino, info.st_size, info.st_ctime_ns)))
        except ssl.SSLError:
            raise ConfigError(f"cannot trust {path!r}: it is not a PEM certificate") from None
        except OSError as error:
            raise ConfigError(f"cannot trust {path!r}: {error.strerror}; check the path") from None
    return b"".join(found)


def system_roots() -> bytes:
    """The host's, which are never none: a Python built elsewhere may look in the wrong place."""
    paths = ssl.get_default_verify_paths()
    hashed = glob.glob(os.path.join(glob.escape(paths.capath), "*.[0-9]")) if paths.capath else []
    for files in ([paths.cafile or ""], sorted(hashed), *zip(_USUAL_BUNDLES)):
        if found := b"".join(map(read_if_sound, files)):
            return found
    return read([certifi.where()])


def read_if_sound(path: str) -> bytes:
    with suppress(ConfigError):
        return read([path])
    return b""


@functools.lru_cache(maxsize=16)
def _certificates(path: str, revision: object) -> bytes:
    with open(path, "rb") as file:
        blocks = _CERTIFICATE.findall(file.read(_LARGEST_FILE))
    text = b"".join(block.replace(b"\r", b"") + b"\n" for block in blocks)
    # One bad block would make clients reject the sandbox's whole bundle.
    ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=text.decode() or "none")
    return text


class TlsPipe(Pipe):
    """The plain text of a TLS connection that runs over another pipe."""

    def __init__(self, inner: Pipe, context: ssl.SSLContext, server: str | None) -> None:
        self._inner = inner
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server is None, server)
        self._sending = asyncio.Lock()
        self._ended = False

    @classmethod
    async def start(
        cls, inner: Pipe, context: ssl.SSLContext, server: str | None = None
    ) -> "TlsPipe":
        """Shake hands: as a client that verifies the name `server`, or with none as a server."""
        pipe = cls(inner, context, server)
        while True:
            try:
                pipe._tls.do_handshake()
            except ssl.SSLWantReadError:
                await pipe._flush()
                if not (data := await inner.read()):
                    raise ConnectionResetError from None
                pipe._incoming.write(data)
            except ssl.SSLError:
                await pipe._flush()  # The alert says why.
                raise
            else:
                await pipe._flush()
                return pipe

    @property
    def protocol(self) -> str | None:
        """The one that the two sides have agreed on, if any."""
        return self._tls.selected_alpn_protocol()

    @property
    def quiet(self) -> bool:
        return not (self._held or self._ended) and self._inner.quiet

    async def _receive(self) -> bytes:
        pieces: list[bytes] = []
        while not self._ended:
            try:
                pieces.append(self._tls.read(_RECORD))
                self._ended = not pieces[-1]
            except ssl.SSLZeroReturnError:
                self._ended = True
            except ssl.SSLWantReadError:
                if pieces:
                    break
                data = await self._inner.read()
                self._incoming.write(data)
                self._ended = not data  # Many servers hang up with no goodbye.
        return b"".join(pieces)

    async def write(self, data: bytes) -> None:
        self._tls.write(data)
        await self._flush()

    async def end(self) -> None:
        with suppress(ssl.SSLError):  # It writes our goodbye, and then wants the peer's.
            self._tls.unwrap()
        await self._flush()
        await self._inner.end()

    def close(self) -> None:
        self._inner.close()

    def abort(self) -> None:
        self._inner.abort()

    async def _flush(self) -> None:
        async with self._sending:
            if self._outgoing.pending:
                await self._inner.write(self._outgoing.read())


_contexts: dict[tuple[object, ...], ssl.SSLContext] = {}
_MOST_CONTEXTS = 16


async def verifying_context(trusted: bytes, offers_h2: bool = False) -> ssl.SSLContext:
    """Trusts the system's roots and the PEM text `trusted`. Sandboxes share it: it loads slowly."""
    key = (trusted, offers_h2, os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
    if (context := _contexts.get(key)) is None:
        context = await asyncio.to_thread(_load, trusted)
        context.set_alpn_protocols(["h2"] * offers_h2 + ["http/1.1"])
        if len(_contexts) >= _MOST_CONTEXTS:
            _contexts.clear()
        _contexts[key] = context
    return context


def _load(trusted: bytes) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_default_certs()
    if not context.cert_store_stats()["x509"]:
        trusted += system_roots()
    if trusted:
        context.load_verify_locations(cadata=trusted.decode())
    return context
