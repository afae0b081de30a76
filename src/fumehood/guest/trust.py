"""Puts the certificates that the host sends wherever a runtime looks for its roots."""

from __future__ import annotations

import binascii
import os

from ..shared.new_file import replace

_ROOTS = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/cert.pem",
    "/etc/ssl/ca-bundle.pem",
)
_JAVA_STORES = ("/etc/ssl/certs/java/cacerts", "/etc/pki/java/cacerts")
# The tools that make the system's bundle anew, as a package may ask, take in what is here.
_ANCHORS = ("/usr/local/share/ca-certificates", "/etc/pki/ca-trust/source/anchors")
_BROWSERS = ("/etc/chromium", "/etc/opt/chrome", "/etc/opt/chrome_for_testing")
_RECORD = "/etc/ssl/fumehood-added.pem"
_BEGIN, _END = b"-----BEGIN CERTIFICATE-----", b"-----END CERTIFICATE-----"

_SEQUENCE, _SET, _EXPLICIT, _OCTETS, _UTF16 = 0x30, 0x31, 0xA0, 0x04, 0x1E
_DATA = bytes.fromhex("06092a864886f70d010701")
_CERTIFICATE_BAG = bytes.fromhex("060b2a864886f70d010c0a0103")
_X509 = bytes.fromhex("060a2a864886f70d01091601")
_JKS_X509 = b"\0\5X.509"
_FRIENDLY_NAME = bytes.fromhex("06092a864886f70d010914")
# Java's mark of a trusted certificate, for any use.
_TRUSTED = bytes.fromhex("3016060c6086480186f966adca7b010131060604551d2500")


def install(folder: str, extra: bytes, in_system: bool) -> bool:
    """Most tools take one file that replaces their roots. Returns whether the system has any."""
    path = next((it for it in _ROOTS if os.path.isfile(it) and os.path.getsize(it)), None)
    os.makedirs(folder, exist_ok=True)
    replace(f"{folder}/extra.pem", extra)
    replace(f"{folder}/apt.conf", os.fsencode(f'Acquire::https::CAInfo "{folder}/bundle.pem";\n'))
    replace(f"{folder}/wgetrc", os.fsencode(f"ca_certificate = {folder}/bundle.pem\n"))
    # A root that is kept still has those of its last start, which may no longer be trusted.
    earlier = _certificates(_read(_RECORD))
    # Processes that run have its name still. Without it, Java reads its own.
    if os.path.isfile(java := f"{folder}/java.p12") and not extra:
        os.unlink(java)
    if path and not (extra or earlier):
        replace(f"{folder}/bundle.pem", link=path)
        return True
    text = _read(path) if path else b""
    roots = [it for it in _certificates(text) if it not in earlier]
    added = [it for it in _certificates(extra) if it not in roots]
    # keytool may have put some in Java's store alone.
    javas = [it for place in _JAVA_STORES for it in _in_java_store(_read(place))]
    javas = [it for it in javas if it not in earlier]
    bundle = _pem(roots + added)
    store = _java_store(list(dict.fromkeys(roots + javas + added)))
    replace(f"{folder}/bundle.pem", bundle)
    _try_to_replace(java, store)
    if in_system and path and _try_to_replace(_RECORD, _pem(added)):
        _try_to_replace(os.path.realpath(path), bundle)
        for place in filter(os.path.isfile, _JAVA_STORES):
            _try_to_replace(os.path.realpath(place), store)
        for place in filter(os.path.isdir, _ANCHORS):
            _try_to_replace(f"{place}/fumehood.crt", _pem(added))
        policy = b'{"CACertificates": [%s]}' % b", ".join(b'"%s"' % it for it in added)
        for place in _BROWSERS:
            _try_to_replace(f"{place}/policies/managed/fumehood.json", policy)
    return bool(path)


def _read(path: str) -> bytes:
    if not os.path.isfile(path):
        return b""
    with open(path, "rb") as file:
        return file.read()


def _try_to_replace(path: str, data: bytes) -> bool:
    """The root may be another user's, or the disk small. Only that store's readers then fail."""
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        replace(path, data)
    except OSError:
        return False
    return True


def _certificates(text: bytes) -> list[bytes]:
    """Each once, as one line of base64."""
    blocks = (it.partition(_END)[0] for it in text.split(_BEGIN)[1:])
    return list(dict.fromkeys(b"".join(it.split()) for it in blocks))


def _pem(certificates: list[bytes]) -> bytes:
    lines = []
    for it in certificates:
        lines += [_BEGIN, *(it[start : start + 64] for start in range(0, len(it), 64)), _END]
    return b"\n".join([*lines, b""])


def _in_java_store(data: bytes) -> list[bytes]:
    """Those of a JKS store, or of one in PKCS #12 that is not encrypted."""
    parts = [it[4:] for it in data.split(_JKS_X509)[1:]] + [it[8:] for it in data.split(_X509)[1:]]
    found = (it[: 4 + int.from_bytes(it[2:4], "big")] for it in parts if it[:2] == b"\x30\x82")
    return [binascii.b2a_base64(it, newline=False) for it in found]


def _java_store(certificates: list[bytes]) -> bytes:
    """PKCS #12, with no password. No library for it can be counted on here."""
    bags = []
    for number, it in enumerate(certificates):
        try:
            content = _der(_EXPLICIT, _der(_OCTETS, binascii.a2b_base64(it)))
        except ValueError:
            continue
        name = _der(_SET, _der(_UTF16, f"root-{number}".encode("utf-16-be")))
        attributes = _der(_SET, _der(_SEQUENCE, _FRIENDLY_NAME, name), _TRUSTED)
        value = _der(_EXPLICIT, _der(_SEQUENCE, _X509, content))
        bags.append(_der(_SEQUENCE, _CERTIFICATE_BAG, value, attributes))
    return _der(_SEQUENCE, b"\2\1\3", _plain(_plain(*bags)))


def _plain(*parts: bytes) -> bytes:
    return _der(_SEQUENCE, _DATA, _der(_EXPLICIT, _der(_OCTETS, _der(_SEQUENCE, *parts))))


def _der(tag: int, *parts: bytes) -> bytes:
    body = b"".join(parts)
    size = len(body).to_bytes((len(body).bit_length() + 7) // 8 or 1, "big")
    return bytes([tag] if len(body) < 0x80 else [tag, 0x80 | len(size)]) + size + body
