"""Limits on what an engine or a provider sends. A server on loopback sends the size under test."""

import contextlib
import json
import socket

import pytest
from aiohttp import web

from fumehood import BackendUnavailable
from fumehood.backends.docker.endpoint import Endpoint
from fumehood.backends.docker.engine import Engine
from fumehood.backends.kubernetes import login
from fumehood.backends.providers.daytona import DaytonaMachine
from fumehood.backends.providers.e2b import E2BMachine
from fumehood.backends.providers.settings import Settings

M = 1 << 20


@contextlib.asynccontextmanager
async def answering(answer):
    async def handle(request):
        return answer(request)

    runner = web.ServerRunner(web.Server(handle))
    await runner.setup()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        await web.SockSite(runner, listener).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            await runner.cleanup()


def padded(text, size):
    return web.Response(text=text.ljust(size), content_type="application/json")


@contextlib.asynccontextmanager
async def machine_at(kind, answer):
    async with answering(answer) as url:
        machine = kind(Settings("provider", {"API_URL": url}, "key"))
        try:
            yield machine
        finally:
            await machine.api.close()


async def test_an_answer_from_docker():
    async with answering(lambda request: padded("[]", int(request.query["size"]))) as url:
        engine = Engine(Endpoint(url, "the test"))
        try:
            assert await engine.call("GET", "volumes", size=str(32 * M)) == []
            with pytest.raises(BackendUnavailable, match="reply is over 32m"):
                await engine.call("GET", "volumes", size=str(32 * M + 1))
        finally:
            await engine.close()


async def test_an_answer_from_a_provider():
    sizes = [8 * M, 8 * M + 1]
    async with machine_at(E2BMachine, lambda _: padded("[]", sizes.pop(0))) as machine:
        assert await machine.find({}) == {}
        with pytest.raises(BackendUnavailable, match="does not answer as"):
            await machine.find({})


@pytest.mark.parametrize("kind", [E2BMachine, DaytonaMachine])
async def test_a_providers_list_that_never_ends(kind):
    def page(request):
        number = int(request.query.get("nextToken") or request.query.get("cursor") or 0)
        items = [{"id": f"a{number}", "sandboxID": f"a{number}", "labels": {}}]
        following = str(number + 1)
        body = items if kind is E2BMachine else {"items": items, "nextCursor": following}
        return web.json_response(body, headers={"x-next-token": following})

    async with machine_at(kind, page) as machine:
        assert len(await machine.find({})) == 100


def test_a_kubeconfig(tmp_path, monkeypatch):
    monkeypatch.setattr(login.yaml, "safe_load", json.loads)  # YAML takes seconds at this size.
    (path := tmp_path / "config").write_text('{"kind": "Config"}'.ljust(16 * M))
    assert login._read(str(path)) == [(str(tmp_path), {"kind": "Config"})]
    path.write_text("{}".ljust(16 * M + 1))
    with pytest.raises(login.config.ConfigException, match="config is over 16m"):
        login._read(str(path))
