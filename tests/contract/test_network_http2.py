"""HTTP/2 and gRPC to hosts whose requests the firewall reads, with real clients on loopback."""

import json
import shutil
import socketserver
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import h2.config
import h2.connection
import h2.events
import h2.settings
import pytest
from network_servers import PINS, Web, host_network_variables, serving
from support import eventually

import fumehood
from fumehood import Credential, Script
from fumehood.client.handle import Handle
from fumehood.firewall import http2
from fumehood.firewall.pipes import Turns

grpc = pytest.importorskip("grpc")

API, CDN, OTHER = PINS
KEY = "sk-test-0123456789abcdef"
STARS = "*" * len(KEY)
pytestmark = pytest.mark.backends("native")

RAW = """
import socket, ssl, h2.config, h2.connection, h2.events
def connect():
    context = ssl.create_default_context()
    context.set_alpn_protocols(["h2"])
    sock = context.wrap_socket(socket.create_connection((API, PORT), 60), server_hostname=API)
    config = h2.config.H2Configuration(validate_outbound_headers=False, normalize_outbound_headers=False)
    peer = h2.connection.H2Connection(config)
    peer.initiate_connection()
    return sock, peer
def request(peer, path="/", *more, method="GET", authority=None, end=True):
    id, where = peer.get_next_available_stream_id(), authority or f"{API}:{PORT}"
    head = [(":method", method), (":scheme", "https"), (":authority", where), (":path", path)]
    peer.send_headers(id, [*head, *more], end_stream=end)
    return id
def outcome(sock, peer, more=b""):
    sock.sendall(peer.data_to_send() + more)
    while data := sock.recv(65536):
        for it in peer.receive_data(data):
            if isinstance(it, h2.events.ResponseReceived):
                return dict(it.headers)[b":status"].decode()
            if isinstance(it, (h2.events.StreamReset, h2.events.ConnectionTerminated)):
                return it.error_code.name
def ask(*arguments, **keywords):
    sock, peer = connect()
    request(peer, *arguments, **keywords)
    return outcome(sock, peer)
"""  # noqa: E501


class OnlyHttp2(socketserver.BaseRequestHandler):
    """Answers with the key and the size of the body, and with the key again as a trailer."""

    def handle(self):
        context = self.server.authority.context_for(API, ("h2",))
        with context.wrap_socket(self.request, server_side=True) as sock:
            peer = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
            peer.initiate_connection()
            while sock.selected_alpn_protocol() and (data := sock.recv(65536)):
                for it in peer.receive_data(data):
                    if isinstance(it, h2.events.RequestReceived):
                        key, size = dict(it.headers)[b"x-api-key"], 0
                        self.server.seen.append(key.decode())
                    elif isinstance(it, h2.events.DataReceived):
                        size += len(it.data)
                        peer.acknowledge_received_data(it.flow_controlled_length, it.stream_id)
                    elif isinstance(it, h2.events.StreamEnded):
                        peer.send_headers(it.stream_id, [(":status", "200"), ("x-head", key)])
                        peer.send_data(it.stream_id, b"%s %d\n" % (key, size))
                        peer.send_headers(it.stream_id, [("x-tail", key)], end_stream=True)
                sock.sendall(peer.data_to_send())


@pytest.fixture(scope="module")
def shared(rich_options):
    with pytest.MonkeyPatch.context() as patch:
        for name in host_network_variables():
            patch.delenv(name)
        with fumehood.Sandbox(**rich_options, timeout=100) as box:
            yield box


@pytest.fixture
def reach(shared, tmp_path):
    def reach(port, certificate, **more):
        (tmp_path / "ca.pem").write_bytes(certificate)
        key = Credential(API, "x-api-key", KEY, plain_http=True)
        usual = {"allow": [f"{API}:{port}"], "credentials": [key], "hosts": PINS}
        caps = {"max_upload": "none", "max_connections": 256}
        shared.update(**usual | caps | more, trust=[tmp_path / "ca.pem"])
        return shared

    return reach


def run(box, port, code):
    result = box.exec(Script(f"API, PORT = {API!r}, {port}\n{code}"))
    assert result.ok, f"{result.stderr}{set(result.network)}"
    return result


@pytest.fixture(scope="module")
def service():
    """Gives its port with TLS and without, its CA, and the keys that it saw."""
    from cryptography import x509
    from cryptography.hazmat.primitives import serialization as forms

    from fumehood.firewall.authority import Authority, _named

    seen = []

    def key_of(context):
        seen.append(dict(context.invocation_metadata()).get("x-api-key", ""))
        return seen[-1]

    def echo(request, context):
        key = key_of(context)
        context.send_initial_metadata([("head", key)])
        context.set_trailing_metadata([("tail", key)])
        return request + key.encode()

    def squeeze(request, context):
        context.set_compression(grpc.Compression.Gzip)
        return bytes(5000) + (key_of(context).encode() if request else b"")

    handlers = {
        "Echo": grpc.unary_unary_rpc_method_handler(echo),
        "Squeeze": grpc.unary_unary_rpc_method_handler(squeeze),
        "Fail": grpc.unary_unary_rpc_method_handler(
            lambda _, context: context.abort(grpc.StatusCode.NOT_FOUND, key_of(context))
        ),
        "Chat": grpc.stream_stream_rpc_method_handler(lambda requests, _: iter(requests)),
    }
    authority = Authority()
    names = [x509.SubjectAlternativeName([x509.DNSName(API)])]
    chain = authority._sign(_named("test"), authority._server_key, [], names)
    private = authority._server_key.private_bytes(
        forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.NoEncryption()
    )
    server = grpc.server(
        ThreadPoolExecutor(8), [grpc.method_handlers_generic_handler("t", handlers)]
    )
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(private, chain)]))
    plain = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield port, plain, authority.certificate, seen
    server.stop(0).wait()


@pytest.mark.parametrize("secure", [True, False])
def test_grpc_gets_its_credential_streams_both_ways_and_is_masked(reach, service, secure):
    port, plain, certificate, seen = service
    port = port if secure else plain
    opening = (
        "secure_channel(where, grpc.ssl_channel_credentials())"
        if secure
        else "insecure_channel(where)"
    )
    code = f"""
import grpc, json, queue
where = f"{{API}}:{{PORT}}"
channel = grpc.{opening}
def call(name, data=b""):
    try:
        reply, done = channel.unary_unary("/t/" + name).with_call(data)
    except grpc.RpcError as error:
        return [error.code().name, error.details()]
    return [reply[-24:].decode(), *dict(done.initial_metadata() + done.trailing_metadata()).values()]
said = queue.Queue()
chat = channel.stream_stream("/t/Chat")(iter(said.get, None))
for message in (b"one", b"ends like the key: sk-", bytes(3 << 20)):
    said.put(message)
    assert next(chat) == message
said.put(None)
assert list(chat) == []
assert all(it.result() for it in [channel.unary_unary("/t/Echo").future(b"") for _ in range(30)])
print(json.dumps([call("Echo"), call("Fail"), call("Squeeze")[0], call("Squeeze", b"key")[0]]))
"""  # noqa: E501
    seen.clear()
    echoed, failed, clean, squeezed = json.loads(run(reach(port, certificate), port, code).stdout)
    assert (echoed, failed) == ([STARS] * 3, ["NOT_FOUND", STARS])
    assert clean == "\0" * 24
    assert squeezed in ("INTERNAL", "UNAVAILABLE")  # By whether the head had gone out.
    assert set(seen) == {KEY}


def test_request_rules_and_caps_hold_for_each_stream(reach, service):
    port, _, certificate, _ = service
    code = """
import grpc
channel = grpc.secure_channel(f"{API}:{PORT}", grpc.ssl_channel_credentials())
for name, size in (("Echo", 1), ("Fail", 1), ("Echo", 1), ("Echo", 1 << 20)):
    print(channel.unary_unary("/t/" + name).future(bytes(size)).code().name)
"""
    box = reach(port, certificate, allow=[f"POST {API}:{port}/t/Echo"], credentials=[])
    result = run(box, port, code)
    assert result.stdout.split() == ["OK", "PERMISSION_DENIED", "OK", "OK"]
    assert [it.reason for it in result.network if not it.allowed] == [
        f"no rule allows POST {API}:{port}/t/Fail"
    ]
    box.update(max_upload=Handle.of(box).started().network.gate.uploaded + 9999)
    assert run(box, port, code).stdout.split()[2:] == ["OK", "PERMISSION_DENIED"]


def test_an_update_ends_a_stream_that_it_no_longer_allows(reach, service):
    port, _, certificate, _ = service
    code = f"""
import grpc, sys
channel = grpc.secure_channel("{API}:{port}", grpc.ssl_channel_credentials())
chat = channel.stream_stream("/t/Chat")(line.encode() for line in sys.stdin)
print(next(chat), flush=True)
print(chat.code().name, len(channel.unary_unary("/t/Echo")(b"")), flush=True)
"""
    box = reach(port, certificate)
    process = box.spawn(Script(code))
    process.write("hello\n")
    next(process.stream())
    box.update(allow=[f"POST {API}:{port}/t/Echo"])
    assert any("INTERNAL 24" in piece.text for piece in process.stream())
    process.kill()


@pytest.mark.skipif(not shutil.which("curl"), reason="there is no curl")
def test_either_side_may_speak_only_its_own_version(reach):
    with serving(Web) as old:
        box = reach(old.port, old.authority.certificate)
        url = f"https://{API}:{old.port}"
        said = box.exec(f"curl -si --http2 {url}/echo {url}/split").stdout
        assert (said.count("HTTP/2 200"), said.count(STARS), KEY in said) == (2, 3, False)
        size = box.exec(f"curl -s --http2 '{url}/large?8' | wc -c").stdout
        assert int(size) == 8 << 20
        assert old.seen[0][2]["x-api-key"] == KEY
    with serving(OnlyHttp2) as new:
        box = reach(new.port, new.authority.certificate)
        url = f"https://{API}:{new.port}"
        for version, shown in (("--http1.1", "HTTP/1.1 200"), ("--http2", "HTTP/2 200")):
            curl = f"curl -si --suppress-connect-headers {version} -H TE:trailers -H Expect:"
            curl += f" --data-binary @- {url} {url}"
            said = box.exec(f"head -c 500000 /dev/zero | {curl}").stdout
            assert (said.count(shown), said.count(f"{STARS} 500000")) == (2, 2), said
            assert f"x-tail: {STARS}" in said
            assert KEY not in said
        assert new.seen == [KEY] * 4


def test_a_hostile_client_reaches_nothing_and_is_cut_off(reach):
    code = f"""{RAW}
print(ask(), ask(authority="{CDN}:%d" % PORT), ask("https://{CDN}/"))
print(ask("/", ("host", "{CDN}")), ask("/", ("a", "b\\r\\nc: d")), ask("/ HTTP/1.1"))
print(ask("/", ("transfer-encoding", "chunked")), ask("/", ("content-length", "5")))
sock, peer = connect()
endless = b"\\0\\0\\0\\1\\0\\0\\0\\0\\1" + (b"\\0\\x40\\0\\x09\\0\\0\\0\\0\\1" + bytes(16384)) * 5
print(outcome(sock, peer, endless))
sock, peer = connect()
for _ in range({http2.MOST_STREAMS + 1}):
    request(peer, "/held", ("content-length", "9"), method="POST", end=False)
print(outcome(sock, peer))
"""
    flood = f"""{RAW}
sock, peer = connect()
for _ in range({20 * http2.MOST_RESETS}):
    peer.reset_stream(request(peer, "/held", ("content-length", "9"), method="POST", end=False))
try:
    outcome(sock, peer)
except OSError:
    pass
"""
    with serving(Web) as web:
        box = reach(web.port, web.authority.certificate)
        said = run(box, web.port, code).stdout.split()
        assert said[:3] == ["200", "403", "403"]
        assert set(said[3:8]) == {"PROTOCOL_ERROR"}, said
        assert said[8:] == ["ENHANCE_YOUR_CALM", "PROTOCOL_ERROR"]
        assert [path for _, path, _, _ in web.seen if path != "/held"] == ["/"]
        reasons = [it.reason for it in run(box, web.port, flood).network]
        assert "too many HTTP/2 streams were reset" in reasons


def test_streams_count_in_the_place_of_their_connection(reach):
    code = f"""{RAW}
sock, peer = connect()
request(peer, "/events")
print(outcome(sock, peer))
request(peer)
print(outcome(sock, peer))
"""
    with serving(Web) as web:
        box = reach(web.port, web.authority.certificate, max_connections=1)
        eventually(lambda: not Handle.of(box).started().network.gate._connections)
        assert run(box, web.port, code).stdout.split() == ["200", "REFUSED_STREAM"]
        web.go_on.release(3)


async def test_a_peer_does_not_choose_how_many_headers_are_remembered():
    peer = h2.connection.H2Connection()
    peer.initiate_connection()
    for size in range(1 << 31, (1 << 31) + 50):
        peer.update_settings({h2.settings.SettingCodes.HEADER_TABLE_SIZE: size})
    pipe = mock.AsyncMock(**{"read.side_effect": [peer.data_to_send(), b""]})
    link = http2.Link(pipe, Turns(), to_client=True)
    await link.run()
    assert link.h2.encoder.header_table_size == 64 << 10
    assert link.h2.encoder.table_size_changes == [64 << 10]


@pytest.mark.skipif(not shutil.which("curl"), reason="there is no curl")
def test_events_and_large_bodies_pass_on_one_connection(reach):
    with serving(Web) as web:
        box = reach(web.port, web.authority.certificate)
        url = f"https://{API}:{web.port}"
        curl = "curl -sN --http2 -w '%{http_version}/%{num_connects}' --data-binary @-"
        process = box.spawn(f"head -c 9000000 /dev/zero | {curl} {url}/events {url}/")
        said = ""
        for piece in process.stream():  # The server sends no event until the last has arrived.
            said += piece.text
            for _ in range(piece.text.count("data")):
                web.go_on.release()
        assert said == "data: 0\n\ndata: 1\n\ndata: 2\n\n2/1hello2/0"
        assert [size for *_, size in web.seen] == [9000000] * 2
