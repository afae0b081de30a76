"""The objects of the shared state, each with a role and a version, and the Secret of the keys."""

import asyncio
import base64
import json
import time
from collections.abc import Callable, Mapping

from fumehood.backends import registry
from fumehood.backends.kubernetes.api import Cluster, Object, Refused
from fumehood.backends.kubernetes.plan import ROLE
from fumehood.errors import ConfigError, FumehoodError
from fumehood.options import Options
from fumehood.server import keys
from fumehood.server.keys import Key, Keys

VERSION = 1
_VERSION = "fumehood/version"

_NAME = "fumehood-keys"
_FILE = "keys.json"
_STALE_SECONDS = 10.0
_TRIES = 20


async def connect(options: Options, namespace: str | None = None) -> Cluster:
    """To the cluster of the sandboxes. With no `namespace`, to theirs."""
    paths, context, theirs = json.loads(str(await registry.get("kubernetes").locate(options)))
    return await Cluster.connect(paths, context, namespace or theirs)


def metadata(name: str, role: str, revision: str | None = None) -> Object:
    """With a `revision`, a write fails if the object has changed since."""
    found = {"name": name, "labels": {ROLE: role}, "annotations": {_VERSION: str(VERSION)}}
    return {**found, "resourceVersion": revision} if revision else found


def revision_of(found: Object) -> str:
    return str(found["metadata"]["resourceVersion"])


def check_version(found: Object) -> None:
    version = found["metadata"].get("annotations", {}).get(_VERSION)
    if version != str(VERSION):
        raise ConfigError(
            f"{called(found)} has version {version}, and this fumehood reads version {VERSION};"
            " upgrade fumehood"
        )


def called(found: Object) -> str:
    return f"the object {found['metadata']['namespace']}/{found['metadata']['name']}"


def secret(metadata: Object, files: Mapping[str, bytes]) -> Object:
    data = {name: base64.b64encode(content).decode() for name, content in files.items()}
    return {"metadata": metadata, "data": data}


def file_in(secret: Object, name: str) -> bytes:
    """Empty if it is not there, which no reader takes for valid."""
    check_version(secret)
    return base64.b64decode(secret.get("data", {}).get(name, ""))


async def write(cluster: Cluster, kind: str, body: Object) -> Object:
    """Replace the revision that `body` names, or else create it. A race is refused with 409."""
    if "resourceVersion" in body["metadata"]:
        return await cluster.call("PUT", f"{kind}/{body['metadata']['name']}", body)
    return await cluster.call("POST", kind, body)


async def delete(cluster: Cluster, path: str, revision: str | None) -> None:
    await cluster.call("DELETE", path, {"preconditions": {"resourceVersion": revision}})


class SharedKeys(Keys):
    """For a command. Each call goes to the cluster, and blocks."""

    def __init__(self, options: Options, namespace: str) -> None:
        self._options = options
        self._namespace = namespace

    def read(self) -> list[Key]:
        return asyncio.run(self._visit(None))

    def _change(self, edit: Callable[[list[Key]], None]) -> None:
        asyncio.run(self._visit(edit))

    async def _visit(self, edit: Callable[[list[Key]], None] | None) -> list[Key]:
        cluster = await connect(self._options, self._namespace)
        try:
            for _ in range(_TRIES):
                found = await cluster.find(f"secrets/{_NAME}")
                known = _keys_in(found)
                if edit is None:
                    return known
                edit(known)
                about = found["metadata"] if found else metadata(_NAME, "keys")
                body = secret(about, {_FILE: keys.encode(known)})
                try:
                    await write(cluster, "secrets", body)
                    return known
                except Refused as error:
                    if error.status != 409:
                        raise
            raise ConfigError("others keep changing the keys, and nothing was done; try again")
        finally:
            await cluster.close()


class FollowedKeys(Keys):
    """For a replica, which only reads them: as they were at its last `refresh`."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._found: Object | None = None
        self._read_at = time.monotonic()
        self._failure: str | None = None

    async def refresh(self) -> None:
        try:
            self._found = await self._cluster.find(f"secrets/{_NAME}")
        except FumehoodError as error:
            if time.monotonic() - self._read_at > _STALE_SECONDS:  # One may have been revoked.
                self._failure = str(error)
            raise
        self._read_at, self._failure = time.monotonic(), None

    def revision(self) -> object:
        return self._failure or (self._found and revision_of(self._found))

    def read(self) -> list[Key]:
        if self._failure:
            raise ConfigError(self._failure)
        return _keys_in(self._found)


def _keys_in(found: Object | None) -> list[Key]:
    return keys.decode(file_in(found, _FILE), called(found)) if found else []
