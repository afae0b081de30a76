import asyncio
import threading
from unittest import mock

import pytest
from support import eventually

from fumehood import audit
from fumehood.audit import hooks
from fumehood.rpc.callbacks import Audience

EVENT = audit.Denied(time=0, kind="file", reason="why")


async def test_a_stuck_hook_has_a_bounded_queue_and_hears_what_it_missed():
    inside, go_on, got = threading.Event(), threading.Event(), []

    def stuck(event):
        inside.set()
        go_on.wait()
        got.append(event)

    hooks.deliver([stuck], EVENT)
    inside.wait()
    for _ in range(hooks.MOST_QUEUED + 7):
        hooks.deliver([stuck], EVENT)
    await hooks.settle([stuck])
    assert got == [] and hooks._waiters([stuck]) == []  # No later call waits for it.
    go_on.set()
    eventually(lambda: len(got) == hooks.MOST_QUEUED + 2)
    assert (got[-1].type, got[-1].count) == ("events.dropped", 7)
    eventually(lambda: not hooks._lanes[id(stuck)].slow if id(stuck) in hooks._lanes else True)


def test_output_takes_more_of_a_queue():
    inside, go_on, got = threading.Event(), threading.Event(), []
    hook = [lambda event: (inside.set(), go_on.wait(), got.append(event))]
    run = {"run": 1, "kind": "exec", "language": "bash", "code_sha256": "", "policy": ""}
    for _ in range(1000):
        hooks.deliver(hook, audit.RunStarted(time=0, code="x" * 65536, **run))
        inside.wait()  # Or a late first call frees a place, and the gap is told in two parts.
    go_on.set()
    eventually(lambda: got and got[-1].type == "events.dropped")
    assert len(got) < 400 and len(got) - 1 + got[-1].count == 1000


@pytest.mark.parametrize("failure", [ValueError, SystemExit, KeyboardInterrupt])
def test_a_hook_that_raises_is_reported_once_and_still_called(failure, caplog):
    got = []

    def hook(event):
        got.append(event)
        if len(got) < 3:
            raise failure

    for _ in range(3):
        hooks.deliver([hook], EVENT)
    eventually(lambda: len(got) == 3)
    assert caplog.text.count("a hook raised") == 1


async def test_an_async_hook_runs_on_the_loop_of_its_sandbox():
    loops = asyncio.Queue()

    async def hook(event):
        await loops.put(asyncio.get_running_loop())

    hooks.deliver([hook], EVENT)
    assert await loops.get() is asyncio.get_running_loop()


def test_an_idle_hook_keeps_no_thread():
    got = []
    hooks.deliver([got.append], EVENT)
    eventually(lambda: got and got.append not in hooks._lanes)
    hooks.deliver([got.append], EVENT)
    hooks.settle_blocking([got.append])
    assert got == [EVENT, EVENT]


async def test_a_servers_clients_are_told_at_once():
    client = mock.Mock()
    hooks.deliver([Audience("key", lambda: [client])], EVENT)
    client.tell.assert_called_once_with(EVENT)
