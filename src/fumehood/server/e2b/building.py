"""Builds E2B's templates: the steps run in a sandbox of the key's, which becomes a snapshot.

Not as an image: a step may use sudo, write to the home folder, or lie on the host's own system, and
it must have the server's boundary and the key's quotas.
"""

import asyncio
import re
import secrets
import tempfile
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import IO, Any

from aiohttp import web

from fumehood.client.asynchronous import AsyncSandbox
from fumehood.client.process import AsyncProcess
from fumehood.errors import ConfigError, FumehoodError
from fumehood.options.services import Service as Started
from fumehood.options.values import quoted
from fumehood.server import bodies
from fumehood.server.bodies import Refused
from fumehood.server.e2b import network, snapshots, templates
from fumehood.server.e2b.access import not_served
from fumehood.server.e2b.boxes import BOXES, HOME, USER, Boxes, Terms
from fumehood.server.e2b.control import as_time, fields_of, sizes_in
from fumehood.server.e2b.steps import Recipe, Step
from fumehood.server.gateway import SERVICE, TENANT
from fumehood.server.service import log
from fumehood.server.tenant import Tenant, new_name
from fumehood.supervisor.services import bring_up
from fumehood.tasks import Tasks, discard, in_thread, uninterrupted

routes, uploads = web.RouteTableDef(), web.RouteTableDef()

_SECONDS = 3600.0
"""For the uploads, and as long again for the steps."""
_MOST_OPEN, _MOST_KEPT = 4, 32
_MOST_UPLOADS, _LARGEST_UPLOADS = 64, 1 << 30
_MOST_LINES, _LONGEST_LINE, _LINES_AT_ONCE = 5000, 500, 500
_QUOTED = 1000
_DEFAULT_IMAGE = "e2bdev/base"


@dataclass
class Build:
    """One build, from its request until it is forgotten."""

    owner: str
    name: str
    sizes: dict[str, int]
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    secret: str = field(default_factory=lambda: secrets.token_urlsafe(32))
    status: str = "waiting"
    step: str = "base"
    failure: str = ""
    lines: list[tuple[float, str]] = field(default_factory=list)
    files: dict[str, IO[bytes] | None] = field(default_factory=dict)
    """By hash. None while it arrives."""
    room: int = _LARGEST_UPLOADS

    def say(self, text: str) -> None:
        for line in filter(str.strip, text.splitlines()):
            if len(self.lines) <= _MOST_LINES:
                is_last = len(self.lines) == _MOST_LINES
                shown = "(the rest is left out)" if is_last else line[:_LONGEST_LINE]
                self.lines.append((time.time(), shown))

    def end(self, failure: str = "") -> None:
        self.status, self.failure = "error" if failure else "ready", failure
        for file in filter(None, self.files.values()):
            file.close()

    def give_up(self, why: str) -> None:
        if self.status == "waiting":
            self.end(f"{why}; build it again")

    async def run(
        self, boxes: Boxes, tenant: Tenant, template: templates.Template, body: dict[str, Any]
    ) -> None:
        user, folder = template.terms.get("user", USER), template.terms.get("folder") or HOME
        recipe = Recipe(body.get("steps", []), user, folder)
        services = template.terms.get("services", [])
        if body.get("startCmd") or body.get("readyCmd"):
            services = [recipe.service(body.get("startCmd", ""), body.get("readyCmd", ""))]
        given = network.translate({}, tenant.policy.ceiling) | self.sizes
        if body.get("fromImage", _DEFAULT_IMAGE).removesuffix(":latest") != _DEFAULT_IMAGE:
            given["image"] = body["fromImage"]
        terms = Terms(template=self.name, ends=time.time() + _SECONDS, is_for_build=True)
        box = await template.start(boxes, tenant, new_name(), given, terms)
        try:
            for number, step in enumerate(recipe.steps, 1):
                self.step = str(number)
                self.say(f"[{number}/{len(recipe.steps)}] {step.title}")
                if step.argv:
                    await self._run(tenant.sandbox(box.managed), step)
            self.step = "finalize"
            # Before the start command, which each sandbox runs for itself.
            snapshot = await tenant.snapshot(box.managed)
            try:
                started = [Started(**it) for it in services]
                supervisor = tenant.supervisor(box.managed)
                await bring_up(supervisor, (), started, lambda _, text: self.say(text))
                folder = "" if recipe.folder == HOME else recipe.folder
                terms = replace(terms, user=recipe.user, folder=folder, services=services)
                note = terms.for_snapshot()
                await tenant.snapshots.publish(snapshot.id, self.name, note, lasting=True)
            except BaseException:
                await uninterrupted(tenant.snapshots.delete(snapshot.id))
                raise
        finally:
            with suppress(Refused):  # Its deadline, or its owner, came first.
                await box.kill()

    async def _run(self, box: AsyncSandbox, step: Step) -> None:
        file, argv = self.files.get(step.upload or ""), step.argv
        if step.upload is not None:
            if not file:
                raise ConfigError(f"the files of {quoted(step.title)} were not sent; build again")
            file.seek(0)
            argv = [*argv, "-z" * (file.read(2) == b"\x1f\x8b")]
        process = await box.spawn(argv)
        feeding, last = asyncio.create_task(_feed(process, file)), ""
        try:
            async for piece in process.stream():
                self.say(piece.text)
                last = (last + piece.text)[-_QUOTED:]
        finally:
            discard(feeding)
        if not (result := await process.wait()).ok:
            limit = f" at the limit `{result.limit}`" * (result.limit not in (None, "max_output"))
            raise ConfigError(
                f"the step {quoted(step.title)} exited with status {result.exit_code}{limit}, and"
                f" its last output was {last.strip()!r}"
            )


async def _feed(process: AsyncProcess, file: IO[bytes] | None) -> None:
    if file:
        file.seek(0)
        while data := await in_thread(lambda: file.read(1 << 20)):
            await process.write(data)
    await process.close_stdin()


class Builds(list[Build]):
    """The latest of each key. A restart of the server forgets them, and keeps their templates."""

    busy = False

    def __init__(self) -> None:
        super().__init__()
        self.tasks = Tasks()

    def add(self, build: Build) -> None:
        own = [it for it in self if it.owner == build.owner]
        for it in own:  # The calls for uploads give only the name.
            if it.name == build.name:
                it.give_up("another build of this name was asked for")
        ended = [it for it in own if it.status in ("ready", "error")]
        if len(own) - len(ended) >= _MOST_OPEN:
            raise Refused(429, "quota", f"a key may have {_MOST_OPEN} builds; wait for one", 60)
        for it in ended[:-_MOST_KEPT]:
            self.remove(it)
        self.append(build)
        asyncio.get_running_loop().call_later(_SECONDS, build.give_up, "it was never started")

    async def close(self) -> None:
        for task in self.tasks:
            task.cancel()
        await asyncio.gather(*self.tasks, return_exceptions=True)


BUILDS = web.AppKey("e2b_builds", Builds)


@routes.post("/v3/templates")
async def ask(request: web.Request) -> web.Response:
    sizes = dict.fromkeys(("cpuCount", "memoryMB", "maxCpuCount", "maxMemoryMB"), int)
    body = await fields_of(request, "name", name=str, tags=list, minFreeDiskMb=int, **sizes)
    if ":" in body["name"].removesuffix(templates.TAG) or body.get("tags", []) not in (
        [],
        ["default"],
    ):
        raise not_served("a template's tags", "put the version in its name, as in app-v2")
    build = Build(request[TENANT].owner, snapshots.new_name(request, body["name"]), sizes_in(body))
    request.app[BUILDS].add(build)
    names = {"names": [build.name], "aliases": [build.name], "tags": ["default"], "public": False}
    return web.json_response({"templateID": build.name, "buildID": build.id, **names}, status=202)


@routes.get("/templates/{name}/files/{hash}")
async def link(request: web.Request) -> web.Response:
    build, digest = _waiting(_find(request)), request.match_info["hash"]
    if not re.fullmatch(r"\w{1,128}", digest):
        raise ConfigError("the files' hash must be up to 128 letters and digits; use E2B's SDK")
    url = f"{request.app[SERVICE].site.origin(request)}/template-files/{build.secret}/{digest}"
    return web.json_response({"present": bool(build.files.get(digest)), "url": url}, status=201)


def by_link(request: web.Request) -> Tenant:
    """The SDKs send no key with an upload."""
    if not (tenant := request.app[SERVICE].tenant(_linked(request).owner)):
        raise Refused(401, "unauthorized", "the build's key was revoked")
    return tenant


@uploads.put("/template-files/{secret}/{hash}")
async def upload(request: web.Request) -> web.Response:
    request[TENANT].charge(is_visitor=True)
    build, digest = _waiting(_linked(request)), request.match_info["hash"]
    if digest in build.files:  # The same files, for another step.
        return web.Response()
    if len(build.files) >= _MOST_UPLOADS:
        raise ConfigError(f"a build may upload {_MOST_UPLOADS} times; copy whole folders")
    build.files[digest] = None
    file = tempfile.TemporaryFile(dir=request.app[SERVICE].folder)  # noqa: SIM115
    try:
        async for piece in bodies.pieces(request, build.room):
            # A build that was given up no longer counts among the key's, so it may take no more.
            _waiting(build).room -= len(piece)
            if build.room < 0:
                raise Refused(
                    413, "too_large", "a build may upload 1g; download the rest in a step"
                )
            await asyncio.to_thread(file.write, piece)
        _waiting(build).files[digest] = file
    except BaseException:
        del build.files[digest]
        file.close()
        raise
    return web.Response()


@routes.post("/v2/templates/{name}/builds/{id}")
async def start(request: web.Request) -> web.Response:
    build, tenant, service = _waiting(_find(request)), request[TENANT], request.app[SERVICE]
    texts = dict.fromkeys(("fromImage", "fromTemplate", "startCmd", "readyCmd"), str)
    try:
        body = await fields_of(request, steps=list, force=bool, fromImageRegistry=dict, **texts)
        if "fromImageRegistry" in body:
            raise not_served("a registry's login", "have the server's operator grant the image")
    except FumehoodError as error:
        build.give_up(str(error))
        raise

    async def work() -> None:
        failure = "the server stopped; build it again"
        try:
            asked = body.get("fromTemplate", "base")
            template = await templates.find(service, tenant, asked, root=True)
            await build.run(request.app[BOXES], tenant, template, body)
            failure = ""
        except (FumehoodError, OSError) as error:
            failure = str(error)
        except Exception:
            failure = "fumehood failed; the server's log says how"
            log.exception("internal error")
        finally:
            build.end(failure)

    _waiting(build).status = "building"
    request.app[BUILDS].tasks.start(work())
    return web.Response(status=202)


@routes.get("/templates/{name}/builds/{id}/status")
async def status(request: web.Request) -> web.Response:
    build, offset = _find(request), request.query.get("logsOffset", "0")
    if not re.fullmatch("[0-9]{1,9}", offset):
        raise ConfigError("logsOffset must be a whole number")
    lines = build.lines[int(offset) :][:_LINES_AT_ONCE]
    entries = [{"timestamp": as_time(at), "level": "info", "message": it} for at, it in lines]
    reason = {"reason": {"message": build.failure, "step": build.step}} if build.failure else {}
    ids = {"templateID": build.name, "buildID": build.id, "status": build.status}
    logs = {"logs": [text for _, text in lines], "logEntries": entries}
    return web.json_response({**ids, **logs, **reason})


def _find(request: web.Request) -> Build:
    name, id = request.match_info["name"], request.match_info.get("id")
    for it in reversed(request.app[BUILDS]):
        if (it.owner, it.name, it.id) == (request[TENANT].owner, name, id or it.id):
            return it
    raise Refused(404, "not_found", f"no such build of {quoted(name)} is known; build it again")


def _linked(request: web.Request) -> Build:
    shown = request.match_info["secret"].encode(errors="replace")
    for it in request.app[BUILDS]:
        if secrets.compare_digest(shown, it.secret.encode()):
            return it
    raise Refused(401, "unauthorized", "the link is for no build; build it again")


def _waiting(build: Build) -> Build:
    if build.status != "waiting":
        raise Refused(409, "conflict", build.failure or "the build has been started already")
    return build
