"""A connection to one namespace of a cluster. Objects are plain JSON."""

import asyncio
import json
import random
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, Self, TypeVar

import aiohttp

from fumehood.backends.kubernetes.login import Login, log_in
from fumehood.backends.text import one_line
from fumehood.errors import BackendUnavailable, ConfigError, RateLimited

Object = dict[str, Any]

_GROUPS = {
    "networkpolicies": "apis/networking.k8s.io/v1",
    "runtimeclasses": "apis/node.k8s.io/v1",
    "leases": "apis/coordination.k8s.io/v1",
}
_VERBS = {"GET": "get and list", "POST": "create", "PUT": "update"}
_CALL = aiohttp.ClientTimeout(total=30, sock_connect=10)
_WATCH = aiohttp.ClientTimeout(sock_connect=10)
_BUSY_TRIES = 4
_T = TypeVar("_T")


class Refused(BackendUnavailable):
    """The API answered with an error."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Cluster:
    """Calls to the API, with a new login when the old one has lapsed."""

    def __init__(self, paths: str, login: Login, namespace: str | None) -> None:
        self.namespace = namespace or login.namespace
        self.context = login.context
        self.server = str(login.settings.host)
        self._paths = paths
        self._login = login
        self._sessions = [login.session]

    @classmethod
    async def connect(cls, paths: str, context: str | None, namespace: str | None) -> Self:
        return cls(paths, await log_in(paths, context), namespace)

    async def close(self) -> None:
        for session in self._sessions:
            await session.close()

    async def call(self, method: str, path: str, body: object = None, **query: str) -> Object:
        """`path` is a kind in the plural, then /NAME if wanted."""

        async def attempt() -> Object:
            async with self._request(method, path, body, query, _CALL) as response:
                if response.status >= 300:
                    raise await self._refusal(method, path, response)
                with suppress(ValueError):
                    if isinstance(found := await response.json(content_type=None), dict):
                        return found
            raise BackendUnavailable(
                f"{self.server} does not answer as a Kubernetes API does; check the kubeconfig"
            )

        for _ in range(_BUSY_TRIES - 1):
            try:
                return await self._logged_in(attempt)
            except RateLimited as error:
                await asyncio.sleep(error.retry_after)
        return await self._logged_in(attempt)

    async def find(self, path: str) -> Object | None:
        try:
            return await self.call("GET", path)
        except Refused as error:
            if error.status == 404:
                return None
            raise

    async def select(self, kind: str, labels: str = "") -> list[Object]:
        return list((await self.call("GET", kind, labelSelector=labels))["items"])

    async def ensure(self, kind: str, body: Object) -> None:
        """Create it, unless there is one of that name."""
        try:
            await self.call("POST", kind, body)
        except Refused as error:
            if error.status != 409:
                raise

    async def remove(self, path: str, uid: str | None = None) -> None:
        """With a `uid`, leave a later object of the same name alone."""
        try:
            await self.call("DELETE", path, {"preconditions": {"uid": uid}})
        except Refused as error:
            if error.status not in (404, 409):
                raise

    async def states(self, kind: str, name: str) -> AsyncGenerator[Object | None, None]:
        """The object as it is now, and after each change. None once it has gone."""
        while True:
            yield (found := await self.find(f"{kind}/{name}"))
            if found is None:
                return
            query = {"watch": "1", "fieldSelector": f"metadata.name={name}", "timeoutSeconds": "60"}
            query["resourceVersion"] = found["metadata"]["resourceVersion"]
            async with self._request("GET", kind, None, query, _WATCH) as response:
                if response.status != 200:
                    raise await self._refusal("WATCH", kind, response)
                async for line in response.content:
                    event = json.loads(line)
                    if event["type"] == "ERROR":
                        await asyncio.sleep(0.2)  # Our version is too old to watch from.
                        break
                    yield event["object"]
                    if event["type"] == "DELETED":
                        yield None
                        return

    async def execute(
        self, pod: str, argv: list[str], *, stdin: bool = False
    ) -> aiohttp.ClientWebSocketResponse:
        """Each message starts with its stream's number. Unlike `attach`, none reaches the log."""
        query = [("command", word) for word in argv]
        query += [("stdin", str(stdin).lower()), ("stdout", "true"), ("stderr", "true")]
        return await self._logged_in(lambda: self._socket(f"pods/{pod}/exec", query))

    async def _socket(
        self, path: str, query: list[tuple[str, str]]
    ) -> aiohttp.ClientWebSocketResponse:
        with self._reaching():
            try:
                async with asyncio.timeout(_CALL.total):
                    socket: aiohttp.ClientWebSocketResponse = await self._login.session.ws_connect(
                        self._url(path),
                        params=query,
                        protocols=["v4.channel.k8s.io"],
                        **await self._way_in(),
                    )
                    return socket
            except aiohttp.WSServerHandshakeError as error:
                remedy = "grant get and create on pods/exec" if error.status == 403 else "try again"
                raise Refused(
                    f"the cluster refused `exec` in {self.namespace!r} ({error.status}); {remedy}",
                    error.status,
                ) from None

    async def _logged_in(self, attempt: Callable[[], Awaitable[_T]]) -> _T:
        """A cloud's token lasts minutes, and a sandbox may last days."""
        used = self._login
        try:
            return await attempt()
        except Refused as error:
            if error.status != 401:
                raise
        if self._login is used:
            await self._log_in_again()
        return await attempt()

    async def _log_in_again(self) -> None:
        login = await log_in(self._paths, self.context)
        if str(login.settings.host) != self.server:
            await login.session.close()
            raise BackendUnavailable(
                f"the context {self.context!r} no longer leads to {self.server}; put it back"
            )
        self._sessions.append(login.session)  # An earlier one may still carry a stream.
        self._login = login

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, body: object, query: Object, limit: aiohttp.ClientTimeout
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        with self._reaching():
            way_in = await self._way_in()
            async with self._login.session.request(
                method, self._url(path), json=body, params=query, timeout=limit, **way_in
            ) as response:
                yield response

    async def _way_in(self) -> dict[str, Any]:
        settings = self._login.settings
        headers = {it["key"]: it["value"] for it in (await settings.auth_settings()).values()}
        name = settings.tls_server_name
        return {"headers": headers, "proxy": settings.proxy, "server_hostname": name}

    def _url(self, path: str) -> str:
        kind = path.partition("/")[0]
        scope = "" if kind == "runtimeclasses" else f"namespaces/{self.namespace}/"
        return f"{self.server}/{_GROUPS.get(kind, 'api/v1')}/{scope}{path}"

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, TimeoutError, ssl.SSLError) as error:
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise BackendUnavailable(
                f"cannot reach the Kubernetes API at {self.server} ({one_line(cause)});"
                " check the kubeconfig, and that the cluster is up"
            ) from None

    async def _refusal(self, method: str, path: str, response: aiohttp.ClientResponse) -> Exception:
        status, kind = response.status, path.partition("/")[0]
        try:
            said = one_line((await response.json(content_type=None))["message"], 500)
        except (ValueError, KeyError, TypeError):
            said = f"status {status}"
        if status == 429:
            after = response.headers.get("Retry-After", "")
            seconds = min(int(after), 10) if after.isdecimal() else 1
            return RateLimited("the Kubernetes API is busy; try again later", seconds)
        if status == 409 and "on resourcequotas" in said:  # Many creations at once, and no clash.
            return RateLimited("the namespace's quota is busy; try again", random.uniform(0.1, 1))
        if status == 422:
            return ConfigError(f"the cluster refused the settings: {said}; correct that option")
        if status == 401:
            said, remedy = "the credentials are wrong or have expired", "log in to it again"
        elif "exceeded quota" in said:
            remedy = "close some sandboxes, ask for less, or raise the ResourceQuota"
        elif "PodSecurity" in said:
            remedy = "leave out the option that needs that, or use a namespace that allows it"
        elif "RuntimeClass" in said:
            remedy = "create that RuntimeClass, or change `runtime`"
        elif status == 403 and " cannot " in said:
            remedy = f"grant {_VERBS.get(method, method.lower())} on {kind} with a Role"
        elif status == 404 and method == "POST":
            remedy = "create that namespace, or change `namespace`"
        else:
            remedy = "check the cluster"
        return Refused(f"the cluster refused: {said}; {remedy}", status)
