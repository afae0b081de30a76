"""Write-then-rename, file locks and cancellation."""

import asyncio
import threading

import aiohttp
import pytest
from aiohttp import test_utils, web

from fumehood import durable, locks, tasks


def test_a_draft_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    durable.replace(target := tmp_path / "file", b"old")
    with pytest.raises(KeyError), durable.drafted(target) as draft:
        durable.create(draft, [b"new"])
        raise KeyError
    assert {it.name: it.read_bytes() for it in tmp_path.iterdir()} == {"file": b"old"}
    durable.replace(target, b"new")
    assert {it.name: it.read_bytes() for it in tmp_path.iterdir()} == {"file": b"new"}


def test_a_lock_on_a_file_that_was_replaced_does_not_count(tmp_path):
    with locks.opened(path := tmp_path / "lock") as first, locks.opened(path) as second:
        assert locks.lock_current(first, path)
        assert not locks.lock(second, shared=True)
        durable.replace(path, b"")
        assert not locks.lock_current(first, path)


async def test_a_cancelled_call_waits_for_its_thread():
    hurried, ended = threading.Event(), []
    call = asyncio.create_task(tasks.in_thread(lambda: ended.append(hurried.wait(60)), hurried.set))
    await asyncio.sleep(0)
    call.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    assert ended == [True]


@pytest.mark.parametrize("is_read", [False, True])
async def test_hanging_up_waits_for_no_answer(is_read):
    async def stall(request):
        await (socket := web.WebSocketResponse()).prepare(request)
        await over.wait()
        return socket

    over, app = asyncio.Event(), web.Application()
    app.router.add_get("/", stall)
    async with test_utils.TestClient(test_utils.TestServer(app)) as client:
        socket = await client.ws_connect("/", timeout=aiohttp.ClientWSTimeout(ws_close=None))
        reading = [asyncio.create_task(socket.receive())] if is_read else []
        await asyncio.sleep(0)
        await tasks.hang_up(socket.close)
        await asyncio.gather(*reading)
        over.set()
        assert socket.closed
        assert socket.get_extra_info("socket") is None
