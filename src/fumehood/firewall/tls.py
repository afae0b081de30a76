"""TLS over any pipe, and the contexts that verify servers."""

import asyncio
import os
import ssl
from contextlib import suppress

from fumehood.firewall import trust
from fumehood.firewall.pipes import Pipe

_RECORD = 16 << 10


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


async def verifying_context(trusted: bytes) -> ssl.SSLContext:
    """Trusts the system's roots and the PEM text `trusted`. Sandboxes share it: it loads slowly."""
    key = (trusted, os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
    if (context := _contexts.get(key)) is None:
        context = await asyncio.to_thread(_load, trusted)
        if len(_contexts) >= _MOST_CONTEXTS:
            _contexts.clear()
        _contexts[key] = context
    return context


def _load(trusted: bytes) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_default_certs()
    if not context.cert_store_stats()["x509"]:
        trusted += trust.system_roots()
    if trusted:
        context.load_verify_locations(cadata=trusted.decode())
    context.set_alpn_protocols(["http/1.1"])
    return context
