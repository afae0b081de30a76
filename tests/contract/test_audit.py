"""Events, the log and rate limits, with real sandboxes."""

import asyncio
import hashlib
import json
import os
import subprocess
import sys
import threading
from unittest import mock

import pytest
from network_servers import PINS, Web, host_network_variables, serving
from support import eventually, python_output

import fumehood
from fumehood import AuditError, ConfigError, Credential, RateLimited, RateLimiter, audit
from fumehood.audit import recorder as recording

API, _, OTHER = PINS
native = pytest.mark.backends("native")


@pytest.fixture
def log(tmp_path):
    return tmp_path / "audit.jsonl"


def types(events):
    return [event["type"] if isinstance(event, dict) else event.type for event in events]


def only(events, kind):
    return [event for event in events if isinstance(event, kind)]


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def test_a_run_is_recorded_without_its_code_or_output(options, log):
    events, code = [], "print('canary'); raise SystemExit(3)"
    result = fumehood.run(
        code, files={"a": "canary"}, hooks=[events.append], audit=log, tenant="t", **options
    )
    assert types(events) == [
        "sandbox.started", "file.changed", "run.started", "run.finished", "sandbox.ended",
    ]  # fmt: skip
    started, written, _, finished, _ = events
    assert (written.path, written.size, written.sha256) == ("/workspace/a", 6, sha256(b"canary"))
    assert (finished.exit_code, finished.ok, finished.policy) == (3, False, started.policy)
    assert finished.code_sha256 == sha256(code.encode())
    assert finished.peak_memory == result.peak_memory
    assert finished.duration == pytest.approx(result.duration, abs=1e-5)
    assert {(event.sandbox, event.tenant) for event in events} == {(started.sandbox, "t")}
    for event, record in zip(events, audit.read(log), strict=True):
        assert json.loads(json.dumps(event.to_dict())).items() <= record.items()
    assert "canary" not in log.read_text() + repr(events)
    assert audit.verify(log).ok


@native
def test_each_kind_of_run(options):
    events = []
    with fumehood.Sandbox(hooks=events.append, **options) as box:
        box.exec("echo canary")
        box.spawn(["echo", "canary"]).wait()
        box.run("raise ValueError('canary')")
        box.exec("sleep 60", timeout=0.05)
        assert [(it.kind, it.language, it.status, it.ok) for it in events[2::2]] == [
            ("exec", "shell", "exited", True),
            ("spawn", "argv", "exited", True),
            ("cell", "python", "exited", False),
            ("exec", "shell", "timeout", False),
        ]
        assert events[3].code_sha256 == sha256(b"echo\0canary")
        with pytest.raises(ConfigError):
            box.exec(["echo", "canary" * 100_000])
        box.spawn("sleep 60")
    assert [it.status for it in only(events, audit.RunFinished)[4:]] == ["failed", "failed"]
    assert events[-1].type == "sandbox.ended"
    assert "canary" not in repr(events)


@native
def test_file_calls_and_their_denials(options, tmp_path):
    events = []
    (tmp_path / "f").write_text("12345")
    with fumehood.Sandbox(hooks=[events.append], **options) as box:
        box.files.mkdir("d")
        box.files.upload(tmp_path, "d")
        box.files.move("d/f", "g")
        box.files.read("g")
        box.files.remove("g")
        with pytest.raises(IsADirectoryError):
            box.files.write("d", "x")
        for call in (box.files.read, lambda path: box.files.write(path, "x")):
            with pytest.raises(fumehood.PolicyDenied):
                call("/tmp/outside")
            assert (events[-1].kind, events[-1].target) == ("file", "/tmp/outside")
    assert len(only(events, audit.Denied)) == 2
    assert [
        (it.action, it.size, it.destination, bool(it.failure))
        for it in only(events, audit.FileChanged)
    ] == [
        ("mkdir", None, None, False),
        ("upload", 5, None, False),
        ("move", None, "/workspace/g", False),
        ("remove", None, None, False),
        ("write", 1, None, True),
    ]


@native
def test_pauses_snapshots_ports_and_host_functions(options):
    events = []
    with fumehood.Sandbox(hooks=[events.append], functions={"shout": str.upper}, **options) as box:
        for step in (box.pause, box.pause, box.resume, box.resume):
            step()
        snapshot = box.snapshot()
        snapshot.delete()
        assert box.run("shout('canary')").value == "'CANARY'"
        port = box.expose(8000)
        port.close()
    assert types(events[1:-1]) == [
        "sandbox.paused", "sandbox.resumed", "snapshot.taken",
        "run.started", "function.called", "run.finished", "port.opened", "port.closed",
    ]  # fmt: skip
    assert (events[3].snapshot, events[5].name) == (snapshot.id, "shout")
    assert {(it.port, it.host_port) for it in events[7:9]} == {(8000, port.port)}
    assert "canary" not in repr(events).lower()


def test_calls_of_host_functions_are_rationed(monkeypatch):
    monkeypatch.setattr(recording, "CALLS", (3, 0))
    recorder = mock.Mock()
    rations = recording.Traffic(recorder)
    for _ in range(5):
        rations.function_called("shout")
    rations.flush()
    told = [(call.args[0], call.kwargs.get("count")) for call in recorder.emit.call_args_list]
    assert told == [(audit.FunctionCalled, None)] * 3 + [(audit.EventsDropped, 2)]


@native
def test_apply_and_undo(options, tmp_path, log):
    events, project = [], tmp_path / "project"
    project.mkdir()
    with fumehood.Sandbox(workspace=project, hooks=[events.append], audit=log, **options) as box:
        box.exec("echo new > a")
        log.unlink()
        log.mkdir()
        with pytest.raises(AuditError):
            box.apply()
        assert os.listdir(project) == []
        log.rmdir()
        box.apply()
        box.undo()
        assert [(it.action, it.path, it.change) for it in only(events, audit.FileChanged)] == [
            ("apply", str(project / "a"), "added"),
            ("undo", str(project / "a"), "deleted"),
        ]


@native
def test_connections_and_secrets(options, log, monkeypatch):
    for name in host_network_variables():
        monkeypatch.delenv(name)
    events = []
    fixed, renewed, own, passed = "Fixed-0123", "Renewed-0123", "Own-01234", "Passed-0123"
    with (
        serving(Web) as web,
        fumehood.Sandbox(
            hooks=[events.append],
            audit=log,
            audit_include=["code", "output"],
            env={"DB_PASSWORD": own, "PLAIN": "visible"},
            labels={"note": own},
            allow=[API],
            credentials=[Credential(API, "Authorization", f"Bearer {fixed}", plain_http=True)],
            **options,
        ) as box,
    ):
        renewing = Credential(API, "x-api-key", lambda: renewed, plain_http=True)
        box.network.update(allow=[f"{API}:{web.port}"], hosts=PINS, credentials=[renewing])
        code = f"""import os, socket, urllib.request
urllib.request.urlopen("http://{API}:{web.port}/" + input() + "?query")
print(os.environ["PLAIN"], os.environ["DB_PASSWORD"], os.environ["A_KEY"], "{fixed}")
try: urllib.request.urlopen("http://{OTHER}:{web.port}/")
except OSError: socket.getaddrinfo("{own}.example.test", 80)"""
        result = box.exec(fumehood.Script(code), env={"A_KEY": passed}, stdin=renewed)
        assert own in result.stdout
    (changed,), (finished,) = only(events, audit.PolicyChanged), only(events, audit.RunFinished)
    assert events[0].policy != changed.policy == finished.policy
    assert finished.stdout == "visible [redacted] [redacted] [redacted]\n"
    assert "urlopen" in only(events, audit.RunStarted)[0].code
    assert (API, web.port, "/[redacted]") in [
        (it.host, it.port, it.path) for it in only(events, audit.Connection)
    ]
    first, second = (it.target for it in only(events, audit.Denied))
    assert (OTHER in first, second) == (True, "[redacted].example.test")
    seen = (log.read_text() + repr(events)).lower()
    assert [it for it in (fixed, renewed, own, passed) if it.lower() in seen] == []


@native
def test_code_cannot_flood_the_log(options, log, monkeypatch):
    monkeypatch.setattr(recording, "DENIALS", (5, 0))
    code = """import socket
for number in range(30):
    try: socket.gethostbyname(f"{number}.example.test")
    except OSError: pass"""
    fumehood.run(code, audit=log, **options)
    records = list(audit.read(log))
    assert types(records).count("denied") == 5
    assert [record["count"] for record in records if "count" in record] == [25]


@native
def test_a_log_that_cannot_be_written_refuses_the_run(options, log, tmp_path):
    for start in (fumehood.Sandbox, fumehood.Pool):
        with pytest.raises(AuditError, match="cannot write the audit log"):
            start(audit=tmp_path, **options)
    with fumehood.Sandbox(audit=log, **options) as box:
        log.unlink()
        log.mkdir()
        for call in (box.exec, box.spawn, lambda code: box.run(code, language="bash")):
            with pytest.raises(AuditError):
                call("touch ran")
        log.rmdir()
        assert box.run("touch control; ls", language="bash").stdout == "control\n"
    assert types(audit.read(log)) == ["run.started", "run.finished", "sandbox.ended"]


@native
def test_the_log_may_not_be_where_the_sandbox_can_write(options, tmp_path, log):
    shared = tmp_path / "shared"
    shared.mkdir()
    (tmp_path / "in").symlink_to(shared)
    (shared / "out").symlink_to(tmp_path)
    for path in ("shared/log", "in/log", "shared/out/log"):
        for way in (
            {"mounts": [f"{shared}:/d:rw"]},
            {"workspace": shared, "workspace_mode": "direct"},
        ):
            with pytest.raises(ConfigError, match="could rewrite it"):
                fumehood.run("", audit=tmp_path / path, **way, **options)
    assert fumehood.run("", audit=log, mounts=[f"{shared}:/d:rw"], **options).ok


@native
def test_hooks_that_raise_or_hang_harm_neither_the_run_nor_other_hooks(options):
    go_on, late, events, awaited = threading.Event(), [], [], []

    def hang(event):
        go_on.wait()
        late.append(event)

    async def later(event):
        awaited.append(event)

    hooks = [hang, lambda event: 1 / 0, events.append, later]
    assert fumehood.run("print(1)", hooks=hooks, **options).stdout == "1\n"
    assert (len(events), late) == (4, [])
    go_on.set()
    eventually(lambda: late == events == awaited)


@native
async def test_a_cancelled_run_is_recorded_and_frees_its_place(options):
    events, limiter = [], RateLimiter(max_live=1)
    keywords = {"hooks": [events.append], "rate_limiter": limiter, **options}
    running = asyncio.create_task(fumehood.arun("import time; time.sleep(60)", **keywords))
    while len(events) < 2 and not running.done():
        await asyncio.sleep(0.01)
    with pytest.raises(RateLimited):
        await fumehood.arun("", **keywords)
    assert (events[-1].kind, events[-1].retry_after) == ("rate", 1)
    running.cancel()
    await asyncio.wait([running])
    assert types(events[-2:]) == ["run.finished", "sandbox.ended"]
    assert (await fumehood.arun("", **keywords)).ok


@native
def test_an_interrupted_cell_is_told_from_one_that_raised(options):
    events = []
    with fumehood.Sandbox(hooks=[events.append], **options) as box:
        box.run("raise KeyboardInterrupt")
        with pytest.raises(ZeroDivisionError):
            box.run("import time; print(1); time.sleep(60)", on_output=lambda _: 1 / 0)
    assert [it.failure for it in only(events, audit.RunFinished)] == [None, "interrupted"]


@native
def test_a_place_is_freed_however_the_sandbox_ends(options):
    limited = {"rate_limiter": RateLimiter(max_live=1), **options}
    with pytest.raises(ConfigError):
        fumehood.Sandbox(preload=["no_such_module"], **limited)
    with fumehood.Sandbox(**limited):
        with pytest.raises(RateLimited):
            fumehood.Sandbox(**limited)
        assert fumehood.run("", tenant="other", **limited).ok
    fumehood.Sandbox(**limited)  # Never closed, and no one refers to it.
    eventually(lambda: not limited["rate_limiter"]._live)


@native
def test_a_pool_charges_a_tenant_only_for_what_it_takes(options, log):
    limiter = RateLimiter("1/h", 2, 1)
    with fumehood.Pool(3, rate_limiter=limiter, tenant="a", audit=log, **options) as pool:
        assert log.read_text() == ""
        assert pool.run("").ok and pool.run("").ok
        with pytest.raises(RateLimited, match="'a' is over its rate"):
            pool.run("")
        with pool.sandbox(tenant="b"), pytest.raises(RateLimited, match="max_live"):
            pool.run("", tenant="b")
        refused, done = pool.map(["", fumehood.Job("", tenant=7)])
        assert isinstance(refused.failure, RateLimited) and done.ok
    for kind in ("sandbox.started", "sandbox.ended"):
        tenants = [record["tenant"] for record in audit.read(log) if record["type"] == kind]
        assert sorted(tenants) == ["7", "a", "a", "b"]


@native
def test_the_command(tmp_path, log, monkeypatch):
    (tmp_path / "project").mkdir()
    (tmp_path / "watch.py").write_text("def hook(event): print(event.type, file=open('seen', 'a'))")
    (tmp_path / "c.toml").write_text(
        f'audit = "{log}"\nbackend = "native"\n[rate_limiter]\nrate = "1/h"\n'
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FUMEHOOD_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("FUMEHOOD_CONFIG", "c.toml")

    def command(*words):
        words = [sys.executable, "-m", "fumehood", *words]
        return subprocess.run(words, input="", capture_output=True, text=True)

    flags = ["--tenant=t", "--hook=watch:hook", "--workspace=project", "--apply", "--json"]
    done = command("exec", *flags, "--audit-include=code", "--", "touch", "a")
    records = list(audit.read(log))
    assert (tmp_path / "seen").read_text().split() == types(records)
    assert (records[1]["code"], records[-1]["action"]) == ("touch a", "apply")
    refused = command("run", "--tenant=t", "-c", "1")
    assert (refused.returncode, "over its rate" in refused.stderr) == (125, True)
    assert command("apply", "--undo", json.loads(done.stdout)["undo_id"]).returncode == 0
    *_, denied, undone = audit.read(log)
    assert (denied["kind"], undone["action"]) == ("rate", "undo")


@native
def test_nothing_loads_unasked_and_spans_appear_once_tracing_is_set_up():
    output = python_output("""
        import sys, fumehood
        from opentelemetry import trace
        fumehood.run("", backend="native")
        ours = ("audit", "admission", "recording", "rate_limiter", "shared_limits")
        assert not [name for name in sys.modules if name.endswith(ours)]

        from opentelemetry.sdk.trace import TracerProvider, export
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
        provider, exporter = TracerProvider(), InMemorySpanExporter()
        provider.add_span_processor(export.SimpleSpanProcessor(exporter))
        trace.set_tracer_provider(provider)
        with trace.get_tracer("app").start_as_current_span("agent") as agent:
            fumehood.run(
                "exit('canary')", files={"hunter22": ""}, env={"A_TOKEN": "hunter22"},
                audit_include="code,output", backend="native",
            )
        from fumehood.audit import hooks
        hooks._drain()
        spans = {span.name: span for span in exporter.get_finished_spans()}
        run, box = spans["fumehood.run"], spans["fumehood.sandbox"]
        assert run.parent.span_id == box.parent.span_id == agent.context.span_id
        assert run.attributes["fumehood.exit_code"] == 1 and not run.status.is_ok
        print(run.to_json(), box.to_json())
    """)
    assert "/workspace/[redacted]" in output
    assert "canary" not in output and "hunter22" not in output
