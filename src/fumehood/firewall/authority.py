"""The certificate authority of one sandbox. Its key never enters the sandbox."""

import datetime
import hashlib
import os
import secrets
import ssl
import tempfile

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fumehood.options.network_hosts import address_of

_PEM = serialization.Encoding.PEM
_MOST_CONTEXTS = 64
_DAY = datetime.timedelta(days=1)
_LIFE = 397 * _DAY  # The longest that every client accepts.


class Authority:
    """Issues certificates for the hosts whose TLS the firewall opens."""

    def __init__(self, seed: bytes = b"") -> None:
        """Two with the same 32 random bytes are one authority to a client."""
        seed = seed or os.urandom(32)
        self._key = ec.derive_private_key(1 + int.from_bytes(seed[:31]), ec.SECP256R1())
        self._server_key = ec.generate_private_key(ec.SECP256R1())
        self._name = _named(f"fumehood sandbox {hashlib.sha256(seed).hexdigest()[:16]}")
        self._contexts: dict[tuple[str, tuple[str, ...]], ssl.SSLContext] = {}
        # Of the nine uses, only signing certificates and revocation lists.
        usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
        self.certificate = self._sign(
            self._name, self._key, [x509.BasicConstraints(ca=True, path_length=0), usage], []
        )

    def context_for(self, host: str, protocols: tuple[str, ...] = ("http/1.1",)) -> ssl.SSLContext:
        """A server's context, with a certificate for `host` alone. Earlier protocols win."""
        if (key := (host, protocols)) not in self._contexts:
            if len(self._contexts) >= _MOST_CONTEXTS:
                del self._contexts[next(iter(self._contexts))]
            self._contexts[key] = self._make_context(host)
            self._contexts[key].set_alpn_protocols(protocols)
        return self._contexts[key]

    def _make_context(self, host: str) -> ssl.SSLContext:
        address = address_of(host)
        certificate = self._sign(
            _named("fumehood firewall"),
            self._server_key,
            [x509.BasicConstraints(ca=False, path_length=None)],
            [
                x509.SubjectAlternativeName(
                    [x509.IPAddress(address) if address else x509.DNSName(host)]
                ),
                x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
            ],
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.num_tickets = 0
        # `ssl` loads keys only from files, so the server's key passes through one, encrypted.
        password = secrets.token_hex(32).encode()
        key = self._server_key.private_bytes(
            _PEM, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(password)
        )
        descriptor, path = tempfile.mkstemp(prefix="fumehood-")
        try:
            with open(descriptor, "wb") as file:
                file.write(certificate + key)
            context.load_cert_chain(path, password=password)
        finally:
            os.unlink(path)
        return context

    def _sign(
        self,
        subject: x509.Name,
        key: ec.EllipticCurvePrivateKey,
        critical: list[x509.ExtensionType],
        others: list[x509.ExtensionType],
    ) -> bytes:
        now = datetime.datetime.now(datetime.UTC)
        builder = x509.CertificateBuilder(
            self._name,
            subject,
            key.public_key(),
            x509.random_serial_number(),
            (now - _DAY).replace(tzinfo=None),  # The sandbox's clock may be another machine's.
            (now - _DAY + _LIFE).replace(tzinfo=None),
        )
        # Python 3.13 and later refuse a chain without these two.
        identifiers = [
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        ]
        for extension in (*critical, *others, *identifiers):
            builder = builder.add_extension(extension, critical=extension in critical)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM)


def _named(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
