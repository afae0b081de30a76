"""One scenario through each front end, against one server: all leave the same audit trail.

Where a front end has no call for a step, the library takes it, on the same named sandbox:
the command cannot list or kill processes, and MCP cannot pause, take a snapshot or destroy.
"""

import hashlib
import os
import re
import subprocess
import sys
from contextlib import ExitStack

import e2b
import httpx
import pytest
from anyio.from_thread import start_blocking_portal
from e2b_sdk import serving_e2b
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client
from server_process import ok

from fumehood import Sandbox

pytestmark = [
    pytest.mark.backends("native"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]

FUMEHOOD = [sys.executable, "-m", "fumehood"]
TRAIL = [
    "sandbox.started",
    "file.changed",
    *("run.started", "run.finished") * 2,
    *("sandbox.paused", "sandbox.resumed", "snapshot.taken", "sandbox.ended"),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving_e2b(tmp_path_factory.mktemp("front-ends")) as server:
        yield server


class Library:
    def __init__(self, server, stack):
        self.server, self.stack, self.name = server, stack, type(self).__name__.lower()
        self.where = {"backend": "remote", "url": server.url, "api_key": server.key}
        self.env = os.environ | {f"FUMEHOOD_{it.upper()}": self.where[it] for it in self.where}

    def open(self, create=False):
        return self.stack.enter_context(Sandbox.open(self.name, create=create, **self.where))

    def create(self):
        self.open(create=True)

    def write(self, path, text):
        self.open().files.write(path, text)

    def run(self, command):
        return self.open().exec(command).stdout

    def spawn(self, command):
        self.open().spawn(command)

    def processes(self):
        """What each is known by here, and its command."""
        return {it.pid: str(it.command) for it in self.open().processes()}

    def kill(self, pid):
        next(it for it in self.open().processes() if it.pid == pid).kill()

    def pause_and_resume(self):
        box = self.open()
        box.pause()
        box.pause()  # Nothing happens, and so nothing is recorded.
        box.resume()

    def snapshot(self):
        self.open().snapshot()

    def destroy(self):
        self.open().destroy()


class Command(Library):
    def call(self, *words):
        done = subprocess.run([*FUMEHOOD, *words], env=self.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def create(self):
        self.call("create", self.name)

    def write(self, path, text):
        (source := self.server.folder / "source").write_text(text)
        self.call("cp", source, f"{self.name}:{path}")

    def run(self, command):
        return self.call("exec", "--name", self.name, "--", "sh", "-c", command)

    def pause_and_resume(self):
        self.call("pause", self.name)
        self.call("resume", self.name)

    def snapshot(self):
        self.call("snapshot", "take", self.name)

    def destroy(self):
        self.call("rm", "--force", self.name)


class Mcp(Library):
    client = None

    def call(self, tool, **arguments):
        if self.client is None:
            words = [*FUMEHOOD[1:], "mcp", "--name", self.name]
            started = StdioServerParameters(command=sys.executable, args=words, env=self.env)
            errors = self.stack.enter_context((self.server.folder / "mcp.log").open("w"))
            self.portal = self.stack.enter_context(start_blocking_portal())
            self.client = self.stack.enter_context(
                self.portal.wrap_async_context_manager(Client(stdio_client(started, errlog=errors)))
            )
        answer = self.portal.call(self.client.call_tool, tool, arguments)
        assert not answer.is_error, answer
        return answer.content[0].text

    def create(self):
        assert self.processes() == {}  # The MCP server makes its sandbox as it starts.

    def write(self, path, text):
        self.call("write_file", path=path, content=text)

    def run(self, command):
        return self.call("exec_command", command=command)

    def spawn(self, command):
        self.call("start_process", command=command, wait=0)

    def processes(self):
        rows = re.findall(r"Process (\d+) is running: (.*)", self.call("list_processes"))
        return {int(id): command for id, command in rows}

    def kill(self, id):
        self.call("stop_process", process_id=id)


class JsonApi(Library):
    def call(self, method, path="", **keywords):
        url = f"/v1/sandboxes/{self.name}{path}"
        return ok(self.server.client().request(method, url, **keywords))

    def create(self):
        ok(self.server.client().post("/v1/sandboxes", json={"name": self.name}))

    def write(self, path, text):
        self.call("PUT", "/files", params={"path": path}, content=text)

    def run(self, command):
        return self.call("POST", "/exec", json={"command": command})["stdout"]

    def processes(self):
        return {it["pid"]: it["command"] for it in self.call("GET", "/processes")["processes"]}

    def kill(self, pid):
        self.call("DELETE", f"/processes/{pid}")

    def pause_and_resume(self):
        self.call("POST", "/pause")
        self.call("POST", "/resume")

    def snapshot(self):
        self.call("POST", "/snapshots")

    def destroy(self):
        self.call("DELETE")


class E2b(Library):
    def create(self):
        self.box = e2b.Sandbox.create(timeout=3600)
        self.name = ok(self.server.client().get(f"/v1/sandboxes/id:{self.box.sandbox_id}"))["name"]

    def write(self, path, text):
        self.box.files.write(path, text)

    def run(self, command):
        return self.box.commands.run(command).stdout

    def spawn(self, command):
        self.box.commands.run(command, background=True, timeout=0).disconnect()

    def processes(self):
        return {it.pid: " ".join(it.args) for it in self.box.commands.list()}

    def kill(self, pid):
        assert self.box.commands.kill(pid)

    def pause_and_resume(self):
        self.box.pause()
        self.box.connect()

    def snapshot(self):
        self.box.create_snapshot()

    def destroy(self):
        assert self.box.kill()


@pytest.mark.parametrize("kind", [Library, Command, Mcp, JsonApi, E2b])
def test_each_front_end_leaves_the_same_audit_trail(server, kind):
    with ExitStack() as stack:
        front = kind(server, stack)
        front.create()
        front.write("/workspace/note", "written")
        assert "written" in front.run("cat /workspace/note")
        sleeper = front.open().spawn("sleep 600")
        ((known_as, command),) = front.processes().items()
        assert "sleep 600" in command
        front.kill(known_as)
        assert sleeper.wait().status == "signalled" and front.processes() == {}
        front.pause_and_resume()
        front.snapshot()
        front.destroy()
    records = ok(server.client().get("/v1/audit", params={"sandbox": front.name}))["records"]
    assert [it["type"] for it in records] == TRAIL
    assert (records[1]["path"], records[1]["size"]) == ("/workspace/note", 7)
    if kind is not Command:  # `cp` sends a tree, which has no one digest.
        assert records[1]["sha256"] == hashlib.sha256(b"written").hexdigest()


def test_a_command_started_by_one_front_end_is_listed_and_killed_by_another(server):
    with ExitStack() as stack:
        sdk, library, mcp, api = fronts = [it(server, stack) for it in (E2b, Library, Mcp, JsonApi)]
        sdk.create()
        stack.callback(sdk.destroy)
        library.name = mcp.name = api.name = sdk.name
        pairs = [(sdk, library), (sdk, mcp), (sdk, api), (mcp, sdk), (mcp, library), (library, sdk)]
        for number, (starter, killer) in enumerate(pairs, 600):
            starter.spawn(command := f"sleep {number}")
            for front in fronts:
                assert any(command in it for it in front.processes().values()), front
            killer.kill(next(id for id, it in killer.processes().items() if command in it))
            assert api.processes() == sdk.processes() == library.processes() == {}


def test_a_remote_clients_port_is_recorded_at_its_first_connection(server):
    with ExitStack() as stack:
        front = Library(server, stack)
        front.name = "ports"
        box = front.open(create=True)
        box.spawn("python3 -m http.server 8000")
        port = box.expose(8000, wait=True)
        for _ in range(2):
            assert httpx.get(port.url, trust_env=False, timeout=60).is_success
        box.destroy()
    records = ok(server.client().get("/v1/audit", params={"sandbox": "ports"}))["records"]
    assert [it["port"] for it in records if it["type"] == "port.opened"] == [8000]


def test_an_operation_is_served_and_recorded_as_it_is_declared(server):
    with ExitStack() as stack:
        api = JsonApi(server, stack)
        api.name = "modes"
        box = api.open(create=True)
        box.files.write("file", "")
        box.files.chmod("file", 0o700)
        assert api.call("GET", "/files/stat?path=file")["mode"] == 0o700
        api.call("POST", f"/files/chmod?path=file&mode={0o640}")
        for query in ("", f"&mode={0o4755}", "&mode=x"):
            refused = server.client().post(f"/v1/sandboxes/modes/files/chmod?path=file{query}")
            assert refused.status_code == 400
        assert box.files.stat("file").mode == 0o640
        box.destroy()
    records = ok(server.client().get("/v1/audit", params={"sandbox": "modes"}))["records"]
    assert [it["change"] for it in records if it.get("action") == "chmod"] == ["700", "640"]
