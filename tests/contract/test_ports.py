import asyncio
import os
import socket
import threading
import urllib.request
from contextlib import ExitStack, suppress

import pytest
from support import eventually

import fumehood

ECHO = """
import socket, sys, threading
address, port = sys.argv[1], int(sys.argv[2])
server = socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else 2)
def echo(client):
    with client:
        client.sendall(b"hi")
        while data := client.recv(65536):
            client.sendall(data)
        client.sendall(b"bye")
while True:
    threading.Thread(target=echo, args=(server.accept()[0],)).start()
"""


@pytest.fixture(scope="module")
def box(options):
    with fumehood.Sandbox(**options, max_connections=4) as sandbox:
        serve(sandbox, 7000)
        yield sandbox


def serve(box, port, address="127.0.0.1"):
    return box.spawn(fumehood.Script(ECHO, args=[address, str(port)]))


def connect(port):
    return socket.create_connection((port.host, port.port), timeout=30)


def greeting(client):
    with suppress(ConnectionError):
        return client.recv(2)
    return b""


def greets(port):
    with connect(port) as client:
        return greeting(client) == b"hi"


def test_a_web_server_is_reached_with_no_rule(box):
    box.files.write("page.txt", "hello")
    server = box.spawn(["python3", "-m", "http.server", "8000"])
    with box.expose(8000, wait=True) as port:
        assert (port.host, port.url) == ("127.0.0.1", f"http://127.0.0.1:{port.port}")
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{port.url}/page.txt") as reply:
            assert reply.read() == b"hello"
    server.kill()


def test_any_tcp_passes_whole_with_its_half_close(box):
    data = os.urandom(3 << 20)
    with box.expose(7000, wait=True) as port, connect(port) as client:

        def send():
            client.sendall(data)
            client.shutdown(socket.SHUT_WR)

        threading.Thread(target=send).start()
        assert b"".join(iter(lambda: client.recv(1 << 20), b"")) == b"hi" + data + b"bye"


def test_a_server_on_ipv6_loopback_is_reached(box):
    if not box.exec(["python3", "-c", "import socket; socket.socket(10).bind(('::1', 0))"]).ok:
        pytest.skip("this sandbox has no ::1")
    serve(box, 7006, "::1")
    with box.expose(7006, wait=True) as port:
        assert greets(port)


def test_waiting_ends_in_an_error_or_with_the_server(box):
    with box.expose(7001) as port:
        assert not greets(port)
        with pytest.raises(TimeoutError, match="port 7001"):
            port.wait(0.05)
        serve(box, 7001)
        port.wait()
        assert greets(port)


@pytest.mark.backends("native")
def test_it_listens_on_loopback_alone_unless_told(box):
    with box.expose(7000, wait=True) as port, socket.socket() as neighbour:
        neighbour.bind(("127.0.0.2", port.port))  # This fails beside a listener on 0.0.0.0.
        with pytest.raises(fumehood.ConfigError, match="choose another port"):
            box.expose(7000, host_port=port.port)
    with box.expose(7000, host="127.0.0.2", host_port=port.port) as other:
        assert other.url == f"http://127.0.0.2:{port.port}"
        assert greets(other)


def test_connections_are_capped(box):
    with box.expose(7000, wait=True) as port, ExitStack() as stack:

        def greeted():
            """An earlier test's connection holds its place until its end has been heard."""
            client = stack.enter_context(connect(port))
            return greeting(client) == b"hi" and client

        clients = [eventually(greeted) for _ in range(4)]
        assert not greets(port)
        clients[0].close()
        eventually(lambda: greets(port))


@pytest.mark.parametrize("ending", ["port", "sandbox"])
@pytest.mark.backends("native")
def test_the_end_frees_the_port_and_breaks_connections(options, ending):
    with fumehood.Sandbox(**options) as box:
        serve(box, 7000)
        port = box.expose(7000, wait=True)
        with connect(port) as client:
            assert greeting(client) == b"hi"
            (port if ending == "port" else box).close()
            assert greeting(client) == b""
        assert port.closed
        socket.create_server((port.host, port.port)).close()
    port.close()
    with pytest.raises(fumehood.SandboxGone):
        box.expose(7000)


@pytest.mark.backends("native")
def test_the_async_form_and_a_wait_that_the_sandbox_does_not_outlive(options):
    async def main():
        async with fumehood.AsyncSandbox(**options) as box:
            port = await box.expose(7000)
            waiting = asyncio.create_task(port.wait(None))
            await asyncio.sleep(0)
        with pytest.raises(fumehood.SandboxGone):
            await waiting

    asyncio.run(main())


@pytest.mark.parametrize(
    "wrong", [{"port": 0}, {"port": "web"}, {"port": True}, {"host": ""}, {"host_port": 70000}]
)
@pytest.mark.backends("native")
def test_wrong_arguments_are_named(box, wrong):
    with pytest.raises(fumehood.ConfigError, match=f"`{next(iter(wrong))}` cannot be"):
        box.expose(**{"port": 7000, **wrong})
