"""E2B: its control plane, and envd, the agent in each of its machines."""

import base64
import json
import math
from collections import deque
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlencode

import aiohttp

from fumehood.backends import connect
from fumehood.backends.providers.api import Answer, Refused
from fumehood.backends.providers.machine import ID, MOST_PAGES, Machine, Report, size_of
from fumehood.backends.providers.settings import Settings
from fumehood.errors import BackendUnavailable, ConfigError
from fumehood.options import Options
from fumehood.options.model import MIB

TIMEOUT_SECONDS = 3600

_ENVD_PORT = 49983
_OWN_DOMAINS = ("e2b.app", "e2b.dev")
_EVERYWHERE = "0.0.0.0/0"
_SLOW_SECONDS = 120.0
_UNNAMED_RETENTION_SECONDS = 7 * 86400
_LEAST_MEMORY = 512 * MIB
_MEMORY_STEP = 128 * MIB
_LARGEST_EVENT = 4 << 20
_AS_ROOT = {"Authorization": f"Basic {base64.b64encode(b'root:').decode()}"}


class E2BMachine(Machine):
    """What E2B calls a sandbox."""

    name = "e2b"
    pause_keeps_memory = True
    has_open_agent = False

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, {"X-API-KEY": settings.key})
        if settings.url in (f"https://api.{domain}" for domain in _OWN_DOMAINS):
            self.isolation = "vm"  # Any other server of this API may share its kernel.
        self._envd = ""
        self._headers: dict[str, str] = {}
        self._has_root = True
        self._may_be_paused = False

    @classmethod
    def check(cls, settings: Settings, options: Options) -> None:
        if (name := f"TEMPLATE_{size_of(options)}") not in settings.values:
            raise ConfigError(
                f"the e2b back end needs a template for this size; set {settings.variable(name)}"
                " to one that has Python, such as base"
            )

    @staticmethod
    def memory_for(options: Options) -> int:
        return max(math.ceil(options.memory / _MEMORY_STEP) * _MEMORY_STEP, _LEAST_MEMORY)

    async def create(self, options: Options, labels: Mapping[str, str]) -> None:
        async def recover() -> Answer | None:
            self.id = next(iter(await self.find({ID: labels[ID]})), "")
            return await self._connect() if self.id else None

        body: dict[str, Any] = {
            "templateID": self.settings.values[f"TEMPLATE_{size_of(options)}"],
            "timeout": TIMEOUT_SECONDS,
            "metadata": labels,
            "secure": True,
            "allow_internet_access": False,
            "network": {"allowPublicTraffic": False, "denyOut": [_EVERYWHERE]},
        }
        if options.storage:  # Otherwise the timeout would take its files too.
            body["autoPause"] = True
        else:
            body["pausedRetentionSeconds"] = _UNNAMED_RETENTION_SECONDS

        async def ask(key: str, allow: tuple[int, ...] = (), **sizes: int) -> Answer:
            return await self.api.call(
                "POST",
                "/v2/sandboxes",
                body | sizes,
                headers={"X-API-KEY": self.settings.key, "Idempotency-Key": key},
                allow=allow,
                seconds=_SLOW_SECONDS,
                recover=recover,
            )

        cores, memory = math.ceil(options.cpus), self.memory_for(options) // MIB
        answer = await ask(labels[ID], (400,), cpuCount=cores, memoryMB=memory)
        if answer.status == 400:  # Most templates have one size. `protections` tells which it is.
            answer = await ask(f"{labels[ID]}-unsized")
        self._adopt(answer)

    async def restart(self) -> None:
        found = (await self.api.call("GET", f"/sandboxes/{self.id}")).body
        if (
            self.api.field(found, "state", str) != "paused"
            or found.get("pauseMode") != "filesystem"
        ):
            # A boot from the disk of a pause with memory would lose what had not been flushed.
            try:
                await self.resume()
            except Refused as error:
                if error.status not in (400, 409):
                    raise
                self._adopt(await self._connect(memory=False))  # Its memory is of no use.
            await self.stop()
        await self.resume()

    async def describe(self) -> Report:
        api = self.api
        found = (await api.call("GET", f"/sandboxes/{self.id}")).body
        memory, cpus = api.field(found, "memoryMB", int), api.field(found, "cpuCount", float)
        network = found["network"] if isinstance(found.get("network"), dict) else {}
        is_denied = found.get("allowInternetAccess") is False or (
            network.get("denyOut") == [_EVERYWHERE]
        )
        return Report(
            memory * MIB,
            cpus,
            is_shut=is_denied and not network.get("allowOut"),
            is_private=network.get("allowPublicTraffic") is False,
            source=api.field(found, "templateID", str),
        )

    async def run(self, argv: list[str]) -> "_Process":
        if self._has_root:
            try:
                return await self._start(argv, _AS_ROOT)
            except (Refused, connect.ConnectError) as error:
                is_final = isinstance(error, Refused) and error.status in (400, 401, 403, 501)
                if not is_final and getattr(error, "code", "") != "unimplemented":
                    raise
                self._has_root = False  # `protections` then tells what that costs.
        return await self._start(argv, {})

    async def why_gone(self) -> str | None:
        answer = await self.api.call("GET", f"/sandboxes/{self.id}", allow=(404,))
        if answer.status == 404:
            return "its machine was killed at e2b, or timed out"
        is_paused = self.api.field(answer.body, "state", str) == "paused"
        return "its machine was paused at e2b, and not by us" if is_paused else None

    async def renew(self) -> None:
        body = {"timeout": TIMEOUT_SECONDS}
        await self.api.call("POST", f"/sandboxes/{self.id}/timeout", body, allow=(404, 409))

    async def pause(self) -> None:
        self._may_be_paused = True
        await self._pause(memory=True, allow=(409,))

    async def resume(self) -> None:
        self._adopt(await self._connect())
        self._may_be_paused = False

    async def stop(self) -> None:
        if self._may_be_paused:  # Its latest writes may be only in its memory.
            await self.resume()
        await self._pause(memory=False, allow=(404, 409))

    async def delete(self, id: str) -> None:
        await self.api.call("DELETE", f"/sandboxes/{id}", allow=(404,))

    async def call_envd(self, method: str, message: Mapping[str, Any]) -> None:
        url = f"{self._envd}/process.Process/{method}"
        await self.api.call("POST", url, message, headers=self._headers)

    async def _list(self, labels: Mapping[str, str]) -> dict[str, dict[str, Any]]:
        wanted = urlencode({quote(name): quote(text) for name, text in labels.items()})
        query, found = {"metadata": wanted, "state": "running,paused"}, {}
        for _ in range(MOST_PAGES):
            answer = await self.api.call("GET", "/v2/sandboxes", query=query)
            if not isinstance(answer.body, list):
                raise self.api.strange("a list is not one")
            for item in answer.body:
                id, own = self.api.word(item, "sandboxID"), item.get("metadata")
                found[id] = own if isinstance(own, dict) else {}
            if not (token := answer.headers.get("x-next-token")):
                break
            query["nextToken"] = token
        return found

    async def _connect(self, **more: bool) -> Answer:
        body = {"timeout": TIMEOUT_SECONDS, **more}
        path = f"/v2/sandboxes/{self.id}/connect"
        return await self.api.call("POST", path, body, seconds=_SLOW_SECONDS)

    async def _pause(self, *, memory: bool, allow: tuple[int, ...]) -> None:
        path, body = f"/sandboxes/{self.id}/pause", {"memory": memory}
        await self.api.call("POST", path, body, allow=allow, seconds=_SLOW_SECONDS)

    def _adopt(self, answer: Answer) -> None:
        api, values = self.api, self.settings.values
        self.id = api.word(answer.body, "sandboxID")
        if not answer.body.get("envdAccessToken"):
            raise BackendUnavailable(
                "e2b left this machine's agent open to anyone, so no code was run; build the"
                " template again, which gives it a current envd"
            )
        api.secrets.append(token := api.word(answer.body, "envdAccessToken"))
        self._headers = {
            "X-Access-Token": token,
            "E2b-Sandbox-Id": self.id,
            "E2b-Sandbox-Port": str(_ENVD_PORT),
            "Connect-Protocol-Version": "1",
        }
        if "SANDBOX_URL" in values:
            self._envd = values["SANDBOX_URL"]
        else:
            domain = api.word(answer.body, "domain") if answer.body.get("domain") else None
            domain = domain or values["DOMAIN"]
            host = "sandbox" if domain in _OWN_DOMAINS else f"{_ENVD_PORT}-{self.id}"
            self._envd = f"https://{host}.{domain}"

    async def _start(self, argv: list[str], user: Mapping[str, str]) -> "_Process":
        # With no Connect-Timeout-Ms, since envd would kill the process at that time.
        message = {"process": {"cmd": argv[0], "args": argv[1:]}, "stdin": True}
        headers = {**self._headers, **user, "Content-Type": connect.STREAM_TYPE}
        url = f"{self._envd}/process.Process/Start"
        process = _Process(self, await self.api.stream(url, connect.frame(message), headers))
        try:
            await process.begin()
        except BaseException:
            await process.close()
            raise
        return process


class _Process:
    def __init__(self, machine: E2BMachine, response: aiohttp.ClientResponse) -> None:
        self._machine = machine
        self._response = response
        self._deframer = connect.Deframer(_LARGEST_EVENT)
        self._frames: deque[tuple[int, bytes]] = deque()
        self._pid = 0

    async def begin(self) -> None:
        api = self._machine.api
        self._pid = api.field(api.field(await self._event(), "start", dict), "pid", int)

    async def receive(self) -> bytes:
        while "end" not in (event := await self._event()):
            data = event.get("data")
            if isinstance(data, dict) and isinstance(text := data.get("stdout"), str) and text:
                return connect.to_bytes(text)
        return b""

    async def send(self, text: bytes) -> None:
        message = {"process": {"pid": self._pid}, "input": {"stdin": connect.to_text(text)}}
        await self._machine.call_envd("SendInput", message)

    async def close(self) -> None:
        self._response.close()

    async def _event(self) -> dict[str, Any]:
        api = self._machine.api
        while not self._frames:
            if not (data := await self._response.content.readany()):
                raise ConnectionResetError
            self._frames += self._deframer.feed(data)
        flag, text = self._frames.popleft()
        try:
            message = json.loads(text)
        except (ValueError, RecursionError):
            raise api.strange("an event is not JSON") from None
        if flag == connect.END:
            error = api.field(message, "error", dict)
            raise connect.ConnectError(str(error.get("code")), api.quote(error.get("message")))
        return api.field(message, "event", dict)
