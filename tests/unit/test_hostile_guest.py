"""The supervisor against a scripted guest. A real one would first have to be taken over."""

import asyncio
import json
import struct

import pytest

from fumehood import BackendUnavailable, Protections, SandboxGone
from fumehood.backends.base import Boundary, Ending
from fumehood.client.commands import prepare
from fumehood.options import resolve
from fumehood.supervisor import guest_connection, processes
from fumehood.supervisor.core import Supervisor
from fumehood.wire import frames


def frame(kind, channel=0, payload=b"", lane=0):
    payload = json.dumps(payload).encode() if isinstance(payload, dict) else payload
    return struct.pack("!BBII", kind, lane, channel, len(payload)) + payload


HELLO = frame(frames.HELLO, 0, {"version": frames.VERSION})


class Scripted(Boundary):
    """Says `first`; answers the request to spawn with `answer(channel)`; then says nothing."""

    def __init__(self, first=HELLO, answer=lambda channel: []):
        self.stream = self
        self.protections = Protections({}, backend="scripted", isolation="process", fingerprint="")
        self.destroyed = False
        self._answer = answer
        self._reader = frames.FrameReader()
        self._said = asyncio.Queue()
        if first:
            self._said.put_nowait(first)

    async def read(self):
        return await self._said.get()

    async def write(self, data):
        for kind, _, channel, payload in self._reader.feed(data):
            if kind == frames.OPEN and b"processes.spawn" in payload:
                for piece in self._answer(channel):
                    self._said.put_nowait(piece)

    async def why_ended(self):
        return Ending("the script is over")

    async def destroy(self):
        self.destroyed = True


@pytest.fixture(autouse=True)
def short_patience(monkeypatch):
    monkeypatch.setattr(processes, "KILL_SECONDS", 0.1)
    monkeypatch.setattr(guest_connection, "HELLO_SECONDS", 0.2)
    monkeypatch.setattr(guest_connection, "HEARTBEAT_SECONDS", 0.2)


async def execute(guest, timeout=None, **options):
    supervisor = Supervisor(guest, resolve(options))
    try:
        await supervisor.guest.greet()
        return await supervisor.processes.execute(prepare(["true"], timeout=timeout))
    finally:
        await supervisor.close()


async def test_an_honest_script_gives_a_result():
    def answer(channel):
        yield frame(frames.DATA, channel, b"hi", frames.STDOUT)
        yield frame(frames.CLOSE, channel, {"code": 3})

    result = await execute(Scripted(answer=answer))
    assert (result.stdout, result.exit_code) == ("hi", 3)


@pytest.mark.parametrize(
    "first", [b"", b"\xff" * 100, frame(frames.HELLO, 0, {"version": 99})], ids=repr
)
async def test_a_guest_with_no_proper_hello_does_not_start(first):
    guest = Scripted(first)
    with pytest.raises(BackendUnavailable):
        await execute(guest)
    assert guest.destroyed


@pytest.mark.parametrize("data", [b"garbage" * 9, struct.pack("!BBII", 3, 1, 1, 1 << 31)], ids=repr)
async def test_garbage_ends_the_sandbox(data):
    guest = Scripted(answer=lambda _: [data])
    with pytest.raises(SandboxGone, match="broke the protocol"):
        await execute(guest)
    assert guest.destroyed


async def test_the_host_enforces_the_timeout_on_a_guest_that_will_not():
    def answer(channel):
        yield frame(frames.DATA, channel, {"pid": 2}, frames.MESSAGE)
        yield frame(frames.DATA, channel, b"so far", frames.STDOUT)

    supervisor = Supervisor(guest := Scripted(answer=answer), resolve({}))
    result = await supervisor.processes.execute(prepare(["true"], timeout=0.05))
    assert (result.status, result.stdout, guest.destroyed) == ("timeout", "so far", True)


async def test_silence_ends_a_call_that_has_no_timeout():
    with pytest.raises(SandboxGone, match="stopped answering"):
        await execute(Scripted())


async def test_the_host_caps_output_that_the_guest_does_not():
    def answer(channel):
        yield from [frame(frames.DATA, channel, bytes(1000), frames.STDOUT)] * 500
        yield frame(frames.CLOSE, channel, {"code": 0})

    result = await execute(Scripted(answer=answer), max_output=100)
    assert (len(result.stdout_bytes), result.truncated) == (100, True)


@pytest.mark.parametrize("value", [None, "x", [], {}, [[]], -5, 10**400, 1e308, True])
async def test_a_report_of_any_shape_gives_a_sound_result(value):
    keys = ("code", "signal", "duration", "cpu_time", "peak_memory", "hit", "killed_for")
    report = dict.fromkeys(keys, value)
    result = await execute(Scripted(answer=lambda channel: [frame(frames.CLOSE, channel, report)]))
    assert 0 <= result.exit_code <= 255
    assert 0 <= result.duration < 60
    assert type(result.peak_memory) is int


@pytest.mark.parametrize("code", ["__class__", "errorcode", "SystemExit", ["ENOENT"], None])
def test_an_error_code_cannot_name_anything_on_the_host(code):
    assert type(guest_connection.guest_error({"error": "ENOENT"}, "/a")) is FileNotFoundError
    error = guest_connection.guest_error({"error": code, "message": "\x1b[2J"}, "/a")
    assert type(error) is OSError
    assert "\x1b" not in str(error)
