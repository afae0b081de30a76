"""Sandboxes that reach each other by name, as the services of a compose file do."""

from contextlib import AsyncExitStack

import pytest

from fumehood import AsyncSandbox, Credential, Script
from fumehood.client.handle import Handle

pytestmark = pytest.mark.backends("native", "docker", "gvisor")

# Port 80 speaks first, and no HTTP. Each says who its client seems to be.
SERVE = """
import http.server, socket, sys, threading
def greet(server):
    while True:
        client, (address, _) = server.accept()
        client.sendall(address.encode())
        client.close()
class Headers(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(f"HTTP/1.0 200 OK\\r\\n\\r\\n{sys.argv[1]} {self.headers['key']}".encode())
for place in (("", 80), (sys.argv[1], 7000), ("127.0.0.1", 9000)):
    threading.Thread(target=greet, args=[socket.create_server(place)]).start()
web = http.server.HTTPServer(("", 8000), Headers)
print("ready")
web.serve_forever()
"""
GREETING = """
import socket, sys
try:
    print(socket.create_connection((sys.argv[1], sys.argv[2])).recv(99).decode() or "nothing")
except OSError as error:
    print("unknown" if isinstance(error, socket.gaierror) else "nothing")
"""
GET = "import sys, urllib.request as r; print(r.urlopen(sys.argv[1]).read().decode())"
THROUGH_THE_PROXY = """
import os, socket, sys
proxy = socket.create_connection(os.environ["http_proxy"][7:].split(":"))
proxy.sendall(f"CONNECT {sys.argv[1]} HTTP/1.1\\r\\nHost: {sys.argv[1]}\\r\\n\\r\\n".encode())
try:
    print(proxy.makefile().read().partition("\\n\\n")[2] or "nothing")
except OSError:
    print("nothing")
"""


async def said(box, code, *args):
    result = await box.exec(Script(code, args=list(map(str, args))))
    assert result.ok, result.stderr
    return result.stdout.strip()


async def serve(box, name):
    async for piece in (await box.spawn(Script(SERVE, args=[name]))).stream():
        assert piece.text.startswith("ready"), piece.text
        return


async def test_peers_reach_each_other_by_name_and_nothing_else(options):
    async with AsyncExitStack() as stack:
        app, db = [await stack.enter_async_context(AsyncSandbox(**options)) for _ in range(2)]
        assert await said(app, GREETING, "db", 80) == "unknown"
        for box in (app, db):
            await Handle.of(box).join({"app": Handle.of(app), "db": Handle.of(db)})
        assert await said(app, GREETING, "db", 80) == "nothing"
        await serve(db, "db")

        for port in (80, 7000):
            assert await said(app, GREETING, "db", port) == "127.77.0.2"
        assert await said(app, THROUGH_THE_PROXY, "db:80") == "127.77.0.2"
        assert await said(app, GET, "http://db:8000") == "db None"
        # What listens only on the peer's loopback stays its own.
        assert await said(db, GREETING, "localhost", 9000) == "127.0.0.1"
        assert await said(app, GREETING, "db", 9000) == "nothing"
        assert await said(app, THROUGH_THE_PROXY, "db:9000") == "nothing"
        assert await said(app, GREETING, "other.test", 80) == "unknown"
        assert "no rule allows" in await said(app, THROUGH_THE_PROXY, "other.test:80")

        await app.network.update(deny=["db:80"])
        assert await said(app, GREETING, "db", 80) == "nothing"
        assert await said(app, GREETING, "db", 7000) == "127.77.0.2"
        await db.close()
        assert await said(app, GREETING, "db", 7000) == "nothing"


@pytest.mark.backends("native")
async def test_a_peer_gets_no_credential_whatever_its_name(options):
    key = Credential("api.test", "key", "canary", plain_http=True)
    async with AsyncSandbox(**options) as api, AsyncSandbox(**options) as app:
        await serve(api, "localhost")
        port = await api.expose(8000)
        rules = {"allow": [f"api.test:{port.port}"], "hosts": {"api.test": "127.0.0.1"}}
        await app.network.update(**rules, credentials=[key])
        assert await said(app, GET, f"http://api.test:{port.port}") == "localhost ******"
        await Handle.of(app).join({"api.test": Handle.of(api)})
        assert await said(app, GET, "http://api.test:8000") == "localhost None"
