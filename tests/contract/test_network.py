"""The firewall on each back end, with real clients and servers on loopback."""

import asyncio
import contextlib
import hashlib
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from network_servers import (
    CODINGS,
    PINS,
    STORED,
    ForwardingProxy,
    Greeter,
    LoginProxy,
    Server,
    Sink,
    Web,
    host_network_variables,
    serving,
)
from support import eventually

import fumehood
from fumehood import ConfigError, Credential, Script
from fumehood.client.handle import Handle
from fumehood.firewall import dial, relay
from fumehood.firewall.route import Route

API, CDN, OTHER = PINS
KEY = "sk-test-0123456789abcdef"
native = pytest.mark.backends("native")

PRELUDE = f"""
import http.client, os, socket, ssl, urllib.error, urllib.request
API, CDN, OTHER = {tuple(PINS)}
def get(url, method="GET", data=None, **headers):
    try:
        request = urllib.request.Request(url, data, headers, method=method)
        return urllib.request.urlopen(request, timeout=20).read().decode()
    except OSError as error:
        return str(error)
def send(host, port, data):
    with socket.create_connection((host, port), 20) as client:
        client.sendall(data.encode())
        client.shutdown(socket.SHUT_WR)
        return client.makefile().read()
"""


@pytest.fixture(scope="module", autouse=True)
def looked_up():
    """Keeps every lookup on this machine: any name is at 127.0.0.1."""
    names = []
    with pytest.MonkeyPatch.context() as patch:
        for name in host_network_variables():
            patch.delenv(name)
        patch.setattr(dial, "lookup", lambda name: names.append(name) or ["127.0.0.1"])
        yield names


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    with serving(Web) as server:
        server.ca = tmp_path_factory.mktemp("ca") / "ca.pem"
        server.ca.write_bytes(server.authority.certificate)
        yield server


@pytest.fixture(scope="module")
def shared(rich_options, web, looked_up):
    index = {"PIP_INDEX_URL": f"https://{CDN}:{web.port}/simple"}
    with fumehood.Sandbox(**rich_options, env=index) as box:
        yield box


@pytest.fixture
def box(shared, web, looked_up):
    """API has a credential, CDN is tunnelled, and OTHER is pinned but not allowed."""
    shared.network.update(
        allow=[f"{API}:{web.port}", f"{CDN}:{web.port}"],
        deny=[],
        credentials=[Credential(API, "x-api-key", KEY, env="API_KEY")],
        hosts=PINS,
        trust=[web.ca],
        max_connections=256,
        max_upload="none",
    )
    web.seen.clear()
    looked_up.clear()
    return shared


def script(web, code):
    urls = "api, cdn, other = (f'https://{name}:{PORT}' for name in (API, CDN, OTHER))"
    return Script(f"{PRELUDE}\nPORT = {web.port}\n{urls}\n{code}")


def run(box, web, code):
    result = box.exec(script(web, code))
    assert result.ok, (result.stderr, result.network)
    return result


def keys(web):
    return [headers.get_all("x-api-key") for _, _, headers, _ in web.seen]


def refusals(result):
    return [attempt for attempt in result.network if not attempt.allowed]


def test_no_network_is_reported_and_opens_for_a_running_process(options, web):
    code = "for _ in range(2): print(get(f'http://{API}:{PORT}/')); input()"
    with fumehood.Sandbox(**options, hosts=PINS) as box:
        process = box.spawn(script(web, code))
        assert "hello" not in next(process.stream()).text
        box.network.update(allow=[f"{API}:{web.port}"])
        process.write("\n\n")
        result = process.wait()
        assert result.stdout.endswith("hello\n")
        assert [(it.host, it.allowed) for it in result.network] == [(API, False), (API, True)]


@native
def test_each_cell_reports_its_own_attempts_across_updates(options, web):
    with fumehood.Sandbox(**options, allow=[f"{CDN}:{web.port}"], hosts=PINS) as box:
        box.run(PRELUDE)
        code = f"print(get('https://{API}:{web.port}/echo'))"
        assert [it.allowed for it in box.run(code).network] == [False]
        key = Credential(API, "x-api-key", KEY)
        box.network.update(allow=[f"{API}:{web.port}"], credentials=[key], trust=[web.ca])
        # From Python 3.12 on, urlopen would keep the roots that it read at its first call.
        result = box.run(f"urllib.request.install_opener(None); {code}")
        assert "*" * len(KEY) in result.stdout
        assert [it.allowed for it in result.network] == [True]
        assert box.run("1").network == []


def test_real_clients_verify_opened_and_tunnelled_hosts(box, web):
    fetch = "for (const u of process.argv.slice(1)) fetch(u).then(r => r.text()).then(console.log)"
    urls = f"https://{API}:{web.port}/ https://{CDN.upper()}:{web.port}/"
    urls += f" http://{CDN.upper()}:{web.port}/"
    for command in (f"curl -sS {urls}", f"node -e '{fetch}' {urls}"):
        result = box.exec(command)
        assert (result.stdout.count("hello"), refusals(result)) == (3, []), result
    assert run(box, web, "print(get(api), get(cdn))").stdout == "hello hello\n"
    assert keys(web).count([KEY]) == 3


@native
@pytest.mark.parametrize("library", ["requests", "httpx"])
def test_python_libraries_need_no_set_up(box, web, library):
    code = f"import {library} as it; print(it.get(api).text, it.get(cdn).text)"
    assert run(box, web, code).stdout == "hello hello\n"
    assert keys(web) == [[KEY], None]


def test_refusals_name_the_host_and_no_lookup_leaves(box, web, looked_up):
    code = """
print(get(other)); print(get(f"http://{API}:1/")); print(get("http://secret.example.test/"))
try: socket.gethostbyname("leak.example.test")
except OSError: print("unknown")
"""
    result = run(box, web, code)
    assert f"no rule allows {OTHER}:{web.port}" in result.stdout
    assert result.stdout.endswith("unknown\n")
    assert [(it.host, it.port) for it in refusals(result)] == [
        (OTHER, web.port),
        (API, 1),
        ("secret.example.test", 80),
        ("leak.example.test", 0),
    ]
    assert (web.seen, looked_up) == ([], [])


@native
def test_the_hosts_loopback_is_closed_until_named(box, web, looked_up):
    code = """
proxy = os.environ["http_proxy"][7:].split(":")
for host in ("rebind.example.test", "127.0.0.1", "2130706433", "0x7f.1", "[::ffff:7f00:1]"):
    print(send(*proxy, f"GET http://{host}:{PORT}/ HTTP/1.0\\r\\n\\r\\n").split()[1])
"""
    box.network.update(allow=["*"], credentials=[])
    assert (run(box, web, code).stdout.split(), web.seen) == (["403"] * 5, [])
    looked_up.clear()
    box.network.update(allow=["*", f"127.0.0.1:{web.port}"])
    assert run(box, web, code).stdout.split() == ["200"] * 5
    assert looked_up == ["rebind.example.test"]
    assert run(box, web, "print(get(f'http://127.0.0.1:{PORT}'))").stdout == "hello\n"


@native
def test_a_star_does_not_widen_a_rule_for_localhost(box, web):
    code = """
proxy = os.environ["http_proxy"][7:].split(":")
print(send(*proxy, f"GET http://localhost:{PORT}/ HTTP/1.0\\r\\n\\r\\n").split()[1])
"""
    for port, status in ((1, "403\n"), (web.port, "200\n")):
        box.network.update(allow=["*", f"localhost:{port}"], credentials=[])
        assert run(box, web, code).stdout == status


@native
def test_each_name_for_the_hosts_loopback_is_decided_as_itself(box, web):
    code = """
for scheme in "http", "https":
    for host in "localhost", "127.0.0.1": get(f"{scheme}://{host}:{PORT}/")
"""
    for allowed in (["localhost", "127.0.0.1"], ["localhost"], ["127.0.0.1"], ["127.0.0.0/8"]):
        box.network.update(allow=[f"{host}:{web.port}" for host in allowed], credentials=[])
        expected = [("localhost", "localhost" in allowed), ("127.0.0.1", allowed != ["localhost"])]
        web.seen.clear()
        assert [(it.host, it.allowed) for it in run(box, web, code).network] == expected * 2
        assert len(web.seen) == 2 * len(allowed)


@native
def test_ipv6_is_reached_by_address_and_by_name(box):
    class ServerOnSix(Server):
        address_family = socket.AF_INET6

        def server_bind(self):
            self.server_address = ("::1", 0)
            super().server_bind()

    try:
        server = ServerOnSix(Web)
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    code = "print(get(f'http://[::1]:{PORT}') == 'hello', get(f'http://{API}:{PORT}') == 'hello')"
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        box.network.update(allow=[f"[::1]:{server.port}", "*"], hosts={API: "::1"})
        opened = run(box, server, code).stdout
        box.network.update(deny=["::/64"])
        closed = run(box, server, code).stdout
        server.shutdown()
    assert (opened, closed) == ("True True\n", "False False\n")


@pytest.mark.slow
def test_one_sandbox_reaches_another_only_by_a_named_published_port(box, options, web):
    serve = (
        "import http.server as it; it.test(it.SimpleHTTPRequestHandler, port=8000, bind='0.0.0.0')"
    )
    code = """
proxy = os.environ["http_proxy"][7:].split(":")
for place in ("127.0.0.1:8000", "127.77.0.1:8000", "127.0.0.1:%d"):
    through = send(*proxy, f"GET http://{place}/ HTTP/1.0\\r\\n\\r\\n")
    print("Directory" in through, "Directory" in get(f"http://{place}/"))
"""
    with fumehood.Sandbox(**options, allow=["*"]) as neighbour:
        neighbour.spawn(Script(serve))
        port = int(neighbour.expose(8000, wait=True).url.rstrip("/").rpartition(":")[2])
        box.network.update(allow=["*"])
        assert run(box, web, code % port).stdout.split() == ["False"] * 6
        box.network.update(allow=["*", f"127.0.0.1:{port}"])
        assert run(box, web, code % port).stdout.split() == ["False"] * 4 + ["True"] * 2


def test_protections_say_what_is_open(box, web):
    assert box.protections["network"].by.endswith(f"lets out {API}:{web.port}, {CDN}:{web.port}")
    box.network.update(allow=[])
    assert "lets out" not in box.protections["network"].by


def test_the_server_name_and_every_host_header_must_match(box, web):
    code = """
print(get(api, Host=OTHER))
request = "GET / HTTP/1.1\\r\\nHost: %s\\r\\n\\r\\n"
print(send(CDN, PORT, request % CDN + request % OTHER))
for name in (CDN, OTHER):
    try: ssl.create_default_context().wrap_socket(
        socket.create_connection((CDN, PORT)), server_hostname=name).close()
    except OSError: print("refused", name)
"""
    result = run(box, web, code)
    assert [OTHER in it.reason for it in refusals(result)] == [True] * 3
    assert (result.stdout.count("refused"), len(web.seen)) == (1, 1)


@native
def test_request_rules_hold_under_a_star(box, web):
    where = f"{CDN}:{web.port}"
    box.network.update(allow=["*", f"GET {where}/v1/*"], deny=[f"{where}/v1/admin"])
    code = """
for path in ("/v1/@a%2fb?q=1", "/x/../v1/b", "/v2", "/v1/../v2", "/v1/..%2fv2", "/v1/ADMIN/x"):
    get(cdn + path)
get(cdn + "/v1/a", "DELETE")
try: send(CDN, PORT, "not http\\n")
except OSError: pass
"""
    assert len(refusals(run(box, web, code))) == 6
    assert [path for _, path, _, _ in web.seen] == ["/v1/@a%2fb?q=1", "/v1/b"]


@native
def test_headers_that_would_change_a_checked_request_are_dropped(box, web):
    code = """
headers = {"X-HTTP-Method-Override": "DELETE", "X_Original_URL": "/admin"}
for name in API, CDN: get(f"http://{name}:{PORT}/", **headers)
"""
    box.network.update(allow=[f"GET {API}:{web.port}/", f"{CDN}:{web.port}"], credentials=[])
    run(box, web, code)
    passed = [{"DELETE", "/admin"} & set(headers.values()) for _, _, headers, _ in web.seen]
    assert passed == [set(), {"DELETE", "/admin"}]


def test_a_server_may_speak_first_and_the_codes_own_are_direct(box, web):
    code = """
import http.server, threading
print(send(CDN, %d, "ping"))
server = http.server.HTTPServer(("0.0.0.0", PORT), http.server.SimpleHTTPRequestHandler)
threading.Thread(target=server.serve_forever, daemon=True).start()
print("Directory" in get(f"http://localhost:{PORT}/"))
print(socket.create_connection((CDN, %d)).recv(8).decode(), end="")
"""
    with serving(Greeter) as greeter, serving(Web) as unused:
        box.network.update(allow=[f"{CDN}:{greeter.port}", f"{API}:{unused.port}"])
        result = run(box, unused, code % (greeter.port, greeter.port))
    assert result.stdout == "welcome\nping\nTrue\nwelcome\n"


def test_a_secret_never_enters_even_when_echoed(box, web):
    code = """
reply = urllib.request.urlopen(urllib.request.Request(api + "/echo", None, {"x-api-key": "mine"}))
print(reply.headers["x-echo"], reply.read(), get(api + "/split"), get(api + "/coded?gzip"))
print(os.environ["API_KEY"], os.environ, open(os.environ["SSL_CERT_FILE"]).read())
"""
    result = run(box, web, code)
    assert keys(web) == [[KEY]] * 3
    assert result.stdout.count("*" * len(KEY)) == 4
    assert "PRIVATE KEY" not in result.stdout
    assert KEY not in f"{result.stdout}{result.network}{box.options}"


def test_a_compressed_reply_keeps_its_bytes_unless_it_holds_the_secret(box, web):
    code = f"""
import hashlib
for coding in {list(CODINGS)}:
    reply = urllib.request.urlopen(api + "/stored?" + coding)
    print(reply.headers["content-encoding"], hashlib.sha256(reply.read()).hexdigest())
    print(get(api + "/coded?" + coding))
    try:
        urllib.request.urlopen(api + "/late?" + coding).read()
    except (OSError, http.client.IncompleteRead):
        print("broken off")
"""
    result = run(box, web, code)
    assert result.stdout == "".join(
        f"{name} {hashlib.sha256(pack(STORED)).hexdigest()}\n{'*' * len(KEY)}\nbroken off\n"
        for name, pack in CODINGS.items()
    )
    assert ["a secret came late" in it.reason for it in refusals(result)] == [True] * len(CODINGS)


def test_a_preset_only_downloads_and_only_from_its_own_host(box, web):
    code = """
get(cdn + "/fronted", Host=f"{OTHER}:{PORT}")
sent = [get(cdn + "/sent", method, b"data") for method in ("POST", "GET")]
get(cdn + "/upgraded", Upgrade="websocket")
print(get(cdn + "/simple/a/"), get(cdn + "/files/a.whl"))
"""
    box.network.update(allow=["@pip"], credentials=[])
    result = run(box, web, code)
    assert (result.stdout, len(refusals(result))) == ("hello hello\n", 4)
    assert [path for _, path, _, _ in web.seen] == ["/simple/a/", "/files/a.whl"]
    web.seen.clear()
    box.network.update(allow=["@pip", f"{CDN}:{web.port}"])
    assert not refusals(run(box, web, code))
    assert [path for _, path, _, _ in web.seen][:4] == ["/fronted", "/sent", "/sent", "/upgraded"]


@native
def test_what_the_hosts_pip_trusts_counts_only_for_its_index(box, web, monkeypatch):
    box.network.update(allow=["@pip", f"{API}:{web.port}"], trust=[])
    assert run(box, web, "print(get(cdn), get(api))").stdout.count("502") == 2
    monkeypatch.setenv("PIP_CERT", str(web.ca))
    box.network.update(trust=[])
    assert run(box, web, "print(get(cdn), get(api))").stdout.startswith("hello HTTP Error 502")


@native
@pytest.mark.parametrize("renewed", [True, False])
def test_a_reply_ends_when_its_credential_is_withdrawn(box, web, renewed):
    code = """
for line in urllib.request.urlopen(api + "/events"):
    print(line.decode(), end="", flush=True)
"""
    process = box.spawn(script(web, code))
    next(process.stream())
    box.network.update(credentials=[Credential(API, "x-api-key", "another")] * renewed)
    web.go_on.release(3)
    assert ("data: 2" in process.wait().stdout) == renewed
    web.go_on = threading.Semaphore(0)


@native
def test_a_credential_goes_only_where_it_should(box, web):
    code = "get(f'{api}/redirect?{cdn}/'); get(f'http://{API}:{PORT}/')"
    run(box, web, code)
    assert keys(web) == [[KEY], None, None]
    web.seen.clear()
    tokens = _then_fail(["token-one", "token-two"])
    scoped = Credential(
        API, "x-api-key", lambda: next(tokens), methods="GET", path="/v1/*", plain_http=True
    )
    box.network.update(credentials=[scoped])
    code = """
get(api + "/v1/a"); get(api + "/v2"); get(api + "/v1/a", "DELETE")
get(f"http://{API}:{PORT}/v1/a"); print(get(api + "/v1/a"))
"""
    assert "gave no value (RuntimeError)" in run(box, web, code).stdout
    assert keys(web) == [["token-one"], None, None, ["token-two"]]


@native
def test_clients_that_hang_up_neither_repeat_nor_cancel_a_credentials_function(box, web):
    calls, go_on = [], threading.Event()

    def renew():
        calls.append(None)
        go_on.wait(30)
        return KEY

    code = """
import struct, time
for _ in range(5):
    with socket.create_connection((API, PORT)) as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        client.sendall(b"GET / HTTP/1.0\\r\\n\\r\\n"); time.sleep(0.1)
"""
    box.network.update(credentials=[Credential(API, "x-api-key", renew, plain_http=True)])
    run(box, web, code)
    at_once = len(calls)
    go_on.set()
    assert (run(box, web, "print(get(api))").stdout, keys(web)[-1]) == ("hello\n", [KEY])
    assert at_once <= 1


@native
def test_a_secret_is_masked_before_its_first_use(box, web):
    secret = "never-sent-0123456789"
    box.network.update(credentials=[Credential(API, "Authorization", secret, path="/v1/*")])
    code = f"print(get(api + '/echo', **{{'x-api-key': '{secret}'}}))"
    assert "*" * len(secret) in run(box, web, code).stdout


@native
def test_a_body_that_a_server_may_ignore_ends_the_connection(box, web):
    request = f"GET / HTTP/1.1\r\nHost: {CDN}\r\nUpgrade: websocket\r\nContent-Length: 1\r\n\r\nx"
    run(box, web, f"send(CDN, PORT, {request!r})")
    assert [headers["Connection"] for _, _, headers, _ in web.seen] == ["close"]


def _then_fail(tokens):
    yield from tokens
    raise RuntimeError(KEY)


@native
def test_a_stalled_client_is_dropped_while_others_carry_on(box, web, monkeypatch):
    monkeypatch.setattr(relay, "HEAD_SECONDS", 3.0)
    code = """
stalled = socket.create_connection((CDN, PORT), 20)
stalled.sendall(b"GET / HTTP/1.1\\r\\nHost: ")
print(get(cdn), stalled.recv(12).decode())
"""
    assert run(box, web, code).stdout == "hello HTTP/1.1 408\n"


@native
def test_a_new_request_rule_closes_a_tunnel(box, web):
    code = """
client = http.client.HTTPSConnection(CDN, PORT)
for _ in range(2):
    try: client.request("DELETE", "/"); print(client.getresponse().read().decode())
    except OSError: print("closed")
    input()
"""
    process = box.spawn(script(web, code))
    next(process.stream())
    box.network.update(deny=[f"DELETE {CDN}"])
    process.write("\n\n")
    assert (process.wait().stdout, len(web.seen)) == ("hello\nclosed\n", 1)


@native
def test_an_unverified_server_gets_no_credential(box, web):
    assert run(box, web, "print(get(api))").stdout == "hello\n"
    box.network.update(trust=[])
    assert "did not verify" in run(box, web, "print(get(api))").stdout
    assert keys(web) == [[KEY]]


def test_git_logs_in_through_a_proxy_that_needs_a_login(rich_options, web, monkeypatch):
    login = Credential.basic(API, "git", "hunter2-token")
    settings = {"allow": [f"{API}:{web.port}"], "hosts": PINS, "trust": [web.ca]}
    with serving(LoginProxy) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"http://me:s3cret@127.0.0.1:{proxy.port}")
        with fumehood.Sandbox(**rich_options, **settings, credentials=[login]) as box:
            result = box.exec(f"git ls-remote https://{API}:{web.port}/repo.git && env")
    assert "refs/heads/main" in result.stdout, result
    assert "s3cret" not in result.stdout
    assert set(proxy.seen) == {f"127.0.0.1:{web.port}"}


@native
def test_plain_http_goes_to_the_hosts_proxy_whose_login_stays_outside(options, web, monkeypatch):
    code = """
import time
client = http.client.HTTPConnection(API); client.connect(); time.sleep(0.2)
client.request("GET", "/slow"); print(client.getresponse().read().decode(), get(f"http://{API}/a?b"))
"""
    with serving(ForwardingProxy) as proxy:
        for name in ("HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, f"http://me:s3cret@127.0.0.1:{proxy.port}")
        monkeypatch.setattr(dial, "lookup", lambda name: [])  # As where only the proxy has names.
        with fumehood.Sandbox(**options, allow=[API]) as box:
            assert run(box, web, code).stdout.split() == ["Basic", "*" * 12] * 2
    login = "Basic bWU6czNjcmV0"
    assert proxy.seen == [(f"http://{API}:80{path}", login) for path in ("/slow", "/a?b")]


def test_events_sockets_and_large_bodies_stream(box, web):
    code = """
for line in urllib.request.urlopen(api + "/events"): line.strip() and print(line.decode(), end="")
"""
    process = box.spawn(script(web, code), timeout=60)
    for piece in process.stream():  # The server sends no event until the last has been seen.
        for _ in range(piece.text.count("\n")):
            web.go_on.release()
    assert process.wait().stdout == "data: 0\ndata: 1\ndata: 2\n"
    code = """
print(len(get(api + "/large?8")), len(get(cdn + "/large?8")), get(api, "POST", bytes(3 << 20)))
raw = socket.create_connection((API, PORT))
client = ssl.create_default_context().wrap_socket(raw, server_hostname=API)
head = f"GET /socket HTTP/1.1\\r\\nHost: {API}\\r\\nUpgrade: websocket\\r\\n\\r\\n"
client.sendall(head.encode())
reader = client.makefile("rb")
while reader.readline().strip(): pass
print(reader.read(reader.read(2)[1]).decode()); client.sendall(b"hi"); print(reader.read(4)[2:])
"""
    printed = run(box, web, code).stdout.split()
    assert printed == [str(8 << 20), str(8 << 20), "hello", "*" * len(KEY), "b'hi'"]
    assert web.seen[-2][3] == 3 << 20


def test_an_update_closes_only_what_it_no_longer_allows(box, web):
    code = """
clients = [socket.create_connection((name, PORT), 20) for name in (API, CDN)]
print([client.recv(8) for client in clients]); input()
for client in clients:
    try: client.sendall(b"x"); print(client.recv(1).decode() or "closed")
    except OSError: print("closed")
"""
    with serving(Greeter) as greeter:
        box.network.update(allow=[f"*.example.test:{greeter.port}"], credentials=[])
        process = box.spawn(script(greeter, code))
        next(process.stream())
        with pytest.raises(ConfigError, match="rules look like"):
            box.network.update(allow=[], deny=["a..b"])
        box.network.update(deny=[CDN])
        process.write("\n")
        assert process.wait().stdout.splitlines()[1:] == ["x", "closed"]


@native
@pytest.mark.parametrize("nothing", [[], "", ","])
def test_an_empty_list_shuts_the_network(box, web, nothing):
    box.network.update(allow=nothing)
    assert (len(refusals(run(box, web, "get(api); get(cdn)"))), web.seen) == (2, [])


@native
@pytest.mark.parametrize("url", ["api", "cdn"])
def test_uploads_are_capped(box, web, url):
    box.network.update(max_upload=Handle.of(box).supervisor.network.gate.uploaded + (64 << 10))
    code = f"print(get({url}, 'POST', bytes(1000))); get({url}, 'POST', bytes(1 << 20))"
    result = run(box, web, code)
    assert result.stdout == "hello\n"
    assert any("max_upload" in it.reason for it in refusals(result))
    assert sum(size for *_, size in web.seen) < 64 << 10


@native
def test_a_flood_of_connections_is_capped(options, web):
    code = """
def greeted():
    try: held.append(socket.create_connection((API, PORT), 20)); return bool(held[-1].recv(8))
    except OSError: return False
held = []; print(sum(greeted() for _ in range(600)))
"""
    with serving(Greeter) as greeter:
        settings = {"allow": f"{API}:{greeter.port}", "hosts": PINS, "max_connections": 4}
        with fumehood.Sandbox(**options, **settings) as box:
            result = run(box, greeter, code)
    assert (result.stdout, len(refusals(result))) == ("4\n", 596)


@native
@pytest.mark.slow
async def test_fifty_sandboxes_get_out_at_once_and_leave_no_socket(options, web):
    def sockets():
        return sum(path.is_socket() for path in Path("/proc/self/fd").iterdir())

    async def crowd(count):
        async with contextlib.AsyncExitStack() as stack:
            boxes = [
                await stack.enter_async_context(fumehood.AsyncSandbox(**settings))
                for _ in range(count)
            ]
            return [(await box.exec(fetch)).stdout for box in boxes]

    settings = {**options, "allow": f"{API}:{web.port}", "hosts": PINS, "spares": 0}
    fetch = f"exec 3<>/dev/tcp/{API}/{web.port};"
    fetch += " printf 'GET / HTTP/1.0\\r\\n\\r\\n' >&3; tail -1 <&3"
    await crowd(1)
    before = sockets()
    assert await crowd(50) == ["hello"] * 50
    await asyncio.to_thread(eventually, lambda: sockets() <= before)


@native
@pytest.mark.slow
async def test_costly_traffic_leaves_the_loop_to_a_neighbour(options, web, monkeypatch):
    flood = """
head = f"POST / HTTP/1.1\\r\\nHost: {API}\\r\\nTransfer-Encoding: chunked\\r\\n\\r\\n".encode()
held = [socket.create_connection((API, PORT), 60) for _ in range(200)]
for client in held: client.sendall(head + b"1\\r\\nx\\r\\n" * 5000)
print("sent", flush=True); input()
"""
    pieces, between = [], []
    spend = Route.spend
    monkeypatch.setattr(Route, "spend", lambda *given: pieces.append(None) or spend(*given))

    async def count():
        while True:
            await asyncio.sleep(0)
            between.append(len(pieces))
            pieces.clear()

    settings = {**options, "allow": f"{API}:*", "hosts": PINS}
    with serving(Sink) as sink:
        async with (
            fumehood.AsyncSandbox(**settings | {"allow": f"{API}:{sink.port}"}) as noisy,
            fumehood.AsyncSandbox(**settings) as neighbour,
        ):
            counting = asyncio.create_task(count())
            process = await noisy.spawn(script(sink, flood))
            assert "sent" in (await anext(process.stream())).text
            result = await neighbour.exec(script(web, "print(get(f'http://{API}:{PORT}/'))"))
            async with asyncio.timeout(60):  # The neighbour can be done before the flood has begun.
                while sum(between) <= 500:
                    await asyncio.sleep(0.05)
            counting.cancel()
    assert result.stdout == "hello\n"
    assert max(between) < 500


@native
@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ("A: b", "200"),
        ("Content-Length: 5\r\nTransfer-Encoding: chunked", "400"),
        ("Content-Length: 1\r\nContent-Length: 2", "400"),
        (f"Host: {OTHER}", "400"),
        ("A : b", "400"),
        ("Transfer_Encoding: chunked", "400"),
        pytest.param("A: " + "b" * 200_000, "431", id="oversized"),
    ],
)
def test_bad_http_never_reaches_the_server(box, web, headers, status):
    request = f"POST / HTTP/1.1\r\nHost: {CDN}\r\n{headers}\r\n\r\n"
    assert run(box, web, f"print(send(CDN, PORT, {request!r}))").stdout.split()[1] == status
    assert len(web.seen) == (status == "200")


@native
def test_a_host_header_that_only_resembles_the_name_is_refused(box, web):
    code = "print(*(get(f'http://{CDN}:{PORT}', Host=it) for it in (CDN, '\\xad' + CDN)))"
    assert run(box, web, code).stdout.startswith("hello HTTP Error 400")


@native
async def test_shutting_does_not_wait_behind_an_update_that_the_guest_stalls(options, monkeypatch):
    async with fumehood.AsyncSandbox(**options, allow=[API]) as box:
        network, stalled = Handle.of(box).supervisor.network, asyncio.Event()
        monkeypatch.setattr(network, "_tell_guest", lambda gate: stalled.wait())
        updates = asyncio.gather(box.network.update(allow=[CDN]), box.network.update(allow=[]))
        await asyncio.sleep(0)
        in_force = network.options.allow
        stalled.set()
        await updates
    assert in_force == ()


@native
async def test_the_ask_hook_decides_what_no_rule_does(options, web):
    asked = []

    async def ask(question):
        asked.append(question.rule)
        await asyncio.sleep(0)
        return question.host == API

    async with fumehood.AsyncSandbox(**options, deny=[OTHER], hosts=PINS) as box:
        network = Handle.of(box).supervisor.network
        await network.set_ask(ask)
        await box.exec(script(web, "for it in API, CDN, OTHER: get(f'http://{it}:{PORT}/a?b')"))
        logged = [(it.host, it.allowed, it.method, it.path) for it in network.log.entries()]
    assert asked == [f"{API}:{web.port}", f"{CDN}:{web.port}"]
    assert logged == [(name, name == API, "GET", "/a") for name in PINS]


@native
def test_the_command_takes_a_credential_from_a_variable(backend, web):
    flags = f"--allow {API}:{web.port} --hosts {API}=127.0.0.1 --trust {web.ca} -e MY_TOKEN"
    flags += f" --credential host={API},header=x-api-key,from=MY_TOKEN,prefix=Bearer"
    done = subprocess.run(
        [sys.executable, "-m", "fumehood", "run", *flags.split(), "-"],
        input=f"{PRELUDE}\nprint(get('https://{API}:{web.port}/echo'))",
        env={**os.environ, "MY_TOKEN": KEY},
        capture_output=True,
        text=True,
    )
    assert done.stdout == f'{{"key": "Bearer {"*" * len(KEY)}"}}\n', done.stderr
    assert "--env MY_TOKEN looks like a secret" in done.stderr
    assert keys(web)[-1] == [f"Bearer {KEY}"]


@native
def test_a_sandbox_with_no_network_loads_no_firewall(backend):
    code = """
import sys, fumehood
print(fumehood.run("import socket; socket.gethostbyname('a.test')").network[0].host)
print([name for name in sys.modules if "firewall" in name or "network_" in name])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "a.test\n[]\n"


@native
def test_the_example_runs(backend):
    example = Path(__file__).parents[2] / "examples/call_an_api.py"
    printed = subprocess.check_output([sys.executable, example], text=True)
    assert "The API says: welcome, your key is ****" in printed
    assert "no rule allows elsewhere.example.com:443" in printed
