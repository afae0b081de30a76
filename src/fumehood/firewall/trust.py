"""Certificates from the host's files, for verifying servers here and inside the sandbox."""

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

_LARGEST_FILE = 4 << 20
_USUAL_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/cert.pem",
)
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")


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
        if found := b"".join(map(_read_if_sound, files)):
            return found
    return read([certifi.where()])


def _read_if_sound(path: str) -> bytes:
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
