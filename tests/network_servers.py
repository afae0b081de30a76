"""Servers on loopback for the firewall's tests and benchmark, and a CA to sign for them."""

import base64
import gzip
import json
import os
import random
import socket
import socketserver
import ssl
import threading
import zlib
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler

import brotli
import zstandard

from fumehood.firewall.authority import Authority

NAMES = ("api.example.test", "cdn.example.test", "other.example.test")
PINS = dict.fromkeys(NAMES, "127.0.0.1")
CODINGS = {
    "gzip": lambda data: gzip.compress(data, 1, mtime=0),
    "deflate": lambda data: zlib.compress(data, 1),
    "br": lambda data: brotli.compress(data, quality=2),
    "zstd": zstandard.compress,
}
STORED = random.Random(0).randbytes(1 << 20).hex().encode()


def host_network_variables():
    """The names of this machine's proxy and CA settings, which no test may be led by."""
    endings = ("_PROXY", "_CA_BUNDLE", "_CA_CERTS", "_CERT", "_CERT_FILE", "_CERT_DIR")
    return [name for name in os.environ if name.upper().endswith(endings)]


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.port = self.server_address[1]
        self.seen = []
        self.go_on = threading.Semaphore(0)
        self.authority = Authority()
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.context.sni_callback = self._choose_certificate

    def _choose_certificate(self, connection, name, context):
        connection.context = self.authority.context_for(name or "127.0.0.1")

    def handle_error(self, request, address):
        pass  # Tests hang up on purpose.


@contextmanager
def serving(handler):
    with Server(handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class Web(BaseHTTPRequestHandler):
    """HTTP and HTTPS on one port. `server.seen` gets each (method, path, headers, body size)."""

    protocol_version = "HTTP/1.1"

    def setup(self):
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self.request.recv(1, socket.MSG_PEEK) == b"\x16":
            self.request = self.server.context.wrap_socket(self.request, server_side=True)
        super().setup()

    def finish(self):
        super().finish()
        self.request.close()

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        size = len(self.rfile.read(int(self.headers.get("Content-Length", 0))))
        self.server.seen.append((self.command, self.path, self.headers, size))
        key = self.headers.get("x-api-key", "none").encode()
        name, _, query = self.path.partition("?")
        if name == "/echo":
            self._reply(json.dumps({"key": key.decode()}).encode(), {"X-Echo": key.decode()})
        elif name == "/coded":
            self._reply(CODINGS[query](key), {"Content-Encoding": query})
        elif name == "/stored":
            self._reply(CODINGS[query](STORED), {"Content-Encoding": query})
        elif name == "/late":
            self._reply(CODINGS[query](STORED + key), {"Content-Encoding": query})
        elif name == "/split":
            self._stream([key[:5], key[5:]], lambda: threading.Event().wait(0.1))
        elif name == "/events":
            self._stream([b"data: %d\n\n" % n for n in range(3)], self.server.go_on.acquire)
        elif name == "/large":
            self._stream([bytes(1 << 20)] * int(query), lambda: None)
        elif name == "/redirect":
            self._reply(b"", {"Location": query}, 302)
        elif name == "/socket":
            self._reply(None, {"Upgrade": "websocket", "Connection": "Upgrade"}, 101)
            self.wfile.write(bytes([0x81, len(key)]) + key)
            self.wfile.write(b"\x81\x02" + self.rfile.read(2))
            self.close_connection = True
        elif name.endswith("/info/refs"):
            expected = "Basic " + base64.b64encode(b"git:hunter2-token").decode()
            is_known = self.headers.get("Authorization") == expected
            self._reply(b"a" * 40 + b"\trefs/heads/main\n", {}, 200 if is_known else 403)
        else:
            self._reply(b"hello")

    do_POST = do_DELETE = do_GET

    def _reply(self, body, headers=None, status=200):
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        if body is not None:
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body or b"")

    def _stream(self, pieces, between):
        self._reply(None, {"Transfer-Encoding": "chunked"})
        for piece in pieces:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
            between()
        self.wfile.write(b"0\r\n\r\n")


class Greeter(socketserver.BaseRequestHandler):
    """Speaks first, as MySQL and SSH do, and then echoes."""

    def handle(self):
        self.request.sendall(b"welcome\n")
        while data := self.request.recv(65536):
            self.server.seen.append(data)
            self.request.sendall(data)


class Sink(socketserver.BaseRequestHandler):
    """Reads all that comes, and says nothing."""

    def handle(self):
        while self.request.recv(1 << 20):
            pass


class LoginProxy(BaseHTTPRequestHandler):
    """A proxy for the login me:s3cret, that tunnels only to loopback."""

    def log_message(self, *arguments):
        pass

    def do_CONNECT(self):
        if self.headers["Proxy-Authorization"] != "Basic bWU6czNjcmV0":
            self.send_error(407)
            return
        self.server.seen.append(self.path)
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=_copy, args=(far, self.request), daemon=True).start()
            _copy(self.request, far)


class ForwardingProxy(BaseHTTPRequestHandler):
    """Answers a whole URL with the login that it got. It makes no tunnel."""

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        self.server.seen.append((self.path, self.headers["Proxy-Authorization"]))
        self.wfile.write(f"HTTP/1.0 200 OK\r\n\r\n{self.headers['Proxy-Authorization']}".encode())


def _copy(source, sink):
    with suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)
