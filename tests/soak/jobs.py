"""The kinds of work. Each takes a `Job`, makes a sandbox of its own, and knows the right result."""

import asyncio
import math
import os
import random
import signal
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import fumehood
from soak import apis, canaries

_DAEMON = "os.fork() or (os.setsid(), __import__('time').sleep(600))\n"
_ENDLESS = ["import time; time.sleep(600)", "while True: pass", _DAEMON + "os.wait()"]
_HOG = "hog = []\nwhile True: hog.append(b'x' * (8 << 20))"
_ECHO = """
import socket
with socket.create_server(("127.0.0.1", 8000)) as server:
    print(flush=True)
    while True:
        with server.accept()[0] as client:
            client.sendall(client.recv(100).upper())
"""


@dataclass
class Job:
    chance: random.Random
    api: apis.Async | apis.Blocking
    options: dict
    token: str
    span: float
    """About the longest that a start and a short run take: the range of a random moment."""
    gvisor_turn: asyncio.Lock
    """Each gVisor sandbox costs the machine much, so only one such job runs at a time."""

    async def run(self, code, **more):
        options = self.options | {"env": {self.token: "1"}} | more
        return await self.api.run(canaries.probe(self.token) + code, **options)

    async def sandbox(self, **more):
        box = await self.api.sandbox(**self.options | {"env": {self.token: "1"}} | more)
        try:
            self.expect(await box.exec(fumehood.Script(canaries.probe(self.token))))
        except BaseException:
            await box.close()
            raise
        return box

    def expect(self, result, stdout="", *, cut_short=False, **fields):
        """For the result of code that began with the probe."""
        expect(result, **fields)
        if result.stdout or not cut_short:
            assert canaries.check(self.token, result.stdout) == stdout, result

    def moment(self):
        """Even on a logarithmic scale, since the first steps of a call are the shortest."""
        return self.span * math.exp(-self.chance.uniform(0, 8))


def expect(result, **fields):
    wanted = {"status": "exited", "exit_code": 0, "limit": None} | fields
    assert {name: getattr(result, name) for name in wanted} == wanted, f"{result}, not {wanted}"


async def cancel_soon(job, call):
    """Cancel `call` at a random moment, and at times its clean-up too."""
    task = asyncio.ensure_future(call)
    for _ in range(job.chance.choice([1, 1, 2])):
        await asyncio.wait([task], timeout=job.moment())
        task.cancel()
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()


async def plain(job):
    a, b, code = job.chance.getrandbits(60), job.chance.getrandbits(60), job.chance.randrange(3)
    program = "print(int(input()) * int(open('b').read())); os.write(2, token.encode())"
    result = await job.run(
        f"{program}; raise SystemExit({code})", stdin=f"{a}\n", files={"b": f"{b}"}
    )
    job.expect(result, f"{a * b}\n", stderr=job.token, exit_code=code)


async def flood(job):
    result = await job.run("print('x' * (1 << 20))", max_output=4096)
    rest = "x" * (4095 - result.stdout.find("\n"))
    job.expect(result, rest, limit="max_output", truncated=True)


async def crash(job):
    number = job.chance.choice([signal.SIGKILL, signal.SIGSEGV, signal.SIGTERM])
    result = await job.run(f"{_DAEMON}os.kill(os.getpid(), {number})")
    job.expect(result, status="signalled", exit_code=128 + number)


async def timeout(job):
    result = await job.run(job.chance.choice(_ENDLESS), timeout=job.chance.uniform(0.01, 0.1))
    job.expect(result, cut_short=True, status="timeout", exit_code=124, limit="timeout")


async def memory_kill(job):
    result = await job.run(_HOG, memory="48m")
    job.expect(result, cut_short=True, status="out_of_memory", exit_code=137, limit="memory")


async def stored_disk(job):
    result = await job.run("os.makedirs('a/b/c'); os.chmod('a', 0)", disk="2g")
    job.expect(result)


async def pool(job):
    tokens = [canaries.token(job.chance) for _ in range(3)]
    results = await job.api.map(map(canaries.probe, tokens), size=2, **job.options)
    for token, result in zip(tokens, results, strict=True):
        if isinstance(result, fumehood.FailedJob):
            raise result.failure
        replace(job, token=token).expect(result)


async def workspace(job):
    # Not where files are counted: a killed owner leaves this folder, which is the job's own.
    with tempfile.TemporaryDirectory(dir=Path(tempfile.gettempdir()).with_name("jobs")) as folder:
        Path(folder, "note").write_text("old")
        box = await job.sandbox(workspace=folder)
        try:
            await box.files.write("note", job.token)
            await box.apply()
        finally:
            await box.close()
        assert sorted(os.listdir(folder)) == [job.token, "note"]
        assert Path(folder, "note").read_text() == job.token


async def network(job):
    async def answer(_, writer):
        writer.write(job.token.encode())
        writer.close()

    # In two steps, since asyncio leaks the socket if it is cancelled as it starts to serve.
    async with await asyncio.start_server(answer, "127.0.0.1", 0, start_serving=False) as server:
        await server.start_serving()
        port = server.sockets[0].getsockname()[1]
        code = f"import socket; print(socket.create_connection(('127.0.0.1', {port})).recv(99))"
        job.expect(await job.run(code, allow=[f"127.0.0.1:{port}"]), f"b'{job.token}'\n")


async def cancelled(job):
    async def endless():
        result = await job.run("import time; time.sleep(600)", timeout=None)
        raise AssertionError(f"an endless run gave {result}")

    job = replace(job, api=apis.Async())
    kind = job.chance.choices([None, plain, stored_disk, pool, network], [9, 9, 2, 1, 1])[0]
    await cancel_soon(job, kind(job) if kind else endless())


async def live(job, steps=None):
    box = await job.sandbox(memory="96m")
    ending = job.chance.choice(["closed", "closed", "closed in use", "dropped"])
    try:
        for step in steps or job.chance.choices(list(_STEPS), list(_STEPS.values()), k=3):
            await step(job, box)
        job.expect(await box.exec(fumehood.Script(canaries.probe(job.token))))
        if ending == "closed in use":
            await _close_in_use(job, box)
    finally:
        if ending != "dropped":
            await box.close()


async def every_step(job):
    await live(job, _STEPS)


async def snapshot(job):
    """What is written to the root reaches a copy, and nothing else does."""
    box, taken = await job.sandbox(), None
    try:
        await _sudo(job, box)
        if job.chance.random() < 0.5:
            copy = await box.fork()
        else:
            taken = await box.snapshot()
            copy = await job.api.sandbox(**job.options, snapshot=taken.id)
        try:
            expect(await copy.exec("echo /etc/canary*"), stdout=f"/etc/{job.token}\n")
            await _sudo(job, copy)
        finally:
            await copy.close()
    finally:
        await box.close()
        if taken:
            await asyncio.to_thread(taken.delete)


async def as_root(job):
    await live(job, [_sudo, *job.chance.choices([_sudo_timeout, _command, _files, _pause], k=2)])


async def with_sudo(job):
    await _one_of(job, [as_root] * 4 + [plain, crash, snapshot], sudo=True)


async def in_an_image(job):
    if job.chance.random() < 0.5:
        await _one_of(job, [plain, crash, timeout, stored_disk], image=image_path())
    else:
        await _one_of(job, [as_root] * 3 + [snapshot], image=image_path(), sudo=True)


async def in_gvisor(job):
    kinds, sudo = job.chance.choice([([plain, crash, timeout], False), ([as_root, snapshot], True)])
    async with job.gvisor_turn:
        await _one_of(replace(job, span=3), kinds, backend="gvisor", sudo=sudo, spares=0)


async def _one_of(job, kinds, **options):
    job, kind = replace(job, options=job.options | options), job.chance.choice(kinds)
    if job.chance.random() < 0.2:
        job = replace(job, api=apis.Async())
        await cancel_soon(job, kind(job))
    else:
        await kind(job)


def image_path():
    return os.path.join(os.environ["FUMEHOOD_HOME"], "image.tar")


def layered_options():
    """Each sort of sandbox that the jobs of `LAYERED` make."""
    places = ({}, {"image": image_path()}, {"backend": "gvisor"})
    return [place | {"sudo": sudo} for place in places for sudo in (False, True)]


async def every_layer(job):
    for options in layered_options():
        kind = snapshot if options["sudo"] else plain
        await kind(replace(job, options=job.options | options | {"spares": 0}))


async def _sudo(job, box):
    script = f"touch /etc/{job.token}; echo /etc/canary*; setsid sleep 600 >/dev/null 2>&1 &"
    expect(await box.exec(["sudo", "sh", "-c", script]), stdout=f"/etc/{job.token}\n")


async def _sudo_timeout(job, box):
    script = "sudo setsid sleep 600 & sudo -u nobody sleep 600"
    result = await box.exec(script, timeout=job.chance.uniform(0.01, 0.3))
    expect(result, status="timeout", exit_code=124, limit="timeout")


async def _command(job, box):
    expect(
        await box.exec(f"echo ${job.token} $(cat); exit 3", stdin="a"), stdout="1 a\n", exit_code=3
    )


async def _cells(job, box):
    job.expect(await box.run(canaries.probe(job.token)))
    expect(await box.run("token"), value=repr(job.token))


async def _files(job, box):
    data = job.chance.randbytes(job.chance.choice([0, 1000, 1 << 20]))
    await box.files.write("data", data)
    assert await box.files.read("data") == data


async def _kill(_, box):
    process = await box.spawn(["sleep", "600"], tty=True)
    await process.kill()
    expect(await process.wait(), status="signalled", exit_code=137)


async def _timeout(job, box):
    result = await box.exec("setsid sleep 600 & sleep 600", timeout=job.chance.uniform(0.01, 0.1))
    expect(result, status="timeout", exit_code=124, limit="timeout")


async def _memory_kill(_, box):
    result = await box.exec(fumehood.Script(_HOG))
    expect(result, status="out_of_memory", exit_code=137, limit="memory")


async def _cancel(job, box):
    if isinstance(job.api, apis.Async):
        endless = [lambda: box.exec("sleep 600"), lambda: box.run("import time; time.sleep(600)")]
        call = job.chance.choice([*endless, lambda: box.files.write("big", bytes(4 << 20))])
        await cancel_soon(job, call())


async def _pause(_, box):
    await box.pause()
    await box.resume()


async def _port(job, box):
    server = await box.spawn(fumehood.Script(_ECHO))
    port = await box.expose(8000, wait=120)
    try:
        reader, writer = await asyncio.open_connection(port.host, port.port)
        try:
            writer.write(job.token.encode())
            answer = await reader.read()
        finally:
            writer.close()
    except OSError as error:
        answer = error
    await server.kill()  # First, since it raises if the sandbox has been lost.
    assert answer == job.token.upper().encode(), answer


async def _close_in_use(job, box):
    async def wait():
        try:
            result = await box.exec("sleep 600")
        except fumehood.SandboxGone:
            return
        raise AssertionError(f"a command in a closed sandbox gave {result}")

    async def close():
        await asyncio.sleep(delay)
        await box.close()

    delay = job.moment()
    await asyncio.gather(wait(), close())


_STEPS = {_command: 6, _files: 4, _cancel: 4, _kill: 2, _timeout: 2, _pause: 2}
_STEPS |= {_cells: 2, _memory_kill: 1, _port: 1}

SHARES = {plain: 60, cancelled: 14, live: 8, timeout: 6, memory_kill: 3, crash: 3, flood: 2}
SHARES |= {stored_disk: 2, pool: 1, network: 0.5, workspace: 0.5}
"""Of each hundred jobs."""
LAYERED = {with_sudo: 5, in_an_image: 4, in_gvisor: 1}
"""More, unless the soak is plain."""
