"""Builds, starts and joins the services of one copy of a project."""

import asyncio
import logging
import sys
from collections import defaultdict
from collections.abc import Awaitable, Iterable
from dataclasses import replace
from typing import Any

from fumehood import ConfigError, FumehoodError, Result, abuild_image
from fumehood.backends import root
from fumehood.backends.engine_images import ensure_image
from fumehood.builds.api import OPTIONS as FOR_BUILDS
from fumehood.client.handle import Handle
from fumehood.integrations._container import Container, start_in
from fumehood.integrations.compose.services import Build, Service
from fumehood.options import resolve
from fumehood.options.layers import STORED_DISK
from fumehood.options.table import PROFILES
from fumehood.tasks import discard, uninterrupted

# Unless the user says otherwise. A container has no deadline, and Inspect keeps 10m of output.
_ROOMY = {"timeout": None, "max_output": "10m", "max_processes": 64, "pids": 1024}
_BUILDS_REACH = ("@dev", "@github")
_LIMITS = ("resources", "timeout", "memory", "cpus", "pids", "disk")
_DOCKERS_HEALTH = {"Interval": 30e9, "Timeout": 30e9, "StartPeriod": 0, "Retries": 3}
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0

_log = logging.getLogger("fumehood.integrations")


class Images:
    """Builds each image once, however many copies ask for it at a time."""

    def __init__(self) -> None:
        self._built: dict[Build, str] = {}
        self._building: dict[Build, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def of(self, service: Service) -> str:
        if isinstance(build := service.image, str):
            return build
        # A service's limits are for its work, and a build needs more.
        names = {"config", *FOR_BUILDS} - {*_LIMITS, "env"}
        options = {name: it for name, it in service.options.items() if name in names}
        if "allow" not in resolve(options).asked:
            options["allow"] = _BUILDS_REACH
        async with self._building[build]:
            if build not in self._built:
                self._built[build] = await abuild_image(
                    build.folder,
                    file=build.file,
                    build_args=dict(build.arguments),
                    target=build.target,
                    no_cache=build.no_cache,
                    on_output=lambda line: _log.info("building %s: %s", service.name, line),
                    **options,
                )
        return self._built[build]


async def start(services: list[Service], images: Images) -> dict[str, Container]:
    """Return once each runs, and is healthy if it has a check. On a failure, none is left."""
    made: dict[str, Container] = {}
    settings: dict[str, dict[str, Any]] = {}

    async def make(service: Service) -> None:
        options = resolve(_options(service, await images.of(service)))
        if isinstance(service.image, Build):
            options = replace(options, allowed_images=())  # Its bases were checked.
        image = await ensure_image(options)
        try:
            box = await start_in(image, options)
        finally:
            image.release()
        settings[service.name] = image.settings
        user, workdir = service.user or image.user, service.workdir or image.workdir or "/"
        made[service.name] = container = Container(box, user or "0", workdir)
        await container.prepare(service.folders)

    try:
        await _all(map(make, services))
        for service in services:
            if peers := _peers(service, services):
                handles = {name: Handle.of(made[it].box) for name, it in peers.items()}
                await Handle.of(made[service.name].box).join(handles)
                if not made[service.name].box.options.allow:
                    made[service.name].env = _without_proxy(service)
        running = {it.name: _Running(it, made[it.name], settings[it.name]) for it in services}
        await _all(it.bring_up(running) for it in running.values())
    except BaseException:
        await stop(made.values())
        raise
    return {it.name: made[it.name] for it in services}


async def stop(containers: Iterable[Container]) -> None:
    await uninterrupted(asyncio.gather(*(it.box.close() for it in containers)))


def _options(service: Service, image: str) -> dict[str, Any]:
    options = dict(service.options)
    given = resolve(options)
    backend = given.backend
    is_plain = given.isolation == "process" and not given.runtime
    if backend == "auto" and is_plain and sys.platform == "linux":
        options["backend"] = backend = "native"  # For a `user`, auto would prefer an engine.
    # An engine cannot cap a root, and so refuses a `disk` that is asked for.
    roomy = _ROOMY if backend in ("auto", "docker") else {**_ROOMY, "disk": STORED_DISK}
    roomy = {name: it for name, it in roomy.items() if name not in given.asked}
    options = {**roomy, "readonly_root": False, "file_roots": ["/"], **options}
    if service.is_shut:
        options |= {"allow": [], "credentials": []}
    if "SYS_PTRACE" in given.capabilities:
        options["syscalls"] = [*given.syscalls, *PROFILES["dev"]["syscalls"]]
    # The sandbox is root's, so that each command can be given to any user.
    options["capabilities"] = [*given.capabilities, *root.CAPABILITIES]
    return {**options, "image": image, "user": "0", "env": {**given.env, **service.env}}


def _without_proxy(service: Service) -> dict[str, str]:
    """BusyBox's wget would send it requests for localhost too.

    A service's own command keeps it, since it may want a peer on a port that it has itself.
    """
    own = {name.lower() for name in service.env}
    return {name: "" for name in ("http_proxy", "https_proxy") if name not in own}


def _peers(service: Service, services: list[Service]) -> dict[str, str]:
    """The service that each name leads to."""
    peers = {
        name: other.name
        for other in services
        for network in service.networks
        for name in other.networks.get(network, ())
    }
    links = {name: other for name, other in service.links.items() if other in peers.values()}
    return peers | links if len(services) > 1 else {}


class _Running:
    """One service's command, and what others may wait for."""

    def __init__(self, service: Service, container: Container, image: dict[str, Any]) -> None:
        self._service, self._container = service, container
        self._health = {**(image.get("Healthcheck") or {}), **service.health}
        self._started, self._healthy = asyncio.Event(), asyncio.Event()
        self._ended: asyncio.Task[Result] | None = None
        entrypoint, command = service.entrypoint, service.command
        if entrypoint is None:  # One that is given also drops the image's command.
            entrypoint = image.get("Entrypoint")
            command = image.get("Cmd") if command is None else command
        self._argv = [*(entrypoint or ()), *(command or ())]

    async def bring_up(self, others: "dict[str, _Running]") -> None:
        for name, condition in self._service.waits_for.items():
            await others[name].reach(condition)
        if self._argv:
            self._ended = await self._container.spawn(self._argv)
        self._started.set()
        await self._await_health()
        self._healthy.set()

    async def reach(self, condition: str) -> None:
        await (self._healthy if condition == "service_healthy" else self._started).wait()
        if condition == "service_completed_successfully" and self._ended:
            await asyncio.wait([self._ended])
            self._check_command()

    async def _await_health(self) -> None:
        """It is asked more often than Docker would, and given up on no sooner."""
        kind, *words = self._health.get("Test") or ["NONE"]
        if kind == "NONE":
            return
        terms = {key: self._health.get(key) or it for key, it in _DOCKERS_HEALTH.items()}
        patience = (terms["StartPeriod"] + terms["Retries"] * terms["Interval"]) / 1e9
        argv = ["/bin/sh", "-c", " ".join(words)] if kind == "CMD-SHELL" else words
        loop, pause, tries = asyncio.get_running_loop(), _FIRST_PAUSE, 1
        deadline = loop.time() + patience
        env, timeout = _without_proxy(self._service), terms["Timeout"] / 1e9
        while not (check := await self._container.exec(argv, env=env, timeout=timeout)).ok:
            self._check_command()
            if loop.time() > deadline and tries >= terms["Retries"]:
                raise self._failure(f"was not healthy within {patience:g} s", "healthcheck", check)
            await asyncio.sleep(pause)
            pause, tries = min(pause * 1.5, _LONGEST_PAUSE), tries + 1

    def _check_command(self) -> None:
        if self._ended and self._ended.done() and not (result := self._ended.result()).ok:
            raise self._failure(f"ended with exit code {result.exit_code}", "command", result)

    def _failure(self, how: str, part: str, result: Result) -> FumehoodError:
        last = (result.stderr.strip() or result.stdout.strip())[-300:]
        return ConfigError(
            f"the service {self._service.name} {how}, saying {last!r}; mend its {part}"
        )


async def _all(works: Iterable[Awaitable[None]]) -> None:
    """At the first failure, stop the rest and wait for them."""
    tasks = [asyncio.ensure_future(it) for it in works]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            discard(task)
        await uninterrupted(asyncio.gather(*tasks, return_exceptions=True))
