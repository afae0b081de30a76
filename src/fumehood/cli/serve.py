"""`fumehood serve`: sandboxes for clients on other machines."""

import asyncio
import importlib.util
import sys
import warnings
from contextlib import suppress
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import click

from fumehood.cli.flags import keywords_from, sandbox_flags
from fumehood.errors import ConfigError
from fumehood.options import Options, parsers, remote, resolve, values
from fumehood.options.layers import read_table
from fumehood.options.network_hosts import address_of, canonical_host, split_authority
from fumehood.options.table import OPTIONS, select

PORT = 7766

_SHORTEST_KEY = 16
# One caller's, which make no sense as every key's default.
_NOT_DEFAULTS = ("workspace", "workspace_mode", "withhold", "snapshot", "tenant", "rate_limiter")
_NEVER_SENT = select(lambda it: it.sent_to == "nobody")


def _name(value: object) -> str:
    try:
        if isinstance(value, str) and not address_of(name := canonical_host(value.strip())):
            return name
    except ValueError:
        pass
    raise ValueError(f"must be a host's name, such as example.com, not {values.quoted(value)}")


def _site_url(value: object) -> str:
    if urlsplit(url := remote.url(value)).path:
        raise ValueError("cannot have a path; give the server a name of its own")
    return url


def _peer(value: object) -> tuple[str, int]:
    host, port = split_authority(str(value).strip())
    with suppress(ValueError):
        if (address := address_of(host.strip("[]"))) and not address.is_unspecified:
            return str(address), values.count(0, 65535)(port or PORT + 1)
    raise ValueError(f"must be this replica's own IP address, not {values.quoted(value)}")


_SETTINGS: dict[str, tuple[Any, str, str]] = {
    "host": (
        values.word(r"[\w.:\[\]-]+", "an address, such as 0.0.0.0"),
        "ADDRESS",
        "Listen here; 127.0.0.1 by default.",
    ),
    "port": (values.count(0, 65535), "PORT", f"{PORT} by default; 0 finds a free one."),
    "tls_cert": (values.folder, "FILE", "Serve HTTPS with this PEM certificate chain."),
    "tls_key": (values.folder, "FILE", "Its private key, if that is in another file."),
    "public_url": (_site_url, "URL", "Where clients reach it: https://sandboxes.example.com."),
    "allowed_host": (values.names(_name), "NAME", "Answer to this name too."),
    "preview_domain": (_name, "NAME", "Serve previews under *.NAME; localhost by default."),
    "drain": (values.duration, "TIME", "Time that requests get at shutdown; 30s by default."),
    "state_namespace": (
        parsers.namespace,
        "NAME",
        "Be one of the replicas that keep their state in this Kubernetes namespace.",
    ),
    "peer_address": (_peer, "IP[:PORT]", f"Where other replicas reach it; port {PORT + 1}."),
}


def _server_flags(command: click.Command) -> click.Command:
    for name, (_, metavar, help) in _SETTINGS.items():
        flag, repeated = f"--{name.replace('_', '-')}", name == "allowed_host"
        command.params.append(click.Option([flag], metavar=metavar, help=help, multiple=repeated))
    return command


@sandbox_flags(*(name for name in OPTIONS if name not in (*_NOT_DEFAULTS, *_NEVER_SENT)))
@_server_flags
@click.command("serve")
def command(**flags: Any) -> None:
    """Serve sandboxes to clients that have a key: FUMEHOOD_API_KEY, or one from `fumehood keys`.

    The first start makes a key and prints it. The sandbox options are every client's defaults,
    and a limit among them is also the most that a key may ask for, unless it has its own.
    """
    if sys.platform == "win32":
        raise ConfigError("the server needs Linux or macOS; on Windows, run it under WSL")
    if not importlib.util.find_spec("prometheus_client"):
        raise ConfigError("the server is an extra; install it with: pip install 'fumehood[server]'")
    from fumehood.server import app, listener, service, site

    settings, defaults = _settings(flags), _defaults(flags)
    if "tls_key" in settings and "tls_cert" not in settings:
        raise ConfigError("--tls-key needs a certificate; add --tls-cert")
    if ("state_namespace" in settings) != ("peer_address" in settings):
        raise ConfigError("a replica needs --state-namespace and --peer-address; give both")
    if "state_namespace" in settings:
        require_kubernetes(defaults)
    tls = None
    if "tls_cert" in settings:
        tls = listener.tls_context(settings["tls_cert"], settings.get("tls_key"))
    host = settings.get("host", "127.0.0.1").strip("[]").lower()
    names = site.Site(
        settings.get("public_url"),
        (*settings.get("allowed_host", ()), host),
        settings.get("preview_domain", "localhost"),
    )
    listener.allow_many_files()
    with listener.bind(host, settings.get("port", PORT)) as sock:
        app.begin_log()
        warnings.showwarning = lambda message, *_, **__: service.log.warning("%s", message)
        asyncio.run(app.run(defaults, names, flags["config"], settings, sock, tls))


def require_kubernetes(options: Options) -> None:
    if not importlib.util.find_spec("kubernetes_asyncio"):
        raise ConfigError("replicas need a library: pip install 'fumehood[kubernetes]'")
    if options.backend != "kubernetes":
        raise ConfigError("`state_namespace` needs the kubernetes back end; set FUMEHOOD_BACKEND")


def state_namespace() -> str | None:
    """That of the config file's [server]."""
    found: str | None = _settings({"config": None}).get("state_namespace")
    return found


def _settings(flags: dict[str, Any]) -> dict[str, Any]:
    """Flags, over the config file's [server]."""
    given = {}
    for key, value in read_table(flags["config"], "server").items():
        if (name := key.strip().lower().replace("-", "_")) not in _SETTINGS:
            remedy = values.suggestion(name, _SETTINGS) or f"it takes {', '.join(_SETTINGS)}"
            raise ConfigError(f"[server] in the config file has no {values.quoted(key)}; {remedy}")
        given[name] = value, f"{name} in [server] of the config file"
    for name in _SETTINGS:
        if flags.get(name) not in (None, ()):
            given[name] = flags[name], f"--{name.replace('_', '-')}"
    settings = {}
    for name, (value, called) in given.items():
        with values.called(called):
            settings[name] = _SETTINGS[name][0](value)
    return settings


def _defaults(flags: dict[str, Any]) -> Options:
    defaults = resolve(keywords_from(flags))
    if unfit := sorted(defaults.asked.intersection(_NOT_DEFAULTS)):
        raise ConfigError(
            f"`{unfit[0]}` cannot be a server's default; unset {OPTIONS[unfit[0]].variable}, or"
            " take it out of the config file"
        )
    if defaults.backend == "remote":
        raise ConfigError("a server cannot use the remote back end; add --backend auto")
    if defaults.api_key and len(defaults.api_key) < _SHORTEST_KEY:
        raise ConfigError(
            f"FUMEHOOD_API_KEY is under {_SHORTEST_KEY} characters, and could be guessed; unset it"
            " to have one made, or use e2b_$(openssl rand -hex 20)"
        )
    from fumehood.server.e2b.templates import granted_images

    granted = granted_images(flags["config"])
    return replace(defaults, asked=defaults.asked - set(_NEVER_SENT), granted_images=granted)
