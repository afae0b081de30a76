"""Daytona's v0 API, and the toolbox, its agent in each machine."""

import asyncio
import json
import math
import os
import shlex
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import aiohttp

from fumehood.backends.image_settings import require_named_grant
from fumehood.backends.providers.api import Answer, Api, Refused
from fumehood.backends.providers.machine import ID, MOST_PAGES, Machine, Report, size_of
from fumehood.backends.providers.settings import Settings
from fumehood.errors import BackendUnavailable, ConfigError, FumehoodError
from fumehood.options import Options, images, remote
from fumehood.options.layers import BUILT_IN
from fumehood.options.model import GIB
from fumehood.tasks import hang_up

DEFAULT_IMAGE = "python:3.13-slim"
START_SECONDS = 120.0
LOG_BYTES = 16 << 20
"""The toolbox keeps a command's output on the machine's disk until its session is deleted."""

_SNAPSHOT_SECONDS = 1800.0
_AUTO_STOP_MINUTES = 60
_AUTO_ARCHIVE_MINUTES = 24 * 60
_LEAST_DISK = 3
_USUAL_MOST_DISK = 10  # For one machine, unless the account has had that raised.
_FAILED = ("error", "build_failed")
_GONE = ("destroying", "destroyed")
_AT_REST = ("stopped", "archived", "paused")
_SETTLED = ("started", *_AT_REST, *_FAILED, *_GONE)


class DaytonaMachine(Machine):
    """What Daytona calls a sandbox."""

    name = "daytona"
    pause_keeps_memory = False
    has_open_agent = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, {"Authorization": f"Bearer {settings.key}"})
        self._sandbox: dict[str, Any] = {}
        self._toolbox = ""
        self._sessions: list[str] = []

    @classmethod
    def check(cls, settings: Settings, options: Options) -> None:
        if options.image and (images.is_archive(options.image) or images.is_digest(options.image)):
            raise ConfigError(
                "the daytona back end cannot honour 'image' from here; push it to a registry"
            )
        require_named_grant(options, "daytona")

    @staticmethod
    def memory_for(options: Options) -> int:
        return math.ceil(options.memory / GIB) * GIB

    async def create(self, options: Options, labels: Mapping[str, str]) -> None:
        async def recover() -> Answer | None:
            found = await self.find({ID: labels[ID]})
            return Answer(200, {"id": next(iter(found))}) if found else None

        values = self.settings.values
        body: dict[str, Any] = {
            "name": _name(labels),  # Daytona refuses a second of one name.
            "labels": labels,
            "public": False,
            "networkBlockAll": True,
            "autoStopInterval": _AUTO_STOP_MINUTES,
            "autoArchiveInterval": int(values.get("AUTO_ARCHIVE_MINUTES", _AUTO_ARCHIVE_MINUTES)),
            # Never, or as soon as it stops: so a dead owner's goes within the hour.
            "autoDeleteInterval": -1 if options.storage else 0,
        }
        snapshot = values.get(f"SNAPSHOT_{size_of(options)}") or values.get("SNAPSHOT")
        body |= {"snapshot": snapshot} if snapshot and not options.image else recipe(options)
        try:
            answer = await self.api.call("POST", "/sandbox", body, recover=recover)
            self.id = self.api.word(answer.body, "id")
        except Refused as error:
            if error.status != 409:
                raise
            self.id = body["name"]  # An earlier attempt made it.
            self.id = self.api.word(await self._look(), "id")

    async def wait_until_ready(self) -> None:
        state = await self._wait_for(("started", *_FAILED, *_GONE))
        if state != "started":
            reason = self.api.quote(self._sandbox.get("errorReason") or "no reason was given")
            raise BackendUnavailable(
                f"daytona could not start the machine ({state}: {reason}); check `image`, or the"
                " DAYTONA_SNAPSHOT variables"
            )
        url = self._sandbox.get("toolboxProxyUrl")
        if not url:
            answer = await self.api.call("GET", f"/sandbox/{self.id}/toolbox-proxy-url")
            url = self.api.field(answer.body, "url", str)
        try:
            self._toolbox = f"{remote.url(url)}/{self.id}"
        except ValueError:
            raise self.api.strange("the toolbox has no URL") from None
        if self.settings.url.startswith("https:") and not self._toolbox.startswith("https:"):
            raise self.api.strange("the toolbox, which gets the key, has no TLS")

    async def restart(self) -> None:
        await self.stop()
        await self._change("start", unless=("started", "starting", "restoring"))

    async def describe(self) -> Report:
        api, found = self.api, self._sandbox
        is_open = found.get("networkAllowList") or found.get("domainAllowList")
        return Report(
            round(api.field(found, "memory", float) * GIB),
            api.field(found, "cpu", float),
            is_shut=found.get("networkBlockAll") is True and not is_open,
            is_private=found.get("public") is False,
            source=str(found.get("snapshot") or found.get("buildInfo")),
        )

    async def run(self, argv: list[str]) -> "_Command":
        api, name = self.api, f"fumehood-{os.urandom(8).hex()}"
        sessions = f"{self._toolbox}/process/session"
        # Before the new command starts, so that this cannot break what it has begun.
        while self._sessions:
            with suppress(FumehoodError):
                await api.call("DELETE", self._sessions.pop(), allow=(404,))
        self._sessions.append(session := f"{sessions}/{name}")
        await api.call("POST", sessions, {"sessionId": name}, allow=(409,))
        body = {"command": shlex.join(argv), "runAsync": True, "suppressInputEcho": True}
        answer = await api.call("POST", f"{session}/exec", body, recover=_start_afresh)
        command = f"{session}/command/{api.word(answer.body, 'cmdId')}"
        return _Command(api, command, await api.socket(f"{command}/logs?follow=true"))

    async def why_gone(self) -> str | None:
        state = (await self._look())["state"]
        if state in _GONE:
            return "its machine was deleted at daytona"
        is_over = state in (*_AT_REST, *_FAILED, "stopping")
        return f"its machine at daytona is in the state {state!r}" if is_over else None

    async def stop(self) -> None:
        if await self._wait_for(_SETTLED) == "started":
            await self._change("stop", unless=("stopping", *_AT_REST, *_GONE))
            await self._wait_for((*_AT_REST, *_FAILED, *_GONE))

    async def delete(self, id: str) -> None:
        self.id = id
        try:
            await self.api.call("DELETE", f"/sandbox/{id}", allow=(404,))
        except Refused as error:
            if error.status not in (400, 409):
                raise
            if await self._wait_for(_SETTLED) not in _GONE:  # It was between two states.
                await self.api.call("DELETE", f"/sandbox/{id}", allow=(404,))

    async def make_snapshot(self, name: str, options: Options) -> None:
        """Wait until it is active. One that has this name already is taken as it is."""
        api, path = self.api, f"/snapshots/{quote(name, safe='')}"
        await api.call("POST", "/snapshots", {"name": name, **recipe(options)}, allow=(409,))
        deadline, wait = time.monotonic() + _SNAPSHOT_SECONDS, 0.1
        while True:
            found = (await api.call("GET", path)).body
            if (state := api.field(found, "state", str)) == "active":
                return
            if state in (*_FAILED, "inactive", "removing") or time.monotonic() > deadline:
                reason = api.quote(f"{state}: {found.get('errorReason') or 'no reason was given'}")
                raise BackendUnavailable(
                    f"the snapshot {name} is not usable ({reason}); delete it at daytona, check"
                    " the image, and try again"
                )
            await asyncio.sleep(wait := min(wait * 2, 5.0))

    async def _list(self, labels: Mapping[str, str]) -> dict[str, dict[str, Any]]:
        query, found = {"labels": json.dumps(dict(labels))}, {}
        for _ in range(MOST_PAGES):
            if ID in labels:  # The listing lags behind, and a look-up by name does not.
                answer = await self.api.call("GET", f"/sandbox/{_name(labels)}", allow=(404,))
                page: Any = {"items": [] if answer.status == 404 else [answer.body]}
            else:
                page = (await self.api.call("GET", "/sandbox", query=query)).body
            for item in self.api.field(page, "items", list):
                id, own = self.api.word(item, "id"), item.get("labels")
                if item.get("state") not in _GONE and isinstance(own, dict):
                    found[id] = own
            if not page.get("nextCursor"):
                break
            query["cursor"] = self.api.field(page, "nextCursor", str)
        return found

    async def _look(self) -> dict[str, Any]:
        answer = await self.api.call("GET", f"/sandbox/{self.id}", allow=(404,))
        found = {"state": "destroyed"} if answer.status == 404 else answer.body
        self.api.field(found, "state", str)
        self._sandbox = found
        return self._sandbox

    async def _wait_for(self, states: tuple[str, ...]) -> str:
        deadline, wait = time.monotonic() + START_SECONDS, 0.04
        while (state := (await self._look())["state"]) not in states:
            if time.monotonic() > deadline:
                raise BackendUnavailable(
                    f"the machine at daytona is still {self.api.quote(state)} after"
                    f" {START_SECONDS:g} s; try again, or make snapshots with `fumehood daytona"
                    " snapshots`, which start sooner"
                )
            await asyncio.sleep(wait := min(wait * 1.25, 1.0))
        return str(state)

    async def _change(self, action: str, unless: tuple[str, ...]) -> None:
        """A refusal is no error if the change is under way, as after a lost answer."""
        try:
            await self.api.call("POST", f"/sandbox/{self.id}/{action}")
        except Refused as error:
            if error.status not in (400, 404, 409) or (await self._look())["state"] not in unless:
                raise


class _Command:
    def __init__(self, api: Api, url: str, socket: aiohttp.ClientWebSocketResponse) -> None:
        self._api = api
        self._url = url
        self._socket = socket
        self._logged = 0

    async def receive(self) -> bytes:
        while self._logged < LOG_BYTES:
            message = await self._socket.receive()
            if message.type not in (aiohttp.WSMsgType.BINARY, aiohttp.WSMsgType.TEXT):
                break
            data: bytes = message.data.encode() if isinstance(message.data, str) else message.data
            self._logged += len(data)
            if text := data.translate(None, b"\1\2"):  # They mark output and error.
                return text
        return b""

    async def send(self, text: bytes) -> None:
        await self._api.call("POST", f"{self._url}/input", {"data": text.decode()})

    async def close(self) -> None:
        await hang_up(self._socket.close)  # A closing handshake could wait on a stalled peer.


async def _start_afresh() -> None:
    """A session runs one command at a time, so a second attempt could wait behind the first."""
    raise BackendUnavailable("daytona did not start a command")


def _name(labels: Mapping[str, str]) -> str:
    return f"fumehood-{labels[ID]}"


def recipe(options: Options) -> dict[str, Any]:
    is_preset = (options.resources, options.disk) == ("large", BUILT_IN["large"]["disk"])
    return {
        "buildInfo": {"dockerfileContent": f"FROM {options.image or DEFAULT_IMAGE}\n"},
        "cpu": math.ceil(options.cpus),
        "memory": math.ceil(options.memory / GIB),
        "disk": _USUAL_MOST_DISK if is_preset else max(math.ceil(options.disk / GIB), _LEAST_DISK),
    }
