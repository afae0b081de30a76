"""`fumehood serve` and its JSON API, as a client and an operator meet them."""

import base64
import gzip
import json
import os
import signal
import socket
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

import pytest
from server_process import Server, ok, serving
from support import descendants, eventually, is_running

from fumehood.options import Options
from fumehood.server import app, bodies
from fumehood.server.service import Service
from fumehood.server.site import Site

pytestmark = pytest.mark.backends("native")

BOX = "/v1/sandboxes/box"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("server"), "--allowed-host", "box.example.com") as server:
        ok(server.client().post("/v1/sandboxes", json={"name": "box"}))
        yield server


@pytest.fixture(scope="module")
def api(server):
    return server.client()


def running(api):
    lines = api.get("/metrics").text.splitlines()
    return next(float(it.split()[1]) for it in lines if it.startswith("fumehood_running "))


def begin(server, line, body=b"", length=None):
    """A request whose answer is left unread."""
    sock = socket.create_connection(("127.0.0.1", server.port), timeout=90)
    head = f"{line} HTTP/1.1\r\nHost: localhost\r\nX-API-Key: {server.key}\r\n"
    sock.sendall(f"{head}Content-Length: {length or len(body)}\r\n\r\n".encode() + body)
    return closing(sock)


def test_one_call_runs_code_in_a_fresh_sandbox(api):
    code = (
        "import sys; print(input(), open('a').read()); sys.stderr.buffer.write(b'\\xff'); exit(3)"
    )
    request = {"code": code, "stdin": "in", "files": {"a": {"base64": "ZmlsZQ=="}}}
    # As curl -d sends it, from a file that has a BOM.
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    result = ok(api.post("/v1/run", content=json.dumps(request).encode("utf-8-sig"), headers=form))
    assert (result["stdout"], result["exit_code"], result["ok"]) == ("in file\n", 3, False)
    assert base64.b64decode(result["stderr_base64"]) == b"\xff"
    slow = {"code": "sleep 60", "language": "bash", "options": {"timeout": "100ms"}}
    assert ok(api.post("/v1/run", json=slow))["status"] == "timeout"


def test_commands_cells_and_files(api):
    ok(api.post(f"{BOX}/run", json={"code": "x = 41"}))
    assert ok(api.post(f"{BOX}/run", json={"code": "x + 1"}))["value"] == "42"
    assert ok(api.post(f"{BOX}/run", json={"code": "1/0"}))["error"]["name"] == "ZeroDivisionError"
    data, path = bytes(range(256)) * 10_000, {"path": "a b/é.bin"}
    packed = {"content": gzip.compress(data), "headers": {"Content-Encoding": "gzip"}}
    ok(api.put(f"{BOX}/files", params=path, **packed))
    read = api.get(f"{BOX}/files", params=path)
    assert read.content == data and "sandbox" in read.headers["Content-Security-Policy"]
    assert api.get(f"{BOX}/files", params={**path, "offset": 2, "size": 2}).content == b"\2\3"
    ok(api.post(f"{BOX}/files/mkdir?path=new"))
    ok(api.post(f"{BOX}/files/move", params={**path, "to": "new/c"}))
    assert ok(api.get(f"{BOX}/files/stat?path=new/c"))["size"] == len(data)
    assert ok(api.get(f"{BOX}/files/list?path=new"))["entries"][0]["path"] == "/workspace/new/c"
    command = {"command": ["sh", "-c", "echo $A *"], "cwd": "new", "env": {"A": "b"}}
    assert ok(api.post(f"{BOX}/exec", json=command))["stdout"] == "b c\n"
    assert api.delete(f"{BOX}/files?path=new").json()["error"] == "ENOTEMPTY"
    ok(api.delete(f"{BOX}/files?path=new&recursive=true"))
    assert api.get(f"{BOX}/files?path=new/c").status_code == 404
    assert api.get(f"{BOX}/files?path=/etc/passwd").status_code == 403
    ok(api.post(f"{BOX}/exec", json={"command": "truncate -s 257M large"}))
    assert api.get(f"{BOX}/files?path=large").json()["error"] == "EFBIG"
    ok(api.delete(f"{BOX}/files?path=large"))
    assert ok(api.get(f"{BOX}/stats"))["memory"] > 0


def test_lifecycle_snapshots_and_records(api):
    options = {"labels": {"job": "life"}, "setup": ["echo one > f; echo set up"], "memory": "256M"}
    made = ok(api.post("/v1/sandboxes", json={"options": options}))
    assert (made["limits"]["memory"], made["limits"]["idle_timeout"]) == (256 << 20, 3600)
    assert made["limits"]["disk"] == 10 << 30
    box = f"/v1/sandboxes/{made['name']}"
    assert "set up\n" in [line["text"] for line in ok(api.get(f"{box}/logs"))["logs"]]
    for step, state, error in (("pause", "paused", "paused"), ("stop", "stopped", "not_running")):
        assert ok(api.post(f"{box}/{step}"))["state"] == state
        assert api.post(f"{box}/exec", json={"command": "true"}).json()["error"] == error
    ok(api.post(f"{box}/start"))
    snapshot = ok(api.post(f"{box}/snapshots", json={"name": "first"}))
    assert ok(api.get("/v1/snapshots"))["snapshots"][0]["id"] == snapshot["id"]
    ok(api.put(f"{box}/files?path=f", content="two"))
    ok(api.post(f"{box}/fork", json={"name": "zfork"}))
    ok(api.post(f"{box}/restore", json={"snapshot": "first"}))
    assert api.get(f"{box}/files?path=f").text == "one\n"
    assert api.get("/v1/sandboxes/zfork/files?path=f").text == "two"

    first = ok(api.get("/v1/sandboxes?label=job=life&limit=1"))
    last = ok(api.get(f"/v1/sandboxes?label=job=life&after={first['next']}"))
    assert [it["name"] for it in first["sandboxes"] + last["sandboxes"]] == [made["name"], "zfork"]
    records = ok(api.get("/v1/audit", params={"sandbox": made["name"]}))["records"]
    assert [it["path"] for it in records if it["type"] == "file.changed"] == ["/workspace/f"]
    assert records[0]["labels"] == ["client.job=life", f"fumehood.name={made['name']}"]
    for path in (box, "/v1/sandboxes/zfork", "/v1/snapshots/first"):
        ok(api.delete(path))
        assert api.delete(path).status_code == 404


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"{", 400),
        (b"[]", 400),
        (b"\xff\xff\xff", 400),
        (b'{"code": 1}', 400),
        (b'{"code": NaN}', 400),
        (b'{"code": "\\ud800"}', 400),
        (b'{"cod": "1"}', 400),
        (b'{"code": "1", "options": {"memroy": 1}}', 400),
        (b'{"code": "1", "options": {"memory": %s}}' % (b"9" * 5000), 400),
        (b'{"code": "1", "options": {"workspace": "."}}', 403),
        (b'{"code": "1", "options": {"allow": ["example.com"]}}', 403),
        (b'{"code": "1", "options": {"env": %s}}' % (b"[" * 40 + b"]" * 40), 400),
        (b"[" * 100_000, 400),
        (b'{"code": [%s0]}' % (b"0," * 200_000), 413),
        (b" " * (bodies.MAX_JSON + 1), 413),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_input_gets_one_line_in_our_shape(api, body, status):
    for content, headers in ((body, {}), (gzip.compress(body, 1), {"Content-Encoding": "gzip"})):
        answer = api.post("/v1/run", content=content, headers=headers)
        assert (answer.status_code, answer.json()["code"]) == (status, status)
        assert "\n" not in answer.json()["message"]


def test_host_and_origin_are_checked(server, api):
    for headers, status in (
        ({"Host": "box.example.com:8443"}, 200),
        ({"Host": "rebound.example.com"}, 421),
        ({"Host": "a b"}, 400),
        ({"Origin": server.url}, 200),
        ({"Origin": "http://example.com"}, 403),
        ({"Origin": f"http://80-abc.localhost:{server.port}"}, 403),
        ({"Origin": "null"}, 403),
    ):
        assert api.get("/v1/key", headers=headers).status_code == status, headers


def test_metrics_and_logs_hold_no_secret(server, api):
    assert 'fumehood_key_running{key="default"}' in api.get("/metrics").text
    open_to_all = server.client(None).get("/metrics").text
    assert "fumehood_requests_total" in open_to_all
    assert "default" not in open_to_all and "/box" not in open_to_all
    api.get(f"{BOX}/files?path=canary-query")
    with socket.create_connection(("127.0.0.1", server.port)) as sock:
        sock.sendall(f"GET / HTTP/1.1\r\nX-API-Key : {server.key}\r\n\r\n".encode())
        assert b" 400 " in sock.recv(100)
    text = json.dumps(server.log())
    assert '"key": "default", "sandbox": "box"' in text
    assert server.key not in text and "canary-query" not in text


def test_a_vanished_client_leaks_no_sandbox(server, api):
    before = running(api)
    waiting = {
        "POST /v1/run": {"code": "import time; time.sleep(600)", "options": {"timeout": 600}},
        "POST /v1/sandboxes": {"name": "left", "options": {"setup": ["sleep 600"]}},
    }
    for line, body in waiting.items():
        with begin(server, line, json.dumps(body).encode()):
            eventually(lambda: running(api) == before + 1)
        eventually(lambda: running(api) == before)
    assert api.get("/v1/sandboxes/left").status_code == 404


def test_a_slow_reader_holds_little_memory(server, api):
    def resident():
        return int(Path(f"/proc/{server.process.pid}/statm").read_text().split()[1]) * 4096

    ok(api.post(f"{BOX}/exec", json={"command": "truncate -s 200M sparse"}))
    before = resident()
    with begin(server, f"GET {BOX}/files?path=sparse") as sock:
        assert b" 200 " in sock.recv(100)
        ok(api.post(f"{BOX}/exec", json={"command": "sleep 1; rm sparse"}))
        assert resident() - before < 40 << 20


def test_the_openapi_file_lists_every_route(server, tmp_path):
    paths = ok(server.client(None).get("/v1/openapi.json"))["paths"]
    described = {(m.upper(), path) for path in paths for m in paths[path] if m != "parameters"}
    routes = app.build(Service(tmp_path, Options(), Site())).app.router.routes()
    served = {(it.method, it.resource.canonical) for it in routes if it.method != "HEAD"}
    ours = {it for it in served if it[1].startswith(("/v1/", "/healthz", "/metrics"))}
    assert described == ours - {("GET", "/v1/attach")}


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_schemathesis_finds_no_fault(server, tmp_path):
    key = server.new_key("fuzz", "--max-running", 4, "--rate", 10_000, "--timeout", 2)
    ok(server.client(key).post("/v1/sandboxes", json={"name": "target"}))
    # These would end the one sandbox that the other routes need.
    left_out = "destroySandbox|stopSandbox|pauseSandbox"
    (tmp_path / "schemathesis.toml").write_text('[parameters]\n"path.name" = "target"\n')
    checks = "not_a_server_error,content_type_conformance,response_schema_conformance"
    words = ["run", f"{server.url}/v1/openapi.json", "-H", f"X-API-Key: {key}", "-c", checks]
    words += ["--seed", "1", "-n", "10", "--phases", "examples,coverage,fuzzing", "--no-color"]
    words += ["--exclude-operation-id-regex", left_out, "--request-timeout", "90"]
    words += ["--suppress-health-check", "all"]
    program = Path(sys.executable).with_name("schemathesis")
    done = subprocess.run([program, *words], cwd=tmp_path, capture_output=True, text=True)
    server.command("keys", "revoke", "fuzz", "--destroy")
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr


def test_a_killed_server_keeps_its_sandboxes_and_a_full_one_says_so(tmp_path):
    with serving(tmp_path, "--max-running", 1) as server:
        assert f"E2B_SANDBOX_URL={server.url} E2B_API_KEY=e2b_" in server.banner
        api = server.client()
        ok(api.post("/v1/sandboxes", json={"name": "box"}))
        ok(api.put(f"{BOX}/files?path=kept", content="acknowledged"))
        full = api.post("/v1/run", json={"code": "1"})
        assert (full.status_code, full.headers["Retry-After"]) == (503, "1")

        below = descendants(server.process.pid)
        server.stop(signal.SIGKILL)
        api = server.start().client()
        eventually(lambda: not any(map(is_running, below)))
        assert "API_KEY" not in server.banner
        assert ok(api.get(BOX))["state"] == "stopped"
        ok(api.post(f"{BOX}/start"))
        assert api.get(f"{BOX}/files?path=kept").text == "acknowledged"


@pytest.mark.slow
def test_a_drain_lets_requests_finish_over_tls(tmp_path):
    from cryptography.hazmat.primitives import serialization as form

    certificate, key = _self_signed()
    plain = form.Encoding.PEM, form.PrivateFormat.PKCS8, form.NoEncryption()
    pem = tmp_path / "server.pem"
    pem.write_bytes(certificate.public_bytes(form.Encoding.PEM) + key.private_bytes(*plain))
    given = {"FUMEHOOD_API_KEY": "e2b_" + "5" * 40}
    with serving(tmp_path, "--tls-cert", pem, "--drain", 600, env=given) as server:
        assert server.url.startswith("https://") and server.key not in server.banner
        api = server.client(verify=ssl.create_default_context(cafile=pem))
        ok(api.post("/v1/sandboxes", json={"name": "box"}))
        # It waits for a signal that only this test sends.
        code = (
            "import signal; signal.signal(15, lambda *_: exit(7)); open('up', 'w'); signal.pause()"
        )
        with ThreadPoolExecutor(1) as thread:
            command = {"command": ["python3", "-c", code, "drain-canary"], "timeout": 90}
            call = thread.submit(api.post, f"{BOX}/exec", json=command)
            eventually(lambda: api.get(f"{BOX}/files/stat?path=up").is_success)
            server.process.terminate()
            eventually(lambda: api.get("/healthz").status_code == 503)
            assert "Retry-After" in api.post("/v1/run", json={"code": "1"}).headers
            for pid in descendants(server.process.pid):
                if b"drain-canary" in Path(f"/proc/{pid}/cmdline").read_bytes():
                    os.kill(pid, signal.SIGTERM)
            assert ok(call.result())["exit_code"] == 7
        assert server.process.wait(90) == 0


def _self_signed():
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    now, day = datetime.now(UTC), timedelta(1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    names = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
    return builder.add_extension(names, False).sign(key, hashes.SHA256()), key


@pytest.mark.slow
@pytest.mark.backends("docker", "runsc")
def test_it_serves_containers(tmp_path, options):
    flags = [word for name, value in options.items() for word in (f"--{name}", value)]
    with serving(tmp_path, *flags) as server:
        api = server.client()
        assert ok(api.post("/v1/run", json={"code": "print(42)"}))["stdout"] == "42\n"
        made = ok(api.post("/v1/sandboxes", json={"name": "box"}))
        try:
            assert made["isolation"] == ("gvisor" if "runtime" in options else "process")
            ok(api.put(f"{BOX}/files?path=kept", content="yes"))
            ok(api.post(f"{BOX}/stop"))
            ok(api.post(f"{BOX}/start"))
            assert api.get(f"{BOX}/files?path=kept").text == "yes"
        finally:
            ok(api.delete(BOX))


@pytest.mark.parametrize(
    ("words", "env", "cause"),
    [
        (["--tls-cert", "missing.pem"], {}, "cannot load the certificate"),
        ([], {"FUMEHOOD_API_KEY": "secret"}, "could be guessed"),
        ([], {}, "another"),
    ],
    ids=["certificate", "weak key", "second server"],
)
def test_a_bad_start_gives_one_line(server, words, env, cause):
    done = Server(server.folder, env=env).command("serve", "--port", "0", *words)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (125, "", 1), done.stderr
    assert cause in done.stderr
