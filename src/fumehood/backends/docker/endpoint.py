"""Finds the engine that the `docker` command would use, or else a well-known socket."""

import hashlib
import json
import os
import re
import ssl
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from fumehood.errors import BackendUnavailable

_WINDOWS_PIPE = "npipe:////./pipe/docker_engine"


@dataclass(frozen=True)
class Endpoint:
    """Where an engine listens."""

    url: str
    source: str = field(compare=False)
    """What named it, for messages."""
    certificates: Path | None = None
    """For TLS, the folder that may hold ca.pem, cert.pem and key.pem."""
    verify: bool = True

    def __str__(self) -> str:
        return f"{self.url} ({self.source})"

    def to_json(self) -> str:
        """For `Options.engine`: it names this engine to a process with another environment."""
        url = self.url
        if url.startswith("unix://"):
            url = f"unix://{os.path.abspath(url.removeprefix('unix://'))}"
        certificates = self.certificates and os.path.abspath(self.certificates)
        fields = {"url": url, "source": self.source, "certificates": certificates}
        return json.dumps({**fields, "verify": self.verify})

    @classmethod
    def from_json(cls, text: str) -> "Endpoint":
        try:
            fields = json.loads(text)
            certificates = Path(fields["certificates"]) if fields["certificates"] else None
            verify = fields["verify"] is not False
            return cls(str(fields["url"]), str(fields["source"]), certificates, verify)
        except (ValueError, LookupError, TypeError, RecursionError):
            raise BackendUnavailable(
                "the address of this sandbox's engine is damaged; make the sandbox again"
            ) from None

    def tls_context(self) -> ssl.SSLContext | None:
        if self.certificates is None:
            return None
        authority, certificate = self.certificates / "ca.pem", self.certificates / "cert.pem"
        try:
            context = ssl.create_default_context(cafile=authority if authority.exists() else None)
            if certificate.exists():
                # With no password given, OpenSSL would stop to ask at the terminal.
                context.load_cert_chain(certificate, self.certificates / "key.pem", password="")
        except OSError as error:
            raise BackendUnavailable(
                f"cannot load the Docker certificates in {self.certificates} ({error.strerror}); "
                "it needs ca.pem, cert.pem and an unencrypted key.pem"
            ) from error
        if not self.verify:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        return context


def find_endpoint() -> Endpoint:
    """DOCKER_HOST, then the active context, then the first well-known socket that exists."""
    config = _config_folder()
    if host := os.environ.get("DOCKER_HOST", "").strip():
        certificates = None
        if os.environ.get("DOCKER_TLS_VERIFY") or os.environ.get("DOCKER_TLS"):
            certificates = Path(os.environ.get("DOCKER_CERT_PATH") or config)
        return _endpoint(host, "from DOCKER_HOST", certificates or config, bool(certificates))
    context = os.environ.get("DOCKER_CONTEXT") or _read(config / "config.json", "currentContext")
    if context and context != "default":
        return _context_endpoint(config, str(context))
    if sys.platform == "win32":
        return Endpoint(_WINDOWS_PIPE, "the default")
    sockets = [path for path in well_known_sockets() if os.path.exists(path)]
    if not sockets:
        raise BackendUnavailable(
            "found no Docker or Podman socket; start Docker, run "
            "`systemctl --user start podman.socket`, or set DOCKER_HOST"
        )
    usable = [path for path in sockets if os.access(path, os.W_OK)]
    return Endpoint(f"unix://{(usable or sockets)[0]}", "a default socket")


def build_proxies(endpoint: Endpoint) -> dict[str, str]:
    """The variables that the `docker` command gives a build on that engine."""
    file, host = _config_folder() / "config.json", re.sub("^https?:", "tcp:", endpoint.url)
    chosen = _read(file, "proxies", host) or _read(file, "proxies", "default")
    found: dict[str, str] = {}
    for kind in ("http", "https", "no", "all") if isinstance(chosen, dict) else ():
        if value := chosen.get(f"{kind}Proxy"):
            found |= dict.fromkeys((f"{kind}_proxy", f"{kind.upper()}_PROXY"), str(value))
    return found


def _config_folder() -> Path:
    return Path(os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker"))


def well_known_sockets() -> list[str]:
    runtime = os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}"
    home = os.path.expanduser("~")
    return [
        "/var/run/docker.sock",
        f"{runtime}/docker.sock",  # Rootless Docker.
        f"{home}/.docker/run/docker.sock",  # Docker Desktop on macOS.
        f"{home}/.docker/desktop/docker.sock",  # Docker Desktop on Linux.
        f"{runtime}/podman/podman.sock",
        "/run/podman/podman.sock",
        f"{home}/.local/share/containers/podman/machine/podman.sock",
    ]


def _context_endpoint(config: Path, name: str) -> Endpoint:
    folder = hashlib.sha256(os.fsencode(name)).hexdigest()
    details = _read(config / "contexts/meta" / folder / "meta.json", "Endpoints", "docker")
    if not isinstance(details, dict) or not isinstance(details.get("Host"), str):
        raise BackendUnavailable(
            f"the Docker context {name!r} is not in {config}; "
            "choose another with `docker context use`, or set DOCKER_HOST"
        )
    certificates = config / "contexts/tls" / folder / "docker"
    verify = not details.get("SkipTLSVerify")
    use_tls = certificates.is_dir() or not verify
    source = f"from the Docker context {name!r}"
    return _endpoint(details["Host"], source, certificates, use_tls, verify)


def _endpoint(
    host: str, source: str, certificates: Path, use_tls: bool, verify: bool = True
) -> Endpoint:
    scheme, _, rest = host.partition("://") if "://" in host else ("tcp", "", host)
    scheme = scheme.lower()
    if scheme in ("unix", "npipe", "ssh") and rest and host.isprintable():
        return Endpoint(f"{scheme}://{rest}", source)
    use_tls = use_tls or scheme == "https"
    try:
        parts = urlsplit(f"//{rest}")
        name, port = parts.hostname, parts.port or (2376 if use_tls else 2375)
    except ValueError:
        name = None
    if scheme not in ("tcp", "http", "https") or not name or not host.isprintable():
        raise BackendUnavailable(
            f"{host!r} ({source}) is not an engine's address; "
            "write it as unix:///path/to/docker.sock or tcp://host:2376"
        )
    address = f"[{name}]:{port}" if ":" in name else f"{name}:{port}"
    address += parts.path.rstrip("/")
    if use_tls:
        return Endpoint(f"https://{address}", source, certificates, verify)
    return Endpoint(f"http://{address}", source)


def _read(path: Path, *keys: str) -> Any:
    """The value under `keys` in a JSON file, or None if there is no such file or value."""
    try:
        value = json.loads(path.read_bytes().strip() or b"{}")
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
    except (OSError, ValueError, RecursionError) as error:
        raise BackendUnavailable(
            f"cannot read {path} ({error}); repair it, or set DOCKER_HOST"
        ) from error
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
