"""Keys on a running server: what each may reach, and that none reaches another's."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from network_servers import Web
from network_servers import serving as serving_web
from server_process import ok, serving
from support import eventually

from fumehood import PolicyDenied, Sandbox
from fumehood.options import Options
from fumehood.server import app
from fumehood.server.service import Service
from fumehood.server.site import Site
from fumehood.store import list_records

pytestmark = pytest.mark.backends("native")

PUBLIC = {"/healthz", "/metrics", "/v1/openapi.json"}
PUBLIC |= {"/", "/console", "/console/{asset}"}
"""Every other route must want a key."""
FETCH = """
import sys, urllib.request
for url in sys.argv[1:]:
    try: print(urllib.request.urlopen(url).status)
    except OSError: print("refused")
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    # One log for all keys, so that only our filter keeps their records apart.
    folder = tmp_path_factory.mktemp("server")
    with serving(folder, "--audit", folder / "audit.jsonl") as server:
        yield server


def test_no_route_reaches_another_keys_things(server, tmp_path):
    owner, other = server.client(), server.client(server.new_key("x", "--rate", 9999))
    nobody = server.client(None)
    options = {"labels": {"canary": "canary"}}
    made = ok(owner.post("/v1/sandboxes", json={"name": "canary", "options": options}))
    box = "/v1/sandboxes/canary"
    ok(owner.put(f"{box}/files?path=f", content="canary"))
    snapshot = ok(owner.post(f"{box}/snapshots", json={"name": "canary"}))
    ok(owner.post(f"{box}/ports", json={"port": 8000}))
    theirs = {"name": "canary", "id": made["id"], "snapshot": snapshot["id"], "port": "8000"}
    theirs |= {"pid": "2", "hash": "0", "secret": "0"}

    def state():
        paths = (box, f"{box}/ports", f"{box}/files?path=f", "/v1/snapshots", "/v1/audit")
        return [owner.get(path).text for path in paths]

    def call(client, method, pattern, values):
        return client.request(
            method,
            re.sub(r"\{(\w+)\}", lambda found: values[found[1]], pattern),
            params={"path": "f", "to": "g"},
            headers={"E2b-Sandbox-Id": values["id"]},
            json={} if method != "HEAD" else None,
        )

    before = state()
    routes = app.build(Service(tmp_path, Options(), Site())).app.router.routes()
    walked = [(it.method.replace("*", "POST"), it.resource.canonical) for it in routes]
    walked = [(method, pattern) for method, pattern in walked if pattern not in PUBLIC]
    assert len(walked) > 30
    unknown = {**theirs, "name": "nosuch", "id": "f" * 32, "snapshot": "snap-" + "f" * 24}
    for method, pattern in walked:
        assert call(nobody, method, pattern, theirs).status_code == 401, (method, pattern)
        answer = call(other, method, pattern, theirs)
        if "{" in pattern:
            # Not even that it exists.
            assert answer.status_code == call(other, method, pattern, unknown).status_code >= 400
        elif answer.is_success:
            assert not re.search(f"canary|{made['id']}|{snapshot['id']}", answer.text), pattern

    mine = ok(other.post("/v1/sandboxes", json={"name": "canary"}))
    assert mine["id"] != made["id"] and other.get(f"{box}/files?path=f").status_code == 404
    for reference in ("canary", snapshot["id"]):
        assert other.post(f"{box}/restore", json={"snapshot": reference}).status_code == 404
        asked = {"code": "print(open('f').read())", "options": {"snapshot": reference}}
        assert other.post("/v1/run", json=asked).status_code == 400
    assert state() == before
    assert ok(owner.post("/v1/run", json=asked))["stdout"] == "canary\n"

    # The control: the same requests do find the sandbox, with its own key.
    for method, pattern in walked:
        if method == "GET" and pattern.startswith("/v1/") and "{" in pattern:
            assert call(owner, method, pattern, theirs).status_code != 404, pattern
    assert "canary" in before[-1]


def test_the_ceiling_holds_in_the_firewall(server):
    with serving_web(Web) as web:
        where = f"127.0.0.1:{web.port}"
        fetch = {"command": ["python3", "-c", FETCH, f"http://{where}/yes", f"http://{where}/no"]}
        wanted = {"allow": [where]}
        wide = server.client(server.new_key("wide", "--allow", "*"))
        assert wide.post("/v1/sandboxes", json={"options": wanted}).status_code == 403

        api, box = server.client(server.new_key("net", "--allow", where)), "/v1/sandboxes/a"
        ok(api.post("/v1/sandboxes", json={"name": "a"}))
        assert ok(api.post(f"{box}/exec", json=fetch))["stdout"] == "refused\nrefused\n"
        secret = {"host": where, "header": "x-api-key", "value": "hunter2", "plain_http": True}
        rules = api.patch(f"{box}/network", json={**wanted, "credentials": [secret]})
        assert ok(rules)["allow"] == [where] and "hunter2" not in rules.text
        assert ok(api.post(f"{box}/exec", json=fetch))["stdout"] == "200\n200\n"
        assert web.seen[0][2]["x-api-key"] == "hunter2"
        for wider in ({"allow": ["*"]}, {"hosts": {"a.test": "127.0.0.1"}}, {"trust": ["a.pem"]}):
            assert api.patch(f"{box}/network", json=wider).status_code == 403

        # The sandbox keeps its stored rules, and the new key's ceiling is over them.
        api = server.client(server.new_key("net", "--replace", "--allow", f"GET {where}/yes"))
        eventually(lambda: ok(api.get(box))["state"] == "stopped")
        ok(api.post(f"{box}/start"))
        assert ok(api.post(f"{box}/exec", json=fetch))["stdout"] == "200\nrefused\n"
        assert "key's ceiling" in ok(api.get(f"{box}/connections"))["connections"][-1]["reason"]
        assert [path for _, path, _, _ in web.seen] == ["/yes", "/no", "/yes"]


def test_quotas_and_the_rate_hold(server):
    quotas = ["--max-running", 2, "--max-sandboxes", 3, "--max-snapshots", 0]
    api = server.client(server.new_key("small", *quotas))
    with ThreadPoolExecutor(5) as threads:
        answers = list(threads.map(lambda _: api.post("/v1/sandboxes"), range(5)))
    assert sorted(it.status_code for it in answers) == [201, 201, 429, 429, 429]
    a, b = (f"/v1/sandboxes/{it.json()['name']}" for it in answers if it.is_success)
    assert api.post("/v1/run", json={"code": "1"}).status_code == 429
    ok(api.post(f"{a}/stop"))
    ok(api.post(f"{b}/fork"))
    assert api.post(f"{a}/start").json()["error"] == "rate_limited"
    for path in ("/v1/sandboxes", f"{b}/fork", f"{b}/snapshots"):
        assert api.post(path).json()["error"] == "quota"
    assert ok(api.get("/v1/key"))["usage"] == {"running": 2, "sandboxes": 3, "snapshots": 0}

    slow = server.client(server.new_key("slow", "--rate", "1/h", "--burst", 2))
    answers = [slow.get("/v1/sandboxes") for _ in range(3)]
    assert [it.status_code for it in answers] == [200, 200, 429]
    assert 3000 < int(answers[-1].headers["Retry-After"]) <= 3600
    assert any("share this machine's kernel" in entry["message"] for entry in server.log())


def test_revoking_ends_open_connections_and_sandboxes(server):
    api, box = server.client(server.new_key("gone")), "/v1/sandboxes/a"
    ok(api.post("/v1/sandboxes", json={"name": "a"}))
    with ThreadPoolExecutor(1) as thread:
        command = {"command": "touch up; sleep 600", "timeout": 600}
        call = thread.submit(api.post, f"{box}/exec", json=command)
        eventually(lambda: api.get(f"{box}/files/stat?path=up").is_success)
        assert server.command("keys", "revoke", "gone").returncode == 0
        with pytest.raises((httpx.RemoteProtocolError, httpx.ReadError)):
            call.result()
    assert api.get(box).status_code == 401
    listed = server.command("keys", "ls", "--json").stdout
    assert [it["name"] for it in json.loads(listed) if it["revoked"]] == ["gone"]

    api = server.client(server.new_key("gone", "--replace"))
    assert ok(api.get(box))["reason"] == "its key was withdrawn"
    records = server.folder / "home/state/server-v1/fleet"
    owner = next(it["id"] for it in json.loads(listed) if it["revoked"])
    assert list_records(records, owner)
    server.command("keys", "revoke", "gone", "--destroy")
    eventually(lambda: not list_records(records, owner))


def test_damaged_keys_shut_everyone_out_until_mended(server):
    path, api = server.folder / "home/state/server-v1/keys.json", server.client()
    whole = path.read_bytes()
    path.write_bytes(whole[:20])
    try:
        assert api.get("/v1/key").status_code == 503
    finally:
        path.write_bytes(whole)
    ok(api.get("/v1/key"))


def test_e2bs_tokens_open_only_their_own_sandbox(server, tmp_path):
    owner, other = server.client(), server.client(server.new_key("e2b", "--rate", 9999))
    victim = ok(owner.post("/v2/sandboxes", json={"metadata": {"canary": "canary"}}))
    own, id = ok(other.post("/v2/sandboxes")), victim["sandboxID"]
    snapshot = ok(owner.post(f"/sandboxes/{id}/snapshots"))["snapshotID"]
    nobody, seen = server.client(None), set()

    def call(method, pattern, id, holder):
        tokens = {"X-Access-Token": holder["envdAccessToken"]}
        if pattern.startswith("/contexts"):
            tokens = {"E2B-Traffic-Access-Token": holder["trafficAccessToken"]}
        path, headers = re.sub(r"\{\w+\}", id, pattern), {"E2b-Sandbox-Id": id, **tokens}
        return nobody.request(method, path, headers=headers)

    gateway = app.build(Service(tmp_path, Options(), Site()))
    for route in gateway.app.router.routes():
        surface = gateway._surfaces[route.handler].name
        method, pattern = route.method.replace("*", "POST"), route.resource.canonical
        if surface == "e2b-uploads":  # Only a build's own link opens it.
            assert call(method, pattern, id, victim).status_code == 401, pattern
        elif surface.startswith("e2b-"):
            seen.add(surface)
            assert call(method, pattern, id, own).status_code == 502, pattern
            assert call(method, pattern, "f" * 32, own).status_code == 502, pattern
            assert call(method, pattern, id, victim).status_code not in (401, 502), pattern
        elif surface == "e2b":
            assert call(method, pattern, id, victim).status_code == 401, pattern
            path = re.sub(r"\{\w+\}", snapshot if "snapshot}" in pattern else id, pattern)
            answer = other.request(method, path, params={"sandboxID": id})
            assert "{" not in pattern or answer.status_code in (404, 501), pattern
            assert answer.is_error or not re.search(f"canary|{id}|{snapshot}", answer.text), pattern
    assert len(seen) == 3
    assert other.post("/v2/sandboxes", json={"templateID": snapshot}).status_code == 404
    assert snapshot in owner.get("/snapshots").text and "canary" in owner.get("/v2/sandboxes").text
    preview = {"Host": f"80-{id}.localhost", "E2B-Traffic-Access-Token": own["trafficAccessToken"]}
    assert nobody.get("/", headers=preview).status_code == 401


def test_an_update_cannot_pass_the_keys_ceiling(server, tmp_path):
    key = server.new_key("updater", "--allow", "a.test,b.test", "--rate", 9999)
    client, path = server.client(key), "/v1/sandboxes/changing"
    beyond = [
        {"allow": ["c.test"]},
        {"memory": "1t"},
        {"max_processes": 4000},
        {"hosts": {"a.test": "10.0.0.5"}},
        {"mounts": [f"{tmp_path}:/data"]},
        {"unsafe_mounts": [str(tmp_path)]},
    ]
    with Sandbox.open("changing", backend="remote", url=server.url, api_key=key) as box:
        for state in ("running", "stopped"):
            for changes in beyond:
                assert client.patch(path, json=changes).status_code == 403, changes
                with pytest.raises(PolicyDenied):
                    box.update(**changes)
            assert client.patch(path, json={"sudo": True}).status_code == 400
            said = ok(client.patch(path, json={"allow": ["a.test"]}))
            assert said["now" if state == "running" else "next_start"] == ["allow"]
            box.update(memory="2g")
            assert (box.options.memory, box.options.allow) == (2 << 30, ("a.test",))
            box.stop()
        box.destroy()
