"""A connection to a Docker or Podman engine, and what that engine can do."""

from __future__ import annotations

import asyncio
import io
import json
import posixpath
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Any

from fumehood.backends.docker.attach import AttachStream
from fumehood.backends.docker.endpoint import Endpoint, find_endpoint
from fumehood.backends.text import one_line as one_line
from fumehood.errors import BackendUnavailable
from fumehood.options.values import format_size

if TYPE_CHECKING:
    import aiohttp

# The oldest has every field that we send. Past the newest, a field could change its meaning.
_OLDEST_API = (1, 40)
_NEWEST_API = (1, 47)
_GREETING_SECONDS = 20
_CALL_SECONDS = 90
# Asking costs the engine several process starts, so the answer is kept for a while.
_REPORT_SECONDS = 60
_MAX_REPLY = 32 << 20
_PODMAN = "Podman Engine"

_reports: dict[Endpoint, tuple[float, EngineReport]] = {}


class EngineRefused(BackendUnavailable):
    """The engine answered a call with an error."""

    def __init__(self, status: int, detail: str) -> None:
        self.status = status
        self.detail = one_line(detail)
        super().__init__(f"the container engine refused: {self.detail}; see `fumehood doctor`")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.status, self.detail)


@dataclass(frozen=True)
class EngineReport:
    """What an engine says of itself."""

    endpoint: str
    product: str
    """"Docker" or "Podman"."""
    version: str
    api_version: str
    """The version that we agreed on."""
    architecture: str
    runtimes: tuple[str, ...]
    gvisor_runtimes: tuple[str, ...]
    default_runtime: str
    runc_version: str | None
    rootless: bool
    seccomp: bool
    limits: frozenset[str]
    """Which of memory, swap, cpus and pids its cgroups can enforce."""
    host: str = ""
    """The name of its machine."""
    desktop: bool = False
    remapped: bool = False
    """Whether it runs containers under other uids than those that they see."""
    id: str = ""
    """Tells it from another engine at the same address. Podman has none that lasts."""
    runc_runtimes: tuple[str, ...] = ()
    """Those that are runc, or wrap it, under another name."""
    kernel: str = ""
    selinux: bool = False


class Engine:
    """Belongs to the event loop that made it. Every failure is a `BackendUnavailable`."""

    report: EngineReport

    def __init__(self, endpoint: Endpoint) -> None:
        import aiohttp

        self.endpoint = endpoint
        self._url = endpoint.url if endpoint.url.startswith("http") else "http://localhost"
        self._version = ""
        self._session = aiohttp.ClientSession(
            connector=_connector(endpoint), timeout=aiohttp.ClientTimeout()
        )

    @classmethod
    async def connect(cls, address: str | None = None, *, fresh: bool = False) -> Engine:
        """`address` is `Options.engine`. With none, this process's environment chooses."""
        engine = cls(Endpoint.from_json(address) if address else find_endpoint())
        try:
            asked, report = _reports.get(engine.endpoint, (0.0, None))
            if fresh or report is None or time.monotonic() - asked > _REPORT_SECONDS:
                report = await engine._introduce()
                _reports[engine.endpoint] = (time.monotonic(), report)
        except BaseException:
            await engine.close()
            raise
        engine.report = report
        engine._version = f"/v{report.api_version}"
        return engine

    @classmethod
    @asynccontextmanager
    async def connected(
        cls, address: str | None = None, *, fresh: bool = False
    ) -> AsyncIterator[Engine]:
        engine = await cls.connect(address, fresh=fresh)
        try:
            yield engine
        finally:
            await engine.close()

    async def close(self) -> None:
        await self._session.close()

    async def call(
        self, method: str, path: str, body: object = None, /, **query: str | Mapping[str, Any]
    ) -> Any:
        """Make one call. JSON is decoded, and any other reply comes back as bytes."""
        with self._explained():
            async with asyncio.timeout(_CALL_SECONDS):
                return await self._reply(await self._request(method, path, body, query))

    async def find(self, path: str, /, **query: str) -> Any:
        """What is at `path`, or None if the engine says that there is no such thing."""
        try:
            return await self.call("GET", path, **query)
        except EngineRefused as error:
            if error.status != 404:
                raise
            return None

    async def download(self, path: str, file: IO[bytes]) -> None:
        """Write a reply of any size to `file`. An error of the file's own is an `OSError`."""
        async with aclosing(self.pieces(path)) as pieces:
            async for piece in pieces:
                await asyncio.to_thread(file.write, piece)

    async def pieces(self, path: str) -> AsyncGenerator[bytes, None]:
        with self._explained():
            async with await self._request("GET", path, None, {}) as response:
                async for piece in response.content.iter_any():
                    yield piece

    async def follow(
        self,
        method: str,
        path: str,
        body: object = None,
        headers: Mapping[str, str] | None = None,
        /,
        **query: str | Mapping[str, Any],
    ) -> AsyncGenerator[dict[str, Any], None]:
        """Make a call that answers with a line of JSON at a time, for as long as it takes."""
        with self._explained():
            async with await self._request(method, path, body, query, headers) as response:
                async for line in response.content:
                    if line.strip():
                        yield json.loads(line)

    async def attach(self, container: str) -> AttachStream:
        path = f"containers/{container}/attach"
        query = dict.fromkeys(("stream", "stdin", "stdout", "stderr"), "1")
        upgrade = {"Connection": "Upgrade", "Upgrade": "tcp"}
        with self._explained():
            async with asyncio.timeout(_CALL_SECONDS):
                return AttachStream(await self._request("POST", path, None, query, upgrade))

    async def _request(
        self,
        method: str,
        path: str,
        body: object,
        query: Mapping[str, Any],
        headers: Mapping[str, str] | None = None,
    ) -> aiohttp.ClientResponse:
        is_archive = isinstance(body, bytes | io.IOBase)
        kind = "application/x-tar" if is_archive else "application/json"
        response = await self._session.request(
            method,
            f"{self._url}{self._version}/{path}",
            params={
                key: it if isinstance(it, str) else json.dumps(it) for key, it in query.items()
            },
            data=body if is_archive or body is None else json.dumps(body),
            headers={"Content-Type": kind, **(headers or {})},
        )
        if response.status >= 400:
            said = await self._reply(response)
            said = said.get("message", said) if isinstance(said, dict) else said
            detail = said.decode(errors="replace") if isinstance(said, bytes) else str(said)
            raise EngineRefused(response.status, detail)
        return response

    @staticmethod
    async def _reply(response: Any) -> Any:
        data = bytearray()
        async with response:
            async for piece in response.content.iter_any():
                data += piece
                if len(data) > _MAX_REPLY:
                    raise ValueError(f"its reply is over {format_size(_MAX_REPLY)}")
        is_untyped = "Content-Type" not in response.headers and data[:1] == b"{"  # Podman's stats.
        is_json = data and (response.content_type == "application/json" or is_untyped)
        return json.loads(data) if is_json else bytes(data)

    async def _introduce(self) -> EngineReport:
        try:
            with self._explained():
                async with asyncio.timeout(_GREETING_SECONDS):
                    response = await self._request("GET", "version", None, {})
                    version = await self._reply(response)
                    api_version = agree_on_api(version)
                    self._version = f"/v{api_version}"
                    info = await self.call("GET", "info")
                    if _PODMAN in _parts(version):
                        info |= podmans_own(await self.call("GET", "libpod/info"))
            report = read_report(self.endpoint.url, api_version, version, info)
        except (EngineRefused, AttributeError, KeyError, TypeError) as error:
            said = f" ({error.detail})" if isinstance(error, EngineRefused) else ""
            raise BackendUnavailable(
                f"{self.endpoint} does not answer as a container engine does{said}; "
                "check DOCKER_HOST, and DOCKER_TLS_VERIFY if the engine uses TLS"
            ) from error
        if info.get("OSType", "linux") != "linux":
            raise BackendUnavailable(
                f"the engine at {self.endpoint} does not run Linux containers; switch it to them"
            )
        return report

    @contextmanager
    def _explained(self) -> Iterator[None]:
        import aiohttp

        try:
            yield
        except (
            OSError,
            ValueError,
            aiohttp.ClientError,
            aiohttp.http.HttpProcessingError,
        ) as error:
            raise self._unreachable(error) from error

    def _unreachable(self, error: BaseException) -> BackendUnavailable:
        _reports.pop(self.endpoint, None)
        error = getattr(error, "certificate_error", None) or getattr(error, "os_error", error)
        cause = getattr(error, "strerror", None) or str(error)
        remedy = "start it, or point DOCKER_HOST at one that runs"
        if isinstance(error, TimeoutError):
            cause = "it did not answer in time"
        elif isinstance(error, PermissionError):
            remedy = "join the group that owns the socket, or use a rootless engine"
        elif self.endpoint.certificates and not isinstance(error, ConnectionRefusedError):
            remedy = f"check ca.pem, cert.pem and key.pem in {self.endpoint.certificates}"
        return BackendUnavailable(
            f"cannot reach the container engine at {self.endpoint}: {one_line(cause)}; {remedy}"
        )


def _connector(endpoint: Endpoint) -> aiohttp.BaseConnector:
    import aiohttp

    scheme, _, place = endpoint.url.partition("://")
    try:
        if scheme == "unix":
            return aiohttp.UnixConnector(place)
        if scheme == "npipe":
            return aiohttp.NamedPipeConnector(place.replace("/", "\\"))
        if scheme != "ssh":
            return aiohttp.TCPConnector(ssl=endpoint.tls_context() or True)
    except (ValueError, RuntimeError) as error:
        raise _unusable(endpoint, error) from error
    from aiodocker import DockerError

    try:
        from aiodocker.ssh import SSHConnector

        return SSHConnector(endpoint.url)
    except (ImportError, ValueError, DockerError) as error:
        raise _unusable(endpoint, error) from error


def _unusable(endpoint: Endpoint, error: Exception) -> BackendUnavailable:
    return BackendUnavailable(
        f"cannot use {endpoint}: {one_line(str(error))}; set DOCKER_HOST to another address"
    )


async def engine_report() -> EngineReport:
    """Ask the engine about itself. Raises `BackendUnavailable` if there is none."""
    engine = await Engine.connect(fresh=True)
    await engine.close()
    return engine.report


def agree_on_api(version: Mapping[str, Any]) -> str:
    """The newest API version that both sides know, or failing that the engine's oldest."""
    newest, oldest = (
        tuple(int(part) for part in str(version.get(key) or "0").split(".")[:2])
        for key in ("ApiVersion", "MinAPIVersion")
    )
    if newest < _OLDEST_API:
        raise BackendUnavailable(
            f"the container engine is too old (API {version.get('ApiVersion')}); "
            "upgrade to Docker 19.03 or later"
        )
    return ".".join(map(str, max(oldest, min(newest, _NEWEST_API))))


def read_report(
    url: str, api_version: str, version: Mapping[str, Any], info: Mapping[str, Any]
) -> EngineReport:
    parts = _parts(version)
    security = {option.split(",")[0] for option in info.get("SecurityOptions") or ()}
    runtimes = {name: it or {} for name, it in (info.get("Runtimes") or {}).items()}
    programs = {name: posixpath.basename(it.get("path", "")) for name, it in runtimes.items()}
    flags = {
        "memory": "MemoryLimit",
        "swap": "SwapLimit",
        "cpus": "CpuCfsQuota",
        "pids": "PidsLimit",
    }
    limits = {name for name, flag in flags.items() if info.get(flag)}
    rootless = "name=rootless" in security
    # Such an engine accepts limits and applies none.
    driver = info.get("CgroupDriver")
    if driver == "none" or (rootless and (info.get("CgroupVersion"), driver) != ("2", "systemd")):
        limits.clear()
    runc = re.search(r"\d+\.\d+\.\d+\S*", parts.get("runc", ""))
    return EngineReport(
        endpoint=url,
        product="Podman" if _PODMAN in parts else "Docker",
        version=str(version.get("Version", "")),
        api_version=api_version,
        architecture=str(info.get("Architecture") or version.get("Arch")),
        runtimes=tuple(sorted(runtimes)),
        # By the program, since a runtime can be given any name.
        gvisor_runtimes=tuple(name for name in runtimes if "runsc" in programs[name]),
        runc_runtimes=tuple(name for name in runtimes if programs[name] in ("runc", "crun")),
        kernel=str(info.get("KernelVersion", "")),
        selinux="name=selinux" in security,
        default_runtime=str(info.get("DefaultRuntime") or "runc"),
        runc_version=runc[0] if runc else None,
        rootless=rootless,
        seccomp="name=seccomp" in security,
        limits=frozenset(limits),
        host=str(info.get("Name", "")),
        desktop="Docker Desktop" in str(info.get("OperatingSystem")),
        remapped="name=userns" in security,
        # Before Docker 23, all the engines of one machine have the same ID.
        id="" if _PODMAN in parts else f"{info.get('ID')} {info.get('DockerRootDir')}",
    )


def podmans_own(info: Mapping[str, Any]) -> dict[str, Any]:
    """Its answer in Docker's form knows only cgroup v1, and lists runtimes that it lacks."""
    host = info["host"]
    runtime, controllers = host["ociRuntime"], host.get("cgroupControllers") or ()
    name = posixpath.basename(runtime["name"])
    found = {"Runtimes": {name: {"path": runtime["path"]}}, "DefaultRuntime": name}
    if host["cgroupVersion"] != "v2":
        return found
    needs = {"MemoryLimit": "memory", "SwapLimit": "memory", "CpuCfsQuota": "cpu"}
    return found | {flag: it in controllers for flag, it in (needs | {"PidsLimit": "pids"}).items()}


def _parts(version: Mapping[str, Any]) -> dict[str, str]:
    return {part["Name"]: part.get("Version", "") for part in version.get("Components") or ()}
