"""`e2b` on our own server and `daytona` on the stand-in, through a proxy that fails on request."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

import attached
import daytona_stand_in
import faults
import httpx
import on_daytona
import on_e2b
import pytest
from faults import LOSE_ANSWER, STALL
from support import eventually, python_process

import fumehood
from fumehood import BackendUnavailable, ConfigError, RateLimited, SandboxGone
from fumehood.backends.providers import api, boundary, daytona, plan, stream

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]
only = lambda name: pytest.mark.parametrize("cloud", [name], indirect=True)  # noqa: E731

CREATE = r"^POST (/v2/sandboxes|/api/sandbox)$"
INPUT = "/(SendInput|input)$"
ATTACH = "/(Start|exec)$"


class Cloud:
    """One test's view of a provider. Its sandboxes have a label of their own."""

    def __init__(self, name, variables, proxy):
        self.name, self.faults, self.prefix = name, proxy, name.upper()
        self.key = variables[f"{self.prefix}_API_KEY"]
        self.label = uuid.uuid4().hex
        self.keywords = {"backend": name, "labels": {"test": self.label}}
        self.client = httpx.Client(
            base_url=variables[f"{self.prefix}_API_URL"],
            headers={"Authorization": f"Bearer {self.key}"},
            trust_env=False,
            timeout=90,
        )

    def sandbox(self, **more):
        return fumehood.Sandbox(**self.keywords, **more)

    def machines(self):
        if self.name == "e2b":
            return self.client.get(
                "/v2/sandboxes", params={"metadata": f"test={self.label}"}
            ).json()
        query = {"labels": json.dumps({"test": self.label}), "limit": 100}
        found = self.client.get("/sandbox", params=query).json()["items"]
        return [it for it in found if it["state"] != "destroying"]

    def path_of(self, machine):
        return (
            f"/sandbox/{machine['id']}" if "id" in machine else f"/sandboxes/{machine['sandboxID']}"
        )


@pytest.fixture(params=["e2b", "daytona"])
def cloud(request, monkeypatch, testbed):
    if request.param == "daytona":
        testbed("IMAGE")
    variables = {"e2b": on_e2b, "daytona": on_daytona}[request.param].variables()
    with faults.before(variables[f"{request.param.upper()}_API_URL"]) as proxy:
        for name, value in variables.items():
            monkeypatch.setenv(name, proxy.url if name.endswith("URL") else value)
        monkeypatch.setattr(api, "FIRST_WAIT_SECONDS", 0.02)
        found = Cloud(request.param, variables, proxy)
        with found.client:
            yield found
            assert found.machines() == []


def command(*words, **variables):
    words = [sys.executable, "-m", "fumehood", *words]
    return subprocess.run(words, env={**os.environ, **variables}, capture_output=True, text=True)


def test_check_passes_or_names_the_one_gap(cloud):
    done = command("check", "--backend", cloud.name, "--label", f"test={cloud.label}", "--json")
    steps = {it["name"]: it for it in json.loads(done.stdout)["steps"]}
    if cloud.name == "daytona":
        assert done.returncode == 0 and "but not memory" in steps["check again"]["seen"], steps
    else:  # This stand-in's machines cannot make namespaces, and so have no tmpfs.
        [failed] = (it["seen"] for it in steps.values() if it["ok"] is False)
        assert done.returncode == 1 and failed.startswith("disk: ") and failed.count(": ") == 1


def test_cut_and_stalled_streams_lose_and_repeat_nothing(cloud, monkeypatch):
    monkeypatch.setattr(stream, "SILENCE_SECONDS", 4.0)
    monkeypatch.setattr(api, "ATTEMPT_SECONDS", 5.0)
    monkeypatch.setattr(daytona, "LOG_BYTES", 1 << 20)
    pieces = [os.urandom(300_000) for _ in range(8)]
    harms = [
        cloud.faults.cut,
        lambda: cloud.faults.plan(INPUT, LOSE_ANSWER, 500, (429, {"Retry-After": "1"})),
        cloud.faults.stall,
        lambda: cloud.faults.plan(INPUT, 200, STALL),  # Taken, and never delivered.
        lambda: (cloud.faults.plan(ATTACH, 503, LOSE_ANSWER), cloud.faults.cut()),
        lambda: threading.Timer(0.05, cloud.faults.cut).start(),
    ]
    with cloud.sandbox(max_output="8m") as box:
        process = box.spawn("echo once >> starts; exec cat")
        for piece in pieces:
            if harms:
                harms.pop(0)()
            process.write(piece)
            eventually(lambda: box.exec("true", timeout=None).ok and not cloud.faults.pending, 90)
        process.close_stdin()
        assert process.wait().stdout_bytes == b"".join(pieces)
        assert box.files.read("starts") == b"once\n"
        assert len(cloud.faults.times_of(ATTACH)) >= 6


def test_retries_wait_as_told_and_make_one_machine(cloud):
    cloud.faults.plan(CREATE, (429, {"Retry-After": "1"}), 503, LOSE_ANSWER)
    cloud.faults.plan(ATTACH, LOSE_ANSWER)
    cloud.faults.plan("^DELETE /(api/)?sandbox", LOSE_ANSWER)
    with cloud.sandbox() as box:
        assert box.exec("echo made").stdout == "made\n"
        (machine,) = cloud.machines()
        first, second, _ = cloud.faults.times_of(CREATE)
        assert second - first >= 1
        found = cloud.client.get(cloud.path_of(machine)).json()
    assert not cloud.faults.pending
    if cloud.name == "daytona":
        names = ("networkBlockAll", "public", "autoStopInterval", "autoArchiveInterval")
        assert [found[name] for name in names] == [True, False, 60, 1440]
    else:
        assert (found["allowInternetAccess"], found["alias"]) == (False, "base")


def test_a_create_that_fails_part_way_leaves_nothing(cloud):
    cloud.faults.plan(r"^GET .*sandbox(es)?/", 403)
    with pytest.raises(BackendUnavailable, match="permission"):
        cloud.sandbox()
    assert cloud.machines() == []
    cloud.faults.plan(ATTACH, 403, 403)
    with pytest.raises(BackendUnavailable, match="that permission"):
        cloud.sandbox()
    cloud.faults.clear()
    cloud.faults.plan(CREATE, *[503] * 5, LOSE_ANSWER)
    with pytest.raises(BackendUnavailable, match="cannot reach"):
        cloud.sandbox()
    assert len(cloud.faults.times_of("^DELETE")) == 3


@only("daytona")
def test_a_machine_that_is_not_yet_listed_is_still_deleted(cloud):
    cloud.faults.plan(r"^GET /api/sandbox(\?|$)", *[(200, {}, {"items": []})] * 20)
    cloud.faults.plan(CREATE, *[503] * 5, LOSE_ANSWER)
    with pytest.raises(BackendUnavailable, match="cannot reach"):
        cloud.sandbox()
    assert len(cloud.faults.times_of("^DELETE")) == 1


def test_each_refusal_is_one_line_with_its_remedy_and_no_key(cloud, monkeypatch):
    def failure(kind=BackendUnavailable):
        with pytest.raises(kind) as caught:
            cloud.sandbox()
        text = str(caught.value)
        assert "\n" not in text and os.environ[f"{cloud.prefix}_API_KEY"] not in text
        return text

    monkeypatch.setattr(api, "CALL_SECONDS", 10.0)
    cloud.faults.plan(CREATE, (403, {}, f"no\nscope for {cloud.key}"))
    assert f"give the key in {cloud.prefix}_API_KEY that permission" in failure()
    cloud.faults.plan(CREATE, (429, {"Retry-After": "3600"}))
    assert "raise the quota" in failure(RateLimited)
    cloud.faults.plan(CREATE, *[500] * 6)
    assert "try again later" in failure()
    cloud.faults.plan(CREATE, (307, {"Location": cloud.faults.url}))
    assert "307" in failure()
    cloud.faults.plan(CREATE, 200)
    assert "does not answer as" in failure()
    monkeypatch.setenv(f"{cloud.prefix}_API_KEY", "e2b_0bad")
    assert f"set {cloud.prefix}_API_KEY to a current one" in failure()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv(f"{cloud.prefix}_API_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert f"check the network, and {cloud.prefix}_API_URL" in failure()


@only("daytona")
def test_an_api_that_stalls_fails_by_the_deadline(cloud, monkeypatch):
    monkeypatch.setattr(api, "ATTEMPT_SECONDS", 0.3)
    monkeypatch.setattr(api, "CALL_SECONDS", 1.0)
    cloud.faults.plan("", *[STALL] * 50)
    with pytest.raises(BackendUnavailable, match="no answer in time"):
        cloud.sandbox()


def test_a_machine_that_is_deleted_behind_our_back_gives_that_reason(cloud):
    with cloud.sandbox() as box:
        cloud.client.delete(cloud.path_of(*cloud.machines())).raise_for_status()
        with pytest.raises(SandboxGone, match=f"its machine was (killed|deleted) at {cloud.name}"):
            box.exec("sleep 100", timeout=None)


def test_a_named_sandbox_is_found_again_and_its_key_is_never_stored(cloud, tmp_path, monkeypatch):
    monkeypatch.setenv("FUMEHOOD_HOME", str(tmp_path))
    try:
        with fumehood.Sandbox.open("kept", **cloud.keywords) as box:
            box.files.write("a", "1")
            box.pause()
            box.pause()
            assert cloud.machines()[0]["state"] in ("paused", "stopped")
            box.stop()
        attached.stop_daemon(str(tmp_path))
        keyless = command("start", "kept", **{f"{cloud.prefix}_API_KEY": ""})
        assert f"set {cloud.prefix}_API_KEY" in keyless.stderr
        pauses = len(cloud.faults.times_of("/pause$"))
        assert command("start", "kept").returncode == 0
        assert len(cloud.faults.times_of("/pause$")) == pauses  # It has no memory to flush.
        with fumehood.Sandbox.open("kept") as box:
            assert box.exec("cat a; printf 2 >> a").stdout == "1"
            box.spawn("exec sleep 1234")
        daemon = attached.daemon_of(tmp_path)
        assert cloud.key.encode() not in Path(f"/proc/{daemon}/environ").read_bytes()
        os.kill(daemon, signal.SIGKILL)
        with fumehood.Sandbox.open("kept") as box:
            seen = box.exec("cat a /proc/[0-9]*/cmdline").stdout
            assert seen.startswith("12") and "1234" not in seen
            assert len(cloud.machines()) == 1
            stored = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
            attached.stop_daemon(str(tmp_path))
            eventually(lambda: box.state == "stopped")
            box.destroy()  # Through a new daemon, which must be given the key too.
            box.destroy()
    finally:
        attached.stop_daemon(str(tmp_path))
    assert any(cloud.faults.url.encode() in it for it in stored)
    assert not any(cloud.key.encode() in it for it in stored)


def test_gc_removes_only_a_dead_owners_machine_and_only_when_chosen(cloud):
    code = f"""
        import fumehood
        box = fumehood.Sandbox(**{cloud.keywords!r})
        print(flush=True)
        input()
    """
    with python_process(code) as owner, cloud.sandbox() as box:
        assert owner.stdout.readline()
        owner.kill()
        owner.wait()
        gc = "import asyncio; from fumehood.backends import registry as it;"
        gc += f" print(len(asyncio.run(it.get({cloud.name!r}).collect_garbage())))"
        for chosen, count in (("", 0), (cloud.name, 1)):
            variables = {**os.environ, "FUMEHOOD_BACKEND": chosen}
            assert int(subprocess.check_output([sys.executable, "-c", gc], env=variables)) == count
        assert len(cloud.machines()) == 1 and box.exec("true").ok


@only("daytona")
def test_the_code_ends_when_the_lease_lapses_and_gaps_are_told(cloud, monkeypatch):
    """Without namespaces, where no kernel does it for us."""
    monkeypatch.setenv("DAYTONA_SNAPSHOT", "confined")
    monkeypatch.setattr(plan, "LEASE_SECONDS", 15)
    with pytest.warns(fumehood.ProtectionWarning, match="agent run commands"):
        box = cloud.sandbox()
    (machine,) = cloud.machines()
    toolbox = cloud.client.base_url.join(f"/toolbox/{machine['id']}/process/execute")

    def runs():
        answer = cloud.client.post(
            toolbox, json={"command": "grep -q '432[1]' /proc/[0-9]*/cmdline"}
        )
        return answer.raise_for_status().json()["exitCode"] == 0

    # The owner deletes a machine whose guest has ended, which would end the code too.
    cloud.faults.plan("^DELETE /api/sandbox/", 403)
    try:
        with box:
            assert box.exec("setsid sleep 4321 >/dev/null 2>&1 & id -u").stdout != "0\n"
            eventually(runs)
            cloud.faults.plan(INPUT, *[200] * 1000)
            eventually(lambda: not runs(), 90)
    finally:
        cloud.client.delete(cloud.path_of(machine)).raise_for_status()


@only("e2b")
def test_the_timeout_is_renewed_and_a_failed_pause_is_undone(cloud, monkeypatch):
    monkeypatch.setattr(boundary, "RENEWAL_SECONDS", 0.5)
    with cloud.sandbox() as box:
        first = cloud.machines()[0]["endAt"]
        assert first > time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(time.time() + 3300))
        eventually(lambda: cloud.machines()[0]["endAt"] > first)
        box.run("x = 42")
        cloud.faults.plan("/pause$", LOSE_ANSWER, 403)
        with pytest.raises(BackendUnavailable):
            box.pause()
        assert box.run("x").value == "42"
    with pytest.raises(ConfigError, match="the e2b back end cannot honour 'agent_user'"):
        cloud.sandbox(agent_user="agent")


@only("e2b")
def test_less_memory_than_the_machines_is_only_polled_and_so_refused_if_asked_for(cloud):
    with pytest.raises(BackendUnavailable, match=r"cannot enforce `memory`.*nearest size"):
        cloud.sandbox(memory="128m")
    with cloud.sandbox(memory="512m") as box:
        hog = "import time; held = b'x' * (460 << 20); time.sleep(60)"  # Past seven eighths.
        assert box.exec(["python3", "-c", hog], timeout=100).limit == "memory"


@only("e2b")
def test_a_template_that_refuses_a_size_starts_at_its_own(cloud):
    cloud.faults.plan(CREATE, (400, {}, "memoryMB exceeds the template's"))
    with cloud.sandbox(memory="2g"):
        (machine,) = cloud.machines()
        assert machine["memoryMB"] < 2048


@only("daytona")
def test_a_machine_that_cannot_be_used_is_refused_and_deleted(cloud, monkeypatch):
    with pytest.raises(RateLimited, match="exceeds"):
        cloud.sandbox(cpus=daytona_stand_in.MOST_CPUS + 1)
    monkeypatch.setenv("DAYTONA_SNAPSHOT", "broken")
    with pytest.raises(BackendUnavailable, match="build_failed: the image has no such tag"):
        cloud.sandbox()
    monkeypatch.setenv("DAYTONA_SNAPSHOT_SMALL", "open")
    with pytest.raises(BackendUnavailable, match="does not confirm that the machine's network"):
        cloud.sandbox()
    assert not cloud.faults.times_of(ATTACH)
    monkeypatch.setenv("DAYTONA_SNAPSHOT_LARGE", "stuck")
    monkeypatch.setattr(daytona, "START_SECONDS", 0.5)
    with pytest.raises(BackendUnavailable, match="still creating"):
        cloud.sandbox(resources="large")


@only("daytona")
def test_the_command_makes_two_snapshots_that_sandboxes_start_from(cloud, monkeypatch):
    printed = command("daytona", "snapshots").stdout
    variables = dict(line.removeprefix("export ").split("=") for line in printed.splitlines())
    assert json.loads(command("daytona", "snapshots", "--json").stdout) == variables
    made = [cloud.client.get(f"/snapshots/{name}").json() for name in variables.values()]
    assert [(it["cpu"], it["mem"], it["disk"]) for it in made] == [(1, 1, 3), (4, 8, 10)]
    assert "build_failed" in command("daytona", "snapshots", "--image", "broken:1").stderr
    for name, value in {**variables, "DAYTONA_AUTO_ARCHIVE_MINUTES": "90"}.items():
        monkeypatch.setenv(name, value)
    with cloud.sandbox(resources="small", agent_user="agent") as box:
        (machine,) = cloud.machines()
        assert machine["snapshot"] == variables["DAYTONA_SNAPSHOT_SMALL"]
        assert machine["autoArchiveInterval"] == 90
        assert box.exec("id -un; touch ~/a; stat -c %U ~/a; kill -0 1").stdout == "agent\nagent\n"
        assert not box.exec("kill -0 1").ok


@only("daytona")
def test_the_code_cannot_reach_what_listens_on_the_machine(cloud):
    """As the provider's agent does, with root's rights."""
    knock = "python3 -c \"import socket; socket.create_connection(('127.0.0.1', 2280))\""
    with cloud.sandbox() as box:
        toolbox = cloud.client.base_url.join(
            f"/toolbox/{cloud.machines()[0]['id']}/process/execute"
        )

        def outside(words):
            return cloud.client.post(toolbox, json={"command": words}).json()["exitCode"]

        outside("setsid python3 -m http.server -b 127.0.0.1 2280 >/dev/null 2>&1 &")
        eventually(lambda: outside(knock) == 0, 60)
        assert "ConnectionRefusedError" in box.exec(knock).stderr
        # The machine's own filter allows this call, so only ours can be what refuses it.
        unshare = "python3 -c 'import ctypes; exit(ctypes.CDLL(None).unshare(0) * -7)'"
        assert (outside(unshare), box.exec(unshare).exit_code) == (0, 7)
