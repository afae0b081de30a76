"""Daytona's v0 API, as far as fumehood uses it, over real sandboxes on the tests' Docker engine.

It is written from what Daytona's SDK sends and accepts, and tests/daytona_sdk checks it with that.
A machine's root may make namespaces, except with the snapshot "confined". The snapshots "broken",
"stuck" and "open" make a machine that fails, never starts, and ignores the network's block.
"""

import asyncio
import json
import os
import signal
import subprocess
import sys
import uuid
from contextlib import contextmanager, suppress
from dataclasses import replace

from aiohttp import web

from fumehood import AsyncSandbox, FumehoodError
from fumehood.backends import registry
from fumehood.client.handle import Handle
from fumehood.options import resolve
from fumehood.supervisor.core import Supervisor

KEY, READ_ONLY_KEY = "dtn_0123456789abcdef", "dtn_fedcba9876543210"
MOST_CPUS, MOST_DISK = 4, 10
_ROOT = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "SETGID", "SETPCAP", "SETUID"]
_NAMESPACES = {
    "capabilities": [*_ROOT, "SYS_ADMIN", "NET_ADMIN"],
    "syscalls": ["unshare", "mount", "open_tree", "move_mount", "mount_setattr", "sethostname"],
}
_SIZES = ("cpu", "memory", "disk")
_TIME = "2026-01-01T00:00:00Z"

routes = web.RouteTableDef()
machines, snapshots, tasks = {}, {}, set()


class Failure(Exception):
    pass


def in_background(work):
    tasks.add(task := asyncio.create_task(work))
    task.add_done_callback(tasks.discard)


class Machine:
    def __init__(self, body):
        self.id = str(uuid.uuid4())
        self.body, self.snapshot = body, body.get("snapshot")
        sizes = snapshots[self.snapshot] if self.snapshot else body
        self.sizes = {name: sizes.get(name) or 1 for name in _SIZES}
        self.name = body.get("name") or self.id
        self.state, self.reason, self.supervisor, self.sessions = "creating", None, None, {}
        self.turn = asyncio.Lock()
        keywords = {
            "backend": "docker",
            "user": "root",
            "memory": f"{self.sizes['memory']}g",
            "cpus": min(self.sizes["cpu"], os.cpu_count()),
            "disk": f"{self.sizes['disk']}g",
            "pids": 4096,
            "readonly_root": False,
            **({"capabilities": _ROOT} if self.snapshot == "confined" else _NAMESPACES),
        }
        if (image := os.environ["FUMEHOOD_TEST_IMAGE"]) in json.dumps(body.get("buildInfo")):
            keywords["image"] = image  # Any other would have to be pulled, so ours stands for it.
        storage = None if body.get("autoDeleteInterval") == 0 else uuid.uuid4().hex
        self.options = replace(resolve(keywords), storage=storage, asked=frozenset())

    async def start(self):
        async with self.turn:
            if self.snapshot == "broken":
                self.state, self.reason = "build_failed", "the image has no such tag"
            elif self.snapshot != "stuck" and self.state != "destroying":
                try:
                    self.supervisor = await Supervisor.start(self.options)
                    self.box = Handle.around(self.supervisor).as_a(AsyncSandbox)
                    self.state = "started"
                except FumehoodError as error:
                    self.state, self.reason = "error", str(error)

    async def stop(self, *, for_good):
        async with self.turn:
            if self.supervisor:
                await self.supervisor.close()
            self.supervisor, self.sessions = None, {}
            if for_good or not self.options.storage:
                machines.pop(self.id, None)
                await registry.get("docker").remove_storage(self.options)
            self.state = "stopped"

    def shown(self, request):
        body = self.body
        echoed = ("autoStopInterval", "autoArchiveInterval", "autoDeleteInterval", "snapshot")
        build = {"createdAt": _TIME, "updatedAt": _TIME, "snapshotRef": "built"}
        return {
            **{name: body.get(name) for name in echoed},
            "id": self.id,
            "name": self.name,
            "state": self.state,
            "errorReason": self.reason,
            "organizationId": "tests",
            "user": "root",
            "target": "local",
            "env": {},
            "gpu": 0,
            "kvm": False,
            **self.sizes,
            "buildInfo": body.get("buildInfo") and {**body["buildInfo"], **build},
            "labels": body.get("labels") or {},
            "public": bool(body.get("public")),
            "networkBlockAll": bool(body.get("networkBlockAll")) and self.snapshot != "open",
            "toolboxProxyUrl": f"http://{request.host}/toolbox",
        }


class Command:
    """Its log holds whole lines, each after its stream's mark, and is replayed to each reader."""

    def __init__(self, process, text, echoes):
        self.id, self.process, self.text, self.echoes = uuid.uuid4().hex, process, text, echoes
        self.log, self.exit_code, self.grew = [], None, asyncio.Event()
        in_background(self._follow())

    def note(self, mark, lines):
        self.log.append(b"".join(mark * 3 + line + b"\n" for line in lines))
        self.grew.set()
        self.grew.clear()

    async def _follow(self):
        held, code = {b"\1": b"", b"\2": b""}, -1
        with suppress(FumehoodError):
            async for piece in self.process.stream():
                mark = b"\1" if piece.stream == "stdout" else b"\2"
                *lines, held[mark] = (held[mark] + piece.data).split(b"\n")
                self.note(mark, lines)
            code = (await self.process.wait()).exit_code
        self.exit_code = code
        for mark, rest in held.items():
            self.note(mark, [rest] if rest else [])


@web.middleware
async def guard(request, handler):
    key = request.headers.get("Authorization", "").removeprefix("Bearer ")
    try:
        if key not in (KEY, READ_ONLY_KEY):
            raise Failure(401, f"Invalid credentials {key}")  # The worst that an API could say.
        if key == READ_ONLY_KEY and request.method != "GET":
            raise Failure(403, "Access denied")
        return await handler(request)
    except (Failure, FumehoodError) as failure:
        status, message = failure.args if isinstance(failure, Failure) else (502, str(failure))
        body = {"statusCode": status, "message": message, "path": request.path, "timestamp": _TIME}
        return web.json_response(body, status=status)


def machine_of(request, state=None):
    asked = request.match_info["id"]
    found = next((it for it in machines.values() if asked in (it.id, it.name)), None)
    if found is None:
        raise Failure(404, f"Sandbox {asked} not found")
    if state and found.state != state:
        raise Failure(409 if found.state.endswith("ing") else 400, f"Sandbox is not {state}")
    return found


def session_of(request):
    try:
        return machine_of(request, "started").sessions[request.match_info["session"]]
    except KeyError:
        raise Failure(404, "session not found") from None


def command_of(request):
    try:
        return session_of(request)[request.match_info["command"]]
    except KeyError:
        raise Failure(404, "command not found") from None


def check_sizes(body):
    for name, most in (("cpu", MOST_CPUS), ("disk", MOST_DISK)):
        if (body.get(name) or 1) > most:
            raise Failure(400, f"The {name} request exceeds the maximum of {most} for a sandbox")


@routes.post("/api/sandbox")
async def create(request):
    body = await request.json()
    if body.get("snapshot") and any(map(body.get, _SIZES)):
        raise Failure(400, "Cannot specify resources when using a snapshot")
    if body.get("snapshot") and body["snapshot"] not in snapshots:
        raise Failure(400, f"Snapshot {body['snapshot']} not found")
    check_sizes(body)
    if any(it.name == body.get("name") for it in machines.values()):
        raise Failure(409, "A sandbox of that name exists")
    machine = Machine(body)
    machines[machine.id] = machine
    in_background(machine.start())
    return web.json_response(machine.shown(request))


@routes.get("/api/sandbox")
async def list_machines(request):
    wanted = json.loads(request.query.get("labels", "{}")).items()
    found = [it.shown(request) for it in machines.values()]
    found = [it for it in found if wanted <= it["labels"].items()]
    first = int(request.query.get("cursor", 0))
    last = first + int(float(request.query.get("limit", 2)))
    cursor = str(last) if last < len(found) else None
    return web.json_response({"items": found[first:last], "nextCursor": cursor})


@routes.get("/api/sandbox/{id}")
async def describe(request):
    return web.json_response(machine_of(request).shown(request))


@routes.post("/api/sandbox/{id}/start")
async def start(request):
    machine = machine_of(request, "stopped")
    machine.state = "starting"
    in_background(machine.start())
    return await describe(request)


@routes.post("/api/sandbox/{id}/stop")
async def stop(request):
    machine = machine_of(request, "started")
    machine.state = "stopping"
    in_background(machine.stop(for_good=False))
    return await describe(request)


@routes.delete("/api/sandbox/{id}")
async def delete(request):
    machine = machine_of(request)
    if machine.state in ("destroying", "stopping", "starting"):
        raise Failure(409, "A change of state is in progress")
    machine.state = "destroying"
    in_background(machine.stop(for_good=True))
    return await describe(request)


@routes.post("/api/snapshots")
async def create_snapshot(request):
    body = await request.json()
    if body["name"] in snapshots:
        raise Failure(409, "A snapshot of that name exists")
    check_sizes(body)
    snapshots[body["name"]] = body
    return web.json_response(shown_snapshot(body["name"], "building"))


@routes.get("/api/snapshots/{name}")
async def describe_snapshot(request):
    if (name := request.match_info["name"]) not in snapshots:
        raise Failure(404, "Snapshot not found")
    is_broken = "broken" in json.dumps(snapshots[name])
    return web.json_response(shown_snapshot(name, "build_failed" if is_broken else "active"))


def shown_snapshot(name, state):
    cpu, memory, disk = (snapshots[name].get(it) or 1 for it in _SIZES)
    return {
        "id": name,
        "name": name,
        "state": state,
        "general": False,
        "imageName": "",
        "cpu": cpu,
        "gpu": 0,
        "mem": memory,
        "disk": disk,
        "createdAt": _TIME,
        "updatedAt": _TIME,
        **dict.fromkeys(("size", "entrypoint", "errorReason", "lastUsedAt")),
    }


@routes.post("/toolbox/{id}/process/execute")
async def execute(request):
    body = await request.json()
    result = await machine_of(request, "started").box.exec(f"exec 2>&1; {body['command']}")
    return web.json_response({"exitCode": result.exit_code, "result": result.stdout})


@routes.post("/toolbox/{id}/process/session")
async def create_session(request):
    sessions, name = machine_of(request, "started").sessions, (await request.json())["sessionId"]
    if name in sessions:
        raise Failure(409, "session already exists")
    sessions[name] = {}
    return web.Response(status=201)


@routes.delete("/toolbox/{id}/process/session/{session}")
async def delete_session(request):
    commands, machine = session_of(request).values(), machine_of(request)
    del machine.sessions[request.match_info["session"]]
    for command in commands:
        if command.exit_code is None:  # Its process group, and not the daemons that it left.
            await machine.box.exec(f"kill -KILL -- -{command.process.pid}")
    return web.Response(status=204)


@routes.post("/toolbox/{id}/process/session/{session}/exec")
async def start_command(request):
    session, body = session_of(request), await request.json()
    if not body.get("runAsync"):
        raise Failure(400, "this stand-in runs a session's commands only with runAsync")
    process = await machine_of(request).box.spawn(body["command"])
    command = Command(process, body["command"], not body.get("suppressInputEcho"))
    session[command.id] = command
    return web.json_response({"cmdId": command.id}, status=202)


@routes.get("/toolbox/{id}/process/session/{session}/command/{command}")
async def describe_command(request):
    command = command_of(request)
    ending = {} if command.exit_code is None else {"exitCode": command.exit_code}
    return web.json_response({"id": command.id, "command": command.text, **ending})


@routes.post("/toolbox/{id}/process/session/{session}/command/{command}/input")
async def send_input(request):
    command, data = command_of(request), (await request.json())["data"].encode()
    if command.exit_code is not None:
        raise Failure(410, "the command has ended")
    if command.echoes:
        command.note(b"\1", data.splitlines())
    await command.process.write(data)
    return web.Response(status=204)


@routes.get("/toolbox/{id}/process/session/{session}/command/{command}/logs")
async def follow_log(request):
    command, socket, sent = command_of(request), web.WebSocketResponse(compress=False), 0
    await socket.prepare(request)
    with suppress(ConnectionError):
        while sent < len(command.log) or command.exit_code is None:
            if sent == len(command.log):
                await command.grew.wait()
                continue
            entry, sent = command.log[sent], sent + 1
            for part in filter(None, (entry[:2], entry[2:])):  # Even a mark may be split.
                await socket.send_bytes(part)
    return socket


async def serve():
    """Until its input ends, so that it cannot outlive the tests."""
    snapshots.update({it: {} for it in ("plain", "confined", "broken", "stuck", "open")})
    app = web.Application(middlewares=[guard], client_max_size=4 << 20)
    app.add_routes(routes)
    runner = web.AppRunner(app, shutdown_timeout=1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    loop, leaving = asyncio.get_running_loop(), asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, leaving.set)
    loop.add_reader(0, lambda: (loop.remove_reader(0), leaving.set()))
    print(f"http://127.0.0.1:{runner.addresses[0][1]}/api", flush=True)
    await leaving.wait()
    await asyncio.gather(*(it.stop(for_good=True) for it in list(machines.values())))
    await asyncio.gather(*tasks)
    await runner.cleanup()


@contextmanager
def running(folder):
    """Gives the variables that lead to it."""
    with subprocess.Popen(
        [sys.executable, "-W", "ignore", __file__],
        env={**os.environ, "FUMEHOOD_HOME": f"{folder}/home"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        url = process.stdout.readline().strip()
        assert url
        try:
            yield {"DAYTONA_API_URL": url, "DAYTONA_API_KEY": KEY}
        finally:
            process.terminate()  # A fork of the tests may hold its input open.


if __name__ == "__main__":
    asyncio.run(serve())
