"""From kubeconfig files, or a pod's service account, to a way into the API.

The library's own reader differs from kubectl's: the last file picks the context, an error can quote
a token, and a private key stays in a temporary file. So the files are merged here.
"""

import asyncio
import base64
import os
import tempfile
from dataclasses import dataclass
from typing import Any

import aiohttp
import yaml  # type: ignore[import-untyped]
from kubernetes_asyncio import config
from kubernetes_asyncio.client import Configuration
from kubernetes_asyncio.client.rest import RESTClientObject
from kubernetes_asyncio.config.exec_provider import ExecProvider
from kubernetes_asyncio.config.kube_config import ConfigNode, KubeConfigLoader

from fumehood.backends.text import one_line
from fumehood.errors import BackendUnavailable
from fumehood.options.values import format_size

_OWN_NAMESPACE = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"
_PLUG_IN_SECONDS = 60
_LARGEST_FILE = 16 << 20
_CERTIFICATES = ("certificate-authority", "client-certificate", "client-key")


@dataclass(frozen=True)
class Login:
    """One context's credentials, and a session that uses them."""

    settings: Any
    session: aiohttp.ClientSession
    context: str | None
    namespace: str


async def log_in(paths: str, context: str | None) -> Login:
    """With no `paths`, as this pod's service account."""
    settings = Configuration()
    # As Python 3.13 would turn down the authorities of many clusters, older EKS's among them.
    settings.disable_strict_ssl_verification = True
    try:
        if not paths:
            config.load_incluster_config(settings)
            with open(_OWN_NAMESPACE) as file:
                namespace = file.read().strip()
            return Login(settings, RESTClientObject(settings).pool_manager, None, namespace)
        files = _read(paths)
        context = context or next(filter(None, (it.get("current-context") for _, it in files)), "")
        if not context:
            raise config.ConfigException("no context is current")
        chosen = _entry(files, "context", context)
        cluster = _entry(files, "cluster", chosen.get("cluster"))
        user = _entry(files, "user", chosen["user"]) if chosen.get("user") else {}
        async with asyncio.timeout(_PLUG_IN_SECONDS):
            await _complete(user)
            session = await _open(settings, cluster, user)
        return Login(settings, session, context, str(chosen.get("namespace") or "default"))
    except Exception as error:
        # A YAML error quotes the file's text, which may be a token.
        told = isinstance(error, config.ConfigException | OSError) and str(error)
        raise BackendUnavailable(
            f"cannot use the Kubernetes credentials in {paths or 'this pod'!r}"
            f" ({one_line(told or type(error).__name__, 200)}); set KUBECONFIG or `kubeconfig`,"
            " and check `kube_context`"
        ) from None


def _read(paths: str) -> list[tuple[str, dict[str, Any]]]:
    """The folder and the content of each file that exists."""
    files = []
    for path in filter(os.path.exists, paths.split(os.pathsep)):
        with open(path, "rb") as file:  # As bytes, the parser heeds a BOM, and UTF-16's too.
            data = file.read(_LARGEST_FILE + 1)
        name = os.path.basename(path)
        if len(data) > _LARGEST_FILE:
            raise config.ConfigException(f"{name} is over {format_size(_LARGEST_FILE)}")
        if not isinstance(found := yaml.safe_load(data) or {}, dict):
            raise config.ConfigException(f"{name} is not a kubeconfig")
        files.append((os.path.dirname(path), found))
    if not files:
        raise config.ConfigException("there is no such file")
    return files


def _entry(files: list[tuple[str, dict[str, Any]]], kind: str, name: object) -> dict[str, Any]:
    """The first of that name, with its paths made absolute."""
    for folder, content in files:
        for item in content.get(f"{kind}s") or ():
            if str(item.get("name")) == str(name):
                found = {key: it for key, it in (item.get(kind) or {}).items() if it}
                for key in found.keys() & {*_CERTIFICATES, "tokenFile"}:
                    found[key] = os.path.join(folder, found[key])
                if "/" in (command := found.get("exec", {}).get("command", "")):
                    found["exec"] = {**found["exec"], "command": os.path.join(folder, command)}
                return found
    raise config.ConfigException(f"there is no {kind} named {name!r}")


async def _complete(user: dict[str, Any]) -> None:
    """Fetch a token or a certificate that the kubeconfig only points to."""
    if "as" in user:
        raise config.ConfigException("its user acts `as` another, which is not supported")
    if "tokenFile" in user:
        with open(user.pop("tokenFile")) as file:
            user["token"] = file.read()
    if "exec" in user:
        given = await ExecProvider(ConfigNode("exec", user.pop("exec"))).run()
        user["token"] = given.get("token") or ""
        for key, name in (("certificate", "clientCertificateData"), ("key", "clientKeyData")):
            if given.get(name):
                user[f"client-{key}-data"] = base64.b64encode(given[name].encode())
    user["token"] = str(user.get("token", "")).strip()
    if not (user["token"].isascii() and user["token"].isprintable()):
        raise config.ConfigException("its token is not one line of ASCII")


async def _open(
    settings: Configuration, cluster: dict[str, Any], user: dict[str, Any]
) -> aiohttp.ClientSession:
    if "server" not in cluster:
        raise config.ConfigException("its cluster has no server")
    with tempfile.TemporaryDirectory() as folder:  # ssl reads only files.
        for entry, key in ((it, key) for it in (cluster, user) for key in _CERTIFICATES):
            if data := entry.pop(f"{key}-data", None):
                entry[key] = os.path.join(folder, key)
                with open(entry[key], "wb") as file:
                    file.write(base64.b64decode(data))
        entries = {"context": {"cluster": "it", "user": "it"}, "cluster": cluster, "user": user}
        merged = {f"{kind}s": [{"name": "it", kind: it}] for kind, it in entries.items()}
        await KubeConfigLoader(merged, "it").load_and_set(settings)
        session: aiohttp.ClientSession = RESTClientObject(settings).pool_manager
        return session
