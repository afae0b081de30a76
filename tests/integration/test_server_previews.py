"""Previews: who gets in, and what the sandbox gets to see."""

import hashlib
import time
from urllib.parse import urlsplit

import aiohttp
import pytest
from server_process import ok, serving
from support import eventually

pytestmark = pytest.mark.backends("native")

APP = r"""
import hashlib
from aiohttp import web

async def anything(request):
    if request.path == "/socket":
        socket = web.WebSocketResponse(protocols=["b"])
        await socket.prepare(request)
        async for message in socket:
            if message.data == "bye":
                await socket.close(code=4001)
            else:
                await (socket.send_str if message.type == 1 else socket.send_bytes)(message.data)
        return socket
    seen = {"url": request.raw_path, "headers": dict(request.headers)}
    answer = web.json_response({**seen, "body": hashlib.sha256(await request.read()).hexdigest()})
    answer.headers.add("Set-Cookie", "wide=1; Domain=localhost; Path=/x")
    answer.headers.add("Set-Cookie", "fumehood_preview=planted")
    answer.headers["Clear-Site-Data"] = '"cookies"'
    return answer

app = web.Application(client_max_size=1 << 24)
app.router.add_route("*", "/{rest:.*}", anything)
web.run_app(app, host="127.0.0.1", port=8000)
"""
PORTS = "/v1/sandboxes/app/ports"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("server")) as server:
        service = {"command": 'python3 -c "$APP"', "port": 8000}
        options = {"env": {"APP": APP}, "services": [service]}
        ok(server.client().post("/v1/sandboxes", json={"name": "app", "options": options}))
        yield server


@pytest.fixture
def link(server):
    return ok(server.client().post(PORTS, json={"port": 8000}))


def visit(server, link, path="/echo", method="GET", headers=None, **keywords):
    """By address, since only browsers and some resolvers know *.localhost."""
    headers = {"Host": urlsplit(link["url"]).netloc, **(headers or {})}
    return server.client(None).request(method, path, headers=headers, **keywords)


def test_neither_token_nor_key_reaches_the_sandbox(server, link):
    token = link["token"]
    sent = {
        "X-Fumehood-Preview": token,
        "Cookie": f"a=1; fumehood_preview={token}; b=2",
        "Referer": link["url"],
        "Authorization": f"Bearer {server.key}",
        "X-API-Key": server.key,
    }
    data = bytes(3 << 20)
    path = f"/a%2Fb//c?x=%20&fumehood_preview={token}&y"
    answer = visit(server, link, path, "POST", sent, content=data)
    assert token not in answer.text and server.key not in answer.text
    seen = ok(answer)
    assert (seen["url"], seen["body"]) == ("/a%2Fb//c?x=%20&y", hashlib.sha256(data).hexdigest())
    assert seen["headers"]["Cookie"] == "a=1; b=2"
    assert answer.headers.get_list("Set-Cookie") == ["wide=1; Path=/x"]
    assert "Clear-Site-Data" not in answer.headers
    encoded = visit(server, link, f"/echo?fumehood%5Fpreview={token}")
    assert token not in encoded.text

    own_login = {"X-Fumehood-Preview": token, "Authorization": "Bearer apps-own"}
    assert "apps-own" in visit(server, link, "/v1/key", headers=own_login).text


def test_a_link_opens_one_port_of_one_sandbox_for_a_time(server, link):
    def status(link, token, **headers):
        return visit(server, link, headers={"Cookie": f"fumehood_preview={token}", **headers})

    api, token = server.client(), link["token"]
    ok(api.post("/v1/sandboxes", json={"name": "other"}))
    other_port = ok(api.post(PORTS, json={"port": 8001}))
    other_box = ok(api.post("/v1/sandboxes/other/ports", json={"port": 8000}))
    assert len({server.url, link["origin"], other_port["origin"], other_box["origin"]}) == 4
    assert status(link, token).status_code == 200
    assert status(other_port, other_port["token"]).status_code == 502
    for refused in (
        status(other_port, token),
        status(other_box, token),
        status(link, "9" + token),
        status(link, "", Authorization=f"Bearer {server.key}"),
        status(link, token, Origin=other_box["origin"]),
        status(link, token, **{"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "script"}),
    ):
        assert refused.status_code == 401
    brief = ok(api.post(PORTS, json={"port": 8000, "expires_in": 0.1}))
    # Not before, since a request that is under way at that instant is cut off.
    eventually(lambda: time.time() >= int(brief["token"].partition(".")[0]))
    assert status(brief, brief["token"]).status_code == 401


async def test_a_websocket_passes_until_the_port_is_closed(server, link):
    where = {"Host": urlsplit(link["url"]).netloc}
    url = f"{server.url}/socket?fumehood_preview={link['token']}"
    async with aiohttp.ClientSession(headers=where) as session:
        async with session.ws_connect(url, protocols=["a", "b"]) as socket:
            assert socket.protocol == "b"
            await socket.send_bytes(bytes(1 << 20))
            assert await socket.receive_bytes() == bytes(1 << 20)
            await socket.send_str("bye")
            assert (await socket.receive()).data == 4001
        async with session.ws_connect(url) as socket:
            ok(server.client().delete(f"{PORTS}/8000"))
            assert (await socket.receive()).type.name in ("CLOSED", "ERROR")
        ok(server.client().post(PORTS, json={"port": 8000}))
        with pytest.raises(aiohttp.WSServerHandshakeError, match="401"):
            await session.ws_connect(url)


def test_a_browser_trades_the_token_for_a_cookie(server, link):
    path = f"//example.com/?fumehood_preview={link['token']}"
    answer = visit(server, link, server.url + path, headers={"Sec-Fetch-Mode": "navigate"})
    assert answer.headers["Location"] == link["origin"] + "//example.com/"
    assert (
        "HttpOnly" in answer.headers["Set-Cookie"] and "omain" not in answer.headers["Set-Cookie"]
    )
