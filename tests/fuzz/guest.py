"""The supervisor, against a guest that answers one call with anything at all.

The first line names the call. Each other is a word from `_FRAMES`, and then the frame's payload.
The sandbox has no firewall, so nothing that the guest asks for can be dialled.
"""

import asyncio
import base64
import json
import struct

from fuzz._inputs import assert_one_line

from fumehood import FumehoodError, Protections, Result, Script
from fumehood.backends.base import Boundary, Ending
from fumehood.client.commands import prepare
from fumehood.ops import files, processes, sandbox
from fumehood.ops.files import ENTRY, FileEntry, Transfer
from fumehood.options import Options
from fumehood.rpc import plain
from fumehood.supervisor.core import Supervisor
from fumehood.supervisor.functions import Offer
from fumehood.wire import frames

COVERS = [f"supervisor.{it}" for it in ("files", "interpreters", "outcome")]
COVERS += [f"supervisor.{it}" for it in ("functions", "guest_connection", "processes")]

_OPTIONS = Options(max_output=100, max_file=100)
# The kind, the lane, the channel, and what follows the payload.
_FRAMES = {
    b"hello": (frames.HELLO, 0, 0, b""),
    b"bytes": (frames.DATA, frames.BYTES, 1, b""),
    b"line": (frames.DATA, frames.BYTES, 1, b"\n"),
    b"stdout": (frames.DATA, frames.STDOUT, 1, b""),
    b"stderr": (frames.DATA, frames.STDERR, 1, b""),
    b"control": (frames.DATA, frames.CONTROL, 1, b"\n"),
    b"message": (frames.DATA, frames.MESSAGE, 1, b""),
    b"close": (frames.CLOSE, 0, 1, b""),
    b"open": (frames.OPEN, 0, 2, b""),
    b"call": (frames.DATA, frames.BYTES, 2, b"\n"),
}
_ENTRY = b'["/workspace/a", "file", 3, 420, 1.5, ""]'
_REPORT = (
    b'close {"code": 127, "signal": 0, "duration": 0.1, "cpu_time": 0.1, "peak_memory": 9,'
    b' "hit": ["pids"], "killed_for": "timeout", "ended": true, "fresh": false}'
)
_PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n")
_ERRORS = (b"ENOENT", b"EFBIG", b"ENOSPC", b"ENXIO", b"root", b"pids", b"watches", b"pattern")
SEEDS = [
    b'execute\nmessage {"pid": 2}\nstdout hi\nstderr sh: true: not found\n' + _REPORT,
    b'execute\nclose {"error": "pids"}',
    b'spawn\nmessage {"pid": 2}\nclose {"signal": 9, "hit": ["memory"]}',
    b"cell\ncontrol text value MQ==\ncontrol text name RQ==\ncontrol text traceback RQo=\n"
    b"control display image/png " + _PNG + b"\ncontrol also text/plain MQ==\n" + _REPORT,
    b'cell\ncontrol display text/html MQ==\nclose {"code": 1, "ended": true}',
    b'stat\nclose {"entry": %s}' % _ENTRY,
    b'list\nline {"row": %s}\nline {"row": %s}\nclose {}' % (_ENTRY, _ENTRY),
    b'grep\nline {"row": ["a", 1, "text"]}\nclose {}',
    b'watch\nline {"row": ["", "", false]}\nline {"row": ["created", "/a", true]}\nclose {}',
    b"read\nbytes abc\nbytes def\nclose {}",
    b'upload\nclose {"copied": [1, 2, ["a"]]}',
    b'stats\nclose {"cpu_ns": 1, "memory": 2, "processes": 3, "disk": 4}',
    b'greet\nhello {"version": 1, "preload_failed": {"module": "a", "message": "b"}}',
    b'offer\nopen {"op": "functions.call"}\nclose {"folder": "/a"}\n'
    b'call {"name": "echo", "args": [1.5, ["a"]], "kwargs": {"b": null}}',
    b'read\nopen {"op": "network.lookup", "name": "example.com"}\nclose {}',
    *(
        b'move\nclose {"error": "%s", "below": "a", "message": "b", "about": "destination"}' % code
        for code in (*_ERRORS, b"denied", b"other")
    ),
]


class _Guest(Boundary):
    def __init__(self, script):
        self.stream = self
        self.protections = Protections({}, backend="scripted", isolation="process", fingerprint="")
        self._script = script

    async def read(self):
        for _ in range(8):  # The host gets as far as it can before each frame, and before the end.
            await asyncio.sleep(0)
        return self._script.pop(0) if self._script else b""

    async def write(self, data):
        pass

    async def why_ended(self):
        return Ending("the script is over")

    async def destroy(self):
        pass


async def _spawn(supervisor):
    way = supervisor.entrance()
    pid, _ = await way.perform(processes.Spawn("1", prepare(["true"])))
    return pid, await way.perform(processes.Wait("1"))


async def _cell(supervisor):
    way = supervisor.entrance()
    await way.perform(processes.StartCell("1", "default", prepare(Script("1")), False))
    return await way.perform(processes.Wait("1"))


async def _watch(supervisor):
    return [row async for row in supervisor.entrance().stream(files.Watch("/a", True))]


async def _upload(supervisor):
    async def nothing():
        yield b""

    return await supervisor.perform(files.PutTree(nothing(), "/a"))


async def _offer(supervisor):
    async def echo(call):
        return [call.args, call.kwargs]

    await supervisor.functions.offer({"echo": Offer(echo)})
    await supervisor.guest.call("main.ping")


_Entry = tuple[ENTRY]
# Each call, and the type of what it gives.
_CALLS = {
    b"greet": (lambda it: it.guest.greet(), None),
    b"execute": (lambda it: it.processes.execute(prepare(["true"])), Result),
    b"spawn": (_spawn, tuple[int, Result]),
    b"cell": (_cell, Result),
    b"stats": (lambda it: it.perform(sandbox.Measure()), sandbox.Stats),
    b"read": (lambda it: it.perform(files.Read("/a")), bytes),
    b"stat": (lambda it: it.perform(files.Stat("/a")), FileEntry),
    b"move": (lambda it: it.perform(files.Move("/a", "/b")), None),
    b"list": (lambda it: it.perform(files.List("/a", 3)), tuple[list[_Entry], bool]),
    b"grep": (lambda it: it.perform(files.Search("/a", "*", 3, None, "a")), tuple[list, bool]),
    b"watch": (_watch, list[tuple[str, str, bool]]),
    b"upload": (_upload, Transfer),
    b"offer": (_offer, None),
}


def check(data):
    name, *said = data.split(b"\n")[:50]
    if name not in _CALLS:
        return False
    script = []
    for line in said if name == b"greet" else [b'hello {"version": 1}', *said]:
        word, _, payload = line.partition(b" ")
        if word in _FRAMES:
            *header, ending = _FRAMES[word]
            script.append(struct.pack("!BBII", *header, len(payload + ending)) + payload + ending)
    return asyncio.run(_converse(_Guest(script), *_CALLS[name]))


async def _converse(guest, call, kind):
    unhandled = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: unhandled.append(context))
    supervisor = Supervisor(guest, _OPTIONS)
    try:
        await _check_answer(await call(supervisor), kind)
    except (FumehoodError, OSError) as error:
        assert_one_line(error)
    finally:
        await supervisor.close()
    assert unhandled == []
    return "protocol" not in supervisor.guest.ending.reason


async def _check_answer(answer, kind):
    """It has its declared type, and can be passed on to a client, or used as a path."""
    message = b"".join(await plain.encode(answer))
    middle = plain.HEADER.size + plain.HEADER.unpack_from(message)[0]
    text = message[plain.HEADER.size : middle]
    plain.revive(kind, plain.decode(text, memoryview(message)[middle:]))

    def bounded(digits):
        assert abs(int(digits)) < 1 << 64

    sent = json.dumps(json.loads(text, parse_int=bounded), ensure_ascii=False)
    sent.encode(errors="surrogateescape")
    if isinstance(answer, Result):
        assert 0 <= answer.exit_code <= 255
        assert max(len(answer.stdout_bytes), len(answer.value or "")) <= _OPTIONS.max_output
        assert repr(answer) and answer._repr_html_()
    if isinstance(answer, bytes):
        assert len(answer) <= _OPTIONS.max_file
